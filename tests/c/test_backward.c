// The CPU kernels with every option, forward and backward, on every instruction set.
#include <math.h>
#include <stdlib.h>

#include "attn/reference.h"
#include "tests/c/support.h"

#define MAX_SEQUENCES 3

enum { SAVED, D_OUT, D_LSE, MASK, BIAS, SLOPES, SINKS, DQ, DK, DV, D_BIAS, D_SINKS, EXTRAS };

// A packed problem with what training adds to it. It must not be moved.
typedef struct {
    problem p;
    owned_tensor extras[EXTRAS]; // those without a buffer are absent
    int64_t count, cu_q[MAX_SEQUENCES + 1], cu_k[MAX_SEQUENCES + 1];
    int64_t shift; // added to the positions
} training;

static const attn_tensor *extra(const training *t, int which)
{
    return t->extras[which].buffer ? &t->extras[which].view : NULL;
}

static void add_gradient(training *t, int which, const attn_tensor *of, tensor_layout layout)
{
    if (of)
        t->extras[which] = tensor_create("a gradient", of->dtype, layout, of->rank, of->shape);
}

// The problem, the offsets and any terms must be there.
static void add_gradients(training *t, tensor_layout layout)
{
    const int64_t *shape = t->p.out.view.shape;
    t->extras[SAVED] =
        TENSOR("saved", ATTN_F32, layout, shape[0], shape[1], ATTN_SAVED_OUT + shape[2]);
    add_gradient(t, D_OUT, &t->p.out.view, layout);
    add_gradient(t, D_LSE, &t->p.lse.view, layout);
    tensor_fill_normal(extra(t, D_OUT), 1);
    tensor_fill_normal(extra(t, D_LSE), 1);
    add_gradient(t, DQ, &t->p.q.view, layout);
    add_gradient(t, DK, &t->p.k.view, layout);
    add_gradient(t, DV, &t->p.v.view, layout);
    add_gradient(t, D_BIAS, extra(t, BIAS), layout);
    add_gradient(t, D_SINKS, extra(t, SINKS), layout);
}

static void one_sequence(training *t, attn_kv_shape kv, int64_t heads, int64_t queries,
                         int64_t keys)
{
    *t = (training){.count = 1, .cu_q = {0, queries}, .cu_k = {0, keys}};
    problem_create(&t->p, &kv, heads, queries, keys, CONTIGUOUS);
    add_gradients(t, CONTIGUOUS);
}

static void training_destroy(training *t)
{
    problem_destroy(&t->p);
    for (int which = 0; which < EXTRAS; which++)
        if (extra(t, which))
            tensor_destroy(&t->extras[which]);
}

static attn_batch batch_of(const training *t, bool backward)
{
    attn_call call = t->p.call;
    call.saved = extra(t, SAVED);
    call.mask = extra(t, MASK);
    call.bias = extra(t, BIAS);
    call.slopes = extra(t, SLOPES);
    call.sinks = extra(t, SINKS);
    if (backward) {
        call.backward = true;
        call.out = call.lse = NULL;
        call.d_out = extra(t, D_OUT);
        call.d_lse = extra(t, D_LSE);
        call.dq = extra(t, DQ);
        call.dk = extra(t, DK);
        call.dv = extra(t, DV);
        call.d_bias = extra(t, D_BIAS);
        call.d_sinks = extra(t, D_SINKS);
    }
    attn_batch batch;
    assert_succeeds(attn_batch_from_call(&batch, &call, (attn_offsets){t->cu_q, t->count + 1},
                                         (attn_offsets){t->cu_k, t->count + 1}, &why));
    for (int64_t i = 0; i < t->count; i++)
        batch.sequences[i].position += t->shift;
    return batch;
}

// Runs forward and backward, and returns backward's report.
static attn_report run(attn_backend *backend, const training *t)
{
    attn_batch batch = batch_of(t, false);
    run_forward(backend, &batch);
    attn_batch_free(&batch);

    batch = batch_of(t, true);
    attn_report report;
    assert_succeeds(backend->backward(backend, &batch, &(attn_stop){.deadline_ns = NO_DEADLINE},
                                      &report, &why));
    attn_batch_free(&batch);
    return report;
}

static attn_exact *zeros(int64_t count)
{
    attn_exact *values = calloc((size_t)count + 1, sizeof *values);
    require(values);
    return values;
}

// Frees `want`.
static void assert_close(const char *name, const attn_tensor *got, attn_exact *want,
                         double largest_score)
{
    int64_t count = got ? tensor_count(got) : 0;
    double magnitude = 0;
    for (int64_t i = 0; i < count; i++)
        magnitude = fmax(magnitude, want[i].magnitude);
    for (int64_t i = 0; i < count; i++) {
        double bound =
            error_bound(got->dtype, largest_score, want[i].magnitude > 0 ? magnitude : 0);
        if (!(fabs(tensor_get(got, i) - want[i].value) <= bound))
            fail_msg("element %ld of %s is %.9g, not %.9g within %.3g", i, name,
                     (double)tensor_get(got, i), want[i].value, bound);
    }
    free(want);
}

