/* Faulting pages in, as a device does when it pins them. */
#pragma once

#include "base/util.h"

/* Changes no byte. Returns 0, or -EFAULT if a page is unmapped or lacks the permission. */
int pages_fault_in(uintptr_t start, size_t length, bool writing);
