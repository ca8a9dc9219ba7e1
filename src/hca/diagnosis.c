#include "hca/diagnosis.h"

#include "base/log.h"
#include "hca/engine.h"

#include <stdio.h>

/* After RNR NAKs for this long, the log suggests that the receiver forgot to post. */
#define RNR_PATIENCE    (2 * SECOND)
#define LEAST_RNR_ROUND (100 * MICROSECOND)

static const char *right_name(uint64_t rights)
{
    static const char *const names[] = {"LOCAL_WRITE",   "REMOTE_WRITE",    "REMOTE_READ",
                                        "REMOTE_ATOMIC", "MW_BIND",         "ZERO_BASED",
                                        "FLUSH_GLOBAL",  "FLUSH_PERSISTENT"};

    for (size_t bit = 0; bit < ARRAY_SIZE(names); bit++)
        if (rights >> bit & 1)
            return names[bit];
    return "no";
}

static const char *why_pkeys_differ(uint16_t a, uint16_t b)
{
    if (!(a & ~WIRE_FULL_MEMBER) || !(b & ~WIRE_FULL_MEMBER))
        return "a pkey_index names an empty entry";
    return (a ^ b) & ~WIRE_FULL_MEMBER ? "the partitions differ" : "both are limited members";
}

const char *hca_explain(const struct hca_diagnosis *diagnosis, char *text, size_t size)
{
    unsigned long long a = diagnosis->numbers[0], b = diagnosis->numbers[1],
                       c = diagnosis->numbers[2];

#define SAY(...) (snprintf(text, size, __VA_ARGS__), text)
    switch (diagnosis->cause) {
    case HCA_CAUSE_UNKNOWN_KEY:
        return SAY("key %#llx names no region or window: it is wrong, or no longer registered", a);
    case HCA_CAUSE_FRAME_HEADERS:
        return SAY("a frame needs an Ethernet header, and a segmented one IP and TCP headers too");
    case HCA_CAUSE_WRONG_PD:
        return SAY("key %#llx belongs to another PD than the QP or SRQ", a);
    case HCA_CAUSE_WINDOW_ELSEWHERE:
        return SAY("window %#llx is bound to QP %#llx", a, b);
    case HCA_CAUSE_REGION_RIGHT:
        return SAY("region %#llx was registered without %s access", a, right_name(b));
    case HCA_CAUSE_BEFORE_REGION:
        return SAY("%llu bytes start %llu bytes before region %#llx", c, b, a);
    case HCA_CAUSE_PAST_REGION:
        return SAY("%llu bytes end %llu bytes past region %#llx", c, b, a);
    case HCA_CAUSE_UNMAPPED:
        return SAY("the registered memory is not mapped, or not writable");
    case HCA_CAUSE_NOT_INVALIDATABLE:
        return SAY("key %#llx is of a kind that cannot be invalidated, or has windows bound", a);
    case HCA_CAUSE_BAD_BIND:
        return SAY("window %#llx: type 2 must be unbound and not empty, type 1 not zero-based", a);
    case HCA_CAUSE_QP_RIGHT:
        return SAY("the QP's qp_access_flags lack %s", right_name(a));
    case HCA_CAUSE_UNALIGNED:
        return SAY("the atomic's address %#llx is not aligned to 8 bytes", a);
    case HCA_CAUSE_READ_DEPTH:
        return SAY("more READs and atomics arrived than max_dest_rd_atomic, which is %llu: raise "
                   "it, or lower the requester's max_rd_atomic",
                   a);
    case HCA_CAUSE_OPCODE_ORDER:
        return SAY("opcode %#llx cannot come at this point of a message", a);
    case HCA_CAUSE_PACKET_SIZE:
        return SAY("packets of %llu bytes met a path MTU of %llu: give both QPs the same", a, b);
    case HCA_CAUSE_MESSAGE_SIZE:
        return SAY("the message has %llu bytes where %llu are allowed", a, b);
    case HCA_CAUSE_RECEIVE_TOO_SMALL:
        return SAY("at least %llu bytes met a receive of %llu: post larger ones", a, b);
    case HCA_CAUSE_NO_RECEIVE:
        return SAY("no receive was posted");
    case HCA_CAUSE_UNKNOWN_SRQ:
        return SAY("SRQ %#llx is not in the QP's XRC domain", a);
    case HCA_CAUSE_WRONG_PKEY:
        return SAY("a packet had P_Key 0x%04llx, and the QP has 0x%04llx: %s", a, b,
                   why_pkeys_differ(a, b));
    case HCA_CAUSE_WRONG_QKEY:
        return SAY("a datagram had Q_Key %#llx, and the QP has %#llx", a, b);
    case HCA_CAUSE_WRONG_PSN:
        return SAY("PSN %#llx arrived where %#llx was expected", a, b);
    case HCA_CAUSE_WRONG_SOURCE:
        return SAY("a packet came from another address than the QP's dgid or dlid");
    case HCA_CAUSE_MALFORMED:
        return SAY("the request is malformed, or not for this type of QP");
    case HCA_CAUSE_COMPLETION_LOST:
        return SAY("its CQ overran");
    case HCA_CAUSE_DEREGISTERED:
        return SAY(
            "key %#llx was deregistered while work still used it: wait for completions first", a);
    case HCA_CAUSE_OTHER_KEY:
        return SAY("key %#llx is %s", a,
                   b ? "an lkey where the rkey belongs" : "an rkey where the lkey belongs");
    case HCA_CAUSE_DATAGRAM_TOO_LARGE:
        return SAY("a datagram of %llu bytes and its 40 of GRH met a receive of %llu: every UD "
                   "receive needs 40 bytes extra",
                   a, b);
    case HCA_CAUSE_INJECTED:
        return SAY("a fault rule said so");
    default:
        return SAY("no cause is known");
    }
#undef SAY
}

