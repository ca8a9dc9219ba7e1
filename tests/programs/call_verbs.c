/* Calls each verb that a fault rule can make fail, again if it does, and prints each failure. */
#include "base/errno_names.h"
#include "rig.h"

#include <string.h>

#define CALL(verb, succeeds)                                                                       \
    for (int tries = 0; tries < 5 && !(succeeds); tries++)                                         \
    printf("ibv_" #verb " %s\n", errno_symbol(errno))

int main(void)
{
    struct end end = {.buffer = (uint8_t[8]){0}};
    struct ibv_ah_attr address = {.grh.sgid_index = GID_INDEX, .is_global = 1, .port_num = 1};
    struct ibv_srq_init_attr shared = {.attr = {.max_wr = 1, .max_sge = 1}};
    struct ibv_wc wc;

    CALL(open_device, (end.context = open_device()));
    CALL(alloc_pd, (end.pd = ibv_alloc_pd(end.context)));
    CALL(reg_mr, (end.mr = ibv_reg_mr(end.pd, end.buffer, 8, ALL_RIGHTS)));
    CALL(alloc_mw, ibv_alloc_mw(end.pd, IBV_MW_TYPE_1));
    CALL(create_comp_channel, (end.channel = ibv_create_comp_channel(end.context)));
    CALL(create_cq, (end.cq = ibv_create_cq(end.context, 4, NULL, end.channel, 0)));

    struct ibv_qp_init_attr request = qp_request(&end, IBV_QPT_RC);

    CALL(create_qp, (end.qp = ibv_create_qp(end.pd, &request)));
    end.attr.port_num = 1;
    CALL(modify_qp,
         !move_to(&end, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    REQUIRE(!move_to(&end, IBV_QPS_ERR, 0));
    REQUIRE(!ibv_query_gid(end.context, 1, GID_INDEX, &address.grh.dgid));
    CALL(create_ah, ibv_create_ah(end.pd, &address));
    CALL(post_send, !post(&end, make_request(&end, IBV_WR_SEND, 8)));
    CALL(post_recv, !post_receive(&end, 8));
    CALL(create_srq, (end.srq = ibv_create_srq(end.pd, &shared)));
    CALL(post_srq_recv, !post_receive(&end, 8));
    CALL(poll_cq, ibv_poll_cq(end.cq, 1, &wc) >= 0);
    CALL(req_notify_cq, !ibv_req_notify_cq(end.cq, 0));
    CALL(destroy_qp, !ibv_destroy_qp(end.qp));
    CALL(dereg_mr, !ibv_dereg_mr(end.mr));
    return 0;
}
