/* Work requests, completions, and the bytes that they move. Offsets count from an end's buffer. */
#pragma once

#include "conform/end.h"

#include <string.h>

#define SEND         IBV_WR_SEND
#define SEND_IMM     IBV_WR_SEND_WITH_IMM
#define WRITE        IBV_WR_RDMA_WRITE
#define WRITE_IMM    IBV_WR_RDMA_WRITE_WITH_IMM
#define READ         IBV_WR_RDMA_READ
#define FETCH_ADD    IBV_WR_ATOMIC_FETCH_AND_ADD
#define COMPARE_SWAP IBV_WR_ATOMIC_CMP_AND_SWP

enum { IMMEDIATE = 0x01020304, BLANK = 0, REQUEST_SLOTS = 64 };

struct ibv_sge sge_at(const struct end *end, size_t offset, size_t length);
/* A key that differs from `key` in its index and in its tag. */
uint32_t wrong_key(uint32_t key);

/* A signaled request between the same offsets of both buffers, for the caller to alter and post.
 * It has room for USUAL_SGES entries, and lasts until this thread has made REQUEST_SLOTS more.
 * Skips the check if it is an atomic and the device has none. */
struct ibv_send_wr *request(struct end *end, enum ibv_wr_opcode opcode, uint64_t id, size_t offset,
                            size_t length);
/* Sets the remote address and key, wherever the opcode keeps them. */
void aim(struct ibv_send_wr *wr, uint64_t addr, uint32_t rkey);
/* Returns the errno, having checked that a refusal names the request. */
int try_post(struct end *end, struct ibv_send_wr *wr);
void post(struct end *end, struct ibv_send_wr *wr);
void post_op(struct end *end, enum ibv_wr_opcode opcode, uint64_t id, size_t offset, size_t length);
/* Posts a request and waits for its success. */
struct ibv_wc perform(struct end *end, struct ibv_send_wr *wr);
void perform_op(struct end *end, enum ibv_wr_opcode opcode, size_t offset, size_t length);

/* Receives go to the end's SRQ if it has one. */
int try_post_recv(struct end *end, uint64_t id, struct ibv_sge *sges, int count);
/* On UD the GRH goes after the buffer, so the payload lands at `offset` on every transport. */
void post_recv(struct end *end, uint64_t id, size_t offset, size_t length);

int poll_once(struct ibv_cq *cq, struct ibv_wc *wc);
struct ibv_wc next_completion(struct ibv_cq *cq);
void expect_status(const struct ibv_wc *wc, enum ibv_wc_status one, enum ibv_wc_status other);
struct ibv_wc expect_completion(struct ibv_cq *cq, uint64_t id, enum ibv_wc_status status);
struct ibv_wc expect_sent(struct end *end, uint64_t id);
/* `length` leaves out the GRH. */
struct ibv_wc expect_received(struct end *end, uint64_t id, size_t length);
/* The next completions are flushes of `count` requests, numbered from `first`. */
void expect_flushed(struct ibv_cq *cq, uint64_t first, uint64_t count);
void expect_empty(struct ibv_cq *cq);
/* Lingers, and finds both of the end's CQs empty. */
void expect_silence(struct end *end);

/* Proves that a SEND from A reaches B. Both call it. */
void expect_traffic(struct end *end);

/* Each seed gives its own stream of non-zero bytes; BLANK gives zeroes. */
void fill(void *memory, size_t length, uint32_t seed);
void expect_bytes(const void *memory, size_t length, uint32_t seed);
void expect_same(const void *seen, const void *expected, size_t length);

static inline uint64_t *word_at(const struct end *end, size_t offset)
{
    return (uint64_t *)(end->buffer + offset);
}

/* For both sides. B answers the datagram that `wc` reports, by an AH made from that. */
void expect_reply_reaches_sender(struct end *end, struct ibv_wc wc);
