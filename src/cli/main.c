/* The table of subcommands. */
#include "cli/cli.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct command {
    const char *name;
    int (*main)(int argc, char **argv);
    const char *summary;
} commands[] = {
    {"run", run_main, "run a command with the adapter present"},
    {"env", env_main, "print the same as shell exports, for a CI job or a debugger"},
    {"enable", enable_main, "make the adapter present in every process of a container or machine"},
    {"disable", disable_main, "undo that"},
    {"doctor", doctor_main, "say what this machine allows, and whether a program can be served"},
    {"sysfs", sysfs_main, "keep a copy of /sys with the adapter, for programs that bypass libc"},
    {"ps", ps_main, "list a fabric's processes, QPs, CQs and regions"},
    {"top", top_main, "show live rates"},
    {"counters", counters_main, "print what the processes of a fabric have sent and received"},
    {"fault", fault_main, "inject a fault into a running fabric"},
    {"explore", explore_main, "find a legal schedule that makes a command fail, and name it"},
    {"conform", conform_main, "check any verbs device against the specification"},
    {"pci", pci_main, "serve a ConnectX-3 to a QEMU guest"},
    {"bench", bench_main, "measure latency and bandwidth by size, beside the machine's limits"},
};

static int print_help(void)
{
    puts("Usage: softhca COMMAND [ARGUMENT...]\n"
         "A software RDMA adapter for unmodified libibverbs and librdmacm programs.\n");
    for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
        printf("  %-10s %s\n", commands[i].name, commands[i].summary);
    puts("\n"
         "  -h, --help     print this help; 'softhca COMMAND --help' prints a command's\n"
         "      --version  print the version\n"
         "\n"
         "Example: softhca run ib_send_bw & sleep 1; softhca run ib_send_bw 127.0.0.1");
    return EXIT_SUCCESS;
}

static int dispatch(int argc, char **argv)
{
    if (argc < 1)
        die(EXIT_USAGE, "no command given; see 'softhca --help'");
    if (is_help(argv[0]) || strcmp(argv[0], "help") == 0)
        return print_help();
    if (strcmp(argv[0], "--version") == 0) {
        puts("softhca " SOFTHCA_VERSION);
        return EXIT_SUCCESS;
    }
    for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
        if (strcmp(argv[0], commands[i].name) == 0)
            return commands[i].main(argc, argv);
    die(EXIT_USAGE, "unknown %s '%s'; see 'softhca --help'",
        argv[0][0] == '-' ? "option" : "command", argv[0]);
}

int main(int argc, char **argv)
{
    int status = dispatch(argc - 1, argv + 1);

    if (fflush(stdout) != 0 || ferror(stdout))
        die(EXIT_FAILURE, "cannot write the output: %s", strerror(errno));
    return status;
}
