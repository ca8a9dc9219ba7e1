#include "conform/work.h"

#include <endian.h>
#include <inttypes.h>

struct ibv_sge sge_at(const struct end *end, size_t offset, size_t length)
{
    return (struct ibv_sge){(uintptr_t)end->buffer + offset, length, end->mr->lkey};
}

uint32_t wrong_key(uint32_t key)
{
    return key ^ 0x00155555;
}

static bool is_atomic(enum ibv_wr_opcode opcode)
{
    return opcode == FETCH_ADD || opcode == COMPARE_SWAP;
}

void aim(struct ibv_send_wr *wr, uint64_t addr, uint32_t rkey)
{
    if (is_atomic(wr->opcode)) {
        wr->wr.atomic.remote_addr = addr;
        wr->wr.atomic.rkey = rkey;
    } else {
        wr->wr.rdma.remote_addr = addr;
        wr->wr.rdma.rkey = rkey;
    }
}

struct ibv_send_wr *request(struct end *end, enum ibv_wr_opcode opcode, uint64_t id, size_t offset,
                            size_t length)
{
    static _Thread_local struct ibv_send_wr slots[REQUEST_SLOTS];
    static _Thread_local struct ibv_sge sges[REQUEST_SLOTS][USUAL_SGES];
    static _Thread_local unsigned made;
    unsigned slot = made++ % REQUEST_SLOTS;
    struct ibv_send_wr *wr = &slots[slot];

    need(!is_atomic(opcode) || dev.attr.atomic_cap != IBV_ATOMIC_NONE, "atomics");
    sges[slot][0] = sge_at(end, offset, length);
    *wr = (struct ibv_send_wr){
        .wr_id = id,
        .sg_list = sges[slot],
        .num_sge = length > 0,
        .opcode = opcode,
        .send_flags = IBV_SEND_SIGNALED,
        .imm_data = opcode == SEND_IMM || opcode == WRITE_IMM ? htobe32(IMMEDIATE) : 0,
        .qp_type.xrc.remote_srqn = end->peer.srqn,
    };
    if (end->transport == UD) {
        wr->wr.ud.ah = end->ah;
        wr->wr.ud.remote_qpn = end->peer.recv_qpn;
        wr->wr.ud.remote_qkey = end->attr.qkey;
    } else {
        aim(wr, end->peer.addr + offset, end->peer.rkey);
    }
    if (opcode == FETCH_ADD)
        wr->wr.atomic.compare_add = 1;
    return wr;
}

int try_post(struct end *end, struct ibv_send_wr *wr)
{
    struct ibv_send_wr *bad_wr = NULL;
    int error = ibv_post_send(end->qp, wr, &bad_wr);

    if (error && !wr->next && bad_wr != wr)
        fail("bad_wr after %s: expected the refused request, seen %p", errno_name(error),
             (void *)bad_wr);
    return error;
}

void post(struct end *end, struct ibv_send_wr *wr)
{
    int error = try_post(end, wr);

    if (error)
        fail("ibv_post_send of request %" PRIu64 ": expected success, seen %s", wr->wr_id,
             errno_name(error));
}

void post_op(struct end *end, enum ibv_wr_opcode opcode, uint64_t id, size_t offset, size_t length)
{
    post(end, request(end, opcode, id, offset, length));
}

struct ibv_wc perform(struct end *end, struct ibv_send_wr *wr)
{
    post(end, wr);
    return expect_sent(end, wr->wr_id);
}

void perform_op(struct end *end, enum ibv_wr_opcode opcode, size_t offset, size_t length)
{
    perform(end, request(end, opcode, 900, offset, length));
}

int try_post_recv(struct end *end, uint64_t id, struct ibv_sge *sges, int count)
{
    struct ibv_recv_wr wr = {.wr_id = id, .sg_list = sges, .num_sge = count}, *bad_wr = NULL;
    int error =
        end->srq ? ibv_post_srq_recv(end->srq, &wr, &bad_wr) : ibv_post_recv(end->qp, &wr, &bad_wr);

    if (error && bad_wr != &wr)
        fail("bad_wr after %s: expected the refused receive, seen %p", errno_name(error),
             (void *)bad_wr);
    return error;
}

void post_recv(struct end *end, uint64_t id, size_t offset, size_t length)
{
    struct ibv_sge sges[2];
    int count = 0;

    if (end->transport == UD)
        sges[count++] = sge_at(end, end->size, GRH_SIZE);
    if (length > 0)
        sges[count++] = sge_at(end, offset, length);

    int error = try_post_recv(end, id, sges, count);
    if (error)
        fail("posting receive %" PRIu64 ": expected success, seen %s", id, errno_name(error));
}

int poll_once(struct ibv_cq *cq, struct ibv_wc *wc)
{
    int polled = ibv_poll_cq(cq, 1, wc);

    if (polled < 0 || polled > 1)
        fail("ibv_poll_cq for one entry: expected 0 or 1, seen %d", polled);
    return polled;
}

struct ibv_wc next_completion(struct ibv_cq *cq)
{
    struct ibv_wc wc = {0}; /* libmlx4 leaves old flags in some completions */

    for (uint64_t since_us = now_us(); !poll_once(cq, &wc);)
        keep_waiting(since_us, "a completion");
    return wc;
}

