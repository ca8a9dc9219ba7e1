/*
 * A card may read a send buffer at any time before the completion. So under --strict the engine
 * sees a request only once the program polls or arms, or some time has passed. A checksum shows
 * whether the program changed the buffer meanwhile.
 */
#include "base/clock.h"
#include "verbs/qp.h"
#include "verbs/strict.h"

#include <stdlib.h>
#include <time.h>

#define HOLD_TIME MILLISECOND
#define GARBAGE   0xdeadbeefU
enum { ARMING_ROUNDS = 4, ARMING_PAUSE = 20 * MICROSECOND };

struct late_sends {
    struct qp *qp;
    struct list node;        /* linked while some are held back */
    uint32_t noted, visible; /* counts of requests */
    struct note {
        uint64_t checksum; /* 0 if there is nothing to compare */
        struct site site;
    } notes[];
};

/* Any thread that opens a device or the adapter may set these, always to the same values. */
static const struct adapter_face *_Atomic plain;
static int (*_Atomic plain_poll_cq)(struct ibv_cq *cq, int wanted, struct ibv_wc *wcs);
static int (*_Atomic plain_arm)(struct ibv_cq *cq, int solicited_only);

/* The QPs whose sends are held back. A forked child has a new shard, and starts this afresh. */
static struct holder {
    struct shard *shard;
    struct shard_service service;
    struct list waiting;
    uint64_t due;
    unsigned polls; /* the shard's count at the latest post */
} holder;

static struct late_sends *late_of(struct hca_qp *engine)
{
    return engine->type == HCA_XRC_RECEIVE ? NULL
                                           : container_of(engine, struct qp, engine.hca)->late;
}

static bool add_to_checksum(struct qp *qp, const struct hca_sge *sge, struct random *sum)
{
    static uint64_t words[8192];
    struct hca_diagnosis ignored;

    for (size_t done = 0, part; done < sge->length; done += part) {
        part = MIN(sge->length - done, sizeof(words));
        words[(part - 1) / sizeof(*words)] = 0;

        struct hca_key_use use = {.key = sge->key,
                                  .pd = qp->engine.hca.shared->pd,
                                  .address = sge->address + done,
                                  .length = part};

        if (!hca_key_copy(qp->engine.hca.keys, use, words, &ignored))
            return false;
        for (size_t i = 0; i * sizeof(*words) < part; i++)
            sum->state = (sum->state << 23 | sum->state >> 41) * 0x100000001b3 + words[i];
    }
    return true;
}

static uint64_t checksum(struct qp *qp, const struct hca_send *send)
{
    struct random sum = {0};

    if (send->operation > HCA_WRITE || send->inline_data)
        return 0;
    for (unsigned i = 0; i < send->sge_count; i++)
        if (!add_to_checksum(qp, &send->sges[i], &sum))
            return 0;
    return random_next(&sum) | 1;
}

static void check_unchanged(struct late_sends *late, uint32_t index)
{
    struct note *note = &late->notes[index & late->qp->sends.mask];
    const struct send_slot *slot = send_slot_at(&late->qp->sends, index);
    uint64_t now = note->checksum ? checksum(late->qp, &slot->send) : 0;

    if (!now || now == note->checksum)
        return;
    note->checksum = 0;
    strict_report(&note->site,
                  "QP %#x: the buffer of %s with wr_id %#llx changed before its completion; posted",
                  late->qp->ibv.qp_num, hca_operation_name(slot->send.operation),
                  (unsigned long long)slot->id);
}

static void release_all(struct shard *shard)
{
    for (struct list *node; holder.shard == shard && (node = list_pop(&holder.waiting));) {
        struct late_sends *late = container_of(node, struct late_sends, node);

        for (; late->visible != late->noted; late->visible++)
            if (hca_qp_state(&late->qp->engine.hca) == HCA_RTS)
                check_unchanged(late, late->visible);
        hca_send_acks(&shard->hca);
        hca_qp_doorbell(&late->qp->engine.hca);
    }
}

static uint64_t advance(struct shard_service *service, uint64_t now)
{
    (void)service;
    if (now >= holder.due || shard_poll_count(holder.shard) != holder.polls)
        release_all(holder.shard);
    return list_is_empty(&holder.waiting) ? TIME_NEVER : holder.due;
}

static void exiting(struct shard_service *service)
{
    (void)service;
    release_all(holder.shard);
}

