#include "wire/neighbour.h"

#include "base/bytes.h"

#include <netinet/in.h>

enum { ETHERTYPE_ARP = 0x0806, IPV4_ADDRESS_SIZE = 4 };

enum {
    ARP_OPERATION = 6,
    ARP_SENDER = 8, /* its MAC, then its address */
    ARP_TARGET = 18,
    ARP_SIZE = 28,
    ARP_REPLY = 2,
};

enum {
    ND_CHECKSUM = 2,
    ND_FLAGS = 4,
    ND_TARGET = 8,
    ND_OPTION = 24,
    ND_ANSWER_SIZE = 32,
    ND_SOLICITATION = 135,
    ND_ADVERTISEMENT = 136,
    ND_SOLICITED = 0x40,
    ND_OVERRIDE = 0x20,
    ND_TARGET_MAC = 2,
};

bool wire_neighbour_question(const struct wire_frame *frame, const uint8_t *bytes, size_t size,
                             struct wire_gid *address)
{
    /* Ethernet, IPv4, the sizes of their addresses, and the operation. */
    static const uint8_t arp_request[] = {0, 1, 8, 0, WIRE_MAC_SIZE, IPV4_ADDRESS_SIZE, 0, 1};
    const uint8_t *arp = bytes + frame->network, *nd = bytes + frame->payload;

    if (frame->ethertype == ETHERTYPE_ARP && size - frame->network >= ARP_SIZE &&
        memcmp(arp, arp_request, sizeof(arp_request)) == 0) {
        *address = wire_gid_from_ipv4(arp + ARP_TARGET + WIRE_MAC_SIZE);
        return true;
    }
    if (frame->ethertype != WIRE_ETHERTYPE_IPV6 || frame->protocol != IPPROTO_ICMPV6 ||
        frame->payload_size < ND_OPTION || nd[0] != ND_SOLICITATION)
        return false;
    memcpy(address, nd + ND_TARGET, sizeof(*address));
    return !wire_gid_is_ipv4(address); /* as a GID, that would stand for the IPv4 address */
}

static size_t answer_arp(const uint8_t *question, const uint8_t mac[WIRE_MAC_SIZE], uint8_t *arp)
{
    memcpy(arp, question, ARP_OPERATION);
    store_be16(arp + ARP_OPERATION, ARP_REPLY);
    memcpy(arp + ARP_SENDER, mac, WIRE_MAC_SIZE);
    memcpy(arp + ARP_SENDER + WIRE_MAC_SIZE, question + ARP_TARGET + WIRE_MAC_SIZE,
           IPV4_ADDRESS_SIZE);
    memcpy(arp + ARP_TARGET, question + ARP_SENDER, WIRE_MAC_SIZE + IPV4_ADDRESS_SIZE);
    return WIRE_MIN_FRAME_SIZE;
}

static size_t answer_solicitation(const uint8_t *question, const uint8_t mac[WIRE_MAC_SIZE],
                                  uint8_t *ip)
{
    enum { LENGTH = 4, NEXT_HEADER = 6, HOP_LIMIT = 7, SOURCE = 8, DESTINATION = 24 };
    static const struct wire_gid all_nodes = {{0xff, 0x02, [15] = 1}};
    const uint8_t *target = question + WIRE_GRH_SIZE + ND_TARGET;
    uint8_t *nd = ip + WIRE_GRH_SIZE;
    struct wire_gid asker;

    memcpy(&asker, question + SOURCE, sizeof(asker));
    memcpy(ip + SOURCE, target, sizeof(asker));
    memcpy(ip + DESTINATION, wire_gid_is_zero(&asker) ? &all_nodes : &asker, sizeof(asker));
    nd[0] = ND_ADVERTISEMENT;
    nd[ND_FLAGS] = ND_OVERRIDE | (wire_gid_is_zero(&asker) ? 0 : ND_SOLICITED);
    memcpy(nd + ND_TARGET, target, sizeof(asker));
    nd[ND_OPTION] = ND_TARGET_MAC;
    nd[ND_OPTION + 1] = 1; /* in units of eight bytes */
    memcpy(nd + ND_OPTION + 2, mac, WIRE_MAC_SIZE);

    /*
     * The checksum covers a pseudo-header. The real header has the same sum while only its length
     * and addresses are set and its hop limit holds the protocol, so the rest is filled in after.
     */
    store_be16(ip + LENGTH, ND_ANSWER_SIZE);
    ip[HOP_LIMIT] = IPPROTO_ICMPV6;
    store_be16(nd + ND_CHECKSUM, wire_ip_checksum(ip, WIRE_GRH_SIZE + ND_ANSWER_SIZE));
    ip[0] = 6 << 4;
    ip[NEXT_HEADER] = IPPROTO_ICMPV6;
    ip[HOP_LIMIT] = 255;
    return WIRE_NEIGHBOUR_ANSWER_SIZE;
}

size_t wire_neighbour_answer(const struct wire_frame *frame, const uint8_t *question,
                             const uint8_t mac[WIRE_MAC_SIZE],
                             uint8_t answer[WIRE_NEIGHBOUR_ANSWER_SIZE])
{
    memset(answer, 0, WIRE_NEIGHBOUR_ANSWER_SIZE);
    memcpy(answer, question + WIRE_MAC_SIZE, WIRE_MAC_SIZE);
    memcpy(answer + WIRE_MAC_SIZE, mac, WIRE_MAC_SIZE);
    store_be16(answer + 2 * WIRE_MAC_SIZE, frame->ethertype);
    return (frame->ethertype == ETHERTYPE_ARP ? answer_arp : answer_solicitation)(
        question + frame->network, mac, answer + WIRE_ETHERNET_SIZE);
}

void wire_group_mac(const struct wire_gid *group, uint8_t mac[WIRE_MAC_SIZE])
{
    const uint8_t *low = group->bytes + sizeof(*group) - 4;

    if (wire_gid_is_ipv4(group))
        memcpy(mac, (uint8_t[]){0x01, 0x00, 0x5e, low[1] & 0x7f, low[2], low[3]}, WIRE_MAC_SIZE);
    else
        memcpy(mac, (uint8_t[]){0x33, 0x33, low[0], low[1], low[2], low[3]}, WIRE_MAC_SIZE);
}
