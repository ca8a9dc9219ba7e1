/* Where the program made a call. */
#pragma once

#include "base/frames.h"
#include "base/util.h"

/* Return addresses outside this library, innermost first; zeroes after the last. */
struct stack {
    uintptr_t returns[MAX_FRAMES];
};

/* One for each distinct stack. It is never freed. */
struct site {
    struct stack stack;
    struct site *next;
    struct frames *frames; /* NULL until they are needed */
    uint64_t calls;        /* the rest are its users' */
    bool shares_buffers, has_broken_seal;
};

bool is_our_code(uintptr_t address);

/* These take no lock of ours and allocate nothing, so a signal handler may use them. */
void stack_take(struct stack *stack);
void stack_to_frames(const struct stack *stack, struct frames *frames);

/*
 * In a signal handler: the stack from the instruction that ends at `after`. Returns false if this
 * library made the access, by itself or by a call of libc.
 */
bool stack_take_interrupted(struct stack *stack, uintptr_t after);

/* The site of the program's current call, in nanoseconds once it is known. Needs the shard's lock.
 */
struct site *site_here(void);
const struct frames *site_frames(struct site *site);
