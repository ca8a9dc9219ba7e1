#include "link/mappings.h"

#include "base/descriptor.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysmacros.h>

/* Larger inaccessible mappings are reserved address space, such as malloc's arenas have. */
#define MAX_GUARD_SIZE (1U << 20)

static bool is_guard_below(const struct mapping *below, const struct mapping *mapping)
{
    return below && below->end == mapping->start && below->protection == PROT_NONE &&
           below->end - below->start <= MAX_GUARD_SIZE;
}

/* A line is "START-END rwxp OFFSET MAJOR:MINOR INODE NAME". */
static bool parse(char *line, struct mapping *mapping, const struct mapping *below)
{
    mapping->start = strtoull(line, &line, 16);
    if (*line != '-')
        return false;
    mapping->end = strtoull(line + 1, &line, 16);
    if (strlen(line) < sizeof(" rwxp "))
        return false;

    const char *rights = line + 1;

    mapping->protection = (rights[0] == 'r' ? PROT_READ : 0) | (rights[1] == 'w' ? PROT_WRITE : 0) |
                          (rights[2] == 'x' ? PROT_EXEC : 0);
    mapping->offset = strtoull(line + strlen(" rwxp"), &line, 16);

    unsigned device_major = strtoul(line, &line, 16);

    if (*line != ':')
        return false;
    mapping->device = makedev(device_major, strtoul(line + 1, &line, 16));
    mapping->inode = strtoull(line, &line, 10);

    if (mapping->inode || rights[3] != 'p')
        mapping->kind = MAPPING_OTHER;
    else if (strstr(line, "stack") || is_guard_below(below, mapping))
        mapping->kind = MAPPING_STACK;
    else
        mapping->kind = MAPPING_ANONYMOUS;
    return true;
}

bool mappings_read(struct mappings *mappings)
{
    descriptors_lock();

    FILE *file = fopen("/proc/self/maps", "rce");
    size_t capacity = 0, line_size = 0;
    char *line = NULL;
    bool is_whole = file;

    *mappings = (struct mappings){0};
    while (is_whole && getline(&line, &line_size, file) > 0) {
        if (mappings->count == capacity) {
            capacity = 2 * capacity + 256;

            struct mapping *grown = realloc(mappings->list, capacity * sizeof(*grown));

            if (!(is_whole = grown))
                break;
            mappings->list = grown;
        }

        struct mapping *mapping = &mappings->list[mappings->count];

        is_whole = parse(line, mapping, mappings->count ? mapping - 1 : NULL);
        mappings->count += is_whole;
    }
    if (file) {
        is_whole = is_whole && feof(file);
        fclose(file);
    }
    descriptors_unlock();
    free(line);
    return is_whole;
}
