/*
 * QPs that one thread made, and several use, *move* to those threads' shards. A QP keeps its
 * number, which still leads to its *home*. Packets that arrive there are delivered under both locks
 * (arrival.c), which is why a QP moves only to a later shard. The tables say where it is now, and
 * its peers *follow* it when they can. Only speed depends on that.
 *
 * One rule keeps packets in order: a QP changes from one ring to another only when the first has
 * delivered all that it held. Nobody waits long for that. It is tried again later.
 */
#include "adapter/progress.h"
#include "base/clock.h"

#include <errno.h>

/* A peer that is awake empties a full ring in less. */
#define DRAIN_TIME    (100 * MICROSECOND)
#define LONGEST_PAUSE (2 * MILLISECOND)

#define FIRST_DELAY (100 * MICROSECOND)
#define LAST_DELAY  SECOND

static uint32_t peer_qpn_of(const struct shard_qp *qp)
{
    return qp->hca.shared->attributes.peer_qpn;
}

bool shard_qp_may_move(const struct shard_qp *qp)
{
    const struct shard *shard = shard_of_qp(qp);

    /* A card would not follow, and a group's members are the shard's. */
    return qp->hca.type <= HCA_UD && !qp->groups && numbers_home(shard, qp->place) == shard &&
           !(route_member(qp) && qp->flow.peer->tables && qp->flow.peer->tables->is_card);
}

/* A shard's connection to a member, once that is as good as an old one; or NULL. */
static struct shm_peer *acquaintance(struct shard *shard, int member)
{
    struct shm_peer *peer = shm_peer_of_member(&shard->shm, member);

    return peer && shm_is_acquainted(peer) ? peer : NULL;
}

static bool is_ready(struct shard_qp *qp, struct shard *to)
{
    return qp->awaited_member < 0 && !list_is_linked(&qp->held_node) &&
           past_life_suits(to, qp->place) &&
           (!route_member(qp) || acquaintance(to, qp->flow.peer->member));
}

static bool has_drained(struct shard_qp *qp, uint64_t deadline)
{
    if (qp->hca.type != HCA_UD)
        return !route_member(qp) || shm_drain(route_member(qp), deadline);
    list_for_each (node, &shard_of_qp(qp)->shm.peers)
        if (!shm_drain(shm_peer_at(node), deadline))
            return false;
    return true;
}

static void move(struct shard_qp *qp, struct shard *to, uint32_t count)
{
    struct shard *from = shard_of_qp(qp);

    hca_qp_move(&qp->hca, &to->hca);
    to->private->numbers[qp->place].shard = to;
    atomic_store(&to->adapter->tables->qp_moves[qp->place],
                 ((struct qp_move){count, to->member.number}));
    from->qp_count--;
    to->qp_count++;
    qp->may_hear_at_home = true;
    qp->hca.counters->moved_qps++;
    if (route_member(qp))
        route_switch(qp, to->shm.peer_of_member[qp->flow.peer->member]);
    log_call("QP %#x: moves to shard %u", qp->hca.shared->qpn, to->index);
}

int shard_move_qps(struct shard *from, struct shard *to, struct shard_qp **qps, size_t count)
{
    struct tables *tables = from->adapter->tables;
    bool is_possible = true;

    /* Each is asked, so that all the new connections start at once. */
    for (size_t i = 0; i < count; i++)
        is_possible &= is_ready(qps[i], to);

    /* Nobody else empties the rings that lead to this process, now that we hold all shards. */
    shard_flush(from);
    shard_take_in(from);

    uint64_t deadline = clock_now() + DRAIN_TIME;

    /* Taking in may have parted us from a peer. */
    for (size_t i = 0; is_possible && i < count; i++)
        is_possible =
            (!route_member(qps[i]) || to->shm.peer_of_member[qps[i]->flow.peer->member]) &&
            has_drained(qps[i], deadline);
    if (!is_possible)
        return -EAGAIN;
    if (hca_make_room(&to->hca, count))
        return -ENOMEM;
    for (size_t i = 0; i < count; i++)
        move(qps[i], to, tables->moves + 1);
    tables->moves++;
    list_for_each (node, &from->shm.peers)
        shm_say(shm_peer_at(node), GREETING_MOVED);
    return 0;
}

