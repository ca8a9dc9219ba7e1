#include "wire/mlx5/send_entry.h"

#include <stdio.h>

/* The control segment, with which every entry starts. */
enum {
    MODIFIER_AT = 0,
    INDEX_AT = 1,
    OPCODE_AT = 3,
    QPN_AT = 4,
    UNITS_AT = 7,
    FLAGS_AT = 11,
    IMMEDIATE_AT = 12,
};

enum { UNITS_MASK = 0x3f, IS_SOLICITED = 0x02, IS_SIGNALED = 0x08, ANY_FENCE = 0xe0 };

#define IS_INLINE (1U << 31)

enum { INLINE_HEADER = 4, KEY_LIST_AT = MLX5_KEY_CONTEXT_AT + MLX5_BLOCK };

enum trait {
    FOR_RC = 1 << MLX5_ON_RC | 1 << MLX5_ON_DC | 1 << MLX5_ON_XRC,
    FOR_UC = 1 << MLX5_ON_UC,
    FOR_UD = 1 << MLX5_ON_UD,
    FOR_ETHERNET = 1 << MLX5_ON_ETHERNET,
    FOR_ALL = (1 << MLX5_TRANSPORTS) - 1,
    HAS_REMOTE = 1 << MLX5_TRANSPORTS,
    HAS_OPERANDS = HAS_REMOTE << 1,
    FETCHES = HAS_REMOTE << 2,
};

static const uint16_t traits_by_opcode[UINT8_MAX + 1] = {
    [MLX5_DO_NOTHING] = FOR_ALL,
    [MLX5_DO_CHANGE_KEY] = FOR_RC | FOR_UC | 1 << MLX5_ON_NOTHING,
    [MLX5_DO_LARGE_SEND] = FOR_ETHERNET,
    [MLX5_DO_SEND_INVALIDATE] = FOR_RC,
    [MLX5_DO_WRITE] = FOR_RC | FOR_UC | HAS_REMOTE,
    [MLX5_DO_WRITE_IMMEDIATE] = FOR_RC | FOR_UC | HAS_REMOTE,
    [MLX5_DO_SEND] = FOR_RC | FOR_UC | FOR_UD | FOR_ETHERNET,
    [MLX5_DO_SEND_IMMEDIATE] = FOR_RC | FOR_UC | FOR_UD,
    [MLX5_DO_READ] = FOR_RC | HAS_REMOTE | FETCHES,
    [MLX5_DO_COMPARE_SWAP] = FOR_RC | HAS_REMOTE | HAS_OPERANDS | FETCHES,
    [MLX5_DO_FETCH_ADD] = FOR_RC | HAS_REMOTE | HAS_OPERANDS | FETCHES,
};

static struct mlx5_flaw flaw_of(enum mlx5_flaw_kind kind, size_t seen, size_t bound)
{
    return (struct mlx5_flaw){kind, seen, bound};
}

static size_t size_of(const uint8_t *entry)
{
    return (size_t)(entry[UNITS_AT] & UNITS_MASK) * MLX5_UNIT;
}

uint32_t mlx5_send_blocks(const uint8_t first[MLX5_BLOCK], const struct mlx5_send_place *place)
{
    uint32_t blocks = ALIGN_UP(size_of(first), MLX5_BLOCK) / MLX5_BLOCK;

    return blocks ? MIN(blocks, place->posted) : 1;
}

static struct mlx5_flaw check_control(const uint8_t *entry, const struct mlx5_send_place *place)
{
    unsigned opcode = entry[OPCODE_AT], traits = traits_by_opcode[opcode];

    if (load_be16(entry + INDEX_AT) != place->counter)
        return flaw_of(MLX5_FLAW_INDEX, load_be16(entry + INDEX_AT), place->counter);
    if (load_be24(entry + QPN_AT) != place->qpn)
        return flaw_of(MLX5_FLAW_QPN, load_be24(entry + QPN_AT), place->qpn);
    if (size_of(entry) > (size_t)place->posted * MLX5_BLOCK)
        return flaw_of(MLX5_FLAW_NOT_POSTED, size_of(entry) / MLX5_UNIT, place->posted);
    if (!traits || (opcode == MLX5_DO_CHANGE_KEY && !place->changes_keys))
        return flaw_of(MLX5_FLAW_OPCODE, opcode, 0);
    if (!(traits & 1U << place->transport))
        return flaw_of(MLX5_FLAW_TRANSPORT, opcode, 0);
    return flaw_of(entry[MODIFIER_AT] ? MLX5_FLAW_MODIFIER : MLX5_FLAWLESS, entry[MODIFIER_AT], 0);
}

