/*
 * The administrator's multicast groups: section 15.2.5.17 of the specification.
 *
 * On a real host the kernel leaves a dead program's groups. Here each join names its process, and
 * lapses at the first request after that has died. A port is a member while any of its joins holds.
 */
#include "base/bytes.h"
#include "mad/administrator.h"
#include "wire/packet.h"

#define BIT(component) (1ULL << WIRE_MEMBER_##component)

enum {
    BROADCAST_GROUP = 0, /* which never ends */
    RECEIVES = WIRE_JOIN_FULL | WIRE_JOIN_LISTENER,
    SUSTAINS = WIRE_JOIN_FULL | WIRE_JOIN_FULL_SENDER,
};

#define joins_for_each(join, subnet)                                                               \
    for (struct subnet_join * (join) = (subnet)->groups.joins;                                     \
         (join) < (subnet)->groups.joins + MIN((subnet)->groups.joins_used, SUBNET_JOINS);         \
         (join)++)

static struct wire_member_record group_at(const struct subnet *subnet, unsigned index)
{
    return wire_member_record_decode(subnet->groups.records[index]);
}

/* A record starts with its MGID, which is zero while it is free. */
static int index_of(const struct subnet *subnet, const struct wire_gid *mgid)
{
    for (int index = 0; index < SUBNET_GROUPS; index++)
        if (memcmp(subnet->groups.records[index], mgid, sizeof(*mgid)) == 0)
            return index;
    return -ENOENT;
}

bool sa_find_group(const struct subnet *subnet, const struct wire_gid *mgid,
                   struct wire_member_record *group)
{
    int index = wire_gid_is_multicast(mgid) ? index_of(subnet, mgid) : -ENOENT;

    if (index >= 0)
        *group = group_at(subnet, index);
    return index >= 0;
}

/* Brings the switch's table in line with the joins, and ends a group that nobody sustains. */
static void settle(struct subnet *subnet, unsigned group)
{
    struct subnet_ports ports = {0};
    bool goes_on = group == BROADCAST_GROUP;

    joins_for_each (join, subnet)
        goes_on |= join->group == group && (join->state & SUSTAINS);
    joins_for_each (join, subnet) {
        if (join->group == group && !goes_on)
            join->state = 0;
        if (join->group == group && (join->state & RECEIVES))
            ports.words[join->port / 64] |= 1ULL << join->port % 64;
    }
    subnet->multicast[group] = ports;
    if (!goes_on)
        memset(subnet->groups.records[group], 0, WIRE_MEMBER_RECORD_SIZE);
}

static void forget_the_dead(const struct agent_call *call)
{
    struct subnet *subnet = call->subnet;
    bool is_sustained[SUBNET_GROUPS] = {[BROADCAST_GROUP] = true}, has_lost[SUBNET_GROUPS] = {0};
    uint64_t known_alive = call->life;

    joins_for_each (join, subnet) {
        unsigned group = join->group % SUBNET_GROUPS;

        if (!join->state)
            continue;
        if (join->life == call->life || join->life == known_alive ||
            call->is_alive(call, join->life)) {
            known_alive = join->life;
            is_sustained[group] |= join->state & SUSTAINS;
        } else {
            join->state = 0;
            has_lost[group] = true;
        }
    }
    /* A group may also have lost its members with their cables. */
    for (unsigned group = 0; group < SUBNET_GROUPS; group++)
        if (has_lost[group] || (!is_sustained[group] && *subnet->groups.records[group]))
            settle(subnet, group);
}

static bool is_same_member(const struct subnet_join *a, const struct subnet_join *b)
{
    return a->group == b->group && a->port == b->port && a->guid_index == b->guid_index;
}

static uint8_t state_of(struct subnet *subnet, const struct subnet_join *member)
{
    uint8_t state = 0;

    joins_for_each (join, subnet)
        state |= is_same_member(join, member) ? join->state : 0;
    return state;
}

static struct wire_member_record record_of(const struct subnet *subnet,
                                           const struct subnet_join *member, uint8_t state)
{
    struct wire_member_record record = group_at(subnet, member->group);

    record.port_gid = subnet_gid(subnet_end(subnet, MIN(member->port, SUBNET_PORTS)),
                                 member->guid_index % SUBNET_GUIDS);
    record.join_state = state;
    return record;
}

static void add(struct sa_request *request, const struct wire_member_record *record)
{
    uint8_t bytes[WIRE_MEMBER_RECORD_SIZE] = {0};

    wire_member_record_encode(record, bytes);
    sa_add(request, bytes);
}

static struct sa_wish mtu_wish(const struct wire_member_record *given)
{
    return (struct sa_wish){SA_MTU, WIRE_MEMBER_MTU, given->mtu_selector, given->mtu};
}

