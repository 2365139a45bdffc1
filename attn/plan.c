#include "attn/plan.h"

#include <math.h>
#include <stdlib.h>

#include "attn/cost.h"
#include "attn/tile.h"

// A tile with more splits than this is left whole. Only broadcast keys can be so many.
#define MAX_SPLITS 65536
#define ITEMS_PER_CANCEL_CHECK 4096

static double cost_of(attn_span rows, attn_span keys)
{
    return (double)(attn_span_length(rows) + ATTN_FETCH_COST) *
           (double)(attn_span_length(keys) + ATTN_FETCH_COST);
}

static attn_work_item item_of(const attn_sequence *sequence, attn_tile tile)
{
    return (attn_work_item){sequence, tile.rows, tile.keys, cost_of(tile.rows, tile.keys),
                            .splits = 1};
}

// The tile of up to `size` rows from `first` on, as a single item.
static attn_work_item tile_at(const attn_batch *batch, const attn_sequence *sequence, int64_t first,
                              int64_t size)
{
    return item_of(sequence, attn_row_tile(batch, sequence, first, size));
}

static double batch_cost(const attn_batch *batch, int64_t tile_rows)
{
    double cost = 0;
    for (int64_t i = 0; i < batch->count; i++) {
        const attn_sequence *sequence = &batch->sequences[i];
        for (int64_t row = 0; row < sequence->queries * attn_group_size(batch); row += tile_rows)
            cost += tile_at(batch, sequence, row, tile_rows).cost;
    }
    return cost * (double)batch->kv.heads;
}

// Empties the plan, and keeps its memory.
static void begin_plan(attn_plan *plan, double cost)
{
    plan->count = plan->counters = plan->partials = plan->tile_rows = 0;
    plan->prefixes.count = 0;
    plan->cost = cost;
}

static bool add_item(attn_plan *plan, attn_work_item item, fault *why)
{
    if (plan->cancel && (plan->count + 1) % ITEMS_PER_CANCEL_CHECK == 0 &&
        !attn_cancel_check(plan->cancel, why))
        return false;
    attn_work_item *items =
        reserve_array(plan->items, &plan->capacity, plan->count + 1, sizeof item, "a plan", why);
    if (!items)
        return false;
    plan->items = items;
    plan->items[plan->count++] = item;
    plan->tile_rows = max64(plan->tile_rows, attn_span_length(item.rows));
    return true;
}

static int64_t partials_if_split(const attn_work_item *tile)
{
    return attn_split_count(tile->keys) * attn_span_length(tile->rows);
}

// A sequence of up to `max_rows` rows must be one tile. Its shared splits are collected
// in plan->cascade, at their indices in prefixes.members, for add_cascade_items.
static bool find_shared_prefixes(attn_plan *plan, const attn_batch *batch, int64_t max_rows,
                                 fault *why)
{
    if (!attn_shared_prefixes_find(&plan->prefixes, batch, max_rows, why))
        return false;
    int64_t count = plan->prefixes.member_count;
    if (count == 0)
        return true;
    attn_work_item *cascade = reserve_array(plan->cascade, &plan->cascade_capacity, count,
                                            sizeof *cascade, "a plan", why);
    if (!cascade)
        return false;
    plan->cascade = memset(cascade, 0, (size_t)count * sizeof *cascade);
    return true;
}

static bool has_shared_split(const attn_plan *plan, int64_t sequence, attn_span keys)
{
    int64_t end = plan->prefixes.count ? keys.end / ATTN_SPLIT_KEYS : 0;
    for (int64_t split = keys.begin / ATTN_SPLIT_KEYS; split < end; split++)
        if (attn_shared_prefixes_member(&plan->prefixes, sequence, split) >= 0)
            return true;
    return false;
}

// A cascade item of as many of the `count` splits as fit in `max_rows` rows.
static attn_work_item cascade_of(const attn_work_item *splits, int64_t count, int64_t max_rows)
{
    attn_work_item item = {.sequence = splits->sequence, .keys = splits->keys, .cascade = splits};
    do
        item.rows.end += attn_span_length(splits[item.cascade_count++].rows);
    while (item.cascade_count < count &&
           item.rows.end + attn_span_length(splits[item.cascade_count].rows) <= max_rows);
    item.cost = cost_of(item.rows, item.keys);
    return item;
}

static bool add_cascade_items(attn_plan *plan, int64_t max_rows, fault *why)
{
    for (int64_t i = 0; i < plan->prefixes.count; i++) {
        const attn_shared_split *shared = &plan->prefixes.splits[i];
        attn_work_item *splits = plan->cascade + shared->first;
        int64_t count = 0;
        for (int64_t member = 0; member < shared->count; member++)
            if (splits[member].sequence) // else its tile is whole, or in another plan
                splits[count++] = splits[member];
        for (int64_t done = 0; done < count;) {
            attn_work_item item = cascade_of(splits + done, count - done, max_rows);
            if (!add_item(plan, item.cascade_count > 1 ? item : splits[done], why))
                return false;
            done += item.cascade_count;
        }
    }
    return true;
}

