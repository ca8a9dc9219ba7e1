/*
 * What freeing a block may do to its pages. Allocators that call munmap() and madvise() are seen
 * there. Those of glibc, musl and the sanitizers go straight to the kernel, and are foreseen here.
 *
 * Pages that the allocator keeps must stay where they are: a registration cache that sees no
 * unmapping goes on using its key for the next block at that address, as it may on a card.
 */
#pragma once

#include "memory/changes.h"

/* Says whose free() is the next after ours. Until then, and for any but libc's, nothing is done. */
void heap_meet_allocator(void (*next_free)(void *));

/* Where glibc's main heap ends. */
uintptr_t heap_break(void);

/* For when the program has changed glibc's thresholds. */
void heap_forget_tuning(void);

/* These call `next` and see to the pins. Only for when anything is pinned. */
void heap_free(void *block, void (*next)(void *));
void *heap_reallocate(void *block, size_t size, void *(*next)(void *, size_t));
