/*
 * A guest's frames and other members' packets, for the bridge of a card on a private fabric. The
 * other two members, a program and another card, are more shards of the card's adapter.
 */
#include "fuzz.h"

#include "adapter/bridge.h"
#include "link/ether/queue.h"
#include "wire/mad.h"
#include "wire/neighbour.h"

#include <ftw.h>
#include <limits.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>

enum { STEP_FRAME, STEP_PACKET, STEP_MESSAGE, STEP_GID, STEP_LEAVE, STEP_KINDS };
enum { GUEST, PROGRAM, OTHER_CARD, MEMBERS };

/* The addresses that a step can name. Those of the host depend on the machine. */
enum { GUEST_IPV4, GUEST_IPV6, HOST_IPV4, HOST_IPV6, GROUP, STRANGER, ADDRESSES };

/* In a packet's step, and in a message's. */
enum { FOR_PROGRAM = 1, AS_ROCE_V1 = 2, WITHOUT_PATH = 4 };

enum { FRAME_QPN = 2, ETHERTYPE_ARP = 0x0806, ID_RANDOM_BITS = 8 + FABRIC_BLOCK_BITS };

const unsigned target_kinds = STEP_KINDS;

static char fabric[PATH_MAX];
static struct port port = {.gid_count = 4};
static struct shard *shards[MEMBERS];
static struct link *bridge;
static struct wire_gid addresses[ADDRESSES] = {
    [GUEST_IPV4] = {{[10] = 0xff, 0xff, 198, 18, 0, 1}},
    [GUEST_IPV6] = {{0x20, 0x01, 0x0d, 0xb8, [15] = 1}},
    [GROUP] = {{[10] = 0xff, 0xff, 239, 0, 0, 9}},
    [STRANGER] = {{[10] = 0xff, 0xff, 198, 18, 0, 2}},
};

static struct {
    unsigned sender;
    unsigned arrivals[MEMBERS];
    uint16_t last_message; /* the kind that the guest got */
} run;

static void check_neighbour_answer(const struct wire_frame *frame, const uint8_t *bytes)
{
    struct wire_gid address = wire_gid_from_ipv4(bytes + frame->network + 14);

    if (frame->ethertype != ETHERTYPE_ARP) {
        REQUIRE(frame->protocol == IPPROTO_ICMPV6);
        memcpy(&address, bytes + frame->addresses, sizeof(address));
        REQUIRE(!wire_gid_is_ipv4(&address));
    }
    REQUIRE(run.sender == GUEST && device_with_gid(&address));
}

/* Only another card can give the guest anything but sound RoCE and answers for the host. */
static void guest_receives(struct adapter *adapter, const uint8_t *bytes, size_t size)
{
    struct wire_frame frame;
    struct wire_packet packet;
    struct wire_cm message;

    (void)adapter;
    run.arrivals[GUEST]++;
    REQUIRE(size >= WIRE_ETHERNET_SIZE && size <= ETHER_MAX_FRAME_SIZE);
    if (run.sender == OTHER_CARD)
        return;
    REQUIRE(wire_frame_parse(&frame, bytes, size) == 0);
    if (!wire_frame_roce_version(&frame, bytes)) {
        check_neighbour_answer(&frame, bytes);
        return;
    }
    REQUIRE(wire_frame_decode(&frame, bytes, &packet) == 0);
    if (wire_cm_decode(&message, packet.payload, packet.length) == 0)
        run.last_message = message.kind;
}

static void member_receives(void *from, const struct wire_packet *packet,
                            const struct link_envelope *envelope)
{
    const struct wire_path *path = envelope->path;
    bool is_program = ((struct link_peer *)from)->link->owner == &shards[PROGRAM]->owner;

    run.arrivals[is_program ? PROGRAM : OTHER_CARD]++;
    REQUIRE(run.sender == GUEST && packet && path && !packet->reference && !packet->burst_mtu);
    if (!is_program)
        return;
    REQUIRE(packet->length <= WIRE_MAX_MTU && packet->dest_qpn != FRAME_QPN);
    REQUIRE(!device_with_gid(&path->remote));
    if (wire_gid_is_multicast(&path->local))
        return;
    REQUIRE(device_with_gid(&path->local));
    REQUIRE(packet->dest_qpn != WIRE_GSI_QPN || packet->length == WIRE_MAD_SIZE);
}

