// The search for a bad (NaN or infinite) result and its cause. It is compiled twice, so that every
// route gives the same report: for one CPU thread in nan_report.c, and for one CTA in
// cuda/kernel/nan_search.cu.
//
// On a GPU all the threads run all of this with the same values, and part ways only within
// first_where and sum_of. The includer first defines the types `searcher` and `stored_key`, and the
// qualifiers SEARCH_FUNCTION and SEARCH_STEP, which is for a function that is too large to inline.
// Afterwards it defines the functions that are declared here without a body.
#pragma once

#include <float.h>

#include "attn/nan_findings.h"

typedef struct {
    int64_t query, head;
} row_id;

typedef struct {
    attn_role role;
    attn_dtype dtype;
    const attn_rows *rows;
    int64_t dims;
} scanned_tensor;

// Each check_* function below returns true if it has found the cause, and put it in `found`.
typedef struct {
    searcher *by;
    const attn_batch *batch;
    bool backward;
    bool stopped; // then `found` has no valid cause
    attn_nan_findings found;

    // What is being looked at.
    const attn_sequence *sequence;
    attn_span queries, heads; // the rows; in the search for a cause, their heads share a KV head
    scanned_tensor tensor;
    row_id row; // whose keys are being scanned
} search;

typedef bool predicate(search *s, int64_t index);
typedef double term(search *s, int64_t index);

// The first index that satisfies `holds`, or -1. These two set s->stopped once keep_going is false.
SEARCH_FUNCTION int64_t first_where(search *s, attn_span indices, predicate *holds);
SEARCH_FUNCTION double sum_of(search *s, attn_span indices, term *of);
// The condition of every long loop within a predicate.
SEARCH_FUNCTION bool keep_going(search *s);

SEARCH_FUNCTION void select_sequence(search *s, int64_t index);
// An element of any dtype, ATTN_BOOL too.
SEARCH_FUNCTION float read_element(search *s, attn_dtype dtype, const char *element);
// A faster test of a row of s->tensor, which may always answer false.
SEARCH_FUNCTION bool is_surely_finite(search *s, const char *row);
// The result is valid until the next call.
SEARCH_FUNCTION stored_key find_key(search *s, int64_t kv_head, int64_t key);
SEARCH_FUNCTION float read_key(search *s, const stored_key *key, bool in_v, int64_t dim);

// ---- Rows and keys ----

SEARCH_FUNCTION bool is_finite(float value)
{
    return fabsf(value) <= FLT_MAX;
}

SEARCH_FUNCTION float element(search *s, attn_dtype dtype, const attn_rows *rows, row_id row,
                              int64_t dim)
{
    return read_element(s, dtype, attn_row(rows, row.query, row.head) + dim * rows->dim_stride);
}

// Of an optional tensor.
SEARCH_FUNCTION float element_or_0(search *s, attn_dtype dtype, const attn_rows *rows, row_id row,
                                   int64_t dim)
{
    return rows->data ? element(s, dtype, rows, row, dim) : 0;
}

SEARCH_FUNCTION row_id row_at(const search *s, int64_t index)
{
    int64_t heads = attn_span_length(s->heads);
    return (row_id){s->queries.begin + index / heads, s->heads.begin + index % heads};
}

SEARCH_FUNCTION attn_span all_rows(const search *s)
{
    return (attn_span){0, attn_span_length(s->queries) * attn_span_length(s->heads)};
}

SEARCH_FUNCTION int64_t group_size(const search *s)
{
    return s->batch->heads / s->batch->kv.heads;
}

SEARCH_FUNCTION int64_t kv_head_of(const search *s)
{
    return s->heads.begin / group_size(s);
}

SEARCH_FUNCTION attn_span window_of(const search *s, row_id row)
{
    return attn_visible_keys(s->batch, s->sequence, row.query);
}

