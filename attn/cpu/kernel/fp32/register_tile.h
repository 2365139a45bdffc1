// Register tiles on fp32 FMAs: the GEMM microkernels. Each adds up outer products, a line of B
// times one broadcast element of A for each row, so every sum runs in ascending order.
#pragma once

#include "attn/cpu/kernel/tiles.h"

// ---- Reading B ----

// Vectors in a line, which is one row of a 16 x 16 square.
enum { LINE_VECS = PANEL / LANES };

INLINE attn_dtype format_dtype(panel_format format)
{
    return format == PAGED_BF16 ? ATTN_BF16 : format == PAGED_F16 ? ATTN_F16 : ATTN_F32;
}

INLINE int64_t format_bytes(panel_format format)
{
    return format == PAGED_FP8 || format == PAGED_INT8 ? 1 : attn_dtype_size(format_dtype(format));
}

// An fp8 square as fp16, deinterleaved into its even columns and its odd. The lines of each half
// are as many bytes apart as the square's. See FP8_DEINTERLEAVE in vec/avx2.h.
typedef struct {
    char even[SQUARE], odd[SQUARE];
} deinterleaved_square;

INLINE bool is_deinterleaved(panel_format format)
{
    return FP8_DEINTERLEAVE && format == PAGED_FP8;
}

INLINE void deinterleave(deinterleaved_square *to, const char *square)
{
    (void)to, (void)square;
#if FP8_DEINTERLEAVE
    _Static_assert(LINE_VECS == 2, "a line is one vector from each half");
    UNROLL
    for (int64_t i = 0; i < SQUARE; i += sizeof(vec))
        vec_deinterleave_fp8(to->even + i, to->odd + i, square + i);
    __asm__("" : "+m"(*to)); // or the compiler would widen them from their registers
#endif
}

// If deinterleaved, `from` is in the even half, and the line is its even columns and then its odd.
INLINE void load_line(panel_format format, vec line[LINE_VECS], const char *from)
{
    UNROLL
    for (int64_t i = 0; i < LINE_VECS; i++) {
        const char *part = from + i * LANES * format_bytes(format);
        line[i] = is_deinterleaved(format) ? vec_load_f16(from + i * SQUARE)
                  : format == PAGED_FP8    ? vec_load_fp8(part)
                  : format == PAGED_INT8   ? vec_load_int8(part)
                                           : vec_load_as(format_dtype(format), part);
    }
}

// ---- Accumulators ----

typedef struct {
    vec at[TILE_ROWS][MAX_SQUARES * LINE_VECS];
} accumulator;

INLINE void clear_accumulator(accumulator *acc, int rows, int squares)
{
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int i = 0; i < squares * LINE_VECS; i++)
            acc->at[row][i] = vec_splat(0);
    }
}

// C = scale * acc, or +=.
INLINE void store_scaled(const tile_operands *op, accumulator *acc, float scale, bool add,
                         panel_format format, int rows, int squares)
{
    float *c = op->c + op->column;
    int64_t pitch = op->c_pitch;
    UNROLL
    for (int row = 0; row < rows; row++, c += pitch) {
        vec *sums = acc->at[row];
        UNROLL
        for (int64_t i = 0; i < (int64_t)squares * LINE_VECS; i++) {
            if (is_deinterleaved(format) && i % 2 == 0)
                vec_zip(sums[i], sums[i + 1], &sums[i], &sums[i + 1]);
            vec value = sums[i] * scale;
            if (add)
                value += vec_load(c + i * LANES);
            vec_store(c + i * LANES, value);
        }
    }
}

INLINE void store_accumulator(tile_product product, const tile_operands *op, accumulator *acc,
                              panel_format format, int rows, int squares)
{
    if (product != TILE_QK)
        store_scaled(op, acc, 1, true, format, rows, squares);
    else if (op->inner.begin > 0)
        store_scaled(op, acc, op->scale, true, format, rows, squares);
    else
        store_scaled(op, acc, op->scale, false, format, rows, squares);
}

// ---- The inner loop ----

// Where a tile's operands are at step 0 of its sum, and how far they move with each step.
typedef struct {
    const float *a;
    int64_t a_pitch, a_step;
    const char *b[MAX_SQUARES];
    const char *upcoming[MAX_SQUARES]; // in pages: what to prefetch in step with `b`
    int64_t b_step;                    // in bytes
} tile_cursor;

