/* Queue pairs: creation, handles, multicast groups and destruction. */
#include "verbs/qp.h"

#include "base/clock.h"
#include "verbs/face.h"
#include "verbs/grouping.h"
#include "verbs/limits.h"

#include <stdlib.h>

#define XRC_PATIENCE (5 * SECOND)

static atomic_uint qp_count;
struct list all_qps = {&all_qps, &all_qps};

static struct qp *new_handle(struct shard *shard, struct ibv_context *context,
                             const struct ibv_qp_init_attr_ex *init, enum hca_qp_type type)
{
    if (quota_take(&qp_count, profile()->qps, "QPs"))
        return NULL;

    struct qp *qp = calloc(1, sizeof(*qp));

    if (!qp) {
        qp_count--;
        return NULL;
    }
    qp->ibv = (struct ibv_qp){
        .context = context,
        .qp_context = init->qp_context,
        .pd = init->pd,
        .send_cq = init->send_cq,
        .recv_cq = init->recv_cq,
        .srq = init->srq,
        .qp_type = init->qp_type,
    };
    qp->shard = shard;
    qp->type = type;
    qp->xrcd = init->xrcd ? xrcd_of(init->xrcd) : NULL;
    list_init(&qp->send_cq_use.node);
    list_init(&qp->receive_cq_use.node);
    return qp;
}

static void free_handle(struct qp *qp)
{
    buffer_free(&qp->sends.buffer);
    buffer_free(&qp->receives.buffer);
    mlx5_free_qp(qp);
    free(qp->tracker);
    free(qp->raw);
    free(qp->matching);
    free(qp);
    qp_count--;
}

/* Adds `change`, which is 1 or -1, to the count of users of each object that the QP refers to. */
static void count_uses(const struct ibv_qp *qp, struct xrcd *xrcd, int change)
{
    if (qp->send_cq)
        cq_of(qp->send_cq)->users += change;
    if (qp->recv_cq)
        cq_of(qp->recv_cq)->users += change;
    if (qp->srq)
        srq_of(qp->srq)->users += change;
    if (qp->pd && !xrcd)
        pd_of(qp->pd)->users += change;
    if (xrcd)
        xrcd->users += change;
}

static int allocate_queues(struct qp *qp, const struct ibv_qp_init_attr_ex *init)
{
    int error = init->send_cq ? send_queue_init(&qp->sends, init) : 0;

    if (error || !init->recv_cq || init->srq)
        return error;
    return receive_queue_init(&qp->receives, init->pd, BUFFER_OF_QP, init->cap.max_recv_wr,
                              init->cap.max_recv_sge);
}

static void use_cq(struct qp *qp, struct cq_user *use, struct ibv_cq *cq)
{
    use->qp = &qp->engine.hca;
    if (cq)
        list_append(&cq_of(cq)->qps, &use->node);
}

static void show_queues(struct qp *qp)
{
    struct hca_qp_gauges *gauges = &qp->engine.hca.shared->gauges;

    gauges->has_queues = true;
    gauges->send_depth = qp->sends.depth;
    gauges->receive_depth = qp->receives.depth;
    gauges->send_cq = qp->ibv.send_cq ? qp->ibv.send_cq->handle : 0;
    gauges->receive_cq = qp->ibv.recv_cq ? qp->ibv.recv_cq->handle : 0;
    gauges->srq = qp->ibv.srq ? qp->ibv.srq->handle : 0;
    qp->sends.gauges = gauges;
    qp->receives.posted_gauge = &gauges->receives_posted;
}

