/* The engine's calls to the card: they fetch entries, and write completions and events. */
#include "card/mlx5/keys.h"
#include "card/mlx5/qp.h"
#include "mlx5/work.h"

static struct cx5_qp *qp_of(struct hca_qp *engine)
{
    return container_of(engine, struct cx5_qp, engine.hca);
}

/* Fails a QP with an event. If its queue cannot be read, there is no entry to complete in error. */
static void break_down(struct cx5_qp *qp)
{
    hca_qp_fail_soon(&qp->engine.hca, HCA_CAUSE_UNMAPPED);
}

static struct mlx5_send_place place_at(const struct cx5_qp *qp, uint16_t counter, uint32_t posted)
{
    static const enum mlx5_transport transports[] = {
        [FW_RC] = MLX5_ON_RC,
        [FW_UC] = MLX5_ON_UC,
        [FW_UD] = MLX5_ON_UD,
        [FW_XRC] = MLX5_ON_XRC,
        [FW_QP0] = MLX5_ON_UD,
        [FW_QP1] = MLX5_ON_UD,
        [FW_KEY_CHANGER] = MLX5_ON_NOTHING,
    };

    return (struct mlx5_send_place){
        .transport = transports[qp->shape.service],
        .is_infiniband = chassis_is_infiniband(&qp->object.card->chassis),
        .changes_keys = true,
        .qpn = qp->object.number,
        .counter = counter,
        .posted = posted,
    };
}

static struct cx5_taken *taken_at(const struct cx5_qp *qp, uint32_t index)
{
    return &qp->taken[index % qp->shape.send_blocks];
}

static uint8_t *copy_at(const struct cx5_qp *qp, uint16_t counter)
{
    return qp->copies + counter % qp->shape.send_blocks * MLX5_BLOCK;
}

static void decode(struct cx5_qp *qp, struct cx5_request *request)
{
    struct cx5 *card = qp->object.card;
    struct cx5_taken taken = *taken_at(qp, request->index);
    struct mlx5_send_place place = place_at(qp, taken.counter, taken.blocks);
    struct mlx5_send *entry = &request->entry;

    request->counter = taken.counter;
    request->bytes = copy_at(qp, taken.counter);
    request->flaw = mlx5_send_decode(entry, request->bytes, &place);
    if (!request->flaw.kind && mlx5_has_vector(place.transport, entry->opcode)) {
        request->flaw = fw_complete_path(&card->chassis.port, &entry->vector.path);
        cx5_complete_source(card, &entry->vector.path);
    }
    if (request->flaw.kind)
        request->send = (struct hca_send){.operation = HCA_FACE_OPERATION};
    else
        fw_request_of(&request->send, entry, place.transport == MLX5_ON_UD,
                      (struct fw_entry_copy){request->bytes, 0, CX5_ENTRY_KEY}, request->sges);
}

static struct cx5_request *request_at(struct cx5_qp *qp, uint32_t index)
{
    struct cx5_request *request = &qp->now.request;

    if (!request->is_set || request->index != index) {
        request->is_set = true;
        request->index = index;
        decode(qp, request);
    }
    return request;
}

static bool take_entry(struct cx5_qp *qp)
{
    struct cx5_progress *now = &qp->now;
    uint32_t oldest = qp->engine.hca.requester.oldest, count = qp->shape.send_blocks;
    uint16_t posted = now->blocks_posted - now->blocks_taken;
    struct mlx5_send_place place = place_at(qp, now->blocks_taken, posted);
    uint8_t entry[MLX5_MAX_ENTRY_SIZE];

    if (!posted)
        return false;
    if (!cx5_fetch_entry(qp->object.card, &qp->buffer,
                         qp->shape.receive_count * qp->shape.receive_stride, count, &place,
                         entry)) {
        now->blocks_posted = now->blocks_taken;
        break_down(qp);
        return false;
    }

    uint16_t blocks = mlx5_send_blocks(entry, &place);
    uint16_t in_use = oldest == now->requests ? 0 : place.counter - taken_at(qp, oldest)->counter;

    if ((uint32_t)in_use + blocks > count) {
        cx5_diagnose(qp->object.card,
                     "send WQE %u overruns the queue, where %u of %u blocks are in use",
                     place.counter, in_use, count);
        now->blocks_posted = now->blocks_taken;
        break_down(qp);
        return false;
    }
    memcpy(copy_at(qp, place.counter), entry, (size_t)blocks * MLX5_BLOCK);
    *taken_at(qp, now->requests++) = (struct cx5_taken){place.counter, blocks};
    now->blocks_taken += blocks;
    if (log_enabled(LOG_CALLS)) {
        const struct cx5_request *request = request_at(qp, now->requests - 1);

        log_line("WQE %u of QP %#x: %s, %u bytes%s%s", place.counter, place.qpn,
                 mlx5_opcode_name(request->entry.opcode), request->send.length,
                 request->send.inline_data ? ", inline" : "",
                 request->send.flags & HCA_SIGNALED ? ", signaled" : "");
    }
    return true;
}

