/* The answers about the objects of the node's processes. */
#include "adapter/cm/id.h"
#include "hca/sequence.h"
#include "node/identity.h"
#include "preload/netlink/holders.h"
#include "preload/netlink/netlink.h"

#include <infiniband/verbs.h>

/* A number must be unique on its device, so it is a member's number and a place in its tables. */
#define PLACE_BITS 20

_Static_assert(TABLES_MAX_KEYS <= 1 << PLACE_BITS && FABRIC_MAX_MEMBERS <= 1 << (32 - PLACE_BITS),
               "a member and a place fit a number");

/* So many fit a message, and iproute2 prints fewer. */
#define MAX_QPS_OF_SRQ 128U

enum { ABSENT = -1 };

static uint32_t number_of(const struct holder *holder, uint32_t place)
{
    return (uint32_t)holder->member << PLACE_BITS | place;
}

static void put_pd_number(struct netlink_call *call, const struct holder *holder, uint32_t number)
{
    const struct held_pd *pd = holder_pd(holder, number);

    if (pd)
        netlink_put_u32(call, NLDEV_PD_NUMBER, number_of(holder, pd->place));
}

static uint8_t linux_qp_type(unsigned type)
{
    static const uint8_t types[HCA_QP_TYPES] = {
        [HCA_RC] = IBV_QPT_RC,
        [HCA_UC] = IBV_QPT_UC,
        [HCA_UD] = IBV_QPT_UD,
        [HCA_XRC_SEND] = IBV_QPT_XRC_SEND,
        [HCA_XRC_RECEIVE] = IBV_QPT_XRC_RECV,
        [HCA_RAW] = IBV_QPT_RAW_PACKET,
    };

    return (type < HCA_QP_TYPES ? types[type] : 0) ?: IBV_QPT_DRIVER;
}

static int device_of_qp(const struct holder *holder, uint32_t place)
{
    const struct hca_qp_shared *qp = holder_qp(holder, place);

    return qp ? qp->attributes.port : ABSENT;
}

static void put_qp(struct netlink_call *call, const struct holder *holder, uint32_t place)
{
    const struct hca_qp_shared *qp = &holder->tables->qps[place];

    netlink_put_u32(call, NLDEV_PORT_INDEX, DEVICE_PORT);
    if (qp->type == HCA_RC || qp->type == HCA_UC) {
        netlink_put_u32(call, NLDEV_PEER_QPN, qp->attributes.peer_qpn);
        netlink_put_u32(call, NLDEV_RECEIVE_PSN, sequence_psn(sequence_load(qp)));
        netlink_put_u8(call, NLDEV_MIGRATION_STATE, IBV_MIG_MIGRATED);
    }
    netlink_put_u32(call, NLDEV_SEND_PSN, qp->attributes.send_psn);
    netlink_put_u8(call, NLDEV_TYPE, linux_qp_type(qp->type));
    netlink_put_u8(call, NLDEV_STATE, qp->state);
    put_pd_number(call, holder, qp->pd);
}

static int device_of_region(const struct holder *holder, uint32_t place)
{
    const struct hca_key *key = holder_region(holder, place);
    const struct held_pd *pd = key ? holder_pd(holder, key->pd) : NULL;

    return pd ? pd->port : ABSENT;
}

static void put_region(struct netlink_call *call, const struct holder *holder, uint32_t place)
{
    const struct hca_key *key = &holder->tables->keys[place];

    netlink_put_u32(call, NLDEV_RKEY, key->key);
    netlink_put_u32(call, NLDEV_LKEY, key->key ^ key->local_flip);
    netlink_put_u64(call, NLDEV_IOVA, key->iova);
    netlink_put_u64(call, NLDEV_MR_LENGTH, key->length);
    put_pd_number(call, holder, key->pd);
}

static void put_cq(struct netlink_call *call, const struct holder *holder, uint32_t place)
{
    netlink_put_u32(call, NLDEV_CQ_ENTRIES, holder->tables->queues[place].depth);
    netlink_put_u64(call, NLDEV_USERS, holder->queue_users[place]);
}

