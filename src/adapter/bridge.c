#include "adapter/bridge.h"

#include "adapter/cm/service.h"
#include "adapter/injection.h"
#include "link/ether/queue.h"
#include "wire/neighbour.h"

#include <stdlib.h>

enum {
    /* Between cards a frame is the payload of a datagram for this number, which no QP has. */
    FRAME_QPN = 2,
    STATIONS = 256,
    SOURCE_PORT = 0xc000,
};

struct bridge {
    struct link link;
    struct link_upcalls upcalls; /* the shard's, but for `deliver` */
    struct shard *shard;
    struct ether_queue out;

    /* The port's addresses as they stand in the roster, by GID index. */
    struct listing {
        struct wire_gid gid;
        int token;
    } listings[PORT_MAX_GIDS];

    /* Which card has a MAC. */
    struct station {
        uint8_t mac[WIRE_MAC_SIZE];
        uint16_t member; /* from 1 */
    } stations[STATIONS];
};

static struct bridge *bridge_of(struct link *link)
{
    return container_of(link, struct bridge, link);
}

static struct link *fabric_link(const struct bridge *bridge)
{
    return &bridge->shard->shm.link;
}

static struct station *station_for(struct bridge *bridge, const uint8_t *mac)
{
    return &bridge->stations[hash_bytes(mac, WIRE_MAC_SIZE) % STATIONS];
}

static void hand_to_card(struct bridge *bridge, const uint8_t *frame, size_t size)
{
    bridge->upcalls.deliver_frame(bridge->link.owner, frame, size);
}

static void take_frame(struct bridge *bridge, int member, const uint8_t *frame, size_t size)
{
    if (size < WIRE_ETHERNET_SIZE)
        return;

    struct station *station = station_for(bridge, frame + WIRE_MAC_SIZE);

    memcpy(station->mac, frame + WIRE_MAC_SIZE, WIRE_MAC_SIZE);
    station->member = member + 1;
    hand_to_card(bridge, frame, size);
}

static void take_packet(struct bridge *bridge, const struct wire_packet *packet,
                        const struct wire_path *arrival)
{
    struct wire_path path = wire_path_reverse(arrival);
    struct iovec payload = {(void *)packet->payload, packet->length};
    uint8_t frame[WIRE_MAX_ROCE_FRAME_SIZE];

    /* A process knows no MACs but its own. */
    if (wire_gid_is_multicast(&path.remote))
        wire_group_mac(&path.remote, path.remote_mac);
    else
        memcpy(path.remote_mac, bridge->shard->adapter->config.ports[0]->mac, WIRE_MAC_SIZE);
    hand_to_card(
        bridge, frame,
        wire_frame_encode(&path, SOURCE_PORT, packet, &payload, packet->length > 0, frame));
}

static void deliver(void *from, const struct wire_packet *packet,
                    const struct link_envelope *envelope)
{
    const struct link_peer *peer = from;
    struct bridge *bridge = container_of(peer->link->owner->upcalls, struct bridge, upcalls);
    struct shard *shard = bridge->shard;

    if (!packet || packet->reference || packet->burst_mtu ||
        (packet->dest_qpn != FRAME_QPN && packet->length > WIRE_MAX_MTU)) {
        shard->hca.counters->port_rcv_errors++;
    } else if (!envelope->path) {
        shard->hca.counters->no_receiver++;
    } else if (peer->member != shard->member.number &&
               (!shard->injection ||
                injection_admits(shard->injection, peer, envelope->path, packet))) {
        if (packet->dest_qpn == FRAME_QPN)
            take_frame(bridge, peer->member, packet->payload, packet->length);
        else
            take_packet(bridge, packet, envelope->path);
    }
}

/* These return false if the frame must wait for room. */

static bool send_packet(struct bridge *bridge, const struct wire_path *path,
                        const struct wire_packet *packet)
{
    struct link *link = fabric_link(bridge);
    struct iovec payload = {(void *)packet->payload, packet->length};

    if (wire_gid_is_multicast(&path->remote) && !link->ops->has_room(link, path, packet->length))
        return false;

    int error = link->ops->send(link, path, packet, &payload, 1);

    link->refusing = NULL;
    link->owner->counters->port_xmit_discards += error && error != -EAGAIN;
    return error != -EAGAIN;
}

static bool send_to_cards(struct bridge *bridge, const uint8_t *frame, size_t size)
{
    const struct station *station = station_for(bridge, frame);
    struct wire_packet packet = {.opcode = WIRE_UD | WIRE_SEND_ONLY,
                                 .dest_qpn = FRAME_QPN,
                                 .payload = frame,
                                 .length = size};
    struct wire_path path = {.remote = shm_all_cards};

    if (station->member && memcmp(station->mac, frame, WIRE_MAC_SIZE) == 0 &&
        shm_is_card(&bridge->shard->shm, station->member - 1))
        path = (struct wire_path){.member = station->member};
    return send_packet(bridge, &path, &packet);
}

