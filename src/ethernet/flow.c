#include "ethernet/flow.h"

#include "base/bytes.h"
#include "ethernet/offload.h"

#include <netinet/in.h>

enum { IPV4_SIZE = 4, IPV4_FRAGMENT_BITS = 0x3fff, PORT_SIZE = 2 };

/* These return the offset of the ports that may follow, or 0. */

static size_t read_ipv4(struct flow_fields *fields, const uint8_t *ip)
{
    size_t header_size = (size_t)(ip[0] & 0xf) * 4;

    fields->ip_version = 4;
    fields->traffic_class = ip[1];
    fields->ipv4_flags = ip[6] >> 5;
    fields->hop_limit = ip[8];
    fields->protocol = ip[9];
    memcpy(fields->source, ip + 12, IPV4_SIZE);
    memcpy(fields->destination, ip + 16, IPV4_SIZE);
    return header_size < WIRE_IPV4_SIZE || (load_be16(ip + 6) & IPV4_FRAGMENT_BITS) ? 0
                                                                                    : header_size;
}

static size_t read_ipv6(struct flow_fields *fields, const uint8_t *ip)
{
    fields->ip_version = 6;
    fields->traffic_class = load_be16(ip) >> 4;
    store_be32(fields->flow_label, load_be32(ip) & 0xfffff);
    fields->protocol = ip[6];
    fields->hop_limit = ip[7];
    memcpy(fields->source, ip + 8, sizeof(fields->source));
    memcpy(fields->destination, ip + 24, sizeof(fields->destination));
    return WIRE_GRH_SIZE;
}

/* Cards steer a packet even if its length field is wrong, as it is in rdma-core's IPv6 tests. */
struct flow_fields flow_fields_of(const struct wire_frame *frame, const uint8_t *bytes, size_t size)
{
    struct flow_fields fields = {.has_vlan = frame->has_vlan};
    const uint8_t *ip = bytes + frame->network;
    size_t left = size - frame->network, ports = 0;

    memcpy(fields.destination_mac, bytes, WIRE_MAC_SIZE);
    memcpy(fields.source_mac, bytes + WIRE_MAC_SIZE, WIRE_MAC_SIZE);
    store_be16(fields.ethertype, frame->ethertype);
    store_be16(fields.vlan_tag, frame->vlan_tag);
    if (frame->ethertype == WIRE_ETHERTYPE_IPV4 && left >= WIRE_IPV4_SIZE && ip[0] >> 4 == 4)
        ports = read_ipv4(&fields, ip);
    else if (frame->ethertype == WIRE_ETHERTYPE_IPV6 && left >= WIRE_GRH_SIZE && ip[0] >> 4 == 6)
        ports = read_ipv6(&fields, ip);
    if (ports && range_fits(ports, PORT_SIZE + PORT_SIZE, left) &&
        (fields.protocol == IPPROTO_TCP || fields.protocol == IPPROTO_UDP)) {
        fields.transport = fields.protocol;
        memcpy(fields.source_port, ip + ports, PORT_SIZE);
        memcpy(fields.destination_port, ip + ports + PORT_SIZE, PORT_SIZE);
    }
    return fields;
}

bool flow_matches(const struct flow_pattern *pattern, const struct flow_fields *fields)
{
    const uint8_t *value = (const uint8_t *)&pattern->value, *seen = (const uint8_t *)fields;
    const uint8_t *mask = (const uint8_t *)&pattern->mask;
    uint8_t difference = 0;

    for (size_t i = 0; i < sizeof(*fields); i++)
        difference |= (value[i] ^ seen[i]) & mask[i];
    return !difference;
}

/* The low two bits of `chosen` stand for a source and its destination. Returns the new end. */
static uint8_t *add_pair(uint8_t *end, unsigned chosen, const uint8_t *source,
                         const uint8_t *destination, size_t size)
{
    end = chosen & 1 ? mempcpy(end, source, size) : end;
    return chosen & 2 ? mempcpy(end, destination, size) : end;
}

uint32_t flow_hash(const struct flow_fields *fields, unsigned chosen,
                   const uint8_t key[FLOW_HASH_KEY_SIZE])
{
    uint8_t input[2 * sizeof(fields->source) + 2 * sizeof(fields->source_port)], *end = input;

    if (fields->ip_version == 4)
        end = add_pair(end, chosen / FLOW_HASH_SOURCE_IPV4, fields->source, fields->destination,
                       IPV4_SIZE);
    else if (fields->ip_version == 6)
        end = add_pair(end, chosen / FLOW_HASH_SOURCE_IPV6, fields->source, fields->destination,
                       sizeof(fields->source));
    if (fields->transport)
        end = add_pair(end,
                       chosen / (fields->transport == IPPROTO_TCP ? FLOW_HASH_SOURCE_TCP
                                                                  : FLOW_HASH_SOURCE_UDP),
                       fields->source_port, fields->destination_port, sizeof(fields->source_port));
    return end == input ? 0 : rss_toeplitz(key, input, end - input);
}
