/* The connection manager: the UDP port space, and multicast. */
#include "conform/cm.h"

#define GROUP  "cm"
#define EVENTS MAN("rdma_get_cm_event")

enum { REQUEST_DATA = 180, REPLY_DATA = 136, SIDR_UNSUPPORTED = 1, SIDR_REJECT = 2 };

static void aim_at(struct end *end, struct rdma_ud_param *remote)
{
    end->ah = MADE(ibv_create_ah(end->pd, &remote->ah_attr));
    end->peer.recv_qpn = remote->qp_num;
    end->attr.qkey = remote->qkey;
}

static void look_up(struct link *link)
{
    ON (A) {
        link_prepare(link);
        MUST_SYS(rdma_connect(link->id, parameters(REQUEST_DATA, 1)));
    }
}

CHECK(
    datagram_lookup, PAIR,
    "In the UDP port space, a connect yields the server's QP number, Q_Key, path and private data.",
    MAN("rdma_connect") "; " EVENTS)
{
    struct link *link = link_listen(RDMA_PS_UDP, own_ip(), 1);
    struct cm_event seen;

    look_up(link);
    ON (B) {
        seen = link_take_request(link);
        expect_private_data(&seen, REQUEST_DATA, 1);
        MUST_SYS(rdma_accept(link->id, parameters(REPLY_DATA, 2)));
    }
    ON (A) {
        seen = expect_cm_event(link->channel, RDMA_CM_EVENT_ESTABLISHED, 0);
        expect_private_data(&seen, REPLY_DATA, 2);
        EXPECT_EQ(seen.event.param.ud.qkey, RDMA_UDP_QKEY);
        aim_at(link->end, &seen.event.param.ud);
    }
    expect_traffic(link->end);
}

CHECK(datagram_lookup_rejected, PAIR,
      "A lookup that is rejected ends in UNREACHABLE, with status 2.",
      EVENTS "; " LINUX("core/cma.c, rdma_reject"))
{
    struct link *link = link_listen(RDMA_PS_UDP, own_ip(), 1);

    look_up(link);
    ON (B) {
        link_take_request(link);
        MUST_SYS(rdma_reject(link->id, NULL, 0));
    }
    ON (A)
        expect_cm_event(link->channel, RDMA_CM_EVENT_UNREACHABLE, SIDR_REJECT);
}

CHECK(datagram_lookup_of_nobody, PAIR,
      "A lookup of a port with no listener ends in UNREACHABLE, with status 1.",
      EVENTS "; " LINUX("core/cm.c"))
{
    struct link *link = link_listen(RDMA_PS_UDP, own_ip(), 1);

    ON (B) {
        MUST_SYS(rdma_destroy_id(link->listener));
        bound_id(link->channel, RDMA_PS_UDP, link->address);
    }
    look_up(link);
    ON (A)
        expect_cm_event(link->channel, RDMA_CM_EVENT_UNREACHABLE, SIDR_UNSUPPORTED);
}

CHECK(multicast_join_and_leave, PAIR,
      "A join attaches the id's QP and returns the caller's context; a leave detaches it.",
      MAN("rdma_join_multicast") "; " MAN("rdma_leave_multicast"))
{
    need(dev.attr.max_mcast_grp > 0, "multicast");
    union ip group = multicast_group(0);
    struct rdma_cm_id *id = bound_id(make_cm_channel(), RDMA_PS_UDP, own_ip());
    struct end *end = OPEN(.id = id, .transport = UD);

    MUST_SYS(rdma_join_multicast(id, &group.any, end));
    struct cm_event joined = expect_cm_event(id->channel, RDMA_CM_EVENT_MULTICAST_JOIN, 0);
    EXPECT(joined.event.param.ud.private_data == end);
    EXPECT_EQ(joined.event.param.ud.qp_num, 0xffffff);
    aim_at(end, &joined.event.param.ud);
    expect_traffic(end);

    MUST_SYS(rdma_leave_multicast(id, &group.any));
    EXPECT_ERRNO(IF_MINUS(rdma_leave_multicast(id, &group.any)), EADDRNOTAVAIL);
    ON (B)
        post_recv(end, 1, 0, 64);
    ON (A)
        perform_op(end, SEND, 0, 64);
    ON (B)
        expect_silence(end);
}
