/* An initiator: giving each request to the channel of its target, and completing it. */
#include "verbs/mlx5/dc/dc.h"

#include "adapter/faults.h"

#define FIRST_ASKING_GAP (2 * MILLISECOND)
#define LAST_ASKING_GAP  (100 * MILLISECOND)

/* Opening needs the target's thread, which may be slower than the timers of a card allow for. */
#define LEAST_PATIENCE SECOND

#define TIMEOUT_UNIT 4096ULL

enum { MAX_CHANNELS = 256 };

static struct send_slot *slot_at(const struct dc *dc, uint32_t index)
{
    return send_slot_at(&dc->qp->sends, index);
}

static void finish_oldest(struct dc *dc, enum hca_status status, uint32_t length)
{
    const struct hca_send *send = &slot_at(dc, dc->oldest)->send;
    struct hca_completion completion = {
        .index = dc->oldest, .status = status, .operation = send->operation, .length = length};

    dc_address_at(dc, dc->oldest++)->qpn = 0;
    if ((int32_t)(dc->oldest - dc->next) > 0)
        dc->next = dc->oldest;
    dc->has_failed |= status != HCA_SUCCESS;
    if (status || (send->flags & HCA_SIGNALED))
        dc_complete(dc, &completion);
}

static void fail_oldest(struct dc *dc, enum hca_status status, const char *reason)
{
    const struct send_slot *slot = slot_at(dc, dc->oldest);

    log_error("QP %#x: %s with wr_id %#llx for DCT %#x failed with %s: %s", dc->qp->ibv.qp_num,
              hca_operation_name(slot->send.operation), (unsigned long long)slot->id,
              dc_address_at(dc, dc->oldest)->qpn, hca_status_name(status), reason);
    dc->qp->has_logged_error = true;
    finish_oldest(dc, status, 0);
}

/* Every request is signaled, since only a completion tells that the channel has run dry. */
static const struct hca_send *send_at(struct hca_qp *engine, uint32_t index)
{
    struct channel_end *end = channel_end_of(engine);

    if ((int32_t)(end->given - index) <= 0)
        return NULL;
    end->send = slot_at(end->dc, index + end->offset)->send;
    end->send.flags |= HCA_SIGNALED;
    return faults_on_request(engine, index, &end->send, end->dc->qp->ibv.qp_num);
}

static const struct hca_receive *claim_receive(struct hca_qp *engine, uint32_t srq_number)
{
    (void)engine, (void)srq_number;
    return NULL;
}

static void complete(struct hca_qp *engine, const struct hca_completion *completion)
{
    struct channel_end *end = channel_end_of(engine);
    struct dc *dc = end->dc;
    char text[256];

    if (!completion->status || completion->status == HCA_FLUSHED)
        finish_oldest(dc, completion->status, completion->length);
    else if (completion->status >= HCA_REMOTE_INVALID_REQUEST)
        fail_oldest(dc, completion->status,
                    shard_explain_failure(dc->qp->shard, &end->engine, completion->status, text,
                                          sizeof(text)));
    else
        fail_oldest(dc, completion->status,
                    hca_explain(&engine->shared->diagnosis, text, sizeof(text)));
    if (dc->has_failed || (dc->oldest == dc->next && dc->next != dc->qp->sends.posted))
        dc_wake(dc);
}

/* A channel that fails flushes its requests, and that fails the initiator. */
static void raise_event(struct hca_qp *engine, enum hca_event event)
{
    (void)engine, (void)event;
}

const struct hca_face initiator_face = {
    .send_at = send_at, .claim_receive = claim_receive, .complete = complete, .event = raise_event};

static void close_channel(struct channel_end *end)
{
    struct dc *dc = end->dc;
    struct notice opening = end->opening;

    hca_qp_finish_delegated(&end->engine.hca);
    if (dc->current == end)
        dc->current = NULL;
    channel_end_destroy(end);
    notice_send(dc, &opening, NOTICE_CLOSE);
}

void initiator_close(struct dc *dc)
{
    list_for_each (node, &dc->channels)
        close_channel(container_of(node, struct channel_end, node));
}

static bool leads_to(const struct channel_end *end, const struct dc_address *address)
{
    const struct dc_address *peer = &end->opening.peer;

    return peer->qpn == address->qpn && peer->key == address->key &&
           peer->path.gid_index == address->path.gid_index &&
           wire_path_leads_to(&peer->path, &address->path.remote, address->path.remote_lid);
}

static bool is_opening(const struct channel_end *end)
{
    return end && hca_qp_state(&end->engine.hca) == HCA_INIT;
}

static struct channel_end *open_channel(struct dc *dc, const struct dc_address *address)
{
    if (dc->channel_count == MAX_CHANNELS)
        close_channel(container_of(dc->channels.next, struct channel_end, node));

    struct channel_end *end = channel_end_create(dc, &initiator_face);
    uint64_t patience = (TIMEOUT_UNIT << dc->attr.timeout) * (dc->attr.retry_cnt + 1);

