/* Indirect keys, whose bytes are pieces of other regions. All of this needs every shard's lock. */
#pragma once

#include "hca/hca.h"

/* In all rounds together, since the engine must be able to list those of any payload. */
#define INDIRECT_MAX_PIECES 64

_Static_assert(INDIRECT_MAX_PIECES <= HCA_MAX_PIECES, "a payload may cover them all");

/* In each round the piece starts `length + skip` bytes further on. */
struct indirect_piece {
    uint64_t address;
    uint32_t length, skip, key;
};

struct indirect_layout {
    uint32_t count, rounds;
    struct indirect_piece pieces[INDIRECT_MAX_PIECES];
};

/* Makes an entry that is not valid an indirect one, of no bytes. Returns 0 or -ENOMEM. */
int indirect_start(const struct hca_key_table *table, struct hca_key *key, bool is_watched);
void indirect_end(const struct hca_key *key);

/* For one that is not valid. The regions are checked only when they are used. */
void indirect_set_layout(struct hca_key *key, const struct indirect_layout *layout);

/* See struct hca_memory. */
void *indirect_locate(const struct hca_memory *kind, const struct hca_key *key, uint64_t position,
                      uint32_t *length, bool writing);
