/* What a guest can do to a ConnectX-5. Nothing here needs the card to be in any state. */
#include "connectx5_guest.h"

#include "card/mlx5/inside.h"
#include "link/ether/ether.h"

#include <linux/vfio.h>
#include <stdlib.h>
#include <sys/socket.h>

enum { MAILBOXES = 16, MAILBOX_STRIDE = 1024, MAILBOX_DATA = 512, HELD = 16, TOKEN = 9 };

const unsigned target_kinds = GUEST_STEPS;
const uint8_t our_mac[6] = {2, 0, 0, 0, 0, 1}, our_gid[16] = {[10] = 0xff, 0xff, 192, 0, 2, 1};
struct guest guest;

static struct settings settings;
static struct chassis *chassis;
static struct pci_function *function;
static uint16_t sent[QUEUES], received[QUEUES];
static struct ether_queue far_end;
static int cable[2];
static uint8_t *rom;

uint32_t queue_number(enum queue queue)
{
    static const uint32_t numbers[QUEUES] = {
        [SQ] = 0x20000, [RQ] = 0x30000, [SRQ] = 1, [XRC_SRQ] = 2};

    return numbers[queue] ?: FIRST_QPN + queue;
}

/* Memory from the heap has AddressSanitizer's guards around it, which a mapping would lack. */
static uint8_t *add_region(uint64_t address, size_t size, bool writable)
{
    uint8_t *bytes = aligned_alloc(PAGE, size);

    REQUIRE(bytes && dma_lend(&function->dma, address, size, bytes, writable) == 0);
    return memset(bytes, 0, size);
}

void target_prepare(void)
{
    struct chassis_choices choices = {.settings = &settings};
    struct link *link;

    memcpy(choices.mac, our_mac, sizeof(our_mac));
    REQUIRE(cx5_create(&choices, &chassis) == 0);
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, cable) == 0);
    REQUIRE(ether_open_socket(&chassis->shard->owner, cable[0], &link) == 0);
    chassis_plug(chassis, link);
    function = &chassis->function;
    guest.ram = add_region(0, RAM_SIZE, true);
    rom = add_region(ROM, PAGE, false);
}

void target_start(void)
{
    memset(guest.ram, 0, RAM_SIZE);
    memset(sent, 0, sizeof(sent));
    memset(received, 0, sizeof(received));
    guest.frames_out = 0;
    fuzz_clock = SECOND;
}

static void empty_cable(void)
{
    uint8_t *frame;

    REQUIRE(ether_queue_read(&far_end, cable[1]) == 0);
    for (int size; (size = ether_queue_peek(&far_end, &frame)) >= 0; guest.frames_out++) {
        REQUIRE(size >= WIRE_MIN_FRAME_SIZE && size + WIRE_FCS_SIZE <= MAX_PORT_MTU);
        ether_queue_pop(&far_end);
    }
}

void target_finish(void)
{
    static const uint8_t zeroes[PAGE];
    const struct cx5 *card = cx5_of(chassis);

    function->ops->reset(function);
    for (unsigned before = UINT32_MAX; before != guest.frames_out;) {
        before = guest.frames_out;
        shard_flush(chassis->shard);
        empty_cable();
    }
    REQUIRE(list_is_empty(&card->eqs) && list_is_empty(&card->moderated_cqs));
    REQUIRE(list_is_empty(&card->failed_qps) && list_is_empty(&card->rung_sqs));
    REQUIRE(!card->list_bytes && memcmp(rom, zeroes, PAGE) == 0);
}

static void ring(uint32_t offset, uint32_t value)
{
    uint8_t bytes[sizeof(value)];

    store_be32(bytes, value);
    function->ops->write(function, VFIO_PCI_BAR0_REGION_INDEX, offset, bytes, sizeof(bytes));
}

static void copy_mailboxes(uint32_t first, uint8_t *bytes, bool to_card)
{
    for (uint32_t i = 0, at = first; i < MAILBOXES; i++, at += MAILBOX_STRIDE) {
        uint8_t *mailbox = guest.ram + at, *data = bytes + HELD + i * MAILBOX_DATA;

        memcpy(to_card ? mailbox : data, to_card ? data : mailbox, MAILBOX_DATA);
        store_be64(mailbox + 560, at + MAILBOX_STRIDE);
        store_be32(mailbox + 568, i);
        mailbox[573] = TOKEN;
    }
}

static uint32_t count_objects(void)
{
    uint32_t count = cx5_of(chassis)->port.flow_entries + cx5_of(chassis)->port.attachment_count;

    for (enum cx5_kind kind = 0; kind < CX5_KINDS; kind++)
        count += cx5_of(chassis)->tables[kind].count;
    return count;
}

