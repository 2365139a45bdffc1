// How the CPU back end lays keys and values out, in pages and in its workspace.
//
// Kernels compute on panels. A panel is 16 consecutive keys of one KV head, as 16 x 16 squares:
//
//   K   [head_dim, padded to 16][16 keys]            lanes are keys: q.k needs no horizontal sum
//   V   [v_head_dim / 16, rounded up][16 keys][16]   lanes are dims
//
// One layer of a page is [kv_heads][page_size / 16] panels, so decoding reads pages as they lie.
// A page of fewer than 16 tokens is [kv_heads][page_size] rows, K then V, and is packed when read.
// Padding and unused slots hold anything; no result depends on them.
#pragma once

#include "attn/attn.h"

#define PANEL ((int64_t)16)
#define SQUARE (PANEL * PANEL)
#define CACHE_LINE ((int64_t)64)

// Where V starts in a panel, in elements.
static inline int64_t panel_values_offset(const attn_kv_shape *kv)
{
    return round_up(kv->head_dim, PANEL) * PANEL;
}

static inline int64_t panel_elements(const attn_kv_shape *kv)
{
    return panel_values_offset(kv) + round_up(kv->v_head_dim, PANEL) * PANEL;
}

static inline bool page_has_panels(int64_t page_size)
{
    return page_size >= PANEL;
}

// The bytes that one token of one KV head accounts for.
static inline int64_t page_slot_bytes(const attn_kv_shape *kv, int64_t page_size)
{
    int64_t elements =
        page_has_panels(page_size) ? panel_elements(kv) / PANEL : kv->head_dim + kv->v_head_dim;
    return elements * attn_dtype_size(kv->dtype);
}

// A key's row or, in a page of panels and for a key that is a multiple of 16, its panel.
static inline char *page_slot(const attn_batch *batch, const attn_sequence *sequence,
                              int64_t kv_head, int64_t key)
{
    int64_t size = batch->page_size;
    int64_t page = key >> __builtin_ctzl((uint64_t)size);
    return sequence->table.pages[page - sequence->table.first].memory + batch->layer_offset +
           (kv_head * size + (key & (size - 1))) * page_slot_bytes(&batch->kv, size);
}

// A key wherever it lies, unless that is a page of panels.
static inline attn_key key_in_rows(const attn_batch *batch, const attn_sequence *sequence,
                                   int64_t kv_head, int64_t key)
{
    if (!batch->page_size)
        return attn_key_at(batch, sequence, kv_head, key);
    int64_t size = attn_dtype_size(batch->kv.dtype);
    char *row = page_slot(batch, sequence, kv_head, key);
    return (attn_key){{.data = row, .dim_stride = size},
                      {.data = row + batch->kv.head_dim * size, .dim_stride = size}};
}
