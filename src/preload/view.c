#include "preload/view.h"

#include "base/bytes.h"
#include "base/file_growth.h"
#include "base/log.h"
#include "base/random.h"
#include "fabric/fabric.h"
#include "node/identity.h"
#include "preload/preload.h"
#include "preload/tree.h"
#include "preload/view_counters.h"
#include "preload/view_pci.h"
#include "wire/packet.h"

#include <infiniband/verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_cm.h>
#include <stdlib.h>
#include <unistd.h>

/* The character devices are links to /dev/null, so these are its numbers. */
#define NODE_TARGET "/dev/null"
#define NODE_MAJOR  "1"
#define NODE_MINOR  "3"

/* A space stands for the end of a component, and a dollar for the end of the path. */
static const char *const covered[] = {
    "/dev/infiniband ",
    "/sys/class/infiniband ",
    "/sys/class/infiniband_verbs ",
    "/sys/class/misc/rdma_cm ",
    "/sys/class/pci_bus/" PCI_BUS " ",
    "/sys/bus/pci/devices/" PCI_BUS ":",
    "/sys/" PCI_ROOT " ",
    "/sys/class/pci_bus$",
    "/sys/bus/pci/devices$",
};

/* Where the tree is. Other threads may be using an earlier one, so none is ever freed. */
static struct root {
    uint64_t state; /* of the devices, as it shows them */
    const struct root *earlier;
    char path[];
} * _Atomic root;

/* Returns what follows the pattern in the path, or NULL. Doubled slashes count as one. */
static const char *match(const char *path, const char *pattern)
{
    for (; *pattern; pattern++) {
        if (*pattern == ' ')
            return *path == '/' || !*path ? path : NULL;
        if (*pattern == '$')
            return !path[strspn(path, "/")] ? path : NULL;
        if (*path++ != *pattern)
            return NULL;
        while (*pattern == '/' && *path == '/')
            path++;
    }
    return path;
}

/*
 * libc declares paths non-null, so the compiler would drop a plain test from our stand-ins. Yet
 * programs pass NULL, to probe for a system call.
 */
static bool is_null(const char *volatile path)
{
    return !path;
}

bool view_covers(const char *path)
{
    if (is_null(path) || !(match(path, "/sys/") || match(path, "/dev/")))
        return false;
    for (size_t i = 0; i < ARRAY_SIZE(covered); i++) {
        if (match(path, covered[i]))
            return true;
    }
    return false;
}

bool view_is_rdma_cm(const char *path)
{
    const char *rest = is_null(path) ? NULL : match(path, "/dev/infiniband/rdma_cm");

    return rest && !*rest;
}

/* Groups of four digits, as sysfs writes GUIDs and GIDs. */
static void hex_file(struct tree *tree, const char *name, const void *bytes, size_t size)
{
    char text[sizeof(struct wire_gid) / 2 * 5 + 1] = "";

    for (size_t i = 0; i < size / 2; i++)
        snprintf(text + 5 * i, sizeof(text) - 5 * i, ":%04x",
                 load_be16((const uint8_t *)bytes + 2 * i));
    tree_file(tree, name, "%s", text + 1);
}

static void describe_gid(struct tree *tree, const char *port, const struct device *device,
                         unsigned index)
{
    const struct port_gid *entry = &device->port.gids[index];
    char name[12];

    snprintf(name, sizeof(name), "%u", index);
    tree_enter(tree, "%s/gids", port);
    hex_file(tree, name, &entry->gid, sizeof(entry->gid));
    if (wire_gid_is_zero(&entry->gid))
        return;
    tree_enter(tree, "%s/gid_attrs/types", port);
    tree_file(tree, name, entry->protocol == WIRE_ROCE_V1 ? "IB/RoCE v1" : "RoCE v2");
    tree_enter(tree, "%s/gid_attrs/ndevs", port);
    tree_file(tree, name, "%s", device->interface);
}

static void describe_port(struct tree *tree, const char *function, const struct device *device)
{
    bool is_up = device->port.is_up;
    char port[128];

    snprintf(port, sizeof(port), "sys/%s/infiniband/%s/ports/%d", function, device->name,
             DEVICE_PORT);
    tree_enter(tree, "%s", port);
    tree_file(tree, "state", is_up ? "4: ACTIVE" : "1: DOWN");
    tree_file(tree, "phys_state", is_up ? "5: LinkUp" : "3: Disabled");
    tree_file(tree, "link_layer", "Ethernet");
    tree_file(tree, "rate", "%d Gb/sec (4X EDR)", IDENTITY_GBPS);
    tree_file(tree, "cap_mask", "0x%08x", identity_port_capabilities(&device->port));
    tree_file(tree, "lid", "0x0");
    tree_file(tree, "lid_mask_count", "0");
    tree_file(tree, "sm_lid", "0x0");
    tree_file(tree, "sm_sl", "0");
    view_describe_counters(tree, port);
    tree_enter(tree, "%s/pkeys", port);
    tree_file(tree, "0", "%#x", WIRE_DEFAULT_PKEY);
    for (unsigned index = 0; index < DEVICE_GIDS; index++)
        describe_gid(tree, port, device, index);
}

