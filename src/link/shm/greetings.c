/* What two members say on their socket: hello, what they can do, and news that no ring carries. */
#include "base/descriptor.h"
#include "base/log.h"
#include "base/segment.h"
#include "base/unix_socket.h"
#include "link/shm/inside.h"

#include <sys/socket.h>

enum hello_descriptor { FD_TABLES, FD_DOORBELL, FD_PAIR /* from the side that connects */ };

static int send_greeting(struct shm_peer *peer, struct greeting greeting, int pair_fd)
{
    const struct shm_identity *self = &shm_link_of(peer)->self;
    int fds[] = {self->tables_fd, peer->base.link->owner->watches.doorbell, pair_fd};

    greeting.member = self->member->number;
    greeting.shard = self->shard;
    greeting.pid_namespace = self->pid_namespace;
    greeting.cookie_address = (uintptr_t)&self->tables->cookie;
    if (greeting.kind == GREETING_SHARES_PAGES)
        return unix_socket_send(peer->socket.fd, &greeting, sizeof(greeting), &self->pages_fd, 1);
    return unix_socket_send(peer->socket.fd, &greeting, sizeof(greeting), fds,
                            greeting.kind == GREETING_HELLO ? FD_PAIR + (pair_fd >= 0) : 0);
}

int peer_say_hello_first(struct shm_peer *peer, int pair_fd)
{
    return send_greeting(peer, (struct greeting){.kind = GREETING_HELLO}, pair_fd);
}

void peer_say_what_is_owed(struct shm_peer *peer)
{
    while (peer->owed_greetings) {
        struct greeting greeting = {.kind = __builtin_ctz(peer->owed_greetings)};

        /* After any other error it is gone, and its hang-up follows. */
        if (unix_socket_is_busy(send_greeting(peer, greeting, -1))) {
            peers_retry_later(shm_link_of(peer));
            return;
        }
        peer->owed_greetings &= ~(1U << greeting.kind);
    }
}

void shm_say(struct shm_peer *peer, enum greeting_kind kind)
{
    bool is_waiting = peer->owed_greetings;

    peer->owed_greetings |= 1U << kind;
    if (!is_waiting)
        peer_say_what_is_owed(peer);
}

bool shm_say_about_qp(struct shm_peer *peer, enum greeting_kind kind, uint32_t qpn, unsigned event)
{
    return !unix_socket_is_busy(
        send_greeting(peer, (struct greeting){kind, .qpn = qpn, .event = event}, -1));
}

/* Tells the owner what the peer can do, which is little if either side needs single packets. */
static void report_abilities(struct shm_peer *peer)
{
    if (atomic_load(&peer->pair->needs_single_packets)) {
        peer->base.max_burst = LINK_SINGLE_PACKETS;
        peer->base.we_can_copy = peer->base.it_can_copy = false;
    }
    upcalls_of(peer)->changed(&peer->base);
}

static int our_side(const struct shm_peer *peer)
{
    return peer->out.ring != &peer->pair->rings[0];
}

void peer_show_needs(struct shm_peer *peer)
{
    const struct shm_link *link = shm_link_of(peer);

    if (link->needs_single_packets) {
        peer->pair->captures[our_side(peer)] = link->capture;
        atomic_store(&peer->pair->needs_single_packets, true);
    }
    report_abilities(peer);
}

void shm_need_single_packets(struct shm_link *link, uint64_t capture)
{
    link->needs_single_packets = true;
    link->capture = capture;
    list_for_each (node, &link->peers)
        peer_show_needs(shm_peer_at(node));
}

bool shm_shares_capture(const struct shm_peer *peer)
{
    return peer->pair->captures[!our_side(peer)] == shm_link_of(peer)->capture;
}

