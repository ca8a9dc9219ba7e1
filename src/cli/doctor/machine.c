/* What the machine allows. Each thing is tried, as far as that is possible. */
#include "cli/doctor/doctor.h"
#include "fabric/fabric.h"
#include "node/devices.h"

#include <arpa/inet.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB (1ULL << 20)

/* See docs/verbs.md for these needs. */
enum { FABRIC_MIB = 2, OWN_DESCRIPTORS = 12, DESCRIPTORS_PER_PEER = 2, USUAL_DESCRIPTORS = 1024 };

static void examine_library(void)
{
    char *library = find_library(), *enabled = find_enabled_library();
    char *device = find_real_device();

    if (shell_succeeds(getenv("LD_PRELOAD"),
                       "exec 3<>/dev/infiniband/rdma_cm && " SHELL_SEES_DEVICE))
        diagnose(VERDICT_OK, "library", "%s starts an adapter", library);
    else
        diagnose(VERDICT_PROBLEM, "library",
                 "%s starts no adapter; mend any problem below, or else install softhca again",
                 library);
    if (enabled && strcmp(enabled, library) == 0)
        diagnose(VERDICT_OK, "enabled", "every process has the adapter, until 'softhca disable'");
    else if (enabled)
        diagnose(VERDICT_NOTE, "enabled",
                 "every process has %s; use that installation's command, or 'softhca disable'",
                 enabled);
    if (device)
        diagnose(VERDICT_NOTE, "real devices",
                 "programs under softhca do not see %s; run those that need it without softhca",
                 device);
    free(device);
    free(enabled);
    free(library);
}

static void examine_fabric(const struct settings *settings)
{
    char path[PATH_MAX];
    struct statvfs space;
    struct stat status;

    if (fabric_directory(settings, path) || statvfs(path, &space) || stat(path, &status)) {
        diagnose(VERDICT_PROBLEM, "fabric", "%s cannot be used; name another with --fabric PATH",
                 path);
        return;
    }

    unsigned long long room = space.f_bavail * space.f_frsize / MIB;

    if (space.f_blocks && room < FABRIC_MIB)
        diagnose(VERDICT_PROBLEM, "fabric",
                 "%s has under %d MiB free; make room, or name another with --fabric PATH", path,
                 FABRIC_MIB);
    else
        diagnose(VERDICT_OK, "fabric", "%s is %s, with %llu MiB free", path,
                 fabric_is_shared(&status) ? "shared with other users" : "private", room);
    if (!strchr(settings->fabric, '/') && access("/dev/shm", W_OK))
        diagnose(VERDICT_NOTE, "/dev/shm",
                 "it is not writable, so /tmp serves; mount a tmpfs there");
}

/* Between siblings, since Yama lets a parent do more. Returns 0 or an errno. */
static int try_direct_copy(void)
{
    static int word;
    struct iovec piece = {&word, sizeof(word)};
    pid_t target = fork();
    int status = 0;

    if (!target) {
        alarm(60);
        pause();
    }

    pid_t copier = target < 0 ? -1 : fork();

    if (!copier)
        _exit(process_vm_writev(target, &piece, 1, &piece, 1, 0) < 0 ? errno : 0);

    int error = copier < 0 || waitpid(copier, &status, 0) < 0 ? errno
                : WIFEXITED(status)                           ? WEXITSTATUS(status)
                                                              : EPERM;

    if (target > 0 && kill(target, SIGKILL) == 0)
        waitpid(target, NULL, 0);
    return error;
}

static void examine_copies(void)
{
    int error = try_direct_copy();

    if (!error)
        diagnose(VERDICT_OK, "direct copies", "allowed");
    else
        diagnose(VERDICT_NOTE, "direct copies",
                 "refused (%s), so bulk data is copied twice; to allow them, set "
                 "kernel.yama.ptrace_scope=0, or give a container --cap-add SYS_PTRACE",
                 strerror(error));
}

static rlim_t limit_of(int resource)
{
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};

    getrlimit(resource, &limit);
    return limit.rlim_cur;
}

static void examine_size(const char *subject, int resource, const char *flag, uint64_t needed)
{
    rlim_t limit = limit_of(resource);

    if (limit == RLIM_INFINITY)
        diagnose(VERDICT_OK, subject, "unlimited");
    else if (limit >= needed)
        diagnose(VERDICT_OK, subject, "%llu MiB", limit / MIB);
    else
        diagnose(VERDICT_PROBLEM, subject,
                 "%llu MiB, but the adapter needs %llu; raise 'ulimit %s'", limit / MIB,
                 (needed + MIB - 1) / MIB, flag);
}

static void examine_limits(void)
{
    unsigned long long files = limit_of(RLIMIT_NOFILE);

    diagnose(files < USUAL_DESCRIPTORS ? VERDICT_NOTE : VERDICT_OK, "open files",
             "%llu, enough for at most %llu peers%s", files,
             (files - MIN(files, OWN_DESCRIPTORS)) / DESCRIPTORS_PER_PEER,
             files < USUAL_DESCRIPTORS ? "; raise 'ulimit -n' for more" : "");
    examine_size("file size", RLIMIT_FSIZE, "-f", sizeof(struct tables));
    examine_size("address space", RLIMIT_AS, "-v", 2 * sizeof(struct tables) + sizeof(struct pair));
}

static void examine_interface(void)
{
    const struct device *device = process_devices(NULL);
    char address[INET_ADDRSTRLEN] = "no IPv4 address";

    if (!device) {
        diagnose(VERDICT_PROBLEM, "interface", "there is no device: %s", strerror(errno));
        return;
    }

    const struct port_gid *entry = &device->port.gids[DEVICE_IPV4_GIDS];

    if (entry->protocol)
        inet_ntop(AF_INET, entry->gid.bytes + 12, address, sizeof(address));
    if (strcmp(device->interface, "lo") == 0)
        diagnose(VERDICT_NOTE, "interface",
                 "%s is on lo, with %s, which libfabric ignores; give another interface an address",
                 device->name, address);
    else
        diagnose(VERDICT_OK, "interface", "%s is on %s, with %s", device->name, device->interface,
                 address);
}

void examine_machine(const struct settings *settings)
{
    examine_library();
    examine_fabric(settings);
    examine_copies();
    examine_limits();
    examine_interface();
}
