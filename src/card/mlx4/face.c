/* The engine's calls to the card: they fetch WQEs, and write completions and events. */
#include "card/mlx4/cq.h"
#include "card/mlx4/qp.h"

static const uint8_t syndromes[] = {
    [HCA_LOCAL_LENGTH_ERROR] = 0x01,
    [HCA_LOCAL_OPERATION_ERROR] = 0x02,
    [HCA_LOCAL_PROTECTION_ERROR] = 0x04,
    [HCA_FLUSHED] = 0x05,
    [HCA_BIND_ERROR] = 0x06,
    [HCA_BAD_RESPONSE] = 0x10,
    [HCA_LOCAL_ACCESS_ERROR] = 0x11,
    [HCA_REMOTE_INVALID_REQUEST] = 0x12,
    [HCA_REMOTE_ACCESS_ERROR] = 0x13,
    [HCA_REMOTE_OPERATION_ERROR] = 0x14,
    [HCA_RETRIES_EXCEEDED] = 0x15,
    [HCA_RNR_RETRIES_EXCEEDED] = 0x16,
};

void qp_watch(struct qp *qp)
{
    if (!list_is_linked(&qp->failed_node))
        list_append(&qp->card->failed_qps, &qp->failed_node);
}

void qp_doorbell(struct card *card, uint32_t uar, uint32_t number)
{
    struct qp *qp = qp_find(card, number);

    if (!qp || qp->spreads) {
        log_error("send doorbell for QP %#x ignored: it %s", number,
                  qp ? "has no send queue" : "is in RESET");
    } else if (qp->uar != uar) {
        log_error("send doorbell for QP %#x ignored: it is in UAR %u, not %u", number, uar,
                  qp->uar);
    } else {
        log_call("doorbell: send on QP %#x, from WQE %u on", number, qp->sends.counter);
        qp->sends.credit = qp->sends.ring.size;
        hca_qp_doorbell(&qp->engine.hca);
    }
}

/* Fails a QP with an event. If its queue cannot be read, there is no WQE to complete in error. */
static void break_down(struct qp *qp)
{
    hca_qp_fail_soon(&qp->engine.hca, HCA_CAUSE_UNMAPPED);
}

static struct request *request_at(struct qp *qp, uint32_t index)
{
    if (!qp->has_request || qp->request_index != index) {
        send_queue_read(&qp->sends, index, &qp->request.wqe);
        request_parse(&qp->request, qp);
        if (!qp->request.wqe.defect && qp->request.send.length > qp->message_limit) {
            qp->request.wqe.defect = "it is longer than the MTU or msg_max of its QP's context";
            qp->request.send.length = UINT32_MAX; /* the engine fails it as too long */
        }
        mpt_follow_list(qp->card, qp->request.sges, qp->request.send.sge_count);
        qp->request_index = index;
        qp->has_request = true;
    }
    return &qp->request;
}

static bool take_send(struct qp *qp)
{
    struct card *card = qp->card;

    /* Once an MLX QP's WQE is taken its frame must be sent, so wait for room before taking it. */
    if (qp->service == SERVICE_MLX && qp->sends.credit &&
        hca_qp_state(&qp->engine.hca) == HCA_RTS && chassis_is_congested(&card->chassis, NULL)) {
        if (!list_is_linked(&qp->paused_node))
            list_append(&card->paused_qps, &qp->paused_node);
        return false;
    }

    int taken = send_queue_take(card, &qp->sends, qp->engine.hca.requester.oldest);

    if (taken < 0)
        break_down(qp);
    if (taken > 0 && log_enabled(LOG_CALLS)) {
        const struct request *request = request_at(qp, qp->sends.taken - 1);

        log_line("WQE %u of QP %#x: %s, size %u%s%s", request->wqe.counter, qp->number,
                 request_name(request), request->wqe.size,
                 request->send.inline_data ? ", inline" : "",
                 request->send.flags & HCA_SIGNALED ? ", signaled" : "");
    }
    return taken > 0;
}

static const struct hca_send *send_at(struct hca_qp *engine, uint32_t index)
{
    struct qp *qp = qp_of(engine);

    if (index == qp->sends.taken && !take_send(qp))
        return NULL;
    return &request_at(qp, index)->send;
}

static enum hca_status execute(struct hca_qp *engine, uint32_t index)
{
    struct qp *qp = qp_of(engine);
    struct wqe *wqe = &request_at(qp, index)->wqe;
    enum hca_status status = HCA_SUCCESS;

