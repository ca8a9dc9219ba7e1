/* Memory windows of both types, and invalidation. */
#include "conform/window.h"

#define GROUP  "windows"
#define ALLOC  MAN("ibv_alloc_mw")
#define BIND   MAN("ibv_bind_mw")
#define RXE_MW LINUX("sw/rxe/rxe_mw.c")

enum { START = 4096, SIZE = 20000 };

static const struct type {
    const char *name;
    enum ibv_mw_type type;
} types[] = {{"type1", IBV_MW_TYPE_1}, {"type2", IBV_MW_TYPE_2}};

/* Both processes make one, and A is given the key to B's. The region itself allows no remote
 * access. */
struct opening {
    struct end *end;
    struct ibv_mw *window;
    struct ibv_mw_bind_info info;
};

static struct opening prepare(enum ibv_mw_type type, int access)
{
    struct ibv_mw *window = make_window(type);
    struct end *end = CONNECT();
    struct ibv_mr *mr =
        make_mr(dev.pd, end->buffer, end->size, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);

    return (struct opening){end, window, {mr, (uintptr_t)end->buffer + START, SIZE, access}};
}

static void bind_and_offer(struct opening *opening)
{
    struct end *end = opening->end;

    offer(end, B, (uintptr_t)end->buffer, bind_window(end, opening->window, opening->info));
}

static struct opening open_window(enum ibv_mw_type type, int access)
{
    struct opening opening = prepare(type, access);

    bind_and_offer(&opening);
    return opening;
}

static enum ibv_mw_type row_type(void)
{
    return ((const struct type *)self.row)->type;
}

static void expect_access(struct end *end, enum ibv_wr_opcode opcode, size_t offset, size_t length,
                          bool allowed)
{
    ON (A) {
        fill(end->buffer + offset, length, 1);
        post_op(end, opcode, 2, offset, length);
        expect_completion(end->send_cq, 2, allowed ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR);
    }
}

static void expect_closed(struct end *end)
{
    ON (B)
        memset(end->buffer, 0, end->size);
    expect_access(end, WRITE, START, SIZE, false);
    ON (B)
        expect_bytes(end->buffer, end->size, BLANK);
}

CHECK(grants_access, PAIR, "A bound window allows what its own flags say, whatever the region's.",
      BIND, ROWS(types))
{
    struct end *end = open_window(row_type(), REMOTE_ACCESS).end;

    expect_access(end, FETCH_ADD, START, 8, true);
    expect_access(end, WRITE, START, SIZE, true);
    ON (A) {
        memset(end->buffer, 0, end->size);
        perform_op(end, READ, START, SIZE);
    }
    expect_bytes(end->buffer + START, SIZE, 1);
}

CHECK(unreliable, PAIR | UC, "A window can be bound and written through a UC QP.", BIND,
      ROWS(types))
{
    struct end *end = open_window(row_type(), IBV_ACCESS_REMOTE_WRITE).end;

    expect_access(end, WRITE, START, SIZE, true);
    expect_traffic(end);
    expect_bytes(end->buffer + START, SIZE, 1);
}

CHECK(bounds, PAIR, "A window allows nothing outside its range, though the region goes on.", ALLOC,
      ROWS(types))
{
    struct end *end = open_window(row_type(), REMOTE_ACCESS).end;

    expect_access(end, WRITE, START + 1, SIZE, false);
    ON (B)
        expect_bytes(end->buffer, end->size, BLANK);
}

CHECK(rights, PAIR, "A window bound for reading allows no WRITE.", BIND, ROWS(types))
{
    struct end *end = open_window(row_type(), IBV_ACCESS_REMOTE_READ).end;

    expect_access(end, READ, START, SIZE, true);
    expect_closed(end);
}

CHECK(unbound, PAIR, "A window that was never bound allows nothing.", ALLOC, ROWS(types))
{
    struct opening opening = prepare(row_type(), 0);

    offer(opening.end, B, (uintptr_t)opening.end->buffer, opening.window->rkey);
    expect_closed(opening.end);
}

CHECK(deallocated, PAIR,
      "A region with a bound window is EBUSY; deallocating the window closes it.", ALLOC,
      ROWS(types))
{
    struct opening opening = open_window(row_type(), REMOTE_ACCESS);

    EXPECT_NE(ibv_dereg_mr(opening.info.mr), 0);
    expect_access(opening.end, WRITE, START, SIZE, true);
    MUST(ibv_dealloc_mw(opening.window));
    expect_closed(opening.end);
    MUST(ibv_dereg_mr(opening.info.mr));
}

