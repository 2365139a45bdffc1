#include "attn/nan_report.h"

#include <stdio.h>

#include "attn/quantise.h"

// ---- The search, on one CPU thread ----

// A step looks at one row, key or element of the bias.
#define STEPS_PER_CANCEL_CHECK 256

typedef struct {
    attn_key_reader *read;
    const attn_cancel_token *cancel;
    int64_t steps;
    float k[ATTN_MAX_HEAD_DIM], v[ATTN_MAX_HEAD_DIM]; // of the key that was read last
} searcher;

typedef struct {
    const float *k, *v;
} stored_key;

#define SEARCH_FUNCTION static inline
#define SEARCH_STEP static
#include "attn/nan_diagnosis.h"

// It lets the search be paused and cancelled.
static bool keep_going(search *s)
{
    if (++s->by->steps % STEPS_PER_CANCEL_CHECK == 0)
        s->stopped |= attn_cancel_reason(s->by->cancel) != FAULT_NONE;
    return !s->stopped;
}

static int64_t first_where(search *s, attn_span indices, predicate *holds)
{
    for (int64_t i = indices.begin; keep_going(s) && i < indices.end; i++)
        if (holds(s, i))
            return i;
    return -1;
}

static double sum_of(search *s, attn_span indices, term *of)
{
    double sum = 0;
    for (int64_t i = indices.begin; keep_going(s) && i < indices.end; i++)
        sum += of(s, i);
    return sum;
}

static void select_sequence(search *s, int64_t index)
{
    s->sequence = &s->batch->sequences[index];
}

static float read_element(search *s, attn_dtype dtype, const char *element)
{
    (void)s;
    return dtype == ATTN_BOOL ? (float)*element : attn_load(dtype, element);
}

static bool is_surely_finite(search *s, const char *row)
{
    (void)s, (void)row;
    return false;
}

static stored_key find_key(search *s, int64_t kv_head, int64_t key)
{
    s->by->read(s->batch, s->sequence, kv_head, key, s->by->k, s->by->v);
    return (stored_key){s->by->k, s->by->v};
}

static float read_key(search *s, const stored_key *key, bool in_v, int64_t dim)
{
    (void)s;
    return (in_v ? key->v : key->k)[dim];
}

static float key_value(const attn_kv_shape *kv, const attn_rows *row, int64_t dim, float scale)
{
    const char *at = row->data + dim * row->dim_stride;
    return kv->callers_fp8 ? attn_stored_value(kv, (uint8_t)*at) * scale : attn_load(kv->dtype, at);
}

void attn_read_key(const attn_batch *batch, const attn_sequence *sequence, int64_t kv_head,
                   int64_t key, float *k, float *v)
{
    attn_key found = attn_key_at(batch, sequence, kv_head, key);
    for (int64_t d = 0; d < batch->kv.head_dim; d++)
        k[d] = key_value(&batch->kv, &found.k, d, batch->kv.k_scale);
    for (int64_t d = 0; d < batch->kv.v_head_dim; d++)
        v[d] = key_value(&batch->kv, &found.v, d, batch->kv.v_scale);
}

bool attn_diagnose_nan(const attn_batch *batch, bool backward, attn_key_reader *read,
                       const attn_cancel_token *cancel, attn_nan_report *report)
{
    search s = {&(searcher){read, cancel}, batch, backward};
    bool found = false;
    for (int64_t i = 0; i < batch->count && !found && !s.stopped; i++)
        found = diagnose_sequence(&s, i);
    if (found || diagnose_sums(&s))
        attn_describe_nan(&s.found, "", report);
    return !s.stopped;
}

// ---- The findings, in words ----

static const char *const tensor_names[] = {[ATTN_Q] = "q",
                                           [ATTN_K] = "k",
                                           [ATTN_V] = "v",
                                           [ATTN_OUT] = "out",
                                           [ATTN_SAVED] = "saved",
                                           [ATTN_BIAS] = "bias",
                                           [ATTN_SLOPES] = "alibi_slopes",
                                           [ATTN_SINKS] = "sinks",
                                           [ATTN_D_OUT] = "dout",
                                           [ATTN_D_LSE] = "dlse",
                                           [ATTN_DQ] = "dq",
                                           [ATTN_DK] = "dk",
                                           [ATTN_DV] = "dv",
                                           [ATTN_D_BIAS] = "dbias",
                                           [ATTN_D_SINKS] = "dsinks",
                                           [ATTN_ROLES] = "gradients"};

static const char *culprit_of(const attn_nan_findings *found)
{
    static const char *const names[] = {[ATTN_NAN_UNKNOWN] = "unknown",
                                        [ATTN_NAN_Q_K] = "q.k",
                                        [ATTN_NAN_SCORE] = "score",
                                        [ATTN_NAN_DOUT_V] = "dout.v",
                                        [ATTN_NAN_P_V] = "P.V"};
    return found->cause == ATTN_NAN_INPUT    ? tensor_names[found->input]
           : found->cause == ATTN_NAN_RESULT ? tensor_names[found->tensor]
                                             : names[found->cause];
}

static void describe_cause(const attn_nan_findings *found, char *text, size_t size)
{
    const char *culprit = culprit_of(found);
    attn_nan_place at = found->cause_place;
    const char *bad_value = isnan(found->value) ? "NaN" : found->value > 0 ? "inf" : "-inf";
    switch (found->cause) {
    case ATTN_NAN_UNKNOWN:
        snprintf(text, size,
                 "the search for the cause reached its limit; it has none in a call that waits for "
                 "the GPU, as with ATTND_STRICT=1 or ATTND_CAPTURE_DIR in Python");
        break;
    case ATTN_NAN_INPUT:
        snprintf(text, size, "the input %s was already %s at sequence %ld, head %ld, row %ld",
                 culprit, bad_value, at.sequence, at.head, at.row);
        break;
    case ATTN_NAN_P_V:
        snprintf(text, size, "P.V overflows float32: the values that row %ld sees add up to %.3g",
                 at.row, found->value);
        break;
    case ATTN_NAN_RESULT:
        snprintf(text, size, "the inputs are finite, but %s or its terms overflow %s", culprit,
                 attn_dtype_name(found->dtype));
        break;
    default:
        snprintf(text, size, "%s overflows float32: it reaches %.3g at head %ld, row %ld, key %ld",
                 culprit, found->value, at.head, at.row, found->key);
    }
}

void attn_describe_nan(const attn_nan_findings *found, const char *prefix, attn_nan_report *report)
{
    attn_nan_place at = found->place;
    *report = (attn_nan_report){tensor_names[found->tensor],   at.sequence,      at.head, at.row,
                                found->cause > ATTN_NAN_INPUT, culprit_of(found)};
    char cause[200];
    describe_cause(found, cause, sizeof cause);
    if (at.row < 0)
        snprintf(report->message, sizeof report->message, "%sa result is not finite: %s", prefix,
                 cause);
    else
        snprintf(report->message, sizeof report->message,
                 "%s%s is not finite at sequence %ld, head %ld, row %ld: %s", prefix,
                 report->tensor, at.sequence, at.head, at.row, cause);
}
