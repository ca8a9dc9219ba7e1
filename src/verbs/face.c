#include "verbs/face.h"

#define HCA_USUAL /* they are defined here */

#include "adapter/cm/service.h"
#include "adapter/raw/raw.h"
#include "hca/usual.h"
#include "verbs/channel.h"
#include "verbs/qp.h"
#include "verbs/rdma_cm_commands.h"

#include <endian.h>

#define EXPLANATION_SIZE 256

/* On RoCE, mlx5 puts the kind of packet in a completion's `sl`, and UCX depends on that. */
enum packet_kind { PACKET_ROCE_V1, PACKET_IPV6, PACKET_IPV4 };

static struct shard *shard_of(const struct hca_qp *engine)
{
    return container_of(engine->hca, struct shard, hca);
}

/* An XRC receive QP is not embedded in a struct qp, so this must not be called for one. */
static struct qp *owner_of(struct hca_qp *engine)
{
    return container_of(engine, struct qp, engine.hca);
}

static OUT_OF_LINE struct srq *xrc_srq(const struct hca_qp *engine, uint32_t number)
{
    struct srq *srq = shard_srq_find(shard_of(engine), number);

    return srq && srq->xrcd->number == engine->shared->pd ? srq : NULL;
}

static bool find_xrc_srq(struct hca_qp *engine, uint32_t number, uint32_t *pd)
{
    const struct srq *srq = xrc_srq(engine, number);

    if (srq)
        *pd = srq->receives.pd;
    return srq;
}

ALWAYS_INLINE const struct hca_send *hca_usual_send_at(struct hca_qp *engine, uint32_t index)
{
    if (unlikely(engine->type == HCA_XRC_RECEIVE))
        return NULL;

    const struct send_queue *queue = &owner_of(engine)->sends;

    return (int32_t)(queue->posted - index) > 0 ? &send_slot_at(queue, index)->send : NULL;
}

ALWAYS_INLINE const struct hca_receive *hca_usual_claim_receive(struct hca_qp *engine,
                                                                uint32_t srq_number)
{
    if (unlikely(engine->type == HCA_XRC_RECEIVE)) {
        struct srq *srq = xrc_srq(engine, srq_number);

        return srq ? srq_claim(srq) : NULL;
    }

    struct qp *qp = owner_of(engine);

    return qp->ibv.srq ? srq_claim(srq_of(qp->ibv.srq)) : receive_queue_claim(&qp->receives);
}

/* Where a claimed receive is, and where it completes. No queue if its XRC SRQ is gone. */
struct receive_home {
    struct receive_queue *queue;
    struct cq *cq;
};

static ALWAYS_INLINE struct receive_home home_of(struct hca_qp *engine, uint32_t srq_number,
                                                 uint32_t index)
{
    if (unlikely(engine->type == HCA_XRC_RECEIVE)) {
        struct srq *srq = xrc_srq(engine, srq_number);

        if (!srq || index >= srq->receives.touched)
            return (struct receive_home){0};
        return (struct receive_home){&srq->receives, srq->cq};
    }

    struct qp *qp = owner_of(engine);

    return (struct receive_home){qp->ibv.srq ? &srq_of(qp->ibv.srq)->receives : &qp->receives,
                                 cq_of(qp->ibv.recv_cq)};
}

static const struct hca_receive *receive_at(struct hca_qp *engine, uint32_t srq_number,
                                            uint32_t index)
{
    struct receive_queue *queue = home_of(engine, srq_number, index).queue;

    return queue ? &receive_slot_at(queue, index)->receive : NULL;
}

void face_abandon_receive(struct hca_qp *engine, uint32_t srq_number, uint32_t index)
{
    struct receive_queue *queue = home_of(engine, srq_number, index).queue;

    if (queue)
        receive_queue_release(queue, index);
}

static ALWAYS_INLINE void describe_lids(struct ibv_wc *wc, const struct hca_qp *engine,
                                        const struct wire_path *path)
{
    wc->slid = path->remote_lid;
    wc->sl = path->service_level;
    wc->dlid_path_bits = path->path_bits;
    wc->pkey_index = engine->shared->attributes.pkey_index;
}

static ALWAYS_INLINE void describe_datagram(struct ibv_wc *wc, const struct hca_qp *engine,
                                            const struct hca_completion *completion)
{
    wc->src_qp = completion->source_qpn;
    wc->wc_flags |= wire_path_has_grh(completion->path) ? IBV_WC_GRH : 0;
    if (completion->path->protocol == WIRE_INFINIBAND)
        describe_lids(wc, engine, completion->path);
    else if (completion->path->protocol == WIRE_ROCE_V1)
        wc->sl = PACKET_ROCE_V1;
    else
        wc->sl = wire_path_is_ipv4(completion->path) ? PACKET_IPV4 : PACKET_IPV6;
}

