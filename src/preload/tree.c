#include "preload/tree.h"

#include "base/random.h"
#include "fabric/access.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SUFFIX_ROOM sizeof("/view-0123456789abcdef.XXXXXX")

/* A record is one of these letters, and then a path and a text that each end with a zero. */
enum kind { DIRECTORY = 'd', REGULAR = 'f', BINARY = 'b' /* in hexadecimal */, LINK = 'l' };

int tree_start(struct tree *tree)
{
    *tree = (struct tree){0};
    tree->stream = open_memstream(&tree->records, &tree->size);
    return tree->stream ? 0 : -ENOMEM;
}

void tree_enter(struct tree *tree, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(tree->directory, sizeof(tree->directory), format, arguments);
    va_end(arguments);
    tree->has_gaps |= fprintf(tree->stream, "%c%s/%c%c", DIRECTORY, tree->directory, 0, 0) < 0;
}

static void add(struct tree *tree, enum kind kind, const char *name, const char *format,
                va_list arguments)
{
    tree->has_gaps |= fprintf(tree->stream, "%c%s/%s%c", kind, tree->directory, name, 0) < 0 ||
                      vfprintf(tree->stream, format, arguments) < 0 ||
                      fprintf(tree->stream, "%s%c", kind == REGULAR ? "\n" : "", 0) < 0;
}

void tree_file(struct tree *tree, const char *name, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    add(tree, REGULAR, name, format, arguments);
    va_end(arguments);
}

void tree_bytes(struct tree *tree, const char *name, const void *bytes, size_t size)
{
    tree->has_gaps |= fprintf(tree->stream, "%c%s/%s%c", BINARY, tree->directory, name, 0) < 0;
    for (size_t i = 0; i < size; i++)
        tree->has_gaps |= fprintf(tree->stream, "%02x", ((const uint8_t *)bytes)[i]) < 0;
    tree->has_gaps |= fputc(0, tree->stream) == EOF;
}

void tree_link(struct tree *tree, const char *name, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    add(tree, LINK, name, format, arguments);
    va_end(arguments);
}

static int make_directories(int root, char *path, const struct stat *fabric)
{
    for (char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';

        int error = mkdirat(root, path, 0755) ? -errno : fabric_share(root, path, fabric, 0777);

        *slash = '/';
        if (error && error != -EEXIST)
            return error;
    }
    return 0;
}

static int write_file(int root, const char *path, const char *text, ssize_t length)
{
    int fd = openat(root, path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0444);

    if (fd < 0)
        return -errno;

    ssize_t written = write(fd, text, length);
    int error = written < 0 ? -errno : written < length ? -ENOSPC : 0;
    close(fd);
    return error;
}

/* In place. Returns the number of bytes. */
static ssize_t decode_hexadecimal(char *text)
{
    ssize_t size = (ssize_t)strlen(text) / 2;

    for (ssize_t i = 0; i < size; i++)
        text[i] = (char)strtoul((char[]){text[2 * i], text[2 * i + 1], 0}, NULL, 16);
    return size;
}

static int write_records(const struct tree *tree, const char *directory, const struct stat *fabric)
{
    int root = open(directory, O_PATH | O_DIRECTORY | O_CLOEXEC);
    int error = 0;

    if (root < 0)
        return -errno;
    for (char *record = tree->records; !error && record < tree->records + tree->size;) {
        char *path = record + 1, *text = path + strlen(path) + 1;
        ssize_t length = strlen(text);

        if (*record == DIRECTORY)
            error = make_directories(root, path, fabric);
        else if (*record == REGULAR)
            error = write_file(root, path, text, length);
        else if (*record == BINARY)
            error = write_file(root, path, text, decode_hexadecimal(text));
        else if (symlinkat(text, root, path))
            error = -errno;
        if (!error && (*record == REGULAR || *record == BINARY))
            error = fabric_share(root, path, fabric, 0444);
        record = text + length + 1;
    }
    close(root);
    return error;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    return remove(path);
}

/* Nobody sees half a tree: it is written under another name. Whoever renames first wins. */
static int create(const struct tree *tree, const char *path, const struct stat *fabric)
{
    char *draft;

    if (asprintf(&draft, "%s.XXXXXX", path) < 0)
        return -ENOMEM;
    if (!mkdtemp(draft)) {
        int error = -errno;

        free(draft);
        return error;
    }

    int error = write_records(tree, draft, fabric) ?: fabric_share(AT_FDCWD, draft, fabric, 0777);
    if (!error && rename(draft, path))
        error = -errno;
    if (error)
        nftw(draft, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(draft);
    return error == -ENOTEMPTY || error == -EEXIST ? 0 : error;
}

int tree_publish(struct tree *tree, char path[PATH_MAX])
{
    size_t length = strlen(path);
    struct stat fabric;
    int error = 0;

    if (fclose(tree->stream) || tree->has_gaps || !tree->records) {
        error = -ENOMEM;
    } else if (length + SUFFIX_ROOM > PATH_MAX) {
        error = -ENAMETOOLONG;
    } else if (stat(path, &fabric)) {
        error = -errno;
    } else {
        snprintf(path + length, SUFFIX_ROOM, "/view-%016" PRIx64,
                 hash_bytes(tree->records, tree->size));
        if (access(path, F_OK))
            error = create(tree, path, &fabric);
    }
    free(tree->records);
    return error;
}
