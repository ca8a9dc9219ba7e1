/* Meeting other members of the fabric, and parting from them. */
#include "base/descriptor.h"
#include "host/tap.h"
#include "host/zero_copy.h"
#include "link/rendezvous.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LISTENER_REST (100 * MILLISECOND)

/* Each side says hello, and later whether it can copy from the other. */
enum greeting_kind { HELLO = 1, CAN_COPY, CANNOT_COPY, SHARES_PAGES /* with the page file */ };
enum hello_descriptor { FD_TABLES, FD_DOORBELL, FD_PAIR /* from the side that connects */ };

struct greeting {
    uint32_t kind;
    uint32_t member;
    uint64_t pid_namespace;
    uint64_t cookie_address;
};

static int greet(struct peer *peer, enum greeting_kind kind, int pair_fd)
{
    struct adapter *adapter = peer->adapter;
    struct greeting greeting = {
        .kind = kind,
        .member = adapter->host.fabric.member,
        .pid_namespace = adapter->pid_namespace,
        .cookie_address = (uintptr_t)&adapter->tables->cookie,
    };
    int fds[] = {adapter->tables_fd, adapter->progress.doorbell, pair_fd};

    if (kind == SHARES_PAGES)
        return rendezvous_send(peer->socket.fd, &greeting, sizeof(greeting), &adapter->pages.fd, 1);
    return rendezvous_send(peer->socket.fd, &greeting, sizeof(greeting), fds,
                           kind == HELLO ? FD_PAIR + (pair_fd >= 0) : 0);
}

/*
 * The word that the kernel marks is a mutex's first in glibc and its second in musl, and the peer
 * may have either. The other word is a small number.
 */
bool peer_has_died(const struct peer *peer)
{
    if (!peer->tables)
        return false;

    const volatile int *words = (const volatile int *)&peer->tables->life;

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
    int place = peer->tables ? place_of_number(peer->tables, qpn) : -1;

    return place >= 0 && peer->tables->qps[place].qpn == qpn ? &peer->tables->qps[place] : NULL;
}

static void free_peer(struct peer *peer)
{
    list_remove(&peer->node);
    list_remove(&peer->touched_node);
    host_unwatch(&peer->adapter->host, &peer->socket);
    descriptor_close(peer->socket.fd);
    descriptor_close(peer->doorbell);
    zero_copy_part(peer);
    if (peer->pair)
        munmap(peer->pair, sizeof(*peer->pair));
    if (peer->tables)
        munmap(peer->tables, sizeof(*peer->tables));
    free(peer);
}

static void forget(struct peer *peer)
{
    struct adapter *adapter = peer->adapter;

    for (struct list *node; (node = list_pop(&peer->qps));) {
        struct host_qp *qp = container_of(node, struct host_qp, node);

        qp->ended_peer = peer->process;
        hca_qp_salvage_acks(&qp->hca);
        qp->has_lost_peer = true;
        route_forget(qp);
    }
    xrc_forget_peer(peer);
    multicast_forget_members(adapter);
    for (unsigned block = 0; block < HOST_BLOCKS; block++)
        if (adapter->peer_of_block[block] == peer)
            adapter->peer_of_block[block] = NULL;
    if (adapter->peer_of_member[peer->member] == peer)
        adapter->peer_of_member[peer->member] = NULL;
    free_peer(peer);
}

