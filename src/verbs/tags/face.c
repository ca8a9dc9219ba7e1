/* The face of a QP whose SRQ matches tags: choosing a receive, rendezvous, and completions. */
#include "verbs/face.h"

#include "base/bytes.h"
#include "verbs/tags/inside.h"

#include <stdlib.h>

enum { HEADERS_SIZE = sizeof(struct ibv_tmh) + sizeof(struct ibv_rvh) };

/* What the message that is arriving has turned out to be. */
enum arrival {
    UNTAGGED_WRITE, /* also while there is none */
    UNTAGGED,
    UNEXPECTED,
    EAGER,
    EAGER_REPORTED, /* its match has a completion already */
    RENDEZVOUS,
    RENDEZVOUS_LEFT, /* to the program */
};

/* Each is two requests of its QP: the READ, and the message that tells the sender of its end. */
struct rendezvous {
    struct list node;
    struct hca_send requests[2];
    uint32_t buffer; /* its slot */
    uint8_t last_message[HEADERS_SIZE];
};

struct matching_qp {
    enum arrival arrival;
    uint64_t tag;
    uint32_t user_data;
    struct rendezvous *arriving;
    struct list rendezvous;
    uint32_t first_request; /* of the oldest rendezvous */
};

static struct qp *owner_of(struct hca_qp *engine)
{
    return container_of(engine, struct qp, engine.hca);
}

static struct tag_list *list_of(const struct qp *qp)
{
    return srq_of(qp->ibv.srq)->tags;
}

static struct receive_queue *queue_of_arrival(const struct qp *qp)
{
    return qp->matching->arrival >= EAGER ? &list_of(qp)->buffers : &srq_of(qp->ibv.srq)->receives;
}

/* Completes a slot. Returns NULL if the CQ is overrun. */
static struct cq_entry *report(struct qp *qp, struct receive_queue *queue,
                               const struct hca_completion *completion, unsigned flags)
{
    struct cq_entry *entry =
        face_deliver(list_of(qp)->cq, &qp->engine.hca,
                     receive_slot_at(queue, completion->index)->id, completion);

    if (!entry) {
        receive_queue_release(queue, completion->index);
        return NULL;
    }
    entry->receives = queue;
    entry->wc.opcode = IBV_WC_TM_RECV;
    entry->wc.wc_flags |= completion->status ? flags & ~IBV_WC_TM_DATA_VALID : flags;
    entry->match.tag = qp->matching->tag;
    entry->match.user_data = qp->matching->user_data;
    return entry;
}

/* There is always a slot: a buffer has one match, which is polled before the buffer is free. */
static void report_match(struct qp *qp, uint32_t buffer, uint32_t length)
{
    struct tag_list *list = list_of(qp);
    const struct hca_receive *slot =
        tag_slot_take(&list->matches, receive_slot_at(&list->buffers, buffer)->id, NULL, 0);

    if (slot)
        report(qp, &list->matches,
               &(struct hca_completion){
                   .index = slot->index, .operation = HCA_RECEIVE, .length = length},
               IBV_WC_TM_MATCH);
}

/* Returns NULL if the program has to carry it out. */
static struct rendezvous *plan_rendezvous(const struct qp *qp, const struct hca_receive *buffer,
                                          const uint8_t *headers)
{
    const uint8_t *source = headers + sizeof(struct ibv_tmh);
    uint32_t length = load_be32(source + offsetof(struct ibv_rvh, len));
    bool fits = length <= (buffer->sge_count ? buffer->sges->length : 0);
    struct rendezvous *rendezvous =
        fits && buffer->pd == pd_of(qp->ibv.pd)->number ? malloc(sizeof(*rendezvous)) : NULL;

    if (!rendezvous)
        return NULL;
    *rendezvous = (struct rendezvous){
        .buffer = buffer->index,
        .requests = {{.operation = HCA_READ,
                      .flags = HCA_SIGNALED,
                      .sge_count = buffer->sge_count,
                      .length = length,
                      .sges = buffer->sges,
                      .remote.address = load_be64(source + offsetof(struct ibv_rvh, va)),
                      .remote.key = load_be32(source + offsetof(struct ibv_rvh, rkey))},
                     {.operation = HCA_SEND,
                      .flags = HCA_SIGNALED | HCA_FENCE,
                      .length = HEADERS_SIZE,
                      .inline_data = rendezvous->last_message}},
    };
    memcpy(rendezvous->last_message, headers, HEADERS_SIZE);
    rendezvous->last_message[0] = IBV_TMH_FIN;
    return rendezvous;
}

static const struct hca_receive *take_untagged(struct qp *qp, enum arrival arrival)
{
    const struct hca_receive *receive = srq_claim(srq_of(qp->ibv.srq));

    if (receive) {
        qp->matching->arrival = arrival;
        list_of(qp)->unexpected += arrival == UNEXPECTED;
    }
    return receive;
}

static const struct hca_receive *match_receive(struct hca_qp *engine, const uint8_t *start,
                                               uint32_t length, bool is_whole, uint8_t *skipped)
{
    struct qp *qp = owner_of(engine);
    struct matching_qp *matching = qp->matching;
    bool is_eager = length >= sizeof(struct ibv_tmh) && start[0] == IBV_TMH_EAGER;

    *skipped = 0;
    if (!is_eager && !(length >= HEADERS_SIZE && start[0] == IBV_TMH_RNDV))
        return take_untagged(qp, UNTAGGED);
    matching->tag = load_be64(start + offsetof(struct ibv_tmh, tag));
    matching->user_data = load_be32(start + offsetof(struct ibv_tmh, app_ctx));

    const struct hca_receive *buffer = tag_list_match(list_of(qp), matching->tag);

    if (!buffer)
        return take_untagged(qp, UNEXPECTED);
    if (is_eager) {
        matching->arrival = is_whole ? EAGER : EAGER_REPORTED;
        *skipped = sizeof(struct ibv_tmh);
        if (!is_whole)
            report_match(qp, buffer->index, 0);
        return buffer;
    }
    if (is_whole && length <= HCA_MATCHED_BYTES)
        matching->arriving = plan_rendezvous(qp, buffer, start);
    matching->arrival = matching->arriving ? RENDEZVOUS : RENDEZVOUS_LEFT;
    *skipped = matching->arriving ? length : 0;
    return buffer;
}

