#include "memory/pins.h"

#include "base/fork.h"
#include "base/lock.h"
#include "base/raw_memory.h"
#include "memory/aside.h"
#include "memory/changes.h"
#include "memory/registry.h"

#include <assert.h>

/*
 * The filter lets most calls skip the lock. It counts the pieces in each granule of the address
 * space, and granules that are FILTER_CELLS apart share a cell.
 */
enum { GRANULE_BITS = 18, FILTER_CELLS = 1 << 14, RECORDS_SIZE = 64 << 10 };

struct registry registry = {.to_review = {&registry.to_review, &registry.to_review}};
atomic_uint pin_count;

static atomic_uint filter[FILTER_CELLS];
static struct lock lock;
static __thread volatile bool is_inside __attribute__((tls_model("initial-exec")));
static void *free_records;

bool registry_lock(void)
{
    if (is_inside)
        return false;
    is_inside = true;
    lock_acquire(&lock);
    return true;
}

void registry_unlock(void)
{
    assert(is_inside);
    lock_release(&lock);
    is_inside = false;
}

void pins_set_keeper(const struct pin_keeper *keeper)
{
    registry.keeper = keeper;
    registry.process = getpid();
}

static uintptr_t granules_in(uintptr_t start, uintptr_t end)
{
    return MIN(((end - 1) >> GRANULE_BITS) - (start >> GRANULE_BITS) + 1, FILTER_CELLS);
}

static atomic_uint *filter_cell(uintptr_t start, uintptr_t index)
{
    return &filter[((start >> GRANULE_BITS) + index) % FILTER_CELLS];
}

/* Under the lock, so no atomic addition is needed. */
static void count_in_filter(const struct interval *place, int change)
{
    for (uintptr_t i = granules_in(place->start, place->end); i--;) {
        atomic_uint *cell = filter_cell(place->start, i);

        atomic_store_explicit(cell, atomic_load_explicit(cell, memory_order_relaxed) + change,
                              memory_order_relaxed);
    }
}

bool registry_may_overlap(uintptr_t start, uintptr_t end)
{
    for (uintptr_t i = start < end ? granules_in(start, end) : 0; i--;)
        if (atomic_load_explicit(filter_cell(start, i), memory_order_relaxed))
            return true;
    return false;
}

void record_free(void *record)
{
    assert(is_inside);
    *(void **)record = free_records;
    free_records = record;
}

void *record_allocate(void)
{
    struct piece *fresh = free_records ? NULL : (void *)map_far_away(RECORDS_SIZE);

    for (size_t i = 0; fresh && i < RECORDS_SIZE / sizeof(*fresh); i++)
        record_free(&fresh[i]);

    void *record = free_records;

    if (record)
        free_records = *(void **)record;
    return record;
}

static bool is_protected(const struct piece *piece)
{
    return piece->pin->needs & ~piece->protection;
}

static void count(const struct piece *piece, int change)
{
    piece->pin->moved += piece->cause ? change : 0;
    piece->pin->changing += piece->change ? change : 0;
    piece->pin->protected += is_protected(piece) ? change : 0;
    registry.protected += is_protected(piece) ? change : 0;
}

static void add(struct piece *piece)
{
    assert(piece->home.end - piece->home.start == piece->place.end - piece->place.start);
    intervals_add(&piece->pin->pieces, &piece->home);
    intervals_add(&registry.places, &piece->place);
    count_in_filter(&piece->place, 1);
    count(piece, 1);
}

static void take_out(struct piece *piece)
{
    intervals_remove(&piece->pin->pieces, &piece->home);
    intervals_remove(&registry.places, &piece->place);
    count(piece, -1);
}

struct piece *piece_split(struct piece *piece, uintptr_t place)
{
    struct piece *rest = record_allocate();
    struct interval whole = piece->place;

    assert(whole.start < place && place < whole.end);
    if (!rest) {
        piece->pin->is_lost = true;
        return NULL;
    }
    take_out(piece);
    *rest = *piece;
    piece->home.end = rest->home.start = piece->home.start + (place - piece->place.start);
    piece->place.end = rest->place.start = place;
    list_init(&rest->change_node);
    if (piece->change)
        list_append(piece->change_node.next, &rest->change_node);
    add(piece);
    add(rest);
    count_in_filter(&whole, -1); /* last, since other threads read the filter meanwhile */
    return rest;
}

void piece_move(struct piece *piece, uintptr_t place, const char *cause)
{
    struct interval old = piece->place;

    take_out(piece);
    piece->place = (struct interval){.start = place, .end = place + (old.end - old.start)};
    piece->cause = place == piece->home.start && !piece->is_aside ? NULL : piece->cause ?: cause;
    add(piece);
    count_in_filter(&old, -1);
}

void piece_protect(struct piece *piece, int protection)
{
    count(piece, -1);
    piece->protection = protection;
    count(piece, 1);
}

void piece_set_change(struct piece *piece, struct change *change, struct list *pieces)
{
    count(piece, -1);
    piece->change = change;
    count(piece, 1);
    list_remove(&piece->change_node);
    if (change)
        list_append(pieces, &piece->change_node);
    if (!list_is_linked(&piece->pin->review_node))
        list_append(&registry.to_review, &piece->pin->review_node);
}

