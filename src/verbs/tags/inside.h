/* What the files of this folder share. tag_matching.h has the design. */
#pragma once

#include "verbs/limits.h"
#include "verbs/qp.h"

#include <infiniband/tm_types.h>

/* It has the index of its slot in `buffers`. */
struct tag {
    struct list node; /* in the list, until a message matches it or it is deleted */
    uint64_t value, mask;
    uint16_t generation; /* so that a stale handle deletes no later tag */
    bool is_pending;     /* added while the program had yet to see an unexpected message */
};

/* Each completion holds a slot of one of the queues, until it is polled. */
struct tag_list {
    struct cq *cq;
    struct receive_queue buffers;    /* tagged */
    struct receive_queue operations; /* signaled ones */
    struct receive_queue matches;    /* that are reported before their data is there */
    struct list tags;                /* oldest first */
    uint32_t unexpected, reported;   /* messages: as we have counted them, and as the program has */
    uint32_t unwatched;              /* stands in for a gauge */
    struct tag entries[];
};

/* Takes a slot for a completion, or returns NULL. */
const struct hca_receive *tag_slot_take(struct receive_queue *queue, uint64_t id,
                                        struct ibv_sge *sges, int count);

/* Takes the oldest tag that matches off the list, or returns NULL. */
const struct hca_receive *tag_list_match(struct tag_list *list, uint64_t value);
