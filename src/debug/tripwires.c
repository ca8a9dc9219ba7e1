#include "debug/tripwires.h"

#include "base/checkers.h"
#include "base/descriptor.h"
#include "base/log.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/utsname.h>
#include <unistd.h>

enum { MAX_THREADS = 16, MAX_HITS = 16, SIGNAL_FROM_PERF = 6 };

/* Linux's struct perf_event_attr, of which old headers lack the end. */
struct event {
    uint32_t type, size;
    uint64_t config, period, unused[2], flags;
    uint32_t wakeups, access;
    uint64_t address, length, later[7];
};

enum { BREAKPOINT = 5, ON_STORES = 2, ON_ALL = 3, CLOSE_ON_EXEC = 8 };

#define IS_DISABLED (1ULL << 0)
/* Later threads inherit it, but no child; it spares the kernel, ends at exec, and raises SIGTRAP.
 */
#define EVENT_FLAGS (1ULL << 1 | 1ULL << 5 | 1ULL << 6 | 1ULL << 35 | 1ULL << 36 | 1ULL << 37)
#define MODIFY      _IOW('$', 11, struct event *)

static struct armed {
    atomic_int hits_left;
    struct tripwire wire;
    uintptr_t address;
    unsigned length;
    uint64_t value;
    int fds[MAX_THREADS];
} wires[TRIPWIRES];

static unsigned thread_count;
static bool has_started, are_working;

static struct event event_for(const struct armed *armed, bool is_enabled)
{
    return (struct event){.type = BREAKPOINT,
                          .size = sizeof(struct event),
                          .period = 1,
                          .flags = EVENT_FLAGS | (is_enabled ? 0 : IS_DISABLED),
                          .access = armed->wire.only_stores ? ON_STORES : ON_ALL,
                          .address = armed->address ?: (uintptr_t)&has_started,
                          .length = armed->length ?: 1};
}

static void set_events(const struct armed *armed, bool is_enabled)
{
    struct event event = event_for(armed, is_enabled);
    int saved_errno = errno;

    for (unsigned thread = 0; thread < thread_count; thread++)
        syscall(SYS_ioctl, armed->fds[thread], MODIFY, &event);
    errno = saved_errno;
}

/* By the kernel, which the wire spares, and which cannot fault. */
static uint64_t peek(const struct armed *armed)
{
    uint64_t value = 0;
    struct iovec local = {&value, armed->length}, remote = {(void *)armed->address, armed->length};

    syscall(SYS_process_vm_readv, getpid(), &local, 1UL, &remote, 1UL, 0UL);
    return value;
}

#ifdef __x86_64__
#define KNOWS_PROCESSOR true

/* The length of a ModRM byte that names memory, with what follows it but for an immediate; or 0. */
static unsigned operand_length(const uint8_t *at)
{
    unsigned mode = at[0] >> 6, has_index = (at[0] & 7) == 4;
    bool is_absolute = mode == 0 && (has_index ? at[1] & 7 : at[0] & 7) == 5;

    return mode == 3 ? 0 : 1 + has_index + (mode == 1 ? 1 : mode == 2 || is_absolute ? 4 : 0);
}

/* Whether the bytes up to `end` are an exchange with memory, or have the LOCK prefix. */
static bool is_atomic_instruction(const uint8_t *at, const uint8_t *end)
{
    bool is_locked = *at == 0xf0;

    at += is_locked;
    at += (*at & 0xf0) == 0x40; /* REX */

    bool is_escaped = *at == 0x0f;
    uint8_t opcode = at[is_escaped];
    const uint8_t *operand = at + is_escaped + 1;
    unsigned immediate = opcode == 0x81 ? 4 : opcode == 0x83 || opcode == 0xba;

    return (is_locked || (!is_escaped && opcode == 0x87)) && operand < end &&
           operand_length(operand) && operand + operand_length(operand) + immediate == end;
}

/* A trap comes after its instruction, so this tries each place where that may have begun. */
static UNCHECKED bool follows_atomic(uintptr_t after)
{
    for (unsigned length = 2; length <= MIN(13, after % 4096); length++)
        if (is_atomic_instruction((const uint8_t *)after - length, (const uint8_t *)after))
            return true;
    return false;
}

/* libc's string functions read past the end of a neighbour. One that means the buffer points there.
 */
static bool is_stray_read(const struct tripwire *wire, const mcontext_t *machine)
{
    static const int pointers[] = {REG_RDI, REG_RSI};
    Dl_info access;

    if (!dladdr((void *)machine->gregs[REG_RIP], &access) || !strstr(access.dli_fname, "/libc.so"))
        return false;
    for (size_t i = 0; i < ARRAY_SIZE(pointers); i++)
        if ((uintptr_t)machine->gregs[pointers[i]] - wire->start < wire->end - wire->start)
            return false;
    return true;
}

static void take_hit(struct armed *armed, const ucontext_t *context)
{
    uintptr_t after = context->uc_mcontext.gregs[REG_RIP];
    struct tripwire wire = armed->wire;
    uint64_t value = peek(armed);
    struct tripwire_hit hit = {.has_changed = value != armed->value};

    armed->value = value;
    if (--armed->hits_left <= 0)
        set_events(armed, false);
    if (!stack_take_interrupted(&hit.stack, after) ||
        (!hit.has_changed && is_stray_read(&wire, &context->uc_mcontext)))
        return;
    hit.is_atomic = follows_atomic(after);
    wire.trip(&wire, &hit);
}

