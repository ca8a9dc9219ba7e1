#include "mlx5/queues.h"

#include "wire/mlx5/completion.h"

bool fw_place(struct fw_command *command, struct fw_placement *placement, uint64_t size,
              unsigned log_pages, unsigned quanta, uint64_t record)
{
    uint64_t page = 1ULL << (FW_LOG_PAGE + log_pages), offset = page / 64 * quanta;

    *placement = (struct fw_placement){
        .size = size,
        .offset = offset,
        .page_count = size && !command->is_devx ? ALIGN_UP(offset + size, page) / page : 0,
        .log_page_size = FW_LOG_PAGE + log_pages,
        .record = record,
    };
    return fw_check(command, record % 4 ? "its doorbell record is not aligned" : NULL) &&
           fw_check_list(command, FW_LIST_AT, placement->page_count, sizeof(uint64_t));
}

bool fw_place_in_umems(struct fw_command *command, struct fw_placement *placement,
                       const struct fw_umem_fields *fields)
{
    const uint8_t *in = command->in;

    if (!command->is_devx)
        return fw_check(command, fw_get(in, fields->is_valid) || fw_get(in, fields->record_is_valid)
                                     ? "a queue in user memory is not modelled"
                                     : NULL);
    if (placement->offset)
        return fw_check(command, "a page_offset within a umem is not modelled");
    placement->umem = fw_get(in, fields->number);
    placement->offset = fw_get(in, fields->offset);
    placement->record_umem = fw_get(in, fields->record_number);
    return true;
}

static bool check_count(struct fw_command *command, unsigned log_count, unsigned limit)
{
    return log_count <= limit || fw_refuse(command, FW_EXCEEDS_LIMIT,
                                           "2^%u entries are more than 2^%u", log_count, limit);
}

static bool decode_ring(struct fw_command *command, struct fw_ring *ring, uint64_t record)
{
    enum {
        IGNORES_OVERRUN = FW_FIELD(0x0e, 1),
        PAGE_OFFSET = FW_FIELD(0x54, 6),
        LOG_COUNT = FW_FIELD(0x63, 5),
        UAR = FW_FIELD(0x68, 24),
        NOTIFIES = FW_FIELD(0xa0, 32),
        LOG_PAGES = FW_FIELD(0xc3, 5),
    };
    const uint8_t *context = command->in + FW_CONTEXT_AT;

    ring->count = 1U << fw_get(context, LOG_COUNT);
    ring->uar = fw_get(context, UAR);
    ring->notifies = fw_get(context, NOTIFIES);
    ring->ignores_overrun = fw_get(context, IGNORES_OVERRUN);
    return check_count(command, fw_get(context, LOG_COUNT), FW_LOG_MAX_COMPLETIONS) &&
           fw_place(command, &ring->placement, (uint64_t)ring->count * ring->stride,
                    fw_get(context, LOG_PAGES), fw_get(context, PAGE_OFFSET), record);
}

bool fw_eq_decode(struct fw_command *command, struct fw_ring *eq)
{
    static const struct fw_unmodelled unmodelled[] = {
        FW_UNMODELLED(0x0d, 1, "collapsing an EQ"),
        {0},
    };

    eq->stride = MLX5_BLOCK;
    return fw_check(command, fw_find_unmodelled(unmodelled, command->in + FW_CONTEXT_AT)) &&
           decode_ring(command, eq, 0);
}

bool fw_cq_decode(struct fw_command *command, struct fw_ring *cq)
{
    enum { IS_WIDE = FW_FIELD(0x0a, 1), RECORD = FW_FIELD(0x1c0, 64) };
    static const struct fw_unmodelled unmodelled[] = {
        FW_UNMODELLED(0x08, 2, "padding entries"),
        FW_UNMODELLED(0x0b, 1, "collapsing a CQ"),
        FW_UNMODELLED(0x0f, 2, "moderation from the last entry"),
        FW_UNMODELLED(0x11, 1, "compressing entries"),
        {0},
    };
    static const struct fw_umem_fields umems = {FW_FIELD(0x2e0, 1), FW_FIELD(0x2c0, 32),
                                                FW_FIELD(0x280, 64), FW_FIELD(0x86, 1),
                                                FW_FIELD(0xa0, 32)};
    const uint8_t *context = command->in + FW_CONTEXT_AT;

    cq->stride = MLX5_COMPLETION_SIZE << fw_get(context, IS_WIDE);
    return fw_check(command, fw_find_unmodelled(unmodelled, context)) &&
           decode_ring(command, cq, fw_get(context, RECORD)) &&
           fw_place_in_umems(command, &cq->placement, &umems);
}

