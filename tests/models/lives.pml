/*
 * The rules of src/adapter/qp_life.c, for Spin. A requester and a responder share two rings, and
 * each may pause at any step. Every life of the connection starts with the same PSN, so a packet
 * does not show which life it is from: `life` in a packet is only for the assertions.
 *
 * -DWITHOUT_RULE leaves one rule out, and then an assertion must fail.
 */
mtype = { REQUEST, ACK, DISCONNECT, OTHER };

chan to_responder = [2] of { mtype, byte };
chan to_requester = [2] of { mtype, byte };

/* One ACK that found the ring full, and how many of the ring's packets are before it. */
bool has_spill;
byte spill_life, spill_after;

/* The requester. */
byte requester_life = 1;
bool is_outstanding, has_completed, is_held, is_disconnected;

/* The responder. All but `owed_life` is published. */
byte responder_life = 1, owed_life;
bool receives = true, has_executed, owes_ack;

/* What the programs tell each other by other means. */
bool requester_was_reset, responder_is_ready, message_was_seen;

inline take_ack(life) {
    if
    :: is_outstanding -> assert(life == requester_life); is_outstanding = false; has_completed = true
    :: else
    fi
}

inline take_spill() {
    if
    :: has_spill && spill_after == 0 -> has_spill = false; take_ack(spill_life)
    :: else
    fi
}

inline requester_takes_one() {
    to_requester ? kind, life;
    if
    :: kind == ACK -> take_ack(life)
    :: kind == DISCONNECT ->
#ifndef WITHOUT_SPILL_ORDER
        take_spill();
#endif
        assert(has_completed); /* the program sees the event, and then looks at its CQ */
        is_disconnected = true
    :: else
    fi;
    if
    :: spill_after > 0 -> spill_after--
    :: else
    fi
}

inline requester_takes_in() {
    do
    :: len(to_requester) > 0 -> requester_takes_one()
    :: else -> break
    od;
    take_spill()
}

/* A slot counts as passed only once its packet is executed. */
inline responder_takes_one() {
    atomic {
        to_responder ? kind, life;
        if
        :: receives && !has_executed ->
            assert(life == responder_life);
            has_executed = true; owes_ack = true; owed_life = life
        :: else
        fi
    }
}

inline responder_takes_in() {
#ifndef WITHOUT_TAKE_IN
    do
    :: len(to_responder) > 0 -> responder_takes_one()
    :: else -> break
    od
#else
    skip
#endif
}

inline send_last_answer() {
    if
    :: owes_ack ->
        atomic {
            if
            :: len(to_requester) < 2 -> to_requester ! ACK, owed_life
#ifndef WITHOUT_SPILL
            :: else -> has_spill = true; spill_life = owed_life; spill_after = len(to_requester)
#else
            :: else
#endif
            fi
        };
        owes_ack = false
    :: else
    fi
}

/* Each side's progress runs between its program's calls, for as long as it likes. */
#define REQUESTER_UNTIL(condition)                                                                 \
    do                                                                                             \
    :: nempty(to_requester) -> requester_takes_one()                                               \
    :: has_spill && spill_after == 0 -> take_spill()                                               \
    :: is_held && empty(to_responder) ->                                                           \
        if                                                                                         \
        :: !owes_ack -> requester_takes_in(); is_held = false                                      \
        :: else                                                                                    \
        fi                                                                                         \
    :: condition -> break                                                                          \
    od

#define RESPONDER_UNTIL(condition)                                                                 \
    do                                                                                             \
    :: nempty(to_responder) -> responder_takes_one()                                               \
    :: owes_ack && nfull(to_requester) -> to_requester ! ACK, owed_life; owes_ack = false          \
    :: nfull(to_requester) && others < 2 -> to_requester ! OTHER, 0; others++                      \
    :: condition -> break                                                                          \
    od

proctype requester(bool reconnects) {
    mtype kind;
    byte life;

    is_outstanding = true;
    to_responder ! REQUEST, requester_life;
    if
    :: reconnects ->
        REQUESTER_UNTIL(true);
        requester_takes_in();
        is_outstanding = false; has_completed = false; requester_life++;
#ifndef WITHOUT_HOLD
        is_held = true;
#endif
        requester_was_reset = true;
        REQUESTER_UNTIL(responder_is_ready && !is_held);
        is_outstanding = true;
        to_responder ! REQUEST, requester_life;
        REQUESTER_UNTIL(has_completed)
    :: else ->
        /* It goes to ERR on either news, and the delivered SEND must not be flushed. */
        REQUESTER_UNTIL(is_disconnected || message_was_seen);
        requester_takes_in();
#ifndef WITHOUT_SALVAGE
        if
        :: owes_ack -> take_ack(responder_life)
        :: else
        fi;
#endif
        requester_takes_in();
        assert(has_completed)
    fi;
end:
    do
    :: to_requester ? _, _
    od
}

proctype responder(bool reconnects) {
    mtype kind;
    byte life, others;

    if
    :: reconnects ->
        RESPONDER_UNTIL(requester_was_reset);
        responder_takes_in();
        send_last_answer();
        receives = false; has_executed = false; responder_life++;
        RESPONDER_UNTIL(true);
        responder_takes_in();
        receives = true;
        responder_is_ready = true;
        RESPONDER_UNTIL(has_executed && !owes_ack)
    :: else ->
        RESPONDER_UNTIL(has_executed);
        if
        :: message_was_seen = true; RESPONDER_UNTIL(true)
        :: skip
        fi;
        responder_takes_in();
        send_last_answer();
        receives = false;
        to_requester ! DISCONNECT, 0
    fi
}

init {
    bool reconnects;

    if
    :: reconnects = true
    :: skip
    fi;
    run requester(reconnects);
    run responder(reconnects)
}
