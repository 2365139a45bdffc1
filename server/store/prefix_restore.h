// Brings a spilled prefix (see prefix_spill.h) back into pages, for a sequence that is about to be
// opened. It goes from the start of the prefix, one batch at a time:
//
//   read and verify ── take pages, making room as a step does ── fill them ── cache them
//
// It never fails. If a page is damaged, pages are short or time runs out, the match is shorter.
#pragma once

#include "attn/cache/spill.h"
#include "server/store/store.h"

// The first member of an operation's struct. What it points to must outlive the task.
typedef struct {
    background_task task;
    store_client *client;
    named_cache *cache;
    const char *salt;
    const int64_t *ids;
    kv_restore pages; // that has begun, for that salt and those ids

    // Private.
    task_stage *next;
    int64_t until_ns, plans_left, max_pages;
    struct read_task *read; // under way, or NULL
    page_batch batch;       // that has been read
    task_runner runner;     // for taking pages
} restore_task;

// A stage. The task goes on with `next`, which must call restore_task_end. Until then no page of
// the match is evicted.
task_state restore_task_run(restore_task *op, int64_t deadline_ns, task_stage *next);
void restore_task_end(restore_task *op);
