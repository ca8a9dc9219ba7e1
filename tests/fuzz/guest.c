/* What a guest can do to its card. Nothing here needs the card to be in any state. */
#include "guest.h"

#include "card/mlx4/qp.h"
#include "link/ether/ether.h"

#include <linux/vfio.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

struct guest guest;

static struct {
    bool toggle;
    uint32_t sent[QPS], received[QPS];
} run;

static struct settings settings;
static uint8_t *stub, *rom; /* NULL if the memory is the caller's */
static struct ether_queue far_end;
static int cable[2];
static const uint8_t rom_contents[PAGE];

static uint8_t *add_region(uint64_t address, size_t size, bool writable)
{
    void *bytes;

    REQUIRE(posix_memalign(&bytes, PAGE, size) == 0);
    memset(bytes, 0, size);
    REQUIRE(dma_lend(&guest.card->chassis.function.dma, address, size, bytes, writable) == 0);
    return bytes;
}

void guest_choose_subnet(const char *fabric)
{
    snprintf(settings.fabric, sizeof(settings.fabric), "%s", fabric);
    settings.link_layer = LAYER_INFINIBAND;
}

static struct link *open_link(void)
{
    struct link *link;
    int small = 1;

    if (*settings.fabric) {
        REQUIRE(chassis_open_bridge(&guest.card->chassis, &link) == 0);
        return link;
    }
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, cable) == 0);
    setsockopt(cable[0], SOL_SOCKET, SO_SNDBUF, &small, sizeof(small));
    REQUIRE(ether_open_socket(&guest.card->chassis.shard->owner, cable[0], &link) == 0);
    return link;
}

/* Memory from the heap has AddressSanitizer's guards around it, which a mapping would lack. */
void guest_prepare(uint8_t *ram)
{
    struct chassis_choices choices = {.settings = &settings, .joins_fabric = *settings.fabric};
    struct chassis *chassis;

    memcpy(choices.mac, our_mac, WIRE_MAC_SIZE);
    REQUIRE(card_create(models, &choices, &chassis) == 0);
    guest.card = card_of(chassis);
    chassis_plug(chassis, open_link());
    guest.ram = ram ?: add_region(0, RAM_SIZE, true);
    if (!ram) {
        stub = add_region(RAM_SIZE, STUB_SIZE, true);
        rom = add_region(ROM, PAGE, false);
    }
}

void guest_start(void)
{
    memset(&run, 0, sizeof(run));
    settings.strict = false;
    memset(guest.ram, 0, RAM_SIZE);
    if (stub)
        memset(stub, 0, STUB_SIZE);
    guest.frames_out = 0;

    fuzz_clock = 0;
    guest.card->next_watch = 0;
    interrupts_release_line(&guest.card->chassis.function.interrupts);
}

void guest_make_strict(void)
{
    settings.strict = true;
}

void guest_run_card(void)
{
    /* A driver may ask for gigabytes, so the card need not come to rest. */
    for (int round = 0; round < 8 && card_run(guest.card, fuzz_clock) == 0; round++)
        continue;
}

static void empty_cable(void)
{
    size_t before;
    uint8_t *frame;

    do {
        shard_flush(guest.card->chassis.shard);
        before = ether_queue_size(&far_end);
        REQUIRE(ether_queue_read(&far_end, cable[1]) == 0);
        if (ether_queue_size(&far_end) == before)
            break;
        for (int size; (size = ether_queue_peek(&far_end, &frame)) >= 0; guest.frames_out++) {
            REQUIRE(size >= WIRE_MIN_FRAME_SIZE && size + WIRE_FCS_SIZE <= MAX_PORT_MTU);
            ether_queue_pop(&far_end);
        }
    } while (true);
    REQUIRE(before == 0);
}

void guest_finish(void)
{
    pci_reset(guest.card);
    if (!*settings.fabric)
        empty_cable();
    REQUIRE(list_is_empty(&guest.card->failed_qps) && list_is_empty(&guest.card->paused_qps));
    REQUIRE(!rom || memcmp(rom, rom_contents, PAGE) == 0);
}

/* What a command may change, but for the objects that it does not name. */
struct state {
    struct firmware firmware;
    struct events events;
    struct card_port port;
    bool is_open;
    uint16_t mtu;
    struct port_gid gids[PORT_MAX_GIDS];
    uint8_t icm[offsetof(struct icm, blocks)];
    uint8_t qp_context[QP_CONTEXT_SIZE];
    struct hca_qp_attributes qp_attributes;
    struct hca_key key;
    const void *qp, *cq, *srq, *eq;
};

