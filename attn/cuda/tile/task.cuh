// A CTA's task, and the two sides of its score matrix: query_side and key_side.
//
// Shared code is written for a Stationary and a Streamed side (see params.h), and each kernel says
// which is which. An `index` counts rows or keys in the sequence, and a `local` one counts them in
// the CTA's tile or block.
#pragma once

#include "attn/cuda/tile/element.cuh"

// A task's description lies in shared memory, where its fields cost no registers.
struct task_storage {
    cuda_work work;
    cuda_sequence sequence;
    int64_t kv_head, subtask;
};

struct row {
    int64_t query, head;
};

DEVICE char *address_of(const attn_rows &rows, row r)
{
    return attn_row(&rows, r.query, r.head);
}

// Polls the host's command. That also answers a ping from the hang watchdog.
DEVICE bool is_cancelled(const cuda_params &params)
{
    uint32_t command = ptx::load_volatile(&params.signals->command);
    if (command == CUDA_PING)
        ptx::atomic_min(&params.signals->command, CUDA_RUN);
    return command == CUDA_CANCEL;
}

struct task {
    const cuda_params &params;
    const attn_batch &batch;
    const cuda_work &work;
    const attn_sequence &sequence;
    task_storage &storage;

    DEVICE task(const cuda_params &of_params, task_storage &in)
        : params(of_params), batch(params.batch), work(in.work), sequence(in.sequence.base),
          storage(in)
    {
    }

    // Loads the task's description, with the CTA's threads or with one warp's. A barrier must
    // follow.
    template <int threads> DEVICE void load(int64_t task_index) const
    {
        division subtask = divide(task_index, params.subtasks);
        division head = divide(subtask.quotient, params.band_heads);
        division band = divide(head.quotient, params.item_count);
        const cuda_work *item = params.items + band.remainder;
        if (ptx::thread_index() % threads == 0) {
            storage.kv_head = band.quotient * (int64_t)params.band_heads.value + head.remainder;
            storage.subtask = subtask.remainder;
        }
        load_struct<threads>(storage.work, item);
        load_struct<threads>(storage.sequence,
                             params.sequences + ptx::load<int64_t>(&item->sequence));
    }

    // Loads the task of a CTA that is not persistent. False if the work has been cancelled.
    DEVICE bool begin() const
    {
        load<THREADS>(params.first_task + ptx::block_index());
        return !barrier_and_poll(true);
    }

    // A barrier. If `poll`, it also tells every thread whether the work has been cancelled.
    DEVICE bool barrier_and_poll(bool poll) const
    {
        return ptx::barrier_any(poll && ptx::thread_index() == THREADS - 1 && is_cancelled(params));
    }

    // The query heads for each KV head.
    DEVICE int64_t group() const
    {
        return (int64_t)params.group.value;
    }

    DEVICE int head_dim() const
    {
        return (int)batch.kv.head_dim;
    }

    DEVICE int v_head_dim() const
    {
        return (int)batch.kv.v_head_dim;
    }

    // How many stationary rows or keys the task has.
    DEVICE int tile_size() const
    {
        return (int)attn_span_length(work.stationary);
    }

    DEVICE row row_at(int64_t index) const
    {
        division by_group = divide(index, params.group);
        return {by_group.quotient, storage.kv_head * group() + by_group.remainder};
    }

    DEVICE int64_t stats_index(int64_t index) const
    {
        return storage.kv_head * sequence.queries * group() + index;
    }

    DEVICE cuda_row_stats *stats_at(int64_t index) const
    {
        return storage.sequence.stats + stats_index(index);
    }

    DEVICE cuda_folded_stats *folded_stats_at(int64_t index) const
    {
        return storage.sequence.folded_stats + stats_index(index);
    }

    // Zeros for an index outside `wanted`.
    DEVICE cuda_row_stats load_stats(int64_t index, attn_span wanted) const
    {
        return contains(wanted, index) ? ptx::load<cuda_row_stats>(stats_at(index))
                                       : cuda_row_stats{};
    }
};

// Each side has two operands. The sides' first ones multiply to S = Q K', and their second ones to
// dP = dO V'.
enum operand : bool { Q_OR_K, DOUT_OR_V };

// The addresses of a row's q and dout, or of a key's k and v. They are null for a row or key that
// takes no part. That one may hold NaN, so zeros are loaded in its place.
struct alignas(16) row_pointers {
    const char *q_or_k, *dout_or_v;
};

struct key_side;

struct query_side {
    using opposite = key_side;
    static constexpr bool IS_QUERY = true;
    // The distance of a visible range from an end of the item's keys (see visible_ranges). It is at
    // most a tile's or a split's worth of keys.
    using margin = uint16_t;

