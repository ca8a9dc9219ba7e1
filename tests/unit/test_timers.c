#include "base/random.h"
#include "base/timers.h"
#include "unit.h"

enum { COUNT = 100 };

static void timers_fire_in_order_after_any_changes(void **state)
{
    struct timers set = {0};
    struct timer timers[COUNT];
    bool is_running[COUNT] = {0};
    struct random random = {1};

    (void)state;
    for (int i = 0; i < COUNT; i++)
        assert_int_equal(timer_init(&set, &timers[i]), 0);
    for (int step = 0; step < 10000; step++) {
        uint32_t chosen = random_below(&random, COUNT);
        uint64_t earliest = TIME_NEVER;

        is_running[chosen] = random_below(&random, 3);
        if (is_running[chosen])
            timer_start(&set, &timers[chosen], 1 + random_below(&random, 1000));
        else
            timer_stop(&set, &timers[chosen]);
        for (int i = 0; i < COUNT; i++)
            earliest = is_running[i] ? MIN(earliest, timers[i].deadline) : earliest;
        assert_int_equal(timers_next_deadline(&set), earliest);
    }

    uint64_t last = 0;

    assert_null(timers_pop_due(&set, timers_next_deadline(&set) - 1));
    for (struct timer *due; (due = timers_pop_due(&set, 1000)); last = due->deadline) {
        assert_true(is_running[due - timers] && due->deadline >= last);
        is_running[due - timers] = false;
    }
    assert_memory_equal(is_running, (bool[COUNT]){0}, sizeof(is_running));
    timers_destroy(&set);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(timers_fire_in_order_after_any_changes)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
