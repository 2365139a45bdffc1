// The general family: FlashAttention on CUDA cores, for any dtype and head size, from sm_75 on.
#include "attn/cuda/kernel/bias.cuh"
#include "attn/cuda/tile/simt_tiles.cuh"

namespace
{

template <class Stationary, bool KV8 = false> struct simt_loop {
    using tiles_type = simt_tiles<Stationary, KV8>;
    static constexpr int TILE = tiles_type::TILE, BLOCK = tiles_type::BLOCK, MIN_CTAS = 4;

    struct shared_storage {
        tiles_type tiles;
        double sums[CUDA_GENERAL_ACCUMULATORS];
        attn_span visible[TILE];
        union {
            row_epilogue epilogues[TILE];
            char *pointers[TILE];
        };
        task_storage task;
    };
    static_assert(sizeof(shared_storage) <= 64 * 1024, "the most that sm_75 allows");

    // Zeroes `pitch` accumulators for each stationary index. Then calls visit(block_start, count)
    // for each streamed block, whose first `count` indices are the item's. False if the work was
    // cancelled.
    template <bool skip_hidden, class Visit>
    static DEVICE bool for_each_block(const task &t, shared_storage &smem, int pitch, Visit visit)
    {
        int local = ptx::thread_index();
        for (int i = local; i < round_up(t.tile_size(), 4) * pitch; i += THREADS)
            smem.sums[i] = 0;
        if (local < TILE) {
            smem.visible[local] = visible_range_of<Stationary>(t, local);
            smem.tiles.stationary[local] =
                locate_stationary<Stationary, skip_hidden>(t, local, smem.visible[local]);
        }
        attn_span streamed = t.work.streamed;
        for (int64_t block_start = streamed.begin & -BLOCK; block_start < streamed.end;
             block_start += BLOCK) {
            if (t.barrier_and_poll(block_start % (8 * BLOCK) == 7 * BLOCK))
                return false;
            if (local < BLOCK)
                smem.tiles.streamed[local] = Stationary::opposite::template locate<true>(
                    t, block_start + local, contains(streamed, block_start + local));
            if (KV8 && t.batch.kv.format != ATTN_UNQUANTISED && local < BLOCK &&
                contains(streamed, block_start + local))
                smem.tiles.scales[local] =
                    t.batch.kv.callers_fp8
                        ? cuda_scales{t.batch.kv.k_scale, t.batch.kv.v_scale}
                        : ptx::load<cuda_scales>(key_side::locate_scales(t, block_start + local));
            visit(block_start, (int)min64(streamed.end - block_start, BLOCK));
        }
        return true;
    }

    static DEVICE score_position position_of(const task &t, int i, int64_t block_start)
    {
        return score_position_of<Stationary>(t, tiles_type::tile_local(i), block_start + lane());
    }

    static DEVICE score_result score_at(const task &t, const shared_storage &smem, int i,
                                        int64_t block_start, float dot)
    {
        return score_of(t, position_of(t, i, block_start),
                        contains(smem.visible[tiles_type::tile_local(i)], block_start + lane()),
                        dot);
    }
};

struct simt_forward : simt_loop<query_side, true> {
    static DEVICE void run(const cuda_params &params, shared_storage &smem)
    {
        task t(params, smem.task);
        if (!t.begin())
            return;
        int pitch = (int)round_up(t.v_head_dim(), 4);
        float max[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY}; // as in a cuda_softmax
        double sum[4] = {};

        bool finished = for_each_block<false>(t, smem, pitch, [&](int64_t block_start, int count) {
            // S = Q K', then the online softmax, then O = O * factors + P V.
            four_floats dots = smem.tiles.dots(t, Q_OR_K, t.tile_size());
            four_floats factors = {}, weights = {};
            UNROLL
            for (int i = 0; i < 4; i++) {
                if (tiles_type::tile_local(i) >= t.tile_size())
                    break;
                score_result s = score_at(t, smem, i, block_start, dots.at[i]);
                float before = max[i];
                max[i] = fmaxf(before,
                               lanes_max<LANES>(s.visible ? fmaxf(s.score, -FLT_MAX) : -INFINITY));
                factors.at[i] = weight_of(before, fmaxf(max[i], -FLT_MAX));
                float weight = weight_of(s.score, fmaxf(max[i], -FLT_MAX));
                sum[i] = fma(sum[i], (double)factors.at[i], (double)lanes_sum<LANES>(weight));
                weights.at[i] = is_kept(t, position_of(t, i, block_start)) ? weight : 0;
            }
            smem.tiles.add_weighted_rows(t, DOUT_OR_V, smem.sums, pitch, factors, weights, count);
        });
        if (!finished)
            return;

        UNROLL
        for (int i = 0; i < 4 && lane() == 0; i++)
            smem.epilogues[tiles_type::tile_local(i)].state = {max[i], (float)sum[i],
                                                               (float)sum[i]};
        store_rows(t, t.work.stationary, t.work.splits > 1, sums_view<double>{smem.sums, pitch},
                   smem.epilogues);
    }
};

// The dq kernel with query_side, and the dkv kernel with key_side: see mma_backward.cuh.
template <class Stationary> struct simt_backward : simt_loop<Stationary> {
    using loop = simt_loop<Stationary>;

    static DEVICE void run(const cuda_params &params, typename loop::shared_storage &smem)
    {
        task t(params, smem.task);
        if (!t.begin())
            return;
        int dv_offset = (int)round_up(t.head_dim(), 4);
        int pitch = dv_offset + (Stationary::IS_QUERY ? 0 : (int)round_up(t.v_head_dim(), 4));
        double *dq_or_dk = smem.sums;
        double *dv = smem.sums + dv_offset;

        auto visit = [&](int64_t block_start, int count) {
            four_floats dots = smem.tiles.dots(t, Q_OR_K, t.tile_size());
            four_floats dp = smem.tiles.dots(t, DOUT_OR_V, t.tile_size());
            four_floats weights = {}, ds = {};
            UNROLL
            for (int i = 0; i < 4; i++) {
                int local = loop::tiles_type::tile_local(i);
                if (local >= t.tile_size())
                    break;
                score_result s = loop::score_at(t, smem, i, block_start, dots.at[i]);
                if (!s.visible)
                    continue;
                auto stats = ptx::load<cuda_row_stats>(t.stats_at(
                    Stationary::IS_QUERY ? t.work.stationary.begin + local : block_start + lane()));
                bool kept = is_kept(t, loop::position_of(t, i, block_start));
                float weight = saved_weight(stats, s.score);
                weights.at[i] = kept ? weight : 0;
                ds.at[i] = s.gain * score_gradient(params, stats, weight, kept ? dp.at[i] : 0,
                                                   t.batch.options.scale);
            }
            const four_floats same = {{1, 1, 1, 1}};
            smem.tiles.add_weighted_rows(t, Q_OR_K, dq_or_dk, pitch, same, ds, count);
            if (!Stationary::IS_QUERY)
                smem.tiles.add_weighted_rows(t, DOUT_OR_V, dv, pitch, same, weights, count);
        };
        if (!loop::template for_each_block<true>(t, smem, pitch, visit))
            return;

        store_gradient<Stationary>(t, Stationary::IS_QUERY ? t.sequence.dq : t.sequence.dk,
                                   t.head_dim(), sums_view<double>{dq_or_dk, pitch}, 1,
                                   smem.pointers);
        if (Stationary::IS_QUERY)
            return;
        ptx::barrier();
        store_gradient<Stationary>(t, t.sequence.dv, t.v_head_dim(), sums_view<double>{dv, pitch},
                                   params.dropout_rescale, smem.pointers);
    }
};

// Computes each row's statistics, with dO.O in exactly the order of dO.v: see mma_preprocess.
struct simt_preprocess {
    static constexpr int TILE = THREADS, MIN_CTAS = 8;
    using shared_storage = task_storage;

    static DEVICE void run(const cuda_params &params, shared_storage &smem)
    {
        task t(params, smem);
        if (!t.begin() || ptx::thread_index() >= t.tile_size())
            return;
        const attn_sequence &s = t.sequence;
        int64_t index = t.work.stationary.begin + ptx::thread_index();
        const char *out = saved_output(t, t.row_at(index));
        const char *d_out = address_of(s.d_out, t.row_at(index));
        float delta = ordered_dot(
            out ? t.v_head_dim() : 0,
            [&](int dim) { return load_element(t.batch.dtype, d_out + dim * s.d_out.dim_stride); },
            [&](int dim) { return load_element(ATTN_F32, out + dim * s.saved.dim_stride); });
        store_row_stats(t, index, delta);
    }
};

} // namespace

KERNEL(general_forward, simt_forward)
KERNEL(general_dq, simt_backward<query_side>)
KERNEL(general_dkv, simt_backward<key_side>)
KERNEL(general_preprocess, simt_preprocess)
KERNEL(general_bias, bias_gradient<simt_tiles<query_side>>)