    if (wqe_opcode(wqe) == WQE_FAST_REGISTER) {
        if (!qp->may_register) {
            chassis_diagnose(&qp->card->chassis,
                             "the QP's context does not enable fast registration");
            status = HCA_LOCAL_OPERATION_ERROR;
        } else if (!mpt_register_fast(qp->card, qp->engine.hca.shared->pd,
                                      wqe->bytes + CONTROL_SEGMENT_SIZE)) {
            status = HCA_BIND_ERROR;
        }
    } else if (wqe_opcode(wqe) != WQE_NOP) {
        status = qp->card->layer->send_built(qp, wqe);
    }
    if (status)
        hca_diagnose(&qp->engine.hca.shared->diagnosis, HCA_CAUSE_UNMAPPED, 0, 0, 0);
    return status;
}

bool qp_has_receives(const struct qp *qp)
{
    uint16_t posted = receive_count(qp->card, qp->record, qp->receives_taken);

    if (posted > qp->receives.size && qp->receives.size && hca_qp_state(&qp->engine.hca) != HCA_ERR)
        log_error("QP %#x takes no receive: its doorbell record counts %u more, for %u places",
                  qp->number, posted, qp->receives.size);
    return posted && posted <= qp->receives.size;
}

bool qp_take_receive(struct qp *qp)
{
    if (qp->has_srq)
        return srq_claim(qp->card, qp->srq, &qp->receive);
    if (!qp_has_receives(qp))
        return false;

    const uint8_t *wqe = guest_ring_entry(qp->card, &qp->receives, qp->receives_taken, false);

    if (!wqe) {
        break_down(qp);
        return false;
    }
    receive_read(&qp->receive, wqe, qp->receives.stride);
    qp->receive.request.index = qp->receives_taken++;
    qp->receive.request.pd = qp->engine.hca.shared->pd;
    return true;
}

static const struct hca_receive *claim_receive(struct hca_qp *engine, uint32_t srq_number)
{
    struct qp *qp = qp_of(engine);

    (void)srq_number;
    if (!qp_take_receive(qp))
        return NULL;
    mpt_follow_list(qp->card, qp->receive.sges, qp->receive.request.sge_count);
    return &qp->receive.request;
}

void qp_receive(struct qp *qp, const struct wire_packet *packet, const struct wire_path *path,
                size_t size)
{
    statistics_count_for_qp(&qp->card->statistics, qp->counter, RECEIVED,
                            (struct traffic){1, size});
    if (wire_traits[packet->opcode] & (WIRE_HAS_RETH | WIRE_HAS_ATOMIC_ETH))
        mpt_follow(qp->card, packet->rkey);
    hca_receive(&qp->engine.hca, packet, path, NULL);
}

/* A QP works on one receive at a time. */
static const struct hca_receive *receive_at(struct hca_qp *engine, uint32_t srq_number,
                                            uint32_t index)
{
    (void)srq_number;
    (void)index;
    return &qp_of(engine)->receive.request;
}

static void add_entry(struct qp *qp, uint16_t index, uint8_t entry[RING_ENTRY_SIZE], bool solicited)
{
    bool is_send = entry[CQE_OPCODE] & CQE_IS_SEND;
    bool is_error = (entry[CQE_OPCODE] & ~CQE_IS_SEND) == CQE_ERROR;
    uint32_t cq = is_send ? qp->send_cq : qp->receive_cq;
    const char *queue = is_send ? "send" : "receive";

    store_be24(entry + CQE_QPN + 1, qp->number);
    store_be16(entry + CQE_WQE_INDEX, index);
    if (is_error)
        log_call("CQE in CQ %#x: %s WQE %u of QP %#x, syndrome 0x%02x", cq, queue, index,
                 qp->number, entry[CQE_SYNDROME]);
    else
        log_call("CQE in CQ %#x: %s WQE %u of QP %#x, %u bytes", cq, queue, index, qp->number,
                 load_be32(entry + CQE_LENGTH));
    if (!cq_add(qp->card, cq, entry, solicited))
        hca_qp_fail_soon(&qp->engine.hca, HCA_CAUSE_COMPLETION_LOST);
}

