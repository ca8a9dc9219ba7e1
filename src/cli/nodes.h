#pragma once

#include "fabric/fabric.h"

#include <jansson.h>

/* The table of the fabric at `path`, which is empty if it has none yet. Exits on failure. */
const struct node_table *view_nodes(const char *path);

/* False while the fabric is only the host itself. */
bool nodes_are_worth_showing(const struct node_table *table);

/* The number of the node with a name. Exits if there is none. */
unsigned require_node(const struct node_table *table, const char *name);

/* An array, by number: each node's name and addresses, and on InfiniBand its ports. */
json_t *describe_nodes(const char *path, const struct node_table *table);
