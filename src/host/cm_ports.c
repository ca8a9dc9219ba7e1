/*
 * Each port has a run of cells in the fabric's claims, for each family. A sole holder claims the
 * cell of its address, or all of them for a wildcard. Ids that share a port (REUSEADDR) cannot
 * share a claim, so they have a second run, with a cell for each address and member. Everybody
 * claims first and looks at the other run afterwards, so that of two who race at least one sees the
 * other.
 */
#include "host/cm_ports.h"

#include "base/bytes.h"
#include "host/cm_service.h"

#include <errno.h>

enum {
    RUN_BITS = 23,
    RUN_CELLS = 1 << RUN_BITS,
    SHARED_ADDRESSES = RUN_CELLS / FABRIC_MAX_MEMBERS, /* the first is the wildcard */
    FIRST_EPHEMERAL = 32768,
    EPHEMERAL_PORTS = 60999 - FIRST_EPHEMERAL + 1,
    BUCKETS = 256,
};

enum family { IPV4, IPV6, FAMILIES };

struct span {
    uint64_t first, last;
};

static const enum cm_space spaces[] = {CM_SPACE_TCP, CM_SPACE_UDP, CM_SPACE_IB, CM_SPACE_IPOIB};

_Static_assert(ARRAY_SIZE(spaces) << (16 + 2 + RUN_BITS) <= 1ULL << CLAIM_CELL_BITS, "cells fit");

static struct list *bucket(uint16_t port)
{
    static struct list buckets[BUCKETS];
    struct list *list = &buckets[port % BUCKETS];

    if (!list->next)
        list_init(list);
    return list;
}

static struct cm_id *id_at(struct list *node)
{
    return container_of(node, struct cm_id, port_node);
}

static struct fabric *fabric(void)
{
    return &cm_service_host()->fabric;
}

static uint64_t service_of(const struct cm_id *id)
{
    return wire_cm_service(id->space, id->local.port);
}

/* Returns ARRAY_SIZE(spaces) for a service in none of them. */
static size_t space_index(uint64_t service)
{
    size_t index = 0;

    while (index < ARRAY_SIZE(spaces) && spaces[index] != service >> 16)
        index++;
    return index;
}

static uint64_t run_start(uint64_t service, bool shared, enum family family)
{
    return ((space_index(service) << 16 | (service & 0xffff)) << 2 | shared << 1 | family)
           << RUN_BITS;
}

static enum family family_of(const struct wire_gid *ip)
{
    return wire_gid_is_ipv4(ip) ? IPV4 : IPV6;
}

/* Neighbouring addresses never meet. */
static uint32_t fold(const struct wire_gid *ip, uint32_t limit)
{
    return (load_be64(ip->bytes) % limit * 251 + load_be64(ip->bytes + 8) % limit) % limit;
}

static struct span sole_span(uint64_t service, const struct wire_gid *ip, enum family family)
{
    uint64_t start = run_start(service, false, family), cell = start + fold(ip, RUN_CELLS - 1);

    return cm_ip_is_any(ip) ? (struct span){start, start + RUN_CELLS - 1}
                            : (struct span){cell, cell};
}

/* The cells of all members that share exactly this address. */
static struct span shared_span(uint64_t service, const struct wire_gid *ip, enum family family)
{
    uint64_t row = cm_ip_is_any(ip) ? 0 : 1 + fold(ip, SHARED_ADDRESSES - 1);
    uint64_t first = run_start(service, true, family) + row * FABRIC_MAX_MEMBERS;

    return (struct span){first, first + FABRIC_MAX_MEMBERS - 1};
}

static struct span claim_of(const struct cm_id *id, enum family family)
{
    if (!id->shares_port)
        return sole_span(service_of(id), &id->port_ip, family);

    uint64_t cell = shared_span(service_of(id), &id->port_ip, family).first + fabric()->member;

    return (struct span){cell, cell};
}

static bool has_family(const struct cm_id *id, enum family family)
{
    return family == family_of(&id->port_ip) ||
           (wire_gid_is_zero(&id->port_ip) && !id->is_family_only);
}

static bool covers(const struct cm_id *id, const struct wire_gid *ip)
{
    return cm_ip_is_any(&id->port_ip) ? has_family(id, family_of(ip))
                                      : wire_gid_equal(&id->port_ip, ip);
}

static bool is_held(struct span span)
{
    return fabric_owner(fabric(), CLAIM_CM_PORT, span.first, span.last) >= 0;
}