static struct mlx5_flaw decode_pieces(struct mlx5_send *send, const uint8_t *entry, size_t at)
{
    for (size_t size = size_of(entry), number = 0; at < size; number++) {
        struct mlx5_piece piece = mlx5_pointer_decode(entry + at);

        if (piece.length & IS_INLINE) {
            piece = (struct mlx5_piece){at + INLINE_HEADER, piece.length & ~IS_INLINE, 0, true};
            if (traits_by_opcode[send->opcode] & FETCHES)
                return flaw_of(MLX5_FLAW_INLINE_FETCH, number, 0);
            if (piece.length > size - piece.address)
                return flaw_of(MLX5_FLAW_INLINE_LENGTH, piece.length, size - piece.address);
            at = ALIGN_UP(piece.address + piece.length, MLX5_UNIT);
        } else if (!piece.length) {
            return flaw_of(MLX5_FLAW_EMPTY_POINTER, number, 0);
        } else {
            at += MLX5_UNIT;
        }
        if (!piece.length)
            continue;
        if (send->piece_count == MLX5_MAX_PIECES)
            return flaw_of(MLX5_FLAW_PIECES, 0, MLX5_MAX_PIECES);
        send->pieces[send->piece_count++] = piece;
        send->length += piece.length;
    }
    return flaw_of(MLX5_FLAWLESS, 0, 0);
}

static struct mlx5_flaw decode_key_change(struct mlx5_send *send, const uint8_t *entry)
{
    enum { FLAGS = 16, UNITS = 20, OFFSET = 22, MASK = 24, OFFSET_HIGH = 32 };
    enum { CHECKS_QP = 0x08, HAS_OFFSET = 0x10, IF_FREE = 0x20, IF_IN_USE = 0x40, INLINE = 0x80 };
    uint8_t flags = entry[FLAGS];
    size_t room = size_of(entry) - KEY_LIST_AT, size = load_be16(entry + UNITS) * MLX5_UNIT;
    struct mlx5_piece list = {.address = KEY_LIST_AT, .length = room, .is_inline = true};

    send->key_change = (struct mlx5_key_change){
        .mask = load_be64(entry + MASK),
        .offset = flags & HAS_OFFSET
                      ? (uint64_t)load_be32(entry + OFFSET_HIGH) << 16 | load_be16(entry + OFFSET)
                      : 0,
        .must_be_free = flags & IF_FREE,
        .must_be_in_use = flags & IF_IN_USE,
        .must_be_bound_here = flags & CHECKS_QP,
    };
    if (!(flags & INLINE) && room)
        list = mlx5_pointer_decode(entry + KEY_LIST_AT);
    if (size > list.length)
        return flaw_of(MLX5_FLAW_LIST_LENGTH, size / MLX5_UNIT, list.length / MLX5_UNIT);
    send->length = list.length = size;
    send->piece_count = size > 0;
    send->pieces[0] = list;
    return flaw_of(MLX5_FLAWLESS, 0, 0);
}

static struct mlx5_flaw decode_frame(struct mlx5_send *send, const uint8_t *entry)
{
    enum { CHECKSUMS = 20, SEGMENT_SIZE = 22, HEADER_SIZE = 28, HEADERS = 30 };
    enum { INNER_CHECKSUMS = 0x30, IP_CHECKSUM = 0x40, TRANSPORT_CHECKSUM = 0x80 };
    enum { INSERTS_VLAN = 0x8000, SIZE_MASK = 0x3ff };
    uint16_t word = load_be16(entry + HEADER_SIZE);
    uint16_t size = word & INSERTS_VLAN ? 0 : word & SIZE_MASK;

