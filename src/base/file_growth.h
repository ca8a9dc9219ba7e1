/*
 * Growing a file beyond RLIMIT_FSIZE raises SIGXFSZ, which would end somebody else's process.
 * Between these two calls it only fails, with EFBIG. Both keep errno.
 */
#pragma once

#include <stdbool.h>

/* Returns what file_growth_end() needs. */
bool file_growth_begin(void);
void file_growth_end(bool has_blocked_signal);

/* A write() that raises neither SIGXFSZ nor SIGPIPE, and is no cancellation point. */
long write_without_signal(int fd, const void *bytes, unsigned long length);

/* Gives a file real space, so that a full disk is an error now and no SIGBUS later. 0 or -errno. */
int file_reserve(int fd, long offset, long size);
