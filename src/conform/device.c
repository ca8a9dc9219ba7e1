#include "conform/device.h"

#include <ifaddrs.h>
#include <netinet/in.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <string.h>

struct target *target;
struct device dev;

static struct ibv_context *open_by_name(void)
{
    struct ibv_device **list = ibv_get_device_list(NULL), **device = list;

    if (!list || !list[0])
        fail("there is no RDMA device; to check softhca, use 'softhca run softhca conform'");
    if (!target->name[0])
        snprintf(target->name, sizeof(target->name), "%s", ibv_get_device_name(list[0]));
    while (*device && strcmp(ibv_get_device_name(*device), target->name) != 0)
        device++;
    if (!*device)
        fail("there is no device '%s'; the first one is %s", target->name,
             ibv_get_device_name(list[0]));

    struct ibv_context *context = MADE(ibv_open_device(*device));
    ibv_free_device_list(list);
    return context;
}

bool gid_address(const struct ibv_gid_entry *entry, struct sockaddr_storage *address)
{
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6};
    struct sockaddr_in v4 = {.sin_family = AF_INET};

    if (entry->gid_type != IBV_GID_TYPE_ROCE_V2)
        return false;
    memset(address, 0, sizeof(*address));
    memcpy(&v6.sin6_addr, entry->gid.raw, sizeof(v6.sin6_addr));
    memcpy(&v4.sin_addr, entry->gid.raw + 12, sizeof(v4.sin_addr));
    if (IN6_IS_ADDR_LINKLOCAL(&v6.sin6_addr))
        v6.sin6_scope_id = entry->ndev_ifindex;
    if (IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr))
        memcpy(address, &v4, sizeof(v4));
    else
        memcpy(address, &v6, sizeof(v6));
    return true;
}

static int best_gid_index(void)
{
    int best = 0;

    for (int index = 0; index < dev.port.gid_tbl_len && index <= UINT8_MAX; index++) {
        struct ibv_gid_entry entry;
        struct sockaddr_storage address;

        if (ibv_query_gid_ex(dev.context, target->port, index, &entry, 0) ||
            !gid_address(&entry, &address))
            continue;
        if (address.ss_family == AF_INET)
            return index;
        best = index;
    }
    return best;
}

static bool leads_to_port(struct sockaddr *address)
{
    struct rdma_cm_id *id;

    if (rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP))
        return false;

    bool is_ours = rdma_bind_addr(id, address) == 0 && id->verbs && id->port_num == target->port &&
                   strcmp(ibv_get_device_name(id->verbs->device), target->name) == 0;

    rdma_destroy_id(id);
    return is_ours;
}

/* An InfiniBand GID holds no IP address, so this tries those of the interfaces. */
static void find_ipoib_address(void)
{
    struct ifaddrs *all;

    MUST_SYS(getifaddrs(&all));
    for (const struct ifaddrs *one = all; one && target->address.ss_family == AF_UNSPEC;
         one = one->ifa_next)
        if (one->ifa_addr && one->ifa_addr->sa_family == AF_INET && leads_to_port(one->ifa_addr))
            memcpy(&target->address, one->ifa_addr, sizeof(struct sockaddr_in));
    freeifaddrs(all);
}

void device_open(void)
{
    struct ibv_gid_entry entry;

    dev.context = open_by_name();
    MUST(ibv_query_device(dev.context, &dev.attr));
    MUST(ibv_query_device_ex(dev.context, NULL, &dev.attr_ex));
    if (dev.context->device->transport_type != IBV_TRANSPORT_IB)
        fail("%s is neither an InfiniBand nor a RoCE device", target->name);
    if (ibv_query_port(dev.context, target->port, &dev.port))
        fail("%s has no port %d", target->name, target->port);
    if (dev.port.state != IBV_PORT_ACTIVE)
        fail("port %d of %s is not active", target->port, target->name);
    if (target->gid_index < 0)
        target->gid_index = best_gid_index();
    if (ibv_query_gid_ex(dev.context, target->port, target->gid_index, &entry, 0))
        fail("%s has no GID at index %d", target->name, target->gid_index);
    if (target->address.ss_family == AF_UNSPEC)
        gid_address(&entry, &target->address);
    if (target->address.ss_family == AF_UNSPEC && entry.gid_type == IBV_GID_TYPE_IB)
        find_ipoib_address();
    dev.gid = entry.gid;
    dev.mtu = (size_t)128 << dev.port.active_mtu;
    dev.pd = MADE(ibv_alloc_pd(dev.context));
}

void device_close(void)
{
    MUST_SYS(ibv_close_device(dev.context));
}

struct ibv_ah_attr own_path(int gid_index)
{
    struct ibv_ah_attr path = {
        .grh = {.sgid_index = gid_index, .hop_limit = 1},
        .dlid = dev.port.lid,
        .is_global = 1,
        .port_num = target->port,
    };

    MUST_SYS(ibv_query_gid(dev.context, target->port, gid_index, &path.grh.dgid));
    return path;
}

/* Such events come from the fabric, whatever a check does. */
static bool is_about_a_port(enum ibv_event_type type)
{
    return type == IBV_EVENT_GID_CHANGE || type == IBV_EVENT_PKEY_CHANGE ||
           type == IBV_EVENT_LID_CHANGE || type == IBV_EVENT_SM_CHANGE ||
           type == IBV_EVENT_CLIENT_REREGISTER || type == IBV_EVENT_PORT_ACTIVE;
}

bool next_event(struct ibv_async_event *event, int timeout_ms)
{
    while (readable(dev.context->async_fd, timeout_ms)) {
        MUST_SYS(ibv_get_async_event(dev.context, event));
        ibv_ack_async_event(event);
        if (!is_about_a_port(event->event_type))
            return true;
    }
    return false;
}

void expect_event(enum ibv_event_type type, const void *object)
{
    struct ibv_async_event event;

    if (!next_event(&event, self.patience_ms))
        fail("expected the event '%s', seen none in %d ms", ibv_event_type_str(type),
             self.patience_ms);
    if (event.event_type != type)
        fail("expected the event '%s', seen '%s'", ibv_event_type_str(type),
             ibv_event_type_str(event.event_type));
    if ((const void *)event.element.qp != object)
        fail("the event '%s': expected it for object %p, seen it for %p", ibv_event_type_str(type),
             object, (void *)event.element.qp);
}

void expect_no_event(void)
{
    struct ibv_async_event event;

    if (next_event(&event, LINGER_MS))
        fail("expected no event, seen '%s'", ibv_event_type_str(event.event_type));
}
