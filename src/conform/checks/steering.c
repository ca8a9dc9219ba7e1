/* Flow steering and flow counters. A sends, and B has the flows. */
#include "conform/frames.h"

#include <arpa/inet.h>

#define GROUP    "steering"
#define SOURCE   MAN("ibv_create_flow")
#define COUNTERS MAN("ibv_attach_counters_point_flow")

static void by_vlan(struct flow_request *request)
{
    request->link.val.vlan_tag = htons(7);
    request->link.mask.vlan_tag = htons(0xfff);
}

static void by_ethertype(struct flow_request *request)
{
    request->link.val.ether_type = htons(0x86dd);
    request->link.mask.ether_type = 0xffff;
}

static void by_ipv4(struct flow_request *request)
{
    struct ibv_flow_spec_ipv4 spec = {
        .type = IBV_FLOW_SPEC_IPV4, .val.src_ip = htonl(0xc0000207), .mask.src_ip = UINT32_MAX};

    ADD_SPEC(request, spec);
}

static void by_protocol(struct flow_request *request)
{
    struct ibv_flow_spec_ipv4_ext spec = {
        .type = IBV_FLOW_SPEC_IPV4_EXT, .val.proto = IPPROTO_TCP, .mask.proto = 0xff};

    ADD_SPEC(request, spec);
}

static void by_ipv6(struct flow_request *request)
{
    struct ibv_flow_spec_ipv6 spec = {.type = IBV_FLOW_SPEC_IPV6,
                                      .val.src_ip = {0x20, 0x01, 0x0d, 0xb8, [15] = 7}};

    memset(spec.mask.src_ip, 0xff, sizeof(spec.mask.src_ip));
    ADD_SPEC(request, spec);
}

static void add_port(struct flow_request *request, enum ibv_flow_spec_type type)
{
    struct ibv_flow_spec_ipv4 any = {.type = IBV_FLOW_SPEC_IPV4};
    struct ibv_flow_spec_tcp_udp spec = {
        .type = type, .val.dst_port = htons(7), .mask.dst_port = 0xffff};

    ADD_SPEC(request, any);
    ADD_SPEC(request, spec);
}

static void by_udp(struct flow_request *request)
{
    add_port(request, IBV_FLOW_SPEC_UDP);
}

static void by_tcp(struct flow_request *request)
{
    add_port(request, IBV_FLOW_SPEC_TCP);
}

static const struct filter {
    const char *name;
    void (*narrow)(struct flow_request *request);
    struct frame_options hit, misses[2];
} filters[] = {
    {"vlan", by_vlan, {.vlan_tag = 0x2007}, {{.vlan_tag = 8}, {0}}},
    {"ethertype", by_ethertype, {.is_ipv6 = true, .vlan_tag = 1}, {{.vlan_tag = 1}, {0}}},
    {"ipv4", by_ipv4, {.host = 7}, {{.host = 8}, {.is_ipv6 = true, .host = 7}}},
    {"protocol", by_protocol, {.is_tcp = true}, {{0}, {.is_ipv6 = true, .is_tcp = true}}},
    {"ipv6", by_ipv6, {.is_ipv6 = true, .host = 7}, {{.is_ipv6 = true, .host = 8}, {.host = 7}}},
    {"udp", by_udp, {.port = 7}, {{.port = 8}, {.is_tcp = true, .port = 7}}},
    {"tcp", by_tcp, {.is_tcp = true, .port = 7}, {{.is_tcp = true, .port = 8}, {.port = 7}}},
};

static struct flow_request *narrowed(uint16_t priority, void (*narrow)(struct flow_request *))
{
    struct flow_request *request = flow_request(priority);

    narrow(request);
    return request;
}

CHECK(match, PAIR, "A flow takes the frames that match it, and no others.", SOURCE, ROWS(filters))
{
    const struct filter *filter = self.row;

    need_frames();

    struct outlet *outlet = OUTLET();

    ON (B)
        make_flow(outlet->qp, narrowed(0, filter->narrow));
    ON (A) {
        send_frame(outlet, make_frame(filter->misses[0]));
        send_frame(outlet, make_frame(filter->misses[1]));
        send_frame(outlet, make_frame(filter->hit));
    }
    ON (B)
        expect_frame(outlet, make_frame(filter->hit));
}