static void settle(void)
{
    for (bool is_busy = true; is_busy;) {
        is_busy = false;
        for (int i = 0; i < MEMBERS; i++)
            shard_flush(shards[i]);
        for (int i = 0; i < MEMBERS; i++)
            is_busy |= shard_receive(shards[i]);
    }
    REQUIRE(bridge->ops->has_room(bridge, NULL, 0));
}

static void guest_sends(const uint8_t *bytes, size_t size)
{
    run.sender = GUEST;
    REQUIRE(bridge->ops->send_frame(bridge, bytes, size) == 0);
}

/* The block has no byte to spare, unlike the bridge's queue, so a read past its end is caught. */
static void send_frame(struct input *input)
{
    bool reseals = take(input, 1) & 1;
    size_t zeroes = take(input, 2), size = (input->size + zeroes) % ETHER_MAX_FRAME_SIZE;
    uint8_t *bytes = take_block(input, size), answer[WIRE_NEIGHBOUR_ANSWER_SIZE];
    struct wire_frame frame;
    struct wire_gid address;

    if (wire_frame_parse(&frame, bytes, size) == 0) {
        if (reseals)
            wire_frame_seal(&frame, bytes);
        if (!frame.has_vlan && wire_neighbour_question(&frame, bytes, size, &address))
            REQUIRE(wire_neighbour_answer(&frame, bytes, port.mac, answer) <= sizeof(answer));
    }
    guest_sends(bytes, size);
    free(bytes);
}

static void transmit(unsigned sender, unsigned flags, struct wire_path *path,
                     const struct wire_packet *packet)
{
    struct iovec payload = {(void *)packet->payload, packet->length};
    uint8_t frame[WIRE_MAX_ROCE_FRAME_SIZE];

    path->protocol = flags & AS_ROCE_V1 ? WIRE_ROCE_V1 : WIRE_ROCE_V2;
    if (sender == GUEST) {
        if (packet->length <= WIRE_MAX_MTU)
            guest_sends(frame, wire_frame_encode(path, 0xc000, packet, &payload, 1, frame));
        return;
    }

    struct shm_peer *card = shm_peer_of_member(&shards[sender]->shm, shards[GUEST]->member.number);
    struct wire_path arrival = wire_path_reverse(path);
    struct link_envelope envelope = {.path = flags & WITHOUT_PATH ? NULL : &arrival};

    run.sender = sender;
    REQUIRE(card && shm_send(card, packet, &envelope, &payload, 1) == 0);
}

static struct wire_path take_path(struct input *input)
{
    struct wire_path path = {.local = addresses[take(input, 1) % ADDRESSES]};

    path.remote = addresses[take(input, 1) % ADDRESSES];
    return path;
}

static void send_packet(struct input *input)
{
    static const uint8_t payload[2 * ETHER_MAX_FRAME_SIZE];
    unsigned sender = take(input, 1) % MEMBERS, flags = take(input, 1);
    struct wire_path path = take_path(input);
    uint32_t length = take(input, 2) % sizeof(payload);
    struct wire_packet packet;

    if (wire_decode_headers(&packet, input->bytes, input->size) < 0)
        return;
    packet.payload = payload;
    packet.length = length;
    if (flags & FOR_PROGRAM)
        packet.dest_qpn = shards[PROGRAM]->home_block * FABRIC_BLOCK_SIZE;
    transmit(sender, flags, &path, &packet);
}

static void send_message(struct input *input)
{
    unsigned sender = take(input, 1) % MEMBERS, flags = take(input, 1);
    struct wire_path path = take_path(input);
    uint8_t mad[WIRE_MAD_SIZE];
    struct wire_cm message;

    take_bytes(input, mad, sizeof(mad));
    if ((flags & FOR_PROGRAM) && wire_cm_decode(&message, mad, sizeof(mad)) == 0) {
        message.receiver_id = shards[PROGRAM]->home_block << ID_RANDOM_BITS | 1;
        wire_cm_encode(&message, mad);
    }
    transmit(sender, flags, &path,
             &(struct wire_packet){.opcode = WIRE_UD | WIRE_SEND_ONLY,
                                   .dest_qpn = WIRE_GSI_QPN,
                                   .payload = mad,
                                   .length = sizeof(mad)});
}

