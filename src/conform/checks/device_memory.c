/* Memory on the device. */
#include "conform/work.h"

#define GROUP  "device-memory"
#define SOURCE MAN("ibv_alloc_dm")

enum { SIZE = 8192, START = 1024, REGION = 4096, ACCESS = FULL_ACCESS | IBV_ACCESS_ZERO_BASED };

static struct ibv_dm *make_dm(void)
{
    need(dev.attr_ex.max_dm_size >= 2 * SIZE, "device memory");
    return MADE(ibv_alloc_dm(dev.context, &(struct ibv_alloc_dm_attr){SIZE, 3, 0}));
}

CHECK(copies, SOLO, "Bytes copied to device memory come back; a copy past its end is refused.",
      SOURCE)
{
    struct ibv_dm *dm = make_dm();
    uint8_t *data = allocate(SIZE), *back = allocate(SIZE);

    fill(data, SIZE, 1);
    MUST(ibv_memcpy_to_dm(dm, 0, data, SIZE));
    EXPECT_EITHER(ibv_memcpy_to_dm(dm, 4, back, SIZE), EFAULT, EINVAL);
    EXPECT_EITHER(ibv_memcpy_from_dm(back, dm, SIZE, 4), EFAULT, EINVAL);
    MUST(ibv_memcpy_from_dm(back, dm, 64, SIZE - 64));
    expect_same(back, data + 64, SIZE - 64);
    MUST(ibv_free_dm(dm));
}

CHECK(limit, SOLO, "More than max_dm_size is refused, and what is freed can be had again.", SOURCE)
{
    struct ibv_alloc_dm_attr attr = {.length = dev.attr_ex.max_dm_size + 4096};

    MUST(ibv_free_dm(make_dm()));
    EXPECT_EITHER(IF_NULL(ibv_alloc_dm(dev.context, &attr)), EINVAL, ENOMEM);
    attr.length = dev.attr_ex.max_dm_size / 2;
    for (int round = 0; round < 4; round++)
        MUST(ibv_free_dm(MADE(ibv_alloc_dm(dev.context, &attr))));
}

CHECK(registration, SOLO, "A region must be zero-based and within the memory, which is then EBUSY.",
      SOURCE)
{
    struct ibv_dm *dm = make_dm();

    EXPECT_ERRNO(IF_NULL(ibv_reg_dm_mr(dev.pd, dm, 0, SIZE, FULL_ACCESS)), EINVAL);
    EXPECT_ERRNO(IF_NULL(ibv_reg_dm_mr(dev.pd, dm, 4, SIZE, ACCESS)), EINVAL);

    struct ibv_mr *mr = MADE(ibv_reg_dm_mr(dev.pd, dm, 0, SIZE, ACCESS));
    EXPECT_ERRNO(ibv_free_dm(dm), EBUSY);
    MUST(ibv_dereg_mr(mr));
    MUST(ibv_free_dm(dm));
}

CHECK(traffic, PAIR, "A region of device memory is addressed from zero, locally and remotely.",
      SOURCE)
{
    struct ibv_dm *dm = make_dm();
    struct ibv_mr *mr = MADE(ibv_reg_dm_mr(dev.pd, dm, START, REGION, ACCESS));
    struct end *end = CONNECT();

    offer(end, B, 0, mr->rkey);
    ON (A) {
        struct ibv_send_wr *wr = request(end, WRITE, 1, 64, 2000);

        fill(end->buffer, 2000, 1);
        MUST(ibv_memcpy_to_dm(dm, START + 128, end->buffer, 2000));
        wr->sg_list[0] = (struct ibv_sge){128, 2000, mr->lkey};
        perform(end, wr);
        perform_op(end, READ, 64, 2000);
        expect_bytes(end->buffer + 64, 2000, 1);
        post_op(end, WRITE, 2, REGION - 4, 8);
        expect_completion(end->send_cq, 2, IBV_WC_REM_ACCESS_ERR);
    }
    ON (B) {
        MUST(ibv_memcpy_from_dm(end->buffer, dm, START + 64, 2000));
        expect_bytes(end->buffer, 2000, 1);
    }
}
