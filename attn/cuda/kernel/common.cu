// The kernels that all families share: writes, copies, appends, merges and the sinks' gradient.
#include "attn/cuda/gather.h"
#include "attn/cuda/kernel/merge.cuh"
#include "attn/cuda/kernel/write.cuh"
#include "attn/quantise.h"

namespace
{

// Polls within one thread's loop, which may run so long that it would pass for a hang.
DEVICE bool is_cancelled_at(const cuda_params &params, int64_t iteration)
{
    constexpr int ITERATIONS_BETWEEN_POLLS = 1024;
    return iteration % ITERATIONS_BETWEEN_POLLS == ITERATIONS_BETWEEN_POLLS - 1 &&
           is_cancelled(params);
}

// Runs one cuda_copy. It appends keys to pages, moves tokens, makes d_out contiguous, and gathers
// tensors for the NaN search.
struct strided_copy {
    static constexpr int TILE = 1, MIN_CTAS = 8;
    using shared_storage = cuda_copy;

    static DEVICE void run(const cuda_params &params, shared_storage &copy)
    {
        load_struct(copy, params.copies + params.first_task + ptx::block_index());
        ptx::barrier();
        if (can_copy_as<four_floats>(copy))
            copy_as<four_floats>(copy);
        else if (can_copy_as<uint32_t>(copy))
            copy_as<uint32_t>(copy);
        else if (copy.size == sizeof(uint16_t) && has_rows_of<four_floats>(copy, copy.to))
            gather_halves(copy);
        else
            each_part(copy, copy.dim, copy.to.dim_stride, copy.from.dim_stride,
                      [&](char *to, const char *from) {
                          for (int64_t i = 0; i < copy.size; i++)
                              ptx::store(to + i, ptx::load<uint8_t>(from + i));
                      });
    }

    // Whether the rows of one side of the copy are whole, aligned Words.
    template <class Word>
    static DEVICE bool has_rows_of(const cuda_copy &copy, const attn_rows &side)
    {
        int64_t offsets = (int64_t)(uintptr_t)side.data | side.token_stride | side.head_stride;
        return side.dim_stride == copy.size &&
               (copy.dim * copy.size | offsets) % (int64_t)sizeof(Word) == 0;
    }

    template <class Word> static DEVICE bool can_copy_as(const cuda_copy &copy)
    {
        return has_rows_of<Word>(copy, copy.from) && has_rows_of<Word>(copy, copy.to);
    }

    template <class Word> static DEVICE void copy_as(const cuda_copy &copy)
    {
        each_part(copy, copy.dim * copy.size / (int64_t)sizeof(Word), sizeof(Word), sizeof(Word),
                  [](char *to, const char *from) { ptx::store(to, ptx::load<Word>(from)); });
    }

    // From 16-bit elements at any stride, 16 bytes to a store.
    static DEVICE void gather_halves(const cuda_copy &copy)
    {
        constexpr int COUNT = sizeof(four_floats) / sizeof(uint16_t);
        int64_t stride = copy.from.dim_stride;
        each_part(copy, copy.dim / COUNT, sizeof(four_floats), COUNT * stride,
                  [&](char *to, const char *from) {
                      struct {
                          uint16_t at[COUNT];
                      } halves;
                      for (int i = 0; i < COUNT; i++)
                          halves.at[i] = load_bits<uint16_t>(from + i * stride);
                      ptx::store(to, halves);
                  });
    }

    // Calls move(to, from) for each of the `parts` of every row.
    template <class Copy>
    static DEVICE void each_part(const cuda_copy &copy, int64_t parts, int64_t to_step,
                                 int64_t from_step, Copy move)
    {
        for (int64_t i = ptx::thread_index(); i < copy.tokens * copy.heads * parts; i += THREADS) {
            int64_t token = i / parts / copy.heads;
            int64_t head = i / parts % copy.heads;
            move(attn_row(&copy.to, token, head) + i % parts * to_step,
                 attn_row(&copy.from, token, head) + i % parts * from_step);
        }
    }
};

// Appends keys and values to 8-bit pages, for one KV head, with the CPU's quantiser. A warp takes
// one token at a time.
struct quantise_keys {
    static constexpr int TILE = 4 * WARPS, MIN_CTAS = 8;
    using shared_storage = cuda_new_keys;

    static DEVICE void run(const cuda_params &params, shared_storage &keys)
    {
        division task_index = divide(params.first_task + ptx::block_index(), params.band_heads);
        load_struct(keys, params.new_keys + task_index.quotient);
        ptx::barrier();
        const attn_kv_shape &kv = params.batch.kv;
        for (int token = warp(); token < keys.to.count; token += WARPS) {
            row at = {token, task_index.remainder};
            float key = store_row(kv, keys.from.k, keys.to.first.k, at, kv.head_dim, kv.k_scale);
            float value = kv.latent ? key
                                    : store_row(kv, keys.from.v, keys.to.first.v, at, kv.v_head_dim,
                                                kv.v_scale);
            if (lane() == 0)
                ptx::store(address_of(keys.to.scales, at), cuda_scales{key, value});
        }
    }

