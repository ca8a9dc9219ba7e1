#include "verbs/faults.h"

#include "fabric/rule_file.h"
#include "verbs/limits.h"
#include "verbs/qp.h"

/* The data path makes no system call, and what is destroyed is freed all the same. */
static bool needs_device(enum fault_verb verb)
{
    return verb < VERB_post_send && verb != VERB_dereg_mr && verb != VERB_destroy_qp;
}

int count_call(enum fault_verb verb, const struct device *device, uint32_t qpn)
{
    if (device->port.is_removed && needs_device(verb))
        return -fail_with(
            -refuse(verb == VERB_open_device ? ENODEV : EIO, "%s has been removed", device->name));

    struct shard *shard = verbs_shard_open();
    int error = shard ? verb_leave(shard, faults_on_call(shard, verb, device->port.index, qpn)) : 0;

    return error ? -fail_with(-error) : 0;
}

int faults_on_listing(void)
{
    int saved_errno = errno;

    if ((*process_settings()->faults || rule_file_may_have_rules(process_settings())) &&
        !verb_shard())
        return -errno;
    errno = saved_errno;
    return 0;
}

int faults_on_open(const struct device *device)
{
    return faults_on_listing() ?: faults_touch_calls ? count_call(VERB_open_device, device, 0) : 0;
}

struct queue_gauges *queue_enrol(struct shard *shard, enum queue_kind kind,
                                 struct ibv_context *context, void *queue, uint32_t depth)
{
    shard_enter(shard->adapter->shards[0]);

    struct queue_gauges *gauges =
        adapter_add_queue(shard->adapter, kind, context_of(context)->device->port.index, queue);

    gauges->depth = depth;
    shard_leave(shard->adapter->shards[0]);
    return gauges;
}

void queue_withdraw(struct shard *shard, struct queue_gauges *gauges)
{
    if (shard->is_inherited)
        return;
    shard_enter(shard->adapter->shards[0]);
    adapter_remove_queue(shard->adapter, gauges);
    shard_leave(shard->adapter->shards[0]);
}

static const struct ibv_qp *handle_of(const struct shard_qp *qp)
{
    static const struct ibv_qp none;

    /* One with a face of its own is a part of a DC QP. */
    return qp && qp->hca.type != HCA_XRC_RECEIVE && qp->hca.face == qp->hca.hca->face
               ? &container_of(qp, struct qp, engine)->ibv
               : &none;
}

static const struct ibv_qp *find_handle(struct shard *shard, uint32_t qpn)
{
    struct shard_qp *qp = NULL;

    shards_held_for_each (held, shard)
        qp = qp ?: shard_qp_find(held, qpn);
    return handle_of(qp);
}

static void break_cq(struct cq *cq, uint32_t qpn)
{
    const struct ibv_qp *chosen = find_handle(cq->shard, qpn);

    if (cq->has_overrun || (qpn && chosen->send_cq != &cq->ibv && chosen->recv_cq != &cq->ibv))
        return;
    log_error("CQ %u: fails, and its QPs with it: a fault rule said so", cq->ibv.handle);
    cq_fail(cq, HCA_CAUSE_INJECTED);
}

static void break_srq(struct srq *srq, uint32_t qpn)
{
    struct shard_qp *qp;

    if (qpn && find_handle(srq->shard, qpn)->srq != &srq->ibv)
        return;
    log_error("SRQ %u: fails, and its QPs with it: a fault rule said so", srq->gauges->number);
    async_post(srq->ibv.context, &(struct ibv_async_event){.element.srq = &srq->ibv,
                                                           .event_type = IBV_EVENT_SRQ_ERR});
    shards_held_for_each (held, srq->shard)
        for (uint32_t cursor = 0; (qp = shard_qp_next(held, &cursor));)
            if (handle_of(qp)->srq == &srq->ibv)
                hca_qp_fail_soon(&qp->hca, HCA_CAUSE_INJECTED);
}

void faults_break_down(struct shard *shard, unsigned kind, unsigned device, uint32_t qpn)
{
    if (kind == FAULT_DEVICE_FATAL || kind == FAULT_DEVICE_REMOVAL) {
        log_error("%s: %s, and its QPs with it: a fault rule said so",
                  process_devices(NULL)[device].name,
                  kind == FAULT_DEVICE_FATAL ? "fails" : "is removed");
        async_broadcast(device, IBV_EVENT_DEVICE_FATAL);
        return;
    }

    enum queue_kind wanted = kind == FAULT_CQ_FATAL ? QUEUE_CQ : QUEUE_SRQ;
    void *queue;

    for (uint32_t cursor = 0;
         (queue = adapter_next_queue(shard->adapter, wanted, device, &cursor));) {
        if (wanted == QUEUE_CQ)
            break_cq(queue, qpn);
        else
            break_srq(queue, qpn);
    }
}
