/*
 * This folder has what every layer needs: settings, the log, locks, containers, and safe use of
 * descriptors, files and signals. It includes no other folder. This header has its macros.
 *
 * The library lives in somebody else's process, which explains most of the care taken here:
 *   - It never ends the process, and raises no signal in it (file_growth.h).
 *   - The program may close any descriptor, so ours are guarded and checked (descriptor.h).
 *   - A thread is never cancelled while it holds a lock of ours. Such code makes bare system calls,
 *     or disables cancellation.
 *   - The program may fork at any moment (fork.h).
 *
 * The containers (lists, intervals, timers, event queues) have no lock: their users hold one. The
 * only lock that this folder owns is the descriptors', which is the innermost of all. enum
 * fork_rank lists the locks that cover a whole process, in the order in which they are taken.
 */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))

#define container_of(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

#define likely(condition)   __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)

/* These keep rare code out of the path of a small message, where it would use up registers. */
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define OUT_OF_LINE   __attribute__((noinline))
#define RARE          __attribute__((cold, noinline))

/* These evaluate an argument twice. */
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#define ALIGN_UP(value, unit) (((value) + (unit)-1) / (unit) * (unit))

#define PRINTF_LIKE(format_at, first_at) __attribute__((format(printf, format_at, first_at)))

#define CACHE_LINE 64

/* Times are nanoseconds on a monotonic clock. */
#define MICROSECOND 1000ULL
#define MILLISECOND 1000000ULL
#define SECOND      1000000000ULL
#define TIME_NEVER  UINT64_MAX

static inline uint32_t round_up_to_power_of_two(uint32_t value)
{
    return value <= 1 ? 1 : 1U << (32 - __builtin_clz(value - 1));
}

/* Whether a positive errno means that a resource ran out, perhaps only for now. */
static inline bool is_shortage(int error)
{
    return error == ENOMEM || error == ENOBUFS || error == EMFILE || error == ENFILE ||
           error == ENOSPC || error == EDQUOT || error == EFBIG;
}

/* Whether [start, start + length) lies within [0, limit), without overflow. */
static inline bool range_fits(uint64_t start, uint64_t length, uint64_t limit)
{
    return start <= limit && length <= limit - start;
}