static struct sa_wish rate_wish(const struct wire_member_record *given)
{
    return (struct sa_wish){SA_RATE, WIRE_MEMBER_RATE, given->rate_selector, given->rate};
}

static struct sa_wish lifetime_wish(const struct wire_member_record *given)
{
    return (struct sa_wish){SA_LIFETIME, WIRE_MEMBER_LIFETIME, given->lifetime_selector,
                            given->lifetime};
}

static bool has_measures(const struct sa_request *request, const struct wire_member_record *given,
                         const struct wire_member_record *group)
{
    return sa_satisfies(request, mtu_wish(given), group->mtu) &&
           sa_satisfies(request, rate_wish(given), group->rate);
}

static void offer(struct sa_request *request, const struct wire_member_record *given,
                  const struct wire_member_record *record)
{
    uint64_t differs = !wire_gid_equal(&given->mgid, &record->mgid) * BIT(MGID) |
                       !wire_gid_equal(&given->port_gid, &record->port_gid) * BIT(PORT_GID) |
                       (given->qkey != record->qkey) * BIT(QKEY) |
                       (given->mlid != record->mlid) * BIT(MLID) |
                       (given->traffic_class != record->traffic_class) * BIT(TRAFFIC_CLASS) |
                       !wire_pkeys_match(given->pkey, record->pkey) * BIT(PKEY) |
                       (given->service_level != record->service_level) * BIT(SERVICE_LEVEL) |
                       (given->flow_label != record->flow_label) * BIT(FLOW_LABEL) |
                       (given->hop_limit != record->hop_limit) * BIT(HOP_LIMIT) |
                       (given->scope != record->scope) * BIT(SCOPE) |
                       (given->join_state != record->join_state) * BIT(JOIN_STATE);

    if (!(differs & request->components) && has_measures(request, given, record) &&
        sa_satisfies(request, lifetime_wish(given), record->lifetime))
        add(request, record);
}

/* Returns whether the group has any. */
static bool offer_members(struct sa_request *request, const struct wire_member_record *given,
                          unsigned group)
{
    struct subnet *subnet = request->call->subnet;
    uint8_t offered[UINT8_MAX + 1] = {0}; /* by port, a bit for each GUID */
    bool has_any = false;

    joins_for_each (join, subnet) {
        unsigned bit = 1U << join->guid_index % SUBNET_GUIDS;

        if (!join->state || join->group != group || (offered[join->port] & bit))
            continue;

        struct wire_member_record record = record_of(subnet, join, state_of(subnet, join));

        offered[join->port] |= bit;
        has_any = true;
        offer(request, given, &record);
    }
    return has_any;
}

/* A request sees the members only if it is trusted, or names one. */
uint16_t sa_list_members(struct sa_request *request)
{
    struct wire_member_record given = wire_member_record_decode(request->given);
    bool sees_members = request->is_trusted || sa_gives(request, WIRE_MEMBER_PORT_GID);

    forget_the_dead(request->call);
    for (unsigned index = 0; index < SUBNET_GROUPS; index++) {
        struct wire_member_record group = group_at(request->call->subnet, index);

        if (group.mlid && !(sees_members && offer_members(request, &given, index)))
            offer(request, &given, &group);
    }
    return WIRE_MAD_OK;
}

/* Finds the port that a join or a leave is for. */
static uint16_t identify(const struct sa_request *request, const struct wire_member_record *given,
                         struct subnet_join *member)
{
    const uint64_t needed = BIT(MGID) | BIT(PORT_GID) | BIT(JOIN_STATE);
    const struct subnet *subnet = request->call->subnet;
    int end = subnet_port_with_gid(subnet, &given->port_gid);

    if (needed & ~request->components)
        return WIRE_SA_TOO_FEW_COMPONENTS;
    if (end < 0 || !given->join_state)
        return WIRE_SA_BAD_REQUEST;
    *member = (struct subnet_join){
        .life = request->call->life,
        .port = end,
        .guid_index = subnet_find_gid(subnet_end(subnet, end), &given->port_gid),
    };
    forget_the_dead(request->call);
    return WIRE_MAD_OK;
}

/* With the signature of an MGID that an administrator has made up. */
static struct wire_gid invent_mgid(struct subnet *subnet, uint8_t scope)
{
    struct wire_gid mgid = {{0xff, 0x10 | scope, 0xa0, 0x1b}};

    store_be64(mgid.bytes + 4, subnet_end(subnet, 0)->gid_prefix);
    do
        store_be32(mgid.bytes + 12, ++subnet->groups.names_given);
    while (index_of(subnet, &mgid) >= 0);
    return mgid;
}

