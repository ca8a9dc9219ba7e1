/*
 * The network and the clock. A lossy network carries real packets, and mistreats them until its
 * storm ends. A local one keeps order and loses nothing, but has little room and may stall.
 */
#include "sim.h"
#include "wire/icrc.h"

#include <errno.h>
#include <stdlib.h>

/* More than any schedule that makes progress needs. */
#define MAX_STEPS 2000000
#define LATENCY   (5 * MICROSECOND)

struct flight {
    struct timer arrival;
    struct node *from, *to;
    bool is_cm;
    struct wire_packet packet; /* on a local network */
    struct wire_reference reference;
    size_t size;
    uint8_t bytes[];
};

static struct network {
    struct timers flights;
    uint64_t storm_ends, longest_delay;
    uint32_t loss, duplication, reordering, corruption; /* in percent */
    uint64_t cut_from, cut_until;                       /* a partition around one node */
    const struct node *cut_off;
    uint32_t room;
    uint32_t queued[NODES][NODES];
    uint64_t last_arrival[NODES][NODES];
} network;

/* An IPv6 envelope, for all 32 bits of the check. */
static const struct wire_envelope envelope = {.source = {{0xfd}}, .destination = {{0xfd}}};

static uint64_t time_below(uint64_t limit)
{
    return random_next(&sim.random) % (limit + 1);
}

static uint32_t draw_rate(void)
{
    return one_in(3) ? 0 : below(one_in(4) ? 50 : 12);
}

void network_start(uint64_t storm, uint64_t longest_delay)
{
    timers_destroy(&network.flights);
    network = (struct network){.storm_ends = storm, .longest_delay = longest_delay};
    network.loss = draw_rate();
    network.duplication = draw_rate();
    network.reordering = draw_rate();
    network.corruption = draw_rate() / 2;
    network.room = 1 + below(24);
    network.cut_off = one_in(4) ? &sim.nodes[below(NODES)] : NULL;
    network.cut_from = time_below(MIN(storm, 4 * longest_delay));
    network.cut_until = time_below(storm);
}

struct wire_path network_path(const struct node *from, const struct node *to)
{
    return (struct wire_path){
        .local = {{0xfd, [15] = from - sim.nodes}},
        .remote = {{0xfd, [15] = to - sim.nodes}},
        .protocol = WIRE_ROCE_V2,
    };
}

struct cm_route network_route(const struct node *from, const struct node *to)
{
    return (struct cm_route){network_path(from, to), 1 + (from - sim.nodes), to - sim.nodes};
}

static struct node *destination(const struct wire_path *path)
{
    return &sim.nodes[path->remote.bytes[15]];
}

static uint32_t *queued(const struct node *from, const struct node *to)
{
    return &network.queued[from - sim.nodes][to - sim.nodes];
}

static bool strikes(uint32_t percent)
{
    return sim.now < network.storm_ends && below(100) < percent;
}

static struct flight *launch(struct node *from, struct node *to, size_t size)
{
    uint64_t *last = &network.last_arrival[from - sim.nodes][to - sim.nodes];
    uint64_t arrival = MAX(sim.now + LATENCY, *last + 1 + below(400));
    struct flight *flight = malloc(sizeof(*flight) + size);

    REQUIRE(flight, "the simulator is out of memory");
    *flight = (struct flight){.from = from, .to = to, .size = size};
    REQUIRE(timer_init(&network.flights, &flight->arrival) == 0, "the simulator is out of memory");

    bool is_late = strikes(network.reordering);

    if (is_late)
        arrival += time_below(network.longest_delay >> below(10));
    if (sim.is_local || !is_late)
        *last = arrival;
    timer_start(&network.flights, &flight->arrival, arrival);
    ++*queued(from, to);
    return flight;
}

/* Returns how many copies set out. */
static unsigned send_bytes(struct node *from, struct node *to, const uint8_t *bytes, size_t size,
                           bool is_cm)
{
    bool is_cut = (from == network.cut_off || to == network.cut_off) &&
                  sim.now >= network.cut_from && sim.now < network.cut_until;
    unsigned copies = is_cut || strikes(network.loss) ? 0 : 1 + strikes(network.duplication);

    for (unsigned i = 0; i < copies; i++) {
        struct flight *flight = launch(from, to, size);

        flight->is_cm = is_cm;
        memcpy(flight->bytes, bytes, size);
        if (!is_cm && strikes(network.corruption)) {
            uint32_t at = below(size);

            flight->bytes[at] ^= 1 + below(255);
        }
    }
    return copies;
}

static size_t gather(uint8_t *to, const struct iovec *pieces, unsigned count)
{
    size_t size = 0;

    for (unsigned i = 0; i < count; size += pieces[i++].iov_len)
        memcpy(to + size, pieces[i].iov_base, pieces[i].iov_len);
    return size;
}

static void trace_packet(const char *fate, const struct wire_packet *packet)
{
    char text[200];

    if (sim.is_verbose)
        trace("    %s %s", fate, wire_describe(packet, text, sizeof(text)));
}

