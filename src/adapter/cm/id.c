#include "adapter/cm/id.h"

#include "adapter/cm/ports.h"
#include "adapter/cm/subnet.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>

/* Small numbers for objects: librdmacm indexes an array with them. */
struct handles {
    struct handle {
        void *object;
        uint32_t next_free;
    } * slots;
    uint32_t capacity, first_free; /* which equals the capacity when all are in use */
};

static struct handles ids, groups;

static int handle_take(struct handles *handles, void *object, uint32_t *handle)
{
    if (handles->first_free == handles->capacity) {
        uint32_t capacity = MAX(2 * handles->capacity, 16);
        struct handle *slots = reallocarray(handles->slots, capacity, sizeof(*slots));

        if (!slots)
            return -ENOMEM;
        for (uint32_t i = handles->capacity; i < capacity; i++)
            slots[i] = (struct handle){.next_free = i + 1};
        handles->slots = slots;
        handles->capacity = capacity;
    }
    *handle = handles->first_free;
    handles->first_free = handles->slots[*handle].next_free;
    handles->slots[*handle].object = object;
    return 0;
}

static void handle_free(struct handles *handles, uint32_t handle)
{
    handles->slots[handle] = (struct handle){.next_free = handles->first_free};
    handles->first_free = handle;
}

static void *handle_find(const struct handles *handles, uint32_t handle)
{
    return handle < handles->capacity ? handles->slots[handle].object : NULL;
}

struct cm_id *cm_id_find(uint32_t handle)
{
    return handle_find(&ids, handle);
}

struct cm_group *cm_group_find(uint32_t handle)
{
    return handle_find(&groups, handle);
}

static void set_channel(struct cm_id *id, struct cm_channel *channel)
{
    list_remove(&id->channel_node);
    id->channel = channel;
    if (channel)
        list_append(&channel->ids, &id->channel_node);
}

int cm_id_create(struct cm_channel *channel, enum cm_space space, enum hca_qp_type type,
                 struct cm_id **result)
{
    struct cm_id *id = malloc(sizeof(*id));

    if (!id)
        return -ENOMEM;
    *id = (struct cm_id){.space = space, .type = type, .family_only = -1, .ack_timeout = -1};
    if (handle_take(&ids, id, &id->handle) < 0) {
        free(id);
        return -ENOMEM;
    }
    list_init(&id->channel_node);
    list_init(&id->port_node);
    list_init(&id->groups);
    list_init(&id->notices);
    list_init(&id->spare_notices);
    set_channel(id, channel);
    *result = id;
    return 0;
}

static struct listed_address listed(const struct cm_address *address)
{
    return (struct listed_address){address->ip, address->port, address->family};
}

/* As in Linux, an id is listed on its device, and a listener without one on every device. */
void cm_id_show(struct cm_id *id)
{
    const struct cm_connection *connection = id->connection;

    if (id->state == CM_ID_INHERITED || (!id->device && id->state != CM_ID_LISTENING)) {
        listing_hide(&id->listing);
        return;
    }
    listing_show(&id->listing, &(struct listed_object){
                                   .kind = LISTED_CM_ID,
                                   .port = id->device ? id->device->port.index : LISTED_ON_ALL,
                                   .state = id->state,
                                   .qp_type = id->type,
                                   .number = connection ? connection->qpn : 0,
                                   .space = id->space,
                                   .is_disconnected = connection && connection->was_disconnected,
                                   .local = listed(&id->local),
                                   .remote = listed(&id->remote),
                               });
}

static void let_go(struct cm_id *id)
{
    if (id->connection)
        cm_release(id->connection);
    id->connection = NULL;
    cm_subnet_cancel(id);
    cm_port_release(id);
}

/* For an id that has no notices and no groups. */
static void free_id(struct cm_id *id)
{
    let_go(id);
    list_for_each (node, &id->spare_notices)
        free(cm_notice_at(node));
    list_remove(&id->channel_node);
    listing_hide(&id->listing);
    handle_free(&ids, id->handle);
    free(id);
}

