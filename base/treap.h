// An ordered set whose nodes are members of its elements, so that it allocates nothing. It is a
// treap: a search tree by key, and a heap by a hash of each node's address, which keeps its
// expected depth logarithmic. A zeroed treap is empty. One that has nodes must not be moved.
#pragma once

typedef struct treap_node {
    struct treap_node *left, *right;
    struct treap_node **link; // what points to it
} treap_node;

typedef struct {
    treap_node *root;
} treap;

// Negative, zero or positive, as for qsort.
typedef int treap_order(const treap_node *a, const treap_node *b);

void treap_insert(treap *set, treap_node *node, treap_order *compare);
void treap_remove(treap_node *node);
// The first node that is not before `probe`, or NULL.
treap_node *treap_lower_bound(const treap *set, const treap_node *probe, treap_order *compare);
