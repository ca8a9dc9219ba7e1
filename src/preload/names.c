/* A stand-in for getaddrinfo(), so that a node made with --node can be reached by its name. */
#include "fabric/fabric.h"
#include "preload/preload.h"

#include <arpa/inet.h>
#include <netdb.h>

NEXT(getaddrinfo)

/* Returns whether the fabric has such a node. A fabric that is not there is not made. */
static OUT_OF_LINE bool find_address(const char *name, char text[INET_ADDRSTRLEN])
{
    struct settings settings = {0};
    const struct node_table *table;
    char path[PATH_MAX];

    if (!process_settings() || parse_node_name(settings.node, name))
        return false;
    fabric_path(process_settings(), path);
    if (nodes_view(path, &table))
        return false;

    int node = nodes_with_key(table, node_key(&settings));
    struct wire_gid address = nodes_named_address(MAX(node, 0), 0);

    nodes_end_view(table);
    return node >= 0 && inet_ntop(AF_INET, address.bytes + 12, text, INET_ADDRSTRLEN);
}

/* The resolver comes first: containers may be called as their nodes are, and need real addresses.
 */
EXPORT int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                       struct addrinfo **result)
{
    int error = next_getaddrinfo()(name, service, hints, result), saved_errno = errno;
    char address[INET_ADDRSTRLEN];
    bool is_node = error && name && !(hints && (hints->ai_flags & AI_NUMERICHOST)) &&
                   find_address(name, address);

    errno = saved_errno;
    return is_node ? next_getaddrinfo()(address, service, hints, result) : error;
}
