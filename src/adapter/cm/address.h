/* Addresses as the connection manager uses them: which device has one, and the path to it. */
#pragma once

#include "adapter/cm/site.h"
#include "node/devices.h"

#include <netinet/in.h>

struct cm_address {
    struct wire_gid ip; /* for AF_IB, a GID */
    uint32_t scope;
    uint16_t port;
    sa_family_t family; /* as the program gave it; AF_UNSPEC for no address */

    /* AF_IB */
    uint16_t pkey;
    uint64_t service, service_mask;
};

/* The socket address may be of either family, or none. Returns 0 or -EAFNOSUPPORT. */
int cm_address_from_socket(struct cm_address *address, const struct sockaddr_in6 *socket);
void cm_address_to_socket(const struct cm_address *address, struct sockaddr_in6 *socket);

/* The wildcard or the loopback address, of the family that `like` has. */
struct wire_gid cm_any_ip(const struct wire_gid *like);
struct wire_gid cm_loopback_ip(const struct wire_gid *like);
bool cm_ip_is_any(const struct wire_gid *ip);

/* Named nodes have their addresses in 127/8, but those are not loopback. */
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

/* The device at the local end of a path, on either link layer; or NULL. */
const struct device *cm_device_at(const struct wire_path *path);

/* Where a port has a partition, preferably as a full member; or else 0. */
unsigned cm_pkey_index(const struct port *port, uint16_t pkey);

/* Checks an address for a bind, and finds the device that this gives the id, or NULL. */
int cm_device_to_bind(const struct cm_address *address, const struct device **device);

/*
 * The path from a device to an address at a site, or to a group. On RoCE, if an address in the
 * fabric is no device's GID, the most similar GID is used. On InfiniBand the path has only its
 * GIDs, until the administrator has been asked. A source equal to the destination means any source.
 * Returns 0 or -ENETUNREACH, and logs why.
 */
int cm_find_path(const struct device *device, const struct cm_address *source,
                 const struct cm_address *destination, struct cm_site site, struct wire_path *path);

/* The same for an id that is only bound. */
int cm_start_path(const struct device *device, const struct cm_address *source,
                  struct wire_path *path);
