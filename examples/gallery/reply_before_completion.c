/*
 * Expects a request's send completion before its reply.
 * After https://github.com/ofiwg/libfabric/pull/11084
 */
#include "pair.h"

void client(void)
{
    bool is_sent = false;

    post_receive(QP_A, &words[1], 1);
    await_peer();
    post(QP_A, IBV_WR_SEND, &words[0], 1, 0, IBV_SEND_SIGNALED);
    while (!has_completed(receive_cq))
        is_sent |= has_completed(send_cq);
    if (is_mended && !is_sent)
        await(send_cq);
    else
        CHECK(is_sent || has_completed(send_cq));
}

void server(void)
{
    post_receive(QP_A, &words[0], 1);
    tell_peer();
    await(receive_cq);
    post(QP_A, IBV_WR_SEND, &words[1], 1, 0, IBV_SEND_SIGNALED);
    await(send_cq);
}
