/* What the gallery's programs share: a client and a server, joined by two RC QPs and a socket. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))

enum { WORDS = 4096, DEPTH = 64, QP_A = 0, QP_B = 1 };

/* Each program defines these. They run in two processes. */
void client(void);
void server(void);

/* Whether the program was given the argument "mended". */
extern bool is_mended;

/* This process's own. The sends of both QPs complete on one CQ, and the receives on another. */
extern uint64_t *words;
extern struct ibv_mr *region;
extern struct ibv_qp *qps[2];
extern struct ibv_cq *send_cq, *receive_cq;
extern struct ibv_comp_channel *channel;

/* `count` words, here and from the peer's word `remote`. An atomic adds 1. A SEND ignores `remote`.
 */
void post(int qp, enum ibv_wr_opcode opcode, uint64_t *local, unsigned count, unsigned remote,
          unsigned flags);
void post_receive(int qp, uint64_t *local, unsigned count);

/* Each takes at most one completion, which must be a success. */
bool has_completed(struct ibv_cq *cq);
void await(struct ibv_cq *cq);

void sleep_until_event(void);

/* Over the socket, as a program's control messages go. */
void tell_peer(void);
void await_peer(void);

/* Puts new pages at `words`, as free() and malloc() do for a large block. */
void reallocate(void);

/* Replaces `region`. The peer must call learn_key(). */
void register_again(void);
void learn_key(void);

uint64_t milliseconds(void);
