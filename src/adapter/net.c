#include "adapter/net.h"

#include "adapter/adapter.h"
#include "adapter/injection.h"
#include "adapter/interface.h"
#include "base/clock.h"
#include "link/udp/filter.h"
#include "link/udp/groups.h"
#include "link/udp/receiver.h"
#include "link/udp/sender.h"
#include "link/udp/steering.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

_Static_assert(UDP_BLOCK_SHIFT == FABRIC_BLOCK_BITS, "the kernel steers by the host's blocks");

#define BUSY_INTERFACE_WAIT (100 * MICROSECOND)
/* After this long without a packet, polls stop costing a system call. */
#define QUIET_TIME (20 * MILLISECOND)
/* How long the thread watches the socket in spite of a lease, once a poller has let a peer down. */
#define DISTRUST_TIME (200 * MILLISECOND)

/* How long the thread waits awake for the rest of a message. Waking it costs the sender more. */
#define LINGER_TIME (50 * MICROSECOND)

/* More than a socket can hold, so that only a flood ends catching up early. */
#define MAX_WAITING_BATCHES 8192

/* A poller cannot afford to ask about its sockets at each packet: see udp_socket_is_ours(). */
#define DOUBT_INTERVAL (200 * MICROSECOND)

#define PEER_BUCKETS 1024

struct net {
    struct adapter *adapter;
    struct shard_service service;
    struct udp_sender *sender;
    struct udp_receiver *receiver;
    struct udp_steering steering;
    struct udp_groups groups;
    struct list peers[PEER_BUCKETS];
    struct host_watch packets, departures;

    bool has_unsent;
    bool has_traffic;   /* since the last look at the clock */
    bool is_active;     /* there was traffic lately, so every poll reads the socket */
    bool is_watched;    /* by the progress thread */
    bool was_abandoned; /* by a poller, so what is in the socket has waited */
    bool has_bulk; /* since the last look at the clock, a packet that was not its message's last */
    uint64_t lingers_until, quiet_at, distrusted_until, doubted_at;
};

/* A process on another host, as far as its address and QP numbers tell. */
struct net_peer {
    struct list node;
    struct wire_gid address;
    uint32_t block;
    unsigned qps;
    struct hca_route route;
    struct hca_congestion congestion;
};

bool host_sends_by_network(const struct shard *shard, const struct wire_path *path)
{
    const struct device *first = process_devices(NULL);

    if (!*shard->settings->net || path->port != first->index)
        return false;
    /* On loopback a group has no members but this host's, and they would hear it twice. */
    if (wire_gid_is_multicast(&path->remote))
        return shard->settings->link == LINK_UDP || !first->is_loopback;

    const struct device *target = device_with_gid(&path->remote);

    return !target || (target == first && shard->settings->link == LINK_UDP);
}

bool host_member_is_on_network(const struct shard *shard, int member)
{
    return fabric_owner(&shard->fabric, CLAIM_NETWORK, member, member) == member;
}

static struct net_peer *find_peer(struct net *net, const struct wire_gid *address, uint32_t block)
{
    struct list *bucket =
        &net->peers[(hash_bytes(address, sizeof(*address)) + block) % PEER_BUCKETS];

    list_for_each (node, bucket) {
        struct net_peer *peer = container_of(node, struct net_peer, node);

        if (peer->block == block && wire_gid_equal(&peer->address, address))
            return peer;
    }

    struct net_peer *peer = malloc(sizeof(*peer));

    if (!peer)
        return NULL;
    *peer = (struct net_peer){.address = *address,
                              .block = block,
                              .route = {.lossy = true, .congestion = &peer->congestion}};
    hca_congestion_init(&peer->congestion);
    list_append(bucket, &peer->node);
    return peer;
}

void net_route(struct shard_qp *qp)
{
    const struct hca_qp_attributes *attributes = &qp->hca.shared->attributes;

    qp->net_peer = find_peer(adapter_of_qp(qp)->net, &attributes->path.remote,
                             attributes->peer_qpn >> FABRIC_BLOCK_BITS);
    if (!qp->net_peer)
        return;
    /* With --link udp, what a peer on this host publishes still explains a failure. */
    if (device_with_gid(&attributes->path.remote))
        peer_of_number(adapter_of_qp(qp), attributes->peer_qpn);
    qp->net_peer->qps++;
    hca_qp_set_route(&qp->hca, &qp->net_peer->route);
}