static void try_copying(struct shm_peer *peer, const struct greeting *hello)
{
    uint64_t ours = shm_link_of(peer)->self.pid_namespace;

    /* Revoking needs the other's threads in our /proc, so both must be in one pid namespace. */
    peer->base.we_can_copy =
        ours && ours == hello->pid_namespace &&
        gate_probe(peer->base.process, hello->cookie_address, peer->base.tables->cookie);
    if (!peer->base.we_can_copy)
        log_call("member %d (process %d) is reached through rings alone", peer->base.member,
                 peer->base.process);
    shm_say(peer, peer->base.we_can_copy ? GREETING_CAN_COPY : GREETING_CANNOT_COPY);
}

void peer_stop_copying(struct shm_peer *peer)
{
    peer->base.we_can_copy = false;
    report_abilities(peer);
    shm_say(peer, GREETING_CANNOT_COPY);
}

static int take_hello(struct shm_peer *peer, const struct greeting *hello, int *fds)
{
    if (peer->base.tables || hello->member >= FABRIC_MAX_MEMBERS || hello->shard >= MAX_SHARDS ||
        fds[FD_DOORBELL] < 0)
        return -EPROTO;
    if (!peer->pair) {
        if (peer_admit(peer, hello->member, fds[FD_PAIR]))
            return -ENOMEM;
        shm_say(peer, GREETING_HELLO); /* if it is gone already, its packets still count */
    }
    if (!(peer->base.tables = segment_map(fds[FD_TABLES], sizeof(struct tables))))
        return -ENOMEM;
    peer->shard = hello->shard;
    peer->status = &peer->base.tables->shards[hello->shard];
    peer->out.unpark_flag = &peer->status->unpark_flag;
    atomic_store(&peer->out.ring->knows_flag, true);
    peer->doorbell = fds[FD_DOORBELL];
    fds[FD_DOORBELL] = -1;
    if (shm_link_of(peer)->self.pages_fd >= 0)
        shm_say(peer, GREETING_SHARES_PAGES);
    if (!peer->base.tables->is_card)
        peer->base.max_burst = RING_MAX_BURST;
    try_copying(peer, hello);
    doorbell_ring(peer->doorbell); /* for what we sent before we could ring */
    return 0;
}

static int take_greeting(struct shm_peer *peer, const struct greeting *greeting, int *fds)
{
    if (greeting->kind != GREETING_HELLO && !peer->pair)
        return -EPROTO;
    switch (greeting->kind) {
    case GREETING_HELLO:
        return take_hello(peer, greeting, fds);
    case GREETING_SHARES_PAGES:
        peer_pages_open(peer, fds[0]);
        fds[0] = -1;
        return 0;
    case GREETING_CAN_COPY:
    case GREETING_CANNOT_COPY:
        peer->base.it_can_copy = greeting->kind == GREETING_CAN_COPY;
        peer->has_said_if_it_copies = true;
        return 0;
    case GREETING_SPILLED:
        peer_receive_all(peer);
        return 0;
    case GREETING_MOVED:
    case GREETING_XRC_CLOSED:
    case GREETING_XRC_EVENT:
        upcalls_of(peer)->notified(peer->base.link->owner, greeting);
        return 0;
    default:
        return -EPROTO;
    }
}

int peer_read_greeting(struct shm_peer *peer)
{
    struct greeting greeting;
    int fds[UNIX_SOCKET_MAX_FDS];
    int error = unix_socket_receive(peer->socket.fd, &greeting, sizeof(greeting), fds);

    if (!error && (error = take_greeting(peer, &greeting, fds)))
        log_error("cannot connect to process %d: out of memory or descriptors", peer->base.process);
    if (peer->pair)
        report_abilities(peer);
    for (int i = 0; i < UNIX_SOCKET_MAX_FDS; i++)
        descriptor_close(fds[i]);
    return error;
}

void shm_catch_hello(struct shm_peer *peer)
{
    int saved_errno = errno;
    int error = peer->base.tables ? 0 : peer_read_greeting(peer);

    /* The owner's thread then sees a hang-up, and parts from it. */
    if (error && error != -EAGAIN && descriptor_is_kept(peer->socket.fd))
        shutdown(peer->socket.fd, SHUT_RDWR);
    errno = saved_errno;
}
