#include "link/udp/sender.h"

#include "base/bytes.h"
#include "base/log.h"
#include "link/udp/lane.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    LANES = 16,
    MAX_TRAIN_PACKETS = 64,
    MAX_TRAIN_SIZE = UINT16_MAX - 128, /* with every header, one buffer in the kernel */
    MAX_TRAINS = 32,
    ACK_SIZE = WIRE_BTH_SIZE + 4 + WIRE_ICRC_SIZE,
    FLUSH_SIZE = 40 << 10, /* no train starts beyond this, so the batch stays in the cache */
};

struct udp_sender {
    struct udp_sender_config config;
    unsigned max_train_packets;
    unsigned first_train, train_count; /* those before the first have left */
    size_t used;
    struct udp_train trains[MAX_TRAINS];
    unsigned next_lane;
    struct udp_lane lanes[LANES];
    uint8_t lane_of_block[FABRIC_BLOCKS]; /* from 1 */
    uint8_t batch[FLUSH_SIZE + MAX_TRAIN_SIZE];
};

static struct udp_lane *lane_for(struct udp_sender *sender, uint32_t block)
{
    if (unlikely(!sender->lane_of_block[block])) {
        unsigned index = sender->next_lane++ % LANES;
        struct udp_lane *lane = &sender->lanes[index];

        if (lane->socket.fd < 0 && udp_lane_open(lane, &sender->config))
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

    int error = udp_lane_open(&sender->lanes[0], config);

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

/* Ends a packet of `size` bytes with its ICRC. Its place in the train will be its IPv4 id. */
static void seal(struct udp_train *train, uint8_t *packet, size_t size, unsigned place)
{
    size -= WIRE_ICRC_SIZE;
    train->envelope.ipv4_id = place;
    store_le32(packet + size, wire_icrc_in_envelope(&train->envelope, packet, size));
}

/* For a device or route that cannot cut up a train. */
static void send_singly(struct udp_sender *sender, const struct udp_train *train)
{
    struct udp_train single = *train;
    struct udp_message message;
    struct msghdr header;

    single.packets = 1;
    for (size_t at = 0; at < train->size; at += train->packet_size) {
        single.bytes = train->bytes + at;
        single.size = MIN(train->packet_size, train->size - at);
        seal(&single, single.bytes, single.size, 0);
        udp_lane_describe(&single, &message, &header);
        *sender->config.discards += syscall(SYS_sendmsg, train->lane->socket.fd, &header, 0) < 0;
    }
}

/* Deals with a train that the kernel refused. Returns false to keep it for later. */
static bool settle(struct udp_sender *sender, const struct udp_train *train, int error)
{
    char text[WIRE_GID_TEXT_SIZE];

    if (error == EAGAIN && !udp_lane_is_stuck(train->lane))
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
        const struct udp_train *trains = &sender->trains[sender->first_train];
        unsigned count = 0, left = sender->train_count - sender->first_train;
        struct udp_lane *lane = trains->lane;
        struct udp_message messages[MAX_TRAINS];
        struct mmsghdr headers[MAX_TRAINS];

        if (unlikely(!udp_socket_is_ours(&lane->socket))) {
            settle(sender, trains, EBADF);
            sender->first_train++;
            continue;
        }
        udp_lane_expect(trains);
        for (; count < left && trains[count].lane == lane; count++)
            udp_lane_describe(&trains[count], &messages[count], &headers[count].msg_hdr);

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

static void withdraw_from_train(struct udp_train *train, uint32_t qpn)
{
    size_t end = train->size;

    train->size = train->packets = 0;
    train->closed = true;
    for (size_t at = 0; at < end; at += train->packet_size) {
        size_t size = MIN(train->packet_size, end - at);
        struct wire_packet packet;

        if (wire_decode(&packet, train->bytes + at, size - WIRE_ICRC_SIZE) >= 0 &&
            packet.dest_qpn == qpn && wire_is_reliable_request(packet.opcode))
            continue;
        memmove(train->bytes + train->size, train->bytes + at, size);
        seal(train, train->bytes + train->size, size, train->packets++);
        train->size += size;
    }
}

void udp_withdraw(struct udp_sender *sender, const struct wire_gid *address, uint32_t qpn)
{
    unsigned kept = sender->first_train;

    for (unsigned i = kept; i < sender->train_count; i++) {
        struct udp_train *train = &sender->trains[i];

        if (train->block == qpn >> FABRIC_BLOCK_BITS &&
            wire_gid_equal(&train->envelope.destination, address))
            withdraw_from_train(train, qpn);
        train->closed = true; /* it may no longer end where the batch does */
        if (train->packets)
            sender->trains[kept++] = *train;
    }
    sender->train_count = kept;
}

/* The last train, if it has this path and takes more packets. */
static struct udp_train *open_train(struct udp_sender *sender, const struct wire_path *path,
                                    uint32_t block)
{
    if (!sender->train_count)
        return NULL;

    struct udp_train *train = &sender->trains[sender->train_count - 1];
    bool same_way = train->block == block && train->hop_limit == path->hop_limit &&
                    train->traffic_class == path->traffic_class &&
                    train->flow_label == path->flow_label &&
                    wire_gid_equal(&train->envelope.destination, &path->remote) &&
                    wire_gid_equal(&train->envelope.source, &path->local);

    return same_way && !train->closed && train->packets < sender->max_train_packets ? train : NULL;
}

static struct udp_train *start_train(struct udp_sender *sender, const struct wire_path *path,
                                     uint32_t block, size_t size)
{
    if ((sender->train_count == MAX_TRAINS || sender->used > FLUSH_SIZE) && !udp_flush(sender))
        return NULL;

    struct udp_train *train = &sender->trains[sender->train_count++];
    struct udp_lane *lane = lane_for(sender, block);

    *train = (struct udp_train){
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

/* Writes a packet of `size` bytes at the end of a train. A long one is summed as it is copied. */
static void load(struct udp_train *train, size_t size, const struct wire_packet *packet,
                 const struct iovec *pieces, unsigned piece_count)
{
    static const uint8_t padding[3];
    uint8_t *start = train->bytes + train->size;

    if (size <= WIRE_ICRC_SHORT_PACKET) {
        wire_encode_whole(packet, pieces, piece_count, start);
        seal(train, start, size, train->packets);
        return;
    }
    train->envelope.ipv4_id = train->packets;

    uint8_t *at = start + wire_encode(packet, start);
    uint32_t icrc = wire_icrc_begin(&train->envelope, start, size - WIRE_ICRC_SIZE);

    icrc = wire_icrc_add(icrc, start + WIRE_BTH_SIZE, at - start - WIRE_BTH_SIZE, NULL);
    for (unsigned i = 0; i < piece_count; at += pieces[i++].iov_len)
        icrc = wire_icrc_add(icrc, pieces[i].iov_base, pieces[i].iov_len, at);
    store_le32(start + size - WIRE_ICRC_SIZE,
               wire_icrc_add(icrc, padding, wire_padding(packet->length), at));
}

/* Makes the `size` bytes at the end of a train its last packet. */
static void couple(struct udp_train *train, size_t size)
{
    train->packets++;
    train->size += size;
    train->closed = size < train->packet_size;
}

/*
 * A train's shortest packet must be its last. So a lone ACK gives its place to a longer request,
 * and both leave in one piece. Requests and responses need no order between them.
 */
static bool gives_way(const struct udp_train *train, const struct wire_packet *packet, size_t size)
{
    return train->packets == 1 && (train->bytes[0] & WIRE_OPERATION_MASK) == WIRE_ACK &&
           size > ACK_SIZE && !(wire_traits[packet->opcode] & WIRE_IS_RESPONSE);
}

int udp_send(struct udp_sender *sender, const struct wire_path *path,
             const struct wire_packet *packet, const struct iovec *pieces, unsigned piece_count)
{
    uint32_t block = (packet->dest_qpn & WIRE_24_BITS) >> FABRIC_BLOCK_BITS;
    size_t size = wire_headers_size(packet->opcode) + packet->length +
                  wire_padding(packet->length) + WIRE_ICRC_SIZE;

    if (unlikely(packet->length > WIRE_MAX_MTU ||
                 wire_gid_is_ipv4(&path->local) != wire_gid_is_ipv4(&path->remote))) {
        ++*sender->config.discards;
        return 0;
    }

    struct udp_train *train = open_train(sender, path, block);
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
