/* Datagrams into the connection manager, whose user connects, accepts and leaves meanwhile. */
#include "fuzz.h"

#include "mad/cm.h"

#include <errno.h>
#include <stdlib.h>

enum {
    STEP_DATAGRAM,
    STEP_CONNECT,
    STEP_ACCEPT,
    STEP_CONFIRM,
    STEP_REJECT,
    STEP_DATA,
    STEP_DISCONNECT,
    STEP_RELEASE,
    STEP_LOSE_PEER,
    STEP_TIME,
    STEP_POLICY,
    STEP_KINDS,
};

/* In a datagram's step. Ids are drawn by the manager, so a mutation would seldom guess one. */
enum { WITH_OUR_ID = 1, FROM_STRANGER = 2, WITH_ITS_SIZE = 4 };
enum { ENDS = 4, OUR_QPN = 0x41, THEIR_QPN = 0x77, THEIR_ID = 0x1234 };

const unsigned target_kinds = STEP_KINDS;

static const struct cm_route routes[] = {
    {{.local = {{0xfe, 0x80, [15] = 1}}, .remote = {{0xfe, 0x80, [15] = 2}}}, .guid = 1, .peer = 0},
    {{.local = {{0xfe, 0x80, [15] = 1}}, .remote = {{0xfe, 0x80, [15] = 3}}}, .guid = 1, .peer = 1},
};

struct end {
    struct cm_connection *connection;
    unsigned events; /* a bit for each that it has had */
};

static struct cm cm;

static struct {
    uint64_t now, draws;
    int verdict;
    bool is_in_transit;
    struct end ends[ENDS];
} run;

/* What is encoded comes back the same. */
static void send_message(struct cm *from, const struct cm_route *route,
                         const struct wire_cm *message)
{
    uint8_t mad[WIRE_MAD_SIZE], again[WIRE_MAD_SIZE];
    struct wire_cm decoded;

    (void)from;
    (void)route;
    wire_cm_encode(message, mad);
    REQUIRE(wire_cm_decode(&decoded, mad, sizeof(mad)) == 0 && wire_cm_name(decoded.kind));
    REQUIRE(decoded.kind == message->kind && decoded.transaction == message->transaction);
    wire_cm_encode(&decoded, again);
    REQUIRE(memcmp(mad, again, sizeof(mad)) == 0);
}

static struct end *free_end(void)
{
    for (struct end *end = run.ends; end < run.ends + ENDS; end++)
        if (!end->connection)
            return end;
    return NULL;
}

static void adopt(struct end *end, struct cm_connection *connection)
{
    *end = (struct end){connection, 0};
    connection->user = end;
}

static int take_request(struct cm_connection *connection, const struct wire_cm *message)
{
    struct end *end = free_end();
    struct wire_cm_ip ip;

    if (run.verdict || !end)
        return run.verdict ? run.verdict : WIRE_REJ_NO_RESOURCES;
    if (wire_cm_ip_decode(&ip, message->private_data) < 0)
        return WIRE_REJ_INVALID_SERVICE;
    adopt(end, connection);
    return 0;
}

/* No event comes twice, and only the end of the wait follows one that ends a connection. */
static void take_event(struct cm_connection *connection, enum cm_event event,
                       const struct wire_cm *message)
{
    enum {
        LAST = 1 << CM_EVENT_REJECTED | 1 << CM_EVENT_UNREACHABLE | 1 << CM_EVENT_DISCONNECTED |
               1 << CM_EVENT_LOOKUP_REPLY
    };
    struct end *end = connection->user;

    (void)message;
    REQUIRE(end && end->connection == connection && !(end->events & 1 << event));
    REQUIRE(!!(end->events & LAST) == (event == CM_EVENT_TIMEWAIT_EXIT));
    end->events |= 1 << event;
}

static uint64_t draw(struct cm *from)
{
    (void)from;
    return ++run.draws;
}

static bool is_in_transit(struct cm *from, const struct cm_route *route)
{
    (void)from;
    (void)route;
    return run.is_in_transit;
}

/* Only a claim to a connection's QP, which makes it stale, may come from another address. */
static void deliver(const struct cm_route *route, const struct wire_cm *message)
{
    enum cm_state before[ENDS];

    for (int i = 0; i < ENDS; i++)
        before[i] = run.ends[i].connection ? run.ends[i].connection->state : CM_CLOSED;
    cm_receive(&cm, route, message);
    for (int i = 0; i < ENDS; i++) {
        const struct cm_connection *connection = run.ends[i].connection;

        if (connection && connection->route.peer != route->peer && connection->state != before[i])
            REQUIRE((message->kind == WIRE_CM_REQ || message->kind == WIRE_CM_REP) &&
                    message->guid == connection->peer_guid && before[i] == CM_ESTABLISHED);
    }
}

