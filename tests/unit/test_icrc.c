/* The ICRC, judged by 123 packets that Linux's Soft-RoCE sent, and by a bitwise CRC. */
#include "base/bytes.h"
#include "base/random.h"
#include "unit.h"
#include "wire/crc.h"
#include "wire/icrc.h"
#include "wire/packet.h"

#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PCAP_HEADER_SIZE = 24, RECORD_HEADER_SIZE = 16, ETHERNET_SIZE = 14, CAPTURED = 123 };

/* Sizes leave out the ICRC. */
static struct captured {
    uint8_t *network, *transport;
    size_t network_size, transport_size;
    struct wire_envelope envelope;
} packets[CAPTURED];

static struct captured dissect(uint8_t *ip, size_t size)
{
    bool is_ipv4 = ip[0] >> 4 == 4;
    uint8_t *udp = ip + (is_ipv4 ? WIRE_IPV4_SIZE : WIRE_GRH_SIZE);
    struct captured packet = {
        .network = ip,
        .network_size = size - WIRE_ICRC_SIZE,
        .transport = udp + WIRE_UDP_SIZE,
        .transport_size = load_be16(udp + 4) - WIRE_UDP_SIZE - WIRE_ICRC_SIZE,
        .envelope.source_port = load_be16(udp),
    };

    if (is_ipv4) {
        packet.envelope.source = wire_gid_from_ipv4(ip + 12);
        packet.envelope.destination = wire_gid_from_ipv4(ip + 16);
        packet.envelope.ipv4_id = load_be16(ip + 4);
    } else {
        memcpy(&packet.envelope.source, ip + 8, sizeof(struct wire_gid));
        memcpy(&packet.envelope.destination, ip + 24, sizeof(struct wire_gid));
    }
    return packet;
}

static int load_capture(void **state)
{
    static uint8_t bytes[1 << 16];
    FILE *file = fopen(TEST_DATA "/rxe.pcap", "rb");
    size_t at = PCAP_HEADER_SIZE, count = 0;

    (void)state;
    if (!file)
        return -1;

    size_t size = fread(bytes, 1, sizeof(bytes), file);

    fclose(file);
    while (at < size && count < CAPTURED) {
        size_t frame_size = load_le32(bytes + at + 8);

        at += RECORD_HEADER_SIZE;
        packets[count++] = dissect(bytes + at + ETHERNET_SIZE, frame_size - ETHERNET_SIZE);
        at += frame_size;
    }
    return at == size && count == CAPTURED ? 0 : -1;
}

static void captured_packets_verify(void **state)
{
    (void)state;
    for (struct captured *p = packets; p < packets + CAPTURED; p++) {
        uint32_t icrc = load_le32(p->transport + p->transport_size);

        assert_int_equal(wire_icrc(WIRE_ROCE_V2, p->network, p->network_size), icrc);
        assert_int_equal(wire_icrc_in_envelope(&p->envelope, p->transport, p->transport_size),
                         icrc);
    }
}

static void captured_packets_decode_and_encode_again(void **state)
{
    (void)state;
    for (struct captured *p = packets; p < packets + CAPTURED; p++) {
        struct wire_packet packet;
        uint8_t headers[WIRE_MAX_HEADERS_SIZE];

        assert_int_equal(wire_decode(&packet, p->transport, p->transport_size), 0);

        size_t size = wire_encode(&packet, headers);

        assert_int_equal(size + packet.length + wire_padding(packet.length), p->transport_size);
        headers[1] &= ~0x40; /* Soft-RoCE leaves the migration bit clear */
        assert_memory_equal(headers, p->transport, size);
    }
}

static void captured_ids_are_recovered(void **state)
{
    (void)state;
    for (struct captured *p = packets; p < packets + CAPTURED; p++) {
        struct wire_envelope guess = p->envelope;

        guess.ipv4_id = 0;
        assert_true(wire_icrc_check(&guess, p->transport, p->transport_size));
        assert_int_equal(guess.ipv4_id, p->envelope.ipv4_id);
    }
}

static void ids_are_recovered_at_every_size(void **state)
{
    static uint8_t transport[UINT16_MAX];
    struct random random = {1};

    (void)state;
    for (size_t size = WIRE_BTH_SIZE; size < 65000; size += size < 4200 ? 4 : 1000) {
        struct wire_envelope sent = packets[0].envelope, guess = sent;

        sent.ipv4_id = random_next(&random);
        guess.ipv4_id = random_next(&random);
        store_le32(transport + size, wire_icrc_in_envelope(&sent, transport, size));
        assert_true(wire_icrc_check(&guess, transport, size));
        assert_int_equal(guess.ipv4_id, sent.ipv4_id);
    }
}

