#include "memory/changes.h"

#include "base/clock.h"
#include "base/lock.h"
#include "base/portable.h"
#include "base/raw_memory.h"
#include "memory/aside.h"
#include "memory/registry.h"

#define PATIENCE (2 * SECOND)
#define NAP_TIME (20 * MICROSECOND)

/* A stretch of pinned pages, and where they are kept during the change. */
struct saved {
    struct list node;
    uintptr_t start, end;
    struct aside aside;
};

_Static_assert(sizeof(struct saved) <= sizeof(struct piece), "both are records");

bool change_await(const struct change *change, uint64_t *since)
{
    uint64_t now = clock_now();

    *since = *since ?: now;
    if (change->thread == __builtin_thread_pointer() || now - *since > PATIENCE)
        return false;
    registry_unlock();
    nap(NAP_TIME);
    registry_lock();
    return true;
}

static bool concerns(const struct change *change, const struct piece *piece)
{
    if (piece->is_aside || piece->pin->is_lost)
        return false;
    if (change->kind == CHANGE_PROTECT)
        return piece->change || (piece->pin->needs & ~(piece->protection & change->protection));
    if (change->kind == CHANGE_UNSHARE)
        return piece->is_shared;
    return change->kind != CHANGE_MAY_DROP_FREED || piece->was_freed;
}

/*
 * The first piece that the change concerns. With `is_taken`, the first that another change holds.
 */
static struct piece *find_concerned(const struct change *change, bool is_taken)
{
    intervals_for_each (place, &registry.places, change->start, change->end)
        if (concerns(change, piece_at(place)) && (!is_taken || piece_at(place)->change))
            return piece_at(place);
    return NULL;
}

bool range_is_pinned(uintptr_t start, uintptr_t end)
{
    if (!registry_may_overlap(start, end) || !registry_lock())
        return false;

    bool is_pinned = intervals_first(&registry.places, start, end);

    registry_unlock();
    return is_pinned;
}

bool range_note_freed(uintptr_t start, uintptr_t end)
{
    bool is_pinned = false;

    if (!registry_may_overlap(start, end) || !registry_lock())
        return false;
    intervals_for_each (place, &registry.places, start, end)
        is_pinned = piece_at(place)->was_freed = true;
    registry_unlock();
    return is_pinned;
}

/* Cuts off what lies outside a range, and returns the rest; or NULL, if the pin is lost. */
static struct piece *clip(struct piece *piece, uintptr_t start, uintptr_t end)
{
    if (piece->place.start < start)
        piece = piece_split(piece, start);
    return !piece || (piece->place.end > end && !piece_split(piece, end)) ? NULL : piece;
}

static void take_pieces(struct change *change)
{
    struct list found;

    list_init(&found);
    intervals_for_each (place, &registry.places, change->start, change->end)
        if (concerns(change, piece_at(place)) && !piece_at(place)->change)
            list_append(&found, &piece_at(place)->change_node);
    for (struct list *node; (node = list_pop(&found));) {
        struct piece *whole = container_of(node, struct piece, change_node);
        struct piece *piece = clip(whole, change->start, change->end);

        piece_set_change(piece ?: whole, piece ? change : NULL, &change->pieces);
    }
}

static void review_pins(void)
{
    while (!list_is_empty(&registry.to_review))
        pin_review(container_of(registry.to_review.next, struct pin, review_node));
}

static void save(struct change *change, uintptr_t start, uintptr_t end)
{
    struct saved *saved = start < end ? record_allocate() : NULL;

    if (!saved)
        return;
    *saved = (struct saved){.start = start, .end = end};
    if (aside_take(&saved->aside, start, end - start, change->kind == CHANGE_UNMAP))
        list_append(&change->saved, &saved->node);
    else
        record_free(saved);
}

/* Regions that overlap must go on sharing their pages, so each page is saved once. */
static void save_pages(struct change *change)
{
    uintptr_t start = 0, end = 0;

    list_for_each (node, &change->pieces) {
        const struct interval *place = &container_of(node, struct piece, change_node)->place;

        if (place->start > end) {
            save(change, start, end);
            start = place->start;
        }
        end = MAX(end, place->end);
    }
    save(change, start, end);
}

static void begin(struct change *change)
{
    change->thread = __builtin_thread_pointer();
    list_init(&change->pieces);
    list_init(&change->saved);
    take_pieces(change);
    review_pins();
    if (list_is_empty(&change->pieces) || change->kind == CHANGE_PROTECT)
        return;
    if (change->kind == CHANGE_UNMAP || change->kind == CHANGE_MOVE ||
        change->kind == CHANGE_UNSHARE)
        registry.keeper->unshare(change->start, change->end, change->kind == CHANGE_MOVE);
    if (change->kind != CHANGE_MOVE && change->kind != CHANGE_UNSHARE)
        save_pages(change);
}

