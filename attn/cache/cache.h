// A paged KV cache, as in PagedAttention: the shape of one model's layers, and the pools of pages
// that hold its sequences.
//
// Layers of equal shape and window form a group. A page holds `page_size` tokens of every layer in
// its group, so a sequence has one page table per group, however many layers there are:
//
//   cache ── group 0 (layers 0, 2; window 128) ── pool ─┐
//        └── group 1 (layers 1, 3; no window)  ── pool ─┴─ the budget, shared by all caches
//
//   sequence ── table 0: [ -, -, p7, p2 ]     the front has slid out of the window
//           └── table 1: [ p0, p5, p1, p9 ]
//
// This is bookkeeping only, for one thread. Back ends touch the pages' contents, through batches.
//
// The modules of this folder, each built on those before it:
//   config, step_view, segments, pool, prefix, cache, page_table, sequence, offload, file, read,
//   compact, reclaim, spill, step
#pragma once

#include "attn/cache/config.h"
#include "attn/cache/prefix.h"
#include "base/block_cache.h"

typedef struct {
    struct kv_cache *cache;
    attn_kv_shape kv;
    int64_t window, layers;
    page_pool pool;
} kv_group;

typedef struct kv_cache {
    kv_config config; // owns its `layers`
    page_budget *budget;
    block_cache *block_cache; // for its steps' memory; NULL unless its owner sets it
    kv_layer *layers;         // [config.layer_count]
    kv_group *groups;
    int64_t group_count;
    page_free_list *free_lists; // [group_count, placements], for the pools
    kv_segments segments;       // if it is mapped
    prefix_tree prefixes;
    list members; // of kv_sequence: all of them, frozen forks included
    list readers; // the members in a step or frozen, whose pages other threads may be using
    // How often the readers have changed, and that count when kv_find_pins last looked at them.
    int64_t reader_changes, pin_epoch;
    bool pins_block_step; // its pinned slabs (compact.h) kept memory from the last refused step
    int64_t sequences, offloaded, tokens; // totals, without the frozen forks
    int64_t steps;
    int64_t background_uses; // frozen forks, plus its slabs that are being compacted
    int64_t ids_left;        // see token_ids.h
    int64_t last_version;    // see kv_sequence.version
} kv_cache;

// Pages of all groups, added up. The free pages and the limit are what one new sequence could take
// in equal shares for the groups, so the fullest placement decides them.
typedef struct {
    int64_t pages_used, pages_evictable, pages_free, pages_limit;
    int64_t bytes_used; // in all placements
} kv_usage;

kv_cache *kv_cache_create(page_budget *budget, const kv_config *config, fault *why);
// Its sequences, steps and compactions must be gone.
void kv_cache_destroy(kv_cache *cache);

// Fails, naming the first difference, unless the cache was created with this configuration.
bool kv_cache_matches(const kv_cache *cache, const kv_config *config, fault *why);

// The size of one page from each group.
int64_t kv_cache_page_bytes(const kv_cache *cache);

// Of the pages that are in one placement or have a part there, or of all for ATTN_EVERY_PLACEMENT.
kv_usage kv_cache_usage_in(kv_cache *cache, int placement);

static inline kv_usage kv_cache_usage(kv_cache *cache)
{
    return kv_cache_usage_in(cache, ATTN_EVERY_PLACEMENT);
}

// Visits the free lists of all the cache's groups, and declares `group` too.
// NOLINTBEGIN(bugprone-macro-parentheses): `free_list` is a name being declared
#define EACH_FREE_LIST(free_list, cache)                                                    \
    for (kv_group *group = (cache)->groups; group < (cache)->groups + (cache)->group_count; \
         group++)                                                                           \
        for (page_free_list *free_list = group->pool.free_lists;                            \
             free_list < group->pool.free_lists + group->pool.free_list_count; free_list++)
// NOLINTEND(bugprone-macro-parentheses)

static inline kv_group *kv_group_of(const page_free_list *free_list)
{
    return CONTAINER_OF(free_list->pool, kv_group, pool);
}

static inline int64_t kv_cache_first_needed(const kv_cache *cache, int64_t group, int64_t length)
{
    return kv_first_visible(cache->groups[group].window, length);
}

// A window keeps at least one token more than it needs. A client that resumes the sequence has no
// logits, so it must be able to compute the last token again, and any sequence can be forked under
// a name.
static inline int64_t kv_cache_first_page_to_keep(const kv_cache *cache, int64_t group,
                                                  int64_t length)
{
    return kv_cache_first_needed(cache, group, length - max64(cache->config.rollback, 1)) /
           cache->config.page_size;
}

// The size of one token's records (see attn/backend.h) in a group.
static inline int64_t kv_cache_token_bytes(const kv_cache *cache, int64_t group)
{
    const kv_group *g = &cache->groups[group];
    return g->layers * g->kv.heads * attn_record_bytes(&g->kv);
}

static inline attn_page_format kv_cache_page_format(const kv_cache *cache, int64_t group)
{
    return (attn_page_format){cache->groups[group].kv, cache->config.page_size,
                              cache->groups[group].layers};
}
