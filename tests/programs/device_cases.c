/* device_cases CASE: what softhca promises of contexts and regions, beyond the conformance suite.
 */
#include "base/portable.h"
#include "cases.h"
#include "loopback.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static struct ibv_pd *pd;

static int registration_error(void *start, size_t length, int access)
{
    struct ibv_mr *mr = ibv_reg_mr(pd, start, length, access);

    return mr ? ibv_dereg_mr(mr) : errno;
}

static void registration(void)
{
    size_t page = getpagesize();
    uint8_t *memory =
        mmap(NULL, 4 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    unsigned char resident[4];

    REQUIRE(memory != MAP_FAILED);
    memory[0] = 7;
    REQUIRE(registration_error(memory + 1, 3 * page, WRITABLE) == 0);
    REQUIRE(mincore(memory, 4 * page, resident) == 0);
    REQUIRE(resident[1] & resident[2] & resident[3] & 1);
    REQUIRE(memory[0] == 7 && memory[page] == 0);

    REQUIRE(mprotect(memory + page, page, PROT_READ) == 0);
    REQUIRE(registration_error(memory, page + 1, WRITABLE) == EFAULT);
    REQUIRE(registration_error(memory, 4 * page, IBV_ACCESS_REMOTE_READ) == 0);
    REQUIRE(mprotect(memory + page, page, PROT_NONE) == 0);
    REQUIRE(registration_error(memory, 4 * page, 0) == EFAULT);
    REQUIRE(munmap(memory + page, page) == 0);
    REQUIRE(registration_error(memory, 4 * page, 0) == EFAULT);
    REQUIRE(registration_error(memory, page, WRITABLE) == 0);
    REQUIRE(registration_error(memory, 0, 0) == EINVAL);
    REQUIRE(!ibv_reg_mr_iova(pd, memory, page, 1, 0) && errno == EINVAL);
}

/* As on Linux before 5.14, which does not know MADV_POPULATE_READ or MADV_POPULATE_WRITE. */
static void registration_on_old_kernel(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_madvise, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, MADV_POPULATE_READ, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof(rules) / sizeof(rules[0]), rules};

    REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    REQUIRE(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
    REQUIRE(madvise(NULL, 0, MADV_POPULATE_READ) == -1);
    registration();
}

static void close_with_live_region(void)
{
    struct ibv_pd *other = open_pd();
    struct loopback writer = loopback_create(pd), target = loopback_create(other);
    uint8_t *memory = loopback_target(&target);
    uint32_t rkey = target.mr->rkey;

    connect_qp(writer.qp, target.qp->qp_num);
    connect_qp(target.qp, writer.qp->qp_num);
    REQUIRE(loopback_write(&writer, 1, memory, rkey) == IBV_WC_SUCCESS);
    REQUIRE(ibv_close_device(other->context) == 0);
    REQUIRE(loopback_write(&writer, 2, memory, rkey) != IBV_WC_SUCCESS);
    REQUIRE(memory[0] == 1);
}

static bool has_event(int timeout_ms)
{
    return poll(&(struct pollfd){pd->context->async_fd, POLLIN, 0}, 1, timeout_ms) == 1;
}

static void ignore(int signal)
{
    (void)signal;
}

static void async_descriptor(void)
{
    struct loopback end = loopback_open(pd);
    struct ibv_async_event event;

    REQUIRE(loopback_write(&end, 1, loopback_target(&end), ~end.mr->rkey) != IBV_WC_SUCCESS);
    REQUIRE(has_event(-1));
    loopback_close(&end);
    REQUIRE(!has_event(0));

    REQUIRE(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL) == 0);
    REQUIRE(setitimer(ITIMER_REAL, &(struct itimerval){{0, 10000}, {0, 10000}}, NULL) == 0);
    REQUIRE(ibv_get_async_event(pd->context, &event) == -1 && errno == EINTR);
    REQUIRE(fcntl(pd->context->async_fd, F_SETFL, O_NONBLOCK) == 0);
    REQUIRE(ibv_get_async_event(pd->context, &event) == -1 && errno == EAGAIN);
}

