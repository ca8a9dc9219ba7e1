/*
 * The departures that happen after a request has started. A torn WRITE and a late READ are the
 * responder's doing, so the requester leaves an *order* for it on the board.
 */
#include "base/clock.h"
#include "hca/accept.h"
#include "hca/sequence.h"
#include "memory/guarded.h"
#include "verbs/strict/inside.h"

#include <stdlib.h>

/* The responder's thread may be slow to run. */
#define ORDER_LIFE (10 * SECOND)

struct late_completion {
    struct list node;
    uint64_t due;
    struct hca_completion completion;
    struct wire_path path;
};

struct late_packet {
    struct list node;
    struct wire_packet packet;
    struct hca_key_use early; /* the bytes at its end that have landed already; or none */
    uint8_t payload[];
};

static void enlist(struct tracker *tracker, uint64_t due)
{
    if (!list_is_linked(&tracker->late_node))
        list_append(&tracking.late, &tracker->late_node);
    tracking_wake_by(due);
}

/* Later completions of the same queue wait behind a late one. */
bool delays_keep_completion(struct tracker *tracker, const struct hca_completion *completion,
                            bool is_late)
{
    struct list *queue = &tracker->late_completions[hca_is_receive(completion)];
    struct late_completion *late = is_late || !list_is_empty(queue) ? malloc(sizeof(*late)) : NULL;

    if (!late) {
        if (!list_is_empty(queue))
            delays_end(tracker);
        return false;
    }
    late->due = clock_now() + (is_late ? departures_wait() : 0);
    late->completion = *completion;
    if (completion->path) {
        late->path = *completion->path;
        late->completion.path = &late->path;
    }
    list_append(queue, &late->node);
    enlist(tracker, late->due);
    return true;
}

static uint64_t complete_due(struct tracker *tracker, struct list *queue, uint64_t now)
{
    list_for_each (node, queue) {
        struct late_completion *late = container_of(node, struct late_completion, node);

        if (late->due > now)
            return late->due;
        list_remove(node);
        tracking.plain->hca.complete(&tracker->qp->engine.hca, &late->completion);
        free(late);
    }
    return TIME_NEVER;
}

static void leave_order(const struct tracker *tracker, const struct hca_qp *engine,
                        const struct wire_packet *packet, enum departure_kind kind)
{
    static struct shown_request order;
    const struct frames *frames = site_frames(note_at(tracker, marks_of(tracker).current)->site);

    order = (struct shown_request){.until = clock_now() + ORDER_LIFE,
                                   .qpn = engine->shared->qpn,
                                   .psn = packet->psn,
                                   .order = 1 + kind};
    if (frames)
        order.frames = *frames;
    board_show(tracking.board, &order);
}

int delays_on_departure(struct shard_qp *engine, const struct wire_packet *packet)
{
    struct tracker *tracker = tracker_of_packets(&engine->hca);
    uint8_t operation = packet->opcode & WIRE_OPERATION_MASK;

    if (!tracker)
        return 0;
    if (wire_traits[packet->opcode] & WIRE_IS_RESPONSE) {
        if (operation == WIRE_ACK || !tracker->reads_resume_at ||
            clock_now() >= tracker->reads_resume_at)
            return 0;
        link_retry_at(&tracking.shard->owner, tracker->reads_resume_at);
        return -EAGAIN;
    }

    uint16_t *departures = &note_at(tracker, marks_of(tracker).current)->departures;

    for (enum departure_kind kind = DEPART_TORN_WRITE; kind <= DEPART_RETRANSMISSION; kind++) {
        if (!(*departures >> kind & 1))
            continue;
        *departures &= ~(1U << kind);
        if (kind == DEPART_RETRANSMISSION)
            return -ECANCELED;
        leave_order(tracker, &engine->hca, packet, kind);
    }
    return 0;
}

/* Returns DEPARTURE_KINDS if there is none for this packet, or if the QP would not execute it. */
static enum departure_kind find_order(const struct hca_qp *engine, const struct wire_packet *packet)
{
    static struct shown_request order;
    uint64_t now = board_is_busy(tracking.board) ? clock_now() : TIME_NEVER;

    if (now == TIME_NEVER || !hca_state_receives(hca_qp_state(engine)) ||
        packet->psn != sequence_psn(sequence_load(engine->shared)))
        return DEPARTURE_KINDS;
    for (unsigned cursor = 0; board_next(tracking.board, &cursor, now, &order);)
        if (order.order && order.psn == packet->psn &&
            order.qpn == engine->shared->attributes.peer_qpn)
            return MIN(order.order - 1, DEPARTURE_KINDS);
    return DEPARTURE_KINDS;
}

