/*
 * The lease and the doorbells, which decide who looks at an adapter's rings.
 *
 * While a program polls, it holds a lease, and its peers ring no doorbell. Otherwise the progress
 * thread sets `needs_doorbell`, looks at the rings once more, and sleeps. A peer that sees a lease
 * skips its fence too, so its packet may still be in its store buffer when the lease ends. For that
 * packet the thread takes a second look, 500 microseconds later.
 *
 * The model has one adapter, with its program and its progress thread, and one peer. Either the
 * peer sends packets, or the adapter does, through a ring so small that it has to wait for room.
 * The program polls, posts and arms its CQ in any order, and may stop for good after any call.
 * Checked: everybody goes to sleep in the end, and by then every packet has been received, and none
 * waits to be sent.
 *
 * It stands for these functions:
 *   src/adapter/progress.c   lease_end(), progress_work(), progress_kick()
 *   src/adapter/thread.c     run_thread(), take_turn()
 *   src/adapter/calls.c      shard_poll(), shard_post(), shard_expect_sleep(), shard_leave()
 *   src/link/shm/traffic.c   touch(), shm_flush()
 *   src/link/shm/ring.c      ring_has_room()
 * It leaves out retry timers, ACKs that are held back, traffic in both directions at once, parked
 * rings, and the network.
 *
 * It makes two assumptions about time. No store stays in a buffer for 500 microseconds. And
 * lease_end() does not pause for that long between reading the clock and ending the lease;
 * -DWITHOUT_PROMPT_END drops this one.
 *
 * -DWITHOUT_RULE leaves one rule out, and then a check must fail.
 */
#define PACKETS 2
#define CALLS   3 /* that the program makes, at most */

#define PEER    0
#define ADAPTER 1 /* whichever of its threads holds the lock */
#define CPUS    2

#define PEER_PRODUCED  0
#define PEER_CONSUMED  1
#define NEEDS_DOORBELL 2
#define VARIABLES      3

#include "store_buffers.pml"

/* Also shared, but written only by sequentially consistent operations. */
bool is_leased, producer_waits;

/* Whichever side sends first is the only one that sends, which keeps the search small. */
#define PEER_MAY_SEND    (peer_produced < PACKETS && posted == 0)
#define PROGRAM_MAY_SEND (posted < PACKETS && peer_produced == 0)

/* The peer's own counts, which may be ahead of what memory shows. */
byte peer_produced, peer_consumed;

/* The adapter. `has_work` says that its QP waits for a turn, and not for room in the ring. */
byte consumed, posted, produced;
bool is_locked, doorbell, is_kicked = true, has_work, has_polled;

/* The second look becomes due once memory shows what the peer had done when it was planned. */
bool plans_second_look;
byte produced_by_then, consumed_by_then;

#define SECOND_LOOK_MAY_BE_DUE                                                                     \
    (plans_second_look && memory[PEER_PRODUCED] >= produced_by_then &&                             \
     memory[PEER_CONSUMED] >= consumed_by_then)

inline lock() {
    atomic { !is_locked -> is_locked = true }
}

inline unlock() {
    is_locked = false
}

inline progress_kick() {
    atomic { doorbell = doorbell || !is_kicked; is_kicked = true }
}

/* A turn is bounded: here, to one packet. */
inline qp_turn() {
    if
    :: produced < posted && produced > memory[PEER_CONSUMED] ->
#ifndef WITHOUT_PRODUCER_WAITS
        if
        :: !producer_waits -> producer_waits = true
        :: else
        fi
#else
        skip
#endif
    :: else
    fi;
    atomic {
        if
        :: produced < posted && produced == memory[PEER_CONSUMED] ->
            produced++; has_work = produced < posted
        :: else -> has_work = false
        fi
    }
}

/* A pass is bounded too: here, to one packet received. */
inline progress_work() {
    atomic {
        is_busy = has_work;
        if
        :: consumed < memory[PEER_PRODUCED] -> consumed++; is_busy = true
        :: else
        fi
    };
    qp_turn()
}

inline plan_second_look() {
#ifndef WITHOUT_SECOND_LOOK
    if
    :: is_leased ->
        plans_second_look = true; produced_by_then = peer_produced; consumed_by_then = peer_consumed
    :: else
    fi
#else
    skip
#endif
}

inline lease_end() {
#ifndef WITHOUT_PROMPT_END
    atomic { plan_second_look(); is_leased = false };
#else
    atomic { plan_second_look() };
    is_leased = false;
#endif
#ifndef WITHOUT_OWN_FENCE
    memory[NEEDS_DOORBELL] = true;
#else
    store(ADAPTER, NEEDS_DOORBELL, true);
#endif
#ifndef WITHOUT_LAST_LOOK
    progress_work()
#else
    skip
#endif
}

