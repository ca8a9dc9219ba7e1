/*
 * The favoured lock. One thread, the favourite, enters by raising a flag and then checking that it
 * is still favoured, with no fence between the two. Any other thread takes an ordinary lock, ends
 * the favour, calls membarrier() to empty the favourite's store buffer, and waits for the flag to
 * fall.
 *
 * Each thread takes the lock as often as it likes, with or without a deadline. Any acquisition of
 * the ordinary lock may be the one that earns the favour. Checked: no two threads are inside
 * together, and no thread waits for ever while the others have stopped.
 *
 * It stands for these functions of src/base/favoured_lock.[ch]: favoured_lock_acquire(),
 * favoured_lock_acquire_plain(), favoured_lock_try_until(), end_favour() and
 * favoured_lock_release(). The ordinary lock is taken to be correct, and membarrier() to succeed.
 *
 * -DWITHOUT_RULE leaves one rule out, and then a check must fail.
 */
#define CPUS 3 /* one for each thread */

#define FAVOURITE           0 /* a thread's number plus one, or 0 */
#define IS_FAVOURING        1
#define FAVOURITE_IS_INSIDE 2
#define VARIABLES           3

#include "store_buffers.pml"

#define IS_FAVOURITE (memory[FAVOURITE] == self + 1)

bool plain_is_held;
byte threads_inside;

inline lock_plain() {
    atomic { empty(buffer[self]) && !plain_is_held -> plain_is_held = true }
}

inline unlock_plain() {
    atomic { fence(self); plain_is_held = false }
}

inline membarrier() {
#ifndef WITHOUT_MEMBARRIER
    fence(0); fence(1); fence(2)
#else
    skip
#endif
}

inline end_favour(has_deadline) {
    memory[IS_FAVOURING] = false;
    membarrier();
    if
    :: !memory[FAVOURITE_IS_INSIDE]
#ifdef WITHOUT_WAIT
    :: true
#endif
    :: has_deadline && memory[FAVOURITE_IS_INSIDE] ->
#ifndef WITHOUT_FAVOUR_RESTORED
        memory[IS_FAVOURING] = true;
#endif
        gave_up = true
    fi
}

inline acquire_plain() {
    lock_plain();
    if
    :: memory[IS_FAVOURING] -> end_favour(false)
    :: else
    fi;
    if
#ifndef WITHOUT_ONE_FAVOURITE
    :: !memory[FAVOURITE] || IS_FAVOURITE ->
#else
    :: true ->
#endif
        memory[FAVOURITE] = self + 1;
        memory[IS_FAVOURING] = true
    :: true /* its streak is too short */
    fi
}

inline acquire() {
    if
    :: IS_FAVOURITE ->
#ifndef WITHOUT_COMPILER_BARRIER
        store(self, FAVOURITE_IS_INSIDE, true);
        is_favoured = memory[IS_FAVOURING];
#else
        is_favoured = memory[IS_FAVOURING];
        store(self, FAVOURITE_IS_INSIDE, true);
#endif
        if
        :: is_favoured -> is_favoured = false
        :: else ->
#ifndef WITHOUT_BACKING_OUT
            store(self, FAVOURITE_IS_INSIDE, false);
#endif
            acquire_plain()
        fi
    :: else -> acquire_plain()
    fi
}

inline try_until() {
    if
    :: lock_plain();
        if
        :: memory[IS_FAVOURING] && !IS_FAVOURITE -> end_favour(true)
        :: else
        fi;
        if
        :: gave_up -> unlock_plain()
        :: else
        fi
    :: plain_is_held -> gave_up = true
    fi
}

inline release() {
    if
#ifndef WITHOUT_FLAG_CHECK_AT_RELEASE
    :: IS_FAVOURITE && LOAD(self, FAVOURITE_IS_INSIDE) ->
#else
    :: IS_FAVOURITE ->
#endif
        store(self, FAVOURITE_IS_INSIDE, false)
    :: else -> unlock_plain()
    fi
}

active [CPUS] proctype thread() {
    byte self = _pid - CPUS;
    bool is_favoured, gave_up;

    do
    :: true ->
        if
        :: true -> acquire()
        :: true -> try_until()
        fi;
        if
        :: gave_up -> gave_up = false
        :: else ->
            atomic { threads_inside++; assert(threads_inside == 1) };
            threads_inside--;
            release()
        fi
    :: break
    od
}
