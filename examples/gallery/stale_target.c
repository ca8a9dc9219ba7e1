/*
 * Frees memory whose key a peer has, and allocates it again. The peer writes to the old pages.
 * After https://github.com/ofi-cray/libfabric-cray/issues/1000
 */
#include "pair.h"

void client(void)
{
    learn_key();
    words[0] = 1;
    post(QP_A, IBV_WR_RDMA_WRITE, words, 1, 0, IBV_SEND_SIGNALED);
    await(send_cq);
}

void server(void)
{
    reallocate();
    if (is_mended)
        register_again();
    else
        tell_peer();
}
