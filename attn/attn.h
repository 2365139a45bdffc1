// The batch: the one description of attention work that planners and back ends see.
//
// Dense, packed and paged calls all become an array of sequences and one set of options. Each
// sequence carries its own addresses, so sequences from different buffers can share a batch.
// Batches come only from validate.h and cache/step.h; everything downstream trusts them.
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

// A page holds `page_size` tokens of every layer in its group, laid out as its back end likes.
typedef struct {
    char *memory;
    struct page_slab *slab; // the pool's business
} attn_page;

// pages[i] is logical page first + i. The front is missing once a window has slid past it.
typedef struct {
    attn_page *pages;
    int64_t first;
} attn_page_table;

typedef struct {
    int64_t queries, keys;
    int64_t position; // of the first query among the keys; negative if it precedes them all
    attn_rows q;      // [queries, heads, head_dim]
    attn_rows out;    // [queries, heads, v_head_dim]
    attn_rows lse;    // [queries, heads], fp32; data is NULL if it is not wanted
    // Unpaged: the keys and values, [keys, kv_heads, dim].
    // Paged: the new tokens that `append` stores from `position` on, [queries, kv_heads, dim].
    attn_rows k, v;
    attn_page_table table;
} attn_sequence;

// What one layer keeps per token.
typedef struct {
    attn_dtype dtype;
    int64_t heads, head_dim, v_head_dim;
} attn_kv_shape;

typedef struct {
    float scale;
    // A query at position p sees keys p - left to p + right. Causal means right = 0.
    int64_t left, right;
} attn_options;

typedef struct {
    attn_dtype dtype; // of q and out
    int64_t heads;    // a multiple of kv.heads
    attn_kv_shape kv;
    attn_options options;
    int64_t page_size;    // 0 if the batch is not paged
    int64_t layer_offset; // of this layer's bytes within each page
    attn_sequence *sequences;
    int64_t count;
} attn_batch;

static inline char *attn_row(const attn_rows *rows, int64_t token, int64_t head)
{
    return rows->data + token * rows->token_stride + head * rows->head_stride;
}

// How many query heads share each KV head.
static inline int64_t attn_group_size(const attn_batch *batch)
{
    return batch->heads / batch->kv.heads;
}

// The keys that a query sees. Neither end ever moves back as `query` grows.
static inline attn_span attn_visible_keys(const attn_batch *batch, const attn_sequence *sequence,
                                          int64_t query)
{
    int64_t position = sequence->position + query;
    return (attn_span){clamp64(position - batch->options.left, 0, sequence->keys),
                       clamp64(position + batch->options.right + 1, 0, sequence->keys)};
}

static inline int64_t attn_span_length(attn_span span)
{
    return span.end - span.begin;
}

// The part of `span` inside `bounds`. If there is none, begin equals end.
static inline attn_span attn_span_clip(attn_span span, attn_span bounds)
{
    return (attn_span){clamp64(span.begin, bounds.begin, bounds.end),
                       clamp64(span.end, bounds.begin, bounds.end)};
}

// Frees what a batch owns, which is its array of sequences.
void attn_batch_free(attn_batch *batch);