// Points the cursor's `i`th square at the line that is `offset` elements into a panel.
INLINE void seek_panel(tile_cursor *at, int i, const kv_block *block, panel_format format,
                       uint64_t panel, int64_t offset)
{
    at->b[i] = block->panels[panel] + offset * format_bytes(format);
    if (format != PACKED)
        at->upcoming[i] = block->upcoming[panel] + offset * format_bytes(format);
    at->b_step = PANEL * format_bytes(format);
}

INLINE void add_outer_product(accumulator *acc, const tile_cursor *at, int64_t step,
                              panel_format format, int rows, int squares)
{
    vec b[MAX_SQUARES * LINE_VECS] = {0};
    UNROLL
    for (int64_t i = 0; i < squares; i++)
        load_line(format, b + i * LINE_VECS, at->b[i] + step * at->b_step);
    UNROLL
    for (int row = 0; row < rows; row++) {
        vec a = vec_splat(at->a[row * at->a_pitch + step * at->a_step]);
        UNROLL
        for (int i = 0; i < squares * LINE_VECS; i++)
            acc->at[row][i] = vec_fma(a, b[i], acc->at[row][i]);
    }
}

// A burst is this many steps, which read a whole number of cache lines in any format.
enum { BURST = CACHE_LINE / PANEL };

// Pages come from DRAM, so reading a cache line prefetches the same line of an upcoming panel.
INLINE void add_burst(accumulator *acc, const tile_cursor *at, int64_t step, panel_format format,
                      int rows, int squares)
{
    UNROLL
    for (int i = 0; i < squares; i++) {
        UNROLL
        for (int64_t line = 0; line < format_bytes(format); line++)
            prefetch(at->upcoming[i] + step * at->b_step + line * CACHE_LINE);
    }
    // Loop overhead is much of a small tile's work. Unrolled, a large tile would spill.
    if (rows * squares * LINE_VECS <= 8) {
        UNROLL
        for (int i = 0; i < BURST; i++)
            add_outer_product(acc, at, step + i, format, rows, squares);
        return;
    }
    DO_NOT_UNROLL
    for (int i = 0; i < BURST; i++)
        add_outer_product(acc, at, step + i, format, rows, squares);
}

// To deinterleave, the cursor must be at a square's first line, and the steps stay in that square.
INLINE void add_outer_products(accumulator *acc, tile_cursor *at, attn_span steps,
                               panel_format format, int rows, int squares)
{
    deinterleaved_square halves[MAX_SQUARES];
    if (is_deinterleaved(format)) {
        UNROLL
        for (int i = 0; i < squares; i++) {
            deinterleave(&halves[i], at->b[i]);
            at->b[i] = (const char *)&halves[i];
        }
    }
    int64_t step = steps.begin;
    if (format != PACKED) {
        DO_NOT_UNROLL
        for (; step + BURST <= steps.end; step += BURST)
            add_burst(acc, at, step, format, rows, squares);
    }
    DO_NOT_UNROLL
    for (; step < steps.end; step++)
        add_outer_product(acc, at, step, format, rows, squares);
}

// ---- The three products ----

INLINE void add_qk(accumulator *acc, const tile_operands *op, panel_format format, int rows,
                   int squares)
{
    const float *q = op->a.data + op->a_row * op->a.pitch;
    int64_t end = op->inner.end;
    for (int64_t dim = op->inner.begin, dims; dim < end; dim += dims) {
        dims = is_deinterleaved(format) ? min64(PANEL, end - dim) : end - dim;
        tile_cursor at = {q + dim, op->a.pitch, 1};
        UNROLL
        for (int i = 0; i < squares; i++)
            seek_panel(&at, i, op->block, format, (uint64_t)op->column / PANEL + i, dim * PANEL);
        add_outer_products(acc, &at, (attn_span){0, dims}, format, rows, squares);
    }
}

