#include "cli/files.h"

#include "cli/cli.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

char *read_text(const char *path)
{
    FILE *file = fopen(path, "re");
    char *text = NULL;
    size_t room = 0;

    if (!file && errno == ENOENT)
        return NULL;

    ssize_t length = file ? getdelim(&text, &room, '\0', file) : -1;

    if (!file || ferror(file))
        die(EXIT_FAILURE, "cannot read %s: %s", path, strerror(errno));
    if (length > 0 && !text[length - 1])
        die(EXIT_FAILURE, "%s is not plain text", path);
    fclose(file);
    if (length > 0)
        return text;
    free(text);
    return format_text("%s", "");
}

static bool write_draft(char *draft, const char *text, const struct stat *like)
{
    int fd = mkstemp(draft);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "w");

    return file && !fchown(fd, like->st_uid, like->st_gid) && !fchmod(fd, like->st_mode) &&
           fputs(text, file) >= 0 && !fflush(file) && !fsync(fd) && !fclose(file);
}

void replace_text(const char *path, const char *text)
{
    if (!text) {
        if (unlink(path) && errno != ENOENT)
            die(EXIT_FAILURE, "cannot remove %s: %s", path, strerror(errno));
        return;
    }

    char *real = realpath(path, NULL) ?: format_text("%s", path);
    char *draft = format_text("%s.XXXXXX", real);
    struct stat like = {.st_mode = 0644, .st_uid = -1, .st_gid = -1};

    stat(real, &like);
    if (!write_draft(draft, text, &like) || rename(draft, real)) {
        int error = errno;

        unlink(draft);
        die(EXIT_FAILURE, "cannot write %s: %s", path, strerror(error));
    }
    free(draft);
    free(real);
}
