#include "card/mlx4/cq.h"

enum {
    CONTEXT_STATUS = 0,
    CONTEXT_FLAGS = 1,
    CONTEXT_STATE = 2,
    CONTEXT_PAGE_OFFSET = 8,
    CONTEXT_LOG_SIZE = 12,
    CONTEXT_UAR = 13,
    CONTEXT_PERIOD = 16,
    CONTEXT_COUNT = 18,
    CONTEXT_EQ = 22,
    CONTEXT_PAGES = 24,
    CONTEXT_CONSUMED = 40,
    CONTEXT_PRODUCED = 44,
    CONTEXT_RECORD = 56,
};

enum { FLAG_IGNORE_OVERRUN = 1 << 1, EQ_MASK = 0x1ff };
enum { STATE_ARMED_SOLICITED = 6, STATE_ARMED = 9, STATE_FIRED = 10 };
enum { STATUS_OVERFLOWED = 0x90, STATUS_WRITE_FAILED = 0xa0 };
enum { NO_SEQUENCE = 0xff };

static const struct unmodelled unmodelled[] = {
    UNMODELLED(CONTEXT_STATUS, 1 << 18, "a collapsed CQ"),
    UNMODELLED(CONTEXT_CONSUMED, WIRE_24_BITS, "a consumer counter that does not start at 0"),
    UNMODELLED(CONTEXT_PRODUCED, WIRE_24_BITS, "a producer counter that does not start at 0"),
    {0},
};

struct cq {
    uint32_t number, uar, eq;
    struct guest_ring ring;
    uint64_t record; /* the bus address of the consumer index */
    uint32_t produced;
    uint32_t since_solicited; /* entries after the last solicited one; it stops at UINT32_MAX */
    enum hca_arming arming;
    uint8_t sequence;       /* of the doorbell that armed it */
    uint8_t fired_sequence; /* of the doorbell that the last event answered */
    uint8_t status;
    uint8_t context[CQ_CONTEXT_SIZE];
};

static enum status take_buffer(struct card *card, struct command *command, struct guest_ring *ring,
                               uint32_t produced)
{
    unsigned log_size = command->in[CONTEXT_LOG_SIZE] & 0x1f;

    if (log_size > LOG_MAX_EQES_OR_CQES)
        return command_refuse(command, STATUS_EXCEEDS_LIMIT, "2^%u entries is more than 2^%d",
                              log_size, LOG_MAX_EQES_OR_CQES);
    *ring = guest_ring_from_context(command->in + CONTEXT_PAGES,
                                    ring_page_offset(command->in + CONTEXT_PAGE_OFFSET), log_size,
                                    RING_ENTRY_SIZE);
    if (!guest_ring_take_over(card, ring, produced))
        return command_refuse(command, STATUS_BAD_PARAMETER, "the buffer of CQ %#x: %s",
                              command->modifier, card->chassis.diagnosis);
    return STATUS_OK;
}

enum status cq_create(struct card *card, struct command *command)
{
    const uint8_t *context = command->in;
    unsigned state = context[CONTEXT_STATE] & 0xf;
    struct cq cq = {
        .number = command->modifier,
        .uar = load_be24(context + CONTEXT_UAR),
        .eq = load_be16(context + CONTEXT_EQ) & EQ_MASK,
        .arming = state == STATE_ARMED             ? HCA_ARMED
                  : state == STATE_ARMED_SOLICITED ? HCA_ARMED_SOLICITED
                                                   : HCA_UNARMED,
        .sequence = NO_SEQUENCE,
        .record = load_be64(context + CONTEXT_RECORD) & ~7ULL,
        .since_solicited = UINT32_MAX,
        .fired_sequence = NO_SEQUENCE,
    };
    enum status status = context_check_free(card, command, &card->cqs, cq.number);
    const char *defect = unmodelled_find(unmodelled, context) ?: pci_check_uar(card, cq.uar);