static const struct hca_send *send_at(struct hca_qp *engine, uint32_t index)
{
    struct cx5_qp *qp = qp_of(engine);

    if (index == qp->now.requests && !take_entry(qp))
        return NULL;

    const struct cx5_request *request = request_at(qp, index);

    for (unsigned i = 0; i < request->send.sge_count; i++) {
        if (request->entry.pieces[i].is_inline) {
            cx5_expose_entry(qp->object.card, request->bytes,
                             (size_t)taken_at(qp, index)->blocks * MLX5_BLOCK, engine->shared->pd);
            break;
        }
    }
    return &request->send;
}

static enum hca_status execute(struct hca_qp *engine, uint32_t index)
{
    struct cx5_qp *qp = qp_of(engine);
    const struct cx5_request *request = request_at(qp, index);
    enum hca_status status = fw_status_of(request->flaw);

    if (!status && request->entry.opcode == MLX5_DO_CHANGE_KEY)
        status = cx5_change_key(qp, &request->entry, request->bytes);
    if (status)
        hca_diagnose(&engine->shared->diagnosis, HCA_CAUSE_UNMAPPED, 0, 0, 0);
    return status;
}

static struct cx5_srq *find_srq(struct cx5_qp *qp, uint32_t number)
{
    if (qp->engine.hca.type != HCA_XRC_RECEIVE)
        return qp->srq;

    struct cx5_srq *srq = cx5_find(qp->object.card, CX5_SRQ, number);

    return srq && srq->cq && srq->shape.xrcd == qp->shape.xrcd ? srq : NULL;
}

static bool find_xrc_srq(struct hca_qp *engine, uint32_t srq_number, uint32_t *pd)
{
    const struct cx5_srq *srq = find_srq(qp_of(engine), srq_number);

    *pd = srq ? srq->shape.pd : 0;
    return srq;
}

static const struct hca_receive *claim_receive(struct hca_qp *engine, uint32_t srq_number)
{
    struct cx5_qp *qp = qp_of(engine);
    struct cx5_srq *srq = find_srq(qp, srq_number);
    struct cx5_receive *receive = &qp->now.receive;

    receive->request.pd = engine->shared->pd;

    int taken = srq ? cx5_take_shared_receive(srq, receive)
                    : cx5_take_receive(qp->object.card, &qp->buffer, qp->shape.receive_count,
                                       qp->shape.receive_stride, &qp->now.receives_taken, receive);

    if (taken < 0)
        break_down(qp);
    return taken > 0 ? &receive->request : NULL;
}

/* A QP works on one receive at a time. */
static const struct hca_receive *receive_at(struct hca_qp *engine, uint32_t srq_number,
                                            uint32_t index)
{
    struct cx5_qp *qp = qp_of(engine);

    (void)index;
    return qp->receive_cq || find_srq(qp, srq_number) ? &qp->now.receive.request : NULL;
}

static void describe_source(const struct cx5_qp *qp, const struct hca_completion *completion,
                            struct mlx5_completion *entry)
{
    enum { WITH_GRH, WITH_IPV6, WITH_IPV4 };
    const struct hca_qp_attributes *attributes = &qp->engine.hca.shared->attributes;
    const struct wire_path *path = completion->path ?: &attributes->path;
    bool is_infiniband = path->protocol == WIRE_INFINIBAND;

