/* Access to memory that may be unmapped. The kernel makes it, so a bad address raises no signal. */
#pragma once

#include "base/util.h"

/* For a sandbox that kills the caller of process_vm_readv(), and does not just fail the call. */
void guarded_use_pipes(void);

/* Both return false for a bad address, and keep errno. `word` must be aligned. */
bool guarded_copy(void *to, const void *from, size_t length);
bool guarded_is_writable(void *word);
