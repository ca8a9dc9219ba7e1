/*
 * The library's fork handlers. They are registered before any of the program's, so they run last
 * before a fork and first after it, and the program's own may call verbs or wait for threads that
 * do. An allocator may hold all its locks by then, so a handler must not call malloc() or free().
 */
#pragma once

/* In the order of their locks: outermost first. After the fork they run in reverse. */
enum fork_rank { FORK_HOST, FORK_PINS, FORK_EVENTS, FORK_STRICT, FORK_DESCRIPTORS, FORK_RANKS };

struct fork_handlers {
    void (*before)(void);
    void (*in_parent)(void);
    void (*in_child)(void);
};

/* Call it from a constructor, so that no fork is under way. */
void fork_watch(enum fork_rank rank, struct fork_handlers handlers);

/* Takes the library's place in the order, if it has none yet. */
void fork_register(void);
