/* A shard's life, and what it does for all its links and services. */
#include "adapter/injection.h"
#include "adapter/management/management.h"
#include "adapter/progress.h"
#include "adapter/xrc/xrc.h"
#include "link/udp/link.h"

static void deliver_frame(struct link_owner *owner, const uint8_t *frame, size_t size)
{
    struct adapter *adapter = shard_of_owner(owner)->adapter;

    adapter->config.face->receive_frame(adapter, frame, size);
}

static void member_left(struct link_owner *owner, int member)
{
    struct shard *shard = shard_of_owner(owner);

    xrc_end_abandoned(shard, 0);
    hca_unblock(&shard->hca);
    if (shard_has_management(shard))
        gsi_forget(&shard->adapter->gsi, member + 1);
    list_for_each (node, &shard->services)
        if (service_at(node)->member_left)
            service_at(node)->member_left(service_at(node), member);
}

/* `softhca fault` knocks at every shard, but the news is the adapter's. */
static void answer_knock(struct shard *shard)
{
    if (shard->index)
        return;
    faults_catch_up(shard);
    /* Following takes in callers, and the link is in the midst of doing that. */
    shard->has_subnet_news = true;
    shard_deadline_changed(shard);
}

static void notified(struct link_owner *owner, const struct greeting *greeting)
{
    struct shard *shard = shard_of_owner(owner);

    if (!greeting)
        answer_knock(shard);
    else if (greeting->kind == GREETING_MOVED)
        moves_follow_soon(shard);
    else if (greeting->kind == GREETING_XRC_CLOSED)
        xrc_end_abandoned(shard, greeting->qpn);
    else
        xrc_take_event(shard, greeting->qpn, greeting->event);
}

static void prepare(struct shard *shard, struct adapter *adapter, uint64_t seed)
{
    static const struct link_upcalls upcalls = {
        .deliver = route_arrival,
        .deliver_frame = deliver_frame,
        .met = route_create,
        .changed = route_update,
        .parted = route_destroy,
        .member_left = member_left,
        .notified = notified,
    };
    const struct adapter_config *config = &adapter->config;

    shard->adapter = adapter;
    shard->index = adapter->shard_count;
    shard->lock = config->locks ? &config->locks[shard->index] : NULL;
    shard->private = adapter->private;
    shard->following.next_try = TIME_NEVER;
    shard->posted = config->face->posted;
    shard->engine_face = config->face->hca;
    shard->random.state = seed;
    shard->status = &adapter->tables->shards[shard->index];
    shard->status->needs_doorbell = true;
    shard->status->cpu = -1;
    shard->owner = (struct link_owner){.upcalls = &upcalls, .retry_at = TIME_NEVER};
    shard->hca.face = &shard->engine_face;
    shard->hca.link = &route_engine_link;
    shard->hca.keys = (struct hca_key_table){adapter->tables->keys, TABLES_MAX_KEYS,
                                             adapter->tables->cipher, config->memory_kinds};
    shard->hca.time_scale = config->settings->time_scale;
    hca_init(&shard->hca);
    shm_init(&shard->shm, &shard->owner);
    list_init(&shard->links);
    list_init(&shard->services);
    list_init(&shard->held_qps);
    list_init(&shard->xrc.relays);
    list_init(&shard->xrc.proxies);
    list_init(&shard->xrc.abandoned);
    for (int i = 0; i < GROUP_BUCKETS; i++)
        list_init(&shard->groups[i]);
}

static int join_fabric(struct shard *shard)
{
    struct adapter *adapter = shard->adapter;
    struct shm_identity self = {.member = &shard->member,
                                .tables = adapter->tables,
                                .shard = shard->index,
                                .tables_fd = adapter->tables_fd,
                                .pages_fd = adapter->pages.fd,
                                .pid_namespace = adapter->pid_namespace,
                                .peers_lock = &adapter->peers_lock};
    int error = fabric_join(&adapter->fabric, adapter->config.settings, &shard->member,
                            random_next(&shard->random));

    if (error)
        return error;
    shard->owner.counters = shard->member.counters + (adapter->config.is_card ? CARD_COUNTERS : 0);
    shard_add_link(shard, &shard->shm.link);
    return shm_listen(&shard->shm, &self, random_next(&shard->random));
}

