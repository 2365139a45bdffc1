#include "attn/cache/step.h"

#include <stdio.h>
#include <stdlib.h>

#include "attn/cache/draft_tree.h"
#include "attn/cache/file.h"
#include "attn/cache/offload.h"
#include "attn/cache/reclaim.h"
#include "attn/token_runs.h"
#include "base/mapping.h"

// This bounds how long one step can hold up the event loop.
#define MAX_STEP_PAGES ((int64_t)1 << 22)

// The logical page that a sequence's next token goes to.
static int64_t next_page(const kv_sequence *sequence)
{
    return sequence->length / sequence->cache->config.page_size;
}

// ---- Ending ----

typedef enum { ABORT, COMMIT, RESERVE } ending;

static void end_entry(const kv_step_entry *entry, ending how)
{
    kv_sequence *sequence = entry->sequence;
    kv_cache *cache = sequence->cache;
    int64_t length = sequence->length;
    for (int64_t group = 0; group < cache->group_count; group++)
        kv_table_end_copy(&sequence->tables[group], next_page(sequence), how == ABORT);
    if (how == RESERVE)
        sequence->reserved = length + entry->tokens;
    if (how == COMMIT) {
        sequence->commits++;
        sequence->version = ++cache->last_version;
        // Ids that were given ahead may be those of draft tokens that are dropped.
        if (entry->kept < entry->tokens)
            kv_sequence_forget_ids(sequence, entry->path ? length : length + entry->kept);
        length += entry->kept;
    }
    sequence->step = NULL;
    kv_sequence_set_length(sequence, length);
    if (sequence->closed)
        kv_sequence_close(sequence);
}

static void end(kv_step *step, ending how)
{
    for (int64_t i = 0; i < step->count; i++)
        end_entry(&step->entries[i], how);
    step->cache->steps--;
    block_cache_release(step->parents);
    block_cache_release(step->paths);
    kv_view_release(&step->view);
    block_cache_release(step);
}

static void keep_spares(kv_cache *cache, bool keep)
{
    for (int64_t group = 0; group < cache->group_count; group++)
        cache->groups[group].pool.keeps_spares = keep;
}

// A like step often follows, and would map and fault in the same slabs again.
void kv_step_abort(kv_step *step)
{
    kv_cache *cache = step->cache;
    keep_spares(cache, true);
    end(step, ABORT);
    keep_spares(cache, false);
}

void kv_step_reserve(kv_step *step)
{
    end(step, RESERVE);
}

bool kv_step_check_not_taken_over(const kv_step *step, fault *why)
{
    for (int64_t i = 0; i < step->count; i++)
        if (step->entries[i].sequence->taken_over)
            return FAIL(why, FAULT_SEQUENCE_LOST,
                        "sequences[%ld] of the step has been taken over or detached", i);
    return true;
}

static bool check_complete(const kv_step *step, fault *why)
{
    for (int64_t layer = 0; layer < step->cache->config.layer_count && step->view.tokens > 0;
         layer++)
        if (!step->view.appended[layer])
            return INVALID(why, "cannot commit: layer %ld of %ld has no keys for this step", layer,
                           step->cache->config.layer_count);
    return kv_step_check_not_taken_over(step, why);
}

bool kv_step_commit(kv_step *step, fault *why)
{
    if (!check_complete(step, why))
        return false;
    if (step->view.branches)
        return INVALID(why, "cannot commit all of a tree's tokens; say which path to keep");
    end(step, COMMIT);
    return true;
}

// ---- Counting the pages that a step needs ----

static bool needs_copy_on_write(const kv_step_entry *entry, int64_t group)
{
    const kv_sequence *sequence = entry->sequence;
    int64_t size = sequence->cache->config.page_size;
    return entry->tokens > 0 && !sequence->offloaded && sequence->length % size != 0 &&
           page_is_shared(*kv_table_page(&sequence->tables[group], sequence->length / size));
}

typedef enum {
    NEW_PAGES_WANTED, // like NEW_PAGES, and sets each free list's `wanted`
    NEW_PAGES,        // those that the step would take
    ALL_PAGES_BOUND,  // plus those that its sequences have, a shared one once for each: quick
    ALL_PAGES,        // likewise, but each counts once
} count_mode;

