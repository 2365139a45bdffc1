#include "attn/cache/sequence.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

// ---- Backing files ----

kv_backing *kv_backing_create(int descriptor, int64_t groups, fault *why)
{
    kv_backing *backing = allocate(
        1, (int64_t)sizeof *backing + groups * (int64_t)sizeof *backing->first, "a file", why);
    if (backing)
        *backing = (kv_backing){.references = 1, .descriptor = descriptor};
    else if (descriptor >= 0)
        close(descriptor);
    return backing;
}

kv_backing *kv_backing_retain(kv_backing *backing)
{
    if (backing)
        backing->references++;
    return backing;
}

void kv_backing_release(kv_backing *backing)
{
    if (!backing || --backing->references > 0)
        return;
    if (backing->dispose)
        backing->dispose(backing);
    else if (backing->descriptor >= 0)
        close(backing->descriptor);
    for (int64_t i = 0; i < backing->weak_ref_count; i++)
        page_weak_ref_release(backing->weak_refs[i]);
    free(backing->weak_refs);
    free(backing->layer_checksums);
    free(backing);
}

// ---- Bookkeeping ----

// Adds the sequence to its cache's counts, or with -1 takes it out.
static void add_to_counts(const kv_sequence *sequence, int64_t sign)
{
    kv_cache *cache = sequence->cache;
    if (sequence->frozen) {
        cache->background_uses += sign;
        return;
    }
    cache->sequences += sign;
    cache->tokens += sign * sequence->length;
    cache->offloaded += sequence->offloaded ? sign : 0;
}

void kv_sequence_pin(kv_sequence *sequence)
{
    list_remove(&sequence->queue);
    list_append(&sequence->cache->readers, &sequence->queue);
    sequence->cache->reader_changes++;
    sequence->pinned = true;
}

void kv_sequence_requeue(kv_sequence *sequence)
{
    if (sequence->step || sequence->frozen)
        return;
    bool idle = sequence->length > 0 && !sequence->offloaded && !sequence->reserved;
    if (sequence->pinned || !idle)
        list_remove(&sequence->queue);
    sequence->cache->reader_changes += sequence->pinned;
    sequence->pinned = false;
    if (idle && list_empty(&sequence->queue))
        list_append(&sequence->cache->budget->idle, &sequence->queue);
}

static void set_length_and_offloaded(kv_sequence *sequence, int64_t length, kv_backing *backing)
{
    add_to_counts(sequence, -1);
    if (sequence->offloaded != backing)
        kv_backing_release(sequence->offloaded);
    if (sequence->length != length)
        sequence->version = ++sequence->cache->last_version;
    sequence->length = length;
    sequence->offloaded = backing;
    add_to_counts(sequence, 1);
    kv_sequence_requeue(sequence);
}

// ---- Creating ----

static int64_t struct_bytes(const kv_cache *cache)
{
    return (int64_t)sizeof(kv_sequence) + cache->group_count * (int64_t)sizeof(kv_table);
}

kv_sequence *kv_sequence_create(kv_cache *cache, fault *why)
{
    quota *memory = cache->budget->table_memory;
    kv_sequence *sequence = quota_allocate(memory, struct_bytes(cache), "a sequence", why);
    if (!sequence)
        return NULL;
    sequence->cache = cache;
    list_append(&cache->members, &sequence->member);
    list_init(&sequence->queue);
    sequence->version = ++cache->last_version;
    for (int64_t group = 0; group < cache->group_count; group++)
        sequence->tables[group].memory = memory;
    add_to_counts(sequence, 1);
    return sequence;
}

prefix_node *kv_longest_match(const kv_cache *cache, prefix_node *root, const int64_t *ids,
                              int64_t count, bool with_copies)
{
    int64_t size = cache->config.page_size;
    int64_t cached_from[KV_MAX_LAYERS] = {0};
    prefix_node *best = NULL;
    prefix_node *node = root;
    while (node && (node->depth + 1) * size < count &&
           (node = prefix_child(node, ids + node->depth * size, false))) {
        bool complete = true;
        for (int64_t group = 0; group < cache->group_count; group++) {
            if (!prefix_has_page(node, group, with_copies))
                cached_from[group] = node->depth;
            complete &= cached_from[group] <=
                        kv_cache_first_needed(cache, group, node->depth * size) / size;
        }
        best = complete ? node : best;
    }
    return best;
}

