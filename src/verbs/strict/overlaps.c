/* Requests that touch the same bytes, with no fence and no completion between them. */
#include "adapter/route.h"
#include "base/clock.h"
#include "memory/kinds.h"
#include "verbs/strict/inside.h"

/* How long a request waits on the board: the first from a call site, and some later ones. */
#define FIRST_SHOWING (20 * MILLISECOND)
#define LATER_SHOWING MILLISECOND

/* A post looks at so many other QPs, and so many requests of each, the latest first. */
enum { MOST_QPS = 16, MOST_REQUESTS = 256 };

static void widen(struct range *hull, struct range range)
{
    if (range.end)
        *hull = hull->end ? (struct range){MIN(hull->start, range.start), MAX(hull->end, range.end)}
                          : range;
}

static bool is_one_sided(const struct hca_send *send)
{
    return send->operation >= HCA_WRITE && send->operation <= HCA_ATOMIC_WRITE && send->length;
}

static bool is_atomic(unsigned operation)
{
    return operation > HCA_READ;
}

/* Those of a QP's one peer, if that is a process. */
static struct tables *tables_of_peer(const struct qp *qp)
{
    const struct link_peer *peer = qp->dc ? NULL : qp->engine.flow.peer;

    return peer && peer->tables && !peer->tables->is_card ? peer->tables : NULL;
}

/* Names the memory that a request goes to, the same in every process. */
static uint64_t host_of(const struct tracker *tracker, uint32_t index)
{
    const struct qp *qp = tracker->qp;
    const struct tables *tables = tables_of_peer(qp);

    if (tables)
        return tables->cookie;
    return route_target(qp->dc ? &dc_address_at(qp->dc, index)->path
                               : &qp->engine.hca.shared->attributes.path) |
           (uint64_t)slot_at(tracker, index)->send.remote.key << 16;
}

/* Only its owner knows an indirect key's pieces, so it gets positions that no other key has. */
static uint64_t base_of(const struct hca_key *key)
{
    return memory_is_indirect(key->memory) ? 1ULL << 63 | (uint64_t)key->handle << 40 : key->base;
}

/* Two keys may name the same bytes, and one address may name different bytes under two keys. */
static struct range remote_range(struct tracker *tracker, const struct hca_send *send)
{
    struct tables *tables = tables_of_peer(tracker->qp);

    if (send->remote.key != tracker->peer_key && tables) {
        struct hca_key_table keys = {tables->keys, TABLES_MAX_KEYS, tables->cipher, NULL};
        const struct hca_key *key = &keys.entries[hca_key_slot(&keys, send->remote.key)];

        tracker->peer_key = send->remote.key;
        tracker->peer_shift = base_of(key) - key->iova;
    }

    uint64_t start = send->remote.address + (tracker->peer_key ? tracker->peer_shift : 0);

    return (struct range){start, start + send->length};
}

static uint64_t contents_of(const struct tracker *tracker, uint32_t index)
{
    const struct hca_send *send = &slot_at(tracker, index)->send;

    return send->inline_data ? buffers_hash(send->inline_data, send->length)
                             : note_at(tracker, index)->seal.checksum;
}

/* The adapter orders atomics with other accesses to one word. Equal WRITEs need no order. */
static bool conflict(const struct shown_request *a, const struct shown_request *b)
{
    bool is_same_range = a->start == b->start && a->end == b->end;

    if (a->host != b->host || a->start >= b->end || b->start >= a->end ||
        (a->operation == HCA_READ && b->operation == HCA_READ))
        return false;
    if (is_atomic(a->operation) || is_atomic(b->operation))
        return !is_same_range && a->operation != HCA_READ && b->operation != HCA_READ;
    return a->operation != b->operation || !is_same_range || a->contents != b->contents;
}

/* All but its frames. */
static void describe(const struct tracker *tracker, uint32_t index, struct shown_request *shown)
{
    const struct send_note *note = note_at(tracker, index);
    const struct hca_send *send = &slot_at(tracker, index)->send;

    shown->host = host_of(tracker, index);
    shown->start = note->remote.start;
    shown->end = note->remote.end;
    shown->contents = send->operation == HCA_WRITE ? contents_of(tracker, index) : 0;
    shown->qpn = tracker->qp->ibv.qp_num;
    shown->operation = send->operation;
    shown->order = 0;
}

static void report_remote(const struct shown_request *earlier, const struct frames *earlier_frames,
                          const struct shown_request *later, struct site *later_site)
{
    finding_report(
        FINDING_UNORDERED_OVERLAP,
        SIDES({"the later was posted", site_frames(later_site)},
              {"the earlier was posted", earlier_frames}),
        "%s on QP %#x and an earlier %s on QP %#x touch the same %llu bytes of the peer, "
        "and nothing orders two QPs: wait for the completion of the earlier",
        hca_operation_name(later->operation), later->qpn, hca_operation_name(earlier->operation),
        earlier->qpn,
        (unsigned long long)(MIN(earlier->end, later->end) - MAX(earlier->start, later->start)));
}

