#include "adapter/cm/service.h"

#include "adapter/cm/ports.h"
#include "adapter/cm/subnet.h"
#include "adapter/route.h"
#include "node/ip_route.h"

#include <errno.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    /* A route's peer is a member, or NETWORK, or with --link udp a member plus BY_NETWORK. */
    NETWORK = -1,
    BY_NETWORK = FABRIC_MAX_MEMBERS,
    UNDECIDED = 2 * FABRIC_MAX_MEMBERS, /* plus a node, where a member is yet to be found */
    ID_RANDOM_BITS = 8 + FABRIC_BLOCK_BITS,
    /* A datagram from the network that one member passes to another is marked by its size. */
    FORWARDED_SIZE = GSI_MAX_DATAGRAM,
};

static struct {
    struct shard *shard;
    struct shard_service service;
    struct mad_agent agent;
    bool has_manager, has_absent;
    bool is_absent[2 * FABRIC_MAX_MEMBERS]; /* peers whose death the manager has yet to learn of */
    unsigned removed, readdressed; /* a bit for each device whose ids have yet to be told */
    unsigned random_left;
    uint64_t random[32];
} self;

static struct cm manager;

struct shard *cm_service_shard(void)
{
    return self.shard;
}

uint64_t cm_service_random(void)
{
    if (!self.random_left &&
        syscall(SYS_getrandom, self.random, sizeof(self.random), GRND_NONBLOCK) > 0)
        self.random_left = ARRAY_SIZE(self.random);
    return self.random_left ? self.random[--self.random_left] : random_next(&self.shard->random);
}

static uint64_t draw(struct cm *cm)
{
    (void)cm;
    return cm_service_random();
}

static void log_message(const char *verb, const struct wire_cm *message)
{
    log_packet("cm %s %s from id 0x%08x to id 0x%08x", verb, wire_cm_name(message->kind),
               message->sender_id, message->receiver_id);
}

static int ring_of(const struct cm_route *route)
{
    return route->peer < BY_NETWORK ? (int)route->peer : NETWORK;
}

/*
 * Names a member that is reached by the network. Its death is seen only if we also have a
 * shared-memory connection to it; otherwise it counts as another host.
 */
static int watched_by_network(int member)
{
    return shm_peer_of_member(&self.shard->shm, member) ? member + BY_NETWORK : NETWORK;
}

/* Returns false if the member is not there. */
static bool send_mad(int member, struct wire_path path, const uint8_t *bytes, size_t size)
{
    struct shm_link *shm = &self.shard->shm;

    if (member != NETWORK && !shm_peer_of_member(shm, member) && !shm_is_congested(shm))
        return false;
    path.member = member + 1;
    if (!gsi_send(&self.shard->adapter->gsi, &path, bytes, size))
        shard_deadline_changed(self.shard);
    return true;
}

static void send_all_acks(void)
{
    bool was_widened = adapter_widen(self.shard->adapter);

    shards_held_for_each (held, self.shard) {
        hca_send_acks(&held->hca);
        if (held != self.shard)
            shard_flush(held);
    }
    adapter_narrow(self.shard->adapter, was_widened);
}

/* What came before a disconnection may wait in another shard's ring. */
static void catch_up_other_shards(void)
{
    bool was_widened = adapter_widen(self.shard->adapter);

    shards_held_for_each (held, self.shard)
        if (held != self.shard)
            shard_catch_up(held);
    adapter_narrow(self.shard->adapter, was_widened);
}

static void send_message(struct cm *cm, const struct cm_route *route, const struct wire_cm *message)
{
    uint8_t mad[WIRE_MAD_SIZE];
    int member = ring_of(route);

    (void)cm;
    log_message("sends", message);
    /* ACKs go first, so that the peer's sends complete before it learns of the disconnection. */
    if (message->kind == WIRE_CM_DREQ || message->kind == WIRE_CM_DREP)
        send_all_acks();
    wire_cm_encode(message, mad);
    if (!send_mad(member, route->path, mad, sizeof(mad)))
        self.has_absent = self.is_absent[member] = true;
}

/* An unread message is no timeout, so a breakpoint in one process does not fail the other. */
static bool is_in_transit(struct cm *cm, const struct cm_route *route)
{
    int member = ring_of(route);
    struct shm_peer *peer = member == NETWORK ? NULL : self.shard->shm.peer_of_member[member];

    (void)cm;
    if (!peer)
        return member != NETWORK && shm_is_congested(&self.shard->shm);
    return !shm_has_taken_all(peer);
}

/* Whether we have yet to act on the death of an earlier process with this member number. */
static bool awaits_burial(int member)
{
    const struct shm_peer *peer = self.shard->shm.peer_of_member[member];

    return self.is_absent[member] || self.is_absent[member + BY_NETWORK] ||
           (peer && shm_peer_has_died(peer));
}

