/* RDMA netlink, for an adapter that has some objects. A step is what one send() carries. */
#include "preload/netlink/netlink.h"
#include "adapter/listings.h"
#include "fuzz.h"
#include "lone_adapter.h"

#include <linux/netlink.h>
#include <stdlib.h>

const unsigned target_kinds = 1;

static struct shard *shard;
static struct netlink_client client;

void target_prepare(void)
{
    static struct listing listings[3];

    shard = lone_adapter_start("infiniband");
    REQUIRE(event_queue_open(&client.queue, EVENT_QUEUE_DEVICE, 0) == 0);
    for (unsigned i = 0; i < ARRAY_SIZE(listings); i++)
        listing_show(&listings[i], &(struct listed_object){.kind = LISTED_CONTEXT + i});
    adapter_add_queue(shard->adapter, QUEUE_CQ, 0, NULL);
    adapter_add_queue(shard->adapter, QUEUE_SRQ, 0, NULL);
}

void target_start(void)
{
}

/* The attributes must fill the message exactly. */
static void check_attributes(const struct netlink_datagram *datagram)
{
    struct nlattr attribute;
    size_t at = NLMSG_HDRLEN;

    for (; at < datagram->size; at += NLA_ALIGN(attribute.nla_len)) {
        memcpy(&attribute, datagram->bytes + at, sizeof(attribute));
        REQUIRE(attribute.nla_len >= NLA_HDRLEN && attribute.nla_type < NLDEV_ATTRIBUTES);
    }
    REQUIRE(at == datagram->size);
}

void target_step(unsigned kind, struct input *input)
{
    size_t size = input->size;
    uint8_t *bytes = take_block(input, size);
    bool is_in_dump = false;
    unsigned answers = 0;

    (void)kind;
    REQUIRE(netlink_execute(&client, shard, bytes, size) == 0);
    free(bytes);
    for (const struct netlink_datagram *datagram; (datagram = netlink_peek(&client));) {
        struct nlmsghdr header;

        memcpy(&header, datagram->bytes, sizeof(header));
        REQUIRE(header.nlmsg_len == datagram->size);
        REQUIRE(!is_in_dump || header.nlmsg_flags & NLM_F_MULTI);
        is_in_dump = header.nlmsg_flags & NLM_F_MULTI && header.nlmsg_type != NLMSG_DONE;
        if (header.nlmsg_type >= NLMSG_MIN_TYPE) {
            check_attributes(datagram);
            answers++;
        }
        netlink_drop(&client);
    }
    REQUIRE(!is_in_dump && !client.unread);
    EXPECT(answers);
}

void target_finish(void)
{
}

static void ask(enum nldev_command command, unsigned flags)
{
    struct {
        struct nlmsghdr header;
        struct nlattr index_header;
        uint32_t index;
        struct nlattr type_header;
        char type[8];
    } request = {
        {sizeof(request), NLDEV_CLIENT << NLDEV_COMMAND_BITS | command, NLM_F_REQUEST | flags, 1,
         0},
        {NLA_HDRLEN + sizeof(request.index), NLDEV_DEVICE_INDEX},
        0,
        {NLA_HDRLEN + sizeof(request.type), NLDEV_CHARDEV_TYPE},
        "umad",
    };

    put_bytes(&request, sizeof(request));
    play(0);
}

static void every_answer(void)
{
    static const enum nldev_command dumps[] = {NLDEV_GET,        NLDEV_GET_SUMMARY, NLDEV_GET_PD,
                                               NLDEV_GET_CQ,     NLDEV_GET_SRQ,     NLDEV_GET_CM_ID,
                                               NLDEV_GET_CONTEXT},
                                    others[] = {NLDEV_GET_PORT, NLDEV_GET_SYSTEM, NLDEV_GET_CHARDEV,
                                                NLDEV_GET_STATISTICS, NLDEV_GET_COUNTER_STATUS};

    for (size_t i = 0; i < ARRAY_SIZE(dumps); i++)
        ask(dumps[i], NLM_F_DUMP);
    for (size_t i = 0; i < ARRAY_SIZE(others); i++)
        ask(others[i], NLM_F_ACK);
}

void target_make_seeds(void)
{
    seed("every_answer", every_answer);
}
