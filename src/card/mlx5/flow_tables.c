/*
 * Flow tables. A table's places are divided among groups, and each group has one mask. The entry
 * with the lowest index that matches a frame says where that goes: to TIRs, or to another table.
 */
#include "card/mlx5/ethernet.h"

#include <netinet/in.h>
#include <stdlib.h>

/* In the commands. */
enum {
    TYPE = FW_FIELD(0x80, 8),
    TABLE = FW_FIELD(0xa8, 24),
    HAS_MISS_TABLE = FW_FIELD(0xc4, 4),
    LEVEL = FW_FIELD(0xc8, 8),
    LOG_SIZE = FW_FIELD(0xd8, 8),
    MISS_TABLE = FW_FIELD(0xe8, 24),
    INDEX = FW_FIELD(0x100, 32),
};

enum { HEADERS_SIZE = 64, MAX_STEPS = 256 /* since tables can form a loop */ };
enum destination_kind { TO_TABLE = 1, TO_TIR = 2 };

struct table {
    struct cx5_object object;
    uint32_t level, size, miss_table;
    struct list groups, entries; /* the latter by their indices */
};

struct group {
    struct cx5_object object;
    struct table *table;
    struct list node;
    uint32_t first, last;
    uint8_t mask[HEADERS_SIZE];
};

struct entry {
    struct list node;
    struct group *group;
    uint32_t index, tag, destination_count;
    uint32_t counter; /* 0 if it has none */
    uint8_t value[HEADERS_SIZE];
    struct destination {
        enum destination_kind kind;
        uint32_t number;
    } destinations[1 << CX5_LOG_MAX_DESTINATIONS];
};

static struct entry *entry_at(const struct list *node)
{
    return container_of(node, struct entry, node);
}

static bool check_type(struct fw_command *command)
{
    return fw_check(command, fw_get(command->in, TYPE) || fw_get(command->in, FW_FIELD(0x40, 1))
                                 ? "only tables for this function's received frames are modelled"
                                 : NULL);
}

static struct table *need_table(struct fw_command *command)
{
    return check_type(command) ? cx5_need(command, CX5_FLOW_TABLE, fw_get(command->in, TABLE))
                               : NULL;
}

static bool check_later(struct fw_command *command, uint32_t number, uint32_t level)
{
    const struct table *later = cx5_need(command, CX5_FLOW_TABLE, number);

    return later && (later->level > level ||
                     fw_refuse(command, FW_BAD_PARAMETER, "table %#x has level %u, not above %u",
                               number, later->level, level));
}

static uint32_t miss_table_of(const struct fw_command *command)
{
    return fw_get(command->in, HAS_MISS_TABLE) ? fw_get(command->in, MISS_TABLE) : 0;
}

static bool check_miss(struct fw_command *command, uint32_t level)
{
    return !fw_get(command->in, HAS_MISS_TABLE) ||
           check_later(command, miss_table_of(command), level);
}

bool cx5_create_flow_table(struct fw_command *command)
{
    static const struct cx5_class class = {.size = sizeof(struct table)};
    static const struct fw_unmodelled unmodelled[] = {
        FW_UNMODELLED(0xc0, 2, "adding or removing a tunnel's headers"),
        FW_UNMODELLED(0xc2, 1, "a table that software owns"),
        FW_UNMODELLED(0xc3, 1, "a terminating table"),
        {0},
    };
    uint32_t level = fw_get(command->in, LEVEL), log_size = fw_get(command->in, LOG_SIZE);

    if (log_size > CX5_LOG_MAX_FLOW_TABLE)
        return fw_refuse(command, FW_EXCEEDS_LIMIT, "2^%u places are too many", log_size);

    struct table *table = check_type(command) && check_miss(command, level) &&
                                  fw_check(command, fw_find_unmodelled(unmodelled, command->in))
                              ? cx5_new(command, CX5_FLOW_TABLE, &class)
                              : NULL;

    if (!table)
        return false;
    table->level = level;
    table->size = 1U << log_size;
    table->miss_table = miss_table_of(command);
    list_init(&table->groups);
    list_init(&table->entries);
    return fw_accept(command, ", level %u, %u places", level, table->size);
}

