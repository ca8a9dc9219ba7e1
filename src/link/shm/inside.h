/* What the files of the shared-memory link call in each other. */
#pragma once

#include "link/shm/shm.h"

/* peers.c */
int peer_admit(struct shm_peer *stranger, int member, int pair_fd);
bool peer_may_be_calling(const struct shm_peer *peer);
void peers_retry_later(struct shm_link *link);
uint64_t peers_advance(struct link *link, uint64_t now);
void peers_close(struct link *link);

/* greetings.c */
int peer_say_hello_first(struct shm_peer *peer, int pair_fd);
void peer_say_what_is_owed(struct shm_peer *peer);
int peer_read_greeting(struct shm_peer *peer); /* -EAGAIN if there is none */
void peer_show_needs(struct shm_peer *peer);
void peer_stop_copying(struct shm_peer *peer);

/* traffic.c */
link_send peer_send_in_flow, peer_send_with_path, peer_send_to_spill;
int peer_send_datagram(struct shm_peer *peer, const struct wire_path *path,
                       const struct wire_packet *packet, const struct iovec *pieces,
                       unsigned count);
bool peer_is_worth_waiting_for(struct shm_peer *peer);
shm_receiver peer_receive;
void peer_receive_all(struct shm_peer *peer); /* that it has sent so far, the spill included */

/* parking.c */
void parking_review(struct shm_link *link, uint64_t now);
OUT_OF_LINE void parking_unpark_busy(struct shm_link *link);

/* audience.c */
int audience_join(struct link *link, const struct wire_gid *gid);
void audience_leave(struct link *link, const struct wire_gid *gid, int place);
bool audience_has_room(struct link *link, const struct wire_path *path, uint32_t length);
void audience_send(struct shm_link *link, const struct wire_path *path,
                   const struct wire_packet *packet, const struct iovec *pieces, unsigned count);
void audiences_forget(struct shm_link *link);

/* copy.c: takes the descriptor of a peer's page file; and lets go of it. */
void peer_pages_open(struct shm_peer *peer, int fd);
void peer_pages_close(struct shm_peer *peer);

static inline struct shm_link *shm_of(struct link *link)
{
    return container_of(link, struct shm_link, link);
}

static inline const struct link_upcalls *upcalls_of(const struct shm_peer *peer)
{
    return peer->base.link->owner->upcalls;
}
