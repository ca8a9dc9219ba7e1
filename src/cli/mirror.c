#include "cli/mirror.h"

#include "cli/cli.h"
#include "node/grafts.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define MARK  ".softhca-sysfs" /* without it, the directory may hold the user's own files */
#define DRAFT ".softhca-draft"

enum { LARGEST_FILE = 4096 };

static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

static int is_child(const struct dirent *entry)
{
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

/* Calls `visit`, which may be NULL, with each chosen entry of a directory. Returns their number. */
static int list(int directory, int (*choose)(const struct dirent *),
                void (*visit)(int directory, const char *name, const char *shown),
                const char *shown)
{
    DIR *stream = fdopendir(openat(directory, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    int count = 0;

    if (!stream)
        die(EXIT_FAILURE, "cannot list the copy of %s: %s", shown, strerror(errno));
    for (const struct dirent *entry; (entry = readdir(stream));) {
        if (choose(entry) && ++count && visit)
            visit(directory, entry->d_name, shown);
    }
    closedir(stream);
    return count;
}

int mirror_open(const char *directory)
{
    int mirror = mkdir(directory, 0755) && errno != EEXIST
                     ? -1
                     : open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    struct stat status;

    if (mirror < 0 || fstat(mirror, &status))
        die(EXIT_FAILURE, "cannot make %s: %s", directory, strerror(errno));
    if (status.st_uid != geteuid() ||
        (faccessat(mirror, MARK, F_OK, 0) && list(mirror, is_child, NULL, "/sys")))
        die(EXIT_FAILURE, "%s must be yours, and be new, empty or made by 'softhca sysfs'",
            directory);

    int mark = openat(mirror, MARK, O_RDONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0444);

    if (mark < 0)
        die(EXIT_FAILURE, "cannot write to %s: %s", directory, strerror(errno));
    if (flock(mark, LOCK_EX | LOCK_NB))
        die(EXIT_FAILURE, "another 'softhca sysfs' is keeping %s", directory);
    return mirror;
}

static int enter(int directory, const char *name)
{
    return openat(directory, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC | O_NOFOLLOW);
}

static void check(bool has_worked, const char *shown)
{
    if (!has_worked)
        die(EXIT_FAILURE, "cannot copy %s: %s", shown, strerror(errno));
}

static void remove_whole(int directory, const char *name, const char *shown)
{
    int inner = enter(directory, name);

    if (inner >= 0) {
        list(inner, is_child, remove_whole, shown);
        close(inner);
    }
    check(!unlinkat(directory, name, inner < 0 ? 0 : AT_REMOVEDIR) || errno == ENOENT, shown);
}

static void remove_if_gone(int directory, const char *name, const char *shown)
{
    char *path = format_text("%s/%s", shown, name);

    if (!path_is_above_graft(path) && lstat(path, &(struct stat){0}) && errno == ENOENT)
        remove_whole(directory, name, shown);
    free(path);
}

static ssize_t read_file(int directory, const char *path, char bytes[LARGEST_FILE])
{
    int fd = openat(directory, path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
    ssize_t size = fd < 0 ? -1 : read(fd, bytes, LARGEST_FILE);

    if (fd >= 0)
        close(fd);
    return size;
}

static void copy_file(int mirror, int directory, const char *name, const char *shown)
{
    char now[LARGEST_FILE], before[LARGEST_FILE];
    ssize_t size = read_file(AT_FDCWD, shown, now);

    if (size < 0 || (read_file(directory, name, before) == size && !memcmp(now, before, size)))
        return;

    int draft = openat(mirror, DRAFT, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0444);

    check(draft >= 0 && write(draft, now, size) == size && !close(draft) &&
              !renameat(mirror, DRAFT, directory, name),
          shown);
}

static void make_link(int mirror, int directory, const char *name, const char *target)
{
    char before[PATH_MAX] = "";

    if (readlinkat(directory, name, before, sizeof(before) - 1) < 0 || strcmp(before, target) != 0)
        check(!symlinkat(target, mirror, DRAFT) && !renameat(mirror, DRAFT, directory, name), name);
}

static void update_directory(int mirror, int directory, const char *shown);

static void update_entry(int mirror, int directory, const char *parent, const char *name)
{
    char *shown = format_text("%s/%s", parent, name), target[PATH_MAX] = "";
    struct stat status = {0};

    if (path_is_grafted(shown))
        lstat(shown, &status); /* a device may have gone meanwhile */
    else if (path_is_above_graft(shown))
        status.st_mode = S_IFDIR;
    else
        make_link(mirror, directory, name, shown);
    if (S_ISREG(status.st_mode)) {
        copy_file(mirror, directory, name, shown);
    } else if (S_ISLNK(status.st_mode) && readlink(shown, target, sizeof(target) - 1) > 0) {
        make_link(mirror, directory, name, target);
    } else if (S_ISDIR(status.st_mode)) {
        int inner = mkdirat(directory, name, 0755) && errno != EEXIST ? -1 : enter(directory, name);

        check(inner >= 0, shown);
        update_directory(mirror, inner, shown);
        close(inner);
    }
    free(shown);
}

/* Not every graft is listed, and a machine may lack the directories above one. */
static void update_unlisted(int mirror, int directory, const char *shown, bool has_listing)
{
    for (const struct graft *graft = grafts; graft < grafts + GRAFTS; graft++) {
        const char *rest = path_after(graft->parent, shown);

        if (!rest)
            continue;

        char *path =
            format_text("%.*s", (int)(rest + strcspn(rest, "/") - graft->parent), graft->parent);

        if (!*rest && (!graft->is_listed || !has_listing))
            update_entry(mirror, directory, shown, graft->name);
        else if (*rest && (!has_listing || !kernel_has(path)))
            update_entry(mirror, directory, shown, strrchr(path, '/') + 1);
        free(path);
    }
}

static void update_directory(int mirror, int directory, const char *shown)
{
    struct dirent **entries = NULL;
    int count = scandir(shown, &entries, is_visible, alphasort);

    for (int i = 0; i < count; i++) {
        update_entry(mirror, directory, shown, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    update_unlisted(mirror, directory, shown, count >= 0);
    list(directory, is_visible, remove_if_gone, shown);
}

void mirror_update(int mirror)
{
    unlinkat(mirror, DRAFT, 0);
    update_directory(mirror, mirror, "/sys");
}