SEARCH_FUNCTION float bias_of(search *s, row_id row, int64_t key)
{
    return element_or_0(s, s->batch->bias_dtype, &s->sequence->bias, row, key);
}

// For a key in the row's window.
SEARCH_FUNCTION bool sees(search *s, row_id row, int64_t key)
{
    const attn_rows *mask = &s->sequence->mask;
    return (!mask->data || element(s, ATTN_BOOL, mask, row, key) != 0) &&
           bias_of(s, row, key) != -INFINITY;
}

// Whether the mask and the bias are the same for every query, as with key padding. They are then
// not read once for each, which would take time in proportion to the attention.
SEARCH_FUNCTION bool hides_by_key_alone(const search *s)
{
    return !(s->sequence->mask.token_stride | s->sequence->bias.token_stride);
}

SEARCH_FUNCTION bool sees_any_key(search *s, row_id row)
{
    attn_span keys = window_of(s, row);
    for (int64_t key = keys.begin; key < keys.end && keep_going(s); key++)
        if (sees(s, row, key))
            return true;
    return false;
}

SEARCH_FUNCTION bool any_row_sees(search *s, int64_t key)
{
    attn_span queries = attn_span_clip(
        attn_visible_query_range(s->batch, s->sequence, (attn_span){key, key + 1}), s->queries);
    if (hides_by_key_alone(s))
        queries.end = min64(queries.end, queries.begin + 1);
    for (int64_t query = queries.begin; query < queries.end; query++) {
        for (int64_t head = s->heads.begin; head < s->heads.end; head++) {
            if (!keep_going(s))
                return false;
            if (sees(s, (row_id){query, head}, key))
                return true;
        }
    }
    return false;
}

// The first bad element in a row of s->tensor, or 0. A row of d_bias may have any length.
SEARCH_STEP float bad_element(search *s, row_id row)
{
    const scanned_tensor *t = &s->tensor;
    if (is_surely_finite(s, attn_row(t->rows, row.query, row.head)))
        return 0;
    for (int64_t d = 0; d < t->dims && (t->role != ATTN_D_BIAS || keep_going(s)); d++) {
        float value = element(s, t->dtype, t->rows, row, d);
        if (!is_finite(value))
            return value;
    }
    return 0;
}

SEARCH_FUNCTION bool is_bad_row(search *s, int64_t index)
{
    return bad_element(s, row_at(s, index)) != 0;
}

// Finds the first of the rows that satisfies `holds` in a tensor, and makes it s->row.
SEARCH_FUNCTION bool find_row(search *s, scanned_tensor tensor, predicate *holds)
{
    s->tensor = tensor;
    int64_t index = tensor.rows->data ? first_where(s, all_rows(s), holds) : -1;
    if (index >= 0)
        s->row = row_at(s, index);
    return index >= 0;
}

// Returns true.
SEARCH_FUNCTION bool blame(search *s, attn_nan_cause cause, row_id row, double value)
{
    s->found.cause = cause;
    s->found.cause_place = (attn_nan_place){s->sequence->index, row.head, row.query};
    s->found.value = value;
    return true;
}

// ---- Inputs that were already not finite ----

SEARCH_FUNCTION bool blame_input(search *s, attn_role input, row_id row, float value)
{
    s->found.input = input;
    return blame(s, ATTN_NAN_INPUT, row, value);
}

// A row that sees no key has no effect, whatever it holds. Its dlse still reaches the sink.
SEARCH_FUNCTION bool is_bad_input_row(search *s, int64_t index)
{
    return is_bad_row(s, index) &&
           (s->tensor.role == ATTN_D_LSE || sees_any_key(s, row_at(s, index)));
}

SEARCH_STEP bool check_rows(search *s, attn_role role, attn_dtype dtype, const attn_rows *rows,
                            int64_t dims)
{
    return find_row(s, (scanned_tensor){role, dtype, rows, dims}, is_bad_input_row) &&
           blame_input(s, role, s->row, bad_element(s, s->row));
}

