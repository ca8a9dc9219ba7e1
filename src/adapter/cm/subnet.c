#include "adapter/cm/subnet.h"

#include "adapter/cm/service.h"
#include "base/bytes.h"
#include "fabric/roster.h"
#include "mad/sa_client.h"

#include <stdlib.h>

/* A manager that has just started answers only once it has swept the subnet. */
#define JOIN_PATIENCE (10 * SECOND)

#define PATH(component)   (1ULL << WIRE_PATH_##component)
#define MEMBER(component) (1ULL << WIRE_MEMBER_##component)

struct cm_path_query {
    struct sa_query query;
    struct cm_id *id;
};

/* A group's standing with the administrator. */
struct cm_membership {
    struct sa_query query;
    struct cm_group *group;
    struct wire_member_record record;
    struct list node;
    int place;            /* in the roster */
    unsigned forgettings; /* of its port, when it last joined */
};

static struct sa_client client;
static struct shard_service service;
static struct list memberships = {&memberships, &memberships};

static void ask(struct sa_query *query)
{
    sa_ask(&client, query);
    shard_deadline_changed(cm_service_shard());
}

static void explain(const struct sa_query *query, const char *what, const struct wire_gid *gid)
{
    char text[WIRE_GID_TEXT_SIZE];

    wire_gid_format(gid, text);
    if (query->status)
        log_error("no %s %s: the subnet's administrator refuses with status %#x; is the port "
                  "there active, and in a partition with ours?",
                  what, text, query->status);
    else if (port_state(query->port) != PORT_ACTIVE)
        log_error("no %s %s: our port is not active; with --sm external, start opensm", what, text);
    else
        log_error("no %s %s: the subnet's administrator at LID %u does not answer", what, text,
                  port_record(query->port)->manager_lid);
}

void cm_subnet_take_path(struct cm_id *id, const struct wire_path_record *record)
{
    const struct port *port = &id->device->port;
    struct wire_path *path = &id->path;

    path->remote = record->dgid;
    path->remote_lid = record->dlid;
    path->path_bits = record->slid & subnet_path_bits_mask(port_record(port));
    path->pkey = port_record(port)->pkeys[cm_pkey_index(port, record->pkey)];
    path->rate = record->rate;
    path->service_level = record->service_level;
    path->flow_label = record->flow_label;
    path->traffic_class = record->traffic_class;
    path->hop_limit = record->hop_limit;
    path->has_grh = record->hop_limit > 1; /* as in Linux's ib_init_ah_attr_from_path() */
    port_start_path(port, path->gid_index, path);
    id->mtu = 128 << MIN(MAX(record->mtu, 1), 5);
    id->packet_lifetime = MIN(record->lifetime, 30);
    id->state = CM_ID_HAS_ROUTE;
    cm_id_notify(id, CM_ROUTE_RESOLVED, 0);
}

static void take_path(struct sa_query *query, const uint8_t *bytes, int error)
{
    struct cm_id *id = container_of(query, struct cm_path_query, query)->id;

    if (bytes) {
        struct wire_path_record record = wire_path_record_decode(bytes);

        cm_subnet_take_path(id, &record);
    } else {
        explain(query, "path to", &id->path.remote);
        cm_id_notify(id, CM_ROUTE_ERROR, error);
    }
    cm_subnet_cancel(id);
}

/*
 * Linux asks within the partition of the IPoIB interface that has the source address. There is no
 * such interface here, so for an IP address any partition that both ports are in will do.
 */
int cm_subnet_resolve(struct cm_id *id, uint64_t patience)
{
    struct wire_path_record record = {.service = cm_id_remote_service(id),
                                      .dgid = id->path.remote,
                                      .sgid = id->path.local,
                                      .pkey = id->remote.pkey | WIRE_FULL_MEMBER,
                                      .is_reversible = true,
                                      .count = 1};

    if (!(id->query = malloc(sizeof(*id->query))))
        return -ENOMEM;
    id->query->id = id;
    id->query->query = (struct sa_query){
        .port = &id->device->port,
        .method = WIRE_MAD_GET,
        .attribute = WIRE_SA_PATH,
        .components = PATH(SERVICE_HIGH) | PATH(SERVICE_LOW) | PATH(DGID) | PATH(SGID) |
                      PATH(REVERSIBLE) | PATH(COUNT) | (id->remote.pkey ? PATH(PKEY) : 0),
        .patience = patience,
        .done = take_path,
    };
    wire_path_record_encode(&record, id->query->query.record);
    ask(&id->query->query);
    return 0;
}

