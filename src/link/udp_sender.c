#include "link/udp_sender.h"

#include "base/bytes.h"
#include "base/log.h"
#include "wire/icrc.h"

#include <errno.h>
#include <linux/filter.h>
#include <netinet/udp.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    LANES = 16,
    FIRST_SOURCE_PORT = 0xc000, /* RoCE v2 uses the top quarter of the ports */
    BIND_ATTEMPTS = 64,
    SEND_BUFFER_SIZE = 1 << 20, /* the kernel caps it */

    MAX_TRAIN_PACKETS = 64,
    MAX_TRAIN_SIZE = UINT16_MAX - 128, /* with every header, one buffer in the kernel */
    MAX_TRAINS = 32,
    ACK_SIZE = WIRE_BTH_SIZE + 4 + WIRE_ICRC_SIZE,
    FLUSH_SIZE = 40 << 10, /* no train starts beyond this, so the batch stays in the cache */
};

/* A socket that takes nothing for so long is stuck on an absent neighbour, not merely busy. */
#define STALL_LIMIT (100 * MILLISECOND)

/*
 * A source port. A receiver may merge the packets of one flow (GRO), and then hands them all to one
 * process, so each block of destination QPs keeps to a lane, and blocks take the lanes in turn.
 */
struct lane {
    struct udp_socket socket;
    uint16_t port;
    uint64_t refusing_since;
};

/* Its packets have one size, but that the last may be shorter. */
struct train {
    struct wire_envelope envelope;
    uint32_t block, flow_label;
    uint8_t hop_limit, traffic_class;
    bool closed;
    struct lane *lane;
    uint8_t *bytes;
    uint32_t size, packet_size, packets;
};

/* What a struct msghdr points at. */
struct message {
    union udp_address address;
    struct iovec bytes;
    _Alignas(struct cmsghdr)
        uint8_t control[CMSG_SPACE(sizeof(struct in6_pktinfo)) + 4 * CMSG_SPACE(sizeof(int))];
};

struct udp_sender {
    struct udp_sender_config config;
    unsigned max_train_packets;
    unsigned first_train, train_count; /* those before the first have left */
    size_t used;
    struct train trains[MAX_TRAINS];
    unsigned next_lane;
    struct lane lanes[LANES];
    uint8_t lane_of_block[UDP_BLOCKS]; /* from 1 */
    uint8_t batch[FLUSH_SIZE + MAX_TRAIN_SIZE];
};

static int bind_source_port(struct lane *lane)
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

static int open_lane(struct lane *lane, const struct udp_sender_config *config)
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

static struct lane *lane_for(struct udp_sender *sender, uint32_t block)
{
    if (unlikely(!sender->lane_of_block[block])) {
        unsigned index = sender->next_lane++ % LANES;
        struct lane *lane = &sender->lanes[index];

        if (lane->socket.fd < 0 && open_lane(lane, &sender->config))
            index = 0;
        sender->lane_of_block[block] = index + 1;
    }
    return &sender->lanes[sender->lane_of_block[block] - 1];
}

int udp_sender_create(const struct udp_sender_config *config, struct udp_sender **result)
{
    struct udp_sender *sender = calloc(1, sizeof(*sender));

    if (!sender)
        return -ENOMEM;
    sender->config = *config;
    sender->max_train_packets = MAX_TRAIN_PACKETS;
    for (int i = 0; i < LANES; i++)
        sender->lanes[i].socket.fd = -1;

    int error = open_lane(&sender->lanes[0], config);

    if (error)
        free(sender);
    else
        *result = sender;
    return error;
}

void udp_sender_destroy(struct udp_sender *sender)
{
    for (int i = 0; i < LANES; i++)
        udp_socket_close(&sender->lanes[i].socket);
    free(sender);
}

static void add_control(struct msghdr *header, int level, int type, const void *data, size_t size)
{
    struct cmsghdr *control = (void *)((uint8_t *)header->msg_control + header->msg_controllen);

    memset(control, 0, CMSG_SPACE(size));
    *control = (struct cmsghdr){.cmsg_len = CMSG_LEN(size), .cmsg_level = level, .cmsg_type = type};
    memcpy(CMSG_DATA(control), data, size);
    header->msg_controllen += CMSG_SPACE(size);
}