static void describe_adapter(struct tree *tree, const char *function, const struct device *device)
{
    uint8_t guid[sizeof(device->guid)];

    store_be64(guid, device->guid);
    tree_enter(tree, "sys/%s/infiniband/%s", function, device->name);
    tree_link(tree, "device", "../../../%s", strrchr(function, '/') + 1);
    hex_file(tree, "node_guid", guid, sizeof(guid));
    hex_file(tree, "sys_image_guid", guid, sizeof(guid));
    tree_file(tree, "node_type", "%d: CA", IBV_NODE_CA);
    tree_file(tree, "node_desc", "%s", device->name);
    tree_file(tree, "fw_ver", IDENTITY_FIRMWARE);
    tree_file(tree, "hw_rev", "%#x", IDENTITY_HARDWARE);
    tree_file(tree, "hca_type", IDENTITY_BOARD);
    tree_file(tree, "board_id", IDENTITY_BOARD);
    tree_file(tree, "uevent", "NAME=%s", device->name);
    tree_link(tree, "subsystem", "../../../../../class/infiniband");
    tree_enter(tree, "sys/class/infiniband");
    tree_link(tree, device->name, "../../%s/infiniband/%s", function, device->name);
}

static void describe_uverbs(struct tree *tree, const char *function, const struct device *device)
{
    char name[16];

    snprintf(name, sizeof(name), "uverbs%u", device->port.index);
    tree_enter(tree, "sys/%s/infiniband_verbs/%s", function, name);
    tree_link(tree, "device", "../../../%s", strrchr(function, '/') + 1);
    tree_file(tree, "ibdev", "%s", device->name);
    tree_file(tree, "abi_version", "1");
    tree_file(tree, "dev", NODE_MAJOR ":" NODE_MINOR);
    tree_file(tree, "uevent", "MAJOR=" NODE_MAJOR "\nMINOR=" NODE_MINOR "\nDEVNAME=infiniband/%s",
              name);
    tree_link(tree, "subsystem", "../../../../../class/infiniband_verbs");
    tree_enter(tree, "sys/class/infiniband_verbs");
    tree_link(tree, name, "../../%s/infiniband_verbs/%s", function, name);
    tree_enter(tree, "dev/infiniband");
    tree_link(tree, name, NODE_TARGET);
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
    view_describe_bus(tree);
    for (unsigned i = 0; i < count; i++) {
        char function[48];

        snprintf(function, sizeof(function), PCI_ROOT "/" PCI_BUS ":%02x.0", devices[i].port.index);
        view_describe_function(tree, function, &devices[i]);
        describe_adapter(tree, function, &devices[i]);
        describe_port(tree, function, &devices[i]);
        describe_uverbs(tree, function, &devices[i]);
    }
}

/* A hash of everything in the tree that can change while the process runs. */
static uint64_t state_of(const struct device *devices, unsigned count)
{
    uint64_t state[] = {hash_bytes(devices->port.gids, DEVICE_GIDS * sizeof(struct port_gid)),
                        devices->interface_index, 0};

    for (unsigned i = 0; i < count; i++)
        state[2] |= (uint64_t)devices[i].port.is_up << i;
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

const char *view_locate(const char *path, char buffer[PATH_MAX])
{
    int saved_errno = errno;
    bool growth = file_growth_begin();
    int error = generate(buffer);
    const struct root *known = root;
    bool is_located = known && snprintf(buffer, PATH_MAX, "%s%s", known->path, path) < PATH_MAX;

    file_growth_end(growth);
    if (is_shortage(-error))
        return fail_null(-error);
    errno = saved_errno;
    return is_located ? buffer : path;
}

void view_hide_root(char *path)
{
    const struct root *known = root;
    const char *prefix = known ? known->path : NULL;
    size_t length = prefix ? strlen(prefix) : 0;

    if (length && strncmp(path, prefix, length) == 0 && path[length] == '/')
        memmove(path, path + length, strlen(path + length) + 1);
}
