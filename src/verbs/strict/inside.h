/*
 * The race detector, and the schedules of --replay.
 *
 * A buffer is the adapter's from its request's posting until the program *knows* that the request
 * is done. It knows by polling that completion or a later one of the queue. It may also have
 * *heard* of it: by a receive, a READ or a peer's WRITE that came after the request had started.
 * Nothing is reported across such news, so a protocol with acknowledgements of its own gets no
 * finding.
 *
 * Every request gets a checksum and the tests for overlaps. What is dear goes to a few from each
 * call site: a tripwire, and a long stay on the board where other processes see it.
 *
 *   sends.c       holds requests back, and follows what the program knows of them
 *   receives.c    the same for receives
 *   buffers.c     checksums, tripwires and the marks for memory checkers
 *   turns.c       buffers that are both sent from and received into
 *   overlaps.c    missing fences, and accesses that nothing orders
 *   atomics.c     words that the CPU and the adapter both change
 *   sleepers.c    lost wake-ups
 *   departures.c  which requests depart from the usual, and the trace of that
 *   delays.c      late completions, torn WRITEs, late READs and retransmissions
 *
 * All of it is under the lock of the process's one shard.
 */
#pragma once

#include "debug/findings.h"
#include "debug/schedule.h"
#include "debug/sites.h"
#include "debug/tripwires.h"
#include "fabric/board.h"
#include "verbs/mlx5/dc/dc.h"

#define SIDES(...) ((struct sides){{__VA_ARGS__}})

/*
 * The first two tripwires follow the latest buffer that the adapter fills. The third stays with one
 * until it is given back. The last is on the word of an atomic, or else on a source.
 */
enum { FIRST_WIRE, SECOND_WIRE, STEADY_WIRE, STORE_WIRE };

/* A checksum of a buffer, and how many writes of the adapter's own it includes. */
struct seal {
    uint64_t checksum; /* 0 if there is nothing to compare */
    uint64_t writes;
};

struct send_note {
    struct site *site;
    struct seal seal;
    uint64_t number;     /* among all that the QP has had */
    uint64_t not_before; /* or 0 */
    struct range remote; /* of a one-sided request: positions in the peer's memory */
    uint16_t departures; /* a bit for each kind */
    bool is_watched;
};

struct receive_note {
    struct site *site;
    struct seal seal;
    bool is_owned, completes_late;
};

/* Covers some requests' ranges, so that most tests need not look at each. */
struct hulls {
    struct range fetched, sourced; /* here */
    struct range read, written;    /* at the peer */
};

/* Indexes count as the send queue's do: known <= heard <= visible <= noted. */
struct tracker {
    struct qp *qp;
    unsigned ordinal; /* among the process's QPs */
    uint32_t known, heard, visible, noted;
    uint64_t total;
    struct hulls hulls; /* of the requests from `known` on */
    struct list held_node, owning_node;

    uint32_t peer_key; /* the last one used, and what turns its addresses into positions */
    uint64_t peer_shift;

    /* See delays.c. */
    struct list late_completions[2], late_packets, late_node;
    uint64_t reads_resume_at, packets_resume_at;
    struct hca_qp *late_engine; /* that the late packets are for */
    bool is_tearing;

    struct send_note notes[];
};

extern struct tracking {
    struct shard *shard;
    const struct adapter_face *plain;
    struct board *board; /* NULL if it could not be mapped */
    uint64_t wait;
    bool has_checker;              /* of memory */
    const struct hca_qp *arriving; /* the QP that the latest packet was for; or NULL */
    bool is_peer_using_key;        /* that packet was of a WRITE, a READ or an atomic */
    bool is_posting;
    uint64_t messages;  /* that have come or gone, other than atomics and answers */
    struct list held;   /* trackers with requests that the engine may not see yet */
    struct list owning; /* those with requests from `known` on */
    struct list late;   /* those with something in delays.c */
} tracking;

static inline struct send_note *note_at(const struct tracker *tracker, uint32_t index)
{
    return (struct send_note *)&tracker->notes[index & tracker->qp->sends.mask];
}

static inline const struct send_slot *slot_at(const struct tracker *tracker, uint32_t index)
{
    return send_slot_at(&tracker->qp->sends, index);
}

