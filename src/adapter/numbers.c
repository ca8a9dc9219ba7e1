/* QPs and XRC SRQs by number. Numbers are drawn at random, so that strangers cannot guess them. */
#include "adapter/adapter.h"
#include "base/descriptor.h"
#include "base/segment.h"

#include <errno.h>

/* With fewer free numbers than this, one would be used again too soon. */
#define RESTING_NUMBERS 256

/* A segment, though nobody shares it, so that mlockall() leaves it sparse. */
#define NUMBERS_SIZE (TABLES_MAX_NUMBERS * (sizeof(struct number_use) + sizeof(uint32_t)))

static void add_free_place(struct numbers *numbers, uint32_t place)
{
    numbers->free_places[(numbers->free_first + numbers->free_count++) % TABLES_MAX_NUMBERS] =
        place;
}

static void hold_block(struct adapter *adapter, uint32_t block)
{
    struct numbers *numbers = &adapter->numbers;

    numbers->blocks[numbers->block_count++] = block;
    adapter->tables->block_places[block] = numbers->block_count;
    if (adapter->net)
        net_add_block(adapter, block);
}

static void add_block(struct adapter *adapter, uint32_t block)
{
    struct numbers *numbers = &adapter->numbers;
    uint16_t order[BLOCK_SIZE] = {0};

    for (uint32_t i = 0; i < BLOCK_SIZE; i++) {
        uint32_t other = random_below(&adapter->shard.random, i + 1);

        order[i] = order[other];
        order[other] = i;
    }
    for (uint32_t i = 0; i < BLOCK_SIZE; i++)
        add_free_place(numbers, numbers->block_count * BLOCK_SIZE + order[i]);
    hold_block(adapter, block);
}

static int claim_block(struct adapter *adapter)
{
    /* The first block has QP0 and QP1, and the last has the multicast QP. */
    uint32_t usable = FABRIC_BLOCKS - 2, start = random_below(&adapter->shard.random, usable);

    for (uint32_t i = 0; i < usable && adapter->numbers.block_count < MAX_HELD_BLOCKS; i++) {
        uint32_t block = 1 + (start + i) % usable;

        if (adapter->tables->block_places[block])
            continue;

        int error = fabric_claim(&adapter->shard.fabric, CLAIM_QP_BLOCK, block, block);

        if (!error)
            add_block(adapter, block);
        if (error != -EADDRINUSE)
            return error;
    }
    return -ENOMEM;
}

int numbers_init(struct adapter *adapter)
{
    struct numbers *numbers = &adapter->numbers;

    int fd = segment_create("softhca-numbers", NUMBERS_SIZE);

    if (fd < 0)
        return fd;
    numbers->uses = segment_map(fd, NUMBERS_SIZE);
    descriptor_close(fd);
    if (!numbers->uses)
        return -ENOMEM;
    numbers->free_places = (uint32_t *)(numbers->uses + TABLES_MAX_NUMBERS);

    int error = claim_block(adapter);

    adapter->shard.home_block = numbers->blocks[0];
    adapter->tables->number_uses = (uintptr_t)numbers->uses;
    return error;
}

void numbers_destroy(struct adapter *adapter)
{
    segment_unmap(adapter->numbers.uses, NUMBERS_SIZE);
}

/* Returns the place, or -ENOMEM. */
static int take_number(struct adapter *adapter, uint32_t *number)
{
    struct numbers *numbers = &adapter->numbers;

    if (numbers->free_count < RESTING_NUMBERS)
        claim_block(adapter);
    if (!numbers->free_count)
        return -ENOMEM;

    uint32_t place = numbers->free_places[numbers->free_first];

    numbers->free_first = (numbers->free_first + 1) % TABLES_MAX_NUMBERS;
    numbers->free_count--;
    *number = numbers->blocks[place / BLOCK_SIZE] * BLOCK_SIZE + place % BLOCK_SIZE;
    return (int)place;
}

