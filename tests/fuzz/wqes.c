/* Send and receive WQEs, doorbells and frames, on a card with a QP of each kind. */
#include "guest.h"

#include "card/mlx4/cq.h"
#include "card/mlx4/qp.h"

#include <linux/vfio.h>
#include <netinet/in.h>

enum { CHECKSUMS = WQE_SOLICITED | WQE_IP_CHECKSUM | WQE_TRANSPORT_CHECKSUM };

#define ALL_RIGHTS 0xf0000000U
#define INLINE     0x80000000U

const unsigned target_kinds = STEP_COMMAND;

void target_prepare(void)
{
    guest_prepare(NULL);
}

void target_start(void)
{
    guest_start();
    driver_bring_up();
}

void target_step(unsigned kind, struct input *input)
{
    guest_step(kind, input);
}

void target_finish(void)
{
    guest_finish();
}

static void put_remote(unsigned mpt, uint64_t address)
{
    put(address, 8);
    put(mpt << 8, 4);
    put(0, 4);
}

static void play_one_sided(unsigned qp, uint8_t opcode, unsigned mpt, uint32_t length)
{
    bool is_atomic = opcode == WQE_COMPARE_SWAP || opcode == WQE_FETCH_ADD;

    driver_begin_wqe(qp, opcode, (2 + is_atomic) * SEGMENT_SIZE, 0, 0);
    put_remote(mpt, DATA);
    if (is_atomic) {
        put(1, 8);
        put(0, 8);
    }
    driver_put_pointer(PHYSICAL_MPT, DATA + 16 * PAGE, length);
    play(STEP_SEND);
}

static void sends(void)
{
    driver_receive(RC_B);
    driver_write_register(VFIO_PCI_BAR2_REGION_INDEX, UAR * UAR_SIZE + DOORBELL_CQ, 2 << 24 | CQ);
    driver_write_register(VFIO_PCI_BAR2_REGION_INDEX, UAR * UAR_SIZE + DOORBELL_CQ + 4, 0);
    driver_send(RC_A, 5000);
    driver_write_register(VFIO_PCI_BAR0_REGION_INDEX, REGISTER_CLEAR_INTERRUPT + 4,
                          1 << INTERRUPT_PIN_BIT);
    driver_write_register(VFIO_PCI_BAR2_REGION_INDEX, UAR_SIZE + DOORBELL_EQ, 1U << 31 | 1);
    driver_begin_wqe(RC_SRQ, WQE_SEND_IMMEDIATE, 64, WQE_SOLICITED, 7);
    put(INLINE | 44, 4);
    put_bytes((uint8_t[44]){1}, 44);
    put(INLINE | 5, 4);
    play(STEP_SEND);
    driver_receive(RC_SRQ);
    PLAY(STEP_TIME, 20);
    PLAY(STEP_TIME, 20);
    driver_receive(UC);
    driver_send(UC, 2000);
    EXPECT(driver_successes(CQ) == 4 && driver_successes(SMALL_CQ) == 2);
    driver_write_memory(RECORDS + 8 * (QPS + SMALL_CQ), 2, 4);
    PLAY(STEP_UPSET, 0, RC_B);
    driver_receive(RC_B);
}

static void one_sided(void)
{
    driver_receive(RC_B);
    play_one_sided(RC_A, WQE_WRITE_IMMEDIATE, PAGED_MPT, 9000);
    play_one_sided(RC_A, WQE_READ, PAGED_MPT, 9000);
    play_one_sided(RC_A, WQE_COMPARE_SWAP, PHYSICAL_MPT, 8);
    play_one_sided(RC_A, WQE_FETCH_ADD, PAGED_MPT, 8);
    EXPECT(driver_successes(CQ) == 5);
}

