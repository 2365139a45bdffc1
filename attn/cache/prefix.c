#include "attn/cache/prefix.h"

#include <search.h>
#include <stdlib.h>

// The index is a balanced search tree, by parent and key, so no choice of tokens can make a lookup
// slow.
static int compare_nodes(const void *left, const void *right)
{
    const prefix_node *a = left;
    const prefix_node *b = right;
    if (a->parent != b->parent)
        return (uintptr_t)a->parent < (uintptr_t)b->parent ? -1 : 1;
    if (a->key_bytes != b->key_bytes)
        return a->key_bytes < b->key_bytes ? -1 : 1;
    return memcmp(a->key, b->key, (size_t)a->key_bytes);
}

// A node's key lies after its pages, in the same allocation.
static int64_t node_bytes(const prefix_node *node)
{
    return (int64_t)sizeof *node + node->tree->group_count * (int64_t)sizeof(cached_page) +
           node->key_bytes;
}

static prefix_node *find(const prefix_node *wanted, bool create)
{
    prefix_tree *tree = wanted->tree;
    prefix_node **found = tfind(wanted, &tree->index, compare_nodes);
    if (found || !create)
        return found ? *found : NULL;

    // Only a lack of pages evicts nodes, so they leave half the quota to sequences and steps.
    if (quota_is_half_used(tree->memory))
        return NULL;
    prefix_node *node = calloc(1, (size_t)node_bytes(wanted));
    if (!node)
        return NULL;
    *node = *wanted;
    node->key = memcpy(node->pages + tree->group_count, wanted->key, (size_t)wanted->key_bytes);
    if (!tsearch(node, &tree->index, compare_nodes)) {
        free(node);
        return NULL;
    }
    quota_add(tree->memory, node_bytes(node));
    list_init(&node->children);
    list_init(&node->sibling);
    if (node->parent) {
        node->parent->references++;
        list_append(&node->parent->children, &node->sibling);
    }
    return node;
}

prefix_node *prefix_scope(prefix_tree *tree, uint64_t scope, bool create)
{
    return find(&(prefix_node){tree, NULL, -1, 0, &scope, sizeof scope}, create);
}

prefix_node *prefix_root(prefix_tree *tree, uint64_t scope, const char *salt, bool create)
{
    prefix_node *parent = NULL;
    prefix_assign(&parent, prefix_scope(tree, scope, create));
    prefix_node *root =
        parent ? find(&(prefix_node){tree, parent, 0, 0, salt, (int64_t)strlen(salt)}, create)
               : NULL;
    prefix_assign(&parent, NULL);
    return root;
}

prefix_node *prefix_child(prefix_node *parent, const int64_t *ids, bool create)
{
    int64_t bytes = parent->tree->page_size * (int64_t)sizeof *ids;
    prefix_node wanted = {parent->tree, parent, parent->depth + 1, 0, ids, bytes};
    return parent->forgotten ? NULL : find(&wanted, create);
}

static void unindex(prefix_node *node)
{
    if (!node->forgotten)
        tdelete(node, &node->tree->index, compare_nodes);
    node->forgotten = true;
}

static void release(prefix_node *node)
{
    while (node && --node->references == 0) {
        prefix_node *parent = node->parent;
        unindex(node);
        list_remove(&node->sibling);
        quota_release(node->tree->memory, node_bytes(node));
        free(node);
        node = parent;
    }
}

void prefix_assign(prefix_node **reference, prefix_node *node)
{
    if (node)
        node->references++;
    release(*reference);
    *reference = node;
}

prefix_node *prefix_ancestor(prefix_node *node, int64_t depth)
{
    while (node && node->depth > depth)
        node = node->parent;
    return node;
}

void prefix_insert(prefix_node *node, int64_t group, attn_page page)
{
    cached_page *cached = &node->pages[group];
    if (cached->page.memory)
        return;
    page_mark_cached(page, cached, node);
    if (cached->page.memory) {
        node->references++;
        prefix_drop_copy(cached);
    }
}

void prefix_add_copy(cached_page *cached, prefix_copy *copy)
{
    prefix_node *node = cached->owner;
    node->references++;
    node->tree->copies++;
    cached->copy = copy;
    copy->of = cached;
}

// Returns whether there was one, whose reference to the node the caller must then release.
static bool detach_copy(cached_page *cached)
{
    prefix_copy *copy = cached->copy;
    if (!copy)
        return false;
    ((prefix_node *)cached->owner)->tree->copies--;
    cached->copy = NULL;
    copy->of = NULL;
    copy->on_drop(copy);
    return true;
}

void prefix_drop_copy(cached_page *cached)
{
    if (detach_copy(cached))
        release(cached->owner);
}

void prefix_evict(page_free_list *free_list)
{
    cached_page *cached = page_oldest(free_list);
    page_evict(cached);
    release(cached->owner);
}

// The next node under `top` in preorder, or `top` after the last.
static prefix_node *next_below(prefix_node *top, prefix_node *node)
{
    if (!list_empty(&node->children))
        return CONTAINER_OF(node->children.next, prefix_node, sibling);
    while (node != top && node->sibling.next == &node->parent->children)
        node = node->parent;
    return node == top ? top : CONTAINER_OF(node->sibling.next, prefix_node, sibling);
}

void prefix_forget(prefix_node *top)
{
    prefix_node *node = NULL; // a counted reference, so that the node outlives its last page
    for (prefix_assign(&node, top); node;) {
        unindex(node);
        for (cached_page *cached = node->pages; cached < node->pages + node->tree->group_count;
             cached++) {
            node->references -= detach_copy(cached);
            if (cached->page.memory) {
                page_evict(cached);
                node->references--;
            }
        }
        // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): `top` lives while it has a child
        prefix_node *next = next_below(top, node);
        next->references += next != top;
        release(node);
        node = next != top ? next : NULL;
    }
}

// A tsearch tree's node begins with its key.
void prefix_forget_all(prefix_tree *tree)
{
    while (tree->index)
        // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a node leaves the index before it is freed
        prefix_forget(prefix_ancestor(*(prefix_node **)tree->index, -1));
}
