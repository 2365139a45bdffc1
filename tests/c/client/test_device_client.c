// libattnd with tensors in GPU memory, against a real daemon on the same GPU.
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/c/support/device_client.h"

// ---- Tensors ----

static void shared_tensors_are_used_where_they_lie(void **state)
{
    (void)state;
    assert_string_equal(attnd_transport(client), "device-memory");
    solve_random_problems(8, SHARED);
    assert_int_equal(status_of(client, "region_bytes"), REGION_BYTES);
}

static void plain_tensors_of_any_layout_never_touch_the_host(void **state)
{
    (void)state;
    solve_random_problems(12, PLAIN);
    assert_int_equal(status_of(client, "region_bytes"), REGION_BYTES);
}

static void pipelined_calls_mix_all_kinds_of_memory(void **state)
{
    (void)state;
    enum { CALLS = 16 };
    static problem problems[CALLS];
    static twins all[CALLS];
    attnd_call *calls[CALLS];
    for (int i = 0; i < CALLS; i++) {
        random_problem(&problems[i]);
        attnd_attention attention = attention_at(&all[i], &problems[i], ANYWHERE);
        assert_ok(forward(client, &attention, &calls[i]));
    }
    for (int i = CALLS - 1; i >= 0; i--) {
        assert_ok(attnd_wait(calls[i], -1));
        attnd_call_free(calls[i]);
        bring_back(&all[i]);
        check_and_destroy(&problems[i]);
    }
}

static void slices_of_one_buffer_share_a_copy(void **state)
{
    (void)state;
    // Each slice spans over half of a region, so that two copies would need a larger one.
    enum { ROWS = 20, STRIDE = 128 * 1024 };
    float *fused = (float *)worker_alloc(sizeof(float) * ROWS * STRIDE);
    for (int64_t row = 0; row < ROWS; row++)
        upload(fused + row * STRIDE, (float[]){(float)row, 7, 0}, 3 * sizeof(float));
    attnd_attention attention = mean_of(column(fused, ROWS, STRIDE), fused + 2, fused + 3);
    attention.k = column(fused + 1, ROWS, STRIDE);
    assert_ok(forward(client, &attention, NULL));

    float out;
    download(&out, fused + 3, sizeof out);
    assert_true(fabsf(out - 9.5F) < 1e-5);
    assert_int_equal(status_of(client, "region_bytes"), REGION_BYTES);
    worker_free(fused);
}

static void small_inputs_that_are_copied_together_must_lie_in_their_allocations(void **state)
{
    (void)state;
    enum { ROWS = 1028 }; // a little over one thread block's share
    float values[ROWS];
    float *tensors[2];
    for (int i = 0; i < 2; i++) {
        for (int row = 0; row < ROWS; row++)
            values[row] = (float)(i * row);
        tensors[i] = (float *)worker_alloc(sizeof values);
        upload(tensors[i], values, sizeof values);
    }
    float out = NAN;
    attnd_attention attention = mean_of(column(tensors[1], ROWS, 1), &(float){1}, &out);
    attention.k = column(tensors[0], ROWS, 1);
    attnd_attention too_long = attention;
    too_long.k.shape[0] = too_long.v.shape[0] = 64 * (int64_t)ROWS;
    if (emu_find()) // a GPU's allocation may be larger than was asked for
        assert_fails(forward(client, &too_long, NULL), ATTND_INVALID_ARGUMENT,
                     "outside its allocation");
    assert_ok(forward(client, &attention, NULL));
    assert_true(fabsf(out - (ROWS - 1) / 2.0F) < 1e-3);
    worker_free(tensors[0]);
    worker_free(tensors[1]);
}

