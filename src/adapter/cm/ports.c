/* Each port has a row in the fabric's roster, with an entry for each process and set of terms. */
#include "adapter/cm/ports.h"

#include "adapter/cm/service.h"
#include "fabric/roster.h"

#include <errno.h>
#include <stdlib.h>

enum {
    FIRST_EPHEMERAL = 32768,
    EPHEMERAL_PORTS = 60999 - FIRST_EPHEMERAL + 1,
    EPHEMERAL_PRIME = EPHEMERAL_PORTS / 8, /* so an odd stride below it reaches every port */
    BUCKETS = 4096,
};

/* The *terms* on which a port is held: these flags, and in the other bits a hash of the address. */
enum {
    IS_IPV4 = 1 << 0,
    IS_WILDCARD = 1 << 1,
    IS_FAMILY_ONLY = 1 << 2,
    IS_SHARED = 1 << 3,
    FLAG_BITS = 4,
};

/* This process's entry in a port's row. Several ids use one only if they share the port. */
struct cm_holding {
    struct list node, ids;
    uint32_t row, terms;
    int place;
};

static const enum cm_space spaces[] = {CM_SPACE_TCP, CM_SPACE_UDP, CM_SPACE_IB, CM_SPACE_IPOIB};

_Static_assert(ARRAY_SIZE(spaces) << 16 == ROSTER_FIRST_GROUP_ROW, "each port has a row");

static struct list *bucket(uint32_t row)
{
    static struct list buckets[BUCKETS];
    struct list *list = &buckets[row % BUCKETS];

    if (!list->next)
        list_init(list);
    return list;
}

static struct cm_holding *holding_at(struct list *node)
{
    return container_of(node, struct cm_holding, node);
}

static uint64_t service_of(const struct cm_id *id)
{
    return wire_cm_service(id->space, id->local.port);
}

/* Returns -ENOENT for a service in none of the port spaces. */
static int row_of(uint64_t service)
{
    for (size_t index = 0; index < ARRAY_SIZE(spaces); index++)
        if (spaces[index] == service >> 16)
            return ROSTER_FIRST_PORT_ROW + (int)(index << 16 | (service & 0xffff));
    return -ENOENT;
}

static uint32_t terms_for(const struct wire_gid *ip)
{
    return (uint32_t)hash_bytes(ip, sizeof(*ip)) << FLAG_BITS |
           (wire_gid_is_ipv4(ip) ? IS_IPV4 : 0);
}

static bool name_one_address(uint32_t a, uint32_t b)
{
    return (a ^ b) >> FLAG_BITS == 0;
}

/* The rule of Linux's cma_check_port(). Returns 0 if both can be held at once. */
static int clash(uint32_t a, uint32_t b)
{
    if ((a & b & IS_SHARED) || ((a & b & IS_FAMILY_ONLY) && ((a ^ b) & IS_IPV4)))
        return 0;
    if ((a | b) & IS_WILDCARD)
        return -EADDRNOTAVAIL;
    return name_one_address(a, b) ? -EADDRINUSE : 0;
}

/* Whether a request for an address is for the holder. */
static bool covers(uint32_t terms, const struct wire_gid *ip)
{
    uint32_t wanted = terms_for(ip);

    if (!(terms & IS_WILDCARD))
        return name_one_address(terms, wanted);
    return !(terms & IS_FAMILY_ONLY) || !((terms ^ wanted) & IS_IPV4);
}

static bool is_only_holder(const struct cm_id *id, const struct cm_holding *holding)
{
    return id->holding == holding && holding->ids.next == holding->ids.previous;
}

static int clash_here(const struct cm_id *id, uint32_t row, uint32_t terms)
{
    int error = 0;

    list_for_each (node, bucket(row))
        if (holding_at(node)->row == row && !is_only_holder(id, holding_at(node)))
            error = error ?: clash(terms, holding_at(node)->terms);
    return error;
}

/* Nodes have ports of their own, except at the addresses of a namespace that they share. */
static bool competes(const struct residence *residence, const struct roster_walk *walk,
                     uint32_t terms)
{
    const struct node_table *table = residence->table;
    unsigned node = nodes_of_member(table, walk->member);

    return node == residence->node ||
           (table->nodes[node].namespace == table->nodes[residence->node].namespace &&
            !((terms | walk->value) & IS_WILDCARD));
}

static int clash_elsewhere(uint32_t row, uint32_t terms)
{
    const struct member *self = &cm_service_shard()->member;
    int error = 0;

    for (struct roster_walk walk = {.row = row}; !error && roster_next(self->fabric, self, &walk);)
        if (competes(&self->fabric->residence, &walk, terms))
            error = clash(terms, walk.value);
    return error;
}

static struct cm_holding *find_holding(uint32_t row, uint32_t terms)
{
    list_for_each (node, bucket(row))
        if (holding_at(node)->row == row && holding_at(node)->terms == terms)
            return holding_at(node);
    return NULL;
}

/*
 * Adds an entry, and then looks for a clash again. Two processes that race may both see a clash and
 * withdraw. Both then try again, so one of them gets the port.
 */
static int enter_in_roster(uint32_t row, uint32_t terms)
{
    for (;;) {
        int place =
            clash_elsewhere(row, terms) ?: roster_add(&cm_service_shard()->member, row, terms);

        if (place < 0 || !clash_elsewhere(row, terms))
            return place;
        roster_remove(&cm_service_shard()->member, row, place);
    }
}

