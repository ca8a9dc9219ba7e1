/* Meeting other members of the fabric, and parting from them. */
#include "adapter/injection.h"
#include "adapter/xrc/xrc.h"
#include "adapter/zero_copy.h"
#include "base/clock.h"
#include "base/descriptor.h"
#include "base/segment.h"
#include "base/unix_socket.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LISTENER_REST (100 * MILLISECOND)

/* The wait doubles each time that it has not been enough. */
#define FIRST_CONGESTION_DELAY (2 * MILLISECOND)
#define LAST_CONGESTION_DELAY  (128 * MILLISECOND)

/*
 * The word that the kernel marks is a mutex's first in glibc and its second in musl, and the peer
 * may have either. The other word is a small number.
 */
bool peer_has_died(const struct peer *peer)
{
    if (!peer_tables(peer))
        return false;

    const volatile int *words = (const volatile int *)&peer_tables(peer)->life;

    return (words[0] | words[1]) & FUTEX_OWNER_DIED;
}

/* Whether it may be sending on a connection of its own, which we have yet to take up. */
bool peer_may_be_knocking(const struct peer *peer)
{
    struct pollfd listener = {peer->adapter->listener.fd, POLLIN, 0};

    list_for_each (node, &peer->adapter->strangers)
        if (container_of(node, struct peer, node)->process == peer->process)
            return true;
    return syscall(SYS_ppoll, &listener, 1, &(struct timespec){0}, NULL, 0) > 0 &&
           (listener.revents & POLLIN);
}

struct hca_qp_shared *peer_find_qp(const struct peer *peer, uint32_t qpn)
{
    struct tables *tables = peer_tables(peer);
    int place = tables ? place_of_number(tables, qpn) : -1;

    return place >= 0 && tables->qps[place].qpn == qpn ? &tables->qps[place] : NULL;
}

static void free_peer(struct peer *peer)
{
    list_remove(&peer->node);
    list_remove(&peer->touched_node);
    host_unwatch(&peer->adapter->shard, &peer->socket);
    descriptor_close(peer->socket.fd);
    descriptor_close(peer->doorbell);
    zero_copy_part(peer);
    hca_waitlist_end(&peer->adapter->shard.hca, &peer->line);
    peer->adapter->refusing = NULL;
    segment_unmap(peer->pair, sizeof(*peer->pair));
    segment_unmap(peer->tables, sizeof(*peer->tables));
    segment_unmap(peer->peeked_tables, sizeof(*peer->peeked_tables));
    free(peer);
}

static void forget_blocks(struct peer *peer)
{
    struct adapter *adapter = peer->adapter;

    for (unsigned block = 0; block < FABRIC_BLOCKS; block++)
        if (adapter->peer_of_block[block] == peer)
            adapter->peer_of_block[block] = NULL;
    if (adapter->peer_of_member[peer->member] == peer)
        adapter->peer_of_member[peer->member] = NULL;
}

static void forget(struct peer *peer)
{
    for (struct list *node; (node = list_pop(&peer->qps));) {
        struct shard_qp *qp = container_of(node, struct shard_qp, node);

        qp->ended_peer = peer->process;
        qp_salvage_acks(qp);
        qp->has_lost_peer = true;
        route_forget(qp);
    }
    forget_blocks(peer);
    xrc_inherit(peer);
    xrc_detach_proxies(peer);
    multicast_forget_members(peer->adapter);
    free_peer(peer);
}

/* Two members that connected to each other at the same moment have two connections. */
static void part_from(struct adapter *adapter, int member)
{
    list_for_each (node, &adapter->peers)
        if (container_of(node, struct peer, node)->member == member)
            peer_receive_all(container_of(node, struct peer, node));
    list_for_each (node, &adapter->peers)
        if (container_of(node, struct peer, node)->member == member)
            forget(container_of(node, struct peer, node));

    log_call("member %d left the fabric", member);
    xrc_end_abandoned(adapter, 0);
    hca_unblock(&adapter->shard.hca);
    list_for_each (node, &adapter->shard.services) {
        struct shard_service *service = container_of(node, struct shard_service, node);

        if (service->member_left)
            service->member_left(service, member);
    }
}

