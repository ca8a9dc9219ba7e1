/* process_cases CASE: the adapter as a guest, in a program that does things to its own process. */
#include "base/portable.h"
#include "cases.h"
#include "duo.h"

#include <dirent.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sched.h>
#include <semaphore.h>
#include <stddef.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

enum { NOBODY = 65534, MIB = 1 << 20 };

static struct end end;

static void open_loop(void)
{
    open_end(&end, IBV_QPT_RC, false);
    REQUIRE(!join(&end, end.card));
}

static void transfer(void)
{
    REQUIRE(!post_receive(&end, 8) && !post(&end, make_request(&end, IBV_WR_SEND, 8)));
    expect_success(&end);
    expect_success(&end);
}

static void fork_and_wait(void)
{
    pid_t child = fork();
    int status;

    if (!child)
        _exit(0);
    REQUIRE(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

static void (*before_fork)(void), (*after_fork)(void), (*in_child)(void);

static void run_before(void)
{
    if (before_fork)
        before_fork();
}

static void run_after(void)
{
    if (after_fork)
        after_fork();
}

static void run_in_child(void)
{
    if (in_child)
        in_child();
}

/* Before any library's constructor, as early as a program can. */
static void register_handlers(void)
{
    REQUIRE(!pthread_atfork(run_before, run_after, run_in_child));
}

#ifdef __GLIBC__
__attribute__((used,
               section(".preinit_array"))) static void (*const early)(void) = register_handlers;
#else
__attribute__((used, section(".init_array"))) static void (*const early)(void) = register_handlers;
#endif

static void start_afresh(void)
{
    close_end(&end);
    open_loop();
    transfer();
}

static void fork_handlers_call_verbs(void)
{
    open_loop();
    before_fork = after_fork = transfer;
    in_child = start_afresh;
    fork_and_wait();
}

static void *transfer_in_thread(void *unused)
{
    transfer();
    return unused;
}

static void wait_for_a_thread(void)
{
    pthread_t thread;

    REQUIRE(!pthread_create(&thread, NULL, transfer_in_thread, NULL) &&
            !pthread_join(thread, NULL));
}

static void fork_handlers_wait_for_verbs(void)
{
    open_loop();
    before_fork = wait_for_a_thread;
    fork_and_wait();
}

static void say_goodbye(void)
{
    transfer();
    puts("goodbye");
}

static void main_leaves(void)
{
    open_loop();
    atexit(say_goodbye);
    pthread_exit(NULL);
}

static void write_often(int line)
{
    open_end(&end, IBV_QPT_RC, false);
    meet(line, &end);
    for (uint8_t value = 1;; value++) {
        await(line);
        memset(end.buffer, value, BUFFER_SIZE);
        REQUIRE(!post(&end, make_request(&end, IBV_WR_RDMA_WRITE, BUFFER_SIZE)));
        expect_success(&end);
        wake(line);
    }
}

static pthread_t main_thread;
static sem_t main_may_leave;

static void *outlive_main(void *unused)
{
    struct child writer = spawn(write_often);

    open_end(&end, IBV_QPT_RC, false);
    meet(writer.line, &end);
    for (int value = 1; value < 5; value++) {
        in_step(writer.line);
        REQUIRE(is_all(end.buffer, BUFFER_SIZE, value));
        if (value == 2)
            REQUIRE(!sem_post(&main_may_leave) && !pthread_join(main_thread, NULL));
    }
    kill_and_reap(writer);
    puts("goodbye");
    return unused;
}

static void main_leaves_first(void)
{
    pthread_t thread;

    main_thread = pthread_self();
    REQUIRE(!sem_init(&main_may_leave, 0, 0) && !pthread_create(&thread, NULL, outlive_main, NULL));
    REQUIRE(!sem_wait(&main_may_leave));
    pthread_exit(NULL);
}

/* Each verb that may make a system call under the lock, with a cancellation pending. */
static void *be_cancelled(void *peer)
{
    struct request request = make_request(&end, IBV_WR_SEND, 8);
    struct ibv_wc wc;

    pthread_cancel(pthread_self());
    REQUIRE(!join(&end, *(struct card *)peer) && !ibv_req_notify_cq(end.cq, 0));
    request.sge.lkey ^= 1;
    REQUIRE(!post(&end, request));
    while (!ibv_poll_cq(end.cq, 1, &wc))
        continue;
    REQUIRE(!ibv_dereg_mr(end.mr) && !ibv_destroy_qp(end.qp));
    end.qp = NULL;
    pthread_testcancel();
    return NULL;
}

static void show_card(int line)
{
    open_end(&end, IBV_QPT_RC, false);
    tell(line, &end.card, sizeof(end.card));
    pause();
}

static void cancelled(void)
{
    struct child child = spawn(show_card);
    struct card peer;
    pthread_t thread;
    void *result;

    open_end(&end, IBV_QPT_RC, false);
    hear(child.line, &peer, sizeof(peer));
    REQUIRE(!pthread_create(&thread, NULL, be_cancelled, &peer) && !pthread_join(thread, &result));
    REQUIRE(result == PTHREAD_CANCELED && !end.qp);
    open_loop();
    transfer();
    kill_and_reap(child);
}

static void log_reader_is_gone(void)
{
    int ends[2];

    REQUIRE(signal(SIGPIPE, SIG_DFL) != SIG_ERR && !pipe(ends));
    REQUIRE(dup2(ends[1], STDERR_FILENO) >= 0 && !close(ends[0]));
    open_loop();

    struct request request = make_request(&end, IBV_WR_SEND, 8);

    request.sge.lkey ^= 1;
    REQUIRE(!post(&end, request) && await_completion(&end).status == IBV_WC_LOC_PROT_ERR);
}

static long status_mib(const char *label)
{
    char line[128];
    long found = -1;
    FILE *file = fopen("/proc/self/status", "r");

    while (file && fgets(line, sizeof(line), file))
        if (strncmp(line, label, strlen(label)) == 0)
            found = strtol(line + strlen(label), NULL, 10);
    REQUIRE(found > 0 && !fclose(file));
    return found / 1024;
}

static void exchange_once(int line)
{
    open_end(&end, IBV_QPT_RC, false);
    meet(line, &end);
    exchange(line, &end);
}

static void lock_memory(bool is_first)
{
    struct child child = spawn(exchange_once);

    REQUIRE(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){8UL * MIB, 8UL * MIB}));
    REQUIRE(!is_first || !mlockall(MCL_CURRENT | MCL_FUTURE));
    exchange_once(child.line);
    REQUIRE(is_first || !mlockall(MCL_CURRENT | MCL_FUTURE));
    REQUIRE(status_mib("VmLck:") >= 1 && status_mib("VmRSS:") < 12);
    reap(child);
}

