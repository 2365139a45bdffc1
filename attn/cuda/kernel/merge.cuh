// The kernels that combine partial results: those of split-KV (flash-decoding), and those of
// shards.
//
// Parts are added in ascending order and in fp64, so the error does not grow with their number.
#pragma once

#include "attn/cuda/tile/epilogue.cuh"

// Where to find one row's partial results.
struct row_partials {
    const char *first;
    int64_t stride, count;

    // Merges them with `width` threads, in whole warps. An empty part adds exactly nothing, so a
    // row's bits do not depend on the other rows that widened its tile's key range.
    template <int width> DEVICE void merge(int dims, float *sums, cuda_softmax &merged) const
    {
        float max = -INFINITY;
        for (int64_t part = lane(); part < count; part += LANES)
            max = fmaxf(max, ptx::load<cuda_softmax>(first + part * stride).max);
        max = lanes_max<LANES>(max);

        for (int column = ptx::thread_index() % width; column < dims; column += width) {
            double sum = 0, rounded_sum = 0, out = 0;
            for (int64_t part = 0; part < count; part++) {
                const char *partial = first + part * stride;
                auto state = ptx::load<cuda_softmax>(partial);
                float value = ptx::load<float>(partial + sizeof state + column * sizeof(float));
                double weight = weight_of(state.max, fmaxf(max, -FLT_MAX));
                sum = fma(weight, (double)state.sum, sum);
                rounded_sum = fma(weight, (double)state.rounded_sum, rounded_sum);
                out = fma(weight, (double)value, out);
            }
            sums[column] = (float)out;
            if (column == 0)
                merged = {max, (float)sum, (float)rounded_sum};
        }
    }
};

template <int ROWS> struct merge_storage {
    alignas(four_floats) float sums[ROWS][ATTN_MAX_HEAD_DIM];
    row_epilogue epilogues[ROWS];
    task_storage task;

    DEVICE void store(const ::task &t, attn_span rows)
    {
        store_rows(t, rows, false, sums_view<float>{sums[0], ATTN_MAX_HEAD_DIM}, epilogues);
    }
};

// Split-KV tiles have few rows and many splits, so a CTA merges one row. It takes further rows only
// in a plan on the GPU, whose grid is not sized for the largest tile.
struct merge_splits {
    static constexpr int TILE = 1, MIN_CTAS = 8;
    using shared_storage = merge_storage<TILE>;

    static DEVICE void run(const cuda_params &params, shared_storage &smem)
    {
        task t(params, smem.task);
        if (!t.begin())
            return;
        for (int64_t local = smem.task.subtask; local < t.tile_size();
             local += params.subtasks.value) {
            if (local != smem.task.subtask)
                ptx::barrier();
            row_partials partials = {partial_at(t, t.work.partial_index + local),
                                     partial_at(t, t.tile_size()) - partial_at(t, 0),
                                     t.work.splits};
            partials.merge<THREADS>(t.v_head_dim(), smem.sums[0], smem.epilogues[0].state);
            int64_t index = t.work.stationary.begin + local;
            smem.store(t, {index, index + 1});
        }
    }
};

// Context parallel has many rows and few parts, so a warp merges one row. See CUDA_MERGE_SHARDS.
struct merge_shards {
    static constexpr int TILE = 4 * WARPS, MIN_CTAS = 4;
    using shared_storage = merge_storage<TILE>;

    static DEVICE void run(const cuda_params &params, shared_storage &smem)
    {
        task t(params, smem.task);
        if (!t.begin())
            return;
        const attn_sequence &s = t.sequence;
        for (int local = warp(); local < t.tile_size(); local += WARPS) {
            row_partials partials = {address_of(s.q, t.row_at(t.work.stationary.begin + local)),
                                     s.q.dim_stride, s.keys};
            partials.merge<LANES>(t.v_head_dim(), smem.sums[local], smem.epilogues[local].state);
        }
        smem.store(t, t.work.stationary);
    }
};

// Sums the shards' parts of a gradient, and rounds the sum to its dtype once.
struct sum_parts {
    static constexpr int TILE = 1, MIN_CTAS = 8;
    using shared_storage = cuda_sum;

    static DEVICE void run(const cuda_params &params, shared_storage &item)
    {
        load_struct(item, params.sums + params.first_task + ptx::block_index());
        ptx::barrier();
        const cuda_copy &copy = item.copy;
        for (int64_t index = warp(); index < copy.tokens * copy.heads; index += WARPS) {
            row r = {index / copy.heads, index % copy.heads};
            for (int64_t dim = lane(); dim < copy.dim; dim += LANES) {
                const char *from = address_of(copy.from, r) + dim * copy.from.dim_stride;
                double sum = 0;
                for (int64_t part = 0; part < item.parts; part++)
                    sum += ptx::load<float>(from + part * item.part_stride);
                store_element(item.dtype, address_of(copy.to, r) + dim * copy.to.dim_stride,
                              (float)sum);
                if (!fits(item.dtype, (float)sum))
                    report_not_finite(params, item.sequence);
            }
        }
    }
};
