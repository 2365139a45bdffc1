// The host side of the CUDA back end: chunks, memory, and what it asks of the driver.
#include <math.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "attn/check/pages.h"
#include "attn/coalesce.h"
#include "attn/cpu/cpu.h"
#include "attn/cuda/resident.h"
#include "tests/c/support/mirror.h"
#include "tests/c/support/training.h"

// A dense batch whose sequences have one query that sees one key, so that the output is v. Its bias
// is large, which makes the batch many chunks at little cost to the kernels.
enum { SEQUENCES = 40, HEADS = 2, DIM = 16 };

typedef struct {
    owned_tensor q, v, out;
    attn_tensor bias;
    attn_batch batch;
} wide_batch;

static void wide_batch_create(wide_batch *w)
{
    enum { KEYS = 1 << 17 };
    w->q = TENSOR("q", ATTN_BF16, CONTIGUOUS, SEQUENCES, 1, HEADS, DIM);
    w->v = TENSOR("v", ATTN_BF16, SCRAMBLED, SEQUENCES, 1, HEADS, DIM);
    w->out = TENSOR("out", ATTN_BF16, SCRAMBLED, SEQUENCES, 1, HEADS, DIM);
    tensor_fill_normal(&w->q.view, 1);
    tensor_fill_normal(&w->v.view, 1);
    attn_tensor keys = w->v.view;
    keys.shape[1] = KEYS;
    float *zeros = calloc((size_t)SEQUENCES * HEADS * KEYS, sizeof *zeros);
    w->bias = (attn_tensor){"bias",
                            (char *)zeros,
                            ATTN_F32,
                            4,
                            {SEQUENCES, HEADS, 1, KEYS},
                            {(int64_t)HEADS * KEYS, KEYS, 0, 1}};
    require(w->bias.data);
    attn_call call = {&w->q.view, &keys, &keys, &w->out.view, .bias = &w->bias};
    assert_succeeds(
        attn_batch_from_call(&w->batch, &call, (attn_offsets){0}, (attn_offsets){0}, &why));
}

static void wide_batch_destroy(wide_batch *w)
{
    attn_batch_free(&w->batch);
    free(w->bias.data);
    tensor_destroy(&w->q);
    tensor_destroy(&w->v);
    tensor_destroy(&w->out);
}

static void a_batch_of_many_chunks_is_right_and_reports_its_first_nan(void **state)
{
    (void)state;
    attn_backend *backend = gpu_backend(GPU_ALL_FAMILIES, false);
    wide_batch w;
    wide_batch_create(&w);
    assert_null(run_forward(backend, &w.batch).tensor);
    assert_true(tensors_have_same_bits(&w.out.view, &w.v.view));

    for (int64_t sequence = 21; sequence < SEQUENCES; sequence += 15)
        attn_store(ATTN_BF16, tensor_element(&w.q.view, (sequence * HEADS + 1) * DIM), NAN);
    assert_string_equal(run_forward(backend, &w.batch).message,
                        "out is not finite at sequence 21, head 1, row 0: the input q was already "
                        "NaN at sequence 21, head 1, row 0");
    tensor_fill(&w.q.view, 0);
    assert_null(run_forward(backend, &w.batch).tensor);
    wide_batch_destroy(&w);
    backend->destroy(backend);
}

static void steady_work_overlaps_its_copies_and_neither_allocates_nor_syncs(void **state)
{
    (void)state;
    const emu_interface *emulator = gpu_emulator("count the driver's calls");
    emu_driver_counts before = emulator->driver_counts();
    attn_backend *backend = gpu_backend(GPU_ALL_FAMILIES, false);
    wide_batch w;
    wide_batch_create(&w);
    training t;
    training_of_one_sequence(&t, (attn_kv_shape){ATTN_F16, 1, 64, 64}, 2, 3, 1100);
    for (int round = 0; round < 2; round++) {
        emulator->start_counting();
        run_forward(backend, &w.batch);
        training_run(backend, &t);
        emu_driver_counts counts = emulator->driver_counts();
        assert_int_equal(counts.allocations > 0, round == 0);
        assert_int_equal(counts.device_syncs, 0);
        assert_int_equal(counts.pageable_copies, 0);
        assert_true(counts.overlaps > 0);
    }
    training_destroy(&t);
    wide_batch_destroy(&w);

    backend->destroy(backend);
    assert_int_equal(emulator->driver_counts().live_objects, before.live_objects);
    assert_int_equal(emulator->driver_counts().device_bytes, before.device_bytes);
}

