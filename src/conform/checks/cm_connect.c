/* The connection manager: setting connections up, and refusing them. */
#include "conform/cm.h"

#define GROUP  "cm"
#define EVENTS MAN("rdma_get_cm_event")
#define REJ    LINUX("core/cm.c")

enum {
    REQUEST_DATA = 56,
    REPLY_DATA = 196,
    REJECT_DATA = 148,
    REJECT_NO_SERVICE = 8,
    REJECT_BY_CONSUMER = 28,
};

static struct link *requested(struct rdma_conn_param *param)
{
    struct link *link = link_listen(RDMA_PS_TCP, own_ip(), 8);

    ON (A) {
        link_prepare(link);
        MUST_SYS(rdma_connect(link->id, param));
    }
    return link;
}

CHECK(connected_qps_work, PAIR,
      "An established connection has both QPs in RTS, for every operation.",
      MAN("rdma_connect") "; " MAN("rdma_accept"))
{
    struct end *end = ESTABLISHED()->end;

    expect_state(end, IBV_QPS_RTS);
    EXPECT_EQ(query_qp(end->qp).dest_qp_num, end->peer.recv_qpn);
    expect_traffic(end);
    ON (B) {
        fill(end->buffer + 8, 30000, 1);
        perform_op(end, WRITE, 8, 30000);
        perform_op(end, READ, 8, 30000);
        perform_op(end, FETCH_ADD, 0, 8);
    }
    expect_bytes(end->buffer + 8, 30000, 1);
}

static const struct amount {
    const char *name;
    size_t in_request, in_reply;
} amounts[] = {{"none", 0, 0}, {"some", 5, 9}, {"most", REQUEST_DATA, REPLY_DATA}};

CHECK(private_data, PAIR, "Private data arrives in both directions, padded with zeroes.",
      EVENTS "; " MAN("rdma_connect") "; " MAN("rdma_accept"), ROWS(amounts))
{
    const struct amount *amount = self.row;
    struct link *link = requested(parameters(amount->in_request, 1));
    struct cm_event seen;

    ON (B) {
        seen = link_take_request(link);
        expect_private_data(&seen, amount->in_request, 1);
        MUST_SYS(rdma_accept(link->id, parameters(amount->in_reply, 2)));
    }
    seen = expect_cm_event(link->channel, RDMA_CM_EVENT_ESTABLISHED, 0);
    if (self.side == A)
        expect_private_data(&seen, amount->in_reply, 2);
}

CHECK(private_data_too_long, PAIR,
      "More than 56 bytes in a connect, or 196 in an accept, is EINVAL.",
      MAN("rdma_connect") "; " MAN("rdma_accept"))
{
    struct link *link = requested(parameters(0, BLANK));

    ON (A) {
        link_prepare(link);
        EXPECT_ERRNO(IF_MINUS(rdma_connect(link->id, parameters(REQUEST_DATA + 1, 1))), EINVAL);
    }
    ON (B) {
        link_take_request(link);
        EXPECT_ERRNO(IF_MINUS(rdma_accept(link->id, parameters(REPLY_DATA + 1, 1))), EINVAL);
    }
}

CHECK(parameters, PAIR, "Each side sees the other's parameters from its own point of view.", EVENTS)
{
    struct rdma_conn_param asked = {
        .responder_resources = 1, .initiator_depth = 4, .retry_count = 5, .rnr_retry_count = 3};
    struct link *link = requested(&asked);
    struct rdma_conn_param seen = {0};

    ON (B) {
        seen = link_take_request(link).event.param.conn;
        EXPECT_EQ(seen.responder_resources, 4);
        EXPECT_EQ(seen.initiator_depth, 1);
        EXPECT_EQ(seen.retry_count, 5);
        EXPECT_EQ(seen.rnr_retry_count, 3);
        asked = (struct rdma_conn_param){
            .responder_resources = 2, .initiator_depth = 1, .rnr_retry_count = 6};
        MUST_SYS(rdma_accept(link->id, &asked));
        expect_no_cm_event(link->channel);
    }
    ON (A) {
        seen = expect_cm_event(link->channel, RDMA_CM_EVENT_ESTABLISHED, 0).event.param.conn;
        EXPECT_EQ(seen.responder_resources, 1);
        EXPECT_EQ(seen.initiator_depth, 2);
    }
    end_meet(link->end);

    struct ibv_qp_attr attr = query_qp(link->end->qp);
    EXPECT_EQ(seen.qp_num, link->end->peer.recv_qpn);
    EXPECT_EQ(attr.max_rd_atomic, self.side == A ? 2 : 1);
    EXPECT_EQ(attr.retry_cnt, 5);
    EXPECT_EQ(attr.rnr_retry, self.side == A ? 6 : 3);
}

