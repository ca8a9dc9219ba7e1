/* Keys, ranges, domains and rights: the status on both sides, and no byte moved. */
#include "conform/work.h"

#define GROUP     "protection"
#define RESPONDER LINUX("sw/rxe/rxe_resp.c")
#define REQUESTER LINUX("sw/rxe/rxe_req.c")

enum { REGION_START = 8192, REGION_SIZE = 32768 };

static const struct fault {
    const char *name;
    enum { KEY, TAG, STALE_KEY, OTHER_PD, BEFORE, PAST_END, WRAPS, NO_RIGHT, QP_RIGHT } kind;
} faults[] = {
    {"wrong-key", KEY},       {"wrong-tag", TAG},       {"stale-key", STALE_KEY},
    {"other-pd", OTHER_PD},   {"before-start", BEFORE}, {"past-end", PAST_END},
    {"address-wraps", WRAPS}, {"no-right", NO_RIGHT},   {"no-qp-right", QP_RIGHT},
};
enum { FAULTS_OF_ANY_ACCESS = 7, FAULTS_OF_A_REGION = 8 };

static const struct fault *fault(void)
{
    return self.row;
}

/* An address and key for `length` bytes, with the row's fault. `right` is what the access needs. */
static struct ibv_sge faulty_range(struct end *end, size_t length, int right, bool remote)
{
    struct ibv_pd *pd = fault()->kind == OTHER_PD ? MADE(ibv_alloc_pd(dev.context)) : dev.pd;
    int access = FULL_ACCESS;

    if (fault()->kind == NO_RIGHT)
        access = right == IBV_ACCESS_LOCAL_WRITE ? IBV_ACCESS_REMOTE_READ : FULL_ACCESS & ~right;

    struct ibv_mr *mr = make_mr(pd, end->buffer + REGION_START, REGION_SIZE, access);
    struct ibv_sge range = {(uintptr_t)mr->addr, length, remote ? mr->rkey : mr->lkey};
    size_t least_step = length == 8 ? 8 : 1;

    if (fault()->kind == KEY)
        range.lkey = wrong_key(range.lkey);
    if (fault()->kind == TAG)
        range.lkey ^= 1;
    if (fault()->kind == STALE_KEY)
        MUST(ibv_dereg_mr(mr));
    if (fault()->kind == BEFORE)
        range.addr -= least_step;
    if (fault()->kind == PAST_END)
        range.addr += REGION_SIZE - length + least_step;
    if (fault()->kind == WRAPS)
        range.addr = UINT64_MAX - 7;
    return range;
}

static void check_remote_fault(enum ibv_wr_opcode opcode, size_t length, int right)
{
    struct end *end = OPEN();
    struct ibv_sge range = faulty_range(end, length, right, true);

    if (fault()->kind == QP_RIGHT)
        end->attr.qp_access_flags &= ~right;
    fill(end->buffer, end->size, self.side + 1);
    end_connect(end);
    offer(end, B, range.addr, range.lkey);
    ON (A) {
        struct ibv_send_wr *wr = request(end, opcode, 1, 0, length);

        post(end, wr);
        struct ibv_wc wc = next_completion(end->send_cq);
        expect_status(&wc, IBV_WC_REM_ACCESS_ERR,
                      fault()->kind == QP_RIGHT ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_ACCESS_ERR);
    }
    await_state(end, IBV_QPS_ERR);
    expect_bytes(end->buffer, end->size, self.side + 1);
}

#define REMOTE_RULE(operation)                                                                     \
    operation " that the responder must not allow is a remote access error, moves no byte, and "   \
              "puts both QPs in ERR."

CHECK(write, PAIR, REMOTE_RULE("A WRITE"), RESPONDER, ROWS(faults))
{
    check_remote_fault(WRITE, 200, IBV_ACCESS_REMOTE_WRITE);
}

CHECK(long_write, PAIR, REMOTE_RULE("A WRITE of many packets"), RESPONDER, ROWS(faults))
{
    check_remote_fault(WRITE, REGION_SIZE, IBV_ACCESS_REMOTE_WRITE);
}

CHECK(read, PAIR, REMOTE_RULE("A READ"), RESPONDER, ROWS(faults))
{
    check_remote_fault(READ, REGION_SIZE, IBV_ACCESS_REMOTE_READ);
}

CHECK(atomic, PAIR, REMOTE_RULE("An atomic"), RESPONDER "; " RDMA_CORE("tests/test_atomic.py"),
      ROWS(faults))
{
    check_remote_fault(FETCH_ADD, 8, IBV_ACCESS_REMOTE_ATOMIC);
}

