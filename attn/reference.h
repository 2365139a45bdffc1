// Attention as plain loops in fp64: the specification, and the oracle of the tests. No request runs
// on it. It takes any batch whose keys are not in a cache's pages.
#pragma once

#include "attn/attn.h"

// A result, and its magnitude: what it would be if every term of its sums were positive. Error
// bounds are relative to the magnitude.
typedef struct {
    double value, magnitude;
} attn_exact;

// Whether the query sees the key: it is in the window, not masked, and its bias is not -inf.
bool attn_key_is_visible(const attn_batch *batch, const attn_sequence *sequence, int64_t query,
                         int64_t head, int64_t key);

typedef struct {
    attn_exact out[ATTN_MAX_HEAD_DIM]; // [v_head_dim]; zeros if the row sees no key
    double max, sum;                   // of the scores and the sink, and of e^(each - max)
    double largest_score;              // in magnitude
} attn_reference_row;

// One query head's result for one query. Its log-sum-exp is max + log(sum).
void attn_reference(const attn_batch *batch, const attn_sequence *sequence, int64_t query,
                    int64_t head, attn_reference_row *row);

typedef struct {
    attn_exact *dq;       // [queries, heads, head_dim]
    attn_exact *dk, *dv;  // [keys, kv_heads, dim]
    attn_exact *d_scores; // [heads, queries, keys]: the gradient of a bias that is not broadcast
    attn_exact *d_sinks;  // [heads]
    double largest_score;
} attn_reference_gradients;

// Adds one sequence's gradients to `sums`.
void attn_reference_backward(const attn_batch *batch, const attn_sequence *sequence,
                             attn_reference_gradients *sums);