static void huge_gaps_are_not_copied(void **state)
{
    (void)state;
    enum { STRIDE = 5 << 20 };
    float *sparse = (float *)worker_alloc(sizeof(float) * (2 * STRIDE + 1));
    for (int64_t row = 0; row < 3; row++)
        upload(sparse + row * STRIDE, &(float){(float)(row * row * 3)}, sizeof(float));
    attnd_tensor backwards = column(sparse + 2 * (int64_t)STRIDE, 3, -STRIDE);
    assert_true(fabsf(mean(backwards) - 5) < 1e-5);
    assert_int_equal(status_of(client, "region_bytes"), REGION_BYTES + 64 * MIB);
    worker_free(sparse);
}

static void offsets_and_strides_pass_2_to_the_32(void **state)
{
    (void)state;
    int64_t far = GIB + 5; // floats
    float *vast = (float *)shared_alloc((far + 3) * (int64_t)sizeof(float));
    upload(vast, &(float){10}, sizeof(float));
    upload(vast + far, (float[]){20, 0, NAN}, 3 * sizeof(float));
    attnd_attention attention = mean_of(column(vast, 2, far), vast + far + 1, vast + far + 2);
    assert_ok(forward(client, &attention, NULL));

    float out;
    download(&out, vast + far + 2, sizeof out);
    assert_true(out == 15);
    attnd_free(vast);
}

// ---- The other requests ----

static void backward_gives_the_bits_that_it_gives_for_host_tensors(void **state)
{
    (void)state;
    problem p;
    problem_create(&p, &(attn_kv_shape){ATTN_BF16, 2, 32, 32}, 4, 19, 45, CONTIGUOUS);
    owned_tensor saved = TENSOR("saved", ATTN_F32, CONTIGUOUS, 19, 4, 32 + ATTND_SAVED_EXTRA);
    owned_tensor dout = TENSOR("dout", ATTN_BF16, CONTIGUOUS, 19, 4, 32);
    tensor_fill_normal(&dout.view, 1);
    owned_tensor results[PLAIN + 1][3];

    for (place where = HOST; where <= PLAIN; where++) {
        owned_tensor *d = results[where];
        d[0] = TENSOR("dq", ATTN_BF16, CONTIGUOUS, 19, 4, 32);
        d[1] = TENSOR("dk", ATTN_BF16, CONTIGUOUS, 45, 2, 32);
        d[2] = TENSOR("dv", ATTN_BF16, CONTIGUOUS, 45, 2, 32);
        tensor_fill(&saved.view, NAN);
        twins all = {0};
        attnd_attention attention = attention_at(&all, &p, where);
        attention.saved = twin_of(&all, &saved, where);
        attnd_gradients gradients = ATTND_GRADIENTS_INIT;
        gradients.dout = twin_of(&all, &dout, where);
        gradients.dq = twin_of(&all, &d[0], where);
        gradients.dk = twin_of(&all, &d[1], where);
        gradients.dv = twin_of(&all, &d[2], where);
        assert_ok(forward(client, &attention, NULL));
        assert_ok(attnd_backward(client, &attention, &gradients, (int64_t[]){0, 19},
                                 (int64_t[]){0, 45}, 2, NULL));
        bring_back(&all);
        for (int i = 0; i < 3; i++) {
            assert_true(isfinite(tensor_get(&d[i].view, 0)));
            assert_true(tensors_have_same_bits(&d[i].view, &results[HOST][i].view));
        }
    }
    for (place where = HOST; where <= PLAIN; where++)
        for (int i = 0; i < 3; i++)
            tensor_destroy(&results[where][i]);
    tensor_destroy(&dout);
    tensor_destroy(&saved);
    check_and_destroy(&p);
}

