/*
 * Calls on two umad files, and raw packets as a guest could send them. They reach the agents for
 * the subnet, performance and administration, and each other's RMPP.
 */
#include "fuzz.h"
#include "lone_adapter.h"

#include "adapter/management/users.h"
#include "wire/packet.h"

#include <fcntl.h>
#include <rdma/ib_user_mad.h>
#include <stdlib.h>
#include <unistd.h>

enum { STEP_IOCTL, STEP_WRITE, STEP_READ, STEP_PACKET, STEP_TIME, STEP_KINDS };
enum { ENABLE_PKEY, REGISTER, REGISTER2, UNREGISTER };
enum { FILES = 2, SWITCH_LID = 1, FIRST_LID = 2, SECOND_LID = 3, VENDOR_CLASS = 0x30, OUI = 1 };
enum { HEADER_SIZE = sizeof(struct ib_user_mad_hdr), MAX_TURNS = 1000 };

const unsigned target_kinds = STEP_KINDS;

static struct shard *shard;
static struct mad_file files[FILES];

/* What the last call gave. */
static ssize_t result;
static uint8_t last_read[HEADER_SIZE + WIRE_MAD_SIZE];

static struct subnet *subnet(void)
{
    return shard->adapter->fabric.residence.subnet;
}

/* Its argument has just the size that the request names. */
static void control(struct mad_file *file, struct input *input)
{
    static const struct {
        unsigned request, size;
    } calls[] = {
        [ENABLE_PKEY] = {IB_USER_MAD_ENABLE_PKEY, 1},
        [REGISTER] = {IB_USER_MAD_REGISTER_AGENT, sizeof(struct ib_user_mad_reg_req)},
        [REGISTER2] = {IB_USER_MAD_REGISTER_AGENT2, sizeof(struct ib_user_mad_reg_req2)},
        [UNREGISTER] = {IB_USER_MAD_UNREGISTER_AGENT, sizeof(uint32_t)},
        {0, 1},
    };
    unsigned call = take(input, 1) % ARRAY_SIZE(calls);
    uint8_t *argument = take_block(input, calls[call].size);

    result = umad_abi.ioctl(file, calls[call].request, argument);
    REQUIRE(result <= 0);
    free(argument);
}

static void write_to(struct mad_file *file, struct input *input)
{
    size_t size = take(input, 2) % (4 * MAX_STEP_SIZE) + 1;
    uint8_t *bytes = take_block(input, size);

    result = umad_abi.write(file, bytes, size);
    REQUIRE(result == (ssize_t)size || (result < 0 && result != -EAGAIN));
    free(bytes);
}

static void read_from(struct mad_file *file, struct input *input)
{
    size_t room = take(input, 2) + 1;
    uint8_t *bytes = take_block(input, room);

    result = umad_abi.read(file, bytes, room);
    REQUIRE(result <= (ssize_t)room);
    if (result > 0)
        memcpy(last_read, bytes, MIN((size_t)result, sizeof(last_read)));
    free(bytes);
}

static void send_packet(const struct port *port, struct input *input)
{
    struct wire_packet packet = {.opcode = WIRE_UD | WIRE_SEND_ONLY, .qkey = WIRE_GSI_QKEY};
    struct wire_path path = {0};

    port_start_path(port, 0, &path);
    path.remote_lid = take(input, 2);
    packet.pkey = take(input, 2);
    packet.dest_qpn = take(input, 1);
    packet.source_qpn = take(input, 1);
    packet.length = take(input, 2) % WIRE_MAX_MTU + 1;

    struct iovec piece = {take_block(input, packet.length), packet.length};

    management_send(shard, &path, &packet, &piece, 1);
    free(piece.iov_base);
}

/* No exchange may go on for ever while the clock stands still. */
static void settle(void)
{
    for (int turns = 0; lone_adapter_settle() <= fuzz_clock || shard_receive(shard) ||
                        shard->adapter->management->answer_count;
         turns++)
        REQUIRE(turns < MAX_TURNS);
}

