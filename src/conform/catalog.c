#include "conform/catalog.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    unsigned flag;
    const char *suffix;
} transports[] = {{RC, ".rc"}, {UC, ".uc"}, {UD, ".ud"}, {XRC, ".xrc"}};

static struct check *checks;

static bool comes_before(const struct check *one, const struct check *other)
{
    int order = strcmp(one->group, other->group);

    if (order == 0)
        order = strcmp(one->file, other->file);
    return order ? order < 0 : one->line < other->line;
}

void check_register(struct check *check)
{
    struct check **place = &checks;

    while (*place && comes_before(*place, check))
        place = &(*place)->next;
    check->next = *place;
    *place = check;
}

static void describe(struct entry *entry, const struct check *check, size_t transport, size_t row)
{
    bool named_transport = check->flags & transports[transport].flag;

    entry->check = check;
    entry->transport = transports[transport].flag;
    entry->row = check->rows ? (const char *)check->rows + row * check->row_size : NULL;
    snprintf(entry->name, sizeof(entry->name), "%s/%s%s%s%s", check->group, check->name,
             named_transport ? transports[transport].suffix : "", entry->row ? "." : "",
             entry->row ? *(const char *const *)entry->row : "");
    for (char *letter = entry->name; (letter = strchr(letter, '_'));)
        *letter = '-';
}

/* Counts the entries, and describes them too if there is room for that. */
static size_t expand(struct entry *entries)
{
    size_t count = 0;

    for (const struct check *check = checks; check; check = check->next) {
        unsigned wanted = check->flags & (RC | UC | UD | XRC) ? check->flags : RC;
        size_t rows = check->rows ? check->row_count : 1;

        for (size_t transport = 0; transport < COUNT(transports); transport++) {
            if (!(wanted & transports[transport].flag))
                continue;
            for (size_t row = 0; row < rows; row++, count++)
                if (entries)
                    describe(&entries[count], check, transport, row);
        }
    }
    return count;
}

struct entry *catalog_entries(size_t *count)
{
    struct entry *entries = calloc(expand(NULL) + 1, sizeof(*entries));

    *count = expand(entries);
    return entries;
}

bool entry_matches(const struct entry *entry, const char *pattern)
{
    char prefix[sizeof(entry->name)];

    memcpy(prefix, entry->name, sizeof(prefix));
    for (size_t end = strlen(prefix); end > 0; end--) {
        if (prefix[end] != '\0' && prefix[end] != '/' && prefix[end] != '.')
            continue;
        prefix[end] = '\0';
        if (fnmatch(pattern, prefix, 0) == 0)
            return true;
    }
    return false;
}
