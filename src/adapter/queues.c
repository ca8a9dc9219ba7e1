/* The entries of CQs and SRQs in the tables. */
#include "adapter/adapter.h"

#include <assert.h>

struct queue_gauges *adapter_add_queue(struct adapter *adapter, enum queue_kind kind, unsigned port,
                                       void *object)
{
    struct tables *tables = adapter->tables;
    uint32_t number = adapter->first_free_queue;

    if (number)
        adapter->first_free_queue = adapter->private->queues[number - 1].next_free;
    else
        number = ++tables->queues_used;
    assert(number <= TABLES_MAX_QUEUES);
    adapter->private->queues[number - 1].object = object;
    tables->queues[number - 1] =
        (struct queue_gauges){.kind = kind, .port = port, .number = number};
    return &tables->queues[number - 1];
}

void adapter_remove_queue(struct adapter *adapter, struct queue_gauges *gauges)
{
    uint32_t index = gauges - adapter->tables->queues;

    gauges->kind = QUEUE_FREE;
    adapter->private->queues[index].next_free = adapter->first_free_queue;
    adapter->first_free_queue = index + 1;
}

void *adapter_find_queue(struct adapter *adapter, enum queue_kind kind, uint32_t number)
{
    uint32_t index = number - 1;

    return index < adapter->tables->queues_used && adapter->tables->queues[index].kind == kind
               ? adapter->private->queues[index].object
               : NULL;
}

void *adapter_next_queue(struct adapter *adapter, enum queue_kind kind, unsigned port,
                         uint32_t *cursor)
{
    while (*cursor < adapter->tables->queues_used) {
        const struct queue_gauges *gauges = &adapter->tables->queues[(*cursor)++];

        if (gauges->kind == kind && gauges->port == port)
            return adapter->private->queues[*cursor - 1].object;
    }
    return NULL;
}
