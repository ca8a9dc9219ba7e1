/*
 * shortage KIND AMOUNT...: for each AMOUNT, a new process in a new fabric uses the adapter with
 * only that much of a resource to spare, and prints the call that fails first, or "nothing". That
 * call must give the right errno, and must succeed once the shortage is over, as must all that
 * follows. Without arguments, it uses the adapter once, in the fabric that it is given.
 */
#include "base/portable.h"
#include "loopback.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { DESCRIPTORS = 128, KIB = 1024, UNREACHED = 2 };

static const struct shortage {
    const char *name;
    void (*begin)(long amount);
    void (*end)(void);
    int error;
} * shortage;

static const char *fabric;
static char first_failure[64] = "nothing";

static int taken[DESCRIPTORS], taken_count;

static void take_descriptors(long spare)
{
    REQUIRE(setrlimit(RLIMIT_NOFILE, &(struct rlimit){DESCRIPTORS, DESCRIPTORS}) == 0);
    while ((taken[taken_count] = dup(STDERR_FILENO)) >= 0)
        taken_count++;
    for (; spare > 0 && taken_count; spare--)
        close(taken[--taken_count]);
}

static void return_descriptors(void)
{
    while (taken_count)
        close(taken[--taken_count]);
}

static atomic_long allocations_left = LONG_MAX;
static bool fails_once;

static void fail_allocations_after(long count)
{
    allocations_left = count;
}

static void fail_one_allocation_after(long count)
{
    fails_once = true;
    allocations_left = count;
}

static void allow_allocations(void)
{
    if (allocations_left >= 0)
        strcpy(first_failure, "unreached");
    allocations_left = LONG_MAX;
}

#ifndef __SANITIZE_ADDRESS__

/* The stock libraries and this program are not under test. libc may be working for softhca. */
static bool is_refused(const void *caller)
{
    Dl_info place;

    if (!shortage || !dladdr(caller, &place) ||
        !(strstr(place.dli_fname, "libsofthca") || strstr(place.dli_fname, "libc.")))
        return false;

    long left = allocations_left--;

    if (left > 0 || (left < 0 && fails_once))
        return false;
    errno = ENOMEM;
    return true;
}

#define UNLESS_REFUSED(call) (is_refused(__builtin_return_address(0)) ? NULL : (call))

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *old, size_t size);
void *__libc_memalign(size_t alignment, size_t size);

void *malloc(size_t size)
{
    return UNLESS_REFUSED(__libc_malloc(size));
}

void *calloc(size_t count, size_t size)
{
    return UNLESS_REFUSED(__libc_calloc(count, size));
}

void *realloc(void *old, size_t size)
{
    return UNLESS_REFUSED(__libc_realloc(old, size));
}

void *memalign(size_t alignment, size_t size)
{
    return UNLESS_REFUSED(__libc_memalign(alignment, size));
}

void *mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
    return UNLESS_REFUSED((void *)syscall(SYS_mmap, address, size, protection, flags, fd, offset))
               ?: MAP_FAILED;
}

#endif

static void set_soft_limit(int resource, rlim_t value)
{
    struct rlimit limit;

    REQUIRE(getrlimit(resource, &limit) == 0);
    limit.rlim_cur = value < limit.rlim_max ? value : limit.rlim_max;
    REQUIRE(setrlimit(resource, &limit) == 0);
}

static void limit_address_space(long spare_kib)
{
    char pages[32] = "";
    int fd = open("/proc/self/statm", O_RDONLY);

    REQUIRE(read(fd, pages, sizeof(pages) - 1) > 0 && close(fd) == 0);
    set_soft_limit(RLIMIT_AS, strtol(pages, NULL, 10) * getpagesize() + spare_kib * KIB);
}

static void limit_file_size(long kib)
{
    set_soft_limit(RLIMIT_FSIZE, kib * KIB);
}

static void lift_limits(void)
{
    set_soft_limit(RLIMIT_AS, RLIM_INFINITY);
    set_soft_limit(RLIMIT_FSIZE, RLIM_INFINITY);
}

static int ballast;

static void fill_file_system(long spare_kib)
{
    struct statvfs status;

    REQUIRE((ballast = open(fabric, O_WRONLY | O_TMPFILE, 0600)) >= 0);
    REQUIRE(fstatvfs(ballast, &status) == 0);

    long size = (long)(status.f_bavail * status.f_frsize);

    REQUIRE(size <= 16L * KIB * KIB); /* so it is one that was made for this */
    REQUIRE(posix_fallocate(ballast, 0, size - spare_kib * KIB) == 0);
}