static inline struct receive_note *receive_note_of(const struct receive_queue *queue,
                                                   const struct receive_slot *slot)
{
    return (struct receive_note *)((char *)slot + queue->stride) - 1;
}

/* NULL for an XRC receive QP, and for QP1. The channels of a DC QP have that QP's. */
static inline struct tracker *tracker_of(const struct hca_qp *engine)
{
    if (likely(engine->face == engine->hca->face))
        return engine->type == HCA_XRC_RECEIVE
                   ? NULL
                   : container_of(engine, struct qp, engine.hca)->tracker;

    const struct qp *qp = dc_owner_of(engine);

    return qp ? qp->tracker : NULL;
}

/* The same, but NULL too for the engine of a DC QP itself, whose packets belong to no request. */
static inline struct tracker *tracker_of_packets(const struct hca_qp *engine)
{
    struct tracker *tracker = tracker_of(engine);

    return tracker && tracker->qp->dc && engine == &tracker->qp->engine.hca ? NULL : tracker;
}

static inline struct request_marks marks_of(const struct tracker *tracker)
{
    const struct hca_requester *requester = &tracker->qp->engine.hca.requester;

    return unlikely(tracker->qp->dc)
               ? dc_marks(tracker->qp->dc)
               : (struct request_marks){requester->oldest, requester->current, requester->fresh};
}

static inline bool is_before(uint32_t index, uint32_t other)
{
    return (int32_t)(index - other) < 0;
}

static inline bool ranges_meet(struct range a, struct range b)
{
    return a.start < b.end && b.start < a.end;
}

/* Whether the adapter fills the request's own buffers. */
static inline bool send_fetches(const struct hca_send *send)
{
    return send->operation >= HCA_READ && send->operation <= HCA_FETCH_ADD;
}

/* The first 32 of a site, and then fewer and fewer. */
static inline bool is_scrutinised(const struct site *site)
{
    return site->calls <= 32 || !(site->calls & (site->calls - 1)) || site->calls % 4096 == 0;
}

/* A gather or scatter list, as the engine takes one. */
static inline struct hca_receive list_of_send(const struct tracker *tracker,
                                              const struct hca_send *send)
{
    bool has_list = !send->inline_data && send->operation <= HCA_FETCH_ADD;

    return (struct hca_receive){.pd = tracker->qp->engine.hca.shared->pd,
                                .sge_count = has_list ? send->sge_count : 0,
                                .sges = send->sges};
}

/* face.c: the service's advance() is due by then. */
void tracking_wake_by(uint64_t deadline);

/* Just before the engine takes it in. */
void tracking_observe_packet(struct hca_qp *engine, const struct wire_packet *packet);

/* calls.c: has the thread pause when its current call returns. Needs no lock. */
void calls_pause_after(bool is_wanted);

/* Whether the receive that is being posted is to complete late. */
bool calls_take_late_receive(void);

/* objects.c */
void objects_region_leaves(uint32_t key);
void objects_report_stale(uint32_t key);
void objects_note_stale_use(uint32_t key);
void objects_note_poll(void);

/* sends.c */
void sends_posted(struct shard_qp *engine);
const struct hca_send *sends_visible_at(struct hca_qp *engine, uint32_t index);
uint64_t sends_advance(uint64_t now);

/* With TIME_NEVER, all. Returns when the next that stays may go, or TIME_NEVER. */
uint64_t sends_release(uint64_t now);
void sends_polled(struct tracker *tracker, uint32_t index);
void sends_hear_news(void);
void sends_take_answer(struct tracker *tracker, const struct wire_packet *packet);
void sends_forget(struct tracker *tracker);

/* The call that posted the request which a QP's peer is sending; or NULL if that is not known. */
const struct frames *sends_site_at_peer(const struct hca_qp *engine, struct frames *copy);

/* The latest call in this process that posted a request with the key; or NULL. */
const struct frames *sends_site_using(uint32_t key);

/* receives.c */
void receives_claimed(struct hca_qp *engine, struct receive_queue *queue,
                      struct receive_slot *slot);
void receives_polled(struct receive_queue *queue, struct receive_slot *slot);