static bool list_meets(const struct hca_receive *list, struct range range)
{
    for (unsigned i = 0; i < list->sge_count; i++)
        if (ranges_meet(buffers_locate(&list->sges[i], list->pd), range))
            return true;
    return false;
}

static uint32_t oldest_to_check(uint32_t first, uint32_t end)
{
    return end - first > MOST_REQUESTS ? end - MOST_REQUESTS : first;
}

/*
 * The latest request from `first` up to `end` that fetches into a range, or else sends from it.
 * Returns `end` if there is none.
 */
static uint32_t find_user(const struct tracker *tracker, uint32_t first, uint32_t end,
                          struct range range, bool fetches)
{
    if (!ranges_meet(range, fetches ? tracker->hulls.fetched : tracker->hulls.sourced))
        return end;
    for (uint32_t index = end; is_before(oldest_to_check(first, end), index--);) {
        const struct hca_send *send = &slot_at(tracker, index)->send;
        struct hca_receive list = list_of_send(tracker, send);

        if (send_fetches(send) == fetches && list_meets(&list, range))
            return index;
    }
    return end;
}

/* The first request that the one at `index` need not wait for: a fence waits for all before it. */
static uint32_t first_unfenced(const struct tracker *tracker, uint32_t index)
{
    uint32_t first = oldest_to_check(tracker->known, index);

    while (index != first && !(slot_at(tracker, index)->send.flags & HCA_FENCE))
        index--;
    return index;
}

static void report_fence(const struct tracker *tracker, uint32_t fetch, struct site *site,
                         const char *what, const char *does, const char *remedy)
{
    const struct send_slot *slot = slot_at(tracker, fetch);

    finding_report(FINDING_MISSING_FENCE,
                   SIDES({"posted", site_frames(site)},
                         {"the fetch was posted", site_frames(note_at(tracker, fetch)->site)}),
                   "QP %#x: %s %s that the earlier %s with wr_id %#llx is still fetching: %s",
                   tracker->qp->ibv.qp_num, what, does, hca_operation_name(slot->send.operation),
                   (unsigned long long)slot->id, remedy);
}

#define USE_A_FENCE "set IBV_SEND_FENCE, or wait for its completion"

void overlaps_check_inline(struct tracker *tracker, struct range source)
{
    uint32_t fetch = find_user(tracker, tracker->known, tracker->noted, source, true);

    if (fetch != tracker->noted)
        report_fence(tracker, fetch, site_here(), "inline data", "are copied from bytes",
                     "no fence holds that back, so wait for its completion");
}

static void check_own_source(const struct tracker *tracker, uint32_t index, struct range source)
{
    if (!ranges_meet(source, tracker->hulls.fetched))
        return;

    uint32_t fetch = find_user(tracker, first_unfenced(tracker, index), index, source, true);

    if (fetch == index)
        return;
    report_fence(tracker, fetch, note_at(tracker, index)->site,
                 hca_operation_name(slot_at(tracker, index)->send.operation), "sends bytes",
                 USE_A_FENCE);
}

/* A responder may read memory for a READ after it has executed later requests. */
static void check_own_target(const struct tracker *tracker, uint32_t index)
{
    const struct send_note *note = note_at(tracker, index);

    if (!ranges_meet(note->remote, tracker->hulls.read))
        return;
    for (uint32_t first = first_unfenced(tracker, index), fetch = index; fetch-- != first;) {
        if (slot_at(tracker, fetch)->send.operation != HCA_READ ||
            !ranges_meet(note->remote, note_at(tracker, fetch)->remote) ||
            (tracker->qp->dc && host_of(tracker, fetch) != host_of(tracker, index)))
            continue;
        report_fence(tracker, fetch, note->site,
                     hca_operation_name(slot_at(tracker, index)->send.operation),
                     "changes bytes of the peer", USE_A_FENCE);
        return;
    }
}

static void check_other_buffers(const struct tracker *tracker, uint32_t index, struct range range,
                                const struct tracker *other)
{
    const struct hca_send *send = &slot_at(tracker, index)->send;
    uint32_t end = other->noted, earlier = find_user(other, other->known, end, range, true);

    if (earlier == end && send_fetches(send))
        earlier = find_user(other, other->heard, end, range, false);
    if (earlier == end)
        return;
    finding_report(
        FINDING_UNORDERED_OVERLAP,
        SIDES({"the later was posted", site_frames(note_at(tracker, index)->site)},
              {"the earlier was posted", site_frames(note_at(other, earlier)->site)}),
        "%s on QP %#x and an earlier %s on QP %#x use the same buffer, and nothing orders "
        "two QPs, not even a fence: wait for the completion of the earlier",
        hca_operation_name(send->operation), tracker->qp->ibv.qp_num,
        hca_operation_name(slot_at(other, earlier)->send.operation), other->qp->ibv.qp_num);
}

