#include "conform/frames.h"

#include <netinet/in.h>
#include <unistd.h>

enum { MAC_SIZE = 6, IPV4_SIZE = 20, IPV6_SIZE = 40, UDP_SIZE = 8, TCP_SIZE = 20 };

static uint8_t own_mac[MAC_SIZE] = {0x02, 0x53};

void put_number(uint8_t *at, uint32_t value, size_t size)
{
    for (size_t i = 0; i < size; i++)
        at[i] = value >> 8 * (size - 1 - i);
}

void need_frames(void)
{
    pid_t run = getpid();

    need(dev.port.link_layer == IBV_LINK_LAYER_ETHERNET &&
             device_has(IBV_DEVICE_MANAGED_FLOW_STEERING),
         "raw packet QPs with flow steering");
    SHARE(A, run);
    put_number(own_mac + 2, run, 4);
}

static uint32_t add_words(uint32_t sum, const uint8_t *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        sum += i % 2 ? bytes[i] : bytes[i] << 8;
    return sum;
}

static void put_checksum(uint8_t *at, uint32_t sum)
{
    while (sum >> 16)
        sum = (sum >> 16) + (sum & 0xffff);
    put_number(at, ~sum, 2);
}

void seal_frame(struct frame *frame)
{
    uint8_t *ip = frame->bytes + frame->network, *transport = frame->bytes + frame->transport;
    uint8_t *checksum = transport + (frame->is_tcp ? 16 : 6);
    size_t size = frame->size - frame->transport;
    uint32_t sum = size + (frame->is_tcp ? IPPROTO_TCP : IPPROTO_UDP);

    if (frame->is_ipv6) {
        put_number(ip + 4, size, 2);
        sum = add_words(sum, ip + 8, 32);
    } else {
        put_number(ip + 2, IPV4_SIZE + size, 2);
        put_number(ip + 10, 0, 2);
        put_checksum(ip + 10, add_words(0, ip, IPV4_SIZE));
        sum = add_words(sum, ip + 12, 8);
    }
    if (!frame->is_tcp)
        put_number(transport + 4, size, 2);
    put_number(checksum, 0, 2);
    put_checksum(checksum, add_words(sum, transport, size));
    if (!frame->is_tcp && !checksum[0] && !checksum[1])
        put_number(checksum, 0xffff, 2);
}

static void put_ip_header(uint8_t *ip, const struct frame_options *options)
{
    uint8_t protocol = options->is_tcp ? IPPROTO_TCP : IPPROTO_UDP;

    if (options->is_ipv6) {
        put_number(ip, 0x60000000, 4);
        put_number(ip + 6, protocol << 8 | 64, 2);
        put_number(ip + 8, 0x20010db8, 4);
        put_number(ip + 24, 0x20010db8, 4);
        ip[23] = options->host;
        ip[39] = 200;
    } else {
        put_number(ip, 0x4500, 2);
        put_number(ip + 8, 64 << 8 | protocol, 2);
        put_number(ip + 12, 0xc0000200 | options->host, 4);
        put_number(ip + 16, 0xc0000200 | 200, 4);
    }
}

struct frame *make_frame(struct frame_options options)
{
    struct frame *frame = allocate(sizeof(*frame));
    uint8_t *bytes = frame->bytes;

