/*
 * Takes the buffers for unsignaled replies in turn, and never asks whether one has been sent.
 * After https://github.com/nfs-ganesha/nfs-ganesha/pull/14
 */
#include "pair.h"

enum { REQUESTS = 4, BUFFERS = 2 };

void client(void)
{
    for (int i = 0; i < REQUESTS; i++)
        post_receive(QP_A, &words[i], 1);
    tell_peer();
    for (int i = 0; i < REQUESTS; i++)
        await(receive_cq);
    tell_peer();
}

void server(void)
{
    await_peer();
    for (int i = 0; i < REQUESTS; i++) {
        bool is_last_buffer = i % BUFFERS == BUFFERS - 1;

        words[i % BUFFERS] = 100 + i;
        post(QP_A, IBV_WR_SEND, &words[i % BUFFERS], 1, 0,
             is_mended && is_last_buffer ? IBV_SEND_SIGNALED : 0);
        if (is_mended && is_last_buffer)
            await(send_cq);
    }
    await_peer();
}
