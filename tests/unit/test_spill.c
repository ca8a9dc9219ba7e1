#include "base/random.h"
#include "link/shm/spill.h"
#include "unit.h"

static struct ring ring;
static struct spill spill;
static struct ring_producer producer = {.ring = &ring};
static struct ring_consumer consumer = {.ring = &ring, .next = ring.slots};
static uint8_t payload[RING_MAX_BURST];
static uint32_t next_psn;

static int send_response(bool spills, uint32_t psn, uint32_t length)
{
    struct wire_packet packet = {.opcode = WIRE_READ_RESPONSE_ONLY, .psn = psn, .length = length};
    struct iovec piece = {payload, length};

    return spills ? spill_send(&spill, &producer, &packet, 7, &piece, 1)
                  : ring_send(&producer, &packet, &(struct link_envelope){.target = 7}, &piece, 1);
}

static void expect_in_order(void *context, const struct wire_packet *packet,
                            const struct link_envelope *envelope)
{
    (void)context;
    assert_int_equal(packet->psn, next_psn++);
    assert_int_equal(envelope->target, 7);
}

static void keeps_its_place_in_the_rings_order(void **state)
{
    (void)state;
    for (uint32_t psn = 0; psn < 6; psn++)
        assert_int_equal(send_response(psn % 3, psn, 100), 0);
    for (uint32_t arrived = 0; arrived <= 6; arrived += 3) {
        spill_receive(&spill, &consumer, expect_in_order, NULL);
        assert_int_equal(next_psn, arrived);
        ring_receive(&consumer, 1, NULL, expect_in_order, NULL);
    }
    assert_true(spill_is_empty(&spill));
}

static void refuses_when_full_and_starts_over(void **state)
{
    uint32_t psn = next_psn;

    (void)state;
    while (!send_response(true, psn, sizeof(payload)))
        psn++;
    assert_int_equal(psn - next_psn, SPILL_SIZE / sizeof(payload) - 1);
    spill_receive(&spill, &consumer, expect_in_order, NULL);
    assert_int_equal(next_psn, psn);
    assert_int_equal(send_response(true, psn, sizeof(payload)), 0);
}

static void expect_within_bounds(void *context, const struct wire_packet *packet,
                                 const struct link_envelope *envelope)
{
    (void)envelope;
    ((unsigned *)context)[packet != NULL]++;
    assert_true(!packet ||
                range_fits(packet->payload - spill.bytes, packet->length, spill.extent >> 32));
}

static void survives_damaged_records(void **state)
{
    struct random random = {0};
    unsigned outcomes[2] = {0};

    (void)state;
    for (int round = 0; round < 50000; round++) {
        spill.extent = 0;
        for (int i = 0; i < 3; i++)
            send_response(true, 0, random_below(&random, 16));
        for (int i = 0; i < 3; i++)
            spill.bytes[random_below(&random, spill.extent >> 32)] = random_next(&random);
        spill_receive(&spill, &consumer, expect_within_bounds, outcomes);
    }
    assert_true(outcomes[false] && outcomes[true]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(keeps_its_place_in_the_rings_order),
        cmocka_unit_test(refuses_when_full_and_starts_over),
        cmocka_unit_test(survives_damaged_records),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