static void steps_append_and_attend_from_device_memory(void **state)
{
    (void)state;
    attnd_cache_config config = ATTND_CACHE_CONFIG_INIT;
    config.name = "steps";
    config.layers = &(attnd_layer){.kv_heads = 2, .head_dim = 64, .v_head_dim = 64};
    config.layer_count = 1;
    config.dtype = ATTND_FLOAT16;
    attnd_id cache;
    attnd_id sequence;
    assert_ok(attnd_cache_open(client, &config, &cache, NULL));
    assert_ok(attnd_sequence_open(client, cache, NULL, &sequence, NULL, NULL));

    // A prefill and two decode steps, which together are one causal problem.
    problem p;
    problem_create(&p, &(attn_kv_shape){ATTN_F16, 2, 64, 64}, 4, 22, 22, CONTIGUOUS);
    p.call.causal = true;
    for (int64_t done = 0, count = 20; done < 22; done += count, count = 1) {
        twins all = {0};
        attnd_attention attention = attention_at(&all, &p, done == 20 ? SHARED : PLAIN);
        attnd_tensor *tensors[] = {&attention.q, &attention.k, &attention.v, &attention.out,
                                   &attention.lse};
        for (int i = 0; i < COUNT_OF(tensors); i++) {
            int64_t size = tensors[i]->dtype == ATTND_FLOAT32 ? 4 : 2;
            tensors[i]->data = (char *)tensors[i]->data + done * tensors[i]->strides[0] * size;
            tensors[i]->shape[0] = count;
        }
        attnd_id step;
        assert_ok(attnd_step_begin(client, cache, &sequence, &count, 1, NULL, &step, NULL));
        assert_ok(attnd_step_layer(client, step, 0, &attention, NULL));
        assert_ok(attnd_step_commit(client, step, NULL));
        bring_back(&all);
    }
    check_and_destroy(&p);
}

static void a_sequence_is_read_into_tensors_of_any_layout_and_place(void **state)
{
    (void)state;
    enum { TOKENS = 21, HEADS = 2, DIM = 8 };
    attnd_cache_config config = ATTND_CACHE_CONFIG_INIT;
    config.name = "read";
    config.dtype = ATTND_FLOAT32;
    config.layers = &(attnd_layer){HEADS, DIM, DIM};
    config.layer_count = 1;
    attnd_id cache;
    attnd_id sequence;
    attnd_id step;
    assert_ok(attnd_cache_open(client, &config, &cache, NULL));
    assert_ok(attnd_sequence_open(client, cache, NULL, &sequence, &(int64_t){0}, NULL));
    owned_tensor stored[2];
    for (int i = 0; i < 2; i++) {
        stored[i] = TENSOR("stored", ATTN_F32, CONTIGUOUS, TOKENS, HEADS, DIM);
        tensor_fill_normal(&stored[i].view, 1);
    }
    attnd_attention append = ATTND_ATTENTION_INIT;
    append.k = public_view(&stored[0].view);
    append.v = public_view(&stored[1].view);
    assert_ok(attnd_step_begin(client, cache, &sequence, &(int64_t){TOKENS}, 1, NULL, &step, NULL));
    assert_ok(attnd_step_layer(client, step, 0, &append, NULL));
    assert_ok(attnd_step_commit(client, step, NULL));

    for (int turn = 0; turn < 18; turn++) {
        owned_tensor read[2];
        attnd_tensor views[2];
        twins all = {0};
        for (int i = 0; i < 2; i++) {
            read[i] =
                TENSOR("read", ATTN_F32, turn < 9 ? CONTIGUOUS : SCRAMBLED, TOKENS, HEADS, DIM);
            views[i] = twin_of(&all, &read[i], (place)((i ? turn / 3 : turn) % 3));
        }
        assert_ok(attnd_sequence_read(client, sequence, 0, 0, TOKENS, &views[0], &views[1],
                                      worker_stream, NULL));
        bring_back(&all);
        for (int i = 0; i < 2; i++) {
            assert_true(tensors_have_same_bits(&read[i].view, &stored[i].view));
            tensor_destroy(&read[i]);
        }
    }
    tensor_destroy(&stored[0]);
    tensor_destroy(&stored[1]);
    assert_ok(attnd_sequence_close(client, sequence, NULL));
    assert_ok(attnd_cache_drop(client, cache, NULL));
}

