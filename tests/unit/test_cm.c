/* Two connection managers in virtual time, joined by a wire that the tests make misbehave. */
#include "base/random.h"
#include "mad/cm.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { CLIENT_QPN = 0x111, SERVER_QPN = 0x222, SERVICE = 0x1061234, EVENTS = 8, IN_FLIGHT = 64 };

static struct side {
    struct cm cm;
    struct cm_route route;
    struct cm_connection *connection;
    int verdict, requests;
    int events[EVENTS];
    struct wire_cm last_reported;
} client, server;

static struct wire {
    struct flight {
        struct side *to;
        uint8_t mad[WIRE_MAD_SIZE];
    } flights[IN_FLIGHT];
    unsigned count;
    int sent[WIRE_CM_SIDR_REP + 1], to_lose[WIRE_CM_SIDR_REP + 1];
    unsigned mischief; /* percent lost, and percent repeated; any reorders too */
    bool is_stalled;
    uint64_t now;
    struct random random;
} wire;

static struct side *side_of(struct cm *cm)
{
    return container_of(cm, struct side, cm);
}

static void send_message(struct cm *cm, const struct cm_route *route, const struct wire_cm *message)
{
    (void)route;
    wire.sent[message->kind]++;
    if (wire.to_lose[message->kind]-- > 0 || random_below(&wire.random, 100) < wire.mischief)
        return;
    assert_true(wire.count < IN_FLIGHT);
    wire.flights[wire.count].to = cm == &client.cm ? &server : &client;
    wire_cm_encode(message, wire.flights[wire.count++].mad);
}

static int take_request(struct cm_connection *connection, const struct wire_cm *message)
{
    server.requests++;
    server.last_reported = *message;
    if (server.verdict == 0)
        server.connection = connection;
    return server.verdict;
}

static void take_event(struct cm_connection *connection, enum cm_event event,
                       const struct wire_cm *message)
{
    side_of(connection->cm)->events[event]++;
    if (message)
        side_of(connection->cm)->last_reported = *message;
}

static uint64_t draw(struct cm *cm)
{
    (void)cm;
    return random_next(&wire.random);
}

static bool is_in_transit(struct cm *cm, const struct cm_route *route)
{
    (void)cm, (void)route;
    return wire.is_stalled;
}

static void start_side(struct side *side, uint8_t self, uint8_t other)
{
    static const struct cm_owner owner = {send_message, take_request, take_event, draw,
                                          .is_in_transit = is_in_transit};

    *side = (struct side){
        .cm = {.owner = &owner, .id_base = self << 18, .id_mask = (1 << 18) - 1},
        .route = {.path = {.local.bytes = {self}, .remote.bytes = {other}}, self, other},
    };
    cm_init(&side->cm);
}

static int set_up(void **state)
{
    (void)state;
    wire = (struct wire){0};
    start_side(&client, 1, 2);
    start_side(&server, 2, 1);
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    cm_destroy(&client.cm);
    cm_destroy(&server.cm);
    return 0;
}

static void deliver(void)
{
    while (wire.count) {
        unsigned which = wire.mischief ? random_below(&wire.random, wire.count) : 0;
        struct flight *flight = &wire.flights[which];
        struct side *to = flight->to;
        struct wire_cm message;

        assert_int_equal(wire_cm_decode(&message, flight->mad, WIRE_MAD_SIZE), 0);
        if (random_below(&wire.random, 100) >= wire.mischief)
            memmove(flight, flight + 1, (--wire.count - which) * sizeof(*flight));
        cm_receive(&to->cm, &to->route, &message);
    }
}

static void pass(uint64_t duration)
{
    for (uint64_t end = wire.now + duration;;) {
        deliver();

        uint64_t first = cm_advance(&client.cm, wire.now);
        uint64_t second = cm_advance(&server.cm, wire.now);

        if (wire.count)
            continue;
        if (wire.now == end)
            return;
        wire.now = MIN(MIN(first, second), end);
    }
}