static void add_to_bias(attn_exact *d_bias, const int64_t *shape, const attn_sequence *sequence,
                        int64_t heads, const attn_exact *d_scores)
{
    for (int64_t i = 0; i < heads * sequence->queries * sequence->keys; i++) {
        int64_t index[4] = {sequence->index, i / sequence->keys / sequence->queries,
                            i / sequence->keys % sequence->queries, i % sequence->keys};
        int64_t at = 0;
        for (int axis = 0; axis < 4; axis++)
            at = at * shape[axis] + (shape[axis] == 1 ? 0 : index[axis]);
        d_bias[at].value += d_scores[i].value;
        d_bias[at].magnitude += d_scores[i].magnitude;
    }
}

static void assert_gradients_match(const training *t)
{
    attn_batch batch = batch_of(t, true);
    const attn_kv_shape *kv = &batch.kv;
    const attn_tensor *bias = extra(t, BIAS);
    attn_exact *dq = zeros(tensor_count(extra(t, DQ)));
    attn_exact *dk = zeros(tensor_count(extra(t, DK)));
    attn_exact *dv = zeros(tensor_count(extra(t, DV)));
    attn_exact *d_bias = zeros(bias ? tensor_count(bias) : 0);
    attn_reference_gradients sums = {.d_sinks = zeros(batch.heads)};

    for (int64_t i = 0; i < batch.count; i++) {
        // Padding adds to the sinks alone, so it does not matter where its rows point.
        const attn_sequence *sequence = &batch.sequences[i];
        int64_t real = i < t->count ? i : 0;
        sums.dq = dq + t->cu_q[real] * batch.heads * kv->head_dim;
        sums.dk = dk + t->cu_k[real] * kv->heads * kv->head_dim;
        sums.dv = dv + t->cu_k[real] * kv->heads * kv->v_head_dim;
        sums.d_scores = zeros(batch.heads * sequence->queries * sequence->keys);
        attn_reference_backward(&batch, sequence, &sums);
        if (bias)
            add_to_bias(d_bias, bias->shape, sequence, batch.heads, sums.d_scores);
        free(sums.d_scores);
    }
    attn_batch_free(&batch);
    assert_close("dq", extra(t, DQ), dq, sums.largest_score);
    assert_close("dk", extra(t, DK), dk, sums.largest_score);
    assert_close("dv", extra(t, DV), dv, sums.largest_score);
    assert_close("dbias", extra(t, D_BIAS), d_bias, sums.largest_score);
    assert_close("dsinks", extra(t, D_SINKS), sums.d_sinks, sums.largest_score);
}

static void run_and_check(attn_backend *backend, const training *t)
{
    assert_null(run(backend, t).tensor);
    attn_batch batch = batch_of(t, false);
    assert_matches_reference(&batch);
    attn_batch_free(&batch);
    assert_gradients_match(t);
}

static bool one_in(int64_t chances)
{
    return random_between(1, chances) == 1;
}

// A mask or a bias that is broadcast along random axes, and hides runs of random length.
static owned_tensor random_term(const training *t, attn_dtype dtype, tensor_layout layout)
{
    int64_t shape[4] = {t->count, t->p.q.view.shape[1]};
    for (int64_t i = 0; i < t->count; i++) {
        shape[2] = max64(shape[2], t->cu_q[i + 1] - t->cu_q[i]);
        shape[3] = max64(shape[3], t->cu_k[i + 1] - t->cu_k[i]);
    }
    for (int axis = 0; axis < 4; axis++)
        shape[axis] = one_in(axis == 3 ? 8 : 2) ? 1 : shape[axis];
    owned_tensor term = tensor_create("a term", dtype, layout, 4, shape);
    int64_t run = RANDOM_OF(2, 10, 200);
    bool hidden = false;
    for (int64_t i = 0, count = tensor_count(&term.view); i < count; i++) {
        hidden ^= one_in(run);
        if (dtype == ATTN_BOOL)
            *tensor_element(&term.view, i) = (char)(hidden ? 0 : RANDOM_OF(1, 1, -128));
        else
            attn_store(dtype, tensor_element(&term.view, i), hidden ? -INFINITY : random_normal());
    }
    return term;
}

