/* The connection manager's datagrams, judged by an exchange between two Linux hosts. */
#include "base/random.h"
#include "wire/mad.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>

#include <cmocka.h>

enum { REQ, REP, RTU, DREQ, DREP, CAPTURED };

static const uint8_t *mads[CAPTURED];
static struct wire_cm messages[CAPTURED];

static int load_capture(void **state)
{
    static const uint8_t deth_of_qp1[] = {0x80, 0x01, 0, 0, 0, 0, 0, 1};
    static uint8_t bytes[1 << 16];
    FILE *file = fopen(TEST_DATA "/rxe.pcap", "rb");

    (void)state;
    if (!file)
        return -1;

    const uint8_t *at = bytes, *end = bytes + fread(bytes, 1, sizeof(bytes), file);

    fclose(file);
    for (int i = 0; i < CAPTURED; i++) {
        at = memmem(at, end - at, deth_of_qp1, sizeof(deth_of_qp1));
        if (!at)
            return -1;
        mads[i] = at += sizeof(deth_of_qp1);
        if (wire_cm_decode(&messages[i], mads[i], WIRE_MAD_SIZE) < 0)
            return -1;
    }
    return 0;
}

static void assert_ipv4(const struct wire_gid *gid, uint8_t last)
{
    struct wire_gid expected = wire_gid_from_ipv4((uint8_t[]){192, 0, 2, last});

    assert_memory_equal(gid, &expected, sizeof(expected));
}

/* The figures are Wireshark's reading of the same packets. */
static void request_decodes(void **state)
{
    const struct wire_cm *req = &messages[REQ];
    struct wire_cm_ip ip;

    (void)state;
    assert_int_equal(req->kind, WIRE_CM_REQ);
    assert_int_equal(req->transaction, 0x2424f4ce0);
    assert_int_equal(req->sender_id, 0xe04c4f42);
    assert_int_equal(req->service, wire_cm_service(0x106, 7174));
    assert_int_equal(req->guid, 0x505400fffe7323b7);
    assert_int_equal(req->qpn, 0x1b);
    assert_int_equal(req->psn, 0x139886);
    assert_int_equal(req->transport, WIRE_CM_RC);
    assert_int_equal(req->sender_timeout, 20);
    assert_int_equal(req->receiver_timeout, 20);
    assert_int_equal(req->ack_timeout, 19);
    assert_int_equal(req->retry_count, 7);
    assert_int_equal(req->rnr_retry, 7);
    assert_int_equal(req->max_cm_retries, 15);
    assert_int_equal(req->mtu, 3);
    assert_int_equal(req->hop_limit, 64);
    assert_ipv4(&req->sender_gid, 3);
    assert_ipv4(&req->receiver_gid, 2);

    assert_int_equal(wire_cm_ip_decode(&ip, req->private_data), 0);
    assert_int_equal(ip.source_port, 0x8b6b);
    assert_ipv4(&ip.source, 3);
    assert_ipv4(&ip.destination, 2);
}

static void answers_decode(void **state)
{
    (void)state;
    assert_int_equal(messages[REP].kind, WIRE_CM_REP);
    assert_int_equal(messages[REP].sender_id, 0x475b7c3f);
    assert_int_equal(messages[REP].receiver_id, 0xe04c4f42);
    assert_int_equal(messages[REP].qpn, 0x19);
    assert_int_equal(messages[REP].psn, 0x5e1c8b);
    assert_int_equal(messages[REP].ack_timeout, 15);
    assert_int_equal(messages[REP].rnr_retry, 7);
    assert_int_equal(messages[REP].guid, 0x505400fffef46dd1);
    assert_int_equal(messages[RTU].kind, WIRE_CM_RTU);
    assert_int_equal(messages[DREQ].kind, WIRE_CM_DREQ);
    assert_int_equal(messages[DREQ].qpn, 0x19);
    assert_int_equal(messages[DREP].kind, WIRE_CM_DREP);
}

static void capture_encodes_again(void **state)
{
    uint8_t bytes[WIRE_MAD_SIZE];
    struct wire_cm_ip ip;

    (void)state;
    for (int i = 0; i < CAPTURED; i++) {
        wire_cm_encode(&messages[i], bytes);
        assert_memory_equal(bytes, mads[i], WIRE_MAD_SIZE);
    }
    assert_int_equal(wire_cm_ip_decode(&ip, messages[REQ].private_data), 0);
    wire_cm_ip_encode(&ip, bytes);
    assert_memory_equal(bytes, messages[REQ].private_data, WIRE_CM_IP_SIZE);
}

/* A field that overlapped another, or lay elsewhere when written, would set a bit that was clear.
 */
static void encoding_keeps_bits_in_place(void **state)
{
    struct random random = {1};
    uint8_t in[WIRE_MAD_SIZE], out[WIRE_MAD_SIZE];
    struct wire_cm message;

    (void)state;
    for (int round = 0; round < 900; round++) {
        enum wire_cm_kind kind = WIRE_CM_REQ + round % 9;
        size_t private_at = WIRE_MAD_SIZE - wire_cm_private_size(kind);

        wire_cm_encode(&(struct wire_cm){.kind = kind}, in);
        for (size_t i = 24; i < sizeof(in); i++)
            in[i] = random_next(&random);
        assert_int_equal(wire_cm_decode(&message, in, sizeof(in)), 0);
        wire_cm_encode(&message, out);
        for (size_t i = 0; i < sizeof(in); i++)
            assert_int_equal(out[i], i < private_at ? out[i] & in[i] : in[i]);
    }
}

static void foreign_datagrams_are_refused(void **state)
{
    static const int telling_bytes[] = {0, 1, 2, 3, 16, 17};
    uint8_t bytes[WIRE_MAD_SIZE];
    struct wire_cm message;
    struct wire_cm_ip ip;

    (void)state;
    assert_int_equal(wire_cm_decode(&message, mads[REQ], WIRE_MAD_SIZE - 1), -EBADMSG);
    for (size_t i = 0; i < ARRAY_SIZE(telling_bytes); i++) {
        memcpy(bytes, mads[REQ], sizeof(bytes));
        bytes[telling_bytes[i]] ^= 0x10;
        assert_int_equal(wire_cm_decode(&message, bytes, sizeof(bytes)), -EOPNOTSUPP);
    }
    memcpy(bytes, messages[REQ].private_data, WIRE_CM_IP_SIZE);
    bytes[1] = 5 << 4;
    assert_int_equal(wire_cm_ip_decode(&ip, bytes), -EBADMSG);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(request_decodes),
        cmocka_unit_test(answers_decode),
        cmocka_unit_test(capture_encodes_again),
        cmocka_unit_test(encoding_keeps_bits_in_place),
        cmocka_unit_test(foreign_datagrams_are_refused),
    };

    return cmocka_run_group_tests(tests, load_capture, NULL);
}
