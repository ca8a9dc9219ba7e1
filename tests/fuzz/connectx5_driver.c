/* The commands that take a ConnectX-5 from reset to a set of queues that work. */
#include "connectx5_guest.h"

#include "mlx5/opcodes.h"

#include <linux/pci_regs.h>
#include <linux/vfio.h>

/* Where contexts start in their commands. */
enum { CONTEXT = 0x80, QP = 0xc0, LONG = 0x100, WQ = LONG + 0x180, LIST = 0x880 };
enum { WITH_A_PAGE = LIST / 8 + 8, OUR_MAC = 0x0200 };

static struct field page_of(enum queue queue)
{
    return (struct field){LIST, 64, QUEUE_BUFFERS + queue * PAGE};
}

void driver_connect(void)
{
    PLAY(STEP_REGISTER, VFIO_PCI_CONFIG_REGION_INDEX, 0, 0, 0, PCI_COMMAND,
         PCI_COMMAND_MEMORY | PCI_COMMAND_MASTER);
    write_register(0x10, 0);
    write_register(0x14, COMMANDS);
}

static void open_card(void)
{
    enum { PAGES = 64 };

    driver_connect();
    DO(FW_ENABLE_HCA, 16, VARIANT(0));
    DO(FW_MANAGE_PAGES, 16 + 8 * PAGES, VARIANT(1), {0x60, 32, PAGES});
    DO(FW_INIT_HCA, 16, VARIANT(0));
    DO(FW_ALLOC_UAR, 16, VARIANT(0));
    DO(FW_ALLOC_PD, 16, VARIANT(0));
    DO(FW_ALLOC_XRCD, 16, VARIANT(0));
    DO(FW_ALLOC_TRANSPORT_DOMAIN, 16, VARIANT(0));
    DO(FW_MODIFY_NIC_VPORT_CONTEXT, 512, {0x7e, 1, 1}, {0x81f, 1, 1});
    DO(FW_SET_ROCE_ADDRESS, 48, {0xc0, 64, load_be64(our_gid + 8)}, {0x110, 16, OUR_MAC},
       {0x120, 32, load_be32(our_mac + 2)}, {0x158, 8, 2});
}

static void create_rings(void)
{
    enum { ALL_BUT_COMMANDS_AND_PORT = 0x1ff9fe };
    uint8_t owner = 1;

    for (uint32_t at = EQ_BUFFER + BLOCK - 1; at < QUEUE_BUFFERS; at += BLOCK)
        guest.ram[at] = at < CQ_BUFFERS ? owner : 0xf0 | owner;
    DO(FW_CREATE_EQ, WITH_A_PAGE, {CONTEXT + 0x63, 5, 6}, {CONTEXT + 0x68, 24, UAR},
       {0x2c0, 64, ALL_BUT_COMMANDS_AND_PORT}, {LIST, 64, EQ_BUFFER});
    for (unsigned cq = CQ; cq <= SMALL_CQ; cq++)
        DO(FW_CREATE_CQ, WITH_A_PAGE, {CONTEXT + 0x63, 5, cq == CQ ? LOG_CQ : LOG_SMALL_CQ},
           {CONTEXT + 0x68, 24, UAR}, {CONTEXT + 0xa0, 32, EQ},
           {CONTEXT + 0x1c0, 64, RECORDS + 8 * (QUEUES + cq)},
           {LIST, 64, CQ_BUFFERS + (cq - CQ) * PAGE});
}

static void create_keys(void)
{
    enum { ALL_RIGHTS = 0x1f, NO_QP = 0xffffff };

    DO(FW_CREATE_MKEY, LIST / 8, {CONTEXT + 0x11, 5, ALL_RIGHTS}, {CONTEXT + 0x20, 24, NO_QP},
       {CONTEXT + 0x60, 1, 1}, {CONTEXT + 0x68, 24, PD});
    for (unsigned mode = 1; mode <= 2; mode++)
        DO(FW_CREATE_MKEY, LIST / 8, {CONTEXT + 0x01, 1, 1}, {CONTEXT + 0x10, 1, 1},
           {CONTEXT + 0x16, 2, mode}, {CONTEXT + 0x20, 24, NO_QP}, {CONTEXT + 0x68, 24, PD},
           {CONTEXT + 0x1a0, 32, 4});
}

static void create_work_queue(uint16_t opcode, enum queue queue)
{
    DO(opcode, WITH_A_PAGE, {LONG + 0x48, 24, CQ}, {LONG + 0x100, 16, queue == SQ},
       {LONG + 0x168, 24, queue == SQ}, {WQ, 4, queue != SRQ}, {WQ + 0x48, 24, PD},
       {WQ + 0x68, 24, UAR}, {WQ + 0x80, 64, RECORDS + 8 * queue}, {WQ + 0x10c, 4, 6},
       {WQ + 0x11b, 5, LOG_QUEUE}, page_of(queue));
}