static void put_srq(struct netlink_call *call, const struct holder *holder, uint32_t place)
{
    const struct queue_gauges *srq = &holder->tables->queues[place];

    netlink_put_u8(call, NLDEV_TYPE, srq->is_xrc ? IBV_SRQT_XRC : IBV_SRQT_BASIC);
    put_pd_number(call, holder, srq->pd);

    size_t table = netlink_open(call, NLDEV_QPS);
    uint32_t left = MIN(holder->queue_users[place], MAX_QPS_OF_SRQ);

    for (uint32_t at = 0; left && at < holder->qp_count; at++) {
        const struct hca_qp_shared *qp = holder_qp(holder, at);

        if (!qp || qp->gauges.srq != place + 1)
            continue;

        size_t entry = netlink_open(call, NLDEV_QPS + 1);

        netlink_put_u32(call, NLDEV_QPN, qp->qpn);
        netlink_close(call, entry);
        left--;
    }
    netlink_close(call, table);
}

static void put_pd(struct netlink_call *call, const struct holder *holder, uint32_t place)
{
    const struct held_pd *pd = holder_pd(holder, holder->tables->objects[place].number);

    netlink_put_u64(call, NLDEV_USERS, pd ? pd->users : 0);
}

static void put_address(struct netlink_call *call, unsigned type,
                        const struct listed_address *listed)
{
    struct cm_address address = {.ip = listed->ip, .port = listed->port, .family = listed->family};
    union {
        struct sockaddr_storage storage;
        struct sockaddr_in6 ip;
    } socket = {0};

    if (address.family != AF_INET && address.family != AF_INET6)
        return;
    cm_address_to_socket(&address, &socket.ip);
    netlink_put(call, type, &socket, sizeof(socket));
}

/* Linux's enum rdma_cm_state. */
static uint8_t linux_cm_state(const struct listed_object *id)
{
    enum { IDLE, HAS_ADDRESS = 2, HAS_ROUTE = 4, CONNECT, DISCONNECT, BOUND, LISTEN, REMOVED };
    static const uint8_t states[] = {
        [CM_ID_BOUND] = BOUND,
        [CM_ID_LISTENING] = LISTEN,
        [CM_ID_HAS_ADDRESS] = HAS_ADDRESS,
        [CM_ID_HAS_ROUTE] = HAS_ROUTE,
        [CM_ID_HAS_CONNECTION] = CONNECT,
        [CM_ID_REMOVED] = REMOVED,
    };
    uint8_t state = id->state;

    return id->is_disconnected ? DISCONNECT : state < ARRAY_SIZE(states) ? states[state] : IDLE;
}

static void put_cm_id(struct netlink_call *call, const struct holder *holder, uint32_t place)
{
    const struct listed_object *id = &holder->tables->objects[place];

    if (id->port != LISTED_ON_ALL)
        netlink_put_u32(call, NLDEV_PORT_INDEX, DEVICE_PORT);
    if (id->number) {
        netlink_put_u32(call, NLDEV_QPN, id->number);
        netlink_put_u8(call, NLDEV_TYPE, linux_qp_type(id->qp_type));
    }
    netlink_put_u32(call, NLDEV_PORT_SPACE, id->space);
    netlink_put_u8(call, NLDEV_STATE, linux_cm_state(id));
    put_address(call, NLDEV_SOURCE, &id->local);
    put_address(call, NLDEV_DESTINATION, &id->remote);
}

enum array { QPS, KEYS, QUEUES, OBJECTS };

/* In the order of Linux's summary. */
static const struct kind {
    const char *name;
    enum nldev_command command;
    enum nldev_attribute table, number;
    enum array array;
    unsigned tag; /* tells it from the other kinds in its array */
    void (*put)(struct netlink_call *call, const struct holder *holder, uint32_t place);
} kinds[] = {
    {"pd", NLDEV_GET_PD, NLDEV_PDS, NLDEV_PD_NUMBER, OBJECTS, LISTED_PD, put_pd},
    {"cq", NLDEV_GET_CQ, NLDEV_CQS, NLDEV_CQ_NUMBER, QUEUES, QUEUE_CQ, put_cq},
    {"qp", NLDEV_GET_QP, NLDEV_QPS, NLDEV_QPN, QPS, 0, put_qp},
    {"cm_id", NLDEV_GET_CM_ID, NLDEV_CM_IDS, NLDEV_CM_ID_NUMBER, OBJECTS, LISTED_CM_ID, put_cm_id},
    {"mr", NLDEV_GET_MR, NLDEV_MRS, NLDEV_MR_NUMBER, KEYS, 0, put_region},
    {"ctx", NLDEV_GET_CONTEXT, NLDEV_CONTEXTS, NLDEV_CONTEXT_NUMBER, OBJECTS, LISTED_CONTEXT, NULL},
    {"srq", NLDEV_GET_SRQ, NLDEV_SRQS, NLDEV_SRQ_NUMBER, QUEUES, QUEUE_SRQ, put_srq},
};