static struct cm_notice *notice_of_id_at(struct list *node)
{
    return container_of(node, struct cm_notice, id_node);
}

static void unqueue(struct cm_notice *notice)
{
    event_queue_remove(&notice->id->channel->queue, &notice->node);
    list_remove(&notice->id_node);
    if (notice->group)
        notice->group->notice = NULL;
}

static void withdraw_notice(struct cm_notice *notice)
{
    if (notice->newcomer)
        free_id(notice->newcomer);
    unqueue(notice);
    free(notice);
}

void cm_id_destroy(struct cm_id *id)
{
    list_for_each (node, &id->groups)
        cm_group_leave(container_of(node, struct cm_group, node));
    list_for_each (node, &id->notices)
        withdraw_notice(notice_of_id_at(node));
    free_id(id);
}

void cm_id_migrate(struct cm_id *id, struct cm_channel *channel)
{
    if (channel == id->channel)
        return;
    list_for_each (node, &id->notices) {
        event_queue_remove(&id->channel->queue, &notice_of_id_at(node)->node);
        event_queue_post(&channel->queue, &notice_of_id_at(node)->node);
    }
    set_channel(id, channel);
}

/*
 * Linux's rdma_set_reuseaddr(), rdma_set_afonly() and rdma_set_ack_timeout() say when each may be
 * set.
 */
int cm_id_set_option(struct cm_id *id, enum cm_option option, int value)
{
    switch (option) {
    case CM_TYPE_OF_SERVICE:
        id->type_of_service = value;
        return 0;
    case CM_REUSE_ADDRESS:
        if (id->state != CM_ID_IDLE)
            return value && id->state != CM_ID_LISTENING ? 0 : -EINVAL;
        id->reuses_address = value;
        return 0;
    case CM_FAMILY_ONLY:
        if (id->state > CM_ID_BOUND)
            return -EINVAL;
        return cm_port_set_family_only(id, value);
    case CM_ACK_TIMEOUT:
        if ((id->type != HCA_RC && id->type != HCA_XRC_SEND) || value > 31)
            return -EINVAL;
        id->ack_timeout = value;
        return 0;
    }
    return -ENOSYS;
}

int cm_id_reserve_notices(struct cm_id *id, unsigned count)
{
    while (count--) {
        struct cm_notice *notice = malloc(sizeof(*notice));

        if (!notice)
            return -ENOMEM;
        list_append(&id->spare_notices, &notice->node);
    }
    return 0;
}

struct cm_notice *cm_id_notify(struct cm_id *id, enum cm_notice_type type, int status)
{
    assert(!list_is_empty(&id->spare_notices));

    struct cm_notice *notice = cm_notice_at(list_pop(&id->spare_notices));

    *notice = (struct cm_notice){.type = type, .status = status, .id = id};
    list_append(&id->notices, &notice->id_node);
    event_queue_post(&id->channel->queue, &notice->node);
    cm_id_show(id);
    return notice;
}

int cm_id_write_notice(struct cm_id *id, uint32_t type, int status, uint64_t argument)
{
    if ((type != CM_FROM_PROGRAM && type != CM_FROM_LIBRARY) || !id->user)
        return -EINVAL;
    if (cm_id_reserve_notices(id, 1) < 0)
        return -ENOMEM;
    cm_id_notify(id, type, status)->argument = argument;
    return 0;
}

struct cm_notice *cm_id_take_notice(struct cm_channel *channel)
{
    struct list *first = event_queue_first(&channel->queue);

    if (!first)
        return NULL;

    struct cm_notice *notice = cm_notice_at(first);

    unqueue(notice);
    notice->id->reported++;
    if (notice->group)
        notice->group->reported++;
    if (notice->newcomer) {
        notice->id->backlog++;
        set_channel(notice->newcomer, channel);
    }
    return notice;
}