static void set_gid(struct input *input)
{
    struct port_gid *entry = &port.gids[take(input, 1) % port.gid_count];

    take_bytes(input, &entry->gid, sizeof(entry->gid));
}

static void lose_program(void)
{
    struct link_owner *owner = &shards[GUEST]->owner;

    run.sender = PROGRAM;
    owner->upcalls->member_left(owner, shards[PROGRAM]->member.number);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    return remove(path);
}

static void remove_fabric(void)
{
    nftw(fabric, remove_entry, 1, FTW_DEPTH | FTW_PHYS);
}

/* A card's adapter has no threads, so the members do only what this file tells them to. */
static void add_members(void)
{
    static const struct adapter_face face = {.receive_frame = guest_receives};
    static struct link_upcalls upcalls;
    struct adapter *adapter;

    REQUIRE(adapter_create(&(struct adapter_config){.face = &face,
                                                    .settings = process_settings(),
                                                    .ports = {&port},
                                                    .port_count = 1,
                                                    .is_card = true,
                                                    .joins_fabric = true},
                           &adapter) == 0);
    shards[GUEST] = adapter->shards[0];
    upcalls = *shards[GUEST]->owner.upcalls;
    upcalls.deliver = member_receives;
    for (unsigned i = GUEST + 1; i < MEMBERS; i++) {
        REQUIRE(adapter_add_shard(adapter, &shards[i]) == 0);
        shards[i]->owner.upcalls = &upcalls;
    }
}

static void join(unsigned index, const struct wire_gid *group)
{
    struct link *link = &shards[index]->shm.link;

    REQUIRE(link->ops->join(link, group) >= 0);
}

void target_prepare(void)
{
    for (const struct setting *setting = setting_table; setting->option; setting++)
        unsetenv(setting->variable);
    snprintf(fabric, sizeof(fabric), "%s/softhca-fuzz-XXXXXX", getenv("TMPDIR") ?: "/tmp");
    REQUIRE(mkdtemp(fabric) && setenv("SOFTHCA_FABRIC", fabric, 1) == 0);
    atexit(remove_fabric);
    add_members();
    REQUIRE(bridge_open(shards[GUEST], &bridge) == 0);
    shard_add_link(shards[GUEST], bridge);
    join(PROGRAM, &addresses[GROUP]);
    join(OTHER_CARD, &shm_all_cards);

    /* The second device's addresses are made up, so every machine has them. */
    addresses[HOST_IPV4] = process_devices(NULL)[1].port.gids[DEVICE_IPV4_GIDS].gid;
    addresses[HOST_IPV6] = process_devices(NULL)[1].port.gids[0].gid;

    for (unsigned i = 0; i < MEMBERS; i++)
        REQUIRE(shm_peer_of_member(&shards[GUEST]->shm, shards[i]->member.number));
    for (int round = 0; round < 8 * MEMBERS; round++)
        shard_serve(shards[round % MEMBERS]);
}

void target_start(void)
{
    memset(&run, 0, sizeof(run));
}

void target_step(unsigned kind, struct input *input)
{
    static void (*const actions[])(struct input *) = {[STEP_FRAME] = send_frame,
                                                      [STEP_PACKET] = send_packet,
                                                      [STEP_MESSAGE] = send_message,
                                                      [STEP_GID] = set_gid};

    if (kind == STEP_LEAVE)
        lose_program();
    else
        actions[kind](input);
    settle();
}

/* A connection is ended only once, and a GID that is gone leads to no card. */
void target_finish(void)
{
    struct wire_gid gid = port.gids[0].gid;

    lose_program();
    run.arrivals[GUEST] = 0;
    lose_program();
    REQUIRE(!run.arrivals[GUEST]);
    memset(port.gids, 0, sizeof(port.gids));
    settle();
    REQUIRE(wire_gid_is_multicast(&gid) || shm_card_at(&shards[PROGRAM]->shm, &gid) < 0);
}

static void play_frame(const uint8_t *frame, size_t size)
{
    put(true, 1);
    put(0, 2);
    put_bytes(frame, size);
    play(STEP_FRAME);
}