static bool check_shape(struct fw_command *command, unsigned log_count, uint32_t stride,
                        uint32_t least, uint32_t most)
{
    if (stride < least || stride > most)
        return fw_refuse(command, FW_BAD_PARAMETER, "its stride is %u bytes, not %u to %u", stride,
                         least, most);
    return check_count(command, log_count, FW_LOG_MAX_ENTRIES);
}

enum queue_type { LINKED_LIST, CYCLIC };
enum { TYPE = FW_FIELD(0x180, 4) };

static bool decode_work_queue(struct fw_command *command, struct fw_work_queue *queue,
                              enum queue_type type, uint32_t least_stride, uint32_t most_stride)
{
    enum {
        USER_INDEX = FW_FIELD(0x28, 24),
        CQ = FW_FIELD(0x48, 24),
        PAGE_OFFSET = FW_FIELD(0x1ab, 5),
        PD = FW_FIELD(0x1c8, 24),
        UAR = FW_FIELD(0x1e8, 24),
        RECORD = FW_FIELD(0x200, 64),
        LOG_STRIDE = FW_FIELD(0x28c, 4),
        LOG_PAGES = FW_FIELD(0x293, 5),
        LOG_COUNT = FW_FIELD(0x29b, 5),
    };
    static const struct fw_unmodelled unmodelled[] = {
        FW_UNMODELLED(0x184, 1, "a signature in entries"),
        FW_UNMODELLED(0x187, 1, "a managed queue"),
        {0},
    };
    static const struct fw_umem_fields umems = {FW_FIELD(0x3a1, 1), FW_FIELD(0x3e0, 32),
                                                FW_FIELD(0x400, 64), FW_FIELD(0x3a0, 1),
                                                FW_FIELD(0x3c0, 32)};
    const uint8_t *context = command->in + FW_LONG_CONTEXT_AT;

    *queue = (struct fw_work_queue){
        .count = 1U << fw_get(context, LOG_COUNT),
        .stride = 1U << fw_get(context, LOG_STRIDE),
        .pd = fw_get(context, PD),
        .uar = fw_get(context, UAR),
        .cq = fw_get(context, CQ),
        .user_index = fw_get(context, USER_INDEX),
        .limit = fw_get(context, FW_RMP_LIMIT),
        .is_cyclic = type == CYCLIC,
    };
    if (fw_get(context, TYPE) != type)
        return fw_check(command, type == CYCLIC ? "only a cyclic queue is modelled here"
                                                : "only a linked list is modelled here");
    return fw_check(command, fw_find_unmodelled(unmodelled, context)) &&
           check_shape(command, fw_get(context, LOG_COUNT), queue->stride, least_stride,
                       most_stride) &&
           fw_place(command, &queue->placement, (uint64_t)queue->count * queue->stride,
                    fw_get(context, LOG_PAGES), fw_get(context, PAGE_OFFSET),
                    fw_get(context, RECORD)) &&
           fw_place_in_umems(command, &queue->placement, &umems);
}

bool fw_rmp_decode(struct fw_command *command, struct fw_work_queue *queue)
{
    return decode_work_queue(command, queue, LINKED_LIST, 2 * MLX5_UNIT, FW_MAX_RECEIVE_SIZE);
}

