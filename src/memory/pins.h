/*
 * This folder keeps registered memory with its region. A card pins pages, so a key goes on naming
 * them whatever the program does with their addresses. We cannot pin, so before the program unmaps
 * registered pages, we move them aside into a mapping of our own.
 *
 * A *pin* records where a region's pages are now, as one or more *pieces*. The stand-ins for
 * munmap(), free() and the like describe each call as a *change* (changes.h, heap.h). The *keeper*
 * is the adapter: it owns the keys, and is told when one must start to ask its pin. kinds.h gives
 * the engine the functions that ask. page_file.h moves pages to where peers can map them.
 *
 * Invariants:
 *   - A key never reaches memory that came to its address after the registration.
 *   - While a region's pages are where they were registered, the data path never consults its pin.
 *   - Regions that overlap go on sharing their pages after a move.
 *   - If there is no memory to keep a page, the pin is *lost*, and every access through it fails.
 *
 * Pins are started, ended and asked under the keeper's locks. The registry's lock (registry.h)
 * comes after those. Nothing calls malloc() under it, since an allocator may be the one that
 * unmaps.
 */
#pragma once

#include "base/intervals.h"
#include "base/list.h"

/* Adjacent pages of one pin that have all been moved or protected alike. */
struct piece {
    struct interval home;  /* where they were registered; in pin.pieces */
    struct interval place; /* where they are now; in registry.places */
    struct pin *pin;
    const char *cause;     /* the call that took them from home, or NULL */
    struct change *change; /* the one in progress, or NULL */
    struct list change_node;
    uint8_t protection;
    bool is_aside;  /* in a mapping of ours */
    bool is_shared; /* peers may map them */
    bool was_freed; /* on the heap, so malloc_trim() may drop them */
};

struct pin {
    struct interval name;    /* its number; in registry.asked while `is_asked` */
    struct intervals pieces; /* by their homes */
    struct piece first;
    struct list review_node;
    unsigned moved, protected, changing; /* counts of pieces */
    uint8_t needs;                       /* PROT_READ, perhaps with PROT_WRITE */
    bool is_asked, has_been_reported;
    bool is_lost; /* there was no memory to keep its pages, so every access fails */
};

/* How a pin's bytes must be reached. */
enum pin_access {
    PIN_DIRECT,
    PIN_ASK,        /* at pin_locate() */
    PIN_ASK_GUARDED /* and with pins_copy() */
};

struct pin_keeper {
    /* Stop and resume all access, from any thread. Resuming gets what stopping returned. */
    uint32_t (*stop)(void);
    void (*resume)(uint32_t);

    /* On return, no access in the earlier mode is in progress, here or in another process. */
    void (*set_access)(uint32_t number, enum pin_access access);

    /* The range is about to leave its address: it must be the program's own memory again. */
    void (*unshare)(uintptr_t start, uintptr_t end, bool as_one_mapping);
    void (*report_stale)(uint32_t number, uintptr_t address, const char *cause);
};

void pins_set_keeper(const struct pin_keeper *keeper);

/* `number` is the keeper's name for it. Neither can fail. */
void pin_start(struct pin *pin, uint32_t number, uintptr_t start, size_t length, bool is_writable,
               bool is_shared);
void pin_end(struct pin *pin);

/* Where a registered address is now, or NULL. Lowers `length` to what is contiguous there. */
void *pin_locate(uint32_t number, uintptr_t address, uint32_t *length);

/* Calls `copy`. If the program has protected either side's pinned pages, lifts that meanwhile. */
bool pins_copy(void *to, const void *from, size_t length,
               bool (*copy)(void *to, const void *from, size_t length));
