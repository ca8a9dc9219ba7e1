#include "card/mlx4/card.h"

#include <stdlib.h>

enum {
    PAGE = 1 << LOG_PAGE_SIZE,
    PAGES_PER_BLOCK = 1 << LOG_ICM_PAGES_PER_BLOCK,
    BYTES_PER_AUXILIARY_PAGE = 256 << 20,
    CHUNK_ENTRY_SIZE = 16,
    MTT_PRESENT = 1,
};

/* Linux maps its EQ table past the size that it gave to SET_ICM_SIZE, so that is no limit. */
#define ICM_LIMIT (1ULL << LOG_MAX_ICM_SIZE)

/* One entry of a mapping command's mailbox. */
struct chunk {
    uint64_t icm_address, bus_address, pages;
};

static struct chunk read_chunk(const struct command *command, uint32_t index)
{
    const uint8_t *entry = command->in + index * CHUNK_ENTRY_SIZE;
    uint64_t place = load_be64(entry + 8);

    return (struct chunk){load_be64(entry), place & -(uint64_t)PAGE, 1ULL << (place & 0x1f)};
}

static bool is_guest_memory(struct card *card, uint64_t address, uint64_t size)
{
    while (size) {
        uint32_t length = MIN(size, UINT32_MAX);

        if (!dma_span(&card->chassis.function.dma, address, &length, true))
            return false;
        address += length;
        size -= length;
    }
    return true;
}

enum status icm_accept_pages(struct card *card, struct command *command, uint64_t *pages)
{
    uint64_t total = 0;

    if (command->modifier == 0 || command->modifier > MAILBOX_SIZE / CHUNK_ENTRY_SIZE)
        return command_refuse(command, STATUS_BAD_PARAMETER, "a mailbox cannot list %u chunks",
                              command->modifier);
    for (uint32_t i = 0; i < command->modifier; i++) {
        struct chunk chunk = read_chunk(command, i);
        bool aligned = chunk.bus_address % (chunk.pages * PAGE) == 0;

        if (!aligned || !is_guest_memory(card, chunk.bus_address, chunk.pages * PAGE))
            return command_refuse(command, STATUS_BAD_PARAMETER,
                                  "chunk %u, %" PRIu64 " pages at %#" PRIx64 ", is not %s", i,
                                  chunk.pages, chunk.bus_address,
                                  aligned ? "in the guest's memory" : "aligned to its size");
        total += chunk.pages;
    }
    *pages += total;
    return command_accept(command, "%" PRIu64 " pages in %u chunks", total, command->modifier);
}

static uint64_t auxiliary_pages_needed(const struct icm *icm)
{
    return 1 + icm->size / BYTES_PER_AUXILIARY_PAGE;
}

enum status icm_set_size(struct card *card, struct command *command)
{
    if (command->parameter > ICM_LIMIT)
        return command_refuse(command, STATUS_EXCEEDS_LIMIT, "%#" PRIx64 " bytes is over 2^%d",
                              command->parameter, LOG_MAX_ICM_SIZE);
    card->icm.size = ALIGN_UP(command->parameter, PAGE);
    card->firmware.phase = PHASE_ICM_SIZED;
    command->result = auxiliary_pages_needed(&card->icm);
    return command_accept(command, "%#" PRIx64 " bytes, which need %" PRIu64 " auxiliary pages",
                          card->icm.size, command->result);
}

enum status icm_map_auxiliary(struct card *card, struct command *command)
{
    enum status status = icm_accept_pages(card, command, &card->icm.auxiliary_pages);

    if (card->icm.auxiliary_pages >= auxiliary_pages_needed(&card->icm))
        card->firmware.phase = PHASE_ICM_READY;
    return status;
}

enum status icm_unmap_auxiliary(struct card *card, struct command *command)
{
    icm_clear(&card->icm);
    card->firmware.phase = PHASE_RUNNING;
    return command_accept(command, "ICM is forgotten");
}

void icm_clear(struct icm *icm)
{
    for (size_t i = 0; i < ARRAY_SIZE(icm->blocks); i++)
        free(icm->blocks[i]);
    memset(icm, 0, sizeof(*icm));
}

static uint64_t page_entry(const struct icm *icm, uint64_t page)
{
    const uint64_t *block = page < ICM_LIMIT / PAGE ? icm->blocks[page / PAGES_PER_BLOCK] : NULL;

    return block ? block[page % PAGES_PER_BLOCK] : 0;
}

static void set_page_entry(struct icm *icm, uint64_t page, uint64_t entry)
{
    icm->blocks[page / PAGES_PER_BLOCK][page % PAGES_PER_BLOCK] = entry;
}

/* Refuses a command unless the pages of a range are all mapped, or all unmapped. */
static enum status check_range(const struct icm *icm, struct command *command, uint64_t address,
                               uint64_t pages, bool mapped)
{
    if (address % PAGE || !range_fits(address, pages * PAGE, ICM_LIMIT))
        return command_refuse(command, STATUS_BAD_PARAMETER,
                              "%" PRIu64 " pages at %#" PRIx64 " are not whole pages of ICM", pages,
                              address);
    for (uint64_t page = address / PAGE; page < address / PAGE + pages; page++) {
        if ((page_entry(icm, page) != 0) != mapped)
            return command_refuse(command, STATUS_ICM_ERROR, "ICM page %#" PRIx64 " is %s mapped",
                                  page * PAGE, mapped ? "not" : "already");
    }
    return STATUS_OK;
}

