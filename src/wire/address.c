#include "wire/address.h"

#include "base/bytes.h"
#include "wire/packet.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>

enum {
    NEXT_HEADER_BTH = 0x1b,
    IPV4_VERSION_AND_SIZE = 0x45,
    IPV4_DONT_FRAGMENT = 0x4000,
    FLOW_LABEL_MASK = 0xfffff,
};

static const uint8_t ipv4_prefix[12] = {[10] = 0xff, [11] = 0xff};

struct wire_gid wire_gid_from_ipv4(const void *ipv4)
{
    struct wire_gid gid;

    memcpy(gid.bytes, ipv4_prefix, sizeof(ipv4_prefix));
    memcpy(gid.bytes + sizeof(ipv4_prefix), ipv4, 4);
    return gid;
}

struct wire_gid wire_gid_link_local(const uint8_t mac[WIRE_MAC_SIZE])
{
    return (struct wire_gid){
        {0xfe, 0x80, [8] = mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]}};
}

bool wire_gid_is_zero(const struct wire_gid *gid)
{
    return wire_gid_equal(gid, &(struct wire_gid){0});
}

bool wire_gid_is_ipv4(const struct wire_gid *gid)
{
    return memcmp(gid->bytes, ipv4_prefix, sizeof(ipv4_prefix)) == 0;
}

bool wire_gid_is_link_local(const struct wire_gid *gid)
{
    return gid->bytes[0] == 0xfe && (gid->bytes[1] & 0xc0) == 0x80;
}

bool wire_gid_is_multicast(const struct wire_gid *gid)
{
    return wire_gid_is_ipv4(gid) ? gid->bytes[12] >> 4 == 0xe : gid->bytes[0] == 0xff;
}

const char *wire_gid_format(const struct wire_gid *gid, char text[WIRE_GID_TEXT_SIZE])
{
    return inet_ntop(AF_INET6, gid->bytes, text, WIRE_GID_TEXT_SIZE);
}

uint16_t wire_path_pkey(const struct wire_path *path)
{
    return path->protocol == WIRE_INFINIBAND ? path->pkey : WIRE_DEFAULT_PKEY;
}

bool wire_path_is_to_group(const struct wire_path *path)
{
    return path->protocol == WIRE_INFINIBAND ? wire_lid_is_multicast(path->remote_lid)
                                             : wire_gid_is_multicast(&path->remote);
}

bool wire_path_arrives_at_group(const struct wire_path *arrival)
{
    return arrival->protocol == WIRE_INFINIBAND ? wire_lid_is_multicast(arrival->local_lid)
                                                : wire_gid_is_multicast(&arrival->local);
}

const char *wire_path_format(const struct wire_path *path, char text[WIRE_GID_TEXT_SIZE])
{
    if (path->protocol != WIRE_INFINIBAND)
        return wire_gid_format(&path->remote, text);
    snprintf(text, WIRE_GID_TEXT_SIZE, "LID %u", path->remote_lid);
    return text;
}

bool wire_path_is_ipv4(const struct wire_path *path)
{
    return path->protocol == WIRE_ROCE_V2 && wire_gid_is_ipv4(&path->local) &&
           wire_gid_is_ipv4(&path->remote);
}

struct wire_path wire_path_reverse(const struct wire_path *path)
{
    struct wire_path reverse = *path;

    reverse.member = 0;
    reverse.local = path->remote;
    reverse.remote = path->local;
    if (path->protocol == WIRE_INFINIBAND) {
        reverse.local_lid = path->remote_lid;
        reverse.remote_lid = path->local_lid;
        reverse.path_bits = 0;
        return reverse;
    }
    memcpy(reverse.local_mac, path->remote_mac, WIRE_MAC_SIZE);
    memcpy(reverse.remote_mac, path->local_mac, WIRE_MAC_SIZE);
    return reverse;
}

uint16_t wire_ip_checksum(const uint8_t *bytes, size_t length)
{
    uint64_t sum = length % 2 ? bytes[length - 1] << 8 : 0;

    for (size_t i = 0; i + 1 < length; i += 2)
        sum += load_be16(bytes + i);
    while (sum >> 16)
        sum = (sum & 0xffff) + (sum >> 16);
    return ~sum;
}

void wire_grh_encode(const struct wire_path *path, size_t transport_size,
                     uint8_t grh[WIRE_GRH_SIZE])
{
    bool over_udp = path->protocol == WIRE_ROCE_V2;
    size_t payload_size = transport_size + (over_udp ? WIRE_UDP_SIZE : 0);

    if (wire_path_is_ipv4(path)) {
        uint8_t *ip = grh + WIRE_GRH_SIZE - WIRE_IPV4_SIZE;

        memset(grh, 0, WIRE_GRH_SIZE);
        ip[0] = IPV4_VERSION_AND_SIZE;
        ip[1] = path->traffic_class;
        store_be16(ip + 2, WIRE_IPV4_SIZE + payload_size);
        store_be16(ip + 6, IPV4_DONT_FRAGMENT);
        ip[8] = path->hop_limit;
        ip[9] = IPPROTO_UDP;
        memcpy(ip + 12, path->remote.bytes + 12, 4);
        memcpy(ip + 16, path->local.bytes + 12, 4);
        store_be16(ip + 10, wire_ip_checksum(ip, WIRE_IPV4_SIZE));
        return;
    }
    store_be32(grh, 6U << 28 | (uint32_t)path->traffic_class << 20 |
                        (path->flow_label & FLOW_LABEL_MASK));
    store_be16(grh + 4, payload_size);
    grh[6] = over_udp ? IPPROTO_UDP : NEXT_HEADER_BTH;
    grh[7] = path->hop_limit;
    memcpy(grh + 8, &path->remote, sizeof(path->remote));
    memcpy(grh + 24, &path->local, sizeof(path->local));
}

int wire_grh_decode(struct wire_path *path, const uint8_t grh[WIRE_GRH_SIZE])
{
    const uint8_t *ip = grh + WIRE_GRH_SIZE - WIRE_IPV4_SIZE;
    uint32_t first_word = load_be32(grh);

    *path = (struct wire_path){.protocol = WIRE_ROCE_V2};
    if (first_word >> 28 == 6) {
        path->traffic_class = first_word >> 20;
        path->flow_label = first_word & FLOW_LABEL_MASK;
        if (grh[6] == NEXT_HEADER_BTH)
            path->protocol = WIRE_ROCE_V1;
        path->hop_limit = grh[7];
        memcpy(&path->remote, grh + 8, sizeof(path->remote));
        memcpy(&path->local, grh + 24, sizeof(path->local));
        return 0;
    }
    if (ip[0] != IPV4_VERSION_AND_SIZE)
        return -EBADMSG;
    path->traffic_class = ip[1];
    path->hop_limit = ip[8];
    path->remote = wire_gid_from_ipv4(ip + 12);
    path->local = wire_gid_from_ipv4(ip + 16);
    return 0;
}
