/*
 * The ids of Linux's RDMA connection manager, which are to connections what sockets are: they bind
 * to addresses and ports, listen, connect, and join multicast groups.
 *
 * Callers hold the first shard's lock. Functions return 0 or the negative errno that Linux would.
 */
#pragma once

#include "adapter/cm/address.h"
#include "adapter/cm/channel.h"
#include "adapter/listings.h"
#include "mad/cm.h"
#include "wire/sa.h"

/* A connection raises at most three notices: the answer, the disconnection, and TIMEWAIT_EXIT. */
#define CM_CONNECTION_NOTICES 3

/* The Q_Key of every datagram QP that an id manages: Linux's RDMA_UDP_QKEY. */
#define CM_QKEY 0x01234567

/* The port spaces, as Linux's RDMA_PS_ values. They are part of the service id on the wire. */
enum cm_space {
    CM_SPACE_IPOIB = 0x2,
    CM_SPACE_TCP = 0x106,
    CM_SPACE_UDP = 0x111,
    CM_SPACE_IB = 0x13f
};

enum cm_id_state {
    CM_ID_IDLE,
    CM_ID_BOUND,
    CM_ID_LISTENING,
    CM_ID_HAS_ADDRESS,
    CM_ID_HAS_ROUTE,
    CM_ID_HAS_CONNECTION,
    CM_ID_INHERITED, /* from before a fork: it can only be destroyed */
    CM_ID_REMOVED,   /* with its device; likewise */
};

enum cm_option { CM_TYPE_OF_SERVICE, CM_REUSE_ADDRESS, CM_FAMILY_ONLY, CM_ACK_TIMEOUT };

struct cm_id {
    uint32_t handle;
    uint64_t user;     /* the program's name for it; a request has none until it is accepted */
    uint32_t reported; /* notices that the program has taken */
    struct cm_channel *channel; /* NULL for a request that the program has not taken */
    struct list channel_node;

    enum cm_id_state state;
    enum cm_space space;
    enum hca_qp_type type; /* HCA_QP_TYPES lets a listener take any */
    struct cm_address local, remote;
    const struct device *device; /* NULL until an address decides it */
    struct wire_path path;
    int remote_node;             /* where its IP address has led; or negative */
    struct cm_path_query *query; /* while the administrator is being asked */
    uint16_t mtu;                /* these two are of the route */
    uint8_t packet_lifetime;
    struct cm_connection *connection;
    struct cm_holding *holding; /* its claim on its port */
    struct list port_node;
    struct list groups;
    struct list notices;       /* its own among the channel's */
    struct list spare_notices; /* allocated ahead: see cm_id_reserve_notices() */
    uint64_t bound_at;
    uint32_t backlog; /* room for more requests */

    bool reuses_address;
    int8_t family_only; /* or -1, which leaves it to the address */
    uint8_t type_of_service;
    int8_t ack_timeout; /* or -1 */
    struct listing listing;
};

struct cm_group {
    uint32_t handle;
    uint64_t user;
    uint32_t reported;
    struct cm_id *id;
    struct wire_path path;
    struct cm_notice *notice;         /* until the program takes it */
    struct cm_membership *membership; /* on InfiniBand */
    struct list node;
};

/* How much of a request's private data is the connection manager's own. */
static inline size_t cm_id_header_size(const struct cm_id *id)
{
    return id->local.family == AF_IB ? 0 : WIRE_CM_IP_SIZE;
}

/* id.c: an id's life, and its notices. */

int cm_id_create(struct cm_channel *channel, enum cm_space space, enum hca_qp_type type,
                 struct cm_id **id);

/* Also rejects or disconnects, and withdraws the notices that the program has not taken. */
void cm_id_destroy(struct cm_id *id);
struct cm_id *cm_id_find(uint32_t handle);
void cm_id_migrate(struct cm_id *id, struct cm_channel *channel);
int cm_id_set_option(struct cm_id *id, enum cm_option option, int value);

/* Brings what other processes see of it up to date. Queueing a notice does that too. */
void cm_id_show(struct cm_id *id);

/* Allocates notices ahead of the step that causes them, so that queueing them cannot fail. */
int cm_id_reserve_notices(struct cm_id *id, unsigned count);

/* Queues a notice that was reserved, and returns it. */
struct cm_notice *cm_id_notify(struct cm_id *id, enum cm_notice_type type, int status);

/* Queues a notice of the program's own. */
int cm_id_write_notice(struct cm_id *id, uint32_t type, int status, uint64_t argument);

/* Hands the program its next notice, or returns NULL. The caller frees it. */
struct cm_notice *cm_id_take_notice(struct cm_channel *channel);

int cm_id_join(struct cm_id *id, const struct cm_address *address, bool only_sends,
               struct cm_group **group);

/* Queues a notice that was reserved, in place of one that the program has not taken. */
void cm_group_notify(struct cm_group *group, enum cm_notice_type type, int status);
void cm_group_leave(struct cm_group *group);
struct cm_group *cm_group_find(uint32_t handle);

/* Gives each id of a device CM_ADDRESS_CHANGE; or CM_DEVICE_REMOVAL, which ends all that it does.
 */
void cm_ids_tell(unsigned device, enum cm_notice_type type);

/* In the child of a fork: every id forgets its port and connection, which stay the parent's. */
void cm_ids_after_fork(void);

/* connect.c: from an address to a connection. */

int cm_id_bind(struct cm_id *id, const struct cm_address *address);
int cm_id_listen(struct cm_id *id, uint32_t backlog);

/* `source` may be of no family. The outcome comes as a notice. */
int cm_id_resolve_address(struct cm_id *id, const struct cm_address *source,
                          const struct cm_address *destination);
int cm_id_resolve_route(struct cm_id *id, uint64_t patience);

/* On InfiniBand, takes the program's own path record in place of resolving. */
int cm_id_set_route(struct cm_id *id, const struct wire_path_record *record);
uint64_t cm_id_remote_service(const struct cm_id *id);

int cm_id_connect(struct cm_id *id, const struct cm_offer *offer, uint8_t retry_count);
int cm_id_qp_attributes(struct cm_id *id, enum hca_qp_state state,
                        struct hca_qp_attributes *attributes, uint32_t *mask);
uint8_t cm_id_ack_timeout(const struct cm_id *id);

/* What the state machine calls: see struct cm_owner. */
int cm_id_take_request(struct cm_connection *connection, const struct wire_cm *message);
void cm_id_take_event(struct cm_connection *connection, enum cm_event event,
                      const struct wire_cm *message);
