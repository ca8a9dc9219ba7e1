/*
 * The performance management agent: chapter 16.1 of the specification. The counters themselves are
 * the members', and never go back. So a reset only notes where they stand.
 */
#include "base/bytes.h"
#include "mad/agents.h"
#include "wire/fields.h"

enum {
    VERSION = 1,
    DATA_AT = 64,
    PORT_AT = 1,
    SELECTION_AT = 2,
    FIRST_COUNTER_AT = 4,
    COUNTERS = 0x12,
    WIDE_COUNTERS = 0x1d,
    HAS_WIDE_COUNTERS = 1 << 9,
};

/* The others count faults of cables and lanes, and so stay 0. */
static const struct counter {
    uint16_t attribute;
    uint8_t tally, selection_bit, byte, bits;
} counters[] = {
    {COUNTERS, TALLY_DOWNS, 2, 7, 8},
    {COUNTERS, TALLY_RECEIVE_ERRORS, 3, 8, 16},
    {COUNTERS, TALLY_DISCARDS, 6, 14, 16},
    {COUNTERS, TALLY_CONSTRAINT_ERRORS, 8, 17, 8},
    {COUNTERS, TALLY_SENT_WORDS, 12, 24, 32},
    {COUNTERS, TALLY_RECEIVED_WORDS, 13, 28, 32},
    {COUNTERS, TALLY_SENT_PACKETS, 14, 32, 32},
    {COUNTERS, TALLY_RECEIVED_PACKETS, 15, 36, 32},
    {WIDE_COUNTERS, TALLY_SENT_WORDS, 0, 8, 64},
    {WIDE_COUNTERS, TALLY_RECEIVED_WORDS, 1, 16, 64},
    {WIDE_COUNTERS, TALLY_SENT_PACKETS, 2, 24, 64},
    {WIDE_COUNTERS, TALLY_RECEIVED_PACKETS, 3, 32, 64},
    {WIDE_COUNTERS, TALLY_SENT_UNICAST, 4, 40, 64},
    {WIDE_COUNTERS, TALLY_RECEIVED_UNICAST, 5, 48, 64},
    {WIDE_COUNTERS, TALLY_SENT_MULTICAST, 6, 56, 64},
    {WIDE_COUNTERS, TALLY_RECEIVED_MULTICAST, 7, 64, 64},
};

/* Counters are read one after another, so the one to subtract may be the larger. */
static uint64_t less(uint64_t whole, uint64_t part)
{
    return whole - MIN(whole, part);
}

/* A port of the switch receives what its adapter sends, and has no errors of its own. */
static void read_totals(const struct agent_call *call, uint32_t number,
                        uint64_t totals[PORT_TALLIES])
{
    const struct subnet_link *link = &call->subnet->links[call->end ?: number];
    struct port_counters counted = {0};
    unsigned out = !call->end, in = !out; /* each "received" tally follows its "sent" one */

    memset(totals, 0, PORT_TALLIES * sizeof(*totals));
    if (link->node_key)
        call->read_counters(call, link, &counted);
    totals[TALLY_SENT_WORDS + out] = counted.port_xmit_bytes / 4;
    totals[TALLY_SENT_WORDS + in] = counted.port_rcv_bytes / 4;
    totals[TALLY_SENT_PACKETS + out] = counted.port_xmit_packets;
    totals[TALLY_SENT_PACKETS + in] = counted.port_rcv_packets;
    totals[TALLY_SENT_UNICAST + out] =
        less(counted.port_xmit_packets, counted.multicast_xmit_packets);
    totals[TALLY_SENT_UNICAST + in] = less(counted.port_rcv_packets, counted.multicast_rcv_packets);
    totals[TALLY_SENT_MULTICAST + out] = counted.multicast_xmit_packets;
    totals[TALLY_SENT_MULTICAST + in] = counted.multicast_rcv_packets;
    totals[TALLY_DOWNS] = agent_port(call, number)->downs;
    if (!call->end)
        return;
    totals[TALLY_RECEIVE_ERRORS] = counted.port_rcv_errors;
    totals[TALLY_DISCARDS] = counted.port_xmit_discards;
    totals[TALLY_CONSTRAINT_ERRORS] = totals[TALLY_PKEY_VIOLATIONS] = counted.pkey_violations;
    totals[TALLY_QKEY_VIOLATIONS] = counted.qkey_violations;
}

void tallies_read(const struct agent_call *call, uint32_t number, uint64_t tallies[PORT_TALLIES])
{
    read_totals(call, number, tallies);
    for (unsigned i = 0; i < PORT_TALLIES; i++)
        tallies[i] = less(tallies[i], agent_port(call, number)->notes.baselines[i]);
}

void tallies_reset(const struct agent_call *call, uint32_t number, unsigned mask)
{
    uint64_t totals[PORT_TALLIES];

    if (mask)
        read_totals(call, number, totals);
    for (unsigned i = 0; i < PORT_TALLIES; i++)
        if (mask >> i & 1)
            agent_port(call, number)->notes.baselines[i] = totals[i];
}

static void reset(const struct agent_call *call, uint16_t attribute, const uint8_t *data)
{
    unsigned selection = load_be16(data + SELECTION_AT), mask = 0;

    for (const struct counter *at = counters; at < counters + ARRAY_SIZE(counters); at++)
        if (at->attribute == attribute)
            mask |= (selection >> at->selection_bit & 1) << at->tally;
    tallies_reset(call, data[PORT_AT], mask);
}

/* A counter stops at its highest value. */
static void report(const struct agent_call *call, uint16_t attribute, uint8_t *data)
{
    uint64_t tallies[PORT_TALLIES];

    tallies_read(call, data[PORT_AT], tallies);
    memset(data + FIRST_COUNTER_AT, 0, WIRE_MAD_SIZE - DATA_AT - FIRST_COUNTER_AT);
    for (const struct counter *at = counters; at < counters + ARRAY_SIZE(counters); at++)
        if (at->attribute == attribute)
            wire_put_bits(data, at->byte * 8, at->bits,
                          MIN(tallies[at->tally], UINT64_MAX >> (64 - at->bits)));
}

static uint16_t execute(struct agent_call *call, const struct wire_mad_header *request,
                        uint8_t *data)
{
    bool is_set = request->method == WIRE_MAD_SET;

    if (request->class_version != VERSION)
        return WIRE_MAD_BAD_VERSION;
    if (!is_set && request->method != WIRE_MAD_GET)
        return WIRE_MAD_BAD_METHOD;
    if (request->attribute == WIRE_CLASS_PORT_INFO && !is_set) {
        wire_class_port_info_encode(VERSION, HAS_WIDE_COUNTERS, 0, data);
        return WIRE_MAD_OK;
    }
    if (request->attribute != COUNTERS && request->attribute != WIDE_COUNTERS)
        return WIRE_MAD_BAD_ATTRIBUTE;
    if (!agent_port(call, data[PORT_AT]))
        return WIRE_MAD_BAD_VALUE;
    if (is_set)
        reset(call, request->attribute, data);
    report(call, request->attribute, data);
    return WIRE_MAD_OK;
}

bool performance_agent_answer(struct agent_call *call, uint8_t mad[WIRE_MAD_SIZE])
{
    struct wire_mad_header request = wire_mad_header_decode(mad);

    wire_mad_answer(mad, execute(call, &request, mad + DATA_AT));
    return true;
}