static void locked_before(void)
{
    lock_memory(true);
}

static void locked_after(void)
{
    lock_memory(false);
}

static void exchange_when_told(int line)
{
    open_end(&end, IBV_QPT_RC, false);
    tell(line, &end.card, sizeof(end.card));
    hear(line, &end.peer, sizeof(end.peer));
    REQUIRE(!join(&end, end.peer));
    exchange(line, &end);
}

/* Once it calls a new peer, and once it is called. */
static void drop_privileges(bool changes_root)
{
    struct child children[] = {spawn(exchange_when_told), spawn(exchange_when_told)};
    struct end ends[2];

    for (int i = 0; i < 2; i++)
        open_end(&ends[i], IBV_QPT_RC, false);
    REQUIRE(!changes_root || !chroot("."));
    REQUIRE(!setgid(NOBODY) && !setuid(NOBODY));
    for (int i = 0; i < 2; i++) {
        struct card peer;

        hear(children[i].line, &peer, sizeof(peer));
        REQUIRE(i || !join(&ends[i], peer));
        tell(children[i].line, &ends[i].card, sizeof(peer));
        REQUIRE(!i || (poll(&(struct pollfd){children[i].line, POLLIN, 0}, 1, -1) > 0 &&
                       !join(&ends[i], peer)));
        exchange(children[i].line, &ends[i]);
        reap(children[i]);
    }
}