static void note_state(struct state *state, uint32_t number)
{
    const struct card *card = guest.card;
    const struct qp *qp = qp_find(card, number & WIRE_24_BITS);

    memset(state, 0, sizeof(*state));
    memcpy(&state->firmware, &card->firmware, sizeof(state->firmware));
    memcpy(&state->events, &card->events, sizeof(state->events));
    memcpy(&state->port, &card->port, sizeof(state->port));
    state->is_open = card->chassis.is_open;
    state->mtu = card->chassis.mtu;
    memcpy(state->gids, card->chassis.port.gids, sizeof(state->gids));
    memcpy(state->icm, &card->icm, sizeof(state->icm));
    if (qp) {
        memcpy(state->qp_context, qp->context, sizeof(state->qp_context));
        memcpy(&state->qp_attributes, &qp->engine.hca.shared->attributes,
               sizeof(state->qp_attributes));
    }
    if (number < card->chassis.shard->hca.keys.count)
        memcpy(&state->key, &card->chassis.shard->hca.keys.entries[number], sizeof(state->key));
    state->events.asserting = 0; /* a refusal has its event too */
    state->qp = qp;
    state->cq = context_find(&card->cqs, number);
    state->srq = context_find(&card->srqs, number);
    state->eq = context_find(&card->eqs, number);
}

/* Every command completes, and one that is refused changes nothing. */
static void execute(uint16_t opcode, uint8_t flags, uint32_t modifier, uint64_t in, uint64_t out)
{
    enum { TOGGLE_SHIFT = 21, EVENT_SHIFT = 22, GO = 1 << 23 };
    uint8_t hcr[COMMAND_REGISTER_SIZE] = {0};
    static union {
        struct state state;
        uint8_t bytes[sizeof(struct state)];
    } before, after;

    run.toggle = !run.toggle;
    store_be64(hcr, in);
    store_be32(hcr + 8, modifier);
    store_be64(hcr + 12, out);
    store_be32(hcr + 24, GO | !!(flags & WITH_EVENT) << EVENT_SHIFT | run.toggle << TOGGLE_SHIFT |
                             (flags & 0xf) << 12 | (opcode & 0xfff));
    note_state(&before.state, modifier);
    pci_write(guest.card, VFIO_PCI_BAR0_REGION_INDEX, REGISTER_COMMAND, hcr, sizeof(hcr));
    pci_read(guest.card, VFIO_PCI_BAR0_REGION_INDEX, REGISTER_COMMAND, hcr, sizeof(hcr));
    if (settings.strict)
        return; /* it completes in a later step */
    REQUIRE(!(load_be32(hcr + 24) & GO));
    guest.status = hcr[24];
    guest.result = load_be64(hcr + 12);
    if (guest.status) {
        note_state(&after.state, modifier);
        REQUIRE(memcmp(before.bytes, after.bytes, sizeof(before.bytes)) == 0);
    }
}

static void command(struct input *input)
{
    uint16_t opcode = take(input, 2);
    uint8_t flags = take(input, 1);
    uint32_t modifier = take(input, 4);
    uint64_t in = take(input, 8), out = take(input, 4);

    take_bytes(input, guest.ram + INBOX, MAILBOX_SIZE);
    execute(opcode, flags, modifier, in, out);
}

static void upset(struct input *input)
{
    static const struct {
        uint16_t opcode, first_number;
        uint64_t parameter;
    } choices[] = {
        {CMD_2ERR_QP, FIRST_QPN, INBOX},
        {CMD_RTS2SQD_QP, FIRST_QPN, INBOX},
        {CMD_SQD2RTS_QP, FIRST_QPN, INBOX},
        {CMD_SQERR2RTS_QP, FIRST_QPN, INBOX},
        {CMD_2RST_QP, FIRST_QPN, INBOX},
        {CMD_HW2SW_CQ, CQ, 0},
        {CMD_HW2SW_EQ, EQ, 0},
        {CMD_HW2SW_SRQ, SRQ, 0},
        {CMD_ARM_SRQ, SRQ, 2},
        {CMD_HW2SW_MPT, PHYSICAL_MPT, 0},
        {CMD_CLOSE_PORT, PORT_NUMBER, 0},
        {CMD_UNMAP_ICM, 1, 9 * PAGE}, /* the MTT */
    };
    unsigned choice = take(input, 1) % ARRAY_SIZE(choices);

    memset(guest.ram + INBOX, 0, QP_MAILBOX_SIZE);
    execute(choices[choice].opcode, 0, choices[choice].first_number + take(input, 1) % QPS,
            choices[choice].parameter, OUTBOX);
}

