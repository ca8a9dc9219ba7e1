/* QPs and XRC SRQs by number. Numbers are drawn at random, so that strangers cannot guess them. */
#include "adapter/route.h"

#include <assert.h>

/* With fewer free numbers than this, one would be used again too soon. */
#define RESTING_NUMBERS 256

static struct number_use *use_at(const struct shard *shard, uint32_t place)
{
    return &shard->private->numbers[place];
}

struct shard *numbers_home(const struct shard *shard, int place)
{
    return shard->private->block_holders[place / FABRIC_BLOCK_SIZE];
}

void numbers_release(struct shard *shard, int place)
{
    struct free_queue *queue = &numbers_home(shard, place)->free_places;

    use_at(shard, place)->qp = NULL;
    use_at(shard, place)->srq = NULL;
    if (queue->count++)
        use_at(shard, queue->last)->next_free = place;
    else
        queue->first = place;
    queue->last = place;
}

/* Returns the block's first place, or a negative errno. */
static int hold_block(struct shard *shard, uint32_t block)
{
    struct adapter *adapter = shard->adapter;
    struct tables *tables = adapter->tables;

    if (tables->blocks_used == TABLES_MAX_BLOCKS)
        return -ENOMEM;
    if (tables->block_places[block])
        return -EADDRINUSE;

    int error =
        adapter->config.joins_fabric ? member_claim(&shard->member, CLAIM_QP_BLOCK, block) : 0;

    if (error)
        return error;
    adapter->private->blocks[tables->blocks_used] = block;
    adapter->private->block_holders[tables->blocks_used] = shard;
    tables->block_members[tables->blocks_used] = shard->member.number;
    tables->block_places[block] = adapter->private->block_places[block] = ++tables->blocks_used;
    shard->home_block = shard->home_block ?: block;
    if (shard->network)
        shard->network->ops->steer(shard->network, LINK_BLOCK, block, true);
    return (int)((tables->blocks_used - 1) * FABRIC_BLOCK_SIZE);
}

static void add_shuffled_places(struct shard *shard, int first)
{
    uint16_t order[FABRIC_BLOCK_SIZE] = {0};

    for (uint32_t i = 0; i < FABRIC_BLOCK_SIZE; i++) {
        uint32_t other = random_below(&shard->random, i + 1);

        order[i] = order[other];
        order[other] = i;
    }
    for (uint32_t i = 0; i < FABRIC_BLOCK_SIZE; i++)
        numbers_release(shard, first + order[i]);
}

int numbers_claim_block(struct shard *shard)
{
    /* The first block has QP0 and QP1, and the last has the multicast QP. */
    uint32_t usable = FABRIC_BLOCKS - 2, start = random_below(&shard->random, usable);

    for (uint32_t i = 0; i < usable; i++) {
        int first = hold_block(shard, 1 + (start + i) % usable);

        if (first >= 0)
            add_shuffled_places(shard, first);
        if (first != -EADDRINUSE)
            return MIN(first, 0);
    }
    return -ENOMEM;
}

/* Its other numbers stay unused, so that nothing meant for the dead member reaches a new QP. */
int numbers_adopt_block(struct shard *shard, uint32_t block)
{
    bool was_widened = adapter_widen(shard->adapter);
    int first = hold_block(shard, block);

    for (uint32_t i = 0; first >= 0 && i < FABRIC_BLOCK_SIZE; i++)
        use_at(shard, first + i)->shard = shard;
    adapter_narrow(shard->adapter, was_widened);
    return MIN(first, 0);
}

bool numbers_are_left(struct shard *shard)
{
    if (shard->free_places.count < RESTING_NUMBERS)
        numbers_claim_block(shard);
    return shard->free_places.count;
}

static int pop_place(struct shard *shard)
{
    struct free_queue *queue = &shard->free_places;
    uint32_t place = queue->first;

    assert(!use_at(shard, place)->qp && !use_at(shard, place)->srq);
    queue->first = use_at(shard, place)->next_free;
    queue->count--;
    return (int)place;
}