static void add_random_options(training *t, tensor_layout layout)
{
    attn_call *call = &t->p.call;
    int64_t heads = t->p.q.view.shape[1];
    call->causal = one_in(2);
    call->top_left = one_in(3);
    call->window_left = one_in(3) ? random_between(0, 150) : -1;
    call->window_right = one_in(4) ? random_between(0, 40) : -1;
    call->has_scale = one_in(3);
    call->scale = (float)RANDOM_OF(-2, 1, 5) / 8;
    call->softcap = (float)RANDOM_OF(0, 0, 0, 1, 30);
    call->dropout = (float)RANDOM_OF(0, 0, 0, 0, 1, 5, 10) / 10;
    call->seed = (uint64_t)random_between(0, INT32_MAX) << 20;
    if (one_in(3))
        t->extras[MASK] = random_term(t, ATTN_BOOL, layout);
    if (one_in(3))
        t->extras[BIAS] = random_term(t, (attn_dtype)random_between(0, 2), layout);
    if (one_in(3)) {
        t->extras[SLOPES] = TENSOR("slopes", ATTN_F32, layout, one_in(2) ? 1 : t->count, heads);
        tensor_fill_normal(extra(t, SLOPES), 0.01F);
    }
    if (one_in(3)) {
        t->extras[SINKS] = TENSOR("sinks", (attn_dtype)random_between(0, 2), layout, heads);
        tensor_fill_normal(extra(t, SINKS), 2);
    }
}

// Puts NaN in each key that no query sees.
static void poison_unseen_keys(const training *t)
{
    attn_batch batch = batch_of(t, false);
    for (int64_t i = 0; i < t->count; i++) {
        const attn_sequence *sequence = &batch.sequences[i];
        for (int64_t key = 0; key < sequence->keys; key++) {
            bool seen = false;
            for (int64_t row = 0; row < sequence->queries * batch.heads && !seen; row++)
                seen = attn_sees(&batch, sequence, row / batch.heads, row % batch.heads, key);
            attn_tensor k = tensor_rows(&t->p.k.view, t->cu_k[i] + key, !seen);
            attn_tensor v = tensor_rows(&t->p.v.view, t->cu_k[i] + key, !seen);
            tensor_fill(&k, NAN);
            tensor_fill(&v, NAN);
        }
    }
    attn_batch_free(&batch);
}

static void random_options_match_the_reference_with_nan_in_unseen_keys(void **state)
{
    attn_backend *backend = backend_for(state, 3);
    for (uint64_t seed = 0; seed < 200; seed++) {
        random_seed(seed);
        training t = {.count = random_between(1, MAX_SEQUENCES),
                      .cu_q = {RANDOM_OF(0, 0, 2)},
                      .cu_k = {RANDOM_OF(0, 0, 3)}};
        for (int64_t i = 0; i < t.count; i++) {
            t.cu_q[i + 1] = t.cu_q[i] + random_between(0, RANDOM_OF(1, 8, 40));
            t.cu_k[i + 1] = t.cu_k[i] + random_between(0, RANDOM_OF(2, 40, 280));
        }
        attn_kv_shape kv = {(attn_dtype)random_between(0, 2), random_between(1, 2),
                            RANDOM_OF(1, 6, 16, 20, 72), RANDOM_OF(1, 9, 16, 40)};
        tensor_layout layout = (tensor_layout)random_between(0, 1);
        problem_create(&t.p, &kv, kv.heads * RANDOM_OF(1, 1, 3), t.cu_q[t.count] + RANDOM_OF(0, 2),
                       t.cu_k[t.count] + RANDOM_OF(0, 2), layout);
        add_random_options(&t, layout);
        add_gradients(&t, layout);
        poison_unseen_keys(&t);
        run_and_check(backend, &t);
        training_destroy(&t);
    }
    backend->destroy(backend);
}

static void chains_of_tiles_match_the_reference_with_the_same_bits_on_any_threads(void **state)
{
    static const struct {
        int64_t queries, keys, left;
        bool causal, top_left;
    } cases[] = {
        {400, 270, -1, false}, {650, 650, -1, true},       {700, 900, 60, true},
        {900, 300, -1, true},  {900, 300, 20, true, true},
    };
    attn_backend *alone = backend_for(state, 1);
    attn_backend *together = backend_for(state, 5);
    for (int i = 0; i < COUNT_OF(cases); i++) {
        training twins[2];
        for (int twin = 0; twin < 2; twin++) {
            random_seed((uint64_t)i);
            one_sequence(&twins[twin], (attn_kv_shape){ATTN_F32, 1, 3, 2}, 4, cases[i].queries,
                         cases[i].keys);
            twins[twin].p.call.causal = cases[i].causal;
            twins[twin].p.call.top_left = cases[i].top_left;
            twins[twin].p.call.window_left = cases[i].left;
        }
        run(alone, &twins[0]);
        run(together, &twins[1]);
        assert_gradients_match(&twins[1]);
        for (int which = DQ; which <= DV; which++)
            assert_true(tensors_have_same_bits(extra(&twins[0], which), extra(&twins[1], which)));
        training_destroy(&twins[0]);
        training_destroy(&twins[1]);
    }
    alone->destroy(alone);
    together->destroy(together);
}

