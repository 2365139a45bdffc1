#include "attn/reference.h"

#include "attn/dropout.h"

// One row of one sequence.
typedef struct {
    const attn_batch *batch;
    const attn_sequence *sequence;
    int64_t query, head;
} row_id;

// One key, as that row sees it.
typedef struct {
    attn_key stored;
    attn_exact score;
    double slope; // d score / d q.k
    double kept;  // dropout's factor
} scored_key;

static inline attn_exact exactly(double value)
{
    return (attn_exact){value, fabs(value)};
}

// *sum += a * b
static inline void add(attn_exact *sum, attn_exact a, double b)
{
    sum->value += a.value * b;
    sum->magnitude += a.magnitude * fabs(b);
}

// The dot product of this row of `rows` with token 0, head 0 of `other`.
static attn_exact dot_product(row_id at, const attn_rows *rows, const attn_rows *other,
                              int64_t dims)
{
    attn_exact dot = {0};
    for (int64_t d = 0; d < dims; d++)
        add(&dot, exactly(attn_element(at.batch->dtype, rows, at.query, at.head, d)),
            attn_element(at.batch->kv.dtype, other, 0, 0, d));
    return dot;
}

static double bias_of(const attn_batch *batch, const attn_sequence *sequence, int64_t query,
                      int64_t head, int64_t key)
{
    return sequence->bias.data ? attn_element(batch->bias_dtype, &sequence->bias, query, head, key)
                               : 0;
}

// The window is spelled out, and not taken from attn_visible_keys, so that each checks the other.
bool attn_key_is_visible(const attn_batch *batch, const attn_sequence *sequence, int64_t query,
                         int64_t head, int64_t key)
{
    int64_t position = sequence->position + query;
    const attn_rows *mask = &sequence->mask;
    return key >= position - batch->options.left && key <= position + batch->options.right &&
           (!mask->data || attn_row(mask, query, head)[key * mask->dim_stride]) &&
           bias_of(batch, sequence, query, head, key) != -INFINITY;
}

// The score of a key that the query sees, given their q.k. `slope` receives d score / d q.k.
static attn_exact score_of(const attn_batch *batch, const attn_sequence *sequence, int64_t query,
                           int64_t head, int64_t key, attn_exact dot, double *slope)
{
    attn_exact score = {0};
    *slope = batch->options.scale;
    add(&score, dot, *slope);
    double cap = batch->options.softcap;
    if (cap != 0) {
        *slope /= pow(cosh(score.value / cap), 2);
        score.value = cap * tanh(score.value / cap);
    }
    double distance = fabs((double)(sequence->position + query - key));
    add(&score, exactly(attn_scalar(&sequence->slopes, query, head, 0)), -distance);
    add(&score, exactly(bias_of(batch, sequence, query, head, key)), 1);
    return score;
}

static double dropout_factor(row_id at, int64_t key)
{
    const attn_options *options = &at.batch->options;
    if (options->dropout == 0)
        return 1;
    uint32_t words[4][DROPOUT_LANES];
    dropout_bits(words, 1, at.batch->options.seed, at.batch, at.sequence, at.query, at.head, key);
    int64_t number = key / DROPOUT_LANES % DROPOUT_DRAWS;
    int32_t draw = (int32_t)(words[number / 2][0] >> 16 * (number % 2) & 0xffff);
    return draw >= dropout_threshold(options) ? dropout_rescale(options) : 0;
}

// False if the row does not see the key.
static bool score_key(row_id at, int64_t key, scored_key *found)
{
    if (!attn_key_is_visible(at.batch, at.sequence, at.query, at.head, key))
        return false;
    found->stored = attn_key_at(at.batch, at.sequence, at.head / attn_group_size(at.batch), key);
    attn_exact dot = dot_product(at, &at.sequence->q, &found->stored.k, at.batch->kv.head_dim);
    found->score = score_of(at.batch, at.sequence, at.query, at.head, key, dot, &found->slope);
    found->kept = dropout_factor(at, key);
    return true;
}