    frame->is_ipv6 = options.is_ipv6;
    frame->is_tcp = options.is_tcp;
    frame->network = ETHERNET_SIZE + (options.vlan_tag ? VLAN_SIZE : 0);
    frame->transport = frame->network + (options.is_ipv6 ? IPV6_SIZE : IPV4_SIZE);
    frame->payload = frame->transport + (options.is_tcp ? TCP_SIZE : UDP_SIZE);
    frame->size = frame->payload + (options.payload ? options.payload : 101);
    memcpy(bytes, own_mac, MAC_SIZE);
    bytes[0] = options.is_unicast ? 0x06 : 0x03;
    memcpy(bytes + MAC_SIZE, own_mac, MAC_SIZE);
    if (options.vlan_tag)
        put_number(bytes + ETHERNET_SIZE - 2, 0x81000000 | options.vlan_tag, 4);
    put_number(bytes + frame->network - 2, options.is_ipv6 ? 0x86dd : 0x0800, 2);
    put_ip_header(bytes + frame->network, &options);
    put_number(bytes + frame->transport, 40000U << 16 | (options.port ? options.port : 9), 4);
    if (options.is_tcp)
        put_number(bytes + frame->transport + 12, 0x5010, 2); /* no options; ACK */
    fill(bytes + frame->payload, frame->size - frame->payload, options.seed + 1);
    seal_frame(frame);
    return frame;
}

static struct outlet *new_outlet(struct ibv_cq *cq)
{
    const size_t size = (size_t)OUTLET_SLOTS * SLOT_SIZE;
    struct outlet *outlet = allocate(sizeof(*outlet));

    outlet->cq = cq ? cq : make_cq(OUTLET_SLOTS);
    outlet->slots = allocate(2 * size);
    outlet->source = outlet->slots + size;
    outlet->mr = make_mr(dev.pd, outlet->slots, 2 * size, IBV_ACCESS_LOCAL_WRITE);
    return outlet;
}

static void post_slot(struct outlet *outlet, uint64_t slot)
{
    struct ibv_sge sge = {(uintptr_t)outlet->slots + slot * SLOT_SIZE, SLOT_SIZE, outlet->mr->lkey};
    struct ibv_recv_wr wr = {.wr_id = slot, .sg_list = &sge, .num_sge = 1}, *bad;

    MUST(outlet->wq ? ibv_post_wq_recv(outlet->wq, &wr, &bad)
                    : ibv_post_recv(outlet->qp, &wr, &bad));
}

static struct outlet *with_receives(struct outlet *outlet)
{
    for (int slot = 0; slot < OUTLET_SLOTS; slot++)
        post_slot(outlet, slot);
    return outlet;
}

struct outlet *open_outlet(struct ibv_qp_init_attr_ex init)
{
    struct outlet *outlet = new_outlet(init.recv_cq);
    struct ibv_qp_attr attr = {.port_num = target->port};

    init.recv_cq = outlet->cq;
    init.send_cq = outlet->send_cq = make_cq(OUTLET_SLOTS);
    init.cap = (struct ibv_qp_cap){OUTLET_SLOTS, OUTLET_SLOTS, 2, 1, 128};
    init.qp_type = IBV_QPT_RAW_PACKET;
    init.pd = dev.pd;
    init.comp_mask |= IBV_QP_INIT_ATTR_PD |
                      (init.create_flags ? IBV_QP_INIT_ATTR_CREATE_FLAGS : 0) |
                      (init.max_tso_header ? IBV_QP_INIT_ATTR_MAX_TSO_HEADER : 0) |
                      (init.send_ops_flags ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0);
    outlet->qp = ibv_create_qp_ex(dev.context, &init);
    need(outlet->qp || errno != EPERM, "right to make raw packet QPs");
    expect_object("ibv_create_qp_ex", outlet->qp, true);
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        MUST(ibv_modify_qp(outlet->qp, &attr,
                           IBV_QP_STATE | (attr.qp_state == IBV_QPS_INIT ? IBV_QP_PORT : 0)));
    return with_receives(outlet);
}

struct outlet *open_work_queue(uint32_t flags)
{
    struct outlet *outlet = new_outlet(NULL);
    struct ibv_wq_init_attr init = {.wq_type = IBV_WQT_RQ,
                                    .max_wr = OUTLET_SLOTS,
                                    .max_sge = 1,
                                    .pd = dev.pd,
                                    .cq = outlet->cq,
                                    .comp_mask = flags ? IBV_WQ_INIT_ATTR_FLAGS : 0,
                                    .create_flags = flags};