// Shares the cached pages that end at `last`, as far back as the group's window needs them.
static bool adopt_prefix(kv_sequence *sequence, int64_t group, prefix_node *last, fault *why)
{
    kv_cache *cache = sequence->cache;
    int64_t size = cache->config.page_size;
    int64_t wanted = kv_cache_first_page_to_keep(cache, group, last->depth * size);
    const prefix_node *before = last;
    while (before->depth > wanted && before->pages[group].page.memory)
        before = before->parent;

    kv_table *table = &sequence->tables[group];
    if (!kv_table_reserve(table, last->depth - before->depth, why))
        return false;
    table->view.first = before->depth;
    table->first_token = before->depth * size;
    table->count = last->depth - before->depth;
    for (prefix_node *node = last; node != before; node = node->parent) {
        *kv_table_page(table, node->depth - 1) = node->pages[group].page;
        page_retain(node->pages[group].page);
        prefix_drop_copy(&node->pages[group]);
    }
    return true;
}

void kv_sequence_join_prefix_tree(kv_sequence *sequence, uint64_t scope)
{
    if (!sequence->last_node)
        prefix_assign(&sequence->last_node,
                      prefix_root(&sequence->cache->prefixes, scope, sequence->salt, true));
}

kv_sequence *kv_sequence_create_with_prefix(kv_cache *cache, uint64_t scope, const char *salt,
                                            const int64_t *ids, int64_t count, fault *why)
{
    kv_sequence *sequence = kv_sequence_create(cache, why);
    if (!sequence)
        return NULL;
    snprintf(sequence->salt, sizeof sequence->salt, "%s", salt);
    kv_sequence_join_prefix_tree(sequence, scope);
    bool ok = kv_sequence_extend(sequence, 0, ids, count, why);
    prefix_node *match =
        ok ? kv_longest_match(cache, sequence->last_node, ids, count, false) : NULL;
    for (int64_t group = 0; group < cache->group_count && ok && match; group++)
        ok = adopt_prefix(sequence, group, match, why);
    if (!ok) {
        kv_sequence_close(sequence);
        return NULL;
    }
    if (match) {
        prefix_assign(&sequence->last_node, match);
        set_length_and_offloaded(sequence, match->depth * cache->config.page_size, NULL);
    }
    return sequence;
}

// Shares the pages that hold a span of committed tokens.
static bool share_table(kv_sequence *fork, const kv_sequence *source, int64_t group,
                        attn_span tokens, fault *why)
{
    const kv_table *from = &source->tables[group];
    kv_table *table = &fork->tables[group];
    int64_t size = fork->cache->config.page_size;
    table->view.first = tokens.begin / size;
    table->first_token = tokens.begin;
    int64_t end = source->offloaded ? table->view.first : ceil_div(tokens.end, size);
    if (!kv_table_reserve(table, end - table->view.first, why))
        return false;
    for (int64_t index = table->view.first; index < end; index++) {
        bool is_copy = index == source->length / size && from->cow_source.memory;
        attn_page page = is_copy ? from->cow_source : *kv_table_page(from, index);
        table->view.pages[table->count++] = page;
        page_retain(page);
    }
    return true;
}

kv_sequence *kv_sequence_fork(const kv_sequence *source, fault *why)
{
    kv_sequence *fork = kv_sequence_create(source->cache, why);
    bool ok = fork != NULL;
    for (int64_t group = 0; group < source->cache->group_count && ok; group++)
        ok = share_table(fork, source, group,
                         (attn_span){source->tables[group].first_token, source->length}, why);
    if (!ok) {
        kv_sequence_close(fork);
        return NULL;
    }
    memcpy(fork->salt, source->salt, sizeof fork->salt);
    fork->ids = kv_ids_share(&source->ids);
    prefix_assign(&fork->last_node, source->last_node);
    set_length_and_offloaded(fork, source->length, kv_backing_retain(source->offloaded));
    return fork;
}

void kv_sequence_make_frozen(kv_sequence *fork)
{
    add_to_counts(fork, -1);
    fork->frozen = true;
    kv_sequence_pin(fork);
    add_to_counts(fork, 1);
}