static void request(enum hca_qp_type type)
{
    struct cm_request asked = {
        .service = SERVICE,
        .type = type,
        .mtu = 1024,
        .ack_timeout = 14,
        .retry_count = 5,
        .offer = {CLIENT_QPN, .responder_depth = 1, .requester_depth = 4, .rnr_retry = 3,
                  .data = {"hello", 6}},
    };

    assert_int_equal(cm_connect(&client.cm, &client.route, &asked, &client.connection), 0);
    deliver();
}

static void reply(void)
{
    struct cm_offer offer = {SERVER_QPN,           .qkey = 77,     .responder_depth = 2,
                             .requester_depth = 1, .rnr_retry = 6, .data = {"world", 6}};

    assert_int_equal(cm_accept(server.connection, &offer), 0);
    deliver();
}

static void confirm(void)
{
    assert_int_equal(cm_confirm(client.connection), 0);
    deliver();
}

static void establish(enum hca_qp_type type)
{
    request(type);
    reply();
    confirm();
}

static void release(struct side *side)
{
    cm_release(side->connection);
    side->connection = NULL;
    deliver();
}

static void assert_rejected(struct side *side, enum wire_cm_reason reason)
{
    assert_int_equal(side->events[CM_EVENT_REJECTED], 1);
    assert_int_equal(side->last_reported.reason, reason);
}

static struct hca_qp_attributes attributes_of(struct side *side, uint32_t *mask)
{
    struct hca_qp_attributes attributes;

    assert_int_equal(cm_qp_attributes(side->connection, HCA_RTS, &attributes, mask), 0);
    return attributes;
}

#define TEST(name) static void name(__attribute__((unused)) void **state)

TEST(ends_agree)
{
    uint32_t mask;

    establish(HCA_RC);
    assert_int_equal(client.events[CM_EVENT_REPLY], 1);
    assert_string_equal((char *)client.last_reported.private_data, "world");
    assert_int_equal(server.events[CM_EVENT_ESTABLISHED], 1);
    assert_int_equal(client.connection->id >> 18, 1);

    struct hca_qp_attributes a = attributes_of(&client, &mask), b = attributes_of(&server, &mask);

    assert_true(a.peer_qpn == SERVER_QPN && b.peer_qpn == CLIENT_QPN);
    assert_true(a.send_psn == b.receive_psn && b.send_psn == a.receive_psn);
    assert_int_equal(a.send_psn, client.last_reported.psn);
    assert_true(a.mtu == 1024 && b.mtu == 1024 && a.timeout == 14 && b.timeout == 14);
    assert_true(a.retry_count == 5 && b.retry_count == 5 && a.rnr_retry == 6 && b.rnr_retry == 3);
    assert_true(a.requester_depth == 2 && b.responder_depth == 2);
    assert_true(a.responder_depth == 1 && b.requester_depth == 1);
    assert_int_equal(cm_advance(&client.cm, 0), TIME_NEVER);
    assert_int_equal(cm_advance(&server.cm, 0), TIME_NEVER);
}

TEST(uc_has_no_retries)
{
    uint32_t mask;

    establish(HCA_UC);
    assert_int_equal(server.connection->type, HCA_UC);
    attributes_of(&server, &mask);
    assert_int_equal(mask, HCA_ATTR_SEND_PSN);
}

TEST(xrc_joins_a_sender_to_a_receiver)
{
    uint32_t mask;

    establish(HCA_XRC_SEND);
    assert_int_equal(server.connection->type, HCA_XRC_RECEIVE);
    assert_int_equal(client.last_reported.xrc_qpn, SERVER_QPN);
    assert_int_equal(attributes_of(&client, &mask).peer_qpn, SERVER_QPN);
}

TEST(each_lost_message_is_made_good_quickly)
{
    for (int kind = WIRE_CM_REQ; kind <= WIRE_CM_DREP; kind++)
        wire.to_lose[kind] = 1;
    request(HCA_RC);
    pass(SECOND);
    reply();
    pass(SECOND);
    confirm();
    pass(SECOND);
    assert_int_equal(server.events[CM_EVENT_ESTABLISHED], 1);
    cm_disconnect(client.connection);
    pass(SECOND);
    cm_disconnect(server.connection);
    pass(3 * SECOND);
    assert_int_equal(server.requests, 1);
    for (int event = CM_EVENT_DISCONNECTED; event <= CM_EVENT_TIMEWAIT_EXIT; event++)
        assert_true(client.events[event] == 1 && server.events[event] == 1);
}

