// Validation: the rules for a call's tensors and options. A failure names the field, its value and
// the rule. batch.h and cache/step_view.h apply them; nothing downstream checks anything.
#pragma once

#include "attn/tensor.h"
#include "base/block_cache.h"

// The rank of q, k, v and out: [tokens, heads, dim] or [batch, tokens, heads, dim].
enum { ATTN_PACKED = 3, ATTN_DENSE = 4 };

// A call as the caller made it. Tensors have been through attn_tensor_bind; absent ones are NULL.
typedef struct {
    const attn_tensor *q, *k, *v, *out;
    const attn_tensor *lse;   // like out, without the last axis
    const attn_tensor *saved; // like out, but for the last axis; written in forward

    const attn_tensor *mask, *bias; // broadcast to [batch, heads, queries, keys]
    const attn_tensor *slopes;      // broadcast to [batch, heads]
    const attn_tensor *sinks;       // [heads]

    bool backward; // a backward call has `saved` and the gradients, and no `out` or `lse`
    const attn_tensor *d_out, *d_lse, *dq, *dk, *dv, *d_bias, *d_sinks;

    bool has_scale; // else 1 / sqrt(head_dim)
    float scale;
    bool causal;
    bool top_left; // the first query sits at the first key, not the last at the last
    int64_t window_left, window_right; // -1 for no limit
    float softcap, dropout;
    uint64_t seed;
    float k_scale, v_scale; // of fp8 k and v; 0 for 1

    block_cache *block_cache; // for its batch's memory, or NULL
} attn_call;

bool attn_check_kv_shape(const attn_kv_shape *kv, fault *why);

// Also fails if the tensor is absent.
bool attn_check_rank(const attn_tensor *tensor, const char *name, int rank, fault *why);

// `like` says where the expected dtype and shape come from.
bool attn_check_tensor(const attn_tensor *tensor, attn_dtype dtype, int rank, const int64_t *shape,
                       const char *like, fault *why);

// Checks k and v against each other, and gives their shape. Only `paged` ones can be fp8.
bool attn_check_keys(attn_kv_shape *kv, const attn_call *call, int rank, bool paged, fault *why);

// Checks q, the outputs and the options against batch->kv, and fills in the batch's other scalars.
bool attn_check_queries(attn_batch *batch, const attn_call *call, int rank, fault *why);

// Checks the mask, bias, slopes and sinks against [sequences, heads, max queries, max keys].
bool attn_check_score_inputs(const attn_call *call, const int64_t full[4], fault *why);
