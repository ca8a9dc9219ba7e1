/* Stand-ins for glob(), nftw() and ftw(), whose own calls inside libc bypass the other stand-ins.
 */

/* These would rename the very functions that are defined here. */
#undef _FILE_OFFSET_BITS
#undef _TIME_BITS

#include "preload/entrances.h"
#include "preload/preload.h"
#include "preload/view.h"

#include <dirent.h>
#include <ftw.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>

typedef int new_visitor(const char *path, const struct stat *status, int type, struct FTW *place);
typedef int old_visitor(const char *path, const struct stat *status, int type);

NEXT_AT(nftw, "GLIBC_2.3.3")
NEXT(ftw)

/* One call of libc's nftw(), for the program's start or for a graft below that. */
struct walk {
    new_visitor *visit;
    old_visitor *visit_old; /* in its place, for ftw() */
    int descriptors, flags;
    const char *shown; /* the start as the program must see it; NULL if that is where it is */
    size_t real_length;
    int level; /* of the start */
};

static __thread const struct walk *current __attribute__((tls_model("initial-exec")));

static int visit_any(const char *path, const struct stat *status, int type, struct FTW *place);

static size_t length_without_slashes(const char *path)
{
    size_t length = strlen(path);

    while (length > 1 && path[length - 1] == '/')
        length--;
    return length;
}

static int walk_from(const char *real, struct walk walk)
{
    const struct walk *outer = current;

    walk.real_length = length_without_slashes(real);
    current = &walk;

    int result = next_nftw()(real, visit_any, walk.descriptors, walk.flags);

    current = outer;
    return result;
}

static int walk_grafts(const struct walk *outer, const char *parent, const char *path, int level)
{
    char buffer[PATH_MAX], real[PATH_MAX + NAME_MAX + 1], shown[PATH_MAX + NAME_MAX + 1];
    const char *copy = view_locate_copy(parent, buffer);
    DIR *ours = copy ? opendir(copy) : NULL;
    struct walk walk = *outer;
    int result = 0;

    walk.shown = shown;
    walk.level = level + 1;
    for (const struct dirent *entry; ours && !result && (entry = readdir(ours));) {
        if (!entrance_lacks(parent, entry->d_name))
            continue;
        snprintf(real, sizeof(real), "%s/%s", copy, entry->d_name);
        snprintf(shown, sizeof(shown), "%.*s/%s", (int)length_without_slashes(path), path,
                 entry->d_name);
        result = walk_from(real, walk);
    }
    if (ours)
        closedir(ours);
    return result;
}

static int report(const struct walk *walk, const char *path, const struct stat *status, int type,
                  struct FTW *place)
{
    if (walk->visit)
        return walk->visit(path, status, type, place);
    return walk->visit_old(path, status, type == FTW_SLN ? FTW_NS : type);
}

static int visit_in_view(const struct walk *walk, const char *path, const struct stat *status,
                         int type, int level)
{
    char shown[2 * PATH_MAX];

    snprintf(shown, sizeof(shown), "%.*s%s", (int)length_without_slashes(walk->shown), walk->shown,
             level ? path + walk->real_length : "");

    const char *slash = strrchr(shown, '/');
    struct FTW place = {.base = slash ? (int)(slash + 1 - shown) : 0, .level = walk->level + level};

    return report(walk, shown, status, type, &place);
}

static int visit_any(const char *path, const struct stat *status, int type, struct FTW *place)
{
    const struct walk *walk = current;

    if (walk->shown)
        return visit_in_view(walk, path, status, type, place->level);

    const char *parent = type == FTW_D || type == FTW_DP ? entrance_with(status) : NULL;
    int result = parent && type == FTW_DP ? walk_grafts(walk, parent, path, place->level) : 0;

    result = result ?: report(walk, path, status, type, place);
    return result ?: parent && type == FTW_D ? walk_grafts(walk, parent, path, place->level) : 0;
}

static bool concerns_view(const char *path)
{
    return view_covers(path) || entrance_may_be_in(path) || entrance_is_below(path);
}

static OUT_OF_LINE int walk_tree(const char *path, struct walk walk)
{
    char resolved[PATH_MAX], located[PATH_MAX];
    const char *real = entrance_resolve(AT_FDCWD, path, resolved);

    if (view_covers(real) && !(real = view_locate(real, located)))
        return -1;
    walk.shown = real == located ? path : NULL;
    return walk_from(walk.shown ? real : path, walk);
}

static int walk_new(const char *path, new_visitor *visit, int descriptors, int flags)
{
    if (!concerns_view(path))
        return next_nftw()(path, visit, descriptors, flags);
    return walk_tree(path,
                     (struct walk){.visit = visit, .descriptors = descriptors, .flags = flags});
}

static int walk_old(const char *path, old_visitor *visit, int descriptors)
{
    if (!concerns_view(path))
        return next_ftw()(path, visit, descriptors);
    return walk_tree(path, (struct walk){.visit_old = visit, .descriptors = descriptors});
}

EXPORT int nftw(const char *path, new_visitor *visit, int descriptors, int flags)
{
    return walk_new(path, visit, descriptors, flags);
}

EXPORT int ftw(const char *path, old_visitor *visit, int descriptors)
{
    return walk_old(path, visit, descriptors);
}

#ifdef __GLIBC__ /* musl's glob() cannot be given other functions */
_Static_assert(sizeof(struct stat) == sizeof(struct stat64), "the twins are one function");

EXPORT int nftw64(const char *path, __nftw64_func_t visit, int descriptors, int flags)
{
    return walk_new(path, (new_visitor *)visit, descriptors, flags);
}

EXPORT int ftw64(const char *path, __ftw64_func_t visit, int descriptors)
{
    return walk_old(path, (old_visitor *)visit, descriptors);
}

/* Ours has this version too (verbs/exports.map): callers of the older one leave gl_lstat unset. */
NEXT_AT(glob, "GLIBC_2.27")

static void *open_directory(const char *path)
{
    return opendir(path);
}

static struct dirent *read_directory(void *stream)
{
    return readdir(stream);
}

static void close_directory(void *stream)
{
    closedir(stream);
}

static int match(const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *found)
{
    if (flags & GLOB_ALTDIRFUNC)
        return next_glob()(pattern, flags, on_error, found);
    found->gl_opendir = open_directory;
    found->gl_readdir = read_directory;
    found->gl_closedir = close_directory;
    found->gl_stat = stat;
    found->gl_lstat = lstat;

    int result = next_glob()(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);

    found->gl_flags &= ~GLOB_ALTDIRFUNC;
    return result;
}

EXPORT int glob(const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *found)
{
    return match(pattern, flags, on_error, found);
}

EXPORT int glob64(const char *pattern, int flags, int (*on_error)(const char *, int),
                  glob64_t *found)
{
    return match(pattern, flags, on_error, (glob_t *)found);
}
#endif
