/* Noticing that the program has touched a buffer: by checksum, by tripwire, or by a memory checker.
 */
#include "memory/indirect.h"
#include "memory/kinds.h"
#include "verbs/strict/inside.h"

#define KEPT_WRITES 4096

/* What the adapter has written lately, which explains a changed checksum. */
static struct range writes[KEPT_WRITES];
static uint64_t write_count;

static bool has_forbidden; /* anything, by a memory checker */

static const struct hca_key *key_of(const struct hca_sge *sge, uint32_t pd)
{
    static uint32_t hints[16];
    struct hca_key_use use = {
        .key = sge->key, .pd = pd, .address = sge->address, .length = sge->length};
    struct hca_diagnosis ignored;

    return sge->length ? hca_key_check_hinted(&tracking.shard->hca.keys, &use,
                                              &hints[(sge->key >> 8) % ARRAY_SIZE(hints)], &ignored)
                       : NULL;
}

struct range buffers_piece(const struct hca_key *key, uint64_t address, uint64_t length)
{
    uintptr_t start = hca_key_position(key, address);
    uint32_t part = length;

    if (unlikely(memory_is_indirect(key->memory)) &&
        !(start = (uintptr_t)indirect_locate(NULL, key, start, &part, false)))
        return (struct range){0};
    return (struct range){start, start + part};
}

struct range buffers_locate(const struct hca_sge *sge, uint32_t pd)
{
    const struct hca_key *key = key_of(sge, pd);

    return key ? buffers_piece(key, sge->address, sge->length) : (struct range){0};
}

/* Takes the first piece off an SGE. It is empty after the last. */
static struct range take_piece(const struct hca_key *key, struct hca_sge *rest)
{
    struct range range =
        key && rest->length ? buffers_piece(key, rest->address, rest->length) : (struct range){0};

    rest->address += range.end - range.start;
    rest->length -= range.end - range.start;
    return range;
}

static UNCHECKED uint64_t add_bytes(uint64_t sum, const uint8_t *bytes, size_t length)
{
    typedef uint64_t __attribute__((aligned(1), may_alias)) word;
    const uint8_t *end = bytes + length;

    for (; end - bytes >= (ptrdiff_t)sizeof(word); bytes += sizeof(word))
        sum = (sum << 23 | sum >> 41) * 0x100000001b3 + *(const word *)bytes;
    for (; bytes < end; bytes++)
        sum = sum * 0x100000001b3 + *bytes;
    return sum;
}

/* The result is never 0. */
static uint64_t spread(uint64_t sum)
{
    return random_next(&(struct random){sum}) | 1;
}

/* To Valgrind the result is defined, although padding may not be. */
static uint64_t finish(uint64_t sum)
{
    sum = spread(sum);
    valgrind_ask(VALGRIND_DEFINE, (uintptr_t)&sum, sizeof(sum));
    return sum;
}

uint64_t buffers_hash(const void *bytes, size_t length)
{
    return finish(add_bytes(0, bytes, length));
}

/* For memory that has moved, or that may not be there. */
static OUT_OF_LINE bool add_by_copies(const struct hca_sge *sge, uint32_t pd, size_t length,
                                      uint64_t *sum)
{
    static uint8_t copy[1 << 16];
    struct hca_diagnosis ignored;

    for (size_t done = 0, part; done < length; done += part) {
        part = MIN(length - done, sizeof(copy));
        if (!hca_key_copy(&tracking.shard->hca.keys,
                          (struct hca_key_use){sge->key, pd, 0, 0, sge->address + done, part}, copy,
                          &ignored))
            return false;
        *sum = add_bytes(*sum, copy, part);
    }
    return true;
}

static OUT_OF_LINE uint64_t checksum_of_any(const struct hca_receive *list, uint64_t limit)
{
    uint64_t sum = 0;
    bool is_whole = list->sge_count;

    valgrind_ask(VALGRIND_MUTE, 1, 0);
    for (const struct hca_sge *sge = list->sges; is_whole && sge < list->sges + list->sge_count;
         sge++) {
        const struct hca_key *key = key_of(sge, list->pd);
        size_t length = MIN(sge->length, limit);

        if (likely(key && key->memory == MEMORY_WATCHED))
            sum = add_bytes(sum, (const void *)hca_key_position(key, sge->address), length);
        else if (length)
            is_whole = key && add_by_copies(sge, list->pd, length, &sum);
        limit -= length;
    }
    valgrind_ask(VALGRIND_MUTE, -1, 0);
    return is_whole ? finish(sum) : 0;
}

/* Most lists are one piece of plain memory, and most programs run without Valgrind. */
static uint64_t checksum(const struct hca_receive *list, uint64_t limit)
{
    const struct hca_key *key =
        list->sge_count == 1 && !tracking.has_checker ? key_of(list->sges, list->pd) : NULL;

    if (unlikely(!key || key->memory != MEMORY_WATCHED))
        return checksum_of_any(list, limit);
    return spread(add_bytes(0, (const void *)hca_key_position(key, list->sges->address),
                            MIN(list->sges->length, limit)));
}

struct seal buffers_seal(const struct hca_receive *list, uint64_t limit)
{
    return (struct seal){checksum(list, limit), write_count};
}

static bool may_have_written(const struct hca_receive *list, uint64_t since)
{
    if (write_count - since > KEPT_WRITES)
        return true;
    for (unsigned i = 0; i < list->sge_count; i++) {
        struct hca_sge rest = list->sges[i];
        const struct hca_key *key = key_of(&rest, list->pd);

        for (struct range range; (range = take_piece(key, &rest)).end;)
            for (uint64_t write = write_count; write-- > since;)
                if (ranges_meet(range, writes[write % KEPT_WRITES]))
                    return true;
    }
    return false;
}