static void receive(const struct cm_connection *addressee, struct input *input)
{
    unsigned flags = take(input, 1);
    size_t size = flags & WITH_ITS_SIZE ? input->size : WIRE_MAD_SIZE;
    uint8_t *mad = take_block(input, size);
    struct wire_cm message;

    if (wire_cm_decode(&message, mad, size) == 0) {
        send_message(&cm, NULL, &message);
        if (addressee && (flags & WITH_OUR_ID) && !wire_cm_is_request(&message)) {
            message.receiver_id = addressee->id;
            message.transaction = addressee->transaction;
        }
        deliver(&routes[!!(flags & FROM_STRANGER)], &message);
    }
    free(mad);
}

static struct cm_offer take_offer(struct input *input)
{
    static const uint8_t data[UINT8_MAX];
    struct cm_offer offer = {.qpn = OUR_QPN, .data = {data, take(input, 1)}};

    offer.responder_depth = take(input, 1);
    offer.requester_depth = take(input, 1);
    offer.rnr_retry = take(input, 1);
    return offer;
}

static void connect_end(struct end *end, struct input *input)
{
    struct cm_request request = {.type = take(input, 1) % HCA_RAW, .mtu = 1024};
    struct cm_connection *connection;

    request.offer = take_offer(input);
    if (!end->connection &&
        cm_connect(&cm, &routes[take(input, 1) & 1], &request, &connection) == 0)
        adopt(end, connection);
}

static void act(struct end *end, unsigned kind, struct input *input)
{
    struct cm_offer offer = take_offer(input);

    if (kind == STEP_ACCEPT) {
        cm_accept(end->connection, &offer);
    } else if (kind == STEP_CONFIRM) {
        cm_confirm(end->connection);
    } else if (kind == STEP_REJECT) {
        cm_reject(end->connection, WIRE_REJ_CONSUMER, offer.data);
    } else if (kind == STEP_DATA) {
        cm_data_arrived(end->connection);
    } else if (kind == STEP_DISCONNECT) {
        cm_disconnect(end->connection);
    } else {
        cm_release(end->connection);
        end->connection = NULL;
    }
}

/* Whatever a peer has said, what the user is told to give its QP fits the fields. */
static void check_attributes(const struct cm_connection *connection)
{
    for (enum hca_qp_state state = HCA_INIT; state <= HCA_SQD; state++) {
        struct hca_qp_attributes given;
        uint32_t mask;

        if (cm_qp_attributes(connection, state, &given, &mask) < 0)
            continue;
        REQUIRE(given.mtu >= 256 && given.mtu <= WIRE_MAX_MTU && !(given.mtu & (given.mtu - 1)));
        REQUIRE(given.peer_qpn <= WIRE_24_BITS && given.send_psn <= WIRE_24_BITS);
        REQUIRE(given.timeout <= 31 && given.retry_count <= 7 && given.rnr_retry <= 7);
    }
}

static void pass_time(unsigned log_time, unsigned rounds)
{
    while (rounds--) {
        run.now += 1ULL << log_time;
        REQUIRE(cm_advance(&cm, run.now) > run.now);
    }
}

void target_prepare(void)
{
    static const struct cm_owner owner = {.send = send_message,
                                          .request = take_request,
                                          .event = take_event,
                                          .random = draw,
                                          .is_in_transit = is_in_transit};

    cm.owner = &owner;
    cm.id_mask = 0x1f; /* so that ids can run out, and come again */
    cm_init(&cm);
}

void target_start(void)
{
    memset(&run, 0, sizeof(run));
}

void target_step(unsigned kind, struct input *input)
{
    static const int verdicts[] = {0, -EAGAIN, WIRE_REJ_CONSUMER, WIRE_REJ_INVALID_SERVICE};
    unsigned first = take(input, 1);
    struct end *end = &run.ends[first % ENDS];

    if (kind == STEP_DATAGRAM) {
        receive(end->connection, input);
    } else if (kind == STEP_CONNECT) {
        connect_end(end, input);
    } else if (kind == STEP_LOSE_PEER) {
        (first & 2 ? cm_part_from : cm_peer_died)(&cm, first & 1);
    } else if (kind == STEP_TIME) {
        pass_time(first % 45, 1 + take(input, 1) % 20);
    } else if (kind == STEP_POLICY) {
        run.verdict = verdicts[first % ARRAY_SIZE(verdicts)];
        run.is_in_transit = first & 4;
    } else if (end->connection) {
        act(end, kind, input);
    }
    pass_time(0, 1);
    for (end = run.ends; end < run.ends + ENDS; end++)
        if (end->connection)
            check_attributes(end->connection);
}

