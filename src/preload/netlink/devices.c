/* The answers about devices, their ports and their counters. */
#include "fabric/fabric.h"
#include "node/identity.h"
#include "preload/linux_counters.h"
#include "preload/netlink/netlink.h"
#include "preload/view.h"

#include <infiniband/verbs.h>
#include <rdma/ib_user_mad.h>
#include <rdma/rdma_user_cm.h>
#include <stdio.h>

int netlink_describe_device(struct netlink_call *call, const struct device *device)
{
    netlink_begin(call, device);
    netlink_put_u32(call, NLDEV_PORT_INDEX, DEVICE_PORT);
    netlink_put_text(call, NLDEV_FIRMWARE, IDENTITY_FIRMWARE);
    netlink_put_u64(call, NLDEV_NODE_GUID, device->guid);
    netlink_put_u64(call, NLDEV_SYSTEM_GUID, device->guid);
    netlink_put_u8(call, NLDEV_NODE_TYPE, IBV_NODE_CA);
    netlink_put_text(call, NLDEV_DEVICE_PROTOCOL, device->port.subnet ? "ib" : "roce");
    netlink_end(call);
    return 0;
}

int netlink_describe_port(struct netlink_call *call, const struct device *device)
{
    const struct port *port = &device->port;
    const struct subnet_port *record = port_record(port);

    netlink_begin(call, device);
    netlink_put_u32(call, NLDEV_PORT_INDEX, DEVICE_PORT);
    netlink_put_u8(call, NLDEV_PORT_STATE, port_state(port));
    netlink_put_u8(call, NLDEV_PHYSICAL_STATE, port_physical_state(port));
    if (port->subnet) {
        netlink_put_u64(call, NLDEV_CAPABILITIES, identity_port_capabilities(port));
        netlink_put_u64(call, NLDEV_SUBNET_PREFIX, record->gid_prefix);
        netlink_put_u32(call, NLDEV_LID, record->lid);
        netlink_put_u32(call, NLDEV_MANAGER_LID, record->manager_lid);
        netlink_put_u8(call, NLDEV_LMC, record->lmc);
    } else {
        netlink_put_u32(call, NLDEV_INTERFACE_INDEX, device->interface_index);
        netlink_put_text(call, NLDEV_INTERFACE_NAME, device->interface);
    }
    netlink_end(call);
    return 0;
}

int netlink_describe_system(struct netlink_call *call, const struct device *device)
{
    (void)device;
    netlink_begin(call, NULL);
    netlink_put_u8(call, NLDEV_NAMESPACES_SHARE, false); /* each is a node, with its own devices */
    netlink_put_u8(call, NLDEV_COPIES_ON_FORK, true);
    netlink_end(call);
    return 0;
}

static bool asks_for(const struct netlink_call *call, const char *type)
{
    const char *given = (const char *)call->given[NLDEV_CHARDEV_TYPE].bytes;

    return strnlen(given, call->given[NLDEV_CHARDEV_TYPE].size) == strlen(type) &&
           memcmp(given, type, strlen(type)) == 0;
}

int netlink_describe_chardev(struct netlink_call *call, const struct device *device)
{
    const char *type;
    unsigned abi;
    char name[16];

    if (!call->given[NLDEV_CHARDEV_TYPE].bytes)
        return -EINVAL;
    if (asks_for(call, type = "rdma_cm") && !device)
        abi = RDMA_USER_CM_ABI_VERSION;
    else if (asks_for(call, type = "uverbs") && device)
        abi = VIEW_UVERBS_ABI;
    else if ((asks_for(call, type = "umad") || asks_for(call, type = "issm")) && device &&
             device->port.subnet)
        abi = IB_USER_MAD_ABI_VERSION;
    else
        return -ENOENT;
    snprintf(name, sizeof(name), device ? "%s%u" : "%s", type, device ? device->port.index : 0);
    netlink_begin(call, NULL);
    /* Given a number, librdmacm would answer a failure to open by trying /dev/char's /dev/null. */
    netlink_put_u64(call, NLDEV_CHARDEV, device ? VIEW_NODE_MAJOR << 8 | VIEW_NODE_MINOR : 0);
    netlink_put_u64(call, NLDEV_CHARDEV_ABI, abi);
    netlink_put_text(call, NLDEV_CHARDEV_NAME, name);
    netlink_end(call);
    return 0;
}

static void put_counters(struct netlink_call *call, const struct port_counters *counters)
{
    size_t table = netlink_open(call, NLDEV_COUNTERS);
    unsigned index = 0;

    for (const struct linux_counter *counter = linux_counters; counter->name; counter++) {
        if (strcmp(counter->directory, "hw_counters") != 0)
            continue;

        size_t entry = netlink_open(call, NLDEV_COUNTERS + 1);

        netlink_put_text(call, NLDEV_COUNTER_NAME, counter->name);
        if (call->command == NLDEV_GET_COUNTER_STATUS)
            netlink_put_u32(call, NLDEV_COUNTER_INDEX, index++);
        else
            netlink_put_u64(call, NLDEV_COUNTER_VALUE, linux_counter_value(counter, counters));
        netlink_close(call, entry);
    }
    netlink_close(call, table);
}

/* No QP or region has counters of its own. So a dump of those is empty, and their mode is none. */
int netlink_describe_counters(struct netlink_call *call, const struct device *device)
{
    struct port_counters totals[COUNTER_SLOTS];
    bool is_of_port = !call->given[NLDEV_COUNTED_KIND].bytes;

    if (!is_of_port && call->is_dump)
        return 0;
    if (!is_of_port && !call->given[NLDEV_COUNTING_MODE].bytes)
        return -EINVAL;

    int error = is_of_port ? fabric_read_counters(process_settings(), totals) : 0;

    if (error)
        return error;
    netlink_begin(call, device);
    netlink_put_u32(call, NLDEV_PORT_INDEX, DEVICE_PORT);
    if (is_of_port)
        put_counters(call, &totals[device->port.index]);
    else
        netlink_put_u32(call, NLDEV_COUNTING_MODE, 0);
    netlink_end(call);
    return 0;
}