    need(dev.attr_ex.max_wq_type_rq, "work queues");
    outlet->wq = MADE(ibv_create_wq(dev.context, &init));
    MUST(ibv_modify_wq(outlet->wq, &(struct ibv_wq_attr){.attr_mask = IBV_WQ_ATTR_STATE,
                                                         .wq_state = IBV_WQS_RDY}));
    return with_receives(outlet);
}

struct ibv_send_wr *frame_request(struct outlet *outlet, const struct frame *frame)
{
    static struct ibv_sge sges[2];
    static struct ibv_send_wr wr;

    memcpy(outlet->source, frame->bytes, frame->size);
    sges[0] = (struct ibv_sge){(uintptr_t)outlet->source, frame->size, outlet->mr->lkey};
    wr = (struct ibv_send_wr){
        .sg_list = sges, .num_sge = 1, .opcode = SEND, .send_flags = IBV_SEND_SIGNALED};
    return &wr;
}

struct ibv_wc post_frame(struct outlet *outlet, struct ibv_send_wr *wr)
{
    struct ibv_send_wr *bad;

    MUST(ibv_post_send(outlet->qp, wr, &bad));
    return next_completion(outlet->send_cq);
}

void send_frame(struct outlet *outlet, const struct frame *frame)
{
    EXPECT_EQ(post_frame(outlet, frame_request(outlet, frame)).status, IBV_WC_SUCCESS);
}

bool poll_frame(struct outlet *outlet, struct ibv_wc *wc)
{
    while (poll_once(outlet->cq, wc)) {
        EXPECT_EQ(wc->status, IBV_WC_SUCCESS);
        if (memcmp(outlet->slots + wc->wr_id * SLOT_SIZE + MAC_SIZE, own_mac, MAC_SIZE) == 0)
            return true;
        post_slot(outlet, wc->wr_id);
    }
    return false;
}

struct ibv_wc expect_frame(struct outlet *outlet, const struct frame *frame)
{
    struct ibv_wc wc;

    WAIT_UNTIL (poll_frame(outlet, &wc)) {
    }
    EXPECT_EQ(wc.opcode, IBV_WC_RECV);
    EXPECT_EQ(wc.byte_len, frame->size);
    expect_same(outlet->slots + wc.wr_id * SLOT_SIZE, frame->bytes, frame->size);
    return wc;
}

void expect_no_frame(struct outlet *outlet)
{
    struct ibv_wc wc;

    linger();
    if (poll_frame(outlet, &wc))
        fail("expected no frame, seen one of %u bytes", wc.byte_len);
}

struct flow_request *flow_request(uint16_t priority)
{
    struct flow_request *request = allocate(sizeof(*request));

    request->attr = (struct ibv_flow_attr){.size = sizeof(request->attr) + sizeof(request->link),
                                           .priority = priority,
                                           .num_of_specs = 1,
                                           .port = target->port};
    request->link.type = IBV_FLOW_SPEC_ETH;
    request->link.size = sizeof(request->link);
    memcpy(request->link.val.src_mac, own_mac, MAC_SIZE);
    memset(request->link.mask.src_mac, 0xff, MAC_SIZE);
    return request;
}

void add_spec(struct flow_request *request, const void *spec, uint16_t size)
{
    uint8_t *end = (uint8_t *)request + request->attr.size;

    memcpy(end, spec, size);
    memcpy(end + offsetof(struct ibv_flow_spec, hdr.size), &size, sizeof(size));
    request->attr.size += size;
    request->attr.num_of_specs++;
}

struct ibv_flow *make_flow(struct ibv_qp *qp, struct flow_request *request)
{
    return OPTIONAL(ibv_create_flow(qp, &request->attr));
}

struct outlet *listening(struct outlet *outlet)
{
    ON (B)
        make_flow(outlet->qp, flow_request(0));
    return outlet;
}