void target_prepare(void)
{
    shard = lone_adapter_start("infiniband");
    mad_users_attach(shard);
}

void target_start(void)
{
    fuzz_clock = SECOND;
    subnet_start(subnet(), false);
    subnet_manage(subnet());
    for (int i = 0; i < FILES; i++)
        REQUIRE(mad_file_init(&files[i], shard->adapter->config.ports[i], O_NONBLOCK) == 0);
}

void target_step(unsigned kind, struct input *input)
{
    unsigned first = take(input, 1);
    struct mad_file *file = &files[first % FILES];

    if (kind == STEP_IOCTL)
        control(file, input);
    else if (kind == STEP_WRITE)
        write_to(file, input);
    else if (kind == STEP_READ)
        read_from(file, input);
    else if (kind == STEP_PACKET)
        send_packet(file->port, input);
    else
        fuzz_clock += 1ULL << first % 40;
    settle();
    REQUIRE(!shard->adapter->fabric.residence.table->locked_at);
}

void target_finish(void)
{
    for (int i = 0; i < FILES; i++) {
        mad_file_destroy(&files[i]);
        close(files[i].queue.fd);
    }
    mad_exchange_end(&shard->adapter->management->administrator);
    settle();
}

/* The seeds. */

static void register_agent(unsigned file, uint8_t management_class, uint64_t methods)
{
    struct ib_user_mad_reg_req2 request = {
        .qpn = !wire_class_is_subnet(management_class),
        .mgmt_class = management_class,
        .mgmt_class_version = 1,
        .method_mask = {methods},
        .oui = OUI,
        .rmpp_version = wire_rmpp_data_at(management_class) > 0,
    };

    put(file, 1);
    put(REGISTER2, 1);
    put_without_last_zeroes(&request, sizeof(request));
    play(STEP_IOCTL);
    EXPECT(result == 0);
}

static uint8_t *request(uint8_t management_class, uint8_t method, uint16_t attribute,
                        uint32_t modifier)
{
    static uint8_t mad[WIRE_MAD_SIZE];
    static uint32_t count;
    struct wire_mad_header header = {
        .base_version = WIRE_MAD_BASE_VERSION,
        .management_class = management_class,
        .class_version = management_class == WIRE_SA_CLASS ? WIRE_SA_VERSION : 1,
        .method = method,
        .transaction = ++count,
        .attribute = attribute,
        .modifier = modifier,
    };

    memset(mad, 0, sizeof(mad));
    wire_mad_header_encode(&header, mad);
    return mad;
}

static void post(uint16_t lid, const uint8_t *mad, size_t size)
{
    struct ib_user_mad_hdr header = {
        .timeout_ms = 100,
        .retries = 1,
        .qpn = htobe32(!wire_class_is_subnet(wire_mad_header_decode(mad).management_class)),
        .lid = htobe16(lid),
    };

    put(0, 1);
    put(HEADER_SIZE + size - 1, 2);
    put_bytes(&header, sizeof(header));
    put_without_last_zeroes(mad, WIRE_MAD_SIZE);
    play(STEP_WRITE);
    EXPECT(result > 0);
}

/* Returns the answer's data, as far as it is an SMP's. */
static const uint8_t *ask(uint16_t lid, const uint8_t *mad)
{
    post(lid, mad, WIRE_MAD_SIZE);
    PLAY(STEP_READ, 0, 0xff, 0xff);

    struct wire_mad_header header = wire_mad_header_decode(last_read + HEADER_SIZE);

    EXPECT(result > 0 && wire_mad_is_response(&header) && !(header.status & ~WIRE_SMP_RETURNING));
    return last_read + HEADER_SIZE + WIRE_SMP_DATA_AT;
}