/* Two members that connected to each other at the same moment have two connections. */
static void part_from(struct adapter *adapter, int member)
{
    list_for_each (node, &adapter->peers) {
        struct peer *peer = container_of(node, struct peer, node);

        for (int pass = 0; peer->member == member && pass < RING_SLOTS; pass++)
            if (!peer_receive(peer, RING_SLOTS))
                break;
    }
    list_for_each (node, &adapter->peers)
        if (container_of(node, struct peer, node)->member == member)
            forget(container_of(node, struct peer, node));

    log_call("member %d left the fabric", member);
    hca_unblock(&adapter->host.hca);
    list_for_each (node, &adapter->host.services) {
        struct host_service *service = container_of(node, struct host_service, node);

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
    list_remove(&peer->node);
    list_append(&adapter->peers, &peer->node);
    if (adapter->tap)
        tap_meet(peer);
    if (!adapter->peer_of_member[member])
        adapter->peer_of_member[member] = peer;
    return 0;
}

static void try_copying(struct peer *peer, const struct greeting *hello)
{
    uint64_t ours = peer->adapter->pid_namespace;

    /* Revoking needs the other's threads in our /proc, so both must be in one pid namespace. */
    if (!ours || ours != hello->pid_namespace ||
        !gate_probe(peer->process, hello->cookie_address, peer->tables->cookie)) {
        log_call("member %d (process %d) is reached through rings alone", peer->member,
                 peer->process);
        greet(peer, CANNOT_COPY, -1);
        return;
    }
    peer->keys = (struct hca_key_table){peer->tables->keys, HOST_MAX_KEYS, peer->tables->cipher};
    peer->way.peer_keys = &peer->keys;
    peer->way.peer_revocations = &peer->tables->revocations;
    greet(peer, CAN_COPY, -1);
}

void peer_stop_copying(struct peer *peer)
{
    int saved_errno = errno;

    peer->way.peer_keys = NULL;
    greet(peer, CANNOT_COPY, -1);
    errno = saved_errno;
}

static int take_hello(struct peer *peer, const struct greeting *hello, int *fds)
{
    if (peer->tables || hello->member >= FABRIC_MAX_MEMBERS || fds[FD_DOORBELL] < 0)
        return -EPROTO;
    if (!peer->pair) {
        struct peer *earlier = peer->adapter->peer_of_member[hello->member];

        if (earlier && peer_has_died(earlier))
            part_from(peer->adapter, earlier->member); /* this one took over its number */
        if (share_pair(peer, (int)hello->member, fds[FD_PAIR], 1))
            return -ENOMEM;
        greet(peer, HELLO, -1); /* if it is gone already, its packets still count */
    }
    if (!(peer->tables = segment_map(fds[FD_TABLES], sizeof(*peer->tables))))
        return -ENOMEM;
    peer->doorbell = fds[FD_DOORBELL];
    fds[FD_DOORBELL] = -1;
    if (peer->adapter->pages.fd >= 0)
        greet(peer, SHARES_PAGES, -1);
    peer->way.max_run = RING_MAX_RUN;
    try_copying(peer, hello);
    doorbell_ring(peer->doorbell); /* for what we sent before we could ring */
    return 0;
}

static int read_greeting(struct peer *peer)
{
    struct greeting greeting;
    int fds[RENDEZVOUS_MAX_FDS];
    int error = rendezvous_receive(peer->socket.fd, &greeting, sizeof(greeting), fds);

    if (!error && greeting.kind == HELLO && (error = take_hello(peer, &greeting, fds)))
        log_error("cannot connect to process %d: out of memory or descriptors", peer->process);
    if (!error && (greeting.kind == CAN_COPY || greeting.kind == CANNOT_COPY)) {
        peer->way.peer_fetches = greeting.kind == CAN_COPY;
        peer->has_said_if_it_copies = true;
    }
    if (!error && greeting.kind == SHARES_PAGES) {
        zero_copy_meet(peer, fds[0]);
        fds[0] = -1;
    }
    tap_limit_way(peer);
    for (int i = 0; i < RENDEZVOUS_MAX_FDS; i++)
        descriptor_close(fds[i]);
    return error;
}

void peer_catch_hello(struct peer *peer)
{
    int saved_errno = errno, cancel_state;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    if (!peer->tables)
        read_greeting(peer);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
}

static void read_greetings(struct host *host, struct host_watch *watch)
{
    struct peer *peer = container_of(watch, struct peer, socket);
    int error;

    while (!(error = read_greeting(peer)))
        continue;
    if (error == -EAGAIN)
        return;
    if (!peer->pair)
        faults_catch_up(adapter_of(host)); /* it only knocked: see faults.h */
    if (peer->pair)
        part_from(adapter_of(host), peer->member);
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
    peer->way.max_run = SINGLE_PACKETS; /* until its hello shows that it has no tap */
    peer->adapter = adapter;
    peer->member = peer->doorbell = -1;
    peer->process = process;
    peer->socket = (struct host_watch){socket, read_greetings};
    list_append(&adapter->strangers, &peer->node);
    list_init(&peer->touched_node);
    list_init(&peer->qps);
    list_init(&peer->proxies);
    if (host_watch(&adapter->host, &peer->socket)) {
        free_peer(peer);
        return NULL;
    }
    return peer;
}

static int connect_to(struct adapter *adapter, int member)
{
    struct sockaddr_un address;
    pid_t process;

    fabric_member_address(&adapter->host.fabric, member, &address);

    int socket = rendezvous_connect(&address, &process);
    struct peer *peer = socket < 0 ? NULL : new_peer(adapter, socket, process);

    if (!peer)
        return socket < 0 ? socket : -ENOMEM;

    int pair_fd = segment_create("softhca-rings", sizeof(struct pair));
    int error = pair_fd < 0 ? pair_fd : greet(peer, HELLO, pair_fd);

    if (error || (error = share_pair(peer, member, pair_fd, 0)))
        free_peer(peer);
    descriptor_close(pair_fd);
    return error;
}

struct peer *peer_of_member(struct adapter *adapter, int member)
{
    if (member < 0 || member >= FABRIC_MAX_MEMBERS)
        return NULL;
    if (!adapter->peer_of_member[member]) {
        int saved_errno = errno, cancel_state;

        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);

        int error = connect_to(adapter, member);

        if (error && error != -ECONNREFUSED && error != -EPIPE && error != -ECONNRESET)
            log_error("cannot connect to member %d of the fabric: %s", member, strerror(-error));
        pthread_setcancelstate(cancel_state, NULL);
        errno = saved_errno;
    }
    return adapter->peer_of_member[member];
}