static void count_entry(page_tally *tally, const kv_step_entry *entry, int64_t group,
                        count_mode how)
{
    const kv_sequence *sequence = entry->sequence;
    const kv_table *table = &sequence->tables[group];
    attn_span present = kv_table_pages(table);
    int64_t size = sequence->cache->config.page_size;
    int64_t next = sequence->length / size;
    if (sequence->offloaded) {
        kv_reload_count(sequence, group, how > NEW_PAGES, tally);
        present.begin = present.end = ceil_div(sequence->length, size);
    }
    page_tally_add(tally, (attn_span){present.end, kv_step_pages_end(entry)});
    page_tally_add(tally, (attn_span){next, next + needs_copy_on_write(entry, group)});
    if (how == ALL_PAGES_BOUND)
        page_tally_add(tally, present);
    for (int64_t i = 0; i < table->count && how == ALL_PAGES; i++)
        page_tally_add_once(tally, table->view.pages[i]);
}

static void count_pages(kv_cache *cache, const kv_step_entry *entries, int64_t count,
                        count_mode how, page_need *need)
{
    *need = (page_need){0};
    for (int64_t group = 0; group < cache->group_count; group++) {
        page_tally tally;
        page_tally_begin(&tally, &cache->groups[group].pool);
        for (int64_t i = 0; i < count; i++)
            count_entry(&tally, &entries[i], group, how);
        page_need_add(need, &tally);
        if (how == NEW_PAGES_WANTED)
            page_tally_want(&tally);
    }
}

// Whether the step would fit if the daemon held nothing else.
static bool fits_alone(kv_cache *cache, const kv_step_entry *entries, int64_t count)
{
    page_need need;
    count_pages(cache, entries, count, ALL_PAGES_BOUND, &need);
    if (page_budget_has_room(cache->budget, &need, ALL_PLACEMENTS, true))
        return true;
    count_pages(cache, entries, count, ALL_PAGES, &need);
    return page_budget_has_room(cache->budget, &need, ALL_PLACEMENTS, true);
}

// The pages that the cache could gain in a placement by evicting other caches' prefixes.
static int64_t evictable_elsewhere(const kv_cache *cache, int placement)
{
    int64_t bytes[PAGE_MAX_PLACEMENTS] = {0};
    EACH_BUDGET_LIST (free_list, cache->budget)
        if (kv_group_of(free_list)->cache != cache)
            page_free_list_add_bytes(free_list, free_list->evictable, bytes);
    return bytes[placement] / kv_cache_page_bytes(cache) * cache->group_count;
}

// Sets FAULT_OUT_OF_PAGES, with all its details. The step must have released its pages.
static void explain_refusal(kv_cache *cache, const kv_step_entry *entries, int64_t count,
                            fault *why)
{
    page_need need;
    count_pages(cache, entries, count, NEW_PAGES, &need);
    placement_set lacking = page_budget_positive(cache->budget, cache->budget->shortage);

    // Pages that are free elsewhere are of no use, so the counts are of a placement that is short.
    bool by_rank = lacking && cache->budget->backend->placements > 1;
    int placement = by_rank ? __builtin_ctzl(lacking) : ATTN_EVERY_PLACEMENT;
    int64_t needed = by_rank ? need.in[placement].pages : need.pages;
    kv_usage usage = kv_cache_usage_in(cache, placement);
    char where[32] = "";
    if (by_rank)
        snprintf(where, sizeof where, " on rank %d", placement);
    int64_t free = usage.pages_free + usage.pages_evictable;
    if (lacking && !need.over_cap)
        free += evictable_elsewhere(cache, __builtin_ctzl(lacking));
    bool retryable = fits_alone(cache, entries, count);
    const char *because = "";
    if (!retryable)
        because = "; it would not fit even if all other sequences were closed";
    else if (cache->budget->compaction)
        because = "; pages are being moved to make room";
    else if (lacking && !need.over_cap && cache->budget->blocked_by_pins)
        because = "; open steps keep some of those from being moved to where they are needed";
    fault_set(why, FAULT_OUT_OF_PAGES, "the step needs %ld more pages%s, and %ld of %ld are free%s",
              needed, where, free, usage.pages_limit, because);
    why->pages_needed = needed;
    why->pages_free = free;
    why->retryable = retryable;
    why->placements_out_of_pages = need.over_cap ? 0 : lacking;
}

// ---- Beginning ----

