#include "link/udp/lane.h"

#include "base/clock.h"
#include "base/portable.h"

#include <errno.h>
#include <linux/filter.h>
#include <netinet/udp.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    FIRST_SOURCE_PORT = 0xc000, /* RoCE v2 uses the top quarter of the ports */
    BIND_ATTEMPTS = 64,
    SEND_BUFFER_SIZE = 1 << 20, /* the kernel caps it */
    STREAK_TO_ADOPT = 16,
};

/* A socket that takes nothing for so long is stuck on an absent neighbour, not merely busy. */
#define STALL_LIMIT (100 * MILLISECOND)

static int bind_source_port(struct udp_lane *lane)
{
    int error = -EADDRINUSE;

    for (int i = 0; i < BIND_ATTEMPTS && error == -EADDRINUSE; i++) {
        if (syscall(SYS_getrandom, &lane->port, sizeof(lane->port), 0) < 0)
            return -errno;
        lane->port |= FIRST_SOURCE_PORT;
        error = udp_socket_bind(&lane->socket, lane->port);
    }
    return error;
}

int udp_lane_open(struct udp_lane *lane, const struct udp_sender_config *config)
{
    const int options[][3] = {
        /* The ICRC covers the IPv4 id. With DF, an unconnected socket counts from 0 in each send.
         */
        {IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO},
        {IPPROTO_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO},
        {IPPROTO_IP, IP_MULTICAST_LOOP, config->loop_multicast},
        {IPPROTO_IPV6, IPV6_MULTICAST_LOOP, config->loop_multicast},
        {IPPROTO_IPV6, IPV6_AUTOFLOWLABEL, false},
        {SOL_SOCKET, SO_SNDBUF, SEND_BUFFER_SIZE},
    };
    struct sock_filter refuse = BPF_STMT(BPF_RET | BPF_K, 0);
    struct sock_fprog deaf = {1, &refuse};
    int error = udp_socket_open(&lane->socket, config->interface);

    for (size_t i = 0; i < ARRAY_SIZE(options) && !error; i++)
        error = udp_socket_set(&lane->socket, options[i][0], options[i][1], options[i][2]);
    if (!error) {
        /* Nothing reads this socket, so nothing should pile up in it. */
        setsockopt(lane->socket.fd, SOL_SOCKET, SO_ATTACH_FILTER, &deaf, sizeof(deaf));
        error = bind_source_port(lane);
    }
    if (error)
        udp_socket_close(&lane->socket);
    return error;
}

static void add_control(struct msghdr *header, int level, int type, const void *data, size_t size)
{
    struct cmsghdr *control = (void *)((uint8_t *)header->msg_control + header->msg_controllen);

    memset(control, 0, CMSG_SPACE(size));
    *control = (struct cmsghdr){.cmsg_len = CMSG_LEN(size), .cmsg_level = level, .cmsg_type = type};
    memcpy(CMSG_DATA(control), data, size);
    header->msg_controllen += CMSG_SPACE(size);
}

/* A field of 0 is omitted, so the kernel uses its default hop limit, and no class or label. */
static void add_field(struct msghdr *header, int level, int type, uint32_t value)
{
    if (value)
        add_control(header, level, type, &value, sizeof(value));
}

/* 0 for a single packet. */
static uint16_t segment_size_of(const struct udp_train *train)
{
    return train->packets > 1 ? train->packet_size : 0;
}

/*
 * For more than one control message the kernel allocates memory, which is a twentieth of a small
 * message's latency. So when many trains in a row have the same segment size, it is set as a socket
 * option instead.
 */
void udp_lane_expect(const struct udp_train *train)
{
    struct udp_lane *lane = train->lane;
    uint16_t size = segment_size_of(train);

    if (size != lane->latest_size)
        lane->streak = 0;
    lane->latest_size = size;
    if (++lane->streak == STREAK_TO_ADOPT && size != lane->segment_size &&
        !udp_socket_set(&lane->socket, SOL_UDP, UDP_SEGMENT, size))
        lane->segment_size = size;
}

void udp_lane_describe(const struct udp_train *train, struct udp_message *message,
                       struct msghdr *header)
{
    const struct wire_gid *source = &train->envelope.source;
    const struct udp_lane *lane = train->lane;
    uint16_t segment_size = segment_size_of(train);
    /* As in Linux, only a group's packets take the path's hop limit. Others take the route's. */
    uint8_t hop_limit = wire_gid_is_multicast(&train->envelope.destination) ? train->hop_limit : 0;

    message->bytes = (struct iovec){train->bytes, train->size};
    *header = (struct msghdr){
        .msg_name = &message->address,
        .msg_namelen = udp_address_of(&message->address, &train->envelope.destination),
        .msg_iov = &message->bytes,
        .msg_iovlen = 1,
        .msg_control = message->control,
    };
    if (wire_gid_is_ipv4(source)) {
        struct in_pktinfo from = {0};

        memcpy(&from.ipi_spec_dst, source->bytes + 12, 4);
        add_control(header, IPPROTO_IP, IP_PKTINFO, &from, sizeof(from));
        add_field(header, IPPROTO_IP, IP_TTL, hop_limit);
        add_field(header, IPPROTO_IP, IP_TOS, train->traffic_class);
    } else {
        struct in6_pktinfo from = {0};

        memcpy(&from.ipi6_addr, source, sizeof(*source));
        add_control(header, IPPROTO_IPV6, IPV6_PKTINFO, &from, sizeof(from));
        add_field(header, IPPROTO_IPV6, IPV6_HOPLIMIT, hop_limit);
        add_field(header, IPPROTO_IPV6, IPV6_TCLASS, train->traffic_class);
        add_field(header, IPPROTO_IPV6, IPV6_FLOWINFO,
                  htonl(train->flow_label & UDP_FLOW_LABEL_MASK));
    }
    if (segment_size != lane->segment_size)
        add_control(header, SOL_UDP, UDP_SEGMENT, &segment_size, sizeof(segment_size));
}

bool udp_lane_is_stuck(struct udp_lane *lane)
{
    uint64_t now = clock_now();

    if (!lane->refusing_since)
        lane->refusing_since = now;
    return now - lane->refusing_since > STALL_LIMIT;
}
