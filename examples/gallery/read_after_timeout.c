/*
 * Returns the buffer of a slow READ to its pool. The data lands in somebody else's.
 * After https://github.com/novitalabs/pegaflow/issues/403
 */
#include "pair.h"

enum { PATIENCE_MS = 150 };

void client(void)
{
    bool is_done = false;

    post(QP_A, IBV_WR_RDMA_READ, words, 8, 0, IBV_SEND_SIGNALED);
    for (uint64_t start = milliseconds();
         !is_done && (is_mended || milliseconds() - start < PATIENCE_MS);)
        is_done = has_completed(send_cq);
    words[0] = 42; /* by the buffer's next user */
    if (!is_done)
        await(send_cq);
    CHECK(words[0] == 42);
}

void server(void)
{
}
