#include "base/log.h"

#include "base/descriptor.h"
#include "base/file_growth.h"

#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define PREFIX "softhca: "

enum { LINE_SIZE = 1024, BURST_LINES = 20, BURST_SECONDS = 5 };

enum log_level log_level = LOG_ERRORS;

/* A program that closed standard error may have a file of its own at that number by now. */
static _Atomic uint64_t stderr_identity;
static atomic_bool knows_stderr;

__attribute__((constructor)) void log_follow_stderr(void)
{
    stderr_identity = descriptor_identity(STDERR_FILENO);
    knows_stderr = true;
}

void log_as_it_is(const char *text, size_t length)
{
    int saved_errno = errno;

    if (length && (!knows_stderr || stderr_identity == descriptor_identity(STDERR_FILENO)))
        write_without_signal(STDERR_FILENO, text, length);
    errno = saved_errno;
}

static void write_line(const char *format, va_list arguments)
{
    int saved_errno = errno;
    char line[LINE_SIZE] = PREFIX;

    vsnprintf(line + strlen(PREFIX), sizeof(line) - strlen(PREFIX), format, arguments);

    size_t length = strlen(line);

    line[length++] = '\n';
    log_as_it_is(line, length);
    errno = saved_errno;
}

void log_line(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    write_line(format, arguments);
    va_end(arguments);
}

void log_limited(const char *format, ...)
{
    static _Atomic time_t burst_start;
    static atomic_uint burst_lines;
    struct timespec now;
    va_list arguments;

    clock_gettime(CLOCK_MONOTONIC, &now);
    if (now.tv_sec - burst_start >= BURST_SECONDS) {
        burst_start = now.tv_sec;
        burst_lines = 0;
    }

    unsigned earlier = log_enabled(LOG_CALLS) ? 0 : burst_lines++;

    if (earlier == BURST_LINES)
        log_line("more errors follow; --log calls shows them all");
    if (earlier >= BURST_LINES)
        return;
    va_start(arguments, format);
    write_line(format, arguments);
    va_end(arguments);
}
