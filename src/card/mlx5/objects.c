#include "card/mlx5/inside.h"

#include <stdlib.h>

#define MOST (1 << CX5_LOG_MAX_OBJECTS)

_Static_assert(1 << CX5_LOG_MAX_KEYS <= TABLES_MAX_KEYS, "every key has an entry");

/* A doorbell names a QP or an SQ only by its number, so those do not overlap. */
static const struct range_of_numbers {
    const char *name;
    uint32_t first, count;
} kinds[CX5_KINDS] = {
    [CX5_QP] = {"QP", 0x100, MOST},
    [CX5_SQ] = {"SQ", 2 * MOST, MOST},
    [CX5_RQ] = {"RQ", 3 * MOST, MOST},
    [CX5_SRQ] = {"SRQ", 1, MOST},
    [CX5_CQ] = {"CQ", 1, MOST},
    [CX5_EQ] = {"EQ", 1, CX5_MAX_EQS},
    [CX5_KEY] = {"key index", 0x10, (1 << CX5_LOG_MAX_KEYS) - 0x10},
    [CX5_TIR] = {"TIR", 1, MOST},
    [CX5_RQT] = {"RQT", 1, MOST},
    [CX5_TIS] = {"TIS", 1, MOST},
    [CX5_FLOW_GROUP] = {"flow group", 1, MOST},
    [CX5_FLOW_TABLE] = {"flow table", 1, MOST},
    [CX5_FLOW_COUNTER] = {"flow counter", 1, MOST},
    [CX5_COUNTERS] = {"counter set", 1, UINT8_MAX},
    [CX5_DOMAIN] = {"transport domain", 1, MOST},
    [CX5_XRCD] = {"XRC domain", 1, MOST},
    [CX5_PD] = {"PD", 1, MOST},
    [CX5_UAR] = {"UAR", 0x10, CX5_UARS - 0x10},
};

void *cx5_find(const struct cx5 *card, enum cx5_kind kind, uint32_t number)
{
    struct cx5_object **objects = card->tables[kind].objects;
    uint32_t slot = number - kinds[kind].first;

    return objects && slot < kinds[kind].count ? objects[slot] : NULL;
}

void *cx5_next(const struct cx5 *card, enum cx5_kind kind, uint32_t *cursor)
{
    const struct cx5_table *table = &card->tables[kind];

    while (table->count && *cursor < kinds[kind].count)
        if (table->objects[(*cursor)++])
            return table->objects[*cursor - 1];
    return NULL;
}

void *cx5_need(struct fw_command *command, enum cx5_kind kind, uint32_t number)
{
    void *object = cx5_find(command->device, kind, number);

    if (!object)
        fw_refuse(command, FW_BAD_RESOURCE, "there is no %s %#x", kinds[kind].name, number);
    return object;
}

/* Numbers go round, so that what is under way for a dead object does not reach a new one. */
void *cx5_new(struct fw_command *command, enum cx5_kind kind, const struct cx5_class *class)
{
    struct cx5 *card = command->device;
    struct cx5_table *table = &card->tables[kind];
    const struct range_of_numbers *range = &kinds[kind];

    if (table->count == range->count) {
        fw_refuse(command, FW_EXCEEDS_LIMIT, "every %s is in use", range->name);
        return NULL;
    }
    table->objects = table->objects ?: calloc(range->count, sizeof(*table->objects));

    struct cx5_object *object =
        table->objects ? aligned_alloc(CACHE_LINE, ALIGN_UP(class->size, CACHE_LINE)) : NULL;

    if (!object) {
        fw_refuse(command, FW_NO_RESOURCES, "out of memory");
        return NULL;
    }
    while (table->objects[table->next])
        table->next = (table->next + 1) % range->count;
    memset(object, 0, class->size);
    *object = (struct cx5_object){card, kind, range->first + table->next, .class = class};
    memcpy(object->context, command->in + class->context_at, class->context_size);
    table->objects[table->next] = object;
    table->next = (table->next + 1) % range->count;
    table->count++;
    fw_put(command->out, FW_NUMBER, object->number);
    fw_accept(command, "%s %#x", range->name, object->number);
    return object;
}

bool cx5_give_up(struct fw_command *command, struct cx5_object *object)
{
    cx5_delete(object);
    return fw_refuse(command, FW_NO_RESOURCES, "out of memory");
}

void cx5_delete(struct cx5_object *object)
{
    struct cx5_table *table = &object->card->tables[object->kind];

    if (object->class->end)
        object->class->end(object);
    table->objects[object->number - kinds[object->kind].first] = NULL;
    table->count--;
    free(object);
}

void cx5_delete_all(struct cx5 *card)
{
    for (enum cx5_kind kind = 0; kind < CX5_KINDS; kind++) {
        struct cx5_object *object;

        for (uint32_t cursor = 0; (object = cx5_next(card, kind, &cursor));)
            cx5_delete(object);
        free(card->tables[kind].objects);
        card->tables[kind] = (struct cx5_table){0};
    }
}

void *cx5_hold(void *object)
{
    if (object)
        ((struct cx5_object *)object)->users++;
    return object;
}

void cx5_release(void *object)
{
    if (object)
        ((struct cx5_object *)object)->users--;
}

bool cx5_allocate(struct fw_command *command)
{
    static const struct cx5_class class = {.size = sizeof(struct cx5_object)};

    return cx5_new(command, command->detail, &class);
}

bool cx5_query(struct fw_command *command)
{
    const struct cx5_object *object = cx5_need(command, command->detail, fw_number(command));

    if (!object)
        return false;

    uint8_t *context = command->out + object->class->context_at;

    memcpy(context, object->context, object->class->context_size);
    if (object->class->report)
        object->class->report(object, context);
    return fw_accept(command, "%s %#x", kinds[object->kind].name, object->number);
}

bool cx5_destroy(struct fw_command *command)
{
    struct cx5_object *object = cx5_need(command, command->detail, fw_number(command));

    if (!object)
        return false;

    const char *name = kinds[object->kind].name;

    if (object->users)
        return fw_refuse(command, FW_BAD_RESOURCE_STATE, "%s %#x still has %u users", name,
                         object->number, object->users);
    cx5_delete(object);
    return fw_accept(command, "%s %#x", name, fw_number(command));
}
