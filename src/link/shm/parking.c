/*
 * Keeps a poll's cost from growing with idle peers. A ring that has been idle for a while is
 * *parked*: polls skip it, and after each packet its producer sets a flag, which all of a
 * shard's peers have in common.
 *
 * A producer reads the ring's mark after it has published, but with no barrier between. It may miss
 * a new mark while its packet is still in its store buffer. So a marked ring is polled for one more
 * period, as the rings are after a lease.
 */
#include "base/clock.h"
#include "link/shm/inside.h"

#define PARKING_PERIOD MILLISECOND

static bool has_been_idle(const struct shm_peer *peer)
{
    return peer->in.consumed == peer->consumed_at_review && !ring_has_packet(&peer->in);
}

static void unpark(struct shm_peer *peer)
{
    atomic_store_explicit(&peer->in.ring->is_parked, false, memory_order_relaxed);
    peer->is_marked = false;
    if (!list_is_linked(&peer->polled_node))
        list_append(&shm_link_of(peer)->polled, &peer->polled_node);
}

void parking_review(struct shm_link *link, uint64_t now)
{
    if (now < link->next_review)
        return;
    list_for_each (node, &link->polled) {
        struct shm_peer *peer = container_of(node, struct shm_peer, polled_node);

        if (!has_been_idle(peer)) {
            if (peer->is_marked)
                unpark(peer);
            peer->consumed_at_review = peer->in.consumed;
        } else if (peer->is_marked) {
            list_remove(node);
        } else if (atomic_load(&peer->in.ring->knows_flag)) {
            atomic_store(&peer->in.ring->is_parked, true);
            peer->is_marked = true;
        }
    }
    link->next_review = clock_now() + PARKING_PERIOD; /* `now` may be from before a long stop */
}

void parking_unpark_busy(struct shm_link *link)
{
    atomic_exchange(link->unpark_flag, false);
    list_for_each (node, &link->peers)
        if (shm_peer_at(node)->is_marked && !has_been_idle(shm_peer_at(node)))
            unpark(shm_peer_at(node));
}