static void keys(void)
{
    driver_write_memory(DATA + 20 * PAGE, DATA | 1, MTT_SIZE);
    driver_begin_wqe(RC_B, WQE_FAST_REGISTER, 48, 0, 0);
    put(ALL_RIGHTS, 4);
    put(FAST_MPT << 8, 4);
    put(DATA + 20 * PAGE, 8);
    put(DATA, 8);
    put(PAGE, 8);
    put(LOG_PAGE_SIZE, 8);
    play(STEP_SEND);
    play_one_sided(RC_A, WQE_WRITE, FAST_MPT, 100);
    driver_begin_wqe(RC_B, WQE_BIND, 32, 0, 0);
    put(ALL_RIGHTS, 4);
    put(0, 4);
    put(WINDOW_MPT << 8, 4);
    put(PAGED_MPT << 8, 4);
    put(DATA, 8);
    put(PAGE, 8);
    play(STEP_SEND);
    play_one_sided(RC_A, WQE_READ, WINDOW_MPT, 100);
    driver_receive(RC_B);
    driver_begin_wqe(RC_A, WQE_SEND_INVALIDATE, 0, 0, WINDOW_MPT << 8);
    play(STEP_SEND);
    driver_begin_wqe(RC_B, WQE_INVALIDATE, 32, 0, 0);
    put_remote(FAST_MPT, 0);
    play(STEP_SEND);
    EXPECT(driver_successes(CQ) == 7);
}

static void play_datagram(const struct wire_gid *gid, const uint8_t *mac, uint32_t qpn)
{
    driver_receive(UD);
    driver_begin_wqe(UD, WQE_SEND, 64, 0, 0);
    put((uint64_t)PORT_NUMBER << 56, 8);
    put(64ULL << 32, 8); /* the hop limit */
    put_bytes(gid, sizeof(*gid));
    put((uint64_t)qpn << 32, 8);
    put(0, 2);
    put_bytes(mac, WIRE_MAC_SIZE);
    driver_put_pointer(PAGED_MPT, DATA, 300);
    play(STEP_SEND);
}

static size_t roce_frame(const struct wire_packet *packet, uint8_t *frame)
{
    static uint8_t payload[8];
    struct wire_path path = {.local = their_gid, .remote = our_gid, .protocol = WIRE_ROCE_V2};

    memcpy(path.local_mac, their_mac, WIRE_MAC_SIZE);
    memcpy(path.remote_mac, our_mac, WIRE_MAC_SIZE);
    return wire_frame_encode(&path, 0xc000, packet, &(struct iovec){payload, packet->length}, 1,
                             frame);
}

static void play_frame(const uint8_t *frame, size_t size)
{
    put(true, 1);
    put(0, 2);
    put_bytes(frame, size);
    play(STEP_FRAME);
}

/* Sends the bytes from memory, since inline data would have to be split. */
static void play_raw(unsigned qp, uint8_t flags, const uint8_t *frame, size_t size)
{
    put(DATA + 24 * PAGE, 3);
    put_bytes(frame, size);
    play(STEP_MEMORY);
    driver_begin_wqe(qp, WQE_SEND, SEGMENT_SIZE, flags, 0);
    driver_put_pointer(PAGED_MPT, DATA + 24 * PAGE, size);
    play(STEP_SEND);
}

static void datagrams(void)
{
    uint8_t frame[WIRE_MAX_ROCE_FRAME_SIZE];
    struct wire_packet mad = {.opcode = WIRE_UD | WIRE_SEND_ONLY,
                              .pkey = WIRE_DEFAULT_PKEY,
                              .dest_qpn = WIRE_GSI_QPN,
                              .qkey = WIRE_GSI_QKEY,
                              .length = 8};

    play_datagram(&our_gid, our_mac, FIRST_QPN + UD);
    play_datagram(&group_gid, group_mac, WIRE_MULTICAST_QPN);
    driver_receive(GSI);
    play_raw(GSI, 0, frame, roce_frame(&mad, frame));
    EXPECT(driver_successes(CQ) == 6);
}