static uint8_t *send_slot(unsigned qp, uint32_t count)
{
    return guest.ram + QP_BUFFERS + qp * PAGE + count % (1 << LOG_SENDS) * STRIDE;
}

static void set_owner(unsigned qp, uint32_t count, bool is_cards)
{
    bool is_odd_lap = count >> LOG_SENDS & 1;

    *send_slot(qp, count) = (*send_slot(qp, count) & 0x7f) | (is_odd_lap == is_cards) << 7;
}

static void post_send(struct input *input)
{
    unsigned qp = take(input, 1) % QPS, flags = take(input, 1);
    uint32_t first = run.sent[qp];
    uint8_t doorbell[sizeof(uint32_t)];

    take_bytes(input, send_slot(qp, first), STRIDE);

    unsigned size = (send_slot(qp, first)[CONTROL_SIZE] & CONTROL_SIZE_MASK) * SEGMENT_SIZE;

    while (++run.sent[qp] - first < ALIGN_UP(size, STRIDE) / STRIDE)
        take_bytes(input, send_slot(qp, run.sent[qp]), STRIDE);
    set_owner(qp, run.sent[qp], false);
    set_owner(qp, first, !(flags & WITH_WRONG_OWNER));
    store_be32(doorbell, (FIRST_QPN + qp) << 8);
    if (!(flags & WITHOUT_DOORBELL))
        pci_write(guest.card, VFIO_PCI_BAR2_REGION_INDEX, UAR * UAR_SIZE + DOORBELL_SEND, doorbell,
                  sizeof(doorbell));
}

static void post_receive(struct input *input)
{
    unsigned qp = take(input, 1) % QPS;
    uint32_t queue = qp == RC_SRQ ? SRQ_BUFFER : QP_BUFFERS + qp * PAGE + (STRIDE << LOG_SENDS);

    take_bytes(input, guest.ram + queue + run.received[qp] % (1 << LOG_RECEIVES) * STRIDE, STRIDE);
    store_be32(guest.ram + RECORDS + 8 * qp, ++run.received[qp]);
}

static void receive_frame(struct input *input)
{
    bool reseals = take(input, 1) & 1;
    size_t zeroes = take(input, 2), size = (input->size + zeroes) % ETHER_MAX_FRAME_SIZE;
    uint8_t *bytes = take_block(input, size);
    struct wire_frame frame;

    if (reseals && wire_frame_parse(&frame, bytes, size) == 0)
        wire_frame_seal(&frame, bytes);
    chassis_receive_frame(&guest.card->chassis, bytes, size);
    free(bytes);
}

static void write_memory(struct input *input)
{
    uint32_t address = take(input, 3) % RAM_SIZE;

    take_bytes(input, guest.ram + address, MIN(input->size, RAM_SIZE - address));
}

static void access_register(struct input *input)
{
    uint8_t region = take(input, 1);
    uint32_t offset = take(input, 3), size = input->size;
    uint8_t *bytes = take_block(input, size);

    if (range_fits(offset, size, pci_region_size(region))) {
        pci_write(guest.card, region, offset, bytes, size);
        pci_read(guest.card, region, offset, bytes, size);
    }
    free(bytes);
}

static void pass_time(struct input *input)
{
    fuzz_clock += 1ULL << take(input, 1) % 36;
}

void guest_step(enum guest_step kind, struct input *input)
{
    static void (*const actions[GUEST_STEPS])(struct input *) = {
        [STEP_SEND] = post_send,           [STEP_RECEIVE] = post_receive,
        [STEP_FRAME] = receive_frame,      [STEP_MEMORY] = write_memory,
        [STEP_REGISTER] = access_register, [STEP_UPSET] = upset,
        [STEP_TIME] = pass_time,           [STEP_COMMAND] = command,
    };

    if (kind == STEP_CABLE)
        empty_cable();
    else
        actions[kind](input);
    guest_run_card();
}
