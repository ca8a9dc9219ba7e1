/* Address handles, and the translation between address vectors and paths. */
#include "node/ip_route.h"
#include "verbs/limits.h"
#include "verbs/verb.h"
#include "wire/mlx5/vector.h"

#include <stdlib.h>

#define MAX_SERVICE_LEVEL 15
#define NO_VLAN           0xffff

static atomic_uint ah_count;

/* Containers that share a fabric's directory reach each other with no route between them. */
static bool needs_route(const struct device *device, const struct wire_path *path)
{
    return !device_with_gid(&path->remote) &&
           (device_is_on_network(device) || !strchr(process_settings()->fabric, '/'));
}

/* As Linux's ib_resolve_eth_dmac(), which leaves unicast paths to the IP stack. */
static int resolve(const struct device *device, struct wire_path *path)
{
    char text[WIRE_GID_TEXT_SIZE];

    if (wire_gid_is_multicast(&path->remote) ||
        (path->protocol == WIRE_ROCE_V1 && wire_gid_is_link_local(&path->remote)))
        return 0;
    if (wire_gid_is_ipv4(&path->local) != wire_gid_is_ipv4(&path->remote)) {
        log_error("dgid %s and GID index %u are of different IP families",
                  wire_gid_format(&path->remote, text), path->gid_index);
        return -EINVAL;
    }
    if (needs_route(device, path) && ip_route_is_missing(device, path) &&
        !process_sees_card(&path->remote) &&
        (device_is_on_network(device) || !process_sees_node(&path->remote))) {
        log_error("%s has no route to dgid %s", device->interface,
                  wire_gid_format(&path->remote, text));
        return -ENETUNREACH;
    }
    path->hop_limit = IP_ROUTE_HOP_LIMIT;
    return 0;
}

int path_from_ah_attr(const struct device *device, const struct ibv_ah_attr *attr,
                      struct wire_path *path)
{
    *path = (struct wire_path){0};
    if (attr->port_num != DEVICE_PORT)
        return refuse(EINVAL, "the address names port %u, but there is only port 1",
                      attr->port_num);
    if (!attr->is_global && !device->port.subnet) {
        log_error(
            "on RoCE an address needs is_global and a GID; a LID is not enough, unless you run "
            "with --link-layer infiniband");
        return -EINVAL;
    }
    if (device->port.subnet) {
        path->remote_lid = attr->dlid;
        path->path_bits = attr->src_path_bits & subnet_path_bits_mask(port_record(&device->port));
        path->rate = attr->static_rate;
        path->has_grh = attr->is_global;
    }
    path->service_level = attr->sl & MAX_SERVICE_LEVEL;
    if (port_start_path(&device->port, attr->is_global ? attr->grh.sgid_index : 0, path))
        return refuse(EINVAL, "GID index %u is unused", attr->grh.sgid_index);
    if (!attr->is_global)
        return 0;
    memcpy(path->remote.bytes, attr->grh.dgid.raw, sizeof(path->remote.bytes));
    path->flow_label = attr->grh.flow_label & IB_GRH_FLOWLABEL_MASK;
    path->hop_limit = attr->grh.hop_limit;
    path->traffic_class = attr->grh.traffic_class;
    return device->port.subnet ? 0 : resolve(device, path);
}

void path_to_ah_attr(const struct wire_path *path, struct ibv_ah_attr *attr)
{
    *attr = (struct ibv_ah_attr){
        .sl = path->service_level, .is_global = wire_path_has_grh(path), .port_num = DEVICE_PORT};
    if (path->protocol == WIRE_INFINIBAND) {
        attr->dlid = path->remote_lid;
        attr->src_path_bits = path->path_bits;
        attr->static_rate = path->rate;
    }
    if (!attr->is_global)
        return;
    attr->grh = (struct ibv_global_route){.flow_label = path->flow_label,
                                          .sgid_index = path->gid_index,
                                          .hop_limit = path->hop_limit,
                                          .traffic_class = path->traffic_class};
    memcpy(attr->grh.dgid.raw, path->remote.bytes, sizeof(attr->grh.dgid.raw));
}

