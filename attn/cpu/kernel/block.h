// FlashAttention's blocks: BLOCK_KEYS keys of K and V, and up to BLOCK_ROWS rows of Q that attend
// to them. Key numbers are relative to the KV block. KV blocks, Q blocks and register tiles in
// which no key is visible are skipped.
#pragma once

#include "attn/cpu/kernel/scores.h"

// ---- KV blocks ----

// Where a block's panels (see cpu/pages.h) are: packed into scratch, or in place in their pages.
// With PACKED_K only K is packed, and V is read in the caller's rows. With UNPACKED both are.
typedef enum {
    PACKED,
    PACKED_K,
    UNPACKED,
    PAGED_F32,
    PAGED_F16,
    PAGED_BF16,
    PAGED_FP8,
    PAGED_INT8
} panel_format;

typedef struct {
    int64_t first_key; // in the sequence
    key_set visible;   // to any of the task's rows
    panel_format format;
    const char *panels[BLOCK_PANELS];
    const char *upcoming[BLOCK_PANELS]; // for each panel in a page: the panel to prefetch
    int64_t v_offset;                   // of V within a panel, in elements
    attn_key in_rows; // with PACKED_K or UNPACKED: from the block's key `first_in_rows` on
    int64_t first_in_rows;
    bool is_far;            // with UNPACKED: the rows are probably in no cache
    int64_t upcoming_bytes; // to prefetch of each, if packed from pages; else 0
    const void *tile_state; // the tile implementation's; NULL for the fp32 tiles
} kv_block;

// Backward multiplies by K in both of a panel's layouts, so it packs a block three ways.
typedef struct {
    int64_t first_key;
    key_set visible;
    kv_block for_s;  // S = Q K'
    kv_block for_dp; // dP = dO V', with V laid out as K
    kv_block for_dq; // dQ = dS K, with K laid out as V
} backward_block;

// The masked keys between the first visible key and the last. Their weights are 0, but 0 times NaN
// is not, so packing replaces them with zeros.
static inline key_set gaps_in(key_set visible)
{
    return keys_in(span_of(visible)) & ~visible;
}

// The panel to prefetch while reading the one at `key`: a block further on or, at the end of the
// task's keys, in the next head's first block. Otherwise it is the panel itself, a no-op.
static inline const char *upcoming_panel(const task *t, int64_t key)
{
    int64_t wrapped = round_down(t->keys.begin, PANEL) + key % BLOCK_KEYS;
    if (key + BLOCK_KEYS < t->keys.end)
        return page_slot(t->batch, t->sequence, t->kv_head, key + BLOCK_KEYS);
    if (t->next_head_follows && wrapped < t->keys.end)
        return page_slot(t->batch, t->sequence, t->kv_head + 1, wrapped);
    return page_slot(t->batch, t->sequence, t->kv_head, key);
}

// PagedAttention's lookup: finds the block's panels in the page table, and loads any 8-bit scales.
static void find_panels(const task *t, kv_block *block)
{
    const attn_kv_shape *kv = &t->batch->kv;
    attn_span keys = span_of(block->visible);
    for (int64_t index = keys.begin / PANEL; index * PANEL < keys.end; index++) {
        int64_t first = block->first_key + index * PANEL;
        block->panels[index] = page_slot(t->batch, t->sequence, t->kv_head, first);
        block->upcoming[index] = upcoming_panel(t, first);
        for (int64_t k_or_v = 0; k_or_v < 2 && is_quantised(kv); k_or_v++) {
            int64_t offset = panel_elements(kv) + k_or_v * PANEL * SCALE_BYTES;
            memcpy(t->scratch->scales + k_or_v * BLOCK_KEYS + index * PANEL,
                   block->panels[index] + offset, PANEL * SCALE_BYTES);
            prefetch(block->upcoming[index] + offset);
        }
    }
}

// Up to this many rows, converting keys at each use costs less than packing them first.
#define MAX_ROWS_IN_PLACE (4 * (int64_t)TILE_ROWS)

