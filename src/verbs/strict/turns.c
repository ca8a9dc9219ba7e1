/*
 * Some programs take turns with their peer in one buffer: a receive is always posted there, and
 * they send from there too. Touching that is right, but it shows only at the SEND that follows. So
 * what a tripwire sees on a receive is a *suspicion*, until a message comes or some time has
 * passed.
 */
#include "verbs/strict/inside.h"

#define PATIENCE SECOND

enum { BUFFERS = 256, SUSPICIONS = 8 };

/* By their first bytes: those that have been sent from since they were posted, and those of turns.
 */
static uintptr_t sent[BUFFERS], shared[BUFFERS];

enum { FREE, BEING_WRITTEN, PENDING };

static struct suspicion {
    atomic_int state;
    struct tripwire wire;
    struct tripwire_hit hit;
    uint64_t due; /* or 0 */
} suspicions[SUSPICIONS];

static atomic_uint pending;
static _Atomic uintptr_t filled; /* the latest buffer that a message has come for */

static unsigned index_of(uintptr_t start)
{
    return (start * 0x9e3779b97f4a7c15ULL >> 32) % BUFFERS;
}

void turns_note_source(uintptr_t start)
{
    __atomic_store_n(&sent[index_of(start)], start, __ATOMIC_RELAXED);
}

bool turns_are_taken_in(uintptr_t start)
{
    if (__atomic_load_n(&sent[index_of(start)], __ATOMIC_RELAXED) == start)
        shared[index_of(start)] = start;
    return shared[index_of(start)] == start;
}

bool turns_note_posting(uintptr_t start)
{
    __atomic_store_n(&sent[index_of(start)], 0, __ATOMIC_RELAXED);
    if (filled == start)
        filled = 0;
    return turns_are_taken_in(start);
}

void turns_suspect(const struct tripwire *wire, const struct tripwire_hit *hit)
{
    for (struct suspicion *one = suspicions; wire->start != filled && one < suspicions + SUSPICIONS;
         one++) {
        if (!atomic_compare_exchange_strong(&one->state, &(int){FREE}, BEING_WRITTEN))
            continue;
        one->wire = *wire;
        one->hit = *hit;
        one->due = 0;
        one->state = PENDING;
        pending++;
        return;
    }
    if (wire->start == filled)
        buffers_report_touch(wire, hit);
}

static void judge(struct suspicion *suspicion)
{
    if (!turns_are_taken_in(suspicion->wire.start))
        buffers_report_touch(&suspicion->wire, &suspicion->hit);
    suspicion->state = FREE;
    pending--;
}

bool turns_judge(const void *owner)
{
    bool has_any = false;

    for (struct suspicion *one = suspicions; unlikely(pending) && one < suspicions + SUSPICIONS;
         one++) {
        if (one->state == PENDING && one->wire.owner == owner) {
            judge(one);
            has_any = true;
        }
    }
    return has_any;
}

void turns_note_message(uintptr_t start)
{
    atomic_store_explicit(&filled, start, memory_order_relaxed);
}

uint64_t turns_advance(uint64_t now)
{
    uint64_t next = TIME_NEVER;

    for (struct suspicion *one = suspicions; unlikely(pending) && one < suspicions + SUSPICIONS;
         one++) {
        if (one->state != PENDING)
            continue;
        if (now == TIME_NEVER || (one->due = one->due ?: now + PATIENCE) <= now)
            judge(one);
        else
            next = MIN(next, one->due);
    }
    return next;
}

void turns_after_fork(void)
{
    memset(suspicions, 0, sizeof(suspicions));
    pending = 0;
}
