// The matrix products of a Q block and a KV block, as loops over register tiles. Each tile covers
// only the keys that its rows see. The inner loop moves along A, so that a piece of B stays in L1.
// S, P and their gradients are [BLOCK_ROWS, BLOCK_KEYS]. Other matrices have all the task's rows.
#pragma once

#include "attn/cpu/kernel/tiles.h"
#include "attn/cpu/kernel/unpacked_qk.h"

// S = scale Q K'. In backward also dP = dO V'.
static void matmul_qk(const q_block *qb, matrix q, const kv_block *block, float scale, float *s)
{
    if (block->format == UNPACKED) {
        unpacked_qk(qb, q, block, scale, s);
        return;
    }
    tile_operands op = {.a = q, .block = block, .c_pitch = BLOCK_KEYS, .scale = scale};
    int64_t width = tile_squares(qb->tile_rows) * PANEL;
    for (int64_t key = round_down(qb->keys.begin, PANEL); key < qb->keys.end; key += width) {
        for (int64_t row = 0; row < qb->rows; row += qb->tile_rows) {
            attn_span columns = attn_span_clip(qb->tile_keys[row], (attn_span){key, key + width});
            if (columns.begin == columns.end)
                continue;
            op.a_row = qb->first + row;
            op.c = s + row * BLOCK_KEYS;
            op.column = round_down(columns.begin, PANEL);
            for (int64_t dim = 0; dim < q.columns; dim = op.inner.end) {
                op.inner = chunk_from(dim, q.columns, qb->chunk);
                tiles_multiply(TILE_QK, &op, min64(qb->tile_rows, qb->rows - row),
                               ceil_div(columns.end - op.column, PANEL));
            }
        }
    }
}

static inline int64_t squares_from(int64_t column, int64_t width, int64_t columns)
{
    return ceil_div(min64(width, columns - column), PANEL);
}

// O += P V. In backward, dQ += dS K.
static void matmul_pv(const q_block *qb, matrix p, const kv_block *block, matrix o)
{
    tile_operands op = {.a = p, .block = block, .c_pitch = o.pitch};
    int64_t width = tile_squares(qb->tile_rows) * PANEL;
    for (op.column = 0; op.column < o.columns; op.column += width) {
        for (int64_t row = 0; row < qb->rows; row += qb->tile_rows) {
            op.a_row = row;
            op.c = o.data + (qb->first + row) * o.pitch;
            attn_span keys = qb->tile_keys[row];
            for (int64_t key = keys.begin; key < keys.end; key = op.inner.end) {
                op.inner = chunk_from(key, keys.end, qb->chunk);
                tiles_multiply(TILE_PV, &op, min64(qb->tile_rows, qb->rows - row),
                               squares_from(op.column, width, o.columns));
            }
        }
    }
}

// dV += P' dO, or dK += dS' Q. `dv` is [BLOCK_KEYS, pitch]. Every row of P must cover qb->keys.
static void matmul_transposed(const q_block *qb, matrix p, matrix d_out, float *dv, int64_t pitch)
{
    tile_operands op = {.a = p,
                        .b = d_out.data + qb->first * d_out.pitch,
                        .b_pitch = d_out.pitch,
                        .c_pitch = pitch};
    int64_t width = TILE_SQUARES * PANEL;
    for (op.column = 0; op.column < d_out.columns; op.column += width) {
        for (int64_t key = qb->keys.begin; key < qb->keys.end; key += TILE_ROWS) {
            op.a_row = key;
            op.c = dv + key * pitch;
            for (int64_t row = 0; row < qb->rows; row = op.inner.end) {
                op.inner = chunk_from(row, qb->rows, qb->chunk);
                tiles_multiply(TILE_TRANSPOSED, &op, min64(TILE_ROWS, qb->keys.end - key),
                               squares_from(op.column, width, d_out.columns));
            }
        }
    }
}
