#include "base/treap.h"

#include <stddef.h>
#include <stdint.h>

// Nodes often lie at a fixed stride, which one multiplication would not hide.
static uint64_t priority(const treap_node *node)
{
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    uint64_t hash = (uintptr_t)node * golden_ratio;
    return (hash ^ hash >> 32) * golden_ratio;
}

static void attach(treap_node **link, treap_node *node)
{
    *link = node;
    if (node)
        node->link = link;
}

void treap_insert(treap *set, treap_node *node, treap_order *compare)
{
    treap_node **link = &set->root;
    while (*link && priority(*link) > priority(node))
        link = compare(*link, node) < 0 ? &(*link)->right : &(*link)->left;

    // The node takes this subtree's place, and splits it into its two children.
    treap_node *rest = *link;
    attach(link, node);
    treap_node **before = &node->left;
    treap_node **after = &node->right;
    while (rest) {
        if (compare(rest, node) < 0) {
            attach(before, rest);
            before = &rest->right;
            rest = *before;
        } else {
            attach(after, rest);
            after = &rest->left;
            rest = *after;
        }
    }
    *before = *after = NULL;
}

// Merges the node's children in its place.
void treap_remove(treap_node *node)
{
    treap_node **link = node->link;
    treap_node *left = node->left;
    treap_node *right = node->right;
    while (left && right) {
        if (priority(left) > priority(right)) {
            attach(link, left);
            link = &left->right;
            left = *link;
        } else {
            attach(link, right);
            link = &right->left;
            right = *link;
        }
    }
    attach(link, left ? left : right);
}

treap_node *treap_lower_bound(const treap *set, const treap_node *probe, treap_order *compare)
{
    treap_node *found = NULL;
    for (treap_node *node = set->root; node;) {
        if (compare(node, probe) < 0) {
            node = node->right;
        } else {
            found = node;
            node = node->left;
        }
    }
    return found;
}