static int create_holding(uint32_t row, uint32_t terms, struct cm_holding **result)
{
    struct cm_holding *holding = malloc(sizeof(*holding));
    int place = holding ? enter_in_roster(row, terms) : -ENOMEM;

    if (place < 0) {
        free(holding);
        return place;
    }
    *holding = (struct cm_holding){.row = row, .terms = terms, .place = place};
    list_init(&holding->ids);
    list_append(bucket(row), &holding->node);
    *result = holding;
    return 0;
}

void cm_port_forget(struct cm_id *id)
{
    struct cm_holding *holding = id->holding;

    id->holding = NULL;
    list_remove(&id->port_node);
    if (holding && list_is_empty(&holding->ids)) {
        list_remove(&holding->node);
        free(holding);
    }
}

void cm_port_release(struct cm_id *id)
{
    if (!id->holding)
        return;
    if (id->state == CM_ID_LISTENING)
        shard_offer_service(cm_service_shard(), service_of(id), false);
    if (is_only_holder(id, id->holding))
        roster_remove(&cm_service_shard()->member, id->holding->row, id->holding->place);
    cm_port_forget(id);
}

/* Takes the port, or changes the terms. On failure the id has what it had. */
static int take(struct cm_id *id, uint32_t terms)
{
    uint32_t row = row_of(service_of(id));
    struct cm_holding *holding = find_holding(row, terms);

    if (holding && holding == id->holding)
        return 0;

    int error = clash_here(id, row, terms);

    if (!error && !holding)
        error = create_holding(row, terms, &holding);
    if (error)
        return error;
    cm_port_release(id);
    id->holding = holding;
    list_append(&holding->ids, &id->port_node);
    return 0;
}

/* A port that we pick is one that nobody else has, even if the id would share it. */
static int take_ephemeral(struct cm_id *id, uint32_t terms)
{
    uint32_t start = cm_service_random() % EPHEMERAL_PORTS;
    uint32_t stride = 2 * (cm_service_random() % (EPHEMERAL_PRIME / 2)) + 1;

    for (uint32_t i = 0; i < EPHEMERAL_PORTS; i++) {
        id->local.port = FIRST_EPHEMERAL + (start + i * stride) % EPHEMERAL_PORTS;

        int error = take(id, terms & ~IS_SHARED);

        if (!error && (error = take(id, terms)))
            cm_port_release(id);
        if (error != -EADDRINUSE && error != -EADDRNOTAVAIL)
            return error;
    }
    return -EADDRNOTAVAIL;
}

/* Loopback counts as a wildcard, as in Linux's cma_any_addr(). */
int cm_port_bind(struct cm_id *id)
{
    const struct wire_gid *ip = &id->local.ip;
    bool is_family_only = id->family_only < 0 ? wire_gid_is_ipv4(ip) : id->family_only;
    bool is_wildcard = cm_ip_is_any(ip) || (cm_ip_is_loopback(ip) && !cm_ip_names_later_device(ip));
    uint32_t terms = terms_for(ip) | (is_wildcard ? IS_WILDCARD : 0) |
                     (is_family_only ? IS_FAMILY_ONLY : 0) | (id->reuses_address ? IS_SHARED : 0);

    return id->local.port ? take(id, terms) : take_ephemeral(id, terms);
}

int cm_port_listen(struct cm_id *id)
{
    return take(id, id->holding->terms & ~IS_SHARED);
}

int cm_port_set_family_only(struct cm_id *id, bool is_family_only)
{
    if (id->holding)
        return take(id,
                    (id->holding->terms & ~IS_FAMILY_ONLY) | (is_family_only ? IS_FAMILY_ONLY : 0));
    id->family_only = (int8_t)is_family_only;
    return 0;
}

struct cm_id *cm_port_find(uint64_t service, const struct wire_gid *ip)
{
    int row = row_of(service);
    struct cm_id *found = NULL;

    if (row < 0)
        return NULL;
    list_for_each (node, bucket(row)) {
        const struct cm_holding *holding = holding_at(node);
        struct cm_id *id = container_of(holding->ids.next, struct cm_id, port_node);

        if (holding->row == (uint32_t)row && id->state <= CM_ID_LISTENING &&
            covers(holding->terms, ip) && (!found || id->state == CM_ID_LISTENING))
            found = id;
    }
    return found;
}

/* Finds the next entry of a walk whose holder would get a request for the address. */
static bool next_holder(const struct shard *shard, const struct member *except,
                        const struct wire_gid *ip, struct roster_walk *walk)
{
    while (roster_next(shard->member.fabric, except, walk))
        if (!(walk->value & IS_SHARED) && covers(walk->value, ip))
            return true;
    return false;
}

int cm_port_holder(const struct shard *shard, unsigned node, uint64_t service,
                   const struct wire_gid *ip)
{
    int row = row_of(service);

    for (struct roster_walk walk = {.row = row};
         row >= 0 && next_holder(shard, &shard->member, ip, &walk);)
        if (nodes_of_member(shard->member.fabric->residence.table, walk.member) == node)
            return walk.member;
    return -ENOENT;
}

void cm_port_survey(uint64_t service, const struct wire_gid *ip, uint8_t claims[FABRIC_MAX_NODES])
{
    const struct shard *shard = cm_service_shard();
    int row = row_of(service);

    for (struct roster_walk walk = {.row = row}; row >= 0 && next_holder(shard, NULL, ip, &walk);) {
        uint8_t *claim =
            &claims[nodes_of_member(shard->member.fabric->residence.table, walk.member)];

        *claim = MAX(*claim, walk.value & IS_WILDCARD ? 1 : 2);
    }
}
