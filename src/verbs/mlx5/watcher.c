/*
 * A store to a doorbell wakes nobody, and a library may not trap it. So the records are read again
 * and again: often while something happens, and less often the longer nothing has.
 */
#include "verbs/mlx5/inside.h"

#include <stdlib.h>

/* A thread that wakes more often uses up its share of a CPU, and then waits behind a spinner. */
#define SHORTEST_GAP (30 * MICROSECOND)
#define LONGEST_GAP  (16 * MILLISECOND)

/* A doorbell waits for at most this part of the silence before it. */
enum { SILENCE_PER_GAP = 8 };

struct watcher {
    struct shard_service service;
    struct list qps, cqs;
    uint64_t silent_since;
    bool has_news;
    bool is_looking; /* a post may fire timers, and so come here again */
};

static struct watcher *watcher_of(struct shard_service *service)
{
    return container_of(service, struct watcher, service);
}

/* A message takes in the receives that it needs, but in ERR none comes to flush them. */
static bool look_at_qp(struct exposed_qp *exposed)
{
    struct qp *qp = exposed->qp;

    if (hca_qp_state(&qp->engine.hca) == HCA_ERR && receives_take(exposed))
        shard_post(qp->shard, &qp->engine);
    return sends_take(exposed);
}

static bool look(struct shard_service *service)
{
    struct watcher *watcher = watcher_of(service);
    bool has_found = false;

    if (watcher->is_looking)
        return false;
    watcher->is_looking = true;
    list_for_each (node, &watcher->qps)
        has_found |= look_at_qp(container_of(node, struct exposed_qp, node));
    list_for_each (node, &watcher->cqs)
        cq_take_doorbell(container_of(node, struct exposed_cq, node));
    watcher->is_looking = false;
    watcher->has_news |= has_found;
    return has_found;
}

static uint64_t advance(struct shard_service *service, uint64_t now)
{
    struct watcher *watcher = watcher_of(service);

    if (list_is_empty(&watcher->qps) && list_is_empty(&watcher->cqs))
        return TIME_NEVER;
    look(service);
    if (watcher->has_news || now < watcher->silent_since)
        watcher->silent_since = now;
    watcher->has_news = false;

    uint64_t gap = (now - watcher->silent_since) / SILENCE_PER_GAP;

    return now + MIN(MAX(gap, SHORTEST_GAP), LONGEST_GAP);
}

static void exiting(struct shard_service *service)
{
    look(service);
}

void watcher_expect_doorbell(struct shard *shard)
{
    if (!shard->doorbells)
        return;
    watcher_of(shard->doorbells)->has_news = true;
    shard_deadline_changed(shard);
}

/* It lasts as long as its shard. NULL for lack of memory. */
static struct watcher *start(struct shard *shard)
{
    if (!shard->doorbells) {
        struct watcher *watcher = calloc(1, sizeof(*watcher));

        if (!watcher)
            return NULL;
        watcher->service =
            (struct shard_service){.advance = advance, .look = look, .exiting = exiting};
        list_init(&watcher->qps);
        list_init(&watcher->cqs);
        shard_add_service(shard, &watcher->service);
        shard->doorbells = &watcher->service;
    }
    watcher_expect_doorbell(shard);
    return watcher_of(shard->doorbells);
}

int watcher_add_qp(struct shard *shard, struct exposed_qp *exposed)
{
    struct watcher *watcher = start(shard);

    if (watcher)
        list_append(&watcher->qps, &exposed->node);
    return watcher ? 0 : -ENOMEM;
}

int watcher_add_cq(struct shard *shard, struct exposed_cq *exposed)
{
    struct watcher *watcher = start(shard);

    if (watcher)
        list_append(&watcher->cqs, &exposed->node);
    return watcher ? 0 : -ENOMEM;
}