/* Fills in a new group's record, but does not store it. */
static uint16_t plan_group(struct sa_request *request, const struct wire_member_record *given,
                           const struct subnet_port *port, struct wire_member_record *group)
{
    const uint64_t needed =
        BIT(QKEY) | BIT(PKEY) | BIT(SERVICE_LEVEL) | BIT(FLOW_LABEL) | BIT(TRAFFIC_CLASS);
    struct subnet *subnet = request->call->subnet;
    bool is_unnamed = wire_gid_is_zero(&given->mgid);
    int index = index_of(subnet, &(struct wire_gid){0});
    int mtu = sa_choose(request, mtu_wish(given), wire_mtu_code(port->mtu));
    int rate = sa_choose(request, rate_wish(given), WIRE_RATE_100_GBPS);
    int lifetime = sa_choose(request, lifetime_wish(given), SUBNET_PACKET_LIFETIME);

    if (!(given->join_state & SUSTAINS))
        return WIRE_SA_BAD_REQUEST;
    if (needed & ~request->components)
        return WIRE_SA_TOO_FEW_COMPONENTS;
    if ((!is_unnamed && !wire_gid_is_multicast(&given->mgid)) || mtu < 0 || rate < 0 ||
        lifetime < 0)
        return WIRE_SA_BAD_REQUEST;
    if (index < 0)
        return WIRE_SA_NO_RESOURCES;
    *group = *given;
    if (is_unnamed)
        group->mgid = invent_mgid(
            subnet, sa_gives(request, WIRE_MEMBER_SCOPE) ? given->scope : WIRE_LINK_LOCAL_SCOPE);
    group->port_gid = (struct wire_gid){0};
    group->join_state = group->is_proxy = 0;
    group->mlid = WIRE_FIRST_MLID + index;
    group->pkey |= WIRE_FULL_MEMBER;
    group->scope = group->mgid.bytes[1] & 0xf;
    group->hop_limit = sa_gives(request, WIRE_MEMBER_HOP_LIMIT) ? given->hop_limit : 0;
    group->mtu_selector = group->rate_selector = group->lifetime_selector = WIRE_SA_EXACTLY;
    group->mtu = mtu;
    group->rate = rate;
    group->lifetime = lifetime;
    return WIRE_MAD_OK;
}

/* The entry that this process has for the member, or else a free one, or NULL. */
static struct subnet_join *entry_for(struct subnet *subnet, const struct subnet_join *member)
{
    struct subnet_join *vacant = NULL;

    joins_for_each (join, subnet) {
        if (!join->state)
            vacant = join;
        else if (is_same_member(join, member) && join->life == member->life)
            return join;
    }
    if (!vacant && subnet->groups.joins_used < SUBNET_JOINS)
        vacant = &subnet->groups.joins[subnet->groups.joins_used++];
    if (vacant)
        *vacant = *member;
    return vacant;
}

uint16_t sa_join(struct sa_request *request)
{
    struct wire_member_record given = wire_member_record_decode(request->given), group;
    struct subnet *subnet = request->call->subnet;
    struct subnet_join member, *entry;
    uint16_t status = identify(request, &given, &member);

    if (status)
        return status;

    const struct subnet_port *port = subnet_end(subnet, member.port);

    if (!sa_find_group(subnet, &given.mgid, &group) &&
        (status = plan_group(request, &given, port, &group)))
        return status;
    if (!has_measures(request, &given, &group) || group.mtu > wire_mtu_code(port->mtu) ||
        subnet_match_pkey(port, group.pkey) < 0)
        return WIRE_SA_BAD_REQUEST;
    member.group = group.mlid % SUBNET_GROUPS;
    if (!(entry = entry_for(subnet, &member)))
        return WIRE_SA_NO_RESOURCES;
    wire_member_record_encode(&group, subnet->groups.records[member.group]);
    entry->state |= given.join_state;
    settle(subnet, member.group);
    group = record_of(subnet, &member, state_of(subnet, &member));
    add(request, &group);
    return WIRE_MAD_OK;
}

/* The port leaves, whichever of its processes have joined. The answer shows what it has left. */
uint16_t sa_leave(struct sa_request *request)
{
    struct wire_member_record given = wire_member_record_decode(request->given), group;
    struct subnet *subnet = request->call->subnet;
    struct subnet_join member;
    uint16_t status = identify(request, &given, &member);

    if (status || !sa_find_group(subnet, &given.mgid, &group))
        return status ?: WIRE_SA_BAD_REQUEST;
    member.group = group.mlid % SUBNET_GROUPS;
    if (given.join_state & ~state_of(subnet, &member))
        return WIRE_SA_BAD_REQUEST;
    group = record_of(subnet, &member, given.join_state);
    add(request, &group);
    joins_for_each (join, subnet)
        if (is_same_member(join, &member))
            join->state &= ~given.join_state;
    settle(subnet, member.group);
    return WIRE_MAD_OK;
}
