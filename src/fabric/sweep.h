/*
 * Nobody removes a fabric at its end, since its counters are wanted afterwards. Instead whoever
 * makes a new one in the default place clears away the user's oldest that have no process.
 */
#pragma once

/* `path` is the new one, and the names of the user's others start with its first `common` bytes. */
void fabric_sweep(const char *path, unsigned common);
