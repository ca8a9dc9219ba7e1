#include "link/fault_line.h"

#include "base/log.h"
#include "link/capture.h"

#include <errno.h>
#include <stdlib.h>

#define MAX_HELD_PACKETS 8192
/* How long a packet waits to be overtaken, or for room on the link. */
#define SHORT_WAIT MILLISECOND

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

static struct fate decide(struct fault_rules *rules, const struct outbound *outbound)
{
    struct fault_occasion occasion = {outbound->qpn, outbound->packet->dest_qpn,
                                      outbound->path->port, operation_of(outbound->packet)};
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

/* Whether a link has room depends on timing, and the decisions must not. */
static void take_back(struct fault_rules *rules, const struct fate *fate)
{
    for (unsigned i = 0; i < rules->count; i++) {
        rules->rules[i].occasions -= fate->applied >> i & 1;
        rules->rules[i].strikes -= fate->struck >> i & 1;
    }
}

static void record(const struct fault_line *line, const struct outbound *outbound, bool is_damaged)
{
    if (line->capture >= 0)
        capture_packet(line->capture, outbound->path, outbound->packet, outbound->pieces,
                       outbound->piece_count, is_damaged);
}

static int emit(struct fault_line *line, const struct outbound *outbound)
{
    int error = line->emit(line, outbound);

    if (!error)
        record(line, outbound, false);
    return error;
}

/* Returns the copy, or NULL if there is no room for it. */
static struct held_packet *hold(struct fault_line *line, const struct outbound *outbound,
                                uint64_t due)
{
    struct held_packet *held = line->held_count < MAX_HELD_PACKETS
                                   ? malloc(sizeof(*held) + outbound->packet->length)
                                   : NULL;
    struct list *later = &line->held;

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

    while (later->previous != &line->held &&
           container_of(later->previous, struct held_packet, node)->due > due)
        later = later->previous;
    list_append(later, &held->node);
    line->held_count++;
    return held;
}

static void discard(struct fault_line *line, struct held_packet *held)
{
    if (line->overtaken == held)
        line->overtaken = NULL;
    list_remove(&held->node);
    line->held_count--;
    free(held);
}

static bool release(struct fault_line *line, struct held_packet *held)
{
    if (emit(line, &held->outbound))
        return false;
    discard(line, held);
    return true;
}

static int carry_out(struct fault_line *line, const struct outbound *outbound,
                     const struct fate *fate, uint64_t now)
{
    bool waits = (fate->kinds & 1U << FAULT_REORDER) && !line->overtaken;

    if (fate->kinds & 1U << FAULT_DROP)
        return 0;
    if (fate->kinds & 1U << FAULT_CORRUPT) {
        /* Any receiver would find the ICRC wrong, and drop it. */
        record(line, outbound, true);
        ++*outbound->icrc_errors;
        return 0;
    }
    if (waits || fate->delay) {
        struct held_packet *held = hold(line, outbound, now + fate->delay + waits * SHORT_WAIT);

        if (!held)
            return -EAGAIN;
        if (waits && !fate->delay)
            line->overtaken = held;
    } else if (emit(line, outbound)) {
        return -EAGAIN;
    } else if (line->overtaken) {
        release(line, line->overtaken);
    }
    if ((fate->kinds & 1U << FAULT_DUPLICATE) && (fate->delay || emit(line, outbound)))
        hold(line, outbound, now + fate->delay);
    return 0;
}

int fault_line_send(struct fault_line *line, const struct outbound *outbound, uint64_t now)
{
    struct fate fate = decide(&line->rules, outbound);
    int error = carry_out(line, outbound, &fate, now);
    char text[200];

    if (error) {
        take_back(&line->rules, &fate);
        return error;
    }
    *outbound->faults += fate.kinds != 0;
    if (fate.kinds)
        log_call("fault: %s %s", fault_kind_name(__builtin_ctz(fate.kinds)),
                 wire_describe(outbound->packet, text, sizeof(text)));
    return 0;
}

uint64_t fault_line_advance(struct fault_line *line, uint64_t now)
{
    list_for_each (node, &line->held) {
        struct held_packet *held = container_of(node, struct held_packet, node);

        if (held->due > now)
            return held->due;
        if (!release(line, held))
            return now + SHORT_WAIT;
    }
    return TIME_NEVER;
}

void fault_line_end_qp(struct fault_line *line, uint32_t qpn)
{
    list_for_each (node, &line->held) {
        struct held_packet *held = container_of(node, struct held_packet, node);

        if (held->outbound.qpn == qpn &&
            (wire_is_reliable_request(held->packet.opcode) || !release(line, held)))
            discard(line, held);
    }
}