kv_sequence *kv_sequence_freeze(const kv_sequence *source, fault *why)
{
    kv_sequence *fork = kv_sequence_fork(source, why);
    if (fork) {
        kv_sequence_make_frozen(fork);
        fork->commits = source->commits;
        fork->version = source->version;
    }
    return fork;
}

kv_sequence *kv_sequence_freeze_part(const kv_sequence *source, int64_t group, attn_span tokens,
                                     fault *why)
{
    kv_sequence *fork = kv_sequence_create(source->cache, why);
    if (!fork || !share_table(fork, source, group, tokens, why)) {
        kv_sequence_close(fork);
        return NULL;
    }
    set_length_and_offloaded(fork, tokens.end, kv_backing_retain(source->offloaded));
    kv_sequence_make_frozen(fork);
    return fork;
}

// ---- Pages ----

// It goes from the back, one logical page of all groups at a time, since LRU eviction will follow
// the order of release.
static void release_pages_from(kv_sequence *sequence, int64_t end)
{
    kv_cache *cache = sequence->cache;
    attn_span present = {INT64_MAX, 0};
    for (int64_t group = 0; group < cache->group_count; group++) {
        attn_span pages = kv_table_pages(&sequence->tables[group]);
        if (pages.begin < pages.end)
            present = (attn_span){min64(present.begin, pages.begin), max64(present.end, pages.end)};
    }
    for (int64_t index = present.end - 1; index >= max64(end, present.begin); index--)
        for (int64_t group = 0; group < cache->group_count; group++)
            kv_table_trim_back(&sequence->tables[group], index);
}

// Prefix caching is an optimization, so a lack of memory for it is no failure.
static void insert_full_pages(kv_sequence *sequence)
{
    kv_cache *cache = sequence->cache;
    int64_t size = cache->config.page_size;
    int64_t complete =
        sequence->offloaded ? 0 : min64(sequence->length, sequence->ids.count) / size;
    while (sequence->last_node && sequence->last_node->depth < complete) {
        int64_t index = sequence->last_node->depth;
        prefix_node *node =
            prefix_child(sequence->last_node, sequence->ids.at + index * size, true);
        if (!node)
            return;
        prefix_assign(&sequence->last_node, node);
        for (int64_t group = 0; group < cache->group_count; group++)
            if (index * size >= sequence->tables[group].first_token)
                prefix_insert(node, group, *kv_table_page(&sequence->tables[group], index));
    }
}

// The pages from this token's on will be inserted in the prefix tree again.
static void rewind_last_node(kv_sequence *sequence, int64_t token)
{
    prefix_assign(&sequence->last_node,
                  prefix_ancestor(sequence->last_node, token / sequence->cache->config.page_size));
}

void kv_sequence_set_length(kv_sequence *sequence, int64_t length)
{
    kv_cache *cache = sequence->cache;
    int64_t size = cache->config.page_size;
    if (sequence->reserved <= length)
        sequence->reserved = 0;
    set_length_and_offloaded(sequence, length, length ? sequence->offloaded : NULL);
    release_pages_from(sequence,
                       sequence->offloaded ? 0 : ceil_div(max64(length, sequence->reserved), size));
    insert_full_pages(sequence);
    for (int64_t group = 0; group < cache->group_count; group++) {
        kv_table *table = &sequence->tables[group];
        kv_table_trim_front(table, kv_cache_first_page_to_keep(cache, group, length));
        table->view.first = length ? table->view.first : 0;
        table->first_token = length ? max64(table->first_token, table->view.first * size) : 0;
    }
}

void kv_sequence_set_offloaded(kv_sequence *sequence, kv_backing *backing)
{
    set_length_and_offloaded(sequence, backing->length, backing);
    sequence->reserved = 0;
    rewind_last_node(sequence, 0);
    release_pages_from(sequence, 0);
    for (int64_t group = 0; group < sequence->cache->group_count; group++) {
        sequence->tables[group].first_token = backing->first[group];
        sequence->tables[group].view.first =
            backing->first[group] / sequence->cache->config.page_size;
    }
}

void kv_sequence_set_loaded(kv_sequence *sequence)
{
    set_length_and_offloaded(sequence, sequence->length, NULL);
    insert_full_pages(sequence);
}

int64_t kv_sequence_pages(const kv_sequence *sequence)
{
    int64_t pages = 0;
    for (int64_t group = 0; group < sequence->cache->group_count; group++)
        pages += sequence->tables[group].count;
    return pages;
}

