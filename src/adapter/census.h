/* A process's CQs and SRQs, published so that `softhca ps` and fault rules can find them. */
#pragma once

#include "base/util.h"

#define CENSUS_ENTRIES (1U << 17)

enum census_kind { CENSUS_FREE, CENSUS_CQ, CENSUS_SRQ };

struct census_entry {
    uint64_t address; /* of the face's object; in a free entry, the next free one from 1 */
    uint8_t kind;
    uint8_t device;
};

/* All zeroes is empty. */
struct census {
    uint32_t used, first_free;
    struct census_entry entries[CENSUS_ENTRIES];
};

/* Returns the object's number, from 1. The face's limits see to it that there is room. */
static inline uint32_t census_add(struct census *census, enum census_kind kind, unsigned device,
                                  void *object)
{
    uint32_t number = census->first_free ?: ++census->used;
    struct census_entry *entry = &census->entries[number - 1];

    census->first_free = entry->address;
    *entry = (struct census_entry){(uintptr_t)object, kind, device};
    return number;
}

static inline void census_remove(struct census *census, uint32_t number)
{
    census->entries[number - 1] = (struct census_entry){.address = census->first_free};
    census->first_free = number;
}
