/*
 * Who takes the packets for a GID: the members of a multicast group, or the card that has an
 * address. Each has an entry in the roster. A sender lists those entries, and lists them again once
 * the fabric's count of changes has moved.
 */
#include "fabric/roster.h"
#include "link/shm/inside.h"

#define WORD_BITS 64

/* A multicast address of the interface-local scope, which never goes on a wire (RFC 4291, 2.7). */
const struct wire_gid shm_all_cards = {{0xff, 0x11, [12] = 'c', 'a', 'r', 'd'}};

static struct node_table *table_of(const struct shm_link *link)
{
    return link->self.member->fabric->residence.table;
}

int audience_join(struct link *link, const struct wire_gid *gid)
{
    struct roster_key key = roster_key_of(gid);
    int place = roster_add(shm_of(link)->self.member, key.row, key.value);

    atomic_fetch_add(&table_of(shm_of(link))->group_changes, 1);
    return place;
}

void audience_leave(struct link *link, const struct wire_gid *gid, int place)
{
    roster_remove(shm_of(link)->self.member, roster_key_of(gid).row, place);
    atomic_fetch_add(&table_of(shm_of(link))->group_changes, 1);
}

void audiences_forget(struct shm_link *link)
{
    for (int i = 0; i < AUDIENCES; i++)
        link->audiences[i].is_known = false;
}

static void add_members(struct shm_link *link, struct audience *audience,
                        const struct wire_gid *gid)
{
    struct roster_key key = roster_key_of(gid);

    for (struct roster_walk walk = {.row = key.row};
         roster_next(link->self.member->fabric, NULL, &walk);)
        if (walk.value == key.value)
            audience->members[walk.member / WORD_BITS] |= 1ULL << walk.member % WORD_BITS;
}

static const struct audience *find_audience(struct shm_link *link, const struct wire_gid *gid)
{
    struct audience *audience = &link->audiences[roster_key_of(gid).value % AUDIENCES];
    unsigned changes = atomic_load(&table_of(link)->group_changes);

    if (audience->is_known && audience->changes == changes && wire_gid_equal(&audience->gid, gid))
        return audience;
    *audience = (struct audience){.is_known = true, .changes = changes, .gid = *gid};
    add_members(link, audience, gid);
    if (wire_gid_is_multicast(gid) && table_of(link)->has_had_card)
        add_members(link, audience, &shm_all_cards);
    return audience;
}

/* The first member from this number on, or -ENOENT. */
static int next_member(const struct audience *audience, int member)
{
    for (; member < FABRIC_MAX_MEMBERS; member = ALIGN_UP(member + 1, WORD_BITS)) {
        uint64_t rest = audience->members[member / WORD_BITS] >> member % WORD_BITS;

        if (rest)
            return member + __builtin_ctzll(rest);
    }
    return -ENOENT;
}

int shm_card_at(struct shm_link *link, const struct wire_gid *gid)
{
    return table_of(link)->has_had_card ? next_member(find_audience(link, gid), 0) : -ENOENT;
}

bool shm_is_card(struct shm_link *link, int member)
{
    return table_of(link)->has_had_card &&
           next_member(find_audience(link, &shm_all_cards), member) == member;
}

/* A datagram goes to all or to none, since the engine will offer the same packet again. */
bool audience_has_room(struct link *base, const struct wire_path *path, uint32_t length)
{
    struct shm_link *link = shm_of(base);
    const struct audience *audience = find_audience(link, &path->remote);

    for (int member = -1; (member = next_member(audience, member + 1)) >= 0;) {
        struct shm_peer *peer = shm_peer_of_member(link, member);

        if (peer ? !ring_has_room(&peer->out, length, false) && peer_is_worth_waiting_for(peer)
                 : shm_is_congested(link))
            return false;
    }
    return true;
}

/* On InfiniBand a packet gets to another node only if the switch forwards its MLID there. */
static bool is_reached(struct shm_link *link, const struct wire_path *path, int member)
{
    const struct residence *residence = &link->self.member->fabric->residence;

    return path->protocol != WIRE_INFINIBAND || !residence->subnet ||
           residence_has_member(residence, member) ||
           subnet_group_reaches_node(residence->subnet, path->remote_lid,
                                     nodes_of_member(residence->table, member));
}

void audience_send(struct shm_link *link, const struct wire_path *path,
                   const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    const struct audience *audience = find_audience(link, &path->remote);

    for (int member = -1; (member = next_member(audience, member + 1)) >= 0;) {
        struct shm_peer *peer = shm_peer_of_member(link, member);

        if (peer && is_reached(link, path, member) &&
            peer_send_datagram(peer, path, packet, pieces, count))
            link->link.owner->counters[path->port].port_xmit_discards++;
    }
}
