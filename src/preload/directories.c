/* Stand-ins for listing a directory. A graft's parent lists our entries after its own. */

/* These would rename the very functions that are defined here. */
#undef _FILE_OFFSET_BITS
#undef _TIME_BITS

#include "base/descriptor.h"
#include "base/list.h"
#include "preload/entrances.h"
#include "preload/preload.h"
#include "preload/view.h"

#include <dirent.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* A stream that has reached the end of the real entries. */
struct sequel {
    struct list node;
    DIR *stream, *ours;
    const char *parent;
};

/* Under the descriptors' lock, which no fork leaves held. */
static struct list sequels = {&sequels, &sequels};
static atomic_uint sequel_count;

NEXT(readdir)
NEXT(closedir)
NEXT(rewinddir)
NEXT(seekdir)
NEXT(scandir)

static struct sequel *find_sequel(const DIR *stream)
{
    struct sequel *found = NULL;

    if (likely(!sequel_count))
        return NULL;
    descriptors_lock();
    list_for_each (node, &sequels)
        if (container_of(node, struct sequel, node)->stream == stream)
            found = container_of(node, struct sequel, node);
    descriptors_unlock();
    return found;
}

static OUT_OF_LINE struct sequel *start_sequel(DIR *stream, const char *parent)
{
    char buffer[PATH_MAX];
    const char *copy = view_locate_copy(parent, buffer);
    struct sequel *sequel = copy ? malloc(sizeof(*sequel)) : NULL;
    DIR *ours = sequel ? opendir(copy) : NULL;

    if (!ours) {
        free(sequel);
        return NULL;
    }
    *sequel = (struct sequel){.stream = stream, .ours = ours, .parent = parent};
    descriptors_lock();
    list_append(&sequels, &sequel->node);
    sequel_count++;
    descriptors_unlock();
    return sequel;
}

static void end_sequel(const DIR *stream)
{
    struct sequel *sequel = find_sequel(stream);
    int saved_errno = errno;

    if (!sequel)
        return;
    descriptors_lock();
    list_remove(&sequel->node);
    sequel_count--;
    descriptors_unlock();
    next_closedir()(sequel->ours);
    free(sequel);
    errno = saved_errno;
}

static struct dirent *read_sequel(DIR *stream)
{
    struct sequel *sequel = find_sequel(stream);
    const char *parent = sequel ? NULL : entrance_at(dirfd(stream), "");
    struct dirent *entry = NULL;

    if (parent)
        sequel = start_sequel(stream, parent);
    while (sequel && (entry = next_readdir()(sequel->ours)) &&
           !entrance_lacks(sequel->parent, entry->d_name))
        continue;
    return entry;
}

static struct dirent *read_entry(DIR *stream)
{
    int saved_errno = errno;

    errno = 0;

    struct dirent *entry = next_readdir()(stream);

    if (!entry && errno)
        return NULL;
    entry = entry ?: read_sequel(stream);
    errno = saved_errno;
    return entry;
}

EXPORT struct dirent *readdir(DIR *stream)
{
    return read_entry(stream);
}

EXPORT int closedir(DIR *stream)
{
    end_sequel(stream);
    return next_closedir()(stream);
}

EXPORT void rewinddir(DIR *stream)
{
    end_sequel(stream);
    next_rewinddir()(stream);
}

EXPORT void seekdir(DIR *stream, long position)
{
    end_sequel(stream);
    next_seekdir()(stream, position);
}

typedef int entry_filter(const struct dirent *entry);
typedef int entry_order(const struct dirent **a, const struct dirent **b);

/* Returns how many entries it has copied, or -1 for lack of memory. */
static int collect(DIR *stream, struct dirent ***entries, entry_filter *filter)
{
    int count = 0;

    *entries = NULL;
    for (const struct dirent *entry; (entry = read_entry(stream));) {
        if (filter && !filter(entry))
            continue;

        struct dirent **longer = reallocarray(*entries, count + 1, sizeof(struct dirent *));

        *entries = longer ?: *entries;
        if (!longer || !(longer[count] = malloc(entry->d_reclen))) {
            while (count--)
                free((*entries)[count]);
            free(*entries);
            return -1;
        }
        memcpy(longer[count++], entry, entry->d_reclen);
    }
    return count;
}

/* libc's own does not call our opendir() or readdir(). */
static int scan(const char *path, struct dirent ***out, entry_filter *filter, entry_order *order)
{
    if (!view_covers(path) && !entrance_may_be_in(path) && !entrance_at(AT_FDCWD, path))
        return next_scandir()(path, out, filter, order);

    DIR *stream = opendir(path);
    struct dirent **entries;

    if (!stream)
        return -1;

    int count = collect(stream, &entries, filter);

    closedir(stream);
    if (count < 0)
        return fail_minus_one(ENOMEM);
    if (order && count)
        qsort(entries, count, sizeof(struct dirent *), (int (*)(const void *, const void *))order);
    *out = entries;
    return count;
}

EXPORT int scandir(const char *path, struct dirent ***out, entry_filter *filter, entry_order *order)
{
    return scan(path, out, filter, order);
}

#ifdef __GLIBC__
_Static_assert(sizeof(struct dirent) == sizeof(struct dirent64), "the twins are one function");

EXPORT struct dirent64 *readdir64(DIR *stream)
{
    return (struct dirent64 *)read_entry(stream);
}

EXPORT int scandir64(const char *path, struct dirent64 ***out,
                     int (*filter)(const struct dirent64 *),
                     int (*order)(const struct dirent64 **, const struct dirent64 **))
{
    return scan(path, (struct dirent ***)out, (entry_filter *)filter, (entry_order *)order);
}
#endif