static int start_engine(struct qp *qp)
{
    if (qp->ibv.send_cq)
        group_place_qp(qp);

    struct hca_qp_config config = {
        .type = qp->type,
        .pd = qp->xrcd ? qp->xrcd->number : pd_of(qp->ibv.pd)->number,
        .port = context_of(qp->ibv.context)->device->port.index,
        .uses_srq = qp->ibv.srq,
    };
    int number = qp->type == HCA_XRC_RECEIVE ? xrc_create(qp->shard, &qp->xrc, config)
                 : shard_qp_create(qp->shard, &qp->engine, config) ?: (int)qp->engine.hca.shared->qpn;

    if (number < 0)
        return number;
    if (qp->type != HCA_XRC_RECEIVE)
        show_queues(qp);
    qp->ibv.handle = qp->ibv.qp_num = number;
    qp->handle = handle_seen_in(&qp->ibv);
    list_append(&all_qps, &qp->node);
    use_cq(qp, &qp->send_cq_use, qp->ibv.send_cq);
    use_cq(qp, &qp->receive_cq_use, qp->ibv.recv_cq);
    count_uses(&qp->ibv, qp->xrcd, 1);
    return 0;
}

static int start(struct qp *qp, const struct ibv_qp_init_attr_ex *init)
{
    if (init->srq && srq_of(init->srq)->tags)
        return tag_matching_start_qp(qp, start_engine);

    int error = strict_start_qp(qp);

    if (!error)
        error = qp->type == HCA_RAW ? raw_start_qp(qp, init, start_engine) : start_engine(qp);
    qp->engine.ignores_own_multicast = init->create_flags & IBV_QP_CREATE_BLOCK_SELF_MCAST_LB;
    return error;
}

struct ibv_qp_cap qp_capacities(const struct qp *qp)
{
    return (struct ibv_qp_cap){
        .max_send_wr = qp->sends.depth,
        .max_recv_wr = qp->receives.depth,
        .max_send_sge = qp->sends.max_sges,
        .max_recv_sge = qp->receives.max_sges,
        .max_inline_data = qp->sends.max_inline,
    };
}

void qp_extend(struct qp *qp)
{
    if (!qp->ibv.send_cq)
        return;
    qp->is_extended = true;
    send_batch_install_ops(&qp->ex);
    mlx5_install_batch_ops(&qp->ex);
    strict_install_batch_ops(&qp->ex);
}

static struct ibv_qp *create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *given)
{
    struct shard *shard = verb_shard();
    struct ibv_qp_init_attr_ex init;
    enum hca_qp_type type;
    int error = shard ? qp_read_request(context, given, &init, &type) : -errno;

    if (!shard || error || (error = injected(create_qp, context, 0)))
        return fail_null(-error);

    struct qp *qp = new_handle(shard, context, &init, type);

    if (!qp)
        return fail_null(ENOMEM);
    error = allocate_queues(qp, &init) ?: verb_enter_all(shard) ?: verb_leave(shard, start(qp, &init));
    if (error) {
        free_handle(qp);
        return fail_null(-error);
    }
    if (init.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)
        qp_extend(qp);
    given->cap = qp_capacities(qp);
    log_call("ibv_create_qp: QP %#x: created as %s", qp->ibv.qp_num, hca_qp_type_name(type));
    return strict_made("QP", &qp->ibv);
}

EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    struct ibv_qp_init_attr_ex init = {
        .qp_context = qp_init_attr->qp_context,
        .send_cq = qp_init_attr->send_cq,
        .recv_cq = qp_init_attr->recv_cq,
        .srq = qp_init_attr->srq,
        .cap = qp_init_attr->cap,
        .qp_type = qp_init_attr->qp_type,
        .sq_sig_all = qp_init_attr->sq_sig_all,
        .comp_mask = IBV_QP_INIT_ATTR_PD,
        .pd = pd,
    };
    struct ibv_qp *qp = create_qp(pd->context, &init);

    qp_init_attr->cap = init.cap;
    return qp;
}

EXPORT struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp)
{
    return qp_of(qp)->is_extended ? &qp_of(qp)->ex : NULL;
}

/* Releases the lock for a moment, while we wait for another process to answer. */
static bool wait_for_other_process(struct shard *shard, uint64_t since)
{
    if (clock_now() - since > XRC_PATIENCE)
        return false;
    shard_leave(shard);
    nap(MILLISECOND);
    shard_enter_all(shard);
    return true;
}

struct shard_qp *qp_engine(struct qp *qp)
{
    struct shard_qp *found = &qp->engine;

