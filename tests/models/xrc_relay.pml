/*
 * XRC between processes. The packets for an XRC receive QP arrive at the process that made it (the
 * owner), but only the process that has a packet's SRQ can execute it. The owner relays the packet
 * there through a ring. A proxy responder in that process works on the QP's state in shared memory,
 * with no lock, and answers the requester itself. So when the next packet is for another process,
 * the owner holds it back until the last executor has emptied its ring and sent its answers.
 *
 * There are three processes, of which the owner is number 0. Each packet is a SEND or a READ, for
 * an SRQ in any of them. Checked:
 *   - only one process at a time works on the QP;
 *   - packets are executed in the order in which they arrived;
 *   - answers are sent in that order too;
 *   - every packet is answered in the end.
 * Each executor answers through a ring of its own, so the requester may still read the answers in
 * another order. It treats that as it would on a network that reorders packets.
 *
 * It stands for these functions:
 *   src/adapter/xrc/relay.c   xrc_receive(), pass_on(), executor_is_done(), hold(),
 *                             xrc_release_held()
 *   src/adapter/xrc/proxy.c   xrc_receive_relayed()
 *   src/link/shm/ring.c       ring_receive()
 *   src/hca/responder.c       responder_receive()
 *   src/hca/replies.c         replies_run()
 * They hand over by release stores and acquire loads, so the model needs no store buffers. It
 * leaves out messages of several packets, NAKs, retransmissions, resets and deaths.
 *
 * -DWITHOUT_RULE leaves one rule out, and then a check must fail.
 */
#define PACKETS 3 /* their PSNs count from 1 */
#define OWNER   0

/* What each packet asks for, by PSN. */
byte srq_process[PACKETS + 1];
bool is_read[PACKETS + 1];

/* The ring from the owner to each other process. A packet keeps its slot until it is executed. */
chan ring[3] = [2] of { byte };
byte produced[3], consumed[3];

/* The QP's state in shared memory. */
byte expected_psn = 1;
bool owes_reply;

/* Only for the checks. */
byte executors, answered_psn;

inline begin_work() {
    atomic { executors++; assert(executors == 1) }
}

inline responder_receive(psn) {
    begin_work();
    assert(psn == expected_psn);
    atomic {
        if
        :: is_read[psn] -> responses ! psn; ack_owed = false
        :: else -> ack_owed = true
        fi
    };
    owes_reply = true;
    expected_psn = psn + 1;
    executors--
}

inline answer(psn) {
    atomic { assert(psn > answered_psn); answered_psn = psn; psn = 0 }
}

#define HAS_ANSWERS (ack_owed || len(responses) > 0)

inline replies_run() {
    begin_work();
#ifdef WITHOUT_ANSWER_FIRST
    owes_reply = false;
#endif
    do
    :: responses ? answer_psn -> answer(answer_psn)
    :: empty(responses) -> break
    od;
    if
    :: ack_owed -> answer_psn = expected_psn - 1; answer(answer_psn); ack_owed = false
    :: else
    fi;
    atomic {
#if !defined(WITHOUT_ANSWER_FIRST) && !defined(WITHOUT_CLEARING)
        owes_reply = false;
#endif
        executors--
    }
}

inline check_ring() {
#ifndef WITHOUT_RING_CHECK
    may_pass = may_pass && consumed[executor] >= last_sent
#else
    skip
#endif
}

inline check_answers() {
#ifndef WITHOUT_ANSWER_CHECK
    may_pass = may_pass && !owes_reply
#else
    skip
#endif
}

inline executor_is_done() {
    if
    :: executor == OWNER ->
        if
        :: HAS_ANSWERS -> replies_run()
        :: true /* it has none, or the requester's ring is full */
        fi;
        check_answers()
    :: else ->
#ifndef WITHOUT_CHECK_ORDER
        check_ring();
        check_answers()
#else
        check_answers();
        check_ring()
#endif
    fi
}

/* Leaves `may_pass` false if the packet must wait. */
inline pass_on(psn) {
    may_pass = true;
    if
    :: srq_process[psn] != executor -> executor_is_done()
    :: else
    fi;
    if
    :: may_pass && srq_process[psn] == OWNER -> responder_receive(psn); executor = OWNER
    :: may_pass && srq_process[psn] != OWNER ->
        atomic {
            if
            :: produced[srq_process[psn]] - consumed[srq_process[psn]] < 2 ->
                executor = srq_process[psn];
                ring[executor] ! psn;
                produced[executor]++;
                last_sent = produced[executor]
            :: else -> may_pass = false
            fi
        }
    :: else
    fi
}

inline xrc_receive() {
    if
#ifndef WITHOUT_QUEUE
    :: len(held) > 0 -> may_pass = false
#endif
    :: else -> pass_on(arrived)
    fi;
    if
    :: !may_pass -> held ! arrived; will_recheck = true
    :: else
    fi
}

inline xrc_release_held() {
    do
    :: held ? <first> ->
        pass_on(first);
        if
        :: may_pass -> held ? _
        :: else -> break
        fi
    :: empty(held) -> break
    od;
#ifndef WITHOUT_RECHECK
    will_recheck = len(held) > 0
#else
    will_recheck = false
#endif
}

/* The `accept` label makes it an error to hold a packet for ever, if the others get their turns. */
active proctype owner() {
    chan held = [PACKETS] of { byte };
    chan responses = [PACKETS] of { byte };
    byte arrived, first, executor = OWNER, last_sent, answer_psn;
    bool may_pass, will_recheck, ack_owed;

end:
    do
    :: atomic {
            arrived < PACKETS ->
            arrived++;
            select(first : 0 .. 2);
            srq_process[arrived] = first;
            first = 0;
            if
            :: is_read[arrived] = true
            :: skip
            fi
        };
        xrc_receive()
    :: HAS_ANSWERS -> replies_run()
    :: will_recheck ->
        xrc_release_held();
        if
        :: arrived == PACKETS && !HAS_ANSWERS ->
accept:
            skip
        :: else
        fi
    od
}

active [2] proctype proxy() {
    chan responses = [PACKETS] of { byte };
    byte relayed, answer_psn;
    bool ack_owed;

end:
    do
    :: ring[_pid] ? relayed ->
#ifndef WITHOUT_EXECUTION_FIRST
        responder_receive(relayed);
        consumed[_pid]++;
#else
        consumed[_pid]++;
        responder_receive(relayed);
#endif
        relayed = 0
    :: HAS_ANSWERS -> replies_run()
    od
}

/* `timeout` holds when nothing else can move. */
active proctype observer() {
    timeout;
    assert(answered_psn == PACKETS)
}