static void add_error(struct qp *qp, bool is_send, uint16_t index, enum hca_status status,
                      const char *why)
{
    uint8_t entry[RING_ENTRY_SIZE] = {
        [CQE_SYNDROME] = syndromes[status],
        [CQE_OPCODE] = CQE_ERROR | (is_send ? CQE_IS_SEND : 0),
    };

    if (status != HCA_FLUSHED)
        log_error("%s WQE %u of QP %#x fails with syndrome 0x%02x (%s): %s",
                  is_send ? "send" : "receive", index, qp->number, syndromes[status],
                  hca_status_name(status), why);
    qp->card->statistics.errors[is_send][status]++;
    qp_watch(qp);
    add_entry(qp, index, entry, true);
}

void qp_complete_receive(struct qp *qp, uint8_t entry[RING_ENTRY_SIZE], bool solicited)
{
    add_entry(qp, qp->receive.request.index, entry, solicited);
}

void qp_fail_receive(struct qp *qp, enum hca_status status)
{
    add_error(qp, false, qp->receive.request.index, status, qp->card->chassis.diagnosis);
    break_down(qp);
}

static void complete_send(struct qp *qp, const struct hca_completion *completion)
{
    const struct wqe *wqe = &request_at(qp, completion->index)->wqe;
    uint8_t entry[RING_ENTRY_SIZE] = {[CQE_OPCODE] = CQE_IS_SEND | wqe_opcode(wqe)};

    store_be32(entry + CQE_LENGTH, completion->length);
    if (completion->status == HCA_FLUSHED &&
        wqe->bytes[CONTROL_OWNER] & CONTROL_NO_ERROR_COMPLETION)
        return;
    if (completion->status)
        add_error(qp, true, wqe->counter, completion->status,
                  chassis_explain_send(&qp->card->chassis, &qp->engine.hca, completion->status,
                                       wqe->defect));
    else
        add_entry(qp, wqe->counter, entry, false);
}

static void complete_receive(struct qp *qp, const struct hca_completion *completion)
{
    uint8_t entry[RING_ENTRY_SIZE] = {[CQE_OPCODE] = CQE_RECEIVED};

    if (completion->status) {
        add_error(qp, false, completion->index, completion->status,
                  chassis_explain(&qp->card->chassis, &qp->engine.hca));
        return;
    }
    if (completion->flags & (HCA_WITH_IMMEDIATE | HCA_WITH_INVALIDATE)) {
        entry[CQE_OPCODE] = completion->operation == HCA_RECEIVE_WRITE ? CQE_RECEIVED_WRITE
                            : completion->flags & HCA_WITH_IMMEDIATE   ? CQE_RECEIVED_IMMEDIATE
                                                                       : CQE_RECEIVED_INVALIDATE;
        store_be32(entry + CQE_IMMEDIATE, completion->immediate);
    }
    qp->card->layer->describe_source(qp, completion, entry);
    store_be32(entry + CQE_LENGTH, completion->length);
    qp_complete_receive(qp, entry, completion->flags & HCA_SOLICITED);
}

static void complete(struct hca_qp *engine, const struct hca_completion *completion)
{
    if (hca_is_receive(completion))
        complete_receive(qp_of(engine), completion);
    else
        complete_send(qp_of(engine), completion);
}

static void report_event(struct hca_qp *engine, enum hca_event event)
{
    static const enum event_type types[] = {
        [HCA_EVENT_ESTABLISHED] = EVENT_ESTABLISHED,
        [HCA_EVENT_DRAINED] = EVENT_DRAINED,
        [HCA_EVENT_LAST_RECEIVE] = EVENT_LAST_WQE,
        [HCA_EVENT_INVALID_REQUEST] = EVENT_INVALID_REQUEST,
        [HCA_EVENT_ACCESS_VIOLATION] = EVENT_ACCESS_VIOLATION,
        [HCA_EVENT_FATAL] = EVENT_QP_FATAL,
    };
    struct qp *qp = qp_of(engine);

    if (event >= HCA_EVENT_INVALID_REQUEST) {
        log_error("QP %#x goes to ERR with event 0x%02x (%s): %s", qp->number, types[event],
                  hca_event_name(event), chassis_explain(&qp->card->chassis, &qp->engine.hca));
        qp_watch(qp);
    }
    qp->card->statistics.invalid_requests += event == HCA_EVENT_INVALID_REQUEST;
    qp->card->statistics.access_violations += event == HCA_EVENT_ACCESS_VIOLATION;
    eq_report(qp->card, types[event], qp->number);
}

const struct hca_face qp_face = {
    .send_at = send_at,
    .claim_receive = claim_receive,
    .receive_at = receive_at,
    .complete = complete,
    .event = report_event,
    .execute = execute,
};