static double weight_of(const attn_reference_row *row, double score)
{
    return score == -INFINITY ? 0 : exp(score - row->max) / row->sum;
}

void attn_reference(const attn_batch *batch, const attn_sequence *sequence, int64_t query,
                    int64_t head, attn_reference_row *row)
{
    row_id at = {batch, sequence, query, head};
    double sink = attn_sink(batch, sequence, head);
    *row = (attn_reference_row){.max = sink};
    scored_key key;
    for (int64_t j = 0; j < sequence->keys; j++) {
        if (score_key(at, j, &key)) {
            row->max = fmax(row->max, key.score.value);
            row->largest_score = fmax(row->largest_score, key.score.magnitude);
        }
    }

    row->sum = sink == -INFINITY ? 0 : exp(sink - row->max);
    for (int64_t j = 0; j < sequence->keys; j++) {
        if (!score_key(at, j, &key))
            continue;
        double weight = exp(key.score.value - row->max);
        row->sum += weight;
        for (int64_t d = 0; d < batch->kv.v_head_dim; d++)
            add(&row->out[d], exactly(weight * key.kept),
                attn_element(batch->kv.dtype, &key.stored.v, 0, 0, d));
    }
    for (int64_t d = 0; d < batch->kv.v_head_dim && row->sum != 0; d++)
        row->out[d] = (attn_exact){row->out[d].value / row->sum, row->out[d].magnitude / row->sum};
}

static void add_row_gradients(row_id at, attn_reference_gradients *sums)
{
    const attn_batch *batch = at.batch;
    const attn_sequence *sequence = at.sequence;
    const attn_kv_shape *kv = &batch->kv;
    attn_reference_row row;
    attn_reference(batch, sequence, at.query, at.head, &row);
    sums->largest_score = fmax(sums->largest_score, row.largest_score);

    // What raising any one score does through the denominator: dlse - dO.O
    attn_exact common = exactly(attn_scalar(&sequence->d_lse, at.query, at.head, 0));
    for (int64_t d = 0; d < kv->v_head_dim; d++)
        add(&common, row.out[d],
            -attn_element(batch->dtype, &sequence->d_out, at.query, at.head, d));
    add(&sums->d_sinks[at.head], common, weight_of(&row, attn_sink(batch, sequence, at.head)));

    attn_exact *dq = sums->dq + (at.query * batch->heads + at.head) * kv->head_dim;
    scored_key key;
    for (int64_t j = 0; j < sequence->keys; j++) {
        if (!score_key(at, j, &key))
            continue;
        double weight = weight_of(&row, key.score.value);
        attn_exact *d_score =
            &sums->d_scores[(at.head * sequence->queries + at.query) * sequence->keys + j];
        add(d_score, common, weight);
        add(d_score, dot_product(at, &sequence->d_out, &key.stored.v, kv->v_head_dim),
            weight * key.kept);

        int64_t slot = j * kv->heads + at.head / attn_group_size(batch);
        for (int64_t d = 0; d < kv->head_dim; d++) {
            add(&dq[d], *d_score, key.slope * attn_element(kv->dtype, &key.stored.k, 0, 0, d));
            add(&sums->dk[slot * kv->head_dim + d], *d_score,
                key.slope * attn_element(batch->dtype, &sequence->q, at.query, at.head, d));
        }
        for (int64_t d = 0; d < kv->v_head_dim; d++)
            add(&sums->dv[slot * kv->v_head_dim + d], exactly(weight * key.kept),
                attn_element(batch->dtype, &sequence->d_out, at.query, at.head, d));
    }
}

void attn_reference_backward(const attn_batch *batch, const attn_sequence *sequence,
                             attn_reference_gradients *sums)
{
    for (int64_t query = 0; query < sequence->queries; query++)
        for (int64_t head = 0; head < batch->heads; head++)
            add_row_gradients((row_id){batch, sequence, query, head}, sums);
}