CHECK(key_sent_behind_the_bind, PAIR, "A SEND behind a bind may carry the new key at once.", BIND,
      ROWS(types))
{
    struct opening opening = prepare(row_type(), REMOTE_ACCESS);
    struct end *end = opening.end;

    post_recv(end, 1, 0, 4);
    barrier();
    if (self.side == B) {
        MUST(try_bind(end, opening.window, opening.info, (uint32_t *)end->buffer));
        post_op(end, SEND, 2, 0, 4);
        return;
    }
    expect_received(end, 1, 4);
    memcpy(&end->peer.rkey, end->buffer, 4);
    perform_op(end, WRITE, START, SIZE);
}

static const struct bad_bind {
    const char *name;
    int region_access;
    size_t region_size;
    bool other_pd;
} bad_binds[] = {
    {"no-bind-right", IBV_ACCESS_LOCAL_WRITE, START + SIZE, false},
    {"no-local-write", IBV_ACCESS_MW_BIND, START + SIZE, false},
    {"past-the-region", IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND, START + SIZE - 1, false},
    {"other-pd", IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND, START + SIZE, true},
};

static void expect_bind_error(struct opening *opening)
{
    uint32_t rkey;
    int error = try_bind(opening->end, opening->window, opening->info, &rkey);

    if (error)
        EXPECT_EITHER(error, EINVAL, EPERM);
    else
        expect_completion(opening->end->send_cq, 1, IBV_WC_MW_BIND_ERR);
}

CHECK(bad_bind, SOLO, "A bind that the region does not allow is refused, or IBV_WC_MW_BIND_ERR.",
      RXE_MW, ROWS(bad_binds))
{
    const struct bad_bind *bad = self.row;
    struct ibv_pd *pd = bad->other_pd ? MADE(ibv_alloc_pd(dev.context)) : dev.pd;

    for (size_t i = 0; i < COUNT(types); i++) {
        struct opening opening = prepare(types[i].type, IBV_ACCESS_REMOTE_WRITE);

        during("%s", types[i].name);
        opening.info.mr = make_mr(pd, opening.end->buffer, bad->region_size, bad->region_access);
        expect_bind_error(&opening);
    }
}

CHECK(type1_rebind, PAIR, "Binding a type 1 window again gives a new key, and ends the old one.",
      BIND)
{
    struct opening opening = open_window(IBV_MW_TYPE_1, REMOTE_ACCESS);
    uint32_t old_key = opening.window->rkey;

    bind_and_offer(&opening);
    EXPECT_NE(opening.window->rkey, old_key);
    expect_access(opening.end, WRITE, START, SIZE, true);
    offer(opening.end, B, (uintptr_t)opening.end->buffer, old_key);
    expect_closed(opening.end);
}

CHECK(type1_unbind, PAIR, "A bind of length zero closes a type 1 window and frees its region.",
      ALLOC)
{
    struct opening opening = open_window(IBV_MW_TYPE_1, REMOTE_ACCESS);

    opening.info.length = 0;
    bind_window(opening.end, opening.window, opening.info);
    expect_closed(opening.end);
    MUST(ibv_dereg_mr(opening.info.mr));
}

CHECK(other_qp, PAIR,
      "A type 1 window serves any QP of its PD; type 2, only the one that bound it.",
      RXE_MW ", rxe_lookup_mw", ROWS(types))
{
    struct opening opening = open_window(row_type(), REMOTE_ACCESS);
    struct end *other = CONNECT();

    offer(other, B, (uintptr_t)opening.end->buffer, opening.window->rkey);
    expect_access(other, WRITE, START, SIZE, row_type() == IBV_MW_TYPE_1);
}

CHECK(type2_bound_twice, SOLO, "A type 2 window cannot be bound while it is bound.", RXE_MW)
{
    struct opening opening = prepare(IBV_MW_TYPE_2, REMOTE_ACCESS);

    bind_window(opening.end, opening.window, opening.info);
    expect_bind_error(&opening);
}

CHECK(type2_zero_based, PAIR, "A zero-based window is addressed from its own start.", BIND)
{
    struct opening opening = open_window(IBV_MW_TYPE_2, REMOTE_ACCESS | IBV_ACCESS_ZERO_BASED);

    opening.end->peer.addr = 0;
    expect_access(opening.end, WRITE, 100, 1000, true);
    ON (B)
        expect_bytes(opening.end->buffer + START + 100, 1000, 1);
}