bool cx5_modify_flow_table(struct fw_command *command)
{
    struct table *table = need_table(command);

    if (!table || !check_miss(command, table->level))
        return false;
    table->miss_table = miss_table_of(command);
    return fw_accept(command, "a miss in table %#x goes to %#x", table->object.number,
                     table->miss_table);
}

bool cx5_set_root_table(struct fw_command *command)
{
    struct cx5_port *port = &((struct cx5 *)command->device)->port;
    bool clears = command->variant;

    if (clears ? !check_type(command) : !need_table(command))
        return false;
    port->root_table = clears ? 0 : fw_get(command->in, TABLE);
    return fw_accept(command, "frames start at table %#x", port->root_table);
}

/* These commands have the number elsewhere than the others. */
static bool destroy(struct fw_command *command, enum cx5_kind kind, unsigned field)
{
    fw_put(command->in, FW_NUMBER, fw_get(command->in, field));
    command->detail = kind;
    return cx5_destroy(command);
}

bool cx5_destroy_flow_table(struct fw_command *command)
{
    return check_type(command) && destroy(command, CX5_FLOW_TABLE, TABLE);
}

bool cx5_destroy_flow_group(struct fw_command *command)
{
    return check_type(command) && destroy(command, CX5_FLOW_GROUP, FW_FIELD(0xc8, 24));
}

static void remove_entry(struct entry *entry)
{
    entry->group->object.card->port.flow_entries--;
    cx5_release(entry->group);
    list_remove(&entry->node);
    free(entry);
}

/* It has entries only when the whole card closes. */
static void end_group(struct cx5_object *object)
{
    struct group *group = (struct group *)object;

    list_for_each (node, &group->table->entries)
        if (entry_at(node)->group == group)
            remove_entry(entry_at(node));
    list_remove(&group->node);
    cx5_release(group->table);
}

bool cx5_create_flow_group(struct fw_command *command)
{
    enum { FIRST = FW_FIELD(0xe0, 32), LAST = FW_FIELD(0x120, 32), MASK_AT = FW_BYTE(0x200) };
    enum { CRITERIA = FW_FIELD(0x1f8, 8), OUTER_HEADERS = 1 };
    static const struct cx5_class class = {.size = sizeof(struct group), .end = end_group};
    static const struct fw_unmodelled unmodelled[] = {
        FW_UNMODELLED(0x1f8, 7, "matching anything but the outer headers"),
        FW_UNMODELLED(0x297, 9, "matching TCP's flags"),
        FW_UNMODELLED(0x2c0, 24, "matching the transport's type or the header's length"),
        {0},
    };
    struct table *table = need_table(command);
    uint32_t first = fw_get(command->in, FIRST), last = fw_get(command->in, LAST);

    if (!table || !fw_check(command, fw_find_unmodelled(unmodelled, command->in)))
        return false;
    if (first > last || last >= table->size)
        return fw_refuse(command, FW_BAD_INDEX, "places %u to %u are not in the table", first,
                         last);
    list_for_each (node, &table->groups) {
        const struct group *other = container_of(node, struct group, node);

        if (other->first <= last && first <= other->last)
            return fw_refuse(command, FW_BAD_INDEX, "group %#x has some of those places",
                             other->object.number);
    }

    struct group *group = cx5_new(command, CX5_FLOW_GROUP, &class);

    if (!group)
        return false;
    group->table = cx5_hold(table);
    group->first = first;
    group->last = last;
    if (fw_get(command->in, CRITERIA) & OUTER_HEADERS)
        memcpy(group->mask, command->in + MASK_AT, HEADERS_SIZE);
    list_append(&table->groups, &group->node);
    return fw_accept(command, ", places %u to %u of table %#x", first, last, table->object.number);
}

/* The first entry whose index is not lower, or else the list's head. */
static struct list *place_for(struct table *table, uint32_t index, struct entry **same)
{
    struct list *node = table->entries.next;

    while (node != &table->entries && entry_at(node)->index < index)
        node = node->next;
    *same = node != &table->entries && entry_at(node)->index == index ? entry_at(node) : NULL;
    return node;
}

