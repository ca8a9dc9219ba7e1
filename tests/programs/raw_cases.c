/* Raw packet QPs, where softhca promises more than the conformance suite asks. */
#include "cases.h"
#include "loopback.h"

#include <arpa/inet.h>
#include <poll.h>
#include <stdbool.h>
#include <sys/wait.h>
#include <unistd.h>

enum { ROOM = 16384, RECEIVES = 8, HEADERS = 42, PORT = 7000 };

struct outlet {
    struct ibv_qp *qp;
    struct ibv_cq *sends, *receives;
    struct ibv_mr *mr;
    uint8_t *out, *in;
};

/* UDP from 192.0.2.2 to 192.0.2.1, with 20 bytes of payload and wrong checksums. */
static const uint8_t datagram[HEADERS + 20] = {
    2, 0,  0,         0,           0,         1,           2,  0,  0, 0, 0,   2,   8,   0,  0x45, 0,
    0, 48, 0,         0,           0,         0,           64, 17, 1, 1, 192, 0,   2,   2,  192,  0,
    2, 1,  PORT >> 8, PORT & 0xff, PORT >> 8, PORT & 0xff, 0,  28, 1, 1, 'p', 'i', 'n', 'g'};

static struct ibv_qp *try_qp(struct ibv_pd *pd, struct ibv_cq *sends, struct ibv_cq *receives)
{
    struct ibv_qp_init_attr_ex init = {.send_cq = sends,
                                       .recv_cq = receives,
                                       .cap = {1, RECEIVES, 1, 1, 0},
                                       .qp_type = IBV_QPT_RAW_PACKET,
                                       .sq_sig_all = 1,
                                       .comp_mask =
                                           IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_MAX_TSO_HEADER,
                                       .pd = pd,
                                       .max_tso_header = 64};

    return ibv_create_qp_ex(pd->context, &init);
}

static struct outlet open_outlet(struct ibv_pd *pd)
{
    struct outlet outlet = {.sends = ibv_create_cq(pd->context, 1, NULL, NULL, 0),
                            .receives = ibv_create_cq(pd->context, RECEIVES, NULL, NULL, 0),
                            .out = calloc(2, ROOM)};
    struct ibv_qp_attr attr = {.port_num = 1};

    outlet.in = outlet.out + ROOM;
    REQUIRE((outlet.qp = try_qp(pd, outlet.sends, outlet.receives)));
    REQUIRE((outlet.mr = ibv_reg_mr(pd, outlet.out, 2UL * ROOM, IBV_ACCESS_LOCAL_WRITE)));
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        REQUIRE(!ibv_modify_qp(outlet.qp, &attr,
                               IBV_QP_STATE | (attr.qp_state == IBV_QPS_INIT ? IBV_QP_PORT : 0)));
    for (int i = 0; i < RECEIVES; i++) {
        struct ibv_sge sge = {(uintptr_t)outlet.in, ROOM, outlet.mr->lkey};
        struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;

        REQUIRE(!ibv_post_recv(outlet.qp, &wr, &bad));
    }
    memcpy(outlet.out, datagram, sizeof(datagram));
    return outlet;
}

/* For UDP to PORT. */
static struct ibv_flow *add_flow(struct ibv_qp *qp, enum ibv_flow_attr_type type, uint16_t priority)
{
    struct {
        struct ibv_flow_attr attr;
        struct ibv_flow_spec_tcp_udp udp;
    } request = {{0, type, sizeof(request), priority, 1, 1, 0},
                 {IBV_FLOW_SPEC_UDP, sizeof(request.udp), {htons(PORT), 0}, {0xffff, 0}}};
    struct ibv_flow *flow = ibv_create_flow(qp, &request.attr);

    REQUIRE(flow);
    return flow;
}

static struct ibv_wc next_completion(struct ibv_cq *cq)
{
    struct ibv_wc wc;

    while (!ibv_poll_cq(cq, 1, &wc))
        continue;
    return wc;
}

static enum ibv_wc_status send_as(const struct outlet *outlet, size_t size, struct ibv_send_wr wr)
{
    struct ibv_sge sge = {(uintptr_t)outlet->out, size, outlet->mr->lkey};
    struct ibv_send_wr *bad;

    wr.sg_list = &sge;
    wr.num_sge = 1;
    REQUIRE(!ibv_post_send(outlet->qp, &wr, &bad));
    return next_completion(outlet->sends).status;
}