static void hold(struct shard *shard, struct late_sends *late)
{
    if (holder.shard != shard) {
        holder = (struct holder){shard, .service = {.advance = advance, .exiting = exiting}};
        list_init(&holder.waiting);
        shard_add_service(shard, &holder.service);
    }
    if (list_is_empty(&holder.waiting))
        holder.due = clock_now() + HOLD_TIME;
    if (!list_is_linked(&late->node))
        list_append(&holder.waiting, &late->node);
    holder.polls = shard_poll_count(shard);
    shard_deadline_changed(shard);
}

static void posted(struct shard_qp *engine)
{
    struct qp *qp = container_of(engine, struct qp, engine);
    struct late_sends *late = qp->late;

    if (!late) {
        late = qp->late = calloc(1, sizeof(*late) + (qp->sends.mask + 1) * sizeof(struct note));
        if (!late)
            return;
        late->qp = qp;
        late->noted = late->visible = engine->hca.requester.fresh;
        list_init(&late->node);
    }
    for (; late->noted != qp->sends.posted; late->noted++) {
        struct note *note = &late->notes[late->noted & qp->sends.mask];

        note->checksum = checksum(qp, &send_slot_at(&qp->sends, late->noted)->send);
        site_take(&note->site);
    }
    hold(qp->shard, late);
}

void strict_forget_qp(struct qp *qp)
{
    if (qp->late)
        list_remove(&qp->late->node);
    free(qp->late);
    qp->late = NULL;
}

static const struct hca_send *send_at(struct hca_qp *engine, uint32_t index)
{
    struct late_sends *late = late_of(engine);

    if (late && (int32_t)(index - late->visible) >= 0) {
        if (hca_qp_state(engine) < HCA_SQE)
            return NULL;
        late->visible = late->noted; /* to be flushed */
    }
    return plain->hca.send_at(engine, index);
}

static void notice_failure(const struct hca_qp *engine)
{
    if (engine->shared->diagnosis.cause == HCA_CAUSE_UNMAPPED)
        strict_report_unmapped(0);
}

static void complete(struct hca_qp *engine, const struct hca_completion *completion)
{
    if (!completion->status && !hca_is_receive(completion) && late_of(engine))
        check_unchanged(late_of(engine), completion->index);
    plain->hca.complete(engine, completion);
    if (completion->status && completion->status != HCA_FLUSHED)
        notice_failure(engine);
}

static void raise_event(struct hca_qp *engine, enum hca_event event)
{
    plain->hca.event(engine, event);
    notice_failure(engine);
}

static struct adapter_face face;

static void build_face(void)
{
    face = *plain;
    face.hca.send_at = send_at;
    face.hca.complete = complete;
    face.hca.event = raise_event;
    face.posted = posted;
    face.stale_region = strict_report_unmapped;
}

const struct adapter_face *strict_face(const struct adapter_face *given)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    plain = given;
    pthread_once(&once, build_face);
    return &face;
}

void strict_scramble(struct ibv_wc *wc)
{
    if (!wc->status || !is_strict())
        return;
    wc->opcode = ~wc->opcode & UINT8_MAX;
    wc->byte_len = wc->imm_data = wc->src_qp = wc->wc_flags = GARBAGE;
    wc->pkey_index = wc->slid = (uint16_t)GARBAGE;
    wc->sl = wc->dlid_path_bits = (uint8_t)GARBAGE;
}

static int poll_cq(struct ibv_cq *cq, int wanted, struct ibv_wc *wcs)
{
    int count = atomic_load(&plain_poll_cq)(cq, wanted, wcs);

    for (int i = 0; i < count; i++)
        strict_scramble(&wcs[i]);
    return count;
}

/* What completes just before the arming raises no event: a program must poll again after it. */
static int arm(struct ibv_cq *cq, int solicited_only)
{
    struct shard *shard = cq_of(cq)->shard;

    for (int round = 0; round < ARMING_ROUNDS && !verb_enter(&cq_of(cq)->shard); round++) {
        release_all(shard);
        shard_poll(shard, cq->cqe);
        shard_leave(shard);
        nap(ARMING_PAUSE);
    }
    return atomic_load(&plain_arm)(cq, solicited_only);
}

void strict_install_ops(struct verbs_context *verbs)
{
    if (!is_strict())
        return;
    plain_poll_cq = verbs->context.ops.poll_cq;
    plain_arm = verbs->context.ops.req_notify_cq;
    verbs->context.ops.poll_cq = poll_cq;
    verbs->context.ops.req_notify_cq = arm;
}
