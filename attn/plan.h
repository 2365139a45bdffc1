// The planner: turns a batch's lengths into a flat list of work items, heaviest first.
//
// A sequence's rows are its (query, head within the GQA group) pairs, query by query, so the heads
// that share a KV head also share each load of it. A query tile is a run of rows with all the keys
// that they see. Every item is run once for each KV head. In forward it is one of three kinds:
//
//   a tile      all of a query tile's keys, on one thread.
//   a split     split-KV (flash-decoding): some of the keys of a tile that is too heavy for one
//               thread. It leaves a partial result, the softmax state, for each of its rows.
//   a cascade   cascade attention: several sequences' splits that lie in the same pages (see
//               shared_prefix.h). It reads the keys once, and leaves each split's partial results.
//
// Splits start at multiples of ATTN_SPLIT_KEYS, and kernels merge them in ascending order. The CPU
// kernels do so for a whole tile too, which makes them batch-invariant under any plan.
#pragma once

#include "attn/cancel.h"
#include "attn/shared_prefix.h"

// With this many items each, threads finish close together.
#define ATTN_ITEMS_PER_THREAD 4

typedef struct attn_work_item {
    const attn_sequence *sequence;
    attn_span rows, keys;
    double cost;          // in (row, key) pairs
    double sequence_cost; // in a plan with bands: the greatest cost among its sequence's items

    // Forward: this is item `split` of its tile's `splits`. A whole tile is the only split.
    int64_t split, splits;
    // Backward: the keys of the tiles that add to dK and dV just before and just after this one.
    attn_span previous_keys, next_keys;
    // For items that share a result: the plan's counter that synchronises them, and their first
    // partial result in the workspace: a row's softmax state, or in backward a key's dk and dv.
    int64_t counter, first_partial;
    // Forward: the splits in a cascade item, or none. Its rows are their rows, end to end, and its
    // sequence is the first split's.
    const struct attn_work_item *cascade;
    int64_t cascade_count;
} attn_work_item;

// What attn_plan_build needs to know of a back end.
typedef struct {
    int64_t threads;
    int64_t max_tile_rows, min_tile_rows; // tiles are halved in this range to occupy the threads
    int64_t max_states;                   // the limit on partial results, per KV head
    double min_cost;                      // of an item that is worth waking a thread for
} attn_plan_limits;

// Zero it once, then reuse it: its memory is kept between batches.
typedef struct {
    const attn_cancel_token *cancel; // optional: checked periodically while a long plan is built
    attn_work_item *items;
    int64_t count, capacity;
    int64_t counters, partials; // per KV head
    int64_t tile_rows;          // of the largest tile
    double cost;                // of the whole batch
    int64_t band_heads;         // see attn_item_order; it divides the number of KV heads

    attn_shared_prefixes prefixes;
    attn_work_item *cascade; // the splits that cascade items point to
    int64_t cascade_capacity;
} attn_plan;

// Forward on the CPU.
bool attn_plan_build(attn_plan *plan, const attn_batch *batch, const attn_plan_limits *limits,
                     fault *why);

// Deterministic backward on the CPU. A tile owns its rows of dq, but all of a sequence's tiles add
// to its dk and dv. They do so in a fixed order, from the last rows to the first, and their size is
// fixed, so the sums are the same for any number of threads. Each tile is listed after the one that
// adds before it, and has the next counter: taken in order, no item waits for one that has not
// begun. A sequence with keys and no queries gets a tile without rows.
bool attn_plan_build_backward(attn_plan *plan, const attn_batch *batch, int64_t tile_rows,
                              fault *why);

// Which items a plan for a GPU has, and in what order. Zeroed, it has all, heaviest first.
//
// Thread blocks that run together should stream the same keys, so that they hit in L2. So items are
// grouped in bands. A band is some KV heads of some sequences, heaviest item first.
typedef struct {
    const bool *skipped; // optional: for each sequence, whether another kernel family runs it
    int64_t band_blocks; // the minimum of (item, KV head) pairs in a band
} attn_item_order;

// The KV heads in a band, if a sequence has this many tiles.
int64_t attn_band_heads(int64_t kv_heads, int64_t band_blocks, int64_t tiles);

// Forward on a GPU. Tiles have one size, and whether a tile is split depends on its sequence alone.
// So the results are batch-invariant even where splitting changes the bits.
typedef struct {
    int64_t tile_rows;
    int64_t split_rows;   // the tiles of a sequence with no more rows than this are split
    int64_t max_partials; // a plan ends with the tile that passes this
    int64_t cascade_rows; // the limit on a cascade item's rows, or 0 for no such items
    attn_item_order order;
} attn_tiling;

// Where the next plan of a batch begins. Start from zero, and stop at the batch's count.
typedef struct {
    int64_t sequence, row;
} attn_plan_cursor;

bool attn_plan_build_row_tiles(attn_plan *plan, const attn_batch *batch, const attn_tiling *tiling,
                               attn_plan_cursor *next, fault *why);

// For dK and dV on a GPU: tiles of keys, each with the rows that may see them.
typedef struct {
    int64_t tile_keys;
    int64_t max_tiles; // in one plan
    bool all;          // or only the keys that some query sees
    attn_item_order order;
} attn_key_tiling;

// The cursor's row counts keys.
bool attn_plan_build_key_tiles(attn_plan *plan, const attn_batch *batch,
                               const attn_key_tiling *tiling, attn_plan_cursor *next, fault *why);

void attn_plan_free(attn_plan *plan);
