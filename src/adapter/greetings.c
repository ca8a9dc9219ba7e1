/* What two members say on their socket: hello, what they can do, and news that no ring carries. */
#include "adapter/injection.h"
#include "adapter/xrc/xrc.h"
#include "adapter/zero_copy.h"
#include "base/descriptor.h"
#include "base/segment.h"
#include "base/unix_socket.h"
#include "base/watch.h"

#include <errno.h>
#include <sys/socket.h>

enum hello_descriptor { FD_TABLES, FD_DOORBELL, FD_PAIR /* from the side that connects */ };

struct greeting {
    uint32_t kind;
    uint32_t member;
    uint64_t pid_namespace;
    uint64_t cookie_address;
    uint32_t qpn, event; /* for XRC */
};

static int send_greeting(struct peer *peer, struct greeting greeting, int pair_fd)
{
    struct adapter *adapter = peer->adapter;
    int fds[] = {adapter->tables_fd, adapter->progress.doorbell, pair_fd};

    greeting.member = adapter->shard.fabric.member;
    greeting.pid_namespace = adapter->pid_namespace;
    greeting.cookie_address = (uintptr_t)&adapter->tables->cookie;
    if (greeting.kind == GREETING_SHARES_PAGES)
        return unix_socket_send(peer->socket.fd, &greeting, sizeof(greeting), &adapter->pages.fd,
                                1);
    return unix_socket_send(peer->socket.fd, &greeting, sizeof(greeting), fds,
                            greeting.kind == GREETING_HELLO ? FD_PAIR + (pair_fd >= 0) : 0);
}

int peer_say_hello_first(struct peer *peer, int pair_fd)
{
    return send_greeting(peer, (struct greeting){.kind = GREETING_HELLO}, pair_fd);
}

void peer_say_what_is_owed(struct peer *peer)
{
    while (peer->owed_greetings) {
        struct greeting greeting = {.kind = __builtin_ctz(peer->owed_greetings)};

        /* After any other error it is gone, and its hang-up follows. */
        if (unix_socket_is_busy(send_greeting(peer, greeting, -1))) {
            peers_retry_later(peer->adapter);
            return;
        }
        peer->owed_greetings &= ~(1U << greeting.kind);
    }
}

void peer_say(struct peer *peer, enum greeting_kind kind)
{
    bool is_waiting = peer->owed_greetings;

    peer->owed_greetings |= 1U << kind;
    if (!is_waiting)
        peer_say_what_is_owed(peer);
}

bool peer_say_about_qp(struct peer *peer, enum greeting_kind kind, uint32_t qpn, unsigned event)
{
    return !unix_socket_is_busy(
        send_greeting(peer, (struct greeting){kind, .qpn = qpn, .event = event}, -1));
}

static void try_copying(struct peer *peer, const struct greeting *hello)
{
    uint64_t ours = peer->adapter->pid_namespace;

    /* Revoking needs the other's threads in our /proc, so both must be in one pid namespace. */
    if (!ours || ours != hello->pid_namespace ||
        !gate_probe(peer->process, hello->cookie_address, peer->tables->cookie)) {
        log_call("member %d (process %d) is reached through rings alone", peer->member,
                 peer->process);
        peer_say(peer, GREETING_CANNOT_COPY);
        return;
    }
    peer->keys = (struct hca_key_table){peer->tables->keys, TABLES_MAX_KEYS, peer->tables->cipher};
    peer->route.peer_keys = &peer->keys;
    peer->route.peer_revocations = &peer->tables->revocations;
    peer_say(peer, GREETING_CAN_COPY);
}

void peer_stop_copying(struct peer *peer)
{
    peer->route.peer_keys = NULL;
    peer_say(peer, GREETING_CANNOT_COPY);
}

static int take_hello(struct peer *peer, const struct greeting *hello, int *fds)
{
    if (peer->tables || hello->member >= FABRIC_MAX_MEMBERS || fds[FD_DOORBELL] < 0)
        return -EPROTO;
    if (!peer->pair) {
        if (peer_admit(peer, (int)hello->member, fds[FD_PAIR]))
            return -ENOMEM;
        peer_say(peer, GREETING_HELLO); /* if it is gone already, its packets still count */
    }
    if (!(peer->tables = segment_map(fds[FD_TABLES], sizeof(*peer->tables))))
        return -ENOMEM;
    peer->doorbell = fds[FD_DOORBELL];
    fds[FD_DOORBELL] = -1;
    if (peer->adapter->pages.fd >= 0)
        peer_say(peer, GREETING_SHARES_PAGES);
    peer->route.max_burst = RING_MAX_BURST;
    try_copying(peer, hello);
    doorbell_ring(peer->doorbell); /* for what we sent before we could ring */
    return 0;
}

static int take_greeting(struct peer *peer, const struct greeting *greeting, int *fds)
{
    if (greeting->kind != GREETING_HELLO && !peer->pair)
        return -EPROTO;
    switch (greeting->kind) {
    case GREETING_HELLO:
        return take_hello(peer, greeting, fds);
    case GREETING_SHARES_PAGES:
        zero_copy_meet(peer, fds[0]);
        fds[0] = -1;
        return 0;
    case GREETING_CAN_COPY:
    case GREETING_CANNOT_COPY:
        peer->route.peer_fetches = greeting->kind == GREETING_CAN_COPY;
        peer->has_said_if_it_copies = true;
        return 0;
    case GREETING_SPILLED:
        peer_receive_all(peer);
        return 0;
    case GREETING_XRC_CLOSED:
        xrc_end_abandoned(peer->adapter, greeting->qpn);
        return 0;
    case GREETING_XRC_EVENT:
        xrc_take_event(peer->adapter, greeting->qpn, greeting->event);
        return 0;
    default:
        return -EPROTO;
    }
}

int peer_read_greeting(struct peer *peer)
{
    struct greeting greeting;
    int fds[UNIX_SOCKET_MAX_FDS];
    int error = unix_socket_receive(peer->socket.fd, &greeting, sizeof(greeting), fds);

    if (!error && (error = take_greeting(peer, &greeting, fds)))
        log_error("cannot connect to process %d: out of memory or descriptors", peer->process);
    tap_limit_way(peer);
    for (int i = 0; i < UNIX_SOCKET_MAX_FDS; i++)
        descriptor_close(fds[i]);
    return error;
}

void peer_catch_hello(struct peer *peer)
{
    int saved_errno = errno;
    int error = peer->tables ? 0 : peer_read_greeting(peer);

    /* The thread then sees a hang-up, and parts from it. */
    if (error && error != -EAGAIN && descriptor_is_kept(peer->socket.fd))
        shutdown(peer->socket.fd, SHUT_RDWR);
    errno = saved_errno;
}
