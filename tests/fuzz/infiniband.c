/* WQEs, commands and packets for a card that is alone on an InfiniBand fabric. */
#include "guest.h"

#include "card/mlx4/infiniband.h"
#include "wire/lrh.h"
#include "wire/sa.h"
#include "wire/smp.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

enum { SWITCH_LID = 1, OUR_LID = 2, ON_LANE_15 = 1 << 17, PACKET = DATA + 16 * PAGE };

const unsigned target_kinds = GUEST_STEPS;

static char fabric[PATH_MAX];

static int remove_file(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static void remove_fabric(void)
{
    nftw(fabric, remove_file, 4, FTW_DEPTH | FTW_PHYS);
}

void target_prepare(void)
{
    snprintf(fabric, sizeof(fabric), "%s/softhca-fuzz-XXXXXX", getenv("TMPDIR") ?: "/tmp");
    REQUIRE(mkdtemp(fabric));
    atexit(remove_fabric);
    guest_choose_subnet(fabric);
    guest_prepare(NULL);
}

/* The subnet's news and its agents' answers come through the card's own socket and ring. */
static void settle(void)
{
    for (int round = 0; round < 4; round++) {
        shard_serve(guest.card->chassis.shard);
        guest_run_card();
    }
}

void target_start(void)
{
    const struct residence *residence = &guest.card->chassis.shard->adapter->fabric.residence;

    guest_start();
    residence_lock(residence);
    subnet_start(residence->subnet, false);
    residence_announce(residence);
    driver_bring_up();
    settle();
    REQUIRE(guest.card->chassis.port.is_up &&
            port_record(&guest.card->chassis.port)->lid == OUR_LID);
}

/* The block has no byte to spare, so a read past its end is caught. */
static void receive_packet(struct input *input)
{
    size_t size = input->size;
    uint8_t *bytes = take_block(input, size);
    struct wire_packet packet;
    struct wire_path path;

    if (wire_infiniband_decode(bytes, size, &path, &packet) == 0) {
        REQUIRE(packet.payload >= bytes && packet.payload + packet.length <= bytes + size);
        path = wire_path_reverse(&path);
        infiniband_receive(&guest.card->chassis, &packet, &path);
    }
    free(bytes);
}

void target_step(unsigned kind, struct input *input)
{
    if (kind == STEP_FRAME)
        receive_packet(input);
    else if (kind != STEP_CABLE)
        guest_step(kind, input);
    settle();
}

void target_finish(void)
{
    guest_finish();
    settle();
    REQUIRE(port_state(&guest.card->chassis.port) == PORT_DOWN);
}

/* Returns its size without the variant CRC. */
static size_t build(uint8_t *bytes, uint32_t qpn, uint16_t lid, bool has_grh, const uint8_t *mad)
{
    struct wire_path path = {.protocol = WIRE_INFINIBAND, .local = our_gid};
    struct wire_packet packet = {.opcode = WIRE_UD | WIRE_SEND_ONLY,
                                 .pkey = WIRE_DEFAULT_PKEY,
                                 .dest_qpn = qpn,
                                 .source_qpn = qpn,
                                 .qkey = qpn == WIRE_GSI_QPN ? WIRE_GSI_QKEY : 0,
                                 .length = WIRE_MAD_SIZE};

    path.remote =
        qpn == WIRE_MULTICAST_QPN ? group_gid : port_gid(&guest.card->chassis.port, 0).gid;
    path.remote_lid = lid;
    path.has_grh = has_grh;
    return wire_infiniband_encode(&path, &packet, &(struct iovec){(void *)mad, WIRE_MAD_SIZE}, 1,
                                  bytes) -
           WIRE_VCRC_SIZE;
}

static void send_built(unsigned qp, uint32_t qpn, uint16_t lid, const uint8_t *mad)
{
    uint8_t bytes[WIRE_MAX_INFINIBAND_SIZE];
    size_t size = build(bytes, qpn, lid, lid == OUR_LID, mad);

    driver_receive(qp);
    put(PACKET, 3);
    put_bytes(bytes, size);
    play(STEP_MEMORY);
    put(qp, 1);
    put(0, 1);
    put(WQE_SEND, 4);
    put(2, 4);
    put(WQE_SIGNALED | (qpn ? 0 : ON_LANE_15), 4);
    put(0, 4);
    driver_put_pointer(PHYSICAL_MPT, PACKET, size);
    play(STEP_SEND);
}

static void management(void)
{
    uint8_t mad[WIRE_MAD_SIZE] = {1, WIRE_SA_CLASS, 2, WIRE_MAD_GET, [17] = WIRE_CLASS_PORT_INFO};
    uint8_t smp[WIRE_MAD_SIZE] = {1, WIRE_SUBNET_CLASS, 1, WIRE_MAD_GET, [17] = WIRE_SMP_PORT};
    uint8_t port[8] = {[1] = 0x40, 0x40, [7] = PORT_IS_MANAGER};

    send_built(GSI, WIRE_GSI_QPN, SWITCH_LID, mad);
    send_built(GSI, WIRE_GSI_QPN, OUR_LID, mad);
    EXPECT(driver_successes(CQ) == 4);
    driver_command(CMD_CONF_SPECIAL_QP, 0, FIRST_QPN + RSS, 0, NULL, 0);
    send_built(RSS, 0, SWITCH_LID, smp);
    EXPECT(driver_successes(CQ) == 6);
    driver_command(CMD_MAD_IFC, 3, PORT_NUMBER, INBOX, smp, 24);
    smp[3] = WIRE_MAD_SET;
    smp[17] = WIRE_SMP_PKEYS;
    smp[64] = 0x80;
    driver_command(CMD_MAD_IFC, 0, PORT_NUMBER, INBOX, smp, 72);
    driver_command(CMD_SET_PORT, 0, PORT_NUMBER, INBOX, port, sizeof(port));
    driver_command(CMD_SET_NODE, 0, 0, INBOX, smp, 8);
    driver_command(CMD_QUERY_PORT, 0, PORT_NUMBER, 0, NULL, 0);
}

static void traffic(void)
{
    uint8_t bytes[WIRE_MAX_INFINIBAND_SIZE], data[WIRE_MAD_SIZE] = {0};

    driver_receive(RC_B);
    driver_send(RC_A, 3000);
    for (int is_group = 0; is_group < 2; is_group++) {
        uint8_t address[48] = {PORT_NUMBER, [5] = 0x80 * is_group};

        store_be16(address + ADDRESS_REMOTE_LID, is_group ? WIRE_FIRST_MLID : OUR_LID);
        memcpy(address + ADDRESS_REMOTE_GID, &group_gid, sizeof(group_gid));
        store_be24(address + ADDRESS_QPN, is_group ? WIRE_MULTICAST_QPN : FIRST_QPN + UD);
        driver_receive(UD);
        driver_begin_wqe(UD, WQE_SEND, sizeof(address) + SEGMENT_SIZE, 0, 0);
        put_bytes(address, sizeof(address));
        driver_put_pointer(PHYSICAL_MPT, DATA, 100);
        play(STEP_SEND);
    }
    driver_receive(UD);
    put_bytes(bytes, build(bytes, FIRST_QPN + UD, OUR_LID, true, data));
    play(STEP_FRAME);
    EXPECT(driver_successes(CQ) == 7);
}

void target_make_seeds(void)
{
    seed("management", management);
    seed("traffic", traffic);
}
