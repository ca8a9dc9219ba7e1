/* The subnet management agent of an adapter or of the switch: chapter 14 of the specification. */
#include "base/bytes.h"
#include "mad/agents.h"

enum {
    PKEYS_IN_BLOCK = 32,
    ROUTES_IN_BLOCK = 64,
    GROUPS_IN_BLOCK = 32,
    PORTS_IN_MASK = 16,
    HIGHEST_PRIORITY = 15,
    MASTER = 3,
    MANAGER_KEY = 1, /* the usual SM_Key: a manager ignores one that has another */
    HIDES_KEY = 1,   /* levels of protection */
    NEEDS_KEY_TO_READ = 2,
};

_Static_assert(SUBNET_GUIDS * sizeof(uint64_t) == WIRE_SMP_DATA_SIZE, "they are one block");

static uint16_t get_description(const struct agent_call *call, uint32_t modifier, uint8_t *data)
{
    static const char of_switch[SUBNET_TEXT_SIZE] = "softhca switch";

    (void)modifier;
    memcpy(data, call->end ? call->subnet->links[call->end].description : of_switch,
           SUBNET_TEXT_SIZE);
    return WIRE_MAD_OK;
}

static uint16_t get_node(const struct agent_call *call, uint32_t modifier, uint8_t *data)
{
    const struct subnet_link *link = &call->subnet->links[call->end];
    uint64_t guid = agent_port(call, 0)->guids[0];
    struct wire_node_info info = {
        .base_version = WIRE_MAD_BASE_VERSION,
        .class_version = WIRE_SMP_VERSION,
        .type = call->end ? WIRE_NODE_ADAPTER : WIRE_NODE_SWITCH,
        .port_count = call->end ? 1 : SUBNET_PORTS,
        .system_guid = guid,
        .node_guid = guid,
        .port_guid = guid,
        .pkey_count = SUBNET_PKEYS,
        .device_id = link->device_id,
        .revision = link->revision,
        .local_port = call->entry,
        .vendor = guid >> 40,
    };

    (void)modifier;
    wire_node_info_encode(&info, data);
    return WIRE_MAD_OK;
}

static uint16_t get_switch(const struct agent_call *call, uint32_t modifier, uint8_t *data)
{
    const struct subnet *subnet = call->subnet;
    struct wire_switch_info info = {.route_count = WIRE_FIRST_MLID,
                                    .group_count = SUBNET_GROUPS,
                                    .top_lid = subnet->top_lid,
                                    .lifetime = subnet->switch_notes.lifetime,
                                    .has_port_state_change = subnet->has_port_state_change};

    (void)modifier;
    memcpy(info.default_ports, subnet->switch_notes.default_ports, sizeof(info.default_ports));
    wire_switch_info_encode(&info, data);
    return WIRE_MAD_OK;
}

static uint16_t set_switch(struct agent_call *call, uint32_t modifier, const uint8_t *data)
{
    struct wire_switch_info info = wire_switch_info_decode(data);
    struct subnet *subnet = call->subnet;

    (void)modifier;
    if (info.top_lid >= WIRE_FIRST_MLID)
        return WIRE_MAD_BAD_VALUE;
    call->has_news = subnet->top_lid != info.top_lid || info.has_port_state_change;
    subnet->top_lid = info.top_lid;
    subnet->switch_notes.lifetime = info.lifetime;
    memcpy(subnet->switch_notes.default_ports, info.default_ports, sizeof(info.default_ports));
    /* Writing a one clears it. */
    subnet->state_change_clears += info.has_port_state_change;
    subnet->has_port_state_change &= !info.has_port_state_change;
    return WIRE_MAD_OK;
}

static uint16_t get_guids(const struct agent_call *call, uint32_t block, uint8_t *data)
{
    if (block)
        return WIRE_MAD_BAD_VALUE;
    for (size_t i = 0; i < SUBNET_GUIDS; i++)
        store_be64(data + 8 * i, agent_port(call, 0)->guids[i]);
    return WIRE_MAD_OK;
}

/* The first is the port's own, and stays. */
static uint16_t set_guids(struct agent_call *call, uint32_t block, const uint8_t *data)
{
    if (block)
        return WIRE_MAD_BAD_VALUE;
    for (size_t i = 1; i < SUBNET_GUIDS; i++)
        agent_port(call, 0)->guids[i] = load_be64(data + 8 * i);
    call->has_news = true;
    return WIRE_MAD_OK;
}

/* The switch leaves partitions to the adapters, so only its port 0 has a table. */
static uint16_t *pkey_block(const struct agent_call *call, uint32_t modifier)
{
    size_t block = call->end ? (uint16_t)modifier : modifier;

    return block < SUBNET_PKEYS / PKEYS_IN_BLOCK
               ? agent_port(call, 0)->pkeys + block * PKEYS_IN_BLOCK
               : NULL;
}

