/*
 * A *holder* is a process of this node, seen through its tables. It goes on running meanwhile, so
 * every number that is read from them is checked.
 */
#pragma once

#include "adapter/shard.h"

struct holder {
    const struct tables *tables;
    pid_t process;
    int member;
    uint32_t qp_count, key_count, queue_count, object_count; /* how far to look in each array */

    /* Sorted by number. */
    struct held_pd {
        uint32_t number, place, users;
        uint8_t port;
    } * pds;
    size_t pd_count;
    uint32_t *queue_users; /* by a queue's place */
};

/* Visits this process and each other that it may look into, until `visit` returns an error. */
int holders_visit(struct shard *shard, int (*visit)(const struct holder *holder, void *argument),
                  void *argument);

/* These return NULL if there is none. */
const struct hca_qp_shared *holder_qp(const struct holder *holder, uint32_t place);
const struct hca_key *holder_region(const struct holder *holder, uint32_t place);
struct held_pd *holder_pd(const struct holder *holder, uint32_t number);
