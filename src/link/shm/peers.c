/* Meeting other members of the fabric, and parting from them. */
#include "base/clock.h"
#include "base/descriptor.h"
#include "base/log.h"
#include "base/segment.h"
#include "base/unix_socket.h"
#include "link/shm/inside.h"

#include <assert.h>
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

static struct fabric *fabric_of(const struct shm_link *link)
{
    return link->self.member->fabric;
}

static struct watch_set *watches_of(const struct shm_link *link)
{
    return &link->link.owner->watches;
}

/*
 * The word that the kernel marks is a mutex's first in glibc and its second in musl, and the peer
 * may have either. The other word is a small number.
 */
bool shm_peer_has_died(const struct shm_peer *peer)
{
    if (!shm_peer_tables(peer))
        return false;

    const volatile int *words =
        (const volatile int *)&shm_peer_tables(peer)->shards[peer->shard].life;

    return (words[0] | words[1]) & FUTEX_OWNER_DIED;
}

/* Whether it may be sending on a connection of its own, which we have yet to take up. */
bool peer_may_be_calling(const struct shm_peer *peer)
{
    struct pollfd listener = {shm_link_of(peer)->listener.fd, POLLIN, 0};

    list_for_each (node, &shm_link_of(peer)->strangers)
        if (shm_peer_at(node)->base.process == peer->base.process)
            return true;
    return syscall(SYS_ppoll, &listener, 1, &(struct timespec){0}, NULL, 0) > 0 &&
           (listener.revents & POLLIN);
}

struct hca_qp_shared *shm_peer_qp(const struct shm_peer *peer, uint32_t qpn)
{
    struct tables *tables = shm_peer_tables(peer);
    int place = tables && !tables->is_card ? place_of_number(tables, qpn) : -1;

    return place >= 0 && tables->qps[place].qpn == qpn ? &tables->qps[place] : NULL;
}

struct qp_move shm_peer_move(const struct shm_peer *peer, uint32_t qpn)
{
    struct tables *tables = peer->base.tables;
    int place = tables && tables->moves ? place_of_number(tables, qpn) : -1;
    struct qp_move move = place >= 0 ? atomic_load(&tables->qp_moves[place]) : (struct qp_move){0};

    /* The peer wrote the number, and callers index with it. */
    return move.member < FABRIC_MAX_MEMBERS ? move : (struct qp_move){0};
}

/* Takes a peer off its list, and puts it on another unless that is NULL. */
static void relist(struct shm_peer *peer, struct list *list)
{
    lock_acquire(shm_link_of(peer)->self.peers_lock);
    list_remove(&peer->node);
    if (list)
        list_append(list, &peer->node);
    lock_release(shm_link_of(peer)->self.peers_lock);
}

static void free_peer(struct shm_peer *peer)
{
    if (peer->base.route)
        upcalls_of(peer)->parted(&peer->base);
    relist(peer, NULL);
    list_remove(&peer->touched_node);
    list_remove(&peer->polled_node);
    watch_remove(watches_of(shm_link_of(peer)), &peer->socket);
    descriptor_close(peer->socket.fd);
    descriptor_close(peer->doorbell);
    peer_pages_close(peer);
    peer->base.link->refusing = NULL;
    segment_unmap(peer->pair, sizeof(struct pair));
    segment_unmap(peer->base.tables, sizeof(struct tables));
    segment_unmap(peer->peeked_tables, sizeof(struct tables));
    free(peer);
}

static void forget(struct shm_link *link, struct shm_peer *peer)
{
    for (unsigned block = 0; block < FABRIC_BLOCKS; block++)
        if (link->peer_of_block[block] == peer)
            link->peer_of_block[block] = NULL;
    if (link->peer_of_member[peer->base.member] == peer)
        link->peer_of_member[peer->base.member] = NULL;
    audiences_forget(link);
    free_peer(peer);
}

static void part_from(struct shm_link *link, int member)
{
    list_for_each (node, &link->peers)
        if (shm_peer_at(node)->base.member == member)
            peer_receive_all(shm_peer_at(node));
    list_for_each (node, &link->peers)
        if (shm_peer_at(node)->base.member == member)
            forget(link, shm_peer_at(node));
    log_call("member %d left the fabric", member);
    link->link.owner->upcalls->member_left(link->link.owner, member);
}

/* From here on, packets can pass. */
static int share_pair(struct shm_peer *peer, int member, int pair_fd, int side)
{
    struct shm_link *link = shm_link_of(peer);

    assert(!peer->pair && member >= 0 && member < FABRIC_MAX_MEMBERS);
    peer->base.member = member;
    if (!upcalls_of(peer)->met(&peer->base) ||
        !(peer->pair = segment_map(pair_fd, sizeof(struct pair))))
        return -ENOMEM;
    peer->out.ring = &peer->pair->rings[side];
    peer->in = ring_consumer_of(&peer->pair->rings[!side]);
    peer->our_gate = &peer->pair->gates[side];
    peer->its_gate = &peer->pair->gates[!side];
    peer->our_spill = &peer->pair->spills[side];
    peer->its_spill = &peer->pair->spills[!side];
    relist(peer, &link->peers);
    list_append(&link->polled, &peer->polled_node);
    peer_show_needs(peer);
    if (!link->peer_of_member[member])
        link->peer_of_member[member] = peer;
    return 0;
}

