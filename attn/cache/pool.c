#include "attn/cache/pool.h"

#include <stdlib.h>

// The largest slab is big enough for huge pages, but stays a small share of the budget.
#define SLAB_BYTES (8 * MIB)
#define MIN_SLABS_PER_BUDGET 64
#define MAX_SLAB_PAGES 16384

int64_t page_budget_slab_bytes(const page_budget *budget)
{
    return min64(SLAB_BYTES, budget->limit / MIN_SLABS_PER_BUDGET);
}

void page_pool_init(page_pool *pool, page_budget *budget, const attn_kv_shape *kv,
                    int64_t page_bytes, int64_t max_pages, page_free_list *free_lists)
{
    if (budget->pool_count++ == 0) {
        list_init(&budget->free_lists);
        list_init(&budget->idle);
    }
    const attn_backend *backend = budget->backend;
    int64_t target = page_budget_slab_bytes(budget);
    bool everywhere = backend->place(backend, kv, 0) == ATTN_EVERY_PLACEMENT;
    *pool = (page_pool){
        .budget = budget,
        .page_bytes = page_bytes,
        .slab_pages = clamp64(target / page_bytes, 1, min64(MAX_SLAB_PAGES, max_pages)),
        .max_pages = max_pages,
        .everywhere = everywhere,
        .free_lists = free_lists,
        .free_list_count = everywhere ? 1 : backend->placements,
    };
    for (int i = 0; i < pool->free_list_count; i++) {
        pool->free_list_of[i] = everywhere ? 0 : (uint8_t)backend->place(backend, kv, i);
        free_lists[i].pool = pool;
        list_append(&budget->free_lists, &free_lists[i].link);
        list_init(&free_lists[i].slabs);
        list_init(&free_lists[i].full_slabs);
        list_init(&free_lists[i].lru);
    }
    for (int placement = 0; placement < backend->placements; placement++)
        free_lists[page_pool_free_list_in(pool, placement)].placements |= 1UL << placement;
}

void page_pool_destroy(page_pool *pool)
{
    page_budget_free_spares(pool->budget);
    for (int i = 0; i < pool->free_list_count; i++)
        list_remove(&pool->free_lists[i].link);
    pool->budget->pool_count--;
}

static int free_list_for(const page_pool *pool, int64_t index)
{
    return pool->free_list_of[index % pool->free_list_count];
}

static void add_saturating(int64_t *sum, int64_t count, int64_t each)
{
    if (*sum < INT64_MAX && !add_product(sum, count, each))
        *sum = INT64_MAX;
}

void page_free_list_add_bytes(const page_free_list *free_list, int64_t pages, int64_t *bytes)
{
    for (placement_set left = free_list->placements; left; left &= left - 1)
        add_saturating(&bytes[__builtin_ctzl(left)], pages, free_list->pool->page_bytes);
}

placement_set page_budget_positive(const page_budget *budget, const int64_t *bytes)
{
    placement_set positive = 0;
    for (int placement = 0; placement < budget->backend->placements; placement++)
        positive |= (placement_set)(bytes[placement] > 0) << placement;
    return positive;
}

// ---- Slabs ----

// The placement to pass to the back end.
static int placement_of(const page_free_list *free_list)
{
    return free_list->pool->everywhere ? ATTN_EVERY_PLACEMENT
                                       : (int)(free_list - free_list->pool->free_lists);
}

// Accounts for a slab that is added or, with a negative count, freed.
static void resize(page_free_list *free_list, int64_t pages)
{
    free_list->free += pages;
    for (page_budget *budget = free_list->pool->budget; budget; budget = budget->parent)
        page_free_list_add_bytes(free_list, pages, budget->taken);
}

static page_slab *create_slab(page_free_list *free_list, int64_t pages, fault *why)
{
    const page_pool *pool = free_list->pool;
    attn_backend *backend = pool->budget->backend;
    page_slab *slab = malloc(sizeof *slab + (size_t)pages * sizeof *slab->pages);
    if (!slab) {
        (void)NO_MEMORY(why, "KV pages");
        return NULL;
    }
    int64_t bytes = pages * pool->page_bytes;
    *slab = (page_slab){.free_list = free_list, .size = pages, .free_count = pages};
    slab->memory = pool->segments ? kv_segments_allocate(pool->segments, bytes, &slab->address, why)
                                  : backend->allocate(backend, placement_of(free_list), bytes, why);
    if (slab->memory)
        return slab;
    free(slab);
    return NULL;
}

// Accepts NULL.
static void destroy_slab(page_slab *slab)
{
    if (!slab)
        return;
    const page_pool *pool = slab->free_list->pool;
    attn_backend *backend = pool->budget->backend;
    int64_t bytes = slab->size * pool->page_bytes;
    if (pool->segments)
        kv_segments_release(pool->segments, slab->address, bytes);
    else
        backend->release(backend, placement_of(slab->free_list), slab->memory, bytes);
    free(slab);
}

