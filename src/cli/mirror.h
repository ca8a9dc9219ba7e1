/*
 * A *mirror* is a directory that is like /sys. It has a copy of what the library adds there, and
 * links to all the rest. Each file changes in one step. These exit on failure.
 */
#pragma once

/* Takes a directory that is new, empty or a former mirror. Returns its descriptor. */
int mirror_open(const char *directory);

void mirror_update(int mirror);
