// The search kernel by itself, in states that no quick call reaches. Its findings are tested in
// tests/python/gpu/test_device_nan.py.
#include <math.h>

#include "attn/cuda/late_report.h"
#include "attn/cuda/local.h"
#include "attn/cuda/local_context.h"
#include "attn/nan_report.h"
#include "tests/c/support/gpu.h"

// In device memory.
typedef struct {
    cuda_sequence sequence;
    cuda_signals signals;
    uint32_t lock;
    cuda_nan_mailbox mailbox;
    float nan, zero;
} scene;

// Searches one row whose q and out are NaN. Its mask hides all its keys, so it must read the whole
// mask to acquit q.
static scene search(int64_t keys, uint32_t lock, uint32_t state)
{
    static cuda_local *local;
    scene *device = (scene *)gpu_allocate(sizeof *device);
    if (!local)
        assert_succeeds(local = cuda_local_open(0, gpu_families(GPU_ALL_FAMILIES), false, &why));
    attn_rows nan = {(char *)&device->nan};
    attn_rows zero = {(char *)&device->zero};
    scene host = {{{1, keys, .index = 7, .q = nan, .out = nan, .k = zero, .v = zero, .mask = zero}},
                  {CUDA_RUN, 0},
                  lock,
                  {state},
                  NAN};
    gpu_write((char *)device, &host, sizeof host);
    attn_batch batch = {.heads = 1,
                        .kv = {ATTN_F32, 1, 1, 1},
                        .options = {1, ATTN_UNLIMITED, ATTN_UNLIMITED},
                        .count = 1};
    cuda_nan_search_params params = {batch, &device->sequence, .signals = &device->signals,
                                     &device->lock, &device->mailbox};
    assert_succeeds(
        cuda_kernel_launch(&cuda_local_kernels(local)->nan_search, 1, NULL, &params, &why) &&
        cuda_local_synchronize(local, &why));
    gpu_read(&host, (char *)device, sizeof host);
    gpu_free((char *)device);
    assert_int_equal(host.lock, lock);
    return host;
}

static void an_endless_search_gives_up_and_reports_the_place(void **state)
{
    (void)state;
    assert_int_equal(search(1000, 0, CUDA_MAILBOX_EMPTY).mailbox.findings.cause, ATTN_NAN_RESULT);
    scene after = search(ATTN_MAX_TOKENS, 0, CUDA_MAILBOX_EMPTY);
    assert_int_equal(after.mailbox.state, CUDA_MAILBOX_FULL);
    attn_nan_report report;
    attn_describe_nan(&after.mailbox.findings, "", &report);
    assert_string_equal(report.culprit, "unknown");
    assert_false(report.overflow);
    require(strstr(report.message, "out is not finite at sequence 7, head 0, row 0: the search "
                                   "for the cause reached its limit"));
}

static void a_mailbox_that_is_in_use_is_left_alone(void **state)
{
    (void)state;
    static const uint32_t cases[][2] = {
        {1, CUDA_MAILBOX_EMPTY}, {0, CUDA_MAILBOX_FULL}, {0, CUDA_MAILBOX_BEING_READ}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        scene after = search(1, cases[i][0], cases[i][1]);
        assert_int_equal(after.mailbox.state, cases[i][1]);
        assert_int_equal(after.mailbox.findings.place.sequence, 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_endless_search_gives_up_and_reports_the_place),
        cmocka_unit_test(a_mailbox_that_is_in_use_is_left_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
