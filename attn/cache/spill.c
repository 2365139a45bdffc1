#include "attn/cache/spill.h"

#include <stdlib.h>

#include "attn/cache/reclaim.h"

int64_t kv_spilled_page_bytes(const kv_cache *cache, int64_t group)
{
    return cache->config.page_size * kv_cache_token_bytes(cache, group);
}

// The table must have room.
static void hold(kv_table *table, attn_page page)
{
    page_retain(page);
    table->view.pages[table->count++] = page;
}

// The last `count` pages of one of a holder's tables, as runs.
static attn_token_run *last_pages(const kv_sequence *holder, int64_t group, int64_t count,
                                  fault *why)
{
    const kv_table *table = &holder->tables[group];
    attn_token_run *runs = allocate(count, sizeof *runs, "a prefix's pages", why);
    for (int64_t i = 0; i < count && runs; i++)
        runs[i] = (attn_token_run){table->view.pages[table->count - count + i].memory, 0,
                                   holder->cache->config.page_size};
    return runs;
}

// ---- Spilling ----

kv_sequence *kv_spill_begin(page_free_list *free_list, int64_t count, fault *why)
{
    kv_group *group = kv_group_of(free_list);
    kv_sequence *holder = kv_sequence_create(group->cache, why);
    kv_table *table = holder ? &holder->tables[group - group->cache->groups] : NULL;
    if (!holder || !kv_table_reserve(table, count, why)) {
        kv_sequence_close(holder);
        return NULL;
    }
    while (table->count < count && free_list->evictable > 0 && !page_oldest(free_list)->copy)
        hold(table, page_oldest(free_list)->page);
    kv_sequence_make_frozen(holder);
    return holder;
}

bool kv_spill_read(const kv_sequence *holder, int64_t group, char *records, fault *why)
{
    attn_page_format format = kv_cache_page_format(holder->cache, group);
    int64_t count = holder->tables[group].count;
    attn_token_run *runs = last_pages(holder, group, count, why);
    bool ok = runs &&
              attn_read_tokens(holder->cache->budget->backend, &format, runs, count, records, why);
    free(runs);
    return ok;
}

// A page that has lost its copy has been matched or forgotten meanwhile.
void kv_spill_end(kv_sequence *holder, int64_t group)
{
    for (kv_table *table = &holder->tables[group]; table->count > 0;) {
        attn_page page = table->view.pages[--table->count];
        const cached_page *cached = page_record_of(page)->cached;
        (cached && cached->copy ? page_release_as_oldest : page_release)(page);
    }
    kv_sequence_close(holder);
}

// ---- Restoring ----

// Holds the group's pages that a sequence would start with, and lists those that have only a copy.
static bool survey_group(kv_restore *restore, int64_t group, int64_t *capacity)
{
    kv_cache *cache = restore->holder->cache;
    prefix_node *node = restore->holder->last_node;
    int64_t first =
        kv_cache_first_page_to_keep(cache, group, node->depth * cache->config.page_size);
    int64_t count = node->depth - first;
    fault ignored;
    kv_missing_page *missing = reserve_array(restore->missing, capacity, restore->count + count + 1,
                                             sizeof *missing, "a prefix's pages", &ignored);
    if (!missing)
        return false;
    restore->missing = missing;
    kv_table *table = &restore->holder->tables[group];
    if (!kv_table_reserve(table, count, &ignored))
        return false;
    for (; node->depth > first && prefix_has_page(node, group, true); node = node->parent) {
        const cached_page *cached = &node->pages[group];
        if (cached->page.memory)
            hold(table, cached->page);
        else
            missing[restore->count++] = (kv_missing_page){node, group, cached->copy};
    }
    // A holder releases its pages from the back, and a prefix must be evicted from its end.
    for (int64_t i = 0, j = table->count - 1; i < j; i++, j--) {
        attn_page page = table->view.pages[i];
        table->view.pages[i] = table->view.pages[j];
        table->view.pages[j] = page;
    }
    return true;
}

static int compare_missing(const void *left, const void *right)
{
    const kv_missing_page *a = left;
    const kv_missing_page *b = right;
    int64_t order = a->node != b->node ? a->node->depth - b->node->depth : a->group - b->group;
    return (order > 0) - (order < 0);
}