static bool is_needed(const struct change *change)
{
    /* A child of _Fork() or clone() has run no fork handler, and still sees its parent's pins. */
    if (!registry_may_overlap(change->start, change->end) || getpid() != registry.process ||
        !registry_lock())
        return false;

    const struct piece *piece;

    /* Another thread may have unmapped these addresses, and not yet have ended its change. */
    for (uint64_t since = 0; (piece = find_concerned(change, true));)
        if (!change_await(piece->change, &since))
            break;
    piece = find_concerned(change, false);
    registry_unlock();
    return piece;
}

void changes_begin(struct change *changes, unsigned count)
{
    int saved_errno = errno;
    bool is_any_needed = false;

    for (unsigned i = 0; i < count; i++)
        is_any_needed |= changes[i].is_active = is_needed(&changes[i]);
    if (!is_any_needed)
        return;

    uint32_t stopped = registry.keeper->stop();

    registry_lock();
    for (unsigned i = 0; i < count; i++)
        if (changes[i].is_active)
            begin(&changes[i]);
    registry_unlock();
    registry.keeper->resume(stopped);
    errno = saved_errno;
}

static struct piece *own_piece_in(const struct change *change, uintptr_t start, uintptr_t end)
{
    intervals_for_each (place, &registry.places, start, end)
        if (piece_at(place)->change == change)
            return piece_at(place);
    return NULL;
}

/* The program has lost part of a saved stretch, so its pins use the saved pages from now on. */
static void keep(struct change *change, const struct saved *saved, uintptr_t start, uintptr_t end)
{
    for (struct piece *whole; (whole = own_piece_in(change, start, end));) {
        struct piece *piece = clip(whole, start, end);

        piece_set_change(piece ?: whole, NULL, NULL);
        if (!piece)
            continue;
        piece->is_aside = true;
        piece_move(piece, saved->aside.address + (piece->place.start - saved->start),
                   change->cause);
        if (!saved->aside.has_moved ||
            raw_protect(piece->place.start, piece->place.end - piece->place.start,
                        PROT_READ | PROT_WRITE))
            piece_protect(piece, PROT_READ | PROT_WRITE);
    }
}

static bool is_uncertain(const struct change *change)
{
    return change->kind == CHANGE_MAY_DROP || change->kind == CHANGE_MAY_DROP_FREED;
}

static void settle_saved(struct change *change, struct saved *saved, bool has_succeeded)
{
    if (!has_succeeded) {
        aside_put_back(&saved->aside, saved->start, saved->end - saved->start);
        return;
    }
    if (!is_uncertain(change))
        keep(change, saved, saved->start, saved->end);
    else
        for (uintptr_t from = saved->start, to; (to = find_dropped(&from, saved->end)); from = to)
            keep(change, saved, from, to);
    registry_release(saved->aside.address, saved->aside.address + (saved->end - saved->start));
}

static void settle_piece(const struct change *change, struct piece *piece)
{
    uintptr_t start = piece->place.start;

    if (change->kind == CHANGE_MOVE && change->to)
        piece_move(piece, change->to + (start - change->start), change->cause);
    else if (change->kind == CHANGE_PROTECT)
        piece_protect(piece, change->protection);
    else if (change->kind == CHANGE_UNSHARE)
        piece->is_shared = false;
    else if (!is_uncertain(change) || find_dropped(&start, piece->place.end))
        piece->pin->is_lost = true; /* it is gone, and was not saved */
}

static void end(struct change *change, bool has_succeeded)
{
    for (struct list *node; (node = list_pop(&change->saved));) {
        settle_saved(change, container_of(node, struct saved, node), has_succeeded);
        record_free(node);
    }
    while (!list_is_empty(&change->pieces)) {
        struct piece *piece = container_of(change->pieces.next, struct piece, change_node);

        piece_set_change(piece, NULL, NULL);
        if (has_succeeded)
            settle_piece(change, piece);
    }
}

void changes_end(struct change *changes, unsigned count, bool has_succeeded)
{
    int saved_errno = errno;
    bool is_any_active = false;

    for (unsigned i = 0; i < count; i++)
        is_any_active |= changes[i].is_active;
    if (!is_any_active)
        return;

    /* The keeper's lock must come later: its holder may be waiting for this change to end. */
    registry_lock();
    for (unsigned i = 0; i < count; i++)
        if (changes[i].is_active)
            end(&changes[i], has_succeeded);
    registry_unlock();

    uint32_t stopped = registry.keeper->stop();

    registry_lock();
    review_pins();
    registry_unlock();
    registry.keeper->resume(stopped);
    errno = saved_errno;
}
