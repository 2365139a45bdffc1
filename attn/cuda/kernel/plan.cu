// Checks and plans a call whose offsets, lengths or page table are in device memory: see
// device_pages.h.
//
// Every CTA makes all the checks, so none waits for another. A call that they refuse gets no work,
// changes no page, and has NaN in all its outputs.
#include "attn/cuda/kernel/plan_items.cuh"

namespace
{

union plan_storage {
    uint64_t places[CUDA_MAX_NEW_KEYS];
    list_storage list;
};

struct planner : layout {
    using layout::layout;

    // ---- Sequences ----

    DEVICE const int64_t *page_ids_of(int64_t sequence) const
    {
        return (pages.step.is_open ? pages.step.page_ids : params.page_ids) +
               sequence * pages.width;
    }

    static DEVICE void point(attn_rows &to, const attn_rows &whole, int64_t bytes)
    {
        if (whole.data)
            ptx::store(&to.data, whole.data + bytes);
    }

    // Makes `to` a copy of the whole batch's sequence that begins at these tokens.
    DEVICE void cut_from_whole(cuda_sequence *to, int64_t sequence, int64_t query,
                               int64_t key) const
    {
        const cuda_sequence &whole = params.first;
        ROLLED
        for (unsigned at = 0; at < sizeof whole; at += sizeof(uint64_t)) {
            uint64_t word;
            memcpy(&word, __builtin_assume_aligned((const char *)&whole + at, 8), sizeof word);
            ptx::store((char *)to + at, word);
        }
#define SKIP(rows, tokens) \
    point(to->base.rows, whole.base.rows, (tokens)*whole.base.rows.token_stride)
        SKIP(q, query), SKIP(out, query), SKIP(lse, query), SKIP(saved, query);
        SKIP(d_out, query), SKIP(d_lse, query), SKIP(dq, query);
        SKIP(k, key), SKIP(v, key), SKIP(dk, key), SKIP(dv, key);
#undef SKIP
        point(to->key_visible, whole.key_visible, key);
        if (whole.stats) {
            ptx::store(&to->stats, whole.stats + query * batch.heads);
            ptx::store(&to->folded_stats, whole.folded_stats + query * batch.heads);
        }
        ptx::store(&to->base.index, sequence);
        if (is_padding(sequence)) { // it has no scores, and so no part of these
            attn_rows *absent[] = {&to->base.mask, &to->base.bias, &to->base.slopes,
                                   &to->key_visible};
            UNROLL
            for (attn_rows *rows : absent)
                ptx::store(&rows->data, (char *)nullptr);
            return;
        }
        point(to->base.mask, whole.base.mask, sequence * offsets.mask_stride);
        point(to->base.bias, whole.base.bias, sequence * offsets.bias_stride);
        point(to->base.slopes, whole.base.slopes, sequence * offsets.slopes_stride);
    }

    // The gradients of the bias and the sinks read a refused call's sequences, so those are empty.
    DEVICE void write_sequence(int64_t sequence, bool refused) const
    {
        attn_span queries = refused ? attn_span{} : queries_of(sequence);
        attn_span keys = refused ? attn_span{} : keys_of(sequence);
        if (offsets.count)
            cut_from_whole(params.sequences + sequence, sequence, queries.begin,
                           offsets.k ? keys.begin : 0);
        attn_sequence s = with_lengths(attn_span_length(queries), attn_span_length(keys));
        attn_sequence *to = &params.sequences[sequence].base;
        ptx::store(&to->queries, s.queries);
        ptx::store(&to->keys, s.keys);
        ptx::store(&to->position, s.position);
        if (offsets.k)
            return;
        ptx::store(&to->first_slot, keys.begin);
        ptx::store(&to->page_ids, page_ids_of(sequence));
    }

    // ---- New keys ----

    // One new key, and its slot. It has a count of 0 if it is not to be stored.
    DEVICE cuda_new_keys new_key(int64_t index, bool refused) const
    {
        int64_t sequence = index / pages.added;
        int64_t token = index % pages.added;
        int64_t slot = refused ? -1 : old_slots(sequence).end + token;
        cuda_new_keys key = {pages.new_keys, params.page_0};
        key.to.count = slot >= 0;
        if (slot < 0)
            return key;
        int64_t page = pages.step.is_open
                           ? ptx::load<int64_t>(page_ids_of(sequence) + slot / page_size())
                           : page_id(sequence, slot / page_size());
        slot %= page_size();
        key.from.k.data = attn_row(&key.from.k, token, 0) + sequence * pages.new_k_stride;
        key.from.v.data = attn_row(&key.from.v, token, 0) + sequence * pages.new_v_stride;
        attn_key &to = key.to.first;
        to.k.data = attn_row(&to.k, slot, 0) + page * batch.caller_pages.k_stride;
        to.v.data = attn_row(&to.v, slot, 0) + page * batch.caller_pages.v_stride;
        key.to.scales.data = attn_row(&key.to.scales, slot, 0) + page;
        return key;
    }

    DEVICE void write_new_key(int64_t index, bool refused) const
    {
        cuda_new_keys key = new_key(index, refused);
        const attn_kv_shape &kv = batch.kv;
        if (kv.format != ATTN_UNQUANTISED)
            return store_struct(params.new_keys + index, key);
        int64_t size = kv.dtype == ATTN_F32 ? 4 : 2;
        store_struct(params.copies + 2 * index, cuda_copy{key.from.k, key.to.first.k, key.to.count,
                                                          kv.heads, kv.head_dim, size});
        store_struct(params.copies + 2 * index + 1,
                     cuda_copy{key.from.v, key.to.first.v, kv.latent ? 0 : key.to.count, kv.heads,
                               kv.v_head_dim, size});
    }

    // ---- The whole call ----

    DEVICE void fill_with_nan(const cuda_output &output) const
    {
        const int64_t *shape = output.grid.shape;
        int64_t count = output.grid.data ? shape[0] * shape[1] * shape[2] * shape[3] : 0;
        for (int64_t i = ptx::thread_index(); i < count; i += PLAN_THREADS) {
            char *element = output.grid.data;
            int64_t rest = i;
            ROLLED
            for (int axis = 3; axis >= 0; rest /= shape[axis--])
                element += rest % shape[axis] * output.grid.strides[axis];
            store_element(output.dtype, element, NAN);
        }
    }

    DEVICE void run(plan_storage &smem) const
    {
        bool refused = is_refused(smem.places);
        if (int64_t cta = ptx::block_index(); cta > 0)
            return list_writer{*this, params.lists[cta - 1]}.write(smem.list, refused);
        int thread = ptx::thread_index();
        for (int64_t i = thread; params.sequences && i < sequence_count(); i += PLAN_THREADS)
            write_sequence(i, refused);
        for (int64_t i = thread; i < batch.count * pages.added; i += PLAN_THREADS)
            write_new_key(i, refused);
        ROLLED
        for (int i = 0; i < COUNT_OF(params.outputs) && refused; i++)
            fill_with_nan(params.outputs[i]);
    }
};

} // namespace

PTX_EXPORT(cuda_launch_config, plan_call_launch, PLAN_THREADS, sizeof(plan_storage), 1, 0);
PTX_KERNEL(plan_call, PLAN_THREADS, 1, cuda_plan_params)
{
    planner(arguments).run(ptx::shared_memory<plan_storage>());
}