static void changes_user(void)
{
    drop_privileges(false);
}

static void changes_user_and_root(void)
{
    drop_privileges(true);
}

static void take_real_time_priority(void)
{
    REQUIRE(!pthread_setschedparam(pthread_self(), SCHED_FIFO,
                                   &(struct sched_param){.sched_priority = 1}));
}

/* The adapter's thread is the only other, and the kernel may in the end lend it the CPU anyway. */
static void expect_to_be_outranked(void)
{
    DIR *threads = opendir("/proc/self/task");
    struct sched_param parameters;
    int highest = 0;

    for (const struct dirent *entry; threads && (entry = readdir(threads));)
        if (!syscall(SYS_sched_getparam, strtol(entry->d_name, NULL, 10), &parameters) &&
            parameters.sched_priority > highest)
            highest = parameters.sched_priority;
    REQUIRE(highest == 2 && !closedir(threads));
}

static void spin_in_real_time(bool from_the_start)
{
    struct child writer = spawn(write_often);
    cpu_set_t cpus;

    CPU_ZERO(&cpus);
    CPU_SET(sched_getcpu(), &cpus);
    REQUIRE(!sched_setaffinity(0, sizeof(cpus), &cpus));
    if (from_the_start)
        take_real_time_priority();
    open_end(&end, IBV_QPT_RC, false);
    meet(writer.line, &end);
    if (!from_the_start)
        take_real_time_priority();
    expect_to_be_outranked();
    wake(writer.line);
    for (double since = seconds_on(CLOCK_MONOTONIC);
         !((volatile uint8_t *)end.buffer)[BUFFER_SIZE - 1];)
        REQUIRE(seconds_on(CLOCK_MONOTONIC) - since < 10);
    kill_and_reap(writer);
}

static void real_time_from_the_start(void)
{
    spin_in_real_time(true);
}

static void real_time_later(void)
{
    spin_in_real_time(false);
}

/* As under gVisor: MADV_POPULATE_* is EINVAL, unless the length is 0. */
static void cannot_populate(void)
{
    enum { LOW_HALF = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? 4 : 0 };
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_madvise, 0, 6),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1]) + LOW_HALF),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 0, 4, 0),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2]) + LOW_HALF),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, MADV_POPULATE_READ, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, MADV_POPULATE_WRITE, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof(rules) / sizeof(*rules), rules};

    REQUIRE(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) &&
            !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
    open_loop();
    transfer();
    REQUIRE(madvise(end.buffer, BUFFER_SIZE, MADV_POPULATE_READ) && errno == EINVAL);

    void *constant = mmap(NULL, MIB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    REQUIRE(!ibv_reg_mr(end.pd, constant, MIB, ALL_RIGHTS) && errno == EFAULT);
    REQUIRE(!munmap(constant, MIB) && !ibv_reg_mr(end.pd, constant, MIB, 0) && errno == EFAULT);
}

static int register_file(int fd, int flags, unsigned rights)
{
    void *bytes = mmap(NULL, MIB, PROT_READ | PROT_WRITE, flags, fd, 0);
    struct ibv_mr *mr = ftruncate(fd, MIB) ? NULL : ibv_reg_mr(end.pd, bytes, MIB, rights);
    int error = mr ? ibv_dereg_mr(mr) : errno;

    REQUIRE(!munmap(bytes, MIB));
    return error;
}

