/*
 * The favoured lock. One thread, the favourite, enters by raising its seat's flag and checking that
 * it is still favoured, with no fence between the two. Any other thread takes an ordinary lock, ends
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

#define FAVOURED        0 /* a thread's number plus one, or 0 */
#define IS_INSIDE(seat) (seat)
#define VARIABLES       (1 + CPUS)

#ifndef WITHOUT_OWN_SEATS
#define SEAT_OF(favourite) (favourite)
#else
#define SEAT_OF(favourite) 1
#endif

#include "store_buffers.pml"

#define IS_FAVOURITE (memory[FAVOURED] == self + 1)
#define MY_FLAG      IS_INSIDE(SEAT_OF(self + 1))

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
    former = memory[FAVOURED];
    memory[FAVOURED] = 0;
    membarrier();
    if
    :: !memory[IS_INSIDE(SEAT_OF(former))]
#ifdef WITHOUT_WAIT
    :: true
#endif
    :: has_deadline && memory[IS_INSIDE(SEAT_OF(former))] ->
#ifndef WITHOUT_FAVOUR_RESTORED
        memory[FAVOURED] = former;
#endif
        gave_up = true
    fi;
    former = 0
}

inline get_past_favourite(has_deadline) {
    if
    :: memory[FAVOURED] && !IS_FAVOURITE -> end_favour(has_deadline)
    :: else
    fi
}

inline acquire_plain() {
    lock_plain();
    get_past_favourite(false);
    if
    :: memory[FAVOURED] = self + 1
    :: true /* its streak is too short */
    fi
}

inline acquire() {
    if
    :: IS_FAVOURITE ->
#ifndef WITHOUT_COMPILER_BARRIER
        store(self, MY_FLAG, true);
        is_seated = IS_FAVOURITE;
#else
        is_seated = IS_FAVOURITE;
        store(self, MY_FLAG, true);
#endif
        if
        :: is_seated
        :: else ->
#ifndef WITHOUT_BACKING_OUT
            store(self, MY_FLAG, false);
#endif
            acquire_plain()
        fi
    :: else -> acquire_plain()
    fi
}

inline try_until() {
    if
    :: lock_plain();
        get_past_favourite(true);
        if
        :: gave_up -> unlock_plain()
        :: else
        fi
    :: plain_is_held -> gave_up = true
    fi
}

inline release() {
    if
#ifndef WITHOUT_LEAVING_AS_ENTERED
    :: is_seated ->
#else
    :: IS_FAVOURITE ->
#endif
        store(self, MY_FLAG, false)
    :: else -> unlock_plain()
    fi;
    is_seated = false
}

active [CPUS] proctype thread() {
    byte self = _pid - CPUS;
    byte former;
    bool is_seated, gave_up;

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
