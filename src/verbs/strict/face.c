/* What the adapter tells the trackers: requests that the engine fetches, packets and completions.
 */
#include "base/clock.h"
#include "base/fork.h"
#include "hca/sequence.h"
#include "memory/kinds.h"
#include "verbs/strict/inside.h"

#include <stdlib.h>

struct tracking tracking;

static unsigned qp_count;

static uint64_t advance(struct shard_service *service, uint64_t now)
{
    (void)service;

    uint64_t sends = sends_advance(now), delays = delays_advance(now),
             sleepers = sleepers_advance(now);

    uint64_t turns = turns_advance(now);

    return MIN(MIN(sends, delays), MIN(sleepers, turns));
}

static void exiting(struct shard_service *service)
{
    (void)service;
    sends_release(TIME_NEVER);
    delays_advance(TIME_NEVER);
    turns_advance(TIME_NEVER);
    for (unsigned index = 0; index < TRIPWIRES; index++)
        tripwire_disarm(index);
}

void tracking_wake_by(uint64_t deadline)
{
    if (deadline != TIME_NEVER)
        shard_deadline_changed(tracking.shard);
}

/* A forked child has a new shard, and starts afresh. */
static void attach(struct shard *shard)
{
    static struct shard_service service;

    tracking.shard = shard;
    tracking.arriving = NULL;
    tracking.board = board_map(&shard->adapter->fabric);
    list_init(&tracking.held);
    list_init(&tracking.owning);
    list_init(&tracking.late);
    shard->hca.never_predicts = true;
    shard->hca.least_timeout = WAITS_PER_TIMEOUT * departures_wait();
    service = (struct shard_service){.advance = advance, .exiting = exiting};
    shard_add_service(shard, &service);
}

int strict_start_qp(struct qp *qp)
{
    if (!is_tracking() || qp->type == HCA_XRC_RECEIVE)
        return 0;

    struct tracker *tracker =
        calloc(1, sizeof(*tracker) + (qp->sends.mask + 1) * sizeof(struct send_note));

    if (!(qp->tracker = tracker))
        return -ENOMEM;
    tracker->qp = qp;
    tracker->ordinal = qp_count++;
    list_init(&tracker->held_node);
    list_init(&tracker->owning_node);
    list_init(&tracker->late_completions[false]);
    list_init(&tracker->late_completions[true]);
    list_init(&tracker->late_packets);
    list_init(&tracker->late_node);
    return 0;
}

/* A card would long have sent what we hold back, unless a schedule says that it is late. */
void strict_before_destroy(struct qp *qp)
{
    struct tracker *tracker = qp->tracker;

    if (!tracker || tracker->visible == tracker->noted)
        return;
    for (uint32_t index = tracker->visible; !departures_wait() && index != tracker->noted; index++)
        note_at(tracker, index)->not_before = 0;
    sends_release(clock_now());
}

void strict_empty_qp(struct qp *qp)
{
    if (!qp->tracker)
        return;
    delays_end(qp->tracker);
    tracking.arriving = NULL;
    sends_forget(qp->tracker);
    strict_empty_receives(&qp->receives);
}

void strict_channel_ends(struct hca_qp *engine)
{
    struct tracker *tracker = tracker_of(engine);

    if (!tracker)
        return;
    if (tracker->late_engine == engine && !list_is_empty(&tracker->late_packets))
        delays_end(tracker);
    tracking.arriving = NULL;
}

void strict_key_ends(const struct hca_key *key)
{
    struct range range = {key->base, key->base + key->length};

    if (key->memory == MEMORY_INDIRECT_WATCHED)
        buffers_note_write((struct range){0, UINTPTR_MAX}); /* later requests get other bytes */
    if (!is_strict() || key->memory != MEMORY_WATCHED)
        return;
    buffers_untrip(range);
    atomics_forget(range);
    buffers_give_back_all(key);
}

/* Marks and tripwires stay with an address, where other memory may come. */
static void region_leaves(const struct hca_key *region)
{
    objects_region_leaves(region->key);
    strict_key_ends(region);
}

static struct receive_queue *queue_of(const struct tracker *tracker)
{
    struct qp *qp = tracker->qp;

    return qp->ibv.srq ? &srq_of(qp->ibv.srq)->receives : &qp->receives;
}

static const struct hca_receive *claim_receive(struct hca_qp *engine, uint32_t srq_number)
{
    const struct hca_receive *receive = tracking.plain->hca.claim_receive(engine, srq_number);
    const struct tracker *tracker = tracker_of(engine);

    if (receive && tracker)
        receives_claimed(engine, queue_of(tracker),
                         container_of(receive, struct receive_slot, receive));
    else if (receive && is_strict())
        buffers_note_writes(receive);
    return receive;
}

static void notice_failure(const struct hca_qp *engine)
{
    if (engine->shared->diagnosis.cause == HCA_CAUSE_UNMAPPED)
        objects_report_stale(0);
}

static bool keeps_completion(struct tracker *tracker, const struct hca_completion *completion)
{
    struct ibv_qp *qp = &tracker->qp->ibv;
    struct site *site;
    bool is_late;

    if (hca_is_receive(completion)) {
        struct receive_queue *queue = queue_of(tracker);
        const struct receive_note *note =
            receive_note_of(queue, receive_slot_at(queue, completion->index));

        site = note->site;
        is_late = note->completes_late;
    } else {
        site = note_at(tracker, completion->index)->site;
        is_late = note_at(tracker, completion->index)->departures & 1U << DEPART_LATE_COMPLETION;
    }
    if (is_strict())
        sleepers_note_entry(cq_of(hca_is_receive(completion) ? qp->recv_cq : qp->send_cq), site,
                            hca_is_receive(completion));
    return unlikely(departures_wait()) && delays_keep_completion(tracker, completion, is_late);
}

