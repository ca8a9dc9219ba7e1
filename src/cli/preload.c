/* Putting the library into LD_PRELOAD. */
#include "base/preloading.h"
#include "base/random.h"
#include "cli/cli.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/*
 * LD_PRELOAD has no quoting. So a path that the loader would split or expand is replaced by a link
 * in /tmp.
 */
static char *link_from_plain_path(const char *library)
{
    char *directory = format_text("/tmp/softhca-preload-%u-%016" PRIx64, geteuid(),
                                  hash_bytes(library, strlen(library)));
    char *link = format_text("%s/" PRELOAD_LIBRARY, directory);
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

static void append_to_preload(const char *library)
{
    const char *inherited = getenv("LD_PRELOAD") ?: "";
    char *list = format_text("%s:%s", inherited, library); /* just long enough */

    preload_list_add(list, inherited, library);
    set_variable("LD_PRELOAD", list);
    free(list);
}

static void allow_address_sanitizer(void)
{
    const char *inherited = getenv("ASAN_OPTIONS") ?: "";

    if (strstr(inherited, PRELOAD_ASAN_OPTION))
        return;

    char *options = format_text("%s%s" PRELOAD_ASAN_VALUE, inherited, *inherited ? ":" : "");

    set_variable("ASAN_OPTIONS", options);
    free(options);
}

char *find_library(void)
{
    return find_own_file(PRELOAD_LIBRARY, LIBRARY_DIRECTORY);
}

void preload_library(void)
{
    char *library = find_library();
    char *link = strpbrk(library, PRELOAD_SEPARATORS "$") ? link_from_plain_path(library) : NULL;

    append_to_preload(link ?: library);
    allow_address_sanitizer();
    free(link);
    free(library);
}