/* The stock ibv_alloc_pd stands for a verb that a later release adds and softhca lacks. */
static void verb_left_to_stock_library(void)
{
    Dl_info stock;

    REQUIRE(dladdr(dlsym(RTLD_DEFAULT, "_verbs_init_and_alloc_context"), &stock));
    char alias[32]; /* by its own name, dlopen() would give softhca */
    snprintf(alias, sizeof(alias), "/proc/self/fd/%d", open(stock.dli_fname, O_RDONLY));
    void *handle = dlopen(alias, RTLD_NOW | RTLD_NOLOAD);
    REQUIRE(handle);
    struct ibv_pd *(*alloc_pd)(struct ibv_context *) = dlsym(handle, "ibv_alloc_pd");
    REQUIRE(alloc_pd && alloc_pd != ibv_alloc_pd);
    REQUIRE(!alloc_pd(pd->context) && errno == EOPNOTSUPP);
}

static void newer_verbs(void)
{
    void *(*alloc_buf)(struct ibv_pd *, size_t, void **) =
        dlvsym(RTLD_DEFAULT, "ibv_alloc_buf", "IBVERBS_1.17");
    struct ibv_mr *(*reg_buf_mr)(struct ibv_pd *, void *, void *, size_t, int) =
        dlvsym(RTLD_DEFAULT, "ibv_reg_buf_mr", "IBVERBS_1.17");
    void (*free_buf)(void *) = dlvsym(RTLD_DEFAULT, "ibv_free_buf", "IBVERBS_1.17");
    struct loopback end = loopback_open(pd);
    void *handle;

    REQUIRE(alloc_buf && reg_buf_mr && free_buf);
    uint8_t *buffer = alloc_buf(pd, LOOPBACK_SIZE, &handle);
    REQUIRE(buffer);
    REQUIRE(!reg_buf_mr(pd, handle, buffer + 1, LOOPBACK_SIZE, WRITABLE) && errno == EINVAL);
    struct ibv_mr *mr = reg_buf_mr(pd, handle, buffer, LOOPBACK_SIZE, WRITABLE);
    REQUIRE(mr && loopback_write(&end, 1, buffer, mr->rkey) == IBV_WC_SUCCESS);
    REQUIRE(memcmp(buffer, end.mr->addr, LOOPBACK_SIZE) == 0);
    REQUIRE(ibv_dereg_mr(mr) == 0);
    free_buf(handle);
}

/* A real dmabuf cannot shrink, but softhca takes any file that it can map. */
static void truncated_dmabuf(void)
{
    struct ibv_mr *(*reg_dmabuf_mr)(struct ibv_pd *, uint64_t, size_t, uint64_t, int, int) =
        dlvsym(RTLD_DEFAULT, "ibv_reg_dmabuf_mr", "IBVERBS_1.12");
    struct loopback end = loopback_open(pd);
    int fd = memfd_create("buffer", 0);

    REQUIRE(ftruncate(fd, LOOPBACK_SIZE) == 0);
    struct ibv_mr *mr = reg_dmabuf_mr(pd, 0, LOOPBACK_SIZE, 0, fd, WRITABLE);
    REQUIRE(mr && loopback_write(&end, 1, NULL, mr->rkey) == IBV_WC_SUCCESS);
    REQUIRE(ftruncate(fd, 0) == 0);
    REQUIRE(loopback_write(&end, 2, NULL, mr->rkey) != IBV_WC_SUCCESS);
}

static void refusals(void)
{
    void *(*alloc_dmah)(struct ibv_context *, void *) =
        dlvsym(RTLD_DEFAULT, "ibv_alloc_dmah", "IBVERBS_1.15");
    int status, cmd_fd = pd->context->cmd_fd;

    REQUIRE(alloc_dmah && !alloc_dmah(pd->context, NULL) && errno == EOPNOTSUPP);
    REQUIRE(!ibv_import_device(-1) && errno == EBADF);
    REQUIRE(!ibv_import_pd(ibv_open_device(pd->context->device), pd->handle) && errno == ENOENT);
    if (!fork())
        _exit(ibv_import_device(dup(cmd_fd)) ? 0 : errno);
    REQUIRE(wait(&status) > 0 && WIFEXITED(status) && WEXITSTATUS(status) == EOPNOTSUPP);
}

int main(int argc, char **argv)
{
    static const struct named_case cases[] = {
        {"registration", registration},
        {"registration-on-old-kernel", registration_on_old_kernel},
        {"close-with-live-region", close_with_live_region},
        {"async-descriptor", async_descriptor},
        {"verb-left-to-stock-library", verb_left_to_stock_library},
        {"newer-verbs", newer_verbs},
        {"truncated-dmabuf", truncated_dmabuf},
        {"refusals", refusals},
        {0},
    };

    pd = open_pd();
    run_named_case(argc, argv, cases);
    return 0;
}