static void a_nan_in_device_memory_is_found(void **state)
{
    (void)state;
    problem p;
    problem_create(&p, &(attn_kv_shape){ATTN_F32, 1, 8, 8}, 2, 5, 9, CONTIGUOUS);
    attn_store(ATTN_F32, tensor_element(&p.q.view, (3 * 2 + 1) * (int64_t)8), NAN);
    twins all = {0};
    attnd_attention attention = attention_at(&all, &p, SHARED);
    attnd_report findings = ATTND_REPORT_INIT;
    attention.report = &findings;
    assert_ok(forward(client, &attention, NULL));
    assert_true(findings.found && !findings.overflow && findings.row == 3 && findings.head == 1);
    assert_string_equal(findings.culprit, "q");
    bring_back(&all);
    problem_destroy(&p);
}

// ---- Refusals ----

static void bad_arguments_are_named_and_the_client_goes_on(void **state)
{
    (void)state;
    assert_fails(attnd_use_device(client, -1), ATTND_INVALID_ARGUMENT, "there is no cuda:-1");
    assert_fails(attnd_use_device(client, 999), ATTND_INVALID_ARGUMENT, "there is no cuda:999");

    float *values = (float *)worker_alloc(sizeof(float));
    float out;
    attnd_attention attention = mean_of(column(values, 1, 1), &(float){0}, &out);
    attention.stream = CU_STREAM_PER_THREAD; // NOLINT(performance-no-int-to-ptr)
    assert_fails(forward(client, &attention, NULL), ATTND_UNSUPPORTED, "cudaStreamPerThread");
    for (int shift = 44; shift < 64; shift += 6) {
        attention = mean_of(column(values, 1000, (int64_t)1 << shift), &(float){0}, &out);
        assert_fails(forward(client, &attention, NULL), ATTND_RESOURCE_EXHAUSTED, "k is too large");
    }
    worker_free(values);
    solve_random_problems(1, PLAIN);
}

static void a_daemon_on_the_cpu_refuses_device_tensors(void **state)
{
    (void)state;
    test_daemon cpu_daemon = daemon_start("cpu", NULL);
    attnd_client *other;
    assert_ok(attnd_connect(cpu_daemon.address, NULL, &other, NULL));
    char *values = shared_alloc(sizeof(float));
    attnd_attention attention = mean_of(column(values, 1, 1), &(float){0}, &(float){0});
    assert_fails(forward(other, &attention, NULL), ATTND_UNSUPPORTED, "the daemon serves no GPU");
    assert_string_equal(attnd_transport(other), "shared-memory");
    attnd_free(values);
    attnd_close(other);
    daemon_stop(&cpu_daemon);
}

// ---- Threads and processes ----

static void *solve_without_a_context(void *shared_client)
{
    client = shared_client;
    float *out = attnd_alloc_device(client, 0, NULL, sizeof(float));
    require(out);
    for (int i = 0; i < 10; i++) {
        attnd_attention attention = mean_of(column(&(float){(float)i}, 1, 1), &(float){0}, out);
        attention.stream = NULL;
        assert_ok(forward(client, &attention, NULL));
        assert_true(mean(column(out, 1, 1)) == (float)i);
    }
    attnd_free(out);
    return NULL;
}

static void blocks_from_before_a_restart_serve_the_new_daemon(void **state)
{
    (void)state;
    problem p;
    twins all = {0};
    solve_random_problems(1, SHARED);
    random_problem(&p);
    attnd_attention attention = attention_at(&all, &p, SHARED);
    test_daemon old = gpu_daemon;
    daemon_stop(&old);
    gpu_daemon = daemon_start("cuda:0", old.address);
    assert_ok(forward(client, &attention, NULL));
    bring_back(&all);
    check_and_destroy(&p);
    solve_random_problems(2, SHARED);
}

static void threads_need_no_context_of_their_own(void **state)
{
    (void)state;
    pthread_t threads[3];
    for (int i = 0; i < COUNT_OF(threads); i++)
        require(pthread_create(&threads[i], NULL, solve_without_a_context, client) == 0);
    for (int i = 0; i < COUNT_OF(threads); i++)
        require(pthread_join(threads[i], NULL) == 0);
}

