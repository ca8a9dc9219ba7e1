#include "node/grafts.h"

#include <string.h>

const struct graft grafts[GRAFTS] = {
    {"/dev", "infiniband", true},
    {"/sys/class", "infiniband", true},
    {"/sys/class", "infiniband_mad", true},
    {"/sys/class", "infiniband_verbs", true},
    {"/sys/class/misc", "rdma_cm", true},
    {"/sys/class/pci_bus", PCI_BUS, true},
    {"/sys/bus/pci/devices", PCI_BUS ":", true},
    /* find(1) leaves a tree as deep as this by "..", and stops if that is not where it came from.
     */
    {"/sys/devices", "pci" PCI_BUS, false},
};

bool graft_is_named(const struct graft *graft, const char *path)
{
    if (*path != *graft->name)
        return false;

    size_t length = strlen(graft->name);

    return strncmp(path, graft->name, length) == 0 &&
           (graft->name[length - 1] == ':' || path[length] == '/' || !path[length]);
}

const char *path_after(const char *path, const char *directory)
{
    for (; *directory; directory++) {
        if (*path++ != *directory)
            return NULL;
        while (*directory == '/' && *path == '/')
            path++;
    }
    return *path == '/' || !*path ? path + strspn(path, "/") : NULL;
}

bool path_is_grafted(const char *path)
{
    for (const struct graft *graft = grafts; graft < grafts + GRAFTS; graft++) {
        const char *rest = path_after(path, graft->parent);

        if (rest && graft_is_named(graft, rest))
            return true;
    }
    return false;
}

bool path_is_above_graft(const char *path)
{
    for (const struct graft *graft = grafts; graft < grafts + GRAFTS; graft++)
        if (path_after(graft->parent, path))
            return true;
    return false;
}
