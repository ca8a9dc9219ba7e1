/* A driver that makes no mistake: the fuzzer makes them for it. */
#include "guest.h"

#include "card/mlx4/cq.h"
#include "card/mlx4/qp.h"

#include <linux/pci_regs.h>
#include <linux/vfio.h>

enum { PD = 7, ICM_SRQS = 0x8000, ICM_CQS = 0x8400, ICM_EQS = 0x8800, ICM_MTTS = 0x9000 };
enum { ICM_MPTS = 0xa000 - (MPT_SIZE << LOG_RESERVED_MPTS), FAST_MTTS = 0x400 };

const uint8_t our_mac[WIRE_MAC_SIZE] = {2, 0, 0, 0, 0, 1};
const uint8_t their_mac[WIRE_MAC_SIZE] = {2, 0, 0, 0, 0, 2};
const uint8_t group_mac[WIRE_MAC_SIZE] = {1, 0, 0x5e, 0, 0, 9};
const struct wire_gid our_gid = {{[10] = 0xff, 0xff, 192, 0, 2, 1}};
const struct wire_gid their_gid = {{[10] = 0xff, 0xff, 192, 0, 2, 2}};
const struct wire_gid group_gid = {{[10] = 0xff, 0xff, 239, 0, 0, 9}};

/* Entry N of the MTT is page N of memory. */
static uint32_t mtt_of(uint32_t address)
{
    return address / PAGE * MTT_SIZE;
}

void driver_command(enum opcode opcode, uint8_t variant, uint32_t modifier, uint64_t parameter,
                    const uint8_t *mailbox, size_t size)
{
    put(opcode, 2);
    put(variant, 1);
    put(modifier, 4);
    put(parameter, 8);
    put(OUTBOX, 4);
    if (size)
        put_bytes(mailbox, size);
    play(STEP_COMMAND);
    EXPECT(guest.status == STATUS_OK);
}

void driver_write_register(uint8_t region, uint32_t offset, uint32_t value)
{
    put(region, 1);
    put(offset, 3);
    put(value, 4);
    play(STEP_REGISTER);
}

void driver_write_memory(uint32_t address, uint64_t value, unsigned size)
{
    put(address, 3);
    put(value, size);
    play(STEP_MEMORY);
}

static void give_pages(enum opcode opcode, uint32_t address, unsigned log_pages)
{
    uint8_t chunk[16] = {0};

    store_be64(chunk + 8, address | log_pages);
    driver_command(opcode, 0, 1, INBOX, chunk, sizeof(chunk));
}

void driver_boot(void)
{
    uint8_t profile[0x130] = {2,          [0x97] = 4,    [0xd3] = 7, [0xd7] = 3,  [0xd8] = 8,
                              [0xdb] = 4, [0xf8] = 0x80, [0xfb] = 9, [0x12a] = 11};

    PLAY(STEP_REGISTER, VFIO_PCI_CONFIG_REGION_INDEX, 0, 0, PCI_COMMAND,
         PCI_COMMAND_MEMORY | PCI_COMMAND_MASTER);
    give_pages(CMD_MAP_FA, 0, 6);
    driver_command(CMD_RUN_FW, 0, 0, 0, NULL, 0);
    driver_command(CMD_SET_ICM_SIZE, 0, 0, 16 * PAGE, NULL, 0);
    give_pages(CMD_MAP_ICM_AUX, 0, 0);
    give_pages(CMD_MAP_ICM, ICM, 4);
    put(ICM + ICM_MTTS, 3);
    for (uint32_t address = 0; address <= ROM; address += PAGE)
        put(address | 1, MTT_SIZE);
    play(STEP_MEMORY);
    store_be64(profile + 0x30, 7);
    store_be64(profile + 0x48, ICM_SRQS | 4);
    store_be64(profile + 0x50, ICM_CQS | 4);
    store_be64(profile + 0x80, ICM_EQS | 4);
    store_be64(profile + 0xf0, ICM_MPTS);
    store_be64(profile + 0x100, ICM_MTTS);
    driver_command(CMD_INIT_HCA, 0, 0, INBOX, profile, sizeof(profile));
}

static void create_mpt(unsigned index)
{
    enum { REGION = 0xfd00, PHYSICAL = 0x200, FREE = 0x30000000, TYPE_2 = 0x80, FAST = 3 << 27 };
    enum { INVALIDATION = 3 << 24 };
    static const uint32_t flags[] = {REGION | PHYSICAL, REGION, REGION | FREE, FREE};
    uint8_t entry[MPT_SIZE] = {[7] = index == WINDOW_MPT ? TYPE_2 : 0};

    store_be32(entry, flags[index - PHYSICAL_MPT]);
    store_be32(entry + 8, index);
    store_be32(entry + 12, INVALIDATION | PD | (index == FAST_MPT ? FAST : 0));
    store_be64(entry + 16, index == PHYSICAL_MPT ? 0 : DATA);
    store_be64(entry + 24, index == PHYSICAL_MPT ? UINT64_MAX : ROM + PAGE - DATA);
    store_be64(entry + 44, index == FAST_MPT ? FAST_MTTS : mtt_of(DATA));
    store_be32(entry + 52, 8);
    store_be32(entry + 56, LOG_PAGE_SIZE);
    driver_command(CMD_SW2HW_MPT, 0, index, INBOX, entry, sizeof(entry));
}

