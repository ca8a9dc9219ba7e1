#include "preload/linux_counters.h"

#include "base/util.h"

enum { NONE = -1 };

const struct linux_counter linux_counters[] = {
#define AT(counter)                       offsetof(struct port_counters, counter)
#define COUNTER(directory, name, counter) {directory, #name, AT(counter), NONE, 1},
#define STANDARD(name)                    COUNTER("counters", name, name)
#define HARDWARE(name)                    COUNTER("hw_counters", name, name)
/* These count errors of cables, switches and InfiniBand's lanes, and so stay 0. */
#define NEVER(name) {"counters", #name, NONE, NONE, 1},
    /* clang-format off */
    {"counters", "port_xmit_data", AT(port_xmit_bytes), NONE, 4},
    {"counters", "port_rcv_data", AT(port_rcv_bytes), NONE, 4},
    {"counters", "unicast_xmit_packets", AT(port_xmit_packets), AT(multicast_xmit_packets), 1},
    {"counters", "unicast_rcv_packets", AT(port_rcv_packets), AT(multicast_rcv_packets), 1},
    STANDARD(multicast_xmit_packets)
    STANDARD(multicast_rcv_packets)
    STANDARD(port_xmit_packets)
    STANDARD(port_rcv_packets)
    STANDARD(port_xmit_discards)
    STANDARD(port_rcv_errors)
    STANDARD(link_downed)
    COUNTER("counters", port_rcv_constraint_errors, pkey_violations)
    NEVER(port_xmit_constraint_errors)
    NEVER(symbol_error)
    NEVER(link_error_recovery)
    NEVER(port_rcv_remote_physical_errors)
    NEVER(port_rcv_switch_relay_errors)
    NEVER(local_link_integrity_errors)
    NEVER(excessive_buffer_overrun_errors)
    NEVER(VL15_dropped)
    NEVER(port_xmit_wait)
    HARDWARE(duplicate_request)
    HARDWARE(implied_nak_seq_err)
    HARDWARE(local_ack_timeout_err)
    HARDWARE(out_of_buffer)
    HARDWARE(out_of_sequence)
    HARDWARE(packet_seq_err)
    HARDWARE(req_cqe_error)
    HARDWARE(resp_cqe_error)
    HARDWARE(rnr_nak_retry_err)
    COUNTER("hw_counters", roce_adp_retrans, retransmissions)
    COUNTER("hw_counters", rx_icrc_encapsulated, icrc_errors)
    {0},
    /* clang-format on */
};

static uint64_t counter_at(const struct port_counters *counters, int offset)
{
    return offset == NONE ? 0 : *(const uint64_t *)((const char *)counters + offset);
}

/* The counters are read one after another, so the one to subtract may be the larger. */
uint64_t linux_counter_value(const struct linux_counter *counter,
                             const struct port_counters *counters)
{
    uint64_t whole = counter_at(counters, counter->offset),
             part = counter_at(counters, counter->less);

    return (whole - MIN(whole, part)) / counter->unit;
}
