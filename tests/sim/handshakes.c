/* Random users of the connection manager, and what they may rely on. */
#include "sim.h"

enum { MAX_CALLS = 6, MAX_SIDES = 64 };

/* In the order in which a user passes through them. */
enum phase { WAITING, DECIDING, CONNECTED, PARTING, PARTED, OVER };

struct side {
    struct cm_connection *connection; /* NULL once released */
    struct node *node;
    struct side *caller; /* of a passive side */
    enum phase phase;
    bool is_lookup;
    bool may_fail; /* of a caller: a user at either end gave up */
    unsigned offers;
};

static struct side sides[MAX_SIDES];
static unsigned side_count;

static uint32_t number_of(const struct side *side)
{
    return 1 + (side - sides);
}

static struct side *caller_of(struct side *side)
{
    return side->caller ? side->caller : side;
}

static struct cm_offer offer_of(const struct side *side)
{
    return (struct cm_offer){
        .qpn = number_of(side),
        .responder_depth = 4,
        .requester_depth = 4,
        .data = {pattern_bytes(number_of(side)), 32},
    };
}

static void check_data(const struct wire_cm *message, uint32_t sender)
{
    REQUIRE(memcmp(message->private_data, pattern_bytes(sender), 32) == 0, "wrong private data");
}

static int take_request(struct cm_connection *connection, const struct wire_cm *message)
{
    struct side *caller = &sides[message->service - 1], *side = &sides[side_count];

    REQUIRE(side_count++ < MAX_SIDES, "requests never end");
    REQUIRE(!caller->offers++ || caller->may_fail || sim.is_harsh || caller->phase > CONNECTED,
            "a request is offered twice");
    check_data(message, number_of(caller));
    *side = (struct side){
        .connection = connection,
        .node = container_of(connection->cm, struct node, cm),
        .caller = caller,
        .phase = DECIDING,
        .is_lookup = caller->is_lookup,
    };
    connection->user = side;
    return 0;
}

static void check_agreement(const struct side *side)
{
    const struct cm_connection *passive = side->connection, *active = side->caller->connection;

    sim.tally.connections++;
    REQUIRE(!active || (active->attributes.send_psn == passive->attributes.receive_psn &&
                        active->attributes.receive_psn == passive->attributes.send_psn &&
                        active->attributes.peer_qpn == number_of(side) &&
                        passive->attributes.peer_qpn == number_of(side->caller) &&
                        active->attributes.mtu == passive->attributes.mtu),
            "the ends of a connection disagree");
}

static void take_event(struct cm_connection *connection, enum cm_event event,
                       const struct wire_cm *message)
{
    /* The phases in which each event may come, and where it leads. */
    static const struct {
        enum phase first, last, next;
    } rules[] = {
        [CM_EVENT_REPLY] = {WAITING, WAITING, DECIDING},
        [CM_EVENT_ESTABLISHED] = {WAITING, WAITING, CONNECTED},
        [CM_EVENT_REJECTED] = {WAITING, CONNECTED, OVER},
        [CM_EVENT_UNREACHABLE] = {WAITING, WAITING, OVER},
        [CM_EVENT_DISCONNECTED] = {WAITING, PARTING, PARTED},
        [CM_EVENT_TIMEWAIT_EXIT] = {PARTED, PARTED, OVER},
        [CM_EVENT_LOOKUP_REPLY] = {WAITING, WAITING, OVER},
    };
    struct side *side = connection->user;

    trace("side %u (id %#x) in phase %d gets event %d", number_of(side), connection->id,
          side->phase, event);
    REQUIRE(side->connection, "an event for a released connection");
    REQUIRE(side->phase >= rules[event].first && side->phase <= rules[event].last,
            "event %d in phase %d", event, side->phase);
    side->phase = rules[event].next;
    if (event == CM_EVENT_REPLY)
        check_data(message, message->qpn);
    else if (event == CM_EVENT_ESTABLISHED)
        check_agreement(side);
    else if (event != CM_EVENT_LOOKUP_REPLY)
        REQUIRE(caller_of(side)->may_fail || sim.is_harsh, "a sound exchange ends with event %d",
                event);
    sim.tally.rejections += event == CM_EVENT_REJECTED;
}

static uint64_t draw(struct cm *cm)
{
    (void)cm;
    return random_next(&sim.random);
}

static const struct cm_owner owner = {
    .send = network_send_cm,
    .request = take_request,
    .event = take_event,
    .random = draw,
};