/* `gid` is the port's on InfiniBand, at which an AF_IB id may be; otherwise NULL. */
static int find_holder(const struct shard *shard, const struct wire_cm *request, unsigned node,
                       const struct wire_gid *gid)
{
    struct wire_cm_ip ip;
    int member = wire_cm_ip_decode(&ip, request->private_data) == 0
                     ? cm_port_holder(shard, node, request->service, &ip.destination)
                     : -ENOENT;

    return member < 0 && gid ? cm_port_holder(shard, node, request->service, gid) : member;
}

static bool is_for_us(const struct wire_cm *request, unsigned node, const struct wire_gid *gid)
{
    struct wire_cm_ip ip;

    return node == self.shard->adapter->fabric.residence.node &&
           ((wire_cm_ip_decode(&ip, request->private_data) == 0 &&
             cm_port_find(request->service, &ip.destination)) ||
            (gid && cm_port_find(request->service, gid)));
}

/*
 * A request for a node goes to whoever has the port. If nobody does, it waits for one retry, as
 * the manager does after a refusal. Then it comes to us, and we reject it.
 */
static bool aim(struct cm_connection *connection, const struct wire_cm *request)
{
    struct cm_route *route = &connection->route;
    const struct wire_gid *gid =
        route->path.protocol == WIRE_INFINIBAND ? &route->path.remote : NULL;
    uint64_t node = route->peer - UNDECIDED;

    if (node >= FABRIC_MAX_NODES)
        return true;

    int member = find_holder(self.shard, request, node, gid);

    if (member < 0) {
        if (connection->retries == 0 && !is_for_us(request, node, gid))
            return false;
        member = self.shard->member.number;
    }
    if (awaits_burial(member))
        return false;
    route->peer =
        route_is_by_network(self.shard, &route->path) ? watched_by_network(member) : member;
    return true;
}

/* Most processes never need the manager's tables. */
static struct cm *started_manager(void)
{
    static const struct cm_owner owner = {
        .send = send_message,
        .request = cm_id_take_request,
        .event = cm_id_take_event,
        .random = draw,
        .is_in_transit = is_in_transit,
        .aim = aim,
    };

    if (!self.has_manager) {
        manager.owner = &owner;
        manager.id_base = self.shard->home_block << ID_RANDOM_BITS;
        manager.id_mask = (1U << ID_RANDOM_BITS) - 1;
        cm_init(&manager);
        self.has_manager = true;
    }
    return &manager;
}

static void bury_absent(void)
{
    for (size_t peer = 0; self.has_absent && peer < ARRAY_SIZE(self.is_absent); peer++) {
        if (self.is_absent[peer])
            cm_peer_died(&manager, peer);
        self.is_absent[peer] = false;
    }
    self.has_absent = false;
}

void cm_service_settle(void)
{
    bury_absent();
    if (self.has_manager && !list_is_empty(&manager.starting))
        shard_deadline_changed(self.shard);
}

/* Who sent a message that came from the network. */
static int peer_behind(const struct wire_cm *message, const struct wire_path *path)
{
    if (!wire_cm_is_request(message) || !device_with_gid(&path->remote))
        return NETWORK;

    int member = shm_block_owner(&self.shard->shm, message->sender_id >> ID_RANDOM_BITS);

    return member < 0 || awaits_burial(member) ? NETWORK : watched_by_network(member);
}

/* A LID that nobody has leads to our own node, and the subnet then drops what is sent. */
static uint64_t peer_of(const struct cm_id *id)
{
    const struct port *port = &id->device->port;
    int card = route_card_on(self.shard, &id->path);

    if (card >= 0 && (port->subnet || id->remote_node < 0))
        return card;
    if (!port->subnet)
        return id->remote_node < 0 ? NETWORK : UNDECIDED + id->remote_node;

    int number = subnet_port_with_lid(port->subnet, id->path.remote_lid);

    return UNDECIDED + port->subnet->links[number > 0 ? number : port->switch_port].node;
}

int cm_service_connect(struct cm_id *id, const struct cm_request *request)
{
    struct cm_route route = {.path = id->path, .guid = id->device->guid, .peer = peer_of(id)};

    return cm_connect(started_manager(), &route, request, &id->connection);
}

static int find_receiver(struct shard *shard, const struct wire_cm *message, unsigned node,
                         const struct wire_gid *gid)
{
    return wire_cm_is_request(message)
               ? find_holder(shard, message, node, gid)
               : shm_block_owner(&shard->shm, message->receiver_id >> ID_RANDOM_BITS);
}

int cm_receiver_of(struct shard *shard, const struct wire_cm *message)
{
    return find_receiver(shard, message, shard->adapter->fabric.residence.node, NULL);
}

int cm_receiver_on_subnet(struct shard *shard, const struct wire_cm *message,
                          const struct subnet_link *link)
{
    struct wire_gid gid = subnet_gid(&link->adapter, 0);

    return find_receiver(shard, message, link->node, &gid);
}

