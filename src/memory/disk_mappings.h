/*
 * Shared mappings of files that are written back to a disk. Linux has refused to pin those for
 * writing since 6.5, because the file system would not learn of a card's writes. See
 * writable_file_mapping_allowed() in its mm/gup.c.
 */
#pragma once

#include "base/util.h"

/* For the stand-ins: after a shared mapping of any file, and after mremap(). Both keep errno. */
void disk_mappings_note(int fd, uintptr_t start, size_t length);
void disk_mappings_follow(uintptr_t from, uintptr_t to, size_t length);

bool disk_mappings_overlap(uintptr_t start, size_t length);