static void a_forked_child_leaves_the_gpu_alone(void **state)
{
    (void)state;
    char *values = shared_alloc(2 * sizeof(float));
    upload(values, (float[]){10, 20}, 2 * sizeof(float));
    pid_t child = fork();
    if (child == 0) {
        attnd_free(values);
        bool ok = attnd_connect(gpu_daemon.address, NULL, &client, NULL) == ATTND_OK &&
                  attnd_use_device(client, 0) == ATTND_UNSUPPORTED &&
                  strstr(attnd_last_error()->message, "after a fork") &&
                  mean(column((float[]){1, 3}, 2, 1)) == 2;
        _exit(!ok);
    }
    int status = -1;
    waitpid(child, &status, 0);
    assert_int_equal(status, 0);
    assert_true(mean(column(values, 2, 1)) == 15);
    attnd_free(values);
}

// The whole life of a worker: it is killed while the daemon has jobs on its memory.
static void work_and_die(const char *address)
{
    worker_start();
    assert_ok(attnd_connect(address, NULL, &client, NULL));
    problem p;
    twins all = {0};
    problem_create(&p, &(attn_kv_shape){ATTN_F32, 1, 32, 32}, 1, 64, 512, CONTIGUOUS);
    attnd_attention attention = attention_at(&all, &p, SHARED);
    do {
        attnd_call *call;
        for (int i = 0; i < 32; i++)
            assert_ok(forward(client, &attention, &call));
    } while (status_of(client, "jobs") == 0);
    raise(SIGKILL);
}

static void a_worker_that_dies_mid_request_harms_no_one(void **state)
{
    (void)state;
    pid_t worker;
    char *arguments[] = {"worker", gpu_daemon.address, NULL};
    require(posix_spawn(&worker, "/proc/self/exe", NULL, NULL, arguments, environ) == 0);
    solve_random_problems(2, SHARED);
    int status = 0;
    waitpid(worker, &status, 0);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);

    solve_random_problems(2, SHARED);
    await_status(client, "clients", 1);
    assert_int_equal(status_of(client, "jobs"), 0);
    assert_int_equal(status_of(client, "region_bytes"), REGION_BYTES);
}

static int start(void **state)
{
    (void)state;
    gpu_daemon = daemon_start("cuda:0", NULL);
    worker_start();
    return 0;
}

int main(int count, char **arguments)
{
    if (count == 2)
        work_and_die(arguments[1]);
    const struct CMUnitTest tests[] = {
        WITH_CLIENT(shared_tensors_are_used_where_they_lie),
        WITH_CLIENT(plain_tensors_of_any_layout_never_touch_the_host),
        WITH_CLIENT(pipelined_calls_mix_all_kinds_of_memory),
        WITH_CLIENT(slices_of_one_buffer_share_a_copy),
        WITH_CLIENT(small_inputs_that_are_copied_together_must_lie_in_their_allocations),
        WITH_CLIENT(huge_gaps_are_not_copied),
        WITH_CLIENT(offsets_and_strides_pass_2_to_the_32),
        WITH_CLIENT(backward_gives_the_bits_that_it_gives_for_host_tensors),
        WITH_CLIENT(steps_append_and_attend_from_device_memory),
        WITH_CLIENT(a_sequence_is_read_into_tensors_of_any_layout_and_place),
        WITH_CLIENT(a_nan_in_device_memory_is_found),
        WITH_CLIENT(bad_arguments_are_named_and_the_client_goes_on),
        WITH_CLIENT(a_daemon_on_the_cpu_refuses_device_tensors),
        WITH_CLIENT(blocks_from_before_a_restart_serve_the_new_daemon),
        WITH_CLIENT(threads_need_no_context_of_their_own),
        WITH_CLIENT(a_forked_child_leaves_the_gpu_alone),
        WITH_CLIENT(a_worker_that_dies_mid_request_harms_no_one),
    };
    int failures = cmocka_run_group_tests(tests, start, NULL) + run_heap_tests();
    daemon_stop(&gpu_daemon); // cmocka would not count a failure in a group's teardown
    return failures;
}
