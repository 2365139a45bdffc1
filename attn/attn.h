// The batch: the one description of attention work that planners and back ends see.
//
// Dense, packed and paged calls all become an array of sequences and one set of options. Each
// sequence carries its own addresses, so sequences from different buffers can share a batch.
// Batches come only from batch.h and cache/step_view.h; everything downstream trusts them.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "attn/dtype.h"
#include "base/arith.h"

#define ATTN_MAX_HEAD_DIM 576
#define ATTN_MAX_HEADS ((int64_t)1 << 20)
#define ATTN_MAX_SEQUENCES ((int64_t)1 << 20)
// Small enough that tokens x heads, and any sum of positions and windows, fit in 64 bits.
#define ATTN_MAX_TOKENS ((int64_t)1 << 40)
// A window side that hides nothing.
#define ATTN_UNLIMITED (2 * ATTN_MAX_TOKENS)

// The half-open range [begin, end).
typedef struct {
    int64_t begin, end;
} attn_span;

// One sequence's part of a tensor, [tokens, heads, dim]. Strides are in bytes, of either sign.
typedef struct {
    char *data;
    int64_t token_stride, head_stride, dim_stride;
} attn_rows;

// A page of the KV cache, as in PagedAttention: `page_size` tokens of every layer in its layer
// group. Its back end chooses the layout.
typedef struct {
    char *memory;
    struct page_slab *slab; // private to the page pool
} attn_page;

// A sequence's page table (vLLM's block table). pages[i] is logical page first + i: the pages that
// a sliding window has left behind are gone.
typedef struct {
    attn_page *pages;
    int64_t first;
} attn_page_table;

// What forward saves for backward, for each row: row_max, row_sum, and then the output, unrounded
// and before dropout's rescaling. The first two stay apart because at scores of 1e8 their
// log-sum-exp has lost the sum. A row that saw no key has the row_sum 0.
enum { ATTN_SAVED_MAX, ATTN_SAVED_SUM, ATTN_SAVED_OUT };

// Under context parallelism a shard holds only some of a sequence's keys: stripes of 2^width_bits
// positions, the first at `first`, with a `gap` after each. Zeroed, key j is at position j. Only
// the CUDA back end supports anything else.
typedef struct {
    int64_t first, width_bits, gap;
} attn_stripes;

// An optional tensor that is absent has NULL `data`. A broadcast axis has the stride 0.
typedef struct {
    int64_t queries, keys;
    int64_t position; // of the first query among the keys; negative if it precedes them all
    int64_t index;    // in the caller's batch, for dropout and reports
    attn_rows q;      // [queries, heads, head_dim]
    attn_rows out;    // [queries, heads, v_head_dim]
    attn_rows lse;    // [queries, heads], fp32; optional
    attn_rows saved;  // [queries, heads, ATTN_SAVED_OUT + v_head_dim]: softmax state and fp32
                      // output, kept for backward; optional in forward

    // [keys, kv_heads, head_dim] and [keys, kv_heads, v_head_dim], unless the keys are paged.
    attn_rows k, v;
    attn_stripes stripes;
    // In a cache's pages: k and v are the new tokens, which `append` stores from `position` on.
    attn_page_table table;
    // In the caller's pages: k and v are page 0, and key j is in slot first_slot + j of page_ids.
    const int64_t *page_ids;
    int64_t first_slot;

    attn_rows mask, bias;    // [queries, heads, keys]; optional
    attn_rows slopes, sinks; // [queries, heads]; optional; ALiBi's slopes are fp32

    // Backward only: the gradients of out, lse, q, k and v, in their shapes. d_lse is optional.
    attn_rows d_out, d_lse, dq, dk, dv;

    // Only in a shard's batch, where this may be a piece of a sequence: the CUDA kernel family that
    // the whole sequence would run on, as a set with one bit.
    unsigned families;
} attn_sequence;

// How a cache stores an element. Snapshots hold these numbers, so append only.
typedef enum { ATTN_UNQUANTISED, ATTN_FP8_E4M3, ATTN_INT8 } attn_kv_format;

