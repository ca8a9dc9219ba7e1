/*
 * A *proxy* is a second responder for an XRC receive QP of another process, on that one's published
 * state. It executes the packets for an SRQ that is here, and serves queries and changes.
 */
#include "adapter/xrc/xrc.h"
#include "base/aligned.h"
#include "hca/sequence.h"

#include <stdlib.h>

/* Creating a proxy checks this many old ones, so that those of ended QPs cannot pile up. */
#define SWEEP_STEP 2

struct proxy {
    struct shard_qp qp;
    struct interval number;
    struct list node;            /* among all */
    struct shm_peer *owner;      /* NULL from its death until we hear from the next owner */
    struct hca_qp_shared orphan; /* the QP's state during that time */
};

static struct proxy *find(struct shard *shard, uint32_t qpn)
{
    struct interval *found = intervals_find(&shard->xrc.proxy_numbers, qpn);

    return found ? container_of(found, struct proxy, number) : NULL;
}

static void destroy(struct proxy *proxy)
{
    intervals_remove(&shard_of_qp(&proxy->qp)->xrc.proxy_numbers, &proxy->number);
    list_remove(&proxy->node);
    xrc_reset_responder(&proxy->qp);
    hca_qp_detach(&proxy->qp.hca);
    route_forget(&proxy->qp);
    free(proxy);
}

static void sweep(struct shard *shard)
{
    for (int i = 0; i < SWEEP_STEP && !list_is_empty(&shard->xrc.proxies); i++) {
        struct proxy *proxy = container_of(list_pop(&shard->xrc.proxies), struct proxy, node);

        list_append(&shard->xrc.proxies, &proxy->node);
        if (proxy->owner ? xrc_is_stale(&proxy->qp) : !xrc_is_open(shard, proxy->number.start))
            destroy(proxy);
    }
}

static struct proxy *create(struct shard *shard, struct hca_qp_shared *shared, uint32_t qpn)
{
    struct proxy *proxy = allocate_lines(sizeof(*proxy));

    if (!proxy)
        return NULL;
    *proxy = (struct proxy){.number = {.start = qpn, .end = qpn + 1}};
    sweep(shard);
    route_prepare_qp(shard, &proxy->qp, HCA_XRC_RECEIVE);
    if (hca_qp_attach(&shard->hca, &proxy->qp.hca, shared)) {
        free(proxy);
        return NULL;
    }
    proxy->qp.is_proxy = true;
    proxy->qp.generation = sequence_generation(sequence_load(shared));
    intervals_add(&shard->xrc.proxy_numbers, &proxy->number);
    list_append(&shard->xrc.proxies, &proxy->node);
    return proxy;
}

struct shard_qp *xrc_proxy(struct shm_peer *owner, uint32_t qpn)
{
    struct hca_qp_shared *shared = shm_peer_qp(owner, qpn);
    struct proxy *proxy = find(owner->base.route->shard, qpn);

    if (!shared || shared->type != HCA_XRC_RECEIVE)
        return NULL;
    if (proxy && proxy->qp.generation != sequence_generation(sequence_load(shared))) {
        destroy(proxy);
        proxy = NULL;
    }
    if (!proxy && !(proxy = create(owner->base.route->shard, shared, qpn)))
        return NULL;
    proxy->owner = owner;
    proxy->qp.hca.shared = shared;
    return &proxy->qp;
}

void xrc_receive_relayed(struct shm_peer *owner, const struct wire_packet *packet)
{
    if (!owner->base.tables)
        shm_peek_at_tables(owner);

    struct shard_qp *qp = packet->reference ? NULL : xrc_proxy(owner, packet->dest_qpn);

    if (qp)
        hca_receive(&qp->hca, packet, NULL, NULL);
}

/* A proxy may be halfway through a message, which goes on once another process has the QP. */
void xrc_detach_proxies(struct shm_peer *owner)
{
    list_for_each (node, &owner->base.route->shard->xrc.proxies) {
        struct proxy *proxy = container_of(node, struct proxy, node);

        if (proxy->owner != owner)
            continue;
        memcpy(&proxy->orphan, proxy->qp.hca.shared, sizeof(proxy->orphan));
        proxy->qp.hca.shared = &proxy->orphan;
        proxy->owner = NULL;
        if (xrc_is_stale(&proxy->qp) || !xrc_is_open(owner->base.route->shard, proxy->number.start))
            destroy(proxy);
    }
}

void xrc_succeed_proxy(struct shard_qp *qp)
{
    struct proxy *proxy = find(shard_of_qp(qp), qp->hca.shared->qpn);

    if (!proxy)
        return;
    if (proxy->qp.generation == qp->generation) {
        qp->hca.responder = proxy->qp.hca.responder;
        proxy->qp.hca.responder.has_receive = false;
    }
    destroy(proxy);
}
