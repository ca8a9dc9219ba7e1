#include "memory/page_file.h"

#include "base/descriptor.h"
#include "base/file_growth.h"
#include "base/raw_memory.h"
#include "base/segment.h"
#include "memory/guarded.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

/* Pages move in steps of this size, since each step exists twice while it is copied. */
#define MOVE_STEP (64U << 20)
/* Half of Linux's default limit: each move may split a mapping in three. */
#define MAX_MAPPINGS         32000
#define TAKES_BETWEEN_COUNTS 512

static bool transfer(long call, int fd, uintptr_t address, size_t length, uint64_t offset)
{
    if (!descriptor_is_kept(fd))
        return false;
    for (long part; length; address += part, offset += part, length -= part)
        if ((part = syscall(call, fd, address, length, offset)) <= 0)
            return false;
    return true;
}

int page_file_create(struct page_file *file)
{
    struct stat status;
    int fd = segment_create("softhca-pages", PAGE_FILE_SIZE);

    if (fd < 0 || fstat(fd, &status))
        return fd < 0 ? fd : -errno;
    *file = (struct page_file){.fd = fd, .device = status.st_dev, .inode = status.st_ino};
    return 0;
}

static bool is_of_file(const struct page_file *file, const struct mapping *mapping)
{
    return mapping->inode == file->inode && mapping->device == file->device;
}

/* Returns the address of a private copy, or 0. */
static uintptr_t copy_out(const struct page_file *file, uint64_t offset, size_t length,
                          int protection)
{
    uintptr_t copy = raw_map(0, length, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);

    if (!copy)
        return 0;
    if (transfer(SYS_pread64, file->fd, copy, length, offset) &&
        raw_protect(copy, length, protection))
        return copy;
    raw_unmap(copy, length);
    return 0;
}

/* One mremap() replaces the pages, so that another thread never finds them unmapped. */
static bool put_in_place(uintptr_t copy, uintptr_t address, size_t length)
{
    if (copy && raw_remap(copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, address))
        return true;
    if (copy)
        raw_unmap(copy, length);
    return false;
}

/* `start` and `end` are offsets in the file. */
static bool make_private(const struct page_file *file, const struct mapping *mapping,
                         uint64_t start, uint64_t end)
{
    end = MIN(end, mapping->offset + (mapping->end - mapping->start));
    for (uint64_t at = MAX(start, mapping->offset); at < end; at += MOVE_STEP) {
        size_t length = MIN(end - at, MOVE_STEP);

        if (!put_in_place(copy_out(file, at, length, mapping->protection),
                          mapping->start + (at - mapping->offset), length))
            return false;
    }
    return true;
}

static bool has_data(const struct page_file *file, uintptr_t start, uintptr_t end)
{
    off_t data = start < end ? lseek(file->fd, (off_t)start, SEEK_DATA) : -1;

    return data >= 0 && (uintptr_t)data < end;
}

/* Reads all mappings only if part of the file's range is not mapped at its own address. */
static bool read_mappings_of(const struct page_file *file, struct mappings *mappings,
                             uintptr_t start, uintptr_t end)
{
    bool is_read = mappings_read_range(mappings, start, end), may_be_elsewhere = false;

    for (size_t i = 0; i < mappings->count && start < end; i++) {
        const struct mapping *mapping = &mappings->list[i];

        if (!is_of_file(file, mapping) || mapping->offset != mapping->start ||
            mapping->end <= start)
            continue;
        may_be_elsewhere |= has_data(file, start, MIN(mapping->start, end));
        start = mapping->end;
    }
    if (!may_be_elsewhere && !has_data(file, start, end))
        return is_read;
    mappings_free(mappings);
    return mappings_read(mappings, UINTPTR_MAX);
}

bool page_file_give_back(struct page_file *file, uintptr_t start, uintptr_t end)
{
    struct mappings mappings;
    bool is_private = read_mappings_of(file, &mappings, start, end);

    for (size_t i = 0; is_private && i < mappings.count; i++)
        if (is_of_file(file, &mappings.list[i]))
            is_private = make_private(file, &mappings.list[i], start, end);
    mappings_free(&mappings);
    if (is_private && descriptor_is_kept(file->fd))
        syscall(SYS_fallocate, file->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start,
                end - start);
    return is_private;
}

