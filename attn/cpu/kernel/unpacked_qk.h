// S = scale Q K' for decode on the caller's own fp32 rows. A few queries cannot repay packing K, so
// each square of it is transposed in registers and used at once. The sums have the order, and so
// the bits, of the register tiles' (fp32/register_tile.h).
#pragma once

#include "attn/cpu/kernel/block.h"

enum { MAX_ROWS_UNPACKED = 4 };

// Adds the products over LANES dims from `dim` on, for LANES keys.
INLINE void add_unpacked_square(vec *sums, matrix q, const char *const *keys, int64_t dim, int rows)
{
    vec square[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++)
        square[i] = vec_load((const float *)keys[i] + dim);
    vec_transpose(square);
    UNROLL
    for (int i = 0; i < LANES; i++) {
        UNROLL
        for (int row = 0; row < rows; row++)
            sums[row] = vec_fma(vec_splat(q.data[row * q.pitch + dim + i]), square[i], sums[row]);
    }
}

INLINE void unpacked_qk_as(const q_block *qb, matrix q, const kv_block *block, float scale,
                           float *s, int rows)
{
    const attn_key *in = &block->in_rows;
    for (int64_t first = round_down(qb->keys.begin, LANES); first < qb->keys.end; first += LANES) {
        // Lanes outside the visible keys repeat one of those, so that no other row is read.
        const char *keys[LANES];
        UNROLL
        for (int i = 0; i < LANES; i++) {
            int64_t key = min64(max64(first + i, qb->keys.begin), qb->keys.end - 1);
            keys[i] = attn_row(&in->k, key - block->first_in_rows, 0);
        }
        for (int64_t chunk = 0; chunk < q.columns; chunk += qb->chunk) {
            vec sums[MAX_ROWS_UNPACKED] = {0};
            DO_NOT_UNROLL
            for (int64_t dim = chunk; dim < min64(chunk + qb->chunk, q.columns); dim += LANES) {
                int64_t offset = dim * (int64_t)sizeof(float);
                UNROLL
                for (int i = 0; i < LANES; i++)
                    prefetch(keys[i] + LANES * in->k.token_stride + offset);
                for (int i = 0; i < LANES && block->is_far; i++)
                    prefetch(attn_row(&in->v, first + i - block->first_in_rows, 0) + offset);
                add_unpacked_square(sums, q, keys, dim, rows);
            }
            UNROLL
            for (int row = 0; row < rows; row++) {
                float *to = s + row * BLOCK_KEYS + first;
                vec_store(to, chunk ? sums[row] * scale + vec_load(to) : sums[row] * scale);
            }
        }
    }
}

NOINLINE void unpacked_qk(const q_block *qb, matrix q, const kv_block *block, float scale, float *s)
{
    if (qb->rows == 1)
        unpacked_qk_as(qb, q, block, scale, s, 1);
    else if (qb->rows == 2)
        unpacked_qk_as(qb, q, block, scale, s, 2);
    else if (qb->rows == 3)
        unpacked_qk_as(qb, q, block, scale, s, 3);
    else
        unpacked_qk_as(qb, q, block, scale, s, 4);
}
