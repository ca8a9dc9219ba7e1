/* The memory protection table: regions and windows, as entries of the engine's key table. */
#pragma once

#include "card/mlx4/icm.h"
#include "hca/qp.h"

#define MPT_SIZE 64

struct mpts {
    uint64_t base;       /* in ICM */
    struct mpt *entries; /* indexed like the engine's keys */
};

enum status mpts_open(struct card *card, struct command *command, uint64_t base,
                      unsigned log_count);
void mpts_close(struct card *card);

command_handler mpt_create, mpt_query, mpt_destroy, mpt_synchronise;

/*
 * Call before a key is used. Older drivers map an empty region ("FMR") by editing its entry in ICM,
 * which hardware reads when it does not know a key.
 */
void mpt_follow(struct card *card, uint32_t key);
void mpt_follow_list(struct card *card, const struct hca_sge *sges, uint32_t count);

/* See hca_memory.locate. Returns NULL after chassis_diagnose(). */
void *mpt_locate(const struct hca_memory *kind, const struct hca_key *key, uint64_t position,
                 uint32_t *length, bool writing);

/* Copies the first `length` bytes of an SGE in or out. Returns false after chassis_diagnose(). */
bool mpt_copy(struct card *card, const struct hca_sge *sge, uint32_t pd, uint8_t *buffer,
              uint32_t length, bool to_guest);

/* The access that the first word of a bind or fast-registration segment grants. */
unsigned mpt_segment_access(uint32_t word);

/* Carries out a WQE's fast-registration segment. Returns false after chassis_diagnose(). */
bool mpt_register_fast(struct card *card, uint32_t pd, const uint8_t *segment);