static void replace_spare(page_free_list *free_list, page_slab *spare)
{
    free_list->pool->budget->spares += (spare != NULL) - (free_list->spare != NULL);
    free_list->spare = spare;
}

void page_budget_free_spares(page_budget *budget)
{
    if (budget->spares == 0)
        return;
    EACH_BUDGET_LIST (free_list, budget) {
        destroy_slab(free_list->spare);
        replace_spare(free_list, NULL);
    }
}

bool page_slab_add(page_free_list *free_list, int64_t pages, fault *why)
{
    page_slab *slab = free_list->spare;
    if (slab && slab->size == pages) {
        replace_spare(free_list, NULL);
        slab->pin_epoch = 0;
    } else {
        page_budget_free_spares(free_list->pool->budget);
        if (!(slab = create_slab(free_list, pages, why)))
            return false;
    }
    for (int64_t i = 0; i < pages; i++)
        slab->pages[i] = (page_record){.free_stack = (uint16_t)(pages - 1 - i)};
    list_append(&free_list->slabs, &slab->link);
    resize(free_list, pages);
    return true;
}

void page_slab_relink(page_slab *slab)
{
    if (slab->destinations)
        return;
    page_free_list *free_list = slab->free_list;
    list_remove(&slab->link);
    if (slab->free_count < slab->size) {
        list_append(slab->free_count ? &free_list->slabs : &free_list->full_slabs, &slab->link);
        return;
    }
    resize(free_list, -slab->size);
    if (free_list->pool->keeps_spares && !free_list->spare)
        replace_spare(free_list, slab);
    else
        destroy_slab(slab);
}

attn_page page_slab_take(page_free_list *free_list)
{
    page_slab *slab = CONTAINER_OF(free_list->slabs.next, page_slab, link);
    attn_page page = page_slab_page(slab, slab->pages[--slab->free_count].free_stack);
    if (slab->free_count == 0)
        page_slab_relink(slab);
    return page;
}

void page_slab_release(attn_page page)
{
    page_slab *slab = page.slab;
    slab->pages[slab->free_count++].free_stack = (uint16_t)page_number(page);
    if (slab->free_count == 1 || slab->free_count == slab->size)
        page_slab_relink(slab);
}

// ---- Pages ----

static void count_pages(attn_page page, int64_t used, int64_t evictable)
{
    page_free_list *free_list = page.slab->free_list;
    page_pool *pool = free_list->pool;
    free_list->used += used;
    free_list->evictable += evictable;
    free_list->free -= used + evictable;
    page_free_list_add_bytes(free_list, used + evictable, pool->budget->occupied);
    pool->pages_used += used;
    pool->pages_evictable += evictable;
}

bool page_pool_take(page_pool *pool, int64_t index, attn_page *page, fault *why)
{
    page_free_list *free_list = &pool->free_lists[free_list_for(pool, index)];
    if (free_list->free == 0)
        return FAIL(why, FAULT_OUT_OF_PAGES, "no page is free");
    *page = page_slab_take(free_list);
    page_record_of(*page)->references = 1;
    count_pages(*page, 1, 0);
    return true;
}

void page_retain(attn_page page)
{
    page_record *record = page_record_of(page);
    if (record->references++ > 0)
        return;
    list_remove(&record->cached->link);
    count_pages(page, 1, -1);
}

void page_release(attn_page page)
{
    page_record *record = page_record_of(page);
    if (--record->references > 0)
        return;
    count_pages(page, -1, record->cached != NULL);
    if (record->cached) {
        page_free_list *free_list = page.slab->free_list;
        record->cached->idle_since = free_list->pool->budget->clock++;
        list_append(&free_list->lru, &record->cached->link);
        return;
    }
    if (record->weak_ref)
        *record->weak_ref = (page_weak_ref){record->weak_ref->references};
    record->weak_ref = NULL;
    page_slab_release(page);
}

void page_release_as_oldest(attn_page page)
{
    page_record *record = page_record_of(page);
    if (--record->references > 0)
        return;
    count_pages(page, -1, 1);
    list_append(page.slab->free_list->lru.next, &record->cached->link); // before the first
}

bool page_is_shared(attn_page page)
{
    const page_record *record = page_record_of(page);
    return record->references > 1 || record->cached || record->weak_ref;
}

bool page_is_used(attn_page page)
{
    return page_record_of(page)->references > 0;
}

void page_mark_cached(attn_page page, cached_page *cached, void *owner)
{
    page_record *record = page_record_of(page);
    if (record->cached)
        return;
    *cached = (cached_page){page, owner, .copy = cached->copy};
    record->cached = cached;
}

void page_evict(cached_page *cached)
{
    page_retain(cached->page);
    page_record_of(cached->page)->cached = NULL;
    page_release(cached->page);
    cached->page = (attn_page){0};
}

// ---- Weak references ----

page_weak_ref *page_weak_ref_get(attn_page page)
{
    page_weak_ref *weak_ref = page.memory ? page_record_of(page)->weak_ref : NULL;
    if (weak_ref) {
        weak_ref->references++;
    } else if ((weak_ref = malloc(sizeof *weak_ref))) {
        *weak_ref = (page_weak_ref){.references = 1};
        if (page.memory)
            page_weak_ref_retarget(weak_ref, page, NULL);
    }
    return weak_ref;
}