#else
#define KNOWS_PROCESSOR false

static void take_hit(struct armed *armed, const ucontext_t *context)
{
    (void)armed, (void)context;
}

#endif

static void handle(int number, siginfo_t *info, void *context)
{
    /* A signal that was blocked comes late, and says so in the word after its type and data. */
    uint32_t is_late;
    int saved_errno = errno;

    if (info->si_code != SIGNAL_FROM_PERF) {
        signal(number, SIG_DFL);
        raise(number);
        return;
    }
    memcpy(&is_late, (char *)&info->si_addr + 2 * sizeof(long) + sizeof(uint32_t), sizeof(is_late));
    for (struct armed *armed = wires; armed < wires + TRIPWIRES; armed++) {
        if (!(is_late & 1) && armed->hits_left > 0 && armed->address == (uintptr_t)info->si_addr) {
            take_hit(armed, context);
            break;
        }
    }
    errno = saved_errno;
}

static bool is_our_thread(const char *task)
{
    char path[300], name[16] = "";

    snprintf(path, sizeof(path), "/proc/self/task/%s/comm", task);

    int fd = descriptor_keep(open(path, O_RDONLY | O_CLOEXEC));

    (void)!syscall(SYS_read, fd, name, sizeof(name) - 1);
    descriptor_close(fd);
    return strcmp(name, "softhca\n") == 0 && strtol(task, NULL, 10) != getpid();
}

static bool watch_thread(pid_t thread)
{
    for (unsigned index = 0; index < TRIPWIRES; index++) {
        struct event event = event_for(&wires[index], false);
        int fd =
            descriptor_keep(syscall(SYS_perf_event_open, &event, thread, -1, -1, CLOSE_ON_EXEC));

        if (fd < 0) {
            while (index--)
                descriptor_close(wires[index].fds[thread_count]);
            return false;
        }
        wires[index].fds[thread_count] = fd;
    }
    thread_count++;
    return true;
}

/* Before Linux 5.19, a hit ends a thread that has blocked SIGTRAP. */
static bool kills_if_blocked(void)
{
    struct utsname system;

    return uname(&system) || strverscmp(system.release, "5.19") < 0;
}

static void start(void)
{
    int error = ENOTSUP;

    has_started = true;
    descriptors_lock();

    DIR *tasks = !KNOWS_PROCESSOR || is_on_valgrind() || kills_if_blocked()
                     ? NULL
                     : opendir("/proc/self/task");

    for (const struct dirent *task; tasks && thread_count < MAX_THREADS && (task = readdir(tasks));)
        if (*task->d_name != '.' && !is_our_thread(task->d_name) &&
            !watch_thread((pid_t)strtol(task->d_name, NULL, 10)))
            error = errno;
    if (tasks)
        closedir(tasks);
    descriptors_unlock();
    if (!thread_count)
        log_call("strict: no hardware watchpoints (%s), so reads of a buffer go unseen",
                 strerror(error));
}

/* The program may take the signal over at any time. */
static bool has_signal(void)
{
    struct sigaction action;

    sigaction(SIGTRAP, NULL, &action);
    if (action.sa_handler != SIG_DFL)
        return action.sa_sigaction == handle;
    action = (struct sigaction){.sa_sigaction = handle, .sa_flags = SA_SIGINFO | SA_RESTART};
    return sigaction(SIGTRAP, &action, NULL) == 0;
}

void tripwire_arm(unsigned index, const struct tripwire *wire)
{
    struct armed *armed = &wires[index];
    uintptr_t address = MIN(wire->start + wire->offset, wire->end - 1);
    unsigned length = sizeof(uint64_t);
    int saved_errno = errno, cancel_state;

    tripwire_disarm(index);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    if (!has_started)
        start();
    pthread_setcancelstate(cancel_state, NULL);
    if ((are_working = thread_count && has_signal())) {
        /* The widest aligned part of the buffer that holds that byte. */
        while ((address & -(uintptr_t)length) < wire->start ||
               (address | (length - 1)) >= wire->end)
            length /= 2;
        armed->wire = *wire;
        armed->address = address & -(uintptr_t)length;
        armed->length = length;
        armed->value = peek(armed);
        armed->hits_left = MAX_HITS;
        set_events(armed, true);
    }
    errno = saved_errno;
}

void tripwire_disarm(unsigned index)
{
    if (wires[index].hits_left > 0 && atomic_exchange(&wires[index].hits_left, 0) > 0)
        set_events(&wires[index], false);
}

const struct tripwire *tripwire_at(unsigned index)
{
    return atomic_load_explicit(&wires[index].hits_left, memory_order_relaxed) > 0
               ? &wires[index].wire
               : NULL;
}

bool tripwires_work(void)
{
    return are_working;
}

/* The fork has closed the descriptors. */
void tripwires_after_fork(void)
{
    memset(wires, 0, sizeof(wires));
    thread_count = 0;
    has_started = false;
}