static void call(void)
{
    struct side *side = &sides[side_count++];

    *side = (struct side){.node = &sim.nodes[below(NODES)]};
    side->is_lookup = one_in(5);

    struct cm_route route = network_route(side->node, &sim.nodes[below(NODES)]);
    struct cm_request request = {
        .service = number_of(side),
        .type = side->is_lookup ? HCA_UD : HCA_RC,
        .mtu = 256 << below(5),
        .offer = offer_of(side),
    };

    REQUIRE(cm_connect(&side->node->cm, &route, &request, &side->connection) == 0, "no connection");
    side->connection->user = side;
    node_wake(side->node);
}

/* Does what the other end is waiting for. Returns whether there was anything. */
static bool oblige(struct side *side)
{
    struct cm_offer offer = offer_of(side);

    if (side->connection && side->phase == PARTED)
        cm_disconnect(side->connection);
    node_wake(side->node);
    if (!side->connection || side->phase != DECIDING)
        return false;
    trace("side %u agrees", number_of(side));
    REQUIRE((side->caller ? cm_accept(side->connection, &offer) : cm_confirm(side->connection)) ==
                0,
            "a user may not agree");
    side->phase = side->is_lookup ? OVER : side->caller ? WAITING : CONNECTED;
    return true;
}

static void give_up(struct side *side)
{
    if (!side->connection)
        return;
    trace("side %u gives up in phase %d", number_of(side), side->phase);
    caller_of(side)->may_fail = true;
    if (side->phase == CONNECTED && !one_in(3)) {
        cm_disconnect(side->connection);
        side->phase = PARTING;
    } else if (side->phase == DECIDING && one_in(2)) {
        REQUIRE(cm_reject(side->connection, WIRE_REJ_CONSUMER, (struct cm_data){0}) == 0,
                "a user may not reject");
        side->phase = OVER;
    } else {
        cm_release(side->connection);
        side->connection = NULL;
    }
    node_wake(side->node);
}

static void settle(void)
{
    for (int rounds = 0, idle_rounds = 0; idle_rounds < 2; rounds++) {
        bool is_busy = false;

        REQUIRE(rounds < 1000, "an exchange never ends");
        for (unsigned i = 0; i < side_count; i++)
            is_busy |= oblige(&sides[i]);
        network_run(SECOND / 2 + below(SECOND));
        for (int i = 0; i < NODES; i++)
            is_busy |= sim.nodes[i].wakes_at != TIME_NEVER;
        idle_rounds = is_busy ? 0 : idle_rounds + 1;
    }
}

static void finish(void)
{
    settle();
    for (struct side *side = sides; side < sides + side_count; side++) {
        bool is_sound = !caller_of(side)->may_fail && !sim.is_harsh && !side->is_lookup;

        if (!side->connection)
            continue;
        REQUIRE(side->phase == CONNECTED || (side->phase == OVER && !is_sound),
                "side %u is left in phase %d", number_of(side), side->phase);
        give_up(side);
    }
    settle();
    for (struct side *side = sides; side < sides + side_count; side++) {
        if (!side->connection)
            continue;
        REQUIRE(side->phase == OVER, "side %u never parts", number_of(side));
        cm_release(side->connection);
        node_wake(side->node);
    }
    network_run(TIME_NEVER);
}

void run_handshakes(void)
{
    sim.is_local = false;
    sim.is_harsh = one_in(4);
    side_count = 0;
    network_start((sim.is_harsh ? 200 : 3) * SECOND, 400 * MILLISECOND);
    for (struct node *node = sim.nodes; node < sim.nodes + NODES; node++) {
        node_start(node);
        node->cm.owner = &owner;
        node->cm.id_mask = UINT32_MAX;
        node->has_cm = true;
        cm_init(&node->cm);
    }
    for (uint32_t actions = 4 + below(40), calls = 0; actions; actions--) {
        if (!calls || (calls < MAX_CALLS && one_in(6))) {
            calls++;
            call();
        } else if (one_in(6)) {
            give_up(&sides[below(side_count)]);
        } else {
            oblige(&sides[below(side_count)]);
        }
        network_run(below(one_in(3) ? 500 * MILLISECOND : 20 * MICROSECOND));
    }
    finish();
    for (struct node *node = sim.nodes; node < sim.nodes + NODES; node++) {
        REQUIRE(node->cm.count == 0, "a released connection is never freed");
        cm_destroy(&node->cm);
        node->has_cm = false;
        node_stop(node);
    }
}