    static DEVICE int64_t stride(const task &t, operand which)
    {
        return (which == DOUT_OR_V ? t.sequence.d_out : t.sequence.q).dim_stride;
    }

    // The keys in a row's window.
    static DEVICE attn_span visible_range(const task &t, int64_t index)
    {
        return t.work.is_cascade ? t.work.streamed
                                 : attn_visible_keys(&t.batch, &t.sequence, t.row_at(index).query);
    }

    // With `skip_hidden`, it also leaves out a row that saw no key in forward.
    template <bool skip_hidden>
    static DEVICE row_pointers locate(const task &t, int64_t index, bool wanted)
    {
        if (!wanted || (skip_hidden && ptx::load<float>(&t.stats_at(index)->inverse_sum) == 0))
            return {};
        if (t.work.is_cascade) {
            const cuda_cascade_row *shared_row = t.params.cascade_rows + index;
            return {ptx::load<const char *>(&shared_row->q) +
                    t.storage.kv_head * ptx::load<int64_t>(&shared_row->kv_head_stride)};
        }
        row r = t.row_at(index);
        return {address_of(t.sequence.q, r), address_of(t.sequence.d_out, r)};
    }

    static DEVICE char *element(const task &t, const attn_rows &rows, int64_t index)
    {
        return address_of(rows, t.row_at(index));
    }
};

struct key_side {
    using opposite = query_side;
    static constexpr bool IS_QUERY = false;
    using margin = int64_t;

    static DEVICE int64_t stride(const task &t, operand which)
    {
        return (which == DOUT_OR_V ? t.sequence.v : t.sequence.k).dim_stride;
    }

    // The rows that have this key in their window.
    static DEVICE attn_span visible_range(const task &t, int64_t key)
    {
        attn_span queries = attn_visible_query_range(&t.batch, &t.sequence, {key, key + 1});
        return {queries.begin * t.group(), queries.end * t.group()};
    }

    // With `skip_hidden`, it also leaves out a key that the mask or the bias hides from every row.
    template <bool skip_hidden>
    static DEVICE row_pointers locate(const task &t, int64_t key, bool wanted)
    {
        const attn_rows &visible = t.storage.sequence.key_visible;
        if (!wanted ||
            (skip_hidden && visible.data && !ptx::load<uint8_t>(element(t, visible, key))))
            return {};
        if (!t.params.page_size.value)
            return {element(t, t.sequence.k, key), element(t, t.sequence.v, key)};
        division slot = divide(t.sequence.first_slot + key, t.params.page_size);
        // A cache's page ids are byte offsets, and its page strides are 1.
        int64_t page = ptx::load<int64_t>(t.sequence.page_ids + slot.quotient);
        return {element(t, t.sequence.k, slot.remainder) + page * t.batch.caller_pages.k_stride,
                element(t, t.sequence.v, slot.remainder) + page * t.batch.caller_pages.v_stride};
    }

    // The address of a key's scales in a cache, whose page ids count bytes.
    static DEVICE const char *locate_scales(const task &t, int64_t key)
    {
        division slot = divide(key, t.params.page_size);
        return element(t, t.storage.sequence.scales, slot.remainder) +
               ptx::load<int64_t>(t.sequence.page_ids + slot.quotient);
    }

    static DEVICE char *element(const task &t, const attn_rows &rows, int64_t key)
    {
        return attn_row(&rows, key, t.storage.kv_head);
    }
};

// For wgmma's dk and dv, which stream the rows one query head at a time, so that TMA can load them
// for any GQA group size. The streamed indices are then queries, not rows.
struct key_side_by_head : key_side {
    using margin = int32_t; // see CUDA_WGMMA_MAX_LENGTH

    static DEVICE attn_span visible_range(const task &t, int64_t key)
    {
        return attn_visible_query_range(&t.batch, &t.sequence, {key, key + 1});
    }
};

// The streamed indices of the item that one stationary index can see.
template <class Stationary> DEVICE attn_span visible_range_of(const task &t, int local)
{
    return local < t.tile_size()
               ? attn_span_clip(Stationary::visible_range(t, t.work.stationary.begin + local),
                                t.work.streamed)
               : attn_span{};
}

template <class Stationary, bool skip_hidden>
DEVICE row_pointers locate_stationary(const task &t, int local, attn_span visible)
{
    return Stationary::template locate<skip_hidden>(t, t.work.stationary.begin + local,
                                                    attn_span_length(visible) > 0);
}

struct score_position {
    row r;
    int64_t key;
};

template <class Stationary>
DEVICE score_position score_position_of(const task &t, int tile_local, int64_t streamed_index)
{
    int64_t tile_index = t.work.stationary.begin + tile_local;
    return Stationary::IS_QUERY ? score_position{t.row_at(tile_index), streamed_index}
                                : score_position{t.row_at(streamed_index), tile_index};
}
