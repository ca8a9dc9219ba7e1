/* Frames from a tap or a program, for all that raw packet QPs do with one. */
#include "ethernet/flow.h"
#include "ethernet/offload.h"
#include "fuzz.h"

#include <netinet/in.h>
#include <stdlib.h>

enum { STEP_STEER, STEP_SEGMENT, STEP_KINDS };

const unsigned target_kinds = STEP_KINDS;

void target_prepare(void)
{
}

void target_start(void)
{
}

static void steer(uint8_t *bytes, size_t size, unsigned chosen)
{
    static const uint8_t key[FLOW_HASH_KEY_SIZE] = {0x6d, 0x5a, 0x56, 0xda};
    struct wire_frame frame;

    if (wire_frame_parse(&frame, bytes, size))
        return;

    struct flow_pattern pattern = {.value = flow_fields_of(&frame, bytes, size)};
    struct flow_fields other = pattern.value;

    memset(&pattern.mask, 0xff, sizeof(pattern.mask));
    other.destination_port[1]++;
    REQUIRE(flow_matches(&pattern, &pattern.value) && !flow_matches(&pattern, &other));
    REQUIRE(pattern.value.ip_version || !flow_hash(&pattern.value, chosen, key));
    flow_hash(&pattern.value, chosen, key);
    EXPECT(pattern.value.transport == IPPROTO_TCP);

    offload_checksums_are_good(&frame, bytes);
    offload_fill_ip_checksum(&frame, bytes);
    offload_fill_transport_checksum(&frame, bytes);
    if (!offload_transport(&frame))
        return;
    REQUIRE(pattern.value.transport == offload_transport(&frame));
    REQUIRE(offload_transport_sum(&frame, bytes) == UINT16_MAX);
    REQUIRE(offload_checksums_are_good(&frame, bytes) == (pattern.value.ip_version == 4));
}

static void segment(uint8_t *bytes, size_t size, size_t header_size)
{
    struct tcp_segment part = {header_size, 1000, size - header_size, 1, false};
    uint8_t *payload = malloc(part.size + 1);

    memcpy(payload, bytes + header_size, part.size);

    bool is_tcp = offload_fit_headers(&part, bytes);

    REQUIRE(!is_tcp || memcmp(payload, bytes + header_size, part.size) == 0);
    EXPECT(is_tcp);
    free(payload);
}

void target_step(unsigned kind, struct input *input)
{
    size_t number = take(input, 1), size = input->size;
    uint8_t *bytes = take_block(input, size);

    if (kind == STEP_STEER)
        steer(bytes, size, number);
    else if (size)
        segment(bytes, size, MIN(number, size));
    free(bytes);
}

void target_finish(void)
{
}

static void play_both(const uint8_t *frame, size_t size)
{
    for (unsigned kind = 0; kind < STEP_KINDS; kind++) {
        put(kind == STEP_STEER ? FLOW_HASH_ALL : size - 1, 1);
        put_bytes(frame, size);
        play(kind);
    }
}

static void tcp(void)
{
    static const uint8_t ipv4[55] = {[12] = 0x08, 0, 0x45, [17] = 41, [23] = IPPROTO_TCP};
    static const uint8_t tagged_ipv6[79] = {[12] = 0x81, 0,    0,         5,          0x86,
                                            0xdd,        0x60, [23] = 21, IPPROTO_TCP};

    play_both(ipv4, sizeof(ipv4));
    play_both(tagged_ipv6, sizeof(tagged_ipv6));
}

void target_make_seeds(void)
{
    seed("tcp", tcp);
}
