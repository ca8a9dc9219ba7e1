#include "base/intervals.h"
#include "base/random.h"
#include "unit.h"

#include <string.h>

enum { COUNT = 200, SPACE = 2000 };

static struct interval all[COUNT];
static bool is_in[COUNT];

static void check_overlaps(const struct intervals *set, uint64_t start, uint64_t end)
{
    unsigned expected = 0, found = 0;
    uint64_t last_start = 0;

    for (int i = 0; i < COUNT; i++)
        expected += is_in[i] && all[i].start < end && all[i].end > start;
    intervals_for_each (each, set, start, end) {
        assert_true(is_in[each - all] && each->start < end && each->end > start);
        assert_true(each->start >= last_start);
        last_start = each->start;
        found++;
    }
    assert_int_equal(found, expected);
}

static void check_gaps(const struct intervals *set, uint64_t start, uint64_t end)
{
    bool is_gap[2 * SPACE] = {false};

    for (uint64_t from = start, to; (to = intervals_find_gap(set, &from, end)); from = to)
        memset(is_gap + from, true, to - from);
    for (uint64_t point = start; point < end; point++)
        assert_int_equal(is_gap[point], !intervals_find(set, point));
}

static void agrees_with_a_plain_list(void **state)
{
    struct random random = {0};
    struct intervals set = {0};

    (void)state;
    for (int step = 0; step < 20000; step++) {
        uint32_t i = random_below(&random, COUNT), start = random_below(&random, SPACE);
        uint32_t end = start + 1 + random_below(&random, step % 50 ? 20 : SPACE / 4);

        check_overlaps(&set, start, end);
        check_gaps(&set, start, end);
        if (is_in[i]) {
            intervals_remove(&set, &all[i]);
        } else {
            all[i] = (struct interval){.start = start, .end = end};
            intervals_add(&set, &all[i]);
        }
        is_in[i] = !is_in[i];
    }
}

static unsigned depth_of(const struct interval *tree)
{
    unsigned left = tree ? depth_of(tree->left) : 0, right = tree ? depth_of(tree->right) : 0;

    return tree ? 1 + MAX(left, right) : 0;
}

static void stays_shallow_when_filled_in_order(void **state)
{
    static struct interval many[100000];
    struct intervals set = {0};

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(many); i++) {
        many[i] = (struct interval){.start = i, .end = i + 1};
        intervals_add(&set, &many[i]);
    }
    assert_in_range(depth_of(set.root), 17, 80);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(agrees_with_a_plain_list),
        cmocka_unit_test(stays_shallow_when_filled_in_order),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
