// Moving data between the caller's rows, of any dtype and strides, and the kernels' fp32.
#pragma once

#include "attn/cpu/kernel.h"
#include "attn/cpu/vec.h"

// A row of `count` elements, `stride` bytes apart.
typedef struct {
    char *data;
    int64_t stride, count;
} row_view;

INLINE void widen_as(attn_dtype dtype, float *to, int64_t pitch, row_view row)
{
    int64_t size = attn_dtype_size(dtype);
    uint64_t whole = row.stride == size ? (uint64_t)round_down(row.count, LANES) : 0;
    for (uint64_t i = 0; i < whole; i += LANES)
        vec_store(to + i / PANEL * pitch + i % PANEL, vec_load_as(dtype, row.data + i * size));
    for (int64_t i = (int64_t)whole; i < row.count; i++)
        to[i / PANEL * pitch + i % PANEL] = attn_load(dtype, row.data + i * row.stride);
}

// Element i goes to to[i / 16 * pitch + i % 16], so a pitch of 16 makes a plain copy.
static void widen(attn_dtype dtype, float *to, int64_t pitch, row_view row)
{
    if (dtype == ATTN_F32)
        widen_as(ATTN_F32, to, pitch, row);
    else if (dtype == ATTN_F16)
        widen_as(ATTN_F16, to, pitch, row);
    else
        widen_as(ATTN_BF16, to, pitch, row);
}

INLINE void narrow_as(attn_dtype dtype, row_view row, const float *from)
{
    int64_t size = attn_dtype_size(dtype);
    int64_t whole = row.stride == size ? round_down(row.count, LANES) : 0;
    for (int64_t i = 0; i < whole; i += LANES)
        vec_store_as(dtype, row.data + i * size, vec_load(from + i));
    for (int64_t i = whole; i < row.count; i++)
        attn_store(dtype, row.data + i * row.stride, from[i]);
}

static void narrow(attn_dtype dtype, row_view row, const float *from)
{
    if (dtype == ATTN_F32)
        narrow_as(ATTN_F32, row, from);
    else if (dtype == ATTN_F16)
        narrow_as(ATTN_F16, row, from);
    else
        narrow_as(ATTN_BF16, row, from);
}

static inline row_view row_at(const attn_rows *rows, int64_t token, int64_t head, int64_t count)
{
    return (row_view){attn_row(rows, token, head), rows->dim_stride, count};
}

// [16, dims] to [dims, 16]. dims is a multiple of 16.
static void transpose_panel(float *to, const float *rows, int64_t dims)
{
    for (int64_t dim = 0; dim < dims; dim += LANES) {
        for (int64_t key = 0; key < PANEL; key += LANES) {
            vec square[LANES];
            UNROLL
            for (int i = 0; i < LANES; i++)
                square[i] = vec_load(rows + (key + i) * dims + dim);
            vec_transpose(square);
            UNROLL
            for (int i = 0; i < LANES; i++)
                vec_store(to + (dim + i) * PANEL + key, square[i]);
        }
    }
}

// Fills in `keys`, which all lie in one panel, of an fp32 panel. Its other slots hold anything.
static void pack_panel(float *panel, const attn_batch *batch, const attn_sequence *sequence,
                       int64_t kv_head, attn_span keys, float *staging)
{
    const attn_kv_shape *kv = &batch->kv;
    int64_t size = attn_dtype_size(kv->dtype);
    if (page_has_panels(batch->page_size)) {
        char *stored = page_slot(batch, sequence, kv_head, round_down(keys.begin, PANEL));
        widen(kv->dtype, panel, PANEL, (row_view){stored, size, panel_elements(kv)});
        return;
    }

    int64_t dims = round_up(kv->head_dim, PANEL);
    for (int64_t key = keys.begin; key < keys.end; key++) {
        row_view k;
        row_view v;
        if (batch->page_size) {
            k = (row_view){page_slot(batch, sequence, kv_head, key), size, kv->head_dim};
            v = (row_view){k.data + kv->head_dim * size, size, kv->v_head_dim};
        } else {
            k = row_at(&sequence->k, key, kv_head, kv->head_dim);
            v = row_at(&sequence->v, key, kv_head, kv->v_head_dim);
        }
        widen(kv->dtype, staging + key % PANEL * dims, PANEL, k);
        widen(kv->dtype, panel + panel_values_offset(kv) + key % PANEL * PANEL, SQUARE, v);
    }
    transpose_panel(panel, staging, dims);
}
