#include "adapter/thread_setup.h"

#include "base/portable.h"
#include "base/task_stat.h"
#include "fabric/layout.h"

#include <link.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A default stack would use up all the memory that an ordinary user may lock. */
#define STACK_SIZE   (512U << 10)
#define THREAD_SLICE (100 * MICROSECOND)

/* So many nice levels give a thread nine tenths of a CPU that it shares with a spinner. */
enum { WATCHER_LEAD = 10 };

static _Atomic pid_t our_threads[MAX_SHARDS];
static atomic_uint our_count;
static pthread_key_t main_key;
static atomic_bool main_has_left;
static void (*_Atomic notify_of_main)(void);

static int add_thread_storage(struct dl_phdr_info *object, size_t size, void *total)
{
    (void)size;
    for (int i = 0; i < object->dlpi_phnum; i++)
        if (object->dlpi_phdr[i].p_type == PT_TLS)
            *(size_t *)total += object->dlpi_phdr[i].p_memsz + object->dlpi_phdr[i].p_align;
    return 0;
}

static size_t stack_size = STACK_SIZE;

/* glibc takes a thread's variables out of its stack. Those of later libraries are elsewhere. */
__attribute__((constructor)) static void measure_thread_storage(void)
{
    dl_iterate_phdr(add_thread_storage, &stack_size);
}

int thread_start(void *(*run)(void *), void *argument)
{
    pthread_attr_t attributes;
    sigset_t all, saved;
    pthread_t thread;

    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, ALIGN_UP(stack_size, getpagesize()));

    /* These stay unblocked, so that a crash in our thread reaches the program's handler. */
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    sigdelset(&all, SIGSYS);
    pthread_sigmask(SIG_SETMASK, &all, &saved);

    int error = pthread_create(&thread, &attributes, run, argument);

    pthread_sigmask(SIG_SETMASK, &saved, NULL);
    pthread_attr_destroy(&attributes);
    return error == EAGAIN ? -ENOMEM : -error; /* programs would retry EAGAIN at once */
}

static void allow_all_cpus(void)
{
    cpu_set_t cpus;

    memset(&cpus, 0xff, sizeof(cpus)); /* the kernel narrows that to the process's cpuset */
    sched_setaffinity(0, sizeof(cpus), &cpus);
}

/* The thread that started us may be pinned, and then spin there with a real-time priority. */
static int leave_single_cpu(void)
{
    cpu_set_t cpus;
    int cpu = sched_getcpu();

    if (sched_getaffinity(0, sizeof(cpus), &cpus) || CPU_COUNT(&cpus) > 1)
        return -1;
    allow_all_cpus();
    return cpu;
}

struct schedule {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime, deadline, period;
};

static struct schedule schedule_of(pid_t thread)
{
    struct schedule schedule = {0};

    syscall(SYS_sched_getattr, thread, &schedule, sizeof(schedule), 0);
    return schedule;
}

/*
 * Gives a thread a real-time priority one above `priority`, or equal if the limit allows no more.
 */
static void outrank(pid_t thread, int priority)
{
    for (int wanted = priority + 1; thread && priority > 0 && wanted >= priority; wanted--)
        if (schedule_of(thread).priority >= (uint32_t)wanted ||
            !syscall(SYS_sched_setscheduler, thread, SCHED_FIFO,
                     &(struct sched_param){.sched_priority = wanted}))
            break;
}

void thread_outrank(int priority)
{
    int saved_errno = errno;

    for (unsigned i = 0; i < our_count; i++)
        outrank(our_threads[i], priority);
    errno = saved_errno;
}

void thread_outrank_caller(void)
{
    int saved_errno = errno;

    thread_outrank((int)schedule_of(0).priority);
    errno = saved_errno;
}

/* The thread's own set of CPUs stays as it is, since the user may have chosen it. */
static bool move_within(const cpu_set_t *wanted)
{
    cpu_set_t allowed, both;

    if (sched_getaffinity(0, sizeof(allowed), &allowed))
        return false;
    CPU_AND(&both, &allowed, wanted);
    if (sched_setaffinity(0, sizeof(both), &both))
        return false;
    sched_setaffinity(0, sizeof(allowed), &allowed);
    return true;
}

void thread_move_to(int cpu)
{
    cpu_set_t cpus;

    if (sched_getcpu() == cpu || thread_is_real_time())
        return;
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    move_within(&cpus);
}

bool thread_is_real_time(void)
{
    return schedule_of(0).priority;
}

bool thread_keep_off(int cpu)
{
    cpu_set_t cpus;

    if (sched_getcpu() != cpu)
        return true;
    memset(&cpus, 0xff, sizeof(cpus));
    CPU_CLR(cpu, &cpus);
    return move_within(&cpus);
}

int thread_ask_for_cpu(void)
{
    struct schedule schedule = schedule_of(0);

    our_threads[our_count] = gettid(); /* they start one at a time */
    our_count++;

    int program_cpu = leave_single_cpu();

    outrank(gettid(), (int)schedule.priority);
    /* From Linux 6.12, a short slice lets it preempt a program that spins on its memory. */
    schedule.runtime = THREAD_SLICE;
    if (schedule.size && schedule.policy == SCHED_OTHER)
        syscall(SYS_sched_setattr, 0, &schedule, 0);
    return program_cpu;
}

void thread_prepare_to_watch(void)
{
    /* Doorbell records are watched with timers that are far shorter than the usual slack. */
    prctl(PR_SET_TIMERSLACK, (unsigned long)MICROSECOND);
    /* Linux refuses this to most users, whose thread then gets half of the CPU. */
    setpriority(PRIO_PROCESS, gettid(), schedule_of(0).nice - WATCHER_LEAD);
}

static void note_main_leaving(void *unused)
{
    void (*notify)(void);

    (void)unused;
    main_has_left = true;
    if ((notify = notify_of_main))
        notify();
}

__attribute__((constructor)) static void mark_first_thread(void)
{
    if (!pthread_key_create(&main_key, note_main_leaving))
        thread_mark_main();
}

void thread_mark_main(void)
{
    our_count = 0;
    main_has_left = false;
    pthread_setspecific(main_key, &main_key);
}

void thread_watch_main(void (*notify)(void))
{
    notify_of_main = notify;
}

bool thread_main_has_left(void)
{
    return main_has_left;
}

static void *run_exit(void *unused)
{
    sigset_t none;

    (void)unused;
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, NULL);
    exit(EXIT_SUCCESS);
}

/* The exit handlers get a thread of their own: they may need a full stack, and the adapter. */
void thread_exit_if_alone(void)
{
    struct task_stat leader;
    pthread_t thread;

    if (!task_stat_read(getpid(), getpid(), &leader) && leader.state == 'Z' &&
        leader.threads == 1 + our_count && pthread_create(&thread, NULL, run_exit, NULL))
        run_exit(NULL);
}