/* Zero is left to the kernel: its default hop limit, and no class or label. */
static void add_field(struct msghdr *header, int level, int type, uint32_t value)
{
    if (value)
        add_control(header, level, type, &value, sizeof(value));
}

static void describe(const struct train *train, struct message *message, struct msghdr *header)
{
    const struct wire_gid *source = &train->envelope.source;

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
        add_field(header, IPPROTO_IP, IP_TTL, train->hop_limit);
        add_field(header, IPPROTO_IP, IP_TOS, train->traffic_class);
    } else {
        struct in6_pktinfo from = {0};

        memcpy(&from.ipi6_addr, source, sizeof(*source));
        add_control(header, IPPROTO_IPV6, IPV6_PKTINFO, &from, sizeof(from));
        add_field(header, IPPROTO_IPV6, IPV6_HOPLIMIT, train->hop_limit);
        add_field(header, IPPROTO_IPV6, IPV6_TCLASS, train->traffic_class);
        add_field(header, IPPROTO_IPV6, IPV6_FLOWINFO,
                  htonl(train->flow_label & UDP_FLOW_LABEL_MASK));
    }
    if (train->packets > 1)
        add_control(header, SOL_UDP, UDP_SEGMENT, &(uint16_t){train->packet_size},
                    sizeof(uint16_t));
}

/* Ends a packet of `size` bytes with its ICRC. Its place in the train will be its IPv4 id. */
static void seal(struct train *train, uint8_t *packet, size_t size, unsigned place)
{
    size -= WIRE_ICRC_SIZE;
    train->envelope.ipv4_id = place;
    store_le32(packet + size, wire_icrc_in_envelope(&train->envelope, packet, size));
}

/* For a device or route that cannot cut up a train. */
static void send_singly(struct udp_sender *sender, const struct train *train)
{
    struct train single = *train;
    struct message message;
    struct msghdr header;

    single.packets = 1;
    for (size_t at = 0; at < train->size; at += train->packet_size) {
        single.bytes = train->bytes + at;
        single.size = MIN(train->packet_size, train->size - at);
        seal(&single, single.bytes, single.size, 0);
        describe(&single, &message, &header);
        *sender->config.discards += syscall(SYS_sendmsg, train->lane->socket.fd, &header, 0) < 0;
    }
}

static bool is_stuck(struct lane *lane)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);

    uint64_t now = time.tv_sec * SECOND + time.tv_nsec;

    if (!lane->refusing_since)
        lane->refusing_since = now;
    return now - lane->refusing_since > STALL_LIMIT;
}

/* Deals with a train that the kernel refused. Returns false to keep it for later. */
static bool settle(struct udp_sender *sender, const struct train *train, int error)
{
    char text[WIRE_GID_TEXT_SIZE];

    if (error == EAGAIN && !is_stuck(train->lane))
        return false;
    if (error == EIO && train->packets > 1) {
        sender->max_train_packets = 1;
        send_singly(sender, train);
        return true;
    }
    if (error == EMSGSIZE)
        log_error("a packet of %u bytes does not fit the route to %s: lower the QP's path MTU",
                  train->packet_size, wire_gid_format(&train->envelope.destination, text));
    *sender->config.discards += train->packets;
    return true;
}

bool udp_flush(struct udp_sender *sender)
{
    while (sender->first_train < sender->train_count) {
        const struct train *trains = &sender->trains[sender->first_train];
        unsigned count = 0, left = sender->train_count - sender->first_train;
        struct lane *lane = trains->lane;
        struct message messages[MAX_TRAINS];
        struct mmsghdr headers[MAX_TRAINS];

        for (; count < left && trains[count].lane == lane; count++)
            describe(&trains[count], &messages[count], &headers[count].msg_hdr);

        int sent = count > 1 ? (int)syscall(SYS_sendmmsg, lane->socket.fd, headers, count, 0)
                             : syscall(SYS_sendmsg, lane->socket.fd, &headers->msg_hdr, 0) >= 0;

        if (sent > 0)
            lane->refusing_since = 0;
        else if (!settle(sender, trains, errno))
            return false;
        sender->first_train += MAX(sent, 1);
    }
    sender->first_train = sender->train_count = sender->used = 0;
    return true;
}

