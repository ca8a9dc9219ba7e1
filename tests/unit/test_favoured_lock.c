/* The lock's fairness. tests/models/favoured_lock.pml checks that it excludes. */
#include "base/favoured_lock.h"
#include "unit.h"

#include <pthread.h>

static struct favoured_lock lock;
static int waiter_turns;

static void *take_one_turn(void *unused)
{
    favoured_lock_acquire(&lock);
    waiter_turns++;
    favoured_lock_release(&lock);
    return unused;
}

static void a_thread_that_has_waited_long_is_not_overtaken(void **state)
{
    (void)state;
    for (int round = 1; round <= 50; round++) {
        pthread_t waiter;

        favoured_lock_acquire(&lock);
        assert_int_equal(pthread_create(&waiter, NULL, take_one_turn, NULL), 0);
        while (!lock_is_held(&lock.turnstile))
            nap(100 * MICROSECOND);
        favoured_lock_release(&lock);

        favoured_lock_acquire(&lock);
        assert_int_equal(waiter_turns, round);
        favoured_lock_release(&lock);
        assert_int_equal(pthread_join(waiter, NULL), 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_thread_that_has_waited_long_is_not_overtaken),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