static enum status prepare_chunk(struct icm *icm, struct command *command, struct chunk chunk)
{
    enum status status = check_range(icm, command, chunk.icm_address, chunk.pages, false);

    for (uint64_t i = 0; !status && i < chunk.pages; i++) {
        uint64_t **block = &icm->blocks[(chunk.icm_address / PAGE + i) / PAGES_PER_BLOCK];

        if (!*block)
            *block = calloc(PAGES_PER_BLOCK, sizeof(**block));
        if (!*block)
            status = command_refuse(command, STATUS_INTERNAL_ERROR, "out of memory");
    }
    return status;
}

enum status icm_map(struct card *card, struct command *command)
{
    uint64_t pages = 0;
    enum status status = icm_accept_pages(card, command, &pages);

    for (uint32_t i = 0; !status && i < command->modifier; i++)
        status = prepare_chunk(&card->icm, command, read_chunk(command, i));
    if (status)
        return status;
    for (uint32_t i = 0; i < command->modifier; i++) {
        struct chunk chunk = read_chunk(command, i);

        for (uint64_t page = 0; page < chunk.pages; page++)
            set_page_entry(&card->icm, chunk.icm_address / PAGE + page,
                           chunk.bus_address + page * PAGE + 1);
    }
    return command_accept(command, "%" PRIu64 " pages in %u chunks, from ICM %#" PRIx64, pages,
                          command->modifier, read_chunk(command, 0).icm_address);
}

enum status icm_unmap(struct card *card, struct command *command)
{
    uint64_t first = command->parameter / PAGE, end = first + command->modifier;

    /* Linux unmaps whole chunks of a table, even where it mapped only the start of the last one. */
    enum status status = check_range(&card->icm, command, command->parameter, 1, true);

    if (status)
        return status;
    for (uint64_t page = first; page < MIN(end, ICM_LIMIT / PAGE); page++) {
        if (page_entry(&card->icm, page))
            set_page_entry(&card->icm, page, 0);
    }
    return command_accept(command, "%u pages from ICM %#" PRIx64, command->modifier,
                          command->parameter);
}

uint8_t *icm_at(struct card *card, uint64_t address, uint32_t size)
{
    uint64_t entry = page_entry(&card->icm, address / PAGE);
    uint8_t *bytes = NULL;

    if (entry && address % PAGE + size <= PAGE)
        bytes = dma_at(&card->chassis.function.dma, entry - 1 + address % PAGE, size, true);
    if (!bytes)
        chassis_diagnose(&card->chassis, "ICM address %#" PRIx64 " is not mapped", address);
    return bytes;
}

/* The mailbox has the first entry's offset in the table, in bytes, and from byte 16 the entries. */
enum status icm_write_mtt(struct card *card, struct command *command)
{
    enum { ENTRIES = 16, ROOM = (MAILBOX_SIZE - ENTRIES) / MTT_SIZE };
    uint64_t first = load_be64(command->in);
    uint32_t count = command->modifier;
    uint8_t *places[ROOM];

    if (count == 0 || count > ROOM || first % MTT_SIZE)
        return command_refuse(command, STATUS_BAD_PARAMETER,
                              "it takes 1 to %d entries at a multiple of 8, not %u at %#" PRIx64,
                              ROOM, count, first);
    for (uint32_t i = 0; i < count; i++) {
        places[i] = icm_at(card, card->icm.mtts + first + i * MTT_SIZE, MTT_SIZE);
        if (!places[i])
            return command_refuse(command, STATUS_ICM_ERROR, "MTT entry %#" PRIx64 ": %s",
                                  first / MTT_SIZE + i, card->chassis.diagnosis);
    }
    for (uint32_t i = 0; i < count; i++)
        memcpy(places[i], command->in + ENTRIES + i * MTT_SIZE, MTT_SIZE);
    return command_accept(command, "%u entries from %#" PRIx64 " on, the first %#" PRIx64, count,
                          first / MTT_SIZE, load_be64(command->in + ENTRIES));
}

uint8_t *pages_span(struct card *card, const struct pages *pages, uint64_t position,
                    uint32_t *length, bool writing)
{
    uint64_t page_size = 1ULL << pages->log_size, offset = position % page_size;
    uint64_t mtt = pages->mtt + position / page_size * MTT_SIZE;
    const uint8_t *place = icm_at(card, card->icm.mtts + mtt, MTT_SIZE);

    if (!place) {
        chassis_diagnose(&card->chassis,
                         "MTT entry %#" PRIx64 " is at ICM address %#" PRIx64
                         ", which is not mapped",
                         mtt / MTT_SIZE, card->icm.mtts + mtt);
        return NULL;
    }

    uint64_t entry = load_be64(place);

    *length = MIN(*length, page_size - offset);
    if (entry & MTT_PRESENT)
        return chassis_span(&card->chassis, (entry & -(uint64_t)PAGE) + offset, length, writing);
    chassis_diagnose(&card->chassis,
                     "MTT entry %#" PRIx64 " holds %#" PRIx64 ", which lacks the present bit",
                     mtt / MTT_SIZE, entry);
    return NULL;
}