/* buffers.c */

/* Where the bytes that a key permits are in the program; for an indirect key, their first piece. */
struct range buffers_piece(const struct hca_key *key, uint64_t address, uint64_t length);

/* The same for an SGE; empty if its key does not allow that. */
struct range buffers_locate(const struct hca_sge *sge, uint32_t pd);

/* Of the first `limit` bytes. Breaking is a change that the adapter did not make itself. */
struct seal buffers_seal(const struct hca_receive *list, uint64_t limit);
bool buffers_seal_is_broken(const struct hca_receive *list, uint64_t limit, struct seal seal);
uint64_t buffers_hash(const void *bytes, size_t length);

void buffers_note_write(struct range range);
void buffers_note_write_through(const struct hca_key *key, uint64_t address, uint64_t length);
void buffers_note_writes(const struct hca_receive *list);

/* Forbids a list's bytes to the program, and allows them again. `owner` names the request. */
struct loan {
    const void *owner;
    const char *what;
    uint64_t id;
    struct site *site;
    bool is_receive, has_tripwire;
};

void buffers_take(const struct hca_receive *list, const struct loan *loan);
void buffers_give_back(const struct hca_receive *list, const void *owner);
void buffers_give_back_all(const struct hca_key *key);
void buffers_untrip(struct range range);
void buffers_report_touch(const struct tripwire *wire, const struct tripwire_hit *hit);

/* A tripwire on the oldest source that gets one shows who has changed it. NULL if that is unknown.
 */
bool buffers_watch_source(const struct hca_receive *list, const void *owner);
void buffers_unwatch_source(const void *owner);
const struct frames *buffers_writer_of(const void *owner);

/* turns.c. A buffer is known by its first byte. The first two need no lock. */
void turns_note_source(uintptr_t start);
void turns_suspect(const struct tripwire *wire, const struct tripwire_hit *hit);
void turns_note_message(uintptr_t start);
bool turns_are_taken_in(uintptr_t start);
bool turns_note_posting(uintptr_t start); /* returns the same */
bool turns_judge(const void *owner);      /* returns whether there was a suspicion */
uint64_t turns_advance(uint64_t now);
void turns_after_fork(void);

/* overlaps.c */
void overlaps_check(struct tracker *tracker, uint32_t index);
void overlaps_check_inline(struct tracker *tracker, struct range source);

/* `receive` is where that was posted; NULL for a WRITE. */
void overlaps_check_arrival(const struct hca_qp *engine, struct range written,
                            struct site *receive);

/* atomics.c */
void atomics_check(const struct hca_qp *engine, const struct wire_packet *packet, uintptr_t word);
void atomics_forget(struct range range);

/* sleepers.c */
void sleepers_note_entry(struct cq *cq, struct site *site, bool is_receive);
void sleepers_note_arming(struct cq *cq);
uint64_t sleepers_advance(uint64_t now);

/* departures.c */
int departures_start(const struct settings *settings);
void departures_before_fork(void);
void departures_in_child(void);

/* How long "late" is; 0 without --replay. */
static inline uint64_t departures_wait(void)
{
    return tracking.wait;
}

/* A request, or a call that arms a CQ. */
struct occasion {
    const char *queue_kind;
    unsigned queue;
    uint64_t request;
    const char *what;
    struct site *site;
};

/* Of the kinds that could apply, a bit each, returns those that the schedule has. */
unsigned departures_choose(const struct occasion *occasion, unsigned kinds);
struct occasion departures_occasion(const struct tracker *tracker, uint32_t index);

/* Says that a late request has been overtaken by one of another QP. */
void departures_overtaken(const struct occasion *late, const struct occasion *early);

/* delays.c. The first two return whether they have kept what they were given. */
bool delays_keep_completion(struct tracker *tracker, const struct hca_completion *completion,
                            bool is_late);
bool delays_keep_packet(struct tracker *tracker, struct hca_qp *engine,
                        const struct wire_packet *packet);

/* As adapter_face.departing. */
int delays_on_departure(struct shard_qp *engine, const struct wire_packet *packet);
uint64_t delays_advance(uint64_t now);
void delays_end(struct tracker *tracker);
