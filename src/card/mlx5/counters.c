/* Counters that a driver allocates: a set for RQs, and one for entries of flow tables. */
#include "card/mlx5/ethernet.h"

struct counters {
    struct cx5_object object;
    uint32_t misses;
};

bool cx5_create_counters(struct fw_command *command)
{
    static const struct cx5_class class = {.size = sizeof(struct counters)};

    return cx5_new(command, CX5_COUNTERS, &class);
}

bool cx5_query_counters(struct fw_command *command)
{
    enum { CLEARS = FW_FIELD(0xc0, 1), SET = FW_FIELD(0xf8, 8), MISSES = FW_FIELD(0x180, 32) };
    struct counters *set = cx5_need(command, CX5_COUNTERS, fw_get(command->in, SET));

    if (!set)
        return false;
    fw_put(command->out, MISSES, set->misses);
    fw_accept(command, "set %u: %u frames found no receive", set->object.number, set->misses);
    if (fw_get(command->in, CLEARS))
        set->misses = 0;
    return true;
}

void cx5_count_miss(const struct cx5_frame_queue *queue)
{
    struct counters *set =
        cx5_find(queue->object.card, CX5_COUNTERS, fw_get(queue->object.context, CX5_RQ_COUNTERS));

    if (set)
        set->misses++;
}

struct flow_counter {
    struct cx5_object object;
    struct traffic traffic;
};

bool cx5_create_flow_counter(struct fw_command *command)
{
    static const struct cx5_class class = {.size = sizeof(struct flow_counter)};
    static const struct fw_unmodelled unmodelled[] = {
        FW_UNMODELLED(0x60, 32, "allocating counters in bulk"),
        {0},
    };

    return fw_check(command, fw_find_unmodelled(unmodelled, command->in)) &&
           cx5_new(command, CX5_FLOW_COUNTER, &class);
}

/* A range may have gaps, which read as zeroes. */
bool cx5_query_flow_counters(struct fw_command *command)
{
    enum { CLEARS = FW_FIELD(0xc0, 1), COUNT = FW_FIELD(0xd0, 16), FIRST = FW_FIELD(0xe0, 32) };
    enum { LIST_AT = FW_BYTE(0x80), STRIDE = 2 * sizeof(uint64_t) };
    uint32_t first = fw_get(command->in, FIRST), count = fw_get(command->in, COUNT);

    if (!count && !cx5_need(command, CX5_FLOW_COUNTER, first))
        return false;
    count = MAX(count, 1);
    if (LIST_AT + (size_t)count * STRIDE > command->out_size)
        return fw_refuse(command, FW_BAD_OUTPUT_LENGTH, "its output has no room for %u counters",
                         count);
    for (uint32_t i = 0; i < count; i++) {
        struct flow_counter *counter = cx5_find(command->device, CX5_FLOW_COUNTER, first + i);

        if (!counter)
            continue;
        cx5_put_traffic(command->out + LIST_AT + (size_t)i * STRIDE, counter->traffic);
        if (fw_get(command->in, CLEARS))
            counter->traffic = (struct traffic){0};
    }
    return fw_accept(command, "%u from %#x", count, first);
}

void cx5_count_flow(const struct cx5 *card, uint32_t number, size_t size)
{
    struct flow_counter *counter = cx5_find(card, CX5_FLOW_COUNTER, number);

    if (counter) {
        counter->traffic.frames++;
        counter->traffic.bytes += size;
    }
}