static void free_file_system(void)
{
    close(ballast);
}

static const struct shortage shortages[] = {
    {"descriptors", take_descriptors, return_descriptors, EMFILE},
    {"allocations", fail_allocations_after, allow_allocations, ENOMEM},
    {"one-allocation", fail_one_allocation_after, allow_allocations, ENOMEM},
    {"address-space", limit_address_space, lift_limits, ENOMEM},
    {"file-size", limit_file_size, lift_limits, EFBIG},
    {"space", fill_file_system, free_file_system, ENOSPC},
};

static void end_shortage(void)
{
    if (shortage)
        shortage->end();
    shortage = NULL;
}

static void note_failure(const char *step)
{
    int error = errno, expected = shortage ? shortage->error : 0;

    end_shortage();
    if (!expected || error != expected) {
        fprintf(stderr, "%s fails with: %s\n", step, strerror(error));
        exit(1);
    }
    step += strspn(step, "!(");
    step = strstr(step, "= ") ? strstr(step, "= ") + 2 : step;
    snprintf(first_failure, sizeof(first_failure), "%.*s", (int)strcspn(step, "("), step);
}

#define STEP(succeeds)                                                                             \
    while (errno = 0, !(succeeds))                                                                 \
    note_failure(#succeeds)

/* What happens in the background has no errno to give. */
static bool blame_shortage(void)
{
    errno = shortage ? shortage->error : 0;
    return false;
}

static bool transfer(struct ibv_pd *pd, struct loopback *end)
{
    struct ibv_qp_init_attr init = {
        .send_cq = end->cq, .recv_cq = end->cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};

    STEP(end->qp = ibv_create_qp(pd, &init));
    connect_qp_with(
        end->qp, end->qp->qp_num,
        (struct ibv_qp_attr){.qp_access_flags = WRITABLE, .timeout = shortage ? 8 : 16});
    memset(loopback_target(end), 0, LOOPBACK_SIZE);

    enum ibv_wc_status status = loopback_write(end, 1, loopback_target(end), end->mr->rkey);

    REQUIRE(ibv_destroy_qp(end->qp) == 0);
    REQUIRE(status || memcmp(end->mr->addr, loopback_target(end), LOOPBACK_SIZE) == 0);
    return status == IBV_WC_SUCCESS || blame_shortage();
}

static void use_datagrams(struct ibv_pd *pd, struct ibv_cq *cq)
{
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_UD};
    struct ibv_ah_attr path = {.grh.dgid.raw = {0xff, 0x0e}, .is_global = 1, .port_num = 1};
    struct ibv_qp *qp;
    struct ibv_ah *ah;

    STEP(init.srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {4, 1, 0}}));
    STEP(!ibv_modify_srq(init.srq, &(struct ibv_srq_attr){.max_wr = 400}, IBV_SRQ_MAX_WR));
    STEP(qp = ibv_create_qp(pd, &init));
    STEP(ah = ibv_create_ah(pd, &path));
    STEP(!ibv_attach_mcast(qp, &path.grh.dgid, 0));
    REQUIRE(!ibv_detach_mcast(qp, &path.grh.dgid, 0) && !ibv_destroy_ah(ah));
    REQUIRE(!ibv_destroy_qp(qp) && !ibv_destroy_srq(init.srq));
}

static void use_verbs(void)
{
    static uint8_t memory[2 * LOOPBACK_SIZE];
    struct ibv_xrcd_init_attr domain = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1,
                                        O_CREAT};
    struct ibv_device **devices;
    struct ibv_context *context;
    struct ibv_comp_channel *channel;
    struct ibv_xrcd *xrcd;
    struct ibv_pd *pd;
    struct ibv_mw *window;
    struct loopback end;

    STEP(devices = ibv_get_device_list(NULL));
    STEP(context = ibv_open_device(devices[0]));
    STEP(pd = ibv_alloc_pd(context));
    STEP(channel = ibv_create_comp_channel(context));
    STEP(end.cq = ibv_create_cq(context, 1, NULL, channel, 0));
    STEP(!ibv_resize_cq(end.cq, 1000));
    STEP(end.mr = ibv_reg_mr(pd, memory, sizeof(memory), WRITABLE));
    STEP(window = ibv_alloc_mw(pd, IBV_MW_TYPE_1));
    STEP(xrcd = ibv_open_xrcd(context, &domain));
    STEP(transfer(pd, &end));
    use_datagrams(pd, end.cq);
    /* A failed call that left something counted would make one of these EBUSY. */
    REQUIRE(!ibv_close_xrcd(xrcd) && !ibv_dealloc_mw(window) && !ibv_dereg_mr(end.mr));
    REQUIRE(!ibv_destroy_cq(end.cq) && !ibv_destroy_comp_channel(channel));
    close_pd(pd);
    ibv_free_device_list(devices);
}