static bool decode_destinations(struct fw_command *command, const struct table *table,
                                struct entry *entry)
{
    enum { ACTION = FW_FIELD(0x270, 16), COUNT = FW_FIELD(0x288, 24), DROP = 2, FORWARD = 4 };
    enum { COUNTERS = FW_FIELD(0x2a8, 24), COUNTS = 8 };
    enum { LIST_AT = FW_BYTE(0x1a00), STRIDE = 8, IGNORES_LEVELS = FW_FIELD(0xc0, 1) };
    unsigned action = fw_get(command->in, ACTION) & ~COUNTS;
    unsigned counters = fw_get(command->in, ACTION) & COUNTS ? fw_get(command->in, COUNTERS) : 0;

    entry->destination_count = action == FORWARD ? fw_get(command->in, COUNT) : 0;
    if (action != DROP && action != FORWARD)
        return fw_check(command, "only dropping, forwarding and counting are modelled");
    if (entry->destination_count > ARRAY_SIZE(entry->destinations) || counters > 1)
        return fw_refuse(command, FW_EXCEEDS_LIMIT, "it has too many destinations or counters");
    if (!fw_check_list(command, LIST_AT, entry->destination_count + counters, STRIDE))
        return false;
    if (counters) {
        entry->counter = load_be32(command->in + LIST_AT + entry->destination_count * STRIDE);
        if (!cx5_need(command, CX5_FLOW_COUNTER, entry->counter))
            return false;
    }
    for (uint32_t i = 0; i < entry->destination_count; i++) {
        const uint8_t *bytes = command->in + LIST_AT + i * STRIDE;
        struct destination to = entry->destinations[i] =
            (struct destination){bytes[0], load_be24(bytes + 1)};

        if (to.kind != TO_TABLE && to.kind != TO_TIR)
            return fw_check(command, "only a TIR or a table can be a destination");
        if (!cx5_need(command, to.kind == TO_TIR ? CX5_TIR : CX5_FLOW_TABLE, to.number) ||
            (to.kind == TO_TABLE && !fw_get(command->in, IGNORES_LEVELS) &&
             !check_later(command, to.number, table->level)))
            return false;
    }
    return true;
}

bool cx5_set_flow_entry(struct fw_command *command)
{
    enum { GROUP = FW_FIELD(0x220, 32), TAG = FW_FIELD(0x248, 24), VALUE_AT = FW_BYTE(0x400) };
    struct cx5 *card = command->device;
    struct table *table = need_table(command);
    struct entry wanted = {.index = fw_get(command->in, INDEX), .tag = fw_get(command->in, TAG)};
    struct entry *old;

    if (!table || !(wanted.group = cx5_need(command, CX5_FLOW_GROUP, fw_get(command->in, GROUP))) ||
        !decode_destinations(command, table, &wanted))
        return false;
    if (wanted.group->table != table || wanted.index < wanted.group->first ||
        wanted.index > wanted.group->last)
        return fw_refuse(command, FW_BAD_INDEX, "place %u is not its group's", wanted.index);
    for (unsigned i = 0; i < HEADERS_SIZE; i++)
        wanted.value[i] = command->in[VALUE_AT + i] & wanted.group->mask[i];

    struct list *place = place_for(table, wanted.index, &old);

    if (!old != !command->variant)
        return fw_refuse(command, FW_BAD_RESOURCE_STATE, "place %u is %s", wanted.index,
                         old ? "taken" : "empty");

    struct entry *entry =
        card->port.flow_entries < 1 << CX5_LOG_MAX_OBJECTS ? malloc(sizeof(*entry)) : NULL;

    if (!entry)
        return fw_refuse(command, FW_NO_RESOURCES, "there is no room for another entry");
    *entry = wanted;
    cx5_hold(entry->group);
    card->port.flow_entries++;
    list_append(place, &entry->node);
    if (old)
        remove_entry(old);
    fw_accept(command, "place %u of table %#x", entry->index, table->object.number);
    for (uint32_t i = 0; i < entry->destination_count; i++)
        fw_accept(command, ", to %s %#x", entry->destinations[i].kind == TO_TIR ? "TIR" : "table",
                  entry->destinations[i].number);
    return true;
}

