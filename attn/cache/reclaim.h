// Reclaims memory for a step, so that each of its cache's free lists has the `wanted` pages.
//
// It first checks whether the step can fit at all, so a refused step evicts nothing. It then uses
// the memory that no slab has, evicts cached prefixes in LRU order, and plans a compaction.
//
// A compaction takes a while. So the step fails with FAULT_OUT_OF_PAGES, and leaves that work in
// budget->compaction. Its caller runs that, or waits for whoever does, and tries again.
//
// So does spilling. While budget->spills_first is set, eviction stops at a page that has no copy
// (see prefix.h), and the step fails likewise, with that page's free list in budget->unspilled.
//
// The free pages of a pinned slab cannot be reclaimed. If only that prevents the step, a refusal
// sets budget->blocked_by_pins, and `pins_block_step` in the caches that have the pins.
#pragma once

#include "attn/cache/compact.h"

typedef struct {
    kv_cache *cache;
    int64_t limit[PAGE_MAX_PLACEMENTS]; // in bytes, of all the budget's slabs
    bool is_short;                      // the memory that no slab has is not enough
} kv_reclaim;

// Whether the step can fit. It sets budget->shortage.
bool kv_reclaim_check(kv_reclaim *reclaim, kv_cache *cache);
// After a check that has passed. It also evicts to keep the cache within its max_tokens.
bool kv_reclaim_run(kv_reclaim *reclaim, fault *why);
// After either, once the step has taken its pages or has failed.
void kv_reclaim_end(kv_cache *cache);