/* Places the end of the WRITE whose packets wait, if `last` is its last. */
static void place_end(struct tracker *tracker, struct late_packet *last)
{
    struct hca_qp *engine = tracker->late_engine;
    const struct wire_packet *first =
        &container_of(tracker->late_packets.next, struct late_packet, node)->packet;
    uint32_t packets = wire_packet_count(first->dma_length, engine->shared->attributes.mtu);
    struct hca_diagnosis ignored;

    if (last->packet.psn != psn_add(first->psn, packets - 1) || !last->packet.length ||
        !tracker->is_tearing || !hca_permits(engine->shared, HCA_REMOTE_WRITE, &ignored))
        return;
    tracker->is_tearing = false;

    size_t size = MIN(sizeof(uint64_t), last->packet.length);
    struct hca_key_use use = {first->rkey,
                              engine->shared->pd,
                              engine->shared->qpn,
                              HCA_REMOTE_WRITE,
                              first->address + first->dma_length - size,
                              size};

    if (hca_key_copy(engine->keys, use, last->payload + last->packet.length - size, &ignored))
        last->early = use;
}

bool delays_keep_packet(struct tracker *tracker, struct hca_qp *engine,
                        const struct wire_packet *packet)
{
    unsigned traits = wire_traits[packet->opcode];

    if ((traits & WIRE_IS_RESPONSE) || tracker->qp->type == HCA_UD || packet->reference ||
        packet->burst_mtu)
        return false;
    if (list_is_empty(&tracker->late_packets)) {
        enum departure_kind kind = find_order(engine, packet);
        bool begins_write = (traits & WIRE_IS_WRITE) && (traits & WIRE_IS_FIRST);

        if (kind == DEPART_LATE_READ)
            tracker->reads_resume_at = clock_now() + departures_wait();
        if (kind != DEPART_TORN_WRITE || !begins_write)
            return false;
        tracker->is_tearing = true;
        tracker->late_engine = engine;
        enlist(tracker, tracker->packets_resume_at = clock_now() + departures_wait());
    } else if (engine != tracker->late_engine) {
        return false; /* from another of a DC target's initiators */
    }

    struct late_packet *late = malloc(sizeof(*late) + packet->length);

    if (!late)
        return true; /* lost, and sent again */
    *late = (struct late_packet){.packet = *packet};
    late->packet.payload =
        packet->length ? memcpy(late->payload, packet->payload, packet->length) : NULL;
    list_append(&tracker->late_packets, &late->node);
    place_end(tracker, late);
    return true;
}

static void read_back(const struct hca_key *key, const struct hca_key_use *use, uint8_t *bytes)
{
    for (size_t done = 0, part = 1; done < use->length && part; done += part) {
        struct range range = buffers_piece(key, use->address + done, use->length - done);

        part = range.end - range.start;
        guarded_copy(bytes + done, (const void *)range.start, part);
    }
}

/* The end of a torn WRITE lands only once, so what the program has stored there since stays. */
static void deliver_packets(struct tracker *tracker)
{
    struct hca_qp *engine = tracker->late_engine;

    for (struct list *node; (node = list_pop(&tracker->late_packets));) {
        struct late_packet *late = container_of(node, struct late_packet, node);
        const struct hca_key_use *early = &late->early;
        struct hca_diagnosis ignored;
        const struct hca_key *key =
            early->length ? hca_key_check(engine->keys, early, &ignored) : NULL;

        if (key)
            read_back(key, early, late->payload + late->packet.length - early->length);
        tracking_observe_packet(engine, &late->packet);
        hca_receive(engine, &late->packet, NULL, NULL);
        free(late);
    }
    hca_send_acks(&tracking.shard->hca);
}

static uint64_t advance(struct tracker *tracker, uint64_t now)
{
    if (now >= tracker->packets_resume_at)
        deliver_packets(tracker);

    uint64_t sends = complete_due(tracker, &tracker->late_completions[false], now);
    uint64_t receives = complete_due(tracker, &tracker->late_completions[true], now);
    uint64_t packets =
        list_is_empty(&tracker->late_packets) ? TIME_NEVER : tracker->packets_resume_at;
    uint64_t deadline = MIN(MIN(sends, receives), packets);

    if (deadline == TIME_NEVER)
        list_remove(&tracker->late_node);
    return deadline;
}

uint64_t delays_advance(uint64_t now)
{
    uint64_t deadline = TIME_NEVER;

    list_for_each (node, &tracking.late) {
        uint64_t next = advance(container_of(node, struct tracker, late_node), now);

        deadline = MIN(deadline, next);
    }
    return deadline;
}

void delays_end(struct tracker *tracker)
{
    tracker->reads_resume_at = 0;
    if (list_is_linked(&tracker->late_node))
        advance(tracker, TIME_NEVER);
}
