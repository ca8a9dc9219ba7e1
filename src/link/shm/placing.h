/*
 * Placing a delegated WRITE (hca/delegation.h), so that its requester can go on even if the placing
 * thread is stopped half way.
 *
 * The copy is a *restartable sequence* (rseq(2)) whose last instruction stores the last word. If
 * the thread loses its CPU before that, the kernel makes it start again, and so look at the QP's
 * sequence word again. Its program counter tells another process on which side of that store it has
 * stopped.
 */
#pragma once

#include "fabric/layout.h"

/* Fills in where the code is. Leaves zeroes if this processor, kernel or libc cannot do it. */
void placing_describe(struct placing_code code[PLACING_VARIANTS]);

/*
 * Changes `*word` from `before` to `during`, copies, and changes it to `after`. Returns whether it
 * has copied. If another process changes the word meanwhile, the word stays as that left it.
 */
bool placing_copy(_Atomic uint64_t *word, uint64_t before, uint64_t during, uint64_t after,
                  uint8_t *to, const uint8_t *from, size_t length);

/* Whether this thread may call that. */
bool placing_is_possible(void);

/* For another process's thread that is in placing_copy(): 1 if it has copied, 0 if not, or -EBUSY.
 */
int placing_has_copied(const struct placing_code code[PLACING_VARIANTS], pid_t process,
                       pid_t thread);
