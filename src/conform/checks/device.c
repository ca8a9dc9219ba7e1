/* What a device says about itself, and whether it is true. */
#include "conform/work.h"

#include <endian.h>

#define GROUP "device"

CHECK(identity, SOLO, "A device has one non-zero GUID, and both queries describe it alike.",
      MAN("ibv_get_device_guid") "; " MAN("ibv_query_device_ex"))
{
    const struct ibv_device_attr *again = &dev.attr_ex.orig_attr;

    EXPECT_NE(dev.attr.node_guid, 0);
    EXPECT_EQ(ibv_get_device_guid(dev.context->device), dev.attr.node_guid);
    EXPECT_EQ(again->node_guid, dev.attr.node_guid);
    EXPECT_EQ(again->max_qp_wr, dev.attr.max_qp_wr);
    EXPECT_EQ(again->device_cap_flags, dev.attr.device_cap_flags);
    EXPECT_GE(dev.context->num_comp_vectors, 1);
}

CHECK(limits, SOLO, "A device has room for each basic kind of object.", MAN("ibv_query_device"))
{
#define LIMIT(field, least)                                                                        \
    do {                                                                                           \
        EXPECT_GE(dev.attr.field, least);                                                          \
        note(#field "=%d", dev.attr.field);                                                        \
    } while (0)
    LIMIT(max_qp, 1);
    LIMIT(max_qp_wr, 1);
    LIMIT(max_sge, 1);
    LIMIT(max_sge_rd, 1);
    LIMIT(max_cq, 1);
    LIMIT(max_cqe, 1);
    LIMIT(max_mr, 1);
    LIMIT(max_pd, 1);
    LIMIT(max_qp_rd_atom, 1);
    LIMIT(max_qp_init_rd_atom, 1);
    LIMIT(max_srq, 0);
    LIMIT(max_srq_wr, dev.attr.max_srq > 0);
    LIMIT(max_srq_sge, dev.attr.max_srq > 0);
    LIMIT(max_mcast_grp, 0);
    LIMIT(max_mcast_qp_attach, dev.attr.max_mcast_grp > 0);
}

CHECK(port, SOLO, "An active port has a valid MTU and tables; a port that is not there is EINVAL.",
      MAN("ibv_query_port") "; " RDMA_CORE("tests/test_device.py"))
{
    struct ibv_port_attr attr;

    EXPECT_GE(dev.port.active_mtu, IBV_MTU_256);
    EXPECT_LE(dev.port.active_mtu, dev.port.max_mtu);
    EXPECT_LE(dev.port.max_mtu, IBV_MTU_4096);
    EXPECT_GE(dev.port.max_msg_sz, dev.mtu);
    EXPECT_GE(dev.port.gid_tbl_len, 1);
    EXPECT_ERRNO(ibv_query_port(dev.context, dev.attr.phys_port_cnt + 1, &attr), EINVAL);
}

CHECK(gid_table, SOLO, "The three ways to read the GID table agree; an empty entry is ENODATA.",
      MAN("ibv_query_gid") "; " MAN("ibv_query_gid_ex"))
{
    size_t room = (size_t)dev.port.gid_tbl_len * dev.attr.phys_port_cnt;
    struct ibv_gid_entry *table = allocate(room * sizeof(*table)), entry;
    ssize_t listed = ibv_query_gid_table(dev.context, table, room, 0), on_port = 0, valid = 0;
    union ibv_gid gid;

    EXPECT_GE(listed, 1);
    for (ssize_t i = 0; i < listed; i++) {
        MUST(ibv_query_gid_ex(dev.context, table[i].port_num, table[i].gid_index, &entry, 0));
        MUST_SYS(ibv_query_gid(dev.context, table[i].port_num, table[i].gid_index, &gid));
        expect_same(&entry, &table[i], sizeof(entry));
        expect_same(&gid, &entry.gid, sizeof(gid));
        on_port += entry.port_num == (uint32_t)target->port;
    }
    for (int index = 0; index < dev.port.gid_tbl_len; index++) {
        int error = ibv_query_gid_ex(dev.context, target->port, index, &entry, 0);

        EXPECT_EITHER(error, 0, ENODATA);
        valid += !error;
    }
    EXPECT_EQ(valid, on_port);
}

CHECK(gid_out_of_range, SOLO, "A GID index past the table fails, each call in its own convention.",
      MAN("ibv_query_gid") "; " MAN("ibv_query_gid_ex"))
{
    struct ibv_gid_entry entry;

    EXPECT_EQ(ibv_query_gid(dev.context, target->port, dev.port.gid_tbl_len, &entry.gid), -1);
    EXPECT_ERRNO(ibv_query_gid_ex(dev.context, target->port, dev.port.gid_tbl_len, &entry, 0),
                 EINVAL);
}

CHECK(every_gid_carries_traffic, PAIR | RC | UD,
      "Each of the first GIDs in the table can be the source and destination of a message.",
      MAN("ibv_create_ah"))
{
    struct ibv_gid_entry entry;

    for (int index = 0; index < 4; index++) {
        /* On InfiniBand, Linux lists an unused entry as the subnet's prefix without a GUID. */
        if (ibv_query_gid_ex(dev.context, target->port, index, &entry, 0) ||
            !entry.gid.global.interface_id)
            continue;

        struct end *end = OPEN();
        during("GID index %d", index);
        end->attr.ah_attr = own_path(index);
        expect_traffic(end_connect(end));
        ON (A)
            note("%d", index);
    }
}

CHECK(pkey_table, SOLO, "The first P_Key is valid and found by value; past the table is -1.",
      MAN("ibv_query_pkey") "; " MAN("ibv_get_pkey_index"))
{
    __be16 pkey;

    MUST_SYS(ibv_query_pkey(dev.context, target->port, 0, &pkey));
    EXPECT_NE(be16toh(pkey) & 0x7fff, 0);
    EXPECT_EQ(ibv_get_pkey_index(dev.context, target->port, pkey), 0);
    EXPECT_EQ(ibv_query_pkey(dev.context, target->port, dev.port.pkey_tbl_len, &pkey), -1);
}

CHECK(contexts_are_independent, PAIR, "Closing one context of a device leaves another at work.",
      MAN("ibv_open_device"))
{
    struct end *end = CONNECT();
    struct ibv_context *second = MADE(ibv_open_device(dev.context->device));

    EXPECT(second != dev.context);
    MUST(ibv_dealloc_pd(MADE(ibv_alloc_pd(second))));
    MUST_SYS(ibv_close_device(second));
    expect_traffic(end);
}

static const struct capacity {
    const char *name;
    size_t offset;
    const int *limit;
} capacities[] = {
    {"send-wr", offsetof(struct ibv_qp_cap, max_send_wr), &dev.attr.max_qp_wr},
    {"recv-wr", offsetof(struct ibv_qp_cap, max_recv_wr), &dev.attr.max_qp_wr},
    {"send-sge", offsetof(struct ibv_qp_cap, max_send_sge), &dev.attr.max_sge},
    {"recv-sge", offsetof(struct ibv_qp_cap, max_recv_sge), &dev.attr.max_sge},
};

CHECK(qp_limit, SOLO,
      "A QP may ask for a quarter of an advertised limit, but not for eight times it.",
      MAN("ibv_query_device") "; " RDMA_CORE("tests/test_qp.py"), ROWS(capacities))
{
    const struct capacity *capacity = self.row;
    struct ibv_cq *cq = make_cq(4);
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    uint32_t *asked = (uint32_t *)((char *)&init.cap + capacity->offset);
    /* Linux 6.1's mlx5 counts blocks, of which a request may take four. */
    uint32_t part = *capacity->limit < 1 << 16 ? (*capacity->limit + 3) / 4 : 1 << 14;

    /* One limit stands for both queues, and mlx5's receives may be four times as many. */
    *asked = *capacity->limit * 8U;
    EXPECT_EITHER(IF_NULL(ibv_create_qp(dev.pd, &init)), EINVAL, ENOMEM);
    *asked = part;
    MUST(ibv_destroy_qp(MADE(ibv_create_qp(dev.pd, &init))));
    EXPECT_GE(*asked, part);
}

CHECK(cq_limit, SOLO, "A CQ larger than max_cqe, or on a vector that is not there, is EINVAL.",
      MAN("ibv_create_cq") "; " RDMA_CORE("tests/test_cq.py"))
{
    struct ibv_context *context = dev.context;

    EXPECT_ERRNO(IF_NULL(ibv_create_cq(context, dev.attr.max_cqe + 1, NULL, NULL, 0)), EINVAL);
    EXPECT_ERRNO(IF_NULL(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors)), EINVAL);
    MADE(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors - 1));
}

CHECK(srq_limit, SOLO, "An SRQ far beyond max_srq_wr or max_srq_sge is EINVAL.",
      MAN("ibv_query_device") "; " MAN("ibv_create_srq"))
{
    struct ibv_srq_init_attr deep = {.attr = {dev.attr.max_srq_wr * 4U, 1, 0}};
    struct ibv_srq_init_attr wide = {.attr = {1, dev.attr.max_srq_sge * 4U, 0}};

    need(dev.attr.max_srq > 0, "shared receive queues");
    EXPECT_ERRNO(IF_NULL(ibv_create_srq(dev.pd, &deep)), EINVAL);
    EXPECT_ERRNO(IF_NULL(ibv_create_srq(dev.pd, &wide)), EINVAL);
}
