/*
 * softhca sysfs: keeps a plain copy of /sys as programs under softhca see it, for those that do not
 * call libc. It preloads the library into itself, and reads the files as any program would.
 */
#include "base/lock.h"
#include "cli/cli.h"
#include "cli/mirror.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

static const char help[] =
    "Usage: softhca sysfs [OPTION...] [--] DIRECTORY [COMMAND [ARGUMENT...]]\n"
    "Keep DIRECTORY like /sys with the adapter present, for programs that bypass libc.\n"
    "With a COMMAND, become that once DIRECTORY is ready, and stop when it ends.\n"
    "\n"
    "  --interval SECONDS\n"
    "      how often to bring the files up to date (1)\n";

static uint64_t interval = SECOND;

static int take_interval(char **argv, int at)
{
    if (strcmp(argv[at], "--interval") != 0)
        return at;
    interval = (uint64_t)(read_interval(argv[at + 1]) * SECOND);
    return at + 2;
}

static noreturn void start_again_with_library(int argc, char **argv)
{
    char **again = calloc(argc + 2, sizeof(char *));

    if (!again)
        die(EXIT_FAILURE, "out of memory");
    try_library(getenv("LD_PRELOAD")); /* or this would go on for ever */
    again[0] = "softhca";
    memcpy(again + 1, argv, argc * sizeof(char *));
    execute("/proc/self/exe", again);
}

/* Writes a byte to `ready`, unless that is -1, once the copy is whole. */
static noreturn void keep(const char *directory, int ready)
{
    /* Only a process with an adapter follows fault rules and changes of address. */
    if (open("/dev/infiniband/rdma_cm", O_RDWR | O_CLOEXEC) < 0)
        die(EXIT_FAILURE, "cannot start the adapter: %s", strerror(errno));

    int mirror = mirror_open(directory);

    mirror_update(mirror);
    if (ready >= 0 && write(ready, "", 1) < 0)
        exit(EXIT_FAILURE);
    for (;;) {
        nap(interval);
        mirror_update(mirror);
    }
}

static void keep_in_child(const char *directory)
{
    pid_t parent = getpid(), child;
    int ready[2];

    if (pipe2(ready, O_CLOEXEC) || (child = fork()) < 0)
        die(EXIT_FAILURE, "cannot start a process: %s", strerror(errno));
    if (!child) {
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent)
            exit(EXIT_FAILURE);
        keep(directory, ready[1]);
    }
    close(ready[1]);
    if (read(ready[0], &(char){0}, 1) != 1)
        exit(EXIT_FAILURE); /* it has said why */
}

int sysfs_main(int argc, char **argv)
{
    int at = take_settings(argc, argv, help, take_interval);

    if (at == argc)
        die(EXIT_USAGE, "no directory given; see 'softhca sysfs --help'");
    prepare_environment();
    if (!dlsym(RTLD_DEFAULT, "ibv_get_device_list"))
        start_again_with_library(argc, argv);

    const char *directory = argv[at++];

    at += at < argc && strcmp(argv[at], "--") == 0;
    if (at == argc)
        keep(directory, -1);
    keep_in_child(directory);
    execute(argv[at], argv + at);
}