void pin_review(struct pin *pin)
{
    enum pin_access access = pin->changing || pin->protected ? PIN_ASK_GUARDED
                             : pin->moved || pin->is_lost    ? PIN_ASK
                                                             : PIN_DIRECT;

    if (pin->is_asked)
        intervals_remove(&registry.asked, &pin->name);
    if ((pin->is_asked = access != PIN_DIRECT))
        intervals_add(&registry.asked, &pin->name);
    list_remove(&pin->review_node);
    registry.keeper->set_access(pin->name.start, access);
}

void registry_release(uintptr_t start, uintptr_t end)
{
    for (uint64_t from = start, to; (to = intervals_find_gap(&registry.places, &from, end));
         from = to)
        raw_unmap(from, to - from);
}

void pin_start(struct pin *pin, uint32_t number, uintptr_t start, size_t length, bool is_writable,
               bool is_shared)
{
    struct interval pages = {.start = page_down(start), .end = page_up(start + MAX(length, 1))};
    uint8_t needs = PROT_READ | (is_writable ? PROT_WRITE : 0);

    *pin = (struct pin){
        .name = {.start = number, .end = number + 1ULL},
        .first = {.home = pages,
                  .place = pages,
                  .pin = pin,
                  .protection = needs,
                  .is_shared = is_shared},
        .needs = needs,
    };
    list_init(&pin->review_node);
    list_init(&pin->first.change_node);
    registry_lock();
    add(&pin->first);
    pin_count++;
    registry_unlock();
}

void pin_end(struct pin *pin)
{
    registry_lock();
    while (pin->pieces.root) {
        struct piece *piece = container_of(pin->pieces.root, struct piece, home);

        take_out(piece);
        count_in_filter(&piece->place, -1);
        list_remove(&piece->change_node);
        if (piece->is_aside)
            registry_release(piece->place.start, piece->place.end);
        if (piece != &pin->first)
            record_free(piece);
    }
    assert(!pin->moved && !pin->changing && !pin->protected);
    if (pin->is_asked)
        intervals_remove(&registry.asked, &pin->name);
    list_remove(&pin->review_node);
    pin_count--;
    registry_unlock();
}

static struct piece *find_piece(uint32_t number, uintptr_t address)
{
    struct interval *name = intervals_find(&registry.asked, number);
    struct pin *pin = name ? container_of(name, struct pin, name) : NULL;
    struct interval *home = pin && !pin->is_lost ? intervals_find(&pin->pieces, address) : NULL;

    return home ? container_of(home, struct piece, home) : NULL;
}

void *pin_locate(uint32_t number, uintptr_t address, uint32_t *length)
{
    struct piece *piece;

    if (!registry_lock())
        return NULL;
    for (uint64_t since = 0; (piece = find_piece(number, address)) && piece->change;)
        if (!change_await(piece->change, &since))
            break;

    uintptr_t place = 0;
    const char *cause = NULL;

    if (piece && !piece->change) {
        place = piece->place.start + (address - piece->home.start);
        *length = MIN(*length, piece->home.end - address);
        cause = piece->pin->has_been_reported ? NULL : piece->cause;
        piece->pin->has_been_reported |= cause != NULL;
    }
    registry_unlock();
    if (cause)
        registry.keeper->report_stale(number, address, cause);
    return (void *)place;
}

/* If the program has taken `needs` away from a pinned address, returns its protection; else -1. */
static int protection_lacking(const void *address, int needs)
{
    intervals_for_each (place, &registry.places, (uintptr_t)address, (uintptr_t)address + 1)
        if (!(needs & ~piece_at(place)->pin->needs) && (needs & ~piece_at(place)->protection))
            return piece_at(place)->protection;
    return -1;
}

static void protect(const void *address, size_t length, int protection)
{
    uintptr_t start = page_down((uintptr_t)address);

    raw_protect(start, (uintptr_t)address + length - start, protection);
}

bool pins_copy(void *to, const void *from, size_t length,
               bool (*copy)(void *to, const void *from, size_t length))
{
    if (!__atomic_load_n(&registry.protected, __ATOMIC_RELAXED) || !registry_lock())
        return copy(to, from, length);

    int of_target = protection_lacking(to, PROT_WRITE),
        of_source = protection_lacking(from, PROT_READ);

    if (of_source >= 0)
        protect(from, length, of_source | PROT_READ);
    if (of_target >= 0)
        protect(to, length, of_target | PROT_READ | PROT_WRITE);

    bool is_done = copy(to, from, length);

    if (of_target >= 0)
        protect(to, length, of_target);
    if (of_source >= 0)
        protect(from, length, of_source);
    registry_unlock();
    return is_done;
}

static __thread bool is_locked_for_fork __attribute__((tls_model("initial-exec")));

static void before_fork(void)
{
    is_locked_for_fork = registry_lock();
}

static void after_fork_in_parent(void)
{
    if (is_locked_for_fork)
        registry_unlock();
}

/* A child has none of its parent's regions, and does not inherit the pages that were put aside. */
static void after_fork_in_child(void)
{
    for (size_t i = 0; pin_count && i < FILTER_CELLS; i++)
        atomic_store_explicit(&filter[i], 0, memory_order_relaxed);
    pin_count = 0;
    registry = (struct registry){.keeper = registry.keeper};
    list_init(&registry.to_review);
    lock = (struct lock){0};
    is_inside = false;
}

__attribute__((constructor)) static void watch_forks(void)
{
    fork_watch(FORK_PINS,
               (struct fork_handlers){before_fork, after_fork_in_parent, after_fork_in_child});
}
