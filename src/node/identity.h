/* What a device says that it is, in the queries and in sysfs alike. */
#pragma once

#include "node/devices.h"

#define DEVICE_PORT 1 /* the number of each device's only port */

/* The locally administered bit is set, so the IEEE gives this OUI to nobody. */
#define IDENTITY_VENDOR 0x025348

struct identity {
    const char *prefix; /* of the devices' names */
    uint32_t vendor, hardware;
    uint16_t pci_vendor, part;
    const char *firmware; /* NULL for softhca's version */
    const char *type, *board;
};

/* With --mlx5 it is a ConnectX-5's, since middleware picks its transports by the ids. */
static inline const struct identity *identity(void)
{
    static const struct identity
        own = {DEVICE_PREFIX, IDENTITY_VENDOR, 1,        0xffff /* no vendor's */, 1,
               NULL,          "softhca",       "softhca"},
        mlx5 = {MLX5_DEVICE_PREFIX, 0x02c9, 0, 0x15b3, 4119, "16.35.2000", "MT4119", "softhca"};

    return process_settings()->mlx5 ? &mlx5 : &own;
}

#define IDENTITY_FIRMWARE (identity()->firmware ?: SOFTHCA_VERSION)

/* The port is nominally four EDR lanes. Middleware ranks transports by this. */
#define IDENTITY_WIDTH_CODE 2
#define IDENTITY_SPEED_CODE 32
#define IDENTITY_GBPS       100

static inline uint32_t identity_port_capabilities(const struct port *port)
{
    enum { IP_BASED_GIDS = 1 << 26 };

    return port->subnet ? port_record(port)->capabilities : PORT_HAS_CM | IP_BASED_GIDS;
}
