/* This process: where its files are, and how it ends or becomes another. */
#include "cli/cli.h"

#include <errno.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

noreturn void die(int status, const char *format, ...)
{
    va_list arguments;

    fputs("softhca: ", stderr);
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    exit(status);
}

char *format_text(const char *format, ...)
{
    va_list arguments;
    char *text;

    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0)
        die(EXIT_FAILURE, "out of memory");
    return text;
}

void set_variable(const char *name, const char *value)
{
    if (setenv(name, value, 1) != 0)
        die(EXIT_FAILURE, "cannot set %s: %s", name, strerror(errno));
}

noreturn void execute(const char *file, char **argv)
{
    execvp(file, argv);
    if (errno == ENOENT && !strchr(file, '/'))
        die(EXIT_NOT_FOUND, "%s: command not found", file);
    die(errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_EXECUTE, "%s: %s", file, strerror(errno));
}

char *find_own_file(const char *name, const char *installed_in)
{
    char program[PATH_MAX];

    if (!realpath("/proc/self/exe", program))
        die(EXIT_FAILURE, "cannot tell where this program is: /proc/self/exe: %s", strerror(errno));

    const char *directory = dirname(program);
    char *beside = format_text("%s/%s", directory, name);
    char *installed = installed_in[0] == '/'
                          ? format_text("%s/%s", installed_in, name)
                          : format_text("%s/%s/%s", directory, installed_in, name);
    char *path = realpath(access(beside, F_OK) == 0 ? beside : installed, NULL);

    if (!path || access(path, R_OK) != 0)
        die(EXIT_FAILURE, "cannot read %s or %s: %s", beside, installed, strerror(errno));
    free(beside);
    free(installed);
    return path;
}
