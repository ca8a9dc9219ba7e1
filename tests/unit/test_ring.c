#include "base/random.h"
#include "link/shm/ring.h"
#include "unit.h"

#include <errno.h>

static struct ring ring;
static struct ring_producer producer;
static struct ring_consumer consumer;
static uint8_t pattern[RING_MAX_BURST + 256];

/* What the consumer has seen. A packet's PSN tells where in the pattern its payload starts. */
static struct {
    uint32_t next_psn, malformed;
} seen;

static int start_empty(void **state)
{
    (void)state;
    memset(&ring, 0, sizeof(ring));
    producer = (struct ring_producer){.ring = &ring};
    consumer = ring_consumer_of(&ring);
    seen.next_psn = seen.malformed = 0;
    for (size_t i = 0; i < sizeof(pattern); i++)
        pattern[i] = i * 7 + i / 251;
    return 0;
}

static int send_packet(uint8_t opcode, uint32_t psn, uint32_t length)
{
    struct wire_packet packet = {
        .opcode = opcode, .psn = psn, .length = length, .dma_length = length};
    struct iovec halves[] = {{pattern + psn % 256, length / 2},
                             {pattern + psn % 256 + length / 2, length - length / 2}};

    if (psn % 3 && ring_send_small(&producer, &packet, psn, pattern + psn % 256))
        return 0;
    return ring_send(&producer, &packet, &(struct link_envelope){.target = psn}, halves, 2);
}

static void check(void *context, const struct wire_packet *packet,
                  const struct link_envelope *envelope)
{
    (void)context;
    assert_non_null(packet);
    assert_int_equal(packet->psn, seen.next_psn++);
    assert_int_equal(envelope->target, (uint16_t)packet->psn);
    if (packet->opcode == WIRE_WRITE_ONLY)
        assert_int_equal(packet->length, packet->dma_length);
    if (packet->length)
        assert_memory_equal(packet->payload, pattern + packet->psn % 256, packet->length);
}

static bool shortcut(void *context, const struct wire_packet *packet, uint16_t target)
{
    if (packet->psn % 5)
        check(context, packet, &(struct link_envelope){.target = target});
    return packet->psn % 5;
}

static void packets_of_any_size_arrive_whole_and_in_order(void **state)
{
    struct random random = {1};
    uint32_t psn = 0;

    (void)state;
    /* Long enough for the slots' 16-bit sequence numbers to wrap. */
    while (psn < 100000) {
        bool is_ack = random_below(&random, 4) == 0;
        uint32_t length = random_below(&random, random_below(&random, 4) ? 64 : RING_MAX_BURST + 1);
        uint8_t opcode = random_below(&random, 2) ? WIRE_WRITE_ONLY : WIRE_SEND_ONLY;

        if (send_packet(is_ack ? WIRE_ACK : opcode, psn, is_ack ? 0 : length) == 0)
            psn++;
        if (random_below(&random, 50) == 0)
            ring_receive(&consumer, random_below(&random, 120), shortcut, check, NULL);
    }
    ring_flush(&producer);
    while (ring_receive(&consumer, RING_SLOTS, shortcut, check, NULL))
        continue;
    assert_int_equal(seen.next_psn, psn);
    assert_true(ring_has_passed(&producer, producer.produced));
}

static void an_ack_and_a_small_reply_share_a_slot(void **state)
{
    (void)state;
    assert_int_equal(send_packet(WIRE_ACK, 0, 0), 0);
    assert_false(ring_has_packet(&consumer));
    assert_int_equal(send_packet(WIRE_SEND_ONLY, 1, 8), 0);
    assert_int_equal(ring_receive(&consumer, RING_SLOTS, shortcut, check, NULL), 1);
    assert_int_equal(seen.next_psn, 2);
}

static void a_full_ring_refuses_data_but_takes_an_ack(void **state)
{
    uint32_t psn = 0;

    (void)state;
    while (send_packet(WIRE_SEND_ONLY, psn, 8) == 0)
        psn++;
    assert_int_equal(send_packet(WIRE_SEND_ONLY, psn, 8), -EAGAIN);
    assert_true(ring.producer_waits);
    assert_false(ring_has_passed(&producer, 1));
    assert_int_equal(send_packet(WIRE_ACK, psn, 0), 0);
}

static void read_payload(void *context, const struct wire_packet *packet,
                         const struct link_envelope *envelope)
{
    (void)context;
    (void)envelope;
    if (!packet) {
        seen.malformed++;
    } else if (!packet->reference && packet->length) {
        assert_in_range(packet->length, 0, RING_MAX_BURST);
        memcpy(pattern, packet->payload, packet->length); /* AddressSanitizer watches this */
    }
}

static bool shortcut_to_payload(void *context, const struct wire_packet *packet, uint16_t target)
{
    read_payload(context, packet, &(struct link_envelope){.target = target});
    return true;
}

static void a_damaged_slot_leads_nowhere_outside_the_ring(void **state)
{
    struct random random = {2};

    (void)state;
    for (uint32_t psn = 0; psn < 50000; psn++) {
        uint8_t *slot = (uint8_t *)&ring.slots[psn % RING_SLOTS];

        assert_int_equal(send_packet(WIRE_SEND_ONLY, psn, psn % 100), 0);
        slot[2 + random_below(&random, 28)] = random_next(&random);
        assert_int_equal(ring_receive(&consumer, 1, shortcut_to_payload, read_payload, NULL), 1);
    }
    assert_true(seen.malformed > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(packets_of_any_size_arrive_whole_and_in_order, start_empty),
        cmocka_unit_test_setup(an_ack_and_a_small_reply_share_a_slot, start_empty),
        cmocka_unit_test_setup(a_full_ring_refuses_data_but_takes_an_ack, start_empty),
        cmocka_unit_test_setup(a_damaged_slot_leads_nowhere_outside_the_ring, start_empty),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
