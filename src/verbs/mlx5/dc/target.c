/* A target: a channel for each initiator that knows its key, and all of them on its SRQ. */
#include "verbs/mlx5/dc/dc.h"

static struct hca_qp *owner_of(struct hca_qp *engine)
{
    return &channel_end_of(engine)->dc->qp->engine.hca;
}

static const struct hca_send *send_at(struct hca_qp *engine, uint32_t index)
{
    (void)engine, (void)index;
    return NULL;
}

static const struct hca_receive *claim_receive(struct hca_qp *engine, uint32_t srq_number)
{
    return engine->hca->face->claim_receive(owner_of(engine), srq_number);
}

static const struct hca_receive *receive_at(struct hca_qp *engine, uint32_t srq_number,
                                            uint32_t index)
{
    return engine->hca->face->receive_at(owner_of(engine), srq_number, index);
}

/* An initiator that fails in the middle of a message must not cost the target a receive. */
static void post_again(struct dc *dc, uint32_t index)
{
    struct receive_queue *queue = &srq_of(dc->qp->ibv.srq)->receives;
    const struct receive_slot *slot = receive_slot_at(queue, index);
    struct ibv_sge sges[HCA_MAX_SGES];
    struct ibv_recv_wr *wr = &(struct ibv_recv_wr){
        .wr_id = slot->id, .sg_list = sges, .num_sge = (int)slot->receive.sge_count};

    for (int i = 0; i < wr->num_sge; i++)
        sges[i] = (struct ibv_sge){slot->sges[i].address, slot->sges[i].length, slot->sges[i].key};
    receive_queue_release(queue, index);
    receive_queue_post(queue, &wr);
}

static void complete(struct hca_qp *engine, const struct hca_completion *completion)
{
    struct channel_end *end = channel_end_of(engine);
    struct hca_completion passed = *completion;

    if (completion->status == HCA_FLUSHED) {
        post_again(end->dc, completion->index);
        return;
    }

    /* A completion names the initiator as it would a datagram's sender, but has no GRH. */
    struct wire_path source = {.protocol = WIRE_INFINIBAND};

    if (end->opening.peer.path.protocol == WIRE_INFINIBAND)
        source = end->opening.peer.path;
    source.has_grh = false;
    passed.path = &source;
    passed.source_qpn = end->opening.peer.qpn;
    if (completion->status)
        owner_of(engine)->shared->diagnosis = engine->shared->diagnosis;
    dc_complete(end->dc, &passed);
}

/* A bad request ends only its own channel, and its initiator explains it. */
static void raise_event(struct hca_qp *engine, enum hca_event event)
{
    (void)engine, (void)event;
}

const struct hca_face target_face = {.send_at = send_at,
                                     .claim_receive = claim_receive,
                                     .receive_at = receive_at,
                                     .complete = complete,
                                     .event = raise_event};

static void close_channel(struct channel_end *end)
{
    strict_channel_ends(&end->engine.hca); /* late packets may yet use the receive */
    if (end->engine.hca.responder.has_receive)
        post_again(end->dc, end->engine.hca.responder.receive_index);
    channel_end_destroy(end);
}

void target_close(struct dc *dc)
{
    list_for_each (node, &dc->channels)
        close_channel(container_of(node, struct channel_end, node));
}

/* It also closes those whose initiators have died. */
static struct channel_end *find_channel(struct dc *dc, const struct notice *notice)
{
    struct channel_end *found = NULL;

    list_for_each (node, &dc->channels) {
        struct channel_end *end = container_of(node, struct channel_end, node);
        const struct notice *opening = &end->opening;

        if (opening->initiator_qpn == notice->initiator_qpn && opening->psn == notice->psn &&
            wire_path_leads_to(&opening->peer.path, &notice->peer.path.remote,
                               notice->peer.path.remote_lid))
            found = end;
        else if (end->engine.ended_peer)
            close_channel(end);
    }
    return found;
}

void target_hear(struct dc *dc, const struct notice *notice)
{
    if (notice->peer.key != dc->key) {
        if (notice->kind == NOTICE_OPEN)
            notice_send(dc, notice, NOTICE_WRONG_KEY);
        return;
    }

    struct channel_end *end = find_channel(dc, notice);

    if (end && notice->kind == NOTICE_CLOSE)
        close_channel(end);
    if (notice->kind != NOTICE_OPEN)
        return;
    if (!end && (end = channel_end_create(dc, &target_face))) {
        end->opening = *notice;
        end->opening.target_qpn = end->engine.hca.shared->qpn;
        end->opening.peer.path.hop_limit = dc->attr.ah_attr.grh.hop_limit;
        channel_end_connect(end);
    }
    if (end)
        notice_send(dc, &end->opening, NOTICE_OPENED);
}
