/* Commands to the rdma_cm device, and forged datagrams to its ids. */
#include "fuzz.h"
#include "lone_adapter.h"

#include "adapter/adapter.h"
#include "adapter/cm/service.h"
#include "base/settings.h"
#include "verbs/rdma_cm_commands.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { STEP_COMMAND, STEP_DATAGRAM, STEP_TIME, STEP_KINDS };

/* In a command's step. */
enum { ON_SECOND_CHANNEL = 1, WITH_NULL = 2, WITH_ITS_SIZE = 4 };
enum { CHANNELS = 2, PORT = 7471, HEADER_SIZE = sizeof(struct rdma_ucm_cmd_hdr) };

const unsigned target_kinds = STEP_KINDS;

#define AT(type, field) (HEADER_SIZE + offsetof(struct rdma_ucm_##type, field))
#define CMD(name)       RDMA_USER_CM_CMD_##name

/* Where a command has its handle, and its pointer. A wild pointer is the program's own fault. */
static const struct places {
    uint16_t handle, pointer;
} places[] = {
    [CMD(CREATE_ID)] = {0, AT(create_id, response)},
    [CMD(DESTROY_ID)] = {AT(destroy_id, id), AT(destroy_id, response)},
    [CMD(BIND_IP)] = {AT(bind_ip, id), 0},
    [CMD(RESOLVE_IP)] = {AT(resolve_ip, id), 0},
    [CMD(RESOLVE_ROUTE)] = {AT(resolve_route, id), 0},
    [CMD(QUERY_ROUTE)] = {AT(query, id), AT(query, response)},
    [CMD(CONNECT)] = {AT(connect, id), 0},
    [CMD(LISTEN)] = {AT(listen, id), 0},
    [CMD(ACCEPT)] = {AT(accept, id), 0},
    [CMD(REJECT)] = {AT(reject, id), 0},
    [CMD(DISCONNECT)] = {AT(disconnect, id), 0},
    [CMD(INIT_QP_ATTR)] = {AT(init_qp_attr, id), AT(init_qp_attr, response)},
    [CMD(GET_EVENT)] = {0, AT(get_event, response)},
    [CMD(SET_OPTION)] = {AT(set_option, id), AT(set_option, optval)},
    [CMD(NOTIFY)] = {AT(notify, id), 0},
    [CMD(JOIN_IP_MCAST)] = {AT(join_ip_mcast, id), AT(join_ip_mcast, response)},
    [CMD(LEAVE_MCAST)] = {AT(destroy_id, id), AT(destroy_id, response)},
    [CMD(MIGRATE_ID)] = {AT(migrate_id, id), AT(migrate_id, response)},
    [CMD(QUERY)] = {AT(query, id), AT(query, response)},
    [CMD(BIND)] = {AT(bind, id), 0},
    [CMD(RESOLVE_ADDR)] = {AT(resolve_addr, id), 0},
    [CMD(JOIN_MCAST)] = {AT(join_mcast, id), AT(join_mcast, response)},
    [RDMA_CM_RESOLVE_SERVICE] = {HEADER_SIZE, 0},
    [RDMA_CM_WRITE_EVENT] = {HEADER_SIZE, 0},
};

/* Handles depend on earlier runs, so a step names the first that it was given 0, and so on. */
struct names {
    unsigned count;
    uint32_t handles[MAX_STEPS];
};

static struct {
    struct names ids, groups;
    int error, expected_error;
    uint32_t event;
} run;

static struct shard *shard;
static struct cm_channel channels[CHANNELS];

static uint32_t handle_of(const struct names *names, uint32_t name)
{
    return name < names->count ? names->handles[name] : name | 1U << 20;
}

static uint32_t word_at(const uint8_t *bytes)
{
    uint32_t word;

    memcpy(&word, bytes, sizeof(word));
    return word;
}

/* Returns the next deadline. */
static uint64_t settle(void)
{
    cm_service_settle();
    return lone_adapter_settle();
}

static void learn(uint32_t command, const uint8_t *response)
{
    struct rdma_ucm_event_resp event;

    if (command == CMD(CREATE_ID)) {
        run.ids.handles[run.ids.count++] = word_at(response);
    } else if (command == CMD(JOIN_IP_MCAST) || command == CMD(JOIN_MCAST)) {
        run.groups.handles[run.groups.count++] = word_at(response);
    } else if (command == CMD(GET_EVENT)) {
        memcpy(&event, response, offsetof(struct rdma_ucm_event_resp, reserved));
        run.event = event.event;
        REQUIRE(event.event == CM_GROUP_JOINED ? !!cm_group_find(event.id)
                                               : !!cm_id_find(event.id));
        if (event.event == CM_CONNECT_REQUEST)
            run.ids.handles[run.ids.count++] = event.id;
    }
}

