/*
 * Reports success over its socket when the WRITE has only been posted.
 * After https://github.com/chimera-nas/chimera/issues/1064
 */
#include "pair.h"

void client(void)
{
    await_peer();
    CHECK(!has_completed(receive_cq));
    CHECK(words[0] == 42);
}

void server(void)
{
    words[0] = 42;
    post(QP_A, IBV_WR_RDMA_WRITE, words, 1, 0, IBV_SEND_SIGNALED);
    if (!is_mended)
        tell_peer();
    await(send_cq);
    if (is_mended)
        tell_peer();
}