/* Standard input is a file on a disk. */
static void registers_files(void)
{
    open_loop();
    REQUIRE(register_file(STDIN_FILENO, MAP_SHARED, ALL_RIGHTS) == EFAULT);
    REQUIRE(register_file(STDIN_FILENO, MAP_SHARED, IBV_ACCESS_REMOTE_READ) == 0);
    REQUIRE(register_file(STDIN_FILENO, MAP_SHARED, ALL_RIGHTS | IBV_ACCESS_ON_DEMAND) == 0);
    REQUIRE(register_file(STDIN_FILENO, MAP_PRIVATE, ALL_RIGHTS) == 0);
    REQUIRE(register_file(memfd_create("memory", 0), MAP_SHARED, ALL_RIGHTS) == 0);
}

/* The fault comes with the next CQ, when new contexts have the closed one's memory, were it free.
 */
static void closes_with_a_cq(void)
{
    struct ibv_context *closed = open_device();

    REQUIRE(ibv_create_cq(closed, 1, NULL, NULL, 0) && !ibv_close_device(closed));

    struct ibv_context *next = open_device();

    REQUIRE(system("softhca fault cq-fatal") == 0); /* NOLINT(cert-env33-c) */
    REQUIRE(!poll(&(struct pollfd){next->async_fd, POLLIN, 0}, 1, 0));
}

static void events_without_memory(void)
{
    enum { ROUNDS = 50 };
    struct ibv_async_event event;

    open_end(&end, IBV_QPT_RC, true);
    REQUIRE(!fcntl(end.context->async_fd, F_SETFL, O_NONBLOCK));
    REQUIRE(!setrlimit(RLIMIT_DATA, &(struct rlimit){1, 1}));
    for (size_t size = MIB; size; size = size > 512 ? size / 2 : size - 8)
        for (void *volatile block; (block = malloc(size));)
            continue; /* NOLINT(clang-analyzer-unix.Malloc) */
    for (int round = 0; round < ROUNDS; round++)
        REQUIRE(!move_to(&end, IBV_QPS_ERR, 0) && !move_to(&end, IBV_QPS_RESET, 0) &&
                (to_init(&end), true));
    for (int round = 0; round < ROUNDS; round++) {
        REQUIRE(!ibv_get_async_event(end.context, &event) && event.element.qp == end.qp);
        REQUIRE(event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED);
        ibv_ack_async_event(&event);
    }
    REQUIRE(ibv_get_async_event(end.context, &event) && errno == EAGAIN);
}

/* All eventfds look alike to fstat(), so a program's own make the hardest trap. */
static void bare_close(void)
{
    enum { LIMIT = 256 };
    struct request request;
    eventfd_t count;

    REQUIRE(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}));
    open_loop();
    transfer();
    for (int fd = STDERR_FILENO + 1; fd < LIMIT; fd++)
        syscall(SYS_close, fd);

    int trap = eventfd(0, EFD_NONBLOCK);

    while (dup(trap) >= 0)
        continue;
    request = make_request(&end, IBV_WR_SEND, 8);
    REQUIRE(!ibv_req_notify_cq(end.cq, 0) && !post_receive(&end, 8) && !post(&end, request));
    REQUIRE(!move_to(&end, IBV_QPS_ERR, 0));
    REQUIRE(eventfd_read(trap, &count) && errno == EAGAIN);
    _exit(0); /* a sanitizer needs a descriptor to look for leaks */
}

int main(int argc, char **argv)
{
    static const struct named_case cases[] = {
        CASE(fork_handlers_call_verbs),
        CASE(fork_handlers_wait_for_verbs),
        CASE(main_leaves),
        CASE(main_leaves_first),
        CASE(cancelled),
        CASE(log_reader_is_gone),
        CASE(locked_before),
        CASE(locked_after),
        CASE(changes_user),
        CASE(changes_user_and_root),
        CASE(real_time_from_the_start),
        CASE(real_time_later),
        CASE(cannot_populate),
        CASE(registers_files),
        CASE(closes_with_a_cq),
        CASE(events_without_memory),
        CASE(bare_close),
        {0},
    };

    run_named_case(argc, argv, cases);
    return 0;
}
