/*
 * Posts its first receive only when the peer is already free to send.
 * After https://github.com/pmem/rpma/pull/350
 */
#include "pair.h"

#include <unistd.h>

void client(void)
{
    await_peer();
    usleep(150000); /* it is usually the slower one */
    post(QP_A, IBV_WR_SEND, words, 1, 0, IBV_SEND_SIGNALED);
    await(send_cq);
}

void server(void)
{
    if (is_mended)
        post_receive(QP_A, words, 1);
    tell_peer();
    if (!is_mended)
        post_receive(QP_A, words, 1);
    await(receive_cq);
}
