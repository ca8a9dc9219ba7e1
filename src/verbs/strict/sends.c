/*
 * A card may read a send buffer at any time before the completion. So under --strict the engine
 * sees a request only once the program polls or arms, or some time has passed.
 */
#include "base/clock.h"
#include "verbs/strict/inside.h"

#define HOLD_TIME MILLISECOND
#define BUSY_SITE 65536 /* calls */

static uint64_t due;
static bool is_due_late; /* it is that of a request which is held for long */
static unsigned polls;   /* the shard's count at the latest post */

static struct tracker *held_at(struct list *node)
{
    return container_of(node, struct tracker, held_node);
}

static void check_seal(struct tracker *tracker, uint32_t index)
{
    struct send_note *note = note_at(tracker, index);
    const struct send_slot *slot = slot_at(tracker, index);
    struct hca_receive list = list_of_send(tracker, &slot->send);

    if (likely(!note->seal.checksum || !buffers_seal_is_broken(&list, UINT64_MAX, note->seal)))
        return;
    note->seal.checksum = 0;
    if (note->site->has_broken_seal && !buffers_writer_of(note))
        return;
    note->site->has_broken_seal = true;

    /* A buffer that is used again is the usual cause, and the best clue to where it changed. */
    struct range range = buffers_locate(list.sges, list.pd);
    uint32_t later = index + 1;

    for (; later != tracker->noted; later++) {
        struct hca_receive other = list_of_send(tracker, &slot_at(tracker, later)->send);

        if (other.sge_count && ranges_meet(range, buffers_locate(other.sges, other.pd)))
            break;
    }
    finding_report(
        FINDING_BUFFER_IN_USE,
        SIDES({"written", buffers_writer_of(note)}, {"posted", site_frames(note->site)},
              {"used again",
               later == tracker->noted ? NULL : site_frames(note_at(tracker, later)->site)}),
        "QP %#x: the buffer of %s with wr_id %#llx changed before its completion%s",
        tracker->qp->ibv.qp_num, hca_operation_name(slot->send.operation),
        (unsigned long long)slot->id,
        slot->send.flags & HCA_SIGNALED
            ? ""
            : ": it is unsignaled, so only a later request's completion shows that");
}

static void give_back(struct tracker *tracker, uint32_t end)
{
    for (; is_before(tracker->known, end); tracker->known++) {
        const struct hca_send *send = &slot_at(tracker, tracker->known)->send;

        if (unlikely(note_at(tracker, tracker->known)->is_watched))
            buffers_unwatch_source(note_at(tracker, tracker->known));
        if (send_fetches(send) && is_strict()) {
            struct hca_receive list = list_of_send(tracker, send);

            buffers_give_back(&list, note_at(tracker, tracker->known));
        }
    }
    if (is_before(tracker->heard, tracker->known))
        tracker->heard = tracker->known;
    if (tracker->known != tracker->noted)
        return;
    list_remove(&tracker->owning_node);
    tracker->hulls = (struct hulls){0};
}

static void check_sources(struct tracker *tracker, uint32_t end)
{
    for (uint32_t index = tracker->heard; is_before(index, end); index++)
        if (!send_fetches(&slot_at(tracker, index)->send))
            check_seal(tracker, index);
}

void sends_polled(struct tracker *tracker, uint32_t index)
{
    if (!is_before(index, tracker->noted))
        return;
    if (hca_qp_state(&tracker->qp->engine.hca) < HCA_SQE)
        check_sources(tracker, index + 1);
    give_back(tracker, index + 1);
}

/* A request whose packets have all left may have been executed, and the news may tell of that. */
void sends_hear_news(void)
{
    list_for_each (node, &tracking.owning) {
        struct tracker *tracker = container_of(node, struct tracker, owning_node);
        struct request_marks marks = marks_of(tracker);

        check_sources(tracker, marks.current);
        if (is_before(tracker->heard, marks.current))
            tracker->heard = marks.current;
        give_back(tracker, marks.oldest);
    }
}

/* The first packet of an answer is about to fill the oldest unanswered request's buffers. */
void sends_take_answer(struct tracker *tracker, const struct wire_packet *packet)
{
    struct request_marks marks = marks_of(tracker);
    uint8_t operation = packet->opcode & WIRE_OPERATION_MASK;

    if (operation == WIRE_ACK)
        return;
    for (uint32_t index = marks.oldest; is_before(index, marks.fresh); index++) {
        const struct hca_send *send = &slot_at(tracker, index)->send;
        struct hca_receive list = list_of_send(tracker, send);

        if (!send_fetches(send))
            continue;
        check_seal(tracker, index);
        note_at(tracker, index)->seal.checksum = 0;
        buffers_note_writes(&list);
        return;
    }
}

