/* Commands and their mailboxes, from reset on. Traffic follows, to use what the card accepted. */
#include "guest.h"

#include "card/mlx4/cq.h"
#include "card/mlx4/qp.h"

#include <linux/vfio.h>

/* The first two stand for many commands, and so keep mutations from breaking most stories early. */
enum { STEP_BOOT = GUEST_STEPS, STEP_OPEN, STEP_STRICT, STEP_KINDS };

const unsigned target_kinds = STEP_KINDS;

void target_prepare(void)
{
    guest_prepare(NULL);
}

void target_start(void)
{
    guest_start();
}

void target_step(unsigned kind, struct input *input)
{
    if (kind == STEP_BOOT)
        driver_boot();
    else if (kind == STEP_OPEN)
        driver_open();
    else if (kind == STEP_STRICT)
        guest_make_strict();
    else
        guest_step(kind, input);
}

void target_finish(void)
{
    guest_finish();
}

static void plain(enum opcode opcode, uint8_t variant, uint32_t modifier, uint64_t parameter)
{
    driver_command(opcode, variant, modifier, parameter, NULL, 0);
}

static void exchange(unsigned qp)
{
    driver_receive(qp);
    driver_send(qp, 3000);
}

static void up_and_down(void)
{
    driver_boot();
    play(STEP_OPEN);
    plain(CMD_QUERY_HCA, 0, 0, 0);
    plain(CMD_CLOSE_HCA, 0, 0, 0);
    plain(CMD_UNMAP_ICM, 0, 16, 0);
    plain(CMD_UNMAP_ICM_AUX, 0, 0, 0);
    plain(CMD_UNMAP_FA, 0, 0, 0);
    driver_write_register(VFIO_PCI_BAR0_REGION_INDEX, REGISTER_RESET, 1);
}

static void identity(void)
{
    uint8_t mad[72] = {1, 1, 1, 2, [17] = 0x10, [64] = 'x'}, settings[24] = {[3] = 8};

    play(STEP_BOOT);
    plain(CMD_QUERY_FW, 0, 0, 0);
    plain(CMD_QUERY_DEV_CAP, 0, 0, 0);
    plain(CMD_QUERY_ADAPTER, 0, 0, 0);
    plain(CMD_QUERY_PORT, 0, PORT_NUMBER, 0);
    plain(CMD_MOD_STAT_CFG, 2, 0, 0);
    driver_command(CMD_MAD_IFC, 0, PORT_NUMBER, INBOX, mad, sizeof(mad));
    mad[3] = 1;     /* Get */
    mad[17] = 0x11; /* NodeInfo */
    driver_command(CMD_MAD_IFC, 0, PORT_NUMBER, INBOX, mad, sizeof(mad));
    store_be16(settings + 0x16, WIRE_ROCE_UDP_PORT);
    driver_command(CMD_CONFIG_DEV, 0, 0, INBOX, settings, sizeof(settings));
    driver_command(CMD_SET_NODE, 0, 0, INBOX, mad + 64, 8);
    plain(CMD_DUMP_ETH_STATS, 0, PORT_NUMBER, 0);
    plain(CMD_QUERY_IF_STAT, 0, 0, 0);
    plain(CMD_DIAG_RPRT, 2, 0, 0);
}

/* The commands and fields that iPXE and older drivers use. */
static void old_driver(void)
{
    uint8_t mtts[24] = {0}, rule[28] = {[5] = 7, [11] = 128, [20] = 0x80, [24] = 0x80};
    uint8_t profile[PROFILE_SIZE];

    play(STEP_BOOT);
    memcpy(profile, guest.card->firmware.profile, sizeof(profile));
    profile[0xd8] = 0; /* A0 steering */
    plain(CMD_CLOSE_HCA, 0, 0, 0);
    driver_command(CMD_INIT_HCA, 0, 0, INBOX, profile, sizeof(profile));
    play(STEP_OPEN);
    store_be64(mtts, DATA / PAGE * MTT_SIZE);
    store_be64(mtts + 16, DATA | 1);
    driver_command(CMD_WRITE_MTT, 0, 1, INBOX, mtts, sizeof(mtts));
    driver_create_qp(ETHERNET);
    for (unsigned at = 1; at < sizeof(rule); at += at == 1 ? 20 : 4)
        store_be24(rule + at, FIRST_QPN + ETHERNET);
    driver_command(CMD_SET_PORT, 1, 0x101, INBOX, rule, sizeof(rule));
    for (int i = 0; i < 3; i++) {
        driver_receive(ETHERNET);
        put(0, 1);
        put(60, 2);
        put_bytes(i == 0 ? our_mac : i == 1 ? their_mac : group_mac, WIRE_MAC_SIZE);
        play(STEP_FRAME);
    }
    EXPECT(driver_successes(CQ) == 3);
}

static void late_commands(void)
{
    play(STEP_BOOT);
    play(STEP_OPEN);
    play(STEP_STRICT);
    for (int i = 0; i <= MAX_COMMANDS; i++)
        plain(CMD_NOP, WITH_EVENT, 0, 0);
    EXPECT(guest.card->hcr.count == MAX_COMMANDS + 1);
    PLAY(STEP_TIME, 30);
    EXPECT(guest.card->hcr.count == 0);
    driver_write_register(VFIO_PCI_BAR0_REGION_INDEX, REGISTER_CLEAR_INTERRUPT + 4,
                          1 << INTERRUPT_PIN_BIT);
    driver_write_register(VFIO_PCI_BAR2_REGION_INDEX, UAR_SIZE + DOORBELL_EQ, 1U << 31 | 2);
}