    if (qp->type != HCA_XRC_RECEIVE)
        return found;
    for (uint64_t since = clock_now(); qp->xrc.entry;) {
        if (!xrc_find(qp->shard, &qp->xrc, &found))
            return found;
        if (!wait_for_other_process(qp->shard, since))
            break;
    }
    return NULL;
}

static int attach_handle(struct qp *qp)
{
    uint64_t since = clock_now();
    struct shard_qp *found;
    int error;

    while ((error = xrc_open(qp->shard, &qp->xrc, qp->ibv.qp_num, qp->xrcd->number)) == -EAGAIN)
        if (!wait_for_other_process(qp->shard, since))
            return qp_refuse(qp, ETIMEDOUT, "the process that has it does not answer");
    if (error == -EINVAL)
        return qp_refuse(qp, EINVAL, "no XRC receive QP of the domain has this number");
    if (error)
        return error;
    if (!xrc_find(qp->shard, &qp->xrc, &found))
        qp->ibv.state = (enum ibv_qp_state)hca_qp_state(&found->hca);
    list_append(&all_qps, &qp->node);
    return 0;
}

static struct ibv_qp *open_qp(struct ibv_context *context, struct ibv_qp_open_attr *attr)
{
    const uint32_t needed = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;

    if ((attr->comp_mask & ~IBV_QP_OPEN_ATTR_CONTEXT) != needed || !attr->xrcd ||
        attr->qp_type != IBV_QPT_XRC_RECV || attr->qp_num > WIRE_24_BITS)
        return fail_null(-refuse(EINVAL, "ibv_open_qp needs a domain, and an XRC receive QP"));

    struct ibv_qp_init_attr_ex init = {
        .qp_context = attr->comp_mask & IBV_QP_OPEN_ATTR_CONTEXT ? attr->qp_context : NULL,
        .qp_type = IBV_QPT_XRC_RECV,
        .xrcd = attr->xrcd,
    };
    struct shard *shard = verb_shard();
    struct qp *qp = shard ? new_handle(shard, context, &init, HCA_XRC_RECEIVE) : NULL;

    if (!qp)
        return fail_null(shard ? ENOMEM : errno);
    qp->ibv.handle = qp->ibv.qp_num = attr->qp_num;
    qp->handle = handle_seen_in(&qp->ibv);

    int error = verb_enter_all(shard) ?: verb_leave(shard, attach_handle(qp));

    if (error) {
        free_handle(qp);
        return fail_null(-error);
    }
    count_uses(&qp->ibv, qp->xrcd, 1);
    return &qp->ibv;
}

void qp_empty(struct qp *qp)
{
    const struct hca_responder *responder = &qp->engine.hca.responder;

    mlx5_end_work(qp);
    hca_qp_finish_delegated(&qp->engine.hca);
    strict_empty_qp(qp);
    if (qp->matching)
        tag_matching_empty_qp(qp);
    else if (responder->has_receive)
        face_abandon_receive(&qp->engine.hca, responder->srq_number, responder->receive_index);
    if (qp->ibv.send_cq)
        cq_purge_qp(cq_of(qp->ibv.send_cq), qp->ibv.qp_num);
    if (qp->ibv.recv_cq && qp->ibv.recv_cq != qp->ibv.send_cq)
        cq_purge_qp(cq_of(qp->ibv.recv_cq), qp->ibv.qp_num);
    mlx5_empty_qp(qp);
    receive_queue_clear(&qp->receives);
    qp->sends.posted = 0;
    qp->sends.freed = 0;
    qp->has_logged_error = false;
}

/* Returns 0 or -EBUSY. */
static int stop_engine(struct qp *qp)
{
    if (qp->raw && raw_check_unused(qp))
        return -EBUSY;
    if (qp->shard->is_inherited) {
        if (qp->raw)
            raw_stop_qp(qp);
        list_remove(&qp->node);
        return 0;
    }
    if (qp->engine.groups)
        return qp_refuse(qp, EBUSY, "it is still attached to a multicast group");
    list_remove(&qp->node);
    strict_before_destroy(qp);
    shard_take_in(qp->shard);
    if (qp->type == HCA_XRC_RECEIVE) {
        if (qp->xrc.entry)
            xrc_close(qp->shard, &qp->xrc);
        return 0;
    }
    qp_empty(qp);
    shard_qp_destroy(qp->shard, &qp->engine);
    mlx5_stop_qp(qp);
    if (qp->raw)
        raw_stop_qp(qp);
    list_remove(&qp->send_cq_use.node);
    list_remove(&qp->receive_cq_use.node);
    return 0;
}