void expect_status(const struct ibv_wc *wc, enum ibv_wc_status one, enum ibv_wc_status other)
{
    if (wc->status == one || wc->status == other)
        return;
    fail("status of request %" PRIu64 ": expected '%s%s%s', seen '%s'", wc->wr_id,
         ibv_wc_status_str(one), one == other ? "" : "' or '",
         one == other ? "" : ibv_wc_status_str(other), ibv_wc_status_str(wc->status));
}

struct ibv_wc expect_completion(struct ibv_cq *cq, uint64_t id, enum ibv_wc_status status)
{
    struct ibv_wc wc = next_completion(cq);

    if (wc.wr_id != id)
        fail("next completion: expected request %" PRIu64 ", seen request %" PRIu64 " with '%s'",
             id, wc.wr_id, ibv_wc_status_str(wc.status));
    expect_status(&wc, status, status);
    return wc;
}

struct ibv_wc expect_sent(struct end *end, uint64_t id)
{
    struct ibv_wc wc = expect_completion(end->send_cq, id, IBV_WC_SUCCESS);

    EXPECT_EQ(wc.qp_num, end->qp->qp_num);
    EXPECT_EQ(wc.opcode & IBV_WC_RECV, 0);
    return wc;
}

struct ibv_wc expect_received(struct end *end, uint64_t id, size_t length)
{
    struct ibv_wc wc = expect_completion(end->recv_cq, id, IBV_WC_SUCCESS);

    if (end->transport != XRC)
        EXPECT_EQ(wc.qp_num, end->qp->qp_num);
    EXPECT_EQ(wc.opcode & IBV_WC_RECV, IBV_WC_RECV);
    EXPECT_EQ(wc.byte_len, length + (end->transport == UD ? GRH_SIZE : 0));
    return wc;
}

void expect_flushed(struct ibv_cq *cq, uint64_t first, uint64_t count)
{
    for (uint64_t id = first; id < first + count; id++)
        expect_completion(cq, id, IBV_WC_WR_FLUSH_ERR);
}

void expect_empty(struct ibv_cq *cq)
{
    struct ibv_wc wc = {0};

    if (poll_once(cq, &wc))
        fail("expected no completion, seen request %" PRIu64 " with '%s'", wc.wr_id,
             ibv_wc_status_str(wc.status));
}

void expect_silence(struct end *end)
{
    linger();
    expect_empty(end->send_cq);
    expect_empty(end->recv_cq);
}

void expect_traffic(struct end *end)
{
    enum { ID = 901, LENGTH = 100 };
    static _Thread_local uint32_t seed = 1000;
    size_t offset = end->size - LENGTH;

    seed++;
    ON (B)
        post_recv(end, ID, offset, LENGTH);
    ON (A) {
        fill(end->buffer + offset, LENGTH, seed);
        perform_op(end, SEND, offset, LENGTH);
    }
    ON (B) {
        expect_received(end, ID, LENGTH);
        expect_bytes(end->buffer + offset, LENGTH, seed);
    }
}

static uint64_t pattern_word(uint32_t seed, size_t index)
{
    uint64_t word = (((uint64_t)seed << 32) + index) * 0x9e3779b97f4a7c15;

    return seed == BLANK ? 0 : (word ^ word >> 29) | 0x8080808080808080;
}

void fill(void *memory, size_t length, uint32_t seed)
{
    size_t words = length / 8;
    uint64_t word;

    for (size_t i = 0; i < words; i++) {
        word = pattern_word(seed, i);
        memcpy((uint8_t *)memory + 8 * i, &word, 8);
    }
    word = pattern_word(seed, words);
    memcpy((uint8_t *)memory + 8 * words, &word, length % 8);
}

static void compare(const uint8_t *seen, const uint8_t *expected, size_t length, size_t start,
                    size_t total)
{
    for (size_t i = 0; i < length; i++)
        if (seen[i] != expected[i])
            fail("byte %zu of %zu: expected 0x%02x, seen 0x%02x", start + i, total, expected[i],
                 seen[i]);
}

void expect_bytes(const void *memory, size_t length, uint32_t seed)
{
    for (size_t at = 0; at < length; at += 8) {
        const uint8_t *place = (const uint8_t *)memory + at;
        uint64_t expected = pattern_word(seed, at / 8), seen = 0;

        if (length - at >= 8) {
            memcpy(&seen, place, 8);
            if (seen != expected)
                compare((uint8_t *)&seen, (uint8_t *)&expected, 8, at, length);
        } else {
            compare(place, (uint8_t *)&expected, length - at, at, length);
        }
    }
}

void expect_same(const void *seen, const void *expected, size_t length)
{
    if (memcmp(seen, expected, length) != 0)
        compare(seen, expected, length, 0, length);
}

void expect_reply_reaches_sender(struct end *end, struct ibv_wc wc)
{
    ON (A)
        post_recv(end, 2, 0, 8);
    ON (B) {
        end->ah = MADE(ibv_create_ah_from_wc(dev.pd, &wc, (void *)end->buffer, target->port));
        end->peer.recv_qpn = wc.src_qp;
        perform_op(end, SEND, 0, 8);
    }
    ON (A)
        expect_received(end, 2, 8);
}