static uint16_t get_pkeys(const struct agent_call *call, uint32_t modifier, uint8_t *data)
{
    const uint16_t *pkeys = pkey_block(call, modifier);

    for (size_t i = 0; pkeys && i < PKEYS_IN_BLOCK; i++)
        store_be16(data + 2 * i, pkeys[i]);
    return pkeys ? WIRE_MAD_OK : WIRE_MAD_BAD_VALUE;
}

static uint16_t set_pkeys(struct agent_call *call, uint32_t modifier, const uint8_t *data)
{
    uint16_t *pkeys = pkey_block(call, modifier);

    for (size_t i = 0; pkeys && i < PKEYS_IN_BLOCK; i++) {
        call->has_news |= pkeys[i] != load_be16(data + 2 * i);
        pkeys[i] = load_be16(data + 2 * i);
    }
    return pkeys ? WIRE_MAD_OK : WIRE_MAD_BAD_VALUE;
}

/* There is one lane for data, so the map is all zeroes. */
static uint16_t get_lane_map(const struct agent_call *call, uint32_t modifier, uint8_t *data)
{
    memset(data, 0, WIRE_SMP_DATA_SIZE);
    return call->end || (agent_port(call, modifier >> 8) && agent_port(call, modifier & 0xff))
               ? WIRE_MAD_OK
               : WIRE_MAD_BAD_VALUE;
}

static uint16_t set_lane_map(struct agent_call *call, uint32_t modifier, const uint8_t *data)
{
    (void)call, (void)modifier;
    return load_be64(data) ? WIRE_MAD_BAD_VALUE : WIRE_MAD_OK;
}

static uint8_t *route_block(const struct agent_call *call, size_t block)
{
    return block < WIRE_FIRST_MLID / ROUTES_IN_BLOCK
               ? call->subnet->routes + block * ROUTES_IN_BLOCK
               : NULL;
}

static uint16_t get_routes(const struct agent_call *call, uint32_t block, uint8_t *data)
{
    if (!route_block(call, block))
        return WIRE_MAD_BAD_VALUE;
    memcpy(data, route_block(call, block), ROUTES_IN_BLOCK);
    return WIRE_MAD_OK;
}

static uint16_t set_routes(struct agent_call *call, uint32_t block, const uint8_t *data)
{
    if (!route_block(call, block))
        return WIRE_MAD_BAD_VALUE;
    call->has_news = memcmp(route_block(call, block), data, ROUTES_IN_BLOCK) != 0;
    memcpy(route_block(call, block), data, ROUTES_IN_BLOCK);
    return WIRE_MAD_OK;
}

/* The modifier names a block of groups, and in its top four bits 16 of the ports. */
static struct subnet_ports *group_block(const struct agent_call *call, uint32_t modifier,
                                        unsigned *first_port)
{
    size_t block = modifier & 0x1ff;

    *first_port = (modifier >> 28) * PORTS_IN_MASK;
    return block < SUBNET_GROUPS / GROUPS_IN_BLOCK
               ? call->subnet->multicast + block * GROUPS_IN_BLOCK
               : NULL;
}

static uint16_t get_groups(const struct agent_call *call, uint32_t modifier, uint8_t *data)
{
    unsigned first;
    const struct subnet_ports *groups = group_block(call, modifier, &first);

    for (size_t i = 0; groups && i < GROUPS_IN_BLOCK; i++)
        store_be16(data + 2 * i, groups[i].words[first / 64] >> first % 64);
    return groups ? WIRE_MAD_OK : WIRE_MAD_BAD_VALUE;
}

/* No news, since each multicast packet looks at this table for itself. */
static uint16_t set_groups(struct agent_call *call, uint32_t modifier, const uint8_t *data)
{
    unsigned first;
    struct subnet_ports *groups = group_block(call, modifier, &first);

    for (size_t i = 0; groups && i < GROUPS_IN_BLOCK; i++) {
        uint64_t *word = &groups[i].words[first / 64];
        uint64_t mask = load_be16(data + 2 * i);

        *word = (*word & ~(0xffffULL << first % 64)) | mask << first % 64;
    }
    return groups ? WIRE_MAD_OK : WIRE_MAD_BAD_VALUE;
}

/* The internal manager outranks any other, so one that starts beside it stands by. */
static uint16_t get_manager(const struct agent_call *call, uint32_t modifier, uint8_t *data)
{
    struct wire_manager_info info = {.guid = agent_port(call, 0)->guids[0],
                                     .key = MANAGER_KEY,
                                     .priority = HIGHEST_PRIORITY,
                                     .state = MASTER};

    (void)modifier;
    if (call->subnet->has_external_manager)
        return WIRE_MAD_BAD_ATTRIBUTE;
    info.activity = ++call->subnet->manager_activity;
    wire_manager_info_encode(&info, data);
    return WIRE_MAD_OK;
}

