#include "attn/cache/sequence.h"

#include <stdlib.h>

kv_sequence *kv_sequence_create(kv_cache *cache, fault *why)
{
    int64_t bytes = (int64_t)sizeof(kv_sequence) + cache->group_count * (int64_t)sizeof(kv_table);
    kv_sequence *sequence = allocate(1, bytes, "a sequence", why);
    if (sequence) {
        sequence->cache = cache;
        cache->sequences++;
    }
    return sequence;
}

void kv_sequence_close(kv_sequence *sequence)
{
    sequence->closed = true;
    if (sequence->step)
        return;
    kv_sequence_settle(sequence, 0);
    for (int64_t group = 0; group < sequence->cache->group_count; group++)
        free(sequence->tables[group].view.pages);
    sequence->cache->sequences--;
    free(sequence);
}

// The first logical page that the token after `length` tokens attends to.
static int64_t first_page_needed(const kv_cache *cache, int64_t group, int64_t length)
{
    int64_t window = cache->groups[group].window;
    return window ? max64(length - (window - 1), 0) / cache->config.page_size : 0;
}

bool kv_sequence_truncate(kv_sequence *sequence, int64_t length, fault *why)
{
    const kv_cache *cache = sequence->cache;
    if (sequence->step)
        return INVALID(why, "the sequence is in an open step; commit or abort that first");
    if (length < 0 || length > sequence->length)
        return INVALID(why, "cannot truncate to %ld tokens; the sequence has %ld", length,
                       sequence->length);
    for (int64_t group = 0; group < cache->group_count && length > 0; group++)
        if (first_page_needed(cache, group, length) < sequence->tables[group].view.first)
            return INVALID(why,
                           "cannot truncate from %ld to %ld tokens: keys needed there have slid "
                           "out of a window of %ld, and the cache's rollback is %ld",
                           sequence->length, length, cache->groups[group].window,
                           cache->config.rollback);
    kv_sequence_settle(sequence, length);
    return true;
}

int64_t kv_sequence_pages_short(const kv_sequence *sequence, int64_t group, int64_t length)
{
    const kv_table *table = &sequence->tables[group];
    return ceil_div(length, sequence->cache->config.page_size) - table->view.first - table->count;
}

static bool extend(kv_table *table, page_pool *pool, int64_t pages, fault *why)
{
    int64_t count = table->count + pages;
    attn_page *room = reserve_array(table->view.pages, &table->capacity, max64(count, 1),
                                    sizeof *room, "a page table", why);
    if (!room)
        return false;
    table->view.pages = room;
    for (; table->count < count; table->count++)
        if (!page_pool_take(pool, table->view.first + table->count,
                            &table->view.pages[table->count], why))
            return false;
    return true;
}

bool kv_sequence_reserve(kv_sequence *sequence, int64_t length, fault *why)
{
    kv_cache *cache = sequence->cache;
    for (int64_t group = 0; group < cache->group_count; group++)
        if (!extend(&sequence->tables[group], &cache->groups[group].pool,
                    kv_sequence_pages_short(sequence, group, length), why))
            return false;
    return true;
}

// Gives back the pages outside `keep`, a span of logical pages.
static void trim(kv_table *table, page_pool *pool, attn_span keep)
{
    attn_page_table *view = &table->view;
    while (table->count > 0 && view->first + table->count > keep.end)
        page_pool_give(pool, view->pages[--table->count]);

    int64_t slid = clamp64(keep.begin - view->first, 0, table->count);
    if (slid > 0) {
        for (int64_t i = 0; i < slid; i++)
            page_pool_give(pool, view->pages[i]);
        table->count -= slid;
        memmove(view->pages, view->pages + slid, (size_t)table->count * sizeof *view->pages);
    }
    view->first = min64(view->first + slid, keep.end);
}

void kv_sequence_settle(kv_sequence *sequence, int64_t length)
{
    kv_cache *cache = sequence->cache;
    cache->tokens += length - sequence->length;
    sequence->length = length;
    for (int64_t group = 0; group < cache->group_count; group++)
        trim(&sequence->tables[group], &cache->groups[group].pool,
             (attn_span){first_page_needed(cache, group, length - cache->config.rollback),
                         ceil_div(length, cache->config.page_size)});
}