CHECK(priority, PAIR,
      "The matching flow with the lowest priority number takes a frame; once it is destroyed, the "
      "next does.",
      SOURCE)
{
    need_frames();

    struct outlet *first = OUTLET(), *second = OUTLET();
    struct ibv_flow *flow = NULL;

    ON (B) {
        make_flow(second->qp, flow_request(1));
        flow = make_flow(first->qp, narrowed(0, by_udp));
    }
    ON (A) {
        send_frame(first, FRAME(.port = 7));
        send_frame(first, FRAME());
    }
    ON (B) {
        expect_frame(first, FRAME(.port = 7));
        expect_frame(second, FRAME());
        MUST(ibv_destroy_flow(MADE(flow)));
    }
    ON (A)
        send_frame(first, FRAME(.port = 7));
    ON (B) {
        expect_frame(second, FRAME(.port = 7));
        expect_no_frame(first);
    }
}

static struct flow_request *of_type(enum ibv_flow_attr_type type)
{
    struct flow_request *request = flow_request(0);

    request->attr.type = type;
    request->attr.size = sizeof(request->attr);
    request->attr.num_of_specs = 0;
    return request;
}

static const struct bystander {
    const char *name;
    enum ibv_flow_attr_type type;
    bool gets_taken, gets_unicast;
} bystanders[] = {
    {"dont-trap", IBV_FLOW_ATTR_NORMAL, true, true},
    {"sniffer", IBV_FLOW_ATTR_SNIFFER, true, true},
    {"all-default", IBV_FLOW_ATTR_ALL_DEFAULT, false, true},
    {"multicast-default", IBV_FLOW_ATTR_MC_DEFAULT, false, false},
};

/* An mlx5 card sends a frame for a stranger's MAC only to the wire. The answer is B's. */
static bool hears_own_unicast(void)
{
    struct outlet *outlet = OUTLET();
    struct frame *unicast = FRAME(.is_unicast = true, .payload = 50), *marker = FRAME();
    struct ibv_wc first = {0};

    if (self.side == A) {
        barrier();
        send_frame(outlet, unicast);
        send_frame(outlet, marker);
    } else {
        struct ibv_flow *flow = make_flow(outlet->qp, flow_request(0));

        barrier();
        WAIT_UNTIL (poll_frame(outlet, &first)) {
        }
        if (first.byte_len == unicast->size)
            expect_frame(outlet, marker);
        note("a frame for another MAC %s",
             first.byte_len == unicast->size ? "comes back" : "leaves");
        MUST(ibv_destroy_flow(flow));
    }
    return first.byte_len == unicast->size;
}

CHECK(beside_another, PAIR,
      "A sniffer, or a flow that does not trap, gets copies; a default flow gets what is left.",
      SOURCE, ROWS(bystanders))
{
    const struct bystander *row = self.row;

    need_frames();

    struct outlet *taker = OUTLET(), *other = OUTLET();
    struct frame *taken = FRAME(.port = 7), *unicast = FRAME(.is_unicast = true), *left = FRAME();
    bool gets_unicast = row->gets_unicast && hears_own_unicast();
    struct flow_request *request = row->type ? of_type(row->type) : flow_request(0);

    request->attr.flags = row->type ? 0 : IBV_FLOW_ATTR_FLAGS_DONT_TRAP;
    ON (B) {
        make_flow(taker->qp, narrowed(1, by_udp));
        make_flow(other->qp, request);
    }
    ON (A) {
        send_frame(taker, taken);
        send_frame(taker, unicast);
        send_frame(taker, left);
    }
    ON (B) {
        expect_frame(taker, taken);
        if (row->gets_taken)
            expect_frame(other, taken);
        if (gets_unicast)
            expect_frame(other, unicast);
        expect_frame(other, left);
    }
}

CHECK(drop, PAIR, "A flow that drops keeps its frames from every later flow.", SOURCE)
{
    need_frames();

    struct outlet *outlet = OUTLET();
    struct flow_request *request = narrowed(0, by_udp);
    struct ibv_flow_spec_action_drop drop = {.type = IBV_FLOW_SPEC_ACTION_DROP};

    ADD_SPEC(request, drop);
    ON (B) {
        make_flow(outlet->qp, request);
        make_flow(outlet->qp, flow_request(1));
    }
    ON (A) {
        send_frame(outlet, FRAME(.port = 7));
        send_frame(outlet, FRAME());
    }
    ON (B)
        expect_frame(outlet, FRAME());
}

