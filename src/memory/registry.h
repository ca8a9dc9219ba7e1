/* The set of all pins. Only the files of this folder use it. */
#pragma once

#include "memory/pins.h"

#include <sys/types.h>

extern struct registry {
    const struct pin_keeper *keeper;
    pid_t process;           /* the keeper's */
    struct intervals places; /* of all pieces */
    struct intervals asked;  /* pins, by number */
    struct list to_review;   /* pins that a change has touched */
    unsigned protected;      /* pieces */
} registry;

/* Returns false, and takes nothing, in a signal handler that interrupted the holder. */
bool registry_lock(void);
void registry_unlock(void);

/* Without the lock, and quickly. False only if no piece lies in the range. */
bool registry_may_overlap(uintptr_t start, uintptr_t end);

/* The rest need the lock. */

/* Returns the part from `place` on; or NULL, if there is no memory and the pin is lost. */
struct piece *piece_split(struct piece *piece, uintptr_t place);
void piece_move(struct piece *piece, uintptr_t place, const char *cause);
void piece_protect(struct piece *piece, int protection);
void piece_set_change(struct piece *piece, struct change *change, struct list *pieces);

/* Tells the keeper how the pin must be reached now. The keeper must be stopped. */
void pin_review(struct pin *pin);

/* Unmaps the parts of a mapping of ours that no piece lies in. */
void registry_release(uintptr_t start, uintptr_t end);

/* Small records, without malloc. */
void *record_allocate(void);
void record_free(void *record);

static inline struct piece *piece_at(struct interval *place)
{
    return container_of(place, struct piece, place);
}
