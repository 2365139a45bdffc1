// Page pools, and the memory budget that they share.
//
// A pool hands out pages of one size. It takes memory from the back end a slab at a time, charged
// to the budget of the slab's placement, and returns each slab as soon as all its pages are back.
// So a cache holds memory only as it fills, and what it frees is there for any other.
#pragma once

#include "attn/backend.h"
#include "base/list.h"

#define PAGE_MAX_PLACEMENTS 64

typedef struct {
    attn_backend *backend;
    int64_t limit;                      // in bytes, for each placement
    int64_t taken[PAGE_MAX_PLACEMENTS]; // by slabs
} page_budget;

typedef struct {
    page_budget *budget;
    int64_t page_bytes, slab_pages;
    int64_t max_pages; // the pool's own cap, whatever the budget has
    int64_t pages_used;
    struct {
        list slabs; // those with a free page
        int64_t pages;
    } free[PAGE_MAX_PLACEMENTS];
} page_pool;

// A pool whose pages are all back holds nothing, and needs no cleaning up.
void page_pool_init(page_pool *pool, page_budget *budget, int64_t page_bytes, int64_t max_pages);

// Takes a page to be a sequence's logical page `index`. FAULT_OUT_OF_PAGES, still without its
// counts, if the cap or the budget is reached.
bool page_pool_take(page_pool *pool, int64_t index, attn_page *page, fault *why);
void page_pool_give(page_pool *pool, attn_page page);

// The bytes of new slabs that `pages` more pages would need: now, or if the pool were empty.
// INT64_MAX if they are past the pool's cap or any budget.
int64_t page_pool_bytes_to_grow(const page_pool *pool, int64_t pages, bool from_empty);

// Summed over the placements.
int64_t page_budget_limit(const page_budget *budget);
int64_t page_budget_taken(const page_budget *budget);
