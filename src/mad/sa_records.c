/* The administrator's records that are an agent's attribute, after a few bytes that say whose. */
#include "base/bytes.h"
#include "mad/administrator.h"

enum {
    LID_COMPONENT = 0,
    CAPABILITY_COMPONENT = 7,
    NODE_INFO_SIZE = 40,
    PORT_INFO_AT = 4,
    ADAPTER_PORT = 1,
};

#define WANTS_ANY_WITH_CAPABILITIES (1U << 31) /* in the modifier */

/* A record in the making, of one end. */
struct draft {
    struct sa_request *request;
    struct agent_call call;
    uint8_t bytes[SA_MAX_RECORD_SIZE];
};

static bool fill(struct draft *draft, size_t at, uint16_t attribute, uint32_t modifier)
{
    memset(draft->bytes + at, 0, WIRE_SMP_DATA_SIZE);
    return subnet_agent_get(&draft->call, attribute, modifier, draft->bytes + at) == WIRE_MAD_OK;
}

static void offer(struct draft *draft, size_t at, uint16_t attribute, uint32_t modifier)
{
    if (fill(draft, at, attribute, modifier))
        sa_offer(draft->request, draft->bytes);
}

/* Every record starts with a LID. Any of a port's LIDs finds it. */
static uint16_t for_each_end(struct sa_request *request, void (*describe)(struct draft *draft))
{
    const struct subnet *subnet = request->call->subnet;
    uint16_t wanted = load_be16(request->given);

    for (unsigned end = 0; end <= SUBNET_PORTS; end++) {
        const struct subnet_port *port = subnet_end(subnet, end);
        struct draft draft = {.request = request, .call = *request->call};

        if (!sa_knows_end(subnet, end) ||
            (sa_gives(request, LID_COMPONENT) && !subnet_port_has_lid(port, wanted)))
            continue;
        draft.call.end = end;
        draft.call.entry = end ? ADAPTER_PORT : 0;
        store_be16(draft.bytes, sa_gives(request, LID_COMPONENT) ? wanted : port->lid);
        describe(&draft);
    }
    return WIRE_MAD_OK;
}

static unsigned first_port(const struct draft *draft)
{
    return draft->call.entry;
}

static unsigned last_port(const struct draft *draft)
{
    return draft->call.end ? ADAPTER_PORT : SUBNET_PORTS;
}

static void describe_node(struct draft *draft)
{
    fill(draft, 4, WIRE_SMP_NODE, 0);
    offer(draft, 4 + NODE_INFO_SIZE, WIRE_SMP_DESCRIPTION, 0);
}

static void describe_ports(struct draft *draft)
{
    struct sa_request *request = draft->request;
    uint64_t components = request->components;
    uint32_t needed = 0;

    if (sa_gives(request, CAPABILITY_COMPONENT) &&
        (request->header.modifier & WANTS_ANY_WITH_CAPABILITIES)) {
        needed = wire_port_info_decode(request->given + PORT_INFO_AT).capabilities;
        request->components &= ~(1ULL << CAPABILITY_COMPONENT);
    }
    for (unsigned port = first_port(draft); port <= last_port(draft); port++) {
        if (needed & ~agent_port(&draft->call, port)->capabilities)
            continue;
        draft->bytes[2] = port;
        fill(draft, PORT_INFO_AT, WIRE_SMP_PORT, port);
        if (!request->is_trusted)
            store_be64(draft->bytes + PORT_INFO_AT, 0); /* the M_Key */
        sa_offer(request, draft->bytes);
    }
    request->components = components;
}

static bool has_link(const struct draft *draft, unsigned port)
{
    return subnet_end_is_up(draft->call.subnet, draft->call.end ?: port);
}

static void describe_lane_maps(struct draft *draft)
{
    for (unsigned in = 0; in <= (draft->call.end ? 0 : SUBNET_PORTS); in++) {
        for (unsigned out = 1; out <= last_port(draft); out++) {
            draft->bytes[2] = in;
            draft->bytes[3] = draft->call.end ? 0 : out;
            if (has_link(draft, in) && has_link(draft, out))
                offer(draft, 8, WIRE_SMP_LANE_MAP, in << 8 | out);
        }
    }
}

static void describe_switch(struct draft *draft)
{
    offer(draft, 4, WIRE_SMP_SWITCH, 0);
}

static void describe_routes(struct draft *draft)
{
    for (unsigned block = 0; block <= draft->call.subnet->top_lid / 64U; block++) {
        store_be16(draft->bytes + 2, block);
        offer(draft, 8, WIRE_SMP_ROUTES, block);
    }
}

