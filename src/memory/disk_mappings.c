/*
 * Reading /proc at each registration would be slow. So the stand-in for mmap() notes where it has
 * mapped such files, and /proc is read only for a range that has a note.
 */
#include "memory/disk_mappings.h"

#include "memory/mappings.h"

#include <linux/magic.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <sys/statfs.h>

/* A new note overwrites the oldest. Notes take no lock and may be torn, so each is only a hint. */
enum { NOTES = 1024 };

static struct note {
    _Atomic uintptr_t start, end;
    _Atomic ino_t inode;
} notes[NOTES];
static atomic_uint notes_made;

static void add(uintptr_t start, size_t length, ino_t inode)
{
    struct note *note = &notes[notes_made++ % NOTES];

    note->start = start;
    note->end = start + length;
    note->inode = inode;
}

static const struct note *next_in(const struct note *after, uintptr_t start, uintptr_t end)
{
    const struct note *limit = notes + MIN(notes_made, NOTES);

    for (const struct note *note = after ? after + 1 : notes; note < limit; note++)
        if (note->start < end && note->end > start)
            return note;
    return NULL;
}

static bool is_written_back(unsigned type)
{
    return type != TMPFS_MAGIC && type != HUGETLBFS_MAGIC && type != RAMFS_MAGIC &&
           type != ANON_INODE_FS_MAGIC && type != SYSFS_MAGIC && type != PROC_SUPER_MAGIC;
}

void disk_mappings_note(int fd, uintptr_t start, size_t length)
{
    int saved_errno = errno;
    struct statfs system;
    struct stat file;

    if (!fstatfs(fd, &system) && is_written_back(system.f_type) && !fstat(fd, &file) &&
        S_ISREG(file.st_mode))
        add(start, length, file.st_ino);
    errno = saved_errno;
}

void disk_mappings_follow(uintptr_t from, uintptr_t to, size_t length)
{
    const struct note *note = next_in(NULL, from, from + 1);

    if (note)
        add(to, length, note->inode);
}

static bool is_noted(const struct mapping *mapping)
{
    for (const struct note *note = NULL; (note = next_in(note, mapping->start, mapping->end));)
        if (note->inode == mapping->inode)
            return true;
    return false;
}

bool disk_mappings_overlap(uintptr_t start, size_t length)
{
    if (!next_in(NULL, start, start + length))
        return false;

    int saved_errno = errno;
    struct mappings mappings;
    bool overlaps = false;

    mappings_read_range(&mappings, start, start + length);
    for (const struct mapping *at = mappings.list; at < mappings.list + mappings.count; at++)
        overlaps |= at->is_shared && at->end > start && at->start < start + length && is_noted(at);
    mappings_free(&mappings);
    errno = saved_errno;
    return overlaps;
}