// What one layer keeps per token.
typedef struct {
    attn_dtype dtype; // of q, and of any keys and values that the caller gives unquantised
    int64_t heads, head_dim, v_head_dim;

    // In a cache, or with `callers_fp8`.
    attn_kv_format format;
    float k_scale, v_scale; // of an 8-bit format, or 0 for one per token and head: see quantise.h
    bool latent;            // MLA: the value is the key's first v_head_dim elements, stored once
    // k and v are ATTN_FP8 in the caller's pages. Unlike a cache's, those rows have no padding and
    // no scales of their own, and their bytes can be NaN.
    bool callers_fp8;
} attn_kv_shape;

typedef struct {
    float scale;
    // The window: a query at position p sees keys p - left to p + right. Causal means right = 0.
    int64_t left, right;
    float softcap; // 0 for none
    float dropout; // the chance that a weight is dropped
    uint64_t seed;
} attn_options;

// [sequences, heads, queries, keys], where an axis of size 1 is broadcast. Strides are in bytes.
typedef struct {
    char *data;
    int64_t shape[4], strides[4];
} attn_grid;

// A call's tensors.
typedef enum {
    ATTN_Q,
    ATTN_K,
    ATTN_V,
    ATTN_OUT,
    ATTN_LSE,
    ATTN_SAVED,
    ATTN_MASK,
    ATTN_BIAS,
    ATTN_SLOPES,
    ATTN_SINKS,
    ATTN_D_OUT,
    ATTN_D_LSE,
    ATTN_DQ,
    ATTN_DK,
    ATTN_DV,
    ATTN_D_BIAS,
    ATTN_D_SINKS,
    ATTN_ROLES
} attn_role;

// Two batches can be coalesced if the fields that apply to all sequences agree: see coalesce.h.
typedef struct {
    attn_dtype dtype; // of q and out, and of their gradients
    attn_dtype bias_dtype, sinks_dtype;
    int64_t heads; // a multiple of kv.heads
    attn_kv_shape kv;
    attn_options options;
    attn_sequence *sequences;
    int64_t count, capacity;
    uint32_t on_device; // bit i is set if the tensor of role i is in device memory
    int gpu;            // which of the back end's GPUs holds all those tensors

    int64_t page_size;    // of a cache's pages; 0 if the keys are not in a cache
    int64_t layer_offset; // of this layer within a page, in bytes
    struct {
        int64_t size;               // 0 if the keys are not in the caller's pages
        int64_t k_stride, v_stride; // from page to page, in bytes
        int64_t *ids;               // what the sequences' page_ids point into
    } caller_pages;

    // Backward only, and optional. They are sums over the sequences that share a bias or a sink.
    attn_grid d_bias;
    attn_rows d_sinks; // [1, heads]

    // Only in a shard's batch, on CUDA.
    int64_t first_head; // of this shard, among the caller's heads; for dropout
    // Its results are partial, to be merged across shards. Forward then leaves each row's softmax
    // state in `saved` and nothing else, and backward adds to gradients in fp32.
    bool partial;
} attn_batch;

HOST_DEVICE char *attn_row(const attn_rows *rows, int64_t token, int64_t head)
{
    return rows->data + token * rows->token_stride + head * rows->head_stride;
}

// An element of a floating tensor.
static inline float attn_element(attn_dtype dtype, const attn_rows *rows, int64_t token,
                                 int64_t head, int64_t dim)
{
    return attn_load(dtype, attn_row(rows, token, head) + dim * rows->dim_stride);
}

// An element of an optional fp32 [queries, heads].
static inline float attn_scalar(const attn_rows *rows, int64_t query, int64_t head, float absent)
{
    return rows->data ? attn_element(ATTN_F32, rows, query, head, 0) : absent;
}

// A head's attention sink, or -inf if there is none.
static inline float attn_sink(const attn_batch *batch, const attn_sequence *sequence, int64_t head)
{
    return sequence->sinks.data ? attn_element(batch->sinks_dtype, &sequence->sinks, 0, head, 0)
                                : -__builtin_inff();
}