    send->offloads = (struct mlx5_offloads){
        .header_size = size,
        .segment_size = load_be16(entry + SEGMENT_SIZE),
        .vlan_tag = load_be16(entry + HEADERS),
        .inserts_vlan = word & INSERTS_VLAN,
        .fills_ip_checksum = entry[CHECKSUMS] & IP_CHECKSUM,
        .fills_transport_checksum = entry[CHECKSUMS] & TRANSPORT_CHECKSUM,
        .wants_more = entry[CHECKSUMS] & INNER_CHECKSUMS || (word & ~INSERTS_VLAN) != size,
    };
    if (size > size_of(entry) - HEADERS)
        return flaw_of(MLX5_FLAW_HEADER_LENGTH, size, size_of(entry) - HEADERS);
    send->length = size;
    send->piece_count = size > 0;
    send->pieces[0] = (struct mlx5_piece){.address = HEADERS, .length = size, .is_inline = true};
    return decode_pieces(send, entry, ALIGN_UP(HEADERS + size, MLX5_UNIT));
}

/* The size of what follows the control segment, and depends on the transport. */
static size_t addressing_size(const uint8_t *entry, enum mlx5_transport transport)
{
    if (mlx5_is_local(entry[OPCODE_AT]))
        return entry[OPCODE_AT] == MLX5_DO_CHANGE_KEY ? KEY_LIST_AT - MLX5_UNIT : 0;
    if (mlx5_has_vector(transport, entry[OPCODE_AT]))
        return mlx5_vector_size(entry + MLX5_UNIT);
    return transport == MLX5_ON_XRC || transport == MLX5_ON_ETHERNET ? MLX5_UNIT : 0;
}

struct mlx5_flaw mlx5_send_decode(struct mlx5_send *send, const uint8_t *entry,
                                  const struct mlx5_send_place *place)
{
    struct mlx5_flaw flaw = check_control(entry, place);
    unsigned traits = traits_by_opcode[entry[OPCODE_AT]];
    bool has_vector = mlx5_has_vector(place->transport, entry[OPCODE_AT]);
    size_t remote_at = MLX5_UNIT + addressing_size(entry, place->transport);
    size_t operands_at = remote_at + (traits & HAS_REMOTE ? MLX5_UNIT : 0);
    size_t header = operands_at + (traits & HAS_OPERANDS ? MLX5_UNIT : 0);

    memset(send, 0, offsetof(struct mlx5_send, pieces));
    send->opcode = entry[OPCODE_AT];
    if (flaw.kind)
        return flaw;
    if (size_of(entry) < header)
        return flaw_of(MLX5_FLAW_SHORT, size_of(entry) / MLX5_UNIT, header / MLX5_UNIT);
    send->is_signaled = entry[FLAGS_AT] & IS_SIGNALED;
    send->is_solicited = entry[FLAGS_AT] & IS_SOLICITED;
    send->is_fenced = entry[FLAGS_AT] & ANY_FENCE;
    send->immediate = load_be32(entry + IMMEDIATE_AT);
    if (send->opcode == MLX5_DO_NOTHING)
        return flaw;
    if (send->opcode == MLX5_DO_CHANGE_KEY)
        return decode_key_change(send, entry);
    if (place->transport == MLX5_ON_ETHERNET)
        return decode_frame(send, entry);
    if (place->transport == MLX5_ON_XRC)
        send->srq_number = load_be24(entry + MLX5_UNIT + 1);
    if (traits & HAS_REMOTE) {
        send->remote_address = load_be64(entry + remote_at);
        send->remote_key = load_be32(entry + remote_at + 8);
    }
    if (traits & HAS_OPERANDS) {
        send->swap_add = load_be64(entry + operands_at);
        send->compare = load_be64(entry + operands_at + 8);
    }
    if (has_vector) {
        mlx5_vector_decode(&send->vector, entry + MLX5_UNIT, place->is_infiniband);
        if (!send->vector.is_whole && !place->is_infiniband)
            return flaw_of(MLX5_FLAW_COMPACT_VECTOR, 0, 0);
    }
    return decode_pieces(send, entry, header);
}