typedef struct {
    attn_role role;
    float value; // 0 if all are finite
} key_element;

// The first bad element of a key, or else of its value.
SEARCH_STEP key_element bad_key_element(search *s, int64_t key)
{
    const attn_kv_shape *kv = &s->batch->kv;
    stored_key stored = find_key(s, kv_head_of(s), key);
    for (int64_t d = 0; d < kv->head_dim + kv->v_head_dim; d++) {
        bool in_v = d >= kv->head_dim;
        float value = read_key(s, &stored, in_v, in_v ? d - kv->head_dim : d);
        if (!is_finite(value))
            return (key_element){in_v ? ATTN_V : ATTN_K, value};
    }
    return (key_element){ATTN_K, 0};
}

SEARCH_FUNCTION bool is_bad_key(search *s, int64_t key)
{
    return bad_key_element(s, key).value != 0 && any_row_sees(s, key);
}

SEARCH_FUNCTION bool check_keys(search *s)
{
    int64_t key =
        first_where(s, attn_visible_key_range(s->batch, s->sequence, s->queries), is_bad_key);
    if (key < 0)
        return false;
    key_element bad = bad_key_element(s, key);
    return blame_input(s, bad.role, (row_id){key, kv_head_of(s)}, bad.value);
}

// -inf is valid in both: as a bias it masks a key, and as a sink it means none.
SEARCH_FUNCTION bool is_valid_logit(float value)
{
    return value < INFINITY;
}

SEARCH_FUNCTION float sink_of(search *s, row_id row)
{
    return element_or_0(s, s->batch->sinks_dtype, &s->sequence->sinks, (row_id){0, row.head}, 0);
}

// Of s->row.
SEARCH_FUNCTION bool is_bad_bias(search *s, int64_t key)
{
    return !is_valid_logit(bias_of(s, s->row, key)) && sees(s, s->row, key);
}

SEARCH_FUNCTION bool has_bad_sink_or_bias(search *s, int64_t index)
{
    s->row = row_at(s, index);
    if (!is_valid_logit(sink_of(s, s->row)))
        return true;
    attn_span keys = window_of(s, s->row);
    if (hides_by_key_alone(s) && s->row.query > s->queries.begin) // skip the previous query's keys
        keys.begin = max64(keys.begin, window_of(s, (row_id){s->row.query - 1, 0}).end);
    for (int64_t key = keys.begin; key < keys.end && s->sequence->bias.data && keep_going(s); key++)
        if (is_bad_bias(s, key))
            return true;
    return false;
}

SEARCH_FUNCTION bool check_sinks_and_bias(search *s)
{
    bool has_either = s->sequence->sinks.data || s->sequence->bias.data;
    int64_t index = has_either ? first_where(s, all_rows(s), has_bad_sink_or_bias) : -1;
    if (index < 0)
        return false;
    s->row = row_at(s, index);
    if (!is_valid_logit(sink_of(s, s->row)))
        return blame_input(s, ATTN_SINKS, s->row, sink_of(s, s->row));
    int64_t key = first_where(s, window_of(s, s->row), is_bad_bias);
    return key >= 0 && blame_input(s, ATTN_BIAS, s->row, bias_of(s, s->row, key));
}

SEARCH_STEP bool check_inputs(search *s)
{
    const attn_sequence *sequence = s->sequence;
    const attn_batch *batch = s->batch;
    return check_rows(s, ATTN_Q, batch->dtype, &sequence->q, batch->kv.head_dim) || check_keys(s) ||
           check_rows(s, ATTN_SLOPES, ATTN_F32, &sequence->slopes, 1) || check_sinks_and_bias(s) ||
           check_rows(s, ATTN_D_OUT, batch->dtype, &sequence->d_out, batch->kv.v_head_dim) ||
           check_rows(s, ATTN_D_LSE, ATTN_F32, &sequence->d_lse, 1);
}