/* A pointer leads to just as many bytes as the command says, filled with `fill`. */
static void execute(struct input *input)
{
    unsigned flags = take(input, 1), fill = take(input, 1);
    uint8_t whole[MAX_STEP_SIZE];
    size_t size = input->size;
    struct rdma_ucm_cmd_hdr header;

    take_bytes(input, whole, sizeof(whole));
    memcpy(&header, whole, sizeof(header));
    if (!(flags & WITH_ITS_SIZE))
        size = MIN(HEADER_SIZE + (size_t)header.in, sizeof(whole));

    struct places at = header.cmd < ARRAY_SIZE(places) ? places[header.cmd] : (struct places){0};
    size_t room = header.cmd == CMD(SET_OPTION) ? word_at(whole + AT(set_option, optlen)) % PATH_MAX
                                                : header.out;
    uint8_t *buffer = memset(take_block(input, room), fill, room);
    uint64_t pointer = flags & WITH_NULL ? 0 : (uintptr_t)buffer;
    uint32_t handle = handle_of(header.cmd == CMD(LEAVE_MCAST) ? &run.groups : &run.ids,
                                word_at(whole + at.handle));

    if (at.handle)
        memcpy(whole + at.handle, &handle, sizeof(handle));
    if (at.pointer)
        memcpy(whole + at.pointer, &pointer, sizeof(pointer));
    if (header.cmd == CMD(MIGRATE_ID))
        memcpy(whole + AT(migrate_id, fd), &channels[fill % CHANNELS].queue.fd, sizeof(int));

    uint8_t *bytes = take_block(&(struct input){whole, size}, size);

    run.error = rdma_cm_execute(&channels[flags & ON_SECOND_CHANNEL], bytes, size);
    REQUIRE(run.error <= 0 && (run.error != -EAGAIN || header.cmd == CMD(GET_EVENT)));
    if (!run.error)
        learn(header.cmd, buffer);
    free(bytes);
    free(buffer);
}

static struct wire_path path_from(bool is_stranger)
{
    struct cm_address loopback = {.ip = wire_gid_from_ipv4((uint8_t[]){127, 0, 0, 1})};
    struct wire_path path;

    REQUIRE(cm_start_path(cm_default_device(), &loopback, &path) == 0);
    if (is_stranger)
        path.remote = wire_gid_from_ipv4((uint8_t[]){192, 0, 2, 99});
    return path;
}

/* It is handed in as if from the network, so its answers go nowhere. Ids and GIDs are filled in. */
static void forge_datagram(struct input *input)
{
    const struct cm_id *id = cm_id_find(handle_of(&run.ids, take(input, 1)));
    struct wire_path path = path_from(take(input, 1) & 1);
    uint8_t mad[WIRE_MAD_SIZE];
    struct wire_cm message;

    take_bytes(input, mad, sizeof(mad));
    if (wire_cm_decode(&message, mad, sizeof(mad)) == 0) {
        message.sender_gid = path.remote;
        message.receiver_gid = path.local;
        if (id && id->connection) {
            message.receiver_id = id->connection->id;
            message.sender_id = id->connection->peer_id;
            message.transaction ^= id->connection->transaction;
        }
        wire_cm_encode(&message, mad);
    }
    gsi_receive(&shard->adapter->gsi,
                &(struct wire_packet){.opcode = WIRE_UD | WIRE_SEND_ONLY,
                                      .pkey = WIRE_DEFAULT_PKEY,
                                      .dest_qpn = WIRE_GSI_QPN,
                                      .qkey = WIRE_GSI_QKEY,
                                      .payload = mad,
                                      .length = sizeof(mad)},
                &path);
}

void target_prepare(void)
{
    shard = lone_adapter_start("roce");
    cm_service_attach(shard);
    for (int i = 0; i < CHANNELS; i++)
        REQUIRE(cm_channel_init(&channels[i], O_NONBLOCK) == 0);
}

void target_start(void)
{
    memset(&run, 0, sizeof(run));
    fuzz_clock = SECOND;
}

void target_step(unsigned kind, struct input *input)
{
    if (kind == STEP_COMMAND)
        execute(input);
    else if (kind == STEP_DATAGRAM)
        forge_datagram(input);
    else
        fuzz_clock += 1ULL << take(input, 1) % 40;
    settle();

    /* A channel is readable exactly while it has an event. */
    for (int i = 0; i < CHANNELS; i++)
        REQUIRE((event_socket_wait(channels[i].queue.fd) == 0) ==
                !list_is_empty(&channels[i].queue.events));
}