void page_weak_ref_retarget(page_weak_ref *weak_ref, attn_page page, const void *loader)
{
    weak_ref->page = page;
    weak_ref->loader = loader;
    page_record_of(page)->weak_ref = weak_ref;
}

void page_weak_ref_release(page_weak_ref *weak_ref)
{
    if (!weak_ref || --weak_ref->references > 0)
        return;
    if (weak_ref->page.memory)
        page_record_of(weak_ref->page)->weak_ref = NULL;
    free(weak_ref);
}

// ---- Whether pages would fit ----

void page_tally_begin(page_tally *tally, page_pool *pool)
{
    pool->budget->scans++;
    tally->pool = pool;
    memset(tally->pages, 0, (size_t)pool->free_list_count * sizeof *tally->pages);
}

void page_tally_add(page_tally *tally, attn_span pages)
{
    int64_t period = tally->pool->free_list_count;
    for (int64_t index = pages.begin; index < min64(pages.end, pages.begin + period); index++)
        tally->pages[free_list_for(tally->pool, index)] += ceil_div(pages.end - index, period);
}

void page_tally_add_once(page_tally *tally, attn_page page)
{
    page_record *record = page_record_of(page);
    tally->pages[page.slab->free_list - tally->pool->free_lists] +=
        record->last_scan != tally->pool->budget->scans;
    record->last_scan = tally->pool->budget->scans;
}

void page_tally_add_weak_ref(page_tally *tally, page_weak_ref *weak_ref, int64_t index)
{
    tally->pages[free_list_for(tally->pool, index)] +=
        weak_ref->last_scan != tally->pool->budget->scans;
    weak_ref->last_scan = tally->pool->budget->scans;
}

void page_tally_want(const page_tally *tally)
{
    for (int i = 0; i < tally->pool->free_list_count; i++)
        tally->pool->free_lists[i].wanted = tally->pages[i];
}

void page_need_add(page_need *need, const page_tally *tally)
{
    const page_pool *pool = tally->pool;
    int64_t total = 0;
    for (int i = 0; i < pool->free_list_count; i++)
        add_saturating(&total, tally->pages[i], 1);
    add_saturating(&need->pages, total, 1);
    need->over_cap_if_empty |= total > pool->max_pages;
    need->over_cap |= total > pool->max_pages - pool->pages_used;
    need->over_cap_now |= total > pool->max_pages - pool->pages_used - pool->pages_evictable;

    for (int placement = 0; placement < pool->budget->backend->placements; placement++) {
        int64_t pages = tally->pages[page_pool_free_list_in(pool, placement)];
        add_saturating(&need->in[placement].pages, pages, 1);
        add_saturating(&need->in[placement].bytes, pages, pool->page_bytes);
    }
}

bool page_budget_has_room(const page_budget *budget, const page_need *need, placement_set where,
                          bool if_empty)
{
    for (int i = 0; i < budget->backend->placements; i++)
        if (where >> i & 1 &&
            need->in[i].bytes > budget->limit - (if_empty ? 0 : budget->occupied[i]))
            return false;
    return !(if_empty ? need->over_cap_if_empty : need->over_cap_now);
}

int64_t page_budget_limit(const page_budget *budget)
{
    return budget->limit * budget->backend->placements;
}

int64_t page_budget_taken(const page_budget *budget)
{
    int64_t taken = 0;
    for (int placement = 0; placement < budget->backend->placements; placement++)
        taken += budget->taken[placement];
    return taken;
}

// ---- Choosing victims ----

void victim_scan_begin(victim_scan *scan, page_budget *budget, bool exclusive)
{
    budget->scans++;
    memcpy(scan->shortage, budget->shortage, sizeof scan->shortage);
    scan->exclusive = exclusive;
}

bool victim_scan_page(victim_scan *scan, attn_page page)
{
    page_free_list *free_list = page.slab->free_list;
    const page_budget *budget = free_list->pool->budget;
    page_record *record = page_record_of(page);
    if (scan->exclusive && record->references > 1)
        return false;
    record->victim_references =
        record->last_scan == budget->scans ? record->victim_references + 1 : 1;
    free_list->victim_pages = free_list->last_scan == budget->scans ? free_list->victim_pages : 0;
    record->last_scan = free_list->last_scan = budget->scans;
    record->is_freed = record->victim_references == record->references &&
                       free_list->victim_pages < free_list->freeable &&
                       (free_list->placements & page_budget_positive(budget, scan->shortage));
    free_list->victim_pages += record->is_freed;
    page_free_list_add_bytes(free_list, -record->is_freed, scan->shortage);
    return true;
}

bool victim_scan_frees(attn_page page)
{
    const page_record *record = page_record_of(page);
    return record->last_scan == page.slab->free_list->pool->budget->scans && record->is_freed;
}
