/* IP addresses as the connection manager uses them: which device has one, and the path to it. */
#pragma once

#include "node/devices.h"

#include <netinet/in.h>

struct cm_address {
    struct wire_gid ip;
    uint32_t scope;
    uint16_t port;
    sa_family_t family; /* as the program gave it; AF_UNSPEC for no address */
};

/* The socket address may be of either family, or none. Returns 0 or -EAFNOSUPPORT. */
int cm_address_from_socket(struct cm_address *address, const struct sockaddr_in6 *socket);
void cm_address_to_socket(const struct cm_address *address, struct sockaddr_in6 *socket);

/* The wildcard or the loopback address, of the family that `like` has. */
struct wire_gid cm_any_ip(const struct wire_gid *like);
struct wire_gid cm_loopback_ip(const struct wire_gid *like);
bool cm_ip_is_any(const struct wire_gid *ip);
bool cm_ip_is_loopback(const struct wire_gid *ip);

/*
 * Whether this is the address of a device after the first. Those are in 127/8, but are not treated
 * as loopback.
 */
bool cm_ip_names_later_device(const struct wire_gid *ip);

/* The device for an id that is not bound to another device's address. */
const struct device *cm_default_device(void);

/* The RoCEv2 GID of a device that is the address, or else is most like it. */
unsigned cm_gid_index_for(const struct device *device, const struct wire_gid *ip);

/* The device with this address, else the first if the host has the address, else NULL. */
const struct device *cm_device_of(const struct wire_gid *ip);

/* Checks an address for a bind, and finds the device that this gives the id, or NULL. */
int cm_device_to_bind(const struct cm_address *address, const struct device **device);

/*
 * The path from a device to an address or a group. If an address of this host is no device's GID,
 * the most similar GID is used. A source equal to the destination means any source. Returns 0 or
 * -ENETUNREACH, and logs why.
 */
int cm_find_path(const struct device *device, const struct wire_gid *source,
                 const struct wire_gid *destination, struct wire_path *path);
