#include "link/udp/link.h"

#include "base/clock.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/random.h"
#include "link/udp/filter.h"
#include "link/udp/groups.h"
#include "link/udp/receiver.h"
#include "link/udp/sender.h"
#include "link/udp/steering.h"

#include <stdlib.h>

#define BUSY_INTERFACE_WAIT (100 * MICROSECOND)
/* After this long without a packet, polls stop costing a system call. */
#define QUIET_TIME (20 * MILLISECOND)
/* How long the thread watches the socket in spite of a lease: see choose_reader(). */
#define DISTRUST_TIME (200 * MILLISECOND)

/* How long the thread waits awake for the rest of a message. Waking it costs the sender more. */
#define LINGER_TIME (50 * MICROSECOND)

/* More than a socket can hold, so that only a flood ends catching up early. */
#define MAX_WAITING_BATCHES 8192

/* How often a poller checks that its sockets are still ours: see udp_socket_is_ours(). */
#define DOUBT_INTERVAL (200 * MICROSECOND)

#define PEER_BUCKETS 1024

struct udp_link {
    struct link link;
    struct link_peer anybody; /* the sender of all that arrives */
    struct udp_sender *sender;
    struct udp_receiver *receiver;
    struct udp_steering steering;
    struct udp_groups groups;
    struct list peers[PEER_BUCKETS];
    struct watch packets, departures;

    bool has_unsent;
    bool has_traffic;   /* since the last look at the clock */
    bool is_active;     /* there was traffic lately, so every poll reads the socket */
    bool is_watched;    /* by the progress thread */
    bool was_abandoned; /* by a poller, so what is in the socket has waited */
    bool has_bulk; /* since the last look at the clock, a packet that was not its message's last */
    uint64_t lingers_until, quiet_at, distrusted_until, doubted_at;
};

struct udp_peer {
    struct link_peer base;
    struct list node;
    struct wire_gid address;
    uint32_t block;
    unsigned flows;
};

static struct udp_link *udp_of(struct link *link)
{
    return container_of(link, struct udp_link, link);
}

static void note_traffic(struct udp_link *udp)
{
    udp->has_traffic = udp->is_active = true;
}

static int send_packet(struct link *link, const struct wire_path *path,
                       const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    struct udp_link *udp = udp_of(link);
    int saved_errno = errno, error = udp_send(udp->sender, path, packet, pieces, count);

    note_traffic(udp);
    udp->has_unsent = true;
    if (error)
        link_retry_at(link->owner, clock_now() + BUSY_INTERFACE_WAIT);
    errno = saved_errno;
    return error;
}

static int send_in_flow(struct link_flow *flow, const struct wire_path *path,
                        const struct wire_packet *packet, const struct iovec *pieces,
                        unsigned count)
{
    return send_packet(flow->peer->link, path, packet, pieces, count);
}

static struct udp_peer *find_peer(struct udp_link *udp, const struct wire_gid *address,
                                  uint32_t block)
{
    struct list *bucket =
        &udp->peers[(hash_bytes(address, sizeof(*address)) + block) % PEER_BUCKETS];

    list_for_each (node, bucket) {
        struct udp_peer *peer = container_of(node, struct udp_peer, node);

        if (peer->block == block && wire_gid_equal(&peer->address, address))
            return peer;
    }

    struct udp_peer *peer = malloc(sizeof(*peer));

    if (!peer)
        return NULL;
    *peer = (struct udp_peer){
        .base = {.link = &udp->link, .member = -1}, .address = *address, .block = block};
    if (!udp->link.owner->upcalls->met(&peer->base)) {
        free(peer);
        return NULL;
    }
    list_append(bucket, &peer->node);
    return peer;
}

static int connect_flow(struct link *link, struct link_flow *flow, const struct wire_path *path,
                        uint32_t qpn)
{
    struct udp_peer *peer = find_peer(udp_of(link), &path->remote, block_of_number(qpn));

    if (!peer)
        return -EHOSTUNREACH;
    peer->flows++;
    flow->peer = &peer->base;
    flow->send = send_in_flow;
    return 0;
}

static void disconnect_flow(struct link_flow *flow)
{
    struct udp_peer *peer = container_of(flow->peer, struct udp_peer, base);

    if (--peer->flows)
        return;
    peer->base.link->owner->upcalls->parted(&peer->base);
    list_remove(&peer->node);
    free(peer);
}