/* A command is a list of fields, so that a mutation changes a value and keeps the others. */
static void command(struct input *input)
{
    uint8_t in[HELD + MAILBOXES * MAILBOX_DATA] = {0}, out[sizeof(in)] = {0};
    uint8_t *entry = memset(guest.ram + COMMANDS, 0, BLOCK);
    uint32_t objects = count_objects();

    take_bytes(input, in, 2);
    store_be32(entry + 4, take(input, 2));
    store_be32(entry + 56, take(input, 2));
    while (input->size) {
        unsigned place = take(input, 2), width = (take(input, 1) + 63) % 64 + 1;
        uint64_t value = take(input, (width + 7) / 8);

        for (unsigned bit = place; bit < place + width; bit++)
            in[bit / 8] |= (value >> (place + width - 1 - bit) & 1) << (7 - bit % 8);
    }
    entry[0] = 7;
    store_be64(entry + 8, INBOXES);
    memcpy(entry + 16, in, HELD);
    store_be64(entry + 48, OUTBOXES);
    entry[60] = TOKEN;
    entry[63] = 1;
    copy_mailboxes(INBOXES, in, true);
    copy_mailboxes(OUTBOXES, out, true);
    ring(0x18, 1);
    memcpy(out, entry + 32, HELD);
    copy_mailboxes(OUTBOXES, out, false);
    memcpy(guest.answer, out, sizeof(guest.answer));
    guest.delivery = entry[63];
    guest.status = out[0];
    if (guest.status && cx5_of(chassis)->commands.address == COMMANDS)
        REQUIRE(count_objects() == objects);
}

static uint8_t *block_of(enum queue queue, uint32_t start, uint16_t counter)
{
    return guest.ram + QUEUE_BUFFERS + queue * PAGE + start + counter % (1 << LOG_QUEUE) * BLOCK;
}

static void post_send(struct input *input)
{
    enum queue queue = take(input, 1) % (SQ + 1);
    uint32_t start = queue <= UD ? BLOCK << LOG_QUEUE : 0;
    uint8_t flags = take(input, 1), *first = block_of(queue, start, sent[queue]);

    take_bytes(input, first, BLOCK);
    if (!(flags & AS_GIVEN)) {
        store_be16(first + 1, sent[queue]);
        store_be24(first + 4, queue_number(queue));
    }
    for (sent[queue]++; input->size; sent[queue]++)
        take_bytes(input, block_of(queue, start, sent[queue]), BLOCK);
    store_be32(guest.ram + RECORDS + 8 * queue + 4, sent[queue]);
    ring(FIRST_UAR_AT + 0x804, queue_number(queue) << 8);
}

static void post_receive(struct input *input)
{
    enum queue queue = take(input, 1) % QUEUES;

    take_bytes(input, block_of(queue, 0, received[queue]), BLOCK);
    store_be32(guest.ram + RECORDS + 8 * queue, ++received[queue]);
}

static void receive_frame(struct input *input)
{
    bool reseals = take(input, 1) & 1;
    size_t size = input->size;
    uint8_t *bytes = take_block(input, size);
    struct wire_frame frame;

    if (reseals && wire_frame_parse(&frame, bytes, size) == 0)
        wire_frame_seal(&frame, bytes);
    chassis_receive_frame(chassis, bytes, size);
    free(bytes);
}

static void change_memory(struct input *input)
{
    uint32_t address = take(input, 3) % RAM_SIZE;

    take_bytes(input, guest.ram + address, MIN(input->size, RAM_SIZE - address));
}

static void access_register(struct input *input)
{
    uint8_t region = take(input, 1);
    uint32_t offset = take(input, 4), size = input->size;
    uint8_t *bytes = take_block(input, size);

    if (range_fits(offset, size, function->ops->region_size(region))) {
        function->ops->write(function, region, offset, bytes, size);
        function->ops->read(function, region, offset, bytes, size);
    }
    free(bytes);
}

static void pass_time(struct input *input)
{
    fuzz_clock += 1ULL << take(input, 1) % 36;
}

static void bring_up(struct input *input)
{
    (void)input;
    if (cx5_of(chassis)->phase == CX5_DISABLED)
        driver_bring_up();
}

void target_step(unsigned kind, struct input *input)
{
    static void (*const actions[GUEST_STEPS])(struct input *) = {
        [STEP_SEND] = post_send,           [STEP_RECEIVE] = post_receive,
        [STEP_FRAME] = receive_frame,      [STEP_MEMORY] = change_memory,
        [STEP_REGISTER] = access_register, [STEP_TIME] = pass_time,
        [STEP_COMMAND] = command,          [STEP_BRING_UP] = bring_up,
    };

    actions[kind](input);

    /* A driver may ask for gigabytes, so the card need not come to rest. */
    for (int round = 0; round < 8 && function->ops->run(function, fuzz_clock) == 0; round++)
        continue;
    empty_cable();
}

void try_command(uint16_t opcode, uint16_t size, const struct field *fields)
{
    put(opcode, 2);
    put(size, 2);
    put(PAGE + HELD, 2);
    for (; fields->width; fields++) {
        put(fields->place, 2);
        put(fields->width, 1);
        put(fields->value, (fields->width + 7) / 8);
    }
    play(STEP_COMMAND);
}

void write_register(uint32_t offset, uint32_t value)
{
    put(VFIO_PCI_BAR0_REGION_INDEX, 1);
    put(offset, 4);
    put(value, 4);
    play(STEP_REGISTER);
}

void write_memory(uint32_t address, const void *bytes, size_t size)
{
    put(address, 3);
    put_bytes(bytes, size);
    play(STEP_MEMORY);
}
