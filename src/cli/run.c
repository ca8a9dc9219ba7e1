/* softhca run and softhca env: one environment, either entered or printed. */
#include "base/shell.h"
#include "cli/cli.h"
#include "node/devices.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char run_help[] =
    "Usage: softhca run [OPTION...] [--] COMMAND [ARGUMENT...]\n"
    "Become COMMAND, with the adapter present in it and in all that it starts.\n";

static const char env_help[] =
    "Usage: eval \"$(softhca env [OPTION...])\"\n"
    "Print the exports that make the adapter present in all that a shell starts.\n";

/* A child that changes its directory must stay in the same fabric. */
static void make_fabric_absolute(const char *fabric)
{
    char directory[PATH_MAX];

    if (fabric[0] == '/' || !strchr(fabric, '/'))
        return;
    if (!getcwd(directory, sizeof(directory)))
        die(EXIT_FAILURE, "cannot find the current directory: %s", strerror(errno));

    char *path = format_text("%s/%s", directory, fabric);

    set_variable("SOFTHCA_FABRIC", path);
    free(path);
}

/* The node is there from now on, whether or not the command ever asks for a device. */
static void enter_node(const struct settings *settings)
{
    bool needs_fabric = *settings->node || settings->link_layer == LAYER_INFINIBAND;

    if (needs_fabric ? !process_devices(NULL) : nodes_check_link_layer(settings))
        exit(EXIT_FAILURE); /* it has said why */
}

void prepare_environment(void)
{
    struct settings settings;

    load_settings(&settings);
    make_fabric_absolute(settings.fabric);
    if (*settings.faults)
        check_fault_rules(settings.faults);
    if (*settings.pcap)
        prepare_capture(settings.pcap);
    prepare_findings(&settings);
    enter_node(&settings);
    preload_library();
}

int run_main(int argc, char **argv)
{
    int command = take_settings(argc, argv, run_help, NULL);

    if (command == argc)
        die(EXIT_USAGE, "no command to run; see 'softhca run --help'");
    prepare_environment();
    execute(argv[command], argv + command);
}

static void print_export(const char *variable)
{
    const char *value = getenv(variable);

    if (!value)
        return;
    printf("export %s=", variable);
    shell_quote(stdout, value);
    putchar('\n');
}

int env_main(int argc, char **argv)
{
    int rest = take_settings(argc, argv, env_help, NULL);

    if (rest < argc)
        refuse_argument(argv[0], argv[rest]);
    prepare_environment();
    print_export("LD_PRELOAD");
    print_export("ASAN_OPTIONS");
    for (const struct setting *setting = setting_table; setting->option; setting++)
        print_export(setting->variable);
    return EXIT_SUCCESS;
}