static bool read_sysfs(void)
{
    char text[32] = "";
    int fd = open("/sys/class/infiniband/softhca0/ports/1/counters/port_xmit_packets", O_RDONLY);

    if (fd < 0)
        return false;
    REQUIRE(read(fd, text, sizeof(text) - 1) > 1 && close(fd) == 0);
    return true;
}

static bool takes_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;

    /* A request that cannot be taken in is repeated, but only after seconds. */
    if (poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, shortage ? 50 : -1) == 0)
        return blame_shortage();
    if (rdma_get_cm_event(channel, &event))
        return false;

    /* librdmacm opens the device when an address is resolved, and reports a failure as an event. */
    bool is_rejected =
        event->event == RDMA_CM_EVENT_REJECTED || event->event == RDMA_CM_EVENT_ADDR_ERROR;

    REQUIRE((event->event == type || is_rejected) && !rdma_ack_cm_event(event));
    return !is_rejected || blame_shortage();
}

static bool call_a_listener(void)
{
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct rdma_cm_id *listener, *caller;
    bool has_called =
        channel && !rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP) &&
        !rdma_create_id(channel, &caller, NULL, RDMA_PS_TCP) &&
        !rdma_bind_addr(listener, (struct sockaddr *)&address) && !rdma_listen(listener, 1) &&
        !rdma_resolve_addr(caller, NULL, rdma_get_local_addr(listener), 1000) &&
        takes_event(channel, RDMA_CM_EVENT_ADDR_RESOLVED) && !rdma_resolve_route(caller, 1000) &&
        takes_event(channel, RDMA_CM_EVENT_ROUTE_RESOLVED) &&
        !rdma_connect(caller, &(struct rdma_conn_param){.qp_num = 2}) &&
        takes_event(channel, RDMA_CM_EVENT_CONNECT_REQUEST);

    /* librdmacm makes ENODEV of any failure to list or open a device. */
    return has_called || (errno == ENODEV && blame_shortage());
}

static void use_adapter(void)
{
    use_verbs();
    if (!shortage)
        return; /* the rest is slow, and is for the larger amounts */
    STEP(read_sysfs());
    STEP(call_a_listener());
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    return remove(path);
}

/* Returns false if so many allocations are never made. */
static bool try_with(const struct shortage *kind, const char *amount)
{
    char path[PATH_MAX];
    int status;

    snprintf(path, sizeof(path), "%s/own", fabric);
    if (fork() == 0) {
        alarm(60); /* a hang must not outlive the test */
        REQUIRE(setenv("SOFTHCA_FABRIC", path, 1) == 0);
        kind->begin(strtol(amount, NULL, 10));
        shortage = kind;
        use_adapter();
        end_shortage();
        use_verbs();
        puts(first_failure);
        exit(strcmp(first_failure, "unreached") == 0 ? UNREACHED : 0);
    }
    REQUIRE(wait(&status) > 0);
    if (status && status != W_EXITCODE(UNREACHED, 0)) {
        fprintf(stderr, "with %s %s, the wait status is %#x\n", kind->name, amount, status);
        exit(1);
    }
    REQUIRE(nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0);
    return status == 0;
}

int main(int argc, char **argv)
{
    const struct shortage *kind = shortages;

    if (argc == 1) {
        use_verbs();
        return 0;
    }
    while (strcmp(kind->name, argv[1]) != 0)
        REQUIRE(++kind < shortages + sizeof(shortages) / sizeof(*kind));
    REQUIRE((fabric = getenv("SOFTHCA_FABRIC")) && (mkdir(fabric, 0700) == 0 || errno == EEXIST));
    for (int i = 2; i < argc && try_with(kind, argv[i]); i++)
        continue;
    return 0;
}
