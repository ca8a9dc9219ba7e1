#include "mlx5/work.h"

_Static_assert(MLX5_MAX_PIECES <= HCA_MAX_SGES, "each piece becomes an SGE");

/* An entry of any other opcode is the face's to carry out. */
static const struct kind {
    uint8_t opcode, operation, flags;
} kinds[] = {
    {MLX5_DO_SEND, HCA_SEND, 0},
    {MLX5_DO_WRITE, HCA_WRITE, 0},
    {MLX5_DO_READ, HCA_READ, 0},
    {MLX5_DO_SEND_IMMEDIATE, HCA_SEND, HCA_WITH_IMMEDIATE},
    {MLX5_DO_WRITE_IMMEDIATE, HCA_WRITE, HCA_WITH_IMMEDIATE},
    {MLX5_DO_SEND_INVALIDATE, HCA_SEND, HCA_WITH_INVALIDATE},
    {MLX5_DO_COMPARE_SWAP, HCA_COMPARE_SWAP, 0},
    {MLX5_DO_FETCH_ADD, HCA_FETCH_ADD, 0},
    {MLX5_DO_NOTHING, HCA_FACE_OPERATION, 0},
};

struct mlx5_flaw fw_complete_path(const struct port *port, struct wire_path *path)
{
    unsigned index = path->gid_index;

    if (port->subnet)
        path->path_bits &= subnet_path_bits_mask(port_record(port));
    if (port_start_path(port, index, path))
        return (struct mlx5_flaw){MLX5_FLAW_GID_INDEX, index, 0};
    if (path->protocol == WIRE_ROCE_V2 && !wire_gid_is_multicast(&path->remote) &&
        wire_gid_is_ipv4(&path->local) != wire_gid_is_ipv4(&path->remote))
        return (struct mlx5_flaw){MLX5_FLAW_GID_FAMILY, index, 0};
    return (struct mlx5_flaw){0};
}

static void set_payload(struct hca_send *send, const struct mlx5_send *entry,
                        struct fw_entry_copy copy, struct hca_sge *list)
{
    send->length = MIN(entry->length, UINT32_MAX);
    send->sges = list;
    if (entry->piece_count == 1 && entry->pieces->is_inline) {
        send->inline_data = copy.bytes + entry->pieces->address;
        return;
    }
    for (unsigned i = 0; i < entry->piece_count; i++) {
        struct mlx5_piece piece = entry->pieces[i];

        list[i] = piece.is_inline
                      ? (struct hca_sge){copy.address + piece.address, piece.length, copy.key}
                      : (struct hca_sge){piece.address, piece.length, piece.key};
    }
    send->sge_count = entry->piece_count;
}

void fw_request_of(struct hca_send *send, const struct mlx5_send *entry, bool is_datagram,
                   struct fw_entry_copy copy, struct hca_sge *list)
{
    const struct kind *kind = kinds;

    while (kind->opcode != entry->opcode && kind->operation != HCA_FACE_OPERATION)
        kind++;
    *send = (struct hca_send){
        .operation = kind->operation,
        .flags = kind->flags | (entry->is_signaled ? HCA_SIGNALED : 0) |
                 (entry->is_solicited ? HCA_SOLICITED : 0) | (entry->is_fenced ? HCA_FENCE : 0),
        .immediate = entry->immediate,
        .srq_number = entry->srq_number,
    };
    if (is_datagram) {
        send->datagram.path = &entry->vector.path;
        send->datagram.qpn = entry->vector.qpn;
        send->datagram.qkey = entry->vector.qkey;
    } else {
        send->remote.address = entry->remote_address;
        send->remote.key = entry->remote_key;
        send->remote.swap_add = entry->swap_add;
        send->remote.compare = entry->compare;
    }
    set_payload(send, entry, copy, list);
}

uint8_t fw_opcode_of(const struct hca_send *send)
{
    for (size_t i = 0; i < ARRAY_SIZE(kinds); i++)
        if (kinds[i].operation == send->operation &&
            kinds[i].flags == (send->flags & (HCA_WITH_IMMEDIATE | HCA_WITH_INVALIDATE)))
            return kinds[i].opcode;
    return MLX5_DO_CHANGE_KEY;
}

enum hca_status fw_status_of(struct mlx5_flaw flaw)
{
    return flaw.kind == MLX5_FLAW_EMPTY_POINTER ? HCA_LOCAL_LENGTH_ERROR
           : flaw.kind                          ? HCA_LOCAL_OPERATION_ERROR
                                                : HCA_SUCCESS;
}

static enum mlx5_completion_kind kind_of(const struct hca_completion *completion)
{
    if (!hca_is_receive(completion))
        return completion->status ? MLX5_SEND_FAILED : MLX5_SENT;
    if (completion->status)
        return MLX5_RECEIVE_FAILED;
    if (completion->operation == HCA_RECEIVE_WRITE)
        return MLX5_GOT_WRITE_IMMEDIATE;
    return completion->flags & HCA_WITH_IMMEDIATE    ? MLX5_GOT_SEND_IMMEDIATE
           : completion->flags & HCA_WITH_INVALIDATE ? MLX5_GOT_SEND_INVALIDATE
                                                     : MLX5_GOT_SEND;
}

struct mlx5_completion fw_completion_of(const struct hca_completion *completion)
{
    static const uint8_t syndromes[] = {
        [HCA_LOCAL_LENGTH_ERROR] = MLX5_BAD_LENGTH,
        [HCA_LOCAL_OPERATION_ERROR] = MLX5_BAD_OPERATION,
        [HCA_LOCAL_PROTECTION_ERROR] = MLX5_BAD_PROTECTION,
        [HCA_FLUSHED] = MLX5_FLUSHED,
        [HCA_BIND_ERROR] = MLX5_BAD_BIND,
        [HCA_BAD_RESPONSE] = MLX5_BAD_RESPONSE,
        [HCA_LOCAL_ACCESS_ERROR] = MLX5_BAD_ACCESS,
        [HCA_REMOTE_INVALID_REQUEST] = MLX5_REMOTE_BAD_REQUEST,
        [HCA_REMOTE_ACCESS_ERROR] = MLX5_REMOTE_BAD_ACCESS,
        [HCA_REMOTE_OPERATION_ERROR] = MLX5_REMOTE_BAD_OPERATION,
        [HCA_RETRIES_EXCEEDED] = MLX5_OUT_OF_RETRIES,
        [HCA_RNR_RETRIES_EXCEEDED] = MLX5_OUT_OF_RNR_RETRIES,
    };
    bool has_word = completion->flags & (HCA_WITH_IMMEDIATE | HCA_WITH_INVALIDATE);

    return (struct mlx5_completion){
        .kind = kind_of(completion),
        .syndrome = syndromes[completion->status],
        .length = completion->length,
        .immediate = has_word ? completion->immediate : 0,
        .is_solicited = hca_is_receive(completion) && (completion->flags & HCA_SOLICITED),
    };
}
