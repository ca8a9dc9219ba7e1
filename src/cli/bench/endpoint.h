/*
 * One side of a benchmark between two processes, through the public verbs API alone. Both sides
 * make the same calls in the same order. Any failure ends the process with a message.
 */
#pragma once

#include "base/util.h"

#include <infiniband/verbs.h>

enum { QUEUE_DEPTH = 128, INLINE_BYTES = 64 };

struct buffer_address {
    uint64_t address;
    uint32_t rkey;
};

struct qp_address {
    union ibv_gid gid;
    uint32_t number;
};

struct endpoint {
    bool leads; /* this side starts each exchange, and keeps the time */
    pid_t peer;
    int socket; /* to the peer */
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    uint8_t *outbox, *inbox; /* the two halves of mr */
    struct buffer_address peer_inbox;
    unsigned sends_pending; /* posted, and not yet seen to complete */
    unsigned arrivals;      /* receives seen to complete, and not yet awaited */
};

/* Unless `holds`, prints `what` with errno and exits. */
void require(bool holds, const char *what);

/* The same, for a call that returns an errno. */
void require_zero(int error, const char *what);

/* Anonymous memory with all its pages present. `sharing` is MAP_PRIVATE or MAP_SHARED. */
void *map_memory(size_t length, int sharing);

/* Forks, and returns in both processes: connected, and each on a CPU of its own. */
void endpoint_pair(struct endpoint *end, size_t message_limit);

/* Returns only on the leading side, once the other has ended. */
void endpoint_finish(struct endpoint *end);

/* Gives the peer `length` bytes, and puts the peer's in their place. */
void endpoint_swap(struct endpoint *end, void *data, size_t length);
void endpoint_meet(struct endpoint *end);

/* These two set up an endpoint by hand: first its context, PD, CQ and buffers, then QPs. */
void endpoint_open(struct endpoint *end, size_t message_limit);
struct ibv_qp *endpoint_create_qp(struct endpoint *end, struct ibv_cq *cq, unsigned depth);

struct qp_address address_of_qp(struct ibv_qp *qp);
void connect_qp(struct ibv_qp *qp, struct qp_address peer);
struct ibv_mr *register_memory(struct endpoint *end, void *memory, size_t length);

/* Posts a signaled request between the outbox and the peer's inbox, waiting for room. */
void endpoint_post(struct endpoint *end, enum ibv_wr_opcode opcode, size_t size);
void endpoint_post_receive(struct endpoint *end);

/* Polls once. Each receive that completes is posted again. */
void endpoint_poll(struct endpoint *end);
void endpoint_await_sends(struct endpoint *end);
void endpoint_await_arrival(struct endpoint *end);
