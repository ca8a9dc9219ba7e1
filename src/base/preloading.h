/*
 * What makes the library present in a program that is started: its entry in LD_PRELOAD, and an
 * option for AddressSanitizer. These allocate nothing, so a child of vfork() may call them.
 */
#pragma once

#include "base/util.h"

#define PRELOAD_LIBRARY    "libsofthca.so"
#define PRELOAD_SEPARATORS " :"

/* A program linked to the shared AddressSanitizer otherwise refuses to start after a preload. */
#define PRELOAD_ASAN_OPTION "verify_asan_link_order"
#define PRELOAD_ASAN_VALUE  PRELOAD_ASAN_OPTION "=0"

/* The entry that names our library, in whatever directory, and its length; or NULL. */
const char *preload_list_find(const char *list, size_t *length);

/* Writes the list with `library` in its place. `out` needs room for both, and two more bytes. */
void preload_list_add(char *out, const char *list, const char *library);