static const struct attribute {
    uint16_t id;
    bool is_of_switch;
    uint16_t (*get)(const struct agent_call *call, uint32_t modifier, uint8_t *data);
    uint16_t (*set)(struct agent_call *call, uint32_t modifier, const uint8_t *data);
} attributes[] = {
    {WIRE_SMP_DESCRIPTION, false, get_description, NULL},
    {WIRE_SMP_NODE, false, get_node, NULL},
    {WIRE_SMP_SWITCH, true, get_switch, set_switch},
    {WIRE_SMP_GUIDS, false, get_guids, set_guids},
    {WIRE_SMP_PORT, false, port_info_get, port_info_set},
    {WIRE_SMP_PKEYS, false, get_pkeys, set_pkeys},
    {WIRE_SMP_LANE_MAP, false, get_lane_map, set_lane_map},
    {WIRE_SMP_ROUTES, true, get_routes, set_routes},
    {WIRE_SMP_MULTICAST_ROUTES, true, get_groups, set_groups},
    {WIRE_SMP_MANAGER, true, get_manager, NULL},
};

static const struct attribute *find_attribute(const struct agent_call *call, uint16_t id)
{
    for (size_t i = 0; i < ARRAY_SIZE(attributes); i++)
        if (attributes[i].id == id && !(attributes[i].is_of_switch && call->end))
            return &attributes[i];
    return NULL;
}

uint16_t subnet_agent_get(const struct agent_call *call, uint16_t attribute, uint32_t modifier,
                          uint8_t data[WIRE_SMP_DATA_SIZE])
{
    const struct attribute *found = find_attribute(call, attribute);

    return found ? found->get(call, modifier, data) : WIRE_MAD_BAD_ATTRIBUTE;
}

enum admission { ADMITTED, ADMITTED_WITHOUT_KEY, REFUSED };

/*
 * A refusal starts the lease. If the manager does not show its key before that ends, anybody may
 * read the key: section 14.2.4.
 */
static enum admission check_key(const struct agent_call *call, uint64_t key, bool is_set)
{
    struct subnet_port_notes *notes = &agent_port(call, 0)->notes;

    if (!notes->key || call->ignores_key)
        return ADMITTED;
    if (notes->lease_ends && call->now >= notes->lease_ends)
        notes->key_protection = notes->lease_ends = 0;
    if (key == notes->key) {
        notes->lease_ends = 0;
        return ADMITTED;
    }
    if (!is_set && notes->key_protection < NEEDS_KEY_TO_READ)
        return notes->key_protection == HIDES_KEY ? ADMITTED_WITHOUT_KEY : ADMITTED;
    notes->key_violations += notes->key_violations < UINT16_MAX;
    if (notes->lease_seconds && !notes->lease_ends)
        notes->lease_ends = call->now + notes->lease_seconds * SECOND;
    return REFUSED;
}

/* A Set is answered with what a Get would now give, even if it has failed. */
static uint16_t execute(struct agent_call *call, const struct wire_mad_header *request,
                        uint8_t *data)
{
    const struct attribute *attribute = find_attribute(call, request->attribute);
    bool is_set = request->method == WIRE_MAD_SET;

    if (request->class_version != WIRE_SMP_VERSION)
        return WIRE_MAD_BAD_VERSION;
    if (!is_set && request->method != WIRE_MAD_GET)
        return WIRE_MAD_BAD_METHOD;
    if (!attribute || (is_set && !attribute->set))
        return WIRE_MAD_BAD_ATTRIBUTE;

    uint16_t status = is_set ? attribute->set(call, request->modifier, data) : WIRE_MAD_OK;

    memset(data, 0, WIRE_SMP_DATA_SIZE);
    return attribute->get(call, request->modifier, data) ?: status;
}

bool subnet_agent_answer(struct agent_call *call, uint8_t mad[WIRE_MAD_SIZE])
{
    struct wire_mad_header request = wire_mad_header_decode(mad);
    enum admission admission =
        check_key(call, load_be64(mad + WIRE_SMP_KEY_AT), request.method == WIRE_MAD_SET);

    if (admission == REFUSED)
        return false;
    wire_mad_answer(mad, execute(call, &request, mad + WIRE_SMP_DATA_AT));
    if (admission == ADMITTED_WITHOUT_KEY && request.attribute == WIRE_SMP_PORT)
        store_be64(mad + WIRE_SMP_DATA_AT, 0);
    return true;
}