void explain_endless_rnr(const struct hca_qp *qp, uint8_t timer_code)
{
    uint32_t naks = qp_gauges(qp)->rnr_naks;

    if (naks == 1 + RNR_PATIENCE / MAX(wire_rnr_delay(timer_code), LEAST_RNR_ROUND))
        log_error("QP %#x: QP %#x has had no receive posted for %u retries, and rnr_retry 7 never "
                  "gives up: post a receive there",
                  qp->shared->qpn, qp_attributes(qp)->peer_qpn, naks);
}

/* A correct program may let an unreliable QP run out of receives, so that is no error. */
void explain_dropped_message(struct hca_qp *qp)
{
    bool is_routine = qp_diagnosis(qp)->cause == HCA_CAUSE_NO_RECEIVE;
    char text[200];

    if (qp->has_explained_drop || !log_enabled(is_routine ? LOG_CALLS : LOG_ERRORS))
        return;
    qp->has_explained_drop = !is_routine;
    log_limited("QP %#x: dropped a message: %s", qp->shared->qpn,
                hca_explain(qp_diagnosis(qp), text, sizeof(text)));
}

#define NAME(names, value) ((value) < ARRAY_SIZE(names) ? (names)[value] : "unknown")

const char *hca_status_name(enum hca_status status)
{
    static const char *const names[] = {
        [HCA_SUCCESS] = "success",
        [HCA_LOCAL_LENGTH_ERROR] = "local length error",
        [HCA_LOCAL_OPERATION_ERROR] = "local QP operation error",
        [HCA_LOCAL_PROTECTION_ERROR] = "local protection error",
        [HCA_FLUSHED] = "flushed",
        [HCA_BIND_ERROR] = "memory bind error",
        [HCA_BAD_RESPONSE] = "bad response",
        [HCA_LOCAL_ACCESS_ERROR] = "local access error",
        [HCA_REMOTE_INVALID_REQUEST] = "remote invalid request",
        [HCA_REMOTE_ACCESS_ERROR] = "remote access error",
        [HCA_REMOTE_OPERATION_ERROR] = "remote operation error",
        [HCA_RETRIES_EXCEEDED] = "transport retries exceeded",
        [HCA_RNR_RETRIES_EXCEEDED] = "RNR retries exceeded",
    };

    return NAME(names, status);
}

const char *hca_operation_name(enum hca_operation operation)
{
    static const char *const names[] = {
        [HCA_SEND] = "SEND",
        [HCA_WRITE] = "WRITE",
        [HCA_READ] = "READ",
        [HCA_COMPARE_SWAP] = "compare-and-swap",
        [HCA_FETCH_ADD] = "fetch-and-add",
        [HCA_ATOMIC_WRITE] = "atomic write",
        [HCA_FLUSH] = "FLUSH",
        [HCA_SEGMENTED_SEND] = "segmented SEND",
        [HCA_INVALIDATE] = "invalidation",
        [HCA_BIND_WINDOW] = "bind",
        [HCA_FACE_OPERATION] = "local operation",
        [HCA_RECEIVE] = "receive",
        [HCA_RECEIVE_WRITE] = "receive of a WRITE",
        [HCA_RECEIVE_FRAME] = "receive of a frame",
    };

    return NAME(names, operation);
}

const char *hca_event_name(enum hca_event event)
{
    static const char *const names[] = {
        [HCA_EVENT_ESTABLISHED] = "communication established",
        [HCA_EVENT_DRAINED] = "send queue drained",
        [HCA_EVENT_LAST_RECEIVE] = "last WQE reached",
        [HCA_EVENT_INVALID_REQUEST] = "invalid request",
        [HCA_EVENT_ACCESS_VIOLATION] = "access violation",
        [HCA_EVENT_FATAL] = "fatal error",
    };

    return NAME(names, event);
}
