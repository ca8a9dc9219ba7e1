/*
 * The invariant CRC, which ends every RoCE packet. It covers the network and transport headers,
 * less the fields that a router may change, and the padded payload. It is stored little-endian.
 * No size here counts the ICRC itself.
 */
#pragma once

#include "wire/address.h"

/*
 * The ICRC of a packet as it is on the wire. `network` starts at the GRH (RoCE v1), or at an IPv6
 * header or an IPv4 header without options (RoCE v2). `size` reaches at least to the BTH's end.
 */
uint32_t wire_icrc(enum wire_protocol version, const uint8_t *network, size_t size);

/* What the ICRC covers of the headers that a UDP socket adds. IPv4 packets have DF set. */
struct wire_envelope {
    struct wire_gid source, destination; /* both IPv4, or both IPv6 */
    uint16_t source_port;
    uint16_t ipv4_id;
};

/* The ICRC of a RoCE v2 packet, given from its BTH on. `size` is a multiple of 4 that fits UDP. */
uint32_t wire_icrc_in_envelope(const struct wire_envelope *envelope, const uint8_t *transport,
                               size_t size);

/* Up to this size one call is faster than the steps below, since short pieces are slow to sum. */
#define WIRE_ICRC_SHORT_PACKET 256

/*
 * The same in steps: up to the BTH's end, and then the rest, which may be copied in the same pass.
 */
uint32_t wire_icrc_begin(const struct wire_envelope *envelope, const uint8_t *transport,
                         size_t size);
uint32_t wire_icrc_add(uint32_t icrc, const uint8_t *bytes, size_t size, uint8_t *copy);

/*
 * Checks the ICRC that follows those `size` bytes. A socket hides the IPv4 id, so the envelope's is
 * only a guess that saves time: it becomes the one id that makes the ICRC right, if there is one.
 * That leaves a 16-bit check for IPv4, and all 32 bits for IPv6.
 */
bool wire_icrc_check(struct wire_envelope *envelope, const uint8_t *transport, size_t size);
