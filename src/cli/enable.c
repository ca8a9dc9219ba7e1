/* softhca enable and softhca disable: the adapter in every process of a machine. */
#include "base/lines.h"
#include "base/preloading.h"
#include "cli/cli.h"
#include "cli/files.h"

#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define LOADER_FILE "/etc/ld.so.preload"

/* What glibc's loader takes as the end of an entry there, and as the start of a comment. */
#define SEPARATORS " \t\n:"
#define COMMENT    "#"

static const char enable_help[] =
    "Usage: softhca enable [OPTION...]\n"
    "Make the adapter present in every process that this container or machine starts from now on.\n"
    "It adds the library to " LOADER_FILE ", and writes the options to " SETTINGS_FILE ".\n"
    "\n"
    "  --force\n"
    "      go on even if the machine has real RDMA devices, which programs then no longer see\n";

static const char disable_help[] = "Usage: softhca disable\n"
                                   "Undo 'softhca enable'. Running processes keep the adapter.\n";

static bool is_forced, is_done;

static int take_force(char **argv, int at)
{
    bool is_force = strcmp(argv[at], "--force") == 0;

    is_forced |= is_force;
    return at + is_force;
}

static void need_root(const char *command)
{
    if (geteuid())
        die(EXIT_FAILURE, "only root can change " LOADER_FILE ": try 'sudo softhca %s'", command);
}

/* Root's programs will run this code, and every user's will try to. */
static void check_library(const char *library)
{
    char *path = format_text("%s", library);
    struct stat status;

    if (strpbrk(library, SEPARATORS COMMENT "$"))
        die(EXIT_FAILURE, LOADER_FILE " cannot hold the path '%s'; install softhca elsewhere",
            library);
    for (char *part = path; strcmp(part, "/") != 0; part = dirname(part)) {
        if (stat(part, &status))
            die(EXIT_FAILURE, "cannot read %s: %s", part, strerror(errno));

        bool is_directory = S_ISDIR(status.st_mode);
        bool keeps_entries = is_directory && status.st_mode & S_ISVTX;

        if (status.st_uid || (!keeps_entries && status.st_mode & (S_IWGRP | S_IWOTH)))
            die(EXIT_FAILURE,
                "users other than root can change %s, and so could take over every process; "
                "install softhca as root, for example in /usr/local",
                part);
        if (!(status.st_mode & (is_directory ? S_IXOTH : S_IROTH)))
            die(EXIT_FAILURE,
                "other users cannot read %s, so their programs could not load the library; "
                "install softhca where they can, for example in /usr/local",
                part);
    }
    free(path);
}

static char *find_entry(char *text, size_t *length)
{
    for (char *entry = text; *(entry += strspn(entry, SEPARATORS)); entry += *length) {
        *length = strcspn(entry, *entry == *COMMENT ? "\n" : SEPARATORS COMMENT);

        char *word = format_text("%.*s", (int)*length, entry);
        bool is_ours = *entry != *COMMENT && preload_list_find(word, &(size_t){0});

        free(word);
        if (is_ours)
            return entry;
    }
    return NULL;
}

char *find_enabled_library(void)
{
    char *text = read_text(LOADER_FILE);
    size_t length;
    const char *entry = text ? find_entry(text, &length) : NULL;
    char *library = entry ? format_text("%.*s", (int)length, entry) : NULL;

    free(text);
    return library;
}

/*
 * Our line brings one newline with it: before itself if the file ended in none, and otherwise
 * after. So removing it gives back the very bytes, and shows whether there was a file. NULL means
 * none.
 */
static char *with_entry(const char *text, const char *library)
{
    bool ends_line = !text || (*text && text[strlen(text) - 1] == '\n');

    return format_text(ends_line ? "%s%s\n" : "%s\n%s", text ?: "", library);
}

