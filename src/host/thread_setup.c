#include "host/thread_setup.h"

#include "link/task_stat.h"

#include <link.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The default would use up all that an ordinary user may lock. */
#define STACK_SIZE   (512U << 10)
#define THREAD_SLICE (100 * MICROSECOND)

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

    /* A fault of ours still reaches the program's handler. */
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    sigdelset(&all, SIGSYS);
    pthread_sigmask(SIG_SETMASK, &all, &saved);

    int error = pthread_create(&thread, &attributes, run, argument);

    pthread_sigmask(SIG_SETMASK, &saved, NULL);
    pthread_attr_destroy(&attributes);
    return error == EAGAIN ? -ENOMEM : -error; /* callers of verbs take EAGAIN as "at once" */
}

/* The thread that started us may be pinned, and then spin there with a real-time priority. */
static void leave_single_cpu(void)
{
    cpu_set_t cpus;

    if (sched_getaffinity(0, sizeof(cpus), &cpus) || CPU_COUNT(&cpus) > 1)
        return;
    memset(&cpus, 0xff, sizeof(cpus)); /* the kernel narrows that to the process's cpuset */
    sched_setaffinity(0, sizeof(cpus), &cpus);
}

void thread_ask_for_cpu(void)
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } attributes = {0};

    leave_single_cpu();
    if (syscall(SYS_sched_getattr, 0, &attributes, sizeof(attributes), 0))
        return;
    /* Either lets it preempt the program; a short slice does from Linux 6.12. */
    if (attributes.policy == SCHED_FIFO || attributes.policy == SCHED_RR)
        attributes.priority++;
    else if (attributes.policy == SCHED_OTHER)
        attributes.runtime = THREAD_SLICE;
    syscall(SYS_sched_setattr, 0, &attributes, 0);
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
        leader.threads == 2 && pthread_create(&thread, NULL, run_exit, NULL))
        run_exit(NULL);
}
