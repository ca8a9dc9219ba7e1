/*
 * Builds every notification in one buffer, and limits only how many are outstanding.
 * After https://github.com/kvcache-ai/Mooncake/pull/1567
 */
#include "pair.h"

enum { COUNT = 4 };

void client(void)
{
    await_peer();
    for (int i = 0; i < COUNT; i++) {
        uint64_t *message = &words[is_mended ? i : 0];

        *message = 100 + i;
        post(QP_A, IBV_WR_SEND, message, 1, 0, IBV_SEND_SIGNALED);
    }
    for (int i = 0; i < COUNT; i++)
        await(send_cq);
}

void server(void)
{
    for (int i = 0; i < COUNT; i++)
        post_receive(QP_A, &words[i], 1);
    tell_peer();
    for (int i = 0; i < COUNT; i++)
        await(receive_cq);
}