static enum ibv_wc_status send_frame(const struct outlet *outlet, size_t size, unsigned flags)
{
    return send_as(outlet, size, (struct ibv_send_wr){.opcode = IBV_WR_SEND, .send_flags = flags});
}

static bool is_empty(struct ibv_cq *cq)
{
    return !ibv_poll_cq(cq, 1, &(struct ibv_wc){0});
}

static void no_echo(void)
{
    struct ibv_pd *pd = open_pd();
    struct outlet sender = open_outlet(pd), sibling = open_outlet(pd), sniffer = open_outlet(pd);
    struct outlet other = open_outlet(open_pd());

    add_flow(sender.qp, IBV_FLOW_ATTR_NORMAL, 0);
    add_flow(sibling.qp, IBV_FLOW_ATTR_NORMAL, 0);
    add_flow(sniffer.qp, IBV_FLOW_ATTR_SNIFFER, 0);
    add_flow(other.qp, IBV_FLOW_ATTR_NORMAL, 1);
    add_flow(other.qp, IBV_FLOW_ATTR_NORMAL, 1);
    REQUIRE(!send_frame(&sender, sizeof(datagram), 0));
    REQUIRE(!next_completion(other.receives).status && !next_completion(sniffer.receives).status);
    REQUIRE(is_empty(sender.receives) && is_empty(sibling.receives) && is_empty(other.receives));
}

static void sizes(void)
{
    struct ibv_pd *pd = open_pd();
    struct outlet sender = open_outlet(pd), receiver = open_outlet(open_pd());
    struct outlet second = open_outlet(pd), third = open_outlet(pd);
    struct ibv_send_wr not_tcp = {.opcode = IBV_WR_TSO, .tso = {third.out, 54, 100}}, *bad;

    add_flow(receiver.qp, IBV_FLOW_ATTR_ALL_DEFAULT, 0);
    REQUIRE(!send_frame(&sender, 9216, 0) && next_completion(receiver.receives).byte_len == 9216);
    REQUIRE(!send_frame(&sender, 14, 0) && next_completion(receiver.receives).byte_len == 60);
    REQUIRE(!memcmp(receiver.in + 14, (char[46]){0}, 46));
    REQUIRE(send_frame(&sender, 9217, 0) == IBV_WC_LOC_LEN_ERR);
    REQUIRE(send_frame(&second, 13, 0) == IBV_WC_LOC_LEN_ERR);
    REQUIRE(send_as(&third, 1000, not_tcp) == IBV_WC_LOC_QP_OP_ERR);
    not_tcp.tso.mss = 0;
    REQUIRE(ibv_post_send(third.qp, &not_tcp, &bad) == EINVAL);
    not_tcp.tso = (__typeof__(not_tcp.tso)){third.out, 65, 100};
    REQUIRE(ibv_post_send(third.qp, &not_tcp, &bad) == EINVAL);
    REQUIRE(is_empty(receiver.receives));
}

static void closed_context_steers_nothing(void)
{
    struct outlet sender = open_outlet(open_pd()), gone = open_outlet(open_pd());
    struct outlet receiver = open_outlet(open_pd());

    add_flow(gone.qp, IBV_FLOW_ATTR_NORMAL, 0);
    add_flow(receiver.qp, IBV_FLOW_ATTR_NORMAL, 1);
    REQUIRE(!ibv_close_device(gone.qp->context));
    REQUIRE(!send_frame(&sender, sizeof(datagram), 0) &&
            !next_completion(receiver.receives).status);
}

static void await_child(void)
{
    int status;

    REQUIRE(wait(&status) > 0 && status == 0);
}

static void child_leaves_flows_alone(void)
{
    struct ibv_pd *pd = open_pd();
    struct outlet receiver = open_outlet(pd);
    struct ibv_flow *flow = add_flow(receiver.qp, IBV_FLOW_ATTR_NORMAL, 0);

    if (!fork()) {
        REQUIRE(!ibv_destroy_flow(flow) && !ibv_destroy_qp(receiver.qp));

        struct outlet sender = open_outlet(pd);

        exit(send_frame(&sender, sizeof(datagram), 0));
    }
    await_child();
    REQUIRE(next_completion(receiver.receives).byte_len == sizeof(datagram));
}