static void neighbours(void)
{
    uint8_t arp[42] = {[12] = 0x08, 0x06, 0, 1, 8, 0, 6, 4, 0, 1};
    uint8_t nd[78] = {[12] = 0x86, 0xdd, 0x60, [19] = 24, IPPROTO_ICMPV6, 255, [54] = 135};

    play_frame(arp, sizeof(arp));
    play_frame(nd, sizeof(nd));
    EXPECT(run.arrivals[OTHER_CARD] == 2 && !run.arrivals[GUEST]);
    memcpy(arp + 38, addresses[HOST_IPV4].bytes + 12, 4);
    memcpy(nd + 62, &addresses[HOST_IPV6], sizeof(struct wire_gid));
    play_frame(arp, sizeof(arp));
    play_frame(nd, sizeof(nd));
    EXPECT(run.arrivals[OTHER_CARD] == 2 && run.arrivals[GUEST] == 2);
    play_frame(arp, sizeof(arp) - 1);
    nd[19]--;
    play_frame(nd, sizeof(nd) - 1);
    EXPECT(run.arrivals[GUEST] == 2);
}

static void play_packet(unsigned sender, unsigned flags, unsigned from, unsigned to, uint32_t qpn)
{
    struct wire_packet packet = {.opcode = WIRE_UD | WIRE_SEND_ONLY, .dest_qpn = qpn};
    uint8_t headers[WIRE_MAX_HEADERS_SIZE];

    wire_encode(&packet, headers);
    put_bytes((uint8_t[]){sender, flags, from, to, 0, 100}, 6);
    put_bytes(headers, wire_headers_size(packet.opcode));
    play(STEP_PACKET);
}

static void packets(void)
{
    put(0, 1);
    put_bytes(&addresses[GUEST_IPV4], sizeof(struct wire_gid));
    play(STEP_GID);
    EXPECT(shm_card_at(&shards[PROGRAM]->shm, &addresses[GUEST_IPV4]) >= 0);
    play_packet(GUEST, FOR_PROGRAM, GUEST_IPV4, HOST_IPV4, 0);
    play_packet(GUEST, FOR_PROGRAM | AS_ROCE_V1, GUEST_IPV6, HOST_IPV6, 0);
    play_packet(GUEST, 0, GUEST_IPV4, GROUP, WIRE_MULTICAST_QPN);
    play_packet(PROGRAM, 0, HOST_IPV4, GUEST_IPV4, 0x40);
    play_packet(PROGRAM, 0, HOST_IPV4, GROUP, WIRE_MULTICAST_QPN);
    play_packet(OTHER_CARD, 0, STRANGER, GUEST_IPV4, FRAME_QPN);
    play_packet(GUEST, 0, GUEST_IPV4, STRANGER, 0x40);
    EXPECT(run.arrivals[PROGRAM] == 3 && run.arrivals[GUEST] == 3 && run.arrivals[OTHER_CARD] == 2);
}

static void play_message(unsigned sender, enum wire_cm_kind kind, unsigned flags)
{
    struct wire_cm message = {.kind = kind,
                              .sender_id = 7,
                              .receiver_id = 7,
                              .mtu = 3,
                              .sender_gid = addresses[GUEST_IPV4],
                              .receiver_gid = addresses[HOST_IPV4]};
    uint8_t mad[WIRE_MAD_SIZE];

    wire_cm_ip_encode(&(struct wire_cm_ip){message.sender_gid, message.receiver_gid, 9},
                      message.private_data);
    wire_cm_encode(&message, mad);
    put_bytes((uint8_t[]){sender, flags, sender == GUEST ? GUEST_IPV4 : HOST_IPV4,
                          sender == GUEST ? HOST_IPV4 : GUEST_IPV4},
              4);
    put_without_last_zeroes(mad, sizeof(mad));
    play(STEP_MESSAGE);
}

static void connections(void)
{
    play_message(GUEST, WIRE_CM_REQ, 0);
    EXPECT(run.last_message == WIRE_CM_REJ);
    play_message(PROGRAM, WIRE_CM_REQ, 0);
    play_message(GUEST, WIRE_CM_REP, FOR_PROGRAM);
    play_message(PROGRAM, WIRE_CM_RTU, 0);
    play(STEP_LEAVE);
    EXPECT(run.arrivals[PROGRAM] == 1 && run.last_message == WIRE_CM_DREQ);
}

void target_make_seeds(void)
{
    seed("neighbours", neighbours);
    seed("packets", packets);
    seed("connections", connections);
}