CHECK(reject, PAIR, "rdma_reject arrives as REJECTED, with reason 28 and its private data.",
      MAN("rdma_reject") "; " REJ)
{
    struct link *link = requested(parameters(0, BLANK));

    ON (B) {
        link_take_request(link);
        MUST_SYS(rdma_reject(link->id, parameters(REJECT_DATA, 1)->private_data, REJECT_DATA));
        link_release(link);
    }
    ON (A) {
        struct cm_event seen =
            expect_cm_event(link->channel, RDMA_CM_EVENT_REJECTED, REJECT_BY_CONSUMER);

        expect_private_data(&seen, REJECT_DATA, 1);
        link_release(link);
    }
    expect_traffic(link_establish(link)->end);
}

CHECK(nobody_listens, PAIR, "A connect to a port with no listener is REJECTED with reason 8.", REJ)
{
    struct link *link = link_listen(RDMA_PS_TCP, own_ip(), 1);

    /* The port stays bound, so that it cannot be some other program's. */
    ON (B) {
        MUST_SYS(rdma_destroy_id(link->listener));
        bound_id(link->channel, RDMA_PS_TCP, link->address);
    }
    ON (A) {
        link_prepare(link);
        MUST_SYS(rdma_connect(link->id, parameters(0, BLANK)));
        expect_cm_event(link->channel, RDMA_CM_EVENT_REJECTED, REJECT_NO_SERVICE);
    }
}

CHECK(request_dropped, PAIR, "Destroying a request's id without an answer rejects it.", REJ)
{
    struct link *link = requested(parameters(0, BLANK));

    ON (B) {
        link_take_request(link);
        link_release(link);
    }
    ON (A)
        expect_cm_event(link->channel, RDMA_CM_EVENT_REJECTED, REJECT_BY_CONSUMER);
}

CHECK(listener_destroyed, PAIR, "Destroying a listener rejects the requests that nobody has taken.",
      REJ)
{
    struct link *link = requested(parameters(0, BLANK));

    ON (B) {
        EXPECT(readable(link->channel->fd, self.patience_ms));
        MUST_SYS(rdma_destroy_id(link->listener));
        expect_no_cm_event(link->channel);
    }
    ON (A)
        expect_cm_event(link->channel, RDMA_CM_EVENT_REJECTED, REJECT_BY_CONSUMER);
}

CHECK(connect_abandoned, PAIR,
      "If the client gives up first, the server's accept fails or ends in REJECTED.", REJ)
{
    struct link *link = requested(parameters(0, BLANK));
    struct cm_event seen;

    ON (B)
        link_take_request(link);
    ON (A)
        link_release(link);
    ON (B) {
        linger();
        if (rdma_accept(link->id, NULL) == 0) {
            EXPECT(next_cm_event(link->channel, &seen, self.patience_ms));
            EXPECT_EQ(seen.event.event, RDMA_CM_EVENT_REJECTED);
        }
        link_release(link);
    }
    expect_traffic(link_establish(link)->end);
}

CHECK(backlog, PAIR,
      "A listener holds its backlog of requests; one beyond that is refused or must try again.",
      LINUX("core/ucma.c, ucma_connect_event_handler"))
{
    enum { BACKLOG = 2 };
    struct link *link = link_listen(RDMA_PS_TCP, own_ip(), BACKLOG);
    struct cm_event seen;

    ON (A) {
        struct rdma_cm_id *ids[BACKLOG + 1];

        for (size_t i = 0; i < COUNT(ids); i++) {
            link_prepare(link);
            ids[i] = link->id;
        }
        for (size_t i = 0; i < COUNT(ids); i++)
            MUST_SYS(rdma_connect(ids[i], parameters(0, BLANK)));
        note("%s", next_cm_event(link->channel, &seen, 10 * LINGER_MS)
                       ? rdma_event_str(seen.event.event)
                       : "kept waiting");
    }
    ON (B)
        for (int i = 0; i < BACKLOG; i++)
            link_take_request(link);
}

CHECK(many_at_once, PAIR, "Requests made together each get a connection of their own.",
      MAN("rdma_listen"))
{
    enum { CLIENTS = 16 };
    struct link *link = link_listen(RDMA_PS_TCP, own_ip(), CLIENTS);
    struct end *ends[CLIENTS] = {0};

    ON (A) {
        for (int i = 0; i < CLIENTS; i++) {
            link_prepare(link);
            ends[i] = link->end;
        }
        for (int i = 0; i < CLIENTS; i++) {
            struct rdma_conn_param *param = parameters(1, BLANK);
            uint8_t client = i;

            param->private_data = &client;
            MUST_SYS(rdma_connect(ends[i]->id, param));
        }
    }
    ON (B) {
        for (int i = 0; i < CLIENTS; i++) {
            uint8_t client = link_take_request(link).data[0];

            EXPECT(client < CLIENTS && !ends[client]);
            ends[client] = link->end;
            MUST_SYS(rdma_accept(link->id, NULL));
        }
    }
    for (int i = 0; i < CLIENTS; i++)
        expect_cm_event(link->channel, RDMA_CM_EVENT_ESTABLISHED, 0);
    for (int i = 0; i < CLIENTS; i++)
        expect_traffic(ends[i]);
}