    if (!end)
        return NULL;
    end->opening = (struct notice){.peer = *address,
                                   .mtu = 128 << dc->attr.path_mtu,
                                   .initiator_qpn = end->engine.hca.shared->qpn,
                                   .psn = random_next(&dc->qp->shard->random) & WIRE_24_BITS};
    dc->asks_at = 0;
    dc->asking_gap = FIRST_ASKING_GAP;
    dc->gives_up_at = dc->attr.timeout ? clock_now() + MAX(patience, LEAST_PATIENCE) : TIME_NEVER;
    return end;
}

/* A target whose process has ended may have a successor with the same number. */
static struct channel_end *channel_for(struct dc *dc, const struct dc_address *address)
{
    for (struct list *node = dc->channels.previous; node != &dc->channels; node = node->previous) {
        struct channel_end *end = container_of(node, struct channel_end, node);

        if (!leads_to(end, address))
            continue;
        if (end->engine.ended_peer || hca_qp_state(&end->engine.hca) == HCA_ERR) {
            close_channel(end);
            break;
        }
        list_remove(node);
        list_append(&dc->channels, node);
        return end;
    }
    return open_channel(dc, address);
}

void initiator_hear(struct dc *dc, const struct notice *notice)
{
    struct channel_end *end = dc->current;

    if (!is_opening(end) || dc->has_failed || notice->initiator_qpn != end->opening.initiator_qpn ||
        notice->psn != end->opening.psn)
        return;
    if (notice->kind == NOTICE_WRONG_KEY) {
        fail_oldest(dc, HCA_REMOTE_ACCESS_ERROR, "its DC key is not the DCT's access key");
    } else if (notice->kind == NOTICE_OPENED) {
        end->opening.target_qpn = notice->target_qpn;
        channel_end_connect(end);
    }
}

/* With nothing outstanding: deals with the next request, or finds its channel and returns true. */
static bool prepare_next(struct dc *dc)
{
    const struct dc_address *address = dc_address_at(dc, dc->next);

    if (slot_at(dc, dc->next)->send.operation == HCA_FACE_OPERATION) {
        finish_oldest(dc, sends_execute(dc->qp, dc->next), 0);
    } else if (!address->qpn) {
        fail_oldest(dc, HCA_LOCAL_OPERATION_ERROR, "it names no DCT");
    } else if (!(dc->current = channel_for(dc, address))) {
        fail_oldest(dc, HCA_LOCAL_OPERATION_ERROR, "there is no QP left to connect with");
    } else {
        dc->current->offset = dc->next - dc->current->given;
        return true;
    }
    return false;
}

/* --strict and --replay hold some back. */
static bool is_due(const struct dc *dc, uint32_t index)
{
    return dc->qp->shard->adapter->config.face->hca.send_at(&dc->qp->engine.hca, index);
}

/* Returns whether it got anywhere. A post may complete requests at once. */
static bool give_requests(struct dc *dc)
{
    uint32_t first = dc->next;

    if (dc->has_failed || !is_due(dc, first))
        return false;
    if (dc->oldest == first && !prepare_next(dc))
        return true;
    if (is_opening(dc->current))
        return false;
    while (is_due(dc, dc->next) && leads_to(dc->current, dc_address_at(dc, dc->next)))
        dc->next++;
    if (dc->next == first)
        return false;
    dc->current->given += dc->next - first;
    shard_post(dc->qp->shard, &dc->current->engine);
    return true;
}

struct request_marks dc_marks(const struct dc *dc)
{
    const struct channel_end *end = dc->current;

    if (dc->oldest == dc->next || !end)
        return (struct request_marks){dc->oldest, dc->oldest, dc->oldest};
    return (struct request_marks){dc->oldest, end->engine.hca.requester.current + end->offset,
                                  end->engine.hca.requester.fresh + end->offset};
}

static void keep_asking(struct dc *dc, uint64_t now)
{
    if (now >= dc->gives_up_at) {
        fail_oldest(dc, HCA_RETRIES_EXCEEDED, "no DCT in RTR answers to that number and address");
    } else if (now >= dc->asks_at) {
        notice_send(dc, &dc->current->opening, NOTICE_OPEN);
        dc->asks_at = now + dc->asking_gap;
        dc->asking_gap = MIN(2 * dc->asking_gap, LAST_ASKING_GAP);
    }
}

static void flush(struct dc *dc)
{
    static const struct hca_qp_attributes none;
    struct shard *shard = dc->qp->shard;

    if (dc_state(dc) != HCA_ERR)
        shard_qp_modify(shard, &dc->qp->engine, HCA_ERR, &none, 0);
    if (dc->oldest != dc->next)
        shard_qp_modify(shard, &dc->current->engine, HCA_ERR, &none, 0);
    initiator_close(dc);
    while (dc->oldest != dc->qp->sends.posted)
        finish_oldest(dc, HCA_FLUSHED, 0);
}

uint64_t initiator_run(struct dc *dc, uint64_t now)
{
    while (dc_state(dc) == HCA_RTS && give_requests(dc))
        continue;
    if (dc_state(dc) == HCA_RTS && !dc->has_failed && is_opening(dc->current))
        keep_asking(dc, now);
    if (dc->has_failed || dc_state(dc) == HCA_ERR)
        flush(dc);
    return is_opening(dc->current) ? dc->asks_at : TIME_NEVER;
}
