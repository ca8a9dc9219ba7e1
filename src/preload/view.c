#include "preload/view.h"

#include "adapter/adapter.h"
#include "adapter/cm/channel.h"
#include "base/bytes.h"
#include "base/file_growth.h"
#include "base/log.h"
#include "base/random.h"
#include "fabric/fabric.h"
#include "fabric/rule_file.h"
#include "node/identity.h"
#include "preload/preload.h"
#include "preload/tree.h"
#include "preload/view_counters.h"
#include "preload/view_pci.h"
#include "preload/view_port.h"

#include <infiniband/verbs.h>
#include <rdma/ib_user_mad.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_cm.h>
#include <stdlib.h>
#include <unistd.h>

#define NODE_TARGET "/dev/null"

/* Where the tree is. Other threads may be using an earlier one, so none is ever freed. */
static struct root {
    uint64_t state; /* of the devices, as it shows them */
    const struct root *earlier;
    char path[];
} * _Atomic root;

static bool is_directory(const char *path, const char *directory)
{
    const char *rest = path_after(path, directory);

    return rest && !*rest;
}

/* A machine without PCI lacks these, so there ours stand in whole. */
static bool is_list_of_pci(const char *path)
{
    return is_directory(path, "/sys/class/pci_bus") || is_directory(path, "/sys/bus/pci/devices");
}

bool view_covers(const char *path)
{
    return !path_is_null(path) && (path_after(path, "/sys") || path_after(path, "/dev")) &&
           (path_is_grafted(path) || is_list_of_pci(path));
}

const char *view_device_name(const char *path)
{
    return path_is_null(path) ? NULL : path_after(path, "/dev/infiniband");
}

static void describe_port(struct tree *tree, const char *function, const struct device *device)
{
    char port[128];

    snprintf(port, sizeof(port), "sys/%s/infiniband/%s/ports/%d", function, device->name,
             DEVICE_PORT);
    view_describe_port(tree, port, device);
    view_describe_counters(tree, port);
}

static void describe_adapter(struct tree *tree, const char *function, const struct device *device)
{
    const struct port *port = &device->port;
    uint8_t guid[sizeof(device->guid)];
    char text[VIEW_TEXT_SIZE];

    store_be64(guid, device->guid);
    tree_enter(tree, "sys/%s/infiniband/%s", function, device->name);
    tree_link(tree, "device", "../../../%s", strrchr(function, '/') + 1);
    tree_file(tree, "node_guid", "%s", view_format_hex(guid, sizeof(guid), text));
    tree_file(tree, "sys_image_guid", "%s", text);
    tree_file(tree, "node_type", "%d: CA", IBV_NODE_CA);
    tree_file(tree, "node_desc", "%.*s", SUBNET_TEXT_SIZE,
              port->subnet ? port->subnet->links[port->switch_port].description : device->name);
    tree_file(tree, "fw_ver", "%s", IDENTITY_FIRMWARE);
    tree_file(tree, "hw_rev", "%#x", identity()->hardware);
    tree_file(tree, "hca_type", "%s", identity()->type);
    tree_file(tree, "board_id", "%s", identity()->board);
    tree_file(tree, "uevent", "NAME=%s", device->name);
    tree_link(tree, "subsystem", "../../../../../class/infiniband");
    tree_enter(tree, "sys/class/infiniband");
    tree_link(tree, device->name, "../../%s/infiniband/%s", function, device->name);
}

/* Ends in the device's own directory. */
static void describe_character_device(struct tree *tree, const char *function,
                                      const struct device *device, const char *class,
                                      const char *prefix)
{
    char name[16];

    snprintf(name, sizeof(name), "%s%u", prefix, device->port.index);
    tree_enter(tree, "sys/class/%s", class);
    tree_link(tree, name, "../../%s/%s/%s", function, class, name);
    tree_enter(tree, "dev/infiniband");
    tree_link(tree, name, NODE_TARGET);
    tree_enter(tree, "sys/%s/%s/%s", function, class, name);
    tree_link(tree, "device", "../../../%s", strrchr(function, '/') + 1);
    tree_file(tree, "ibdev", "%s", device->name);
    tree_file(tree, "dev", "%d:%d", VIEW_NODE_MAJOR, VIEW_NODE_MINOR);
    tree_file(tree, "uevent", "MAJOR=%d\nMINOR=%d\nDEVNAME=infiniband/%s", VIEW_NODE_MAJOR,
              VIEW_NODE_MINOR, name);
    tree_link(tree, "subsystem", "../../../../../class/%s", class);
}

static void describe_character_devices(struct tree *tree, const char *function,
                                       const struct device *device)
{
    static const char *const for_management[] = {"umad", "issm"};

    describe_character_device(tree, function, device, "infiniband_verbs", "uverbs");
    tree_file(tree, "abi_version", "%d", VIEW_UVERBS_ABI);
    for (size_t i = 0; device->port.subnet && i < ARRAY_SIZE(for_management); i++) {
        describe_character_device(tree, function, device, "infiniband_mad", for_management[i]);
        tree_file(tree, "port", "%d", DEVICE_PORT);
    }
}