void cm_subnet_cancel(struct cm_id *id)
{
    if (id->query)
        sa_cancel(&id->query->query);
    free(id->query);
    id->query = NULL;
}

/* The first partition that the port is a full member of, or else its first. */
static uint16_t partition_for_groups(const struct port *port)
{
    const uint16_t *pkeys = port_record(port)->pkeys;

    for (unsigned index = 0; index < SUBNET_PKEYS; index++)
        if (pkeys[index] > WIRE_FULL_MEMBER)
            return pkeys[index];
    return pkeys[0] | WIRE_FULL_MEMBER;
}

/* IPoIB's mapping (RFC 4391, section 4), with the signature of Linux's cma_set_mgid(). */
static struct wire_gid mgid_for(const struct cm_id *id, const struct cm_address *address,
                                uint16_t pkey)
{
    enum { SIGNATURE_AT = 2, IPV6_SIGNATURE = 0x60, GROUP_AT = 6, IPV4_AT = 12 };
    const uint8_t *ip = address->ip.bytes;
    struct wire_gid mgid = wire_broadcast_mgid(pkey);

    if (cm_ip_is_any(&address->ip))
        return (struct wire_gid){0}; /* the administrator picks one */
    if (address->family == AF_IB || (load_be32(ip) & 0xfff0ffff) == 0xff10a01b)
        return address->ip;
    if (wire_gid_is_ipv4(&address->ip)) {
        store_be32(mgid.bytes + IPV4_AT, load_be32(ip + IPV4_AT) & 0x0fffffff);
    } else {
        mgid.bytes[SIGNATURE_AT] = IPV6_SIGNATURE;
        memcpy(mgid.bytes + GROUP_AT, ip + GROUP_AT, sizeof(mgid) - GROUP_AT);
    }
    if (id->space == CM_SPACE_UDP)
        mgid.bytes[SIGNATURE_AT + 1] = 1;
    return mgid;
}

/* Every id of the fabric that has joined a group, at one port and in one way, has such an entry. */
static struct roster_key key_of(const struct cm_membership *membership)
{
    const struct wire_member_record *record = &membership->record;
    struct wire_gid name = {{record->join_state, membership->query.port->switch_port}};

    store_be64(name.bytes + 8, hash_bytes(&record->mgid, sizeof(record->mgid)));
    return roster_key_of(&name);
}

static bool has_fellow(const struct cm_membership *membership)
{
    struct roster_key key = key_of(membership);

    for (struct roster_walk walk = {.row = key.row};
         roster_next(cm_service_shard()->member.fabric, NULL, &walk);)
        if (walk.value == key.value)
            return true;
    return false;
}

static int enter_in_roster(struct cm_membership *membership)
{
    struct roster_key key = key_of(membership);

    membership->place = roster_add(&cm_service_shard()->member, key.row, key.value);
    return MIN(membership->place, 0);
}

/* How often the administrator may have forgotten a port's groups. */
static unsigned count_forgettings(const struct port *port)
{
    return port->seen.downs + port->seen.reregistrations;
}

static void tell(struct cm_membership *membership, uint8_t method)
{
    struct sa_query *query = &membership->query;

    sa_cancel(query);
    membership->forgettings = count_forgettings(query->port);
    membership->record.port_gid = port_gid(query->port, 0).gid;
    query->method = method;
    query->components = MEMBER(MGID) | MEMBER(PORT_GID) | MEMBER(JOIN_STATE);
    if (method == WIRE_MAD_SET)
        query->components |= MEMBER(QKEY) | MEMBER(PKEY) | MEMBER(SERVICE_LEVEL) |
                             MEMBER(FLOW_LABEL) | MEMBER(TRAFFIC_CLASS);
    wire_member_record_encode(&membership->record, query->record);
    ask(query);
}

static void take_first_answer(struct cm_membership *membership,
                              const struct wire_member_record *record)
{
    struct wire_path *path = &membership->group->path;

    path->remote = membership->record.mgid = record->mgid;
    path->remote_lid = record->mlid;
    path->has_grh = true;
    path->rate = record->rate;
    path->service_level = record->service_level;
    path->flow_label = record->flow_label;
    path->traffic_class = record->traffic_class;
    path->hop_limit = record->hop_limit;

    int error = membership->place < 0 ? enter_in_roster(membership) : 0;

    cm_group_notify(membership->group, error ? CM_GROUP_ERROR : CM_GROUP_JOINED, error);
}