static uint32_t places_of(const struct kind *kind, const struct holder *holder)
{
    return (uint32_t[]){[QPS] = holder->qp_count,
                        [KEYS] = holder->key_count,
                        [QUEUES] = holder->queue_count,
                        [OBJECTS] = holder->object_count}[kind->array];
}

/* A device's index, LISTED_ON_ALL or ABSENT. */
static int device_at(const struct kind *kind, const struct holder *holder, uint32_t place)
{
    const struct tables *tables = holder->tables;

    switch (kind->array) {
    case QPS:
        return device_of_qp(holder, place);
    case KEYS:
        return device_of_region(holder, place);
    case QUEUES:
        return tables->queues[place].kind == kind->tag ? tables->queues[place].port : ABSENT;
    default:
        return tables->objects[place].kind == kind->tag ? tables->objects[place].port : ABSENT;
    }
}

struct survey {
    struct netlink_call *call;
    const struct device *device;
    const struct kind *kind; /* of a list */
    uint32_t wanted;         /* the number, unless it is a dump */
    uint64_t counts[ARRAY_SIZE(kinds)];
};

static int count_in(const struct holder *holder, void *argument)
{
    struct survey *survey = argument;

    for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
        for (uint32_t place = 0; place < places_of(&kinds[i], holder); place++) {
            int device = device_at(&kinds[i], holder, place);

            survey->counts[i] += device == survey->device->port.index || device == LISTED_ON_ALL;
        }
    }
    return 0;
}

int netlink_count_resources(struct netlink_call *call, const struct device *device)
{
    struct survey survey = {.device = device};
    int error = holders_visit(call->shard, count_in, &survey);

    if (error)
        return error;
    netlink_begin(call, device);

    size_t table = netlink_open(call, NLDEV_SUMMARY);

    for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
        size_t entry = netlink_open(call, NLDEV_SUMMARY + 1);

        netlink_put_text(call, NLDEV_SUMMARY_NAME, kinds[i].name);
        netlink_put_u64(call, NLDEV_SUMMARY_COUNT, survey.counts[i]);
        netlink_close(call, entry);
    }
    netlink_close(call, table);
    netlink_end(call);
    return 0;
}

/* Only a dump has the attributes in a table. */
static void send_one(const struct survey *survey, const struct holder *holder, uint32_t place,
                     uint32_t number)
{
    struct netlink_call *call = survey->call;
    const struct kind *kind = survey->kind;

    netlink_begin(call, survey->device);

    size_t table = call->is_dump ? netlink_open(call, kind->table) : 0;
    size_t entry = call->is_dump ? netlink_open(call, kind->table + 1) : 0;

    netlink_put_u32(call, kind->number, number);
    if (kind->put)
        kind->put(call, holder, place);
    netlink_put_u32(call, NLDEV_PID, holder->process);
    if (call->is_dump) {
        netlink_close(call, entry);
        netlink_close(call, table);
    }
    netlink_end(call);
}

static int list_in(const struct holder *holder, void *argument)
{
    struct survey *survey = argument;
    const struct kind *kind = survey->kind;
    bool is_of_port = survey->call->given[NLDEV_PORT_INDEX].bytes;

    for (uint32_t place = 0; place < places_of(kind, holder); place++) {
        int device = device_at(kind, holder, place);

        if (device != survey->device->port.index && (device != LISTED_ON_ALL || is_of_port))
            continue;

        uint32_t number =
            kind->array == QPS ? holder->tables->qps[place].qpn : number_of(holder, place);

        if (survey->call->is_dump || number == survey->wanted) {
            send_one(survey, holder, place, number);
            survey->counts[kind - kinds]++;
        }
    }
    return 0;
}

int netlink_list_resources(struct netlink_call *call, const struct device *device)
{
    struct survey survey = {.call = call, .device = device, .kind = kinds};

    while (survey.kind->command != call->command)
        survey.kind++;
    if (!call->is_dump && !netlink_given_u32(call, survey.kind->number, &survey.wanted))
        return -EINVAL;

    int error = holders_visit(call->shard, list_in, &survey);

    return error ?: call->is_dump || survey.counts[survey.kind - kinds] ? 0 : -ENOENT;
}