int host_block_owner(struct host *host, uint32_t block)
{
    struct adapter *adapter = adapter_of(host);

    if (block >= HOST_BLOCKS)
        return -ENOENT;
    if (adapter->tables->block_places[block])
        return host->fabric.member;
    if (adapter->peer_of_block[block])
        return adapter->peer_of_block[block]->member;
    return fabric_owner(&host->fabric, CLAIM_QP_BLOCK, block, block);
}

/* A member keeps its blocks until it dies, so the answer holds as long as the connection. */
struct peer *peer_of_number(struct adapter *adapter, uint32_t number)
{
    uint32_t block = (number & WIRE_24_BITS) >> HOST_BLOCK_BITS;
    struct peer **known = &adapter->peer_of_block[block];

    if (!*known)
        *known = peer_of_member(adapter, host_block_owner(&adapter->host, block));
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

    int socket = rendezvous_accept(adapter->listener.fd, &process);

    descriptor_close(socket);
    keep_spare(adapter);
    return socket >= 0;
}

static void accept_peers(struct host *host, struct host_watch *listener)
{
    struct adapter *adapter = adapter_of(host);
    pid_t process;
    int socket = rendezvous_accept(listener->fd, &process);

    if (socket >= 0) {
        new_peer(adapter, socket, process);
    } else if (socket == -EMFILE || socket == -ENFILE || socket == -ENOMEM) {
        log_error("cannot accept a peer: %s", strerror(-socket));
        if (turn_away(adapter))
            return;
        /* The caller stays in the backlog, and would wake us again at once. */
        host_unwatch(host, listener);
        adapter->listener_rests = true;
        progress_retry_at(adapter, host_now() + LISTENER_REST);
    }
}

void peers_resume_listening(struct adapter *adapter)
{
    keep_spare(adapter);
    if (adapter->listener_rests)
        adapter->listener_rests = host_watch(&adapter->host, &adapter->listener);
}

int peers_listen(struct adapter *adapter)
{
    const struct fabric *fabric = &adapter->host.fabric;
    struct sockaddr_un address;

    fabric_member_address(fabric, fabric->member, &address);

    int fd = rendezvous_listen(&address);

    if (fd < 0) {
        log_error("cannot listen in the fabric %s: %s", fabric->path, strerror(-fd));
        return fd;
    }
    adapter->listener = (struct host_watch){fd, accept_peers};
    keep_spare(adapter);
    return adapter->spare_descriptor < 0 ? -errno : host_watch(&adapter->host, &adapter->listener);
}
