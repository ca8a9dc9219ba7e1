#include "fabric/sweep.h"

#include "base/descriptor.h"
#include "fabric/layout.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* A view of /sys is most of a fabric's size, and is written again when it is needed. */
enum { FABRICS_KEPT = 64, VIEWS_KEPT = 16, SECONDS_KEPT = 24 * 60 * 60 };

struct idle_fabric {
    struct timespec used;
    char name[NAME_MAX + 1];
};

/* A process may be on a node without being a member. */
static bool has_resident(const char *path)
{
    char name[PATH_MAX + sizeof(FABRIC_NODES_FILE)];
    struct flock lock = {.l_type = F_WRLCK};

    snprintf(name, sizeof(name), "%s/" FABRIC_NODES_FILE, path);

    int fd = open(name, O_RDWR | O_CLOEXEC | O_NOFOLLOW);

    if (fd < 0)
        return false;
    fcntl(fd, F_OFD_GETLK, &lock);
    descriptor_discard(fd);
    return lock.l_type != F_UNLCK;
}

/* Returns the claims file, locked against every newcomer; or -1 if the fabric has a process. */
static int seize(const char *path)
{
    char name[PATH_MAX + sizeof(FABRIC_CLAIMS_FILE)];

    snprintf(name, sizeof(name), "%s/" FABRIC_CLAIMS_FILE, path);

    int fd = open(name, O_RDWR | O_CLOEXEC | O_NOFOLLOW);

    if (fd < 0 && errno == ENOENT)
        fd = open(name, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (fd >= 0 && (fcntl(fd, F_SETLK, &(struct flock){.l_type = F_WRLCK}) || has_resident(path))) {
        descriptor_discard(fd);
        utimensat(AT_FDCWD, path, NULL, 0); /* so that it is young when that process is killed */
        return -1;
    }
    return fd;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    remove(path);
    return 0;
}

/* Under another name first, so that nobody finds half of it. */
static void remove_tree(const char *path)
{
    char doomed[PATH_MAX + NAME_MAX + 16];

    snprintf(doomed, sizeof(doomed), "%s~%d", path, getpid());
    nftw(rename(path, doomed) ? path : doomed, remove_entry, 8, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

static void remove_views(const char *path, struct timespec used)
{
    DIR *directory = opendir(path);
    char view[PATH_MAX + NAME_MAX + 1];

    for (const struct dirent *entry; directory && (entry = readdir(directory));) {
        snprintf(view, sizeof(view), "%s/%s", path, entry->d_name);
        if (strncmp(entry->d_name, "view-", strlen("view-")) == 0)
            remove_tree(view);
    }
    if (directory)
        closedir(directory);
    utimensat(AT_FDCWD, path, (struct timespec[]){used, used}, 0);
}

static int compare_newest_first(const void *a, const void *b)
{
    struct timespec left = ((const struct idle_fabric *)a)->used;
    struct timespec right = ((const struct idle_fabric *)b)->used;

    return left.tv_sec != right.tv_sec ? (left.tv_sec < right.tv_sec) - (left.tv_sec > right.tv_sec)
                                       : (int)(right.tv_nsec - left.tv_nsec);
}

static size_t list_others(const char *parent, const char *own, size_t common,
                          struct idle_fabric **list)
{
    DIR *directory = opendir(parent);
    struct stat status;
    size_t count = 0;

    for (const struct dirent *entry; directory && (entry = readdir(directory));) {
        if (strncmp(entry->d_name, own, common) != 0 || strcmp(entry->d_name, own) == 0 ||
            fstatat(dirfd(directory), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) ||
            !S_ISDIR(status.st_mode) || status.st_uid != geteuid() || (status.st_mode & 077))
            continue;

        struct idle_fabric *longer = realloc(*list, (count + 1) * sizeof(**list));

        if (!longer)
            break;
        *list = longer;
        longer[count].used = status.st_mtim;
        memcpy(longer[count++].name, entry->d_name, strlen(entry->d_name) + 1);
    }
    if (directory)
        closedir(directory);
    return count;
}

void fabric_sweep(const char *path, unsigned common)
{
    const char *own = strrchr(path, '/') + 1;
    char parent[NAME_MAX], other[PATH_MAX];
    struct idle_fabric *list = NULL;
    int saved_errno = errno;

    snprintf(parent, sizeof(parent), "%.*s", (int)(own - path), path);
    descriptors_lock();

    size_t count = list_others(parent, own, common - (own - path), &list);

    if (count)
        qsort(list, count, sizeof(*list), compare_newest_first);
    for (size_t i = 0, newer = 0; i < count; i++) {
        snprintf(other, sizeof(other), "%s%s", parent, list[i].name);

        int claims = seize(other);

        if (claims < 0)
            continue;
        if (newer >= FABRICS_KEPT || time(NULL) - list[i].used.tv_sec > SECONDS_KEPT)
            remove_tree(other);
        else if (newer++ >= VIEWS_KEPT)
            remove_views(other, list[i].used);
        descriptor_discard(claims);
    }
    descriptors_unlock();
    free(list);
    errno = saved_errno;
}
