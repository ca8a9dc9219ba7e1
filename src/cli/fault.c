/* softhca fault: rules for the processes of a running fabric. */
#include "cli/cli.h"
#include "cli/nodes.h"
#include "debug/capture.h"
#include "debug/fault_rules.h"
#include "fabric/rule_file.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define PATIENCE_MS 3000

static const char help[] =
    "Usage: softhca fault [--fabric NAME] RULE...\n"
    "Apply fault rules to the processes of a running fabric.\n\n"
    "A rule is a kind, then any conditions, joined by commas: drop=0.01,op=write\n\n"
    "  drop[=P]  duplicate[=P]  reorder[=P]  corrupt[=P]  delay=TIME    packets\n"
    "  rate=RATE                                    a slow link: 10mbit, 1gbit, ...\n"
    "  partition[=PID|=ADDRESS|=NODE]               cut it off, or each process\n"
    "  port-down  port-up  qp-fatal  cq-fatal  srq-fatal  device-fatal  events\n"
    "  device-removal  device-return  address-change\n"
    "  error=STATUS                                 a request fails: rem_access_err, ...\n"
    "  fail=VERB[,errno=NAME]                       a call fails: ibv_reg_mr, ...\n"
    "  clear[,node=NAME]                            forget all rules, or a node's; bring ports "
    "up\n\n"
    "  node=NAME  pid=N  device=N  qp=N  op=send|write|read|atomic|ack|response|cm   where\n"
    "  nth=N  every=N  count=N  chance=P                                             when\n";

void check_fault_rules(const char *text)
{
    struct fault_rules rules = {0};
    char problem[FAULT_PROBLEM_SIZE];

    if (!fault_rules_parse(&rules, text, problem))
        die(EXIT_USAGE, "%s", problem);
}

/* A capture file that no process has open is left from an earlier command. */
void prepare_capture(const char *path)
{
    struct settings settings;

    load_settings(&settings);

    int capture = capture_open_afresh(path, settings.link_layer);
    char *absolute = capture < 0 ? NULL : realpath(path, NULL);

    if (!absolute)
        exit(EXIT_USAGE);
    set_variable("SOFTHCA_PCAP", absolute);
    free(absolute);
    close(capture);
}

/* Makes a member read the rules, and waits for it to hang up, which shows that it has. */
static void knock(const struct fabric *fabric, int member)
{
    pid_t process;
    struct pollfd door = {.fd = fabric_call(fabric, member, &process), .events = POLLIN};

    if (door.fd < 0)
        return;
    shutdown(door.fd, SHUT_WR);
    if (poll(&door, 1, PATIENCE_MS) == 0)
        log_line("process %d does not answer; it takes the rule when it runs again", process);
    close(door.fd);
}

/* A misspelt name would make a rule that silently does nothing. */
static void check_nodes(const struct fabric *fabric, const char *text)
{
    const struct node_table *table = view_nodes(fabric->path);
    struct fault_rules rules = {0};
    char problem[FAULT_PROBLEM_SIZE];

    fault_rules_parse(&rules, text, problem);
    for (const struct fault_rule *rule = rules.rules; rule < rules.rules + rules.count; rule++)
        if (*rule->node || *rule->side_node)
            require_node(table, *rule->node ? rule->node : rule->side_node);
}

static void publish(const struct fabric *fabric, char *text)
{
    int file = rule_file_open(fabric, true);

    for (char *newline; (newline = strchr(text, '\n'));)
        *newline = ' ';

    char *line = format_text("%s\n", text);

    if (file < 0 || write(file, line, strlen(line)) != (ssize_t)strlen(line))
        die(EXIT_FAILURE, "cannot write to the fabric %s: %s", fabric->path,
            strerror(file < 0 ? -file : errno));
    free(line);
    for (int member = -1; (member = fabric_next_member(fabric, member, NULL)) >= 0;)
        knock(fabric, member);
    close(file);
}

int fault_main(int argc, char **argv)
{
    const struct setting *fabric_option = find_option("--fabric");
    char text[MAX_FAULT_TEXT] = "";
    struct settings settings;
    struct fabric fabric;
    size_t used = 0;

    for (int at = 1; at < argc;) {
        if (is_help(argv[at])) {
            puts(help);
            print_option(fabric_option);
            return EXIT_SUCCESS;
        }
        if (find_option(argv[at]) == fabric_option)
            at = take_option(fabric_option, argv, at);
        else if (argv[at][0] == '-')
            refuse_argument(argv[0], argv[at]);
        else if ((used += snprintf(text + used, sizeof(text) - used, "%s;", argv[at++])) >=
                 sizeof(text))
            die(EXIT_USAGE, "the rules are longer than %d characters", MAX_FAULT_TEXT);
    }
    if (!used)
        die(EXIT_USAGE, "no rule given; see 'softhca fault --help'");
    check_fault_rules(text);
    load_settings(&settings);
    if (fabric_open(&fabric, &settings))
        return EXIT_FAILURE;
    if (fabric_next_member(&fabric, -1, NULL) < 0)
        die(EXIT_FAILURE,
            "no process is running in fabric '%s'; 'softhca run --fault' starts one "
            "with a rule",
            settings.fabric);
    check_nodes(&fabric, text);
    publish(&fabric, text);
    return EXIT_SUCCESS;
}
