/*
 * A card may put a small message or result into its completion, and then leaves the buffer alone.
 * And an atomic's word has the guest's byte order, which need not be ours. For both, what the
 * engine writes for one packet is *diverted* to a buffer here, after all its checks. What no
 * completion takes goes on to the guest's memory.
 */
#include "card/mlx5/keys.h"
#include "card/mlx5/qp.h"

void cx5_divert(struct cx5_qp *qp, const struct wire_packet *packet)
{
    enum { WHOLE_SEND = WIRE_IS_SEND | WIRE_IS_FIRST | WIRE_IS_LAST };
    struct cx5 *card = qp->object.card;
    unsigned traits = wire_traits[packet->opcode], room = 0;
    bool is_atomic = traits & (WIRE_HAS_ATOMIC_ETH | WIRE_HAS_ATOMIC_ACK_ETH);

    if ((traits & WHOLE_SEND) == WHOLE_SEND && qp->engine.hca.type != HCA_UD)
        room = qp->shape.scatters_messages;
    else if (traits & WIRE_IS_RESPONSE && traits & WIRE_IS_FIRST && traits & WIRE_IS_LAST)
        room = qp->shape.scatters_results;
    card->diversion.swaps = is_atomic && card->swaps_atomics;
    card->diversion.is_on = card->diversion.swaps || (room && packet->length <= room);
    card->diversion.size = card->diversion.piece_count = 0;
}

static void swap_if_due(struct cx5_diversion *diversion)
{
    if (diversion->swaps && diversion->size == sizeof(uint64_t))
        store_be64(diversion->bytes, load_le64(diversion->bytes));
}

uint8_t *cx5_diverted(struct cx5 *card, uint8_t *bytes, uint32_t length)
{
    struct cx5_diversion *diversion = &card->diversion;
    uint8_t *place = diversion->bytes + diversion->size;

    if (!diversion->is_on || length > CX5_MAX_DIVERTED - diversion->size)
        return bytes;
    memcpy(place, bytes, length);
    diversion->pieces[diversion->piece_count++] = (struct iovec){bytes, length};
    diversion->size += length;
    swap_if_due(diversion);
    return place;
}

const uint8_t *cx5_take_diverted(struct cx5 *card, uint32_t length, uint32_t room)
{
    struct cx5_diversion *diversion = &card->diversion;
    const uint8_t *from = diversion->bytes;
    bool is_taken = length && length == diversion->size && length <= room;

    swap_if_due(diversion);
    for (uint32_t i = 0; !is_taken && i < diversion->piece_count; i++) {
        memcpy(diversion->pieces[i].iov_base, from, diversion->pieces[i].iov_len);
        from += diversion->pieces[i].iov_len;
    }
    diversion->size = diversion->piece_count = 0;
    return is_taken ? diversion->bytes : NULL;
}

void cx5_end_diversion(struct cx5 *card)
{
    cx5_take_diverted(card, 0, 0);
    card->diversion.is_on = false;
}