static void a_lack_of_device_memory_is_a_typed_error_and_the_next_batch_runs(void **state)
{
    (void)state;
    attn_backend *backend = gpu_backend(GPU_ALL_FAMILIES, false);
    training t;
    training_of_one_sequence(&t, (attn_kv_shape){ATTN_F16, 1, 64, 64}, 1, 2, 2);
    attn_batch batch = training_batch(&t, false);
    attn_nan_report report;
    // The keys are refused before any is read: by validation, and then by the driver.
    batch.sequences[0].keys = ATTN_MAX_TOKENS;
    assert_refused(backend->supports(backend, &batch, &why), FAULT_RESOURCE_EXHAUSTED,
                   "cuda:0 is out of memory");
    batch.sequences[0].keys = backend->memory_bytes / attn_record_bytes(&batch.kv) - 100;
    assert_succeeds(backend->supports(backend, &batch, &why));
    assert_refused(backend->forward(backend, &batch, &attn_never_cancel, &report, &why),
                   FAULT_RESOURCE_EXHAUSTED, "cuda:0 is out of memory");
    assert_refused(backend->allocate(backend, 0, 2 * backend->memory_bytes, &why),
                   FAULT_RESOURCE_EXHAUSTED, "CUDA_ERROR_OUT_OF_MEMORY");
    assert_false(atomic_load(&backend->broken));
    training_run_and_check(backend, &t);
    attn_batch_free(&batch);
    training_destroy(&t);
    backend->destroy(backend);
}

static int64_t free_bytes(void)
{
    size_t free;
    assert_succeeds(CUDA(&why, cuMemGetInfo, &free, &(size_t){0}));
    return (int64_t)free;
}

static void slabs_come_and_go_without_a_sync_and_their_memory_returns_to_the_device(void **state)
{
    (void)state;
    const emu_interface *emulator = gpu_emulator("count the driver's calls");
    attn_backend *backend = gpu_backend(GPU_ALL_FAMILIES, false);
    int64_t before = free_bytes();
    emulator->start_counting();
    void *slab = backend->allocate(backend, 0, GIB, &why);
    assert_int_equal(free_bytes(), before - GIB);
    backend->release(backend, 0, slab, GIB);
    assert_int_equal(emulator->driver_counts().own_host_waits, 0);
    for (int64_t deadline_ns = clock_after(60, NS_PER_S); free_bytes() < before - 256 * MIB;)
        require(clock_now_ns() < deadline_ns);
    backend->destroy(backend);
}

static int64_t nonzero_words(const char *memory, int64_t bytes)
{
    uint32_t *words = malloc((size_t)bytes);
    assert_succeeds(
        CUDA(&why, cuMemcpyDtoHAsync, words, cuda_address(memory), (size_t)bytes, NULL) &&
        CUDA(&why, cuStreamSynchronize, NULL));
    int64_t count = 0;
    for (int64_t i = 0; i < bytes / (int64_t)sizeof *words; i++)
        count += words[i] != 0;
    free(words);
    return count;
}

// The emulator's new memory is never zeros, and a GPU's may be what the last segment held.
static void a_segment_holds_nothing_of_an_earlier_one_once_it_is_ready(void **state)
{
    (void)state;
    attn_backend *backend = gpu_backend(GPU_ALL_FAMILIES, false);
    for (int round = 0; round < 2; round++) {
        attn_segment segments[2] = {{.bytes = 2 * MIB}, {.bytes = 4 * MIB}};
        for (attn_segment *s = segments; s < segments + COUNT_OF(segments); s++) {
            assert_succeeds(backend->segments->create(backend, s, &why));
            assert_false(backend->segments->is_ready(s));
        }
        assert_succeeds(backend->segments->make_ready(backend, &why));
        for (attn_segment *s = segments; s < segments + COUNT_OF(segments); s++) {
            assert_true(backend->segments->is_ready(s));
            assert_int_equal(nonzero_words(s->memory, s->bytes), 0);
            assert_succeeds(CUDA(&why, cuMemsetD32Async, cuda_address(s->memory), 1,
                                 (size_t)s->bytes / sizeof(uint32_t), NULL));
            assert_int_equal(nonzero_words(s->memory, s->bytes), s->bytes / 4);
            backend->segments->destroy(backend, s);
        }
    }
    backend->destroy(backend);
}

