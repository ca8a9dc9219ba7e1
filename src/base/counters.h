/* What a port counts. Names follow Linux's where it has one. */
#pragma once

#include <stdint.h>

#define PORT_COUNTERS(X)                                                                           \
    X(sent_messages)     /* requests completed without error, signaled or not */                   \
    X(sent_bytes)        /* their lengths, READs included */                                       \
    X(received_messages) /* receives completed without error */                                    \
    X(received_bytes)                                                                              \
    X(port_xmit_packets) /* a burst counts as all of its packets */                                \
    X(port_rcv_packets)                                                                            \
    X(multicast_xmit_packets)                                                                      \
    X(multicast_rcv_packets)                                                                       \
    X(link_downed)                                                                                 \
    X(port_xmit_bytes) /* of payload, however it travels */                                        \
    X(port_rcv_bytes)                                                                              \
    X(direct_bytes)    /* copied straight from one process to another */                           \
    X(zero_copy_bytes) /* those of them that took no system call */                                \
    X(cm_sent_messages)                                                                            \
    X(cm_received_messages)                                                                        \
    X(retransmissions)                                                                             \
    X(local_ack_timeout_err)                                                                       \
    X(packet_seq_err) /* sequence NAKs received */                                                 \
    X(implied_nak_seq_err)                                                                         \
    X(rnr_nak_retry_err) /* RNR NAKs received */                                                   \
    X(out_of_sequence)                                                                             \
    X(duplicate_request)                                                                           \
    X(out_of_buffer) /* no receive was posted */                                                   \
    X(qkey_violations)                                                                             \
    X(pkey_violations)                                                                             \
    X(wrong_source)      /* for a connected QP, but not from its peer */                           \
    X(no_receiver)       /* for a QP that is absent, not ready or of another type */               \
    X(port_rcv_errors)   /* malformed */                                                           \
    X(recalled_requests) /* from the ring of a target that was slow to execute them */             \
    X(moved_qps)         /* to the shard of the thread that uses them */                           \
    X(detoured_packets)  /* for one of those, by the shard that it had left */                     \
    X(passed_on_packets) /* from the network, and for another process */                           \
    X(icrc_errors)                                                                                 \
    X(port_xmit_discards) /* unreachable, or a datagram to a stalled peer */                       \
    X(injected_faults)    /* packets, requests and calls that a rule struck */                     \
    X(req_cqe_error)                                                                               \
    X(resp_cqe_error)

struct port_counters {
#define X(name) uint64_t name;
    PORT_COUNTERS(X)
#undef X
};
