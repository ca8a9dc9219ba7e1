/* Reading and replacing small files whole. These exit on failure. */
#pragma once

#include <stddef.h>

/* Its text, which the caller frees; or NULL if there is no such file. */
char *read_text(const char *path);

/* In one step. An older file's owner and mode stay, and all may read a new one. NULL removes it. */
void replace_text(const char *path, const char *text);
