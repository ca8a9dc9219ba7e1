#include "link/udp/receiver.h"

#include "base/aligned.h"
#include "base/portable.h"
#include "wire/icrc.h"

#include <errno.h>
#include <netinet/udp.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    SLOTS = 4,
    SLOT_SIZE = 1 << 16,
    RECEIVE_BUFFER_SIZE = 4 << 20, /* the kernel caps it */
};

/* Room for a datagram, or for a train of packets that the kernel kept together (GRO). */
struct slot {
    union udp_address source;
    struct iovec room;
    _Alignas(struct cmsghdr) uint8_t control[8 * CMSG_SPACE(sizeof(struct in6_pktinfo))];
};

struct udp_receiver {
    int fd;
    unsigned filled, next_slot;

    /* The train being taken apart. */
    const uint8_t *at, *end;
    size_t packet_size;
    struct wire_envelope envelope;
    struct wire_path path;

    struct mmsghdr headers[SLOTS];
    struct slot slots[SLOTS];
    _Alignas(CACHE_LINE) uint8_t bytes[SLOTS][SLOT_SIZE];
};

static void reset_slot(struct udp_receiver *receiver, unsigned index)
{
    struct slot *slot = &receiver->slots[index];

    slot->room = (struct iovec){receiver->bytes[index], SLOT_SIZE};
    receiver->headers[index].msg_hdr = (struct msghdr){
        .msg_name = &slot->source,
        .msg_namelen = sizeof(slot->source),
        .msg_iov = &slot->room,
        .msg_iovlen = 1,
        .msg_control = slot->control,
        .msg_controllen = sizeof(slot->control),
    };
}

int udp_receiver_create(const struct udp_socket *socket, struct udp_receiver **result)
{
    const int options[][3] = {
        /* An IPv6 socket reports an IPv4 destination too, mapped. */
        {IPPROTO_IPV6, IPV6_RECVPKTINFO, true},
        {IPPROTO_IP, IP_PKTINFO, socket->family == AF_INET},
        {IPPROTO_IP, IP_RECVTTL, true},
        {IPPROTO_IP, IP_RECVTOS, true},
        {IPPROTO_IPV6, IPV6_RECVHOPLIMIT, true},
        {IPPROTO_IPV6, IPV6_FLOWINFO, true}, /* the class and the label */
        {SOL_UDP, UDP_NO_CHECK6_RX, true},   /* RoCE peers leave the checksum zero */
        {SOL_UDP, UDP_GRO, true},
        {SOL_SOCKET, SO_RCVBUF, RECEIVE_BUFFER_SIZE},
    };

    for (size_t i = 0; i < ARRAY_SIZE(options); i++) {
        int error = udp_socket_set(socket, options[i][0], options[i][1], options[i][2]);

        if (error)
            return error;
    }

    struct udp_receiver *receiver = allocate_lines(sizeof(*receiver));

    if (!receiver)
        return -ENOMEM;
    memset(receiver, 0, offsetof(struct udp_receiver, bytes));
    receiver->fd = socket->fd;
    for (unsigned i = 0; i < SLOTS; i++)
        reset_slot(receiver, i);
    *result = receiver;
    return 0;
}

void udp_receiver_destroy(struct udp_receiver *receiver)
{
    free(receiver);
}

static long receive_one(struct udp_receiver *receiver)
{
    long size = syscall(SYS_recvmsg, receiver->fd, &receiver->headers->msg_hdr, 0);

    receiver->headers->msg_len = size;
    return size >= 0;
}

bool udp_receiver_fill(struct udp_receiver *receiver)
{
    for (unsigned i = 0; i < receiver->filled; i++)
        reset_slot(receiver, i);

    /* After a silence, the first packet should not wait while the kernel looks for a second. */
    long count = receiver->filled
                     ? syscall(SYS_recvmmsg, receiver->fd, receiver->headers, SLOTS, 0, NULL)
                     : receive_one(receiver);

    receiver->filled = MAX(count, 0);
    receiver->next_slot = 0;
    receiver->at = receiver->end = NULL;
    return receiver->filled;
}

static bool is_control(const struct cmsghdr *control, int level, int type)
{
    return control->cmsg_level == level && control->cmsg_type == type;
}

static void read_control(struct udp_receiver *receiver, struct cmsghdr *control)
{
    struct wire_path *path = &receiver->path;
    const uint8_t *data = CMSG_DATA(control);
    uint32_t word = 0;

    if (control->cmsg_len == CMSG_LEN(sizeof(word)))
        memcpy(&word, data, sizeof(word));

    if (is_control(control, IPPROTO_IPV6, IPV6_PKTINFO)) {
        memcpy(&path->local, data + offsetof(struct in6_pktinfo, ipi6_addr), sizeof(path->local));
    } else if (is_control(control, IPPROTO_IP, IP_PKTINFO)) {
        path->local = wire_gid_from_ipv4(data + offsetof(struct in_pktinfo, ipi_addr));
    } else if (is_control(control, IPPROTO_IP, IP_TTL) ||
               is_control(control, IPPROTO_IPV6, IPV6_HOPLIMIT)) {
        path->hop_limit = word;
    } else if (is_control(control, IPPROTO_IP, IP_TOS)) {
        path->traffic_class = *data;
    } else if (is_control(control, IPPROTO_IPV6, IPV6_FLOWINFO)) {
        path->traffic_class = ntohl(word) >> 20;
        path->flow_label = ntohl(word) & UDP_FLOW_LABEL_MASK;
    } else if (is_control(control, SOL_UDP, UDP_GRO) && word) {
        receiver->packet_size = word;
    }
}

static void open_slot(struct udp_receiver *receiver, unsigned index)
{
    struct msghdr *header = &receiver->headers[index].msg_hdr;
    struct wire_path *path = &receiver->path;
    uint16_t port;

    receiver->packet_size = receiver->headers[index].msg_len;
    receiver->at = receiver->bytes[index];
    receiver->end = receiver->at + receiver->packet_size;
    *path = (struct wire_path){
        .remote = udp_address_gid(&receiver->slots[index].source, &port),
        .protocol = WIRE_ROCE_V2,
    };
    for (struct cmsghdr *c = CMSG_FIRSTHDR(header); c; c = CMSG_NXTHDR(header, c))
        read_control(receiver, c);
    receiver->envelope = (struct wire_envelope){path->remote, path->local, port, 0};
}

static enum udp_verdict judge(struct wire_envelope *envelope, struct udp_arrival *arrival)
{
    if (arrival->size < WIRE_BTH_SIZE + WIRE_ICRC_SIZE)
        return UDP_MALFORMED;

    size_t size = arrival->size - WIRE_ICRC_SIZE;

    if (wire_decode(&arrival->packet, arrival->bytes, size))
        return UDP_MALFORMED;
    return wire_icrc_check(envelope, arrival->bytes, size) ? UDP_GOOD : UDP_BAD_ICRC;
}

bool udp_receiver_next(struct udp_receiver *receiver, struct udp_arrival *arrival)
{
    if (receiver->at == receiver->end) {
        if (receiver->next_slot == receiver->filled)
            return false;
        open_slot(receiver, receiver->next_slot++);
    }
    arrival->bytes = receiver->at;
    arrival->size = MIN(receiver->packet_size, (size_t)(receiver->end - receiver->at));
    arrival->path = &receiver->path;
    arrival->verdict = judge(&receiver->envelope, arrival);
    receiver->at += arrival->size;
    receiver->envelope.ipv4_id++; /* the likely id of the train's next packet */
    return true;
}