static void modify_as_told(struct end *end, struct rdma_cm_id *id, enum ibv_qp_state last)
{
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= last; state++) {
        struct ibv_qp_attr attr = {.qp_state = state};
        int mask;

        MUST_SYS(rdma_init_qp_attr(id, &attr, &mask));
        MUST(ibv_modify_qp(end->qp, &attr, mask));
    }
}

CHECK(external_qp, PAIR,
      "With a QP of its own, the client gets CONNECT_RESPONSE, and rdma_establish ends the "
      "handshake.",
      MAN("rdma_establish") "; " EVENTS)
{
    struct link *link = link_listen(RDMA_PS_TCP, own_ip(), 1);
    struct rdma_conn_param *param = parameters(0, BLANK);
    struct end *end = OPEN();

    param->qp_num = end->qp->qp_num;
    ON (A) {
        link->id = resolve(bound_id(link->channel, RDMA_PS_TCP, own_ip()), link->address);
        MUST_SYS(rdma_connect(link->id, param));
    }
    ON (B) {
        link->id = expect_cm_event(link->channel, RDMA_CM_EVENT_CONNECT_REQUEST, 0).event.id;
        modify_as_told(end, link->id, IBV_QPS_RTS);
        MUST_SYS(rdma_accept(link->id, param));
    }
    ON (A) {
        expect_cm_event(link->channel, RDMA_CM_EVENT_CONNECT_RESPONSE, 0);
        modify_as_told(end, link->id, IBV_QPS_RTS);
    }
    ON (B)
        expect_no_cm_event(link->channel);
    ON (A)
        MUST_SYS(rdma_establish(link->id));
    ON (B)
        expect_cm_event(link->channel, RDMA_CM_EVENT_ESTABLISHED, 0);
    expect_traffic(end);
}

CHECK(synchronous, PAIR, "Ids without a channel block in each call until it is done.",
      MAN("rdma_create_id") "; " MAN("rdma_get_request"))
{
    union ip address = own_ip();
    struct rdma_cm_id *listener = NULL, *id;
    struct end *end;

    make_cm_channel();
    ON (B) {
        listener = bound_id(NULL, RDMA_PS_TCP, address);
        MUST_SYS(rdma_listen(listener, 1));
        set_port(&address, rdma_get_src_port(listener));
    }
    SHARE(B, address);
    if (self.side == A) {
        id = make_id(NULL, RDMA_PS_TCP);
        MUST_SYS(rdma_resolve_addr(id, NULL, &address.any, self.patience_ms));
        MUST_SYS(rdma_resolve_route(id, self.patience_ms));
        end = OPEN(.id = id);
        MUST_SYS(rdma_connect(id, parameters(0, BLANK)));
    } else {
        MUST_SYS(rdma_get_request(listener, &id));
        end = OPEN(.id = id);
        MUST_SYS(rdma_accept(id, NULL));
    }
    EXPECT_EQ(id->event->event, RDMA_CM_EVENT_ESTABLISHED);
    expect_traffic(end);
    MUST_SYS(rdma_disconnect(id));
}

CHECK(migrate, SOLO, "An id takes its pending events along to another channel.",
      MAN("rdma_migrate_id"))
{
    struct rdma_event_channel *old = make_cm_channel(), *new = make_cm_channel();
    struct rdma_cm_id *id = make_id(old, RDMA_PS_TCP);
    union ip address = own_ip();

    MUST_SYS(rdma_resolve_addr(id, NULL, &address.any, self.patience_ms));
    EXPECT(readable(old->fd, self.patience_ms));
    MUST_SYS(rdma_migrate_id(id, new));
    expect_no_cm_event(old);
    rdma_destroy_event_channel(old);
    EXPECT(expect_cm_event(new, RDMA_CM_EVENT_ADDR_RESOLVED, 0).event.id == id);
    MUST_SYS(rdma_resolve_route(id, self.patience_ms));
    expect_cm_event(new, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
}

CHECK(nonblocking_channel, SOLO, "A non-blocking channel with no event gives -1 with EAGAIN.",
      EVENTS)
{
    struct rdma_event_channel *channel = make_cm_channel();
    struct rdma_cm_event *event;

    set_nonblocking(channel->fd);
    EXPECT_ERRNO(IF_MINUS(rdma_get_cm_event(channel, &event)), EAGAIN);
}