bool buffers_seal_is_broken(const struct hca_receive *list, uint64_t limit, struct seal seal)
{
    uint64_t now = checksum(list, limit);

    return unlikely(now != seal.checksum) && now && !may_have_written(list, seal.writes);
}

void buffers_note_write(struct range range)
{
    writes[write_count++ % KEPT_WRITES] = range;
}

void buffers_note_write_through(const struct hca_key *key, uint64_t address, uint64_t length)
{
    struct hca_sge rest = {.address = address, .length = length};

    for (struct range range; (range = take_piece(key, &rest)).end;)
        buffers_note_write(range);
}

void buffers_note_writes(const struct hca_receive *list)
{
    for (unsigned i = 0; i < list->sge_count; i++)
        buffers_note_write_through(key_of(&list->sges[i], list->pd), list->sges[i].address,
                                   list->sges[i].length);
}

void buffers_report_touch(const struct tripwire *wire, const struct tripwire_hit *hit)
{
    struct frames frames;

    stack_to_frames(&hit->stack, &frames);
    finding_report(
        FINDING_BUFFER_IN_USE,
        SIDES({hit->has_changed ? "written" : "read", &frames}, {"posted", wire->frames}),
        "the program %s the buffer of %s with wr_id %#llx, which is the adapter's until "
        "its completion has been polled",
        hit->has_changed ? "writes" : "reads", wire->what, (unsigned long long)wire->number);
}

void buffers_untrip(struct range range)
{
    for (unsigned index = 0; index < STORE_WIRE; index++) {
        const struct tripwire *wire = tripwire_at(index);

        if (wire && ranges_meet(range, (struct range){wire->start, wire->end}))
            tripwire_disarm(index);
    }
}

/* Programs look at the start of a buffer, at the end of what they fetch, and past a GRH. */
static void lay_wires(struct range range, const struct loan *loan)
{
    struct tripwire wire = {.start = range.start,
                            .end = range.end,
                            .trip = loan->is_receive ? turns_suspect : buffers_report_touch,
                            .owner = loan->owner,
                            .frames = site_frames(loan->site),
                            .what = loan->what,
                            .number = loan->id};
    const struct tripwire *latest = tripwire_at(FIRST_WIRE);

    if (latest && !tripwire_at(STEADY_WIRE))
        tripwire_arm(STEADY_WIRE, latest);
    tripwire_arm(FIRST_WIRE, &wire);
    wire.offset = loan->is_receive ? WIRE_GRH_SIZE : range.end - range.start - 1;
    if (range.end - range.start > sizeof(uint64_t))
        tripwire_arm(SECOND_WIRE, &wire);
}

static struct {
    const void *_Atomic owner;
    struct stack stack;
} writer;

static void note_writer(const struct tripwire *wire, const struct tripwire_hit *hit)
{
    if (!hit->has_changed || writer.owner == wire->owner)
        return;
    writer.stack = hit->stack;
    writer.owner = wire->owner;
}

bool buffers_watch_source(const struct hca_receive *list, const void *owner)
{
    const struct hca_key *key =
        list->sge_count && !tripwire_at(STORE_WIRE) ? key_of(list->sges, list->pd) : NULL;

    if (!key || key->memory != MEMORY_WATCHED)
        return false;

    struct range range = buffers_locate(list->sges, list->pd);

    tripwire_arm(STORE_WIRE, &(struct tripwire){.start = range.start,
                                                .end = range.end,
                                                .only_stores = true,
                                                .trip = note_writer,
                                                .owner = owner});
    return true;
}

void buffers_unwatch_source(const void *owner)
{
    if (tripwire_at(STORE_WIRE) && tripwire_at(STORE_WIRE)->owner == owner)
        tripwire_disarm(STORE_WIRE);
    if (writer.owner == owner)
        writer.owner = NULL;
}

const struct frames *buffers_writer_of(const void *owner)
{
    static struct frames frames;

    if (writer.owner != owner)
        return NULL;
    stack_to_frames(&writer.stack, &frames);
    return &frames;
}

void buffers_take(const struct hca_receive *list, const struct loan *loan)
{
    bool has_checker = tracking.has_checker;

    for (unsigned i = 0; (has_checker || loan->has_tripwire) && i < list->sge_count; i++) {
        const struct hca_key *key = key_of(&list->sges[i], list->pd);
        struct range range = buffers_locate(&list->sges[i], list->pd);

        if (!key || key->memory != MEMORY_WATCHED)
            continue;
        has_forbidden = has_checker;
        if (has_checker)
            checkers_forbid(range.start, range.end - range.start);
        else if (i + 1 == list->sge_count)
            lay_wires(range, loan);
    }
}

/* A buffer that was posted twice is the program's from the first completion. */
void buffers_give_back(const struct hca_receive *list, const void *owner)
{
    bool has_wire = false;

    for (unsigned index = 0; index < STORE_WIRE; index++) {
        if (tripwire_at(index) && tripwire_at(index)->owner == owner)
            tripwire_disarm(index);
        has_wire |= tripwire_at(index) != NULL;
    }
    for (unsigned i = 0; (has_wire || has_forbidden) && i < list->sge_count; i++) {
        const struct hca_key *key = key_of(&list->sges[i], list->pd);
        struct range range = buffers_locate(&list->sges[i], list->pd);

        buffers_untrip(range);
        if (key && key->memory == MEMORY_WATCHED)
            checkers_allow(range.start, range.end - range.start);
    }
}

/* A request whose key has gone cannot find its bytes any more, to allow them. */
void buffers_give_back_all(const struct hca_key *key)
{
    if (has_forbidden && key->kind == HCA_KEY_REGION)
        checkers_allow(key->base, key->length);
}