static bool add_entry(kv_step *step, const kv_step_entry *entry, fault *why)
{
    kv_sequence *sequence = entry->sequence;
    int64_t index = step->count;
    if (sequence->cache != step->cache)
        return INVALID(why, "sequences[%ld] belongs to another cache", index);
    if (sequence->step)
        return INVALID(why, "sequences[%ld] is already in %s", index,
                       sequence->step == step ? "this step" : "an open step");
    if (entry->tokens < 0 || entry->tokens > ATTN_MAX_TOKENS - sequence->length)
        return INVALID(why,
                       "counts[%ld] is %ld; it must be 0 or more, and leave the sequence "
                       "within 2^40 tokens",
                       index, entry->tokens);
    if (entry->parents && !draft_tree_check(entry->parents, entry->tokens, index, why))
        return false;
    bool chain = draft_tree_is_chain(entry->parents, entry->tokens);
    sequence->step = step;
    step->entries[step->count++] =
        (kv_step_entry){sequence, entry->tokens, chain ? NULL : entry->parents, entry->tokens};
    step->view.has_parents |= entry->parents != NULL;
    step->view.branches |= !chain;
    return true;
}

static bool copy_parents(kv_step *step, fault *why)
{
    if (!step->view.branches)
        return true;
    int64_t count = 0;
    for (int64_t i = 0; i < step->count; i++)
        count += step->entries[i].parents ? step->entries[i].tokens : 0;
    int64_t *next = step->parents =
        kv_view_allocate(&step->view, count * (int64_t)sizeof *next, "a step", why);
    for (kv_step_entry *entry = step->entries; entry < step->entries + step->count && next; entry++)
        if (entry->parents) {
            entry->parents = memcpy(next, entry->parents, (size_t)entry->tokens * sizeof *next);
            next += entry->tokens;
        }
    return next != NULL;
}

static bool take_pages(kv_step *step, fault *why)
{
    for (const kv_step_entry *entry = step->entries; entry < step->entries + step->count; entry++) {
        for (int64_t group = 0; group < step->cache->group_count; group++) {
            kv_table *table = &entry->sequence->tables[group];
            page_pool *pool = &step->cache->groups[group].pool;
            if ((entry->sequence->offloaded && !kv_reload_take(entry->sequence, group, why)) ||
                (needs_copy_on_write(entry, group) &&
                 !kv_table_copy_on_write(table, pool, next_page(entry->sequence), why)) ||
                !kv_table_extend(table, pool, kv_step_pages_end(entry), why))
                return false;
        }
    }
    return true;
}

static void retain_reused_pages(const kv_step *step, bool retain)
{
    for (const kv_step_entry *entry = step->entries; entry < step->entries + step->count; entry++)
        if (entry->sequence->offloaded)
            kv_reload_retain(entry->sequence, retain);
}

static bool grow_tables(const kv_step *step, fault *why)
{
    for (const kv_step_entry *entry = step->entries; entry < step->entries + step->count; entry++)
        for (int64_t group = 0; group < step->cache->group_count; group++) {
            kv_table *table = &entry->sequence->tables[group];
            if (!kv_table_reserve(table, kv_step_pages_end(entry) - table->view.first, why))
                return false;
        }
    return true;
}

// Every check that can refuse the step comes before the first eviction.
static bool make_room(const kv_step *step, fault *why)
{
    page_need need;
    count_pages(step->cache, step->entries, step->count, NEW_PAGES_WANTED, &need);
    kv_reclaim reclaim;
    if (!kv_reclaim_check(&reclaim, step->cache) || need.over_cap)
        return FAIL(why, FAULT_OUT_OF_PAGES, "too few pages");
    if (need.pages > MAX_STEP_PAGES)
        return FAIL(why, FAULT_RESOURCE_EXHAUSTED,
                    "the step needs %ld pages; one step can take at most %ld", need.pages,
                    MAX_STEP_PAGES);
    return grow_tables(step, why) && kv_reclaim_run(&reclaim, why);
}

static bool acquire_pages(kv_step *step, fault *why)
{
    retain_reused_pages(step, true);
    bool ok = make_room(step, why);
    retain_reused_pages(step, false);
    ok = ok && take_pages(step, why);
    kv_reclaim_end(step->cache);
    for (int64_t i = 0; i < step->count && ok; i++)
        kv_sequence_pin(step->entries[i].sequence);
    return ok;
}

// The view's entries and tables lie after the step's own. No table changes until the step ends.
static void fill_view(kv_step *step)
{
    kv_step_view *view = &step->view;
    view->count = step->count;
    view->entries = (kv_view_entry *)(step->entries + step->count);
    attn_page_table *tables = (attn_page_table *)(view->entries + step->count);
    for (int64_t i = 0; i < step->count; i++) {
        const kv_step_entry *entry = &step->entries[i];
        view->entries[i] =
            (kv_view_entry){entry->sequence->length, entry->tokens, entry->parents, tables};
        view->tokens += entry->tokens;
        for (int64_t group = 0; group < step->cache->group_count; group++)
            *tables++ = entry->sequence->tables[group].view;
    }
}