static void tell_who_overtakes(const struct tracker *early, uint32_t index)
{
    list_for_each (node, &tracking.held) {
        const struct tracker *late = held_at(node);
        struct send_note *note = note_at(late, late->visible);

        if (late == early || late->visible == late->noted ||
            !(note->departures & 1U << DEPART_LATE_START))
            continue;

        struct occasion overtaken = departures_occasion(late, late->visible);
        struct occasion overtaking = departures_occasion(early, index);

        note->departures &= ~(1U << DEPART_LATE_START);
        departures_overtaken(&overtaken, &overtaking);
    }
}

/* Returns when the first that stays may go, or TIME_NEVER. */
static uint64_t release(struct tracker *tracker, uint64_t now)
{
    bool is_sending = hca_qp_state(&tracker->qp->engine.hca) == HCA_RTS;

    for (; tracker->visible != tracker->noted; tracker->visible++) {
        if (note_at(tracker, tracker->visible)->not_before > now)
            return note_at(tracker, tracker->visible)->not_before;
        /* A busy site's queue must be polled soon, and that looks too. */
        if (is_sending && note_at(tracker, tracker->visible)->site->calls < BUSY_SITE)
            check_seal(tracker, tracker->visible);
        if (unlikely(departures_wait()))
            tell_who_overtakes(tracker, tracker->visible);
    }
    list_remove(&tracker->held_node);
    return TIME_NEVER;
}

/* The QP that was posted to last goes first, since nothing orders one QP with another. */
uint64_t sends_release(uint64_t now)
{
    due = TIME_NEVER;
    is_due_late = true;
    for (struct list *node = tracking.held.previous, *before; node != &tracking.held;
         node = before) {
        struct tracker *tracker = held_at(node);
        uint32_t first = tracker->visible;

        before = node->previous;

        uint64_t next = release(tracker, now);

        due = MIN(due, next);
        if (tracker->visible == first)
            continue;
        hca_send_acks(&tracking.shard->hca);
        if (unlikely(tracker->qp->dc))
            dc_wake(tracker->qp->dc);
        else
            hca_qp_doorbell(&tracker->qp->engine.hca);
    }
    tracking_wake_by(due);
    return due;
}

uint64_t sends_advance(uint64_t now)
{
    if (!list_is_empty(&tracking.held) && (now >= due || shard_poll_count(tracking.shard) != polls))
        sends_release(now);
    polls = shard_poll_count(tracking.shard);
    return list_is_empty(&tracking.held) ? TIME_NEVER : due;
}

static unsigned possible_departures(const struct tracker *tracker, const struct hca_send *send)
{
    const struct hca_qp *engine = &tracker->qp->engine.hca;
    const struct dc *dc = tracker->qp->dc;
    unsigned retries = dc ? dc->attr.retry_cnt : engine->shared->attributes.retry_count;
    unsigned timeout = dc ? dc->attr.timeout : engine->shared->attributes.timeout;
    bool reaches_tracker = dc ? !tracking.shard->network
                              : engine->type != HCA_XRC_SEND && tracker->qp->engine.flow.ring;

    enum { LONGEST_TIMEOUT = 18 };

    if (send->operation >= HCA_INVALIDATE)
        return 0;
    return 1U << DEPART_LATE_START | 1U << DEPART_PAUSE_AFTER_SEND |
           !!(send->flags & HCA_SIGNALED) << DEPART_LATE_COMPLETION |
           (reaches_tracker && send->operation == HCA_WRITE && send->length > sizeof(uint64_t))
               << DEPART_TORN_WRITE |
           (reaches_tracker && send->operation == HCA_READ && send->length) << DEPART_LATE_READ |
           ((dc || hca_qp_is_reliable(engine)) && retries > 1 && timeout &&
            timeout <= LONGEST_TIMEOUT)
               << DEPART_RETRANSMISSION;
}

