#include "verbs/faults.h"

#include "verbs/limits.h"
#include "verbs/qp.h"

int count_call(enum fault_verb verb, const struct device *device, uint32_t qpn)
{
    struct shard *shard = verbs_shard_open();
    int error = shard ? verb_leave(shard, faults_on_call(shard, verb, device->index, qpn)) : 0;

    return error ? -fail_with(-error) : 0;
}

int faults_on_open(const struct device *device)
{
    int saved_errno = errno;

    if (faults_may_be_waiting(process_settings()) && !verb_shard())
        return -errno;
    errno = saved_errno;
    return faults_touch_calls ? count_call(VERB_open_device, device, 0) : 0;
}

uint32_t queue_enrol(struct shard *shard, enum census_kind kind, struct ibv_context *context,
                     void *queue)
{
    shard_enter(shard);
    return verb_leave(shard,
                      census_add(shard->census, kind, context_of(context)->device->index, queue));
}

void queue_withdraw(struct shard *shard, uint32_t number)
{
    if (shard->is_inherited)
        return;
    shard_enter(shard);
    census_remove(shard->census, number);
    shard_leave(shard);
}

static const struct ibv_qp *handle_of(const struct shard_qp *qp)
{
    static const struct ibv_qp none;

    return qp && qp->hca.type != HCA_XRC_RECEIVE ? &container_of(qp, struct qp, engine)->ibv
                                                 : &none;
}

static void break_cq(struct cq *cq, uint32_t qpn)
{
    const struct ibv_qp *chosen = handle_of(shard_qp_find(cq->shard, qpn));

    if (cq->has_overrun || (qpn && chosen->send_cq != &cq->ibv && chosen->recv_cq != &cq->ibv))
        return;
    log_error("CQ %u: fails, and its QPs with it: a fault rule said so", cq->ibv.handle);
    cq_fail(cq, HCA_CAUSE_INJECTED);
}

static void break_srq(struct srq *srq, uint32_t qpn)
{
    struct shard_qp *qp;

    if (qpn && handle_of(shard_qp_find(srq->shard, qpn))->srq != &srq->ibv)
        return;
    log_error("SRQ %u: fails, and its QPs with it: a fault rule said so", srq->census_number);
    async_post(srq->ibv.context, &(struct ibv_async_event){.element.srq = &srq->ibv,
                                                           .event_type = IBV_EVENT_SRQ_ERR});
    for (uint32_t cursor = 0; (qp = shard_qp_next(srq->shard, &cursor));)
        if (handle_of(qp)->srq == &srq->ibv)
            hca_qp_fail_soon(&qp->hca, HCA_CAUSE_INJECTED);
}

void faults_break_down(struct shard *shard, unsigned kind, unsigned device, uint32_t qpn)
{
    if (kind == FAULT_DEVICE_FATAL) {
        log_error("%s: fails, and its QPs with it: a fault rule said so",
                  process_devices(NULL)[device].name);
        async_broadcast(device, IBV_EVENT_DEVICE_FATAL);
        return;
    }
    for (uint32_t i = 0; i < shard->census->used; i++) {
        const struct census_entry *entry = &shard->census->entries[i];
        void *queue = (void *)(uintptr_t)entry->address;

        if (entry->device == device && entry->kind == CENSUS_CQ && kind == FAULT_CQ_FATAL)
            break_cq(queue, qpn);
        if (entry->device == device && entry->kind == CENSUS_SRQ && kind == FAULT_SRQ_FATAL)
            break_srq(queue, qpn);
    }
}
