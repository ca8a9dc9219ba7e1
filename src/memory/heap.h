/*
 * Keeps registered pages when the program frees them. An allocator that calls munmap() or madvise()
 * is caught by those stand-ins. The allocators of glibc, musl and the sanitizers go straight to the
 * kernel, so this file predicts what they will do.
 *
 * Pages that the allocator keeps must stay where they are: a registration cache that sees no
 * unmapping goes on using its key for the next block at that address, as it may on a card.
 */
#pragma once

#include "memory/changes.h"

/* Names the free() that ours hides. Predictions are made only once that is known to be libc's. */
void heap_meet_allocator(void (*next_free)(void *));

/* Where glibc's main heap ends. */
uintptr_t heap_break(void);

/* For when the program has changed glibc's thresholds. */
void heap_forget_tuning(void);

/*
 * These call `next`, and keep the pinned pages that it drops. Call them only if anything is pinned.
 */
void heap_free(void *block, void (*next)(void *));
void *heap_reallocate(void *block, size_t size, void *(*next)(void *, size_t));