struct guest_ring guest_ring_from_context(const uint8_t *field, uint32_t start,
                                          unsigned log_entries, uint32_t stride)
{
    return (struct guest_ring){
        .pages.mtt = (uint64_t)field[3] << 32 | (load_be32(field + 4) & -MTT_SIZE),
        .pages.log_size = LOG_PAGE_SIZE + MIN(field[0] & 0x3f, LOG_MAX_PAGE_SIZE - LOG_PAGE_SIZE),
        .start = start,
        .size = 1U << log_entries,
        .stride = stride,
    };
}

uint8_t *guest_ring_entry(struct card *card, const struct guest_ring *ring, uint32_t count,
                          bool writing)
{
    uint64_t position = ring->start + (uint64_t)(count % ring->size) * ring->stride;
    uint32_t length = ring->stride;
    uint8_t *entry = pages_span(card, &ring->pages, position, &length, writing);

    if (length == ring->stride)
        return entry;
    chassis_diagnose(&card->chassis, "the guest's memory ends within an entry");
    return NULL;
}

bool guest_ring_take_over(struct card *card, const struct guest_ring *ring, uint32_t count)
{
    for (uint32_t end = count + ring->size; count != end; count++) {
        uint8_t *entry = guest_ring_entry(card, ring, count, true);

        if (!entry)
            return false;
        entry[RING_ENTRY_SIZE - 1] = count & ring->size ? 0 : RING_OWNER_BIT;
    }
    return true;
}

bool guest_ring_publish(struct card *card, const struct guest_ring *ring, uint32_t count,
                        const uint8_t entry[RING_ENTRY_SIZE])
{
    uint8_t *place = guest_ring_entry(card, ring, count, true);
    uint8_t last = entry[RING_ENTRY_SIZE - 1] | (count & ring->size ? RING_OWNER_BIT : 0);

    if (!place)
        return false;
    memcpy(place, entry, RING_ENTRY_SIZE - 1);
    __atomic_store_n(place + RING_ENTRY_SIZE - 1, last, __ATOMIC_RELEASE);
    return true;
}

enum status context_table_open(struct command *command, struct context_table *table, uint64_t base,
                               unsigned log_count, unsigned log_limit)
{
    if (log_count > log_limit)
        return command_refuse(command, STATUS_EXCEEDS_LIMIT, "2^%u %ss is more than 2^%u",
                              log_count, table->noun, log_limit);
    table->objects = calloc(1U << log_count, sizeof(*table->objects));
    if (!table->objects)
        return command_refuse(command, STATUS_INTERNAL_ERROR, "out of memory");
    table->base = base;
    table->count = 1U << log_count;
    return STATUS_OK;
}

void context_table_close(struct context_table *table, void (*release)(void *object))
{
    for (uint32_t i = 0; i < table->count; i++) {
        void *object = table->objects[i];

        if (object) {
            table->objects[i] = NULL;
            release(object);
        }
    }
    free(table->objects);
    table->objects = NULL;
    table->count = 0;
}

enum status context_check_free(struct card *card, struct command *command,
                               const struct context_table *table, uint32_t number)
{
    if (number >= table->count)
        return command_refuse(command, STATUS_BAD_INDEX, "%s %#x is past the %u of INIT_HCA",
                              table->noun, number, table->count);
    if (number < table->reserved)
        return command_refuse(command, STATUS_BAD_RESOURCE, "%s %#x is among the %u reserved ones",
                              table->noun, number, table->reserved);
    if (table->objects[number])
        return command_refuse(command, STATUS_BAD_RESOURCE_STATE, "%s %#x is already in use",
                              table->noun, number);
    if (!icm_at(card, table->base + (uint64_t)number * table->context_size, table->context_size))
        return command_refuse(command, STATUS_ICM_ERROR, "the context of %s %#x has no page: %s",
                              table->noun, number, card->chassis.diagnosis);
    return STATUS_OK;
}

enum status context_add(struct command *command, struct context_table *table, const void *object,
                        size_t size)
{
    void *copy = malloc(size);

    if (!copy)
        return command_refuse(command, STATUS_INTERNAL_ERROR, "out of memory");
    table->objects[command->modifier] = memcpy(copy, object, size);
    return STATUS_OK;
}

void context_remove(struct context_table *table, uint32_t number)
{
    free(table->objects[number]);
    table->objects[number] = NULL;
}

enum status context_refuse_absent(struct command *command, const struct context_table *table)
{
    return command_refuse(
        command, command->modifier < table->count ? STATUS_BAD_RESOURCE_STATE : STATUS_BAD_INDEX,
        "the card has no %s %#x", table->noun, command->modifier);
}
