// The general kernels' matrix products: any dtype, strides and head size, on fp32 CUDA cores.
//
// A tile of 16 stationary indices meets a block of 32 streamed ones. Each warp has four of the
// former, and each lane one of the latter. Operands pass through shared memory 32 dims at a time.
// Short runs are summed in fp32 and the runs in fp64, so that errors do not grow with the length.
#pragma once

#include "attn/cuda/tile/task.cuh"
#include "attn/quantise.h"

constexpr int DOT_RUN = 16;

// One dot product, summed in exactly the order of simt_tiles::dots.
template <class Left, class Right> DEVICE float ordered_dot(int dims, Left left, Right right)
{
    float total = 0;
    for (int first = 0; first < dims; first += DOT_RUN) {
        float run = 0;
        for (int dim = first; dim < first + DOT_RUN && dim < dims; dim++)
            run = fmaf(left(dim), right(dim), run);
        total += run;
    }
    return total;
}

// With KV8, the streamed side may be an 8-bit cache.
template <class Stationary, bool KV8 = false> struct simt_tiles {
    static constexpr int TILE = 4 * WARPS, BLOCK = LANES;
    using Streamed = typename Stationary::opposite;

    // The caller fills these in, between two calls of the functions below.
    row_pointers stationary[TILE], streamed[BLOCK];
    cuda_scales scales[KV8 ? BLOCK : 1];

    // Where this thread's i-th product lies in the tile, and in the block.
    static DEVICE int tile_local(int i)
    {
        return 4 * warp() + i;
    }

    static DEVICE int block_local(int)
    {
        return lane();
    }

    // This thread's four elements of S for Q_OR_K, or of dP for DOUT_OR_V.
    DEVICE four_floats dots(const task &t, operand which, int tile_size)
    {
        int dims = which == DOUT_OR_V ? t.v_head_dim() : t.head_dim();
        four_floats total = {};
        ROLLED
        for (int first = 0; first < dims; first += LANES) {
            ptx::barrier();
            widen<Stationary>(t, stationary_floats, stationary, which, first);
            widen<Streamed>(t, streamed_floats, streamed, which, first);
            ptx::barrier();
            if (tile_local(0) < tile_size)
                add_dots(total, (int)min64(dims - first, LANES));
        }
        return total;
    }

    // sums = sums * factors + weights x the streamed operand, over the block's first `count` rows.
    DEVICE void add_weighted_rows(const task &t, operand which, double *sums, int pitch,
                                  four_floats factors, four_floats lane_weights, int count)
    {
        int dims = which == DOUT_OR_V ? t.v_head_dim() : t.head_dim();
        ROLLED
        for (int first = 0; first < dims; first += LANES) {
            ptx::barrier();
            weights[warp()][lane()] = lane_weights;
            widen<Streamed>(t, streamed_floats, streamed, which, first);
            ptx::barrier();
            if (tile_local(0) >= t.tile_size() || first + lane() >= dims)
                continue;
            four_floats added = weighted_column(count);
            UNROLL
            for (int i = 0; i < 4; i++) {
                double &sum = sums[tile_local(i) * pitch + first + lane()];
                sum = fma(sum, (double)factors.at[i], (double)added.at[i]);
            }
        }
    }

  private:
    static constexpr int WEIGHTED_RUN = 8;
    // The padding puts the rows that lanes read side by side in different banks.
    using float_row = four_floats[LANES / 4 + 1];
    float_row stationary_floats[TILE], streamed_floats[BLOCK];
    four_floats weights[WARPS][BLOCK];

    template <class Side, int ROWS>
    DEVICE void widen(const task &t, float_row (&to)[ROWS], const row_pointers (&from)[ROWS],
                      operand which, int first)
    {
        int dim = first + lane();
        int dims = which == DOUT_OR_V ? t.v_head_dim() : t.head_dim();
        if (dim >= round_up(dims, 4))
            return;
        int64_t offset = dim * Side::stride(t, which);
        attn_dtype dtype = t.batch.dtype;
        attn_kv_format format = KV8 && !Side::IS_QUERY ? t.batch.kv.format : ATTN_UNQUANTISED;
        ROLLED
        for (int local = warp(); local < ROWS; local += WARPS) {
            const char *data = which == DOUT_OR_V ? from[local].dout_or_v : from[local].q_or_k;
            float &element = to[local][lane() / 4].at[lane() % 4];
            if (!data || dim >= dims)
                element = 0;
            else if (format == ATTN_UNQUANTISED)
                element = load_element(dtype, data + offset);
            else
                element = attn_stored_value(&t.batch.kv, ptx::load<uint8_t>(data + offset)) *
                          (which == DOUT_OR_V ? scales[local].value : scales[local].key);
        }
    }

    DEVICE void add_dots(four_floats &total, int dims) const
    {
        ROLLED
        for (int first = 0; first < dims; first += DOT_RUN) {
            four_floats run = {};
            for (int dim = first; dim < first + DOT_RUN && dim < dims; dim += 4) {
                four_floats right = streamed_floats[lane()][dim / 4];
                UNROLL
                for (int i = 0; i < 4; i++) {
                    four_floats left = stationary_floats[tile_local(i)][dim / 4];
                    UNROLL
                    for (int d = 0; d < 4; d++)
                        run.at[i] = fmaf(left.at[d], right.at[d], run.at[i]);
                }
            }
            add(total, run);
        }
    }

    DEVICE four_floats weighted_column(int count) const
    {
        four_floats total = {};
        ROLLED
        for (int first = 0; first < count; first += WEIGHTED_RUN) {
            four_floats run = {};
            UNROLL
            for (int j = first; j < first + WEIGHTED_RUN; j++) {
                four_floats by = weights[warp()][j];
                float value = streamed_floats[j][lane() / 4].at[lane() % 4];
                UNROLL
                for (int i = 0; i < 4; i++)
                    run.at[i] = fmaf(by.at[i], value, run.at[i]);
            }
            add(total, run);
        }
        return total;
    }

    static DEVICE void add(four_floats &total, const four_floats &run)
    {
        UNROLL
        for (int i = 0; i < 4; i++)
            total.at[i] += run.at[i];
    }
};
