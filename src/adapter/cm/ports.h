/* The connection manager's ports, which all processes of a node share. */
#pragma once

#include "adapter/cm/id.h"
#include "adapter/shard.h"

/* Claims the id's local address, and picks its port if that is 0. Returns 0 or -errno. */
int cm_port_bind(struct cm_id *id);

/*
 * Makes the id the port's only holder, as a listener must be (Linux's rdma_listen()). Returns 0 or
 * -errno.
 */
int cm_port_listen(struct cm_id *id);

/* Sets whether a wildcard covers only its own address family. Returns 0 or -errno. */
int cm_port_set_family_only(struct cm_id *id, bool is_family_only);

/* Harmless on an id that has no port. */
void cm_port_release(struct cm_id *id);

/* In a child: leaves the port to the parent. */
void cm_port_forget(struct cm_id *id);

/* This process's id that listens for a service at an address, or is only bound there; or NULL. */
struct cm_id *cm_port_find(uint64_t service, const struct wire_gid *ip);

/* The other member that has the service at the address on a node, or -ENOENT. */
int cm_port_holder(const struct shard *shard, unsigned node, uint64_t service,
                   const struct wire_gid *ip);

/* Marks the nodes that have the service at the address: with 2, or with 1 if by a wildcard. */
void cm_port_survey(uint64_t service, const struct wire_gid *ip, uint8_t claims[FABRIC_MAX_NODES]);
