/* softhca counters: what the processes of a fabric have done, summed for each device. */
#include "cli/cli.h"
#include "cli/nodes.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int print_help(const struct setting *fabric_option)
{
    puts("Usage: softhca counters [--fabric NAME] [--node NAME] [--json]\n"
         "Print each device's counters, summed over a fabric's processes, past and present.\n"
         "If it has nodes, each one's follow.\n");
    print_option(fabric_option);
    puts("  --node NAME\n"
         "      only those of this node\n"
         "  --json\n"
         "      print an object of devices, each an object of counters");
    return EXIT_SUCCESS;
}

static json_t *describe_device(const struct port_counters *counters)
{
    json_t *device = json_object();

#define X(name) json_object_set_new(device, #name, json_integer((json_int_t)counters->name));
    PORT_COUNTERS(X)
#undef X
    return device;
}

/* The devices that are set here, and any other that has counted something. */
static json_t *describe_devices(const struct port_counters totals[COUNTER_SLOTS], unsigned count,
                                bool is_mlx5)
{
    static const struct port_counters unused;
    json_t *devices = json_object();

    for (unsigned i = 0; i < COUNTER_SLOTS; i++) {
        if (i >= count && memcmp(&totals[i], &unused, sizeof(unused)) == 0)
            continue;

        char name[16];

        json_object_set_new(devices, fabric_device_name(i, is_mlx5, name),
                            describe_device(&totals[i]));
    }
    return devices;
}

static void print_text(const char *node, json_t *devices)
{
    const char *device_name, *name;
    json_t *device, *value;

    json_object_foreach (devices, device_name, device) {
        printf("%s%s%s\n", device_name, node ? " on " : "", node ?: "");
        json_object_foreach (device, name, value)
            printf("  %-24s %" JSON_INTEGER_FORMAT "\n", name, json_integer_value(value));
    }
}

/* The sums over the nodes from `first` up to `end`. */
static json_t *describe_sums(const char *path, const struct node_table *table, unsigned first,
                             unsigned end, const struct settings *settings)
{
    struct port_counters totals[COUNTER_SLOTS] = {0};
    bool is_mlx5 = settings->mlx5;

    for (unsigned node = first; node < end; node++) {
        is_mlx5 |= table->nodes[node].has_had_mlx5;
        if (fabric_add_counters(path, node, totals))
            exit(EXIT_FAILURE); /* it has said why */
    }
    return describe_devices(totals, settings->devices, is_mlx5);
}

static void print_counters(const char *path, const struct settings *settings, bool json)
{
    const struct node_table *table = view_nodes(path);
    unsigned first = *settings->node ? require_node(table, settings->node) : 0;
    unsigned end = *settings->node ? first + 1 : nodes_count(table);
    json_t *all = describe_sums(path, table, first, end, settings), *nodes = json_object(),
           *devices;
    char copy[NODE_NAME_SIZE];
    const char *name;

    for (unsigned node = 0; !*settings->node && nodes_are_worth_showing(table) && node < end;
         node++)
        json_object_set_new(nodes, nodes_name(table, node, copy),
                            describe_sums(path, table, node, node + 1, settings));
    if (json) {
        if (json_object_size(nodes))
            json_object_set(all, "nodes", nodes);
        json_dumpf(all, stdout, JSON_INDENT(2));
        putchar('\n');
    } else {
        print_text(NULL, all);
        json_object_foreach (nodes, name, devices)
            print_text(name, devices);
    }
    json_decref(nodes);
    json_decref(all);
}

int counters_main(int argc, char **argv)
{
    const struct setting *fabric_option = find_option("--fabric");
    char path[PATH_MAX];
    struct settings settings;
    bool json = false;

    for (int at = 1; at < argc;) {
        if (is_help(argv[at]))
            return print_help(fabric_option);
        if (find_option(argv[at]) == fabric_option ||
            find_option(argv[at]) == find_option("--node")) {
            at = take_option(find_option(argv[at]), argv, at);
        } else if (strcmp(argv[at], "--json") == 0) {
            json = true;
            at++;
        } else {
            refuse_argument(argv[0], argv[at]);
        }
    }
    load_settings(&settings);
    if (fabric_directory(&settings, path))
        return EXIT_FAILURE; /* it has said why */
    print_counters(path, &settings, json);
    return EXIT_SUCCESS;
}
