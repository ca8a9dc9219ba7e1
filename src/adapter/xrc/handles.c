/*
 * An XRC receive QP lives as long as any process has a handle to it. Its *owner* is the process
 * that its number leads to. Any other shows its handles with a *claim*, an entry in the roster.
 * When the owner dies, one of those takes the number's block, and so becomes the owner.
 */
#include "adapter/xrc/xrc.h"
#include "fabric/roster.h"
#include "hca/sequence.h"

#include <stdlib.h>

/* A QP that is open here, or that we own for others. */
struct xrc_entry {
    struct interval number;
    struct list handles;
    struct list abandoned_node; /* while it is ours, and only others have it open */
    int place;                  /* of our claim in the roster, unless it is ours */
    bool is_ours;
    struct shard_qp qp; /* if so */
};

static uint32_t number_of(const struct xrc_entry *entry)
{
    return entry->number.start;
}

static struct xrc_entry *entry_at(struct interval *interval)
{
    return interval ? container_of(interval, struct xrc_entry, number) : NULL;
}

static struct xrc_entry *find_entry(struct shard *shard, uint32_t qpn)
{
    return entry_at(intervals_find(&shard->xrc.entries, qpn));
}

static void add_entry(struct shard *shard, struct xrc_entry *entry, uint32_t qpn)
{
    entry->number = (struct interval){.start = qpn, .end = qpn + 1};
    list_init(&entry->handles);
    list_init(&entry->abandoned_node);
    intervals_add(&shard->xrc.entries, &entry->number);
}

static uint32_t row_of(uint32_t qpn)
{
    return ROSTER_FIRST_XRC_ROW + qpn % (ROSTER_ROWS - ROSTER_FIRST_XRC_ROW);
}

static int claim(struct shard *shard, struct xrc_entry *entry)
{
    entry->place = roster_add(&shard->member, row_of(number_of(entry)), number_of(entry));
    return MIN(entry->place, 0);
}

static void release_claim(struct shard *shard, const struct xrc_entry *entry)
{
    if (entry->place >= 0)
        roster_remove(&shard->member, row_of(number_of(entry)), entry->place);
}

static bool next_claim(struct shard *shard, uint32_t qpn, struct roster_walk *walk)
{
    walk->row = row_of(qpn);
    while (roster_next(&shard->adapter->fabric, &shard->member, walk))
        if (walk->value == qpn)
            return true;
    return false;
}

static bool is_claimed_by_another(struct shard *shard, uint32_t qpn)
{
    return next_claim(shard, qpn, &(struct roster_walk){0});
}

bool xrc_is_open(struct shard *shard, uint32_t qpn)
{
    return find_entry(shard, qpn) || is_claimed_by_another(shard, qpn);
}

static void remove_entry(struct shard *shard, struct xrc_entry *entry)
{
    if (entry->is_ours)
        shard_qp_destroy(shard, &entry->qp);
    else
        release_claim(shard, entry);
    intervals_remove(&shard->xrc.entries, &entry->number);
    list_remove(&entry->abandoned_node);
    free(entry);
}

static void add_handle(struct xrc_entry *entry, struct xrc_handle *handle)
{
    handle->entry = entry;
    list_append(&entry->handles, &handle->node);
    list_remove(&entry->abandoned_node);
    if (entry->is_ours)
        atomic_store(&entry->qp.hca.shared->is_abandoned, false);
}

int xrc_create(struct shard *shard, struct xrc_handle *handle, struct hca_qp_config config)
{
    struct xrc_entry *entry = calloc(1, sizeof(*entry));
    int error = entry ? shard_qp_create(shard, &entry->qp, config) : -ENOMEM;

    if (error) {
        free(entry);
        return error;
    }
    entry->is_ours = true;
    add_entry(shard, entry, entry->qp.hca.shared->qpn);
    add_handle(entry, handle);
    return (int)number_of(entry);
}