/* Takes the text, and returns what is left of it. */
static char *without_entries(char *text)
{
    size_t length;

    for (char *entry; text && (entry = find_entry(text, &length));) {
        char *end = entry + length;
        bool starts_line = entry == text || entry[-1] == '\n';

        if (entry == text && strcmp(end, "\n") == 0) {
            free(text);
            return NULL;
        }
        if (starts_line && *end == '\n')
            end++;
        else if (starts_line && entry > text && !*end)
            entry--;
        memmove(entry, end, strlen(end) + 1);
    }
    return text;
}

static char *describe_settings(void)
{
    char *text = format_text("# Written by 'softhca enable', and removed by 'softhca disable'.\n");

    for (const struct setting *setting = setting_table; setting->option; setting++) {
        const char *value = getenv(setting->variable);

        if (!value)
            continue;

        char *line = format_text("%s=%s", setting->variable, value), *earlier = text;

        if (!line_reads_back(line) || strchr(" \t" SETTINGS_QUOTES, *value))
            die(EXIT_USAGE, "--%s is '%.80s', which a line of " SETTINGS_FILE " cannot hold",
                setting->option, value);
        text = format_text("%s%s\n", earlier, line);
        free(earlier);
        free(line);
    }
    return text;
}

/* We would write over it, and could not bring it back. */
static void check_link(const char *path)
{
    if (!lstat(path, &(struct stat){0}) && !kernel_has(path))
        die(EXIT_FAILURE, "%s is a link to a file that is not there; remove it first", path);
}

static void check_machine(void)
{
#ifndef __GLIBC__
    die(EXIT_FAILURE, "only glibc reads " LOADER_FILE "; use 'softhca env'");
#endif
    need_root("enable");
    check_link(LOADER_FILE);
    check_link(SETTINGS_FILE);

    char *device = find_real_device();

    if (device && !is_forced)
        die(EXIT_FAILURE,
            "this machine has the RDMA device %s, which programs would no longer see; "
            "use 'softhca run', or give --force",
            device);
    free(device);
}

static void remove_settings_unless_enabled(void)
{
    if (!is_done)
        unlink(SETTINGS_FILE);
}

int enable_main(int argc, char **argv)
{
    for (const struct setting *setting = setting_table; setting->option; setting++)
        unsetenv(setting->variable); /* only the options are meant for all */

    int rest = take_settings(argc, argv, enable_help, take_force);

    if (rest < argc)
        refuse_argument(argv[0], argv[rest]);
    check_machine();

    char *library = find_library(), *enabled = find_enabled_library();

    check_library(library);
    if (enabled || kernel_has(SETTINGS_FILE))
        die(EXIT_FAILURE, "%s; run 'softhca disable' first",
            enabled ? "softhca is enabled already" : SETTINGS_FILE " is there already");
    prepare_environment();

    char *settings = describe_settings(), *before = read_text(LOADER_FILE);
    char *after = with_entry(before, library);

    try_library(library);
    atexit(remove_settings_unless_enabled);
    replace_text(SETTINGS_FILE, settings);
    replace_text(LOADER_FILE, after);
    is_done = true;
    printf("wrote " SETTINGS_FILE "\n%s", strchr(settings, '\n') + 1);
    printf("added %s to " LOADER_FILE "\n"
           "Every process that starts from now on has the adapter, until 'softhca disable'.\n",
           library);
    free(after);
    free(before);
    free(settings);
    free(library);
    return EXIT_SUCCESS;
}

int disable_main(int argc, char **argv)
{
    if (argc > 1 && is_help(argv[1]))
        return fputs(disable_help, stdout) < 0;
    if (argc > 1)
        refuse_argument(argv[0], argv[1]);

    char *library = find_enabled_library();
    bool has_settings = kernel_has(SETTINGS_FILE);

    if (!library && !has_settings) {
        puts("softhca is not enabled");
        return EXIT_SUCCESS;
    }
    need_root("disable");
    if (library) {
        char *rest = without_entries(read_text(LOADER_FILE));

        replace_text(LOADER_FILE, rest);
        printf("removed %s from " LOADER_FILE "\n", library);
        free(rest);
        free(library);
    }
    if (has_settings) {
        replace_text(SETTINGS_FILE, NULL);
        puts("removed " SETTINGS_FILE);
    }
    return EXIT_SUCCESS;
}
