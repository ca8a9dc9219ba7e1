#include "unit.h"
#include "wire/address.h"
#include "wire/packet.h"

#include <errno.h>

static void a_write_has_the_standard_layout(void **state)
{
    static const uint8_t expected[] = {
        0x0b, 0xd0, 0xff, 0xff, 0x00, 0x12, 0x34, 0x56, 0x80, 0xab, 0xcd, 0xef, /* BTH */
        1,    2,    3,    4,    5,    6,    7,    8,    0x99, 0xaa, 0xbb, 0xcc,
        0,    0,    0,    3,    /* RETH */
        0xde, 0xad, 0xbe, 0xef, /* ImmDt */
    };
    struct wire_packet packet = {
        .opcode = WIRE_RC | WIRE_WRITE_ONLY_IMMEDIATE,
        .solicited = true,
        .ack_request = true,
        .pkey = WIRE_DEFAULT_PKEY,
        .dest_qpn = 0x123456,
        .psn = 0xabcdef,
        .address = 0x0102030405060708,
        .rkey = 0x99aabbcc,
        .dma_length = 3,
        .immediate = 0xdeadbeef,
        .length = 3,
    };
    uint8_t bytes[WIRE_MAX_HEADERS_SIZE];

    (void)state;
    assert_int_equal(wire_encode(&packet, bytes), sizeof(expected));
    assert_memory_equal(bytes, expected, sizeof(expected));
}

/* Linux's rxe_opcode.c has the order of the headers, and rxe_hdr.h the bits of the FETH. */
static void a_flush_has_its_feth_before_the_reth(void **state)
{
    static const uint8_t expected[] = {0, 0, 0, 0x12, 0, 0, 0, 0, 0, 0,
                                       0, 1, 0, 0,    0, 2, 0, 0, 0, 3};
    struct wire_packet packet = {.opcode = WIRE_RC | WIRE_FLUSH,
                                 .placement = WIRE_FLUSH_PERSISTENT,
                                 .selectivity = WIRE_FLUSH_REGION,
                                 .address = 1,
                                 .rkey = 2,
                                 .dma_length = 3};
    uint8_t bytes[WIRE_MAX_HEADERS_SIZE];

    (void)state;
    assert_int_equal(wire_encode(&packet, bytes), WIRE_BTH_SIZE + sizeof(expected));
    assert_int_equal(bytes[0], 0x1c);
    assert_memory_equal(bytes + WIRE_BTH_SIZE, expected, sizeof(expected));
}

static void every_opcode_decodes_to_what_was_encoded(void **state)
{
    (void)state;
    for (int opcode = 0; opcode < 256; opcode++) {
        struct wire_packet decoded, packet = {
                                        .opcode = opcode,
                                        .pkey = 1,
                                        .dest_qpn = 2,
                                        .psn = 3,
                                        .syndrome = 4,
                                        .msn = 5,
                                        .qkey = 6,
                                        .source_qpn = 7,
                                        .srq_number = 8,
                                        .immediate = 9,
                                        .rkey = 10,
                                        .dma_length = 11,
                                        .address = 12,
                                        .swap_add = 13,
                                        .compare = 14,
                                        .original = 15,
                                        .length = wire_traits[opcode] & WIRE_HAS_PAYLOAD ? 5 : 0,
                                    };
        uint8_t bytes[WIRE_MAX_HEADERS_SIZE + 8] = {0}, again[WIRE_MAX_HEADERS_SIZE];
        size_t headers = wire_encode(&packet, bytes);
        size_t size = headers + packet.length + wire_padding(packet.length);

        assert_int_equal(headers, wire_headers_size(opcode));
        assert_int_equal(wire_decode(&decoded, bytes, size), wire_traits[opcode] ? 0 : -EBADMSG);
        if (!wire_traits[opcode])
            continue;
        assert_int_equal(decoded.length, packet.length);
        assert_int_equal(wire_encode(&decoded, again), headers);
        assert_memory_equal(again, bytes, headers);
        for (size_t cut = 0; cut < headers; cut++)
            assert_int_equal(wire_decode(&decoded, bytes, cut), -EBADMSG);
    }
}

static void sequence_numbers_wrap(void **state)
{
    (void)state;
    assert_int_equal(psn_add(0xffffff, 2), 1);
    assert_int_equal(psn_distance(0xfffffe, 1), 3);
    assert_true(psn_is_before(0xffffff, 0));
    assert_false(psn_is_before(0, 0xffffff));
    assert_false(psn_is_before(7, 7));
    assert_true(psn_is_before(0, 0x800000));
    assert_false(psn_is_before(0, 0x800001));
}

static void rnr_codes_give_their_delays(void **state)
{
    (void)state;
    assert_int_equal(wire_rnr_delay(1), 10 * MICROSECOND);
    assert_int_equal(wire_rnr_delay(5), 60 * MICROSECOND);
    assert_int_equal(wire_rnr_delay(12), 640 * MICROSECOND);
    assert_int_equal(wire_rnr_delay(31), 491520 * MICROSECOND);
    assert_int_equal(wire_rnr_delay(0), 655360 * MICROSECOND);
}

static void an_ipv4_datagram_has_its_header_last(void **state)
{
    struct wire_path decoded, path = {
                                  .local = wire_gid_from_ipv4((uint8_t[]){192, 0, 2, 1}),
                                  .remote = wire_gid_from_ipv4((uint8_t[]){192, 0, 2, 2}),
                                  .protocol = WIRE_ROCE_V2,
                                  .hop_limit = 64,
                              };
    uint8_t grh[WIRE_GRH_SIZE];

    (void)state;
    wire_grh_encode(&path, 100, grh);
    assert_memory_equal(grh + 20, ((uint8_t[]){0x45, 0, 0, 128}), 4);
    assert_memory_equal(grh + 32, ((uint8_t[]){192, 0, 2, 2, 192, 0, 2, 1}), 8);
    assert_int_equal(wire_ip_checksum(grh + 20, WIRE_IPV4_SIZE), 0);
    assert_int_equal(wire_grh_decode(&decoded, grh), 0);
    assert_true(wire_gid_equal(&decoded.remote, &path.remote));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_write_has_the_standard_layout),
        cmocka_unit_test(a_flush_has_its_feth_before_the_reth),
        cmocka_unit_test(every_opcode_decodes_to_what_was_encoded),
        cmocka_unit_test(sequence_numbers_wrap),
        cmocka_unit_test(rnr_codes_give_their_delays),
        cmocka_unit_test(an_ipv4_datagram_has_its_header_last),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