void page_file_rejoin(uintptr_t start, uintptr_t end)
{
    struct mappings mappings;
    uintptr_t plain_until = start;
    unsigned parts = 0;

    mappings_read_range(&mappings, start, end);
    for (const struct mapping *at = mappings.list; at < mappings.list + mappings.count; at++) {
        if (at->start <= plain_until && at->end > plain_until && at->kind != MAPPING_OTHER &&
            at->protection == (PROT_READ | PROT_WRITE)) {
            plain_until = at->end;
            parts++;
        }
    }
    mappings_free(&mappings);

    uintptr_t copy = plain_until >= end && parts > 1 ? raw_map_unlocked(end - start, -1, 0) : 0;

    if (copy && guarded_copy((void *)copy, (void *)start, end - start))
        put_in_place(copy, start, end - start);
    else if (copy)
        raw_unmap(copy, end - start);
}

static const char *find_obstacle(const struct page_file *file, const struct mappings *mappings,
                                 uintptr_t start, uintptr_t end)
{
    uintptr_t this_stack = (uintptr_t)__builtin_frame_address(0), covered = start;

    for (size_t i = 0; i < mappings->count; i++) {
        const struct mapping *mapping = &mappings->list[i];
        bool is_ours = is_of_file(file, mapping);

        if (is_ours && mapping->offset != mapping->start && mapping->offset < end &&
            mapping->offset + (mapping->end - mapping->start) > start)
            return "registered memory that was here has been moved with mremap";
        if (mapping->end <= start || mapping->start >= end)
            continue;
        if (mapping->start <= covered)
            covered = mapping->end;
        if (is_ours && mapping->offset == mapping->start)
            continue;
        if (mapping->kind == MAPPING_OTHER)
            return "it is shared already, or maps a file or huge pages";
        if (mapping->kind == MAPPING_STACK ||
            (mapping->start <= this_stack && this_stack < mapping->end))
            return "it is on a stack";
        if (mapping->protection != (PROT_READ | PROT_WRITE))
            return "it is not plain read-write memory";
    }
    return covered < end || end > PAGE_FILE_SIZE ? "not all of it is mapped" : NULL;
}

static bool move_in(const struct page_file *file, uintptr_t start, uintptr_t end)
{
    for (uintptr_t at = start; at < end; at += MOVE_STEP) {
        size_t length = MIN(end - at, MOVE_STEP);

        if (!transfer(SYS_pwrite64, file->fd, at, length, at) ||
            !raw_map(at, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | MAP_POPULATE,
                     file->fd, at))
            return false;
        /*
         * A child gets copies in its fork handler. Until then it must not reach the parent's pages.
         */
        raw_advise(at, length, MADV_DONTFORK);
    }
    return true;
}

/* Counting takes long, so it is done again only when half of the room may have been used up. */
static bool has_room_for_mappings(struct page_file *file)
{
    if (!file->takes_until_count) {
        struct mappings mappings;

        mappings_read(&mappings, UINTPTR_MAX);
        file->has_room = mappings.count <= MAX_MAPPINGS;
        file->takes_until_count =
            TAKES_BETWEEN_COUNTS + (file->has_room ? (MAX_MAPPINGS - mappings.count) / 4 : 0);
        mappings_free(&mappings);
    }
    file->takes_until_count--;
    return file->has_room;
}

const char *page_file_take(struct page_file *file, uintptr_t start, uintptr_t end)
{
    if (!has_room_for_mappings(file))
        return "the process has too many mappings";

    struct mappings mappings;
    const char *obstacle = read_mappings_of(file, &mappings, start, end)
                               ? find_obstacle(file, &mappings, start, end)
                               : "/proc/self/maps cannot be read";
    bool growth = file_growth_begin(); /* the limit may have been lowered since the start */

    for (size_t i = 0; !obstacle && i < mappings.count; i++) {
        const struct mapping *mapping = &mappings.list[i];

        if (!is_of_file(file, mapping) &&
            !move_in(file, MAX(start, mapping->start), MIN(end, mapping->end)))
            obstacle = "there is no memory for the move";
    }
    file_growth_end(growth);
    mappings_free(&mappings);
    return obstacle;
}

void page_file_before_fork(struct page_file *file)
{
    struct mappings *copies = &file->copies;
    size_t kept = 0;

    mappings_read(copies, UINTPTR_MAX);
    for (size_t i = 0; i < copies->count; i++) {
        struct mapping mapping = copies->list[i];

        if (!is_of_file(file, &mapping))
            continue;
        mapping.offset =
            copy_out(file, mapping.offset, mapping.end - mapping.start, mapping.protection);
        copies->list[kept++] = mapping;
    }
    copies->count = kept;
}

void page_file_after_fork(struct page_file *file, bool in_child)
{
    for (size_t i = 0; i < file->copies.count; i++) {
        const struct mapping *mapping = &file->copies.list[i];

        if (in_child)
            put_in_place(mapping->offset, mapping->start, mapping->end - mapping->start);
        else if (mapping->offset)
            raw_unmap(mapping->offset, mapping->end - mapping->start);
    }
    mappings_free(&file->copies);
}
