/* The congestion window, and when a silent sender probes. */
#include "hca/pacing.h"
#include "unit.h"

/* Sends a window, and has it acknowledged `round_trip` later. */
static void exchange(struct hca_pacing *pacing, uint64_t *now, uint64_t round_trip)
{
    uint32_t packets = pacing->window;

    pacing_clock(pacing, *now, packets);
    *now += round_trip;
    pacing_acknowledged(pacing, packets);
    pacing_clock(pacing, *now, 0);
}

static void the_window_doubles_until_a_loss_and_then_creeps(void **state)
{
    struct hca_pacing pacing;
    uint64_t now = 0;

    (void)state;
    pacing_start(&pacing);
    for (unsigned expected = 16; expected <= 1024; expected *= 2) {
        assert_int_equal(pacing.window, MIN(expected, 256));
        exchange(&pacing, &now, MICROSECOND);
    }
    pacing_lost(&pacing);
    assert_int_equal(pacing.window, 128);
    exchange(&pacing, &now, MICROSECOND);
    assert_int_equal(pacing.window, 129);
}

static void probes_wait_for_a_slow_path(void **state)
{
    struct hca_pacing pacing;
    uint64_t now = 0;

    (void)state;
    pacing_start(&pacing);
    exchange(&pacing, &now, 10 * MILLISECOND);
    assert_int_equal(pacing_next_probe(&pacing, 0, SECOND), SECOND); /* nothing was lost yet */

    pacing_lost(&pacing);
    assert_int_equal(pacing_next_probe(&pacing, 0, SECOND), 30 * MILLISECOND);

    /* The answer that follows a probe may be to the first sending, and so proves nothing. */
    pacing_clock(&pacing, now, 8);
    pacing_silent(&pacing);
    pacing_acknowledged(&pacing, 8);
    pacing_clock(&pacing, now + MICROSECOND, 0);
    assert_int_equal(pacing_next_probe(&pacing, 0, SECOND), 60 * MILLISECOND);

    for (int i = 0; i < 50; i++)
        exchange(&pacing, &now, 20 * MICROSECOND);
    assert_int_equal(pacing_next_probe(&pacing, 0, SECOND), MILLISECOND);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_window_doubles_until_a_loss_and_then_creeps),
        cmocka_unit_test(probes_wait_for_a_slow_path),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