EXPORT struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    struct wire_path path;
    int error = injected(create_ah, pd->context, 0) ?: pd_check_device(pd)
                    ?: path_from_ah_attr(context_of(pd->context)->device, attr, &path);

    if (error)
        return fail_null(-error);
    if (quota_take(&ah_count, profile()->ahs, "address handles"))
        return fail_null(ENOMEM);

    struct ah *ah = malloc(sizeof(*ah) + (is_mlx5() ? MLX5_VECTOR_SIZE : 0));
    if (!ah) {
        ah_count--;
        return NULL;
    }
    *ah = (struct ah){.ibv = {.context = pd->context, .pd = pd}, .path = path};
    if (is_mlx5())
        mlx5_vector_encode((uint8_t *)ah->vector, &path);
    pd_of(pd)->users++;
    log_call("ibv_create_ah: %p", (void *)ah);
    return strict_made("address handle", &ah->ibv);
}

EXPORT int ibv_destroy_ah(struct ibv_ah *ah)
{
    strict_gone(ah);
    log_call("ibv_destroy_ah: %p", (void *)ah);
    pd_of(ah->pd)->users--;
    ah_count--;
    free(ah_of(ah));
    return 0;
}

/*
 * The GID to answer from: the one that was addressed. If that is a group's, or the port no longer
 * has it, one of the same kind.
 */
static int find_reply_gid(const struct device *device, const struct wire_path *arrival)
{
    if (device->port.subnet)
        return wire_gid_is_multicast(&arrival->local)
                   ? 0
                   : port_find_gid(&device->port, &arrival->local, WIRE_INFINIBAND);

    bool is_stood_in_for = wire_gid_is_multicast(&arrival->local) ||
                           (device_with_gid(&arrival->local) == device &&
                            port_find_gid(&device->port, &arrival->local, WIRE_ROCE_V2) < 0);

    for (int index = 0; index < DEVICE_GIDS; index++) {
        const struct port_gid *entry = &device->port.gids[index];

        if (wire_gid_is_zero(&entry->gid) || entry->protocol != arrival->protocol)
            continue;
        if (is_stood_in_for ? wire_gid_is_ipv4(&entry->gid) == wire_gid_is_ipv4(&arrival->remote)
                            : wire_gid_equal(&entry->gid, &arrival->local))
            return index;
    }
    return -ENOENT;
}

EXPORT int ibv_init_ah_from_wc(struct ibv_context *context, uint8_t port, struct ibv_wc *wc,
                               struct ibv_grh *grh, struct ibv_ah_attr *attr)
{
    const struct device *device = context_of(context)->device;
    bool has_grh = wc->wc_flags & IBV_WC_GRH;
    struct wire_path path = {0};

    if (port != DEVICE_PORT ||
        (has_grh ? wire_grh_decode(&path, (const uint8_t *)grh) : !device->port.subnet))
        return fail_minus_one(EINVAL);
    if (device->port.subnet) {
        path.protocol = WIRE_INFINIBAND;
        path.remote_lid = wc->slid;
        path.path_bits = wc->dlid_path_bits;
        path.service_level = wc->sl;
        path.has_grh = has_grh;
    }

    int index = has_grh ? find_reply_gid(device, &path) : 0;
    if (index < 0)
        return fail_minus_one(-index);
    path.gid_index = index;
    path_to_ah_attr(&path, attr);
    return 0;
}

EXPORT struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc,
                                            struct ibv_grh *grh, uint8_t port)
{
    struct ibv_ah_attr attr;

    return ibv_init_ah_from_wc(pd->context, port, wc, grh, &attr) ? NULL : ibv_create_ah(pd, &attr);
}

/* Only the MACs of this host's devices are known here. The kernel routes to other hosts. */
EXPORT int ibv_resolve_eth_l2_from_gid(struct ibv_context *context, struct ibv_ah_attr *attr,
                                       uint8_t mac[ETHERNET_LL_SIZE], uint16_t *vlan)
{
    struct wire_path path;

    if (path_from_ah_attr(context_of(context)->device, attr, &path) ||
        path.protocol == WIRE_INFINIBAND)
        return -fail_with(EINVAL);

    const struct device *target = device_with_gid(&path.remote);
    if (!target)
        return -fail_with(EHOSTUNREACH);
    memcpy(mac, target->port.mac, ETHERNET_LL_SIZE);
    if (vlan)
        *vlan = NO_VLAN;
    return 0;
}
