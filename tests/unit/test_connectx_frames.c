/* Whole frames, judged by those that Linux's Soft-RoCE sent. */
#include "base/bytes.h"
#include "wire/frame.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

enum { PCAP_HEADER_SIZE = 24, RECORD_HEADER_SIZE = 16, CAPTURED = 123 };

static int decode(const uint8_t *bytes, size_t size, struct wire_packet *packet,
                  struct wire_path *path)
{
    struct wire_frame frame;

    if (wire_frame_parse(&frame, bytes, size) || !wire_frame_roce_version(&frame, bytes))
        return -EBADMSG;
    *path = wire_frame_path(&frame, bytes);
    return wire_frame_decode(&frame, bytes, packet);
}

/* Sends the packet again on a tagged path of either version, and reads it back. */
static void check_round_trip(const struct wire_packet *packet, struct wire_path arrived,
                             enum wire_protocol version)
{
    struct iovec payload = {(void *)packet->payload, packet->length};
    uint8_t bytes[WIRE_MAX_ROCE_FRAME_SIZE];
    struct wire_packet again = {0};
    struct wire_path seen = {0};

    arrived.protocol = version;
    arrived.has_vlan = true;
    arrived.vlan = 100;
    arrived.service_level = 5;

    struct wire_path sent = wire_path_reverse(&arrived);
    size_t size = wire_frame_encode(&sent, 0xc123, packet, &payload, packet->length > 0, bytes);

    assert_int_equal(load_be32(bytes + 12), 0x8100a064);
    assert_int_equal(decode(bytes, size, &again, &seen), 0);
    assert_memory_equal(&seen, &arrived, offsetof(struct wire_path, port));
    assert_int_equal(again.psn, packet->psn);
    assert_int_equal(again.length, packet->length);
    assert_memory_equal(again.payload, packet->payload, packet->length);
    bytes[size - WIRE_ICRC_SIZE - 1] ^= 1;
    assert_int_equal(decode(bytes, size, &again, &seen), -EILSEQ);
}

static void check_frame(const uint8_t *bytes, size_t size)
{
    struct wire_packet packet = {0};
    struct wire_path path = {0};

    assert_int_equal(decode(bytes, size, &packet, &path), 0);
    check_round_trip(&packet, path, WIRE_ROCE_V1);
    check_round_trip(&packet, path, WIRE_ROCE_V2);

    /* Copies of their own, so that AddressSanitizer sees a read past the end. */
    for (size_t cut = 1; cut < MIN(size, 100); cut++) {
        uint8_t *part = malloc(cut);

        assert_int_equal(decode(memcpy(part, bytes, cut), cut, &packet, &path), -EBADMSG);
        free(part);
    }
}

static void captured_frames_are_read_and_rebuilt(void **state)
{
    FILE *file = fopen(TEST_DATA "/rxe.pcap", "rb");
    uint8_t record[RECORD_HEADER_SIZE], bytes[WIRE_MAX_ROCE_FRAME_SIZE];
    unsigned count = 0;

    (void)state;
    assert_non_null(file);
    assert_int_equal(fseek(file, PCAP_HEADER_SIZE, SEEK_SET), 0);
    for (; fread(record, sizeof(record), 1, file) == 1; count++) {
        size_t size = load_le32(record + 8);

        assert_in_range(size, 1, sizeof(bytes));
        assert_int_equal(fread(bytes, size, 1, file), 1);
        check_frame(bytes, size);
    }
    fclose(file);
    assert_int_equal(count, CAPTURED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(captured_frames_are_read_and_rebuilt)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
