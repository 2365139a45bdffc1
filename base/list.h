// An intrusive, circular, doubly linked list. The head is a link that belongs to no element.
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct list {
    struct list *previous, *next;
} list;

#define CONTAINER_OF(pointer, type, member) \
    ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

// Visits each link. The body may remove the link that it is visiting.
// NOLINTBEGIN(bugprone-macro-parentheses): `link` is a name being declared
#define LIST_EACH(link, head)                                                   \
    for (list *link = (head)->next, *link##_after = link->next; link != (head); \
         link = link##_after, link##_after = link->next)
// NOLINTEND(bugprone-macro-parentheses)

static inline void list_init(list *head)
{
    head->previous = head->next = head;
}

static inline bool list_empty(const list *head)
{
    return head->next == head;
}

static inline void list_append(list *head, list *link)
{
    link->previous = head->previous;
    link->next = head;
    head->previous->next = link;
    head->previous = link;
}

static inline void list_remove(list *link)
{
    link->previous->next = link->next;
    link->next->previous = link->previous;
    list_init(link);
}

// Removes and returns the first link, or NULL.
static inline list *list_take(list *head)
{
    list *first = head->next;
    if (first == head)
        return NULL;
    head->next = first->next;
    head->next->previous = head;
    list_init(first);
    return first;
}
