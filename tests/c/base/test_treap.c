// The ordered set.
#include "base/treap.h"
#include "tests/c/support/fixtures.h"

enum { ELEMENTS = 1 << 16 };

// An element's key is its index.
static treap_node nodes[ELEMENTS];
static int64_t comparisons;

static int compare(const treap_node *a, const treap_node *b)
{
    comparisons++;
    return (a > b) - (a < b);
}

static void elements_may_come_and_go_in_any_order(void **state)
{
    (void)state;
    enum { FEW = 60 };
    random_seed(0);
    treap set = {0};
    bool present[FEW] = {0};
    for (int turn = 0; turn < 5000; turn++) {
        int64_t changed = random_between(0, FEW - 1);
        if (present[changed])
            treap_remove(&nodes[changed]);
        else
            treap_insert(&set, &nodes[changed], compare);
        present[changed] = !present[changed];

        const treap_node *next = NULL;
        for (int i = FEW - 1; i >= 0; i--) {
            next = present[i] ? &nodes[i] : next;
            assert_ptr_equal(treap_lower_bound(&set, &nodes[i], compare), next);
        }
    }
}

static void sorted_keys_leave_it_shallow(void **state)
{
    (void)state;
    treap set = {0};
    for (int i = 0; i < ELEMENTS; i++)
        treap_insert(&set, &nodes[i], compare);
    for (int i = 0; i < ELEMENTS; i += 2)
        treap_remove(&nodes[i]);
    comparisons = 0;
    for (int i = 0; i < ELEMENTS; i++)
        assert_ptr_equal(treap_lower_bound(&set, &nodes[i], compare), &nodes[i | 1]);
    assert_in_range(comparisons / ELEMENTS, 15, 30); // with random priorities, about 20
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(elements_may_come_and_go_in_any_order),
        cmocka_unit_test(sorted_keys_leave_it_shallow),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
