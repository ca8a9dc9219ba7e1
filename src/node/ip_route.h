/* What the kernel's routing table says of a path. */
#pragma once

#include "node/devices.h"

/* What Linux puts in place of a unicast path's hop limit, unless the route has its own. */
#define IP_ROUTE_HOP_LIMIT 64

/*
 * Whether a path to another host is known to lead nowhere. Nothing is sent. Returns false if the
 * kernel cannot be asked. Keeps errno.
 */
bool ip_route_is_missing(const struct device *device, const struct wire_path *path);
