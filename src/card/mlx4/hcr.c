#include "card/mlx4/card.h"

enum { HCR_INPUT = 0x00, HCR_MODIFIER = 0x08, HCR_OUTPUT = 0x0c, HCR_TOKEN = 0x14, HCR_GO = 0x18 };

/* The fields of the register's last word. */
enum {
    OPCODE_MASK = 0xfff,
    VARIANT_SHIFT = 12,
    TOGGLE_BIT = 1 << 21,
    EVENT_BIT = 1 << 22,
    GO_BIT = 1 << 23,
    STATUS_SHIFT = 24,
};

/* A driver that polls is to see the go bit at least once, even if its machine is slow. */
#define DELAY        (1 * MILLISECOND)
#define UNSEEN_DELAY (100 * MILLISECOND)

static bool is_busy(const struct hcr *hcr)
{
    return load_be32(hcr->bytes + HCR_GO) & GO_BIT;
}

static bool wants_event(const uint8_t *bytes)
{
    return load_be32(bytes + HCR_GO) & EVENT_BIT;
}

static void release(struct hcr *hcr, enum status status)
{
    uint32_t word = load_be32(hcr->bytes + HCR_GO);

    store_be32(hcr->bytes + HCR_GO, (uint32_t)status << STATUS_SHIFT | (word & (GO_BIT - 1)));
}

static void carry_out(struct card *card, const uint8_t *bytes, bool is_in_register)
{
    uint32_t word = load_be32(bytes + HCR_GO);
    struct command command = {
        .opcode = word & OPCODE_MASK,
        .variant = word >> VARIANT_SHIFT & 0xf,
        .modifier = load_be32(bytes + HCR_MODIFIER),
        .parameter = load_be64(bytes + HCR_INPUT),
        .result = load_be64(bytes + HCR_OUTPUT),
    };
    enum status status = command_execute(card, &command);

    if (is_in_register) {
        store_be64(card->hcr.bytes + HCR_OUTPUT, command.result);
        release(&card->hcr, status);
    }
    if (word & EVENT_BIT)
        eq_report_command(card, load_be16(bytes + HCR_TOKEN), status, command.result);
}

/* A command that ends with an event leaves the register as soon as the firmware has room for it. */
static void admit(struct hcr *hcr)
{
    if (is_busy(hcr) && wants_event(hcr->bytes) && hcr->count <= MAX_COMMANDS)
        release(hcr, STATUS_OK);
}

uint32_t hcr_read(struct card *card, uint32_t offset)
{
    card->hcr.was_seen_busy |= offset == HCR_GO;
    return load_be32(card->hcr.bytes + offset);
}

void hcr_write(struct card *card, uint32_t offset, uint32_t value)
{
    struct hcr *hcr = &card->hcr;
    bool toggle = value & TOGGLE_BIT;

    if (is_busy(hcr)) {
        log_error("the command register ignores a write at %#x: command %#x still has its go bit",
                  offset, load_be32(hcr->bytes + HCR_GO) & OPCODE_MASK);
        return;
    }
    if (offset != HCR_GO || value & GO_BIT)
        store_be32(hcr->bytes + offset, value);
    if (!is_busy(hcr))
        return;
    if (toggle == hcr->toggle)
        log_error("command %#x has the toggle bit %d again: it starts at 1 and flips each time",
                  value & OPCODE_MASK, toggle);
    hcr->toggle = toggle;
    if (!chassis_is_strict(&card->chassis)) {
        carry_out(card, hcr->bytes, true);
        return;
    }

    struct waiting_command *waiting = &hcr->waiting[hcr->count++];

    memcpy(waiting->bytes, hcr->bytes, sizeof(hcr->bytes));
    waiting->since = TIME_NEVER;
    hcr->was_seen_busy = false;
    admit(hcr);
}

uint64_t hcr_run(struct card *card, uint64_t now)
{
    struct hcr *hcr = &card->hcr;

    for (unsigned i = 0; i < hcr->count; i++)
        hcr->waiting[i].since = MIN(hcr->waiting[i].since, now);
    while (hcr->count) {
        struct waiting_command first = hcr->waiting[0];
        bool is_polled = !wants_event(first.bytes);
        uint64_t due = first.since + (is_polled && !hcr->was_seen_busy ? UNSEEN_DELAY : DELAY);

        if (now < due)
            return due;
        memmove(hcr->waiting, hcr->waiting + 1, --hcr->count * sizeof(first));
        carry_out(card, first.bytes, is_polled);
        admit(hcr);
    }
    return TIME_NEVER;
}
