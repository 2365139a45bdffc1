// The two matrix products of attention, a register tile at a time.
//
// Both add up outer products: a vector of the panel times one broadcast float for each row. So each
// result is summed in plain ascending order, whatever the tile's shape and wherever the panels lie.
// That is why prefill and decode give the same bits.
#pragma once

#include "attn/cpu/kernel.h"
#include "attn/cpu/vec.h"

// Where a block's panels are.
typedef enum { IN_SCRATCH, IN_F32_PAGES, IN_F16_PAGES, IN_BF16_PAGES } panel_home;

// A block of keys, ready to compute on. Key numbers are relative to the block.
typedef struct {
    panel_home home;
    const char *panels[BLOCK_PANELS];
    const char *upcoming[BLOCK_PANELS]; // in pages: what to prefetch while reading each panel
    int64_t values_offset;              // of V within a panel, in elements
} key_block;

// The operands of one tile.
typedef struct {
    const key_block *block;
    const float *left; // [rows, left_pitch]: q for scores, weights for values
    int64_t left_pitch;
    float *result; // [rows, result_pitch]
    int64_t result_pitch;
    int64_t column;  // the tile's first: a key for scores, a dim for values
    attn_span depth; // what is summed over: dims for scores, keys for values
    float scale;     // of scores
} tile_operands;

typedef struct {
    vec at[TILE_ROWS][TILE_VECS];
} tile;

INLINE attn_dtype home_dtype(panel_home home)
{
    return home == IN_F16_PAGES ? ATTN_F16 : home == IN_BF16_PAGES ? ATTN_BF16 : ATTN_F32;
}

INLINE void add_outer_product(tile *sum, const float *left, int64_t pitch,
                              const vec right[TILE_VECS], int rows, int vecs)
{
    UNROLL
    for (int row = 0; row < rows; row++) {
        vec factor = vec_splat(left[row * pitch]);
        UNROLL
        for (int i = 0; i < vecs; i++)
            sum->at[row][i] = vec_fma(factor, right[i], sum->at[row][i]);
    }
}

// The vector `offset` elements into a panel. Pages come from far away, so ask early for the next.
INLINE vec panel_load(panel_home home, const char *panel, const char *upcoming, int64_t offset)
{
    offset *= attn_dtype_size(home_dtype(home));
    if (home != IN_SCRATCH)
        __builtin_prefetch(upcoming + offset, 0, 2);
    return vec_load_as(home_dtype(home), panel + offset);
}

// scores = scale * q K
INLINE void score_tile(const tile_operands *op, panel_home home, int rows, int vecs)
{
    const char *panels[TILE_VECS];
    const char *upcoming[TILE_VECS];
    tile sum;
    UNROLL
    for (int i = 0; i < vecs; i++) {
        uint64_t key = (uint64_t)op->column + (uint64_t)i * LANES;
        int64_t lane = (int64_t)(key % PANEL) * attn_dtype_size(home_dtype(home));
        panels[i] = op->block->panels[key / PANEL] + lane;
        upcoming[i] = op->block->upcoming[key / PANEL] + lane;
        UNROLL
        for (int row = 0; row < rows; row++)
            sum.at[row][i] = vec_splat(0);
    }

    for (int64_t dim = 0; dim < op->depth.end; dim++) {
        vec keys[TILE_VECS];
        UNROLL
        for (int i = 0; i < vecs; i++)
            keys[i] = panel_load(home, panels[i], upcoming[i], dim * PANEL);
        add_outer_product(&sum, op->left + dim, op->left_pitch, keys, rows, vecs);
    }

    float *scores = op->result + op->column;
    int64_t pitch = op->result_pitch;
    float scale = op->scale;
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int64_t i = 0; i < vecs; i++)
            vec_store(scores + row * pitch + i * LANES, sum.at[row][i] * scale);
    }
}

