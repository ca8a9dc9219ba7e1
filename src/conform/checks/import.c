/* Importing a context and its objects, within a process. */
#include "base/later_verbs.h"
#include "conform/work.h"

#include <fcntl.h>
#include <unistd.h>

#define GROUP "import"

static struct ibv_context *import_context(struct ibv_context *context)
{
    return OPTIONAL(ibv_import_device(dup(context->cmd_fd)));
}

/* An end on an imported PD, whose region is the original's. */
static struct end *connect_imported(struct ibv_pd *original, struct ibv_mr **first)
{
    struct ibv_pd *pd = MADE(ibv_import_pd(import_context(original->context), original->handle));
    struct end *end = OPEN(.pd = pd);

    *first = make_mr(original, end->buffer, end->size, FULL_ACCESS);
    end->mr = MADE(ibv_import_mr(pd, (*first)->handle));
    return end_connect(end);
}

CHECK(region, PAIR | RC,
      "An imported region has the original's keys, and serves QPs of the imported PD until it is "
      "deregistered through either.",
      MAN("ibv_import_pd") "; " MAN("ibv_import_mr"))
{
    struct ibv_mr *first;
    struct end *end = connect_imported(dev.pd, &first);

    EXPECT_EQ(end->mr->lkey, first->lkey);
    EXPECT_EQ(end->mr->rkey, first->rkey);
    EXPECT_EQ(end->mr->length, first->length);
    EXPECT(!end->mr->addr);
    expect_traffic(end);
    ON (B) {
        ibv_unimport_mr(end->mr);
        end->mr = MADE(ibv_import_mr(end->pd, first->handle));
    }
    ON (A)
        perform_op(end, WRITE, 0, 100);
    ON (B) {
        MUST(ibv_dereg_mr(end->mr));
        ibv_unimport_mr(first);
    }
    ON (A) {
        post_op(end, WRITE, 1, 0, 100);
        expect_completion(end->send_cq, 1, IBV_WC_REM_ACCESS_ERR);
    }
}

CHECK(outlives_the_first_context, PAIR | RC,
      "Objects last until every context that shares them is closed.", MAN("ibv_import_device"))
{
    struct ibv_context *context = MADE(ibv_open_device(dev.context->device));
    struct ibv_pd *pd = MADE(ibv_alloc_pd(context));
    struct ibv_mr *first;
    struct end *end = connect_imported(pd, &first);

    ibv_unimport_mr(first);
    ibv_unimport_pd(pd);
    MUST_SYS(ibv_close_device(context));
    expect_traffic(end);
}

CHECK(pd_is_busy, SOLO, "A PD is busy while an object is on it, in whichever context.",
      MAN("ibv_import_pd"))
{
    struct ibv_context *context = import_context(dev.context);
    struct ibv_pd *first = MADE(ibv_alloc_pd(dev.context));
    struct ibv_pd *pd = MADE(ibv_import_pd(context, first->handle));
    struct ibv_mr *mr = make_mr(pd, allocate(KIB), KIB, 0);
    int fd = context->cmd_fd;

    EXPECT_ERRNO(ibv_dealloc_pd(first), EBUSY);
    MUST(ibv_dereg_mr(mr));
    MUST(ibv_dealloc_pd(first));
    ibv_unimport_pd(pd);
    MUST_SYS(ibv_close_device(context));
    EXPECT_ERRNO(IF_MINUS(fcntl(fd, F_GETFD)), EBADF);
}

CHECK(unknown_handle, SOLO, "A handle of an object that is gone cannot be imported.",
      MAN("ibv_import_mr"))
{
    struct ibv_pd *pd = MADE(ibv_import_pd(import_context(dev.context), dev.pd->handle));
    struct ibv_mr *mr = make_mr(dev.pd, allocate(KIB), KIB, 0);
    uint32_t handle = mr->handle;

    MUST(ibv_dereg_mr(mr));
    EXPECT_EITHER(IF_NULL(ibv_import_mr(pd, handle)), ENOENT, EINVAL);
}

CHECK(device_memory, SOLO, "Imported device memory has the original's bytes.", MAN("ibv_import_dm"))
{
    uint8_t bytes[64];

    need(dev.attr_ex.max_dm_size, "device memory");
#ifdef RDMA_CORE_BEFORE_35
    need(ibv_import_dm, "ibv_import_dm");
#endif

    struct ibv_context *context = import_context(dev.context);
    struct ibv_dm *first =
        MADE(ibv_alloc_dm(dev.context, &(struct ibv_alloc_dm_attr){.length = 64}));
    struct ibv_dm *dm = MADE(ibv_import_dm(context, *dm_handle_of(first)));

    fill(bytes, sizeof(bytes), 1);
    MUST(ibv_memcpy_to_dm(first, 0, bytes, sizeof(bytes)));
    fill(bytes, sizeof(bytes), BLANK);
    MUST(ibv_memcpy_from_dm(bytes, dm, 0, sizeof(bytes)));
    expect_bytes(bytes, sizeof(bytes), 1);
    ibv_unimport_dm(first);
    MUST(ibv_free_dm(dm));
}
