/* Whole InfiniBand packets: the local route header, a GRH if the path has one, and both CRCs. */
#pragma once

#include "wire/address.h"
#include "wire/packet.h"

#define WIRE_LRH_SIZE  8
#define WIRE_VCRC_SIZE 2
#define WIRE_MAX_INFINIBAND_SIZE                                                                   \
    (WIRE_LRH_SIZE + WIRE_GRH_SIZE + WIRE_MAX_HEADERS_SIZE + WIRE_MAX_MTU + WIRE_ICRC_SIZE +       \
     WIRE_VCRC_SIZE)

/* Writes a packet as it leaves on `path`, and returns its size. QP0's go on lane 15. */
size_t wire_infiniband_encode(const struct wire_path *path, const struct wire_packet *packet,
                              const struct iovec *pieces, unsigned piece_count,
                              uint8_t bytes[WIRE_MAX_INFINIBAND_SIZE]);

/*
 * Reads a packet up to the end of its ICRC, which is not checked, and the path on which it leaves.
 * Returns 0 or -EBADMSG.
 */
int wire_infiniband_decode(const uint8_t *bytes, size_t size, struct wire_path *path,
                           struct wire_packet *packet);
