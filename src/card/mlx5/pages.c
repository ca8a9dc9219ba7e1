/*
 * The pages that firmware borrows from its driver. The card keeps its state in its own memory, but
 * asks for pages as firmware does: some to boot, more to open, and more as objects are made.
 */
#include "card/mlx5/events.h"

enum { BOOT_PAGES = 6, OPEN_PAGES = 64, STEP = 8, QUEUES_PER_STEP = 64, PAGE = 1 << FW_LOG_PAGE };

enum { COUNT = FW_FIELD(0x60, 32), RETURNED = FW_FIELD(0x40, 32), LIST_AT = FW_BYTE(0x80) };

static uint32_t count_wanted(const struct cx5 *card)
{
    uint32_t queues = card->tables[CX5_QP].count + card->tables[CX5_CQ].count;

    return MIN(OPEN_PAGES + queues / QUEUES_PER_STEP * STEP, CX5_MAX_FIRMWARE_PAGES);
}

bool cx5_query_pages(struct fw_command *command)
{
    enum { FOR_BOOT = 1, FOR_ANYTHING = 3 };
    const struct cx5 *card = command->device;
    int wanted = command->variant == FOR_BOOT ? BOOT_PAGES : count_wanted(card);
    int missing = MAX(wanted - (int)card->pages.count, 0);

    if (command->variant < FOR_BOOT || command->variant > FOR_ANYTHING)
        return fw_check(command, "its op_mod is not 1, 2 or 3");
    fw_put(command->out, COUNT, missing);
    return fw_accept(command, "it wants %d", missing);
}

bool cx5_check_pages(struct fw_command *command)
{
    const struct cx5 *card = command->device;

    return card->pages.count >= OPEN_PAGES ||
           fw_refuse(command, FW_NO_RESOURCES, "it has %u pages, and QUERY_PAGES asks for %d",
                     card->pages.count, OPEN_PAGES);
}

static bool take(struct fw_command *command, struct cx5 *card, uint32_t count)
{
    struct cx5_pages *pages = &card->pages;

    if (count > CX5_MAX_FIRMWARE_PAGES - pages->count)
        return fw_refuse(command, FW_EXCEEDS_LIMIT, "it can hold only %d pages",
                         CX5_MAX_FIRMWARE_PAGES);
    if (!fw_check_list(command, LIST_AT, count, sizeof(uint64_t)))
        return false;
    for (uint32_t i = 0; i < count; i++) {
        uint64_t address = load_be64(command->in + LIST_AT + i * sizeof(address));

        if (address % PAGE || !cx5_dma_at(card, address, PAGE, true))
            return fw_refuse(command, FW_BAD_PARAMETER, "page %u: %s", i,
                             address % PAGE ? "it is not aligned" : card->chassis.diagnosis);
        pages->addresses[pages->count + i] = address;
    }
    pages->count += count;
    return fw_accept(command, "it takes %u pages, and has %u", count, pages->count);
}

static bool give_back(struct fw_command *command, struct cx5 *card, uint32_t most)
{
    struct cx5_pages *pages = &card->pages;
    uint32_t kept = card->phase == CX5_OPEN ? MIN(count_wanted(card), pages->count) : 0;
    uint32_t count = MIN(most, pages->count - kept);

    if (LIST_AT + count * sizeof(uint64_t) > command->out_size)
        return fw_refuse(command, FW_BAD_OUTPUT_LENGTH, "its output has no room for %u pages",
                         count);
    fw_put(command->out, RETURNED, count);
    for (uint32_t i = 0; i < count; i++)
        store_be64(command->out + LIST_AT + i * sizeof(uint64_t), pages->addresses[--pages->count]);
    return fw_accept(command, "it gives %u pages back, and has %u", count, pages->count);
}

bool cx5_manage_pages(struct fw_command *command)
{
    enum { HAS_NONE, GIVES, TAKES_BACK };
    struct cx5 *card = command->device;
    uint32_t count = fw_get(command->in, COUNT);

    if (command->variant > TAKES_BACK)
        return fw_check(command, "its op_mod is not 0, 1 or 2");
    if (command->variant == HAS_NONE)
        return fw_accept(command, "the driver has no pages, so it is not asked again");
    if (!(command->variant == GIVES ? take : give_back)(command, card, count))
        return false;
    card->pages.has_asked = false;
    return true;
}

/* It keeps one step in hand, so that one object coming and going raises no events. */
void cx5_ask_for_pages(struct cx5 *card)
{
    int change = (int)count_wanted(card) - (int)card->pages.count;

    if (card->pages.has_asked || (change <= 0 && change >= -STEP) ||
        !cx5_is_heard(card, CX5_EVENT_PAGES))
        return;
    card->pages.has_asked = true;
    cx5_report(card, CX5_EVENT_PAGES, 0, (uint32_t[CX5_EVENT_WORDS]){0, change});
}