EXPORT int ibv_destroy_qp(struct ibv_qp *ibv_qp)
{
    struct qp *qp = qp_of(ibv_qp);

    if (qp_check(ibv_qp))
        return fail_with(ENOENT);
    if (injected(destroy_qp, ibv_qp->context, ibv_qp->qp_num))
        return errno;
    shard_enter_all(qp->shard);

    int error = verb_leave(qp->shard, stop_engine(qp));

    if (error)
        return verb_result(error);
    if (!qp->shard->is_inherited)
        async_forget(ibv_qp->context, &qp->events);
    strict_gone(ibv_qp);
    log_call("ibv_destroy_qp: QP %#x: destroyed", ibv_qp->qp_num);

    /* The queues must return to a parent domain's allocator before the domain can be freed. */
    struct ibv_qp used = *ibv_qp;
    struct xrcd *xrcd = qp->xrcd;

    free_handle(qp);
    count_uses(&used, xrcd, -1);
    return 0;
}

void qp_stop_all(struct context *context)
{
    struct shard *shard = qp_count ? verb_open_all() : NULL;

    if (!shard)
        return;
    shard_take_in(shard);
    list_for_each (node, &all_qps) {
        struct qp *qp = container_of(node, struct qp, node);

        if (qp->shard->is_inherited || qp->ibv.context != &context->verbs.context)
            continue;
        if (qp->raw)
            raw_abandon_qp(qp);
        if (qp->xrc.entry) {
            xrc_close(shard, &qp->xrc);
        } else if (qp->type != HCA_XRC_RECEIVE) {
            qp_empty(qp);
            shard_qp_modify(qp->shard, &qp->engine, HCA_RESET, &(struct hca_qp_attributes){0}, 0);
        }
    }
    shard_leave(shard);
}

static int change_membership(struct ibv_qp *ibv_qp, const union ibv_gid *gid, uint16_t lid,
                             int (*change)(struct shard *, struct shard_qp *,
                                           const struct wire_gid *, uint16_t))
{
    struct qp *qp = qp_of(ibv_qp);
    struct wire_gid group;

    memcpy(&group, gid, sizeof(group));
    if (qp_check(ibv_qp))
        return -EINVAL;
    if (qp->type != HCA_UD || !wire_gid_is_multicast(&group))
        return qp_refuse(qp, EINVAL, "multicast needs a UD QP and a multicast GID");
    if (!context_of(ibv_qp->context)->device->port.subnet)
        lid = 0;
    else if (!wire_lid_is_multicast(lid))
        return qp_refuse(qp, EINVAL, "%#x is no multicast LID: those are 0xc000 to 0xfffe", lid);
    return verb_enter_all(qp->shard)
               ?: verb_leave(qp->shard, change(qp->shard, &qp->engine, &group, lid));
}

EXPORT int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    log_call("ibv_attach_mcast: QP %#x", qp->qp_num);

    int error = change_membership(qp, gid, lid, multicast_attach);

    if (!error)
        log_call("QP %#x: attached to a multicast group", qp->qp_num);
    return verb_result(error);
}

EXPORT int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    log_call("ibv_detach_mcast: QP %#x", qp->qp_num);
    return verb_result(change_membership(qp, gid, lid, multicast_detach));
}

void qp_install_ops(struct verbs_context *verbs)
{
    verbs->context.ops.post_send = send_post;
    verbs->context.ops.post_recv = receive_post;
    verbs->context.ops.bind_mw = send_bind_window;
    verbs->create_qp_ex = create_qp;
    verbs->open_qp = open_qp;
}