active proctype program() {
    byte calls;
    bool is_busy;

    do
    :: calls < CALLS ->
        lock();
        if
        :: has_polled = true; /* ibv_poll_cq */
            if
            :: progress_work()
            :: skip /* the CQ already has all that the program asks for */
            fi
        :: atomic { /* ibv_post_send, of one request or of all */
                PROGRAM_MAY_SEND ->
                if
                :: posted++
                :: posted = PACKETS
                fi
            };
            qp_turn()
        :: has_polled = false; /* ibv_req_notify_cq */
            if
            :: is_leased ->
                lease_end();
                if
                :: is_busy -> progress_kick()
                :: else
                fi
            :: else
            fi
        fi;
        atomic {
#ifndef WITHOUT_HAND_OVER
            if
            :: !is_leased && has_work -> progress_kick()
            :: else
            fi;
#endif
            unlock();
            calls++; is_busy = false
        }
    :: calls = 0; break
    od
}

mtype = { AT_ONCE, AFTER_LEASE_TIME, AT_SECOND_LOOK, NEVER };

/* One poll may be enough to earn a lease, or may not. */
inline take_turn() {
    atomic {
        if
        :: !lease_expired && (is_leased || has_polled) -> grants_lease = true
        :: lease_expired || !is_leased
        fi;
        has_polled = has_polled && grants_lease == is_leased;
        lease_expired = false
    };
    atomic { fence(ADAPTER); memory[NEEDS_DOORBELL] = false };
    atomic {
        is_leased = is_leased || grants_lease;
        if
        :: SECOND_LOOK_MAY_BE_DUE ->
            plans_second_look = false; produced_by_then = 0; consumed_by_then = 0
        :: wakes != AT_SECOND_LOOK || !SECOND_LOOK_MAY_BE_DUE
        fi
    };
    progress_work();
    if
    :: !grants_lease && (is_leased || !(is_busy && has_work)) -> lease_end()
    :: else
    fi;
    atomic {
        if
#ifndef WITHOUT_LEASE_TIMER
        :: grants_lease -> wakes = AFTER_LEASE_TIME
#endif
#ifndef WITHOUT_ANOTHER_PASS
        :: !grants_lease && (is_busy || has_work) -> wakes = AT_ONCE
#endif
        :: else -> wakes = (plans_second_look -> AT_SECOND_LOOK : NEVER)
        fi;
        is_kicked = false; grants_lease = false; is_busy = false
    }
}

/* The `accept` label makes it an error for the thread to keep waking for ever. */
active proctype progress_thread() {
    mtype wakes = AT_ONCE;
    bool lease_expired, grants_lease, is_busy;

end:
    do
    :: atomic {
            if
            :: doorbell -> doorbell = false; wakes = AT_ONCE
            :: !doorbell && (wakes == AT_ONCE || wakes == AFTER_LEASE_TIME ||
                             wakes == AT_SECOND_LOOK && SECOND_LOOK_MAY_BE_DUE) ->
                lease_expired = is_leased
            fi
        };
accept:
        if
        :: lease_expired && has_polled ->
#ifndef WITHOUT_COUNT_RESTART
            has_polled = false;
#endif
            lease_expired = false; wakes = AFTER_LEASE_TIME
        :: true -> lock(); take_turn(); unlock()
        fi
    od
}

inline touch() {
    atomic { is_touched = !is_leased; has_news = has_news && is_touched }
}

inline peers_flush() {
    if
    :: !is_leased ->
#ifndef WITHOUT_PEER_FENCE
        fence(PEER);
#endif
        atomic { has_news = has_news || producer_waits; producer_waits = false };
        if
        :: atomic { has_news && memory[NEEDS_DOORBELL] -> memory[NEEDS_DOORBELL] = false };
            doorbell = true
        :: !has_news || !memory[NEEDS_DOORBELL]
        fi
    :: else
    fi;
    atomic { is_touched = false; has_news = false }
}

active proctype peer() {
    bool is_touched, has_news;

end:
    do
    :: atomic {
            PEER_MAY_SEND && nfull(buffer[PEER]) ->
            peer_produced++; store(PEER, PEER_PRODUCED, peer_produced); has_news = true
        };
        touch()
    :: atomic {
            peer_consumed < produced && nfull(buffer[PEER]) ->
            peer_consumed++; store(PEER, PEER_CONSUMED, peer_consumed)
        };
        touch()
    :: is_touched -> peers_flush()
    od
}

/* `timeout` holds when nothing else can move. A nudge, or any other event, may wake the thread. */
active proctype observer() {
    if
    :: doorbell = true
    :: skip
    fi;
    timeout;
    assert(consumed == peer_produced);
    assert(produced == posted)
}
