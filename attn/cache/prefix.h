// Prefix caching: finds the pages that an earlier sequence has computed for the same tokens. For
// one thread.
//
// The prefix tree is a radix tree whose digits are whole pages of token ids, with one root for each
// scope and salt. A scope is a number that says who may find the prefixes under it. Edges are
// compared in full, never by a hash, so no collision can serve the wrong keys.
//
//   scope ── salt ── [5 9 2 7] ─┬─ [1 1 4 0] ── [3 8 6 2]   a node caches a page for each layer
//                               └─ [1 1 4 9]                group, unless that was evicted or had
//                                                           left its sliding window
// A node lives while it has a page, a copy of one or a child, or is a sequence's `last_node`.
//
// A copy is a page's contents in a spill tier, by which a prefix outlasts its eviction (spill.h).
// It is dropped when its page is used again, so the tiers hold only what is least recently used.
#pragma once

#include "attn/cache/pool.h"

typedef struct {
    int64_t page_size, group_count;
    quota *memory; // that the nodes count against
    void *index;   // of all nodes, for tsearch
    int64_t copies;
} prefix_tree;

typedef struct prefix_node {
    prefix_tree *tree;
    struct prefix_node *parent;
    int64_t depth; // in pages; 0 for a salt, and -1 for a scope
    int64_t references;
    const void *key; // the scope, the salt, or the page's token ids
    int64_t key_bytes;
    list children, sibling;
    bool forgotten;      // lookups no longer find it, and it gets no new child
    cached_page pages[]; // [group_count]
} prefix_node;

// The store's record of a copy begins with this.
typedef struct prefix_copy {
    cached_page *of; // NULL once it has been dropped
    bool is_written;
    void (*on_drop)(struct prefix_copy *copy);
} prefix_copy;

static inline bool prefix_is_spilled(const cached_page *cached)
{
    return cached->copy && cached->copy->is_written;
}

static inline bool prefix_has_page(const prefix_node *node, int64_t group, bool or_copy)
{
    return node->pages[group].page.memory || (or_copy && prefix_is_spilled(&node->pages[group]));
}

// Each returns NULL if there is no such node. With `create` they make it, NULL means a lack of
// memory, and the caller must take a reference with prefix_assign.
prefix_node *prefix_scope(prefix_tree *tree, uint64_t scope, bool create);
prefix_node *prefix_root(prefix_tree *tree, uint64_t scope, const char *salt, bool create);
prefix_node *prefix_child(prefix_node *parent, const int64_t *ids, bool create);

// Assigns to a counted reference. The old value and the new may each be NULL.
void prefix_assign(prefix_node **reference, prefix_node *node);
// The node itself, or its ancestor at `depth` if it is deeper. Accepts NULL.
prefix_node *prefix_ancestor(prefix_node *node, int64_t depth);

// Caches a used page at the node, unless that already has one for the group.
void prefix_insert(prefix_node *node, int64_t group, attn_page page);

// The entry must have a page, and no copy.
void prefix_add_copy(cached_page *cached, prefix_copy *copy);
// Does nothing if it has none.
void prefix_drop_copy(cached_page *cached);

// LRU eviction: evicts the free list's least recently used page. It must have an evictable one.
void prefix_evict(page_free_list *free_list);
// Evicts the node and all below it, and drops their copies. Sequences whose `last_node` is among
// them insert no more pages. Accepts NULL.
void prefix_forget(prefix_node *top);
void prefix_forget_all(prefix_tree *tree);