    if (entry->kind == MLX5_GOT_SEND)
        entry->immediate = qp->shape.service == FW_QP1 ? attributes->pkey : attributes->pkey_index;
    entry->source_qpn = completion->path ? completion->source_qpn : attributes->peer_qpn;
    entry->has_grh = completion->path && (!is_infiniband || path->has_grh);
    if (is_infiniband) {
        entry->source_lid = path->remote_lid;
        entry->service_level = path->service_level;
        entry->path_bits = path->path_bits;
    } else if (completion->path) {
        entry->service_level = path->protocol == WIRE_ROCE_V1    ? WITH_GRH
                               : wire_gid_is_ipv4(&path->remote) ? WITH_IPV4
                                                                 : WITH_IPV6;
        entry->has_vlan = path->has_vlan;
        entry->vlan_tag = wire_vlan_tag(path);
    }
}

static void complete(struct hca_qp *engine, const struct hca_completion *completion)
{
    struct cx5_qp *qp = qp_of(engine);
    struct chassis *chassis = &qp->object.card->chassis;
    struct mlx5_completion entry = fw_completion_of(completion);
    struct cx5_cq *cq = qp->send_cq;
    enum hca_status status = completion->status;
    const char *why = NULL;
    unsigned room = 0;
    char text[128];

    entry.qpn = qp->object.number;
    entry.srq_number = qp->shape.user_index;
    if (hca_is_receive(completion)) {
        const struct cx5_srq *srq = qp->receive_cq ? NULL : find_srq(qp, completion->srq_number);

        cq = srq ? srq->cq : qp->receive_cq;
        entry.srq_number = srq ? srq->shape.user_index : entry.srq_number;
        entry.counter = completion->index;
        describe_source(qp, completion, &entry);
        why = status ? chassis_explain(chassis, engine) : NULL;
        room = qp->shape.scatters_messages;
    } else {
        const struct cx5_request *request = request_at(qp, completion->index);

        entry.counter = request->counter;
        entry.opcode = request->entry.opcode;
        if (status)
            why = chassis_explain_send(
                chassis, engine, status,
                request->flaw.kind ? mlx5_explain(request->flaw, text, sizeof(text)) : NULL);
        if (completion->operation >= HCA_READ && completion->operation <= HCA_FETCH_ADD)
            room = qp->shape.scatters_results;
    }
    if (!cq)
        return; /* its XRC SRQ is gone */
    entry.data = cx5_take_diverted(qp->object.card, entry.length,
                                   status ? 0 : MIN(room, cq->ring.stride / 2));
    if (status)
        cx5_watch(qp);
    if (!cx5_complete(cq, &qp->object, status, &entry, why))
        hca_qp_fail_soon(engine, HCA_CAUSE_COMPLETION_LOST);
}

static void report_event(struct hca_qp *engine, enum hca_event event)
{
    static const enum cx5_event types[] = {
        [HCA_EVENT_ESTABLISHED] = CX5_EVENT_ESTABLISHED,
        [HCA_EVENT_DRAINED] = CX5_EVENT_DRAINED,
        [HCA_EVENT_LAST_RECEIVE] = CX5_EVENT_LAST_RECEIVE,
        [HCA_EVENT_INVALID_REQUEST] = CX5_EVENT_INVALID_REQUEST,
        [HCA_EVENT_ACCESS_VIOLATION] = CX5_EVENT_ACCESS_VIOLATION,
        [HCA_EVENT_FATAL] = CX5_EVENT_QUEUE_FATAL,
    };
    struct cx5_qp *qp = qp_of(engine);

    if (event >= HCA_EVENT_INVALID_REQUEST) {
        log_error("QP %#x goes to ERR with event 0x%02x (%s): %s", qp->object.number, types[event],
                  hca_event_name(event), chassis_explain(&qp->object.card->chassis, engine));
        cx5_watch(qp);
    }
    cx5_report_queue(&qp->object, types[event]);
}

const struct hca_face cx5_face = {
    .send_at = send_at,
    .claim_receive = claim_receive,
    .receive_at = receive_at,
    .complete = complete,
    .event = report_event,
    .find_xrc_srq = find_xrc_srq,
    .execute = execute,
};
