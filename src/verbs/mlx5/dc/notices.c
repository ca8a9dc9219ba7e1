/* The datagrams that open and close channels. Their format is softhca's own. */
#include "verbs/mlx5/dc/dc.h"

#include "memory/kinds.h"

enum {
    KIND_AT = 0,
    MTU_AT = 2,
    PSN_AT = 5,
    INITIATOR_AT = 9,
    TARGET_AT = 13,
    KEY_AT = 16,
    NOTICE_SIZE = 24,
};

static struct dc *dc_of(struct hca_qp *engine)
{
    return container_of(engine, struct qp, engine.hca)->dc;
}

/* It goes straight to the link, since a target's QP never reaches RTS. */
void notice_send(struct dc *dc, const struct notice *notice, enum notice_kind kind)
{
    struct hca_qp *engine = &dc->qp->engine.hca;
    uint8_t bytes[NOTICE_SIZE] = {[KIND_AT] = kind};
    struct wire_packet packet = {.opcode = WIRE_UD | WIRE_SEND_ONLY,
                                 .pkey = engine->shared->attributes.pkey,
                                 .dest_qpn = notice->peer.qpn,
                                 .qkey = DC_QKEY,
                                 .source_qpn = engine->shared->qpn,
                                 .length = sizeof(bytes)};

    store_be16(bytes + MTU_AT, notice->mtu);
    store_be24(bytes + PSN_AT, notice->psn);
    store_be24(bytes + INITIATOR_AT, notice->initiator_qpn);
    store_be24(bytes + TARGET_AT, notice->target_qpn);
    store_be64(bytes + KEY_AT, notice->peer.key);
    engine->hca->link->transmit(engine, &notice->peer.path, &packet,
                                &(struct iovec){bytes, sizeof(bytes)}, 1);
}

static const struct hca_send *send_at(struct hca_qp *engine, uint32_t index)
{
    (void)engine, (void)index;
    return NULL;
}

static const struct hca_receive *receive_at(struct hca_qp *engine, uint32_t srq_number,
                                            uint32_t index)
{
    (void)srq_number, (void)index;
    return &dc_of(engine)->inbox_receive;
}

/* The one receive is always posted, but a flush must come to an end. */
static const struct hca_receive *claim_receive(struct hca_qp *engine, uint32_t srq_number)
{
    return hca_qp_state(engine) == HCA_ERR ? NULL : receive_at(engine, srq_number, 0);
}

static void complete(struct hca_qp *engine, const struct hca_completion *completion)
{
    struct dc *dc = dc_of(engine);
    const uint8_t *bytes = dc->inbox + WIRE_GRH_SIZE;
    uint16_t mtu = load_be16(bytes + MTU_AT);

    if (completion->status || completion->length != WIRE_GRH_SIZE + NOTICE_SIZE ||
        dc->notice_count == MAX_NOTICES || wire_path_arrives_at_group(completion->path) ||
        mtu < 256 || mtu > WIRE_MAX_MTU || (mtu & (mtu - 1)))
        return;

    struct notice *notice = &dc->notices[dc->notice_count++];

    *notice = (struct notice){
        .peer = {*completion->path, load_be64(bytes + KEY_AT), completion->source_qpn},
        .kind = bytes[KIND_AT],
        .mtu = mtu,
        .initiator_qpn = load_be24(bytes + INITIATOR_AT),
        .target_qpn = load_be24(bytes + TARGET_AT),
        .psn = load_be24(bytes + PSN_AT),
    };
    notice->peer.path.member = 0;
    dc_wake(dc);
}

/* An overrun CQ or a fault has failed the QP. */
static void raise_event(struct hca_qp *engine, enum hca_event event)
{
    if (event != HCA_EVENT_FATAL)
        return;
    engine->hca->face->event(engine, event);
    dc_wake(dc_of(engine));
}

const struct hca_face notices_face = {.send_at = send_at,
                                      .claim_receive = claim_receive,
                                      .receive_at = receive_at,
                                      .complete = complete,
                                      .event = raise_event};

int notices_start(struct dc *dc)
{
    struct hca_key *key = dc->inbox_key = shard_key_create(dc->qp->shard, HCA_KEY_REGION);

    if (!key)
        return -ENOMEM;
    key->memory = MEMORY_PLAIN;
    key->access = HCA_LOCAL_WRITE;
    key->pd = dc->qp->engine.hca.shared->pd;
    key->base = (uintptr_t)dc->inbox;
    key->length = sizeof(dc->inbox);
    hca_key_publish(key);
    dc->inbox_sge = (struct hca_sge){0, sizeof(dc->inbox), key->key};
    dc->inbox_receive = (struct hca_receive){.pd = key->pd, .sge_count = 1, .sges = &dc->inbox_sge};
    return 0;
}