kv_step *kv_step_begin(kv_cache *cache, const kv_step_entry *entries, int64_t count, fault *why)
{
    if (count > ATTN_MAX_SEQUENCES) {
        fault_set(why, FAULT_INVALID_ARGUMENT, "the step has %ld sequences; the most is %ld", count,
                  ATTN_MAX_SEQUENCES);
        return NULL;
    }
    kv_step_view view = {.layers = cache->layers,
                         .layer_count = cache->config.layer_count,
                         .page_size = cache->config.page_size,
                         .memory = cache->budget->table_memory,
                         .block_cache = cache->block_cache};
    int64_t entry_bytes = (int64_t)(sizeof *entries + sizeof(kv_view_entry)) +
                          cache->group_count * (int64_t)sizeof(attn_page_table);
    kv_step *step =
        kv_view_allocate(&view, (int64_t)sizeof *step + count * entry_bytes, "a step", why);
    if (!step)
        return NULL;
    step->cache = cache;
    step->view = view;
    cache->steps++;

    bool ok = true;
    for (int64_t i = 0; i < count && ok; i++)
        ok = add_entry(step, &entries[i], why);
    if (ok && copy_parents(step, why) && acquire_pages(step, why)) {
        fill_view(step);
        return step;
    }
    end(step, ABORT);
    if (why->code == FAULT_OUT_OF_PAGES)
        explain_refusal(cache, entries, count, why);
    return NULL;
}

// ---- Filling new pages ----

// Lists an entry's copies for one group, and returns their count.
typedef int64_t move_lister(const kv_step_entry *entry, int64_t group, attn_token_run *from,
                            attn_token_run *to);

static bool move_tokens(const kv_step *step, move_lister *list_moves, int64_t max_moves, fault *why)
{
    attn_token_run *from = allocate(2 * max_moves, sizeof *from, "copies of tokens", why);
    attn_backend *backend = step->cache->budget->backend;
    bool ok = from != NULL;
    for (int64_t group = 0; group < step->cache->group_count && ok; group++) {
        attn_token_run *to = from + max_moves;
        int64_t count = 0;
        for (int64_t i = 0; i < step->count; i++)
            count += list_moves(&step->entries[i], group, from + count, to + count);
        attn_page_format format = kv_cache_page_format(step->cache, group);
        ok = count == 0 || attn_copy_tokens(backend, &format, from, to, count, why);
    }
    free(from);
    return ok;
}

static int64_t list_page_copy(const kv_step_entry *entry, int64_t group, attn_token_run *from,
                              attn_token_run *to)
{
    const kv_sequence *sequence = entry->sequence;
    const kv_table *table = &sequence->tables[group];
    if (!table->cow_source.memory)
        return 0;
    int64_t tokens = sequence->length % sequence->cache->config.page_size;
    *from = (attn_token_run){table->cow_source.memory, 0, tokens};
    *to = (attn_token_run){kv_table_page(table, next_page(sequence))->memory, 0, tokens};
    return 1;
}

// Counts the large slabs of a mapped cache that the step is the first to use, and passes each to
// `visit` unless that is NULL. A slab's first page is the first to be taken, so one step has it.
static int64_t visit_new_slabs(const kv_step *step, void (*visit)(page_slab *slab))
{
    int64_t count = 0;
    bool populates = step->cache->config.mapped && step->cache->budget->backend->segments->populate;
    for (int64_t i = 0; i < step->count && populates; i++) {
        const kv_sequence *sequence = step->entries[i].sequence;
        for (int64_t group = 0; group < step->cache->group_count; group++) {
            const kv_table *table = &sequence->tables[group];
            int64_t page_bytes = step->cache->groups[group].pool.page_bytes;
            int64_t first = sequence->offloaded ? table->view.first : next_page(sequence);
            for (int64_t index = first; index < kv_step_pages_end(&step->entries[i]); index++) {
                attn_page page = *kv_table_page(table, index);
                bool is_new = page.memory == page.slab->memory && !page.slab->is_populated &&
                              page.slab->size * page_bytes >= HUGE_PAGE_BYTES;
                count += is_new;
                if (is_new && visit)
                    visit(page.slab);
            }
        }
    }
    return count;
}

static void populate(page_slab *slab)
{
    const page_pool *pool = slab->free_list->pool;
    attn_backend *backend = pool->budget->backend;
    backend->segments->populate(backend, slab->memory,
                                mapping_rounded_bytes(slab->size * pool->page_bytes));
}