// out += weights V. Keys outside `depth` are not read, so it does not matter what they hold.
INLINE void value_tile(const tile_operands *op, panel_home home, int rows, int vecs)
{
    float *out = op->result + op->column;
    int64_t pitch = op->result_pitch;
    tile sum;
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int64_t i = 0; i < vecs; i++)
            sum.at[row][i] = vec_load(out + row * pitch + i * LANES);
    }

    // A tile starts at a square's edge, or else it is narrow enough to end inside that square.
    int64_t corner = op->block->values_offset + op->column / PANEL * SQUARE + op->column % PANEL;
    for (int64_t key = op->depth.begin; key < op->depth.end;) {
        int64_t index = key / PANEL;
        const char *panel = op->block->panels[index];
        const char *upcoming = op->block->upcoming[index];
        int64_t offset = corner + key % PANEL * PANEL;
        for (int64_t end = min64(op->depth.end, (index + 1) * PANEL); key < end; key++) {
            vec values[TILE_VECS];
            UNROLL
            for (int64_t i = 0; i < vecs; i++)
                values[i] = panel_load(home, panel, upcoming,
                                       offset + i * LANES / PANEL * SQUARE + i * LANES % PANEL);
            add_outer_product(&sum, op->left + key, BLOCK_KEYS, values, rows, vecs);
            offset += PANEL;
        }
    }

    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int64_t i = 0; i < vecs; i++)
            vec_store(out + row * pitch + i * LANES, sum.at[row][i]);
    }
}

// The rest turns run-time choices into constants, so that every variant keeps its tile in
// registers.

typedef enum { SCORES, VALUES } tile_product;

INLINE void run_tile(tile_product product, const tile_operands *op, panel_home home, int rows,
                     int vecs)
{
    if (rows > TILE_ROWS || vecs > TILE_VECS)
        __builtin_unreachable();
    else if (product == SCORES)
        score_tile(op, home, rows, vecs);
    else
        value_tile(op, home, rows, vecs);
}

// clang-format off
INLINE void choose_vecs(tile_product product, const tile_operands *op, panel_home home, int rows,
                        int64_t vecs)
{
    switch (vecs) {
    case 1:  run_tile(product, op, home, rows, 1); break;
    case 2:  run_tile(product, op, home, rows, 2); break;
    case 3:  run_tile(product, op, home, rows, 3); break;
    default: run_tile(product, op, home, rows, 4); break;
    }
}

INLINE void choose_rows(tile_product product, const tile_operands *op, panel_home home,
                        int64_t rows, int64_t vecs)
{
    switch (rows) {
    case 1:  choose_vecs(product, op, home, 1, vecs); break;
    case 2:  choose_vecs(product, op, home, 2, vecs); break;
    case 3:  choose_vecs(product, op, home, 3, vecs); break;
    case 4:  choose_vecs(product, op, home, 4, vecs); break;
    case 5:  choose_vecs(product, op, home, 5, vecs); break;
    default: choose_vecs(product, op, home, 6, vecs); break;
    }
}

INLINE void choose_home(tile_product product, const tile_operands *op, int64_t rows, int64_t vecs)
{
    switch (op->block->home) {
    case IN_SCRATCH:    choose_rows(product, op, IN_SCRATCH, rows, vecs); break;
    case IN_F32_PAGES:  choose_rows(product, op, IN_F32_PAGES, rows, vecs); break;
    case IN_F16_PAGES:  choose_rows(product, op, IN_F16_PAGES, rows, vecs); break;
    case IN_BF16_PAGES: choose_rows(product, op, IN_BF16_PAGES, rows, vecs); break;
    }
}
// clang-format on

// Both take 1 <= rows <= TILE_ROWS and 1 <= vecs <= TILE_VECS.
__attribute__((noinline)) static void multiply_scores(const tile_operands *op, int64_t rows,
                                                      int64_t vecs)
{
    choose_home(SCORES, op, rows, vecs);
}

__attribute__((noinline)) static void multiply_values(const tile_operands *op, int64_t rows,
                                                      int64_t vecs)
{
    choose_home(VALUES, op, rows, vecs);
}