static attn_batch one_sequence(const problem *p)
{
    attn_batch batch;
    assert_succeeds(attn_batch_from_call(
        &batch, &p->call, (attn_offsets){(int64_t[]){0, p->q.view.shape[0]}, 2},
        (attn_offsets){(int64_t[]){0, p->k.view.shape[0]}, 2}, &why));
    return batch;
}

// The tables that stay on the GPU are found by their addresses, which say nothing of their pages.
static void resident_page_ids_follow_any_change_and_take_bounded_memory(void **state)
{
    (void)state;
    enum { PAGES = 1 << 15, TABLES = 100, PAGE = 4 };
    const emu_interface *emulator = gpu_emulator("count device memory");
    attn_backend *backend = gpu_backend(GPU_ALL_FAMILIES, false);
    problem p;
    attn_kv_shape kv = {ATTN_F32, 1, 4, 4};
    problem_create(&p, &kv, 1, 1, 2 * (int64_t)PAGE, CONTIGUOUS);
    attn_batch packed = one_sequence(&p);
    check_pages two;
    assert_succeeds(check_pages_create(&two, backend, &packed, &(check_paging){kv, PAGE}, &why));
    attn_sequence *s = two.batch.sequences;
    attn_sequence original = *s;
    backend->trim(backend, true);
    uint64_t idle_bytes = emulator->driver_counts().device_bytes;

    // The query sees only its own key, which is the last in the table's last page.
    two.batch.options.left = 0;
    attn_page *pages = calloc(PAGES + TABLES, sizeof *pages);
    for (int64_t turn = 0; turn < 3 * (int64_t)TABLES; turn++) {
        int64_t which = random_between(0, 1);
        int64_t count = turn == TABLES ? 1 : PAGES;
        s->table.pages = pages + turn / 3;
        s->table.pages[count - 1] = original.table.pages[which];
        s->keys = count * PAGE;
        s->position = s->keys - 1;
        assert_null(run_forward(backend, &two.batch).tensor);
        assert_memory_equal(p.out.view.data,
                            tensor_element(&p.v.view, (which * PAGE + PAGE - 1) * kv.v_head_dim),
                            (size_t)kv.v_head_dim * sizeof(float));
    }
    uint64_t busy_bytes = emulator->driver_counts().device_bytes - idle_bytes;
    assert_in_range(busy_bytes, CUDA_MAX_RESIDENT_BYTES, CUDA_MAX_RESIDENT_BYTES + 8 * MIB);
    backend->trim(backend, true);
    assert_int_equal(emulator->driver_counts().device_bytes, idle_bytes);

    free(pages);
    *s = original;
    check_pages_destroy(&two);
    attn_batch_free(&packed);
    problem_destroy(&p);
    backend->destroy(backend);
}

static void workspace_never_comes_out_of_the_pages_that_a_rank_has_reserved(void **state)
{
    (void)state;
    gpu_emulator("be filled to the last MiB");
    cuda_gpu gpu = {0};
    cuda_stream_group group;
    cuda_stream stream = {0};
    assert_succeeds(cuda_gpu_open(&gpu, 0, &why) &&
                    cuda_stream_group_open(&group, &gpu, false, &why) &&
                    cuda_stream_open(&stream, &group, &why) &&
                    cuda_gpu_reserve_pages(&gpu, free_bytes() - 12 * MIB, &why));
    assert_succeeds(cuda_stream_reserve(&stream, &stream.partials, 6 * MIB, "slots", &why));
    // This fits only once the smaller buffer has gone back.
    assert_succeeds(cuda_stream_reserve(&stream, &stream.partials, 9 * MIB, "slots", &why));
    assert_refused(cuda_stream_reserve(&stream, &stream.partials, 13 * MIB, "slots", &why),
                   FAULT_RESOURCE_EXHAUSTED, "cuda:0 is out of memory: slots need 15 MiB");
    assert_succeeds(cuda_stream_close(&stream, &why) && cuda_stream_group_close(&group, &why) &&
                    cuda_gpu_close(&gpu, &why));
}

