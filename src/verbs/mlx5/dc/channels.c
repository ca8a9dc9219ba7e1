/* The hidden RC QPs, as far as an initiator's and a target's are alike. */
#include "verbs/mlx5/dc/dc.h"

#include <stdlib.h>

enum {
    FOR_INIT = HCA_ATTR_PORT | HCA_ATTR_PKEY | HCA_ATTR_ACCESS,
    FOR_RTR = HCA_ATTR_PATH | HCA_ATTR_MTU | HCA_ATTR_PEER_QPN | HCA_ATTR_RECEIVE_PSN |
              HCA_ATTR_RESPONDER_DEPTH | HCA_ATTR_RNR_TIMER,
    FOR_RTS = HCA_ATTR_SEND_PSN | HCA_ATTR_TIMEOUT | HCA_ATTR_RETRY_COUNT | HCA_ATTR_RNR_RETRY |
              HCA_ATTR_REQUESTER_DEPTH,
};

struct channel_end *channel_end_create(struct dc *dc, const struct hca_face *face)
{
    struct shard *shard = dc->qp->shard;
    const struct hca_qp_shared *owner = dc->qp->engine.hca.shared;
    struct hca_qp_attributes values = owner->attributes;
    struct hca_qp_config config = {
        .type = HCA_RC, .pd = owner->pd, .port = values.port, .uses_srq = true};
    struct channel_end *end = calloc(1, sizeof(*end));

    if (!end || shard_qp_create(shard, &end->engine, config)) {
        free(end);
        return NULL;
    }
    end->engine.hca.face = face;
    end->dc = dc;
    list_append(&dc->channels, &end->node);
    dc->channel_count++;
    values.access = dc->is_target ? access_from_ibv(dc->attr.qp_access_flags) : 0;
    shard_qp_modify(shard, &end->engine, HCA_INIT, &values, FOR_INIT);
    return end;
}

void channel_end_connect(struct channel_end *end)
{
    const struct dc *dc = end->dc;
    const struct notice *opening = &end->opening;
    struct hca_qp_attributes values = {
        .path = opening->peer.path,
        .peer_qpn = dc->is_target ? opening->initiator_qpn : opening->target_qpn,
        .mtu = opening->mtu,
        .send_psn = opening->psn,
        .receive_psn = opening->psn,
        .timeout = dc->attr.timeout,
        .retry_count = dc->attr.retry_cnt,
        .rnr_retry = dc->attr.rnr_retry,
        .rnr_timer = dc->attr.min_rnr_timer,
        .requester_depth = dc->attr.max_rd_atomic,
        .responder_depth = HCA_MAX_RESPONDER_DEPTH,
    };

    shard_qp_modify(dc->qp->shard, &end->engine, HCA_RTR, &values, FOR_RTR);
    if (!dc->is_target)
        shard_qp_modify(dc->qp->shard, &end->engine, HCA_RTS, &values, FOR_RTS);
}

void channel_end_destroy(struct channel_end *end)
{
    strict_channel_ends(&end->engine.hca);
    shard_qp_destroy(end->dc->qp->shard, &end->engine);
    list_remove(&end->node);
    end->dc->channel_count--;
    free(end);
}

struct qp *dc_owner_of(const struct hca_qp *engine)
{
    if (engine->face == &notices_face)
        return container_of(engine, struct qp, engine.hca);
    if (engine->face == &initiator_face || engine->face == &target_face)
        return container_of(engine, struct channel_end, engine.hca)->dc->qp;
    return NULL;
}

void dc_complete(struct dc *dc, const struct hca_completion *completion)
{
    struct hca_qp *engine = &dc->qp->engine.hca;

    engine->hca->face->complete(engine, completion);
}
