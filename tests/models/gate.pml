/*
 * The gate, through which one process (the copier) writes into the memory of another (the owner).
 * The owner may revoke a key or a QP at any moment, and the copier may be stopped at any moment, by
 * a signal or a debugger, except inside the system call that copies.
 *
 * The kernel reads the lengths of the copy from the gate, so the owner can call a stopped copy off
 * by zeroing them ("cutting" it). With --zero-copy the copy is a memcpy, which cannot be called
 * off; the owner then moves its memory away from the shared pages.
 *
 * There are two regions, each with a key and a QP of its own, and the owner revokes the first.
 * Checked:
 *   - nothing lands in that region once the revocation has returned;
 *   - the revocation returns even if the copier stays stopped;
 *   - a copy that reports success has landed whole, and no copy fails without a reason;
 *   - the last word is never copied without the body before it, which would give it wrong bytes.
 *
 * It stands for these functions:
 *   src/link/shm/gate.c       gate_copy(), copy_mapped(), gate_revoke(), gate_close(), gate_cut(),
 *                             await_running_copy()
 *   src/hca/direct.c          direct_copy()
 *   src/adapter/route.c       revoke_access()
 *   src/adapter/zero_copy.c   zero_copy_revoke(), drop()
 * They order their accesses with sequentially consistent atomics, so the model needs no store
 * buffers. It assumes that /proc shows the owner whether the copier runs. It leaves out copies that
 * read the owner's memory, a second copier, a second revocation, and deaths.
 *
 * -DWITHOUT_RULE leaves one rule out, and then a check must fail.
 */
#define COPIES  3
#define REVOKED 0 /* the region */

/* The gate. Its state word has two bits, and `body` and `word` are the lengths of its iovec. */
bool is_copying, is_closed, body, word, gate_is_mapped;
bit gate_region;

/* The owner's tables. */
bool is_valid[2] = true, is_shared[2];
byte revocations;

/* The copier's thread, as the kernel knows it. */
bool is_stopped, is_in_kernel;

bool has_returned; /* the revocation */

inline land(part) {
    atomic {
        if
        :: is_mapped && !is_shared[region] /* into pages that the owner has left */
        :: else -> assert(!(region == REVOKED && has_returned)); part = true
        fi
    }
}

inline process_vm_writev() {
    is_in_kernel = true;
    copies_body = body;
    copies_word = word;
    assert(copies_body || !copies_word);
    if
    :: copies_body -> land(body_landed)
    :: else
    fi;
    if
    :: copies_word -> land(word_landed)
    :: else
    fi;
    is_whole = copies_body && copies_word;
    is_in_kernel = false
}

inline copy_mapped() {
    land(body_landed);
    if
    :: body -> land(word_landed)
    :: else
    fi;
    is_whole = true
}

inline gate_copy() {
    if
    :: is_closed -> goto done
    :: else
    fi;
    gate_region = region;
    gate_is_mapped = is_mapped;
    body = true;
    word = true;
    atomic {
        if
        :: is_closed -> goto done
        :: else -> is_copying = true
        fi
    };
    if
#ifndef WITHOUT_COUNT_CHECK
    :: revocations != revocations_seen
#endif
    :: else ->
        if
        :: is_mapped -> copy_mapped()
        :: else -> process_vm_writev()
        fi
    fi;
    is_copying = false;
    if
#ifndef WITHOUT_CUT_CHECK
    :: is_mapped && !body /* -EAGAIN */
#endif
    :: else ->
        if
        :: is_whole -> assert(body_landed && word_landed)
        :: else -> assert(revocations != revocations_seen) /* -EAGAIN, and not -EFAULT */
        fi
    fi
}

active proctype copier() provided (!is_stopped) {
    bit region;
    byte copies, revocations_seen;
    bool is_mapped, is_whole, copies_body, copies_word, body_landed, word_landed;

    atomic {
        if
        :: is_shared[0] = true; is_shared[1] = true /* --zero-copy */
        :: skip
        fi
    };
    do
    :: copies < COPIES ->
        if
        :: region = 0
        :: region = 1
        fi;
#ifndef WITHOUT_COUNT_FIRST
        revocations_seen = revocations;
#endif
        if
        :: is_valid[region] ->
            is_mapped = is_shared[region];
#ifdef WITHOUT_COUNT_FIRST
            revocations_seen = revocations;
#endif
            gate_copy()
        :: else
        fi;
done:
        atomic {
            copies++;
            region = 0; revocations_seen = 0; is_mapped = false; is_whole = false;
            copies_body = false; copies_word = false; body_landed = false; word_landed = false
        }
    :: else -> break
    od
}

inline await_running_copy() {
#ifndef WITHOUT_STOP_CHECK
    !is_copying || is_stopped
#else
    !is_copying
#endif
}

inline gate_cut() {
#ifndef WITHOUT_CUT_ORDER
    word = false;
    body = false
#else
    body = false;
    word = false
#endif
}

inline gate_revoke() {
    if
    :: is_copying ->
        atomic {
#ifndef WITHOUT_CLOSING
            is_closed = true;
#endif
            was_copying = is_copying
        };
        if
        :: was_copying && gate_region == REVOKED ->
            await_running_copy();
            if
            :: is_copying ->
#ifndef WITHOUT_CUT
                gate_cut();
#endif
#ifndef WITHOUT_SECOND_WAIT
                await_running_copy();
#endif
                is_stopped_in_memcpy = is_copying && gate_is_mapped
            :: else
            fi
        :: else
        fi;
        is_closed = false
    :: else
    fi
}

inline drop(dropped) {
    if
    :: is_copying && gate_is_mapped && gate_region == dropped -> gate_cut()
    :: else
    fi;
    is_shared[dropped] = false
}

inline zero_copy_revoke() {
    if
    :: revokes_key && is_shared[REVOKED] || is_stopped_in_memcpy ->
        revocations++;
        is_closed = true;
        await_running_copy();
        if
        :: !body && is_copying && gate_is_mapped -> drop(gate_region)
        :: else
        fi;
        if
        :: revokes_key && is_shared[REVOKED] -> drop(REVOKED)
        :: else
        fi;
        is_closed = false
    :: else
    fi
}

active proctype owner() {
    bool revokes_key, was_copying, is_stopped_in_memcpy;

    if
    :: revokes_key = true
    :: skip /* the QP goes to ERR or RESET */
    fi;
    is_valid[REVOKED] = false;
    revocations++;
    gate_revoke();
#ifndef WITHOUT_TAKING_PAGES
    zero_copy_revoke();
#endif
    has_returned = true
}

/* `timeout` holds when nothing else can move: the copier has then been stopped for long enough. */
active proctype debugger() {
end:
    do
    :: atomic { !is_in_kernel -> is_stopped = true };
        if
        :: true -> timeout; assert(has_returned)
        :: true
        fi;
        is_stopped = false
    :: break
    od
}
