/* PortInfo, the attribute by which a manager gives a port its addresses and its state. */
#include "mad/agents.h"
#include "wire/packet.h"

/* A link runs at 4X EDR only. So a manager may enable others too, but not in its place. */
enum {
    WIDTH = 2,
    WIDTHS = 3,
    ALL_WIDTHS = 0xff,
    SPEED = 4,
    SPEEDS = 7,
    ALL_SPEEDS = 0xf,
    EXTENDED_SPEED = 2,
    EXTENDED_SPEEDS = 3,
    ALL_EXTENDED_SPEEDS = 0x1f,
    ONE_LANE = 1,
};

/* The top bit only says that the manager knows of extended speeds. */
static uint32_t number_in(uint32_t modifier)
{
    return modifier & INT32_MAX;
}

static bool has_addresses(const struct agent_call *call, uint32_t number)
{
    return call->end || !number;
}

static void describe_addresses(const struct agent_call *call, const struct subnet_port *port,
                               struct wire_port_info *info)
{
    uint64_t tallies[PORT_TALLIES];

    tallies_read(call, 0, tallies);
    info->key = port->notes.key;
    info->key_protection = port->notes.key_protection;
    info->lease_seconds = port->notes.lease_seconds;
    info->key_violations = port->notes.key_violations;
    info->gid_prefix = port->gid_prefix;
    info->lid = port->lid;
    info->lmc = port->lmc;
    info->manager_lid = port->manager_lid;
    info->manager_service_level = port->manager_service_level;
    info->capabilities = port->capabilities;
    info->pkey_violations = MIN(tallies[TALLY_PKEY_VIOLATIONS], UINT16_MAX);
    info->qkey_violations = MIN(tallies[TALLY_QKEY_VIOLATIONS], UINT16_MAX);
    info->guid_count = SUBNET_GUIDS;
    info->subnet_timeout = port->subnet_timeout;
    info->response_time = WIRE_RESPONSE_TIME;
}

uint16_t port_info_get(const struct agent_call *call, uint32_t modifier, uint8_t *data)
{
    uint32_t number = number_in(modifier);
    const struct subnet_port *port = agent_port(call, number);

    if (!port)
        return WIRE_MAD_BAD_VALUE;

    const struct subnet_port_notes *notes = &port->notes;
    struct wire_port_info info = {
        .local_port = call->entry,
        .state = port->state,
        .physical_state = subnet_physical_state(&call->subnet->links[call->end ?: number], port),
        .down_state = notes->down_state ?: PHYSICAL_POLLING,
        .widths_enabled = notes->widths ?: WIDTHS,
        .widths_supported = WIDTHS,
        .width = WIDTH,
        .speeds_enabled = notes->speeds ?: SPEEDS,
        .speeds_supported = SPEEDS,
        .speed = SPEED,
        .extended_speeds_enabled = notes->extended_speeds ?: EXTENDED_SPEEDS,
        .extended_speeds_supported = EXTENDED_SPEEDS,
        .extended_speed = EXTENDED_SPEED,
        .mtu = wire_mtu_code(port->mtu),
        .largest_mtu = wire_mtu_code(WIRE_MAX_MTU),
        .lanes = ONE_LANE,
        .most_lanes = ONE_LANE,
        .high_limit = notes->high_limit,
        .stall_count = notes->stall_count,
        .queue_lifetime = notes->queue_lifetime,
        .error_thresholds = notes->error_thresholds,
    };

    if (has_addresses(call, number))
        describe_addresses(call, port, &info);
    wire_port_info_encode(&info, data);
    return WIRE_MAD_OK;
}

/* A zero asks for no change. */
static bool may_enable(uint8_t wanted, uint8_t active, uint8_t supported, uint8_t all)
{
    return !wanted || wanted == all || ((wanted & active) && !(wanted & ~supported));
}

/* A manager can take a port down, or one step up from INIT. Only the link takes it to INIT. */
static bool may_enter(const struct subnet_port *port, uint8_t state)
{
    return state <= PORT_DOWN || state == port->state ||
           (state >= PORT_ARMED && state <= PORT_ACTIVE && state == port->state + 1);
}

