#include "link/shm/placing.h"

#include "base/last_word.h"
#include "base/task_stat.h"

#include <errno.h>

int placing_has_copied(const struct placing_code code[PLACING_VARIANTS], pid_t process,
                       pid_t thread)
{
    uint64_t counter = task_program_counter(process, thread);

    for (int i = 0; counter && i < PLACING_VARIANTS; i++)
        if (counter >= code[i].start && counter <= code[i].end)
            return counter == code[i].end;
    return -EBUSY;
}

#if defined(__x86_64__) && defined(__GLIBC__)

/* glibc registers each thread, from 2.35 on. */
extern const ptrdiff_t __rseq_offset __attribute__((weak)); /* NOLINT */

struct thread_area {
    int32_t cpu_at_start, cpu; /* the second is negative unless the thread is registered */
    uint64_t section;
};

static struct thread_area *thread_area(void)
{
    char *thread;

    __asm__("mov %%fs:0, %0" : "=r"(thread));
    return (struct thread_area *)(thread + __rseq_offset);
}

bool placing_is_possible(void)
{
    return &__rseq_offset && thread_area()->cpu >= 0;
}

#ifdef __clang__
#define IN_ONE_PLACE OUT_OF_LINE
#else
#define IN_ONE_PLACE __attribute__((noinline, noclone))
#endif

/*
 * The kernel finds a struct rseq_cs at label 1, and restarts at NAME_start, which must follow
 * glibc's signature. A restart may find its own `during` in the word.
 */
#define DEFINE_VARIANT(name, type)                                                                 \
    extern const char name##_start[], name##_end[];                                                \
    static IN_ONE_PLACE bool name(_Atomic uint64_t *word, uint64_t before, uint64_t during,        \
                                  uint64_t after, uint8_t *to, const uint8_t *from, size_t body)   \
    {                                                                                              \
        type last;                                                                                 \
                                                                                                   \
        memcpy(&last, from + body, sizeof(last));                                                  \
        __asm__ goto(".pushsection .data.rel.ro, \"aw\"\n"                                         \
                     ".balign 32\n"                                                                \
                     "1: .quad 0, 2f, " #name "_end - 2f, " #name "_start\n"                       \
                     ".popsection\n"                                                               \
                     "jmp " #name "_start\n"                                                       \
                     ".byte 0x0f, 0xb9, 0x3d\n"                                                    \
                     ".long 0x53053053\n"                                                          \
                     ".globl " #name "_start, " #name "_end\n"                                     \
                     ".hidden " #name "_start, " #name "_end\n" #name "_start:\n"                  \
                     "lea 1b(%%rip), %%rax\n"                                                      \
                     "mov %%rax, (%[section])\n"                                                   \
                     "2: mov %[before], %%rax\n"                                                   \
                     "lock cmpxchg %[during], (%[word])\n"                                         \
                     "je 3f\n"                                                                     \
                     "cmp %[during], %%rax\n"                                                      \
                     "jne %l[refused]\n"                                                           \
                     "3: mov %[during], %%rax\n"                                                   \
                     "mov %[to], %%rdi\n"                                                          \
                     "mov %[body], %%rcx\n"                                                        \
                     "jrcxz 4f\n"                                                                  \
                     "mov %[from], %%rsi\n"                                                        \
                     "rep movsb\n"                                                                 \
                     "4: mov %[last], (%%rdi)\n" #name "_end:\n"                                   \
                     "lock cmpxchg %[after], (%[word])\n"                                          \
                     :                                                                             \
                     : [section] "r"(&thread_area()->section), [word] "r"(word),                   \
                       [before] "rm"(before), [during] "r"(during), [after] "r"(after),            \
                       [to] "rm"(to), [from] "rm"(from), [body] "rm"(body), [last] "r"(last)       \
                     : "rax", "rcx", "rsi", "rdi", "cc", "memory"                                  \
                     : refused);                                                                   \
        return true;                                                                               \
    refused:                                                                                       \
        return false;                                                                              \
    }

DEFINE_VARIANT(place_ending_in_word, uint64_t)
DEFINE_VARIANT(place_ending_in_byte, uint8_t)

void placing_describe(struct placing_code code[PLACING_VARIANTS])
{
    if (!placing_is_possible())
        return;
    code[0] = (struct placing_code){(uintptr_t)place_ending_in_word_start,
                                    (uintptr_t)place_ending_in_word_end};
    code[1] = (struct placing_code){(uintptr_t)place_ending_in_byte_start,
                                    (uintptr_t)place_ending_in_byte_end};
}

bool placing_copy(_Atomic uint64_t *word, uint64_t before, uint64_t during, uint64_t after,
                  uint8_t *to, const uint8_t *from, size_t length)
{
    if (last_word_size((uintptr_t)to, length) == sizeof(uint64_t))
        return place_ending_in_word(word, before, during, after, to, from,
                                    length - sizeof(uint64_t));
    return place_ending_in_byte(word, before, during, after, to, from, length - 1);
}

#else

bool placing_is_possible(void)
{
    return false;
}

void placing_describe(struct placing_code code[PLACING_VARIANTS])
{
    (void)code;
}

bool placing_copy(_Atomic uint64_t *word, uint64_t before, uint64_t during, uint64_t after,
                  uint8_t *to, const uint8_t *from, size_t length)
{
    (void)word, (void)before, (void)during, (void)after, (void)to, (void)from, (void)length;
    __builtin_unreachable();
}

#endif
