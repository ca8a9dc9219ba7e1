#include "preload/entrances.h"

#include "base/portable.h"
#include "base/random.h"
#include "node/grafts.h"
#include "preload/view.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

enum { UNKNOWN, ABSENT };

static uint64_t identity_in(const struct stat *status)
{
    return hash_numbers((uint64_t[]){status->st_dev, status->st_ino}, 2) | 2;
}

/* Of the file that the kernel finds; or ABSENT. An empty path means `at` itself. */
static uint64_t identity_of(int at, const char *path)
{
    int saved_errno = errno;
    struct stat status;
    bool is_there = syscall(SYS_newfstatat, at, path, &status, AT_EMPTY_PATH) == 0;

    errno = saved_errno;
    return is_there ? identity_in(&status) : ABSENT;
}

/* Every listing of any directory ends here, so each parent is looked up only once. */
static bool is_parent_of(const struct graft *graft, uint64_t identity)
{
    static _Atomic uint64_t parents[GRAFTS];

    if (parents[graft - grafts] == UNKNOWN)
        parents[graft - grafts] = identity_of(AT_FDCWD, graft->parent);
    return identity != ABSENT && parents[graft - grafts] == identity;
}

/* The first component from here on that has a graft's name, or NULL. */
static const char *find_name(const char *path)
{
    for (; *(path += strspn(path, "/")); path += strcspn(path, "/"))
        for (const struct graft *graft = grafts; graft < grafts + GRAFTS; graft++)
            if (graft_is_named(graft, path))
                return path;
    return NULL;
}

bool entrance_may_be_in(const char *path)
{
    return !path_is_null(path) && find_name(path) && !view_covers(path);
}

const char *entrance_resolve(int at, const char *path, char buffer[PATH_MAX])
{
    for (const char *name = path; (name = find_name(name)) && name - path < PATH_MAX;
         name += strcspn(name, "/")) {
        memcpy(buffer, path, name - path);
        buffer[name - path] = '\0';

        uint64_t identity = identity_of(at, buffer);

        for (const struct graft *graft = grafts; graft < grafts + GRAFTS; graft++)
            if (graft_is_named(graft, name) && is_parent_of(graft, identity))
                return snprintf(buffer, PATH_MAX, "%s/%s", graft->parent, name) < PATH_MAX ? buffer
                                                                                           : path;
    }
    return path;
}

static const char *listed_parent(uint64_t identity)
{
    for (const struct graft *graft = grafts; graft < grafts + GRAFTS; graft++)
        if (graft->is_listed && is_parent_of(graft, identity))
            return graft->parent;
    return NULL;
}

const char *entrance_at(int at, const char *path)
{
    return listed_parent(identity_of(at, path));
}

const char *entrance_with(const struct stat *status)
{
    return listed_parent(identity_in(status));
}

bool entrance_is_below(const char *path)
{
    static const char *const above[] = {"/", "/sys", "/sys/bus", "/sys/bus/pci"};
    uint64_t identity = identity_of(AT_FDCWD, path);

    for (size_t i = 0; i < ARRAY_SIZE(above); i++)
        if (identity != ABSENT && identity == identity_of(AT_FDCWD, above[i]))
            return true;
    return listed_parent(identity);
}

bool entrance_lacks(const char *parent, const char *name)
{
    char path[NAME_MAX + 32];

    snprintf(path, sizeof(path), "%s/%s", parent, name);
    return path_is_grafted(path) && identity_of(AT_FDCWD, path) == ABSENT;
}
