/* Whether a program can be served. ldd(1) tells what the loader would do with it. */
#include "base/preloading.h"
#include "base/shell.h"
#include "cli/doctor/doctor.h"

#include <elf.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#define BY_SYSFS "for /sys, see 'softhca sysfs'"

/* Texts that only those have in them. The first is in two parts, so that this program lacks it. */
#define VERBS_MARK_START "libibverbs: "
#define VERBS_MARK_END   "Warning: "
#define GO_MARK_START    "\xff Go "
#define GO_MARK_END      "buildinf:"

struct image {
    const char *path, *bytes;
    struct stat status;
};

/* What a shell prints for the script, whose $0 is the word. The caller frees it. */
static char *ask_shell(const char *script, const char *word)
{
    char *command = NULL, *answer = NULL;
    size_t size, room = 0;
    FILE *stream = open_memstream(&command, &size);

    if (!stream)
        die(EXIT_FAILURE, "out of memory");
    fprintf(stream, "LC_ALL=C sh -c '%s' ", script);
    shell_quote(stream, word);
    fclose(stream);
    if (!(stream = popen(command, "r"))) /* NOLINT(cert-env33-c): the word is quoted */
        die(EXIT_FAILURE, "cannot start a shell: %s", strerror(errno));
    if (getdelim(&answer, &room, '\0', stream) < 0) {
        free(answer);
        answer = format_text("%s", "");
    }
    pclose(stream);
    free(command);
    return answer;
}

static bool has_text(const struct image *image, const char *start, const char *end)
{
    char *text = format_text("%s%s", start, end);
    bool has = memmem(image->bytes, image->status.st_size, text, strlen(text));

    free(text);
    return has;
}

static bool starts_with(const struct image *image, const char *text)
{
    return (size_t)image->status.st_size >= strlen(text) &&
           memcmp(image->bytes, text, strlen(text)) == 0;
}

/* Then the loader ignores LD_PRELOAD. */
static bool gains_privilege(const struct image *image)
{
    return (image->status.st_mode & S_ISUID && image->status.st_uid != getuid()) ||
           (image->status.st_mode & S_ISGID && image->status.st_gid != getgid()) ||
           (getuid() && getxattr(image->path, "security.capability", NULL, 0) > 0);
}

static bool is_of_our_libc(const struct image *image)
{
    /* The loader's name is on the first page. */
    bool is_of_musl = memmem(image->bytes, MIN(image->status.st_size, 4096), "/ld-musl", 8);

#ifdef __GLIBC__
    return !is_of_musl;
#else
    return is_of_musl;
#endif
}

/* Returns NULL, or why it cannot be served and what to do. */
static const char *find_obstacle(const struct image *image, const char *libraries, bool is_enabled)
{
    if (!is_of_our_libc(image))
        return "it is for another C library; build softhca with that one";
    if (strstr(libraries, "not a dynamic executable") || strstr(libraries, "statically linked"))
        return "it is linked statically, or is for another processor, so it loads no library; "
               "link it dynamically, or " BY_SYSFS;
    if (has_text(image, VERBS_MARK_START, VERBS_MARK_END))
        return "it has libibverbs built in; link it to libibverbs.so";
    if (!strstr(libraries, "/" PRELOAD_LIBRARY " ("))
        return "ldd does not show softhca's library in it; build both for the same processor";
    if (gains_privilege(image) && !is_enabled)
        return "it is set-user-ID, set-group-ID or has capabilities, so it ignores LD_PRELOAD; "
               "use 'softhca enable'";
    return NULL;
}

static void examine_binary(const struct image *image)
{
    char *libraries = ask_shell("ldd -- \"$0\" 2>&1", image->path);
    char *enabled = find_enabled_library(), *missing = strstr(libraries, " => not found");
    const char *obstacle = find_obstacle(image, libraries, enabled);

    if (obstacle) {
        diagnose(VERDICT_PROBLEM, image->path, "%s", obstacle);
    } else if (missing) {
        *missing = '\0';
        diagnose(VERDICT_PROBLEM, image->path, "it needs %s, which is not found; install that",
                 (strrchr(libraries, '\t') ?: libraries - 1) + 1);
    } else {
        diagnose(VERDICT_OK, image->path, "it can be served%s",
                 strstr(libraries, "libibverbs") ? "" : ", should it load libibverbs later");
        if (gains_privilege(image))
            diagnose(VERDICT_NOTE, image->path,
                     "it gains privilege, so it takes its settings only from " SETTINGS_FILE);
        if (has_text(image, GO_MARK_START, GO_MARK_END))
            diagnose(VERDICT_NOTE, image->path, "Go opens files without libc; " BY_SYSFS);
    }
    free(enabled);
    free(libraries);
}

static bool map_image(struct image *image)
{
    int fd = open(image->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);

    image->bytes = MAP_FAILED;
    if (fd < 0 || fstat(fd, &image->status))
        return false;
    errno = ENOEXEC;
    if (S_ISREG(image->status.st_mode) && image->status.st_size)
        image->bytes = mmap(NULL, image->status.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    close(fd);
    return image->bytes != MAP_FAILED;
}

static void examine_file(const char *path)
{
    struct image image = {.path = path};

    if (!map_image(&image)) {
        diagnose(VERDICT_PROBLEM, path, "it cannot be read as a program: %s", strerror(errno));
        return;
    }
    if (starts_with(&image, ELFMAG))
        examine_binary(&image);
    else if (starts_with(&image, "#!"))
        diagnose(VERDICT_NOTE, path, "it is a script; ask about the programs that it runs");
    else
        diagnose(VERDICT_PROBLEM, path, "it is neither a program nor a script");
    munmap((void *)image.bytes, image.status.st_size);
}

void examine_program(const char *name)
{
    char *found =
        ask_shell("IFS=:; for place in $PATH; do file=${place:-.}/$0; "
                  "test -f \"$file\" -a -x \"$file\" && printf %s \"$file\" && break; done",
                  name);

    if (strchr(name, '/') || *found)
        examine_file(strchr(name, '/') ? name : found);
    else
        diagnose(VERDICT_PROBLEM, name, "there is no such command on PATH");
    free(found);
}
