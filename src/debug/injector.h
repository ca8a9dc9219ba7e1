/*
 * This folder has what a user turns on to see or provoke a failure: fault rules (fault_rules.h),
 * the injector, capture (capture.h) and explanations (explain.h). It sits on the edge between the
 * engine and the links, and is off the data path unless it is asked for. It takes no lock.
 *
 * The injector applies the packet rules to each outgoing packet, and captures those that get
 * through. A packet that it holds points to its QP, so injector_end_qp() must come before that is
 * freed.
 */
#pragma once

#include "base/list.h"
#include "debug/fault_rules.h"
#include "hca/qp.h"

#include <sys/uio.h>

/* A single packet that is being sent. */
struct outbound {
    struct hca_qp *sender;
    uint16_t generation; /* of the sender, when it sent the packet */
    const struct wire_path *path;
    const struct wire_packet *packet;
    const struct iovec *pieces;
    unsigned piece_count;
    struct port_counters *counters;
};

/* The owner sets the first three fields, and calls list_init() on `held`. */
struct injector {
    struct fault_rules rules;
    int capture; /* or -1 */
    /* Puts a packet on the real link. Returns 0 or -EAGAIN. */
    int (*emit)(struct injector *injector, const struct outbound *outbound);

    struct list held; /* by the time when they are due */
    unsigned held_count;
    struct held_packet *overtaken; /* leaves after the next packet */
    uint64_t resume_at;            /* when a rate lets the last refused packet pass; or 0 */
};

/* Returns 0, or -EAGAIN, and then the packet has not counted for any rule. */
int injector_send(struct injector *injector, const struct outbound *outbound, uint64_t now);

/* Sends the held packets that are due. Returns when the next is, or TIME_NEVER. */
uint64_t injector_advance(struct injector *injector, uint64_t now);

/*
 * Removes all the held packets of a QP. Reliable requests have not completed, so they are dropped.
 * The others have been reported as sent or done, so they are sent now.
 */
void injector_end_qp(struct injector *injector, const struct hca_qp *qp);
