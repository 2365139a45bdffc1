#include "attn/cache/reclaim.h"

// ---- The size that a free list would have with the step's pages ----

typedef int64_t size_estimate(const page_free_list *free_list);

static int64_t current_size(const page_free_list *free_list)
{
    return max64(page_free_list_size(free_list),
                 free_list->used + free_list->evictable + free_list->wanted);
}

static int64_t size_if_worth_compacting(const page_free_list *free_list)
{
    return kv_compaction_is_worthwhile(free_list) ? kv_compacted_size(free_list)
                                                  : current_size(free_list);
}

static int64_t min_size_without_pins(const page_free_list *free_list)
{
    return free_list->used + free_list->wanted;
}

static int64_t min_size(const page_free_list *free_list)
{
    return max64(min_size_without_pins(free_list), free_list->pinned);
}

// Sets the bytes by which each placement would exceed its limit, and returns those that would.
static placement_set find_excess(const kv_reclaim *reclaim, size_estimate *size, int64_t *excess)
{
    page_budget *budget = reclaim->cache->budget;
    for (int placement = 0; placement < budget->backend->placements; placement++)
        excess[placement] = -reclaim->limit[placement];
    EACH_BUDGET_LIST (free_list, budget)
        page_free_list_add_bytes(free_list, size(free_list), excess);
    return page_budget_positive(budget, excess);
}

// Likewise for current_size, without looking at other caches.
static placement_set find_excess_now(const kv_reclaim *reclaim, int64_t *excess)
{
    const page_budget *budget = reclaim->cache->budget;
    for (int placement = 0; placement < budget->backend->placements; placement++)
        excess[placement] = budget->taken[placement] - reclaim->limit[placement];
    EACH_FREE_LIST (free_list, reclaim->cache)
        page_free_list_add_bytes(free_list, max64(free_list->wanted - free_list->free, 0), excess);
    return page_budget_positive(budget, excess);
}

// ---- Checking ----

static void note_refusal(const kv_reclaim *reclaim)
{
    page_budget *budget = reclaim->cache->budget;
    int64_t excess[PAGE_MAX_PLACEMENTS];
    budget->blocked_by_pins = !find_excess(reclaim, min_size_without_pins, excess);
    EACH_BUDGET_LIST (free_list, budget)
        kv_group_of(free_list)->cache->pins_block_step = false;
    EACH_BUDGET_LIST (free_list, budget) {
        free_list->freeable = min_size_without_pins(free_list) - free_list->pinned;
        kv_group_of(free_list)->cache->pins_block_step |= free_list->freeable < 0;
    }
}

static bool can_fit(kv_reclaim *reclaim)
{
    page_budget *budget = reclaim->cache->budget;
    reclaim->is_short = find_excess_now(reclaim, budget->shortage);
    if (!reclaim->is_short)
        return true;
    if (budget->pool_count > 1) {
        kv_find_pins(budget);
    } else { // no page has to move, so pins do not matter
        reclaim->cache->reader_changes++;
        EACH_FREE_LIST (free_list, reclaim->cache)
            free_list->pinned = 0;
    }
    if (!find_excess(reclaim, min_size, budget->shortage))
        return true;
    note_refusal(reclaim);
    return false;
}

bool kv_reclaim_check(kv_reclaim *reclaim, kv_cache *cache)
{
    page_budget *budget = cache->budget;
    reclaim->cache = cache;
    budget->blocked_by_pins = false;
    bool compacting = false;
    placement_set growing = 0;
    EACH_FREE_LIST (free_list, cache) {
        compacting |= group->pool.compacting;
        growing |= free_list->wanted > free_list->free ? free_list->placements : 0;
    }
    for (int placement = 0; placement < budget->backend->placements; placement++) {
        budget->shortage[placement] = 0;
        // A compaction may have exceeded the limit, which does not matter if the step adds no slab.
        reclaim->limit[placement] = growing >> placement & 1
                                        ? budget->limit
                                        : max64(budget->limit, budget->taken[placement]);
    }
    if (budget->compaction) {
        reclaim->is_short = false;
        int64_t excess[PAGE_MAX_PLACEMENTS];
        return !compacting && !find_excess_now(reclaim, excess);
    }
    return can_fit(reclaim);
}

// ---- Evicting ----

static void queue_by_age(priority_queue *queue, page_free_list *free_list)
{
    if (free_list->evictable > 0)
        priority_add(queue, &free_list->oldest, page_oldest(free_list)->idle_since, 0);
}

static page_free_list *take_oldest(priority_queue *queue)
{
    page_free_list *free_list = CONTAINER_OF(queue->first, page_free_list, oldest);
    priority_remove(queue, queue->first);
    return free_list;
}

// False if the page must be spilled first, and so it is for the next two functions.
static bool evict_oldest(page_free_list *free_list)
{
    page_budget *budget = free_list->pool->budget;
    if (budget->spills_first && !prefix_is_spilled(page_oldest(free_list))) {
        budget->unspilled = free_list;
        return false;
    }
    prefix_evict(free_list);
    return true;
}

static bool evict_to_cap(page_pool *pool)
{
    int64_t excess = pool->pages_used + pool->pages_evictable - pool->max_pages;
    for (int i = 0; i < pool->free_list_count; i++)
        excess += pool->free_lists[i].wanted;
    priority_queue queue = {0};
    for (int i = 0; i < pool->free_list_count && excess > 0; i++)
        queue_by_age(&queue, &pool->free_lists[i]);
    for (; excess > 0 && queue.first; excess--) {
        page_free_list *free_list = take_oldest(&queue);
        if (!evict_oldest(free_list))
            return false;
        queue_by_age(&queue, free_list);
    }
    return true;
}