static void create_rings(void)
{
    uint8_t eq[EQ_CONTEXT_SIZE] = {[2] = 9, [12] = 4},
            cq[CQ_CONTEXT_SIZE] = {[15] = UAR, [23] = EQ};
    uint8_t srq[SRQ_CONTEXT_SIZE] = {LOG_RECEIVES, [4] = 2, [27] = PD};

    store_be32(eq + 28, mtt_of(EQ_BUFFER));
    driver_command(CMD_SW2HW_EQ, 0, EQ, INBOX, eq, sizeof(eq));
    driver_command(CMD_MAP_EQ, 0, EQ, UINT64_MAX, NULL, 0);
    for (unsigned number = CQ; number <= SMALL_CQ; number++) {
        cq[12] = number == CQ ? 6 : 2;
        store_be32(cq + 28, mtt_of(CQ_BUFFERS + (number - CQ) * PAGE));
        store_be64(cq + 56, RECORDS + 8 * (QPS + number));
        driver_command(CMD_SW2HW_CQ, 0, number, INBOX, cq, sizeof(cq));
    }
    store_be32(srq + 20, mtt_of(SRQ_BUFFER));
    store_be64(srq + 40, RECORDS + 8 * RC_SRQ);
    driver_command(CMD_SW2HW_SRQ, 0, SRQ, INBOX, srq, sizeof(srq));
}

/* GID 0 is for RoCE v2, and GID 1 for v1. */
static void fill_ethernet_tables(void)
{
    uint8_t macs[8] = {0x80}, vlans[4] = {0x80, 0, 0, 5}, gids[64] = {[27] = WIRE_ROCE_V2};
    uint8_t general[8] = {[3] = 1};

    memcpy(macs + 2, our_mac, WIRE_MAC_SIZE);
    memcpy(gids, &our_gid, sizeof(our_gid));
    memcpy(gids + 32, &our_gid, sizeof(our_gid));
    store_be16(general + 6, MAX_PORT_MTU);
    driver_command(CMD_SET_PORT, 1, 0x001, INBOX, general, sizeof(general));
    driver_command(CMD_SET_PORT, 1, 0x201, INBOX, macs, sizeof(macs));
    driver_command(CMD_SET_PORT, 1, 0x301, INBOX, vlans, sizeof(vlans));
    driver_command(CMD_SET_PORT, 1, 0xd01, INBOX, gids, sizeof(gids));
}

void driver_open(void)
{
    for (unsigned index = PHYSICAL_MPT; index <= WINDOW_MPT; index++)
        create_mpt(index);
    create_rings();
    if (!guest.card->chassis.port.subnet)
        fill_ethernet_tables();
    driver_command(CMD_INIT_PORT, 0, PORT_NUMBER, 0, NULL, 0);
    driver_command(CMD_CONF_SPECIAL_QP, 0, FIRST_QPN, 0, NULL, 0);
}

static void fill_path(uint8_t *context, unsigned qp)
{
    store_be24(context + 21, FIRST_QPN + (qp <= RC_B ? RC_A + RC_B - qp : qp));
    context[11] = qp == UC ? 0 : 0x80;
    context[24] = qp == UC ? 0x40 : 0; /* with a VLAN */
    store_be16(context + 30, port_record(&guest.card->chassis.port)->lid);
    context[32] = 14 << 3;
    context[33] = qp == UC;
    context[35] = 64;
    memcpy(context + 40, qp == RC_WIRE ? &their_gid : &our_gid, sizeof(our_gid));
    memcpy(context + 62, qp == RC_WIRE ? their_mac : our_mac, WIRE_MAC_SIZE);
}

static void fill_rss(uint8_t *context)
{
    uint8_t *rss = context + 60;

    context[2] = 0x20;
    store_be24(rss + 1, FIRST_QPN + ETHERNET);
    store_be24(rss + 5, FIRST_QPN + ETHERNET);
    rss[10] = 1;
    rss[11] = 0x3f;
    memset(rss + 12, 0x6d, 40);
    store_be24(rss + 53, FIRST_QPN + ETHERNET);
}