void cm_group_notify(struct cm_group *group, enum cm_notice_type type, int status)
{
    if (group->notice)
        withdraw_notice(group->notice);
    group->notice = cm_id_notify(group->id, type, status);
    group->notice->group = group;
}

/*
 * RoCE has no subnet administrator to ask: the group's GID is its IP address. See Linux's
 * cma_iboe_set_mgid().
 */
static int join_on_roce(struct cm_group *group, const struct cm_address *address)
{
    const struct cm_id *id = group->id;
    int error =
        cm_find_path(id->device, &id->local, address, (struct cm_site){.node = -1}, &group->path);

    group->path.traffic_class = id->type_of_service;
    if (!error)
        cm_group_notify(group, CM_GROUP_JOINED, 0);
    return error;
}

/* The checks are those of Linux's rdma_join_multicast(). */
int cm_id_join(struct cm_id *id, const struct cm_address *address, bool only_sends,
               struct cm_group **result)
{
    if ((id->state != CM_ID_BOUND && id->state != CM_ID_HAS_ADDRESS) || !id->device ||
        id->type != HCA_UD)
        return -EINVAL;

    bool is_on_subnet = id->device->port.subnet;

    if (!wire_gid_is_multicast(&address->ip) && !(is_on_subnet && cm_ip_is_any(&address->ip)))
        return -EINVAL;

    struct cm_group *group = malloc(sizeof(*group));

    if (!group)
        return -ENOMEM;
    *group = (struct cm_group){.id = id};
    if (cm_id_reserve_notices(id, 1) < 0 || handle_take(&groups, group, &group->handle) < 0) {
        free(group);
        return -ENOMEM;
    }
    list_append(&id->groups, &group->node);

    int error =
        is_on_subnet ? cm_subnet_join(group, address, only_sends) : join_on_roce(group, address);

    if (error)
        cm_group_leave(group);
    else
        *result = group;
    return error;
}

void cm_group_leave(struct cm_group *group)
{
    if (group->notice)
        withdraw_notice(group->notice);
    cm_subnet_leave(group);
    list_remove(&group->node);
    handle_free(&groups, group->handle);
    free(group);
}

/* A request that the program has not taken goes with its device, and nobody hears of it. */
static void withdraw_requests(struct cm_id *id, unsigned device)
{
    list_for_each (node, &id->notices) {
        const struct cm_id *newcomer = notice_of_id_at(node)->newcomer;

        if (newcomer && newcomer->device->port.index == device) {
            withdraw_notice(notice_of_id_at(node));
            id->backlog++;
        }
    }
}

/* A listener on the wildcard has no device, and stays. See Linux's cma_process_remove(). */
void cm_ids_tell(unsigned device, enum cm_notice_type type)
{
    for (uint32_t handle = 0; handle < ids.capacity; handle++) {
        struct cm_id *id = cm_id_find(handle);

        if (!id || !id->channel || id->state >= CM_ID_INHERITED)
            continue;
        if (type == CM_DEVICE_REMOVAL)
            withdraw_requests(id, device);
        if (!id->device || id->device->port.index != device)
            continue;
        if (type == CM_DEVICE_REMOVAL) {
            let_go(id);
            id->state = CM_ID_REMOVED;
        }
        /* As in ucma_event_handler(), an id that has not been accepted has no name to report. */
        if (id->user && cm_id_reserve_notices(id, 1) == 0)
            cm_id_notify(id, type, 0);
    }
}

void cm_ids_after_fork(void)
{
    cm_channels_after_fork();
    for (uint32_t handle = 0; handle < ids.capacity; handle++) {
        struct cm_id *id = cm_id_find(handle);

        if (!id)
            continue;
        id->state = CM_ID_INHERITED;
        id->connection = NULL;
        cm_id_show(id);
        list_for_each (node, &id->groups)
            container_of(node, struct cm_group, node)->notice = NULL;
        cm_port_forget(id);
        if (!id->channel)
            free_id(id);
    }
}