// LRU eviction across all the budget's caches. The pages evicted from another pool count only once
// they are worth a compaction, or else each page that changed pools would cost the copy of a slab.
// So eviction stays with the free list of the oldest page until then, but never evicts more than a
// slab beyond the need.
static bool evict_to_limits(const kv_reclaim *reclaim)
{
    page_budget *budget = reclaim->cache->budget;
    int64_t excess[PAGE_MAX_PLACEMENTS];
    int64_t max_eviction[PAGE_MAX_PLACEMENTS];
    find_excess(reclaim, size_if_worth_compacting, excess);
    find_excess(reclaim, kv_compacted_size, max_eviction);
    for (int placement = 0; placement < budget->backend->placements; placement++)
        max_eviction[placement] += page_budget_slab_bytes(budget);
    priority_queue queue = {0};
    EACH_BUDGET_LIST (free_list, budget)
        queue_by_age(&queue, free_list);

    page_free_list *free_list = NULL;
    for (placement_set lacking; (lacking = page_budget_positive(budget, excess) &
                                           page_budget_positive(budget, max_eviction)) &&
                                (free_list || queue.first);) {
        free_list = free_list ? free_list : take_oldest(&queue);
        if (!(free_list->placements & lacking) ||
            kv_compacted_size(free_list) == min_size(free_list)) {
            free_list = NULL;
            continue;
        }
        int64_t before = size_if_worth_compacting(free_list);
        if (!evict_oldest(free_list))
            return false;
        int64_t gain = before - size_if_worth_compacting(free_list);
        page_free_list_add_bytes(free_list, -gain, excess);
        page_free_list_add_bytes(free_list, -1, max_eviction);
        if (gain > 0) {
            queue_by_age(&queue, free_list);
            free_list = NULL;
        }
    }
    return true;
}

// ---- Adding slabs ----

// A new slab doubles its free list, up to the largest size and the cache's share of the budget.
static int64_t grown_slab_size(const kv_reclaim *reclaim, const page_free_list *free_list,
                               int64_t missing)
{
    int64_t excess[PAGE_MAX_PLACEMENTS];
    find_excess_now(reclaim, excess);
    const page_pool *pool = free_list->pool;
    int64_t pages = min64(pool->slab_pages, max64(missing, page_free_list_size(free_list)));
    for (placement_set left = free_list->placements; left; left &= left - 1)
        pages = min64(pages, missing - excess[__builtin_ctzl(left)] / reclaim->cache->group_count /
                                           pool->page_bytes);
    return pages;
}

static bool add_slabs(const kv_reclaim *reclaim, page_free_list *free_list, fault *why)
{
    for (int64_t missing; (missing = free_list->wanted - free_list->free) > 0;) {
        int64_t exact = min64(missing, free_list->pool->slab_pages);
        int64_t pages = exact < free_list->pool->slab_pages
                            ? grown_slab_size(reclaim, free_list, exact)
                            : exact;
        if (!page_slab_add(free_list, pages, why) &&
            (pages == exact || why->code != FAULT_RESOURCE_EXHAUSTED ||
             !page_slab_add(free_list, exact, why)))
            return false;
    }
    return true;
}

// Returns the placements in which the back end refused a slab, if any.
static placement_set add_all_slabs(const kv_reclaim *reclaim, fault *why)
{
    EACH_FREE_LIST (free_list, reclaim->cache)
        if (!add_slabs(reclaim, free_list, why))
            return free_list->placements;
    return 0;
}

// Empty slabs were added last, so they are at the ends of their lists.
static void free_empty_slabs(kv_cache *cache)
{
    EACH_FREE_LIST (free_list, cache)
        while (!list_empty(&free_list->slabs)) {
            page_slab *slab = CONTAINER_OF(free_list->slabs.previous, page_slab, link);
            if (slab->free_count < slab->size)
                break;
            page_slab_relink(slab);
        }
}

// The device may have less memory than the budget says. What it has given is then the limit.
static bool lower_limits(kv_reclaim *reclaim, placement_set refused, fault *why)
{
    page_budget *budget = reclaim->cache->budget;
    for (placement_set left = refused; left; left &= left - 1)
        reclaim->limit[__builtin_ctzl(left)] = budget->taken[__builtin_ctzl(left)];
    free_empty_slabs(reclaim->cache);
    if (!budget->compaction && can_fit(reclaim))
        return true;
    fault_set(why, FAULT_RESOURCE_EXHAUSTED, "out of memory for KV pages");
    why->retryable = true;
    why->placements_out_of_pages = refused;
    return false;
}

bool kv_reclaim_run(kv_reclaim *reclaim, fault *why)
{
    kv_cache *cache = reclaim->cache;
    for (int64_t group = 0; group < cache->group_count; group++)
        if (!evict_to_cap(&cache->groups[group].pool))
            return FAIL(why, FAULT_OUT_OF_PAGES, "too few pages");
    for (;;) {
        int64_t excess[PAGE_MAX_PLACEMENTS];
        if (reclaim->is_short) {
            if (!evict_to_limits(reclaim))
                return FAIL(why, FAULT_OUT_OF_PAGES, "too few pages");
            if (find_excess_now(reclaim, excess)) {
                kv_compaction_plan(cache->budget, excess);
                return FAIL(why, FAULT_OUT_OF_PAGES, "too few pages");
            }
        }
        placement_set refused = add_all_slabs(reclaim, why);
        if (!refused)
            return true;
        if (why->code != FAULT_RESOURCE_EXHAUSTED || !lower_limits(reclaim, refused, why))
            return false;
    }
}

void kv_reclaim_end(kv_cache *cache)
{
    free_empty_slabs(cache);
    EACH_FREE_LIST (free_list, cache)
        free_list->wanted = 0;
}
