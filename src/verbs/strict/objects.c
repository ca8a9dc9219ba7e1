/* The objects that are alive, and where each was made: for leaks, and for stale regions. */
#include "base/exit.h"
#include "base/fork.h"
#include "verbs/strict/inside.h"

#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MAX_LEAK_SITES = 16, KEPT_LEAVINGS = 64 };

struct record {
    const void *object;
    const char *kind;
    struct stack stack;
    bool is_inherited, is_reported;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* taken after the adapter's */
static void *records;

/* The calls that have lately taken a region's pages away. The engine stands still for each. */
static struct leaving {
    uint32_t key;
    struct stack stack;
} leavings[KEPT_LEAVINGS];

static unsigned leaving_count;

void objects_region_leaves(uint32_t key)
{
    struct leaving *leaving = &leavings[leaving_count++ % KEPT_LEAVINGS];

    leaving->key = key;
    stack_take(&leaving->stack);
}

static const struct frames *where_it_left(uint32_t key, struct frames *frames)
{
    for (unsigned age = 1; age <= KEPT_LEAVINGS; age++) {
        const struct leaving *leaving = &leavings[(leaving_count - age) % KEPT_LEAVINGS];

        if (leaving->key == key) {
            stack_to_frames(&leaving->stack, frames);
            return frames;
        }
    }
    return NULL;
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
    findings_start(process_settings());
    *record = (struct record){.object = object, .kind = kind};
    stack_take(&record->stack);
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

    static struct frames made, left, used;
    const struct frames *user = sends_site_using(mr->rkey);

    stack_to_frames(&record->stack, &made);
    finding_report(
        FINDING_STALE_REGION,
        SIDES({"used",
               user || !tracking.arriving ? user : sends_site_at_peer(tracking.arriving, &used)},
              {"unmapped", where_it_left(mr->rkey, &left)}, {"registered", &made}),
        "region %#x of %zu bytes at %p was unmapped while registered, and then used: it "
        "keeps its old pages, whatever is at that address now",
        mr->rkey, mr->length, mr->addr);
}

/* `key` names a region that is known to be stale. With 0, this looks for holes in all. */
void objects_report_stale(uint32_t key)
{
    int saved_errno = errno;

    enter();
    stale_key = key;
    twalk(records, report_if_unmapped);
    leave();
    errno = saved_errno;
}

static uint32_t suspect_key;

/*
 * Some programs free their buffers just before they destroy the QP, which does no harm. So for a
 * request that was posted before the unmapping, it is a finding only if the program polls on.
 */
void objects_note_stale_use(uint32_t key)
{
    if (tracking.is_posting || tracking.is_peer_using_key)
        objects_report_stale(key);
    else
        suspect_key = key;
}

void objects_note_poll(void)
{
    if (unlikely(suspect_key))
        objects_report_stale(suspect_key);
    suspect_key = 0;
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
        if (leak->first->kind == record->kind &&
            memcmp(&leak->first->stack, &record->stack, sizeof(record->stack)) == 0) {
            leak->count++;
            return;
        }
    }
}

static void conclude(int status)
{
    if (!records && !findings_count())
        return;
    /*
     * A program that gives up frees nothing, and its leaks would bury the cause. exit() may be
     * called by a signal handler that interrupted the lock's holder.
     */
    if (!status && pthread_mutex_trylock(&lock) == 0) {
        twalk(records, count_leak);
        for (const struct leak *leak = leaks; leak < leaks + MAX_LEAK_SITES && leak->first;
             leak++) {
            struct frames frames;

            stack_to_frames(&leak->first->stack, &frames);
            finding_report(FINDING_LEAK, SIDES({"made", &frames}), "%u %s%s leaked", leak->count,
                           leak->first->kind, leak->count > 1 ? "s" : "");
        }
        leave();
    }
    if (findings_count() && !status && process_settings()->strict_exit) {
        fflush(NULL);
        _exit(process_settings()->strict_exit);
    }
}

static void disown(const void *node, VISIT visit, int depth)
{
    (void)visit, (void)depth;
    (*(struct record *const *)node)->is_inherited = true;
}

static void leave_in_child(void)
{
    twalk(records, disown);
    leave();
}

__attribute__((constructor)) static void watch_process(void)
{
    exit_watch(EXIT_STRICT, conclude);
    fork_watch(FORK_STRICT, (struct fork_handlers){enter, leave, leave_in_child});
}
