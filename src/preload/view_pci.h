/* The PCI functions in the view. Topology code wants each device to have one. */
#pragma once

#include "node/devices.h"
#include "node/grafts.h"
#include "preload/tree.h"

void view_describe_bus(struct tree *tree);

/* `function` is its directory within /sys. */
void view_describe_function(struct tree *tree, const char *function, const struct device *device);
