// The gate: turns a caller's tensors and options into a batch, or says which rule they break.
#pragma once

#include "attn/tensor.h"

// A call as the caller made it. Tensors have been through attn_tensor_place; absent ones are NULL.
//
// Tensors are packed, [tokens, heads, dim], or dense, [batch, tokens, heads, dim]. `lse` has the
// shape of `out` without the last axis.
typedef struct {
    const attn_tensor *q, *k, *v, *out, *lse;
    bool has_scale; // else 1 / sqrt(head_dim)
    float scale;
    bool causal;
    int64_t window_left, window_right; // -1 for no limit
} attn_call;

// Where each sequence starts in a packed tensor, and where the last one ends.
typedef struct {
    const int64_t *at;
    int64_t count;
} attn_offsets;

// A batch over the call's own k and v: packed if there are offsets, else dense.
// On success the caller frees it with attn_batch_free.
bool attn_batch_from_call(attn_batch *batch, const attn_call *call, attn_offsets cu_q,
                          attn_offsets cu_k, fault *why);

// The parts of the gate that the cache's steps share.

bool attn_check_kv_shape(const attn_kv_shape *kv, fault *why);

// `like` says where the expected dtype and shape come from.
bool attn_check_tensor(const attn_tensor *tensor, attn_dtype dtype, int rank, const int64_t *shape,
                       const char *like, fault *why);

// Checks q, out, lse and the options against batch->kv, and fills in the batch's other scalars.
bool attn_check_queries(attn_batch *batch, const attn_call *call, int rank, fault *why);

// Points a sequence at its rows: in a dense tensor those of batch entry `first_query` and
// `first_key`, in a packed one those from these tokens on.
void attn_sequence_bind(attn_sequence *sequence, const attn_call *call, int64_t first_query,
                        int64_t first_key);