void numbers_release(struct adapter *adapter, uint32_t number)
{
    int place = place_of_number(adapter->tables, number);

    adapter->numbers.uses[place].qp = NULL;
    adapter->numbers.uses[place].srq = NULL;
    add_free_place(&adapter->numbers, place);
}

static const struct number_use *find_use(struct shard *shard, uint32_t number)
{
    static const struct number_use none;
    struct adapter *adapter = adapter_of(shard);
    int place = place_of_number(adapter->tables, number);

    return place < 0 || number > WIRE_24_BITS ? &none : &adapter->numbers.uses[place];
}

void shard_qp_prepare(struct shard_qp *qp)
{
    *qp = (struct shard_qp){0};
    list_init(&qp->node);
    list_init(&qp->held_node);
}

int shard_qp_create(struct shard *shard, struct shard_qp *qp, struct hca_qp_config config)
{
    struct adapter *adapter = adapter_of(shard);
    int place = take_number(adapter, &config.qpn);

    if (place < 0)
        return place;
    shard_qp_prepare(qp);
    config.shared = &adapter->tables->qps[place];
    config.port_mtu = process_devices(NULL)[config.port].mtu;

    int error = hca_qp_init(&shard->hca, &qp->hca, &config);

    if (error) {
        config.shared->qpn = 0;
        numbers_release(adapter, config.qpn);
        return error;
    }
    adapter->numbers.uses[place].qp = qp;
    return 0;
}

/* Its other numbers stay unused, so that nothing meant for the dead reaches a new QP. */
int numbers_adopt_block(struct adapter *adapter, uint32_t block)
{
    if (adapter->tables->block_places[block] || adapter->numbers.block_count == MAX_HELD_BLOCKS)
        return -ENOMEM;

    int error = fabric_claim(&adapter->shard.fabric, CLAIM_QP_BLOCK, block, block);

    if (!error)
        hold_block(adapter, block);
    return error;
}

int numbers_adopt_qp(struct adapter *adapter, struct shard_qp *qp, struct hca_qp_shared *old)
{
    int place = place_of_number(adapter->tables, old->qpn);
    struct hca_qp_shared *shared = &adapter->tables->qps[place];

    /* Proxies in other processes must execute no more on the old state. */
    uint8_t state = atomic_exchange(&old->state, HCA_RESET);
    struct hca_qp_shared copy;

    memcpy(&copy, old, sizeof(copy));
    copy.qpn = 0;
    copy.state = state;
    copy.owes_reply = copy.is_abandoned = false;
    memcpy(shared, &copy, sizeof(copy));
    shard_qp_prepare(qp);

    int error = hca_qp_attach(&adapter->shard.hca, &qp->hca, shared);

    if (error)
        return error;
    __atomic_store_n(&shared->qpn, old->qpn, __ATOMIC_RELEASE);
    adapter->numbers.uses[place].qp = qp;
    return 0;
}

struct shard_qp *shard_qp_find(struct shard *shard, uint32_t qpn)
{
    return find_use(shard, qpn)->qp;
}

struct shard_qp *shard_qp_next(struct shard *shard, uint32_t *cursor)
{
    const struct numbers *numbers = &adapter_of(shard)->numbers;
    struct shard_qp *qp = NULL;

    while (!qp && *cursor < numbers->block_count * BLOCK_SIZE)
        qp = numbers->uses[(*cursor)++].qp;
    return qp;
}

int shard_srq_add(struct shard *shard, void *srq, uint32_t *number)
{
    int place = take_number(adapter_of(shard), number);

    if (place < 0)
        return place;
    adapter_of(shard)->numbers.uses[place].srq = srq;
    return 0;
}

void shard_srq_remove(struct shard *shard, uint32_t number)
{
    numbers_release(adapter_of(shard), number);
}

void *shard_srq_find(struct shard *shard, uint32_t number)
{
    return find_use(shard, number)->srq;
}