bool fw_any_rmp_decode(struct fw_command *command, struct fw_work_queue *queue)
{
    static const struct fw_unmodelled unmodelled[] = {
        FW_UNMODELLED(0x20, 1, "a cyclic RMP whose entries lack the first unit"),
        {0},
    };
    const uint8_t *context = command->in + FW_LONG_CONTEXT_AT;

    if (fw_get(context, TYPE) != CYCLIC)
        return fw_rmp_decode(command, queue);
    return fw_check(command, fw_find_unmodelled(unmodelled, context)) &&
           decode_work_queue(command, queue, CYCLIC, 2 * MLX5_UNIT, FW_MAX_RECEIVE_SIZE);
}

bool fw_rq_decode(struct fw_command *command, struct fw_work_queue *queue)
{
    static const struct fw_unmodelled unmodelled[] = {
        FW_UNMODELLED(0x01, 1, "delaying a drop"),
        FW_UNMODELLED(0x02, 1, "receiving the FCS"),
        FW_UNMODELLED(0x04, 4, "an RQ on an RMP"),
        FW_UNMODELLED(0x0e, 1, "a hairpin"),
        {0},
    };

    return fw_check(command, fw_find_unmodelled(unmodelled, command->in + FW_LONG_CONTEXT_AT)) &&
           decode_work_queue(command, queue, CYCLIC, MLX5_UNIT, FW_MAX_RECEIVE_SIZE);
}

bool fw_sq_decode(struct fw_command *command, struct fw_work_queue *queue)
{
    static const struct fw_unmodelled unmodelled[] = {
        FW_UNMODELLED(0x04, 1, "several packets in one entry"),
        FW_UNMODELLED(0x0c, 1, "changing keys from an SQ"),
        FW_UNMODELLED(0x0d, 1, "a driver's own parsing"),
        FW_UNMODELLED(0x0e, 1, "a hairpin"),
        FW_UNMODELLED(0xf0, 16, "a rate limit"),
        {0},
    };

    return fw_check(command, fw_find_unmodelled(unmodelled, command->in + FW_LONG_CONTEXT_AT)) &&
           decode_work_queue(command, queue, CYCLIC, MLX5_BLOCK, MLX5_BLOCK);
}

bool fw_xrc_srq_decode(struct fw_command *command, struct fw_work_queue *queue)
{
    enum {
        LOG_COUNT = FW_FIELD(0x04, 4),
        LOG_UNITS = FW_FIELD(0x25, 3),
        XRCD = FW_FIELD(0x28, 24),
        PAGE_OFFSET = FW_FIELD(0x40, 6),
        CQ = FW_FIELD(0x48, 24),
        LOG_PAGES = FW_FIELD(0x83, 5),
        USER_INDEX = FW_FIELD(0x88, 24),
        PD = FW_FIELD(0xc8, 24),
        RECORD = FW_FIELD(0x140, 64),
    };
    static const struct fw_unmodelled unmodelled[] = {
        FW_UNMODELLED(0x20, 1, "a signature in entries"),
        FW_UNMODELLED(0x24, 1, "a cyclic SRQ"),
        FW_UNMODELLED(0x47, 1, "a doorbell record in user memory"),
        {0},
    };
    const uint8_t *context = command->in + FW_CONTEXT_AT;

    *queue = (struct fw_work_queue){
        .count = 1U << fw_get(context, LOG_COUNT),
        .stride = MLX5_UNIT << fw_get(context, LOG_UNITS),
        .pd = fw_get(context, PD),
        .cq = fw_get(context, CQ),
        .user_index = fw_get(context, USER_INDEX),
        .xrcd = fw_get(context, XRCD),
        .limit = fw_get(context, FW_XRC_SRQ_LIMIT),
    };
    return fw_check(command, fw_find_unmodelled(unmodelled, context)) &&
           check_shape(command, fw_get(context, LOG_COUNT), queue->stride, 2 * MLX5_UNIT,
                       FW_MAX_RECEIVE_SIZE) &&
           fw_place(command, &queue->placement, (uint64_t)queue->count * queue->stride,
                    fw_get(context, LOG_PAGES), fw_get(context, PAGE_OFFSET),
                    fw_get(context, RECORD));
}