const char *mlx5_opcode_name(uint8_t opcode)
{
    static const char *const names[UINT8_MAX + 1] = {
        [MLX5_DO_NOTHING] = "NOP",
        [MLX5_DO_SEND_INVALIDATE] = "SEND with invalidate",
        [MLX5_DO_WRITE] = "WRITE",
        [MLX5_DO_WRITE_IMMEDIATE] = "WRITE with immediate",
        [MLX5_DO_SEND] = "SEND",
        [MLX5_DO_SEND_IMMEDIATE] = "SEND with immediate",
        [MLX5_DO_LARGE_SEND] = "LSO",
        [MLX5_DO_READ] = "READ",
        [MLX5_DO_COMPARE_SWAP] = "compare and swap",
        [MLX5_DO_FETCH_ADD] = "fetch and add",
        [MLX5_DO_CHANGE_KEY] = "UMR",
    };

    return names[opcode] ?: "an unknown opcode";
}

#define SAY(...) (snprintf(text, size, __VA_ARGS__), text)

const char *mlx5_explain(struct mlx5_flaw flaw, char *text, size_t size)
{
    unsigned seen = flaw.seen, bound = flaw.bound;

    switch ((enum mlx5_flaw_kind)flaw.kind) {
    case MLX5_FLAW_RECORD:
        return SAY("dbrec[MLX5_SND_DBR] is %u blocks ahead, and the queue has %u", seen, bound);
    case MLX5_FLAW_NOT_POSTED:
        return SAY("ctrl.ds is %u units of 16 bytes, and dbrec[MLX5_SND_DBR] covers only %u bytes",
                   seen, bound * MLX5_BLOCK);
    case MLX5_FLAW_INDEX:
        return SAY("ctrl.wqe_index is %u, and the queue has reached block %u", seen, bound);
    case MLX5_FLAW_QPN:
        return SAY("ctrl.qpn is %#x, and the QP is %#x", seen, bound);
    case MLX5_FLAW_OPCODE:
        return SAY("ctrl.opcode is %#x, which softhca does not have", seen);
    case MLX5_FLAW_TRANSPORT:
        return SAY("ctrl.opcode is %#x, which is not for this type of QP", seen);
    case MLX5_FLAW_MODIFIER:
        return SAY("ctrl.opmod is %#x, and this opcode has no modifier", seen);
    case MLX5_FLAW_SHORT:
        return SAY("ctrl.ds is %u, and the segments before the data take %u", seen, bound);
    case MLX5_FLAW_INLINE_LENGTH:
        return SAY("an inline byte_count is %u, and ctrl.ds leaves room for %u", seen, bound);
    case MLX5_FLAW_INLINE_FETCH:
        return SAY("byte_count of data segment %u has MLX5_INLINE_SEG, in a READ or an atomic",
                   seen);
    case MLX5_FLAW_EMPTY_POINTER:
        return SAY("byte_count of data segment %u is 0, which a card takes for 2 GiB", seen);
    case MLX5_FLAW_PIECES:
        return SAY("ctrl.ds covers more than %u data segments", bound);
    case MLX5_FLAW_HEADER_LENGTH:
        return SAY("eth.inline_hdr_sz is %u, and ctrl.ds leaves room for %u", seen, bound);
    case MLX5_FLAW_LIST_LENGTH:
        return SAY("umr.klm_octowords is %u, and the entry's data has %u", seen, bound);
    case MLX5_FLAW_COMPACT_VECTOR:
        return SAY("av.dqp_dct lacks MLX5_EXTENDED_UD_AV, and on RoCE an address needs a GID");
    case MLX5_FLAW_GID_INDEX:
        return SAY("av.grh_gid_fl names GID index %u, which is unused", seen);
    case MLX5_FLAW_GID_FAMILY:
        return SAY("av.rgid and GID index %u are of different IP families", seen);
    case MLX5_FLAWLESS:
        break;
    }
    return SAY("nothing is wrong");
}

uint32_t mlx5_send_queue_blocks(enum mlx5_transport transport, uint32_t requests, uint32_t pieces,
                                uint32_t inline_bytes)
{
    /* A connected QP has room to bind a window, and programs count on the blocks that this adds. */
    uint32_t header = transport == MLX5_ON_UD ? MLX5_UNIT + MLX5_VECTOR_SIZE : 3 * MLX5_BLOCK;
    uint32_t data = MAX(pieces * MLX5_UNIT, inline_bytes ? INLINE_HEADER + inline_bytes : 0);
    uint32_t blocks = requests * (ALIGN_UP(header + data, MLX5_BLOCK) / MLX5_BLOCK);

    return round_up_to_power_of_two(MIN(blocks, MLX5_MAX_SEND_BLOCKS));
}
