/* The connection manager: how connections end. */
#include "conform/cm.h"

#include <unistd.h>

#define GROUP      "cm"
#define DISCONNECT MAN("rdma_disconnect")
#define TEARDOWN   LINUX("core/cm.c, cm_destroy_id")

static const struct party {
    const char *name;
    enum side side;
} parties[] = {{"client", A}, {"server", B}};

static const struct party *party(void)
{
    return self.row;
}

static void expect_disconnected(struct link *link)
{
    EXPECT(expect_cm_event(link->channel, RDMA_CM_EVENT_DISCONNECTED, 0).event.id == link->id);
}

CHECK(disconnect, PAIR,
      "After rdma_disconnect the QP reads as ERR and its receives are flushed; both sides get "
      "DISCONNECTED, once.",
      DISCONNECT, ROWS(parties))
{
    struct link *link = ESTABLISHED();

    for (int id = 0; id < 8; id++)
        post_recv(link->end, id, 0, 64);
    barrier();
    if (self.side != party()->side)
        expect_disconnected(link);
    MUST_SYS(rdma_disconnect(link->id));
    expect_state(link->end, IBV_QPS_ERR);
    expect_flushed(link->end->recv_cq, 0, 8);
    if (self.side == party()->side)
        expect_disconnected(link);
    expect_no_cm_event(link->channel);
    link_release(link);
}

CHECK(disconnects_cross, PAIR, "If both sides disconnect at once, each gets DISCONNECTED once.",
      DISCONNECT)
{
    struct link *link = link_listen(RDMA_PS_TCP, own_ip(), 1);

    for (int round = 0; round < 10; round++) {
        link_establish(link);
        MUST_SYS(rdma_disconnect(link->id));
        expect_disconnected(link);
        barrier();
        if (round == 0)
            expect_no_cm_event(link->channel);
        link_release(link);
        barrier();
    }
}

CHECK(id_destroyed, PAIR, "Destroying a connected id disconnects its peer.", TEARDOWN,
      ROWS(parties))
{
    struct link *link = ESTABLISHED();

    if (self.side == party()->side)
        link_release(link);
    else
        expect_disconnected(link);
}

CHECK(connection_outlives_listener, PAIR, "Destroying a listener leaves its connections at work.",
      MAN("rdma_accept"))
{
    struct link *link = ESTABLISHED();

    ON (B)
        MUST_SYS(rdma_destroy_id(link->listener));
    expect_no_cm_event(link->channel);
    expect_traffic(link->end);
}

CHECK(peer_killed, PAIR,
      "When a process dies, its peer gets DISCONNECTED and its port is free at once.", TEARDOWN,
      ROWS(parties))
{
    struct link *link = ESTABLISHED();
    union ip its_address = {.storage = link->id->route.addr.src_storage};

    SHARE(party()->side, its_address);
    while (self.side == party()->side)
        pause();
    kill_process(party()->side);
    bound_id(link->channel, RDMA_PS_TCP, its_address);
    expect_disconnected(link);
}

CHECK(
    peer_killed_with_living_child, PAIR,
    "A forked child may keep its dead parent's connection open, as it keeps a socket; if not, the "
    "peer gets DISCONNECTED.",
    TEARDOWN)
{
    struct link *link = ESTABLISHED();
    struct cm_event seen;

    ON (B)
        fork_bystander();
    while (self.side == B)
        pause();
    kill_process(B);
    if (!next_cm_event(link->channel, &seen, self.patience_ms / 5)) {
        note("kept open");
        return;
    }
    EXPECT_EQ(seen.event.event, RDMA_CM_EVENT_DISCONNECTED);
    note("disconnected");
}

CHECK(killed_before_accept, PAIR,
      "A client is REJECTED if the server dies with its request unanswered.", TEARDOWN)
{
    struct link *link = link_listen(RDMA_PS_TCP, own_ip(), 1);
    struct cm_event seen;

    ON (A) {
        link_prepare(link);
        MUST_SYS(rdma_connect(link->id, parameters(0, BLANK)));
    }
    ON (B)
        link_take_request(link);
    while (self.side == B)
        pause();
    kill_process(B);
    EXPECT(next_cm_event(link->channel, &seen, self.patience_ms));
    EXPECT_EQ(seen.event.event, RDMA_CM_EVENT_REJECTED);
}
