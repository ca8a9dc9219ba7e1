/* The program's calls on the data path, while they are observed. */
#include "base/clock.h"
#include "verbs/strict/inside.h"

#define GARBAGE 0xdeadbeefU

enum { ARMING_ROUNDS = 4, ARMING_PAUSE = 20 * MICROSECOND, QP_MARKS = 4096 };

/* Any thread that opens a device or makes a QP may set these, always to the same values. */
static struct {
    int (*_Atomic post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
    int (*_Atomic post_recv)(struct ibv_qp *, struct ibv_recv_wr *, struct ibv_recv_wr **);
    int (*_Atomic post_srq_recv)(struct ibv_srq *, struct ibv_recv_wr *, struct ibv_recv_wr **);
    int (*_Atomic poll_cq)(struct ibv_cq *, int, struct ibv_wc *);
    int (*_Atomic arm)(struct ibv_cq *, int);
    int (*_Atomic wr_complete)(struct ibv_qp_ex *);
    void (*_Atomic set_inline_list)(struct ibv_qp_ex *, size_t, const struct ibv_data_buf *);
} plain;

static __thread struct {
    bool pauses, completes_late;
} current __attribute__((tls_model("initial-exec")));

/* For ThreadSanitizer: posting on a QP happens before the completions of its requests at both ends.
 */
static const void *mark_of(uint32_t qpn)
{
    static const uint64_t marks[QP_MARKS];

    return &marks[qpn % QP_MARKS];
}

void calls_pause_after(bool is_wanted)
{
    current.pauses |= is_wanted;
}

bool calls_take_late_receive(void)
{
    bool is_late = current.completes_late;

    current.completes_late = false;
    return is_late;
}

/* As if the kernel had given the CPU to another thread. The adapter goes on meanwhile. */
static void pause_thread(void)
{
    shard_enter(tracking.shard);
    sends_release(clock_now());
    shard_expect_sleep(tracking.shard);
    shard_leave(tracking.shard);
    nap(departures_wait());
}

static int finish_call(int result)
{
    if (unlikely(current.pauses)) {
        int saved_errno = errno;

        current.pauses = false;
        pause_thread();
        errno = saved_errno;
    }
    return result;
}

static void check_inline(struct qp *qp, uintptr_t start, size_t length)
{
    turns_note_source(start);
    /* Without the lock, since most QPs fetch nothing. */
    if (!qp->tracker || !__atomic_load_n(&qp->tracker->hulls.fetched.end, __ATOMIC_RELAXED) ||
        verb_enter(&qp->shard))
        return;
    overlaps_check_inline(qp->tracker, (struct range){start, start + length});
    shard_leave(qp->shard);
}

static bool wr_fetches(const struct ibv_send_wr *wr)
{
    return wr->opcode == IBV_WR_RDMA_READ || wr->opcode == IBV_WR_ATOMIC_CMP_AND_SWP ||
           wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

static bool is_inline(const struct ibv_send_wr *wr)
{
    return (wr->send_flags & IBV_SEND_INLINE) && wr->opcode <= IBV_WR_SEND_WITH_IMM;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad_wr)
{
    bool follows_fetch = false;

    checkers_give(mark_of(qp->qp_num));
    for (const struct ibv_send_wr *wr = first; wr && is_strict(); wr = wr->next) {
        for (int i = 0; !follows_fetch && is_inline(wr) && i < MIN(wr->num_sge, HCA_MAX_SGES); i++)
            check_inline(qp_of(qp), wr->sg_list[i].addr, wr->sg_list[i].length);
        follows_fetch |= wr_fetches(wr);
    }

    int error = atomic_load(&plain.post_send)(qp, first, bad_wr);

    /* Those behind a fetch of the same list can be checked only now. */
    follows_fetch = false;
    for (const struct ibv_send_wr *wr = first; wr && !error && is_strict(); wr = wr->next) {
        for (int i = 0; follows_fetch && is_inline(wr) && i < wr->num_sge; i++)
            check_inline(qp_of(qp), wr->sg_list[i].addr, wr->sg_list[i].length);
        follows_fetch |= wr_fetches(wr);
    }
    return finish_call(error);
}

static int wr_complete(struct ibv_qp_ex *ex)
{
    checkers_give(mark_of(ex->qp_base.qp_num));
    return finish_call(atomic_load(&plain.wr_complete)(ex));
}

static void set_inline_list(struct ibv_qp_ex *ex, size_t count, const struct ibv_data_buf *parts)
{
    for (size_t i = 0; i < count; i++)
        check_inline(qp_of(&ex->qp_base), (uintptr_t)parts[i].addr, parts[i].length);
    atomic_load (&plain.set_inline_list)(ex, count, parts);
}

static void set_inline(struct ibv_qp_ex *ex, void *data, size_t length)
{
    set_inline_list(ex, 1, &(struct ibv_data_buf){data, length});
}

void strict_install_batch_ops(struct ibv_qp_ex *ex)
{
    if (!is_observed())
        return;
    plain.wr_complete = ex->wr_complete;
    plain.set_inline_list = ex->wr_set_inline_data_list;
    ex->wr_complete = wr_complete;
    ex->wr_set_inline_data_list = set_inline_list;
    ex->wr_set_inline_data = set_inline;
}

/* Counts a call on a queue, and returns the departures that the schedule has for it. */
static unsigned choose(struct shard *_Atomic const *shard, struct occasion occasion,
                       uint64_t *calls, unsigned kinds)
{
    if (likely(!departures_wait()) || verb_enter(shard))
        return 0;
    occasion.request = (*calls)++;
    occasion.site = site_here();
    occasion.site->calls++;
    return verb_leave(*shard, (int)departures_choose(&occasion, kinds));
}

static void before_receive(struct shard *_Atomic const *shard, struct receive_queue *queue,
                           const char *queue_kind, unsigned number)
{
    unsigned chosen =
        choose(shard, (struct occasion){queue_kind, number, .what = "receive"}, &queue->calls,
               1U << DEPART_PAUSE_BEFORE_RECEIVE | 1U << DEPART_PAUSE_AFTER_RECEIVE |
                   1U << DEPART_LATE_RECEIVE_COMPLETION);

    if (chosen & 1U << DEPART_PAUSE_BEFORE_RECEIVE)
        pause_thread();
    current.pauses = chosen & 1U << DEPART_PAUSE_AFTER_RECEIVE;
    current.completes_late = chosen & 1U << DEPART_LATE_RECEIVE_COMPLETION;
}

static int post_recv(struct ibv_qp *ibv_qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    struct qp *qp = qp_of(ibv_qp);

    if (qp->tracker)
        before_receive(&qp->shard, &qp->receives, "qp", qp->tracker->ordinal);
    return finish_call(atomic_load(&plain.post_recv)(ibv_qp, wr, bad_wr));
}

static int post_srq_recv(struct ibv_srq *ibv_srq, struct ibv_recv_wr *wr,
                         struct ibv_recv_wr **bad_wr)
{
    struct srq *srq = srq_of(ibv_srq);

    before_receive(&srq->shard, &srq->receives, "srq", ibv_srq->handle);
    return finish_call(atomic_load(&plain.post_srq_recv)(ibv_srq, wr, bad_wr));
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
    int count = atomic_load(&plain.poll_cq)(cq, wanted, wcs);

    for (int i = 0; i < count; i++)
        strict_scramble(&wcs[i]);
    return count;
}

static void order_receive(struct cq *cq, const struct cq_entry *entry)
{
    const struct shard_qp *qp = shard_qp_find(cq->shard, entry->wc.qp_num);

    checkers_take(receive_slot_at(entry->receives, entry->index));
    if (qp)
        checkers_take(mark_of(qp->hca.type == HCA_UD ? entry->wc.src_qp
                                                     : qp->hca.shared->attributes.peer_qpn));
}

void strict_entry_taken(struct cq *cq, const struct cq_entry *entry)
{
    bool is_receive = entry->wc.opcode & IBV_WC_RECV;

    if (has_race_checker() && is_receive)
        order_receive(cq, entry);
    else
        checkers_take(mark_of(entry->wc.qp_num));
    if (!is_tracking())
        return;
    objects_note_poll();
    cq->waking.looks = 0;
    cq->waking.was_armed_late &= cq->count > 0;
    if (is_receive)
        receives_polled(entry->receives, receive_slot_at(entry->receives, entry->index));
    else
        sends_polled(container_of(entry->sends, struct qp, sends)->tracker, entry->index);
    if (is_receive ||
        (entry->wc.opcode >= IBV_WC_RDMA_READ && entry->wc.opcode <= IBV_WC_FETCH_ADD))
        sends_hear_news();
}

/* What completes just before the arming raises no event: a program must poll again after it. */
static int arm(struct ibv_cq *ibv_cq, int solicited_only)
{
    struct cq *cq = cq_of(ibv_cq);

    if (choose(&cq->shard, (struct occasion){"cq", ibv_cq->handle, .what = "ibv_req_notify_cq"},
               &cq->waking.armings, 1U << DEPART_PAUSE_BEFORE_ARMING))
        pause_thread();
    for (int round = 0; is_strict() && round < ARMING_ROUNDS && !verb_enter(&cq->shard); round++) {
        uint64_t now = clock_now(), due = sends_release(now);

        shard_poll(cq->shard, ibv_cq->cqe);
        shard_leave(cq->shard);
        nap(round || due == TIME_NEVER || departures_wait() ? ARMING_PAUSE : due - now);
    }
    checkers_give(ibv_cq);

    int error = atomic_load(&plain.arm)(ibv_cq, solicited_only);

    if (!error && is_strict() && ibv_cq->channel && !verb_enter(&cq->shard)) {
        sleepers_note_arming(cq);
        shard_leave(cq->shard);
    }
    return error;
}

void strict_install_ops(struct verbs_context *verbs)
{
    struct ibv_context_ops *ops = &verbs->context.ops;

    if (!is_observed())
        return;
    plain.post_send = ops->post_send;
    plain.post_recv = ops->post_recv;
    plain.post_srq_recv = ops->post_srq_recv;
    plain.poll_cq = ops->poll_cq;
    plain.arm = ops->req_notify_cq;
    ops->post_send = post_send;
    ops->post_recv = post_recv;
    ops->post_srq_recv = post_srq_recv;
    ops->poll_cq = poll_cq;
    ops->req_notify_cq = arm;
}
