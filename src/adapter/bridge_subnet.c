#include "adapter/bridge_subnet.h"

#include "adapter/bridge.h"
#include "adapter/injection.h"
#include "adapter/management/management.h"
#include "debug/capture.h"
#include "debug/explain.h"
#include "link/ether/queue.h"

#include <stdlib.h>

/* A manager; SNMP tunnelling, device management, a vendor's class and boot management. */
#define SOFTWARE_CAPABILITIES (PORT_IS_MANAGER | 1 << 17 | 1 << 19 | 1 << 20 | 1 << 23)

struct subnet_bridge {
    struct link link;
    struct link_upcalls upcalls; /* the shard's, with `deliver` replaced */
    struct shard *shard;
    struct port *port;
    struct bridged_card card;
    bool is_on;
    struct ether_queue out; /* the card's packets, each after its path, until the next flush */
};

static struct subnet_bridge *bridge_of(struct link *link)
{
    return container_of(link, struct subnet_bridge, link);
}

static const struct residence *residence_of(const struct subnet_bridge *bridge)
{
    return &bridge->shard->adapter->fabric.residence;
}

static void capture(const struct subnet_bridge *bridge, const struct wire_path *path,
                    const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    const struct injection *injection = bridge->shard->injection;

    if (unlikely(injection) && injection->capture >= 0)
        capture_packet(injection->capture, path, packet, pieces, count, false);
}

static void hand_to_card(struct subnet_bridge *bridge, const struct wire_packet *packet,
                         struct wire_path arrival)
{
    struct adapter *adapter = bridge->shard->adapter;

    if (!wire_path_arrives_at_group(&arrival) && !port_takes(bridge->port, &arrival))
        bridge->link.owner->counters->no_receiver++;
    else if (!wire_path_arrives_at_group(&arrival) || port_hears_group(bridge->port, &arrival))
        bridge->card.receive(adapter, packet, &arrival);
}

static void deliver(void *from, const struct wire_packet *packet,
                    const struct link_envelope *envelope)
{
    const struct link_peer *peer = from;
    struct subnet_bridge *bridge =
        container_of(peer->link->owner->upcalls, struct subnet_bridge, upcalls);
    struct shard *shard = bridge->shard;
    const struct wire_path *path = envelope->path;

    if (!packet || packet->reference || packet->burst_mtu || packet->length > WIRE_MAX_MTU ||
        (path && path->protocol != WIRE_INFINIBAND)) {
        shard->hca.counters->port_rcv_errors++;
        return;
    }
    if (!path) {
        shard->hca.counters->no_receiver++;
        return;
    }
    /* What the card sends to a group comes back, but forward() has looped that back already. */
    if ((peer->member == shard->member.number && wire_path_arrives_at_group(path)) ||
        (shard->injection && !injection_admits(shard->injection, peer, path, packet)))
        return;

    struct wire_path sent = wire_path_reverse(path);

    capture(bridge, &sent, packet, &(struct iovec){(void *)packet->payload, packet->length}, 1);
    hand_to_card(bridge, packet, *path);
}

static int lose(struct subnet_bridge *bridge, const struct wire_path *path)
{
    char text[200];

    if (log_enabled(LOG_CALLS) && explain_subnet(bridge->port, path, text, sizeof(text)))
        log_line("port: a packet is lost: %s", text);
    return -EHOSTUNREACH;
}

/* Returns 0, -EAGAIN if the packet must wait for room, or another error if it is lost. */
static int forward(struct subnet_bridge *bridge, struct wire_path *path,
                   const struct wire_packet *packet)
{
    struct link *link = &bridge->shard->shm.link;
    struct iovec payload = {(void *)packet->payload, packet->length};
    unsigned to;

    if (packet->dest_qpn <= WIRE_GSI_QPN)
        return management_send(bridge->shard, path, packet, &payload, 1);
    if (wire_path_is_to_group(path)) {
        if (port_state(bridge->port) != PORT_ACTIVE || !path->has_grh ||
            !wire_gid_is_multicast(&path->remote))
            return lose(bridge, path);
        if (!link->ops->has_room(link, path, packet->length))
            return -EAGAIN;
        hand_to_card(bridge, packet, wire_path_reverse(path));
    } else if (port_trace(bridge->port, path, &to)) {
        return lose(bridge, path);
    } else if (to == bridge->port->switch_port) {
        hand_to_card(bridge, packet, wire_path_reverse(path));
        return 0;
    } else if (!to || bridge->port->subnet->links[to].card > FABRIC_MAX_MEMBERS) {
        return -EHOSTUNREACH;
    } else {
        path->member = bridge->port->subnet->links[to].card;
    }
    return link->ops->send(link, path, packet, &payload, 1);
}

/* A packet for the card itself may add an answer to the queue and move it. Hence the copy. */
static void flush(struct link *link)
{
    struct subnet_bridge *bridge = bridge_of(link);
    uint8_t copy[WIRE_MAX_HEADERS_SIZE + WIRE_MAX_MTU], *record;
    struct wire_packet packet;
    struct wire_path path;

    for (int size; (size = ether_queue_peek(&bridge->out, &record)) >= 0;) {
        size -= sizeof(path);
        memcpy(&path, record, sizeof(path));
        memcpy(copy, record + sizeof(path), size);

        int error = wire_decode(&packet, copy, size) ?: forward(bridge, &path, &packet);

        bridge->shard->shm.link.refusing = NULL;
        if (error == -EAGAIN)
            return;
        link->owner->counters->port_xmit_discards += !!error;
        ether_queue_pop(&bridge->out);
    }
}

