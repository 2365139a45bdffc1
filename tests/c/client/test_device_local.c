// libattnd's local route on a GPU: calls with a NULL client, on the worker's stream.
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/c/support/device_client.h"

#define assert_driver(function, ...) assert_int_equal(DRIVER_FUNCTION(function)(__VA_ARGS__), 0)

// A dense batch whose sequences each have one query and KEYS equal keys. So an output is the mean
// of its sequence's values, which are all its number plus `offset`.
enum { KEYS = 64, MOST_SEQUENCES = 150 };

typedef struct {
    int64_t count;
    float *zero, *values, *out; // on the GPU
    attnd_attention attention;
    attnd_report report;
} means;

static void set_values(const means *m, float offset)
{
    float values[MOST_SEQUENCES];
    for (int i = 0; i < m->count; i++)
        values[i] = (float)i + offset;
    upload(m->values, values, m->count * (int64_t)sizeof *values);
}

static void means_create(means *m, int64_t count)
{
    m->count = count;
    m->zero = (float *)worker_alloc(sizeof(float));
    m->values = (float *)worker_alloc(count * (int64_t)sizeof(float));
    m->out = (float *)worker_alloc(count * (int64_t)sizeof(float));
    upload(m->zero, &(float){0}, sizeof(float));
    set_values(m, 1);
    m->report = (attnd_report)ATTND_REPORT_INIT;
    m->attention = ATTND_ATTENTION_INIT;
    m->attention.q = (attnd_tensor){m->zero, ATTND_FLOAT32, 4, {count, 1, 1, 1}};
    m->attention.k = (attnd_tensor){m->zero, ATTND_FLOAT32, 4, {count, KEYS, 1, 1}};
    m->attention.v = (attnd_tensor){m->values, ATTND_FLOAT32, 4, {count, KEYS, 1, 1}, {1}};
    m->attention.out = (attnd_tensor){m->out, ATTND_FLOAT32, 4, {count, 1, 1, 1}, {1, 1, 1, 1}};
    m->attention.stream = worker_stream;
    m->attention.report = &m->report;
}

static attnd_code run(const means *m)
{
    return attnd_forward(NULL, &m->attention, NULL, NULL, 0, NULL);
}

static void assert_means(const means *m, float offset)
{
    float out[MOST_SEQUENCES];
    download(out, m->out, m->count * (int64_t)sizeof *out);
    for (int i = 0; i < m->count; i++)
        require(out[i] == (float)i + offset);
}

static void means_destroy(const means *m)
{
    worker_free(m->zero);
    worker_free(m->values);
    worker_free(m->out);
}