static int open_network(struct shard *shard)
{
    const struct settings *settings = shard->adapter->config.settings;
    struct udp_link_config config = {shard->adapter->fabric.path, settings->net,
                                     process_devices(NULL)->interface_index,
                                     settings->link == LINK_UDP};
    int error = udp_link_open(&shard->owner, &config, &shard->network);

    if (error)
        return error;
    shard_add_link(shard, shard->network);
    interface_tell_network(shard);
    shard->network->ops->steer(shard->network, LINK_BLOCK, shard->home_block, true);
    return member_claim(&shard->member, CLAIM_NETWORK, shard->member.number);
}

static int open_management(struct shard *shard)
{
    struct adapter *adapter = shard->adapter;
    int error = 0;

    gsi_init(&adapter->gsi, &shard->hca, adapter->config.ports);
    for (unsigned port = 0; !error && port < MAX_DEVICES; port++) {
        struct shard_qp *qp = &adapter->management_qps[port];

        route_prepare_qp(shard, qp, HCA_UD);
        qp->flow.send = route_management_datagram;
        error = gsi_open_port(&adapter->gsi, port, WIRE_GSI_QPN, &qp->hca);
    }
    return error;
}

/* What a process has, and a card leaves to its guest. */
static int start_networking(struct shard *shard)
{
    bool has_network = *shard->adapter->config.settings->net;
    int error = 0;

    if (shard_has_management(shard)) {
        /* A sandbox may refuse this. Off the network, the addresses can stay as they are. */
        if ((error = interface_watch(shard->adapter)) && has_network) {
            log_error("cannot follow the interface of --net: %s", strerror(-error));
            return error;
        }
        error = open_management(shard);
    }
    return error || !has_network ? error : open_network(shard);
}

int shard_start(struct shard *shard, struct adapter *adapter, uint64_t seed)
{
    prepare(shard, adapter, seed);
    shard->owner.counters = &adapter->own_counters;

    int error = watch_set_open(&shard->owner.watches);

    /* It listens before it claims numbers, so that whoever finds a number can reach it. */
    if (!error && adapter->config.joins_fabric)
        error = join_fabric(shard);
    shard->hca.counters = shard->owner.counters;
    if (error || (error = numbers_claim_block(shard)) ||
        (!adapter->config.is_card && (error = start_networking(shard))) ||
        (!shard->index && (error = management_start(shard) ?: injection_init(shard))))
        return error;
    return progress_start(shard);
}

void shard_stop(struct shard *shard)
{
    /* The fabric's link is the first, and its peers still make upcalls as it closes. */
    for (struct list *node; (node = list_pop(&shard->links));)
        link_at(node)->ops->close(link_at(node));
    injection_destroy(shard);
    watchdog_close(shard);
    watch_set_close(&shard->owner.watches);
    hca_destroy(&shard->hca);
    management_stop(shard);
}

void shard_add_link(struct shard *shard, struct link *link)
{
    list_append(&shard->links, &link->node);
    shard_deadline_changed(shard);
}

void shard_add_service(struct shard *shard, struct shard_service *service)
{
    list_append(&shard->services, &service->node);
    shard_deadline_changed(shard);
}

void shard_catch_up(struct shard *shard)
{
    list_for_each (node, &shard->links)
        if (link_at(node)->ops->catch_up)
            link_at(node)->ops->catch_up(link_at(node));
}

void shard_take_in(struct shard *shard)
{
    shards_held_for_each (held, shard)
        shard_catch_up(held);
}

void shard_prepare_exit(struct shard *shard)
{
    struct shard_qp *qp;

    for (uint32_t cursor = 0; (qp = shard_qp_next(shard, &cursor));)
        hca_qp_finish_delegated(&qp->hca);
    hca_send_acks(&shard->hca);
    hca_run(&shard->hca);
    progress_flush_network(shard); /* ending a flow would withdraw its queued requests */
    for (uint32_t cursor = 0; (qp = shard_qp_next(shard, &cursor));)
        qp_send_last_answers(qp);
    list_for_each (node, &shard->services)
        if (service_at(node)->exiting)
            service_at(node)->exiting(service_at(node));
    list_for_each (node, &shard->links)
        if (link_at(node)->ops->exit)
            link_at(node)->ops->exit(link_at(node));
    shard_hand_over(shard);
}

void shard_offer_service(struct shard *shard, uint64_t service, bool is_offered)
{
    if (shard->network)
        shard->network->ops->steer(shard->network, LINK_SERVICE, service, is_offered);
}