void net_forget(struct shard_qp *qp)
{
    struct net_peer *peer = qp->net_peer;

    qp->net_peer = NULL;
    if (--peer->qps)
        return;
    list_remove(&peer->node);
    free(peer);
}

static void note_traffic(struct net *net)
{
    net->has_traffic = net->is_active = true;
}

int net_send(struct adapter *adapter, const struct wire_path *path,
             const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    struct net *net = adapter->net;
    int saved_errno = errno, error = udp_send(net->sender, path, packet, pieces, count);

    note_traffic(net);
    net->has_unsent = true;
    if (error)
        progress_retry_at(adapter, clock_now() + BUSY_INTERFACE_WAIT);
    errno = saved_errno;
    return error;
}

void net_flush(struct adapter *adapter)
{
    struct net *net = adapter->net;
    int saved_errno = errno;

    if (!adapter->progress.is_leased)
        udp_sockets_doubt();
    if (net->has_unsent && (net->has_unsent = !udp_flush(net->sender)))
        progress_retry_at(adapter, clock_now() + BUSY_INTERFACE_WAIT);
    errno = saved_errno;
}

/* A process that did not ask for the network never gets a packet from it. */
static bool pass_on(struct adapter *adapter, const struct udp_arrival *arrival)
{
    const struct wire_packet *packet = &arrival->packet;
    struct shard *shard = &adapter->shard;
    int owner = host_block_owner(shard, packet->dest_qpn >> FABRIC_BLOCK_BITS);
    struct iovec piece = {(void *)packet->payload, packet->length};

    if (owner < 0 || !host_member_is_on_network(shard, owner))
        return false;
    udp_steering_doubt(&adapter->net->steering, clock_now());
    shard_deadline_changed(shard);

    struct peer *peer = peer_of_member(adapter, owner);

    if (!peer || peer_send(peer, packet, &(struct ring_envelope){.path = arrival->path}, &piece, 1))
        shard->hca.counters->port_xmit_discards++;
    else
        shard->hca.counters->passed_on_packets++;
    return true;
}

static void take(struct adapter *adapter, const struct udp_arrival *arrival)
{
    struct port_counters *counters = adapter->shard.hca.counters;
    uint32_t qpn = arrival->packet.dest_qpn;

    if (unlikely(arrival->verdict == UDP_BAD_ICRC)) {
        counters->icrc_errors++;
    } else if (unlikely(arrival->verdict == UDP_MALFORMED)) {
        if (!udp_steering_take_probe(&adapter->net->steering, arrival->bytes, arrival->size))
            counters->port_rcv_errors++;
    } else if (likely(place_of_number(adapter->tables, qpn) >= 0) || qpn == WIRE_GSI_QPN ||
               wire_gid_is_multicast(&arrival->path->local) || !pass_on(adapter, arrival)) {
        if (likely(!adapter->tap) ||
            tap_admits(adapter->tap, NULL, arrival->path, &arrival->packet))
            route_inbound(adapter, &arrival->packet, arrival->path, -1);
    }
}

static bool is_unreliable_message(const struct udp_arrival *arrival)
{
    uint8_t opcode = arrival->packet.opcode, transport = opcode & WIRE_TRANSPORT_MASK;

    return (transport == WIRE_UD || transport == WIRE_UC) && (wire_traits[opcode] & WIRE_IS_LAST);
}

static bool is_one_sided(const struct udp_arrival *arrival)
{
    return wire_traits[arrival->packet.opcode] & (WIRE_HAS_RETH | WIRE_HAS_ATOMIC_ETH);
}

