/* The FLUSH operation. */
#include "base/later_verbs.h"
#include "conform/work.h"

#define GROUP "remote-flush"

enum { REGION_SIZE = 8192 };

static const struct flush {
    const char *name;
    size_t length;
    uint8_t placement, selectivity;
    bool is_on_demand, region_lacks_right, qp_lacks_right;
    enum ibv_wc_status status;
} flushes[] = {
    {"range", REGION_SIZE, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE, .status = IBV_WC_SUCCESS},
    {"whole-region", 12345678, IBV_FLUSH_GLOBAL, IBV_FLUSH_MR, .status = IBV_WC_SUCCESS},
    {"on-demand", 8, IBV_FLUSH_GLOBAL, .is_on_demand = true, .status = IBV_WC_SUCCESS},
    {"past-the-end", REGION_SIZE + 1, IBV_FLUSH_GLOBAL, .status = IBV_WC_REM_ACCESS_ERR},
    {"persistent", 8, IBV_FLUSH_GLOBAL | IBV_FLUSH_PERSISTENT, .status = IBV_WC_REM_ACCESS_ERR},
    {"region-lacks-right", 8, IBV_FLUSH_GLOBAL, IBV_FLUSH_MR, .region_lacks_right = true,
     .status = IBV_WC_REM_ACCESS_ERR},
    {"qp-lacks-right", 8, IBV_FLUSH_GLOBAL, .qp_lacks_right = true,
     .status = IBV_WC_REM_ACCESS_ERR},
};

static void name_srq(const struct end *end, struct ibv_qp_ex *qp)
{
    if (end->transport == XRC)
        ibv_wr_set_xrc_srqn(qp, end->peer.srqn);
}

CHECK(after_a_write, PAIR | RC | XRC,
      "A FLUSH completes once earlier WRITEs are visible, if the region and the QP allow its "
      "placement and it is in range.",
      MAN("ibv_wr_post") "; " RDMA_CORE("tests/test_qpex.py"), ROWS(flushes))
{
    const struct flush *row = self.row;
    const struct ibv_device_attr_ex *attr = &dev.attr_ex;
    uint32_t paged =
        self.transport == RC ? attr->odp_caps.per_transport_caps.rc_odp_caps : attr->xrc_odp_caps;

    need(!row->is_on_demand || (paged & IBV_ODP_SUPPORT_FLUSH), "FLUSH with on-demand paging");

    struct end *end = OPEN(.send_ops = IBV_QP_EX_WITH_FLUSH | IBV_QP_EX_WITH_RDMA_WRITE);
    struct ibv_mr *mr = ibv_reg_mr(dev.pd, end->buffer, REGION_SIZE,
                                   FULL_ACCESS | IBV_ACCESS_FLUSH_GLOBAL |
                                       (row->is_on_demand ? IBV_ACCESS_ON_DEMAND : 0));

    need(mr || (errno != EINVAL && errno != EOPNOTSUPP), "regions that allow FLUSH");
    end->attr.qp_access_flags |= row->qp_lacks_right ? 0 : IBV_ACCESS_FLUSH_GLOBAL;
    end_connect(end);
    offer(end, B, (uintptr_t)end->buffer, (row->region_lacks_right ? end->mr : MADE(mr))->rkey);
    ON (A) {
        struct ibv_qp_ex *qp = MADE(ibv_qp_to_qp_ex(end->qp));

        fill(end->buffer, REGION_SIZE, 1);
        ibv_wr_start(qp);
        qp->wr_flags = 0;
        ibv_wr_rdma_write(qp, end->peer.rkey, end->peer.addr);
        name_srq(end, qp);
        ibv_wr_set_sge(qp, end->mr->lkey, (uintptr_t)end->buffer, REGION_SIZE);
        qp->wr_id = 2;
        qp->wr_flags = IBV_SEND_SIGNALED;
        (*flush_of(qp))(qp, end->peer.rkey, end->peer.addr, row->length, row->placement,
                        row->selectivity);
        name_srq(end, qp);
        MUST(ibv_wr_complete(qp));

        struct ibv_wc wc = next_completion(end->send_cq);

        expect_status(&wc, row->status, row->qp_lacks_right ? IBV_WC_REM_INV_REQ_ERR : row->status);
        EXPECT_EQ(wc.wr_id, 2);
        EXPECT(wc.status || wc.opcode == IBV_WC_FLUSH);
    }
    ON (B)
        expect_bytes(end->buffer, REGION_SIZE, 1);
    if (!row->status)
        expect_traffic(end);
}