int peer_admit(struct shm_peer *stranger, int member, int pair_fd)
{
    struct shm_peer *earlier = shm_link_of(stranger)->peer_of_member[member];

    if (earlier && shm_peer_has_died(earlier))
        part_from(shm_link_of(stranger), member); /* this one took over its number */
    return share_pair(stranger, member, pair_fd, 1);
}

void shm_peek_at_tables(struct shm_peer *peer)
{
    if (shm_peer_tables(peer) || !peer->base.process)
        return;

    int saved_errno = errno;
    int number = fabric_find_tables(fabric_of(shm_link_of(peer)), peer->base.member, &peer->shard);
    int fd = number < 0 ? -1 : segment_open_of(peer->base.process, number);

    if (fd >= 0)
        peer->peeked_tables = segment_map(fd, sizeof(struct tables));
    descriptor_close(fd);
    errno = saved_errno;
}

static void read_greetings(struct watch *watch)
{
    struct shm_peer *peer = container_of(watch, struct shm_peer, socket);
    int error;

    while (!(error = peer_read_greeting(peer)))
        continue;
    if (error == -EAGAIN)
        return;
    if (peer->pair) {
        part_from(shm_link_of(peer), peer->base.member);
        return;
    }
    /* It only knocked, and waits for our hang-up: see fabric/rule_file.h. */
    upcalls_of(peer)->notified(peer->base.link->owner, NULL);
    free_peer(peer);
}

/* Takes the socket, also on failure. */
static struct shm_peer *new_peer(struct shm_link *link, int socket, pid_t process)
{
    static struct shard_status unknown_status; /* never written; it holds no lease */
    struct shm_peer *peer = calloc(1, sizeof(*peer));

    if (!peer) {
        descriptor_close(socket);
        return NULL;
    }
    /* Bursts must wait until its hello shows that it can take them. */
    peer->base = (struct link_peer){
        .link = &link->link, .member = -1, .process = process, .max_burst = LINK_SINGLE_PACKETS};
    peer->status = &unknown_status;
    peer->doorbell = -1;
    peer->socket = (struct watch){socket, read_greetings};
    list_append(&link->strangers, &peer->node);
    list_init(&peer->touched_node);
    list_init(&peer->polled_node);
    if (watch_add(watches_of(link), &peer->socket)) {
        free_peer(peer);
        return NULL;
    }
    return peer;
}

static int connect_to(struct shm_link *link, int member)
{
    pid_t process;
    int socket = fabric_call(fabric_of(link), member, &process);
    struct shm_peer *peer = socket < 0 ? NULL : new_peer(link, socket, process);

    if (!peer)
        return socket < 0 ? socket : -ENOMEM;

    int pair_fd = segment_create("softhca-rings", sizeof(struct pair));
    int error = pair_fd < 0 ? pair_fd : peer_say_hello_first(peer, pair_fd);

    if (error || (error = share_pair(peer, member, pair_fd, 0)))
        free_peer(peer);
    else
        atomic_fetch_add(&fabric_of(link)->residence.table->calls, 1);
    descriptor_close(pair_fd);
    return error;
}

void peers_retry_later(struct shm_link *link)
{
    if (link->congested_until)
        return;

    uint64_t delay =
        MIN(MAX(2 * link->congestion_delay, FIRST_CONGESTION_DELAY), LAST_CONGESTION_DELAY);

    if (!link->congestion_delay)
        link->congested_since = clock_now();
    /* At random, or all the processes of a job would try again at once. */
    link->congestion_delay = delay;
    link->congested_until = clock_now() + delay / 2 + random_below(&link->random, delay / 2);
    link_retry_at(link->link.owner, link->congested_until);
}

struct shm_peer *shm_peer_of_member(struct shm_link *link, int member)
{
    if (member < 0 || member >= FABRIC_MAX_MEMBERS)
        return NULL;
    if (!link->peer_of_member[member] && !shm_is_congested(link)) {
        int saved_errno = errno, cancel_state;

        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);

        int error = connect_to(link, member);

        if (!error)
            link->congestion_delay = 0;
        else if (unix_socket_is_busy(error))
            peers_retry_later(link);
        else if (error != -ECONNREFUSED && error != -EPIPE && error != -ECONNRESET)
            log_error("cannot connect to member %d of the fabric: %s", member, strerror(-error));
        pthread_setcancelstate(cancel_state, NULL);
        errno = saved_errno;
    }
    return link->peer_of_member[member];
}

