// The page allocator: pools of KV pages, and the memory budget that they share. For one thread.
//
// A pool hands out pages of one size. It takes memory from the back end in slabs, which start at
// one page and double up to 8 MiB, and returns each slab as soon as all its pages are free (but see
// `keeps_spares`). A slab belongs to one pool, so no two caches have pages in one allocation, and
// only a compaction (compact.h) can give its free pages to another pool.
//
// A placement is where memory is, such as one rank's GPU. A page is either whole in one placement,
// or has an equal part in every one: the back end says which, for each pool. So one placement can
// be full while others are empty, and whether pages fit is decided for each.
//
// A page is used while it has a reference. After that it is free, unless the prefix tree caches it.
// It is then evictable, and joins an LRU list.
#pragma once

#include "attn/cache/segments.h"
#include "base/list.h"
#include "base/priority.h"
#include "base/quota.h"

#define PAGE_MAX_PLACEMENTS 64

typedef struct page_pool page_pool;
typedef uint64_t placement_set; // a bit for each
#define ALL_PLACEMENTS UINT64_MAX

// Set `backend`, `limit`, `table_memory` and `parent`, and zero the rest. Sizes are in bytes.
typedef struct page_budget {
    attn_backend *backend;
    int64_t limit;                         // for each placement
    int64_t taken[PAGE_MAX_PLACEMENTS];    // by slabs
    int64_t occupied[PAGE_MAX_PLACEMENTS]; // by used and evictable pages
    quota *table_memory;                   // host memory for sequences, prefixes and steps; or NULL
    struct page_budget *parent; // for a tenant's budget, the device's, which counts its slabs too
    int64_t pool_count, spares;
    list free_lists; // of all its pools
    int64_t scans;   // numbers the tallies and victim scans, of which there is one at a time
    int64_t clock;   // for LRU: counts the pages that have become evictable
    list idle;       // of kv_sequence, in LRU order: the candidates for offloading

    // See reclaim.h.
    struct kv_compaction *compaction;      // or NULL
    int64_t shortage[PAGE_MAX_PLACEMENTS]; // of the step that was last refused
    bool blocked_by_pins;                  // that step would have fitted if no slab were pinned
    const void *claimant;                  // for the store: the step that waits for those pins
    bool spills_first;                     // a page must have a copy before it is evicted
    struct page_free_list *unspilled;      // whose oldest page had none, for that step; or NULL
} page_budget;

// A pool's slabs in one placement. A pool whose pages are in every placement has a single one.
typedef struct page_free_list {
    page_pool *pool;
    list link; // in budget->free_lists
    placement_set placements;
    list slabs, full_slabs;        // with and without a free page
    list lru;                      // of cached_page: the evictable ones, the oldest first
    int64_t free, used, evictable; // pages
    struct page_slab *spare;       // or NULL: see page_pool.keeps_spares

    // While memory is reclaimed for a step. All are counts of pages.
    int64_t wanted;                  // by the step
    int64_t pinned;                  // in pinned slabs: see compact.h
    int64_t freeable;                // the most used pages whose release would make room
    int64_t victim_pages, last_scan; // how many of the freeable pages that victim scan frees
    priority_node oldest;            // the key is the age of its oldest evictable page
} page_free_list;

// Visits the free lists of all a budget's pools. The body cannot `break`.
// NOLINTBEGIN(bugprone-macro-parentheses): `each` is a name being declared
#define EACH_BUDGET_LIST(each, budget)      \
    LIST_EACH (link, &(budget)->free_lists) \
        for (page_free_list *each = CONTAINER_OF(link, page_free_list, link); each; each = NULL)
// NOLINTEND(bugprone-macro-parentheses)

