/* The administrator's PathRecords: section 15.2.5.16 of the specification. */
#include "mad/administrator.h"
#include "wire/packet.h"

/* One side of the paths that are asked for. What is not given is NULL or 0. */
struct side {
    const struct wire_gid *gid;
    uint16_t lid;
};

static struct side side_of(const struct sa_request *request, unsigned gid_component,
                           const struct wire_gid *gid, unsigned lid_component, uint16_t lid)
{
    return (struct side){sa_gives(request, gid_component) ? gid : NULL,
                         sa_gives(request, lid_component) ? lid : 0};
}

static bool is_on(const struct subnet *subnet, struct side side, unsigned end)
{
    const struct subnet_port *port = subnet_end(subnet, end);

    return sa_knows_end(subnet, end) && (!side.gid || subnet_find_gid(port, side.gid) >= 0) &&
           (!side.lid || subnet_port_has_lid(port, side.lid));
}

/* The first of the source's P_Keys that the target takes, in the partition if one is given; or 0.
 */
static uint16_t shared_pkey(const struct subnet_port *source, const struct subnet_port *target,
                            const uint16_t *given)
{
    for (unsigned i = 0; i < SUBNET_PKEYS; i++) {
        uint16_t pkey = source->pkeys[i];

        if (pkey && (!given || wire_pkeys_match(pkey, *given | WIRE_FULL_MEMBER)) &&
            subnet_match_pkey(target, pkey) >= 0)
            return given ? *given : pkey;
    }
    return 0;
}

/* What is the same on every path: the request's own choices, where it makes any. */
static struct wire_path_record start_record(const struct sa_request *request,
                                            const struct wire_path_record *given)
{
    return (struct wire_path_record){
        .service = sa_gives(request, WIRE_PATH_SERVICE_LOW) ? given->service : 0,
        .flow_label = sa_gives(request, WIRE_PATH_FLOW_LABEL) ? given->flow_label : 0,
        .traffic_class = sa_gives(request, WIRE_PATH_TRAFFIC_CLASS) ? given->traffic_class : 0,
        .service_level = sa_gives(request, WIRE_PATH_SERVICE_LEVEL) ? given->service_level : 0,
        .is_reversible = true,
        .mtu_selector = WIRE_SA_EXACTLY,
        .rate_selector = WIRE_SA_EXACTLY,
        .lifetime_selector = WIRE_SA_EXACTLY,
    };
}

/* Returns false if the request asks for more than the links give. */
static bool choose_measures(const struct sa_request *request, const struct wire_path_record *given,
                            uint16_t link_mtu, struct wire_path_record *record)
{
    int mtu =
        sa_choose(request, (struct sa_wish){SA_MTU, WIRE_PATH_MTU, given->mtu_selector, given->mtu},
                  wire_mtu_code(link_mtu));
    int rate = sa_choose(
        request, (struct sa_wish){SA_RATE, WIRE_PATH_RATE, given->rate_selector, given->rate},
        WIRE_RATE_100_GBPS);
    int lifetime = sa_choose(request,
                             (struct sa_wish){SA_LIFETIME, WIRE_PATH_LIFETIME,
                                              given->lifetime_selector, given->lifetime},
                             SUBNET_PACKET_LIFETIME);

    record->mtu = mtu;
    record->rate = rate;
    record->lifetime = lifetime;
    return mtu >= 0 && rate >= 0 && lifetime >= 0;
}

static void add(struct sa_request *request, const struct wire_path_record *record)
{
    uint8_t bytes[WIRE_PATH_RECORD_SIZE] = {0};

    wire_path_record_encode(record, bytes);
    sa_add(request, bytes);
}

static unsigned lid_count(const struct subnet_port *port, struct side side)
{
    return side.lid ? 1 : subnet_path_bits_mask(port) + 1;
}

/* With an LMC there is a path for each LID of the port that has more. */
static void add_paths(struct sa_request *request, const struct wire_path_record *given,
                      const struct subnet_port *ports[2], const struct side sides[2])
{
    struct wire_path_record record = start_record(request, given);
    unsigned sources = lid_count(ports[0], sides[0]), targets = lid_count(ports[1], sides[1]);
    unsigned count = request->header.method == WIRE_MAD_GET ? 1 : MAX(sources, targets);

    if (sa_gives(request, WIRE_PATH_COUNT) && given->count)
        count = MIN(count, given->count);
    record.sgid = sides[0].gid ? *sides[0].gid : subnet_gid(ports[0], 0);
    record.dgid = sides[1].gid ? *sides[1].gid : subnet_gid(ports[1], 0);
    record.pkey =
        shared_pkey(ports[0], ports[1], sa_gives(request, WIRE_PATH_PKEY) ? &given->pkey : NULL);
    if (!record.pkey ||
        !choose_measures(request, given, MIN(ports[0]->mtu, ports[1]->mtu), &record))
        return;
    for (unsigned i = 0; i < count; i++) {
        record.slid = sides[0].lid ?: ports[0]->lid + i % sources;
        record.dlid = sides[1].lid ?: ports[1]->lid + i % targets;
        add(request, &record);
    }
}

static uint16_t add_path_to_group(struct sa_request *request, const struct wire_path_record *given)
{
    struct wire_path_record record = start_record(request, given);
    const struct subnet_port *source = subnet_end(request->call->subnet, request->call->requester);
    struct wire_member_record group;

    if (!sa_find_group(request->call->subnet, &given->dgid, &group))
        return WIRE_SA_BAD_GID;
    record.sgid = subnet_gid(source, 0);
    record.slid = source->lid;
    record.dgid = group.mgid;
    record.dlid = group.mlid;
    record.pkey = group.pkey;
    record.flow_label = group.flow_label;
    record.hop_limit = group.hop_limit;
    record.traffic_class = group.traffic_class;
    record.service_level = group.service_level;
    record.mtu = group.mtu;
    record.rate = group.rate;
    record.lifetime = group.lifetime;
    add(request, &record);
    return WIRE_MAD_OK;
}

uint16_t sa_list_paths(struct sa_request *request)
{
    const struct subnet *subnet = request->call->subnet;
    struct wire_path_record given = wire_path_record_decode(request->given);
    struct side sides[2] = {
        side_of(request, WIRE_PATH_SGID, &given.sgid, WIRE_PATH_SLID, given.slid),
        side_of(request, WIRE_PATH_DGID, &given.dgid, WIRE_PATH_DLID, given.dlid),
    };

    if (sides[1].gid && wire_gid_is_multicast(sides[1].gid))
        return add_path_to_group(request, &given);
    for (unsigned i = 0; i < ARRAY_SIZE(sides); i++)
        if (sides[i].gid && subnet_port_with_gid(subnet, sides[i].gid) < 0)
            return WIRE_SA_BAD_GID;
    if ((sa_gives(request, WIRE_PATH_SLID) && !given.slid) ||
        (sa_gives(request, WIRE_PATH_DLID) && !given.dlid))
        return WIRE_MAD_OK;
    for (unsigned from = 0; from <= SUBNET_PORTS; from++) {
        for (unsigned to = 0; is_on(subnet, sides[0], from) && to <= SUBNET_PORTS; to++) {
            const struct subnet_port *ports[2] = {subnet_end(subnet, from), subnet_end(subnet, to)};

            if (is_on(subnet, sides[1], to))
                add_paths(request, &given, ports, sides);
        }
    }
    return WIRE_MAD_OK;
}