INLINE void add_pv(accumulator *acc, const tile_operands *op, panel_format format, int rows,
                   int squares)
{
    const float *p = op->a.data + op->a_row * BLOCK_KEYS;
    int64_t corner = op->block->v_offset + op->column * PANEL;
    int64_t end = op->inner.end;
    for (int64_t key = op->inner.begin & -PANEL, slot = op->inner.begin - key; key < end;
         key += PANEL, slot = 0) {
        tile_cursor at = {p + key, BLOCK_KEYS, 1};
        UNROLL
        for (int i = 0; i < squares; i++)
            seek_panel(&at, i, op->block, format, (uint64_t)key / PANEL, corner + i * SQUARE);
        add_outer_products(acc, &at, (attn_span){slot, min64(PANEL, end - key)}, format, rows,
                           squares);
    }
}

INLINE void add_pv_from_rows(accumulator *acc, const tile_operands *op, int rows, int squares)
{
    const kv_block *block = op->block;
    tile_cursor at = {op->a.data + op->a_row * BLOCK_KEYS + op->inner.begin, BLOCK_KEYS, 1,
                      .b_step = block->in_rows.v.token_stride};
    const char *row = attn_row(&block->in_rows.v, op->inner.begin - block->first_in_rows, 0);
    UNROLL
    for (int i = 0; i < squares; i++)
        at.b[i] = row + (op->column + i * PANEL) * (int64_t)sizeof(float);
    add_outer_products(acc, &at, (attn_span){0, attn_span_length(op->inner)}, PACKED, rows,
                       squares);
}

INLINE void add_transposed(accumulator *acc, const tile_operands *op, int rows, int squares)
{
    tile_cursor at = {op->a.data + op->a_row, 1, BLOCK_KEYS,
                      .b_step = op->b_pitch * (int64_t)sizeof(float)};
    UNROLL
    for (int i = 0; i < squares; i++)
        at.b[i] = (const char *)(op->b + op->column + i * PANEL);
    add_outer_products(acc, &at, op->inner, PACKED, rows, squares);
}

// It takes any operands, so it always returns true.
INLINE bool fp32_tile(tile_product product, const tile_operands *op, panel_format format, int rows,
                      int squares)
{
    accumulator acc;
    clear_accumulator(&acc, rows, squares);
    if (product == TILE_QK)
        add_qk(&acc, op, format, rows, squares);
    else if (product == TILE_PV && format == PACKED_K)
        add_pv_from_rows(&acc, op, rows, squares);
    else if (product == TILE_PV)
        add_pv(&acc, op, format, rows, squares);
    else
        add_transposed(&acc, op, rows, squares);
    store_accumulator(product, op, &acc, format, rows, squares);
    return true;
}

SPECIALISE_SHAPES(fp32_any_shape, fp32_tile)

// clang-format off
INLINE bool fp32_any_format(tile_product product, const tile_operands *op, int64_t rows,
                            int64_t squares)
{
    if (product == TILE_PV && (op->block->format == PACKED_K || op->block->format == UNPACKED))
        return fp32_any_shape(product, op, PACKED_K, rows, squares);
    switch (op->block->format) {
    case PAGED_BF16: return fp32_any_shape(product, op, PAGED_BF16, rows, squares);
    case PAGED_F16:  return fp32_any_shape(product, op, PAGED_F16, rows, squares);
    case PAGED_F32:  return fp32_any_shape(product, op, PAGED_F32, rows, squares);
    case PAGED_FP8:  return fp32_any_shape(product, op, PAGED_FP8, rows, squares);
    case PAGED_INT8: return fp32_any_shape(product, op, PAGED_INT8, rows, squares);
    default:         return fp32_any_shape(product, op, PACKED, rows, squares);
    }
}
// clang-format on

NOINLINE void fp32_qk(const tile_operands *op, int64_t rows, int64_t squares)
{
    fp32_any_format(TILE_QK, op, rows, squares);
}

NOINLINE void fp32_pv(const tile_operands *op, int64_t rows, int64_t squares)
{
    fp32_any_format(TILE_PV, op, rows, squares);
}

NOINLINE void fp32_transposed(const tile_operands *op, int64_t rows, int64_t squares)
{
    fp32_any_shape(TILE_TRANSPOSED, op, PACKED, rows, squares);
}

INLINE void fp32_multiply(tile_product product, const tile_operands *op, int64_t rows,
                          int64_t squares)
{
    (product == TILE_QK   ? fp32_qk
     : product == TILE_PV ? fp32_pv
                          : fp32_transposed)(op, rows, squares);
}
