#include "mad/directed.h"

enum { ADAPTER_PORT = 1 };

/* Where a packet is. */
struct place {
    unsigned end, entry;
};

static bool starts_by_lid(const struct wire_directed_route *route)
{
    return (route->is_returning ? route->target_lid : route->source_lid) != WIRE_PERMISSIVE_LID;
}

static uint16_t last_lid(const struct wire_directed_route *route)
{
    return route->is_returning ? route->source_lid : route->target_lid;
}

/* The pointer runs from 0 to one past the hops on the way out, and back again. */
static uint8_t pointer_after(const struct wire_directed_route *route, unsigned steps)
{
    return route->is_returning ? route->hops + 1 - steps : steps;
}

bool directed_depart(uint8_t mad[WIRE_MAD_SIZE])
{
    struct wire_directed_route route = wire_directed_route_decode(mad);

    if (route.hops > WIRE_SMP_MAX_HOPS || route.pointer != pointer_after(&route, 0))
        return false;
    route.pointer = pointer_after(&route, !starts_by_lid(&route));
    wire_directed_route_encode(&route, mad);
    return true;
}

static bool go_by_lid(const struct subnet *subnet, struct place *place, uint16_t lid)
{
    unsigned from = place->end;

    if (subnet_trace(subnet, from, &(struct wire_path){.remote_lid = lid}, PORT_INIT, &place->end))
        return false;
    place->entry = place->end ? ADAPTER_PORT : from;
    return true;
}

/* An adapter passes nothing on, so only the first hop may leave one. */
static bool hop(const struct subnet *subnet, struct place *place, unsigned port, bool is_first)
{
    unsigned link = place->end ?: port;

    if (place->end ? !is_first || port != ADAPTER_PORT : !port || port > SUBNET_PORTS)
        return false;
    *place = place->end ? (struct place){0, link} : (struct place){link, ADAPTER_PORT};
    return subnet_end_is_up(subnet, link);
}

/* An adapter that is reached by a hop takes the last step itself. */
static void finish(struct wire_directed_route *route)
{
    bool is_in_hop = route->hops && last_lid(route) == WIRE_PERMISSIVE_LID;

    route->pointer = pointer_after(route, route->hops + !is_in_hop);
}

int directed_travel(const struct subnet *subnet, unsigned from, uint16_t lid,
                    uint8_t mad[WIRE_MAD_SIZE], unsigned *entry)
{
    struct wire_directed_route route = wire_directed_route_decode(mad);
    struct place place = {from, ADAPTER_PORT};
    bool by_lid = starts_by_lid(&route);

    if (route.hops > WIRE_SMP_MAX_HOPS || route.pointer != pointer_after(&route, !by_lid) ||
        (by_lid && !go_by_lid(subnet, &place, lid)))
        return -EHOSTUNREACH;
    for (unsigned step = 1; step <= route.hops; step++) {
        unsigned at = pointer_after(&route, step);

        if (!hop(subnet, &place, route.is_returning ? route.back[at] : route.out[at],
                 step == 1 && place.end == from))
            return -EHOSTUNREACH;
        if (!route.is_returning)
            route.back[at] = place.entry;
    }
    if (last_lid(&route) != WIRE_PERMISSIVE_LID &&
        ((place.end && route.hops) || !go_by_lid(subnet, &place, last_lid(&route))))
        return -EHOSTUNREACH;
    finish(&route);
    wire_directed_route_encode(&route, mad);
    *entry = place.entry;
    return (int)place.end;
}

void directed_arrive(uint8_t mad[WIRE_MAD_SIZE])
{
    struct wire_directed_route route = wire_directed_route_decode(mad);

    route.pointer = pointer_after(&route, route.hops + 1);
    wire_directed_route_encode(&route, mad);
}

void directed_return(uint8_t mad[WIRE_MAD_SIZE])
{
    struct wire_directed_route route = wire_directed_route_decode(mad);

    finish(&route);
    wire_directed_route_encode(&route, mad);
}
