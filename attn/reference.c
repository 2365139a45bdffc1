#include "attn/reference.h"

#include <math.h>

static double element(attn_dtype dtype, const attn_rows *rows, int64_t token, int64_t head,
                      int64_t dim)
{
    return attn_load(dtype, attn_row(rows, token, head) + dim * rows->dim_stride);
}

// Spelled out, rather than taken from attn_visible_keys, so that each checks the other.
static bool sees(const attn_options *options, int64_t position, int64_t key)
{
    return key >= position - options->left && key <= position + options->right;
}

void attn_reference(const attn_batch *batch, const attn_sequence *sequence, int64_t query,
                    int64_t head, attn_reference_row *row)
{
    const attn_kv_shape *kv = &batch->kv;
    int64_t kv_head = head / attn_group_size(batch);
    double scale = batch->options.scale;

    *row = (attn_reference_row){0};
    double absolute[ATTN_MAX_HEAD_DIM] = {0}; // P|V|
    double max = -INFINITY;
    double sum = 0;

    // The first pass finds the largest score, the second sums under it.
    for (int pass = 0; pass < 2; pass++) {
        for (int64_t key = 0; key < sequence->keys; key++) {
            if (!sees(&batch->options, sequence->position + query, key))
                continue;
            double score = 0;
            double magnitude = 0;
            for (int64_t d = 0; d < kv->head_dim; d++) {
                double term = scale * element(batch->dtype, &sequence->q, query, head, d) *
                              element(kv->dtype, &sequence->k, key, kv_head, d);
                score += term;
                magnitude += fabs(term);
            }
            if (pass == 0) {
                max = fmax(max, score);
                row->largest_score = fmax(row->largest_score, magnitude);
                continue;
            }
            double weight = exp(score - max);
            sum += weight;
            for (int64_t d = 0; d < kv->v_head_dim; d++) {
                double value = element(kv->dtype, &sequence->v, key, kv_head, d);
                row->out[d] += weight * value;
                absolute[d] += weight * fabs(value);
            }
        }
    }

    row->lse = max + log(sum);
    for (int64_t d = 0; d < kv->v_head_dim && sum != 0; d++) {
        row->out[d] /= sum;
        row->largest_out = fmax(row->largest_out, absolute[d] / sum);
    }
}