// ---- Overflow, in s->row ----

// The largest partial sum can overflow even where later terms would cancel it.
typedef struct {
    double sum, largest;
} dot_product;

// q.k, or dout.v.
SEARCH_FUNCTION dot_product dot_with(search *s, const stored_key *key, bool in_v)
{
    const attn_rows *rows = in_v ? &s->sequence->d_out : &s->sequence->q;
    dot_product dot = {0, 0};
    for (int64_t d = 0; d < (in_v ? s->batch->kv.v_head_dim : s->batch->kv.head_dim); d++) {
        dot.sum += (double)element(s, s->batch->dtype, rows, s->row, d) * read_key(s, key, in_v, d);
        dot.largest = fmax(dot.largest, fabs(dot.sum));
    }
    return dot;
}

SEARCH_FUNCTION double score_of(search *s, int64_t key, double dot)
{
    double cap = s->batch->options.softcap;
    double scaled = dot * s->batch->options.scale;
    double distance = fabs((double)(s->sequence->position + s->row.query - key));
    return (cap != 0 ? cap * tanh(scaled / cap) : scaled) -
           distance * element_or_0(s, ATTN_F32, &s->sequence->slopes, s->row, 0) +
           bias_of(s, s->row, key);
}

typedef struct {
    attn_nan_cause cause;
    double value;
} intermediate;

// The first of a key's intermediate values that overflows, or else the last.
SEARCH_STEP intermediate first_overflow(search *s, int64_t key)
{
    stored_key stored = find_key(s, kv_head_of(s), key);
    dot_product dot = dot_with(s, &stored, false);
    if (dot.largest > FLT_MAX)
        return (intermediate){ATTN_NAN_Q_K, dot.largest};
    double score = score_of(s, key, dot.sum);
    return fabs(score) > FLT_MAX || !s->backward
               ? (intermediate){ATTN_NAN_SCORE, score}
               : (intermediate){ATTN_NAN_DOUT_V, dot_with(s, &stored, true).largest};
}

SEARCH_FUNCTION bool overflows(search *s, int64_t key)
{
    return sees(s, s->row, key) && fabs(first_overflow(s, key).value) > FLT_MAX;
}

SEARCH_STEP bool check_overflow(search *s, row_id row)
{
    s->row = row;
    s->found.key = first_where(s, window_of(s, row), overflows);
    if (s->found.key < 0)
        return false;
    intermediate first = first_overflow(s, s->found.key);
    return blame(s, first.cause, row, first.value);
}

SEARCH_FUNCTION double largest_value(search *s, int64_t key)
{
    if (!sees(s, s->row, key))
        return 0;
    stored_key stored = find_key(s, kv_head_of(s), key);
    float largest = 0;
    for (int64_t d = 0; d < s->batch->kv.v_head_dim; d++)
        largest = fmaxf(largest, fabsf(read_key(s, &stored, true, d)));
    return largest;
}

// Whether the weighted sum of the values, before it is divided, can have overflowed.
SEARCH_STEP bool check_value_sum(search *s, row_id row)
{
    s->row = row;
    double bound = sum_of(s, window_of(s, row), largest_value);
    return bound > FLT_MAX && blame(s, ATTN_NAN_P_V, row, bound);
}

SEARCH_FUNCTION bool check_saved(search *s)
{
    scanned_tensor saved = {ATTN_SAVED, ATTN_F32, &s->sequence->saved,
                            ATTN_SAVED_OUT + s->batch->kv.v_head_dim};
    return find_row(s, saved, is_bad_row) &&
           (check_overflow(s, s->row) || check_value_sum(s, s->row) ||
            check_rows(s, saved.role, saved.dtype, saved.rows, saved.dims));
}

// ---- The search ----