// `sequence` is the index of the tile's sequence in the batch.
static bool add_tile(attn_plan *plan, attn_work_item tile, int64_t sequence, bool may_split,
                     fault *why)
{
    int64_t splits = attn_split_count(tile.keys);
    if (!may_split || splits < 2)
        return add_item(plan, tile, why);

    attn_work_item item = tile;
    item.splits = splits;
    item.counter = plan->counters++;
    item.first_partial = plan->partials;
    plan->partials += partials_if_split(&tile);
    for (item.split = 0; item.split < splits; item.split++) {
        item.keys = attn_split(tile.keys, item.split);
        item.cost = cost_of(item.rows, item.keys);
        int64_t member = attn_shared_prefixes_member(&plan->prefixes, sequence,
                                                     item.keys.begin / ATTN_SPLIT_KEYS);
        if (member >= 0)
            plan->cascade[member] = item;
        else if (!add_item(plan, item, why))
            return false;
    }
    return true;
}

static int heaviest_first(const void *left, const void *right)
{
    double a = ((const attn_work_item *)left)->cost;
    double b = ((const attn_work_item *)right)->cost;
    return (a < b) - (a > b);
}

static int heaviest_sequence_first(const void *left, const void *right)
{
    const attn_work_item *a = left;
    const attn_work_item *b = right;
    return a->sequence_cost != b->sequence_cost
               ? (a->sequence_cost < b->sequence_cost) - (a->sequence_cost > b->sequence_cost)
               : (a->sequence > b->sequence) - (a->sequence < b->sequence);
}

// Skips qsort if the items are in order already, as they are for sequences of equal length.
static void sort(attn_work_item *items, int64_t count, int (*compare)(const void *, const void *))
{
    for (int64_t i = 1; i < count; i++) {
        if (compare(&items[i - 1], &items[i]) > 0) {
            qsort(items, (size_t)count, sizeof *items, compare);
            return;
        }
    }
}

static int64_t end_of_sequence(const attn_plan *plan, int64_t first)
{
    int64_t end = first + 1;
    while (end < plan->count && plan->items[end].sequence == plan->items[first].sequence)
        end++;
    return end;
}

// Sets each item's sequence_cost. Returns the largest number of tiles in one sequence.
static int64_t set_sequence_costs(attn_plan *plan)
{
    int64_t max_tiles = 0;
    for (int64_t first = 0, end; first < plan->count; first = end) {
        end = end_of_sequence(plan, first);
        double sequence_cost = 0;
        int64_t tiles = 0;
        for (int64_t i = first; i < end; i++) {
            sequence_cost = fmax(sequence_cost, plan->items[i].cost);
            tiles += plan->items[i].split == 0 && !plan->items[i].cascade;
        }
        for (int64_t i = first; i < end; i++)
            plan->items[i].sequence_cost = sequence_cost;
        max_tiles = max64(max_tiles, tiles);
    }
    return max_tiles;
}

int64_t attn_band_heads(int64_t kv_heads, int64_t band_blocks, int64_t tiles)
{
    int64_t heads = tiles < 2 ? kv_heads : min64(ceil_div(band_blocks, tiles), kv_heads);
    while (kv_heads % heads)
        heads++;
    return heads;
}

// On entry the items are in the order of their sequences.
static void sort_in_bands(attn_plan *plan, int64_t kv_heads, int64_t band_blocks)
{
    int64_t max_tiles = band_blocks ? set_sequence_costs(plan) : 0;
    plan->band_heads = attn_band_heads(kv_heads, band_blocks, max_tiles);
    if (max_tiles < 2) {
        sort(plan->items, plan->count, heaviest_first);
        return;
    }
    sort(plan->items, plan->count, heaviest_sequence_first);
    int64_t min_items = ceil_div(band_blocks, plan->band_heads);
    for (int64_t first = 0, end; first < plan->count; first = end) {
        end = first + 2 * min_items > plan->count ? plan->count
                                                  : end_of_sequence(plan, first + min_items - 1);
        sort(plan->items + first, end - first, heaviest_first);
    }
}

static bool is_skipped(const attn_item_order *order, int64_t sequence)
{
    return order->skipped && order->skipped[sequence];
}

bool attn_plan_build(attn_plan *plan, const attn_batch *batch, const attn_plan_limits *limits,
                     fault *why)
{
    begin_plan(plan, batch_cost(batch, limits->max_tile_rows));
    if (!find_shared_prefixes(plan, batch, limits->min_tile_rows, why))
        return false;
    double max_item_cost =
        limits->threads == 1 ? INFINITY
                             : fmax(plan->cost / (double)(limits->threads * ATTN_ITEMS_PER_THREAD),
                                    limits->min_cost);

    for (int64_t i = 0; i < batch->count; i++) {
        const attn_sequence *sequence = &batch->sequences[i];
        for (int64_t row = 0; row < sequence->queries * attn_group_size(batch);) {
            int64_t size = limits->max_tile_rows;
            attn_work_item tile = tile_at(batch, sequence, row, size);
            while (tile.cost > max_item_cost && size / 2 >= limits->min_tile_rows) {
                size /= 2;
                tile = tile_at(batch, sequence, row, size);
            }
            bool fits = plan->partials + partials_if_split(&tile) <= limits->max_states;
            bool may_split =
                fits && (tile.cost > max_item_cost || has_shared_split(plan, i, tile.keys));
            if (!add_tile(plan, tile, i, may_split, why))
                return false;
            row = tile.rows.end;
        }
    }
    int64_t rows = limits->max_tile_rows;
    while (cost_of((attn_span){0, rows}, (attn_span){0, ATTN_SPLIT_KEYS}) > max_item_cost &&
           rows / 4 >= limits->min_tile_rows)
        rows /= 2;
    if (!add_cascade_items(plan, rows, why))
        return false;
    sort(plan->items, plan->count, heaviest_first);
    return true;
}

