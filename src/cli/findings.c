/* The files of --findings, --suppress and --replay. */
#include "cli/cli.h"
#include "debug/schedule.h"
#include "debug/suppressions.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A child may change its directory. */
static void make_absolute(const char *variable, const char *path)
{
    char *absolute = path[0] == '/' ? NULL : realpath(path, NULL);

    if (absolute)
        set_variable(variable, absolute);
    free(absolute);
}

static void check(const char *variable, const struct line_format *format, const char *path,
                  void *into)
{
    char problem[LINES_PROBLEM_SIZE];

    if (*path && !lines_read(format, path, into, problem))
        die(EXIT_USAGE, "bad %s file %s: %s", format->name, path, problem);
    make_absolute(variable, path);
}

void prepare_findings(const struct settings *settings)
{
    static struct suppressions suppressions;
    static struct schedule schedule;

    suppressions.count = schedule.count = 0;
    check("SOFTHCA_SUPPRESS", &suppressions_format, settings->suppressions, &suppressions);
    check("SOFTHCA_REPLAY", &schedule_format, settings->replay, &schedule);
    if (!*settings->findings)
        return;

    int fd = open(settings->findings, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);

    if (fd < 0)
        die(EXIT_USAGE, "cannot write to %s: %s", settings->findings, strerror(errno));
    close(fd);
    make_absolute("SOFTHCA_FINDINGS", settings->findings);
}
