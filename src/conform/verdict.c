/* Expectations, and the verdicts that they lead to. */
#include "base/errno_names.h"
#include "conform/board.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct self self;
struct board *board;

static _Thread_local char activity[128];

/* Stands for errno when a call failed without setting it. */
enum { ERRNO_UNSET = 1 << 20 };

void board_describe_place(enum side side, char *text, size_t size)
{
    const char *file = board->processes[side].file;
    const char *slash = file ? strrchr(file, '/') : NULL;

    if (file)
        snprintf(text, size, " (process %c, after %s:%d)", 'A' + side, slash ? slash + 1 : file,
                 board->processes[side].line);
    else if (self.processes > 1)
        snprintf(text, size, " (process %c)", 'A' + side);
    else
        text[0] = '\0';
}

static noreturn void conclude(enum verdict verdict, const char *message)
{
    char place[64] = "";

    /* If another thread has the verdict, ending this process could cut its message short. */
    if (atomic_flag_test_and_set(&board->claimed))
        for (;;)
            pause();
    if (verdict == FAILED)
        board_describe_place(self.side, place, sizeof(place));
    bool prefixed = verdict == FAILED && activity[0];
    snprintf(board->detail, sizeof(board->detail), "%s%s%s%s", prefixed ? activity : "",
             prefixed ? ": " : "", message, place);
    board->verdict = verdict;
    _exit(0);
}

#define FORMAT_INTO(buffer, size, format)                                                          \
    do {                                                                                           \
        va_list arguments;                                                                         \
        va_start(arguments, format);                                                               \
        vsnprintf(buffer, size, format, arguments);                                                \
        va_end(arguments);                                                                         \
    } while (0)

void fail(const char *format, ...)
{
    char message[300];

    FORMAT_INTO(message, sizeof(message), format);
    conclude(FAILED, message);
}

void skip(const char *format, ...)
{
    char message[300];

    FORMAT_INTO(message, sizeof(message), format);
    conclude(SKIPPED, message);
}

void need(bool present, const char *feature)
{
    if (!present)
        skip("no %s", feature);
}

void note(const char *format, ...)
{
    char message[200];
    size_t used = strlen(board->notes);

    FORMAT_INTO(message, sizeof(message), format);
    snprintf(board->notes + used, sizeof(board->notes) - used, "%s%s", used ? "; " : "", message);
}

void during(const char *format, ...)
{
    FORMAT_INTO(activity, sizeof(activity), format);
}

void expect_number(const char *what, long long seen, const char *relation, long long expected,
                   bool holds)
{
    if (holds)
        return;
    if (expected > 1 << 24)
        fail("%s: expected %s%#llx, seen %#llx", what, relation, expected, seen);
    fail("%s: expected %s%lld, seen %lld", what, relation, expected, seen);
}

const char *errno_name(int error)
{
    static _Thread_local char number[48];

    if (error == 0)
        return "success";
    if (error == ERRNO_UNSET)
        return "a failure that left errno at 0";
    if (error > 0 && errno_symbol(error))
        return errno_symbol(error);
    snprintf(number, sizeof(number), "%d, which is no errno value", error);
    return number;
}

void expect_errno(const char *what, int seen, int expected, int alternative)
{
    if (seen == expected || seen == alternative)
        return;
    if (expected == alternative)
        fail("%s: expected %s, seen %s", what, errno_name(expected), errno_name(seen));
    fail("%s: expected %s or %s, seen %s", what, errno_name(expected), errno_name(alternative),
         errno_name(seen));
}

int errno_if(bool failed)
{
    if (!failed)
        return 0;
    return errno ? errno : ERRNO_UNSET;
}

int errno_if_minus_one(int result)
{
    if (result != 0 && result != -1)
        fail("a call that returns 0 or -1: expected one of those, seen %d", result);
    return errno_if(result == -1);
}

void *expect_object(const char *what, void *object, bool optional)
{
    if (object)
        return object;
    if (optional && (errno == EOPNOTSUPP || errno == ENOSYS))
        skip("%.*s is not supported", (int)strcspn(what, "("), what);
    fail("%s: expected an object, seen %s", what, errno_name(errno_if(true)));
}