bool net_receive(struct adapter *adapter, unsigned budget)
{
    struct net *net = adapter->net;
    struct udp_arrival arrival = {0};

    if (!net->is_active)
        return false;
    net_flush(adapter); /* the peer may be waiting for an ACK */

    int saved_errno = errno;
    bool is_leased = adapter->progress.is_leased;
    bool found = udp_receiver_next(net->receiver, &arrival) ||
                 (udp_socket_is_ours(&net->steering.socket) && udp_receiver_fill(net->receiver) &&
                  udp_receiver_next(net->receiver, &arrival));

    /* What a poller leaves in the batch does not use up its receives; nobody else may leave any. */
    for (bool more = found; more; more = udp_receiver_next(net->receiver, &arrival)) {
        take(adapter, &arrival);
        if (arrival.verdict != UDP_GOOD)
            continue;
        net->has_bulk |= !(wire_traits[arrival.packet.opcode] & WIRE_IS_LAST);
        if (unlikely(net->was_abandoned) && is_one_sided(&arrival))
            net->distrusted_until = clock_now() + DISTRUST_TIME;
        if (is_leased && is_unreliable_message(&arrival) && !--budget)
            break;
    }
    if (found)
        note_traffic(net);
    errno = saved_errno;
    return found;
}

void net_catch_up(struct adapter *adapter)
{
    adapter->net->is_active = true;
    for (int batch = 0; batch < MAX_WAITING_BATCHES && net_receive(adapter, UINT_MAX); batch++)
        continue;
}

void net_withdraw(struct shard_qp *qp)
{
    const struct hca_qp_attributes *attributes = &qp->hca.shared->attributes;

    udp_withdraw(adapter_of_qp(qp)->net->sender, &attributes->path.remote, attributes->peer_qpn);
}

bool net_expects_more(struct adapter *adapter, uint64_t now)
{
    struct net *net = adapter->net;

    if (net->has_bulk)
        net->lingers_until = now + LINGER_TIME;
    net->has_bulk = false;
    return now < net->lingers_until;
}

void net_lease_expired(struct adapter *adapter)
{
    adapter->net->was_abandoned = !adapter->net->is_watched;
}

/*
 * While a program polls, the thread leaves the socket alone, which spares each packet a wake-up.
 * But a program may poll for its own WRITE and then spin on memory for the peer's, and a peer on
 * the network cannot ring our doorbell. So where a one-sided request had to wait for a lease to run
 * out, the thread keeps watching.
 */
static void choose_reader(struct net *net, uint64_t now)
{
    struct shard *shard = &net->adapter->shard;

    if (net->has_traffic)
        net->quiet_at = now + QUIET_TIME;
    net->has_traffic = net->was_abandoned = false;
    net->is_active = now < net->quiet_at;

    bool is_polled =
        net->is_active && net->adapter->progress.is_leased && now >= net->distrusted_until;

    if (is_polled && net->is_watched) {
        host_unwatch(shard, &net->packets);
        net->is_watched = false;
    } else if (!is_polled && !net->is_watched) {
        net->is_watched = host_watch(shard, &net->packets) == 0;
    }
}

static uint64_t advance(struct shard_service *service, uint64_t now)
{
    struct net *net = container_of(service, struct net, service);
    int saved_errno = errno;

    if (now - net->doubted_at >= DOUBT_INTERVAL) {
        net->doubted_at = now;
        udp_sockets_doubt();
    }
    choose_reader(net, now);
    udp_steering_advance(&net->steering, now);
    errno = saved_errno;
    return net->steering.next_survey;
}

/* Unreliable sends have completed already, though they may still be in the batch. */
static void exiting(struct shard_service *service)
{
    while (!udp_flush(container_of(service, struct net, service)->sender))
        nap(BUSY_INTERFACE_WAIT);
}

static void packets_ready(struct shard *shard, struct host_watch *watch)
{
    (void)watch;
    note_traffic(adapter_of(shard)->net);
}

static void process_departed(struct shard *shard, struct host_watch *watch)
{
    (void)watch;
    udp_steering_review(&adapter_of(shard)->net->steering);
}

static void aim_probes(struct net *net)
{
    const struct device *device = process_devices(NULL);

    /* A link-local address may be unusable for a second after it appears, so it comes last. */
    net->steering.address = (struct wire_gid){0};
    for (int i = 0; i < DEVICE_GIDS && wire_gid_is_zero(&net->steering.address); i++)
        net->steering.address = device->gids[(DEVICE_IPV4_GIDS + i) % DEVICE_GIDS].gid;
    udp_steering_review(&net->steering);
}