struct page_pool {
    page_budget *budget;
    kv_segments *segments; // that its slabs are in, if its cache is mapped; else NULL
    int64_t page_bytes;    // in each placement that a page is in
    int64_t slab_pages;    // in a slab of the largest size
    int64_t max_pages;     // the pool's cap, whatever the budget has
    int64_t pages_used, pages_evictable;
    bool compacting; // some of its pages are being moved, so none may be taken or written
    // While this is set, each free list keeps a slab that it would free, for its next of that size.
    // The budget counts that as freed, and really frees it before it takes any other memory.
    bool keeps_spares;
    bool everywhere; // each page has a part in every placement
    int free_list_count;
    uint8_t free_list_of[PAGE_MAX_PLACEMENTS]; // by logical page, modulo free_list_count
    page_free_list *free_lists;                // [free_list_count]
};

// The prefix tree's entry for a page that it caches.
typedef struct {
    attn_page page; // its memory is NULL if there is none
    void *owner;
    list link;                // in an LRU list, while the page is evictable
    int64_t idle_since;       // by the budget's clock
    struct prefix_copy *copy; // or NULL: see prefix.h
} cached_page;

// The least recently used of its evictable pages. It must have one.
static inline cached_page *page_oldest(const page_free_list *free_list)
{
    return CONTAINER_OF(free_list->lru.next, cached_page, link);
}

// A weak reference to the contents of a full page, for offloaded sequences that may want to share
// them again. When the page has been freed, it is pointed at the next that they are loaded into.
typedef struct page_weak_ref {
    int64_t references;
    attn_page page;     // its memory is NULL while no page has the contents
    const void *loader; // the step that has yet to fill that page, or NULL
    int64_t last_scan;  // the latest of budget->scans that counted it
} page_weak_ref;

typedef struct {
    cached_page *cached;
    page_weak_ref *weak_ref;
    int64_t last_scan; // the latest of budget->scans that counted it
    int32_t references;
    int32_t victim_references; // how many of them that scan has visited
    bool is_freed;             // by the victims of that scan
    uint16_t free_stack; // not about this page: one entry of the slab's stack of free page numbers
} page_record;

typedef struct page_slab {
    list link; // in one of its free list's two lists, or among a compaction's sources
    page_free_list *free_list;
    char *memory;
    int64_t address;          // in its pool's segments, if it has any
    atomic_bool is_populated; // likewise: see attn_segment_ops
    int64_t size, free_count; // in pages
    int64_t pin_epoch;        // the slab is pinned if this equals its cache's
    attn_page *destinations;  // [size] while it is a compaction's source: where each page is going
    page_record pages[];
} page_slab;

// `free_lists` are zeroed, one for each placement, and stay the caller's.
void page_pool_init(page_pool *pool, page_budget *budget, const attn_kv_shape *kv,
                    int64_t page_bytes, int64_t max_pages, page_free_list *free_lists);
// All its pages must be free.
void page_pool_destroy(page_pool *pool);

void page_budget_free_spares(page_budget *budget);

// The index of the free list whose pages are in a placement, or have a part there.
static inline int page_pool_free_list_in(const page_pool *pool, int placement)
{
    return pool->everywhere ? 0 : placement;
}

static inline int64_t page_free_list_size(const page_free_list *free_list)
{
    return free_list->free + free_list->used + free_list->evictable;
}

// Adds the size of `pages` of its pages to bytes[placement], for each of its placements. Sums stop
// at INT64_MAX.
void page_free_list_add_bytes(const page_free_list *free_list, int64_t pages, int64_t *bytes);

// ---- Pages ----

// Takes a free page to be a sequence's logical page `index`. It adds no slab (reclaim.h does), and
// fails with a bare FAULT_OUT_OF_PAGES if no page is free.
bool page_pool_take(page_pool *pool, int64_t index, attn_page *page, fault *why);
void page_retain(attn_page page);
void page_release(attn_page page);
// For a cached page that was the oldest when it was retained: it gets its age and place back.
void page_release_as_oldest(attn_page page);

// Whether it has several references, is cached or has a weak reference. It is then copy-on-write.
bool page_is_shared(attn_page page);
bool page_is_used(attn_page page);

// Makes a used page evictable, and not free, at its last release. Does nothing if it is cached.
void page_mark_cached(attn_page page, cached_page *cached, void *owner);
// Undoes that, which frees the page if it is evictable.
void page_evict(cached_page *cached);

