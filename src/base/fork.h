/*
 * The library's fork handlers. They are registered after the allocator's and before any of the
 * program's. So the program's own may call verbs, or wait for threads that do; and whoever holds a
 * lock of ours can still allocate while a fork waits for it.
 */
#pragma once

/* In the order of their locks: outermost first. After the fork they run in reverse. */
enum fork_rank {
    FORK_ADAPTER,
    FORK_PINS,
    FORK_EVENTS,
    FORK_STRICT,
    FORK_TRACKING,
    FORK_SHARING,
    FORK_DESCRIPTORS,
    FORK_RANKS
};

struct fork_handlers {
    void (*before)(void);
    void (*in_parent)(void);
    void (*in_child)(void);
};

/* Call it from a constructor, so that no fork is under way. */
void fork_watch(enum fork_rank rank, struct fork_handlers handlers);

/* Takes the library's place in the order, if it has none yet. */
void fork_register(void);