/* Sets `*qp`, or returns -EAGAIN while the owner cannot be asked, or -EINVAL. */
static int find_elsewhere(struct shard *shard, uint32_t qpn, struct shard_qp **qp)
{
    if (numbers_are_ours(shard, qpn))
        return -EINVAL;

    struct shm_peer *owner = shm_peer_of_number(&shard->shm, qpn);

    if (owner && !owner->base.tables)
        shm_peek_at_tables(owner);
    if (owner ? !shm_peer_tables(owner) || shm_peer_has_died(owner) : shm_is_congested(&shard->shm))
        return -EAGAIN;
    *qp = owner ? xrc_proxy(owner, qpn) : NULL;
    return *qp ? 0 : -EINVAL;
}

int xrc_find(struct shard *shard, const struct xrc_handle *handle, struct shard_qp **qp)
{
    *qp = &handle->entry->qp;
    if (handle->entry->is_ours)
        return 0;
    /* It cannot have ended while we have it open, so a new owner is taking it over. */
    return find_elsewhere(shard, number_of(handle->entry), qp) ? -EAGAIN : 0;
}

/*
 * The owner marks a QP abandoned and then looks for claims. We claim and then look at the mark. So
 * at least one of the two sees what the other did.
 */
static int check_opening(struct shard *shard, struct xrc_entry *entry, uint32_t domain)
{
    struct shard_qp *qp = &entry->qp;
    int error = entry->is_ours ? 0 : find_elsewhere(shard, number_of(entry), &qp);
    bool is_open =
        !list_is_empty(&entry->handles) || is_claimed_by_another(shard, number_of(entry));

    if (error)
        return is_open && error == -EINVAL ? -EAGAIN : error;
    if (qp->hca.shared->pd != domain || (atomic_load(&qp->hca.shared->is_abandoned) && !is_open))
        return -EINVAL;
    return 0;
}

int xrc_open(struct shard *shard, struct xrc_handle *handle, uint32_t qpn, uint32_t domain)
{
    struct xrc_entry *known = find_entry(shard, qpn);
    struct xrc_entry *entry = known ?: calloc(1, sizeof(*entry));

    if (!entry)
        return -ENOMEM;
    if (!known)
        add_entry(shard, entry, qpn);

    int error = (known ? 0 : claim(shard, entry)) ?: check_opening(shard, entry, domain);

    if (!error)
        add_handle(entry, handle);
    else if (!known)
        remove_entry(shard, entry);
    return error;
}

static void abandon(struct shard *shard, struct xrc_entry *entry)
{
    atomic_store(&entry->qp.hca.shared->is_abandoned, true);
    if (is_claimed_by_another(shard, number_of(entry)))
        list_append(&shard->xrc.abandoned, &entry->abandoned_node);
    else
        remove_entry(shard, entry);
}

static void end_if_unused(struct shard *shard, struct xrc_entry *entry)
{
    if (entry && list_is_linked(&entry->abandoned_node) &&
        !is_claimed_by_another(shard, number_of(entry)))
        remove_entry(shard, entry);
}

void xrc_end_abandoned(struct shard *shard, uint32_t qpn)
{
    if (qpn) {
        end_if_unused(shard, find_entry(shard, qpn));
        return;
    }
    list_for_each (node, &shard->xrc.abandoned)
        end_if_unused(shard, container_of(node, struct xrc_entry, abandoned_node));
}

void xrc_close(struct shard *shard, struct xrc_handle *handle)
{
    struct xrc_entry *entry = handle->entry;
    uint32_t qpn = number_of(entry);
    struct shard_qp *proxy;

    list_remove(&handle->node);
    handle->entry = NULL;
    if (!list_is_empty(&entry->handles))
        return;
    if (entry->is_ours) {
        abandon(shard, entry);
        return;
    }
    remove_entry(shard, entry);
    if (find_elsewhere(shard, qpn, &proxy) || !atomic_load(&proxy->hca.shared->is_abandoned) ||
        is_claimed_by_another(shard, qpn))
        return;
    /* Reset it now, so that it takes no more packets while its owner has yet to free it. */
    shard_qp_modify(shard, proxy, HCA_RESET, &(struct hca_qp_attributes){0}, 0);
    if (!shm_say_about_qp(shm_peer_of_number(&shard->shm, qpn), GREETING_XRC_CLOSED, qpn, 0))
        shm_say(shm_peer_of_number(&shard->shm, qpn), GREETING_XRC_CLOSED);
}

