/*
 * The processor's four debug registers, as a way to catch the program in the act of touching a
 * word. A hit raises SIGTRAP on the thread that made it, and our handler takes its stack.
 *
 * That needs x86-64, Linux 5.19, the right to call perf_event_open(), and a program that leaves
 * SIGTRAP alone. Otherwise arming does nothing. Callers hold the shard's lock.
 */
#pragma once

#include "debug/sites.h"

#define TRIPWIRES 4

struct tripwire_hit {
    struct stack stack;
    bool has_changed; /* the word */
    bool is_atomic;   /* the instruction */
};

struct tripwire {
    uintptr_t start, end; /* the buffer that it guards */
    uintptr_t offset;     /* about where in that it lies */
    bool only_stores;
    /* Runs in the signal handler, for an access that is not the library's own. */
    void (*trip)(const struct tripwire *wire, const struct tripwire_hit *hit);

    /* The rest are the caller's. */
    const void *owner;
    const struct frames *frames;
    const char *what;
    uint64_t number;
};

void tripwire_arm(unsigned index, const struct tripwire *wire);
void tripwire_disarm(unsigned index);

/* NULL if it is not armed. A hit takes microseconds, so a wire disarms itself after a few. */
const struct tripwire *tripwire_at(unsigned index);

/* Whether the last arming has worked. */
bool tripwires_work(void);

void tripwires_after_fork(void);