/* From here on, packets can pass. */
static int share_pair(struct peer *peer, int member, int pair_fd, int side)
{
    struct adapter *adapter = peer->adapter;

    if (!(peer->pair = segment_map(pair_fd, sizeof(*peer->pair))))
        return -ENOMEM;
    peer->member = member;
    peer->out.ring = &peer->pair->rings[side];
    peer->in.ring = &peer->pair->rings[!side];
    peer->our_gate = &peer->pair->gates[side];
    peer->its_gate = &peer->pair->gates[!side];
    peer->our_spill = &peer->pair->spills[side];
    peer->its_spill = &peer->pair->spills[!side];
    list_remove(&peer->node);
    list_append(&adapter->peers, &peer->node);
    if (adapter->tap)
        tap_meet(peer);
    if (!adapter->peer_of_member[member])
        adapter->peer_of_member[member] = peer;
    return 0;
}

int peer_admit(struct peer *stranger, int member, int pair_fd)
{
    struct peer *earlier = stranger->adapter->peer_of_member[member];

    if (earlier && peer_has_died(earlier))
        part_from(stranger->adapter, member); /* this one took over its number */
    return share_pair(stranger, member, pair_fd, 1);
}

void peer_peek_at_tables(struct peer *peer)
{
    int saved_errno = errno;
    int number =
        peer->peeked_tables ? -1 : fabric_find_tables(&peer->adapter->shard.fabric, peer->member);
    int fd = number < 0 || !peer->process ? -1 : segment_open_of(peer->process, number);

    if (fd >= 0)
        peer->peeked_tables = segment_map(fd, sizeof(*peer->peeked_tables));
    descriptor_close(fd);
    errno = saved_errno;
}

static void read_greetings(struct shard *shard, struct host_watch *watch)
{
    struct peer *peer = container_of(watch, struct peer, socket);
    int error;

    while (!(error = peer_read_greeting(peer)))
        continue;
    if (error == -EAGAIN)
        return;
    if (!peer->pair)
        faults_catch_up(adapter_of(shard)); /* it only knocked: see faults.h */
    if (peer->pair)
        part_from(adapter_of(shard), peer->member);
    else
        free_peer(peer);
}

/* Takes the socket, also on failure. */
static struct peer *new_peer(struct adapter *adapter, int socket, pid_t process)
{
    struct peer *peer = calloc(1, sizeof(*peer));

    if (!peer) {
        descriptor_close(socket);
        return NULL;
    }
    peer->route.max_burst = SINGLE_PACKETS; /* until its hello shows that it has no tap */
    peer->adapter = adapter;
    peer->member = peer->doorbell = -1;
    peer->process = process;
    peer->socket = (struct host_watch){socket, read_greetings};
    list_append(&adapter->strangers, &peer->node);
    list_init(&peer->touched_node);
    list_init(&peer->qps);
    hca_waitlist_init(&peer->line);
    if (host_watch(&adapter->shard, &peer->socket)) {
        free_peer(peer);
        return NULL;
    }
    return peer;
}

static int connect_to(struct adapter *adapter, int member)
{
    pid_t process;
    int socket = fabric_call(&adapter->shard.fabric, member, &process);
    struct peer *peer = socket < 0 ? NULL : new_peer(adapter, socket, process);

    if (!peer)
        return socket < 0 ? socket : -ENOMEM;

    int pair_fd = segment_create("softhca-rings", sizeof(struct pair));
    int error = pair_fd < 0 ? pair_fd : peer_say_hello_first(peer, pair_fd);

    if (error || (error = share_pair(peer, member, pair_fd, 0)))
        free_peer(peer);
    else
        atomic_fetch_add(adapter->shard.fabric.calls, 1);
    descriptor_close(pair_fd);
    return error;
}

void peers_retry_later(struct adapter *adapter)
{
    if (adapter->congested_until)
        return;

    uint64_t delay =
        MIN(MAX(2 * adapter->congestion_delay, FIRST_CONGESTION_DELAY), LAST_CONGESTION_DELAY);

    if (!adapter->congestion_delay)
        adapter->congested_since = clock_now();
    /* At random, or all the processes of a job would try again at once. */
    adapter->congestion_delay = delay;
    adapter->congested_until =
        clock_now() + delay / 2 + random_below(&adapter->shard.random, delay / 2);
    progress_retry_at(adapter, adapter->congested_until);
}

struct peer *peer_of_member(struct adapter *adapter, int member)
{
    if (member < 0 || member >= FABRIC_MAX_MEMBERS)
        return NULL;
    if (!adapter->peer_of_member[member] && !peers_are_congested(adapter)) {
        int saved_errno = errno, cancel_state;

        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);

        int error = connect_to(adapter, member);

