/* A sending socket, and the messages that give it a train of packets (see sender.h). */
#pragma once

#include "link/udp/sender.h"
#include "wire/icrc.h"

/*
 * A source port. A receiver may merge the packets of one flow (GRO), and then hands them all to one
 * process, so each block of destination QPs keeps to a lane, and blocks take the lanes in turn.
 */
struct udp_lane {
    struct udp_socket socket;
    uint16_t port;
    uint64_t refusing_since;
    uint16_t segment_size; /* the socket's option */
    uint16_t latest_size;
    unsigned streak; /* of trains with the latest segment size */
};

/* A train's packets all have one size, except that the last may be shorter. */
struct udp_train {
    struct wire_envelope envelope;
    uint32_t block, flow_label;
    uint8_t hop_limit, traffic_class;
    bool closed;
    struct udp_lane *lane;
    uint8_t *bytes;
    uint32_t size, packet_size, packets;
};

/* What a struct msghdr points at. */
struct udp_message {
    union udp_address address;
    struct iovec bytes;
    _Alignas(struct cmsghdr)
        uint8_t control[CMSG_SPACE(sizeof(struct in6_pktinfo)) + 4 * CMSG_SPACE(sizeof(int))];
};

int udp_lane_open(struct udp_lane *lane, const struct udp_sender_config *config);

/* May change the socket's options, so it comes before a batch is described. */
void udp_lane_expect(const struct udp_train *train);
void udp_lane_describe(const struct udp_train *train, struct udp_message *message,
                       struct msghdr *header);

/* After a refusal: whether the socket has refused everything for too long. */
bool udp_lane_is_stuck(struct udp_lane *lane);