/* Closing the channels leaves no event, id, group or timer behind. */
void target_finish(void)
{
    for (int i = 0; i < CHANNELS; i++) {
        list_for_each (node, &channels[i].ids)
            cm_id_destroy(container_of(node, struct cm_id, channel_node));
        REQUIRE(list_is_empty(&channels[i].queue.events));
    }
    for (int round = 0; settle() != TIME_NEVER; round++) {
        REQUIRE(round < 100);
        fuzz_clock += 1ULL << 45;
    }
    for (uint32_t handle = 0; handle < 2 * MAX_STEPS; handle++)
        REQUIRE(!cm_id_find(handle) && !cm_group_find(handle));
}

static void play_command(unsigned flags, uint32_t command, const void *in, size_t size)
{
    struct rdma_ucm_cmd_hdr header = {command, size, sizeof(struct rdma_ucm_event_resp)};

    put(flags, 1);
    put(CHANNELS, 1); /* true as an option's value, and the first channel */
    put_bytes(&header, sizeof(header));
    put_without_last_zeroes(in, size);
    play(STEP_COMMAND);
    EXPECT(run.error == run.expected_error);
}

#define COMMAND_WITH(flags, name, type, ...)                                                       \
    play_command(flags, CMD(name), &(struct rdma_ucm_##type){__VA_ARGS__},                         \
                 sizeof(struct rdma_ucm_##type))
#define COMMAND(...) COMMAND_WITH(0, __VA_ARGS__)

static struct sockaddr_in6 address(const char *text, uint16_t port)
{
    struct cm_address made = {.port = port, .family = strchr(text, ':') ? AF_INET6 : AF_INET};
    struct sockaddr_in6 socket;

    REQUIRE(inet_pton(made.family, text, &made.ip) == 1);
    if (made.family == AF_INET)
        made.ip = wire_gid_from_ipv4(&made.ip);
    cm_address_to_socket(&made, &socket);
    return socket;
}

static void await(enum cm_notice_type type)
{
    COMMAND(GET_EVENT, get_event, 0);
    EXPECT(run.event == type);
}

/* Id 0 listens, id 1 connects, and id 2 is the request. */
static void dial(enum cm_space space, const char *ip)
{
    COMMAND(CREATE_ID, create_id, .uid = 1, .ps = space, .qp_type = IBV_QPT_RC);
    COMMAND(BIND_IP, bind_ip, .addr = address(ip, PORT), .id = 0);
    COMMAND(LISTEN, listen, .id = 0, .backlog = 2);
    COMMAND(CREATE_ID, create_id, .uid = 2, .ps = space, .qp_type = IBV_QPT_RC);
    COMMAND(RESOLVE_IP, resolve_ip, .dst_addr = address(ip, PORT), .id = 1);
    await(CM_ADDRESS_RESOLVED);
    COMMAND(RESOLVE_ROUTE, resolve_route, .id = 1);
    await(CM_ROUTE_RESOLVED);
    COMMAND(CONNECT, connect, .conn_param = {.qp_num = 5, .private_data_len = 8, .valid = 1},
            .id = 1);
    await(CM_CONNECT_REQUEST);
}

static void connection(void)
{
    dial(CM_SPACE_TCP, "127.0.0.1");
    COMMAND(QUERY_ROUTE, query, .id = 2);
    COMMAND(INIT_QP_ATTR, init_qp_attr, .id = 2, .qp_state = IBV_QPS_RTR);
    COMMAND(ACCEPT, accept, .uid = 3, .conn_param = {.qp_num = 6, .valid = 1}, .id = 2);
    await(CM_CONNECT_RESPONSE);
    COMMAND(NOTIFY, notify, .id = 2, .event = IBV_EVENT_COMM_EST);
    COMMAND(ACCEPT, accept, .id = 1);
    await(CM_CONNECTED);
    COMMAND(DISCONNECT, disconnect, .id = 1);
    COMMAND_WITH(ON_SECOND_CHANNEL, MIGRATE_ID, migrate_id, .id = 2);
    COMMAND(DESTROY_ID, destroy_id, .id = 0);
    PLAY(STEP_TIME, 33);
}

static void rejection(void)
{
    dial(CM_SPACE_IB, "::");
    COMMAND(REJECT, reject, .id = 2, .private_data_len = 8);
    await(CM_REJECTED);
}

static void lookup(void)
{
    dial(CM_SPACE_UDP, "0.0.0.0");
    COMMAND(ACCEPT, accept, .uid = 3, .conn_param = {.qp_num = 6, .valid = 1}, .id = 2);
    await(CM_CONNECTED);
}

static void multicast(void)
{
    COMMAND(CREATE_ID, create_id, .uid = 1, .ps = CM_SPACE_UDP);
    COMMAND(SET_OPTION, set_option, .optname = RDMA_OPTION_ID_TOS, .optlen = 1);
    COMMAND(SET_OPTION, set_option, .optname = RDMA_OPTION_ID_REUSEADDR, .optlen = 4);
    COMMAND(BIND_IP, bind_ip, .addr = address("127.1.0.1", 0));
    COMMAND(SET_OPTION, set_option, .optname = RDMA_OPTION_ID_AFONLY, .optlen = 4);
    COMMAND(JOIN_IP_MCAST, join_ip_mcast, .uid = 2, .addr = address("239.0.0.9", 0));
    await(CM_GROUP_JOINED);
    COMMAND(LEAVE_MCAST, destroy_id, .id = 0);
}

static struct __kernel_sockaddr_storage wide(const char *text, uint16_t port)
{
    struct sockaddr_in6 narrow = address(text, port);
    struct __kernel_sockaddr_storage storage = {0};

    memcpy(&storage, &narrow, sizeof(narrow));
    return storage;
}

static void wide_commands(void)
{
    COMMAND(CREATE_ID, create_id, .uid = 1, .ps = CM_SPACE_UDP);
    COMMAND(BIND, bind, .addr = wide("127.0.0.1", PORT));
    COMMAND(RESOLVE_ADDR, resolve_addr, .dst_addr = wide("127.0.0.1", PORT));
    await(CM_ADDRESS_RESOLVED);
    COMMAND(QUERY, query, .option = RDMA_USER_CM_QUERY_GID);
    COMMAND(JOIN_MCAST, join_mcast, .uid = 2, .addr = wide("239.0.0.9", 0));
    COMMAND(CREATE_ID, create_id, .uid = 3, .ps = CM_SPACE_TCP);
    run.expected_error = -EINVAL;
    COMMAND(BIND, bind, .id = 1, .addr = wide("fe80::1", PORT));
}

static void written_events(void)
{
    uint32_t event[] = {0, 0, CM_FROM_PROGRAM, 5, 6, 7};

    COMMAND(CREATE_ID, create_id, .uid = 1, .ps = CM_SPACE_TCP);
    play_command(0, RDMA_CM_WRITE_EVENT, event, sizeof(event));
    play_command(0, RDMA_CM_WRITE_EVENT, event, sizeof(event));
    await(CM_FROM_PROGRAM);
    run.expected_error = -EINVAL;
    play_command(0, RDMA_CM_RESOLVE_SERVICE, event, sizeof(event));
}

/* Ids may share a port until one listens. */
static void rivals(void)
{
    static const char *const ips[] = {"127.0.0.1", "0.0.0.0", "::"};

    for (uint32_t id = 0; id < ARRAY_SIZE(ips); id++) {
        COMMAND(CREATE_ID, create_id, .uid = 1, .ps = CM_SPACE_TCP);
        COMMAND(SET_OPTION, set_option, .id = id, .optname = RDMA_OPTION_ID_REUSEADDR, .optlen = 4);
        COMMAND(BIND_IP, bind_ip, .addr = address(ips[id], PORT), .id = id);
    }
    COMMAND(SET_OPTION, set_option, .id = 2, .optname = RDMA_OPTION_ID_AFONLY, .optlen = 4);
    COMMAND(LISTEN, listen, .id = 2);
    run.expected_error = -EADDRNOTAVAIL;
    COMMAND(LISTEN, listen, .id = 0);
}

static void play_datagram(enum wire_cm_kind kind, uint8_t name)
{
    struct wire_path path = path_from(true);
    struct wire_cm message = {
        .kind = kind, .sender_id = 9, .service = wire_cm_service(CM_SPACE_TCP, PORT), .mtu = 3};
    uint8_t mad[WIRE_MAD_SIZE];

    wire_cm_ip_encode(&(struct wire_cm_ip){path.remote, path.local, 9}, message.private_data);
    wire_cm_encode(&message, mad);
    put(name, 1);
    put(true, 1);
    put_bytes(mad, sizeof(mad));
    play(STEP_DATAGRAM);
}

static void stranger(void)
{
    COMMAND(CREATE_ID, create_id, .uid = 1, .ps = CM_SPACE_TCP);
    COMMAND(BIND_IP, bind_ip, .addr = address("0.0.0.0", PORT));
    COMMAND(LISTEN, listen, .backlog = 1);
    play_datagram(WIRE_CM_REQ, 0);
    await(CM_CONNECT_REQUEST);
    COMMAND(ACCEPT, accept, .uid = 3, .conn_param = {.valid = 1}, .id = 1);
    play_datagram(WIRE_CM_RTU, 1);
    await(CM_CONNECTED);
    play_datagram(WIRE_CM_DREQ, 1);
    await(CM_DISCONNECTED);
}

void target_make_seeds(void)
{
    seed("connection", connection);
    seed("rejection", rejection);
    seed("lookup", lookup);
    seed("multicast", multicast);
    seed("wide_commands", wide_commands);
    seed("written_events", written_events);
    seed("rivals", rivals);
    seed("stranger", stranger);
}
