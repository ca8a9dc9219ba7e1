/*
 * With IBV_ATOMIC_HCA the adapter's atomics are atomic only among themselves: a card reads the
 * word over PCI, and writes it back. A tripwire shows a CPU atomic on such a word. Without one, a
 * word that keeps taking new values between the adapter's atomics does.
 */
#include "base/clock.h"
#include "memory/kinds.h"
#include "verbs/strict/inside.h"

enum { WORDS = 256, ENOUGH_SURPRISES = 3, ATOMICS_PER_CLOCK = 64 };

/* Hits are slow, so the wire rests between its turns. */
#define WIRE_REST (5 * MILLISECOND)

#define REMEDY "with IBV_ATOMIC_HCA they are not atomic together, so use an RDMA atomic here too"

static struct word {
    uintptr_t address;
    uint64_t expected, surprise; /* what we left there, and what we last found instead */
    uint64_t news;
    unsigned surprises;
} words[WORDS];

static void trip(const struct tripwire *wire, const struct tripwire_hit *hit)
{
    struct frames frames;

    if (!hit->is_atomic)
        return;
    stack_to_frames(&hit->stack, &frames);
    finding_report(
        FINDING_MIXED_ATOMICS,
        SIDES({"the CPU's atomic", &frames}, {"the adapter's was posted", wire->frames}),
        "the word at %p is changed by a CPU atomic, and by a %s that came to QP %#llx: " REMEDY,
        (void *)wire->start, wire->what, (unsigned long long)wire->number);
}

static const char *name_of(const struct wire_packet *packet)
{
    return hca_operation_name((packet->opcode & WIRE_OPERATION_MASK) == WIRE_FETCH_ADD
                                  ? HCA_FETCH_ADD
                                  : HCA_COMPARE_SWAP);
}

static void lay_wire(const struct hca_qp *engine, const struct wire_packet *packet,
                     uintptr_t address)
{
    static uint64_t rests_until, count;
    static struct frames copy;
    const struct tripwire *wire = tripwire_at(STORE_WIRE);

    if ((wire && wire->trip == trip && wire->start == address) ||
        (++count > ATOMICS_PER_CLOCK && (count % ATOMICS_PER_CLOCK || clock_now() < rests_until)))
        return;
    rests_until = clock_now() + WIRE_REST;
    tripwire_disarm(STORE_WIRE);
    tripwire_arm(STORE_WIRE, &(struct tripwire){.start = address,
                                                .end = address + sizeof(uint64_t),
                                                .only_stores = true,
                                                .trip = trip,
                                                .frames = sends_site_at_peer(engine, &copy),
                                                .what = name_of(packet),
                                                .number = engine->shared->qpn});
}

/* A store that resets the word gives the same value each time. Other messages may have ordered one.
 */
static void count_surprise(const struct hca_qp *engine, const struct wire_packet *packet,
                           struct word *word, uint64_t found)
{
    struct frames copy;

    word->surprises =
        word->news == tracking.messages && found != word->surprise ? word->surprises + 1 : 0;
    word->surprise = found;
    if (word->surprises != ENOUGH_SURPRISES || tripwires_work())
        return;
    finding_report(FINDING_MIXED_ATOMICS,
                   SIDES({"the adapter's was posted", sends_site_at_peer(engine, &copy)}),
                   "the word at %p keeps being changed by the CPU, between the %ss that come to QP "
                   "%#x: " REMEDY,
                   (void *)word->address, name_of(packet), engine->shared->qpn);
}

void atomics_check(const struct hca_qp *engine, const struct wire_packet *packet, uintptr_t address)
{
    struct word *word = &words[address / sizeof(uint64_t) % WORDS];
    uint64_t found;

    memory_kinds[MEMORY_WATCHED].copy(&found, (const void *)address, sizeof(found));
    if (word->address != address)
        *word = (struct word){.address = address};
    else if (found != word->expected)
        count_surprise(engine, packet, word, found);
    word->news = tracking.messages;
    if ((packet->opcode & WIRE_OPERATION_MASK) == WIRE_FETCH_ADD)
        word->expected = found + packet->swap_add;
    else
        word->expected = found == packet->compare ? packet->swap_add : found;
    lay_wire(engine, packet, address);
}

void atomics_forget(struct range range)
{
    const struct tripwire *wire = tripwire_at(STORE_WIRE);

    if (wire && ranges_meet(range, (struct range){wire->start, wire->end}))
        tripwire_disarm(STORE_WIRE);
}