static void subnet_attributes(void)
{
    static const uint16_t writable[] = {
        WIRE_SMP_SWITCH,   WIRE_SMP_GUIDS,  WIRE_SMP_PORT,
        WIRE_SMP_PKEYS,    WIRE_SMP_ROUTES, WIRE_SMP_MULTICAST_ROUTES,
        WIRE_SMP_LANE_MAP,
    };

    register_agent(0, WIRE_SUBNET_CLASS, 0);
    ask(SWITCH_LID, request(WIRE_SUBNET_CLASS, WIRE_MAD_GET, WIRE_SMP_MANAGER, 0));
    for (size_t i = 0; i <= ARRAY_SIZE(writable); i++) {
        uint16_t lid = i < ARRAY_SIZE(writable) ? SWITCH_LID : SECOND_LID;
        uint16_t attribute = lid == SWITCH_LID ? writable[i] : WIRE_SMP_PORT;
        const uint8_t *data = ask(lid, request(WIRE_SUBNET_CLASS, WIRE_MAD_GET, attribute, 0));
        uint8_t *set = request(WIRE_SUBNET_CLASS, WIRE_MAD_SET, attribute, 0);

        memcpy(set + WIRE_SMP_DATA_AT, data, WIRE_SMP_DATA_SIZE);
        if (lid == SECOND_LID)
            set[WIRE_SMP_DATA_AT + 33] = 0; /* so that its link stays up */
        ask(lid, set);
    }
}

static void directed_routes(void)
{
    struct wire_directed_route route = {.hops = 2,
                                        .source_lid = WIRE_PERMISSIVE_LID,
                                        .target_lid = WIRE_PERMISSIVE_LID,
                                        .out = {0, 1, 2}};
    uint8_t *mad = request(WIRE_DIRECTED_CLASS, WIRE_MAD_GET, WIRE_SMP_NODE, 0);

    register_agent(0, WIRE_DIRECTED_CLASS, 0);
    register_agent(1, WIRE_DIRECTED_CLASS, 1 << WIRE_MAD_GET);
    wire_directed_route_encode(&route, mad);
    ask(WIRE_PERMISSIVE_LID, mad);

    /* The second file's agent gets this one. */
    mad = request(WIRE_DIRECTED_CLASS, WIRE_MAD_GET, WIRE_SMP_MANAGER, 0);
    route = (struct wire_directed_route){
        .hops = 1, .source_lid = FIRST_LID, .target_lid = WIRE_PERMISSIVE_LID, .out = {0, 2}};
    wire_directed_route_encode(&route, mad);
    put(0, 1);
    put(SWITCH_LID, 2);
    put(WIRE_DEFAULT_PKEY, 2);
    put(0, 2);
    put(WIRE_MAD_SIZE - 1, 2);
    put_without_last_zeroes(mad, WIRE_MAD_SIZE);
    play(STEP_PACKET);
    PLAY(STEP_READ, 1, 0xff, 0xff);
    EXPECT(result == sizeof(last_read));
}

static void counters(void)
{
    enum { COUNTERS = 0x12, WIDE_COUNTERS = 0x1d };

    register_agent(0, WIRE_PERFORMANCE_CLASS, 0);
    ask(SWITCH_LID, request(WIRE_PERFORMANCE_CLASS, WIRE_MAD_GET, WIRE_CLASS_PORT_INFO, 0));
    ask(SECOND_LID, request(WIRE_PERFORMANCE_CLASS, WIRE_MAD_SET, COUNTERS, 0));
    ask(SWITCH_LID, request(WIRE_PERFORMANCE_CLASS, WIRE_MAD_GET, WIDE_COUNTERS, 0));
}