void net_addresses_changed(struct adapter *adapter)
{
    aim_probes(adapter->net);
}

static int open_link(struct net *net)
{
    struct shard *shard = &net->adapter->shard;
    struct udp_sender_config config = {
        .interface = process_devices(NULL)->interface_index,
        .loop_multicast = shard->settings->link == LINK_UDP,
        .discards = &shard->hca.counters->port_xmit_discards,
    };
    int error = udp_steering_open(&net->steering, shard->fabric.path, config.interface);

    udp_groups_init(&net->groups, &net->steering.socket, config.interface);
    net->packets = (struct host_watch){net->steering.socket.fd, packets_ready};
    net->departures = (struct host_watch){net->steering.departures, process_departed};
    if (error || (error = udp_receiver_create(&net->steering.socket, &net->receiver)) ||
        (error = udp_sender_create(&config, &net->sender)))
        return error;
    if (net->departures.fd >= 0 && (error = host_watch(shard, &net->departures)))
        return error;
    return fabric_claim(&shard->fabric, CLAIM_NETWORK, shard->fabric.member, shard->fabric.member);
}

static void explain_failure(const char *interface, int error)
{
    if (error == -EADDRINUSE)
        log_error(
            "UDP port 4791 on %s is held by another program, user or fabric, or by Soft-RoCE. "
            "'ss -uap sport = 4791' and 'rdma link' show which: stop it, join its --fabric, "
            "or use another interface or network namespace",
            interface);
    else if (error == -EUSERS)
        log_error("at most %d processes can share --net %s", UDP_MAX_SEATS, interface);
    else
        log_error("cannot use --net %s: %s%s", interface, strerror(-error),
                  error == -EPERM ? " (it needs Linux 5.7 or later)" : "");
}

int net_start(struct adapter *adapter)
{
    struct shard *shard = &adapter->shard;

    if (!*shard->settings->net) {
        interface_watch(shard); /* a sandbox may refuse, and then the addresses stay as they are */
        return 0;
    }

    struct net *net = adapter->net = calloc(1, sizeof(*net));

    if (!net)
        return -ENOMEM;
    net->adapter = adapter;
    for (size_t i = 0; i < PEER_BUCKETS; i++)
        list_init(&net->peers[i]);
    net->service = (struct shard_service){.advance = advance, .exiting = exiting};

    int error = open_link(net) ?: interface_watch(shard);

    if (error) {
        explain_failure(shard->settings->net, error);
        return error;
    }
    aim_probes(net);
    net_add_block(adapter, shard->home_block);
    shard_add_service(shard, &net->service);
    return 0;
}

void net_abandon(struct adapter *adapter)
{
    struct net *net = adapter->net;

    if (net->sender)
        udp_sender_destroy(net->sender);
    udp_receiver_destroy(net->receiver);
    udp_groups_destroy(&net->groups);
    udp_steering_close(&net->steering);
    free(net);
}

void net_add_block(struct adapter *adapter, uint32_t block)
{
    udp_steering_add(&adapter->net->steering, block);
}

void host_offer_service(struct shard *shard, uint64_t service, bool is_offered)
{
    struct net *net = adapter_of(shard)->net;

    if (net && is_offered) {
        udp_steering_add(&net->steering, udp_service_key(service));
        log_call("port %u takes requests from the network", (uint16_t)service);
    } else if (net) {
        udp_steering_remove(&net->steering, udp_service_key(service));
    }
}

int net_join(struct adapter *adapter, const struct wire_gid *group)
{
    int error = udp_groups_join(&adapter->net->groups, group);
    char text[WIRE_GID_TEXT_SIZE];

    if (error)
        log_error("cannot join the group %s: %s", wire_gid_format(group, text), strerror(-error));
    return error;
}

void net_leave(struct adapter *adapter, const struct wire_gid *group)
{
    udp_groups_leave(&adapter->net->groups, group);
}
