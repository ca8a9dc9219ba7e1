/* What a device says that it is, in the queries and in sysfs alike. */
#pragma once

#include "node/devices.h"

#define DEVICE_PORT 1 /* the number of each device's only port */

/* The locally administered bit is set, so the IEEE gives this OUI to nobody. */
#define IDENTITY_VENDOR   0x025348
#define IDENTITY_PART     1
#define IDENTITY_HARDWARE 1
#define IDENTITY_FIRMWARE SOFTHCA_VERSION
#define IDENTITY_BOARD    "softhca"

/* The port is nominally four EDR lanes. Middleware ranks transports by this. */
#define IDENTITY_WIDTH_CODE 2
#define IDENTITY_SPEED_CODE 32
#define IDENTITY_GBPS       100

static inline uint32_t identity_port_capabilities(const struct port *port)
{
    enum { IP_BASED_GIDS = 1 << 26 };

    return port->subnet ? port_record(port)->capabilities : PORT_HAS_CM | IP_BASED_GIDS;
}
