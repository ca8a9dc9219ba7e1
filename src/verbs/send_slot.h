/* Filling a send slot, for ibv_post_send and ibv_wr_* alike. Each step returns a negative errno. */
#pragma once

#include "base/last_word.h"
#include "verbs/qp.h"

struct send_kind {
    bool exists;
    uint8_t operation, flags;
};

static inline struct send_kind send_kind_of(unsigned opcode)
{
    static const struct send_kind kinds[] = {
        [IBV_WR_RDMA_WRITE] = {true, HCA_WRITE, 0},
        [IBV_WR_RDMA_WRITE_WITH_IMM] = {true, HCA_WRITE, HCA_WITH_IMMEDIATE},
        [IBV_WR_SEND] = {true, HCA_SEND, 0},
        [IBV_WR_SEND_WITH_IMM] = {true, HCA_SEND, HCA_WITH_IMMEDIATE},
        [IBV_WR_RDMA_READ] = {true, HCA_READ, 0},
        [IBV_WR_ATOMIC_CMP_AND_SWP] = {true, HCA_COMPARE_SWAP, 0},
        [IBV_WR_ATOMIC_FETCH_AND_ADD] = {true, HCA_FETCH_ADD, 0},
        [IBV_WR_LOCAL_INV] = {true, HCA_INVALIDATE, 0},
        [IBV_WR_BIND_MW] = {true, HCA_BIND_WINDOW, 0},
        [IBV_WR_SEND_WITH_INV] = {true, HCA_SEND, HCA_WITH_INVALIDATE},
        [IBV_WR_FLUSH] = {true, HCA_FLUSH, 0},
        [IBV_WR_TSO] = {true, HCA_SEGMENTED_SEND, HCA_CHECKSUMS},
        [IBV_WR_ATOMIC_WRITE] = {true, HCA_ATOMIC_WRITE, 0},
    };

    return opcode < ARRAY_SIZE(kinds) ? kinds[opcode] : (struct send_kind){0};
}

static inline bool send_kind_suits(struct send_kind kind, enum hca_qp_type type)
{
    return kind.exists && hca_qp_supports(type, kind.operation, kind.flags);
}

/* Makes request `index` an empty one of this kind. */
static inline int slot_begin(struct qp *qp, uint32_t index, uint64_t id, unsigned opcode,
                             unsigned flags)
{
    struct send_kind kind = send_kind_of(opcode);

    if (unlikely(!send_kind_suits(kind, qp->type) ||
                 (qp->sends.lacking_operations >> kind.operation & 1)))
        return qp_refuse(qp, EINVAL, "its transport or card has no opcode %u", opcode);
    if (unlikely(!send_queue_has_room(&qp->sends, index)))
        return refuse_full_send_queue(qp);

    struct send_slot *slot = send_slot_at(&qp->sends, index);

    slot->id = id;
    slot->send = (struct hca_send){
        .operation = kind.operation,
        .flags = kind.flags | qp->sends.common_flags |
                 (flags & IBV_SEND_SIGNALED ? HCA_SIGNALED : 0) |
                 (flags & IBV_SEND_SOLICITED ? HCA_SOLICITED : 0) |
                 (flags & IBV_SEND_FENCE ? HCA_FENCE : 0),
        .sges = slot->sges,
    };
    return 0;
}

static inline int slot_check_sge_count(const struct qp *qp, const struct send_slot *slot,
                                       size_t count)
{
    if (likely(count <= qp->sends.safe_sges))
        return 0;
    if (count > qp->sends.max_sges)
        return qp_refuse(qp, profile()->oversize_error,
                         "a send has %zd SGEs, and max_send_sge is %u", count, qp->sends.max_sges);
    if (slot->send.operation == HCA_READ)
        return qp_refuse(qp, profile()->oversize_error, "a READ has %zd SGEs, and max_sge_rd is %u",
                         count, profile()->read_sges);
    return 0;
}

static inline int slot_set_sges(const struct qp *qp, struct send_slot *slot,
                                const struct ibv_sge *sges, size_t count)
{
    int error = slot_check_sge_count(qp, slot, count);
    uint64_t length = 0;

    if (error)
        return error;
    for (size_t i = 0; i < count; i++) {
        slot->sges[i] = sge_from_ibv(&sges[i]);
        length += sges[i].length;
    }
    slot->send.inline_data = NULL;
    slot->send.sge_count = count;
    slot->send.length = MIN(length, UINT32_MAX);
    return 0;
}

