/* Putting the library into LD_PRELOAD. */
#include "base/random.h"
#include "cli/cli.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define LIBRARY    "libsofthca.so"
#define SEPARATORS " :"

/*
 * LD_PRELOAD has no quoting. So a path that the loader would split or expand is replaced by a link
 * in /tmp.
 */
static char *link_from_plain_path(const char *library)
{
    char *directory = format_text("/tmp/softhca-preload-%u-%016" PRIx64, geteuid(),
                                  hash_bytes(library, strlen(library)));
    char *link = format_text("%s/" LIBRARY, directory);
    struct stat status;

    if ((mkdir(directory, 0755) != 0 && errno != EEXIST) || lstat(directory, &status) != 0)
        die(EXIT_FAILURE, "cannot make %s: %s", directory, strerror(errno));
    if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
        (status.st_mode & (S_IWGRP | S_IWOTH)))
        die(EXIT_FAILURE, "%s must be a directory that only you can write to", directory);
    if (symlink(library, link) != 0 && errno != EEXIST)
        die(EXIT_FAILURE, "cannot make %s: %s", link, strerror(errno));
    free(directory);
    return link;
}

/*
 * Our library goes after the others, since a sanitizer's runtime must be first. But it goes before
 * tcmalloc, whose munmap() goes straight to the kernel. It replaces that of an outer `softhca run`.
 */
static void append_to_preload(const char *library)
{
    char *inherited = format_text("%s", getenv("LD_PRELOAD") ?: "");
    char *before = format_text("%s", ""), *after = format_text("%s", "");
    char *rest = inherited;

    for (char *entry; (entry = strsep(&rest, SEPARATORS));) {
        const char *slash = strrchr(entry, '/');

        if (!*entry || strcmp(slash ? slash + 1 : entry, LIBRARY) == 0)
            continue;

        bool is_after = strstr(slash ?: entry, "libtcmalloc");
        char **others = is_after ? &after : &before;
        char *longer = format_text(is_after ? "%s:%s" : "%s%s:", *others, entry);

        free(*others);
        *others = longer;
    }

    char *list = format_text("%s%s%s", before, library, after);

    set_variable("LD_PRELOAD", list);
    free(list);
    free(before);
    free(after);
    free(inherited);
}

/* A program linked to the shared AddressSanitizer otherwise refuses to start after a preload. */
static void allow_address_sanitizer(void)
{
    const char *inherited = getenv("ASAN_OPTIONS") ?: "";

    if (strstr(inherited, "verify_asan_link_order"))
        return;

    char *options = format_text("%s%sverify_asan_link_order=0", inherited, *inherited ? ":" : "");

    set_variable("ASAN_OPTIONS", options);
    free(options);
}

void preload_library(void)
{
    char *library = find_own_file(LIBRARY, LIBRARY_DIRECTORY);
    char *link = strpbrk(library, SEPARATORS "$") ? link_from_plain_path(library) : NULL;

    append_to_preload(link ?: library);
    allow_address_sanitizer();
    free(link);
    free(library);
}
