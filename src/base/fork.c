#include "base/fork.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

static struct fork_handlers watchers[FORK_RANKS];

static void run(void (*handler)(void))
{
    int saved_errno = errno;

    if (handler)
        handler();
    errno = saved_errno;
}

static void before(void)
{
    for (int rank = 0; rank < FORK_RANKS; rank++)
        run(watchers[rank].before);
}

static void in_parent(void)
{
    for (int rank = FORK_RANKS; rank--;)
        run(watchers[rank].in_parent);
}

static void in_child(void)
{
    for (int rank = FORK_RANKS; rank--;)
        run(watchers[rank].in_child);
}

void fork_register(void)
{
    static atomic_bool is_registered;

    if (atomic_exchange(&is_registered, true))
        return;

    /* An allocator registers its handlers at its first use. */
    void *volatile block = malloc(1);

    free(block);
    pthread_atfork(before, in_parent, in_child);
}

void fork_watch(enum fork_rank rank, struct fork_handlers handlers)
{
    watchers[rank] = handlers;
    fork_register();
}
