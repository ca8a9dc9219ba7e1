#include "conform/window.h"

struct ibv_mw *make_window(enum ibv_mw_type type)
{
    if (type == IBV_MW_TYPE_1)
        need(device_has(IBV_DEVICE_MEM_WINDOW), "memory windows");
    else
        need(device_has(IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B),
             "memory windows of type 2");
    return MADE(ibv_alloc_mw(dev.pd, type));
}

int try_bind(struct end *end, struct ibv_mw *window, struct ibv_mw_bind_info info, uint32_t *rkey)
{
    if (window->type == IBV_MW_TYPE_1) {
        int error = ibv_bind_mw(end->qp, window, &(struct ibv_mw_bind){1, IBV_SEND_SIGNALED, info});

        *rkey = window->rkey;
        return error;
    }

    struct ibv_send_wr *wr = request(end, IBV_WR_BIND_MW, 1, 0, 0);
    wr->bind_mw.mw = window;
    wr->bind_mw.rkey = *rkey = ibv_inc_rkey(window->rkey);
    wr->bind_mw.bind_info = info;
    return try_post(end, wr);
}

uint32_t bind_window(struct end *end, struct ibv_mw *window, struct ibv_mw_bind_info info)
{
    uint32_t rkey;

    MUST(try_bind(end, window, info, &rkey));
    EXPECT_EQ(expect_sent(end, 1).opcode, IBV_WC_BIND_MW);
    /* For type 2, keeping this up to date is left to the program. */
    window->rkey = rkey;
    return rkey;
}

struct ibv_send_wr *invalidation(struct end *end, enum ibv_wr_opcode opcode, uint32_t rkey)
{
    struct ibv_send_wr *wr = request(end, opcode, 1, 0, 0);

    wr->invalidate_rkey = rkey;
    return wr;
}