// Returns true if the block is ready to be read in its pages, as in decode. Otherwise the caller
// must pack it, from block->panels if the pages hold panels.
static bool open_block(const task *t, int64_t max_rows_in_place, kv_block *block)
{
    static const panel_format of_dtype[] = {
        [ATTN_F32] = PAGED_F32, [ATTN_F16] = PAGED_F16, [ATTN_BF16] = PAGED_BF16};
    const attn_kv_shape *kv = &t->batch->kv;
    bool has_panels = page_has_panels(kv, t->batch->page_size);
    if (has_panels)
        find_panels(t, block);

    bool in_place = has_panels && t->rows <= max_rows_in_place && !gaps_in(block->visible);
    bool prefetches = has_panels && !in_place && block->visible == ALL_KEYS;
    block->upcoming_bytes = prefetches ? PANEL * page_slot_bytes(kv, PANEL) : 0;
    block->v_offset = panel_v_offset(kv);
    block->tile_state = NULL;
    block->format = !in_place                     ? PACKED
                    : kv->format == ATTN_FP8_E4M3 ? PAGED_FP8
                    : kv->format == ATTN_INT8     ? PAGED_INT8
                                                  : of_dtype[kv->dtype];
    return in_place;
}

// Reading a block in place prefetches the next one, but reading a packed block does not. So each
// row prefetches a slice of it: as much as can arrive during that row's softmax.
INLINE void prefetch_next_block(const kv_block *block, uint64_t row)
{
    enum { SLICE = 8 * CACHE_LINE };
    int64_t offset = row / BLOCK_PANELS * SLICE;
    if (offset >= block->upcoming_bytes)
        return;
    UNROLL
    for (int64_t i = 0; i < SLICE; i += CACHE_LINE)
        prefetch(block->upcoming[row % BLOCK_PANELS] + offset + i);
}

// ---- Q blocks ----

// Rounding error grows with a sum's length, and would show in an fp32 result. So a sum restarts at
// each multiple of this many terms, and each such chunk is then added to the total.
static inline int64_t chunk_length(const task *t)
{
    return t->batch->dtype == ATTN_F32 ? 32 : BLOCK_KEYS;
}

static inline attn_span chunk_from(int64_t begin, int64_t end, int64_t length)
{
    return (attn_span){begin, min64((begin | (length - 1)) + 1, end)};
}

typedef struct {
    int64_t first, rows;             // among the task's rows
    attn_span keys;                  // from the first key that any row sees to the last
    int64_t tile_rows;               // of a register tile
    attn_span tile_keys[BLOCK_ROWS]; // for each row: like `keys`, for the rows of its register tile
    int64_t chunk;                   // the task's chunk_length
} q_block;

// Starts at the task's row `first`. False if its rows see no key of the current KV block.
static inline bool q_block_begin(q_block *qb, const task *t, int64_t first)
{
    qb->first = first;
    qb->rows = min64(BLOCK_ROWS, t->rows - first);
    qb->tile_rows = ceil_div(qb->rows, ceil_div(qb->rows, TILE_ROWS)); // 4 and 4 beat 6 and 2
    qb->chunk = chunk_length(t);
    key_set any = 0;
    for (int64_t row = 0; row < qb->rows; row += qb->tile_rows) {
        int64_t end = min64(row + qb->tile_rows, qb->rows);
        key_set keys = 0;
        for (int64_t i = row; i < end; i++)
            keys |= t->scratch->visible[first + i];
        attn_span span = span_of(keys);
        for (int64_t i = row; i < end; i++)
            qb->tile_keys[i] = span;
        any |= keys;
    }
    qb->keys = span_of(any);
    return any != 0;
}

// The columns of S that are computed for one row of the block.
static inline attn_span score_columns(const q_block *qb, int64_t row)
{
    return whole_vectors(qb->tile_keys[row]);
}
