/* Where in the fabric an IP address leads. */
#pragma once

#include "wire/address.h"

struct cm_site {
    int node; /* negative for a card's address, or one outside the fabric */
    unsigned device;
    bool is_ours; /* the node */
};

/*
 * The addresses of a network namespace belong to all the nodes in it. One of those leads to the
 * node that has the service there.
 */
struct cm_site cm_site_of(const struct wire_gid *ip, uint64_t service);
