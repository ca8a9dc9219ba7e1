/*
 * The agents that every subnet has without a process: those for subnet management and for
 * performance at each port, and with the internal manager the administrator at the switch. Each is
 * a function of the subnet's records and a request.
 *
 * The caller holds the fabric's lock if agent_may_write() says so. Otherwise the records may change
 * during the call, and so every number from them is checked before it is used as an index.
 */
#pragma once

#include "base/counters.h"
#include "mad/exchange.h"
#include "port/subnet.h"
#include "wire/smp.h"

/* An *end* is numbered as in subnet_end(): 0 is the switch, and any other the adapter there. */
struct agent_call {
    struct subnet *subnet;
    unsigned end;   /* where the request has arrived */
    unsigned entry; /* and through which of that node's ports */
    unsigned requester;
    uint64_t life; /* of the member that asks */
    uint64_t now;
    bool ignores_key; /* a driver may ask its own card so */

    void *owner;
    void (*read_counters)(const struct agent_call *call, const struct subnet_link *link,
                          struct port_counters *counters);
    bool (*is_alive)(const struct agent_call *call, uint64_t life);

    bool has_news; /* set after a change that the members must hear of */
};

static inline bool agent_may_write(const struct wire_mad_header *request)
{
    return request->method == WIRE_MAD_SET ||
           (request->management_class == WIRE_SA_CLASS && request->attribute == WIRE_SA_MEMBER);
}

/* A port of the node that is called, or NULL. An adapter takes 0 for the port of arrival. */
static inline struct subnet_port *agent_port(const struct agent_call *call, uint32_t number)
{
    if (call->end)
        return number <= 1 ? &call->subnet->links[call->end].adapter : NULL;
    return number <= SUBNET_PORTS ? &call->subnet->links[number].at_switch : NULL;
}

/* These two turn a request into its answer, or return false if it gets none. */
bool subnet_agent_answer(struct agent_call *call, uint8_t mad[WIRE_MAD_SIZE]);
bool performance_agent_answer(struct agent_call *call, uint8_t mad[WIRE_MAD_SIZE]);

/* Returns the answer, which lacks only its address; or NULL. */
struct mad_message *administrator_answer(struct agent_call *call, const uint8_t mad[WIRE_MAD_SIZE]);

/* The rest are for the agents themselves. Those that take `data` return a status. */

/* subnet_agent.c: fills zeroed data as a Get would, but without a test of the M_Key. */
uint16_t subnet_agent_get(const struct agent_call *call, uint16_t attribute, uint32_t modifier,
                          uint8_t data[WIRE_SMP_DATA_SIZE]);

/* port_info.c */
uint16_t port_info_get(const struct agent_call *call, uint32_t modifier, uint8_t *data);
uint16_t port_info_set(struct agent_call *call, uint32_t modifier, const uint8_t *data);

/* performance.c: of a port that agent_port() knows, since the resets. The mask has tallies' bits.
 */
void tallies_read(const struct agent_call *call, uint32_t number, uint64_t tallies[PORT_TALLIES]);
void tallies_reset(const struct agent_call *call, uint32_t number, unsigned mask);
