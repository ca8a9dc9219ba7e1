/* Touching memory that may not be mapped, without a signal handler: the kernel does the touching.
 */
#pragma once

#include "base/util.h"

/* For a sandbox that punishes process_vm_readv, rather than refuse it. */
void guarded_use_pipes(void);

/* Both keep errno. The word is an aligned one. */
bool guarded_copy(void *to, const void *from, size_t length);
bool guarded_is_writable(void *word);