static const struct hca_receive *claim_receive(struct hca_qp *engine, uint32_t srq_number)
{
    (void)srq_number;
    return take_untagged(owner_of(engine), UNTAGGED_WRITE);
}

static const struct hca_receive *receive_at(struct hca_qp *engine, uint32_t srq_number,
                                            uint32_t index)
{
    (void)srq_number;
    return &receive_slot_at(queue_of_arrival(owner_of(engine)), index)->receive;
}

static struct rendezvous *rendezvous_at(struct list *node)
{
    return container_of(node, struct rendezvous, node);
}

static const struct hca_send *send_at(struct hca_qp *engine, uint32_t index)
{
    struct matching_qp *matching = owner_of(engine)->matching;
    uint32_t place = index - matching->first_request;

    list_for_each (node, &matching->rendezvous) {
        if (place < 2)
            return &rendezvous_at(node)->requests[place];
        place -= 2;
    }
    return NULL;
}

static void complete_request(struct qp *qp, const struct hca_completion *completion)
{
    struct matching_qp *matching = qp->matching;
    struct hca_completion of_buffer = *completion;

    if (completion->operation == HCA_READ) {
        of_buffer.index = rendezvous_at(matching->rendezvous.next)->buffer;
        report(qp, &list_of(qp)->buffers, &of_buffer, IBV_WC_TM_DATA_VALID);
    } else {
        free(rendezvous_at(list_pop(&matching->rendezvous)));
        matching->first_request += 2;
    }
}

static void begin_rendezvous(struct qp *qp, struct rendezvous *rendezvous)
{
    report_match(qp, rendezvous->buffer, rendezvous->requests[0].length);
    list_append(&qp->matching->rendezvous, &rendezvous->node);
    hca_qp_wake(&qp->engine.hca);
}

static void complete_arrival(struct qp *qp, const struct hca_completion *completion)
{
    static const unsigned flags[] = {
        [EAGER] = IBV_WC_TM_MATCH | IBV_WC_TM_DATA_VALID,
        [EAGER_REPORTED] = IBV_WC_TM_DATA_VALID,
        [RENDEZVOUS] = IBV_WC_TM_MATCH,
        [RENDEZVOUS_LEFT] = IBV_WC_TM_MATCH | IBV_WC_TM_DATA_VALID,
    };
    enum arrival arrival = qp->matching->arrival;
    struct cq_entry *entry = report(qp, queue_of_arrival(qp), completion, flags[arrival]);

    if (entry && arrival <= UNTAGGED)
        entry->wc.opcode = arrival == UNTAGGED ? IBV_WC_TM_NO_TAG : IBV_WC_RECV_RDMA_WITH_IMM;
    if (entry && arrival == RENDEZVOUS_LEFT && !completion->status)
        entry->wc.status = IBV_WC_TM_RNDV_INCOMPLETE;
}

static void complete(struct hca_qp *engine, const struct hca_completion *completion)
{
    struct qp *qp = owner_of(engine);
    struct rendezvous *arriving = qp->matching->arriving;

    if (!hca_is_receive(completion)) {
        complete_request(qp, completion);
        return;
    }
    qp->matching->arriving = NULL;
    if (arriving && !completion->status) {
        begin_rendezvous(qp, arriving);
    } else {
        free(arriving);
        complete_arrival(qp, completion);
    }
}

static void raise_event(struct hca_qp *engine, enum hca_event event)
{
    engine->hca->face->event(engine, event);
}

int tag_matching_start_qp(struct qp *qp, int (*start_engine)(struct qp *qp))
{
    static const struct hca_face face = {
        .send_at = send_at,
        .claim_receive = claim_receive,
        .receive_at = receive_at,
        .complete = complete,
        .event = raise_event,
        .match_receive = match_receive,
    };
    int error = (qp->matching = calloc(1, sizeof(*qp->matching))) ? start_engine(qp) : -ENOMEM;

    if (error)
        return error;
    list_init(&qp->matching->rendezvous);
    qp->engine.hca.face = &face;
    qp->sends.lacking_operations = UINT16_MAX;
    return 0;
}

void tag_matching_empty_qp(struct qp *qp)
{
    const struct hca_qp *engine = &qp->engine.hca;
    struct matching_qp *matching = qp->matching;
    uint32_t read = matching->first_request;

    if (engine->responder.has_receive)
        receive_queue_release(queue_of_arrival(qp), engine->responder.receive_index);
    for (struct list *node; (node = list_pop(&matching->rendezvous)); read += 2) {
        if ((int32_t)(read - engine->requester.oldest) >= 0)
            receive_queue_release(&list_of(qp)->buffers, rendezvous_at(node)->buffer);
        free(rendezvous_at(node));
    }
    free(matching->arriving);
    matching->arriving = NULL;
    matching->first_request = 0;
    cq_purge_qp(list_of(qp)->cq, qp->ibv.qp_num);
}