static bool is_valid_for_link(const struct subnet_port *port, const struct wire_port_info *info)
{
    return may_enter(port, info->state) &&
           (!info->physical_state || info->physical_state == PHYSICAL_POLLING ||
            info->physical_state == PHYSICAL_DISABLED) &&
           info->down_state <= PHYSICAL_POLLING &&
           may_enable(info->widths_enabled, WIDTH, WIDTHS, ALL_WIDTHS) &&
           may_enable(info->speeds_enabled, SPEED, SPEEDS, ALL_SPEEDS) &&
           may_enable(info->extended_speeds_enabled, EXTENDED_SPEED, EXTENDED_SPEEDS,
                      ALL_EXTENDED_SPEEDS) &&
           info->mtu && info->mtu <= wire_mtu_code(WIRE_MAX_MTU) && info->lanes <= ONE_LANE;
}

static void set_addresses(struct agent_call *call, struct subnet_port *port,
                          const struct wire_port_info *info)
{
    uint8_t lmc = call->end ? info->lmc : 0;

    call->has_news |= port->gid_prefix != info->gid_prefix || port->lid != info->lid ||
                      port->lmc != lmc || port->manager_lid != info->manager_lid ||
                      port->manager_service_level != info->manager_service_level ||
                      info->reregister;
    port->gid_prefix = info->gid_prefix;
    port->lid = info->lid;
    port->lmc = lmc;
    port->manager_lid = info->manager_lid;
    port->manager_service_level = info->manager_service_level;
    port->subnet_timeout = info->subnet_timeout;
    port->reregistrations += info->reregister;
    port->notes.key = info->key;
    port->notes.key_protection = info->key_protection;
    port->notes.lease_seconds = info->lease_seconds;
    if (!info->key_violations)
        port->notes.key_violations = 0;
    tallies_reset(call, 0,
                  !info->pkey_violations << TALLY_PKEY_VIOLATIONS | !info->qkey_violations
                                                                        << TALLY_QKEY_VIOLATIONS);
}

static void set_link(struct agent_call *call, struct subnet_port *port, unsigned link,
                     const struct wire_port_info *info)
{
    struct subnet_port_notes *notes = &port->notes;
    uint16_t mtu = 128 << info->mtu;

    notes->widths = info->widths_enabled & WIDTHS ?: notes->widths;
    notes->speeds = info->speeds_enabled & SPEEDS ?: notes->speeds;
    notes->extended_speeds =
        info->extended_speeds_enabled & EXTENDED_SPEEDS ?: notes->extended_speeds;
    notes->down_state = info->down_state ?: notes->down_state;
    notes->high_limit = info->high_limit;
    notes->stall_count = info->stall_count;
    notes->queue_lifetime = info->queue_lifetime;
    notes->error_thresholds = info->error_thresholds;
    call->has_news |= port->mtu != mtu || info->state || info->physical_state;
    port->mtu = mtu;
    if (info->physical_state)
        port->is_disabled = info->physical_state == PHYSICAL_DISABLED;
    if (info->physical_state || info->state == PORT_DOWN)
        subnet_retrain(call->subnet, link);
    else if (info->state)
        port->state = info->state;
}

/* The switch's port 0 has no link, and ignores what concerns one. */
uint16_t port_info_set(struct agent_call *call, uint32_t modifier, const uint8_t *data)
{
    struct wire_port_info info = wire_port_info_decode(data);
    uint32_t number = number_in(modifier);
    struct subnet_port *port = agent_port(call, number);
    unsigned link = call->end ?: number;

    if (!port || (link && !is_valid_for_link(port, &info)) ||
        (has_addresses(call, number) &&
         (info.lid >= WIRE_FIRST_MLID || info.manager_lid >= WIRE_FIRST_MLID)))
        return WIRE_MAD_BAD_VALUE;
    if (has_addresses(call, number))
        set_addresses(call, port, &info);
    if (link)
        set_link(call, port, link, &info);
    return WIRE_MAD_OK;
}
