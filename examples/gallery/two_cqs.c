/*
 * Arms two CQs, and then polls only one of them again.
 * After https://github.com/apache/brpc/issues/3415
 */
#include "pair.h"

void client(void)
{
    await_peer();
    post(QP_A, IBV_WR_SEND, words, 1, 0, IBV_SEND_SIGNALED);
    await(send_cq);
    tell_peer();
}

void server(void)
{
    post_receive(QP_A, words, 1);
    CHECK(!has_completed(receive_cq) && !has_completed(send_cq));
    tell_peer();
    await_peer(); /* the message comes just here */
    CHECK(!ibv_req_notify_cq(send_cq, 0) && !ibv_req_notify_cq(receive_cq, 0));
    if (has_completed(send_cq) || (is_mended && has_completed(receive_cq)))
        return;
    sleep_until_event();
    await(receive_cq);
}