CHECK(responder_event, PAIR, "A responder that refuses an access raises IBV_EVENT_QP_ACCESS_ERR.",
      MAN("ibv_get_async_event"))
{
    struct end *end = CONNECT();

    end->peer.rkey = wrong_key(end->peer.rkey);
    ON (A) {
        post_op(end, WRITE, 1, 0, 64);
        expect_completion(end->send_cq, 1, IBV_WC_REM_ACCESS_ERR);
    }
    ON (B)
        expect_event(IBV_EVENT_QP_ACCESS_ERR, end->qp);
    expect_no_event();
}

CHECK(write_with_immediate, PAIR,
      "A refused WRITE with immediate data, of one packet, fails the receive that it took.",
      RESPONDER ", check_resource")
{
    struct end *end = CONNECT();

    end->peer.rkey = wrong_key(end->peer.rkey);
    ON (B) {
        post_recv(end, 1, 0, 0);
        post_recv(end, 2, 0, 0);
    }
    ON (A) {
        fill(end->buffer, 64, 1);
        post_op(end, WRITE_IMM, 1, 0, 64);
        expect_completion(end->send_cq, 1, IBV_WC_REM_ACCESS_ERR);
    }
    ON (B) {
        struct ibv_wc wc = next_completion(end->recv_cq);

        EXPECT_EQ(wc.wr_id, 1);
        expect_status(&wc, IBV_WC_LOC_ACCESS_ERR, IBV_WC_REM_ACCESS_ERR);
        note("%s", ibv_wc_status_str(wc.status));
        expect_flushed(end->recv_cq, 2, 1);
        expect_bytes(end->buffer, 64, BLANK);
    }
}

CHECK(edges_of_a_region, PAIR, "The first and last bytes of a region are within it.",
      MAN("ibv_reg_mr"))
{
    struct end *end = CONNECT();

    offer(end, B, (uintptr_t)end->buffer, make_mr(dev.pd, end->buffer + 5, 100, FULL_ACCESS)->rkey);
    ON (A) {
        fill(end->buffer + 5, 100, 1);
        perform_op(end, WRITE, 5, 1);
        perform_op(end, WRITE, 104, 1);
        perform_op(end, WRITE, 6, 98);
        perform_op(end, READ, 5, 100);
    }
    expect_bytes(end->buffer + 5, 100, 1);
}

static const struct operation {
    const char *name;
    enum ibv_wr_opcode opcode;
} empty_operations[] = {{"read", READ}, {"write", WRITE}, {"write-imm", WRITE_IMM}};

CHECK(zero_length_needs_no_key, PAIR, "A READ or WRITE of no bytes succeeds, whatever its rkey.",
      RESPONDER ", check_rkey", ROWS(empty_operations))
{
    enum ibv_wr_opcode opcode = ((const struct operation *)self.row)->opcode;
    struct end *end = CONNECT();

    ON (B)
        post_recv(end, 1, 0, 0);
    ON (A) {
        struct ibv_send_wr *wr = request(end, opcode, 1, 0, 0);

        aim(wr, 0, wrong_key(end->peer.rkey));
        perform(end, wr);
    }
    expect_state(end, IBV_QPS_RTS);
}

CHECK(qp_right_withdrawn, PAIR, "A right taken from a running QP is gone for the next request.",
      MAN("ibv_modify_qp"))
{
    struct end *end = CONNECT();

    ON (A)
        perform_op(end, WRITE, 0, end->size);
    ON (B) {
        end->attr.qp_access_flags = IBV_ACCESS_REMOTE_READ;
        MUST(try_modify(end, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS));
    }
    ON (A) {
        fill(end->buffer, end->size, 1);
        post_op(end, WRITE, 1, 0, end->size);
        struct ibv_wc wc = next_completion(end->send_cq);
        expect_status(&wc, IBV_WC_REM_ACCESS_ERR, IBV_WC_REM_INV_REQ_ERR);
    }
    ON (B)
        expect_bytes(end->buffer, end->size, BLANK);
}

CHECK(unreliable_write, PAIR | UC,
      "A UC WRITE that must not be allowed moves no byte, and the sender is not told.", RESPONDER,
      ROWS(faults))
{
    struct end *end = OPEN();
    struct ibv_sge range = faulty_range(end, REGION_SIZE, IBV_ACCESS_REMOTE_WRITE, true);

    if (fault()->kind == QP_RIGHT)
        end->attr.qp_access_flags = 0;
    end_connect(end);
    offer(end, B, range.addr, range.lkey);
    ON (A) {
        fill(end->buffer, REGION_SIZE, 1);
        perform_op(end, WRITE, 0, REGION_SIZE);
    }
    ON (B) {
        expect_silence(end);
        expect_bytes(end->buffer, end->size, BLANK);
    }
}