static void dropout_past_position_2_to_the_32_has_its_own_mask_in_both_passes(void **state)
{
    attn_backend *backend = backend_for(state, 2);
    training twins[2];
    for (int twin = 0; twin < 2; twin++) {
        random_seed(0);
        training *t = &twins[twin];
        one_sequence(t, (attn_kv_shape){ATTN_F32, 1, 8, 8}, 2, 1, 200);
        tensor_fill(&t->p.q.view, 0);
        t->p.call.dropout = 0.5F;
        t->shift = (int64_t)twin << 32;
        run_and_check(backend, t);
        assert_true(tensor_get(&t->p.out.view, 0) != tensor_get(&t->p.out.view, 8)); // the heads
    }
    assert_false(tensors_have_same_bits(&twins[0].p.out.view, &twins[1].p.out.view));
    training_destroy(&twins[0]);
    training_destroy(&twins[1]);
    backend->destroy(backend);
}

// The true dq and dk are 0. Rounding dO.O another way than dP would overflow fp16.
static void one_key_with_all_the_weight_gives_no_gradient_to_the_scores(void **state)
{
    attn_backend *backend = backend_for(state, 1);
    training t;
    random_seed(0);
    one_sequence(&t, (attn_kv_shape){ATTN_F16, 1, 40, 40}, 1, 20, 150);
    tensor_fill_normal(&t.p.q.view, 1e4F);
    tensor_fill_normal(&t.p.k.view, 1e4F);
    tensor_fill_normal(&t.p.v.view, 1e4F);
    tensor_fill_normal(extra(&t, D_OUT), 3e3F);
    tensor_fill(extra(&t, D_LSE), 0);
    assert_null(run(backend, &t).tensor);
    for (int which = DQ; which <= DK; which++)
        for (int64_t i = 0; i < tensor_count(extra(&t, which)); i++)
            assert_true(tensor_get(extra(&t, which), i) == 0);
    training_destroy(&t);
    backend->destroy(backend);
}

static void a_gradient_that_is_not_finite_is_traced_to_its_cause(void **state)
{
    attn_backend *backend = backend_for(state, 1);
    training t;
    one_sequence(&t, (attn_kv_shape){ATTN_F16, 1, 4, 4}, 2, 9, 1);
    attn_store(ATTN_F16, tensor_element(extra(&t, D_OUT), (5 * 2 + 1) * (int64_t)4), INFINITY);
    assert_string_equal(run(backend, &t).message,
                        "dq is not finite at sequence 0, head 1, row 5: the input dout was already "
                        "inf at sequence 0, head 1, row 5");

    tensor_fill(extra(&t, D_OUT), 4000); // 18 rows of it add up in the one key's dv
    attn_report report = run(backend, &t);
    assert_string_equal(report.tensor, "dv");
    assert_string_equal(report.culprit, "dv");
    assert_true(report.overflow);
    training_destroy(&t);
    backend->destroy(backend);
}

static void a_chain_that_is_told_to_stop_leaves_no_worker_waiting(void **state)
{
    attn_backend *backend = backend_for(state, 4);
    training t;
    one_sequence(&t, (attn_kv_shape){ATTN_F32, 1, 1, 1}, 1, 4000, 1);
    run(backend, &t);
    attn_batch batch = batch_of(&t, true);
    batch.sequences[0].keys = 1 << 22; // a single key has stride 0, so it can be repeated
    batch.sequences[0].dk.token_stride = batch.sequences[0].dv.token_stride = 0;
    attn_stop soon = {.deadline_ns = clock_after(30, NS_PER_MS)};
    attn_report report;
    assert_refused(backend->backward(backend, &batch, &soon, &report, &why),
                   FAULT_DEADLINE_EXCEEDED, "deadline");
    attn_batch_free(&batch);
    run_and_check(backend, &t);
    training_destroy(&t);
    backend->destroy(backend);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_options_match_the_reference_with_nan_in_unseen_keys),
        cmocka_unit_test(chains_of_tiles_match_the_reference_with_the_same_bits_on_any_threads),
        cmocka_unit_test(dropout_past_position_2_to_the_32_has_its_own_mask_in_both_passes),
        cmocka_unit_test(one_key_with_all_the_weight_gives_no_gradient_to_the_scores),
        cmocka_unit_test(a_gradient_that_is_not_finite_is_traced_to_its_cause),
        cmocka_unit_test(a_chain_that_is_told_to_stop_leaves_no_worker_waiting),
    };
    return run_on_each_isa(tests, COUNT_OF(tests));
}
