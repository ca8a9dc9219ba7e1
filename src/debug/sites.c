#include "debug/sites.h"

#include "base/checkers.h"
#include "base/random.h"

#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <unwind.h>

enum { MAX_DEPTH = MAX_FRAMES + 10, BUCKETS = 256, WAYS = 8, LARGEST_FRAME = 1 << 20 };

/* The linker's. */
/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
extern const char __ehdr_start[] __attribute__((visibility("hidden")));
/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
extern const char _etext[] __attribute__((visibility("hidden")));

/* Unwinding takes microseconds. Finding the same return addresses in the same slots does not. */
struct shortcut {
    const uintptr_t *base;
    struct site *site;
    unsigned depth;
    const uintptr_t *slots[MAX_DEPTH];
    uintptr_t returns[MAX_DEPTH];
};

struct unwinding {
    struct stack *stack;
    unsigned kept;
    uintptr_t first; /* frames before the one at this address are the signal handler's; or 0 */
    bool has_met_us;
    struct shortcut *shortcut; /* may be NULL */
    const uintptr_t *floor;    /* no slot is below this */
};

bool is_our_code(uintptr_t address)
{
    return address >= (uintptr_t)__ehdr_start && address < (uintptr_t)_etext;
}

/* A return address lies in the callee's frame, which ends where the caller's begins. */
static UNCHECKED void find_slot(struct unwinding *unwinding, const uintptr_t *top,
                                uintptr_t address)
{
    struct shortcut *shortcut = unwinding->shortcut;
    const uintptr_t *slot = top;

    if (top <= unwinding->floor)
        return;
    if (top - unwinding->floor > LARGEST_FRAME || shortcut->depth == MAX_DEPTH) {
        shortcut->base = NULL;
        return;
    }
    while (--slot >= unwinding->floor && *slot != address)
        continue;
    if (slot < unwinding->floor) {
        shortcut->base = NULL;
        return;
    }
    shortcut->slots[shortcut->depth] = slot;
    shortcut->returns[shortcut->depth++] = address;
    unwinding->floor = top;
}

static _Unwind_Reason_Code take_frame(struct _Unwind_Context *frame, void *argument)
{
    struct unwinding *unwinding = argument;
    uintptr_t address = _Unwind_GetIP(frame);

    if (!address)
        return _URC_END_OF_STACK;
    if (unwinding->first && address != unwinding->first)
        return _URC_NO_REASON;
    unwinding->first = 0;
    if (unwinding->shortcut && unwinding->shortcut->base)
        find_slot(unwinding, (const uintptr_t *)_Unwind_GetCFA(frame), address);
    if (is_our_code(address))
        unwinding->has_met_us |= unwinding->kept <= 1;
    else
        unwinding->stack->returns[unwinding->kept++] = address;
    return unwinding->kept < MAX_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
}

/* Not by backtrace(), which musl lacks. */
static void unwind(struct unwinding *unwinding)
{
    *unwinding->stack = (struct stack){0};
    _Unwind_Backtrace(take_frame, unwinding);
}

void stack_take(struct stack *stack)
{
    unwind(&(struct unwinding){.stack = stack});
}

bool stack_take_interrupted(struct stack *stack, uintptr_t after)
{
    struct unwinding unwinding = {.stack = stack, .first = after};

    if (is_our_code(after))
        return false;
    unwind(&unwinding);
    stack->returns[0] = after;
    return !unwinding.has_met_us;
}

struct conversion {
    const struct stack *stack;
    struct frames *frames;
};

static int convert_in_module(struct dl_phdr_info *module, size_t size, void *argument)
{
    const struct conversion *conversion = argument;

    (void)size;
    for (unsigned i = 0; i < MAX_FRAMES && conversion->stack->returns[i]; i++) {
        struct frame *frame = &conversion->frames->list[i];
        uintptr_t offset = conversion->stack->returns[i] - 1 - module->dlpi_addr;

        for (const ElfW(Phdr) *part = module->dlpi_phdr;
             part < module->dlpi_phdr + module->dlpi_phnum; part++) {
            if (part->p_type != PT_LOAD || offset - part->p_vaddr >= part->p_memsz)
                continue;
            frame->offset = offset;
            if (*module->dlpi_name)
                snprintf(frame->module, sizeof(frame->module), "%s", module->dlpi_name);
            else
                (void)!readlink("/proc/self/exe", frame->module, sizeof(frame->module) - 1);
        }
    }
    return 0;
}

void stack_to_frames(const struct stack *stack, struct frames *frames)
{
    memset(frames, 0, sizeof(*frames));
    dl_iterate_phdr(convert_in_module, &(struct conversion){stack, frames});
    for (unsigned i = 0; i < MAX_FRAMES && stack->returns[i]; i++)
        if (!frames->list[i].offset)
            frames->list[i] = (struct frame){stack->returns[i] - 1, "(unloaded)"};
}

static struct site *intern(const struct stack *stack)
{
    static struct site *sites[4096], unknown;
    struct site **first = &sites[hash_bytes(stack, sizeof(*stack)) % ARRAY_SIZE(sites)], *site;

    for (site = *first; site; site = site->next)
        if (memcmp(&site->stack, stack, sizeof(*stack)) == 0)
            return site;
    if (!(site = malloc(sizeof(*site))))
        return &unknown;
    *site = (struct site){.stack = *stack, .next = *first};
    return *first = site;
}

/* From the inside out: a frame that is as it was shows that its caller's slot is on the stack. */
static UNCHECKED bool is_current(const struct shortcut *shortcut, const uintptr_t *base)
{
    unsigned depth = 0;

    if (shortcut->base != base)
        return false;
    while (depth < shortcut->depth && *shortcut->slots[depth] == shortcut->returns[depth])
        depth++;
    return depth == shortcut->depth;
}

OUT_OF_LINE struct site *site_here(void)
{
    static struct shortcut shortcuts[BUCKETS][WAYS];
    static unsigned misses;
    const uintptr_t *base = __builtin_frame_address(0);
    struct shortcut *ways = shortcuts[(uintptr_t)base / 16 % BUCKETS];
    struct stack stack;

    for (unsigned way = 0; way < WAYS; way++)
        if (is_current(&ways[way], base))
            return ways[way].site;

    unsigned way = 0;

    while (way < WAYS && ways[way].base)
        way++;

    /* Valgrind would object to the search among uninitialised variables. */
    struct shortcut *shortcut = &ways[way < WAYS ? way : misses++ % WAYS];

    *shortcut = (struct shortcut){.base = is_on_valgrind() ? NULL : base};
    unwind(&(struct unwinding){.stack = &stack, .shortcut = shortcut, .floor = base});
    return shortcut->site = intern(&stack);
}

const struct frames *site_frames(struct site *site)
{
    if (site && !site->frames && (site->frames = malloc(sizeof(*site->frames))))
        stack_to_frames(&site->stack, site->frames);
    return site ? site->frames : NULL;
}
