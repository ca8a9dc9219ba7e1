/* What a check is, and what its body may say: steps, expectations, skips and notes.
 *
 * Every process of a check runs the same body. ON(A) { ... } is a step that process A takes while
 * the others wait, making no verbs call, so a body reads as a sequence diagram. Code outside a step
 * runs everywhere at once. A usually requests and B responds. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdnoreturn.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define KIB          ((size_t)1024)
#define MIB          (1024 * KIB)
#define PRINTF(n)    __attribute__((format(printf, n, (n) + 1)))

enum side { A, B, C, MAX_SIDES };

enum check_flags {
    /* The check runs once for each transport that it names. */
    RC = 1 << 0,
    UC = 1 << 1,
    UD = 1 << 2,
    XRC = 1 << 3,
    SOLO = 0,
    PAIR = 1 << 4,
    TRIO = 1 << 5,
    /* Takes long or much memory: runs only when named, with a longer time limit. */
    HEAVY = 1 << 6,
};

struct check {
    const char *group;
    const char *name;
    const char *file;
    int line;
    void (*body)(void);
    unsigned flags;
    const char *rule;
    const char *source;
    /* An optional table, whose rows start with their name. The check runs once for each row. */
    const void *rows;
    size_t row_size;
    size_t row_count;
    struct check *next;
};

void check_register(struct check *check);

/* CHECK(name, flags, rule, source[, ROWS(table)]) { body }, in a file that defines GROUP. */
#define CHECK(id, check_flags, check_rule, ...)                                                    \
    static void check_##id(void);                                                                  \
    __attribute__((constructor)) static void register_##id(void)                                   \
    {                                                                                              \
        static struct check check = {.group = GROUP,                                               \
                                     .name = #id,                                                  \
                                     .file = __FILE__,                                             \
                                     .line = __LINE__,                                             \
                                     .body = check_##id,                                           \
                                     .flags = (check_flags),                                       \
                                     .rule = (check_rule),                                         \
                                     .source = __VA_ARGS__};                                       \
        check_register(&check);                                                                    \
    }                                                                                              \
    static void check_##id(void)

#define FIRST_ROWS(table, n) .rows = (table), .row_size = sizeof((table)[0]), .row_count = (n)
#define ROWS(table)          FIRST_ROWS(table, COUNT(table))

/* Ways to cite a source. docs/conformance.md gives the versions. */
#define MAN(page)       page "(3)"
#define LINUX(path)     "Linux drivers/infiniband/" path
#define RDMA_CORE(path) "rdma-core " path

/* This process, and the variant of the check that it runs. */
extern struct self {
    enum side side;
    int processes;
    unsigned transport; /* RC, UC, UD or XRC; RC if the check names none */
    const void *row;
    int patience_ms; /* how long to wait for what must happen */
} self;

/* Verdicts. The first one given in any process ends the check. */
noreturn void fail(const char *format, ...) PRINTF(1);
noreturn void skip(const char *format, ...) PRINTF(1);
/* Skips the check unless the device has `feature`. */
void need(bool present, const char *feature);
/* Records which of several legal answers the device gave. */
void note(const char *format, ...) PRINTF(1);
/* Says what this thread is doing, for a failure inside a loop. */
void during(const char *format, ...) PRINTF(1);

void expect_number(const char *what, long long seen, const char *relation, long long expected,
                   bool holds);
void expect_errno(const char *what, int seen, int expected, int alternative);
const char *errno_name(int error);

#define EXPECT_RELATION(seen, op, relation, expected)                                              \
    do {                                                                                           \
        long long seen_ = (long long)(seen), expected_ = (long long)(expected);                    \
        expect_number(#seen, seen_, relation, expected_, seen_ op expected_);                      \
    } while (0)
#define EXPECT_EQ(seen, expected) EXPECT_RELATION(seen, ==, "", expected)
#define EXPECT_NE(seen, expected) EXPECT_RELATION(seen, !=, "anything but ", expected)
#define EXPECT_GE(seen, expected) EXPECT_RELATION(seen, >=, "at least ", expected)
#define EXPECT_LE(seen, expected) EXPECT_RELATION(seen, <=, "at most ", expected)
#define EXPECT(condition)                                                                          \
    ((condition) ? (void)0 : fail("%s: expected true, seen false", #condition))

/* For calls that return an errno value. */
#define MUST(call)                    expect_errno(#call, call, 0, 0)
#define EXPECT_ERRNO(call, error)     expect_errno(#call, call, error, error)
#define EXPECT_EITHER(call, one, two) expect_errno(#call, call, one, two)
/* These turn the other two conventions, NULL and -1 with errno set, into an errno value. */
#define IF_NULL(call)  (errno = 0, errno_if(!(call)))
#define IF_MINUS(call) (errno = 0, errno_if_minus_one(call))
int errno_if(bool failed);
int errno_if_minus_one(int result);
#define MUST_SYS(call) expect_errno(#call, IF_MINUS(call), 0, 0)

/* The object that a call returns. OPTIONAL skips the check if the device has no such call. */
#define MADE(call)     ((__typeof__(call))expect_object(#call, call, false))
#define OPTIONAL(call) ((__typeof__(call))expect_object(#call, call, true))
void *expect_object(const char *what, void *object, bool optional) __attribute__((returns_nonnull));

#define ON(who) for (bool turn_ = step_begin(who, __FILE__, __LINE__); turn_; turn_ = step_end())
bool step_begin(enum side who, const char *file, int line);
bool step_end(void);
void barrier(void);
/* Copies `value` from process `from` to all the others. */
#define SHARE(from, value) share(from, &(value), sizeof(value))
void share(enum side from, void *value, size_t size);
/* A flag that all processes see, to end a loop in another one. */
void raise_flag(void);
bool flag_raised(void);

/* These return once the signal has taken effect. No step can be taken while a process is stopped,
 * nor after one was killed or has left. */
void stop_process(enum side who);
void continue_process(enum side who);
void kill_process(enum side who);
/* Ends this process with exit(), releasing nothing first. */
noreturn void leave(void);
void await_departure(void);
/* Forks a child that sleeps until the check is over. */
void fork_bystander(void);

uint64_t now_us(void);
/* Sleeps for as long as the suite waits for something that must not happen. */
void linger(void);
enum { LINGER_MS = 15 };
/* Runs its body until `condition` holds, and fails when patience runs out. */
#define WAIT_UNTIL(condition)                                                                      \
    for (uint64_t since_ = now_us(); !(condition); keep_waiting(since_, #condition))
void keep_waiting(uint64_t since_us, const char *what);
/* Whether `fd` becomes readable within the time. */
bool readable(int fd, int timeout_ms);
void set_nonblocking(int fd);

/* Zeroed, page-aligned memory that lasts as long as the process. */
void *allocate(size_t size);
/* A number below `bound`, from a sequence that is the same in every run. */
uint32_t random_below(uint32_t *state, uint32_t bound);