static ALWAYS_INLINE void describe(struct ibv_wc *wc, const struct hca_qp *engine, uint64_t id,
                                   const struct hca_completion *completion)
{
    static const uint8_t statuses[] = {
        [HCA_SUCCESS] = IBV_WC_SUCCESS,
        [HCA_LOCAL_LENGTH_ERROR] = IBV_WC_LOC_LEN_ERR,
        [HCA_LOCAL_OPERATION_ERROR] = IBV_WC_LOC_QP_OP_ERR,
        [HCA_LOCAL_PROTECTION_ERROR] = IBV_WC_LOC_PROT_ERR,
        [HCA_FLUSHED] = IBV_WC_WR_FLUSH_ERR,
        [HCA_BIND_ERROR] = IBV_WC_MW_BIND_ERR,
        [HCA_BAD_RESPONSE] = IBV_WC_BAD_RESP_ERR,
        [HCA_LOCAL_ACCESS_ERROR] = IBV_WC_LOC_ACCESS_ERR,
        [HCA_REMOTE_INVALID_REQUEST] = IBV_WC_REM_INV_REQ_ERR,
        [HCA_REMOTE_ACCESS_ERROR] = IBV_WC_REM_ACCESS_ERR,
        [HCA_REMOTE_OPERATION_ERROR] = IBV_WC_REM_OP_ERR,
        [HCA_RETRIES_EXCEEDED] = IBV_WC_RETRY_EXC_ERR,
        [HCA_RNR_RETRIES_EXCEEDED] = IBV_WC_RNR_RETRY_EXC_ERR,
    };
    static const uint8_t opcodes[] = {
        [HCA_SEND] = IBV_WC_SEND,
        [HCA_WRITE] = IBV_WC_RDMA_WRITE,
        [HCA_READ] = IBV_WC_RDMA_READ,
        [HCA_COMPARE_SWAP] = IBV_WC_COMP_SWAP,
        [HCA_FETCH_ADD] = IBV_WC_FETCH_ADD,
        [HCA_ATOMIC_WRITE] = IBV_WC_ATOMIC_WRITE,
        [HCA_FLUSH] = IBV_WC_FLUSH,
        [HCA_SEGMENTED_SEND] = IBV_WC_TSO,
        [HCA_INVALIDATE] = IBV_WC_LOCAL_INV,
        [HCA_BIND_WINDOW] = IBV_WC_BIND_MW,
        [HCA_RECEIVE] = IBV_WC_RECV,
        [HCA_RECEIVE_WRITE] = IBV_WC_RECV_RDMA_WITH_IMM,
        [HCA_RECEIVE_FRAME] = IBV_WC_RECV,
    };

    *wc = (struct ibv_wc){
        .wr_id = id,
        .status = statuses[completion->status],
        .opcode = opcodes[completion->operation],
        .byte_len = completion->length,
        .qp_num = engine->shared->qpn,
    };
    if (completion->flags & HCA_WITH_IMMEDIATE) {
        wc->wc_flags = IBV_WC_WITH_IMM;
        wc->imm_data = htobe32(completion->immediate);
    } else if ((completion->flags & HCA_WITH_INVALIDATE) && hca_is_receive(completion)) {
        wc->wc_flags = IBV_WC_WITH_INV;
        wc->invalidated_rkey = completion->immediate;
    }
    if (completion->path)
        describe_datagram(wc, engine, completion);
    else if (hca_is_receive(completion) &&
             engine->shared->attributes.path.protocol == WIRE_INFINIBAND)
        describe_lids(wc, engine, &engine->shared->attributes.path);
}

static RARE void log_failure(struct hca_qp *engine, uint64_t id,
                             const struct hca_completion *completion)
{
    char text[EXPLANATION_SIZE];

    if (completion->status == HCA_FLUSHED || !log_enabled(LOG_ERRORS))
        return;
    if (engine->type != HCA_XRC_RECEIVE) {
        if (owner_of(engine)->has_logged_error)
            return;
        owner_of(engine)->has_logged_error = true;
    }
    if (completion->status >= HCA_REMOTE_INVALID_REQUEST)
        shard_explain_failure(shard_of(engine), &owner_of(engine)->engine, completion->status, text,
                              sizeof(text));
    else
        hca_explain(&engine->shared->diagnosis, text, sizeof(text));
    log_error("QP %#x: %s with wr_id %#llx failed with %s: %s", engine->shared->qpn,
              hca_operation_name(completion->operation), (unsigned long long)id,
              hca_status_name(completion->status), text);
}

static ALWAYS_INLINE struct cq_entry *deliver(struct cq *cq, struct hca_qp *engine, uint64_t id,
                                              const struct hca_completion *completion)
{
    if (unlikely(completion->status))
        log_failure(engine, id, completion);

    struct cq_entry *entry = cq_add(cq);

    if (unlikely(!entry)) {
        hca_qp_fail_soon(engine, HCA_CAUSE_COMPLETION_LOST);
        return NULL;
    }
    describe(&entry->wc, engine, id, completion);
    entry->index = completion->index;
    if (hca_completion_fires(completion, cq->arming))
        channel_notify(cq);
    return entry;
}