static int send_locally(struct node *from, struct node *to, const struct wire_packet *packet,
                        const struct iovec *pieces, unsigned count)
{
    if (*queued(from, to) >= network.room)
        return -EAGAIN;

    struct flight *flight = launch(from, to, packet->reference ? 0 : packet->length);
    uint8_t headers[WIRE_MAX_HEADERS_SIZE];

    REQUIRE(wire_decode_headers(&flight->packet, headers, wire_encode(packet, headers)) > 0,
            "a packet is malformed");
    flight->packet.length = packet->length;
    flight->packet.burst_mtu = packet->burst_mtu;
    flight->packet.payload = flight->bytes;
    flight->packet.reference = packet->reference ? &flight->reference : NULL;
    if (packet->reference)
        flight->reference = *packet->reference;
    else
        gather(flight->bytes, pieces, count);
    sim.tally.lent_packets += !!packet->reference;
    trace_packet("sent", packet);
    return 0;
}

int network_transmit(struct hca_qp *qp, const struct wire_path *path,
                     const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    uint8_t bytes[WIRE_MAX_HEADERS_SIZE + WIRE_MAX_MTU + 8];

    DIGEST(sim.now, packet->opcode, packet->dest_qpn, packet->psn, packet->length,
           packet->solicited, packet->ack_request);
    if (sim.is_local)
        return send_locally(end_of(qp)->node, destination(path), packet, pieces, count);
    REQUIRE(packet->length <= WIRE_MAX_MTU && !packet->reference, "a run on a lossy way");

    size_t size = wire_encode(packet, bytes);

    size += gather(bytes + size, pieces, count);
    memset(bytes + size, 0, 3);
    size += wire_padding(packet->length);

    uint32_t icrc = wire_icrc_in_envelope(&envelope, bytes, size);

    for (int i = 0; i < WIRE_ICRC_SIZE; i++)
        bytes[size++] = icrc >> 8 * i;
    trace_packet(send_bytes(end_of(qp)->node, destination(path), bytes, size, false) ? "sent"
                                                                                     : "lost",
                 packet);
    return 0;
}

bool network_is_in_transit(struct hca_qp *qp)
{
    const struct node *here = end_of(qp)->node, *there = end_of(qp)->peer->node;

    return sim.is_local && (*queued(here, there) || *queued(there, here));
}

void network_send_cm(struct cm *cm, const struct cm_route *route, const struct wire_cm *message)
{
    uint8_t mad[WIRE_MAD_SIZE];

    wire_cm_encode(message, mad);

    unsigned copies = send_bytes(container_of(cm, struct node, cm), destination(&route->path), mad,
                                 sizeof(mad), true);

    trace("    %s %s %#x to %#x", copies ? "sent" : "lost", wire_cm_name(message->kind),
          message->sender_id, message->receiver_id);
}

static void deliver_cm(const struct flight *flight)
{
    struct cm_route route = network_route(flight->to, flight->from);
    struct wire_cm message;

    REQUIRE(wire_cm_decode(&message, flight->bytes, flight->size) == 0, "a MAD is malformed");
    trace("    took %s %#x to %#x", wire_cm_name(message.kind), message.sender_id,
          message.receiver_id);
    cm_receive(&flight->to->cm, &route, &message);
}

static void deliver_packet(struct flight *flight)
{
    struct wire_path path = network_path(flight->to, flight->from);
    struct wire_envelope guess = envelope;

    if (!sim.is_local) {
        size_t size = flight->size - WIRE_ICRC_SIZE;

        if (!wire_icrc_check(&guess, flight->bytes, size)) {
            sim.tally.corrupt_packets++;
            return;
        }
        REQUIRE(wire_decode(&flight->packet, flight->bytes, size) == 0, "a packet is malformed");
    }

    struct end *end = node_find(flight->to, flight->packet.dest_qpn);

    trace_packet("took", &flight->packet);
    if (end)
        hca_receive(&end->qp, &flight->packet, &path, &flight->from->route);
}

static void deliver(struct flight *flight)
{
    if (flight->is_cm)
        deliver_cm(flight);
    else
        deliver_packet(flight);
    node_wake(flight->to);
    if ((*queued(flight->from, flight->to))-- >= network.room && sim.is_local)
        node_wake(flight->from);
    timer_destroy(&network.flights, &flight->arrival);
    free(flight);
}

void network_run(uint64_t duration)
{
    uint64_t until = duration == TIME_NEVER ? TIME_NEVER - 1 : sim.now + duration;

    for (unsigned steps = 0;; steps++) {
        uint64_t arrival = timers_next_deadline(&network.flights);
        struct node *next = sim.nodes;

        for (struct node *node = sim.nodes; node < sim.nodes + NODES; node++)
            if (node->wakes_at < next->wakes_at)
                next = node;
        if (MIN(arrival, next->wakes_at) > until)
            break;
        REQUIRE(steps < MAX_STEPS, "the traffic never ends");
        sim.now = MAX(sim.now, MIN(arrival, next->wakes_at));
        if (arrival <= next->wakes_at)
            deliver(
                container_of(timers_pop_due(&network.flights, sim.now), struct flight, arrival));
        else
            node_serve(next);
    }
    if (duration != TIME_NEVER)
        sim.now = until;
}
