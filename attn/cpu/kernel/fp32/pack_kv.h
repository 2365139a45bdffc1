// Packs a KV block into fp32 panels in scratch, from any dtype, strides and kind of page.
#pragma once

#include "attn/cpu/kernel/block.h"
#include "attn/cpu/kernel/quantised.h"
#include "attn/cpu/kernel/unpacked_qk.h"

// Zeroes the keys in `slots`, one bit each, of [dims / 16][16 keys][16].
static void clear_slots(float *squares, int64_t dims, uint32_t slots)
{
    for (; slots; slots &= slots - 1)
        for (int64_t dim = 0; dim < dims; dim += PANEL)
            clear_floats(squares + dim * PANEL + __builtin_ctz(slots) * PANEL, PANEL);
}

// `widen` for keys or values as they are stored. 8-bit ones come unscaled.
INLINE void widen_stored(const attn_kv_shape *kv, float *to, int64_t pitch, row_view row)
{
    if (is_quantised(kv))
        widen_bytes(kv->format, to, pitch, row.data, row.stride, row.count);
    else
        widen(kv->dtype, to, pitch, row);
}

// Widens the keys in `slots` of the 16 from key `first` on, and reads no others. `k` and the
// optional `v` are both [dims / 16][16 keys][16], like V in a panel. It loads any 8-bit scales too.
static void widen_keys(const task *t, float *k, float *v, int64_t first, uint32_t slots)
{
    const attn_kv_shape *kv = &t->batch->kv;
    for (uint32_t left = slots; left; left &= left - 1) {
        attn_key key = key_in_rows(t->batch, t->sequence, t->kv_head, first + __builtin_ctz(left));
        prefetch_row(row_at(&key.k, 0, 0, kv->head_dim));
        prefetch_row(row_at(&key.v, 0, 0, kv->v_head_dim));
    }
    for (; slots; slots &= slots - 1) {
        int64_t slot = __builtin_ctz(slots);
        attn_key key = key_in_rows(t->batch, t->sequence, t->kv_head, first + slot);
        widen_stored(kv, k + slot * PANEL, SQUARE, row_at(&key.k, 0, 0, kv->head_dim));
        if (v)
            widen_stored(kv, v + slot * PANEL, SQUARE, row_at(&key.v, 0, 0, kv->v_head_dim));
        if (is_quantised(kv))
            load_scales(t, &key, 0, first + slot);
    }
}

// Whether the keys are evenly spaced rows of whole squares in the caller's memory, as most are.
static bool are_regular(const task *t, attn_span keys)
{
    const attn_batch *batch = t->batch;
    const attn_sequence *sequence = t->sequence;
    int64_t size = element_bytes(&batch->kv);
    int64_t page_size = batch->caller_pages.size;
    return !batch->page_size && sequence->k.dim_stride == size && sequence->v.dim_stride == size &&
           (batch->kv.head_dim | batch->kv.v_head_dim) % PANEL == 0 &&
           (!page_size ||
            (sequence->first_slot + keys.begin) % page_size + attn_span_length(keys) <= page_size);
}

// The hardware prefetches adjacent rows well enough, unless they are too many for its caches.
static bool is_worth_prefetching(const task *t)
{
    const attn_rows *k = &t->sequence->k;
    double rows = (double)t->sequence->keys * (double)(t->batch->kv.heads * t->batch->count);
    return k->token_stride != t->dims * k->dim_stride || rows * (double)k->token_stride > 4 * MIB;
}

// The next panel's prefetches are spread among the shuffles. In one burst they would stall.
INLINE void pack_regular_panel_as(attn_dtype dtype, const task *t, attn_key key, float *k, float *v)
{
    int64_t size = attn_dtype_size(dtype);
    bool prefetches = is_worth_prefetching(t);
    for (int64_t slot = 0; slot < PANEL; slot += LANES) {
        for (int64_t dim = 0; dim < t->dims; dim += LANES) {
            for (int64_t i = 0; i < LANES && prefetches && dim * size % CACHE_LINE == 0; i++) {
                prefetch(attn_row(&key.k, PANEL + slot + i, 0) + dim * size);
                prefetch(attn_row(&key.v, PANEL + slot + i, 0) + min64(dim, t->v_dims - 1) * size);
            }
            transpose_square(dtype, k + dim * PANEL + slot, attn_row(&key.k, slot, 0) + dim * size,
                             key.k.token_stride);
        }
    }
    for (int64_t slot = 0; slot < PANEL && v; slot++)
        for (int64_t dim = 0; dim < t->v_dims; dim += LANES)
            vec_store(widened(v + slot * PANEL, SQUARE, dim),
                      vec_load_as(dtype, attn_row(&key.v, slot, 0) + dim * size));
}

