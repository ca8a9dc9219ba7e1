/* softhca top: what each process of a fabric does in a second. */
#include "base/clock.h"
#include "base/numbers.h"
#include "cli/cli.h"
#include "cli/inspect.h"
#include "cli/nodes.h"

#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define CLEAR_SCREEN "\033[H\033[J"

static const struct column {
    const char *title;
    size_t counters[2]; /* offsets of two that are summed, or of one twice */
    double unit;
} columns[] = {
#define AT(name) offsetof(struct port_counters, name)
    {"REQUESTS/s", {AT(sent_messages), AT(sent_messages)}, 1},
    {"MB/s", {AT(sent_bytes), AT(sent_bytes)}, 1e6},
    {"RECEIVES/s", {AT(received_messages), AT(received_messages)}, 1},
    {"MB/s", {AT(received_bytes), AT(received_bytes)}, 1e6},
    {"RETRIES/s", {AT(retransmissions), AT(rnr_nak_retry_err)}, 1},
    {"ERRORS/s", {AT(req_cqe_error), AT(resp_cqe_error)}, 1},
    {"FAULTS/s", {AT(injected_faults), AT(injected_faults)}, 1},
#undef AT
};

struct sample {
    pid_t process;
    unsigned node;
    uint64_t time;
    uint64_t values[ARRAY_SIZE(columns)];
};

static int print_help(const struct setting *fabric_option)
{
    puts("Usage: softhca top [--fabric NAME] [--interval SECONDS] [--count N]\n"
         "Show the rates of each process of a fabric, until interrupted.\n");
    print_option(fabric_option);
    puts("  --interval SECONDS\n      between two tables (1)\n"
         "  --count N\n      end after N tables");
    return EXIT_SUCCESS;
}

static struct sample take_sample(const struct fabric *fabric, unsigned node, int member,
                                 pid_t process)
{
    struct sample sample = {.process = process, .node = node, .time = clock_now()};
    struct port_counters devices[COUNTER_SLOTS];

    fabric_read_member_counters(fabric->path, node, member, devices);
    for (size_t i = 0; i < ARRAY_SIZE(columns); i++) {
        const size_t *at = columns[i].counters;

        for (const struct port_counters *device = devices; device < devices + COUNTER_SLOTS;
             device++)
            for (int part = 0; part < 1 + (at[0] != at[1]); part++)
                sample.values[i] += *(const uint64_t *)((const char *)device + at[part]);
    }
    return sample;
}

static void print_rates(const struct node_table *table, const struct sample *growth)
{
    double seconds = (double)growth->time / SECOND;
    char name[NODE_NAME_SIZE], state;

    inspect_status(growth->process, name, &state);
    printf("%8d %-15s", growth->process, name);
    for (size_t i = 0; i < ARRAY_SIZE(columns); i++)
        printf(" %10.*f", columns[i].unit > 1,
               (double)growth->values[i] / columns[i].unit / seconds);
    printf("  %s\n", nodes_name(table, growth->node, name));
}

/*
 * A process shows from its second sample. Its threads may use several members. What each has added
 * is summed, since a member that has just joined has the counts of earlier ones with its number.
 */
static void sample_all(const struct fabric *fabric)
{
    static struct sample samples[FABRIC_MAX_MEMBERS], sums[FABRIC_MAX_MEMBERS];
    const struct node_table *table = view_nodes(fabric->path);
    struct sample *end = sums;
    pid_t process;

    for (int member = -1; (member = fabric_next_member(fabric, member, &process)) >= 0;) {
        struct sample before = samples[member], *sum = sums;
        const struct sample *now = &samples[member];

        samples[member] = take_sample(fabric, nodes_of_member(table, member), member, process);
        if (!before.time || before.process != process || before.node != now->node)
            continue;
        /* Processes in other pid namespaces all have the number 0. */
        while (sum < end && (!process || sum->process != process))
            sum++;
        if (sum == end)
            *end++ = (struct sample){
                .process = process, .node = now->node, .time = now->time - before.time};
        for (size_t i = 0; i < ARRAY_SIZE(columns); i++)
            sum->values[i] += now->values[i] - before.values[i];
    }
    for (const struct sample *sum = sums; sum < end; sum++)
        print_rates(table, sum);
    nodes_end_view(table);
}

int top_main(int argc, char **argv)
{
    const struct setting *fabric_option = find_option("--fabric");
    uint64_t count = UINT64_MAX;
    struct settings settings;
    struct fabric fabric;
    double interval = 1;

    for (int at = 1; at < argc;) {
        if (is_help(argv[at]))
            return print_help(fabric_option);
        if (find_option(argv[at]) == fabric_option) {
            at = take_option(fabric_option, argv, at);
            continue;
        }
        if (strcmp(argv[at], "--interval") == 0)
            interval = read_interval(argv[at + 1]);
        else if (strcmp(argv[at], "--count") != 0)
            refuse_argument(argv[0], argv[at]);
        else if (!argv[at + 1] || !parse_integer(argv[at + 1], &count) || !count)
            die(EXIT_USAGE, "--count needs a number from 1");
        at += 2;
    }
    load_settings(&settings);
    if (fabric_open(&fabric, &settings))
        return EXIT_FAILURE;

    uint64_t wait = interval * SECOND;

    for (sample_all(&fabric); count-- && fflush(stdout) == 0; sample_all(&fabric)) {
        nanosleep(&(struct timespec){wait / SECOND, wait % SECOND}, NULL);
        printf("%s%8s %-15s", isatty(STDOUT_FILENO) ? CLEAR_SCREEN : "", "PID", "COMMAND");
        for (size_t i = 0; i < ARRAY_SIZE(columns); i++)
            printf(" %10s", columns[i].title);
        puts("  NODE");
    }
    return EXIT_SUCCESS;
}