int shm_block_owner(const struct shm_link *link, uint32_t block)
{
    const struct tables *tables = link->self.tables;

    if (block >= FABRIC_BLOCKS)
        return -ENOENT;
    if (tables->block_places[block])
        return tables->block_members[tables->block_places[block] - 1];
    if (link->peer_of_block[block])
        return link->peer_of_block[block]->base.member;
    return fabric_owner(fabric_of(link), CLAIM_QP_BLOCK, block, block);
}

/* A member keeps its blocks until it dies, so the answer holds as long as the connection. */
struct shm_peer *shm_peer_of_number(struct shm_link *link, uint32_t number)
{
    uint32_t block = block_of_number(number);

    if (!link->peer_of_block[block])
        link->peer_of_block[block] = shm_peer_of_member(link, shm_block_owner(link, block));
    return link->peer_of_block[block];
}

static void keep_spare(struct shm_link *link)
{
    if (link->spare_descriptor < 0)
        link->spare_descriptor = descriptor_keep(fcntl(link->listener.fd, F_DUPFD_CLOEXEC, 0));
}

/* Left in the backlog, a caller would wait for us without end. Hung up on, it retries and fails. */
static bool turn_away(struct shm_link *link)
{
    pid_t process;

    descriptor_close(link->spare_descriptor);
    link->spare_descriptor = -1;

    int socket = unix_socket_accept(link->listener.fd, &process);

    descriptor_close(socket);
    keep_spare(link);
    return socket >= 0;
}

static void rest_listener(struct shm_link *link, uint64_t now)
{
    link->listener_rests_until = now + LISTENER_REST;
    link_retry_at(link->link.owner, link->listener_rests_until);
}

/* Returns whether there was a caller. */
static bool accept_one(struct shm_link *link)
{
    pid_t process;
    int socket = unix_socket_accept(link->listener.fd, &process);

    if (socket >= 0) {
        new_peer(link, socket, process);
    } else if (socket == -EMFILE || socket == -ENFILE || socket == -ENOMEM) {
        log_error("cannot accept a peer: %s", strerror(-socket));
        if (turn_away(link))
            return true;
        /* The caller stays in the backlog, and would wake us again at once. */
        watch_remove(watches_of(link), &link->listener);
        rest_listener(link, clock_now());
    }
    return socket >= 0;
}

static void take_caller(struct watch *listener)
{
    accept_one(container_of(listener, struct shm_link, listener));
}

void shm_accept_callers(struct shm_link *link)
{
    unsigned calls = atomic_load(&fabric_of(link)->residence.table->calls);
    int saved_errno = errno, cancel_state;

    if (calls == link->calls_seen)
        return;
    link->calls_seen = calls;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    do {
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a freed peer has left the list */
        list_for_each (node, &link->strangers)
            read_greetings(&shm_peer_at(node)->socket);
    } while (!link->listener_rests_until && accept_one(link));
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
}

uint64_t peers_advance(struct link *base, uint64_t now)
{
    struct shm_link *link = shm_of(base);

    parking_review(link, now);
    if (link->congested_until && link->congested_until <= now) {
        link->congested_until = 0;
        shm_accept_callers(link); /* two connections to one member would waste descriptors */
        list_for_each (node, &link->peers)
            if (!shm_is_congested(link))
                peer_say_what_is_owed(shm_peer_at(node));
    }
    if (link->listener_rests_until && link->listener_rests_until <= now) {
        link->listener_rests_until = 0;
        keep_spare(link);
        if (watch_add(watches_of(link), &link->listener))
            rest_listener(link, now);
    }
    if (link->congested_until)
        link_retry_at(base->owner, link->congested_until);
    return link->listener_rests_until ?: TIME_NEVER;
}

int shm_listen(struct shm_link *link, const struct shm_identity *self, uint64_t seed)
{
    int fd = member_listen(self->member);

    link->self = *self;
    link->unpark_flag = &self->tables->shards[self->shard].unpark_flag;
    link->random.state = seed;
    if (fd < 0) {
        log_error("cannot listen in the fabric %s: %s", fabric_of(link)->path, strerror(-fd));
        return fd;
    }
    link->listener = (struct watch){fd, take_caller};
    keep_spare(link);
    if (link->spare_descriptor < 0)
        return -errno;
    member_show_tables(self->member, self->tables_fd, self->shard);
    return watch_add(watches_of(link), &link->listener);
}

void peers_close(struct link *base)
{
    struct shm_link *link = shm_of(base);

    list_splice(&link->peers, &link->strangers);
    list_for_each (node, &link->peers)
        free_peer(shm_peer_at(node));
    descriptor_close(link->listener.fd);
    descriptor_close(link->spare_descriptor);
}