bool moves_hide_mail(const struct shard_qp *qp, int member)
{
    return shm_has_mail_from(&numbers_home(shard_of_qp(qp), qp->place)->shm, member);
}

void moves_follow_soon(struct shard *shard)
{
    struct following *following = &shard->following;

    following->delay = FIRST_DELAY;
    following->is_done = false;
    if (!following->pause_ends)
        following->next_try = 0;
    shard_deadline_changed(shard);
}

static int refuse_packet(struct link_flow *flow, const struct wire_path *path,
                         const struct wire_packet *packet, const struct iovec *pieces,
                         unsigned count)
{
    (void)flow, (void)path, (void)packet, (void)pieces, (void)count;
    return -EAGAIN;
}

void moves_end_pause(struct shard_qp *qp)
{
    if (qp->flow.send != refuse_packet)
        return;
    shm_connect(&qp->flow, route_member(qp));
    hca_qp_wake(&qp->hca);
}

/* Stops all that goes to this member for QPs that have left it. */
static void begin_pause(struct shard *shard, struct shm_peer *home)
{
    unsigned moves = home->base.tables ? home->base.tables->moves : 0;

    if (!moves || shm_peer_has_died(home))
        return;
    home->is_paused = home->moves_followed != moves;
    list_for_each (node, &home->base.route->qps) {
        struct shard_qp *qp = container_of(node, struct shard_qp, node);
        int member = shm_sender_of(home, peer_qpn_of(qp));

        if (member == home->base.member)
            continue;
        if (acquaintance(shard, member)) {
            qp->flow.send = refuse_packet;
            home->is_paused = true;
        } else {
            shard->following.is_done = false;
        }
    }
    home->moves_at_pause = moves;
    home->sent_at_pause = home->out.produced;
}

static void end_pause(struct shard *shard, struct shm_peer *home, bool has_drained)
{
    home->is_paused = false;
    if (has_drained)
        home->moves_followed = home->moves_at_pause;
    shard->following.is_done &= has_drained;
    list_for_each (node, &home->base.route->qps) {
        struct shard_qp *qp = container_of(node, struct shard_qp, node);
        struct shm_peer *peer = shard->shm.peer_of_member[shm_sender_of(home, peer_qpn_of(qp))];

        if (qp->flow.send == refuse_packet && has_drained && peer)
            route_switch(qp, peer);
        moves_end_pause(qp);
    }
    hca_unblock(&shard->hca);
}

/* The ring cannot be awaited with the lock held: its receiver may need that lock for us. */
uint64_t moves_follow(struct shard *shard, uint64_t now)
{
    struct following *following = &shard->following;
    bool is_paused = false;

    if (!following->pause_ends && now < following->next_try)
        return following->next_try;
    if (!following->pause_ends) {
        following->is_done = true;
        following->pause_ends = now + LONGEST_PAUSE;
        shard_flush(shard);
        list_for_each (node, &shard->shm.peers)
            begin_pause(shard, shm_peer_at(node));
    }
    list_for_each (node, &shard->shm.peers) {
        struct shm_peer *home = shm_peer_at(node);
        bool has_drained = home->is_paused && shm_has_taken(home, home->sent_at_pause) &&
                           spill_is_empty(home->our_spill);

        if (has_drained || (home->is_paused && now >= following->pause_ends))
            end_pause(shard, home, has_drained);
        is_paused |= home->is_paused;
    }
    if (is_paused)
        return now + DRAIN_TIME;
    following->pause_ends = 0;
    following->next_try = following->is_done ? TIME_NEVER : now + following->delay;
    following->delay = MIN(2 * following->delay, LAST_DELAY);
    return following->next_try;
}