CHECK(local_invalidate, PAIR, "LOCAL_INV closes a type 2 window, which can then be bound again.",
      ALLOC)
{
    struct opening opening = prepare(IBV_MW_TYPE_2, REMOTE_ACCESS);
    struct end *end = opening.end;

    for (int round = 0; round < 3; round++) {
        bind_and_offer(&opening);
        expect_access(end, WRITE, START, SIZE, true);
        EXPECT_EQ(perform(end, invalidation(end, IBV_WR_LOCAL_INV, opening.window->rkey)).opcode,
                  IBV_WC_LOCAL_INV);
    }
    expect_closed(end);
}

static const struct message {
    const char *name;
    size_t length;
} messages[] = {{"empty", 0}, {"long", 60000}};

CHECK(send_with_invalidate, PAIR,
      "SEND_WITH_INV closes the window before its completion, which names the key.",
      MAN("ibv_wr_post") "; " MAN("ibv_poll_cq"), ROWS(messages))
{
    size_t length = ((const struct message *)self.row)->length;
    struct opening opening = open_window(IBV_MW_TYPE_2, REMOTE_ACCESS);
    struct end *end = opening.end;

    ON (B)
        post_recv(end, 1, 0, length);
    ON (A) {
        struct ibv_send_wr *wr = request(end, IBV_WR_SEND_WITH_INV, 1, 0, length);

        fill(end->buffer, length, 2);
        wr->invalidate_rkey = end->peer.rkey;
        EXPECT_EQ(perform(end, wr).opcode, IBV_WC_SEND);
    }
    ON (B) {
        struct ibv_wc wc = expect_received(end, 1, length);

        EXPECT_EQ(wc.wc_flags & (IBV_WC_WITH_INV | IBV_WC_WITH_IMM), IBV_WC_WITH_INV);
        EXPECT_EQ(wc.invalidated_rkey, opening.window->rkey);
        expect_bytes(end->buffer, length, 2);
    }
    expect_closed(end);
}

CHECK(local_invalidate_refused, SOLO, "LOCAL_INV of a type 1 window, or of no key at all, fails.",
      RXE_MW)
{
    for (int i = 0; i < 2; i++) {
        struct opening opening = prepare(IBV_MW_TYPE_1, REMOTE_ACCESS);
        uint32_t rkey = bind_window(opening.end, opening.window, opening.info);

        make_window(IBV_MW_TYPE_2);
        post(opening.end, invalidation(opening.end, IBV_WR_LOCAL_INV, i ? wrong_key(rkey) : rkey));
        EXPECT_NE(next_completion(opening.end->send_cq).status, IBV_WC_SUCCESS);
    }
}

CHECK(send_with_bad_invalidate, PAIR,
      "SEND_WITH_INV of a key that is not there fails at the responder.",
      LINUX("sw/rxe/rxe_resp.c, RESPST_ERR_INVALIDATE_RKEY"))
{
    struct end *end = open_window(IBV_MW_TYPE_2, REMOTE_ACCESS).end;

    ON (B)
        post_recv(end, 1, 0, 8);
    ON (A)
        post(end, invalidation(end, IBV_WR_SEND_WITH_INV, wrong_key(end->peer.rkey)));
    ON (B) {
        EXPECT_NE(next_completion(end->recv_cq).status, IBV_WC_SUCCESS);
        await_state(end, IBV_QPS_ERR);
    }
    ON (A) {
        struct ibv_wc wc;

        linger();
        if (poll_once(end->send_cq, &wc) && wc.status != IBV_WC_RETRY_EXC_ERR)
            note("%s", ibv_wc_status_str(wc.status));
        else
            note("no answer");
    }
}

CHECK(new_key_keeps_its_index, PAIR,
      "A bind with a wrong index fails, or takes only the low byte of the key that it is given.",
      RXE_MW "; " RDMA_CORE("providers/mlx4/qp.c and mlx5/qp.c"))
{
    struct opening opening = prepare(IBV_MW_TYPE_2, IBV_ACCESS_REMOTE_WRITE);
    struct end *end = opening.end;
    struct ibv_send_wr *wr = request(end, IBV_WR_BIND_MW, 1, 0, 0);
    uint32_t key = ibv_inc_rkey(opening.window->rkey);

    wr->bind_mw.mw = opening.window;
    wr->bind_mw.rkey = key & 0xff;
    wr->bind_mw.bind_info = opening.info;
    post(end, wr);

    struct ibv_wc wc = next_completion(end->send_cq);
    expect_status(&wc, IBV_WC_SUCCESS, IBV_WC_MW_BIND_ERR);
    ON (A)
        note("%s", ibv_wc_status_str(wc.status));
    if (wc.status != IBV_WC_SUCCESS)
        return;
    offer(end, B, (uintptr_t)end->buffer, key);
    expect_access(end, WRITE, START, 64, true);
}
