/*
 * Interconnect context memory (ICM) is an address space of the card's, which the driver backs with
 * pages of guest memory. It holds the context tables, and the memory translation table (MTT) that
 * lists the pages of every queue and region. The card checks that a context's page is mapped, but
 * keeps the context in its own memory, where the guest cannot corrupt it.
 */
#pragma once

#include "card/mlx4/firmware.h"

enum { LOG_PAGE_SIZE = 12, LOG_ICM_PAGES_PER_BLOCK = 10, MTT_SIZE = 8 };

struct icm {
    uint64_t size;
    uint64_t auxiliary_pages;
    uint64_t mtts; /* where the MTT starts */
    /* For each page, its bus address plus one; 0 if it is not mapped. */
    uint64_t *blocks[1 << (LOG_MAX_ICM_SIZE - LOG_PAGE_SIZE - LOG_ICM_PAGES_PER_BLOCK)];
};

command_handler icm_set_size, icm_map_auxiliary, icm_unmap_auxiliary, icm_map, icm_unmap;

/* For MAP_FA and MAP_ICM_AUX: checks the pages that a command gives, and counts them. */
enum status icm_accept_pages(struct card *card, struct command *command, uint64_t *pages);
void icm_clear(struct icm *icm);

/* `size` bytes of ICM within one page, or NULL after card_diagnose(). */
uint8_t *icm_at(struct card *card, uint64_t address, uint32_t size);

/* Memory that consecutive MTT entries describe. */
struct pages {
    uint64_t mtt; /* the first entry's offset in the table, in bytes */
    uint8_t log_size;
};

/* Like dma_span(), for a byte of such memory. Returns NULL after card_diagnose(). */
uint8_t *pages_span(struct card *card, const struct pages *pages, uint64_t position,
                    uint32_t *length, bool writing);

/* A queue in such memory, whose entries cross no page boundary. */
struct guest_ring {
    struct pages pages;
    uint32_t start; /* in bytes */
    uint32_t size;  /* in entries, a power of two */
    uint32_t stride;
};

/* `field` is the eight bytes of a context that give its page size and its first MTT entry. */
struct guest_ring guest_ring_from_context(const uint8_t *field, unsigned log_entries,
                                          uint32_t stride);

/* Returns entry `count` modulo the ring's size, or NULL after card_diagnose(). */
uint8_t *guest_ring_entry(struct card *card, const struct guest_ring *ring, uint32_t count,
                          bool writing);

/*
 * CQs and EQs have 32-byte entries whose last byte holds the ownership bit. An entry is new when
 * that bit equals (count / size) & 1.
 */
enum { RING_ENTRY_SIZE = 32, RING_OWNER_BIT = 0x80 };

/* Marks all entries, from `count` on, as not yet written. Returns false after card_diagnose(). */
bool guest_ring_take_over(struct card *card, const struct guest_ring *ring, uint32_t count);

/* Writes an entry whole, and then its ownership bit. Returns false after card_diagnose(). */
bool guest_ring_publish(struct card *card, const struct guest_ring *ring, uint32_t count,
                        const uint8_t entry[RING_ENTRY_SIZE]);

/* The QPs, CQs, SRQs or EQs that the card owns, by number. */
struct context_table {
    const char *noun;
    uint32_t context_size;
    uint32_t reserved;
    uint32_t count;
    uint64_t base; /* in ICM */
    void **objects;
};

/* The table's first three fields must be set before this call. */
enum status context_table_open(struct command *command, struct context_table *table, uint64_t base,
                               unsigned log_count, unsigned log_limit);
void context_table_close(struct context_table *table, void (*release)(void *object));

static inline void *context_find(const struct context_table *table, uint32_t number)
{
    return number < table->count ? table->objects[number] : NULL;
}

/* Refuses a command unless a number is in range, free, and backed by ICM. */
enum status context_check_free(struct card *card, struct command *command,
                               const struct context_table *table, uint32_t number);

/* Puts a copy of an object in the table, under the command's number. */
enum status context_add(struct command *command, struct context_table *table, const void *object,
                        size_t size);
void context_remove(struct context_table *table, uint32_t number);

/* Refuses a command whose number names no object, and says why. */
enum status context_refuse_absent(struct command *command, const struct context_table *table);