static void take_note(struct tracker *tracker, uint32_t index, struct site *site)
{
    struct send_note *note = note_at(tracker, index);
    const struct send_slot *slot = slot_at(tracker, index);
    struct hca_receive list = list_of_send(tracker, &slot->send);

    *note = (struct send_note){.site = site, .number = tracker->total++};
    site->calls++;
    if (unlikely(departures_wait())) {
        struct occasion occasion = departures_occasion(tracker, index);

        note->departures = departures_choose(&occasion, possible_departures(tracker, &slot->send));
        if (note->departures & 1U << DEPART_LATE_START)
            note->not_before = clock_now() + departures_wait();
        calls_pause_after(note->departures & 1U << DEPART_PAUSE_AFTER_SEND);
    }
    if (!is_strict())
        return;
    /* A program that never signals has no poll at which we could look. */
    if (unlikely(is_scrutinised(site)) && index != tracker->heard &&
        !send_fetches(&slot_at(tracker, tracker->heard)->send) &&
        hca_qp_state(&tracker->qp->engine.hca) == HCA_RTS)
        check_seal(tracker, tracker->heard);
    tracking.is_posting = true;
    note->seal = buffers_seal(&list, UINT64_MAX);
    tracking.is_posting = false;
    overlaps_check(tracker, index);
    if (send_fetches(&slot->send))
        buffers_take(&list, &(struct loan){note, hca_operation_name(slot->send.operation), slot->id,
                                           site, false, is_scrutinised(site)});
    else if (unlikely(is_scrutinised(site)))
        note->is_watched = buffers_watch_source(&list, note);
}

void sends_posted(struct shard_qp *engine)
{
    struct tracker *tracker = tracker_of(&engine->hca);
    const struct send_queue *queue = &tracker->qp->sends;

    if (tracker->noted == queue->posted)
        return;

    struct site *site = site_here();
    bool was_idle = list_is_empty(&tracking.held);

    if (!list_is_linked(&tracker->owning_node))
        list_append(&tracking.owning, &tracker->owning_node);
    while (tracker->noted != queue->posted)
        take_note(tracker, tracker->noted++, site);
    if (!list_is_linked(&tracker->held_node))
        list_append(&tracking.held, &tracker->held_node);
    polls = shard_poll_count(tracking.shard);
    if (!is_strict()) {
        sends_release(clock_now());
    } else if (was_idle || is_due_late) {
        uint64_t deadline = clock_now() + HOLD_TIME;

        due = was_idle ? deadline : MIN(due, deadline);
        is_due_late = false;
        tracking_wake_by(due);
    }
}

const struct hca_send *sends_visible_at(struct hca_qp *engine, uint32_t index)
{
    struct tracker *tracker = tracker_of(engine);

    if (tracker && !is_before(index, tracker->visible)) {
        if (hca_qp_state(engine) < HCA_SQE)
            return NULL;
        tracker->visible = tracker->noted; /* to be flushed */
    }
    return tracking.plain->hca.send_at(engine, index);
}

void sends_forget(struct tracker *tracker)
{
    give_back(tracker, tracker->noted);
    list_remove(&tracker->held_node);
    tracker->known = tracker->heard = tracker->visible = tracker->noted = 0;
    tracker->peer_key = 0;
}

const struct frames *sends_site_at_peer(const struct hca_qp *engine, struct frames *copy)
{
    uint32_t qpn = engine->shared->attributes.peer_qpn;
    const struct shard_qp *peer = shard_qp_find(tracking.shard, qpn);
    const struct tracker *tracker = peer ? tracker_of(&peer->hca) : NULL;

    if (!tracker)
        return board_frames_of(tracking.board, qpn, copy);

    /* Its answers lag behind, so the one that arrives is the oldest of its kind, or like that. */
    for (uint32_t index = marks_of(tracker).oldest; index != tracker->noted; index++)
        if (note_at(tracker, index)->remote.end)
            return site_frames(note_at(tracker, index)->site);
    return NULL;
}

const struct frames *sends_site_using(uint32_t key)
{
    list_for_each (node, &tracking.owning) {
        const struct tracker *tracker = container_of(node, struct tracker, owning_node);

        for (uint32_t index = tracker->noted; index-- != tracker->known;) {
            const struct hca_send *send = &slot_at(tracker, index)->send;
            struct hca_receive list = list_of_send(tracker, send);
            bool uses_key = note_at(tracker, index)->remote.end && send->remote.key == key;

            /* A key and its lkey differ only in the low byte. */
            for (unsigned i = 0; i < list.sge_count; i++)
                uses_key |= (list.sges[i].key ^ key) >> 8 == 0;
            if (uses_key)
                return site_frames(note_at(tracker, index)->site);
        }
    }
    return NULL;
}
