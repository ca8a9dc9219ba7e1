/* The PCI functions in the view. Topology code wants each device to have one. */
#pragma once

#include "node/devices.h"
#include "preload/tree.h"

/* The devices have a domain to themselves, one in each slot. */
#define PCI_BUS  "ffff:00"
#define PCI_ROOT "devices/pci" PCI_BUS

/* Our bus, and the machine's own buses and functions, which share their directories with ours. */
void view_describe_bus(struct tree *tree);

/* `function` is its directory within /sys. */
void view_describe_function(struct tree *tree, const char *function, const struct device *device);