/* Only the parts of the table that have a port in them. */
static void describe_multicast_routes(struct draft *draft)
{
    static const uint8_t empty[WIRE_SMP_DATA_SIZE];

    for (unsigned block = 0; !draft->call.end && block < SUBNET_GROUPS / 32; block++) {
        for (unsigned position = 0; position <= SUBNET_PORTS / 16; position++) {
            store_be16(draft->bytes + 2, position << 12 | block);
            fill(draft, 8, WIRE_SMP_MULTICAST_ROUTES, position << 28 | block);
            if (memcmp(draft->bytes + 8, empty, sizeof(empty)) != 0)
                sa_offer(draft->request, draft->bytes);
        }
    }
}

static void describe_manager(struct draft *draft)
{
    offer(draft, 4, WIRE_SMP_MANAGER, 0);
}

static void describe_links(struct draft *draft)
{
    const struct subnet *subnet = draft->call.subnet;
    unsigned end = draft->call.end;

    for (unsigned port = 1; port <= last_port(draft); port++) {
        draft->bytes[2] = port;
        draft->bytes[3] = end ?: ADAPTER_PORT;
        store_be16(draft->bytes + 4, subnet_end(subnet, end ? 0 : port)->lid);
        if (has_link(draft, port))
            sa_offer(draft->request, draft->bytes);
    }
}

static void describe_guids(struct draft *draft)
{
    offer(draft, 8, WIRE_SMP_GUIDS, 0);
}

static void describe_pkeys(struct draft *draft)
{
    for (unsigned block = 0; block < SUBNET_PKEYS / 32; block++) {
        store_be16(draft->bytes + 2, block);
        draft->bytes[4] = first_port(draft);
        offer(draft, 8, WIRE_SMP_PKEYS, block);
    }
}

#define WIDTHS(...) ((const uint16_t[]){__VA_ARGS__, 0})

static uint16_t list(struct sa_request *request);

static const struct plain_kind {
    struct sa_kind kind;
    void (*describe)(struct draft *draft);
} kinds[] = {
    {{WIRE_SA_NODE, 108, WIDTHS(16, 16, 8, 8, 8, 8, 64, 64, 64, 16, 16, 32, 8, 24, 512), list},
     describe_node},
    {{WIRE_SA_PORT, 68,
      WIDTHS(16, 8, 8, 64, 64, 16, 16, 32, 16, 16, 8, 8, 8, 8, 4, 4, 4, 4, 2, 3, 3, 4, 4, 4, 4, 4,
             4, 8, 8, 8, 4, 4, 3, 5, 4, 1, 1, 1, 1, 16, 16, 16, 8, 1, 2, 5, 3, 5, 4, 4, 16, 8, 24,
             16, 4, 4, 3, 5),
      list},
     describe_ports},
    {{WIRE_SA_LANE_MAP, 16, WIDTHS(16, 8, 8), list}, describe_lane_maps},
    {{WIRE_SA_SWITCH, 24, WIDTHS(16), list}, describe_switch},
    {{WIRE_SA_ROUTES, 72, WIDTHS(16, 16), list}, describe_routes},
    {{WIRE_SA_MULTICAST_ROUTES, 72, WIDTHS(16, 4, 3, 9), list}, describe_multicast_routes},
    {{WIRE_SA_MANAGER, 25, WIDTHS(16, 16, 64, 64, 32, 4, 4), list}, describe_manager},
    {{WIRE_SA_LINK, 6, WIDTHS(16, 8, 8, 16), list}, describe_links},
    {{WIRE_SA_GUIDS, 72, WIDTHS(16, 8, 8, 32, 64, 64, 64, 64, 64, 64, 64, 64), list},
     describe_guids},
    {{WIRE_SA_PKEYS, 72, WIDTHS(16, 16, 8), list}, describe_pkeys},
    /* One lane needs no arbitration, and nobody can register a service or subscribe to traps. */
    {{WIRE_SA_ARBITRATION, 72, NULL, NULL}, NULL},
    {{WIRE_SA_SERVICE, 176, NULL, NULL}, NULL},
    {{WIRE_SA_SUBSCRIPTION, 60, NULL, NULL}, NULL},
};

static uint16_t list(struct sa_request *request)
{
    return for_each_end(request, container_of(request->kind, struct plain_kind, kind)->describe);
}

const struct sa_kind *sa_plain_kind(uint16_t attribute)
{
    for (size_t i = 0; i < ARRAY_SIZE(kinds); i++)
        if (kinds[i].kind.attribute == attribute)
            return &kinds[i].kind;
    return NULL;
}
