#include "adapter/bridge.h"

#include "adapter/bridge_cm.h"
#include "adapter/injection.h"
#include "adapter/raw/raw.h"
#include "link/ether/queue.h"
#include "wire/neighbour.h"

#include <stdlib.h>

enum {
    STATIONS = 256,
    SOURCE_PORT = 0xc000,
};

struct bridge {
    struct link link;
    struct link_upcalls upcalls; /* the shard's, with `deliver` replaced */
    struct shard *shard;
    struct bridge_cm cm;
    struct ether_queue out; /* the card's frames, until the next flush finds room for them */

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

static void hand_to_card(struct shard *shard, const uint8_t *frame, size_t size)
{
    shard->owner.upcalls->deliver_frame(&shard->owner, frame, size);
}

static void take_frame(struct bridge *bridge, int member, const uint8_t *frame, size_t size)
{
    if (size < WIRE_ETHERNET_SIZE || size > ETHER_MAX_FRAME_SIZE) {
        bridge->shard->hca.counters->port_rcv_errors++;
        return;
    }

    struct station *station = station_for(bridge, frame + WIRE_MAC_SIZE);

    memcpy(station->mac, frame + WIRE_MAC_SIZE, WIRE_MAC_SIZE);
    station->member = member + 1;
    hand_to_card(bridge->shard, frame, size);
}

static void take_packet(struct shard *shard, const struct wire_packet *packet,
                        const struct wire_path *arrival)
{
    struct wire_path path = wire_path_reverse(arrival);
    struct iovec payload = {(void *)packet->payload, packet->length};
    uint8_t frame[WIRE_MAX_ROCE_FRAME_SIZE];

    /* A process does not resolve the MACs of its peers, so the bridge fills in the card's. */
    if (wire_gid_is_multicast(&path.remote))
        wire_group_mac(&path.remote, path.remote_mac);
    else
        memcpy(path.remote_mac, shard->adapter->config.ports[0]->mac, WIRE_MAC_SIZE);
    hand_to_card(
        shard, frame,
        wire_frame_encode(&path, SOURCE_PORT, packet, &payload, packet->length > 0, frame));
}

static void deliver(void *from, const struct wire_packet *packet,
                    const struct link_envelope *envelope)
{
    const struct link_peer *peer = from;
    struct bridge *bridge = container_of(peer->link->owner->upcalls, struct bridge, upcalls);
    struct shard *shard = bridge->shard;
    bool is_frame =
        packet && packet->dest_qpn == FRAME_QPN && shm_is_card(&shard->shm, peer->member);

    /* A card hears every group, and so also the frames of programs' raw packet QPs. */
    if (packet && !is_frame && envelope->path && wire_gid_equal(&envelope->path->local, &raw_group))
        return;
    if (!packet || packet->reference || packet->burst_mtu ||
        (!is_frame && packet->length > WIRE_MAX_MTU)) {
        shard->hca.counters->port_rcv_errors++;
        return;
    }
    if (!envelope->path) {
        shard->hca.counters->no_receiver++;
        return;
    }
    /* What a card sends to a group comes back to it, but its port has looped that back already. */
    if (peer->member == shard->member.number ||
        (shard->injection && !injection_admits(shard->injection, peer, envelope->path, packet)))
        return;
    if (is_frame) {
        take_frame(bridge, peer->member, packet->payload, packet->length);
        return;
    }
    if (packet->dest_qpn == WIRE_GSI_QPN)
        bridge_cm_to_guest(&bridge->cm, packet);
    take_packet(shard, packet, envelope->path);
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

static bool discard(struct bridge *bridge, const char *why)
{
    log_packet("fabric: dropping a RoCE frame, since %s", why);
    bridge->link.owner->counters->port_xmit_discards++;
    return true;
}

static bool send_roce(struct bridge *bridge, const struct wire_frame *frame, const uint8_t *bytes,
                      struct wire_path *path)
{
    struct wire_packet packet;

    if (wire_frame_decode(frame, bytes, &packet))
        return discard(bridge, "it is malformed or its ICRC is wrong");
    if (packet.dest_qpn == FRAME_QPN)
        return discard(bridge, "there is no QP 2");
    /* A process would take it for a packet of another process. */
    if (device_with_gid(&path->local))
        return discard(bridge, "its source is an address of the host");
    if (packet.dest_qpn == WIRE_GSI_QPN && !wire_gid_is_multicast(&path->remote)) {
        int member = bridge_cm_from_guest(&bridge->cm, &packet, path);

        if (member == -EBADMSG)
            return discard(bridge, "only the connection manager is on the host's QP1");
        if (member < 0)
            return true;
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
    device_follow_interface(); /* a card has no watch on the host's addresses */

    const struct device *device = device_with_gid(&address);

    if (device)
        hand_to_card(bridge->shard, answer,
                     wire_neighbour_answer(frame, bytes, device->port.mac, answer));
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

/* Keeps the port's GIDs in the roster, where processes look for them. */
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

/* An answer reaches the card at once, which may add to the queue and move it. Hence the copy. */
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
    bridge_cm_destroy(&bridge_of(link)->cm);
    free(bridge_of(link));
}

int bridge_join_cards(struct shard *shard)
{
    shard->member.fabric->residence.table->has_had_card = true;

    int token = shard->shm.link.ops->join(&shard->shm.link, &shm_all_cards);

    return MIN(token, 0);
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

    int error = bridge_join_cards(shard);
    struct bridge *bridge = error ? NULL : calloc(1, sizeof(*bridge));

    if (!bridge)
        return error ?: -ENOMEM;
    bridge->link = (struct link){.ops = &ops, .owner = &shard->owner};
    bridge->shard = shard;
    bridge_cm_init(&bridge->cm, shard, take_packet);
    bridge->upcalls = *shard->owner.upcalls;
    bridge->upcalls.deliver = deliver;
    shard->owner.upcalls = &bridge->upcalls;
    *link = &bridge->link;
    return 0;
}
