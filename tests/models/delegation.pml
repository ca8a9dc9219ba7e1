/*
 * Delegated WRITEs. The requester has put two in the ring, and may recall them at any time, to copy
 * them itself. The target places each in a restartable sequence, and may lose its CPU anywhere, for
 * a while or for ever.
 *
 * Checked: each WRITE lands once and in order, and the requester finishes both even if the target
 * never runs again.
 *
 * It stands for recall(), settle_doubt(), take_back() and delegation_take_write() in
 * src/hca/delegation.c, and for src/link/shm/placing.c. All changes of the word are atomic.
 *
 * -DWITHOUT_RULE leaves one rule out, and then a check must fail.
 */
#define WRITES 2

/* The sequence word is the expected PSN and these. */
#define BUSY     16
#define DOUBTED  32
#define RECALLED 64
#define PSN(word) ((word) & 15)

byte word, landed;

/* The target's thread, as the kernel knows it. */
mtype = { outside, at_start, at_store, at_end };
mtype counter = outside;
bool is_stopped;

inline land(psn) {
    assert(landed == psn); landed++
}

active proctype scheduler() {
end:
    do
    :: atomic {
        !is_stopped -> is_stopped = true;
#ifndef WITHOUT_RESTART
        if
        :: counter == at_store -> counter = at_start
        :: else
        fi
#endif
    }
    :: is_stopped -> is_stopped = false
    :: break
    od
}

active proctype target() {
    byte psn;

end:
    do
    :: atomic { !is_stopped && psn < WRITES && counter == outside ->
        if
        :: word == psn -> counter = at_start
#ifdef WITHOUT_DROPPING
        :: word & RECALLED -> land(psn)
#endif
        :: word & RECALLED -> psn++
        :: word == (psn | BUSY | DOUBTED) -> word = psn
        :: else -> assert(false)
        fi
    }
    :: atomic { !is_stopped && counter == at_start ->
        if
        :: word == psn || word == (psn | BUSY) -> word = psn | BUSY; counter = at_store
        :: word == (psn | BUSY | DOUBTED) -> word = psn /* and it tries again */
        :: else -> counter = outside
        fi
    }
    :: atomic { !is_stopped && counter == at_store -> land(psn); counter = at_end }
    :: atomic { !is_stopped && counter == at_end ->
        if
        :: (word & ~DOUBTED) == (psn | BUSY) -> word = psn + 1
        :: else
        fi;
        psn++; counter = outside
    }
    od
}

inline change(from, to, has_changed) {
    atomic {
        has_changed = (word == from);
        if
        :: has_changed -> word = to
        :: else
        fi
    }
}

inline settle_doubt() {
#ifndef WITHOUT_DOUBT
    change(seen, seen | DOUBTED, is_done);
    seen = seen | DOUBTED;
#else
    is_done = true;
#endif
    if
    :: is_done ->
        atomic { found = (is_stopped -> counter : outside) };
        if
#ifndef WITHOUT_END_CHECK
        :: found == at_end -> change(seen, PSN(seen) + 1, is_done)
#else
        :: found == at_end -> change(seen, PSN(seen), is_done)
#endif
        :: found == at_start || found == at_store -> change(seen, PSN(seen), is_done)
        :: else
        fi
    :: else
    fi
}

active proctype requester() {
    byte seen;
    mtype found;
    bool is_done;

    do
    :: seen = word;
        if
        :: PSN(seen) == WRITES -> break
#ifdef WITHOUT_BUSY_CHECK
        :: seen & BUSY -> word = PSN(seen) | RECALLED; break
#endif
#ifndef WITHOUT_SETTLING
        :: seen & BUSY -> settle_doubt()
#else
        :: seen & BUSY -> word != seen
#endif
        :: seen < WRITES ->
            change(seen, seen | RECALLED, is_done);
            if
            :: is_done -> break
            :: else
            fi
        fi
    od;
    do
    :: PSN(word) < WRITES -> land(PSN(word)); word++
    :: else -> break
    od;
    assert(landed == WRITES)
}
