/*
 * The library's descriptors in somebody else's process, which may close or replace any number.
 *
 * A *kept* descriptor is ours alone. The stand-ins for close() and its kin spare it, and a forked
 * child closes it, or it would hide its parent's death. An *exposed* one, such as async_fd, is
 * given to the program. The program may close it, so we check that it is still ours before each
 * use.
 */
#pragma once

#include "base/util.h"

/*
 * Held from the opening of a descriptor until it is kept or closed, so that no other thread closes
 * it meanwhile. It nests, keeps errno, and is the innermost of all locks.
 */
void descriptors_lock(void);
void descriptors_unlock(void);

/* Takes a call that opens a close-on-exec descriptor. Yields its new number, or -1 with errno. */
#define descriptor_keep(opening) (descriptors_lock(), descriptor_keep_and_unlock(opening))
int descriptor_keep_and_unlock(int fd);

/*
 * False if a bare system call has closed a kept descriptor, and the program has opened something
 * else at its number. Ask before each write. One quick system call, no lock; keeps errno.
 */
bool descriptor_is_kept(int fd);

/* Closes a kept descriptor. Ignores -1, and keeps errno. */
void descriptor_close(int fd);

/* Closes one that was never kept. Keeps errno, and does not let the thread be cancelled. */
void descriptor_discard(int fd);

/* Like descriptor_keep(), but the number stays low. `owner` is any address that names the user. */
int descriptor_expose(int fd, const void *owner);
bool descriptor_is_exposed(int fd, const void *owner);
void descriptor_close_exposed(int fd, const void *owner);

/* The rest is for the stand-ins. */

/* False in a child that ran no fork handlers: after a vfork, the memory here is its parent's. */
bool descriptors_are_of_this_process(void);

/* Whether any was ever kept or exposed. Takes no lock and makes no system call. */
bool descriptors_are_in_use(void);

/* With the lock. The lowest kept descriptor in a range, or -1. */
int descriptor_first_kept(unsigned first, unsigned last);

/* With the lock, when the program closes or replaces a range. */
void descriptors_forget_exposed(unsigned first, unsigned last);

/* A hash of the file behind a descriptor, or 0 if it is closed. Keeps errno. */
uint64_t descriptor_identity(int fd);