static void wire(void)
{
    uint8_t frame[WIRE_MAX_ROCE_FRAME_SIZE];
    struct wire_packet packet = {.opcode = WIRE_ACK,
                                 .pkey = WIRE_DEFAULT_PKEY,
                                 .dest_qpn = FIRST_QPN + RC_WIRE,
                                 .rkey = PAGED_MPT << 8,
                                 .address = DATA,
                                 .dma_length = 20 * PAGE};

    driver_send(RC_WIRE, 100);
    play_frame(frame, roce_frame(&packet, frame));
    packet.opcode = WIRE_READ_REQUEST;
    play_frame(frame, roce_frame(&packet, frame));
    driver_begin_wqe(ETHERNET, WQE_NOP, 0, 0, 0);
    play(STEP_SEND);
    play(STEP_CABLE);
    play(STEP_CABLE);
    EXPECT(driver_successes(CQ) == 2 && guest.frames_out == 1 + 80);
}

/* Nothing is acknowledged, so the fourth WQE finds no room. */
static void overrun(void)
{
    for (int i = 0; i < 4; i++) {
        driver_begin_wqe(RC_WIRE, WQE_SEND, HCA_MAX_SGES * SEGMENT_SIZE, 0, 0);
        driver_put_pointer(PHYSICAL_MPT, DATA, 8);
        play(STEP_SEND);
    }
    EXPECT(hca_qp_state(&qp_find(guest.card, FIRST_QPN + RC_WIRE)->engine.hca) == HCA_ERR);
}

/* Ethernet, IP and 20 bytes of TCP or UDP. Returns the size. */
static size_t ip_frame(bool is_ipv4, uint8_t protocol, uint8_t frame[80])
{
    uint8_t *ip = frame + WIRE_ETHERNET_SIZE;

    memset(frame, 0, 80);
    memcpy(frame, our_mac, WIRE_MAC_SIZE);
    memcpy(frame + WIRE_MAC_SIZE, their_mac, WIRE_MAC_SIZE);
    store_be16(ip - 2, is_ipv4 ? WIRE_ETHERTYPE_IPV4 : WIRE_ETHERTYPE_IPV6);
    ip[0] = is_ipv4 ? 0x45 : 0x60;
    ip[is_ipv4 ? 3 : 5] = is_ipv4 ? 40 : 20;
    ip[is_ipv4 ? 9 : 6] = protocol;
    return WIRE_ETHERNET_SIZE + (is_ipv4 ? WIRE_IPV4_SIZE : WIRE_GRH_SIZE) + 20;
}

static void ethernet(bool is_ipv4)
{
    uint8_t frame[80];
    size_t size = ip_frame(is_ipv4, IPPROTO_UDP, frame), headers = ALIGN_UP(4 + size, SEGMENT_SIZE);

    play_raw(ETHERNET, CHECKSUMS, frame, size);
    driver_receive(ETHERNET);
    play_frame(frame, size);
    ip_frame(is_ipv4, IPPROTO_TCP, frame);
    driver_receive(ETHERNET);
    play_frame(frame, size);
    driver_begin_wqe(ETHERNET, WQE_LARGE_SEND, headers + SEGMENT_SIZE, CHECKSUMS, 0);
    put(1000, 2);
    put(size, 2);
    put_bytes(frame, headers - 4);
    driver_put_pointer(PAGED_MPT, DATA, 2500);
    play(STEP_SEND);
    play(STEP_CABLE);
    EXPECT(driver_successes(CQ) == 4 && guest.frames_out == 4);
}

static void ipv4(void)
{
    ethernet(true);
}

static void ipv6(void)
{
    ethernet(false);
}

void target_make_seeds(void)
{
    seed("sends", sends);
    seed("one-sided", one_sided);
    seed("keys", keys);
    seed("datagrams", datagrams);
    seed("wire", wire);
    seed("overrun", overrun);
    seed("ipv4", ipv4);
    seed("ipv6", ipv6);
}
