#include "debug/findings.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/file_growth.h"
#include "base/lock.h"
#include "base/random.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_DISTINCT = 1024 };

/* Static, since the stack of a signal handler may be small. */
static struct {
    struct lock lock;
    const struct settings *settings;
    struct suppressions suppressions;
    int start_error;
    uint64_t seen[MAX_DISTINCT];
    unsigned seen_count;
    atomic_uint count;

    char message[400];
    struct places places[MAX_SIDES];
    char output[32768];
    size_t used;
} self;

int findings_start(const struct settings *settings)
{
    char problem[LINES_PROBLEM_SIZE];

    lock_acquire(&self.lock);
    if (!self.settings && *settings->suppressions &&
        !lines_read(&suppressions_format, settings->suppressions, &self.suppressions, problem)) {
        log_line("bad suppressions file %s: %s", settings->suppressions, problem);
        self.start_error = -EINVAL;
    }
    self.settings = settings;
    lock_release(&self.lock);
    return self.start_error;
}

static PRINTF_LIKE(1, 2) void put(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    self.used +=
        vsnprintf(self.output + self.used, sizeof(self.output) - self.used, format, arguments);
    self.used = MIN(self.used, sizeof(self.output) - 1);
    va_end(arguments);
}

/* Escapes control characters, and the `special` ones. */
static void put_escaped(const char *text, const char *special, bool is_json)
{
    for (const unsigned char *at = (const void *)text; *at; at++) {
        if (*at >= ' ' && !strchr(special, *at))
            put("%c", *at);
        else if (is_json)
            put("\\u%04x", *at);
        else
            put("%%%02X", *at);
    }
}

static void put_member(const char *name, const char *value)
{
    put("\"%s\": \"", name);
    put_escaped(value, "\"\\", true);
    put("\"");
}

static void put_json_places(const struct places *places)
{
    for (const struct place *place = places->list; place < places->list + places->count; place++) {
        put(place == places->list ? "{" : ", {");
        put_member("module", place->frame->module);
        put(", \"offset\": %llu", (unsigned long long)place->frame->offset);
        if (*place->function) {
            put(", ");
            put_member("function", place->function);
        }
        if (place->line) {
            put(", ");
            put_member("file", place->file);
            put(", \"line\": %d", place->line);
        }
        put("}");
    }
}

/* One line in one write, so that processes can share the file. */
static void write_json(enum finding_kind kind, const struct sides *sides)
{
    const char *separator = "";

    self.used = 0;
    put("{\"kind\": \"%s\", \"pid\": %d, ", finding_kind_name(kind), getpid());
    put_member("message", self.message);
    put(", \"sites\": [");
    for (unsigned i = 0; i < MAX_SIDES; i++) {
        if (!sides->list[i].frames)
            continue;
        put("%s{\"role\": \"%s\", \"frames\": [", separator, sides->list[i].role);
        put_json_places(&self.places[i]);
        put("]}");
        separator = ", ";
    }
    put("]}\n");

    int fd = descriptor_keep(
        open(self.settings->findings, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));

    if (fd < 0 || write_without_signal(fd, self.output, self.used) != (long)self.used)
        log_line("cannot write to %s: %s", self.settings->findings, strerror(errno));
    descriptor_close(fd);
}

/* GitHub wants a path within the repository. */
static const char *within_workspace(const char *path)
{
    const char *workspace = secure_getenv("GITHUB_WORKSPACE") ?: "";
    size_t length = strlen(workspace);

    return length && strncmp(path, workspace, length) == 0 && path[length] == '/'
               ? path + length + 1
               : path;
}

static void annotate(enum finding_kind kind, const char *role, const struct place *place,
                     bool is_first)
{
    bool has_line = place && place->line;

    self.used = 0;
    if (self.settings->annotation == ANNOTATE_COMPILER && has_line) {
        put("%s:%d: %s: %s: %s [%s]\n", place->file, place->line, is_first ? "error" : "note", role,
            self.message, finding_kind_name(kind));
    } else if (self.settings->annotation == ANNOTATE_GITHUB && (has_line || is_first)) {
        put("::%s ", is_first ? "error" : "notice");
        if (has_line) {
            put("file=");
            put_escaped(within_workspace(place->file), "%:,", false);
            put(",line=%d,", place->line);
        }
        put("title=softhca %s (%s here)::", finding_kind_name(kind), role);
        put_escaped(self.message, "%", false);
        put("\n");
    }
    log_as_it_is(self.output, self.used);
}

static void write_text(enum finding_kind kind, const struct sides *sides)
{
    static char where[1000];

    self.used = 0;
    put("softhca: strict: %s: %s\n", finding_kind_name(kind), self.message);
    for (unsigned i = 0; i < MAX_SIDES; i++)
        if (sides->list[i].frames)
            put("softhca:     %s at %s\n", sides->list[i].role,
                places_format(&self.places[i], where, sizeof(where)));
    log_as_it_is(self.output, self.used);
    for (unsigned i = 0, shown = 0; i < MAX_SIDES; i++)
        if (sides->list[i].frames)
            annotate(kind, sides->list[i].role, places_choose(&self.places[i]), !shown++);
}

/* Once the table is full, nothing more is new: there has been enough to read. */
static bool is_new(enum finding_kind kind, const struct sides *sides)
{
    uint64_t hashes[MAX_SIDES + 1] = {[MAX_SIDES] = kind};

    for (unsigned i = 0; i < MAX_SIDES; i++)
        for (unsigned j = 0; sides->list[i].frames && j < MAX_FRAMES; j++)
            hashes[i] = hashes[i] * 0x100000001b3 + sides->list[i].frames->list[j].offset;

    uint64_t hash = hash_numbers(hashes, ARRAY_SIZE(hashes));

    for (unsigned i = 0; i < self.seen_count; i++)
        if (self.seen[i] == hash)
            return false;
    if (self.seen_count == MAX_DISTINCT)
        return false;
    self.seen[self.seen_count++] = hash;
    return true;
}

static bool is_suppressed(enum finding_kind kind, const struct sides *sides)
{
    for (unsigned i = 0; i < MAX_SIDES; i++) {
        if (!sides->list[i].frames)
            continue;
        symbols_look_up(sides->list[i].frames, &self.places[i]);
        if (suppressions_match(&self.suppressions, kind, &self.places[i]))
            return true;
    }
    return false;
}

void finding_report(enum finding_kind kind, struct sides sides, const char *format, ...)
{
    int saved_errno = errno, cancel_state;
    va_list arguments;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    lock_acquire(&self.lock);
    if (self.settings && is_new(kind, &sides) && !is_suppressed(kind, &sides)) {
        va_start(arguments, format);
        vsnprintf(self.message, sizeof(self.message), format, arguments);
        va_end(arguments);
        self.count++;
        if (log_enabled(LOG_ERRORS))
            write_text(kind, &sides);
        if (*self.settings->findings)
            write_json(kind, &sides);
    }
    lock_release(&self.lock);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
}

unsigned findings_count(void)
{
    /* Another thread may be in the midst of one. */
    if (lock_try(&self.lock) || lock_wait_until(&self.lock, clock_now() + 10 * SECOND))
        lock_release(&self.lock);
    return self.count;
}

void findings_after_fork(void)
{
    self.lock = (struct lock){0};
    self.count = self.seen_count = 0;
}