static void damage_is_noticed(void **state)
{
    struct random random = {2};

    (void)state;
    for (struct captured *p = packets; p < packets + CAPTURED; p++) {
        struct wire_envelope guess = p->envelope;
        size_t at = 5 + random_below(&random, p->transport_size + WIRE_ICRC_SIZE - 5);
        uint8_t flip = 1 << random_below(&random, 8);

        p->transport[at] ^= flip;
        assert_false(wire_icrc_check(&guess, p->transport, p->transport_size));
        p->transport[at] ^= flip;
        guess.source.bytes[15]++;
        assert_false(wire_icrc_check(&guess, p->transport, p->transport_size));
    }
}

static uint32_t bitwise_crc(const uint8_t *bytes, size_t size)
{
    uint32_t crc = UINT32_MAX;

    for (size_t i = 0; i < size * 8; i++)
        crc = crc >> 1 ^ ((crc ^ bytes[i / 8] >> i % 8) & 1 ? 0xedb88320 : 0);
    return ~crc;
}

static void version_1_covers_all_but_the_variant_fields(void **state)
{
    uint8_t covered[8 + WIRE_GRH_SIZE + WIRE_BTH_SIZE + 32], *grh = covered + 8;

    (void)state;
    for (size_t i = 0; i < sizeof(covered); i++)
        covered[i] = 3 * i;
    grh[0] = 0x60;

    uint32_t icrc = wire_icrc(WIRE_ROCE_V1, grh, sizeof(covered) - 8);

    memset(covered, 0xff, 8);
    store_be32(grh, 0x6fffffff);
    grh[7] = grh[WIRE_GRH_SIZE + 4] = 0xff;
    assert_int_equal(icrc, bitwise_crc(covered, sizeof(covered)));
}

static void every_width_gives_the_bitwise_crc(void **state)
{
    struct random random = {3};
    uint8_t bytes[4400];

    (void)state;
    for (size_t i = 0; i < sizeof(bytes); i++)
        bytes[i] = random_next(&random);
    for (size_t size = 64; size <= sizeof(bytes); size++) {
        uint32_t expected = bitwise_crc(bytes, size), split = size % 61;

        for (unsigned width = 0; width <= wire_crc_best_width(); width++) {
            uint32_t begun = wire_crc(width, 0, bytes, split, NULL);
            uint8_t copy[sizeof(bytes) + 1] = {0};

            assert_int_equal(wire_crc(width, begun, bytes + split, size - split, NULL), expected);
            assert_int_equal(wire_crc(width, begun, bytes + split, size - split, copy), expected);
            assert_memory_equal(copy, bytes + split, size - split);
            assert_int_equal(copy[size - split], 0);
        }
    }
}

/* As when a peer READs memory that the program keeps writing. */
static void the_sum_is_of_the_copy_while_the_original_changes(void **state)
{
    enum { SIZE = 1100, ROUNDS = 100000, LIFE_SECONDS = 120 };
    uint8_t *bytes = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    uint8_t copy[SIZE];
    unsigned mismatches = 0;
    pid_t writer = fork();

    (void)state;
    assert_true(bytes != MAP_FAILED && writer >= 0);
    if (writer == 0) {
        alarm(LIFE_SECONDS);
        for (size_t at = 0;; at = (at + CACHE_LINE) % SIZE)
            ((volatile uint8_t *)bytes)[at]++;
    }
    for (unsigned round = 0; round < ROUNDS; round++) {
        enum wire_crc_width width = round % (wire_crc_best_width() + 1);
        uint32_t sum = wire_crc(width, 0, bytes, SIZE, copy);

        mismatches += sum != wire_crc(width, 0, copy, SIZE, NULL);
    }
    kill(writer, SIGKILL);
    waitpid(writer, NULL, 0);
    munmap(bytes, SIZE);
    assert_int_equal(mismatches, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(captured_packets_verify),
        cmocka_unit_test(captured_packets_decode_and_encode_again),
        cmocka_unit_test(captured_ids_are_recovered),
        cmocka_unit_test(ids_are_recovered_at_every_size),
        cmocka_unit_test(damage_is_noticed),
        cmocka_unit_test(every_width_gives_the_bitwise_crc),
        cmocka_unit_test(the_sum_is_of_the_copy_while_the_original_changes),
        cmocka_unit_test(version_1_covers_all_but_the_variant_fields),
    };

    return cmocka_run_group_tests(tests, load_capture, NULL);
}
