#include "adapter/cm/outbox.h"

#include <errno.h>
#include <stdlib.h>

/* The host gives up on a ring that does not move, so this does not go on for long. */
#define RETRY_INTERVAL (200 * MICROSECOND)
#define MAX_WAITING    65536

struct letter {
    struct list node;
    struct wire_path path;
    size_t size;
    uint8_t bytes[];
};

/* One for each member that has letters waiting. */
struct tray {
    struct list node, letters;
    int member;
};

static struct list trays = {&trays, &trays};
static unsigned waiting;

static struct tray *tray_at(struct list *node)
{
    return container_of(node, struct tray, node);
}

static struct tray *tray_of(int member)
{
    list_for_each (node, &trays)
        if (tray_at(node)->member == member)
            return tray_at(node);
    return NULL;
}

static void free_letter(struct list *node)
{
    list_remove(node);
    free(container_of(node, struct letter, node));
    waiting--;
}

static void free_tray(struct tray *tray)
{
    list_for_each (node, &tray->letters)
        free_letter(node);
    list_remove(&tray->node);
    free(tray);
}

int cm_outbox_send(struct shard *shard, int member, const struct wire_path *path,
                   const uint8_t *bytes, size_t size)
{
    struct tray *tray = tray_of(member);
    int error = tray ? -EAGAIN : host_send_gsi(shard, member, path, bytes, size);

    if (error != -EAGAIN)
        return error;
    if (!tray && (tray = malloc(sizeof(*tray)))) {
        tray->member = member;
        list_init(&tray->letters);
        list_append(&trays, &tray->node);
        shard_deadline_changed(shard);
    }

    struct letter *letter = tray && waiting < MAX_WAITING ? malloc(sizeof(*letter) + size) : NULL;

    if (!letter) {
        shard->hca.counters[path->port].port_xmit_discards++;
        return 0;
    }
    letter->path = *path;
    letter->size = size;
    memcpy(letter->bytes, bytes, size);
    list_append(&tray->letters, &letter->node);
    waiting++;
    return 0;
}

/* Returns whether all has gone. */
static bool send_waiting(struct shard *shard, struct tray *tray)
{
    list_for_each (node, &tray->letters) {
        const struct letter *letter = container_of(node, struct letter, node);

        if (host_send_gsi(shard, tray->member, &letter->path, letter->bytes, letter->size) ==
            -EAGAIN)
            return false;
        free_letter(node);
    }
    return true;
}

uint64_t cm_outbox_advance(struct shard *shard, uint64_t now)
{
    list_for_each (node, &trays)
        if (send_waiting(shard, tray_at(node)))
            free_tray(tray_at(node));
    return list_is_empty(&trays) ? TIME_NEVER : now + RETRY_INTERVAL;
}

void cm_outbox_forget(int member)
{
    struct tray *tray = tray_of(member);

    if (tray)
        free_tray(tray);
}

void cm_outbox_clear(void)
{
    list_for_each (node, &trays)
        free_tray(tray_at(node));
}
