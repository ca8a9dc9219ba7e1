#include "base/exit.h"

#include <stdlib.h>

static void (*handlers[EXIT_RANKS])(int status);

static void run_handlers(int status, void *unused)
{
    (void)unused;
    for (int rank = 0; rank < EXIT_RANKS; rank++)
        if (handlers[rank])
            handlers[rank](status);
}

__attribute__((destructor)) static void run_handlers_last(void)
{
#ifdef __GLIBC__
    /* A handler that is added now runs after the remaining destructors. */
    if (on_exit(run_handlers, NULL) == 0)
        return;
#endif
    run_handlers(0, NULL);
}

void exit_watch(enum exit_rank rank, void (*handler)(int status))
{
    handlers[rank] = handler;
}