TEST(silence_is_unreachable)
{
    wire.to_lose[WIRE_CM_REQ] = 100;
    request(HCA_RC);
    pass(50 * SECOND);
    assert_int_equal(client.events[CM_EVENT_UNREACHABLE], 0);
    pass(20 * SECOND);
    assert_int_equal(client.events[CM_EVENT_UNREACHABLE], 1);
    assert_int_equal(wire.sent[WIRE_CM_REQ], 16);
}

TEST(stalled_peer_is_excused)
{
    wire.is_stalled = true;
    wire.to_lose[WIRE_CM_REQ] = 100;
    request(HCA_RC);
    pass(600 * SECOND);
    reply();
    assert_int_equal(client.events[CM_EVENT_REPLY], 1);
}

TEST(slow_users_are_given_time)
{
    request(HCA_RC);
    pass(300 * SECOND);
    reply();
    pass(300 * SECOND);
    confirm();
    assert_int_equal(server.requests, 1);
    assert_int_equal(server.events[CM_EVENT_ESTABLISHED], 1);
}

TEST(granted_time_runs_out)
{
    request(HCA_RC);
    pass(SECOND);
    wire.to_lose[WIRE_CM_REQ] = 100;
    pass(100 * SECOND);
    assert_int_equal(client.events[CM_EVENT_UNREACHABLE], 0);
    pass(50 * SECOND);
    assert_int_equal(client.events[CM_EVENT_UNREACHABLE], 1);
    assert_rejected(&server, WIRE_REJ_TIMEOUT);
}

TEST(lost_rejection_is_repeated)
{
    wire.to_lose[WIRE_CM_REJ] = 1;
    request(HCA_RC);
    assert_int_equal(cm_reject(server.connection, WIRE_REJ_CONSUMER, (struct cm_data){"no", 3}), 0);
    release(&server);
    pass(SECOND);
    assert_rejected(&client, WIRE_REJ_CONSUMER);
    assert_string_equal((char *)client.last_reported.private_data, "no");
    assert_int_equal(server.requests, 1);
}

TEST(busy_owner_is_asked_again)
{
    server.verdict = -EAGAIN;
    request(HCA_RC);
    server.verdict = WIRE_REJ_INVALID_SERVICE;
    pass(SECOND);
    assert_rejected(&client, WIRE_REJ_INVALID_SERVICE);
    assert_int_equal(server.cm.count, 0);
}

TEST(late_listener_is_found)
{
    static const enum hca_qp_type types[] = {HCA_RC, HCA_UD};

    for (size_t i = 0; i < ARRAY_SIZE(types); i++) {
        server.verdict = WIRE_REJ_INVALID_SERVICE;
        request(types[i]);
        server.verdict = 0;
        pass(types[i] == HCA_RC ? 60 * SECOND : SECOND); /* only a REQ gets an MRA */
        reply();
        release(&client);
        release(&server);
    }
    assert_int_equal(client.events[CM_EVENT_REJECTED], 0);
    assert_int_equal(client.events[CM_EVENT_REPLY], 1);
    assert_int_equal(client.events[CM_EVENT_LOOKUP_REPLY], 1);
    assert_int_equal(client.last_reported.reason, WIRE_SIDR_VALID);
}

TEST(second_refusal_stands)
{
    server.verdict = WIRE_REJ_INVALID_SERVICE;
    request(HCA_RC);
    pass(300 * MILLISECOND);
    assert_rejected(&client, WIRE_REJ_INVALID_SERVICE);
    assert_int_equal(server.requests, 2);
}