// Retains the page's weak reference, or makes one. `page` may be empty. NULL if memory is short.
page_weak_ref *page_weak_ref_get(attn_page page);
// Points one that has no page at a page that was just taken.
void page_weak_ref_retarget(page_weak_ref *weak_ref, attn_page page, const void *loader);
// Accepts NULL.
void page_weak_ref_release(page_weak_ref *weak_ref);

// ---- Slabs, for reclaim.c and compact.c ----

// Adds a slab of `pages` free pages, whatever the budget says.
bool page_slab_add(page_free_list *free_list, int64_t pages, fault *why);
// Puts it in the right list, or frees it if it is empty. A compaction's source stays where it is.
void page_slab_relink(page_slab *slab);

// These two change neither the free list's counts nor the page's record.
attn_page page_slab_take(page_free_list *free_list);
void page_slab_release(attn_page page);

static inline attn_page page_slab_page(page_slab *slab, int64_t number)
{
    return (attn_page){slab->memory + number * slab->free_list->pool->page_bytes, slab};
}

static inline int64_t page_number(attn_page page)
{
    return (page.memory - page.slab->memory) / page.slab->free_list->pool->page_bytes;
}

// In a mapped cache: see segments.h.
static inline int64_t page_address(attn_page page)
{
    return page.slab->address + (page.memory - page.slab->memory);
}

static inline page_record *page_record_of(attn_page page)
{
    return &page.slab->pages[page_number(page)];
}

// ---- Whether pages would fit ----

// A count of one pool's pages.
typedef struct {
    page_pool *pool;
    int64_t pages[PAGE_MAX_PLACEMENTS]; // by free list
} page_tally;

void page_tally_begin(page_tally *tally, page_pool *pool);
// Adds a span of a sequence's logical pages.
void page_tally_add(page_tally *tally, attn_span pages);
// Adds a page that exists, unless this function has added it before.
void page_tally_add_once(page_tally *tally, attn_page page);
// Likewise for the page that an empty weak reference would be given, as logical page `index`.
void page_tally_add_weak_ref(page_tally *tally, page_weak_ref *weak_ref, int64_t index);
// Sets `wanted` in its pool's free lists.
void page_tally_want(const page_tally *tally);

// What the tallies of several pools would take from a budget. Zero it to start. Sums stop at
// INT64_MAX.
typedef struct {
    int64_t pages;
    bool over_cap_now;      // some pool would pass its max_pages
    bool over_cap;          // even if all its evictable pages were evicted
    bool over_cap_if_empty; // even if it had no other page
    struct {
        int64_t pages, bytes;
    } in[PAGE_MAX_PLACEMENTS];
} page_need;

void page_need_add(page_need *need, const page_tally *tally);

// Whether it fits, in the placements `where`, beside the occupied pages or, with `if_empty`, alone.
bool page_budget_has_room(const page_budget *budget, const page_need *need, placement_set where,
                          bool if_empty);
// The placements for which bytes[placement] > 0.
placement_set page_budget_positive(const page_budget *budget, const int64_t *bytes);

// The largest size of a slab that has more than one page.
int64_t page_budget_slab_bytes(const page_budget *budget);
// Summed over the placements.
int64_t page_budget_limit(const page_budget *budget);
int64_t page_budget_taken(const page_budget *budget);

// ---- Choosing victims ----

// After a step was refused, a scan finds the sequences whose offloading would end the budget's
// shortage. It visits each candidate's pages. A page counts as freed, and lowers the shortage, once
// all its references have been visited and if it is in a placement that is short.
typedef struct {
    int64_t shortage[PAGE_MAX_PLACEMENTS];
    bool exclusive; // only pages with a single reference count
} victim_scan;

void victim_scan_begin(victim_scan *scan, page_budget *budget, bool exclusive);
// Visits one reference. False if the page does not count.
bool victim_scan_page(victim_scan *scan, attn_page page);
// Whether the latest scan has counted the page as freed.
bool victim_scan_frees(attn_page page);
