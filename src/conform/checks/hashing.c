/* Work queues, and receive-side scaling over them. */
#include "conform/frames.h"

#define GROUP  "hashing"
#define SOURCE MAN("ibv_create_rwq_ind_table") "; " MAN("ibv_create_qp_ex")

enum { LOG_QUEUES = 2, QUEUES = 1 << LOG_QUEUES, KEY_SIZE = 40 };

struct spread {
    struct outlet *queues[QUEUES];
    struct ibv_rwq_ind_table *table;
    struct ibv_qp *qp;
    uint8_t key[KEY_SIZE];
};

static struct spread *open_spread(uint64_t fields, uint32_t queue_flags)
{
    struct spread *spread = allocate(sizeof(*spread));
    struct ibv_wq *queues[QUEUES];

    need(dev.attr_ex.rss_caps.supported_qpts & 1U << IBV_QPT_RAW_PACKET, "receive hashing");
    for (int i = 0; i < QUEUES; i++) {
        spread->queues[i] = open_work_queue(queue_flags);
        queues[i] = spread->queues[i]->wq;
    }
    fill(spread->key, KEY_SIZE, 1);
    spread->table = MADE(ibv_create_rwq_ind_table(
        dev.context, &(struct ibv_rwq_ind_table_init_attr){LOG_QUEUES, queues, 0}));

    struct ibv_qp_init_attr_ex init = {
        .qp_type = IBV_QPT_RAW_PACKET,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH,
        .pd = dev.pd,
        .rwq_ind_tbl = spread->table,
        .rx_hash_conf = {IBV_RX_HASH_FUNC_TOEPLITZ, KEY_SIZE, spread->key, fields},
    };

    spread->qp = MADE(ibv_create_qp_ex(dev.context, &init));
    return spread;
}

static bool bit_of(const uint8_t *bytes, size_t index)
{
    return bytes[index / 8] >> (7 - index % 8) & 1;
}

/* The low bits of the Toeplitz hash, one at a time. The ports follow the addresses in a frame. */
static unsigned queue_for(const struct frame *frame, const uint8_t *key, bool has_ports)
{
    size_t addresses = frame->is_ipv6 ? 32 : 8;
    const uint8_t *input = frame->bytes + frame->transport - addresses;
    unsigned queue = 0;

    for (unsigned place = 0; place < LOG_QUEUES; place++)
        for (size_t bit = 0; bit < 8 * (addresses + (has_ports ? 4 : 0)); bit++)
            queue ^= (bit_of(input, bit) && bit_of(key, bit + 31 - place)) << place;
    return queue;
}

enum {
    BY_IPV4 = IBV_RX_HASH_SRC_IPV4 | IBV_RX_HASH_DST_IPV4,
    BY_IPV6 = IBV_RX_HASH_SRC_IPV6 | IBV_RX_HASH_DST_IPV6,
    BY_UDP = IBV_RX_HASH_SRC_PORT_UDP | IBV_RX_HASH_DST_PORT_UDP,
    BY_TCP = IBV_RX_HASH_SRC_PORT_TCP | IBV_RX_HASH_DST_PORT_TCP,
};

static const struct choice {
    const char *name;
    unsigned fields;
} choices[] = {{"ipv4", BY_IPV4}, {"udp", BY_IPV4 | BY_UDP}, {"tcp-ipv6", BY_IPV6 | BY_TCP}};

CHECK(toeplitz, PAIR, "A frame goes to the work queue that the Toeplitz hash of its fields names.",
      SOURCE, ROWS(choices))
{
    unsigned fields = ((const struct choice *)self.row)->fields, used = 0;

    need_frames();

    struct outlet *sender = OUTLET();
    struct spread *spread = open_spread(fields, 0);
    struct frame *frames[32];

    for (size_t i = 0; i < COUNT(frames); i++)
        frames[i] = FRAME(.is_ipv6 = fields & BY_IPV6, .is_tcp = fields & BY_TCP, .host = 7 * i,
                          .port = 1 + 11 * i);
    ON (B)
        make_flow(spread->qp, flow_request(0));
    ON (A)
        for (size_t i = 0; i < COUNT(frames); i++)
            send_frame(sender, frames[i]);
    ON (B) {
        for (size_t i = 0; i < COUNT(frames); i++) {
            unsigned queue = queue_for(frames[i], spread->key, fields & (BY_UDP | BY_TCP));

            expect_frame(spread->queues[queue], frames[i]);
            used |= 1U << queue;
        }
        EXPECT_EQ(used, (1U << QUEUES) - 1);
    }
}

CHECK(vlan_stripped, PAIR, "A work queue strips VLAN tags while it has the flag.",
      MAN("ibv_create_wq") "; " MAN("ibv_modify_wq"))
{
    need_frames();
    need(dev.attr_ex.raw_packet_caps & IBV_RAW_PACKET_CAP_CVLAN_STRIPPING, "VLAN stripping");

    struct outlet *sender = OUTLET();
    struct spread *spread = open_spread(BY_IPV4, IBV_WQ_FLAGS_CVLAN_STRIPPING);
    struct frame *tagged = FRAME(.vlan_tag = 3);
    struct outlet *queue = spread->queues[queue_for(tagged, spread->key, false)];
    struct ibv_wq_attr keep = {.attr_mask = IBV_WQ_ATTR_FLAGS,
                               .flags_mask = IBV_WQ_FLAGS_CVLAN_STRIPPING};

    ON (B)
        make_flow(spread->qp, flow_request(0));
    ON (A)
        send_frame(sender, tagged);
    ON (B) {
        expect_frame(queue, FRAME());
        MUST(ibv_modify_wq(queue->wq, &keep));
    }
    ON (A)
        send_frame(sender, tagged);
    ON (B)
        expect_frame(queue, tagged);
}

static int move_queue(struct outlet *queue, enum ibv_wq_state state)
{
    return ibv_modify_wq(queue->wq,
                         &(struct ibv_wq_attr){.attr_mask = IBV_WQ_ATTR_STATE, .wq_state = state});
}

CHECK(states, SOLO, "A work queue in ERR flushes its receives, and gets ready only through RESET.",
      MAN("ibv_modify_wq"))
{
    need_frames();

    struct outlet *queue = open_work_queue(0);

    MUST(move_queue(queue, IBV_WQS_ERR));
    EXPECT_EQ(queue->wq->state, IBV_WQS_ERR);
    expect_flushed(queue->cq, 0, OUTLET_SLOTS);
    EXPECT_ERRNO(move_queue(queue, IBV_WQS_RDY), EINVAL);
    MUST(move_queue(queue, IBV_WQS_RESET));
    MUST(move_queue(queue, IBV_WQS_RDY));
}

CHECK(busy, SOLO, "A table that a QP uses, a work queue in a table, and its CQ are busy.",
      SOURCE "; " LINUX("core/uverbs_std_types.c"))
{
    need_frames();
    OUTLET(); /* to skip without the right */

    struct spread *spread = open_spread(BY_IPV4, 0);
    struct outlet *queue = spread->queues[0];

    EXPECT_ERRNO(ibv_destroy_rwq_ind_table(spread->table), EBUSY);
    MUST(ibv_destroy_qp(spread->qp));
    EXPECT_ERRNO(ibv_destroy_wq(queue->wq), EBUSY);
    MUST(ibv_destroy_rwq_ind_table(spread->table));
    EXPECT_ERRNO(ibv_destroy_cq(queue->cq), EBUSY);
    MUST(ibv_destroy_wq(queue->wq));
    MUST(ibv_destroy_cq(queue->cq));
}