// Packs 16 regular keys from `first` on, and unless `v` is NULL their values. In decode this is
// most of the work.
NOINLINE void pack_regular_panel(const task *t, float *k, float *v, int64_t first)
{
    const attn_kv_shape *kv = &t->batch->kv;
    attn_key key = attn_key_at(t->batch, t->sequence, t->kv_head, first);
    for (int64_t slot = 0; slot < PANEL && kv->callers_fp8; slot++)
        load_scales(t, &key, slot, first + slot);
    if (kv->callers_fp8)
        pack_regular_panel_as(ATTN_FP8, t, key, k, v);
    else if (kv->dtype == ATTN_F32)
        pack_regular_panel_as(ATTN_F32, t, key, k, v);
    else if (kv->dtype == ATTN_F16)
        pack_regular_panel_as(ATTN_F16, t, key, k, v);
    else
        pack_regular_panel_as(ATTN_BF16, t, key, k, v);
}

// Rows of fp32 values already have the layout that P V needs, and few queries cannot repay a copy.
static bool leave_values_in_rows(const task *t, kv_block *block)
{
    attn_span keys = span_of(block->visible);
    attn_span in_sequence = {block->first_key + keys.begin, block->first_key + keys.end};
    if (element_bytes(&t->batch->kv) != sizeof(float) || t->rows > MAX_ROWS_IN_PLACE ||
        gaps_in(block->visible) || !are_regular(t, in_sequence))
        return false;
    block->format = t->rows <= MAX_ROWS_UNPACKED ? UNPACKED : PACKED_K;
    block->in_rows = attn_key_at(t->batch, t->sequence, t->kv_head, in_sequence.begin);
    block->first_in_rows = keys.begin;
    block->is_far = is_worth_prefetching(t);
    return true;
}

// Packs a block that open_block has not left in place.
static void fp32_pack_block(const task *t, kv_block *block)
{
    const attn_kv_shape *kv = &t->batch->kv;
    key_set visible = block->visible;
    attn_span keys = span_of(visible);
    bool only_keys = leave_values_in_rows(t, block);
    if (block->format == UNPACKED)
        return;
    for (int64_t index = keys.begin / PANEL; index * PANEL < keys.end; index++) {
        float *packed = t->scratch->panels + index * panel_elements(kv);
        float *v = only_keys ? NULL : packed + block->v_offset;
        int64_t first = block->first_key + index * PANEL;
        if (page_has_panels(kv, t->batch->page_size)) {
            row_view panel = {(char *)block->panels[index], element_bytes(kv), panel_elements(kv)};
            widen_stored(kv, packed, PANEL, panel);
        } else if (slots_of(visible, index) == UINT16_MAX &&
                   are_regular(t, (attn_span){first, first + PANEL})) {
            pack_regular_panel(t, packed, v, first);
        } else {
            widen_keys(t, t->scratch->staging, v, first, slots_of(visible, index));
            transpose_rows(packed, t->scratch->staging, PANEL, SQUARE, t->dims);
        }
        clear_slots(packed + block->v_offset, t->v_dims, slots_of(gaps_in(visible), index));
        block->panels[index] = (const char *)packed;
    }
}

static void fp32_load_block(const task *t, kv_block *block)
{
    bool slow_to_convert = t->batch->kv.format == ATTN_FP8_E4M3 && !FP8_DEINTERLEAVE;
    if (!open_block(t, slow_to_convert ? MAX_ROWS_IN_PLACE / 2 : MAX_ROWS_IN_PLACE, block))
        fp32_pack_block(t, block);
}

// One panel of a backward_block, in scratch.
typedef struct {
    float *k_transposed; // [dims][16 keys]
    float *k;            // [dims / 16][16 keys][16]
    float *v_transposed; // [v_dims][16 keys]
} backward_panel;

// Gives the block's `index`th panel its memory.
INLINE backward_panel place_backward_panel(const task *t, backward_block *block, int64_t index)
{
    float *start = t->scratch->panels + index * PANEL * (2 * t->dims + t->v_dims);
    backward_panel panel = {start, start + PANEL * t->dims, start + 2 * PANEL * t->dims};
    block->for_s.panels[index] = (const char *)panel.k_transposed;
    block->for_dp.panels[index] = (const char *)panel.v_transposed;
    block->for_dq.panels[index] = (const char *)panel.k;
    return panel;
}

INLINE void widen_backward_panel(const task *t, const backward_block *block, int64_t index,
                                 float *k, float *v)
{
    widen_keys(t, k, v, block->first_key + index * PANEL, slots_of(block->visible, index));
    clear_slots(k, t->dims, slots_of(gaps_in(block->visible), index));
}

static void fp32_load_backward_block(const task *t, backward_block *block)
{
    attn_span keys = span_of(block->visible);
    for (int64_t index = keys.begin / PANEL; index * PANEL < keys.end; index++) {
        backward_panel panel = place_backward_panel(t, block, index);
        widen_backward_panel(t, block, index, panel.k, t->scratch->staging);
        transpose_rows(panel.k_transposed, panel.k, PANEL, SQUARE, t->dims);
        transpose_rows(panel.v_transposed, t->scratch->staging, PANEL, SQUARE, t->v_dims);
    }
}