static void mark_populated(page_slab *slab)
{
    slab->is_populated = true;
}

bool kv_step_must_prepare(const kv_step *step)
{
    const kv_segments *segments = &step->cache->segments;
    bool must =
        visit_new_slabs(step, NULL) > 0 || !kv_segments_are_ready(segments, segments->count - 1);
    for (int64_t i = 0; i < step->count; i++) {
        const kv_sequence *sequence = step->entries[i].sequence;
        for (int64_t group = 0; group < step->cache->group_count; group++)
            must |= sequence->offloaded || sequence->tables[group].cow_source.memory;
    }
    return must;
}

bool kv_step_prepare(const kv_step *step, fault *why)
{
    attn_backend *backend = step->cache->budget->backend;
    if (step->cache->config.mapped && backend->segments->make_ready &&
        !backend->segments->make_ready(backend, why))
        return false;
    visit_new_slabs(step, populate);
    for (int64_t i = 0; i < step->count; i++) {
        fault cause;
        if (step->entries[i].sequence->offloaded &&
            !kv_file_load(step->entries[i].sequence, &cause))
            return FAIL(why, cause.code, "cannot bring sequences[%ld] back: %.300s", i,
                        cause.message);
    }
    return move_tokens(step, list_page_copy, step->count, why);
}

void kv_step_end_prepare(kv_step *step)
{
    visit_new_slabs(step, mark_populated);
    for (int64_t i = 0; i < step->count; i++)
        kv_reload_finish(step->entries[i].sequence);
}

// ---- Keeping a path of a draft tree ----

static bool check_paths(const kv_step *step, attn_offsets counts, attn_offsets paths, fault *why)
{
    if (counts.count != step->count)
        return INVALID(why, "keep has %ld lists, but the step has %ld sequences", counts.count,
                       step->count);
    int64_t used = 0;
    for (int64_t i = 0; i < step->count; used += counts.at[i++]) {
        const kv_step_entry *entry = &step->entries[i];
        if (counts.at[i] < 0 || counts.at[i] > paths.count - used)
            return INVALID(why, "keep_counts[%ld] is %ld, but keep has %ld entries left", i,
                           counts.at[i], paths.count - used);
        if (counts.at[i] > 0 && !draft_tree_check_path(entry->parents, entry->tokens,
                                                       paths.at + used, counts.at[i], i, why))
            return false;
    }
    return used == paths.count ||
           INVALID(why, "keep has %ld entries, but keep_counts add up to %ld", paths.count, used);
}

bool kv_step_choose_paths(kv_step *step, attn_offsets counts, attn_offsets paths, fault *why)
{
    if (!check_complete(step, why) || !check_paths(step, counts, paths, why))
        return false;
    int64_t bytes = paths.count * (int64_t)sizeof *paths.at;
    int64_t *path = step->paths =
        block_cache_alloc_dirty(step->cache->block_cache, bytes, "a step", why);
    if (!path)
        return false;
    if (bytes > 0)
        memcpy(path, paths.at, (size_t)bytes);
    for (int64_t i = 0; i < step->count; path += counts.at[i++]) {
        int64_t kept = counts.at[i];
        step->entries[i].kept = kept;
        // A path ascends, so its last token tells whether it skips any.
        step->entries[i].path = kept > 0 && path[kept - 1] != kept - 1 ? path : NULL;
    }
    step->view.branches = false;
    return true;
}

bool kv_step_must_gather(const kv_step *step)
{
    for (int64_t i = 0; i < step->count; i++)
        if (step->entries[i].path)
            return true;
    return false;
}

static int64_t list_path_moves(const kv_step_entry *entry, int64_t group, attn_token_run *from,
                               attn_token_run *to)
{
    const kv_sequence *sequence = entry->sequence;
    int64_t size = sequence->cache->config.page_size;
    int64_t count = 0;
    for (int64_t i = 0; i < entry->kept && entry->path; i++) {
        if (entry->path[i] == i)
            continue;
        int64_t source = sequence->length + entry->path[i];
        int64_t target = sequence->length + i;
        attn_table_runs(&sequence->tables[group].view, size, (attn_span){source, source + 1},
                        from + count);
        attn_table_runs(&sequence->tables[group].view, size, (attn_span){target, target + 1},
                        to + count++);
    }
    return count;
}

bool kv_step_gather(const kv_step *step, fault *why)
{
    int64_t max_moves = 0;
    for (int64_t i = 0; i < step->count; i++)
        max_moves += step->entries[i].path ? step->entries[i].kept : 0;
    return move_tokens(step, list_path_moves, max_moves, why);
}
