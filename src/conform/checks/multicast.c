/* UD multicast. Groups are joined through the connection manager, as a real fabric requires. */
#include "conform/cm.h"

#define GROUP  "multicast"
#define SOURCE MAN("ibv_attach_mcast")

static struct rdma_ud_param join(int which)
{
    need(dev.attr.max_mcast_grp > 0, "multicast");
    union ip address = multicast_group(which);
    struct rdma_event_channel *channel = make_cm_channel();

    MUST_SYS(rdma_join_multicast(bound_id(channel, RDMA_PS_UDP, own_ip()), &address.any, NULL));
    return expect_cm_event(channel, RDMA_CM_EVENT_MULTICAST_JOIN, 0).event.param.ud;
}

/* An end that sends to the group and has receives posted, but is not attached. */
static struct end *as_member(struct end *end, struct rdma_ud_param *group)
{
    end->attr.qkey = group->qkey;
    end->ah = MADE(ibv_create_ah(dev.pd, &group->ah_attr));
    end->peer.recv_qpn = group->qp_num;
    climb_to(end, IBV_QPS_RTS);
    for (int id = 0; id < 8; id++)
        post_recv(end, id, KIB * (id + 1), KIB);
    return end;
}

static struct end *member(struct rdma_ud_param *group)
{
    return as_member(OPEN(), group);
}

static int attach(struct end *end, const struct rdma_ud_param *group)
{
    return ibv_attach_mcast(end->qp, &group->ah_attr.grh.dgid, group->ah_attr.dlid);
}

static int detach(struct end *end, const struct rdma_ud_param *group)
{
    return ibv_detach_mcast(end->qp, &group->ah_attr.grh.dgid, group->ah_attr.dlid);
}

static void send_from(enum side side, struct end *end, uint32_t seed)
{
    ON (side) {
        fill(end->buffer, 200, seed);
        perform_op(end, SEND, 0, 200);
    }
}

static struct ibv_wc expect_copy(struct end *end, uint64_t id, uint32_t seed)
{
    struct ibv_wc wc = expect_received(end, id, 200);

    expect_bytes(end->buffer + KIB * (id + 1), 200, seed);
    return wc;
}

CHECK(one_copy_for_each_qp, TRIO | UD,
      "Each attached QP, in each process, gets one copy; a QP that is not attached gets none.",
      SOURCE)
{
    struct rdma_ud_param group = join(0);
    struct end *sender = member(&group), *members[] = {member(&group), member(&group)};
    uint32_t sender_qpn = sender->qp->qp_num;

    SHARE(A, sender_qpn);
    for (size_t i = 0; i < COUNT(members); i++)
        MUST(attach(members[i], &group));
    for (int id = 0; id < 3; id++)
        send_from(A, sender, id + 1);
    for (size_t i = 0; i < COUNT(members); i++) {
        for (int id = 0; id < 3; id++)
            EXPECT_EQ(expect_copy(members[i], id, id + 1).src_qp, sender_qpn);
        expect_silence(members[i]);
        MUST(detach(members[i], &group));
    }
    expect_empty(sender->recv_cq);
}

CHECK(attached_twice, PAIR | UD, "A QP that is attached twice still gets a single copy.", SOURCE)
{
    struct rdma_ud_param group = join(0);
    struct end *end = member(&group);

    ON (B) {
        MUST(attach(end, &group));
        MUST(attach(end, &group));
    }
    send_from(A, end, 1);
    ON (B) {
        expect_copy(end, 0, 1);
        expect_silence(end);
        MUST(detach(end, &group));
    }
}

CHECK(detach, PAIR | UD, "A detached QP gets no more, while the others still do.", SOURCE)
{
    struct rdma_ud_param group = join(0);
    struct end *leaver = member(&group), *stayer = member(&group);

    ON (B) {
        MUST(attach(leaver, &group));
        MUST(attach(stayer, &group));
    }
    send_from(A, leaver, 1);
    ON (B) {
        expect_copy(leaver, 0, 1);
        expect_copy(stayer, 0, 1);
        MUST(detach(leaver, &group));
    }
    send_from(A, leaver, 2);
    ON (B) {
        expect_copy(stayer, 1, 2);
        expect_silence(leaver);
        MUST(detach(stayer, &group));
    }
}