static void steer(const struct wire_gid *gid, bool is_ethernet, unsigned qp)
{
    uint8_t entry[36] = {[4] = is_ethernet << 6, [7] = 1};

    memcpy(entry + 16, gid, sizeof(*gid));
    store_be32(entry + 32, FIRST_QPN + qp);
    driver_command(CMD_MGID_HASH, 0, 0, INBOX, gid->bytes, sizeof(*gid));
    driver_command(CMD_WRITE_MCG, 0, guest.result, INBOX, entry, sizeof(entry));
}

void driver_create_qp(unsigned qp)
{
    static const uint8_t services[QPS] = {[GSI] = SERVICE_MLX,
                                          [UC] = SERVICE_UC,
                                          [UD] = SERVICE_UD,
                                          [ETHERNET] = SERVICE_MLX,
                                          [RSS] = SERVICE_MLX};
    uint8_t mailbox[QP_CONTEXT_AT + 208] = {0}, *context = mailbox + QP_CONTEXT_AT;
    uint8_t everybody[36] = {[7] = 1, [35] = FIRST_QPN + ETHERNET};
    struct wire_gid unicast = {{[5] = PORT_NUMBER, [7] = 2}};

    context[1] = services[qp];
    context[7] = PD;
    context[8] = (qp == UD ? 5 : 3) << 5 | 30;
    context[9] = LOG_RECEIVES << 3 | 2;
    context[10] = LOG_SENDS << 3 | 2;
    context[15] = UAR;
    store_be32(context + 112, 1 << 21 | 2 << 16 | 2 << 13 | 1 << 11);
    context[127] = context[159] = qp == UC ? SMALL_CQ : CQ;
    store_be32(context + 144, 1 << 21 | 0xe000);
    context[148] = 1;
    store_be64(context + 160, RECORDS + 8 * qp);
    store_be32(context + 168, qp == GSI ? WIRE_GSI_QKEY : 0);
    store_be32(context + 172, qp == RC_SRQ ? 1 << 24 | SRQ : 0);
    store_be32(context + 204, mtt_of(QP_BUFFERS + qp * PAGE));
    if (qp == RSS && !guest.card->chassis.port.subnet)
        fill_rss(context);
    else
        fill_path(context, qp);
    driver_command(CMD_RST2INIT_QP, 0, FIRST_QPN + qp, INBOX, mailbox, sizeof(mailbox));
    driver_command(CMD_INIT2RTR_QP, 0, FIRST_QPN + qp, INBOX, mailbox, sizeof(mailbox));
    driver_command(CMD_RTR2RTS_QP, 0, FIRST_QPN + qp, INBOX, mailbox, sizeof(mailbox));

    memcpy(unicast.bytes + 10, our_mac, WIRE_MAC_SIZE);
    if (qp == UD)
        steer(&group_gid, false, UD);
    else if (qp == RSS)
        steer(&unicast, true, RSS);
    else if (qp == ETHERNET)
        driver_command(CMD_WRITE_MCG, 1, 0, INBOX, everybody, sizeof(everybody));
}

void driver_bring_up(void)
{
    driver_boot();
    driver_open();
    for (unsigned qp = 0; qp < QPS; qp++)
        driver_create_qp(qp);
}

void driver_put_pointer(unsigned mpt, uint64_t address, uint32_t length)
{
    put(length, 4);
    put(mpt << 8, 4);
    put(address, 8);
}

void driver_receive(unsigned qp)
{
    enum { END_OF_LIST = 1 };

    put(qp, 1);
    if (qp == RC_SRQ) {
        put(1, 4); /* the next WQE */
        put(0, 4);
        put(0, 8);
    }
    driver_put_pointer(PHYSICAL_MPT, DATA, 100);
    driver_put_pointer(PAGED_MPT, DATA + PAGE - 50, 3 * PAGE);
    driver_put_pointer(END_OF_LIST, 0, 0);
    play(STEP_RECEIVE);
}

void driver_begin_wqe(unsigned qp, uint8_t opcode, unsigned segment_bytes, uint8_t flags,
                      uint32_t immediate)
{
    put(qp, 1);
    put(0, 1);
    put(opcode, 4);
    put(1 + ALIGN_UP(segment_bytes, SEGMENT_SIZE) / SEGMENT_SIZE, 4);
    put(WQE_SIGNALED | flags, 4);
    put(immediate, 4);
}

void driver_send(unsigned qp, uint32_t length)
{
    driver_begin_wqe(qp, WQE_SEND, SEGMENT_SIZE, 0, 0);
    driver_put_pointer(PAGED_MPT, DATA + 8 * PAGE - 9, length);
    play(STEP_SEND);
}

unsigned driver_successes(unsigned cq)
{
    const uint8_t *entry = guest.ram + CQ_BUFFERS + (cq - CQ) * PAGE;
    unsigned count = 0;

    for (; load_be24(entry + CQE_QPN + 1); entry += RING_ENTRY_SIZE)
        count += (entry[CQE_OPCODE] & 0x1f) != CQE_ERROR;
    return count;
}
