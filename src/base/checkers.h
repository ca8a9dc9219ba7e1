/* Telling Valgrind and the sanitizers what they cannot see. Without them these do nothing. */
#pragma once

#include "base/util.h"

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
#define CHECKER __attribute__((weak, visibility("default")))
CHECKER void __asan_poison_memory_region(const volatile void *start, size_t size);
CHECKER void __asan_unpoison_memory_region(const volatile void *start, size_t size);
CHECKER void __tsan_acquire(void *mark);
CHECKER void __tsan_release(void *mark);
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* For our own reading and writing of memory that we have forbidden to the program. */
#define UNCHECKED __attribute__((no_sanitize("address", "undefined")))

/* The numbers of Valgrind's client requests, which its headers promise to keep. */
enum valgrind_request {
    VALGRIND_IS_RUNNING = 0x1001,
    VALGRIND_ADD_OPTION = 0x1203,
    VALGRIND_MUTE = 0x1801, /* by 1, and back by -1 */
    VALGRIND_FORBID = 'M' << 24 | 'C' << 16,
    VALGRIND_DEFINE = VALGRIND_FORBID + 2,
};

/* Rotations that add up to nothing, which Valgrind takes for a request. A CPU gives 0. */
static inline uintptr_t valgrind_ask(enum valgrind_request request, uintptr_t a, uintptr_t b)
{
    uintptr_t arguments[6] = {request, a, b}, answer = 0;

#if defined(__x86_64__)
    __asm__ volatile("rolq $3, %%rdi; rolq $13, %%rdi; rolq $61, %%rdi; rolq $51, %%rdi;"
                     "xchgq %%rbx, %%rbx"
                     : "+d"(answer)
                     : "a"(arguments)
                     : "cc", "memory");
#elif defined(__aarch64__)
    register uintptr_t x3 __asm__("x3") = 0;
    register const uintptr_t *x4 __asm__("x4") = arguments;

    __asm__ volatile("ror x12, x12, #3; ror x12, x12, #13; ror x12, x12, #51; ror x12, x12, #61;"
                     "orr x10, x10, x10"
                     : "+r"(x3)
                     : "r"(x4)
                     : "cc", "memory");
    answer = x3;
#else
    (void)arguments;
#endif
    return answer;
}

static inline bool is_on_valgrind(void)
{
    return valgrind_ask(VALGRIND_IS_RUNNING, 0, 0);
}

static inline bool has_memory_checker(void)
{
    return __asan_poison_memory_region || is_on_valgrind();
}

static inline void checkers_forbid(uintptr_t start, size_t size)
{
    if (__asan_poison_memory_region)
        __asan_poison_memory_region((void *)start, size);
    valgrind_ask(VALGRIND_FORBID, start, size);
}

static inline void checkers_allow(uintptr_t start, size_t size)
{
    if (__asan_unpoison_memory_region)
        __asan_unpoison_memory_region((void *)start, size);
    valgrind_ask(VALGRIND_DEFINE, start, size);
}

/* A library that is itself built with ThreadSanitizer shows it its locks. */
static inline bool has_race_checker(void)
{
#ifdef __SANITIZE_THREAD__
    return false;
#else
    return __tsan_acquire;
#endif
}

/* What a thread did before it gave a mark happens before what another does after taking it. */
static inline void checkers_give(const void *mark)
{
    if (has_race_checker())
        __tsan_release((void *)mark);
}

static inline void checkers_take(const void *mark)
{
    if (has_race_checker())
        __tsan_acquire((void *)mark);
}