TEST(first_refusal_stands_if_the_peer_falls_silent)
{
    server.verdict = WIRE_REJ_INVALID_SERVICE;
    request(HCA_RC);
    wire.to_lose[WIRE_CM_REQ] = 100;
    pass(2 * SECOND);
    assert_rejected(&client, WIRE_REJ_INVALID_SERVICE);
    assert_false(client.connection->has_given_up);
}

TEST(first_refusal_stands_if_the_peer_dies)
{
    server.verdict = WIRE_REJ_INVALID_SERVICE;
    request(HCA_UD);
    cm_peer_died(&client.cm, client.route.peer);
    assert_int_equal(client.events[CM_EVENT_LOOKUP_REPLY], 1);
    assert_int_equal(client.last_reported.reason, WIRE_SIDR_UNSUPPORTED);
}

TEST(abandoned_request_is_withdrawn)
{
    request(HCA_RC);
    release(&client);
    assert_rejected(&server, WIRE_REJ_TIMEOUT);
    assert_int_equal(cm_accept(server.connection, &(struct cm_offer){0}), -EINVAL);
}

TEST(data_stands_for_the_rtu)
{
    wire.to_lose[WIRE_CM_RTU] = 1;
    establish(HCA_RC);
    assert_int_equal(cm_data_arrived(server.connection), 0);
    assert_int_equal(cm_data_arrived(server.connection), -EISCONN);
    assert_int_equal(server.events[CM_EVENT_ESTABLISHED], 1);
}

TEST(disconnects_cross)
{
    establish(HCA_RC);
    cm_disconnect(client.connection);
    cm_disconnect(server.connection);
    deliver();
    assert_int_equal(client.events[CM_EVENT_DISCONNECTED], 1);
    assert_int_equal(server.events[CM_EVENT_DISCONNECTED], 1);
}

TEST(reused_qp_ends_its_old_connection)
{
    establish(HCA_RC);
    request(HCA_RC);
    assert_rejected(&client, WIRE_REJ_STALE);
    assert_int_equal(wire.sent[WIRE_CM_DREQ], 1);
}

TEST(strangers_cannot_disconnect)
{
    establish(HCA_RC);

    struct cm_route elsewhere = {.path.remote.bytes = {9}};
    struct wire_cm dreq = {.kind = WIRE_CM_DREQ,
                           .sender_id = client.connection->id,
                           .receiver_id = server.connection->id,
                           .qpn = SERVER_QPN};

    cm_receive(&server.cm, &elsewhere, &dreq);
    dreq.sender_id ^= 1;
    cm_receive(&server.cm, &server.route, &dreq);
    assert_int_equal(server.events[CM_EVENT_DISCONNECTED], 0);
    dreq.sender_id ^= 1;
    cm_receive(&server.cm, &server.route, &dreq);
    assert_int_equal(server.events[CM_EVENT_DISCONNECTED], 1);
}

TEST(death_ends_only_that_peers_exchanges)
{
    establish(HCA_RC);
    wire.to_lose[WIRE_CM_REQ] = 1;
    request(HCA_RC);
    cm_peer_died(&client.cm, client.route.peer + 1);
    assert_int_equal(client.events[CM_EVENT_DISCONNECTED], 0);
    cm_peer_died(&client.cm, client.route.peer);
    assert_int_equal(client.events[CM_EVENT_DISCONNECTED], 1);
    assert_rejected(&client, WIRE_REJ_CONSUMER);
}

TEST(lookup_survives_loss)
{
    wire.to_lose[WIRE_CM_SIDR_REP] = 1;
    request(HCA_UD);
    assert_string_equal((char *)server.last_reported.private_data, "hello");
    reply();
    pass(SECOND);
    assert_int_equal(server.requests, 1);
    assert_int_equal(client.events[CM_EVENT_LOOKUP_REPLY], 1);
    assert_true(client.last_reported.qpn == SERVER_QPN && client.last_reported.qkey == 77);
}

