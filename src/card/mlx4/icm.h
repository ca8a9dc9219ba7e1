/*
 * Interconnect context memory (ICM) is an address space of the card's, which the driver backs with
 * pages of guest memory. It holds the context tables, and the memory translation table (MTT) that
 * lists the pages of every queue and region. The card checks that a context's page is mapped, but
 * keeps the context in its own memory, where the guest cannot corrupt it.
 */
#pragma once

#include "base/bytes.h"
#include "card/mlx4/firmware.h"

enum { LOG_PAGE_SIZE = 12, LOG_MAX_PAGE_SIZE = 43, LOG_ICM_PAGES_PER_BLOCK = 10, MTT_SIZE = 8 };

struct icm {
    uint64_t size;
    uint64_t auxiliary_pages;
    uint64_t mtts; /* where the MTT starts */
    /* For each page, its bus address plus one; 0 if it is not mapped. */
    uint64_t *blocks[1 << (LOG_MAX_ICM_SIZE - LOG_PAGE_SIZE - LOG_ICM_PAGES_PER_BLOCK)];
};

command_handler icm_set_size, icm_map_auxiliary, icm_unmap_auxiliary, icm_map, icm_unmap;
command_handler icm_write_mtt;

/* For MAP_FA and MAP_ICM_AUX: checks the pages that a command gives, and counts them. */
enum status icm_accept_pages(struct card *card, struct command *command, uint64_t *pages);
void icm_clear(struct icm *icm);

/* `size` bytes of ICM within one page, or NULL after chassis_diagnose(). */
uint8_t *icm_at(struct card *card, uint64_t address, uint32_t size);

/* Memory that consecutive MTT entries describe. */
struct pages {
    uint64_t mtt; /* the first entry's offset in the table, in bytes */
    uint8_t log_size;
};

/* Like dma_span(), for a byte of such memory. Returns NULL after chassis_diagnose(). */
uint8_t *pages_span(struct card *card, const struct pages *pages, uint64_t position,
                    uint32_t *length, bool writing);

/* A queue in such memory, whose entries cross no page boundary. */
struct guest_ring {
    struct pages pages;
    uint32_t start; /* in bytes */
    uint32_t size;  /* in entries, a power of two */
    uint32_t stride;
};

/*
 * `field` is the eight bytes of a context that give its page size and its first MTT entry. `start`
 * is its page offset, in bytes.
 */
struct guest_ring guest_ring_from_context(const uint8_t *field, uint32_t start,
                                          unsigned log_entries, uint32_t stride);

/* The defect of a ring whose entries could cross a page boundary, or NULL. */
static inline const char *guest_ring_check_start(const struct guest_ring *ring)
{
    return ring->size && ring->start % ring->stride
               ? "its page offset is not a multiple of its stride"
               : NULL;
}

/* Returns entry `count` modulo the ring's size, or NULL after chassis_diagnose(). */
uint8_t *guest_ring_entry(struct card *card, const struct guest_ring *ring, uint32_t count,
                          bool writing);

/*
 * CQs and EQs have 32-byte entries whose last byte holds the ownership bit. An entry is new when
 * that bit equals (count / size) & 1.
 */
enum { RING_ENTRY_SIZE = 32, RING_OWNER_BIT = 0x80 };

/* Reads the word of a CQ's or EQ's context that says where in its first page the ring starts. */
static inline uint32_t ring_page_offset(const uint8_t *field)
{
    return load_be32(field) & ((1 << LOG_PAGE_SIZE) - RING_ENTRY_SIZE);
}

/* Marks all entries, from `count` on, as not yet written. Returns false after chassis_diagnose().
 */
bool guest_ring_take_over(struct card *card, const struct guest_ring *ring, uint32_t count);

/* Writes an entry whole, and then its ownership bit. Returns false after chassis_diagnose(). */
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