static void records(void)
{
    static const uint16_t attributes[] = {
        WIRE_SA_NODE,    WIRE_SA_PORT, WIRE_SA_LANE_MAP, WIRE_SA_SWITCH, WIRE_SA_ROUTES,
        WIRE_SA_MANAGER, WIRE_SA_LINK, WIRE_SA_GUIDS,    WIRE_SA_PKEYS,  WIRE_SA_PATH};

    register_agent(0, WIRE_SA_CLASS, 0);
    for (size_t i = 0; i < ARRAY_SIZE(attributes); i++)
        ask(SWITCH_LID, request(WIRE_SA_CLASS, WIRE_MAD_GET_TABLE, attributes[i], 0));
}

static void groups(void)
{
    static const uint8_t methods[] = {WIRE_MAD_SET, WIRE_MAD_GET_TABLE, WIRE_MAD_DELETE};
    struct wire_member_record record = {.mgid = {{0xff, 0x12, 1}},
                                        .port_gid = port_gid(files[0].port, 0).gid,
                                        .pkey = WIRE_DEFAULT_PKEY,
                                        .rate = WIRE_RATE_10_GBPS,
                                        .lifetime = 1,
                                        .join_state = WIRE_JOIN_FULL};

    register_agent(0, WIRE_SA_CLASS, 0);
    for (size_t i = 0; i < ARRAY_SIZE(methods); i++) {
        uint8_t *mad = request(WIRE_SA_CLASS, methods[i], WIRE_SA_MEMBER, 0);

        store_be64(mad + WIRE_SA_COMPONENTS_AT, (1 << WIRE_MEMBER_PROXY) - 1);
        wire_member_record_encode(&record, mad + WIRE_SA_DATA_AT);
        ask(SWITCH_LID, mad);
    }
}

static void long_message(void)
{
    enum { SIZE = 1000, VENDOR_AT = 37 };
    uint8_t *mad = request(VENDOR_CLASS, WIRE_MAD_GET, 0, 0);

    register_agent(0, VENDOR_CLASS, 0);
    register_agent(1, VENDOR_CLASS, 1 << WIRE_MAD_GET);
    wire_rmpp_encode(&(struct wire_rmpp){.flags = WIRE_RMPP_ACTIVE}, mad);
    store_be24(mad + VENDOR_AT, OUI);
    post(SECOND_LID, mad, SIZE);
    PLAY(STEP_READ, 1, 2, 0);
    EXPECT(result == -ENOSPC);
    PLAY(STEP_READ, 1, 0xff, 0xff);
    EXPECT(result == HEADER_SIZE + SIZE);

    /* A first segment whose others never come. */
    wire_rmpp_encode(&(struct wire_rmpp){.version = WIRE_RMPP_VERSION,
                                         .type = WIRE_RMPP_DATA,
                                         .flags = WIRE_RMPP_ACTIVE | WIRE_RMPP_FIRST,
                                         .segment = 1},
                     mad);
    put(0, 1);
    put(SECOND_LID, 2);
    put(WIRE_DEFAULT_PKEY, 2);
    put(WIRE_GSI_QPN << 8 | WIRE_GSI_QPN, 2);
    put(WIRE_MAD_SIZE - 1, 2);
    put_without_last_zeroes(mad, WIRE_MAD_SIZE);
    play(STEP_PACKET);
    PLAY(STEP_TIME, 36);
    PLAY(STEP_TIME, 36);
    PLAY(STEP_READ, 0, 0xff, 0xff);
    EXPECT(result == HEADER_SIZE + WIRE_MAD_HEADER_SIZE);
}

static void old_calls(void)
{
    PLAY(STEP_IOCTL, 0, ENABLE_PKEY);
    PLAY(STEP_IOCTL, 0, REGISTER);
    EXPECT(result == 0);
    PLAY(STEP_IOCTL, 0, UNREGISTER);
    EXPECT(result == 0);
}

void target_make_seeds(void)
{
    seed("subnet_attributes", subnet_attributes);
    seed("directed_routes", directed_routes);
    seed("counters", counters);
    seed("records", records);
    seed("groups", groups);
    seed("long_message", long_message);
    seed("old_calls", old_calls);
}