static void end_flow(struct link_flow *flow, const struct wire_path *path, uint32_t qpn,
                     void (*send_rest)(struct link_flow *flow))
{
    (void)send_rest;
    udp_withdraw(udp_of(flow->peer->link)->sender, &path->remote, qpn);
}

static void flush(struct link *link)
{
    struct udp_link *udp = udp_of(link);
    int saved_errno = errno;

    if (!link->owner->is_leased)
        udp_sockets_doubt();
    if (udp->has_unsent && (udp->has_unsent = !udp_flush(udp->sender)))
        link_retry_at(link->owner, clock_now() + BUSY_INTERFACE_WAIT);
    errno = saved_errno;
}

static void take(struct udp_link *udp, const struct udp_arrival *arrival)
{
    struct link_owner *owner = udp->link.owner;

    if (likely(arrival->verdict == UDP_GOOD))
        owner->upcalls->deliver(&udp->anybody, &arrival->packet,
                                &(struct link_envelope){.path = arrival->path});
    else if (arrival->verdict == UDP_BAD_ICRC)
        owner->counters->icrc_errors++;
    else if (!udp_steering_take_probe(&udp->steering, arrival->bytes, arrival->size))
        owner->counters->port_rcv_errors++;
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

static bool receive(struct link *link, unsigned budget)
{
    struct udp_link *udp = udp_of(link);
    struct udp_arrival arrival = {0};

    if (!udp->is_active)
        return false;
    flush(link); /* the peer may be waiting for an ACK */

    int saved_errno = errno;
    bool is_leased = link->owner->is_leased;
    bool found = udp_receiver_next(udp->receiver, &arrival) ||
                 (udp_socket_is_ours(&udp->steering.socket) && udp_receiver_fill(udp->receiver) &&
                  udp_receiver_next(udp->receiver, &arrival));

    /*
     * A poller stops at its budget, so that unreliable messages do not use up the receives before
     * the program posts more. Any other caller must empty the batch, since nothing would wake it
     * for the rest.
     */
    for (bool more = found; more; more = udp_receiver_next(udp->receiver, &arrival)) {
        take(udp, &arrival);
        if (arrival.verdict != UDP_GOOD)
            continue;
        udp->has_bulk |= !(wire_traits[arrival.packet.opcode] & WIRE_IS_LAST);
        if (unlikely(udp->was_abandoned) && is_one_sided(&arrival))
            udp->distrusted_until = clock_now() + DISTRUST_TIME;
        if (is_leased && is_unreliable_message(&arrival) && !--budget)
            break;
    }
    if (found)
        note_traffic(udp);
    errno = saved_errno;
    return found;
}

static void catch_up(struct link *link)
{
    udp_of(link)->is_active = true;
    for (int batch = 0; batch < MAX_WAITING_BATCHES && receive(link, UINT_MAX); batch++)
        continue;
}

void udp_link_note_stray(struct link *link)
{
    udp_steering_doubt(&udp_of(link)->steering, clock_now());
    link->owner->deadline_changed = true;
}

bool udp_link_expects_more(struct link *link, uint64_t now)
{
    struct udp_link *udp = udp_of(link);

    if (udp->has_bulk)
        udp->lingers_until = now + LINGER_TIME;
    udp->has_bulk = false;
    return now < udp->lingers_until;
}

void udp_link_lease_expired(struct link *link)
{
    udp_of(link)->was_abandoned = !udp_of(link)->is_watched;
}

/*
 * While a program polls, the thread leaves the socket alone, which spares each packet a wake-up.
 * But a program may poll for its own WRITE and then spin on memory for the peer's, and a peer on
 * the network cannot ring our doorbell. So where a one-sided request had to wait for a lease to run
 * out, the thread keeps watching.
 */
static void choose_reader(struct udp_link *udp, uint64_t now)
{
    struct link_owner *owner = udp->link.owner;

    if (udp->has_traffic)
        udp->quiet_at = now + QUIET_TIME;
    udp->has_traffic = udp->was_abandoned = false;
    udp->is_active = now < udp->quiet_at;

    bool is_polled = udp->is_active && owner->is_leased && now >= udp->distrusted_until;

    if (is_polled && udp->is_watched) {
        watch_remove(&owner->watches, &udp->packets);
        udp->is_watched = false;
    } else if (!is_polled && !udp->is_watched) {
        udp->is_watched = watch_add(&owner->watches, &udp->packets) == 0;
    }
}

static uint64_t advance(struct link *link, uint64_t now)
{
    struct udp_link *udp = udp_of(link);
    int saved_errno = errno;

    if (now - udp->doubted_at >= DOUBT_INTERVAL) {
        udp->doubted_at = now;
        udp_sockets_doubt();
    }
    choose_reader(udp, now);
    udp_steering_advance(&udp->steering, now);
    errno = saved_errno;
    return udp->steering.next_survey;
}

static void prepare_exit(struct link *link)
{
    /* A stray packet may be the last ACK of a peer that has gone, which nobody would send again. */
    udp_steering_withdraw(&udp_of(link)->steering);
    catch_up(link);
    /* Unreliable sends have completed already, though they may still be in the batch. */
    while (!udp_flush(udp_of(link)->sender))
        nap(BUSY_INTERFACE_WAIT);
}

static void packets_ready(struct watch *watch)
{
    note_traffic(container_of(watch, struct udp_link, packets));
}

static void process_departed(struct watch *watch)
{
    udp_steering_review(&container_of(watch, struct udp_link, departures)->steering);
}

void udp_link_set_address(struct link *link, const struct wire_gid *address)
{
    udp_of(link)->steering.address = *address;
    udp_steering_review(&udp_of(link)->steering);
}

static void steer(struct link *link, enum link_interest interest, uint64_t which, bool is_wanted)
{
    uint32_t key = interest == LINK_SERVICE ? udp_service_key(which) : which;

    (is_wanted ? udp_steering_add : udp_steering_remove)(&udp_of(link)->steering, key);
    if (interest == LINK_SERVICE && is_wanted)
        log_call("port %u takes requests from the network", (uint16_t)which);
}

static int join(struct link *link, const struct wire_gid *group)
{
    int error = udp_groups_join(&udp_of(link)->groups, group);
    char text[WIRE_GID_TEXT_SIZE];

    if (error)
        log_error("cannot join the group %s: %s", wire_gid_format(group, text), strerror(-error));
    return error;
}

static void leave(struct link *link, const struct wire_gid *group, int token)
{
    (void)token;
    udp_groups_leave(&udp_of(link)->groups, group);
}

static void close_link(struct link *link)
{
    struct udp_link *udp = udp_of(link);

    if (udp->anybody.route)
        link->owner->upcalls->parted(&udp->anybody);
    if (udp->sender)
        udp_sender_destroy(udp->sender);
    udp_receiver_destroy(udp->receiver);
    udp_groups_destroy(&udp->groups);
    udp_steering_close(&udp->steering);
    free(udp);
}

static int open_sockets(struct udp_link *udp, const struct udp_link_config *config)
{
    struct link_owner *owner = udp->link.owner;
    struct udp_sender_config sending = {
        .interface = config->interface_index,
        .loop_multicast = config->loops_multicast,
        .discards = &owner->counters->port_xmit_discards,
    };
    int error = udp_steering_open(&udp->steering, config->directory, config->interface_index);

    udp_groups_init(&udp->groups, &udp->steering.socket, config->interface_index);
    udp->packets = (struct watch){udp->steering.socket.fd, packets_ready};
    udp->departures = (struct watch){udp->steering.departures, process_departed};
    if (error || (error = udp_receiver_create(&udp->steering.socket, &udp->receiver)) ||
        (error = udp_sender_create(&sending, &udp->sender)))
        return error;
    if (udp->departures.fd >= 0 && (error = watch_add(&owner->watches, &udp->departures)))
        return error;
    return owner->upcalls->met(&udp->anybody) ? 0 : -ENOMEM;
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

int udp_link_open(struct link_owner *owner, const struct udp_link_config *config,
                  struct link **link)
{
    static const struct link_ops ops = {
        .connect = connect_flow,
        .disconnect = disconnect_flow,
        .send = send_packet,
        .flush = flush,
        .receive = receive,
        .catch_up = catch_up,
        .join = join,
        .leave = leave,
        .steer = steer,
        .end_flow = end_flow,
        .advance = advance,
        .exit = prepare_exit,
        .close = close_link,
    };
    struct udp_link *udp = calloc(1, sizeof(*udp));

    if (!udp)
        return -ENOMEM;
    udp->link = (struct link){.ops = &ops, .owner = owner, .is_lossy = true};
    udp->anybody = (struct link_peer){.link = &udp->link, .member = -1};
    for (size_t i = 0; i < PEER_BUCKETS; i++)
        list_init(&udp->peers[i]);

    int error = open_sockets(udp, config);

    if (error) {
        explain_failure(config->interface, error);
        close_link(&udp->link);
        return error;
    }
    *link = &udp->link;
    return 0;
}
