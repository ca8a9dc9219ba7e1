/* Fitting the progress thread into somebody else's process. */
#pragma once

#include "base/util.h"

/* Starts a detached thread that takes none of the program's signals. Returns 0 or -errno. */
int thread_start(void *(*run)(void *), void *argument);

/*
 * On that thread: asks the scheduler to run it also while the program spins. Returns the CPU that
 * its creator was pinned to, or -1.
 */
int thread_ask_for_cpu(void);

/* On that thread, if it does all the work while the program spins on queues in a card's format. */
void thread_prepare_to_watch(void);

/* Moves the calling thread without pinning it. A real-time thread stays: it might not get away. */
void thread_move_to(int cpu);

bool thread_is_real_time(void);

/* Moves the calling thread to another CPU if it is on this one. False if it has no other. */
bool thread_keep_off(int cpu);

/* From any thread: keeps ours above a real-time priority of the program's, or the caller's. */
void thread_outrank(int priority);
void thread_outrank_caller(void);

/* In a forked child, where the caller has become the main thread. */
void thread_mark_main(void);

/* Has `notify` called when the main thread leaves by pthread_exit(). */
void thread_watch_main(void (*notify)(void));
bool thread_main_has_left(void);

/* After that, on that thread: ends the process, as libc would have, if the program's last is gone.
 */
void thread_exit_if_alone(void);