    // Returns the row's scale.
    static DEVICE float store_row(const attn_kv_shape &kv, const attn_rows &from,
                                  const attn_rows &to, row at, int64_t dims, float fixed)
    {
        auto element = [&](int dim) {
            return load_element(kv.dtype, address_of(from, at) + dim * from.dim_stride);
        };
        float largest = 0;
        ROLLED
        for (int dim = lane(); dim < dims; dim += LANES) {
            float size = fabsf(element(dim));
            largest = size <= FLT_MAX ? fmaxf(largest, size) : INFINITY; // fmaxf would lose a NaN
        }
        float scale = attn_row_scale(kv.format, fixed, lanes_max<LANES>(largest));
        ROLLED
        for (int dim = lane(); dim < dims; dim += LANES)
            ptx::store(address_of(to, at) + dim, attn_quantise(kv.format, element(dim), scale));
        return scale;
    }
};

// Fills in cuda_sequence.key_visible for a tile of keys. A weight of 0 would not keep a hidden
// key's NaN out of a product, so the other kernels must not load such a key at all.
struct find_visible_keys {
    static constexpr int TILE = LANES, MIN_CTAS = 8;

    struct shared_storage {
        uint32_t visible[WARPS][TILE];
        task_storage task;
    };

    static DEVICE void run(const cuda_params &params, shared_storage &smem)
    {
        task t(params, smem.task);
        if (!t.begin())
            return;
        int64_t key = t.work.stationary.begin + lane();
        bool in_tile = lane() < t.tile_size();
        smem.visible[warp()][lane()] = in_tile && any_row_sees(t, key);
        ptx::barrier();
        if (!in_tile || warp() != 0)
            return;
        uint32_t visible = 0;
        for (const auto &by_warp : smem.visible)
            visible |= by_warp[lane()];
        ptx::store(key_side::element(t, smem.task.sequence.key_visible, key), (uint8_t)visible);
    }

    // Over this warp's share of the rows. The last query goes first, since it usually sees the
    // most.
    static DEVICE bool any_row_sees(const task &t, int64_t key)
    {
        const attn_sequence &s = t.sequence;
        attn_span queries = attn_visible_query_range(&t.batch, &s, {key, key + 1});
        if (!(s.mask.token_stride | s.bias.token_stride))
            queries.begin = max64(queries.begin, queries.end - 1);
        int64_t heads = s.mask.head_stride | s.bias.head_stride ? t.group() : 1;
        for (int64_t query = queries.end - 1 - warp(); query >= queries.begin; query -= WARPS) {
            if (is_cancelled_at(t.params, (queries.end - 1 - query) / WARPS))
                break;
            for (int64_t head = 0; head < heads; head++) {
                float score = 0;
                if (apply_score_mods(t, {{query, t.storage.kv_head * t.group() + head}, key},
                                     score))
                    return true;
            }
        }
        return false;
    }
};

// The gradient of one head's attention sink. A sink is a key whose dP is 0. In a row that saw no
// other key, it has all the weight.
struct sink_gradient {
    static constexpr int TILE = 1, MIN_CTAS = 8;
    using shared_storage = double[THREADS];

    static DEVICE void run(const cuda_params &params, shared_storage &sums)
    {
        int64_t head = params.first_task + ptx::block_index();
        double sum = 0;
        for (int64_t i = warp(); i < params.batch.count; i += WARPS)
            sum += of_sequence(params, params.sequences + i, head);
        sums[ptx::thread_index()] = sum;
        ptx::barrier();
        if (ptx::thread_index() != 0)
            return;
        for (int i = 1; i < THREADS; i++)
            sum += sums[i];
        store_sum(params, params.batch.sinks_dtype, attn_row(&params.batch.d_sinks, 0, head), sum);
    }

    // This lane's share of one sequence's sum.
    static DEVICE double of_sequence(const cuda_params &params, const cuda_sequence *s,
                                     int64_t head)
    {
        auto queries = ptx::load<int64_t>(&s->base.queries);
        if (lane() >= queries)
            return 0;
        float sink = load_element(params.batch.sinks_dtype,
                                  address_of(load_attn_rows(&s->base.sinks), {0, head}));
        attn_rows d_lse = load_attn_rows(&s->base.d_lse);
        auto group = (int64_t)params.group.value;
        division in_group = divide(head, params.group);
        const auto *all_stats = ptx::load<cuda_row_stats *>(&s->stats) +
                                in_group.quotient * queries * group + in_group.remainder;
        double sum = 0;
        for (int64_t query = lane(); query < queries && sink != -INFINITY; query += LANES) {
            if (is_cancelled_at(params, query / LANES))
                break;
            auto stats = ptx::load<cuda_row_stats>(all_stats + query * group);
            if (stats.inverse_sum != 0)
                sum += score_gradient(params, stats, saved_weight(stats, sink), 0, 1);
            else if (d_lse.data)
                sum += load_element(ATTN_F32, address_of(d_lse, {query, head}));
        }
        return sum;
    }

    static DEVICE attn_rows load_attn_rows(const attn_rows *rows)
    {
        return {ptx::load<char *>(&rows->data), ptx::load<int64_t>(&rows->token_stride),
                ptx::load<int64_t>(&rows->head_stride), 0};
    }
};

} // namespace

PTX_KERNEL(common_gather, CUDA_GATHER_THREADS, 1, cuda_gather)
{
    int word = (int)ptx::block_index() * CUDA_GATHER_THREADS + ptx::thread_index();
    for (int i = 0; i < arguments.count && word >= 0; word -= arguments.ranges[i++].words)
        if (word < arguments.ranges[i].words)
            ptx::store(arguments.ranges[i].to + word,
                       ptx::load<cuda_word>(arguments.ranges[i].from + word));
}

WRITE_KERNELS(common, /*after=*/)
KERNEL(common_copy, strided_copy)
KERNEL(common_quantise, quantise_keys)
KERNEL(common_visible_keys, find_visible_keys)
KERNEL(common_merge_splits, merge_splits)
KERNEL(common_merge_shards, merge_shards)
KERNEL(common_sum, sum_parts)
KERNEL(common_sinks, sink_gradient)