// One key and its value. Each is token 0, head 0 of its rows.
typedef struct {
    attn_rows k, v;
} attn_key;

// Finds a key in the caller's memory, paged or not.
static inline attn_key attn_key_at(const attn_batch *batch, const attn_sequence *sequence,
                                   int64_t kv_head, int64_t key)
{
    attn_key found = {sequence->k, sequence->v};
    if (batch->caller_pages.size) {
        int64_t slot = sequence->first_slot + key;
        int64_t page = sequence->page_ids[slot / batch->caller_pages.size];
        found.k.data += page * batch->caller_pages.k_stride;
        found.v.data += page * batch->caller_pages.v_stride;
        key = slot % batch->caller_pages.size;
    }
    found.k.data = attn_row(&found.k, key, kv_head);
    found.v.data = attn_row(&found.v, key, kv_head);
    return found;
}

// The GQA group size: how many query heads share each KV head.
static inline int64_t attn_group_size(const attn_batch *batch)
{
    return batch->heads / batch->kv.heads;
}

HOST_DEVICE int64_t attn_key_position(const attn_stripes *stripes, int64_t key)
{
    return stripes->first + key + (key >> stripes->width_bits) * stripes->gap;
}

// How many keys have a position below this one, ignoring the sequence's length.
HOST_DEVICE int64_t attn_keys_before(const attn_stripes *stripes, int64_t position)
{
    int64_t distance = max64(position - stripes->first, 0);
    if (stripes->gap == 0)
        return distance;
    int64_t width = (int64_t)1 << stripes->width_bits;
    int64_t period = width + stripes->gap;
    return distance / period * width + min64(distance % period, width);
}

// The keys in a query's window. Neither end ever moves back as `query` grows.
HOST_DEVICE attn_span attn_visible_keys(const attn_batch *batch, const attn_sequence *sequence,
                                        int64_t query)
{
    int64_t position = sequence->position + query;
    int64_t begin = attn_keys_before(&sequence->stripes, position - batch->options.left);
    int64_t end = attn_keys_before(&sequence->stripes, position + batch->options.right + 1);
    return (attn_span){min64(begin, sequence->keys), min64(end, sequence->keys)};
}

// The visible key range of some queries: the union of their windows.
HOST_DEVICE attn_span attn_visible_key_range(const attn_batch *batch, const attn_sequence *sequence,
                                             attn_span queries)
{
    return queries.begin == queries.end
               ? (attn_span){0}
               : (attn_span){attn_visible_keys(batch, sequence, queries.begin).begin,
                             attn_visible_keys(batch, sequence, queries.end - 1).end};
}

static inline attn_span attn_all_visible_keys(const attn_batch *batch,
                                              const attn_sequence *sequence)
{
    return attn_visible_key_range(batch, sequence, (attn_span){0, sequence->queries});
}

// The queries whose windows hold any of `keys`, which must not be empty.
HOST_DEVICE attn_span attn_visible_query_range(const attn_batch *batch,
                                               const attn_sequence *sequence, attn_span keys)
{
    int64_t first = attn_key_position(&sequence->stripes, keys.begin) - sequence->position;
    int64_t last = attn_key_position(&sequence->stripes, keys.end - 1) - sequence->position;
    return (attn_span){clamp64(first - batch->options.right, 0, sequence->queries),
                       clamp64(last + batch->options.left + 1, 0, sequence->queries)};
}

HOST_DEVICE int64_t attn_span_length(attn_span span)
{
    return span.end - span.begin;
}

// The part of `span` inside `bounds`. If there is none, begin equals end.
HOST_DEVICE attn_span attn_span_clip(attn_span span, attn_span bounds)
{
    return (attn_span){clamp64(span.begin, bounds.begin, bounds.end),
                       clamp64(span.end, bounds.begin, bounds.end)};
}

// A sequence's part of a tensor. The roles before ATTN_D_BIAS have one.
attn_rows *attn_sequence_rows(const attn_sequence *sequence, attn_role role);

// Frees what a batch owns, which is its arrays of sequences and page ids.
void attn_batch_free(attn_batch *batch);