static void create_qp(enum queue queue)
{
    bool is_xrc = queue >= XRC_OUT;

    DO(FW_CREATE_QP, WITH_A_PAGE,
       {QP + 0x08, 8,
        is_xrc        ? 3
        : queue == UD ? 2
                      : 0},
       {QP + 0x28, 24, PD}, {QP + 0x49, 4, LOG_QUEUE}, {QP + 0x4d, 3, 2},
       {QP + 0x50, 1, queue == XRC_IN}, {QP + 0x51, 4, LOG_QUEUE}, {QP + 0x68, 24, UAR},
       {QP + 0x394, 1, 1}, {QP + 0x3e8, 24, CQ}, {QP + 0x4c8, 24, 1},
       {QP + 0x4e8, 24, queue == RC_SRQ ? SMALL_CQ : CQ}, {QP + 0x500, 64, RECORDS + 8 * queue},
       {QP + 0x565, 3, is_xrc ? 3 : queue == RC_SRQ}, {QP + 0x568, 24, queue_number(SRQ)},
       {QP + 0x638, 8, queue == RC_A}, page_of(queue));
}

void driver_start_qp(enum queue queue, enum queue peer)
{
    for (int opcode = FW_RST2INIT_QP; opcode <= FW_RTR2RTS_QP; opcode++)
        DO(opcode, 272, NUMBER(queue_number(queue)), {QP + 0x28, 24, PD}, {QP + 0x40, 3, 3},
           {QP + 0xa8, 24, queue_number(peer)}, {QP + 0x118, 8, 64},
           {QP + 0x180, 64, load_be64(our_gid + 8)}, {QP + 0x1e8, 8, 1}, {QP + 0x1f0, 16, OUR_MAC},
           {QP + 0x200, 32, load_be32(our_mac + 2)}, {QP + 0x490, 3, 7}, {QP + 0x540, 32, QKEY});
}

/* One table with one entry, which takes frames for our address to a TIR that hashes. */
static void create_interface(void)
{
    enum { TABLE = 0xa8, READY = 1, DESTINATION_MAC = 0x40 };

    DO(FW_CREATE_TIS, 192, {LONG + 0x128, 24, 1});
    create_work_queue(FW_CREATE_SQ, SQ);
    create_work_queue(FW_CREATE_RQ, RQ);
    DO(FW_MODIFY_SQ, 272, NUMBER(queue_number(SQ)), {LONG + 0x08, 4, READY});
    DO(FW_MODIFY_RQ, 272, NUMBER(queue_number(RQ)), {LONG + 0x08, 4, READY});
    DO(FW_CREATE_RQT, 276, {0x1b0, 16, 2}, {0x1d0, 16, 1}, {LIST, 32, queue_number(RQ)});
    DO(FW_CREATE_TIR, 272, {LONG + 0x20, 4, 1}, {LONG + 0x108, 24, 1}, {LONG + 0x120, 4, 2},
       {LONG + 0x126, 2, 3}, {LONG + 0x128, 24, 1}, {LONG + 0x140, 64, 0x6d5a56da255b0ec2},
       {LONG + 0x280, 32, 3});
    DO(FW_CREATE_FLOW_TABLE, 64, {0xd8, 8, 2});
    DO(FW_CREATE_FLOW_GROUP, 1024, {TABLE, 24, 1}, {0x120, 32, 3}, {0x1f8, 8, 1},
       {0x200 + DESTINATION_MAC, 48, UINT64_MAX});
    DO(FW_ALLOC_FLOW_COUNTER, 16, VARIANT(0));
    DO(FW_SET_FLOW_TABLE_ENTRY, 848, {TABLE, 24, 1}, {0x220, 32, 1}, {0x270, 16, 4 | 8},
       {0x2a8, 24, 1}, {0x1a40, 32, 1}, {0x288, 24, 1}, {0x400 + DESTINATION_MAC, 16, OUR_MAC},
       {0x410 + DESTINATION_MAC, 32, load_be32(our_mac + 2)}, {0x1a00, 32, 2 << 24 | 1});
    DO(FW_SET_FLOW_TABLE_ROOT, 64, {TABLE, 24, 1});
}

void driver_bring_up(void)
{
    static const enum queue peers[] = {RC_B, RC_A, UD, RC_SRQ, XRC_IN, XRC_OUT};

    open_card();
    create_rings();
    create_keys();
    create_work_queue(FW_CREATE_RMP, SRQ);
    DO(FW_CREATE_XRC_SRQ, WITH_A_PAGE, {CONTEXT + 0x04, 4, LOG_QUEUE}, {CONTEXT + 0x25, 3, 2},
       {CONTEXT + 0x28, 24, 1}, {CONTEXT + 0x48, 24, CQ}, {CONTEXT + 0xc8, 24, PD},
       {CONTEXT + 0x140, 64, RECORDS + 8 * XRC_SRQ}, page_of(XRC_SRQ));
    for (enum queue queue = 0; queue <= XRC_IN; queue++)
        create_qp(queue);
    for (enum queue queue = 0; queue <= XRC_IN; queue++)
        driver_start_qp(queue, peers[queue]);
    create_interface();
}