static void objects(void)
{
    play(STEP_BOOT);
    driver_open();
    driver_create_qp(RC_SRQ);
    plain(CMD_ARM_SRQ, WITH_EVENT, SRQ, 2);
    exchange(RC_SRQ);
    EXPECT(driver_successes(CQ) == 2);
    plain(CMD_HW2SW_SRQ, 0, SRQ, 0);
    plain(CMD_HW2SW_CQ, 0, CQ, 0);
    plain(CMD_HW2SW_EQ, 0, EQ, 0);
}

static void states(void)
{
    uint8_t mailbox[QP_MAILBOX_SIZE];
    uint32_t number = FIRST_QPN + UC;

    play(STEP_BOOT);
    play(STEP_OPEN);
    driver_create_qp(UC);
    plain(CMD_QUERY_QP, 0, number, 0);
    memcpy(mailbox, guest.ram + OUTBOX, sizeof(mailbox));
    store_be32(mailbox, 0xfbfe);
    driver_command(CMD_RTS2RTS_QP, 0, number, INBOX, mailbox, sizeof(mailbox));
    plain(CMD_RTS2SQD_QP, 0, number | 1U << 31, 0);
    driver_command(CMD_SQD2SQD_QP, 0, number, INBOX, mailbox, sizeof(mailbox));
    exchange(UC);
    plain(CMD_SQD2RTS_QP, 0, number, INBOX);
    EXPECT(driver_successes(SMALL_CQ) == 2);
    plain(CMD_2ERR_QP, 0, number, 0);
    plain(CMD_2RST_QP, 0, number, 0);
}

static void changes(void)
{
    uint8_t cq[32] = {[12] = 4};

    store_be32(cq + 28, RAM_SIZE / PAGE * MTT_SIZE); /* the stub, where twice as much is too much */
    play(STEP_BOOT);
    play(STEP_OPEN);
    driver_create_qp(RC_SRQ);
    driver_command(CMD_MODIFY_CQ, 0, CQ, INBOX, cq, sizeof(cq));
    driver_command(CMD_MODIFY_CQ, 1, CQ, INBOX, cq, sizeof(cq));
    plain(CMD_HW2SW_MPT, 0, PAGED_MPT, 0);
    driver_write_memory(ICM + guest.card->mpts.base + PAGED_MPT * MPT_SIZE, 0, 1);
    plain(CMD_SYNC_TPT, 0, 0, 0);
    exchange(RC_SRQ);
    EXPECT(guest.card->chassis.shard->hca.counters->received_messages -
               guest.card->statistics.at_start.received_messages ==
           1);
}

static void filters(void)
{
    uint8_t vlans[VLAN_FILTER_SIZE] = {[VLAN_FILTER_SIZE - 1] = 1 << 5};

    play(STEP_BOOT);
    play(STEP_OPEN);
    driver_create_qp(ETHERNET);
    driver_create_qp(RSS);
    plain(CMD_READ_MCG, 1, 0, 0);
    plain(CMD_SET_MCAST_FLTR, 0, PORT_NUMBER, 0x01005e000009);
    plain(CMD_SET_MCAST_FLTR, 2, PORT_NUMBER, 0);
    driver_command(CMD_SET_VLAN_FLTR, 0, PORT_NUMBER, INBOX, vlans, sizeof(vlans));
    for (int i = 0; i < 2; i++) {
        driver_receive(ETHERNET);
        put(0, 1);
        put(60, 2);
        put_bytes(i ? our_mac : group_mac, WIRE_MAC_SIZE);
        put_bytes(their_mac, WIRE_MAC_SIZE);
        put(0x81000005, 4);
        put(0x080045000028, 6);
        play(STEP_FRAME);
    }
    EXPECT(driver_successes(CQ) == 2);
}

/* The end of each table, from where one step leads past it. */
static void last_numbers(void)
{
    const struct card *card = guest.card;
    uint8_t eq[4] = {[2] = 9}, window[12] = {0};

    play(STEP_BOOT);
    plain(CMD_SW2HW_CQ, 0, card->cqs.count - 1, INBOX);
    plain(CMD_SW2HW_SRQ, 0, card->srqs.count - 1, INBOX);
    driver_command(CMD_SW2HW_EQ, 0, card->eqs.count - 1, INBOX, eq, sizeof(eq));
    store_be32(window + 8, card->chassis.shard->hca.keys.count - 1);
    driver_command(CMD_SW2HW_MPT, 0, card->chassis.shard->hca.keys.count - 1, INBOX, window,
                   sizeof(window));
    plain(CMD_QUERY_MPT, 0, card->chassis.shard->hca.keys.count - 1, 0);
    plain(CMD_READ_MCG, 0, card->steering.count - 1, 0);
    plain(CMD_QUERY_IF_STAT, 0, COUNTER_SETS - 1, 0);
}

void target_make_seeds(void)
{
    seed("up-and-down", up_and_down);
    seed("identity", identity);
    seed("old-driver", old_driver);
    seed("late-commands", late_commands);
    seed("objects", objects);
    seed("states", states);
    seed("changes", changes);
    seed("filters", filters);
    seed("last-numbers", last_numbers);
}