bool kv_restore_begin(kv_restore *restore, kv_cache *cache, uint64_t scope, const char *salt,
                      const int64_t *ids, int64_t count)
{
    *restore = (kv_restore){0};
    prefix_node *root =
        cache->prefixes.copies > 0 ? prefix_root(&cache->prefixes, scope, salt, false) : NULL;
    prefix_node *match = kv_longest_match(cache, root, ids, count, true);
    if (match == kv_longest_match(cache, root, ids, count, false) ||
        !(restore->holder = kv_sequence_create(cache, &(fault){0})))
        return false;
    prefix_assign(&restore->holder->last_node, match);
    int64_t capacity = 0;
    for (int64_t group = 0; group < cache->group_count; group++)
        if (!survey_group(restore, group, &capacity)) {
            kv_restore_end(restore);
            return false;
        }
    // NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): a cache has a group
    qsort(restore->missing, (size_t)restore->count, sizeof *restore->missing, compare_missing);
    return true;
}

bool kv_restore_advance(kv_restore *restore)
{
    for (; restore->done < restore->count; restore->done++) {
        const kv_missing_page *next = &restore->missing[restore->done];
        attn_page page = next->node->pages[next->group].page;
        if (!page.memory)
            return !restore->holder->last_node->forgotten;
        hold(&restore->holder->tables[next->group], page);
    }
    return false;
}

static bool reclaim_for(const kv_restore *restore, int64_t count, fault *why)
{
    kv_cache *cache = restore->holder->cache;
    const kv_missing_page *first = restore->missing + restore->done;
    page_need need = {0};
    for (int64_t group = 0; group < cache->group_count; group++) {
        page_tally tally;
        page_tally_begin(&tally, &cache->groups[group].pool);
        for (const kv_missing_page *each = first; each < first + count; each++)
            if (each->group == group)
                page_tally_add(&tally, (attn_span){each->node->depth - 1, each->node->depth});
        page_need_add(&need, &tally);
        page_tally_want(&tally);
    }
    kv_reclaim reclaim;
    if (!kv_reclaim_check(&reclaim, cache) || need.over_cap)
        fault_set(why, FAULT_OUT_OF_PAGES, "too few pages");
    else if (kv_reclaim_run(&reclaim, why))
        return true;
    if (why->code == FAULT_OUT_OF_PAGES) {
        why->retryable = true;
        why->placements_out_of_pages =
            need.over_cap ? 0 : page_budget_positive(cache->budget, cache->budget->shortage);
    }
    return false;
}

bool kv_restore_take(kv_restore *restore, int64_t count, fault *why)
{
    kv_sequence *holder = restore->holder;
    bool ok = reclaim_for(restore, count, why);
    for (restore->taken = 0; ok && restore->taken < count; restore->taken += ok) {
        const kv_missing_page *next = &restore->missing[restore->done + restore->taken];
        kv_table *table = &holder->tables[next->group];
        ok = page_pool_take(&holder->cache->groups[next->group].pool, next->node->depth - 1,
                            &table->view.pages[table->count], why);
        table->count += ok;
    }
    kv_reclaim_end(holder->cache);
    if (ok)
        kv_sequence_pin(holder);
    return ok;
}

static int64_t taken_in(const kv_restore *restore, int64_t group)
{
    int64_t count = 0;
    for (int64_t i = 0; i < restore->taken; i++)
        count += restore->missing[restore->done + i].group == group;
    return count;
}

bool kv_restore_fill(const kv_restore *restore, int64_t group, const char *records, fault *why)
{
    const kv_cache *cache = restore->holder->cache;
    attn_page_format format = kv_cache_page_format(cache, group);
    int64_t count = taken_in(restore, group);
    if (count == 0)
        return true;
    attn_token_run *runs = last_pages(restore->holder, group, count, why);
    bool ok = runs && attn_write_tokens(cache->budget->backend, &format, runs, count, records, why);
    free(runs);
    return ok;
}

void kv_restore_insert(kv_restore *restore)
{
    kv_sequence *holder = restore->holder;
    for (int64_t i = 0; i < restore->taken; i++)
        holder->tables[restore->missing[restore->done + i].group].count--;
    for (; restore->taken > 0; restore->taken--) {
        const kv_missing_page *next = &restore->missing[restore->done++];
        kv_table *table = &holder->tables[next->group];
        attn_page filled = table->view.pages[table->count];
        if (!next->node->forgotten)
            prefix_insert(next->node, next->group, filled);
        attn_page cached = next->node->pages[next->group].page; // another client's, if it was first
        hold(table, cached.memory ? cached : filled);
        page_release(filled);
    }
    kv_sequence_requeue(holder);
}

void kv_restore_end(kv_restore *restore)
{
    kv_sequence_close(restore->holder);
    free(restore->missing);
    *restore = (kv_restore){0};
}
