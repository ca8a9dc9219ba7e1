#include "debug/suppressions.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

static const char *const names[FINDING_KINDS + 1] = {
    "missing-fence", "buffer-in-use",     "stale-region", "mixed-atomics",
    "lost-wakeup",   "unordered-overlap", "leak",         "*"};

const char *finding_kind_name(enum finding_kind kind)
{
    return names[kind];
}

static const char *take_rule(void *into, char *line)
{
    struct suppressions *suppressions = into;
    const char *name = line_word(&line, ":");
    struct suppression rule = {0};

    while (rule.kind <= FINDING_KINDS && strcasecmp(names[rule.kind], name) != 0)
        rule.kind++;
    if (rule.kind > FINDING_KINDS)
        return "missing-fence, buffer-in-use, stale-region, mixed-atomics, lost-wakeup, "
               "unordered-overlap, leak or *, and then a pattern";
    if (!*line || strlen(line) >= sizeof(rule.pattern))
        return "a function, a file or a library after the kind, in at most 255 characters";
    if (suppressions->count == MAX_SUPPRESSIONS)
        return "at most 512 rules";
    memcpy(rule.pattern, line, strlen(line));
    suppressions->list[suppressions->count++] = rule;
    return NULL;
}

const struct line_format suppressions_format = {"suppressions", 1, take_rule};

/* A pattern may leave out any of a path's leading directories. */
static bool matches_path(const char *pattern, const char *path)
{
    while (fnmatch(pattern, path, FNM_CASEFOLD) != 0)
        if (!(path = strchr(path, '/')) || !*++path)
            return false;
    return *path;
}

static bool matches(const char *pattern, const struct place *place)
{
    char line[512];

    snprintf(line, sizeof(line), "%s:%d", place->file, place->line);
    return matches_path(pattern, place->function) || matches_path(pattern, place->frame->module) ||
           (place->line && (matches_path(pattern, place->file) || matches_path(pattern, line)));
}

bool suppressions_match(const struct suppressions *suppressions, enum finding_kind kind,
                        const struct places *places)
{
    for (const struct suppression *rule = suppressions->list;
         rule < suppressions->list + suppressions->count; rule++)
        for (unsigned i = 0;
             i < places->count && (rule->kind == kind || rule->kind == FINDING_KINDS); i++)
            if (matches(rule->pattern, &places->list[i]))
                return true;
    return false;
}