/* Once its users have left, no peer can have made the manager keep anything for ever. */
void target_finish(void)
{
    run.is_in_transit = false;
    for (struct end *end = run.ends; end < run.ends + ENDS; end++)
        if (end->connection)
            act(end, STEP_RELEASE, &(struct input){(const uint8_t *)"", 0});
    for (int round = 0; round < 100 && cm.count; round++)
        pass_time(45, 1);
    REQUIRE(cm.count == 0 && cm.released_count == 0);
}

static void play_message(enum wire_cm_kind kind, uint8_t transport)
{
    uint8_t mad[WIRE_MAD_SIZE];
    struct wire_cm message = {
        .kind = kind,
        .transaction = 9,
        .sender_id = THEIR_ID,
        .guid = 2,
        .qpn = kind == WIRE_CM_DREQ ? OUR_QPN : THEIR_QPN,
        .transport = transport,
        .sender_timeout = 20,
        .max_cm_retries = 15,
        .mtu = 3,
        .responder_depth = 4,
        .requester_depth = 4,
        .sender_gid = routes->path.remote,
        .receiver_gid = routes->path.local,
    };

    wire_cm_ip_encode(&(struct wire_cm_ip){routes->path.remote, routes->path.local, 7},
                      message.private_data);
    wire_cm_encode(&message, mad);
    put(0, 1);
    put(WITH_OUR_ID, 1);
    put_without_last_zeroes(mad, sizeof(mad));
    play(STEP_DATAGRAM);
}

static bool has_had(enum cm_event event)
{
    return run.ends->events & 1 << event;
}

static void passive(void)
{
    play_message(WIRE_CM_REQ, WIRE_CM_RC);
    play_message(WIRE_CM_REQ, WIRE_CM_RC);
    PLAY(STEP_ACCEPT, 0, 8, 4, 4, 7);
    play_message(WIRE_CM_RTU, 0);
    play_message(WIRE_CM_DREQ, 0);
    PLAY(STEP_DISCONNECT, 0);
    PLAY(STEP_TIME, 31, 1);
    EXPECT(has_had(CM_EVENT_ESTABLISHED) && has_had(CM_EVENT_TIMEWAIT_EXIT));
    PLAY(STEP_RELEASE, 0);
}

static void active(void)
{
    PLAY(STEP_CONNECT, 0, HCA_RC, 8, 4, 4, 7, 0);
    play_message(WIRE_CM_MRA, 0);
    play_message(WIRE_CM_REP, 0);
    PLAY(STEP_CONFIRM, 0);
    PLAY(STEP_DISCONNECT, 0);
    play_message(WIRE_CM_DREP, 0);
    EXPECT(has_had(CM_EVENT_REPLY) && has_had(CM_EVENT_DISCONNECTED));
}

static void rejections(void)
{
    PLAY(STEP_CONNECT, 0, HCA_XRC_SEND, 0, 0, 0, 0, 0);
    play_message(WIRE_CM_REJ, 0);
    EXPECT(has_had(CM_EVENT_REJECTED));
    play_message(WIRE_CM_REQ, WIRE_CM_XRC);
    PLAY(STEP_REJECT, 1, 8);
    PLAY(STEP_POLICY, 2);
    play_message(WIRE_CM_SIDR_REQ, 0);
}

static void lookups(void)
{
    PLAY(STEP_CONNECT, 0, HCA_UD, 0, 0, 0, 0, 0);
    play_message(WIRE_CM_SIDR_REP, 0);
    EXPECT(has_had(CM_EVENT_LOOKUP_REPLY));
    play_message(WIRE_CM_SIDR_REQ, 0);
    PLAY(STEP_ACCEPT, 1, 0);
}

static void losses(void)
{
    PLAY(STEP_CONNECT, 0, HCA_UC, 0, 0, 0, 0, 0);
    PLAY(STEP_TIME, 33, 19);
    EXPECT(has_had(CM_EVENT_UNREACHABLE));
    play_message(WIRE_CM_REQ, WIRE_CM_UC);
    PLAY(STEP_ACCEPT, 1, 0);
    PLAY(STEP_DATA, 1);
    PLAY(STEP_LOSE_PEER, 0);
}

void target_make_seeds(void)
{
    seed("passive", passive);
    seed("active", active);
    seed("rejections", rejections);
    seed("lookups", lookups);
    seed("losses", losses);
}
