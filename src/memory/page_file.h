/*
 * Moving pages of this process onto a file that peers can map, and back. A page lies in the file at
 * the offset that equals its address, so regions may overlap freely. Contents are kept, but a store
 * that another thread makes during the move can be lost.
 */
#pragma once

#include "base/segment.h"
#include "memory/mappings.h"

struct page_file {
    int fd;
    dev_t device;
    ino_t inode;
    unsigned takes_until_count;
    bool has_room; /* for more mappings, at the last count */
    /* During a fork: the file's mappings, each with the address of its private copy as `offset`. */
    struct mappings copies;
};

/* Returns 0 or a negative errno. */
int page_file_create(struct page_file *file);

/*
 * Moves whole pages onto the file. Returns NULL, or the reason for a failure, after which some
 * pages may have moved.
 */
const char *page_file_take(struct page_file *file, uintptr_t start, uintptr_t end);

/* Makes private again what is mapped from this part of the file, wherever it is mapped by now. */
bool page_file_give_back(struct page_file *file, uintptr_t start, uintptr_t end);

/* Makes plain memory one mapping again, after parts of it were given back: mremap() needs that. */
void page_file_rejoin(uintptr_t start, uintptr_t end);

/* A child gets private copies, as they were at the fork. */
void page_file_before_fork(struct page_file *file);
void page_file_after_fork(struct page_file *file, bool in_child);
