// A cached sequence: a length, a page table for each of its cache's groups, and its token ids. It
// belongs to the cache's thread.
//
// Committed tokens are never written again, so sequences can share pages. Sharing is copy-on-write:
// a step that would add to a shared page copies it first. An offloaded sequence has no pages, and
// its keys and values are in a backing file.
#pragma once

#include "attn/cache/cache.h"
#include "attn/cache/page_table.h"
#include "attn/cache/token_ids.h"

#define KV_MAX_LABEL_BYTES 128

// A spill file or a snapshot (see file.h) that holds the tokens of offloaded sequences. It never
// changes once written, so forks share it. References are counted on the cache's thread.
typedef struct kv_backing {
    int64_t references;
    int descriptor;
    int64_t offset;            // of the first chunk
    uint64_t seed;             // of the chunks' checksums, which ties the chunks to their header
    int64_t length;            // in tokens
    page_weak_ref **weak_refs; // to its full pages, group after group: see offload.h
    int64_t weak_ref_count;
    _Atomic uint64_t *layer_checksums; // or NULL: see kv_file_read_layer
    // If set, there is no descriptor, and each read calls this for one, on any thread.
    int (*open)(const struct kv_backing *backing, fault *why);
    // If set, this is called at the last release, and must close the descriptor.
    void (*dispose)(const struct kv_backing *backing);
    void *owner;     // for those two
    int64_t bytes;   // that the owner has accounted for it
    int64_t first[]; // [groups]: the first token that is stored
} kv_backing;

// Takes ownership of `descriptor`, also on failure. That may be -1, to be set later.
kv_backing *kv_backing_create(int descriptor, int64_t groups, fault *why);
// Both accept NULL.
kv_backing *kv_backing_retain(kv_backing *backing);
void kv_backing_release(kv_backing *backing);

typedef struct {
    kv_cache *cache;
    void *owner;      // for its user; NULL in a new fork
    int64_t length;   // committed tokens
    int64_t reserved; // it keeps the pages for this many tokens, if that is more
    int64_t commits;  // 0 in a new fork
    int64_t version;  // unique in the cache, and new whenever its tokens, ids or commits change
    int64_t tables_version; // of the copy of its tables that a worker was last sent, or 0

    kv_ids ids; // of its first tokens; there may be more or fewer than `length`
    char salt[KV_MAX_LABEL_BYTES + 1];
    // The prefix tree's node for the last page that it matched or inserted, or the root of its
    // salt. NULL if it takes no part in prefix caching.
    prefix_node *last_node;
    kv_backing *offloaded; // or NULL

    list member;          // in cache->members
    list queue;           // in cache->readers, in budget->idle, or in neither
    struct kv_step *step; // the open step that it is in, if any
    bool closed;          // it is freed when that step ends
    bool taken_over;      // by another client, so that step cannot commit
    bool frozen;          // see kv_sequence_freeze
    bool pinned;          // it is in cache->readers
    kv_table tables[];    // [cache->group_count]
} kv_sequence;

// An empty sequence that takes no part in prefix caching.
kv_sequence *kv_sequence_create(kv_cache *cache, fault *why);
// A sequence that starts with the longest cached prefix of `ids` that leaves a token to compute.
kv_sequence *kv_sequence_create_with_prefix(kv_cache *cache, uint64_t scope, const char *salt,
                                            const int64_t *ids, int64_t count, fault *why);
// Shares the committed tokens of `source`, which may be in a step.
kv_sequence *kv_sequence_fork(const kv_sequence *source, fault *why);
// A read-only fork, for any thread to write to a file. The cache's statistics leave it out.
kv_sequence *kv_sequence_freeze(const kv_sequence *source, fault *why);
// Likewise, with only the pages that hold these committed tokens of one group.
kv_sequence *kv_sequence_freeze_part(const kv_sequence *source, int64_t group, attn_span tokens,
                                     fault *why);
// Frees it: now, or when its open step ends. Accepts NULL.
void kv_sequence_close(kv_sequence *sequence);

// Fails if it is in a step.
bool kv_sequence_check_idle(const kv_sequence *sequence, fault *why);

// Keeps the first `length` tokens. The ids of the others go too, unless `keep_ids`.
bool kv_sequence_truncate(kv_sequence *sequence, int64_t length, bool keep_ids, fault *why);
// Gives the ids of the tokens from `start` on. A token that has an id must be given the same one.
bool kv_sequence_extend(kv_sequence *sequence, int64_t start, const int64_t *ids, int64_t count,
                        fault *why);
void kv_sequence_forget_ids(kv_sequence *sequence, int64_t from);

// If the sequence takes no part in prefix caching, it inserts its pages in `scope` from now on,
// memory permitting.
void kv_sequence_join_prefix_tree(kv_sequence *sequence, uint64_t scope);

// In a step, the pages go when that ends.
void kv_sequence_end_reservation(kv_sequence *sequence);

// In all groups.
int64_t kv_sequence_pages(const kv_sequence *sequence);

// Passes its pages to victim_scan_page until that returns false, from the back, where the unshared
// ones are. Returns whether the scan counts any of them as freed so far. Scanning its forks may
// free more of them, so kv_sequence_frees_pages gives the answer for the whole scan.
bool kv_sequence_scan(const kv_sequence *sequence, victim_scan *scan);
bool kv_sequence_frees_pages(const kv_sequence *sequence);

// ---- For step.c, offload.c and spill.c ----

// The deepest node under `root`, along all but the last of the ids, at which every group has the
// pages of its window, or `with_copies` their copies. NULL if there is none, or no root.
prefix_node *kv_longest_match(const kv_cache *cache, prefix_node *root, const int64_t *ids,
                              int64_t count, bool with_copies);

// Adds it to the cache's readers, until it is requeued, as kv_sequence_set_length does.
void kv_sequence_pin(kv_sequence *sequence);
// Outside a step: unpins it, and puts it in the budget's LRU list if it can be offloaded. One that
// is there keeps its place.
void kv_sequence_requeue(kv_sequence *sequence);
void kv_sequence_make_frozen(kv_sequence *fork);
// Also inserts its new full pages in the prefix tree, and releases the pages that it does not need.
void kv_sequence_set_length(kv_sequence *sequence, int64_t length);
void kv_sequence_set_offloaded(kv_sequence *sequence, kv_backing *backing);
void kv_sequence_set_loaded(kv_sequence *sequence);
