/* What a device says that it is, in the queries and in sysfs alike. */
#pragma once

#include "port/devices.h"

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

#define IDENTITY_PORT_CAPABILITIES (IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS)

enum physical_state { PHYSICAL_DISABLED = 3, PHYSICAL_LINK_UP = 5 };
