#include "preload/view_port.h"

#include "adapter/management/management.h"
#include "base/bytes.h"
#include "node/identity.h"

#include <stdlib.h>

enum port_file { STATE, PHYSICAL, CAPABILITIES, LID, LMC, MANAGER_LID, MANAGER_SL, GID, PKEY };

/* The last two are directories, with a file for each index. */
static const char *const names[] = {
    [STATE] = "state",
    [PHYSICAL] = "phys_state",
    [CAPABILITIES] = "cap_mask",
    [LID] = "lid",
    [LMC] = "lid_mask_count",
    [MANAGER_LID] = "sm_lid",
    [MANAGER_SL] = "sm_sl",
    [GID] = "gids",
    [PKEY] = "pkeys",
};

const char *view_format_hex(const void *bytes, size_t size, char text[VIEW_TEXT_SIZE])
{
    for (size_t i = 0; i < size / 2; i++)
        snprintf(text + 5 * i, VIEW_TEXT_SIZE - 5 * i, i + 1 < size / 2 ? "%04x:" : "%04x",
                 load_be16((const uint8_t *)bytes + 2 * i));
    return text;
}

static const char *format(const struct port *port, enum port_file file, unsigned index,
                          char text[VIEW_TEXT_SIZE])
{
    static const char *const states[8] = {"NOP", "DOWN", "INIT", "ARMED", "ACTIVE"};
    static const char *const physical_states[] = {[PHYSICAL_POLLING] = "Polling",
                                                  [PHYSICAL_DISABLED] = "Disabled",
                                                  [PHYSICAL_LINK_UP] = "LinkUp"};
    const struct subnet_port *record = port_record(port);
    unsigned state = file == STATE ? port_state(port) : port_physical_state(port);
    struct port_gid entry = port_gid(port, index);

    switch (file) {
    case STATE:
    case PHYSICAL:
        snprintf(text, VIEW_TEXT_SIZE, "%u: %s", state,
                 file == STATE ? states[state % 8] ?: "UNKNOWN" : physical_states[state]);
        break;
    case CAPABILITIES:
        snprintf(text, VIEW_TEXT_SIZE, "0x%08x", identity_port_capabilities(port));
        break;
    case LID:
    case MANAGER_LID:
        snprintf(text, VIEW_TEXT_SIZE, "0x%x", file == LID ? record->lid : record->manager_lid);
        break;
    case LMC:
    case MANAGER_SL:
        snprintf(text, VIEW_TEXT_SIZE, "%u",
                 file == LMC ? record->lmc : record->manager_service_level);
        break;
    case GID:
        return view_format_hex(&entry.gid, sizeof(entry.gid), text);
    case PKEY:
        snprintf(text, VIEW_TEXT_SIZE, "0x%04x", record->pkeys[index % SUBNET_PKEYS]);
        break;
    }
    return text;
}

/* An InfiniBand port's tree is that of a blank port, so that it never has to change. */
static const char *format_for_tree(const struct port *port, enum port_file file, unsigned index,
                                   char text[VIEW_TEXT_SIZE])
{
    static const struct port blank;

    return format(port->subnet ? &blank : port, file, index, text);
}

static void describe_table(struct tree *tree, const char *directory, const struct port *port,
                           enum port_file file, unsigned count)
{
    char name[12], text[VIEW_TEXT_SIZE];

    tree_enter(tree, "%s/%s", directory, names[file]);
    for (unsigned index = 0; index < count; index++) {
        snprintf(name, sizeof(name), "%u", index);
        tree_file(tree, name, "%s", format_for_tree(port, file, index, text));
    }
}

static void describe_gid_attributes(struct tree *tree, const char *directory,
                                    const struct device *device, unsigned index)
{
    struct port_gid entry = port_gid(&device->port, index);
    char name[12];

    if (device->port.subnet ? index : wire_gid_is_zero(&entry.gid))
        return;
    snprintf(name, sizeof(name), "%u", index);
    tree_enter(tree, "%s/gid_attrs/types", directory);
    tree_file(tree, name, entry.protocol == WIRE_ROCE_V2 ? "RoCE v2" : "IB/RoCE v1");
    tree_enter(tree, "%s/gid_attrs/ndevs", directory);
    if (!device->port.subnet)
        tree_file(tree, name, "%s", device->interface);
}

void view_describe_port(struct tree *tree, const char *directory, const struct device *device)
{
    const struct port *port = &device->port;
    char text[VIEW_TEXT_SIZE];

    tree_enter(tree, "%s", directory);
    tree_file(tree, "link_layer", port->subnet ? "InfiniBand" : "Ethernet");
    tree_file(tree, "rate", "%d Gb/sec (4X EDR)", IDENTITY_GBPS);
    for (enum port_file file = 0; file < GID; file++)
        tree_file(tree, names[file], "%s", format_for_tree(port, file, 0, text));
    describe_table(tree, directory, port, PKEY, port_pkey_count(port));
    describe_table(tree, directory, port, GID, port->gid_count);
    for (unsigned index = 0; index < port->gid_count; index++)
        describe_gid_attributes(tree, directory, device, index);
}

static bool ends_in(const char *path, const char *end, const char *name)
{
    size_t length = strlen(name);

    return (size_t)(end - path) >= length && memcmp(end - length, name, length) == 0 &&
           (end - length == path || *(end - length - 1) == '/');
}

/* Returns the file, or -ENOENT. A bare number may be in either table. */
static int file_at(const char *path, const char **name)
{
    const char *slash = strrchr(path, '/'), *end = path + strlen(path);

    *name = slash ? slash + 1 : path;

    bool is_number = **name && (*name)[strspn(*name, "0123456789")] == '\0';

    if (is_number && !slash)
        return GID;
    for (int file = is_number ? GID : 0; file <= (is_number ? PKEY : MANAGER_SL); file++)
        if (ends_in(path, is_number ? slash : end, names[file]))
            return file;
    return -ENOENT;
}

bool view_names_port_file(const char *path)
{
    const char *name;

    return file_at(path, &name) >= 0;
}

bool view_read_port_file(const struct device *device, const char *path, char text[VIEW_TEXT_SIZE],
                         char in_tree[VIEW_TEXT_SIZE])
{
    const char *name;
    int file = file_at(path, &name);

    if (file < 0 || !device->port.subnet)
        return false;
    if (file == CAPABILITIES)
        manager_marks_check(process_residence());
    format(&device->port, file, strtoul(name, NULL, 10), text);
    format_for_tree(&device->port, file, strtoul(name, NULL, 10), in_tree);
    return true;
}