TEST(answers_to_an_earlier_request_with_the_same_id_are_not_taken)
{
    static const enum wire_cm_kind kinds[] = {WIRE_CM_REJ, WIRE_CM_REP};

    request(HCA_RC);
    for (size_t i = 0; i < ARRAY_SIZE(kinds); i++)
        cm_receive(&client.cm, &client.route,
                   &(struct wire_cm){.kind = kinds[i],
                                     .transaction = client.connection->transaction + 1,
                                     .sender_id = 5,
                                     .receiver_id = client.connection->id});
    assert_int_equal(client.connection->state, CM_REQ_SENT);
    reply();
    assert_int_equal(client.connection->attributes.peer_qpn, SERVER_QPN);
}

TEST(late_request_is_known_after_a_burst_of_others)
{
    request(HCA_RC);

    struct wire_cm late = client.connection->last_sent;

    reply();
    confirm();
    for (int round = 0; round < 5000; round++) {
        release(&client);
        release(&server);
        establish(HCA_RC);
    }

    int requests = server.requests;

    cm_receive(&server.cm, &server.route, &late);
    assert_int_equal(server.requests, requests);
    assert_int_equal(server.connection->state, CM_ESTABLISHED);
}

TEST(unanswered_disconnect_gives_up)
{
    establish(HCA_RC);
    wire.to_lose[WIRE_CM_DREQ] = 100;
    cm_disconnect(client.connection);
    pass(100 * SECOND);
    assert_int_equal(client.events[CM_EVENT_DISCONNECTED], 1);
    assert_true(client.connection->has_given_up);
}

TEST(timewait_does_not_pile_up)
{
    for (int round = 0; round < CM_MAX_RELEASED + 1000; round++) {
        establish(HCA_RC);
        release(&client);
        release(&server);
    }
    assert_true(client.cm.count == CM_MAX_RELEASED && server.cm.count == CM_MAX_RELEASED);
    pass(2 * SECOND);
    assert_true(client.cm.count == 0 && server.cm.count == 0);
}

TEST(bad_wire_changes_no_outcome)
{
    enum { ROUNDS = 2000 };

    wire.mischief = 15;
    for (int round = 1; round <= ROUNDS; round++) {
        request(HCA_RC);
        pass(60 * SECOND);
        reply();
        pass(60 * SECOND);
        confirm();
        pass(60 * SECOND);
        cm_disconnect((round % 2 ? &client : &server)->connection);
        pass(30 * SECOND);
        cm_disconnect((round % 2 ? &server : &client)->connection);
        pass(60 * SECOND);
        release(&client);
        release(&server);
        assert_true(server.requests == round && client.events[CM_EVENT_REPLY] == round);
        assert_int_equal(server.events[CM_EVENT_ESTABLISHED], round);
        assert_int_equal(client.events[CM_EVENT_DISCONNECTED], round);
        assert_int_equal(server.events[CM_EVENT_DISCONNECTED], round);
    }
    assert_true(client.cm.count == 0 && server.cm.count == 0);
}

int main(void)
{
#define CASE(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        CASE(ends_agree),
        CASE(uc_has_no_retries),
        CASE(xrc_joins_a_sender_to_a_receiver),
        CASE(each_lost_message_is_made_good_quickly),
        CASE(silence_is_unreachable),
        CASE(stalled_peer_is_excused),
        CASE(slow_users_are_given_time),
        CASE(granted_time_runs_out),
        CASE(lost_rejection_is_repeated),
        CASE(busy_owner_is_asked_again),
        CASE(late_listener_is_found),
        CASE(second_refusal_stands),
        CASE(first_refusal_stands_if_the_peer_falls_silent),
        CASE(first_refusal_stands_if_the_peer_dies),
        CASE(abandoned_request_is_withdrawn),
        CASE(data_stands_for_the_rtu),
        CASE(disconnects_cross),
        CASE(reused_qp_ends_its_old_connection),
        CASE(strangers_cannot_disconnect),
        CASE(death_ends_only_that_peers_exchanges),
        CASE(lookup_survives_loss),
        CASE(answers_to_an_earlier_request_with_the_same_id_are_not_taken),
        CASE(late_request_is_known_after_a_burst_of_others),
        CASE(unanswered_disconnect_gives_up),
        CASE(timewait_does_not_pile_up),
        CASE(bad_wire_changes_no_outcome),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
