/* Brings commands from the guest's queue and mailboxes to the interpreter, and takes answers back.
 */
#include "card/mlx5/events.h"

/* An entry of the queue. It holds the start of the input and of the output. */
enum {
    TYPE_AT = 0,
    IN_SIZE_AT = 4,
    IN_MAILBOX_AT = 8,
    IN_AT = 16,
    OUT_AT = 32,
    OUT_MAILBOX_AT = 48,
    OUT_SIZE_AT = 56,
    TOKEN_AT = 60,
    SIGNATURE_AT = 61,
    STATUS_AT = 63,
    ENTRY_SIZE = 64,
    HELD_SIZE = 16,
    PCI_TYPE = 7,
    CARD_OWNS = 1,
};

/* A mailbox. They form a chain. */
enum {
    DATA_SIZE = 512,
    NEXT_AT = 560,
    NUMBER_AT = 568,
    MAILBOX_TOKEN_AT = 573,
    MAILBOX_SIZE = 576,
    MAILBOX_ALIGNMENT = 1024,
};

enum delivery {
    DELIVERED = 0x00,
    BAD_TOKEN = 0x02,
    BAD_MAILBOX_NUMBER = 0x03,
    BAD_OUT_POINTER = 0x04,
    BAD_IN_POINTER = 0x05,
    BAD_IN_SIZE = 0x07,
    BAD_OUT_SIZE = 0x08,
    BAD_TYPE = 0x10,
};

#define STRICT_DELAY (1 * MILLISECOND)

enum pass { READ_INPUT, CHECK_OUTPUT, WRITE_OUTPUT };

static enum delivery walk_mailboxes(struct cx5 *card, const uint8_t *entry, enum pass pass,
                                    uint8_t *bytes, size_t size)
{
    bool is_input = pass == READ_INPUT;
    uint64_t address = load_be64(entry + (is_input ? IN_MAILBOX_AT : OUT_MAILBOX_AT));
    enum delivery bad_pointer = is_input ? BAD_IN_POINTER : BAD_OUT_POINTER;

    for (size_t done = HELD_SIZE, number = 0; done < size; done += DATA_SIZE, number++) {
        if (address % MAILBOX_ALIGNMENT) {
            cx5_diagnose(card, "mailbox %zu, at %#" PRIx64 ", is not aligned", number, address);
            return bad_pointer;
        }

        uint8_t *mailbox = cx5_dma_at(card, address, MAILBOX_SIZE, !is_input);

        if (!mailbox)
            return bad_pointer;
        if (mailbox[MAILBOX_TOKEN_AT] != entry[TOKEN_AT]) {
            cx5_diagnose(card, "mailbox %zu has another token than its entry", number);
            return BAD_TOKEN;
        }
        if (load_be32(mailbox + NUMBER_AT) != number) {
            cx5_diagnose(card, "mailbox %zu has another number", number);
            return BAD_MAILBOX_NUMBER;
        }
        if (pass != CHECK_OUTPUT)
            memcpy(is_input ? bytes + done : mailbox, is_input ? mailbox : bytes + done,
                   MIN(size - done, DATA_SIZE));
        address = load_be64(mailbox + NEXT_AT);
    }
    return DELIVERED;
}

static enum delivery deliver(struct cx5 *card, uint8_t entry[ENTRY_SIZE])
{
    uint32_t in_size = load_be32(entry + IN_SIZE_AT), out_size = load_be32(entry + OUT_SIZE_AT);
    struct fw_command command;

    if (entry[TYPE_AT] != PCI_TYPE) {
        cx5_diagnose(card, "its type is %u, not %d", entry[TYPE_AT], PCI_TYPE);
        return BAD_TYPE;
    }
    if (!fw_command_start(&command, card, in_size, out_size)) {
        cx5_diagnose(card, "its input has %u bytes and its output %u, and each needs %d to %d",
                     in_size, out_size, FW_LEAST_SIZE, FW_MAX_SIZE);
        return in_size < FW_LEAST_SIZE || in_size > FW_MAX_SIZE ? BAD_IN_SIZE : BAD_OUT_SIZE;
    }
    memcpy(command.in, entry + IN_AT, MIN(in_size, HELD_SIZE));

    enum delivery delivery = walk_mailboxes(card, entry, READ_INPUT, command.in, in_size)
                                 ?: walk_mailboxes(card, entry, CHECK_OUTPUT, NULL, out_size);

    if (!delivery) {
        cx5_interpret(&command);
        memcpy(entry + OUT_AT, command.out, HELD_SIZE);
        delivery = walk_mailboxes(card, entry, WRITE_OUTPUT, command.out, out_size);
    }
    fw_command_end(&command);
    return delivery;
}

/* Returns whether the entry was given back. */
static bool carry_out(struct cx5 *card, unsigned index)
{
    uint8_t *place =
        cx5_dma_at(card, card->commands.address + index * ENTRY_SIZE, ENTRY_SIZE, true);
    uint8_t entry[ENTRY_SIZE], signature = UINT8_MAX;

    if (!place || !(__atomic_load_n(&place[STATUS_AT], __ATOMIC_ACQUIRE) & CARD_OWNS)) {
        log_error("the doorbell of command entry %u is ignored: %s", index,
                  place ? "the driver still owns it" : card->chassis.diagnosis);
        return false;
    }
    memcpy(entry, place, ENTRY_SIZE);

    enum delivery delivery = deliver(card, entry);

    if (delivery)
        log_error("command entry %u fails with delivery status %#x: %s", index, delivery,
                  card->chassis.diagnosis);
    entry[STATUS_AT] = delivery << 1;
    for (unsigned i = 0; i < ENTRY_SIZE; i++)
        signature ^= i == SIGNATURE_AT ? 0 : entry[i];
    memcpy(place + OUT_AT, entry + OUT_AT, HELD_SIZE);
    place[SIGNATURE_AT] = signature;
    __atomic_store_n(&place[STATUS_AT], entry[STATUS_AT], __ATOMIC_RELEASE);
    return true;
}

static void carry_out_all(struct cx5 *card)
{
    /* The command that makes the EQ for commands is itself polled for. */
    bool wants_event = cx5_is_heard(card, CX5_EVENT_COMMANDS);
    uint32_t done = 0;

    for (unsigned index = 0; index < 1 << CX5_LOG_COMMANDS; index++)
        if (card->commands.rung >> index & 1)
            done |= (uint32_t)carry_out(card, index) << index;
    card->commands.rung = 0;
    if (done && wants_event)
        cx5_report(card, CX5_EVENT_COMMANDS, 0, (uint32_t[CX5_EVENT_WORDS]){done});
    cx5_ask_for_pages(card);
}

void cx5_ring_commands(struct cx5 *card, uint32_t entries)
{
    struct cx5_command_queue *queue = &card->commands;

    if (!queue->has_address) {
        log_error("a command's doorbell is ignored: the command queue has no address");
        return;
    }
    if (!queue->rung)
        queue->since = TIME_NEVER;
    queue->rung |= entries;
    if (!chassis_is_strict(&card->chassis))
        carry_out_all(card);
}

uint64_t cx5_run_commands(struct cx5 *card, uint64_t now)
{
    struct cx5_command_queue *queue = &card->commands;

    if (!queue->rung)
        return TIME_NEVER;
    queue->since = MIN(queue->since, now);
    if (now < queue->since + STRICT_DELAY)
        return queue->since + STRICT_DELAY;
    carry_out_all(card);
    return TIME_NEVER;
}
