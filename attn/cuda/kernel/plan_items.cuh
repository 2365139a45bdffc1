// Writes one list of work items, with one CTA, for plan.cu.
//
// It takes PLAN_THREADS sequences at a time, heaviest first, and within a sequence the tiles that a
// causal mask leaves heaviest first. A sequence's tiles are adjacent, so they find its keys in L2.
#pragma once

#include "attn/cuda/kernel/plan_layout.cuh"
#include "attn/split.h"
#include "attn/tile.h"

struct list_storage {
    // The host has seen to it that these fit.
    struct alignas(16) tally {
        int32_t weight, items;
        int64_t partials;
    } tallies[PLAN_THREADS];

    struct entry {
        int32_t sequence, queries, keys;
        int64_t first_item, first_partial;
    } sorted[PLAN_THREADS];
};

struct list_writer {
    const layout &call;
    const cuda_item_list &list;

    // What one sequence adds to the list. Every tile has an item for each of the sequence's splits.
    struct share {
        attn_span tiles, keys;
        int64_t rows, splits;
    };

    DEVICE bool has_key_tiles() const
    {
        return list.kind == CUDA_KEY_TILES || list.kind == CUDA_VISIBLE_KEY_TILES;
    }

    DEVICE int64_t group() const
    {
        return call.batch.heads / call.batch.kv.heads;
    }

    DEVICE share share_of(const attn_sequence &s) const
    {
        int64_t rows = s.queries * group();
        attn_span keys = {0, s.keys}, queries = {0, s.queries};
        if (list.kind != CUDA_KEY_TILES)
            keys = attn_visible_key_range(&call.batch, &s, queries);
        if (has_key_tiles())
            return {{0, ceil_div(attn_span_length(keys), list.tile)}, keys, rows, 1};
        int64_t splits = rows <= list.split_rows ? max64(attn_split_count(keys), 1) : 1;
        attn_span tiles = {0, ceil_div(rows, list.tile)};
        int64_t before_decode = ceil_div(max64(rows - list.decode_rows, 0), list.tile);
        if (list.kind == CUDA_ROW_TILES)
            tiles.end = before_decode;
        else if (list.kind == CUDA_DECODE_TILES)
            tiles.begin = before_decode;
        else if (splits == 1)
            tiles.end = 0;
        return {tiles, keys, rows, splits};
    }

    DEVICE int64_t items_per_tile(const share &of) const
    {
        return list.kind == CUDA_TILES_TO_MERGE ? 1 : of.splits;
    }

    DEVICE cuda_work empty_item() const
    {
        return {0, {}, {}, 1, 0, (int32_t)call.sequence_count()};
    }

    DEVICE cuda_work key_item(const attn_sequence &s, attn_span keys, int64_t index) const
    {
        int64_t first = keys.begin + index * list.tile;
        attn_tile tile =
            attn_key_tile(&call.batch, &s, {first, min64(first + list.tile, keys.end)});
        int64_t unit = list.by_head ? group() : 1;
        return {0, tile.keys, {tile.rows.begin / unit, tile.rows.end / unit}, 1};
    }

    // The sequence's item number `index`.
    DEVICE cuda_work item_of(const list_storage::entry &entry, int64_t index) const
    {
        attn_sequence s = call.with_lengths(entry.queries, entry.keys);
        share of = share_of(s);
        cuda_work work;
        if (has_key_tiles()) {
            work = key_item(s, of.keys, index);
        } else {
            int64_t split = index % items_per_tile(of);
            int64_t first = (of.tiles.end - 1 - index / items_per_tile(of)) * list.tile;
            attn_tile tile = attn_row_tile(&call.batch, &s, first, list.tile);
            work = {0, tile.rows, tile.keys, clamp64(attn_split_count(tile.keys), 1, of.splits),
                    entry.first_partial + first * of.splits + split * attn_span_length(tile.rows)};
            if (split >= work.splits || (list.kind == CUDA_TILES_TO_MERGE && work.splits == 1))
                return empty_item();
            if (work.splits > 1)
                work.streamed = attn_split(tile.keys, split);
        }
        work.sequence = work.tma_index = entry.sequence;
        return work;
    }

    // Fills in this thread's tally.
    DEVICE list_storage::entry measure(list_storage &smem, int64_t sequence) const
    {
        attn_sequence s = call.with_lengths(attn_span_length(call.queries_of(sequence)),
                                            attn_span_length(call.keys_of(sequence)));
        share of = share_of(s);
        bool is_listed = contains(list.rows, call.is_padding(sequence) ? INT64_MAX - 1 : of.rows);
        smem.tallies[ptx::thread_index()] = {
            (int32_t)(has_key_tiles() ? of.rows : attn_span_length(of.keys) / of.splits),
            is_listed ? (int32_t)(attn_span_length(of.tiles) * items_per_tile(of)) : 0,
            is_listed && of.splits > 1 ? of.rows * of.splits : 0};
        return {(int32_t)sequence, (int32_t)s.queries, (int32_t)s.keys};
    }

    // Lists `count` sequences from `first` on, and adds to the two totals. Partial results are in
    // the sequences' own order, on which all the lists agree.
    DEVICE void add(list_storage &smem, int64_t first, int count, int64_t &items,
                    int64_t &partials) const
    {
        int thread = ptx::thread_index();
        list_storage::entry mine = {};
        if (thread < count)
            mine = measure(smem, first + thread);
        ptx::barrier();

        // One pass sorts, by counting the sequences that go before this one, and sums.
        int64_t first_item = mine.first_item = items;
        mine.first_partial = partials;
        int rank = 0;
        int32_t weight = thread < count ? smem.tallies[thread].weight : 0;
        for (int other = 0; other < count; other++) {
            auto tally = ptx::load_shared(smem.tallies[other]);
            bool is_before = tally.weight > weight || (tally.weight == weight && other < thread);
            rank += is_before;
            mine.first_item += is_before ? tally.items : 0;
            mine.first_partial += other < thread ? tally.partials : 0;
            items += tally.items;
            partials += tally.partials;
        }
        if (thread < count)
            smem.sorted[rank] = mine;
        ptx::barrier();

        for (int64_t i = first_item + thread; i < items; i += PLAN_THREADS) {
            int owner = 0; // the last sequence that begins no later
            for (int step = PLAN_THREADS / 2; step > 0; step /= 2)
                if (owner + step < count && smem.sorted[owner + step].first_item <= i)
                    owner += step;
            const auto &entry = smem.sorted[owner];
            store_struct(list.items + i, item_of(entry, i - entry.first_item));
        }
    }

    DEVICE void write(list_storage &smem, bool refused) const
    {
        int64_t items = 0, partials = 0, sequences = refused ? 0 : call.sequence_count();
        for (int64_t first = 0; first < sequences; first += PLAN_THREADS)
            add(smem, first, (int)min64(sequences - first, PLAN_THREADS), items, partials);
        for (int64_t i = items + ptx::thread_index(); i < list.count; i += PLAN_THREADS)
            store_struct(list.items + i, empty_item());
    }
};