bool cx5_delete_flow_entry(struct fw_command *command)
{
    struct table *table = need_table(command);
    uint32_t index = fw_get(command->in, INDEX);
    struct entry *entry;

    if (!table)
        return false;
    place_for(table, index, &entry);
    if (!entry)
        return fw_refuse(command, FW_BAD_RESOURCE, "place %u is empty", index);
    remove_entry(entry);
    return fw_accept(command, "place %u of table %#x", index, table->object.number);
}

/* Lays a frame's headers out as entries have them. */
static void lay_out(uint8_t headers[HEADERS_SIZE], const struct cx5_arrival *arrival)
{
    enum { SOURCE_MAC = 0, ETHERTYPE = 6, DESTINATION_MAC = 8, VLAN = 14, PROTOCOL = 16, CLASS };
    enum { TCP_PORTS = 20, HOP_LIMIT = 27, UDP_PORTS = 28, SOURCE_END = 48, DESTINATION_END = 64 };
    enum {
        HAS_VLAN = FW_FIELD(0x90, 1),
        FRAGMENT = FW_FIELD(0x92, 1),
        VERSION = FW_FIELD(0x93, 4)
    };
    const struct flow_fields *fields = &arrival->fields;
    size_t size = fields->ip_version == 4 ? 4 : sizeof(fields->source);
    uint8_t *ports = headers + (fields->transport == IPPROTO_TCP ? TCP_PORTS : UDP_PORTS);

    memcpy(headers + SOURCE_MAC, fields->source_mac, WIRE_MAC_SIZE);
    memcpy(headers + ETHERTYPE, fields->ethertype, sizeof(fields->ethertype));
    memcpy(headers + DESTINATION_MAC, fields->destination_mac, WIRE_MAC_SIZE);
    memcpy(headers + VLAN, fields->vlan_tag, sizeof(fields->vlan_tag));
    headers[PROTOCOL] = fields->protocol;
    headers[CLASS] = fields->traffic_class;
    headers[HOP_LIMIT] = fields->hop_limit;
    fw_put(headers, HAS_VLAN, arrival->frame->has_vlan);
    fw_put(headers, FRAGMENT, arrival->frame->is_fragment);
    fw_put(headers, VERSION, fields->ip_version);
    memcpy(ports, fields->source_port, sizeof(fields->source_port));
    memcpy(ports + sizeof(fields->source_port), fields->destination_port,
           sizeof(fields->destination_port));
    memcpy(headers + SOURCE_END - size, fields->source, size);
    memcpy(headers + DESTINATION_END - size, fields->destination, size);
}

static const struct entry *match(const struct table *table, const uint8_t headers[HEADERS_SIZE])
{
    list_for_each (node, &table->entries) {
        const struct entry *entry = entry_at(node);
        uint8_t difference = 0;

        for (unsigned i = 0; i < HEADERS_SIZE; i++)
            difference |= (headers[i] & entry->group->mask[i]) ^ entry->value[i];
        if (!difference)
            return entry;
    }
    return NULL;
}

void cx5_steer(struct cx5 *card, const struct wire_frame *frame, const uint8_t *bytes, size_t size,
               uint32_t sender)
{
    struct cx5_arrival arrival = {frame,  bytes, size,
                                  sender, 0,     flow_fields_of(frame, bytes, size)};
    uint32_t tables[MAX_STEPS] = {card->port.root_table}, count = 1;
    uint8_t headers[HEADERS_SIZE] = {0};

    lay_out(headers, &arrival);
    for (uint32_t step = 0; step < count; step++) {
        const struct table *table = cx5_find(card, CX5_FLOW_TABLE, tables[step]);
        const struct entry *entry = table ? match(table, headers) : NULL;

        if (table && !entry && table->miss_table && count < MAX_STEPS)
            tables[count++] = table->miss_table;
        else if (!entry)
            log_packet("port: a frame of %zu bytes matches nothing in table %#x", size,
                       tables[step]);
        if (entry)
            cx5_count_flow(card, entry->counter, size);
        for (uint32_t i = 0; entry && i < entry->destination_count; i++) {
            struct destination to = entry->destinations[i];

            arrival.tag = entry->tag ?: arrival.tag;
            if (to.kind == TO_TIR)
                cx5_hand_to_tir(card, to.number, &arrival);
            else if (count < MAX_STEPS)
                tables[count++] = to.number;
        }
    }
}