// A tile's cost here includes the tiles that add after it, so sorting keeps their order.
static bool add_backward_tiles(attn_plan *plan, const attn_batch *batch,
                               const attn_sequence *sequence, int64_t tile_rows, fault *why)
{
    int64_t tiles = ceil_div(sequence->queries * attn_group_size(batch), tile_rows);
    if (tiles == 0)
        return sequence->keys == 0 || add_item(plan, (attn_work_item){.sequence = sequence}, why);

    for (int64_t i = 0; i < tiles; i++) {
        attn_work_item tile = tile_at(batch, sequence, i * tile_rows, tile_rows);
        tile.counter = plan->counters + tiles - 1 - i;
        tile.first_partial = plan->partials;
        if (i > 0) {
            attn_work_item *next = &plan->items[plan->count - 1];
            next->previous_keys = tile.keys;
            tile.next_keys = next->keys;
            tile.cost += next->cost;
        }
        if (!add_item(plan, tile, why))
            return false;
    }
    if (tiles > 1) {
        plan->counters += tiles;
        plan->partials += sequence->keys;
    }
    return true;
}

bool attn_plan_build_backward(attn_plan *plan, const attn_batch *batch, int64_t tile_rows,
                              fault *why)
{
    begin_plan(plan, batch_cost(batch, tile_rows));
    for (int64_t i = 0; i < batch->count; i++)
        if (!add_backward_tiles(plan, batch, &batch->sequences[i], tile_rows, why))
            return false;
    sort(plan->items, plan->count, heaviest_first);
    return true;
}

bool attn_plan_build_row_tiles(attn_plan *plan, const attn_batch *batch, const attn_tiling *tiling,
                               attn_plan_cursor *next, fault *why)
{
    begin_plan(plan, 0);
    int64_t split_rows = min64(tiling->tile_rows, tiling->split_rows);
    if (!find_shared_prefixes(plan, batch, min64(split_rows, tiling->cascade_rows / 2), why))
        return false;
    while (next->sequence < batch->count && plan->partials <= tiling->max_partials) {
        const attn_sequence *sequence = &batch->sequences[next->sequence];
        int64_t rows = is_skipped(&tiling->order, next->sequence)
                           ? 0
                           : sequence->queries * attn_group_size(batch);
        if (next->row < rows) {
            attn_work_item tile = tile_at(batch, sequence, next->row, tiling->tile_rows);
            bool may_split =
                rows <= tiling->split_rows && attn_split_count(tile.keys) <= MAX_SPLITS;
            if (!add_tile(plan, tile, next->sequence, may_split, why))
                return false;
            next->row = tile.rows.end;
        }
        if (next->row == rows)
            *next = (attn_plan_cursor){next->sequence + 1};
    }
    if (!add_cascade_items(plan, tiling->cascade_rows, why))
        return false;
    sort_in_bands(plan, batch->kv.heads, tiling->order.band_blocks);
    return true;
}

bool attn_plan_build_key_tiles(attn_plan *plan, const attn_batch *batch,
                               const attn_key_tiling *tiling, attn_plan_cursor *next, fault *why)
{
    begin_plan(plan, 0);
    while (next->sequence < batch->count && plan->count < tiling->max_tiles) {
        const attn_sequence *sequence = &batch->sequences[next->sequence];
        attn_span range =
            tiling->all ? (attn_span){0, sequence->keys} : attn_all_visible_keys(batch, sequence);
        if (is_skipped(&tiling->order, next->sequence))
            range = (attn_span){0};
        int64_t first = max64(next->row, range.begin);
        attn_span keys = {first, min64(first + tiling->tile_keys, range.end)};
        if (keys.begin < keys.end &&
            !add_item(plan, item_of(sequence, attn_key_tile(batch, sequence, keys)), why))
            return false;
        next->row = keys.end;
        if (keys.end == range.end)
            *next = (attn_plan_cursor){next->sequence + 1};
    }
    sort_in_bands(plan, batch->kv.heads, tiling->order.band_blocks);
    return true;
}

void attn_plan_free(attn_plan *plan)
{
    free(plan->items);
    free(plan->cascade);
    attn_shared_prefixes_free(&plan->prefixes);
    *plan = (attn_plan){0};
}