static void work_queue_fails_with_its_cq(void)
{
    struct ibv_pd *pd = open_pd();
    struct ibv_cq *cq = ibv_create_cq(pd->context, 1, NULL, NULL, 0);
    struct ibv_wq *wq =
        ibv_create_wq(pd->context, &(struct ibv_wq_init_attr){.max_wr = 2, .pd = pd, .cq = cq});
    struct outlet sender = open_outlet(open_pd()), memory = open_outlet(pd);
    struct ibv_sge sge = {(uintptr_t)memory.in, ROOM, memory.mr->lkey};
    struct ibv_qp_init_attr_ex init = {
        .qp_type = IBV_QPT_RAW_PACKET,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH,
        .pd = pd,
        .rwq_ind_tbl =
            ibv_create_rwq_ind_table(pd->context, &(struct ibv_rwq_ind_table_init_attr){0, &wq, 0}),
        .rx_hash_conf = {IBV_RX_HASH_FUNC_TOEPLITZ, 40, memory.in, 0}};
    struct ibv_qp *qp = ibv_create_qp_ex(pd->context, &init);
    struct ibv_async_event event;
    struct ibv_recv_wr *bad;

    REQUIRE(qp && !ibv_modify_wq(wq, &(struct ibv_wq_attr){.attr_mask = IBV_WQ_ATTR_STATE,
                                                           .wq_state = IBV_WQS_RDY}));
    add_flow(qp, IBV_FLOW_ATTR_NORMAL, 0);
    for (int i = 0; i < 2; i++) {
        REQUIRE(!ibv_post_wq_recv(wq, &(struct ibv_recv_wr){.sg_list = &sge, .num_sge = 1}, &bad));
        REQUIRE(!send_frame(&sender, sizeof(datagram), 0));
    }
    REQUIRE(!ibv_get_async_event(pd->context, &event) && event.event_type == IBV_EVENT_CQ_ERR);
    REQUIRE(!ibv_get_async_event(pd->context, &event) && event.event_type == IBV_EVENT_WQ_FATAL);
    REQUIRE(event.element.wq == wq);
    ibv_ack_async_event(&event);
}

/* The kernel is at 192.0.2.1 on the tap. It drops what has a wrong checksum, and fills in its own.
 */
static void tap(void)
{
    struct ibv_pd *pd = open_pd();
    struct outlet outlet = open_outlet(pd);
    struct ibv_flow *flow = add_flow(outlet.qp, IBV_FLOW_ATTR_NORMAL, 0);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(PORT)};
    socklen_t size = sizeof(address);
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    char text[64];

    REQUIRE(!bind(fd, (struct sockaddr *)&address, size));
    outlet.out[HEADERS] = 'x';
    REQUIRE(!send_frame(&outlet, sizeof(datagram), 0));
    outlet.out[HEADERS] = 'p';
    REQUIRE(!send_frame(&outlet, sizeof(datagram), IBV_SEND_IP_CSUM));
    REQUIRE(recvfrom(fd, text, sizeof(text), 0, (struct sockaddr *)&address, &size) == 20);
    REQUIRE(!strcmp(text, "ping"));

    /* The kernel sends nothing until it has seen the carrier, which it looks at in its own time. */
    struct ibv_wc wc;

    while (!ibv_poll_cq(outlet.receives, 1, &wc)) {
        REQUIRE(sendto(fd, "pong", 5, 0, (struct sockaddr *)&address, size) == 5);
        poll(NULL, 0, 10);
    }
    REQUIRE(!wc.status && wc.wc_flags == IBV_WC_IP_CSUM_OK);
    REQUIRE(!strcmp((char *)outlet.in + HEADERS, "pong"));

    for (int is_free = 0; is_free < 2; is_free++) {
        if (is_free)
            REQUIRE(!ibv_destroy_flow(flow) && !ibv_destroy_qp(outlet.qp));
        if (!fork()) {
            struct ibv_cq *cq = ibv_create_cq(pd->context, 1, NULL, NULL, 0);

            REQUIRE(try_qp(pd, cq, cq) ? is_free : !is_free && errno == EBUSY);
            exit(0);
        }
        await_child();
    }
}

int main(int argc, char **argv)
{
    static const struct named_case cases[] = {
        CASE(no_echo),
        CASE(sizes),
        CASE(closed_context_steers_nothing),
        CASE(child_leaves_flows_alone),
        CASE(work_queue_fails_with_its_cq),
        CASE(tap),
        {0},
    };

    run_named_case(argc, argv, cases);
    return 0;
}
