/*
 * Registered memory stays the region's. A card pins pages, so a key goes on naming them whatever
 * the program does with their addresses, and what comes to those addresses later is safe.
 *
 * A *pin* records where a region's pages are now. While they are where they were registered, nobody
 * consults it, and the data path pays nothing. Before the program unmaps, moves or protects any
 * (changes.h), the region's keys are told to ask the pin.
 *
 * Pins are started, ended and asked under their keeper's lock. Their own lock comes after that one,
 * and nothing is allocated under it, since an allocator may be the one that unmaps.
 */
#pragma once

#include "base/intervals.h"
#include "base/list.h"

/* Pages of one pin that lie together, and have met the same fate. */
struct piece {
    struct interval home;  /* the addresses that were registered; in its pin */
    struct interval place; /* where the pages are; among those of all pins */
    struct pin *pin;
    const char *cause;     /* the call that took them from home, or NULL */
    struct change *change; /* that is under way, or NULL */
    struct list change_node;
    uint8_t protection;
    bool is_aside;  /* in a mapping of ours */
    bool is_shared; /* peers may map them */
    bool was_freed; /* on the heap, so malloc_trim() may drop them */
};

struct pin {
    struct interval name;    /* its number; it is found by that while it must be asked */
    struct intervals pieces; /* by their homes */
    struct piece first;
    struct list review_node;
    unsigned moved, protected, changing; /* pieces */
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
    bool (*stop)(void);
    void (*resume)(bool);

    /* On return, no access by an earlier way is under way, here or in another process. */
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

/* Calls `copy` with either side open for the time, if it is pinned and the program has protected
 * it. */
bool pins_copy(void *to, const void *from, size_t length,
               bool (*copy)(void *to, const void *from, size_t length));