static void check_other_targets(const struct tracker *tracker, uint32_t index,
                                const struct tracker *other)
{
    static struct shown_request ours, theirs;
    const struct send_note *note = note_at(tracker, index);
    const struct hca_send *send = &slot_at(tracker, index)->send;

    if (!ranges_meet(note->remote, other->hulls.written) &&
        (send->operation == HCA_READ || !ranges_meet(note->remote, other->hulls.read)))
        return;
    describe(tracker, index, &ours);
    for (uint32_t earlier = other->noted;
         is_before(oldest_to_check(other->heard, other->noted), earlier--);) {
        if (!ranges_meet(note->remote, note_at(other, earlier)->remote))
            continue;
        describe(other, earlier, &theirs);
        if (conflict(&theirs, &ours))
            report_remote(&theirs, site_frames(note_at(other, earlier)->site), &ours, note->site);
        if (conflict(&theirs, &ours) || theirs.host != ours.host)
            return;
    }
}

/* Whether a process other than this one and the target may be sending to it. */
static bool may_have_rival(const struct tracker *tracker, uint32_t index)
{
    const struct adapter *adapter = tracking.shard->adapter;
    int other = fabric_next_member(&adapter->fabric, -1, NULL);

    return other >= 0 && (host_of(tracker, index) == adapter->tables->cookie ||
                          fabric_next_member(&adapter->fabric, other, NULL) >= 0);
}

/*
 * A request of another process that has not started cannot be ordered before one that is being
 * posted. So some wait for a while where all can see them.
 */
static void check_board(const struct tracker *tracker, uint32_t index)
{
    static struct shown_request ours, theirs;
    struct send_note *note = note_at(tracker, index);
    uint64_t calls = note->site->calls, cookie = tracking.shard->adapter->tables->cookie;
    bool is_shown = !(calls & (calls - 1)) && site_frames(note->site);

    if (!is_shown && !board_is_busy(tracking.board))
        return;

    uint64_t now = clock_now();

    describe(tracker, index, &ours);
    if (is_shown) {
        ours.owner = cookie;
        ours.until = !may_have_rival(tracker, index)
                         ? 0
                         : now + (calls <= 2 ? FIRST_SHOWING : LATER_SHOWING);
        ours.frames = *site_frames(note->site);
        note->not_before = MAX(note->not_before, ours.until);
        board_show(tracking.board, &ours);
    }
    for (unsigned cursor = 0; board_next(tracking.board, &cursor, now, &theirs);)
        if (theirs.owner != cookie && !theirs.order && conflict(&theirs, &ours))
            report_remote(&theirs, board_frames_at(tracking.board, cursor, &theirs.frames), &ours,
                          note->site);
}

void overlaps_check(struct tracker *tracker, uint32_t index)
{
    struct send_note *note = note_at(tracker, index);
    const struct hca_send *send = &slot_at(tracker, index)->send;
    struct hca_receive list = list_of_send(tracker, send);
    struct range ranges[HCA_MAX_SGES];
    unsigned looked = 0;

    for (unsigned i = 0; i < list.sge_count; i++) {
        ranges[i] = buffers_locate(&list.sges[i], list.pd);
        if (send->operation == HCA_SEND)
            turns_note_source(ranges[i].start);
        if (!send_fetches(send))
            check_own_source(tracker, index, ranges[i]);
        widen(send_fetches(send) ? &tracker->hulls.fetched : &tracker->hulls.sourced, ranges[i]);
    }
    if (is_one_sided(send)) {
        note->remote = remote_range(tracker, send);
        if (send->operation != HCA_READ)
            check_own_target(tracker, index);
        widen(send->operation == HCA_READ ? &tracker->hulls.read : &tracker->hulls.written,
              note->remote);
        check_board(tracker, index);
    }
    for (struct list *node = tracking.owning.previous;
         node != &tracking.owning && looked++ < MOST_QPS; node = node->previous) {
        const struct tracker *other = container_of(node, struct tracker, owning_node);

        for (unsigned i = 0; other != tracker && i < list.sge_count; i++)
            check_other_buffers(tracker, index, ranges[i], other);
        if (other != tracker && note->remote.end)
            check_other_targets(tracker, index, other);
    }
}

/* A peer's message lands on bytes that one of our requests has yet to send. */
void overlaps_check_arrival(const struct hca_qp *engine, struct range written, struct site *receive)
{
    unsigned looked = 0;
    struct frames copy;

    for (struct list *node = tracking.owning.previous;
         node != &tracking.owning && looked++ < MOST_QPS; node = node->previous) {
        const struct tracker *tracker = container_of(node, struct tracker, owning_node);
        uint32_t unsent = marks_of(tracker).fresh;
        uint32_t index = is_before(unsent, tracker->noted)
                             ? find_user(tracker, unsent, tracker->noted, written, false)
                             : tracker->noted;

        if (index != tracker->noted)
            finding_report(
                receive ? FINDING_BUFFER_IN_USE : FINDING_UNORDERED_OVERLAP,
                SIDES({"posted", site_frames(note_at(tracker, index)->site)},
                      {"the receive was posted", site_frames(receive)},
                      {"the WRITE was posted", receive ? NULL : sends_site_at_peer(engine, &copy)}),
                "a peer's %s to QP %#x lands on the buffer that a %s on QP %#x has yet to send",
                receive ? "SEND" : "WRITE", engine->shared->qpn,
                hca_operation_name(slot_at(tracker, index)->send.operation),
                tracker->qp->ibv.qp_num);
    }
}