/* A request for a port that nobody has goes to any process, which then rejects it. */
static int find_agent(struct shard *shard, const struct wire_packet *packet)
{
    struct wire_cm message;

    if (wire_cm_decode(&message, packet->payload, packet->length) < 0)
        return -EBADMSG;

    int member = cm_receiver_of(shard, &message);
    unsigned index;

    if (member >= 0 || !wire_cm_is_request(&message))
        return member;
    for (member = -1; (member = fabric_next_member(shard->member.fabric, member, NULL)) >= 0;)
        if (!shm_is_card(&shard->shm, member) &&
            fabric_find_tables(shard->member.fabric, member, &index) >= 0 && !index)
            break;
    return member;
}

static bool send_roce(struct bridge *bridge, const struct wire_frame *frame, const uint8_t *bytes,
                      struct wire_path *path)
{
    struct wire_packet packet;

    if (wire_frame_decode(frame, bytes, &packet) || packet.dest_qpn == FRAME_QPN) {
        bridge->link.owner->counters->port_xmit_discards++;
        return true;
    }
    if (packet.dest_qpn == WIRE_GSI_QPN) {
        int member = find_agent(bridge->shard, &packet);

        if (member < 0) {
            bridge->link.owner->counters->port_xmit_discards++;
            return true;
        }
        path->member = member + 1;
    }
    return send_packet(bridge, path, &packet);
}

static bool answer_for_host(struct bridge *bridge, const struct wire_frame *frame,
                            const uint8_t *bytes, size_t size)
{
    uint8_t answer[WIRE_NEIGHBOUR_ANSWER_SIZE];
    struct wire_gid address;

    if (frame->has_vlan || !wire_neighbour_question(frame, bytes, size, &address))
        return false;
    device_follow_interface();

    const struct device *device = device_with_gid(&address);

    if (device)
        hand_to_card(bridge, answer, wire_neighbour_answer(frame, bytes, device->port.mac, answer));
    return device;
}

static bool forward(struct bridge *bridge, const uint8_t *bytes, size_t size)
{
    struct wire_frame frame;

    if (wire_frame_parse(&frame, bytes, size) < 0 || answer_for_host(bridge, &frame, bytes, size))
        return true;
    if (wire_frame_roce_version(&frame, bytes)) {
        struct wire_path arrival = wire_frame_path(&frame, bytes),
                         path = wire_path_reverse(&arrival);

        if (wire_gid_is_multicast(&path.remote) || device_with_gid(&path.remote))
            return send_roce(bridge, &frame, bytes, &path);
    }
    return send_to_cards(bridge, bytes, size);
}

static void follow_port(struct bridge *bridge)
{
    const struct port *port = bridge->shard->adapter->config.ports[0];
    struct link *link = fabric_link(bridge);

    for (unsigned index = 0; index < port->gid_count; index++) {
        struct listing *listing = &bridge->listings[index];
        const struct wire_gid *gid = &port->gids[index].gid;

        if (wire_gid_equal(&listing->gid, gid))
            continue;
        if (!wire_gid_is_zero(&listing->gid) && listing->token >= 0)
            link->ops->leave(link, &listing->gid, listing->token);
        *listing = (struct listing){*gid, wire_gid_is_zero(gid) ? -1 : link->ops->join(link, gid)};
    }
}

/* An answer goes to the card at once, and that may queue a frame. So each is copied out first. */
static void flush(struct link *link)
{
    struct bridge *bridge = bridge_of(link);
    uint8_t copy[ETHER_MAX_FRAME_SIZE], *frame;

    follow_port(bridge);
    for (int size; (size = ether_queue_peek(&bridge->out, &frame)) >= 0 &&
                   forward(bridge, memcpy(copy, frame, size), size);)
        ether_queue_pop(&bridge->out);
}

static int send_frame(struct link *link, const uint8_t *frame, size_t size)
{
    uint8_t *place = ether_queue_add(&bridge_of(link)->out, size);

    if (!place)
        return -ENOBUFS;
    memcpy(place, frame, size);
    return 0;
}

static bool has_room(struct link *link, const struct wire_path *path, uint32_t length)
{
    (void)path, (void)length;
    return !ether_queue_is_congested(&bridge_of(link)->out);
}

static bool has_carrier(struct link *link)
{
    (void)link;
    return true;
}

static void close_link(struct link *link)
{
    free(bridge_of(link));
}

int bridge_open(struct shard *shard, struct link **link)
{
    static const struct link_ops ops = {.send_frame = send_frame,
                                        .has_room = has_room,
                                        .has_carrier = has_carrier,
                                        .flush = flush,
                                        .close = close_link};

    if (!process_devices(NULL))
        return -errno;
    shard->member.fabric->header->has_had_card = true;

    int token = shard->shm.link.ops->join(&shard->shm.link, &shm_all_cards);
    struct bridge *bridge = token < 0 ? NULL : calloc(1, sizeof(*bridge));

    if (!bridge)
        return token < 0 ? token : -ENOMEM;
    bridge->link = (struct link){.ops = &ops, .owner = &shard->owner};
    bridge->shard = shard;
    bridge->upcalls = *shard->owner.upcalls;
    bridge->upcalls.deliver = deliver;
    shard->owner.upcalls = &bridge->upcalls;
    *link = &bridge->link;
    return 0;
}