CHECK(own_copy_blocked, PAIR | UD,
      "A QP with BLOCK_SELF_MCAST_LB does not hear itself, but hears others, and they hear it.",
      MAN("ibv_create_qp_ex"))
{
    struct rdma_ud_param group = join(0);
    struct end *deaf = as_member(OPEN(.create_flags = IBV_QP_CREATE_BLOCK_SELF_MCAST_LB), &group);
    struct end *plain = member(&group);

    MUST(attach(deaf, &group));
    MUST(attach(plain, &group));
    barrier();
    send_from(A, deaf, 1);
    expect_copy(plain, 0, 1);
    send_from(A, plain, 2);
    expect_copy(plain, 1, 2);
    if (self.side == B)
        expect_copy(deaf, 0, 1);
    expect_copy(deaf, self.side == B, 2);
    MUST(detach(deaf, &group));
    MUST(detach(plain, &group));
}

CHECK(groups_are_apart, PAIR | UD, "A QP hears only the groups that it is attached to.", SOURCE)
{
    struct rdma_ud_param groups[] = {join(0), join(1)};
    struct end *ends[] = {member(&groups[0]), member(&groups[1])};

    ON (B)
        for (int i = 0; i < 2; i++)
            MUST(attach(ends[i], &groups[i]));
    for (int i = 0; i < 2; i++)
        send_from(A, ends[i], i + 1);
    ON (B) {
        for (int i = 0; i < 2; i++) {
            expect_copy(ends[i], 0, i + 1);
            expect_silence(ends[i]);
            MUST(detach(ends[i], &groups[i]));
        }
    }
}

CHECK(member_dies, TRIO | UD, "A member's death does not keep the others from getting their copy.",
      SOURCE)
{
    struct rdma_ud_param group = join(0);
    struct end *end = member(&group);

    if (self.side != A)
        MUST(attach(end, &group));
    send_from(A, end, 1);
    if (self.side == C)
        leave();
    await_departure();
    if (self.side == A) {
        fill(end->buffer, 200, 2);
        perform_op(end, SEND, 0, 200);
        WAIT_UNTIL (flag_raised()) {
        }
        return;
    }
    expect_copy(end, 0, 1);
    expect_copy(end, 1, 2);
    raise_flag();
    MUST(detach(end, &group));
}

static const struct rdma_ud_param unjoined = {
    .ah_attr = {.grh.dgid.raw = {0xff, 0x11, [15] = 0x42}, .dlid = 0xc042}};

CHECK(attached_qp_is_busy, SOLO | UD, "An attached QP cannot be destroyed: EBUSY.",
      MAN("ibv_create_qp"))
{
    struct end *end = CONNECT();

    need(dev.attr.max_mcast_grp > 0, "multicast");
    MUST(attach(end, &unjoined));
    EXPECT_ERRNO(ibv_destroy_qp(end->qp), EBUSY);
    MUST(detach(end, &unjoined));
}

CHECK(refusals, SOLO | UD,
      "Only a UD QP can be attached, only to a multicast GID, and only then detached: EINVAL.",
      SOURCE "; " LINUX("core/verbs.c, ib_attach_mcast"))
{
    struct end *end = CONNECT(), *connected = CONNECT(.transport = RC);

    need(dev.attr.max_mcast_grp > 0, "multicast");
    EXPECT_ERRNO(attach(connected, &unjoined), EINVAL);
    EXPECT_ERRNO(ibv_attach_mcast(end->qp, &dev.gid, unjoined.ah_attr.dlid), EINVAL);
    EXPECT_ERRNO(detach(end, &unjoined), EINVAL);
}