/* Returns whether a message from the network was for another member, which now has it. */
static bool pass_on(const struct wire_cm *message, const uint8_t *mad, const struct wire_path *path)
{
    int member = cm_receiver_of(self.shard, message);

    if (member < 0 || !member_is_on_network(self.shard, member))
        return false;

    uint8_t forwarded[FORWARDED_SIZE] = {0};

    memcpy(forwarded, mad, WIRE_MAD_SIZE);
    return send_mad(member, wire_path_reverse(path), forwarded, sizeof(forwarded));
}

/* Makes the path on which a message came fit for the answer, and for a QP. */
static void complete_path(const struct device *device, const struct wire_cm *message,
                          struct wire_path *path)
{
    path->port = device->port.index;
    if (path->protocol != WIRE_INFINIBAND) {
        path->gid_index = cm_gid_index_for(device, &path->local);
        path->hop_limit = IP_ROUTE_HOP_LIMIT;
        return;
    }

    int gid_index = port_find_gid(&device->port, &message->receiver_gid, WIRE_INFINIBAND);

    /* A request that nobody takes comes back to its sender, who rejects it in the port's name. */
    if (gid_index >= 0 || !cm_device_at(path))
        path->local = message->receiver_gid;
    else
        path->local = port_gid(&device->port, 0).gid;
    path->gid_index = MAX(gid_index, 0);
}

static void receive(struct mad_agent *agent, const uint8_t *mad, size_t size,
                    const struct wire_path *path)
{
    int member = path->member - 1;
    bool is_forwarded = member != NETWORK && size == FORWARDED_SIZE;
    const struct device *device = cm_device_at(path);
    struct wire_cm message;

    (void)agent;
    /* The member may have seen a new address of the host before we did. */
    if (!device && member != NETWORK) {
        interface_follow(self.shard->adapter);
        device = cm_device_at(path);
    }
    /* A member with more devices than we have may name one that we lack. */
    if (!device && member != NETWORK)
        device = cm_default_device();
    if (!device || wire_cm_decode(&message, mad, is_forwarded ? WIRE_MAD_SIZE : size) < 0) {
        self.shard->hca.counters[device ? device->port.index : 0].port_rcv_errors++;
        return;
    }
    if (member == NETWORK && pass_on(&message, mad, path))
        return;

    int peer = is_forwarded || member == NETWORK ? peer_behind(&message, path) : member;
    struct cm_route route = {*path, device->guid, peer};

    complete_path(device, &message, &route.path);
    log_message("receives", &message);
    if (message.kind == WIRE_CM_DREQ || message.kind == WIRE_CM_DREP)
        catch_up_other_shards();
    cm_receive(started_manager(), &route, &message);
    cm_service_settle();
}

void cm_service_tell_ids(unsigned device, enum cm_notice_type type)
{
    if (!self.shard || self.shard->is_inherited)
        return;
    *(type == CM_DEVICE_REMOVAL ? &self.removed : &self.readdressed) |= 1U << device;
    shard_deadline_changed(self.shard);
}

static void tell_ids(unsigned *devices, enum cm_notice_type type)
{
    for (; *devices; *devices &= *devices - 1)
        cm_ids_tell(__builtin_ctz(*devices), type);
}

static uint64_t advance(struct shard_service *service, uint64_t now)
{
    (void)service;
    tell_ids(&self.readdressed, CM_ADDRESS_CHANGE);
    tell_ids(&self.removed, CM_DEVICE_REMOVAL);
    if (!self.has_manager)
        return TIME_NEVER;
    cm_advance(&manager, now);
    bury_absent();
    return cm_advance(&manager, now);
}

static void member_left(struct shard_service *service, int member)
{
    (void)service;
    if (!self.has_manager)
        return;
    cm_peer_died(&manager, member);
    /* Its last messages by the network may still be in our socket, and should be taken first. */
    self.has_absent = self.is_absent[member + BY_NETWORK] = true;
    shard_deadline_changed(self.shard);
}

/* Members of the fabric notice our exit by themselves; other hosts must be told. */
static void exiting(struct shard_service *service)
{
    (void)service;
    if (self.has_manager)
        cm_part_from(&manager, (uint64_t)NETWORK);
}

void cm_service_attach(struct shard *shard)
{
    if (self.shard == shard)
        return;
    cm_ids_after_fork();
    if (self.has_manager)
        cm_destroy(&manager);
    memset(&self, 0, sizeof(self));
    self.shard = shard;
    self.service =
        (struct shard_service){.advance = advance, .member_left = member_left, .exiting = exiting};
    shard_add_service(shard, &self.service);
    self.agent = (struct mad_agent){.management_class = WIRE_CM_CLASS, .receive = receive};
    gsi_add_agent(&shard->adapter->gsi, &self.agent);
    cm_subnet_attach(shard);
}
