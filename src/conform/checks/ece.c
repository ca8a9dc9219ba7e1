/* Enhanced connection establishment. */
#include "conform/cm.h"

#define GROUP "ece"

static struct ibv_ece query_ece(struct ibv_qp *qp)
{
    struct ibv_ece ece;
    int error = ibv_query_ece(qp, &ece);

    need(error != EOPNOTSUPP, "ECE");
    MUST(error);
    return ece;
}

CHECK(no_more_than_offered, PAIR | RC,
      "A QP names its vendor, agrees only to options that were offered, and then works.",
      MAN("ibv_query_ece") "; " MAN("ibv_set_ece"))
{
    struct end *end = OPEN();
    struct ibv_ece offered = query_ece(end->qp), wrong = {offered.vendor_id, .comp_mask = 1 << 30};

    EXPECT_NE(offered.vendor_id, 0);
    SHARE(A, offered);

    struct ibv_ece agreed = offered;
    int error = ibv_set_ece(end->qp, &agreed);

    need(error != EOPNOTSUPP, "ECE");
    MUST(error);
    EXPECT_ERRNO(ibv_set_ece(end->qp, &wrong), EINVAL);
    expect_traffic(end_connect(end));
    EXPECT_EQ(query_ece(end->qp).options & ~offered.options, 0);
}

static void expect_remote(struct rdma_cm_id *id, struct ibv_ece expected)
{
    struct ibv_ece seen;

    MUST_SYS(rdma_get_remote_ece(id, &seen));
    EXPECT_EQ(seen.vendor_id, expected.vendor_id);
    EXPECT_EQ(seen.options, expected.options);
}

CHECK(carried_by_cm, PAIR | RC,
      "The connection manager carries the vendor, and the options of each side.",
      MAN("rdma_set_local_ece") "; " MAN("rdma_get_remote_ece"))
{
    struct ibv_ece of_a = {0x123456, 0x89abcdef, 0}, of_b = {0x123456, 0x01020304, 0};
    struct end *end = OPEN();
    struct rdma_conn_param *param = parameters(0, 0);

    query_ece(end->qp);
    param->qp_num = end->qp->qp_num;

    struct link *link = link_listen(RDMA_PS_TCP, own_ip(), 8);

    ON (A) {
        link->id = resolve(make_id(link->channel, RDMA_PS_TCP), link->address);
        MUST_SYS(rdma_set_local_ece(link->id, &of_a));
        MUST_SYS(rdma_connect(link->id, param));
    }
    ON (B) {
        link->id = expect_cm_event(link->channel, RDMA_CM_EVENT_CONNECT_REQUEST, 0).event.id;
        expect_remote(link->id, of_a);
        MUST_SYS(rdma_set_local_ece(link->id, &of_b));
        MUST_SYS(rdma_accept(link->id, param));
    }
    ON (A) {
        expect_cm_event(link->channel, RDMA_CM_EVENT_CONNECT_RESPONSE, 0);
        expect_remote(link->id, of_b);
    }
}