static void what_no_family_in_use_takes_is_refused(void **state)
{
    (void)state;
    attn_backend *backend = gpu_backend(1U << CUDA_MMA, false);
    attn_batch batch = {.kv = {ATTN_F32, 1, 64, 64}};
    assert_refused(backend->supports(backend, &batch, &why), FAULT_UNSUPPORTED,
                   "float32 with head sizes 64 and 64 needs the general kernels");
    batch.kv = (attn_kv_shape){ATTN_BF16, 1, 256, 257};
    assert_refused(backend->supports(backend, &batch, &why), FAULT_UNSUPPORTED, "only with mma");
    batch.kv.v_head_dim = 256;
    assert_succeeds(backend->supports(backend, &batch, &why));
    batch.caller_pages.size = 16;
    batch.on_device = 1U << ATTN_V;
    assert_refused(backend->supports(backend, &batch, &why), FAULT_UNSUPPORTED,
                   "pages of k and of v");
    backend->destroy(backend);
}

// The CPU's reports are tested word for word elsewhere.
static void a_nan_in_any_device_tensor_is_explained_as_on_the_cpu(void **state)
{
    (void)state;
    attn_backend *gpu = gpu_backend_on_mirrors(gpu_backend(GPU_ALL_FAMILIES, false), MIRROR_ALL);
    attn_backend *cpu;
    assert_succeeds(cpu = cpu_backend_create("auto", 1, &why));
    for (uint64_t which = 0; which < 8; which++) {
        random_seed(which);
        training t = {.count = 2, .cu_q = {0, 3, 8}, .cu_k = {0, 4, 10}};
        problem_create(&t.p, &(attn_kv_shape){ATTN_F16, 2, 8, 8}, 4, 9, 10, SCRAMBLED);
        t.extras[BIAS] = TENSOR("bias", ATTN_F32, SCRAMBLED, 2, 4, 5, 6);
        t.extras[SINKS] = TENSOR("sinks", ATTN_F32, SCRAMBLED, 4);
        tensor_fill_normal(extra(&t, BIAS), 1);
        tensor_fill_normal(extra(&t, SINKS), 1);
        training_add_gradients(&t, SCRAMBLED);
        // Each NaN lies in the second sequence, but the last is in the padding: only dsinks has it.
        const attn_tensor *inputs[] = {t.p.call.q,       t.p.call.k,       t.p.call.v,
                                       extra(&t, BIAS),  extra(&t, SINKS), extra(&t, D_OUT),
                                       extra(&t, D_LSE), extra(&t, D_LSE)};
        int64_t element = tensor_count(inputs[which]) * (which == 7 ? 19 : 15) / 20;
        attn_store(inputs[which]->dtype, tensor_element(inputs[which], element), NAN);
        attn_nan_report expected = training_run(cpu, &t);
        assert_non_null(expected.tensor);
        attn_nan_report got = training_run(gpu, &t);
        assert_non_null(got.tensor);
        assert_string_equal(got.message, expected.message);
        training_destroy(&t);
    }
    cpu->destroy(cpu);
    gpu->destroy(gpu);
}

// `rows` queries, and one key repeated `keys` times: far more work than its deadline allows.
// Kernels that missed the signal to stop would count as a failed device instead.
// Returns how many pings they answered.
static int64_t assert_stops_in_time(int64_t rows, int64_t keys, bool masked, int64_t milliseconds)
{
    attn_backend *backend = gpu_backend(GPU_ALL_FAMILIES, false);
    problem p;
    problem_create(&p, &(attn_kv_shape){ATTN_F32, 1, 1, 1}, 1, rows, 1, CONTIGUOUS);
    attn_batch batch = one_sequence(&p);
    batch.sequences[0].keys = keys;
    char visible = 1;
    batch.sequences[0].mask.data = masked ? &visible : NULL;
    attn_cancel_token soon = {.deadline_ns = clock_after(milliseconds, NS_PER_MS)};
    attn_nan_report report;
    assert_refused(backend->forward(backend, &batch, &soon, &report, &why), FAULT_DEADLINE_EXCEEDED,
                   "deadline");
    attn_batch_free(&batch);
    problem_destroy(&p);
    int64_t answered = backend->gpus->pings_answered;
    backend->destroy(backend);
    return answered;
}

