#include "debug/injector.h"

#include "base/log.h"
#include "debug/capture.h"

#include <errno.h>
#include <stdlib.h>

#define MAX_HELD_PACKETS 8192
/* How long a packet waits to be overtaken, or for room on the link. */
#define SHORT_WAIT MILLISECOND

/* A link with a rate takes packets for so long ahead, since timers are coarser than packets. */
#define RATE_BURST MILLISECOND

/* Ethernet's, IP's, UDP's and the base transport header, and the checksums. */
#define HEADER_BYTES 62

struct held_packet {
    struct list node;
    uint64_t due;
    struct outbound outbound;
    struct wire_path path;
    struct wire_packet packet;
    struct iovec piece;
    uint8_t payload[];
};

/* What the rules make of one packet. */
struct fate {
    uint64_t applied, struck; /* a bit for each rule */
    unsigned kinds;           /* a bit for each kind that struck */
    uint64_t delay;
};

static enum fault_operation operation_of(const struct wire_packet *packet)
{
    unsigned traits = wire_traits[packet->opcode];
    unsigned operation = packet->opcode & WIRE_OPERATION_MASK;

    if (packet->dest_qpn == WIRE_GSI_QPN)
        return FAULT_ON_CM;
    if (traits & WIRE_IS_RESPONSE)
        return operation == WIRE_ACK ? FAULT_ON_ACK : FAULT_ON_RESPONSE;
    if (traits & (WIRE_IS_SEND | WIRE_IS_WRITE))
        return traits & WIRE_IS_SEND ? FAULT_ON_SEND : FAULT_ON_WRITE;
    return operation == WIRE_READ_REQUEST ? FAULT_ON_READ : FAULT_ON_ATOMIC;
}

static struct fault_occasion occasion_of(const struct outbound *outbound)
{
    return (struct fault_occasion){outbound->sender->shared->qpn, outbound->packet->dest_qpn,
                                   outbound->path->port, operation_of(outbound->packet)};
}

/* 0 if no rate has yet applied to such a packet. ACKs and management go first. */
static uint64_t link_busy_until(const struct fault_rules *rules, const struct outbound *outbound)
{
    struct fault_occasion occasion = occasion_of(outbound);
    uint64_t busy_until = 0;

    for (const struct fault_rule *rule = rules->rules; rule < rules->rules + rules->count; rule++)
        if (rule->kind == FAULT_RATE && fault_applies(rule, &occasion))
            busy_until = MAX(busy_until, rule->busy_until);
    return occasion.operation == FAULT_ON_ACK || occasion.operation == FAULT_ON_CM ? 0 : busy_until;
}

static void charge_rates(struct fault_rules *rules, const struct outbound *outbound, uint64_t now)
{
    struct fault_occasion occasion = occasion_of(outbound);

    for (struct fault_rule *rule = rules->rules; rule < rules->rules + rules->count; rule++)
        if (rule->kind == FAULT_RATE && fault_applies(rule, &occasion))
            rule->busy_until =
                MAX(rule->busy_until, now) +
                (uint64_t)((outbound->packet->length + HEADER_BYTES) * rule->byte_time);
}

static struct fate decide(struct fault_rules *rules, const struct outbound *outbound)
{
    struct fault_occasion occasion = occasion_of(outbound);
    struct fate fate = {0};

    for (unsigned i = 0; i < rules->count; i++) {
        struct fault_rule *rule = &rules->rules[i];

        if (rule->kind > FAULT_DELAY || !fault_applies(rule, &occasion))
            continue;
        fate.applied |= 1ULL << i;
        if (fault_strikes(rules, rule)) {
            fate.struck |= 1ULL << i;
            fate.kinds |= 1U << rule->kind;
            fate.delay += rule->delay;
        }
    }
    return fate;
}

/*
 * Undoes the counting for a packet that the link refused. Refusals depend on timing, and which
 * packets the rules strike must not.
 */
static void take_back(struct fault_rules *rules, const struct fate *fate)
{
    for (unsigned i = 0; i < rules->count; i++) {
        rules->rules[i].occasions -= fate->applied >> i & 1;
        rules->rules[i].strikes -= fate->struck >> i & 1;
    }
}

static void record(const struct injector *injector, const struct outbound *outbound,
                   bool is_damaged)
{
    if (injector->capture >= 0)
        capture_packet(injector->capture, outbound->path, outbound->packet, outbound->pieces,
                       outbound->piece_count, is_damaged);
}

static int emit(struct injector *injector, const struct outbound *outbound)
{
    int error = injector->emit(injector, outbound);

    if (!error)
        record(injector, outbound, false);
    return error;
}