OUT_OF_LINE struct cq_entry *face_deliver(struct cq *cq, struct hca_qp *engine, uint64_t id,
                                          const struct hca_completion *completion)
{
    return deliver(cq, engine, id, completion);
}

static ALWAYS_INLINE void complete_send(struct qp *qp, const struct hca_completion *completion)
{
    uint64_t id = send_slot_at(&qp->sends, completion->index)->id;
    struct cq_entry *entry = deliver(cq_of(qp->ibv.send_cq), &qp->engine.hca, id, completion);

    if (entry)
        entry->sends = &qp->sends;
}

static ALWAYS_INLINE void complete_receive(struct hca_qp *engine,
                                           const struct hca_completion *completion)
{
    struct receive_home home = home_of(engine, completion->srq_number, completion->index);

    if (unlikely(!home.queue))
        return;

    uint64_t id = receive_slot_at(home.queue, completion->index)->id;
    struct cq_entry *entry = deliver(home.cq, engine, id, completion);

    if (unlikely(!entry)) {
        receive_queue_release(home.queue, completion->index);
        return;
    }
    entry->receives = home.queue;
    if (unlikely(completion->operation == HCA_RECEIVE_FRAME)) {
        entry->wc.wc_flags = completion->flags & HCA_CHECKSUMS ? IBV_WC_IP_CSUM_OK : 0;
        entry->frame.flow_tag = completion->immediate;
        entry->frame.vlan_tag = completion->source_qpn;
    }
}

ALWAYS_INLINE void hca_usual_complete(struct hca_qp *engine,
                                      const struct hca_completion *completion)
{
    if (hca_is_receive(completion))
        complete_receive(engine, completion);
    else
        complete_send(owner_of(engine), completion);
}

static void post_event(struct qp *qp, enum hca_event event)
{
    static const enum ibv_event_type types[] = {
        [HCA_EVENT_ESTABLISHED] = IBV_EVENT_COMM_EST,
        [HCA_EVENT_DRAINED] = IBV_EVENT_SQ_DRAINED,
        [HCA_EVENT_LAST_RECEIVE] = IBV_EVENT_QP_LAST_WQE_REACHED,
        [HCA_EVENT_INVALID_REQUEST] = IBV_EVENT_QP_REQ_ERR,
        [HCA_EVENT_ACCESS_VIOLATION] = IBV_EVENT_QP_ACCESS_ERR,
        [HCA_EVENT_FATAL] = IBV_EVENT_QP_FATAL,
    };

    struct ibv_async_event posted = {.element.qp = &qp->ibv, .event_type = types[event]};

    if (raw_work_queue_of(qp))
        posted = (struct ibv_async_event){.element.wq = raw_work_queue_of(qp),
                                          .event_type = IBV_EVENT_WQ_FATAL};
    async_post(qp->ibv.context, &posted);
}

static void post_xrc_event(struct xrc_handle *handle, enum hca_event event)
{
    post_event(container_of(handle, struct qp, xrc), event);
}

static void raise_event(struct hca_qp *engine, enum hca_event event)
{
    char text[EXPLANATION_SIZE];

    if (event >= HCA_EVENT_INVALID_REQUEST)
        log_error("QP %#x: goes to ERR on %s: %s", engine->shared->qpn, hca_event_name(event),
                  hca_explain(&engine->shared->diagnosis, text, sizeof(text)));
    if (engine->type == HCA_XRC_RECEIVE)
        xrc_raise(container_of(engine, struct shard_qp, hca), event);
    else
        post_event(owner_of(engine), event);
}

struct shard *verbs_shard_open(void)
{
    static const struct adapter_face face = {
        .hca.send_at = hca_usual_send_at,
        .hca.claim_receive = hca_usual_claim_receive,
        .hca.receive_at = receive_at,
        .hca.complete = hca_usual_complete,
        .hca.event = raise_event,
        .hca.find_xrc_srq = find_xrc_srq,
        .xrc_event = post_xrc_event,
        .abandon_receive = face_abandon_receive,
        .port_changed = async_port_changed,
        .break_down = faults_break_down,
        .port_event = async_port_event,
        .receive_frame = raw_arrive_from_tap,
    };
    const struct adapter_face *base = process_settings() && is_mlx5() ? mlx5_face(&face) : &face;
    const struct adapter_face *chosen =
        process_settings() && is_tracking() ? strict_face(base) : base;
    struct shard *shard = chosen ? process_open_shard(chosen) : NULL;

    if (!shard)
        return NULL;
    shard->adapter->max_groups = profile()->groups;
    shard->adapter->max_group_qps = profile()->group_qps;
    cm_service_attach(shard);
    return shard;
}

const struct cm_abi cm_abi = {.open_shard = verbs_shard_open, .execute = rdma_cm_execute};