// On a GPU the pings must overtake the download of the results, which waits for the kernel.
static void a_long_kernel_answers_pings(void **state)
{
    (void)state;
    assert_true(assert_stops_in_time(1 << 17, (int64_t)1 << 32, false, 2500) > 0);
}

static void the_signal_to_stop_passes_a_grid_that_fills_the_gpu_many_times(void **state)
{
    (void)state;
    assert_stops_in_time(1 << 17, (int64_t)1 << 32, false, 200);
}

static int64_t peak_bytes(void)
{
    struct rusage usage;
    require(getrusage(RUSAGE_SELF, &usage) == 0);
    return usage.ru_maxrss * KIB;
}

static void a_mask_over_vast_keys_is_planned_in_rounds_and_stops_between_them(void **state)
{
    (void)state;
    int64_t before = peak_bytes();
    assert_stops_in_time(1, (int64_t)1 << 30, true, 200);
    assert_true(peak_bytes() - before < GIB); // a plan of all its tiles would take 6 GiB
}

static void coalesced_calls_may_view_one_bias_in_different_ways(void **state)
{
    (void)state;
    enum { SIZE = 6 };
    attn_backend *backend = gpu_backend(GPU_ALL_FAMILIES, false);
    owned_tensor bias = TENSOR("bias", ATTN_F32, CONTIGUOUS, 1, 1, SIZE, SIZE);
    tensor_fill_normal(&bias.view, 1);
    attn_tensor transposed = bias.view;
    transposed.strides[2] = 1;
    transposed.strides[3] = SIZE;
    problem calls[2];
    attn_batch parts[2];
    attn_batch joined = {0};
    for (int i = 0; i < 2; i++) {
        problem_create(&calls[i], &(attn_kv_shape){ATTN_F16, 1, 8, 8}, 1, SIZE, SIZE, SCRAMBLED);
        calls[i].call.bias = i ? &transposed : &bias.view;
        parts[i] = one_sequence(&calls[i]);
        assert_true(attn_can_coalesce(&parts[0], &parts[i]));
        assert_succeeds(attn_coalesce(&joined, &parts[i], &why));
    }
    run_forward(backend, &joined);
    for (int i = 0; i < 2; i++) {
        assert_backend_matches(backend, &parts[i]);
        attn_batch_free(&parts[i]);
        problem_destroy(&calls[i]);
    }
    free(joined.sequences);
    tensor_destroy(&bias);
    backend->destroy(backend);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_batch_of_many_chunks_is_right_and_reports_its_first_nan),
        cmocka_unit_test(steady_work_overlaps_its_copies_and_neither_allocates_nor_syncs),
        cmocka_unit_test(a_lack_of_device_memory_is_a_typed_error_and_the_next_batch_runs),
        cmocka_unit_test(slabs_come_and_go_without_a_sync_and_their_memory_returns_to_the_device),
        cmocka_unit_test(a_segment_holds_nothing_of_an_earlier_one_once_it_is_ready),
        cmocka_unit_test(resident_page_ids_follow_any_change_and_take_bounded_memory),
        cmocka_unit_test(workspace_never_comes_out_of_the_pages_that_a_rank_has_reserved),
        cmocka_unit_test(what_no_family_in_use_takes_is_refused),
        cmocka_unit_test(a_nan_in_any_device_tensor_is_explained_as_on_the_cpu),
        cmocka_unit_test(a_long_kernel_answers_pings),
        cmocka_unit_test(the_signal_to_stop_passes_a_grid_that_fills_the_gpu_many_times),
        cmocka_unit_test(a_mask_over_vast_keys_is_planned_in_rounds_and_stops_between_them),
        cmocka_unit_test(coalesced_calls_may_view_one_bias_in_different_ways),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
