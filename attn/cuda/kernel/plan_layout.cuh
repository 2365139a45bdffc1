// Reads and checks a call's offsets, lengths and page table in device memory, for plan.cu.
#pragma once

#include "attn/cuda/device_pages.h"
#include "attn/cuda/tile/element.cuh"

constexpr int PLAN_THREADS = 512, PLAN_WARPS = PLAN_THREADS / LANES;

struct layout {
    const cuda_plan_params &params;
    const attn_batch &batch;
    const cuda_device_pages &pages;
    const cuda_device_offsets &offsets;

    DEVICE explicit layout(const cuda_plan_params &of)
        : params(of), batch(of.batch), pages(of.pages), offsets(of.pages.offsets)
    {
    }

    // Every CTA checks the call, but only this one stores what it finds.
    DEVICE bool writes_sequences() const
    {
        return ptx::block_index() == 0 && params.sequences;
    }

    DEVICE int64_t sequence_count() const
    {
        return cuda_planned_sequences(&pages, batch.count);
    }

    DEVICE bool is_padding(int64_t sequence) const
    {
        return sequence >= batch.count;
    }

    DEVICE int64_t page_size() const
    {
        return batch.page_size ? batch.page_size : batch.caller_pages.size;
    }

    // The slots that hold a sequence's keys, before its new ones.
    DEVICE attn_span old_slots(int64_t sequence) const
    {
        return {pages.begins ? ptx::load<int32_t>(pages.begins + sequence) : 0,
                pages.ends ? ptx::load<int32_t>(pages.ends + sequence) : pages.width * page_size()};
    }

    DEVICE int64_t page_id(int64_t sequence, int64_t page) const
    {
        return pages.table ? ptx::load<int32_t>(pages.table + sequence * pages.width + page)
                           : sequence;
    }

    DEVICE int64_t offset(const char *array, int64_t index) const
    {
        return offsets.is_int64 ? ptx::load<int64_t>(array + index * sizeof(int64_t))
                                : ptx::load<int32_t>(array + index * sizeof(int32_t));
    }

    // A sequence's part of a packed tensor, whose padding is the sequences from `padding` on.
    DEVICE attn_span tokens(const char *array, int64_t rows, int64_t padding,
                            int64_t sequence) const
    {
        if (!is_padding(sequence))
            return {offset(array, sequence), offset(array, sequence + 1)};
        return sequence == padding       ? attn_span{0, offset(array, 0)}
               : sequence == padding + 1 ? attn_span{offset(array, batch.count), rows}
                                         : attn_span{};
    }

    // In a dense batch, only the length counts.
    DEVICE attn_span queries_of(int64_t sequence) const
    {
        int64_t rows = params.first.base.queries;
        return offsets.count ? tokens(offsets.q, rows, batch.count, sequence) : attn_span{0, rows};
    }

    // Rows of k, or else slots, with those of any new keys.
    DEVICE attn_span keys_of(int64_t sequence) const
    {
        if (offsets.k)
            return tokens(offsets.k, params.first.base.keys, batch.count + 2, sequence);
        if (is_padding(sequence))
            return {};
        attn_span slots = old_slots(sequence);
        return {slots.begin, slots.end + pages.added};
    }

    // Only the fields that say which keys its queries see.
    DEVICE attn_sequence with_lengths(int64_t queries, int64_t keys) const
    {
        return {queries, keys, pages.top_left ? 0 : keys - queries};
    }

    // With the whole CTA. `places` is for where each new key goes: its page in the high half, and
    // its slot in the low.
    DEVICE bool is_refused(uint64_t *places) const
    {
        if (pages.step.is_open)
            return ptx::barrier_any(check_step());
        const attn_sequence &whole = params.first.base;
        bool found = false;
        for (int64_t i = ptx::thread_index(); i < offsets.count && !found; i += PLAN_THREADS)
            found =
                check_offset(CUDA_BAD_Q_OFFSET, offsets.q, i, whole.queries, offsets.max_queries) ||
                (offsets.k &&
                 check_offset(CUDA_BAD_K_OFFSET, offsets.k, i, whole.keys, offsets.max_keys));
        for (int64_t i = warp(); !offsets.k && i < batch.count && !found; i += PLAN_WARPS)
            found = check_sequence(i);
        return ptx::barrier_any(found) || (pages.added && ptx::barrier_any(check_new_keys(places)));
    }