static int send_packet(struct link *link, const struct wire_path *path,
                       const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    size_t size = sizeof(*path) + wire_transport_size(packet) - WIRE_ICRC_SIZE;
    uint8_t *record =
        packet->length <= WIRE_MAX_MTU ? ether_queue_add(&bridge_of(link)->out, size) : NULL;

    if (!record) {
        link->owner->counters->port_xmit_discards++;
        return -ENOBUFS;
    }
    memcpy(record, path, sizeof(*path));
    wire_encode_whole(packet, pieces, count, record + sizeof(*path));
    capture(bridge_of(link), path, packet, pieces, count);
    return 0;
}

static bool has_room(struct link *link, const struct wire_path *path, uint32_t length)
{
    (void)path, (void)length;
    return !ether_queue_is_congested(&bridge_of(link)->out);
}

/* Locks the subnet, and returns the card's link in it. */
static struct subnet_link *begin_change(const struct subnet_bridge *bridge)
{
    residence_lock(residence_of(bridge));
    return &residence_of(bridge)->subnet->links[bridge->port->switch_port];
}

static void set_capabilities(struct subnet_port *record, uint32_t capabilities)
{
    uint32_t changed = (record->capabilities ^ capabilities) & SOFTWARE_CAPABILITIES;

    record->capabilities ^= changed;
    record->capability_changes += !!changed;
}

void bridge_subnet_set_on(struct link *link, bool is_on)
{
    struct subnet_bridge *bridge = bridge_of(link);

    if (bridge->is_on == is_on)
        return;

    struct subnet_port *record = &begin_change(bridge)->adapter;

    bridge->is_on = is_on;
    record->is_disabled = !is_on;
    subnet_retrain(residence_of(bridge)->subnet, bridge->port->switch_port);
    residence_announce(residence_of(bridge));
}

void bridge_subnet_describe(struct link *link, const char text[SUBNET_TEXT_SIZE])
{
    memcpy(begin_change(bridge_of(link))->description, text, SUBNET_TEXT_SIZE);
    residence_unlock(residence_of(bridge_of(link)));
}

void bridge_subnet_configure(struct link *link, uint32_t capabilities, uint16_t largest_mtu)
{
    struct subnet_bridge *bridge = bridge_of(link);
    struct subnet_port *record = &begin_change(bridge)->adapter;

    set_capabilities(record, capabilities);
    record->mtu = largest_mtu ?: record->mtu;
    residence_announce(residence_of(bridge));
}

/* The fabric's own link has closed, but the residence lasts until the adapter ends. */
static void close_link(struct link *link)
{
    struct subnet_bridge *bridge = bridge_of(link);

    begin_change(bridge);
    subnet_unplug(residence_of(bridge)->subnet, bridge->port->switch_port);
    residence_announce(residence_of(bridge));
    free(bridge);
}

/* A card that was killed has left its link behind, which its successor takes over. */
static int plug(struct subnet_bridge *bridge)
{
    const struct residence *residence = residence_of(bridge);
    int number = residence_plug(residence, bridge->card.guid, CARD_COUNTERS, "card");

    if (number < 0)
        return number;

    int holder = residence->subnet->links[number].card - 1;

    if (holder >= 0 && holder != bridge->shard->member.number &&
        shm_is_card(&bridge->shard->shm, holder) &&
        shm_peer_of_member(&bridge->shard->shm, holder)) {
        log_line("another card of the fabric has the GUID %016llx; give another --mac",
                 (unsigned long long)bridge->card.guid);
        return -EADDRINUSE;
    }
    port_attach(bridge->port, residence->subnet, number);
    port_set_carrier(bridge->port, false);

    struct subnet_link *link = begin_change(bridge);

    link->card = bridge->shard->member.number + 1;
    link->device_id = bridge->card.device_id;
    link->adapter.is_disabled = true;
    set_capabilities(&link->adapter, 0);
    subnet_retrain(residence->subnet, number);
    residence_announce(residence);
    return 0;
}

int bridge_subnet_open(struct shard *shard, struct bridged_card card, struct link **link)
{
    static const struct link_ops ops = {
        .send = send_packet, .has_room = has_room, .flush = flush, .close = close_link};
    struct subnet_bridge *bridge = calloc(1, sizeof(*bridge));

    if (!bridge)
        return -ENOMEM;
    bridge->link = (struct link){.ops = &ops, .owner = &shard->owner};
    bridge->shard = shard;
    bridge->card = card;
    bridge->port = shard->adapter->config.ports[0];

    int error = bridge_join_cards(shard) ?: plug(bridge);

    if (error) {
        free(bridge);
        return error;
    }
    bridge->upcalls = *shard->owner.upcalls;
    bridge->upcalls.deliver = deliver;
    shard->owner.upcalls = &bridge->upcalls;
    *link = &bridge->link;
    return 0;
}
