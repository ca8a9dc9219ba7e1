/* softhca bench: its options, and the report. */
#include "cli/bench/measure.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { EXIT_USAGE = 2, SIZE_STEP = 4, FEWEST_MESSAGES = 100, MOST_MESSAGES = 20000 };

#define BYTES_PER_MEASUREMENT ((size_t)256 << 20)

static const char help[] =
    "Usage: softhca bench [--json] [OPERATION...]\n"
    "Measure latency and bandwidth between two processes, from 1 byte to 4 MiB.\n"
    "For other settings: softhca run --link ring softhca bench\n"
    "\n"
    "The operations are send, write, read and fetch_add, and the machine's own limits, memcpy\n"
    "(into shared memory) and process_vm_writev. Without one, all are measured. Latency is half a\n"
    "round trip; for read and fetch_add it runs from the post to the completion.\n"
    "\n"
    "      --json  print an array of results in place of tables\n"
    "  -h, --help  print this help\n";

static void print_heading(const struct operation *operation)
{
    printf("\n%s%s, latency in microseconds\n%8s %9s %9s %9s %9s %9s %9s %9s %9s\n",
           operation->name, operation->is_limit ? " (the machine's limit)" : "", "bytes", "average",
           "deviation", "minimum", "median", "99%", "maximum", "GB/s", "M msg/s");
}

static void print_row(size_t size, const struct latency *latency, double bandwidth)
{
    printf("%8zu %9.2f %9.2f %9.2f %9.2f %9.2f %9.2f %9.3f %9.3f\n", size, latency->average,
           latency->deviation, latency->minimum, latency->median, latency->percentile_99,
           latency->maximum, bandwidth / 1e9, bandwidth / (double)size / 1e6);
    fflush(stdout);
}

static json_t *describe_row(const struct operation *operation, size_t size,
                            const struct latency *latency, double bandwidth)
{
    return json_pack("{ss sb sI s{sf sf sf sf sf sf} sf}", "operation", operation->name,
                     "machine_limit", operation->is_limit, "bytes", (json_int_t)size, "latency_us",
                     "average", latency->average, "deviation", latency->deviation, "minimum",
                     latency->minimum, "median", latency->median, "percentile_99",
                     latency->percentile_99, "maximum", latency->maximum, "bytes_per_second",
                     bandwidth);
}

/* Adds to `results`, or prints a table if that is NULL. */
static void measure_operation(struct endpoint *end, const struct operation *operation,
                              json_t *results)
{
    bool prints = end->leads && !results;
    bool shows_progress = end->leads && isatty(STDERR_FILENO);
    size_t largest = operation->fixed_size ?: LARGEST_MESSAGE;

    if (operation->is_available && !operation->is_available(end)) {
        if (end->leads)
            fprintf(stderr, "softhca bench: %s is not allowed here\n", operation->name);
        return;
    }
    if (prints)
        print_heading(operation);
    for (size_t size = operation->fixed_size ?: 1; size <= largest; size *= SIZE_STEP) {
        unsigned count = MIN(MAX(BYTES_PER_MEASUREMENT / size, FEWEST_MESSAGES), MOST_MESSAGES);

        if (shows_progress)
            fprintf(stderr, "%s, %zu bytes...", operation->name, size);

        struct latency latency = measure_latency(end, operation, size, count);
        double bandwidth = measure_bandwidth(end, operation, size, count);

        if (shows_progress)
            fputs("\r\033[K", stderr);
        if (prints)
            print_row(size, &latency, bandwidth);
        else if (end->leads)
            json_array_append_new(results, describe_row(operation, size, &latency, bandwidth));
    }
}

int main(int argc, char **argv)
{
    unsigned chosen = 0; /* a bit for each operation */
    bool json = false;
    struct endpoint end;

    for (int i = 1; i < argc; i++) {
        const struct operation *operation = find_operation(argv[i]);

        if (operation) {
            chosen |= 1U << (operation - operations);
        } else if (strcmp(argv[i], "--json") == 0) {
            json = true;
        } else if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0) {
            fputs(help, stdout);
            return EXIT_SUCCESS;
        } else {
            fprintf(stderr, "softhca: unknown %s '%s'; see 'softhca bench --help'\n",
                    argv[i][0] == '-' ? "option" : "operation", argv[i]);
            return EXIT_USAGE;
        }
    }
    prepare_operations();
    endpoint_pair(&end, LARGEST_MESSAGE);

    json_t *results = json && end.leads ? json_array() : NULL;

    for (unsigned i = 0; operations[i].name; i++)
        if (!chosen || chosen & 1U << i)
            measure_operation(&end, &operations[i], results);
    endpoint_finish(&end);
    if (results) {
        json_dumpf(results, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
        putchar('\n');
        json_decref(results);
    }
    require(fflush(stdout) == 0, "cannot write the output");
    return EXIT_SUCCESS;
}