/* After joining again, the program hears only if its address of the group no longer holds. */
static void take_answer(struct sa_query *query, const uint8_t *bytes, int error)
{
    struct cm_membership *membership = container_of(query, struct cm_membership, query);
    struct wire_member_record record = wire_member_record_decode(bytes ?: query->record);
    struct cm_group *group = membership->group;
    uint16_t mlid = group->path.remote_lid;

    if (error)
        explain(query, "joining of", &record.mgid);
    if (!mlid && error)
        cm_group_notify(group, CM_GROUP_ERROR, error);
    else if (!mlid)
        take_first_answer(membership, &record);
    else if ((error || record.mlid != mlid) && cm_id_reserve_notices(group->id, 1) == 0)
        cm_group_notify(group, CM_GROUP_ERROR, -ENETRESET);
}

int cm_subnet_join(struct cm_group *group, const struct cm_address *address, bool only_sends)
{
    const struct cm_id *id = group->id;
    uint16_t pkey = id->path.pkey ?: partition_for_groups(&id->device->port);
    struct cm_membership *membership = malloc(sizeof(*membership));

    if (!membership)
        return -ENOMEM;
    *membership = (struct cm_membership){
        .query = {.port = &id->device->port,
                  .attribute = WIRE_SA_MEMBER,
                  .patience = JOIN_PATIENCE,
                  .done = take_answer},
        .group = group,
        .record = {.mgid = mgid_for(id, address, pkey),
                   .qkey = CM_QKEY,
                   .pkey = pkey | WIRE_FULL_MEMBER,
                   .join_state = only_sends ? WIRE_JOIN_FULL_SENDER : WIRE_JOIN_FULL},
        .place = -1,
    };

    int error = wire_gid_is_zero(&membership->record.mgid) ? 0 : enter_in_roster(membership);

    if (error) {
        free(membership);
        return error;
    }
    group->membership = membership;
    port_start_path(&id->device->port, 0, &group->path);
    list_init(&membership->query.node);
    list_append(&memberships, &membership->node);
    tell(membership, WIRE_MAD_SET);
    return 0;
}

static void resign(struct cm_membership *membership)
{
    sa_cancel(&membership->query);
    list_remove(&membership->node);
    if (membership->place < 0)
        return;
    roster_remove(&cm_service_shard()->member, key_of(membership).row, membership->place);
    membership->place = -1;
    membership->query.done = NULL;
    if (has_fellow(membership))
        return;
    tell(membership, WIRE_MAD_DELETE);
    /* One who joined meanwhile may have been heard first. */
    if (has_fellow(membership))
        tell(membership, WIRE_MAD_SET);
}

void cm_subnet_leave(struct cm_group *group)
{
    if (group->membership)
        resign(group->membership);
    free(group->membership);
}

static struct cm_membership *membership_at(struct list *node)
{
    return container_of(node, struct cm_membership, node);
}

static void subnet_changed(struct shard_service *unused)
{
    (void)unused;
    list_for_each (node, &memberships) {
        struct cm_membership *membership = membership_at(node);
        const struct port *port = membership->query.port;

        if (membership->group->path.remote_lid && port->is_up &&
            membership->forgettings != count_forgettings(port))
            tell(membership, WIRE_MAD_SET);
    }
}

static uint64_t advance(struct shard_service *unused, uint64_t now)
{
    (void)unused;
    return sa_advance(&client, now);
}

static void exiting(struct shard_service *unused)
{
    (void)unused;
    list_for_each (node, &memberships)
        resign(membership_at(node));
}

void cm_subnet_attach(struct shard *shard)
{
    if (!shard->adapter->fabric.residence.subnet)
        return;
    while (client.gsi && list_pop(&client.queries))
        continue;
    for (struct list *node; (node = list_pop(&memberships));)
        membership_at(node)->place = -1;
    sa_client_init(&client, &shard->adapter->gsi, shard->member.number);
    service = (struct shard_service){
        .advance = advance, .subnet_changed = subnet_changed, .exiting = exiting};
    shard_add_service(shard, &service);
}