CHECK(tag, PAIR, "A flow's tag is in the completions of its frames.",
      SOURCE "; " MAN("ibv_create_cq_ex"))
{
    need_frames();

    struct ibv_cq_init_attr_ex init = {.cqe = OUTLET_SLOTS, .wc_flags = IBV_WC_EX_WITH_FLOW_TAG};
    struct ibv_cq_ex *cq = OPTIONAL(ibv_create_cq_ex(dev.context, &init));
    struct outlet *outlet = OUTLET(.recv_cq = ibv_cq_ex_to_cq(cq));
    struct flow_request *request = flow_request(0);
    struct ibv_flow_spec_action_tag tag = {.type = IBV_FLOW_SPEC_ACTION_TAG, .tag_id = 0x123456};

    ADD_SPEC(request, tag);
    ON (B)
        make_flow(outlet->qp, request);
    ON (A)
        send_frame(outlet, FRAME());
    ON (B) {
        WAIT_UNTIL (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}) == 0) {
        }
        EXPECT_EQ(ibv_wc_read_flow_tag(cq), tag.tag_id);
        ibv_end_poll(cq);
    }
}

static int attach(struct ibv_counters *counters, enum ibv_counter_description what, uint32_t index)
{
    return ibv_attach_counters_point_flow(
        counters, &(struct ibv_counter_attach_attr){.counter_desc = what, .index = index}, NULL);
}

CHECK(counters, PAIR,
      "Counters add up the packets and bytes of their flow, and are busy while that lasts.",
      COUNTERS)
{
    need_frames();

    struct outlet *outlet = OUTLET();
    struct ibv_counters *counters =
        OPTIONAL(ibv_create_counters(dev.context, &(struct ibv_counters_init_attr){0}));
    struct ibv_flow_spec_counter_action count = {IBV_FLOW_SPEC_ACTION_COUNT, 0, counters};
    struct flow_request *request = narrowed(0, by_udp);
    struct frame *counted = FRAME(.port = 7);
    struct ibv_flow *flow = NULL;
    uint64_t values[3] = {0};

    MUST(attach(counters, IBV_COUNTER_PACKETS, 2));
    MUST(attach(counters, IBV_COUNTER_BYTES, 0));
    ADD_SPEC(request, count);
    ON (B)
        flow = make_flow(outlet->qp, request);
    ON (A)
        for (int i = 0; i < 4; i++)
            send_frame(outlet, i ? counted : FRAME());
    ON (B) {
        for (int i = 0; i < 3; i++)
            expect_frame(outlet, counted);
        MUST(ibv_read_counters(counters, values, COUNT(values), 0));
        EXPECT_EQ(values[2], 3);
        EXPECT_GE(values[0], 3 * counted->size);
        EXPECT_LE(values[0], 3 * (counted->size + FCS_SIZE));
        EXPECT_ERRNO(attach(counters, IBV_COUNTER_PACKETS, 1), EBUSY);
        EXPECT_ERRNO(ibv_destroy_counters(counters), EBUSY);
        MUST(ibv_destroy_flow(MADE(flow)));
    }
    MUST(ibv_destroy_counters(counters));
}

CHECK(refusals, SOLO, "A malformed flow is refused, and a QP that has a flow is busy.",
      SOURCE "; " LINUX("core/uverbs_cmd.c, ib_uverbs_ex_create_flow"))
{
    need_frames();

    struct outlet *outlet = OUTLET();
    struct flow_request *unknown = flow_request(0), *passing = of_type(IBV_FLOW_ATTR_ALL_DEFAULT);
    struct ibv_flow *flow = make_flow(outlet->qp, flow_request(0));

    unknown->link.type = 0x77;
    passing->attr.flags = IBV_FLOW_ATTR_FLAGS_DONT_TRAP;
    EXPECT_EITHER(IF_NULL(ibv_create_flow(outlet->qp, &unknown->attr)), EINVAL, EOPNOTSUPP);
    EXPECT_ERRNO(IF_NULL(ibv_create_flow(outlet->qp, &passing->attr)), EINVAL);
    EXPECT_ERRNO(ibv_destroy_qp(outlet->qp), EBUSY);
    MUST(ibv_destroy_flow(flow));
    MUST(ibv_destroy_qp(outlet->qp));
}
