// A cached sequence: a length, and a page table for each of its cache's groups.
#pragma once

#include "attn/cache/cache.h"

typedef struct {
    attn_page_table view; // what batches see
    int64_t count, capacity;
} kv_table;

typedef struct {
    kv_cache *cache;
    int64_t length;       // committed tokens
    struct kv_step *step; // the open step that it is in, if any
    bool closed;          // and to be freed when that step ends
    kv_table tables[];    // [cache->group_count]
} kv_sequence;

kv_sequence *kv_sequence_create(kv_cache *cache, fault *why);
// Frees it: now, or when its open step ends.
void kv_sequence_close(kv_sequence *sequence);

// Keeps the first `length` tokens.
bool kv_sequence_truncate(kv_sequence *sequence, int64_t length, fault *why);

// For steps.

// How many more pages of a group it takes to hold `length` tokens.
int64_t kv_sequence_pages_short(const kv_sequence *sequence, int64_t group, int64_t length);

// Takes those pages for every group. After a failure the sequence may hold some of them.
bool kv_sequence_reserve(kv_sequence *sequence, int64_t length, fault *why);

// Sets the length, and gives back the pages past it and those that have slid out of a window.
void kv_sequence_settle(kv_sequence *sequence, int64_t length);
