// The cache's part in spilling prefixes: lending evictable pages to be copied out, and restoring
// pages from their copies (see prefix.h). The store owns the copies.
//
// Both keep their pages in a holder: a sequence without tokens, whose tables are plain lists. So a
// compaction finds those pages, as it does any sequence's.
#pragma once

#include "attn/cache/sequence.h"

// The size of one of a group's pages, as records (see attn/backend.h).
int64_t kv_spilled_page_bytes(const kv_cache *cache, int64_t group);

// ---- Spilling ----

// A frozen holder of the free list's least recently used pages: at most `count`, and none from the
// first that has a copy on. NULL if memory is short.
kv_sequence *kv_spill_begin(page_free_list *free_list, int64_t count, fault *why);
// Copies them out, in that order. For any thread.
bool kv_spill_read(const kv_sequence *holder, int64_t group, char *records, fault *why);
// Frees the holder. The pages that have a copy are the next to be evicted again.
void kv_spill_end(kv_sequence *holder, int64_t group);

// ---- Restoring ----
//
//   begin   [take, fill, insert] ...   end

typedef struct {
    prefix_node *node;
    int64_t group;
    prefix_copy *copy; // as the node had it at the beginning
} kv_missing_page;

typedef struct {
    kv_sequence *holder;      // of the match's other pages, so that those are not evicted
    kv_missing_page *missing; // [count], from the start of the prefix
    int64_t count;
    int64_t done, taken; // the first pages are back, and the next have yet to be filled
} kv_restore;

// Finds what the longest match for `ids` lacks. False, with nothing to end, if copies make no match
// longer, or memory is short.
bool kv_restore_begin(kv_restore *restore, kv_cache *cache, uint64_t scope, const char *salt,
                      const int64_t *ids, int64_t count);
// Passes over the next pages if another client has cached them meanwhile. Returns whether any page
// is left to restore, which none of a forgotten prefix is.
bool kv_restore_advance(kv_restore *restore);
// Takes the next `count` pages. It reclaims memory and fails as kv_step_begin does.
bool kv_restore_take(kv_restore *restore, int64_t count, fault *why);
// Fills those of one group, from consecutive records. For any thread.
bool kv_restore_fill(const kv_restore *restore, int64_t group, const char *records, fault *why);
// Once they are filled: caches them at their nodes.
void kv_restore_insert(kv_restore *restore);
// Accepts one that is zeroed or has ended.
void kv_restore_end(kv_restore *restore);
