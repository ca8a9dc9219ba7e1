/* Stand-ins for the libc functions that act on the whole process, the adapter's parts included. */
#include "adapter/thread_setup.h"
#include "base/fork.h"
#include "memory/mappings.h"
#include "preload/preload.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A sanitizer registers its handlers before it can run code that it has instrumented. */
#define UNSANITIZED __attribute__((no_sanitize("address", "thread")))

/*
 * Another library's constructor may register fork handlers before ours has run. Only the
 * allocator's may come before ours: see base/fork.h.
 */
static UNSANITIZED void register_ours_before(void (*handler)(void))
{
    Dl_info caller, allocator;

    if (!dladdr((void *)handler, &caller) || !dladdr((void *)malloc, &allocator) ||
        caller.dli_fbase != allocator.dli_fbase)
        fork_register();
}

#ifdef __GLIBC__
/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
EXPORT UNSANITIZED int __register_atfork(void (*before)(void), void (*in_parent)(void),
                                         void (*in_child)(void), void *library)
{
    __typeof__(__register_atfork) *next = dlsym(RTLD_NEXT, "__register_atfork");

    register_ours_before(before ?: in_child ?: in_parent);
    return next(before, in_parent, in_child, library);
}
#else
EXPORT UNSANITIZED int pthread_atfork(void (*before)(void), void (*in_parent)(void),
                                      void (*in_child)(void))
{
    __typeof__(pthread_atfork) *next = dlsym(RTLD_NEXT, "pthread_atfork");

    register_ours_before(before ?: in_child ?: in_parent);
    return next(before, in_parent, in_child);
}
#endif

NEXT(sched_setscheduler)
NEXT(pthread_setschedparam)

/* A real-time thread that spins would starve our progress thread, so that must outrank it. */
EXPORT int sched_setscheduler(pid_t thread, int policy, const struct sched_param *parameters)
{
    int result = next_sched_setscheduler()(thread, policy, parameters);

    if (!result && (!thread || !syscall(SYS_tgkill, getpid(), thread, 0)))
        thread_outrank(parameters->sched_priority);
    return result;
}

EXPORT int pthread_setschedparam(pthread_t thread, int policy, const struct sched_param *parameters)
{
    int error = next_pthread_setschedparam()(thread, policy, parameters);

    if (!error)
        thread_outrank(parameters->sched_priority);
    return error;
}

NEXT(mlockall)

/* Reserved address space, such as the arena that malloc gives our thread, has nothing to lock. */
static bool is_lockable(const struct mapping *mapping)
{
    return !mapping->is_segment && mapping->protection != PROT_NONE && (intptr_t)mapping->start > 0;
}

/* As Linux does, it checks the limit first, and then ignores pages that cannot be filled. */
static int lock_each(const struct mappings *mappings, int flags)
{
    const struct mapping *end = mappings->list + mappings->count;

    syscall(SYS_munlockall);
    for (const struct mapping *at = mappings->list; at < end; at++) {
        size_t length = at->end - at->start;

        if (!is_lockable(at) || !syscall(SYS_mlock2, at->start, length, MLOCK_ONFAULT))
            continue;

        int error = errno;

        if (syscall(SYS_msync, at->start, length, MS_ASYNC))
            continue; /* another thread has just unmapped it */
        syscall(SYS_munlockall);
        return fail_minus_one(error);
    }
    for (const struct mapping *at = mappings->list; at < end && !(flags & MCL_ONFAULT); at++)
        if (is_lockable(at))
            syscall(SYS_mlock, at->start, at->end - at->start);
    return flags & MCL_FUTURE ? next_mlockall()(flags & ~MCL_CURRENT) : 0;
}

static bool has_segments(const struct mappings *mappings)
{
    for (size_t i = 0; i < mappings->count; i++)
        if (mappings->list[i].is_segment)
            return true;
    return false;
}

/* The adapter's segments are large and sparse. Locked, they would be filled, or break the limit. */
EXPORT int mlockall(int flags)
{
    struct mappings mappings = {0};
    bool spares_ours = (flags & ~(MCL_FUTURE | MCL_ONFAULT)) == MCL_CURRENT &&
                       mappings_read(&mappings, UINTPTR_MAX) && has_segments(&mappings);
    int result = spares_ours ? lock_each(&mappings, flags) : next_mlockall()(flags);

    mappings_free(&mappings);
    return result;
}

#ifndef __SANITIZE_THREAD__
/* ThreadSanitizer cannot see our locks, and so would take our calls of libc for races. */
/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
EXPORT const char *__tsan_default_suppressions(void)
{
    return "called_from_lib:libsofthca.so\n";
}
#endif
