#include "adapter/bridge_cm.h"

#include "adapter/cm/service.h"

#include <errno.h>
#include <stdlib.h>

/* A guest that is reset ends none of its connections, so beyond this many the oldest is forgotten.
 */
#define MAX_CONNECTIONS 16384

struct connection {
    struct list node;
    struct wire_path path;
    int member;
    uint32_t guest_id, guest_qpn;
    uint32_t process_id; /* the process's id for the connection; 0 until its REP */
};

static struct connection *connection_at(struct list *node)
{
    return container_of(node, struct connection, node);
}

static struct connection *find(struct bridge_cm *cm, uint32_t guest_id)
{
    for (struct list *node = cm->connections.previous; node != &cm->connections;
         node = node->previous)
        if (connection_at(node)->guest_id == guest_id)
            return connection_at(node);
    return NULL;
}

static void forget(struct bridge_cm *cm, struct connection *connection)
{
    if (!connection)
        return;
    list_remove(&connection->node);
    cm->connection_count--;
    free(connection);
}

/* From the guest's REQ or REP. */
static void remember(struct bridge_cm *cm, const struct wire_cm *message,
                     const struct wire_path *path, int member)
{
    struct connection *connection = find(cm, message->sender_id);

    /* A repeated REQ must not wipe out what the REP has told. */
    if (connection && connection->member == member && connection->guest_qpn == message->qpn &&
        message->kind == WIRE_CM_REQ)
        return;
    forget(cm, connection);
    if (cm->connection_count == MAX_CONNECTIONS)
        forget(cm, connection_at(cm->connections.next));
    if (!(connection = malloc(sizeof(*connection))))
        return;
    *connection = (struct connection){.path = *path,
                                      .member = member,
                                      .guest_id = message->sender_id,
                                      .guest_qpn = message->qpn,
                                      .process_id = message->receiver_id};
    list_append(&cm->connections, &connection->node);
    cm->connection_count++;
}

static bool ends_connection(const struct wire_cm *message)
{
    return message->kind == WIRE_CM_REJ || message->kind == WIRE_CM_DREQ;
}

static void tell_guest(struct bridge_cm *cm, const struct wire_cm *message,
                       const struct wire_path *path)
{
    uint8_t mad[WIRE_MAD_SIZE];

    wire_cm_encode(message, mad);
    cm->deliver(cm->shard,
                &(struct wire_packet){.opcode = WIRE_UD | WIRE_SEND_ONLY,
                                      .pkey = WIRE_DEFAULT_PKEY,
                                      .dest_qpn = WIRE_GSI_QPN,
                                      .source_qpn = WIRE_GSI_QPN,
                                      .qkey = WIRE_GSI_QKEY,
                                      .payload = mad,
                                      .length = sizeof(mad)},
                path);
}

static int find_receiver(struct bridge_cm *cm, const struct wire_cm *message)
{
    struct shm_link *shm = &cm->shard->shm;
    /* A guest that withdraws its REQ does not know the other end's id yet. */
    const struct connection *withdrawn =
        message->kind == WIRE_CM_REJ && !message->receiver_id ? find(cm, message->sender_id) : NULL;
    int member = withdrawn ? withdrawn->member : cm_receiver_of(cm->shard, message);

    if (member < 0 || shm_is_card(shm, member))
        return -ENOENT;
    return shm_peer_of_member(shm, member) || shm_is_congested(shm) ? member : -ENOENT;
}

int bridge_cm_from_guest(struct bridge_cm *cm, const struct wire_packet *packet,
                         const struct wire_path *path)
{
    struct wire_cm message;

    if (wire_cm_decode(&message, packet->payload, packet->length) < 0)
        return -EBADMSG;

    int member = find_receiver(cm, &message);

    if (ends_connection(&message))
        forget(cm, find(cm, message.sender_id));
    if (member < 0)
        cm_receive(&cm->manager, &(struct cm_route){.path = wire_path_reverse(path)}, &message);
    else if (message.kind == WIRE_CM_REQ || message.kind == WIRE_CM_REP)
        remember(cm, &message, path, member);
    return member;
}

void bridge_cm_to_guest(struct bridge_cm *cm, const struct wire_packet *packet)
{
    struct wire_cm message;

    if (wire_cm_decode(&message, packet->payload, packet->length) < 0)
        return;

    struct connection *connection = find(cm, message.receiver_id);

    if (ends_connection(&message))
        forget(cm, connection);
    else if (connection && message.kind == WIRE_CM_REP)
        connection->process_id = message.sender_id;
}

/* A REQ that the process never answered needs nothing: the guest repeats it, and is refused. */
static void member_left(struct shard_service *service, int member)
{
    struct bridge_cm *cm = container_of(service, struct bridge_cm, service);

    list_for_each (node, &cm->connections) {
        struct connection *connection = connection_at(node);

        if (connection->member != member)
            continue;
        if (connection->process_id)
            tell_guest(cm,
                       &(struct wire_cm){.kind = WIRE_CM_DREQ,
                                         .transaction = random_next(&cm->shard->random),
                                         .sender_id = connection->process_id,
                                         .receiver_id = connection->guest_id,
                                         .qpn = connection->guest_qpn},
                       &connection->path);
        forget(cm, connection);
    }
}

static void send_refusal(struct cm *manager, const struct cm_route *route,
                         const struct wire_cm *message)
{
    struct wire_path path = wire_path_reverse(&route->path);

    tell_guest(container_of(manager, struct bridge_cm, manager), message, &path);
}

static int refuse_request(struct cm_connection *connection, const struct wire_cm *message)
{
    (void)connection, (void)message;
    return WIRE_REJ_INVALID_SERVICE;
}

static uint64_t draw(struct cm *manager)
{
    return random_next(&container_of(manager, struct bridge_cm, manager)->shard->random);
}

void bridge_cm_init(struct bridge_cm *cm, struct shard *shard, bridge_cm_deliver *deliver)
{
    static const struct cm_owner owner = {
        .send = send_refusal, .request = refuse_request, .random = draw};

    cm->shard = shard;
    cm->deliver = deliver;
    cm->service = (struct shard_service){.member_left = member_left};
    shard_add_service(shard, &cm->service);
    list_init(&cm->connections);
    cm->connection_count = 0;
    cm->manager.owner = &owner;
    cm->manager.id_base = 0;
    cm->manager.id_mask = UINT32_MAX;
    cm_init(&cm->manager);
}

void bridge_cm_destroy(struct bridge_cm *cm)
{
    list_for_each (node, &cm->connections)
        forget(cm, connection_at(node));
    list_remove(&cm->service.node);
    cm_destroy(&cm->manager);
}
