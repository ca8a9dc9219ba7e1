#include "verbs/strict.h"

#include "base/fork.h"

#include <dlfcn.h>
#include <link.h>
#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <unwind.h>

enum { SHOWN_FRAMES = 3, MAX_LEAK_SITES = 16 };

struct record {
    const void *object;
    const char *kind;
    struct site site;
    bool is_inherited, is_reported;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* taken after the adapter's */
static void *records;
static atomic_uint findings;

struct unwinding {
    struct site *site;
    unsigned depth;
};

static _Unwind_Reason_Code take_frame(struct _Unwind_Context *frame, void *argument)
{
    struct unwinding *unwinding = argument;

    unwinding->site->frames[unwinding->depth++] = (void *)_Unwind_GetIP(frame);
    return unwinding->depth < SITE_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
}

/* Not by backtrace(), which musl lacks. */
void site_take(struct site *site)
{
    *site = (struct site){0};
    _Unwind_Backtrace(take_frame, &(struct unwinding){.site = site});
}

/* How far a file was loaded from the addresses that it was linked for. */
static uintptr_t load_bias(const Dl_info *file)
{
    const ElfW(Ehdr) *header = file->dli_fbase;

    return header->e_type == ET_EXEC ? 0 : (uintptr_t)header;
}

/* Each frame as FILE+OFFSET, which is what addr2line takes. */
static const char *describe_site(const struct site *site, char *text, size_t size)
{
    Dl_info ours = {0}, found;
    size_t used = 0;

    dladdr(&findings, &ours);
    snprintf(text, size, "an unknown place");
    for (int i = 0, shown = 0; i < SITE_FRAMES && shown < SHOWN_FRAMES && used < size; i++) {
        uintptr_t call = (uintptr_t)site->frames[i] - 1;

        if (!site->frames[i] || !dladdr((void *)call, &found) ||
            found.dli_fbase == ours.dli_fbase || strstr(found.dli_fname, "/libasan."))
            continue;
        used += snprintf(text + used, size - used, "%s%s+%#lx", shown++ ? " < " : "",
                         found.dli_fname, (unsigned long)(call - load_bias(&found)));
    }
    return text;
}

void strict_report(const struct site *site, const char *format, ...)
{
    char what[256], where[640];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(what, sizeof(what), format, arguments);
    va_end(arguments);
    findings++;
    log_error("strict: %s at %s", what, describe_site(site, where, sizeof(where)));
}

static int compare(const void *a, const void *b)
{
    uintptr_t left = (uintptr_t)((const struct record *)a)->object;
    uintptr_t right = (uintptr_t)((const struct record *)b)->object;

    return (left > right) - (left < right);
}

static void enter(void)
{
    pthread_mutex_lock(&lock);
}

static void leave(void)
{
    pthread_mutex_unlock(&lock);
}

void *strict_made(const char *kind, void *object)
{
    struct record *record = object && is_strict() ? malloc(sizeof(*record)) : NULL;

    if (!record)
        return object;
    *record = (struct record){.object = object, .kind = kind};
    site_take(&record->site);
    enter();

    struct record **place = tsearch(record, &records, compare);

    if (!place || *place != record)
        free(record);
    leave();
    return object;
}

void strict_gone(const void *object)
{
    if (!is_strict())
        return;
    enter();

    struct record **place = tfind(&(struct record){.object = object}, &records, compare);
    struct record *record = place ? *place : NULL;

    if (record)
        tdelete(record, &records, compare);
    leave();
    free(record);
}

/*
 * twalk() passes an inner node three times. Returns the record at one of those, unless it is
 * inherited; else NULL.
 */
static struct record *visited(const void *node, VISIT visit)
{
    struct record *record = *(struct record *const *)node;

    return (visit == postorder || visit == leaf) && !record->is_inherited ? record : NULL;
}

static uint32_t stale_key; /* during a walk */

static void report_if_unmapped(const void *node, VISIT visit, int depth)
{
    struct record *record = visited(node, visit);

    (void)depth;
    if (!record || record->is_reported || strcmp(record->kind, "region") != 0)
        return;

    const struct ibv_mr *mr = record->object;
    uintptr_t offset = (uintptr_t)mr->addr % getpagesize();

    /* This msync does nothing, but fails on a hole. */
    if (!mr->addr || (mr->rkey != stale_key && syscall(SYS_msync, (char *)mr->addr - offset,
                                                       mr->length + offset, MS_ASYNC) == 0))
        return;
    record->is_reported = true;
    strict_report(
        &record->site,
        "region %#x of %zu bytes at %p was unmapped while registered, and then used; registered",
        mr->rkey, mr->length, mr->addr);
}

void strict_report_unmapped(uint32_t key)
{
    int saved_errno = errno;

    enter();
    stale_key = key;
    twalk(records, report_if_unmapped);
    leave();
    errno = saved_errno;
}

static struct leak {
    const struct record *first;
    unsigned count;
} leaks[MAX_LEAK_SITES];

static void count_leak(const void *node, VISIT visit, int depth)
{
    const struct record *record = visited(node, visit);

    (void)depth;
    for (struct leak *leak = leaks; record && leak < leaks + MAX_LEAK_SITES; leak++) {
        if (!leak->first)
            leak->first = record;
        if (memcmp(&leak->first->site, &record->site, sizeof(record->site)) == 0) {
            leak->count++;
            return;
        }
    }
}

static void conclude(int status, void *unused)
{
    (void)unused;
    /* exit() may be called by a signal handler that interrupted the lock's holder. */
    if (pthread_mutex_trylock(&lock) == 0) {
        twalk(records, count_leak);
        for (const struct leak *leak = leaks; leak < leaks + MAX_LEAK_SITES && leak->first; leak++)
            strict_report(&leak->first->site, "%u %s%s leaked; made", leak->count,
                          leak->first->kind, leak->count > 1 ? "s" : "");
        leave();
    }
    if (findings && !status && process_settings()->strict_exit) {
        fflush(NULL);
        _exit(process_settings()->strict_exit);
    }
}

__attribute__((destructor)) static void conclude_last(void)
{
    if (!records && !findings)
        return;
#ifdef __GLIBC__
    /* A handler added now runs after all destructors, which may yet free their objects. */
    on_exit(conclude, NULL);
#else
    conclude(0, NULL); /* musl runs nothing later, and does not tell the status */
#endif
}

static void disown(const void *node, VISIT visit, int depth)
{
    (void)visit, (void)depth;
    (*(struct record *const *)node)->is_inherited = true;
}

static void leave_in_child(void)
{
    twalk(records, disown);
    findings = 0;
    leave();
}

__attribute__((constructor)) static void watch_forks(void)
{
    fork_watch(FORK_STRICT, (struct fork_handlers){enter, leave, leave_in_child});
}