    if (status)
        return status;
    if (defect)
        return command_refuse(command, STATUS_BAD_PARAMETER, "CQ %#x: %s", cq.number, defect);
    if (!dma_at(&card->chassis.function.dma, cq.record, sizeof(uint32_t), false))
        return command_refuse(command, STATUS_BAD_PARAMETER,
                              "the doorbell record at %#" PRIx64 " is not in the guest's memory",
                              cq.record);
    memcpy(cq.context, context, CQ_CONTEXT_SIZE);
    status = take_buffer(card, command, &cq.ring, 0);
    if (!status)
        status = context_add(command, &card->cqs, &cq, sizeof(cq));
    if (status)
        return status;
    return command_accept(command, "CQ %#x, %u entries, EQ %#x, UAR %u, doorbell record %#" PRIx64,
                          cq.number, cq.ring.size, cq.eq, cq.uar, cq.record);
}

static uint32_t entries_since(const struct cq *cq, uint32_t consumed)
{
    return (cq->produced - consumed) & WIRE_24_BITS;
}

static uint32_t unconsumed(struct card *card, const struct cq *cq)
{
    const uint8_t *record =
        dma_at(&card->chassis.function.dma, cq->record, sizeof(uint32_t), false);

    return entries_since(cq, record ? dma_acquire_be32(record) : 0);
}

enum status cq_query(struct card *card, struct command *command)
{
    static const uint8_t states[] = {[HCA_UNARMED] = STATE_FIRED,
                                     [HCA_ARMED_SOLICITED] = STATE_ARMED_SOLICITED,
                                     [HCA_ARMED] = STATE_ARMED};
    const struct cq *cq = context_find(&card->cqs, command->modifier);

    if (!cq)
        return context_refuse_absent(command, &card->cqs);

    uint32_t waiting = unconsumed(card, cq);

    memcpy(command->out, cq->context, CQ_CONTEXT_SIZE);
    command->out[CONTEXT_STATUS] = cq->status;
    command->out[CONTEXT_STATE] = states[cq->arming];
    store_be32(command->out + CONTEXT_CONSUMED, (cq->produced - waiting) & WIRE_24_BITS);
    store_be32(command->out + CONTEXT_PRODUCED, cq->produced & WIRE_24_BITS);
    return command_accept(command, "CQ %#x, with %u entries unconsumed", cq->number, waiting);
}

enum status cq_destroy(struct card *card, struct command *command)
{
    enum status status = cq_query(card, command);

    if (!status)
        context_remove(&card->cqs, command->modifier);
    return status;
}

/*
 * The card puts a special entry in the old buffer, and goes on in the new one. The driver copies
 * the entries before that one to the new buffer.
 */
static enum status resize(struct card *card, struct command *command, struct cq *cq)
{
    static const uint8_t marker[RING_ENTRY_SIZE] = {[CQE_OPCODE] = CQE_RESIZED};
    uint32_t waiting = unconsumed(card, cq);
    struct guest_ring ring = {0};
    enum status status = take_buffer(card, command, &ring, cq->produced + 1);

    if (status)
        return status;
    if (waiting >= MIN(ring.size, cq->ring.size))
        return command_refuse(command, STATUS_BAD_SIZE,
                              "CQ %#x holds %u entries, and both buffers need room for one more",
                              cq->number, waiting);
    if (!guest_ring_publish(card, &cq->ring, cq->produced, marker))
        return command_refuse(command, STATUS_BAD_RESOURCE_STATE, "the old buffer of CQ %#x: %s",
                              cq->number, card->chassis.diagnosis);
    cq->produced++;
    cq->ring = ring;
    memcpy(cq->context + CONTEXT_PAGE_OFFSET, command->in + CONTEXT_PAGE_OFFSET, sizeof(uint32_t));
    cq->context[CONTEXT_LOG_SIZE] = command->in[CONTEXT_LOG_SIZE];
    memcpy(cq->context + CONTEXT_PAGES, command->in + CONTEXT_PAGES, sizeof(uint64_t));
    return command_accept(command, "CQ %#x now has %u entries", cq->number, ring.size);
}

