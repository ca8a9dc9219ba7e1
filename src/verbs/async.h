/* A context's asynchronous events. */
#pragma once

#include "base/list.h"

struct context;

struct async_queue {
    struct list queued; /* the context's async_fd is readable while this is not empty */
    struct list taken;  /* by the program, and not yet acknowledged */
    struct list node;   /* among those of all open contexts */
    int bell;           /* the other end of async_fd */
};

/* Gives a new context its queue and its async_fd. Returns 0 or a negative errno. */
int async_open(struct context *context);
void async_close(struct context *context);
