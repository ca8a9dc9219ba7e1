/* softhca ps: the processes of a fabric, and their objects. */
#include "cli/cli.h"
#include "cli/inspect.h"
#include "cli/nodes.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int print_help(const struct setting *fabric_option)
{
    puts("Usage: softhca ps [--fabric NAME] [--json]\n"
         "List a fabric's nodes and processes, with their QPs, CQs, SRQs and regions, even if they "
         "are "
         "stopped.\n");
    print_option(fabric_option);
    puts("  --json\n"
         "      print an object with a list of processes, and one of nodes");
    return EXIT_SUCCESS;
}

static long long number(const json_t *object, const char *name)
{
    return json_integer_value(json_object_get(object, name));
}

static const char *text(const json_t *object, const char *name)
{
    return json_string_value(json_object_get(object, name));
}

static const char *if_set(const json_t *object, const char *name, const char *words)
{
    return json_is_true(json_object_get(object, name)) ? words : "";
}

static void print_qp(const json_t *qp)
{
    printf("  QP %#08llx  %s  %s %-5s", number(qp, "qpn"), text(qp, "device"), text(qp, "type"),
           text(qp, "state"));
    if (json_object_get(qp, "peer_lid"))
        printf("  peer %#08llx at LID %lld", number(qp, "peer_qpn"), number(qp, "peer_lid"));
    else if (text(qp, "peer_gid"))
        printf("  peer %#08llx at %s", number(qp, "peer_qpn"), text(qp, "peer_gid"));
    if (json_object_get(qp, "send_depth"))
        printf("  sends %lld/%lld (%lld outstanding)  receives %lld/%lld  retries %lld  RNR %lld",
               number(qp, "send_slots_used"), number(qp, "send_depth"),
               number(qp, "sends_outstanding"), number(qp, "receives_posted"),
               number(qp, "receive_depth"), number(qp, "retries"), number(qp, "rnr_retries"));
    putchar('\n');
    if (text(qp, "last_error"))
        printf("     last error: %s\n", text(qp, "last_error"));
}

static void print_queue(const char *kind, const json_t *queue)
{
    printf("  %s %lld  %s  entries %lld/%lld", kind, number(queue, "number"), text(queue, "device"),
           number(queue, "entries"), number(queue, "depth"));
    printf("%s%s\n", if_set(queue, "armed", "  armed"), if_set(queue, "failed", "  failed"));
}

static void print_process(const json_t *process)
{
    const json_t *item;
    size_t i;

    printf("pid %lld  %s%s%s\n", number(process, "pid"), text(process, "command"),
           if_set(process, "card", "  (a card)"), if_set(process, "stopped", "  (stopped)"));
    if (!json_object_get(process, "qps"))
        puts("  (its objects cannot be seen from here)");
    json_array_foreach (json_object_get(process, "qps"), i, item)
        print_qp(item);
    json_array_foreach (json_object_get(process, "cqs"), i, item)
        print_queue("CQ", item);
    json_array_foreach (json_object_get(process, "srqs"), i, item)
        print_queue("SRQ", item);
    json_array_foreach (json_object_get(process, "regions"), i, item)
        printf("  %s %#010llx  PD %lld  %s  %lld bytes at %s\n", text(item, "kind"),
               number(item, "rkey"), number(item, "pd"), text(item, "access"),
               number(item, "length"), text(item, "address"));
}

static void print_node(const json_t *node)
{
    const json_t *item;
    size_t i;

    printf("node %s", text(node, "name"));
    json_array_foreach (json_object_get(node, "addresses"), i, item)
        printf("  %s", json_string_value(item));
    putchar('\n');
    json_array_foreach (json_object_get(node, "ports"), i, item)
        printf("  %s  GUID %s  LID %lld  %s\n", text(item, "device"), text(item, "guid"),
               number(item, "lid"), text(item, "state"));
}

static void print_text(const json_t *all, bool shows_nodes)
{
    const json_t *node, *process;
    size_t i, j;

    json_array_foreach (json_object_get(all, "nodes"), i, node) {
        if (shows_nodes || json_object_get(node, "ports"))
            print_node(node);
        json_array_foreach (json_object_get(all, "processes"), j, process)
            if (json_equal(json_object_get(process, "node"), json_object_get(node, "name")))
                print_process(process);
    }
}

int ps_main(int argc, char **argv)
{
    const struct setting *fabric_option = find_option("--fabric");
    struct settings settings;
    struct fabric fabric;
    bool json = false;
    pid_t pid;

    for (int at = 1; at < argc;) {
        if (is_help(argv[at]))
            return print_help(fabric_option);
        if (find_option(argv[at]) == fabric_option)
            at = take_option(fabric_option, argv, at);
        else if ((json = strcmp(argv[at], "--json") == 0))
            at++;
        else
            refuse_argument(argv[0], argv[at]);
    }
    load_settings(&settings);
    if (fabric_open(&fabric, &settings))
        return EXIT_FAILURE;

    const struct node_table *table = view_nodes(fabric.path);
    json_t *processes = json_array();
    char name[NODE_NAME_SIZE];

    for (int member = -1; (member = fabric_next_member(&fabric, member, &pid)) >= 0;) {
        json_t *process = inspect_member(&fabric, member, pid);

        if (!process)
            continue;
        json_object_set_new(process, "node",
                            json_string(nodes_name(table, nodes_of_member(table, member), name)));
        json_array_append_new(processes, process);
    }

    json_t *all =
        json_pack("{so so}", "processes", processes, "nodes", describe_nodes(fabric.path, table));

    if (json) {
        json_dumpf(all, stdout, JSON_INDENT(2));
        putchar('\n');
    } else {
        print_text(all, nodes_are_worth_showing(table));
        if (!json_array_size(processes))
            printf("no process is running in fabric '%s'\n", settings.fabric);
    }
    json_decref(all);
    return EXIT_SUCCESS;
}