static bool has_rival_here(const struct cm_id *id)
{
    list_for_each (node, bucket(id->local.port)) {
        const struct cm_id *other = id_at(node);

        if (service_of(other) == service_of(id) && !(id->shares_port && other->shares_port) &&
            (covers(id, &other->port_ip) || covers(other, &id->port_ip)))
            return true;
    }
    return false;
}

static bool has_rival_in_other_run(const struct cm_id *id, enum family family)
{
    uint64_t service = service_of(id), start = run_start(service, true, family);
    const struct wire_gid *ip = &id->port_ip, any = cm_any_ip(ip);

    if (id->shares_port)
        return is_held(sole_span(service, ip, family));
    if (cm_ip_is_any(ip))
        return is_held((struct span){start, start + RUN_CELLS - 1});
    return is_held(shared_span(service, ip, family)) || is_held(shared_span(service, &any, family));
}

static bool is_claimed_here(uint16_t port, enum family family, struct span span)
{
    list_for_each (node, bucket(port))
        if (has_family(id_at(node), family) && claim_of(id_at(node), family).first == span.first)
            return true;
    return false;
}

void cm_port_release(struct cm_id *id)
{
    if (!list_is_linked(&id->port_node))
        return;
    if (id->state == CM_ID_LISTENING)
        host_offer_service(cm_service_host(), service_of(id), false);
    list_remove(&id->port_node);
    for (enum family family = IPV4; family < FAMILIES; family++) {
        struct span span = claim_of(id, family);

        if (has_family(id, family) && !is_claimed_here(id->local.port, family, span))
            fabric_release(fabric(), CLAIM_CM_PORT, span.first, span.last);
    }
}

static int take(struct cm_id *id)
{
    int error = 0;

    if (has_rival_here(id))
        return -EADDRINUSE;
    list_append(bucket(id->local.port), &id->port_node);
    for (enum family family = IPV4; family < FAMILIES && !error; family++) {
        struct span span = claim_of(id, family);

        if (!has_family(id, family))
            continue;
        error = fabric_claim(fabric(), CLAIM_CM_PORT, span.first, span.last);
        if (!error && has_rival_in_other_run(id, family))
            error = -EADDRINUSE;
    }
    if (error)
        cm_port_release(id);
    return error;
}

static int take_on_new_terms(struct cm_id *id, bool shares_port, bool is_family_only)
{
    bool shared = id->shares_port, was_family_only = id->is_family_only;

    if (shares_port == shared && is_family_only == was_family_only &&
        list_is_linked(&id->port_node))
        return 0;
    cm_port_release(id);
    id->shares_port = shares_port;
    id->is_family_only = is_family_only;

    int error = take(id);

    if (error) {
        id->shares_port = shared;
        id->is_family_only = was_family_only;
        take(id);
    }
    return error;
}

/* A port that we pick is one that nobody else has, even if the id would share it. */
static int take_ephemeral(struct cm_id *id)
{
    uint32_t start = cm_service_random() % EPHEMERAL_PORTS;
    int error = -EADDRINUSE;

    id->shares_port = false;
    for (uint32_t i = 0; i < EPHEMERAL_PORTS && error == -EADDRINUSE; i++) {
        id->local.port = FIRST_EPHEMERAL + (start + i) % EPHEMERAL_PORTS;
        error = take(id);
    }
    if (error)
        return error == -EADDRINUSE ? -EADDRNOTAVAIL : error;
    return take_on_new_terms(id, id->reuses_address, id->is_family_only);
}

int cm_port_bind(struct cm_id *id)
{
    id->port_ip = id->local.ip;
    id->shares_port = id->reuses_address;
    return id->local.port ? take(id) : take_ephemeral(id);
}

int cm_port_listen(struct cm_id *id)
{
    return take_on_new_terms(id, false, id->is_family_only);
}

int cm_port_set_family_only(struct cm_id *id, bool is_family_only)
{
    if (id->state != CM_ID_IDLE)
        return take_on_new_terms(id, id->shares_port, is_family_only);
    id->is_family_only = is_family_only;
    return 0;
}

struct cm_id *cm_port_find(uint64_t service, const struct wire_gid *ip)
{
    list_for_each (node, bucket(service & 0xffff)) {
        struct cm_id *id = id_at(node);

        if (id->state <= CM_ID_LISTENING && service_of(id) == service && covers(id, ip))
            return id;
    }
    return NULL;
}

int cm_port_holder(uint64_t service, const struct wire_gid *ip)
{
    if (space_index(service) == ARRAY_SIZE(spaces))
        return -ENOENT;

    struct span span = sole_span(service, ip, family_of(ip));

    return fabric_owner(fabric(), CLAIM_CM_PORT, span.first, span.last);
}
