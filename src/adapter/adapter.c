/* An adapter's life, and what concerns all its shards. */
#include "adapter/route.h"
#include "base/aligned.h"
#include "base/checkers.h"
#include "base/descriptor.h"
#include "base/segment.h"
#include "link/shm/placing.h"

#include <stdlib.h>
#include <sys/random.h>

/* Segments, even if nobody shares them, so that mlockall() leaves them sparse. */
static int map_tables(struct adapter *adapter)
{
    if ((adapter->tables_fd = segment_create(TABLES_NAME, sizeof(struct tables))) < 0)
        return adapter->tables_fd;

    int private_fd = segment_create("softhca-private", sizeof(struct private_tables));

    if (private_fd < 0)
        return private_fd;
    adapter->private = segment_map(private_fd, sizeof(struct private_tables));
    descriptor_close(private_fd);
    adapter->tables = segment_map(adapter->tables_fd, sizeof(struct tables));
    return adapter->tables && adapter->private ? 0 : -ENOMEM;
}

static int create_tables(struct adapter *adapter)
{
    struct {
        uint64_t cookie;
        struct hca_key_cipher cipher;
    } secrets;

    if (getrandom(&secrets, sizeof(secrets), 0) < 0)
        return -errno;

    int error = map_tables(adapter);

    if (error)
        return error;
    adapter->tables->cookie = secrets.cookie;
    adapter->tables->cipher = secrets.cipher;
    adapter->tables->is_card = adapter->config.is_card;
    adapter->tables->is_mlx5 = adapter->config.settings->mlx5;
    if (adapter->pid_namespace)
        placing_describe(adapter->tables->placing);
    if (!adapter->config.settings->zero_copy || !adapter->pid_namespace)
        return 0;
    if (segment_is_allowed(PAGE_FILE_SIZE))
        return page_file_create(&adapter->pages);
    log_call("no zero copy: it needs a sparse file as large as the address space (ulimit -f)");
    return 0;
}

int adapter_add_shard(struct adapter *adapter, struct shard **shard)
{
    uint64_t seed;

    if (adapter->shard_count == MAX_SHARDS || adapter->shards[adapter->shard_count])
        return -ENOSPC;
    if (getrandom(&seed, sizeof(seed), 0) < 0)
        return -errno;
    if (!(*shard = calloc(1, sizeof(**shard))))
        return -ENOMEM;

    /* One that fails stays here, since the fabric keeps its member and its block. */
    adapter->shards[adapter->shard_count] = *shard;

    /* The first shard's lock is the caller's. */
    struct favoured_lock *lock = adapter->shard_count && adapter->config.locks
                                     ? &adapter->config.locks[adapter->shard_count]
                                     : NULL;

    if (lock)
        favoured_lock_acquire(lock);

    int error = shard_start(*shard, adapter, seed);

    if (error) {
        shard_stop(*shard);
        if (lock)
            favoured_lock_release(lock);
        return error;
    }
    (*shard)->is_wide = adapter->is_whole;
    adapter->shard_count++;
    return 0;
}

static void free_adapter(struct adapter *adapter)
{
    descriptor_close(adapter->interface.fd);
    segment_unmap(adapter->tables, sizeof(struct tables));
    segment_unmap(adapter->private, sizeof(struct private_tables));
    descriptor_close(adapter->tables_fd);
    descriptor_close(adapter->pages.fd);
    if (adapter->config.joins_fabric)
        fabric_close(&adapter->fabric);
    for (unsigned i = 0; i < MAX_SHARDS; i++)
        free(adapter->shards[i]);
    free(adapter);
}

int adapter_create(const struct adapter_config *config, struct adapter **result)
{
    struct adapter *adapter = allocate_lines(sizeof(*adapter));
    struct shard *first;

    if (!adapter)
        return -ENOMEM;
    /* Valgrind would not see a peer's direct copy, and would take its bytes for undefined. */
    *adapter = (struct adapter){
        .config = *config,
        .tables_fd = -1,
        .pid_namespace = config->is_card || config->settings->link == LINK_RING || is_on_valgrind()
                             ? 0
                             : gate_pid_namespace(),
        .max_groups = ADAPTER_MAX_GROUPS,
        .max_group_qps = ADAPTER_MAX_GROUP_QPS,
        .pages.fd = -1,
        .interface.fd = -1,
    };

    int error = config->joins_fabric ? fabric_open(&adapter->fabric, config->settings) : 0;

    if (error || (error = create_tables(adapter)) || (error = adapter_add_shard(adapter, &first))) {
        free_adapter(adapter);
        return error;
    }
    adapter_follow_subnet(adapter);
    *result = adapter;
    return 0;
}

void adapter_destroy(struct adapter *adapter)
{
    for (unsigned i = 0; i < adapter->shard_count; i++) {
        pthread_mutex_unlock(&adapter->shards[i]->status->life); /* before its page goes */
        shard_stop(adapter->shards[i]);
    }
    free_adapter(adapter);
}

void adapter_port_changed(struct adapter *adapter, const struct port *port, bool is_news_to_all)
{
    struct shard *first = adapter->shards[0];

    /* A node's counters are sums, so only its first member counts what all of them see. */
    if (!port->is_up &&
        (!is_news_to_all || adapter->config.is_card || member_is_first(&first->member)))
        first->hca.counters[port->index].link_downed++;
    adapter->config.face->port_changed(adapter, port);
}

struct shm_peer *adapter_next_peer(struct adapter *adapter, const struct shm_peer *peer)
{
    unsigned index = peer ? shm_link_of(peer)->self.shard : 0;
    const struct list *node = peer ? &peer->node : &adapter->shards[0]->shm.peers;

    while (node->next == &adapter->shards[index]->shm.peers) {
        if (++index >= adapter->shard_count)
            return NULL;
        node = &adapter->shards[index]->shm.peers;
    }
    return shm_peer_at(node->next);
}

void adapter_revoke(struct adapter *adapter, uint32_t key, uint32_t qpn)
{
    bool a_copy_is_stopped = false;

    atomic_fetch_add(&adapter->tables->revocations, 1);
    lock_acquire(&adapter->peers_lock);
    for (struct shm_peer *peer = NULL; (peer = adapter_next_peer(adapter, peer));)
        a_copy_is_stopped |= gate_revoke(peer->its_gate, peer->base.process, key, qpn);
    lock_release(&adapter->peers_lock);
    if (adapter->pages.fd >= 0)
        zero_copy_revoke(adapter, key, a_copy_is_stopped);
}