CHECK(gather, PAIR,
      "A bad gather entry is a local protection error, and the message never completes.", REQUESTER,
      FIRST_ROWS(faults, FAULTS_OF_ANY_ACCESS))
{
    struct end *end = CONNECT();

    ON (B)
        post_recv(end, 1, 0, end->size);
    ON (A) {
        struct ibv_send_wr *wr = request(end, SEND, 1, 0, 16);

        wr->sg_list[wr->num_sge++] = faulty_range(end, 200, 0, false);
        post(end, wr);
        expect_completion(end->send_cq, 1, IBV_WC_LOC_PROT_ERR);
        await_state(end, IBV_QPS_ERR);
    }
    ON (B)
        expect_silence(end);
}

CHECK(read_scatter, PAIR, "A READ into a bad scatter entry is a local protection error.",
      LINUX("sw/rxe/rxe_comp.c"), FIRST_ROWS(faults, FAULTS_OF_A_REGION))
{
    struct end *end = CONNECT();

    ON (B)
        fill(end->buffer, 200, 1);
    ON (A) {
        struct ibv_send_wr *wr = request(end, READ, 1, 0, 200);

        wr->sg_list[0] = faulty_range(end, 200, IBV_ACCESS_LOCAL_WRITE, false);
        post(end, wr);
        expect_completion(end->send_cq, 1, IBV_WC_LOC_PROT_ERR);
        await_state(end, IBV_QPS_ERR);
        expect_bytes(end->buffer, end->size, BLANK);
    }
}

CHECK(receive_scatter, PAIR,
      "A SEND into a bad scatter entry is a local error there, and a remote operation error at the "
      "sender.",
      RESPONDER "; " LINUX("sw/rdmavt/qp.c, rvt_ruc_loopback"),
      FIRST_ROWS(faults, FAULTS_OF_A_REGION))
{
    struct end *end = CONNECT();

    ON (B) {
        struct ibv_sge range = faulty_range(end, 200, IBV_ACCESS_LOCAL_WRITE, false);

        MUST(try_post_recv(end, 1, &range, 1));
    }
    ON (A) {
        fill(end->buffer, 200, 1);
        post_op(end, SEND, 1, 0, 200);
        expect_completion(end->send_cq, 1, IBV_WC_REM_OP_ERR);
    }
    ON (B) {
        struct ibv_wc wc = next_completion(end->recv_cq);

        expect_status(&wc, IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_QP_OP_ERR);
        note("%s", ibv_wc_status_str(wc.status));
        expect_bytes(end->buffer, end->size, BLANK);
    }
    await_state(end, IBV_QPS_ERR);
}

static const struct shortage {
    const char *name;
    size_t room;
} shortages[] = {{"one-packet", 100}, {"many-packets", 50000}};

CHECK(receive_too_short, PAIR,
      "A SEND longer than its receive fails there, and is an invalid request at the "
      "sender. Nothing lands past the buffer.",
      RESPONDER ", RESPST_ERR_LENGTH", ROWS(shortages))
{
    size_t room = ((const struct shortage *)self.row)->room;
    struct end *end = CONNECT();

    ON (B) {
        post_recv(end, 1, 0, room);
        post_recv(end, 2, 0, end->size);
    }
    ON (A) {
        fill(end->buffer, room + 1, 1);
        post_op(end, SEND, 1, 0, room + 1);
        expect_completion(end->send_cq, 1, IBV_WC_REM_INV_REQ_ERR);
    }
    ON (B) {
        struct ibv_wc wc = next_completion(end->recv_cq);

        expect_status(&wc, IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR);
        note("%s", ibv_wc_status_str(wc.status));
        expect_flushed(end->recv_cq, 2, 1);
        expect_bytes(end->buffer + room, end->size - room, BLANK);
    }
}

CHECK(unreliable_receive_too_short, PAIR | UC | UD,
      "An unreliable SEND longer than its receive is dropped or a local length error, and nothing "
      "lands past the buffer.",
      LINUX("hw/hfi1/ud.c"))
{
    struct end *end = CONNECT();
    struct ibv_wc wc;

    ON (B)
        post_recv(end, 1, 0, 100);
    ON (A) {
        fill(end->buffer, 101, 1);
        perform_op(end, SEND, 0, 101);
    }
    ON (B) {
        linger();
        if (poll_once(end->recv_cq, &wc))
            expect_status(&wc, IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_LEN_ERR);
        expect_bytes(end->buffer + 100, 100, BLANK);
    }
}

CHECK(other_transport, PAIR | UC,
      "A QP takes no packet of another transport, though it bears its number.",
      LINUX("sw/rxe/rxe_recv.c, check_type_state"))
{
    struct end *end = CONNECT(), *stranger = CONNECT(.transport = UD);

    ON (B)
        post_recv(end, 1, 0, 4 * KIB);
    ON (A) {
        stranger->peer.recv_qpn = end->peer.recv_qpn;
        perform_op(stranger, SEND, 0, 64);
    }
    ON (B)
        expect_silence(end);
}