// Checks the bad result's row, if row.query >= 0, and then every row and key of its KV head: a
// weight of 0 does not stop a NaN from a neighbouring key.
SEARCH_STEP bool find_cause(search *s, int64_t kv_head, row_id row)
{
    if (row.query >= 0) {
        s->queries = (attn_span){row.query, row.query + 1};
        s->heads = (attn_span){row.head, row.head + 1};
        if (check_inputs(s) || check_overflow(s, row))
            return true;
    }
    s->queries = (attn_span){0, s->sequence->queries};
    s->heads = (attn_span){kv_head * group_size(s), (kv_head + 1) * group_size(s)};
    return check_inputs(s) ||
           (s->backward ? check_saved(s) : row.query >= 0 && check_value_sum(s, row));
}

// Finds the first bad row of a result. It is its own cause, unless another is found.
SEARCH_STEP bool locate(search *s, scanned_tensor result, int64_t sequence, int64_t rows,
                        int64_t heads)
{
    s->queries = (attn_span){0, rows};
    s->heads = (attn_span){0, heads};
    if (!find_row(s, result, is_bad_row))
        return false;
    s->found = (attn_nan_findings){
        result.role, result.dtype, {sequence, s->row.head, s->row.query}, ATTN_NAN_RESULT};
    return true;
}

SEARCH_STEP bool diagnose_result(search *s, attn_role role, const attn_rows *rows, int64_t dims)
{
    bool of_keys = role == ATTN_DK || role == ATTN_DV;
    if (!locate(s, (scanned_tensor){role, s->batch->dtype, rows, dims}, s->sequence->index,
                of_keys ? s->sequence->keys : s->sequence->queries,
                of_keys ? s->batch->kv.heads : s->batch->heads))
        return false;
    find_cause(s, of_keys ? s->row.head : s->row.head / group_size(s),
               of_keys ? (row_id){-1, 0} : s->row);
    return true;
}

// Whether a sequence has a bad result. If so, s->found describes the first.
SEARCH_FUNCTION bool diagnose_sequence(search *s, int64_t index)
{
    select_sequence(s, index);
    const attn_sequence *sequence = s->sequence;
    const attn_kv_shape *kv = &s->batch->kv;
    return s->backward ? diagnose_result(s, ATTN_DQ, &sequence->dq, kv->head_dim) ||
                             diagnose_result(s, ATTN_DK, &sequence->dk, kv->head_dim) ||
                             diagnose_result(s, ATTN_DV, &sequence->dv, kv->v_head_dim)
                       : diagnose_result(s, ATTN_OUT, &sequence->out, kv->v_head_dim);
}

SEARCH_FUNCTION bool locate_in_d_bias(search *s)
{
    const attn_grid *grid = &s->batch->d_bias;
    for (int64_t i = 0; i < grid->shape[0] && !s->stopped; i++) {
        // Its heads come before its queries.
        attn_rows rows = {grid->data + i * grid->strides[0], grid->strides[1], grid->strides[2],
                          grid->strides[3]};
        if (locate(s, (scanned_tensor){ATTN_D_BIAS, s->batch->bias_dtype, &rows, grid->shape[3]}, i,
                   grid->shape[1], grid->shape[2])) {
            s->found.place = (attn_nan_place){i, s->row.query, s->row.head};
            return true;
        }
    }
    return false;
}

// The same for dbias and dsinks. They sum over sequences and heads, so the cause may be in any.
SEARCH_FUNCTION bool diagnose_sums(search *s)
{
    const attn_batch *batch = s->batch;
    if (!locate_in_d_bias(s) &&
        !locate(s, (scanned_tensor){ATTN_D_SINKS, batch->sinks_dtype, &batch->d_sinks, 1}, 0, 1,
                batch->heads))
        return false;
    for (int64_t i = 0; i < batch->count && !s->stopped; i++) {
        select_sequence(s, i);
        for (int64_t kv_head = 0; kv_head < batch->kv.heads && !s->stopped; kv_head++)
            if (find_cause(s, kv_head, (row_id){-1, 0}))
                return true;
    }
    return true;
}
