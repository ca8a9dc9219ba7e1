#include "card/mlx4/srq.h"

enum {
    CONTEXT_LOG_SIZE = 0,
    CONTEXT_LOG_STRIDE = 4,
    CONTEXT_PAGE_OFFSET = 8, /* in units of 64 bytes */
    CONTEXT_PAGES = 16,
    CONTEXT_PD = 25,
    CONTEXT_LIMIT = 28,
    CONTEXT_POSTED = 30,
    CONTEXT_TAKEN = 34,
    CONTEXT_RECORD = 40,
};

enum { WQE_NEXT = 2, END_OF_LIST_KEY = 0x100 };

static const struct unmodelled unmodelled[] = {
    UNMODELLED(CONTEXT_LIMIT, 0xffff, "a count of WQEs that does not start at 0"),
    UNMODELLED(CONTEXT_TAKEN - 2, 0xffff, "a WQE counter that does not start at 0"),
    {0},
};

struct srq {
    struct guest_ring ring;
    uint64_t record;
    uint32_t pd;
    uint16_t next; /* the WQE at the head of the list */
    uint16_t taken;
    uint16_t limit;
    bool broken;
    uint8_t context[SRQ_CONTEXT_SIZE];
};

void receive_read(struct receive *receive, const uint8_t *segments, uint32_t size)
{
    uint32_t count = 0;

    for (; count < size / SEGMENT_SIZE; count++) {
        receive->sges[count] = segment_read(segments + count * SEGMENT_SIZE);
        if (receive->sges[count].key == END_OF_LIST_KEY)
            break;
    }
    receive->request.sges = receive->sges;
    receive->request.sge_count = count;
}

uint16_t receive_count(struct card *card, uint64_t record, uint16_t taken)
{
    const uint8_t *posted =
        dma_at(&card->chassis.function.dma, record & ~3ULL, sizeof(uint32_t), false);

    return posted ? dma_acquire_be32(posted) - taken : 0;
}

enum status srq_create(struct card *card, struct command *command)
{
    const uint8_t *context = command->in;
    struct srq srq = {
        .ring = guest_ring_from_context(
            context + CONTEXT_PAGES, (context[CONTEXT_PAGE_OFFSET] & 0x3f) * 64,
            context[CONTEXT_LOG_SIZE] & 0xf, SEGMENT_SIZE << (context[CONTEXT_LOG_STRIDE] & 7)),
        .record = load_be64(context + CONTEXT_RECORD) & ~3ULL,
        .limit = load_be16(context + CONTEXT_LIMIT),
        .pd = load_be24(context + CONTEXT_PD),
    };
    enum status status = context_check_free(card, command, &card->srqs, command->modifier);
    const char *defect = unmodelled_find(unmodelled, context) ?: guest_ring_check_start(&srq.ring);

    if (status)
        return status;
    if (defect)
        return command_refuse(command, STATUS_BAD_PARAMETER, "SRQ %#x: %s", command->modifier,
                              defect);
    if (srq.ring.size > 1 << LOG_MAX_WQES || srq.ring.stride > MAX_RECEIVE_WQE_SIZE)
        return command_refuse(command, STATUS_EXCEEDS_LIMIT,
                              "%u WQEs of %u bytes: the limits are %d and %d", srq.ring.size,
                              srq.ring.stride, 1 << LOG_MAX_WQES, MAX_RECEIVE_WQE_SIZE);
    if (!dma_at(&card->chassis.function.dma, srq.record, sizeof(uint32_t), false))
        return command_refuse(command, STATUS_BAD_PARAMETER,
                              "the doorbell record at %#" PRIx64 " is not in the guest's memory",
                              srq.record);
    memcpy(srq.context, context, SRQ_CONTEXT_SIZE);
    status = context_add(command, &card->srqs, &srq, sizeof(srq));
    if (status)
        return status;
    return command_accept(command, "SRQ %#x, PD %u, %u WQEs of %u bytes, doorbell record %#" PRIx64,
                          command->modifier, srq.pd, srq.ring.size, srq.ring.stride, srq.record);
}

enum status srq_query(struct card *card, struct command *command)
{
    const struct srq *srq = context_find(&card->srqs, command->modifier);

    if (!srq)
        return context_refuse_absent(command, &card->srqs);

    uint16_t posted = receive_count(card, srq->record, srq->taken);

    memcpy(command->out, srq->context, SRQ_CONTEXT_SIZE);
    store_be16(command->out + CONTEXT_LIMIT, srq->limit);
    store_be16(command->out + CONTEXT_POSTED, posted);
    store_be16(command->out + CONTEXT_TAKEN, srq->taken);
    return command_accept(command, "SRQ %#x, with %u WQEs posted", command->modifier, posted);
}

enum status srq_arm(struct card *card, struct command *command)
{
    struct srq *srq = context_find(&card->srqs, command->modifier);

    if (!srq)
        return context_refuse_absent(command, &card->srqs);
    if (command->parameter >= srq->ring.size)
        return command_refuse(command, STATUS_BAD_PARAMETER, "limit %" PRIu64 " for %u WQEs",
                              command->parameter, srq->ring.size);
    srq->limit = command->parameter;
    return command_accept(command, "SRQ %#x, limit %u", command->modifier, srq->limit);
}

enum status srq_destroy(struct card *card, struct command *command)
{
    enum status status = srq_query(card, command);

    if (!status)
        context_remove(&card->srqs, command->modifier);
    return status;
}

bool srq_claim(struct card *card, uint32_t number, struct receive *receive)
{
    struct srq *srq = context_find(&card->srqs, number);

    if (!srq) {
        log_error("a receive is needed from SRQ %#x, which the card does not have", number);
        return false;
    }

    uint16_t posted = receive_count(card, srq->record, srq->taken);

    if (!posted || srq->broken)
        return false;

    const uint8_t *wqe = guest_ring_entry(card, &srq->ring, srq->next, false);

    if (!wqe) {
        log_error("SRQ %#x cannot be read and stops: %s", number, card->chassis.diagnosis);
        srq->broken = true;
        eq_report(card, EVENT_SRQ_FATAL, number);
        return false;
    }
    receive_read(receive, wqe + SEGMENT_SIZE, srq->ring.stride - SEGMENT_SIZE);
    receive->request.index = srq->next;
    receive->request.pd = srq->pd;
    srq->next = load_be16(wqe + WQE_NEXT) % srq->ring.size;
    srq->taken++;
    if (posted - 1 < srq->limit) {
        srq->limit = 0;
        eq_report(card, EVENT_SRQ_LIMIT, number);
    }
    return true;
}