static inline int slot_begin_inline(const struct qp *qp, struct send_slot *slot)
{
    if (unlikely(slot->send.operation > HCA_WRITE && slot->send.operation != HCA_ATOMIC_WRITE))
        return qp_refuse(qp, EINVAL, "only SENDs and WRITEs can be inline");
    slot->send.inline_data = (const uint8_t *)slot->sges;
    slot->send.length = 0;
    return 0;
}

static inline int slot_add_inline(const struct qp *qp, struct send_slot *slot, const void *data,
                                  size_t length)
{
    if (unlikely(length > qp->sends.max_inline - slot->send.length))
        return qp_refuse(qp, profile()->oversize_error,
                         "a send has more inline bytes than max_inline_data, %u",
                         qp->sends.max_inline);
    copy_mostly_short((uint8_t *)slot->sges + slot->send.length, data, length);
    slot->send.length += length;
    return 0;
}

static inline void slot_set_remote(struct send_slot *slot, uint32_t key, uint64_t address)
{
    slot->send.remote.key = key;
    slot->send.remote.address = address;
}

static inline struct wire_path *slot_path(const struct qp *qp, struct send_slot *slot)
{
    return (struct wire_path *)((uint8_t *)slot + qp->sends.stride) - 1;
}

/* The path is copied, so the AH may be destroyed at once. */
static inline int slot_set_destination(const struct qp *qp, struct send_slot *slot,
                                       struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
    if (unlikely(!ah || qp->type != HCA_UD))
        return qp_refuse(qp, EINVAL, "a datagram needs a UD QP and an address handle");

    struct wire_path *path = slot_path(qp, slot);

    *path = ah_of(ah)->path;
    slot->send.datagram.path = path;
    slot->send.datagram.qpn = qpn & WIRE_24_BITS;
    slot->send.datagram.qkey = qkey;
    return 0;
}

static inline void slot_set_checksums(struct send_slot *slot, unsigned flags)
{
    slot->send.flags |= flags & IBV_SEND_IP_CSUM ? HCA_CHECKSUMS : 0;
}

/* The header is copied, as inline data is. */
static inline int slot_set_segments(const struct qp *qp, struct send_slot *slot, const void *header,
                                    uint16_t header_size, uint16_t size)
{
    uint8_t *copy = (uint8_t *)slot + qp->sends.stride - qp->sends.max_header;

    if (!header || header_size > qp->sends.max_header)
        return qp_refuse(qp, EINVAL, "a header has %u bytes, and max_tso_header is %u", header_size,
                         qp->sends.max_header);
    if (!size || header_size + size > HCA_MAX_FRAME)
        return qp_refuse(qp, EINVAL, "mss is 0, or makes frames of over %d bytes", HCA_MAX_FRAME);
    slot->send.segments.header = memcpy(copy, header, header_size);
    slot->send.segments.header_size = header_size;
    slot->send.segments.size = size;
    return 0;
}

/* `type` is the type of window that the calling verb is for. */
static inline int slot_set_bind(const struct qp *qp, struct send_slot *slot, enum ibv_mw_type type,
                                const struct ibv_mw *window, uint32_t new_key,
                                const struct ibv_mw_bind_info *info)
{
    if (!window || window->type != type)
        return qp_refuse(qp, EINVAL, "this way to bind needs a window of type %d", type);
    if (!info->mr && info->length)
        return qp_refuse(qp, EINVAL, "a bind needs a region");
    if (!(profile()->lacks & FEATURE_BIND_BY_TAG))
        new_key = (window->rkey & ~0xffU) | (new_key & 0xff);
    slot->send.bind = (struct hca_bind){
        .window_key = window->rkey,
        .new_key = new_key,
        .region_key = info->mr ? info->mr->lkey : 0,
        .access = access_from_ibv(info->mw_access_flags & ~IBV_ACCESS_ZERO_BASED) |
                  (info->mw_access_flags & IBV_ACCESS_ZERO_BASED ? HCA_ZERO_BASED : 0),
        .address = info->addr,
        .length = info->length,
    };
    return 0;
}

/* Tells the engine of the requests that were posted from `first` on. Needs the QP's lock. */
static ALWAYS_INLINE void send_ring_doorbell(struct qp *qp, struct shard *shard, uint32_t first)
{
    qp->sends.gauges->sends_posted = qp->sends.posted;
    if (likely(qp->sends.posted == first + 1))
        shard_post_one(shard, &qp->engine, first, &send_slot_at(&qp->sends, first)->send);
    else if (qp->sends.posted != first)
        shard_post(shard, &qp->engine);
}