bool kv_sequence_scan(const kv_sequence *sequence, victim_scan *scan)
{
    bool any = false;
    for (int64_t group = 0; group < sequence->cache->group_count; group++) {
        const attn_page *pages = sequence->tables[group].view.pages;
        for (int64_t i = sequence->tables[group].count - 1;
             i >= 0 && victim_scan_page(scan, pages[i]); i--)
            any |= victim_scan_frees(pages[i]);
    }
    return any;
}

bool kv_sequence_frees_pages(const kv_sequence *sequence)
{
    for (int64_t group = 0; group < sequence->cache->group_count; group++) {
        const kv_table *table = &sequence->tables[group];
        for (int64_t i = table->count - 1; i >= 0; i--)
            if (victim_scan_frees(table->view.pages[i]))
                return true;
    }
    return false;
}

void kv_sequence_close(kv_sequence *sequence)
{
    if (!sequence)
        return;
    sequence->closed = true;
    if (sequence->step)
        return;
    release_pages_from(sequence, 0);
    prefix_assign(&sequence->last_node, NULL);
    set_length_and_offloaded(sequence, 0, NULL);
    add_to_counts(sequence, -1);
    sequence->cache->reader_changes += sequence->pinned;
    list_remove(&sequence->member);
    list_remove(&sequence->queue);
    for (int64_t group = 0; group < sequence->cache->group_count; group++)
        kv_table_free(&sequence->tables[group]);
    kv_ids_release(&sequence->ids, &sequence->cache->ids_left);
    quota_release(sequence->cache->budget->table_memory, struct_bytes(sequence->cache));
    free(sequence);
}

// ---- Changes outside a step ----

bool kv_sequence_check_idle(const kv_sequence *sequence, fault *why)
{
    return !sequence->step ||
           INVALID(why, "the sequence is in an open step; commit or abort that first");
}

void kv_sequence_end_reservation(kv_sequence *sequence)
{
    sequence->reserved = 0;
    if (!sequence->step)
        kv_sequence_set_length(sequence, sequence->length);
}

void kv_sequence_forget_ids(kv_sequence *sequence, int64_t from)
{
    if (sequence->ids.count <= from)
        return;
    sequence->ids.count = from;
    sequence->version = ++sequence->cache->last_version;
    rewind_last_node(sequence, from);
}

bool kv_sequence_truncate(kv_sequence *sequence, int64_t length, bool keep_ids, fault *why)
{
    const kv_cache *cache = sequence->cache;
    if (!kv_sequence_check_idle(sequence, why))
        return false;
    if (length < 0 || length > sequence->length)
        return INVALID(why, "cannot truncate to %ld tokens; the sequence has %ld", length,
                       sequence->length);
    for (int64_t group = 0; group < cache->group_count && length > 0; group++)
        if (kv_cache_first_needed(cache, group, length) < sequence->tables[group].first_token)
            return INVALID(why,
                           "cannot truncate from %ld to %ld tokens: keys needed there have slid "
                           "out of a window of %ld, and the cache's rollback is %ld",
                           sequence->length, length, cache->groups[group].window,
                           cache->config.rollback);
    sequence->reserved = 0;
    rewind_last_node(sequence, length);
    if (!keep_ids)
        kv_sequence_forget_ids(sequence, length);
    kv_sequence_set_length(sequence, length);
    return true;
}

bool kv_sequence_extend(kv_sequence *sequence, int64_t start, const int64_t *ids, int64_t count,
                        fault *why)
{
    kv_ids *own = &sequence->ids;
    if (start < 0 || start > own->count)
        return INVALID(why, "start is %ld; it must be from 0 to %ld, the ids that the sequence has",
                       start, own->count);
    int64_t known = min64(own->count - start, count);
    for (int64_t i = 0; i < known; i++)
        if (own->at[start + i] != ids[i])
            return INVALID(why, "token %ld has the id %ld already, not %ld", start + i,
                           own->at[start + i], ids[i]);
    if (known == count)
        return true;
    if (!kv_ids_append(own, ids + known, count - known, &sequence->cache->ids_left,
                       sequence->cache->budget->table_memory, why))
        return false;
    sequence->version = ++sequence->cache->last_version;
    insert_full_pages(sequence);
    return true;
}