static void describe(struct tree *tree, const struct device *devices, unsigned count)
{
    tree_enter(tree, "dev/infiniband");
    tree_link(tree, "rdma_cm", NODE_TARGET);
    tree_enter(tree, "sys/class/misc/rdma_cm");
    tree_file(tree, "abi_version", "%d", RDMA_USER_CM_ABI_VERSION);
    tree_file(tree, "uevent", "DEVNAME=infiniband/rdma_cm\nDEVMODE=0666");
    tree_enter(tree, "sys/class/infiniband_verbs");
    tree_file(tree, "abi_version", "%d", IB_USER_VERBS_ABI_VERSION);
    if (devices->port.subnet) {
        tree_enter(tree, "sys/class/infiniband_mad");
        tree_file(tree, "abi_version", "%d", IB_USER_MAD_ABI_VERSION);
    }
    view_describe_bus(tree);
    for (unsigned i = 0; i < count; i++) {
        char function[48];

        if (devices[i].port.is_removed)
            continue;
        snprintf(function, sizeof(function), PCI_ROOT "/" PCI_BUS ":%02x.0", devices[i].port.index);
        view_describe_function(tree, function, &devices[i]);
        describe_adapter(tree, function, &devices[i]);
        describe_port(tree, function, &devices[i]);
        describe_character_devices(tree, function, &devices[i]);
    }
}

/* A hash of everything in the tree that can change while the process runs. */
static uint64_t state_of(const struct device *devices, unsigned count)
{
    uint64_t state[] = {hash_bytes(devices->port.gids, DEVICE_GIDS * sizeof(struct port_gid)),
                        devices->interface_index, 0};

    for (unsigned i = 0; i < count; i++)
        state[2] |= (uint64_t)(devices[i].port.is_up && !devices->port.subnet) << i |
                    (uint64_t)devices[i].port.is_removed << (MAX_DEVICES + i);
    return hash_numbers(state, ARRAY_SIZE(state));
}

static int adopt_root(const char *path, uint64_t state)
{
    char *real = realpath(path, NULL);
    struct root *made = real ? malloc(sizeof(*made) + strlen(real) + 1) : NULL;
    int error = made ? 0 : -errno;

    if (made) {
        made->state = state;
        memcpy(made->path, real, strlen(real) + 1);
        made->earlier = atomic_exchange(&root, made);
    }
    free(real);
    return error;
}

/*
 * Brings `root` up to date. It takes no lock, because a fork could leave one held. Threads that
 * race here make the same tree.
 */
static int generate(char scratch[PATH_MAX])
{
    unsigned count = 0;
    const struct device *devices = process_devices(&count);
    const struct root *known = root;
    struct tree tree;

    if (!devices)
        return -errno;

    uint64_t state = state_of(devices, count);

    /* A fabric that has no members may have been swept away, and the tree with it. */
    if (known && known->state == state && access(known->path, F_OK) == 0)
        return 0;

    int error = fabric_directory(process_settings(), scratch) ?: tree_start(&tree);

    if (error)
        return error;
    describe(&tree, devices, count);
    if ((error = tree_publish(&tree, scratch))) {
        log_error("cannot write the view of /sys and /dev to %s: %s", scratch, strerror(-error));
        return error;
    }
    return adopt_root(scratch, state);
}

const char *view_locate_copy(const char *path, char buffer[PATH_MAX])
{
    bool growth = file_growth_begin();
    int error = generate(buffer);
    const struct root *known = root;
    bool is_located = known && snprintf(buffer, PATH_MAX, "%s%s", known->path, path) < PATH_MAX;

    file_growth_end(growth);
    return is_located && !is_shortage(-error) ? buffer : fail_null(-error);
}

/* Only an adapter applies fault rules, which may have taken a port down or a device away. */
static void apply_faults(void)
{
    struct shard *shard =
        process_settings() && !process_nodes() && rule_file_may_have_rules(process_settings())
            ? cm_abi.open_shard()
            : NULL;

    if (shard)
        shard_leave(shard);
}

const char *view_locate(const char *path, char buffer[PATH_MAX])
{
    int saved_errno = errno;
    bool is_real = is_list_of_pci(path) && syscall(SYS_faccessat, AT_FDCWD, path, F_OK) == 0;

    if (!is_real)
        apply_faults();

    const char *located = is_real ? path : view_locate_copy(path, buffer);

    if (!located && is_shortage(errno))
        return NULL;
    errno = saved_errno;
    return located ?: path;
}

void view_hide_root(char *path)
{
    const struct root *known = root;
    const char *prefix = known ? known->path : NULL;
    size_t length = prefix ? strlen(prefix) : 0;

    if (length && strncmp(path, prefix, length) == 0 && path[length] == '/')
        memmove(path, path + length, strlen(path + length) + 1);
}