void xrc_take_event(struct shard *shard, uint32_t qpn, unsigned event)
{
    struct xrc_entry *entry = find_entry(shard, qpn);

    if (!entry || event > HCA_EVENT_FATAL)
        return;
    list_for_each (node, &entry->handles)
        shard->adapter->config.face->xrc_event(container_of(node, struct xrc_handle, node), event);
}

static void tell(struct shard *shard, int member, uint32_t qpn, enum hca_event event)
{
    struct shm_peer *peer = shm_peer_of_member(&shard->shm, member);

    if (peer && !shm_say_about_qp(peer, GREETING_XRC_EVENT, qpn, event))
        log_error("QP %#x: cannot tell process %d of an event", qpn, peer->base.process);
}

void xrc_raise(struct shard_qp *qp, enum hca_event event)
{
    struct shard *shard = shard_of_qp(qp);
    uint32_t qpn = qp->hca.shared->qpn;

    xrc_take_event(shard, qpn, event);
    if (qp->is_proxy)
        tell(shard, shm_block_owner(&shard->shm, block_of_number(qpn)), qpn, event);
    for (struct roster_walk walk = {0}; next_claim(shard, qpn, &walk);)
        tell(shard, walk.member, qpn, event);
}

static void adopt(struct shard *shard, struct hca_qp_shared *old)
{
    uint32_t qpn = old->qpn;
    struct xrc_entry *known = find_entry(shard, qpn), *entry = known ?: calloc(1, sizeof(*entry));

    if (!entry || numbers_adopt_qp(shard, &entry->qp, old)) {
        log_error("QP %#x: ends with the process that made it: out of memory", qpn);
        if (!known)
            free(entry);
        return;
    }
    if (known)
        release_claim(shard, entry);
    else
        add_entry(shard, entry, qpn);
    entry->is_ours = true;
    entry->qp.generation = sequence_generation(sequence_load(entry->qp.hca.shared));
    xrc_succeed_proxy(&entry->qp);
    hca_qp_doorbell(&entry->qp.hca);
    log_call("QP %#x: taken over from a process that has ended", qpn);
    if (!known)
        abandon(shard, entry);
}

/* The block's number leads here from now on, so we serve the QPs that others have open too. */
static void inherit_block(struct shm_peer *dead, uint32_t block)
{
    struct shard *shard = dead->base.route->shard;

    if (numbers_adopt_block(shard, block)) {
        shm_peer_of_number(&shard->shm, block * FABRIC_BLOCK_SIZE); /* watch the new owner */
        return;
    }
    for (uint32_t qpn = block * FABRIC_BLOCK_SIZE; qpn < (block + 1) * FABRIC_BLOCK_SIZE; qpn++) {
        struct hca_qp_shared *old = shm_peer_qp(dead, qpn);

        if (old && old->type == HCA_XRC_RECEIVE && xrc_is_open(shard, qpn))
            adopt(shard, old);
    }
}

void xrc_inherit(struct shm_peer *dead)
{
    struct shard *shard = dead->base.route->shard;
    struct xrc_entry *entry;

    for (uint32_t from = 0;
         (entry = entry_at(intervals_first(&shard->xrc.entries, from, WIRE_24_BITS + 1)));) {
        uint32_t block = number_of(entry) >> FABRIC_BLOCK_BITS;

        if (!entry->is_ours && shm_peer_qp(dead, number_of(entry))) {
            inherit_block(dead, block);
            from = (block + 1) * FABRIC_BLOCK_SIZE;
        } else {
            from = number_of(entry) + 1;
        }
    }
}