/* The last train, if it goes this way and takes more packets. */
static struct train *open_train(struct udp_sender *sender, const struct wire_path *path,
                                uint32_t block)
{
    if (!sender->train_count)
        return NULL;

    struct train *train = &sender->trains[sender->train_count - 1];
    bool same_way = train->block == block && train->hop_limit == path->hop_limit &&
                    train->traffic_class == path->traffic_class &&
                    train->flow_label == path->flow_label &&
                    wire_gid_equal(&train->envelope.destination, &path->remote) &&
                    wire_gid_equal(&train->envelope.source, &path->local);

    return same_way && !train->closed && train->packets < sender->max_train_packets ? train : NULL;
}

static struct train *start_train(struct udp_sender *sender, const struct wire_path *path,
                                 uint32_t block, size_t size)
{
    if ((sender->train_count == MAX_TRAINS || sender->used > FLUSH_SIZE) && !udp_flush(sender))
        return NULL;

    struct train *train = &sender->trains[sender->train_count++];
    struct lane *lane = lane_for(sender, block);

    *train = (struct train){
        .envelope = {path->local, path->remote, lane->port, 0},
        .block = block,
        .flow_label = path->flow_label,
        .hop_limit = path->hop_limit,
        .traffic_class = path->traffic_class,
        .lane = lane,
        .bytes = sender->batch + sender->used,
        .packet_size = size,
    };
    return train;
}

/* Writes a packet of `size` bytes at the end of a train, and sums its payload while copying it. */
static void load(struct train *train, size_t size, const struct wire_packet *packet,
                 const struct iovec *pieces, unsigned piece_count)
{
    static const uint8_t padding[3];
    uint8_t *start = train->bytes + train->size, *at = start + wire_encode(packet, start);

    train->envelope.ipv4_id = train->packets;

    uint32_t icrc = wire_icrc_begin(&train->envelope, start, size - WIRE_ICRC_SIZE);

    icrc = wire_icrc_add(icrc, start + WIRE_BTH_SIZE, at - start - WIRE_BTH_SIZE, NULL);
    for (unsigned i = 0; i < piece_count; at += pieces[i++].iov_len)
        icrc = wire_icrc_add(icrc, pieces[i].iov_base, pieces[i].iov_len, at);
    store_le32(start + size - WIRE_ICRC_SIZE,
               wire_icrc_add(icrc, padding, wire_padding(packet->length), at));
}

/* Makes the `size` bytes at the end of a train its last packet. */
static void couple(struct train *train, size_t size)
{
    train->packets++;
    train->size += size;
    train->closed = size < train->packet_size;
}

/*
 * A train's shortest packet must be its last. So a lone ACK gives its place to a longer request,
 * and both leave in one piece. Requests and responses need no order between them.
 */
static bool gives_way(const struct train *train, const struct wire_packet *packet, size_t size)
{
    return train->packets == 1 && (train->bytes[0] & WIRE_OPERATION_MASK) == WIRE_ACK &&
           size > ACK_SIZE && !(wire_traits[packet->opcode] & WIRE_IS_RESPONSE);
}

int udp_send(struct udp_sender *sender, const struct wire_path *path,
             const struct wire_packet *packet, const struct iovec *pieces, unsigned piece_count)
{
    uint32_t block = (packet->dest_qpn & WIRE_24_BITS) >> UDP_BLOCK_SHIFT;
    size_t size = wire_headers_size(packet->opcode) + packet->length +
                  wire_padding(packet->length) + WIRE_ICRC_SIZE;

    if (unlikely(packet->length > WIRE_MAX_MTU ||
                 wire_gid_is_ipv4(&path->local) != wire_gid_is_ipv4(&path->remote))) {
        ++*sender->config.discards;
        return 0;
    }

    struct train *train = open_train(sender, path, block);
    bool ack_follows = train && gives_way(train, packet, size);

    if (ack_follows) {
        memcpy(train->bytes + size, train->bytes, ACK_SIZE);
        train->packet_size = size;
        train->size = train->packets = 0;
    } else if (!train || size > train->packet_size || train->size + size > MAX_TRAIN_SIZE) {
        train = start_train(sender, path, block, size);
        if (!train)
            return -EAGAIN;
    }

    load(train, size, packet, pieces, piece_count);
    couple(train, size);
    if (ack_follows) {
        seal(train, train->bytes + size, ACK_SIZE, 1);
        couple(train, ACK_SIZE);
    }
    train->closed |= packet->dest_qpn == WIRE_GSI_QPN; /* the next may be for another process */
    sender->used += size;
    return 0;
}