        if (!error)
            adapter->congestion_delay = 0;
        else if (unix_socket_is_busy(error))
            peers_retry_later(adapter);
        else if (error != -ECONNREFUSED && error != -EPIPE && error != -ECONNRESET)
            log_error("cannot connect to member %d of the fabric: %s", member, strerror(-error));
        pthread_setcancelstate(cancel_state, NULL);
        errno = saved_errno;
    }
    return adapter->peer_of_member[member];
}

int host_block_owner(struct shard *shard, uint32_t block)
{
    struct adapter *adapter = adapter_of(shard);

    if (block >= FABRIC_BLOCKS)
        return -ENOENT;
    if (adapter->tables->block_places[block])
        return shard->fabric.member;
    if (adapter->peer_of_block[block])
        return adapter->peer_of_block[block]->member;
    return fabric_owner(&shard->fabric, CLAIM_QP_BLOCK, block, block);
}

/* A member keeps its blocks until it dies, so the answer holds as long as the connection. */
struct peer *peer_of_number(struct adapter *adapter, uint32_t number)
{
    uint32_t block = (number & WIRE_24_BITS) >> FABRIC_BLOCK_BITS;
    struct peer **known = &adapter->peer_of_block[block];

    if (!*known)
        *known = peer_of_member(adapter, host_block_owner(&adapter->shard, block));
    return *known;
}

static void keep_spare(struct adapter *adapter)
{
    if (adapter->spare_descriptor < 0)
        adapter->spare_descriptor =
            descriptor_keep(fcntl(adapter->listener.fd, F_DUPFD_CLOEXEC, 0));
}

/* Left in the backlog, a caller would wait for us without end. Hung up on, it retries and fails. */
static bool turn_away(struct adapter *adapter)
{
    pid_t process;

    descriptor_close(adapter->spare_descriptor);
    adapter->spare_descriptor = -1;

    int socket = unix_socket_accept(adapter->listener.fd, &process);

    descriptor_close(socket);
    keep_spare(adapter);
    return socket >= 0;
}

/* Returns whether there was a caller. */
static bool accept_one(struct adapter *adapter)
{
    struct host_watch *listener = &adapter->listener;
    pid_t process;
    int socket = unix_socket_accept(listener->fd, &process);

    if (socket >= 0) {
        new_peer(adapter, socket, process);
    } else if (socket == -EMFILE || socket == -ENFILE || socket == -ENOMEM) {
        log_error("cannot accept a peer: %s", strerror(-socket));
        if (turn_away(adapter))
            return true;
        /* The caller stays in the backlog, and would wake us again at once. */
        host_unwatch(&adapter->shard, listener);
        adapter->listener_rests = true;
        progress_retry_at(adapter, clock_now() + LISTENER_REST);
    }
    return socket >= 0;
}

static void accept_peer(struct shard *shard, struct host_watch *listener)
{
    (void)listener;
    accept_one(adapter_of(shard));
}

void peers_catch_up(struct adapter *adapter)
{
    unsigned calls = atomic_load(adapter->shard.fabric.calls);
    int saved_errno = errno, cancel_state;

    if (calls == adapter->calls_seen)
        return;
    adapter->calls_seen = calls;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    do {
        list_for_each (node, &adapter->strangers)
            read_greetings(&adapter->shard, &container_of(node, struct peer, node)->socket);
    } while (!adapter->listener_rests && accept_one(adapter));
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
}

void peers_retry(struct adapter *adapter, uint64_t now)
{
    if (adapter->congested_until > now) {
        progress_retry_at(adapter, adapter->congested_until);
    } else if (adapter->congested_until) {
        adapter->congested_until = 0;
        peers_catch_up(adapter); /* two connections to one member would waste descriptors */
        list_for_each (node, &adapter->peers)
            if (!peers_are_congested(adapter))
                peer_say_what_is_owed(container_of(node, struct peer, node));
    }
    keep_spare(adapter);
    if (adapter->listener_rests)
        adapter->listener_rests = host_watch(&adapter->shard, &adapter->listener);
}

int peers_listen(struct adapter *adapter)
{
    const struct fabric *fabric = &adapter->shard.fabric;
    int fd = fabric_listen(fabric);

    if (fd < 0) {
        log_error("cannot listen in the fabric %s: %s", fabric->path, strerror(-fd));
        return fd;
    }
    adapter->listener = (struct host_watch){fd, accept_peer};
    keep_spare(adapter);
    return adapter->spare_descriptor < 0 ? -errno : host_watch(&adapter->shard, &adapter->listener);
}
