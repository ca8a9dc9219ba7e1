/* softhca counters: what the processes of a fabric have done, summed for each device. */
#include "cli/cli.h"
#include "fabric/fabric.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int print_help(const struct setting *fabric_option)
{
    puts("Usage: softhca counters [--fabric NAME] [--json]\n"
         "Print each device's counters, summed over a fabric's processes, past and present.\n");
    print_option(fabric_option);
    puts("  --json\n"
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
static json_t *describe_devices(const struct port_counters totals[COUNTER_SLOTS], unsigned count)
{
    static const struct port_counters unused;
    json_t *devices = json_object();

    for (unsigned i = 0; i < COUNTER_SLOTS; i++) {
        if (i >= count && memcmp(&totals[i], &unused, sizeof(unused)) == 0)
            continue;

        char name[16];

        json_object_set_new(devices, fabric_device_name(i, name), describe_device(&totals[i]));
    }
    return devices;
}

static void print_text(json_t *devices)
{
    const char *device_name, *name;
    json_t *device, *value;

    json_object_foreach (devices, device_name, device) {
        puts(device_name);
        json_object_foreach (device, name, value)
            printf("  %-24s %" JSON_INTEGER_FORMAT "\n", name, json_integer_value(value));
    }
}

int counters_main(int argc, char **argv)
{
    const struct setting *fabric_option = find_option("--fabric");
    struct port_counters totals[COUNTER_SLOTS];
    struct settings settings;
    bool json = false;

    for (int at = 1; at < argc;) {
        if (is_help(argv[at]))
            return print_help(fabric_option);
        if (find_option(argv[at]) == fabric_option) {
            at = take_option(fabric_option, argv, at);
        } else if (strcmp(argv[at], "--json") == 0) {
            json = true;
            at++;
        } else {
            refuse_argument(argv[0], argv[at]);
        }
    }
    load_settings(&settings);
    if (fabric_read_counters(&settings, totals) != 0)
        return EXIT_FAILURE; /* it has said why */

    json_t *devices = describe_devices(totals, settings.devices);

    if (json) {
        json_dumpf(devices, stdout, JSON_INDENT(2));
        putchar('\n');
    } else {
        print_text(devices);
    }
    json_decref(devices);
    return EXIT_SUCCESS;
}
