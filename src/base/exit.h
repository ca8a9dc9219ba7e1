/*
 * The library's exit handlers. They run after all destructors, since those of other libraries come
 * after a preloaded one's and may still call verbs. On musl nothing runs so late, so there they run
 * as our destructor, and are told a status of 0.
 */
#pragma once

/* In the order in which they run. */
enum exit_rank {
    EXIT_ADAPTER,
    EXIT_STRICT, /* may end the process */
    EXIT_RANKS
};

/* Call it from a constructor. */
void exit_watch(enum exit_rank rank, void (*handler)(int status));