    // ---- Checks. Each returns whether this thread has found a fault. ----

    DEVICE bool refuse(int reason, int64_t sequence, int64_t value, int64_t rows = 0) const
    {
        if (writes_sequences())
            ptx::store(params.refusal,
                       cuda_refusal{value, (uint32_t)sequence, (uint32_t)reason, (int32_t)rows});
        return true;
    }

    DEVICE bool check_offset(int reason, const char *array, int64_t index, int64_t rows,
                             int64_t max_length) const
    {
        int64_t value = offset(array, index);
        int64_t previous = index > 0 ? offset(array, index - 1) : 0;
        if (int fault = attn_check_offset(value, previous, index == batch.count, rows))
            return refuse(reason + fault, index, value, rows);
        return index > 0 && previous >= 0 && value - previous > max_length &&
               refuse(reason + CUDA_PAST_MASK, index, value);
    }

    // With a warp. It copies the ids of the pages in use: callers pad their tables with anything.
    DEVICE bool check_sequence(int64_t sequence) const
    {
        attn_span slots = old_slots(sequence);
        int64_t end = slots.end + pages.added;
        if (slots.end < 0 || end > pages.width * page_size())
            return refuse(offsets.count ? CUDA_BAD_LENGTH : CUDA_BAD_END, sequence, slots.end);
        if (slots.end > pages.max_end)
            return refuse(CUDA_PAST_MAX_END, sequence, slots.end);
        if (slots.begin < 0 || slots.begin > end)
            return refuse(CUDA_BAD_BEGIN, sequence, slots.begin);
        // In a left-padded prefill the first new keys are padding: stored, but not attended to.
        int64_t first = min64(slots.begin, slots.end);
        int64_t last_page = first < end ? ceil_div(end, page_size()) : 0;
        for (int64_t page = first / page_size() + lane(); page < last_page; page += LANES) {
            int64_t id = page_id(sequence, page);
            if (id < 0 || id >= pages.page_count)
                return refuse(CUDA_BAD_PAGE, sequence, id);
            if (writes_sequences())
                ptx::store(params.page_ids + sequence * pages.width + page, id);
        }
        return false;
    }

    // If two new keys had one slot, one token would attend to the other's key.
    DEVICE bool check_new_keys(uint64_t *places) const
    {
        int count = (int)(batch.count * pages.added);
        for (int i = ptx::thread_index(); i < count; i += PLAN_THREADS) {
            int64_t sequence = i / pages.added;
            int64_t slot = old_slots(sequence).end + i % pages.added;
            places[i] = page_id(sequence, slot / page_size()) << 32 | slot % page_size();
        }
        ptx::barrier();
        for (int i = ptx::thread_index(); i < count; i += PLAN_THREADS)
            for (int other = 0; other < i; other++)
                if (places[other] == places[i])
                    return refuse(CUDA_SHARED_SLOT, i / pages.added, places[i] >> 32);
        return false;
    }

    DEVICE bool check_step() const
    {
        if (ptx::thread_index() > 0)
            return false;
        if (!ptx::load<int32_t>(pages.step.is_open))
            return refuse(CUDA_NO_STEP, 0, 0);
        if (writes_sequences())
            ptx::store(pages.step.has_run, (int32_t)1);
        return false;
    }
};

template <class T> DEVICE void store_struct(T *to, const T &value)
{
    uint64_t words[sizeof value / sizeof(uint64_t)];
    memcpy(words, &value, sizeof value);
    UNROLL
    for (unsigned i = 0; i < sizeof words / sizeof *words; i++)
        ptx::store(reinterpret_cast<uint64_t *>(to) + i, words[i]);
}