static void begin_capture(void)
{
    assert_driver(cuStreamBeginCapture, worker_stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

static CUgraphExec end_capture(void)
{
    CUgraph graph;
    CUgraphExec executable;
    assert_driver(cuStreamEndCapture, worker_stream, &graph);
    assert_driver(cuGraphInstantiate, &executable, graph, 0);
    assert_driver(cuGraphDestroy, graph);
    return executable;
}

// ---- CUDA graphs ----

// This test comes first. Its plan is too long for one write kernel.
static void the_first_use_of_a_gpu_can_be_captured_and_replays_after_other_calls(void **state)
{
    (void)state;
    means captured;
    means other;
    means_create(&captured, MOST_SEQUENCES);
    means_create(&other, 3);
    begin_capture();
    assert_ok(attnd_use_device(NULL, 0));
    assert_ok(run(&captured));
    CUgraphExec graph = end_capture();
    for (int replay = 0; replay < 3; replay++) {
        set_values(&captured, (float)replay);
        assert_ok(run(&other));
        assert_driver(cuGraphLaunch, graph, worker_stream);
        assert_means(&captured, (float)replay);
    }
    assert_driver(cuGraphExecDestroy, graph);
    means_destroy(&captured);
    means_destroy(&other);
}

static void each_replay_drops_what_the_seed_in_device_memory_says(void **state)
{
    (void)state;
    means m;
    means_create(&m, 8);
    m.attention.dropout = 0.5F;
    float expected[2][8];
    for (uint64_t seed = 0; seed < 2; seed++) {
        m.attention.dropout_seed = seed << 40;
        assert_ok(run(&m));
        download(expected[seed], m.out, sizeof expected[seed]);
    }
    assert_memory_not_equal(expected[0], expected[1], sizeof expected[0]);

    uint64_t *on_device = (uint64_t *)worker_alloc(sizeof *on_device);
    m.attention.dropout_seed = 77;
    m.attention.device_seed = on_device;
    begin_capture();
    assert_ok(run(&m));
    CUgraphExec graph = end_capture();
    m.attention.runtime = &(attnd_runtime){sizeof(attnd_runtime), .wait = true};
    for (uint64_t turn = 0; turn < 4; turn++) {
        float got[8];
        upload(on_device, &(uint64_t){turn % 2 << 40}, sizeof *on_device);
        if (turn < 2)
            assert_driver(cuGraphLaunch, graph, worker_stream);
        else
            assert_ok(run(&m));
        download(got, m.out, sizeof got);
        assert_memory_equal(got, expected[turn % 2], sizeof got);
    }
    m.attention.device_seed = &m.attention.dropout_seed;
    assert_fails(run(&m), ATTND_INVALID_ARGUMENT, "it must be on a GPU");
    assert_driver(cuGraphExecDestroy, graph);
    worker_free(on_device);
    means_destroy(&m);
}

static void a_call_that_must_wait_is_refused_and_the_capture_goes_on(void **state)
{
    (void)state;
    means m;
    means_create(&m, 2);
    begin_capture();
    m.attention.runtime = &(attnd_runtime){sizeof(attnd_runtime), .wait = true};
    assert_fails(run(&m), ATTND_UNSUPPORTED, "cannot capture a call that waits");
    m.attention.runtime = NULL;
    m.attention.q.data = &(float){0};
    assert_fails(run(&m), ATTND_UNSUPPORTED, "cannot capture a call that has tensors on the host");
    m.attention.q.data = m.zero;
    assert_ok(run(&m));
    CUgraphExec graph = end_capture();
    assert_driver(cuGraphLaunch, graph, worker_stream);
    assert_means(&m, 1);
    assert_driver(cuGraphExecDestroy, graph);
    means_destroy(&m);
}

// Page 0 holds the values 1 and 2, and page 1 holds 3 and 4.
static void a_captured_call_reads_its_lengths_at_each_replay_and_refuses_bad_ones_late(void **state)
{
    (void)state;
    means m;
    means_create(&m, 4);
    int32_t *numbers = (int32_t *)worker_alloc(3 * sizeof *numbers);
    m.attention.q.shape[0] = m.attention.out.shape[0] = 1;
    m.attention.k = (attnd_tensor){m.zero, ATTND_FLOAT32, 4, {2, 2, 1, 1}};
    m.attention.v = (attnd_tensor){m.values, ATTND_FLOAT32, 4, {2, 2, 1, 1}, {2, 1}};
    attnd_device_pages pages = {sizeof pages, numbers + 1, NULL, numbers, 2, INT64_MAX};
    begin_capture();
    assert_ok(attnd_forward_device_pages(&m.attention, &pages, NULL, NULL));
    CUgraphExec graph = end_capture();
    static const struct {
        int32_t end_and_table[3];
        float mean;
    } replays[] = {{{3, 0, 1}, 2}, {{5, 0, 1}, NAN}, {{2, 1, -1}, 3.5F}, {{0, 9, 9}, 0}};
    for (int i = 0; i < COUNT_OF(replays); i++) {
        float out;
        upload(numbers, replays[i].end_and_table, sizeof replays->end_and_table);
        assert_driver(cuGraphLaunch, graph, worker_stream);
        download(&out, m.out, sizeof out);
        if (isnan(replays[i].mean))
            assert_fails(attnd_synchronize(NULL), ATTND_INVALID_ARGUMENT, "has 5 for sequence 0");
        assert_true(isnan(replays[i].mean) ? isnan(out) : out == replays[i].mean);
        assert_ok(attnd_synchronize(NULL));
    }

    assert_driver(cuGraphExecDestroy, graph);
    worker_free(numbers);
    means_destroy(&m);
}

// Two queries, and four keys whose values are 1 to 4.
static void pack(means *m)
{
    means_create(m, 4);
    m->attention.q = (attnd_tensor){m->zero, ATTND_FLOAT32, 3, {2, 1, 1}};
    m->attention.k = (attnd_tensor){m->zero, ATTND_FLOAT32, 3, {4, 1, 1}};
    m->attention.v = attnd_packed(m->values, ATTND_FLOAT32, 4, 1, 1);
    m->attention.out = attnd_packed(m->out, ATTND_FLOAT32, 2, 1, 1);
}

static void a_captured_call_reads_its_offsets_at_each_replay_and_refuses_bad_ones_late(void **state)
{
    (void)state;
    means m;
    pack(&m);
    int64_t *numbers = (int64_t *)worker_alloc(6 * sizeof *numbers);
    attnd_device_offsets offsets = {sizeof offsets, numbers, numbers + 3, 3, true};
    begin_capture();
    assert_ok(attnd_forward_device_offsets(&m.attention, &offsets, NULL));
    CUgraphExec graph = end_capture();
    static const struct {
        int64_t cu_q_and_cu_k[6];
        float means[2];
    } replays[] = {{{0, 1, 2, 0, 1, 4}, {1, 3}},
                   {{0, 1, 2, 0, 1, 5}, {NAN, NAN}},
                   {{0, 0, 1, 1, 2, 4}, {3.5F, 0}}};
    for (int i = 0; i < COUNT_OF(replays); i++) {
        float out[2];
        upload(numbers, replays[i].cu_q_and_cu_k, sizeof replays->cu_q_and_cu_k);
        assert_driver(cuGraphLaunch, graph, worker_stream);
        download(out, m.out, sizeof out);
        if (isnan(replays[i].means[0]))
            assert_fails(attnd_synchronize(NULL), ATTND_INVALID_ARGUMENT,
                         "cu_seqlens_k[2] is 5, but k has only 4 rows");
        for (int row = 0; row < 2; row++)
            assert_true(isnan(replays[i].means[row]) ? isnan(out[row])
                                                     : out[row] == replays[i].means[row]);
        assert_ok(attnd_synchronize(NULL));
    }

    assert_driver(cuGraphExecDestroy, graph);
    worker_free(numbers);
    means_destroy(&m);
}

static void what_the_host_can_see_of_device_offsets_is_refused_at_once(void **state)
{
    (void)state;
    means m;
    pack(&m);
    const size_t size = sizeof(attnd_device_offsets);
    const struct {
        attnd_device_offsets offsets;
        const char *words;
    } calls[] = {{{0, m.zero, m.zero, 1}, "attnd_device_offsets.size"},
                 {{size, m.zero, m.zero, 0}, "count is 0"},
                 {{size, m.zero, m.zero, 1 << 21}, "the batch has 2097151 sequences"},
                 {{size, NULL, m.zero, 1}, "cu_seqlens_q is NULL"},
                 {{size, m.zero, NULL, 1}, "cu_seqlens_k is NULL"},
                 {{size, m.zero, &size, 1}, "it must be on a GPU"},
                 {{size, m.values + 1, m.values, 1, true}, "aligned to 8 bytes"}};
    for (int i = 0; i < COUNT_OF(calls); i++)
        assert_fails(attnd_forward_device_offsets(&m.attention, &calls[i].offsets, NULL),
                     ATTND_INVALID_ARGUMENT, calls[i].words);
    attnd_device_offsets offsets = {size, m.zero, m.zero, 1};
    assert_fails(attnd_forward_device_offsets(&m.attention, &offsets,
                                              &(attnd_device_pages)ATTND_DEVICE_PAGES_INIT),
                 ATTND_INVALID_ARGUMENT, "cu_seqlens_k is given");
    assert_fails(attnd_backward_device_offsets(&m.attention, NULL, &offsets),
                 ATTND_INVALID_ARGUMENT, "gradients is NULL");
    means_destroy(&m);
}

static void what_the_host_can_see_of_device_pages_is_refused_at_once(void **state)
{
    (void)state;
    means m;
    means_create(&m, 2);
    const int32_t *zero = (const int32_t *)m.zero;
    attnd_device_pages pages = {sizeof pages, zero, NULL, zero, 2, INT64_MAX};
    const attnd_tensor *q = &m.attention.q;
    assert_fails(attnd_forward_device_pages(&m.attention, &pages, q, NULL), ATTND_INVALID_ARGUMENT,
                 "come together");
    assert_fails(attnd_forward_device_pages(&m.attention, &pages, q, q), ATTND_INVALID_ARGUMENT,
                 "the elements of k overlap");
    assert_fails(attnd_forward_device_pages(&m.attention, &pages,
                                            &(attnd_tensor){m.zero, ATTND_FLOAT32, 4, {3, 1, 1, 1}},
                                            q),
                 ATTND_INVALID_ARGUMENT, "new_k has");
    pages.ends = &(int32_t){0};
    assert_fails(attnd_forward_device_pages(&m.attention, &pages, NULL, NULL),
                 ATTND_INVALID_ARGUMENT, "it must be on a GPU");
    pages.table = NULL;
    assert_fails(attnd_forward_device_pages(&m.attention, &pages, NULL, NULL),
                 ATTND_INVALID_ARGUMENT, "width is 2, but there is no table");
    means_destroy(&m);
}

// ---- Streams and threads ----

static void tensors_of_any_layout_on_either_side_match_the_reference(void **state)
{
    (void)state;
    for (int i = 0; i < 40; i++) {
        problem p;
        twins all = {0};
        random_problem(&p);
        attnd_attention attention = attention_at(&all, &p, PLAIN);
        if (i % 4 == 0)
            attention.k = public_view(&p.k.view);
        assert_ok(forward(NULL, &attention, NULL));
        bring_back(&all);
        check_and_destroy(&p);
    }
}

static void the_host_runs_far_ahead_without_a_wait_and_keeps_nothing(void **state)
{
    (void)state;
    const emu_interface *emulator = worker_emulator("count waits");
    means calls[40];
    for (int i = 0; i < COUNT_OF(calls); i++)
        means_create(&calls[i], 1 + i % 13);
    emulator->start_counting();
    uint64_t objects = emulator->driver_counts().live_objects;
    for (int i = 0; i < COUNT_OF(calls); i++)
        assert_ok(run(&calls[i]));
    emu_driver_counts counts = emulator->driver_counts();
    assert_int_equal(counts.host_waits, 0);
    assert_int_equal(counts.pageable_copies, 0);
    assert_int_equal(counts.live_objects, objects);
    assert_int_equal(emulator->kernel_counts("").launches, 0);
    for (int i = 0; i < COUNT_OF(calls); i++) {
        assert_means(&calls[i], 1);
        means_destroy(&calls[i]);
    }
    // Write, attend, and the search, which finds no flag.
    assert_int_equal(emulator->kernel_counts("").launches, 3 * COUNT_OF(calls));
}

static void *run_many_times(void *m)
{
    for (int i = 0; i < 10; i++)
        assert_ok(run(m));
    require(cuda_driver.cuCtxPopCurrent(&(CUcontext){0}) == CUDA_ERROR_INVALID_CONTEXT);
    return NULL;
}

static void threads_without_a_context_call_at_once_even_beside_a_capture(void **state)
{
    (void)state;
    means calls[4];
    pthread_t threads[COUNT_OF(calls)];
    for (int i = 0; i < COUNT_OF(calls); i++) {
        means_create(&calls[i], 5 + i);
        assert_cuda(cuStreamCreate, (CUstream *)&calls[i].attention.stream, CU_STREAM_NON_BLOCKING);
    }
    calls[0].attention.runtime = calls[1].attention.runtime =
        &(attnd_runtime){sizeof(attnd_runtime), .wait = true};
    assert_cuda(cuStreamSynchronize, worker_stream);
    begin_capture();
    for (int i = 0; i < COUNT_OF(calls); i++)
        require(pthread_create(&threads[i], NULL, run_many_times, &calls[i]) == 0);
    for (int i = 0; i < COUNT_OF(calls); i++)
        pthread_join(threads[i], NULL);
    assert_driver(cuGraphExecDestroy, end_capture());
    assert_ok(attnd_synchronize(NULL));
    for (int i = 0; i < COUNT_OF(calls); i++) {
        assert_means(&calls[i], 1);
        assert_cuda(cuStreamDestroy, calls[i].attention.stream);
        means_destroy(&calls[i]);
    }
}

static void a_forked_child_is_refused_the_gpu_and_keeps_the_cpu(void **state)
{
    (void)state;
    pid_t child = fork();
    if (child == 0) {
        float numbers[] = {0, 3, 0};
        attnd_attention attention = mean_of(column(&numbers[1], 1, 1), &numbers[0], &numbers[2]);
        _exit(attnd_use_device(NULL, 0) != ATTND_UNSUPPORTED || attnd_synchronize(NULL) ||
              forward(NULL, &attention, NULL) || numbers[2] != 3);
    }
    int status = -1;
    waitpid(child, &status, 0);
    assert_int_equal(status, 0);
    assert_fails(attnd_use_device(NULL, 1000), ATTND_INVALID_ARGUMENT, "there is no cuda:1000");
}

// ---- The caller's allocator ----

static int allocations_left, blocks_held, misalignment;

static void *lend(size_t bytes, int device, void *stream)
{
    require(device == 0 && stream == worker_stream);
    if (allocations_left-- == 0)
        return NULL;
    blocks_held++;
    return worker_alloc((int64_t)bytes) + misalignment;
}

static void take_back(void *memory, int device, void *stream)
{
    require(device == 0 && stream == worker_stream);
    blocks_held--;
    worker_free((char *)memory - misalignment);
}

static void workspace_is_the_callers_and_goes_back_whichever_allocation_fails(void **state)
{
    (void)state;
    means m;
    means_create(&m, 2);
    m.attention.k.shape[1] = m.attention.v.shape[1] = 2048; // for split-KV's workspace
    attnd_runtime runtime = {sizeof runtime, .allocate = lend};
    m.attention.runtime = &runtime;
    assert_fails(run(&m), ATTND_INVALID_ARGUMENT, "allocate and release come together");
    runtime.release = take_back;
    for (int allowed = 0; allowed < 3; allowed++) {
        allocations_left = allowed;
        assert_fails(run(&m), ATTND_RESOURCE_EXHAUSTED, "cuda:0 is out of memory");
        assert_int_equal(blocks_held, 0);
    }
    allocations_left = 4;
    misalignment = 16;
    assert_fails(run(&m), ATTND_INVALID_ARGUMENT, "aligned to 256 bytes");
    misalignment = 0;
    assert_ok(run(&m));
    assert_int_equal(blocks_held, 0);
    assert_means(&m, 1);
    means_destroy(&m);
}

// ---- Outputs that overlap inputs ----

// Several tiles, so that the last reads what the first would overwrite.
static void an_output_may_take_the_place_of_an_input(void **state)
{
    (void)state;
    enum { BATCH = 2, TOKENS = 200, PITCH = 2, FLOATS = BATCH * TOKENS * PITCH };
    enum { ENQUEUED, CAPTURED, WAITING, Q_ON_THE_HOST, WAYS };
    float *zero = (float *)worker_alloc(sizeof(float));
    float *memory = (float *)worker_alloc(FLOATS * sizeof(float));
    upload(zero, &(float){0}, sizeof(float));
    for (int way = 0; way < WAYS; way++) {
        float values[FLOATS];
        for (int i = 0; i < FLOATS; i++)
            values[i] = (float)i;
        upload(memory, values, sizeof values);
        attnd_attention attention = ATTND_ATTENTION_INIT;
        attention.q = attention.k = (attnd_tensor){zero, ATTND_FLOAT32, 4, {BATCH, TOKENS, 1, 1}};
        attention.v = attention.out = (attnd_tensor){
            memory, ATTND_FLOAT32, 4, {BATCH, TOKENS, 1, 1}, {(int64_t)TOKENS * PITCH, PITCH}};
        attention.q.data = way == Q_ON_THE_HOST ? &(float){0} : zero;
        attention.causal = true;
        attention.stream = worker_stream;
        attention.runtime = &(attnd_runtime){sizeof(attnd_runtime), .wait = way == WAITING};
        if (way == CAPTURED)
            begin_capture();
        assert_ok(attnd_forward(NULL, &attention, NULL, NULL, 0, NULL));
        if (way == CAPTURED) {
            CUgraphExec graph = end_capture();
            assert_driver(cuGraphLaunch, graph, worker_stream);
            assert_driver(cuGraphExecDestroy, graph);
        }
        if (way >= WAITING)
            assert_driver(cuStreamQuery, worker_stream);
        download(values, memory, sizeof values);
        for (int i = 0; i < FLOATS; i++) {
            int first = i - i % (TOKENS * PITCH); // of its sequence
            require(fabsf(values[i] - (i % PITCH ? (float)i : (float)(first + i) / 2)) < 1e-3F);
        }
    }
    worker_free(zero);
    worker_free(memory);
}

// ---- NaN reports ----

static void spoil_sequence(const means *m, int sequence)
{
    upload(m->values + sequence, &(float){NAN}, sizeof(float));
}

static void a_nan_is_reported_once_and_late_when_its_tensors_are_gone(void **state)
{
    (void)state;
    means clean;
    means_create(&clean, 1);
    for (int by_a_call = 0; by_a_call < 2; by_a_call++) {
        means m;
        means_create(&m, 5);
        spoil_sequence(&m, 3);
        assert_ok(run(&m));
        means_destroy(&m);
        assert_ok(attnd_synchronize(NULL));
        assert_ok(by_a_call ? run(&clean) : attnd_synchronize(&clean.report));
        assert_true(clean.report.found);
        assert_string_equal(clean.report.tensor, "out");
        assert_true(clean.report.late);
        assert_string_equal(clean.report.culprit, "v");
        assert_int_equal(clean.report.sequence, 3);
        assert_int_equal(clean.report.row, 0);
        assert_ok(attnd_synchronize(&clean.report));
        assert_false(clean.report.found);
    }
    means_destroy(&clean);
}

static void a_call_without_a_report_launches_no_search(void **state)
{
    (void)state;
    const emu_interface *emulator = worker_emulator("count launches");
    means m;
    means_create(&m, 5);
    spoil_sequence(&m, 3);
    m.attention.report = NULL;
    emulator->start_counting();
    assert_ok(run(&m));
    assert_ok(attnd_synchronize(&m.report));
    assert_false(m.report.found);
    assert_int_equal(emulator->kernel_counts("").launches, 2); // write, attend
    means_destroy(&m);
}

static void a_call_that_waits_explains_its_own_nan(void **state)
{
    (void)state;
    means m;
    means_create(&m, 5);
    spoil_sequence(&m, 3);
    m.attention.runtime = &(attnd_runtime){sizeof(attnd_runtime), .wait = true};
    assert_ok(run(&m));
    assert_string_equal(m.report.message,
                        "out is not finite at sequence 3, head 0, row 0: the input "
                        "v was already NaN at sequence 3, head 0, row 0");
    assert_ok(attnd_synchronize(&m.report));
    assert_false(m.report.found);
    means_destroy(&m);
}

// ---- Decode plans ----

static attnd_id open_cache(const char *name, attnd_mapping mapping)
{
    attnd_cache_config config = ATTND_CACHE_CONFIG_INIT;
    config.name = name;
    config.layers = &(attnd_layer){1, 1, 1};
    config.layer_count = 1;
    config.mapping = mapping;
    attnd_id cache;
    assert_ok(attnd_cache_open(client, &config, &cache, NULL));
    return cache;
}

static attnd_id begin_step(attnd_id cache, const attnd_id sequences[2], int64_t tokens)
{
    attnd_id step;
    assert_ok(
        attnd_step_begin(client, cache, sequences, (int64_t[]){1, tokens}, 2, NULL, &step, NULL));
    return step;
}

static void assert_misuses_fail(attnd_decode_plan *plan, attnd_id cache,
                                const attnd_id sequences[2])
{
    attnd_decode_plan *foreign;
    assert_ok(attnd_decode_plan_create(client, open_cache("other", ATTND_MAPPED), 2, 16, &foreign));
    attnd_attention attention = ATTND_ATTENTION_INIT;
    assert_fails(attnd_decode_plan_layer(NULL, 0, &attention), ATTND_INVALID_ARGUMENT, "NULL");
    attnd_id step = begin_step(cache, sequences, 2);
    assert_fails(attnd_decode_plan_bind(client, NULL, step, worker_stream), ATTND_INVALID_ARGUMENT,
                 "plan is NULL");
    assert_fails(attnd_decode_plan_bind(client, foreign, step, worker_stream),
                 ATTND_INVALID_ARGUMENT, "another client, cache or GPU");
    assert_fails(attnd_decode_plan_bind(client, plan, step, worker_stream), ATTND_INVALID_ARGUMENT,
                 "counts[1] is 2");
    assert_ok(attnd_step_abort(client, step, NULL));
    assert_fails(attnd_decode_plan_bind(client, plan, step, worker_stream), ATTND_UNSUPPORTED,
                 "not open in this process");
    attnd_decode_plan_free(foreign);
}

static struct {
    attnd_client *client;
    attnd_id step;
    pthread_t thread;
    attnd_code code;
} committer;

static void *commit_step(void *unused)
{
    committer.code = attnd_step_commit(committer.client, committer.step, NULL);
    return unused;
}

// Gives a commit on another thread the time to overtake the layer.
static void *lend_and_commit(size_t bytes, int device, void *stream)
{
    if (!committer.client) {
        committer.client = client;
        require(pthread_create(&committer.thread, NULL, commit_step, NULL) == 0);
        usleep(200 * 1000);
    }
    return lend(bytes, device, stream);
}

static void assert_commit_waits_for_an_eager_layer(attnd_decode_plan *plan, attnd_id cache,
                                                   const means *m)
{
    attnd_id sequences[2];
    for (int i = 0; i < 2; i++)
        assert_ok(attnd_sequence_open(client, cache, NULL, &sequences[i], &(int64_t){0}, NULL));
    attnd_runtime runtime = {sizeof runtime, .allocate = lend_and_commit, .release = take_back};
    attnd_attention attention = m->attention;
    attention.runtime = &runtime;
    allocations_left = -1;
    committer.step = begin_step(cache, sequences, 1);
    assert_ok(attnd_decode_plan_bind(client, plan, committer.step, worker_stream));
    assert_ok(attnd_decode_plan_layer(plan, 0, &attention));
    require(pthread_join(committer.thread, NULL) == 0);
    assert_int_equal(committer.code, ATTND_OK);
    assert_means(m, 1);
}

static void a_decode_plan_replays_its_own_caches_steps_and_refuses_others(void **state)
{
    gpu_daemon = daemon_start("cuda:0", NULL);
    connect_client(state);
    attnd_id cache = open_cache("mapped", ATTND_MAPPED);
    assert_int_equal(attnd_cache_device(client, cache), 0);
    assert_int_equal(attnd_cache_device(client, open_cache("plain", ATTND_UNMAPPED)), -1);
    attnd_decode_plan *plan;
    assert_ok(attnd_decode_plan_create(client, cache, 2, 16, &plan));
    attnd_id sequences[2];
    for (int i = 0; i < 2; i++)
        assert_ok(attnd_sequence_open(client, cache, NULL, &sequences[i], &(int64_t){0}, NULL));

    means m;
    means_create(&m, 2);
    m.attention.q = m.attention.k = (attnd_tensor){m.zero, ATTND_FLOAT32, 3, {2, 1, 1}};
    m.attention.v = (attnd_tensor){m.values, ATTND_FLOAT32, 3, {2, 1, 1}, {1, 1, 1}};
    m.attention.out = (attnd_tensor){m.out, ATTND_FLOAT32, 3, {2, 1, 1}, {1, 1, 1}};
    assert_fails(attnd_decode_plan_layer(plan, 1, &m.attention), ATTND_INVALID_ARGUMENT, "layer");
    begin_capture();
    assert_ok(attnd_decode_plan_layer(plan, 0, &m.attention));
    CUgraphExec graph = end_capture();

    assert_misuses_fail(plan, cache, sequences);
    assert_commit_waits_for_an_eager_layer(plan, cache, &m);
    for (int turn = 0; turn < 2; turn++) {
        set_values(&m, 2 * (float)turn);
        attnd_id step = begin_step(cache, sequences, 1);
        assert_ok(attnd_decode_plan_bind(client, plan, step, worker_stream));
        assert_fails(attnd_decode_plan_bind(client, plan, step, worker_stream),
                     ATTND_INVALID_ARGUMENT, "has a plan already");
        attnd_decode_plan_free(turn == 1 ? plan : NULL); // the step goes on
        assert_driver(cuGraphLaunch, graph, worker_stream);
        assert_ok(attnd_step_commit(client, step, NULL));
        assert_means(&m, (float)turn);
    }
    assert_driver(cuGraphLaunch, graph, worker_stream);
    assert_fails(attnd_synchronize(NULL), ATTND_INVALID_ARGUMENT, "outside a step");

    assert_driver(cuGraphExecDestroy, graph);
    means_destroy(&m);
    close_client(state);
    daemon_stop(&gpu_daemon);
}

int main(void)
{
    worker_start();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_first_use_of_a_gpu_can_be_captured_and_replays_after_other_calls),
        cmocka_unit_test(each_replay_drops_what_the_seed_in_device_memory_says),
        cmocka_unit_test(a_call_that_must_wait_is_refused_and_the_capture_goes_on),
        cmocka_unit_test(
            a_captured_call_reads_its_lengths_at_each_replay_and_refuses_bad_ones_late),
        cmocka_unit_test(
            a_captured_call_reads_its_offsets_at_each_replay_and_refuses_bad_ones_late),
        cmocka_unit_test(what_the_host_can_see_of_device_offsets_is_refused_at_once),
        cmocka_unit_test(what_the_host_can_see_of_device_pages_is_refused_at_once),
        cmocka_unit_test(tensors_of_any_layout_on_either_side_match_the_reference),
        cmocka_unit_test(the_host_runs_far_ahead_without_a_wait_and_keeps_nothing),
        cmocka_unit_test(threads_without_a_context_call_at_once_even_beside_a_capture),
        cmocka_unit_test(a_forked_child_is_refused_the_gpu_and_keeps_the_cpu),
        cmocka_unit_test(workspace_is_the_callers_and_goes_back_whichever_allocation_fails),
        cmocka_unit_test(an_output_may_take_the_place_of_an_input),
        cmocka_unit_test(a_nan_is_reported_once_and_late_when_its_tensors_are_gone),
        cmocka_unit_test(a_call_without_a_report_launches_no_search),
        cmocka_unit_test(a_call_that_waits_explains_its_own_nan),
        cmocka_unit_test(a_decode_plan_replays_its_own_caches_steps_and_refuses_others),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
