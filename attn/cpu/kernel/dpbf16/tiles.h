// The tile interface (../tiles.h) on VDPBF16PS, the bf16 dot product of AVX512-BF16. In a bf16
// batch it computes Q K' and P V, and in backward Q K' and dO V'. All else is left to fp32/.
//
// The instruction does two FMAs, on the high halves and then on the low, and rounds after each. So
// it gives the bits of the fp32 tiles, except that it flushes subnormals to 0. It therefore gets
// only operands whose sums are free of subnormals. The fp32 tiles take, with the same result:
//
//   - tiny operands (see operands.h). One is the weight of a score that is 50 to 87 below its
//     row's largest, which ALiBi often has;
//   - keys and values whose elements are not contiguous;
//   - 8-bit keys in the caller's pages, in latent pages, or in pages of fewer than 16 tokens;
//   - in decode, bf16 keys that start inside a panel or end on half a pair.
//
// P is rounded to bf16 whichever tiles multiply it, so no result shows which way it went.
#pragma once

#include "attn/cpu/kernel/dpbf16/register_tile.h"
#include "attn/cpu/kernel/matmul.h"

// Compares the instruction with two FMAs, on sums that come out differently in any other order.
static bool tiles_self_test(void)
{
    vec_bits draws = __builtin_convertvector(vec_lane_numbers(), vec_bits);
    vec by_dpbf16 = vec_splat(0);
    vec by_fma = by_dpbf16;
    for (int step = 0; step < 64; step++) {
        draws = draws * 1664525 + 1013904223;
        vec_bits b = (draws & 0x87ff87ff) | 0x38003800; // from 2^-15 to 2, of either sign
        bf16_pair a = b[step % LANES];
        by_dpbf16 = dpbf16(by_dpbf16, a, (__m512i)b);
        by_fma = vec_fma(vec_splat(float_from_bits(a & 0xffff0000)), (vec)(b & 0xffff0000), by_fma);
        by_fma = vec_fma(vec_splat(float_from_bits(a << 16)), (vec)(b << 16), by_fma);
    }
    return !vec_true_lanes(by_dpbf16 != by_fma);
}

static int64_t tiles_scratch_bytes(const cpu_pass *pass)
{
    const attn_kv_shape *kv = &pass->batch->kv;
    int64_t dims = pass->backward ? dkv_floats(kv) : round_up(kv->head_dim, PANEL);
    return (int64_t)sizeof(dpbf16_scratch) + pass->tile_rows * dims * attn_dtype_size(ATTN_BF16);
}

INLINE bool tiles_may_round_p(void)
{
    return true;
}

// If it leaves q.packed NULL, the whole task runs on the fp32 tiles.
INLINE void tiles_pack_rows(task *t)
{
    bool backward = t->pass->backward;
    if (backward ? t->batch->dtype != ATTN_BF16 : !t->pass->rounds_p)
        return;
    dpbf16_scratch *scratch = t->scratch->tiles;
    scratch->p_has_tiny = false;
    if (is_quantised(&t->batch->kv))
        fill_byte_table(&scratch->table, t->batch->kv.format);
    bf16_pair *q = scratch->rows;
    bf16_pair *d_out = q + t->rows * t->dims / 2;
    if (pack_a(q, t->q, t->rows) && (!backward || pack_a(d_out, t->d_out, t->rows))) {
        t->q.packed = q;
        t->d_out.packed = d_out;
    }
}

INLINE void tiles_load_block(const task *t, kv_block *block)
{
    if (!t->q.packed)
        fp32_load_block(t, block);
    else if (open_block(t, MAX_ROWS_IN_PLACE, block) || dpbf16_pack_block(t, block))
        block->tile_state = t->scratch->tiles;
    else
        fp32_pack_block(t, block);
}

INLINE void tiles_load_backward_block(const task *t, backward_block *block)
{
    if (t->q.packed && dpbf16_pack_backward_block(t, block))
        block->for_s.tile_state = block->for_dp.tile_state = t->scratch->tiles;
    else
        fp32_load_backward_block(t, block);
}

INLINE void tiles_multiply(tile_product product, const tile_operands *op, int64_t rows,
                           int64_t squares)
{
    bool done = product != TILE_TRANSPOSED && op->block->tile_state &&
                (product == TILE_QK ? dpbf16_qk : dpbf16_pv)(op, rows, squares);
    if (!done)
        fp32_multiply(product, op, rows, squares);
}

// NOLINTNEXTLINE(readability-non-const-parameter): P is rounded through to_pack
INLINE void tiles_pack_p(const task *t, int64_t row, float *p, attn_span columns,
                         float *row_sum_error)
{
    if (!t->pass->rounds_p)
        return;
    dpbf16_scratch *scratch = t->scratch->tiles;
    const attn_kv_shape *kv = &t->batch->kv;
    p_row to_pack = {.floats = p,
                     .pairs = scratch->p[row],
                     .residual = t->sequence->saved.data ? scratch->p_residual[row] : NULL,
                     .v_scales = is_quantised(kv) ? t->scratch->scales + BLOCK_KEYS : NULL,
                     .rescale = byte_rescale(kv->format)};
    if (!round_and_pack_p(to_pack, columns, row_sum_error))
        scratch->p_has_tiny = true;
}

// Backward takes dO.O from the saved output, and large keys would blow P's rounding error up into a
// gradient. So that output also gets P's next 8 bits; and its last 8 if a bias or a sink, which may
// be fp32, could show them. The returned output gets neither, and keeps the bits of a decode step.
static void add_residual_pv(const task *t, const q_block *qb, matrix p, const kv_block *block,
                            matrix o)
{
    dpbf16_scratch *scratch = t->scratch->tiles;
    o.data += t->v_dims;
    for (int rounds = t->sequence->bias.data || t->sequence->sinks.data ? 2 : 1; rounds--;) {
        for (int64_t i = 0; i < qb->rows; i++)
            pack_residual((p_row){p.data + i * BLOCK_KEYS, scratch->p[i], scratch->p_residual[i]},
                          score_columns(qb, i));
        matmul_pv(qb, p, block, o);
    }
}

INLINE void tiles_add_pv(const task *t, const q_block *qb, kv_block *block, matrix o)
{
    dpbf16_scratch *scratch = t->scratch->tiles;
    if (block->tile_state && scratch->p_has_tiny)
        fp32_load_block(t, block);
    scratch->p_has_tiny = false;
    matrix p = {t->scratch->s, BLOCK_KEYS, .packed = scratch->p};
    matmul_pv(qb, p, block, o);
    if (t->pass->rounds_p && t->sequence->saved.data)
        add_residual_pv(t, qb, p, block, o);
}
