/*
 * The owner of a counter adds to it with the CPU, while its peer does with the adapter.
 * After https://github.com/open-mpi/ompi/pull/14407
 */
#include "pair.h"

enum { ROUNDS = 20 };

/* The counter is the server's first word. */
static void add(unsigned counter)
{
    post(QP_A, IBV_WR_ATOMIC_FETCH_AND_ADD, &words[8], 1, counter, IBV_SEND_SIGNALED);
    await(send_cq);
}

void client(void)
{
    for (int i = 0; i < ROUNDS; i++) {
        add(0);
        tell_peer();
        await_peer();
    }
}

/* Mended, it counts its own share in a word that the adapter leaves alone. */
void server(void)
{
    for (int i = 0; i < ROUNDS; i++) {
        await_peer();
        tell_peer();
        __atomic_fetch_add(&words[is_mended ? 1 : 0], 1, __ATOMIC_SEQ_CST);
    }
}