static void complete(struct hca_qp *engine, const struct hca_completion *completion)
{
    struct tracker *tracker = tracker_of(engine);

    if (!tracker || !keeps_completion(tracker, completion))
        tracking.plain->hca.complete(engine, completion);
    if (completion->status && completion->status != HCA_FLUSHED)
        notice_failure(engine);
}

/* "Last WQE reached" must not overtake a completion. */
static void raise_event(struct hca_qp *engine, enum hca_event event)
{
    struct tracker *tracker = tracker_of(engine);

    if (tracker && event == HCA_EVENT_LAST_RECEIVE && list_is_empty(&tracker->late_packets))
        delays_end(tracker);
    tracking.plain->hca.event(engine, event);
    notice_failure(engine);
}

/* A WRITE of this process's own, from another QP, tells it nothing that it did not know. */
static void observe_change(struct hca_qp *engine, const struct wire_packet *packet)
{
    const struct hca_responder *responder = &engine->responder;
    unsigned traits = wire_traits[packet->opcode];
    bool is_atomic = traits & WIRE_HAS_ATOMIC_ETH, is_first = traits & WIRE_IS_FIRST;
    struct hca_key_use use = {is_first ? packet->rkey : responder->write_key,
                              engine->shared->pd,
                              engine->shared->qpn,
                              is_atomic ? HCA_REMOTE_ATOMIC : HCA_REMOTE_WRITE,
                              is_first ? packet->address
                                       : responder->write_address + responder->offset,
                              is_atomic ? sizeof(uint64_t) : packet->length};
    const struct tracker *tracker = tracker_of(engine);
    struct hca_diagnosis ignored;

    if (!list_is_empty(&tracking.owning) &&
        (!shard_qp_find(tracking.shard, engine->shared->attributes.peer_qpn) ||
         (tracker && list_is_linked(&tracker->owning_node))))
        sends_hear_news();

    const struct hca_key *key =
        use.length ? hca_key_check_hinted(engine->keys, &use, &engine->receive_key_slot, &ignored)
                   : NULL;
    struct range range = key ? buffers_piece(key, use.address, use.length) : (struct range){0};

    /* An XRC request's keys are of its SRQ's PD, which is not known here. */
    if (engine->type == HCA_XRC_RECEIVE)
        buffers_note_write((struct range){0, UINTPTR_MAX});
    else
        buffers_note_write_through(key, use.address, use.length);
    if (!key || packet->psn != sequence_psn(sequence_load(engine->shared)))
        return;
    if (!is_atomic)
        overlaps_check_arrival(engine, range, NULL);
    else if ((key->memory == MEMORY_WATCHED || key->memory == MEMORY_INDIRECT_WATCHED) &&
             range.end - range.start == sizeof(uint64_t) && range.start % sizeof(uint64_t) == 0)
        atomics_check(engine, packet, range.start);
}

void tracking_observe_packet(struct hca_qp *engine, const struct wire_packet *packet)
{
    unsigned traits = wire_traits[packet->opcode];
    struct tracker *tracker = tracker_of_packets(engine);

    if (!is_strict())
        return;
    tracking.arriving = tracker ? engine : NULL;
    tracking.is_peer_using_key = !(traits & (WIRE_IS_SEND | WIRE_IS_RESPONSE));
    tracking.messages += !!(traits & (WIRE_IS_SEND | WIRE_IS_WRITE));
    if (traits & WIRE_IS_RESPONSE) {
        if (tracker)
            sends_take_answer(tracker, packet);
    } else if (!(traits & WIRE_IS_SEND) &&
               (packet->opcode & WIRE_OPERATION_MASK) != WIRE_READ_REQUEST) {
        observe_change(engine, packet);
    }
}

static bool arriving(struct shard_qp *qp, const struct wire_packet *packet)
{
    struct tracker *tracker = tracker_of_packets(&qp->hca);

    if (unlikely(departures_wait()) && tracker && delays_keep_packet(tracker, &qp->hca, packet))
        return false;
    tracking_observe_packet(&qp->hca, packet);
    return true;
}

static int departing(struct shard_qp *qp, const struct wire_packet *packet)
{
    tracking.messages += !!(wire_traits[packet->opcode] & (WIRE_IS_SEND | WIRE_IS_WRITE));
    return unlikely(departures_wait()) ? delays_on_departure(qp, packet) : 0;
}

static const struct adapter_face *_Atomic given; /* always the same, by any thread */
static struct adapter_face face;
static int start_error;

static void build_face(void)
{
    start_error = findings_start(process_settings()) ?: departures_start(process_settings());
    tracking.has_checker = has_memory_checker();
    tracking.plain = given;
    face = *tracking.plain;
    face.hca.send_at = sends_visible_at;
    face.hca.claim_receive = claim_receive;
    face.hca.complete = complete;
    face.hca.event = raise_event;
    face.started = attach;
    face.posted = sends_posted;
    face.arriving = arriving;
    face.departing = departing;
    if (is_strict()) {
        face.region_leaves = region_leaves;
        face.stale_region = objects_note_stale_use;
    }
}

const struct adapter_face *strict_face(const struct adapter_face *plain)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    given = plain;
    pthread_once(&once, build_face);
    return start_error ? fail_null(-start_error) : &face;
}

static void do_nothing(void)
{
}

static void start_child(void)
{
    qp_count = 0;
    findings_after_fork();
    tripwires_after_fork();
    turns_after_fork();
    departures_in_child();
}

__attribute__((constructor)) static void watch_forks(void)
{
    fork_watch(FORK_TRACKING,
               (struct fork_handlers){departures_before_fork, do_nothing, start_child});
}