/* Returns the copy, or NULL if there is no room for it. */
static struct held_packet *hold(struct injector *injector, const struct outbound *outbound,
                                uint64_t due)
{
    struct held_packet *held = injector->held_count < MAX_HELD_PACKETS
                                   ? malloc(sizeof(*held) + outbound->packet->length)
                                   : NULL;
    struct list *later = &injector->held;

    if (!held)
        return NULL;
    *held = (struct held_packet){
        .due = due, .outbound = *outbound, .path = *outbound->path, .packet = *outbound->packet};
    held->piece.iov_base = held->payload;
    for (unsigned i = 0; i < outbound->piece_count; i++) {
        const struct iovec *piece = &outbound->pieces[i];

        memcpy(held->payload + held->piece.iov_len, piece->iov_base, piece->iov_len);
        held->piece.iov_len += piece->iov_len;
    }
    held->outbound.path = &held->path;
    held->outbound.packet = &held->packet;
    held->outbound.pieces = &held->piece;
    held->outbound.piece_count = 1;

    while (later->previous != &injector->held &&
           container_of(later->previous, struct held_packet, node)->due > due)
        later = later->previous;
    list_append(later, &held->node);
    injector->held_count++;
    return held;
}

static void discard(struct injector *injector, struct held_packet *held)
{
    if (injector->overtaken == held)
        injector->overtaken = NULL;
    list_remove(&held->node);
    injector->held_count--;
    free(held);
}

static bool release(struct injector *injector, struct held_packet *held)
{
    if (emit(injector, &held->outbound))
        return false;
    discard(injector, held);
    return true;
}

static int carry_out(struct injector *injector, const struct outbound *outbound,
                     const struct fate *fate, uint64_t now)
{
    bool waits = (fate->kinds & 1U << FAULT_REORDER) && !injector->overtaken;

    if (fate->kinds & 1U << FAULT_DROP)
        return 0;
    if (fate->kinds & 1U << FAULT_CORRUPT) {
        /* Any receiver would find the ICRC wrong, and drop it. */
        record(injector, outbound, true);
        outbound->counters->icrc_errors++;
        return 0;
    }
    if (waits || fate->delay) {
        struct held_packet *held = hold(injector, outbound, now + fate->delay + waits * SHORT_WAIT);

        if (!held)
            return -EAGAIN;
        if (waits && !fate->delay)
            injector->overtaken = held;
    } else if (emit(injector, outbound)) {
        return -EAGAIN;
    } else if (injector->overtaken) {
        release(injector, injector->overtaken);
    }
    if ((fate->kinds & 1U << FAULT_DUPLICATE) && (fate->delay || emit(injector, outbound)))
        hold(injector, outbound, now + fate->delay);
    return 0;
}

int injector_send(struct injector *injector, const struct outbound *outbound, uint64_t now)
{
    uint64_t busy_until = link_busy_until(&injector->rules, outbound);

    /* A slow link holds its senders back. A queue in their place would make requests time out. */
    injector->resume_at = busy_until > now + RATE_BURST ? busy_until - RATE_BURST / 2 : 0;
    if (injector->resume_at) {
        outbound->counters->injected_faults++;
        return -EAGAIN;
    }

    /* Otherwise a long message would get no ACK within its QP's timeout. */
    struct wire_packet asking = *outbound->packet;
    struct outbound slow = *outbound;

    if (busy_until && wire_is_reliable_request(asking.opcode)) {
        asking.ack_request = true;
        slow.packet = &asking;
        outbound = &slow;
    }

    struct fate fate = decide(&injector->rules, outbound);
    int error = carry_out(injector, outbound, &fate, now);
    char text[200];

    if (error) {
        take_back(&injector->rules, &fate);
        return error;
    }
    charge_rates(&injector->rules, outbound, now);
    outbound->counters->injected_faults += fate.kinds != 0;
    if (fate.kinds)
        log_call("fault: %s %s", fault_kind_name(__builtin_ctz(fate.kinds)),
                 wire_describe(outbound->packet, text, sizeof(text)));
    return 0;
}

uint64_t injector_advance(struct injector *injector, uint64_t now)
{
    list_for_each (node, &injector->held) {
        struct held_packet *held = container_of(node, struct held_packet, node);

        if (held->due > now)
            return held->due;
        if (!release(injector, held))
            return now + SHORT_WAIT;
    }
    return TIME_NEVER;
}

void injector_end_qp(struct injector *injector, const struct hca_qp *qp)
{
    list_for_each (node, &injector->held) {
        struct held_packet *held = container_of(node, struct held_packet, node);

        if (held->outbound.sender == qp &&
            (wire_is_reliable_request(held->packet.opcode) || !release(injector, held)))
            discard(injector, held);
    }
}