/* Returns a place, or -ENOMEM. */
static int take_place(struct shard *shard)
{
    for (uint32_t left = numbers_are_left(shard) ? shard->free_places.count : 0; left; left--) {
        int place = pop_place(shard);

        if (past_life_suits(shard, place)) {
            use_at(shard, place)->shard = shard;
            if (shard->adapter->tables->moves)
                atomic_store(&shard->adapter->tables->qp_moves[place], (struct qp_move){0});
            return place;
        }
        numbers_release(shard, place);
    }
    return -ENOMEM;
}

static uint32_t number_at(const struct shard *shard, uint32_t place)
{
    return shard->adapter->private->blocks[place / FABRIC_BLOCK_SIZE] * FABRIC_BLOCK_SIZE +
           place % FABRIC_BLOCK_SIZE;
}

bool numbers_are_ours(const struct shard *shard, uint32_t number)
{
    uint32_t place = shard->private->block_places[block_of_number(number)];

    return place && shard->private->block_holders[place - 1] == shard;
}

static const struct number_use *find_use(const struct shard *shard, uint32_t number)
{
    static const struct number_use none;
    uint32_t place = shard->private->block_places[block_of_number(number)];

    if (unlikely(!place || number > WIRE_24_BITS))
        return &none;
    return use_at(shard, (place - 1) * FABRIC_BLOCK_SIZE + number % FABRIC_BLOCK_SIZE);
}

int shard_qp_create(struct shard *shard, struct shard_qp *qp, struct hca_qp_config config)
{
    int place = take_place(shard);

    if (place < 0 && !config.shared)
        return place;
    route_prepare_qp(shard, qp, config.type);
    if (!config.shared)
        config.qpn = number_at(shard, place);
    if (place >= 0)
        config.shared = &shard->adapter->tables->qps[place];
    config.port_mtu = shard->adapter->config.ports[config.port]->mtu;

    int error = hca_qp_init(&shard->hca, &qp->hca, &config);

    if (place < 0)
        return error;
    if (error) {
        config.shared->qpn = 0;
        numbers_release(shard, place);
        return error;
    }
    qp->place = place;
    use_at(shard, place)->qp = qp;
    shard->qp_count++;
    return 0;
}

int numbers_adopt_qp(struct shard *shard, struct shard_qp *qp, struct hca_qp_shared *old)
{
    int place = place_of_number(shard->adapter->tables, old->qpn);
    struct hca_qp_shared *shared = &shard->adapter->tables->qps[place];

    /* Proxies in other processes must execute no more on the old state. */
    uint8_t state = atomic_exchange(&old->state, HCA_RESET);
    struct hca_qp_shared copy;

    memcpy(&copy, old, sizeof(copy));
    copy.qpn = 0;
    copy.state = state;
    copy.owes_reply = copy.is_abandoned = false;
    memcpy(shared, &copy, sizeof(copy));
    route_prepare_qp(shard, qp, HCA_XRC_RECEIVE);

    int error = hca_qp_attach(&shard->hca, &qp->hca, shared);

    if (error)
        return error;
    __atomic_store_n(&shared->qpn, old->qpn, __ATOMIC_RELEASE);
    qp->place = place;
    use_at(shard, place)->qp = qp;
    shard->qp_count++;
    return 0;
}

ALWAYS_INLINE struct shard_qp *shard_qp_find(struct shard *shard, uint32_t qpn)
{
    const struct number_use *use = find_use(shard, qpn);

    return likely(use->shard == shard) ? use->qp : NULL;
}

struct shard *numbers_shard_of(const struct shard *shard, uint32_t qpn)
{
    return find_use(shard, qpn)->shard;
}

struct shard_qp *shard_qp_next(struct shard *shard, uint32_t *cursor)
{
    while (*cursor < shard->adapter->tables->blocks_used * FABRIC_BLOCK_SIZE) {
        uint32_t place = (*cursor)++;

        if (use_at(shard, place)->shard == shard && use_at(shard, place)->qp)
            return use_at(shard, place)->qp;
    }
    return NULL;
}

int shard_srq_add(struct shard *shard, void *srq, uint32_t *number)
{
    int place = take_place(shard);

    if (place < 0)
        return place;
    *number = number_at(shard, place);
    use_at(shard, place)->srq = srq;
    return 0;
}

void shard_srq_remove(struct shard *shard, uint32_t number)
{
    numbers_release(shard, place_of_number(shard->adapter->tables, number));
}

void *shard_srq_find(struct shard *shard, uint32_t number)
{
    return find_use(shard, number)->srq;
}
