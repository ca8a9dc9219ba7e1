/*
 * Gives up on a reply, and uses its buffer for something else. The receive is still posted.
 * After https://github.com/meta-pytorch/monarch/issues/3804
 */
#include "pair.h"

static void flush(void)
{
    struct ibv_wc wc;

    CHECK(!ibv_modify_qp(qps[QP_A], &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
    while (!ibv_poll_cq(receive_cq, 1, &wc))
        ;
}

void client(void)
{
    post_receive(QP_A, words, 8);
    for (uint64_t start = milliseconds(); milliseconds() - start < 10;)
        CHECK(!has_completed(receive_cq));
    if (is_mended)
        flush();
    words[0] = 42;
    tell_peer();
}

/* It is slow. */
void server(void)
{
    await_peer();
    if (is_mended)
        return;
    post(QP_A, IBV_WR_SEND, words, 8, 0, IBV_SEND_SIGNALED);
    await(send_cq);
}