enum status cq_modify(struct card *card, struct command *command)
{
    enum { RESIZE, MODERATE };
    struct cq *cq = context_find(&card->cqs, command->modifier);

    if (!cq)
        return context_refuse_absent(command, &card->cqs);
    if (command->variant == RESIZE)
        return resize(card, command, cq);
    if (command->variant != MODERATE)
        return command_refuse(command, STATUS_BAD_PARAMETER, "opcode modifier %u is not modelled",
                              command->variant);
    memcpy(cq->context + CONTEXT_PERIOD, command->in + CONTEXT_PERIOD, sizeof(uint32_t));
    return command_accept(command, "CQ %#x may delay its event by %u entries or %u microseconds",
                          cq->number, load_be16(cq->context + CONTEXT_COUNT),
                          load_be16(cq->context + CONTEXT_PERIOD));
}

/* Fires an armed CQ if one of its last `count` entries is what it waits for. */
static void fire_if_due(struct card *card, struct cq *cq, uint32_t count)
{
    if ((cq->arming == HCA_ARMED && count) ||
        (cq->arming == HCA_ARMED_SOLICITED && cq->since_solicited < count)) {
        cq->arming = HCA_UNARMED;
        cq->fired_sequence = cq->sequence;
        eq_report_completion(card, cq->eq, cq->number);
    }
}

void cq_doorbell(struct card *card, uint32_t uar, uint32_t request, uint32_t consumed)
{
    uint32_t number = request & WIRE_24_BITS, arming = request >> 24 & 7;
    uint8_t sequence = request >> 28 & 3;
    struct cq *cq = context_find(&card->cqs, number);

    if (!cq) {
        log_error("doorbell for CQ %#x, which the card does not have", number);
    } else if (cq->uar != uar) {
        log_error("doorbell for CQ %#x ignored: it is in UAR %u, not %u", number, uar, cq->uar);
    } else if (arming != HCA_ARMED && arming != HCA_ARMED_SOLICITED) {
        log_error("doorbell for CQ %#x ignored: command %u is neither 1 nor 2", number, arming);
    } else if (sequence == cq->fired_sequence) {
        log_call("doorbell: CQ %#x is not armed, since sequence number %u has had its event",
                 number, sequence);
    } else {
        log_call("doorbell: arm CQ %#x for %s completion from entry %u on, sequence number %u",
                 number, arming == HCA_ARMED ? "any" : "a solicited", consumed & WIRE_24_BITS,
                 sequence);
        cq->arming = MAX(cq->arming, arming);
        cq->sequence = sequence;
        fire_if_due(card, cq, entries_since(cq, consumed));
    }
}

bool cq_add(struct card *card, uint32_t number, const uint8_t entry[RING_ENTRY_SIZE],
            bool solicited)
{
    struct cq *cq = context_find(&card->cqs, number);

    if (!cq) {
        log_error("a completion of QP %#x is lost: the card has no CQ %#x",
                  load_be24(entry + CQE_QPN + 1), number);
        return false;
    }
    if (cq->status)
        return false;
    if (!(cq->context[CONTEXT_FLAGS] & FLAG_IGNORE_OVERRUN) &&
        unconsumed(card, cq) >= cq->ring.size) {
        log_error(
            "CQ %#x overflows and stops: its doorbell record has consumed none of its last %u "
            "entries",
            number, cq->ring.size);
        cq->status = STATUS_OVERFLOWED;
        card->statistics.cq_overflows++;
        eq_report_cq_error(card, number, CQ_OVERRUN);
        return false;
    }
    if (!guest_ring_publish(card, &cq->ring, cq->produced, entry)) {
        log_error("CQ %#x cannot be written and stops: %s", number, card->chassis.diagnosis);
        cq->status = STATUS_WRITE_FAILED;
        eq_report_cq_error(card, number, CQ_ACCESS_VIOLATION);
        return false;
    }
    cq->produced++;
    if (solicited)
        cq->since_solicited = 0;
    else if (cq->since_solicited < UINT32_MAX)
        cq->since_solicited++;
    fire_if_due(card, cq, 1);
    return true;
}
