#include "server/store/prefix_restore.h"

#include "base/log.h"
#include "server/store/steps.h"

// With a sliding window, a shorter match needs other pages. So after a setback the match is planned
// again, up to the page that failed.
#define MAX_PLANS 8

static task_stage read_next;

static prefix_spiller *spiller_of(const restore_task *op)
{
    return op->cache->tenant->spiller;
}

// ---- Plans ----

// Making room may push the match's own copies out of a full tier, so it keeps them readable.
// Returns their size.
static int64_t retain_copies(const kv_restore *pages)
{
    int64_t bytes = 0;
    for (int64_t i = 0; i < pages->count; i++) {
        spilled_page *page = spilled_page_of(pages->missing[i].copy);
        page->references++;
        bytes += page->bytes;
    }
    return bytes;
}

static void end_plan(kv_restore *pages)
{
    for (int64_t i = 0; i < pages->count; i++)
        if (pages->missing[i].copy)
            spilled_page_release(spilled_page_of(pages->missing[i].copy));
    kv_restore_end(pages);
}

static task_state plan_shorter(restore_task *op)
{
    kv_cache *kv = op->cache->kv;
    int64_t tokens = op->pages.missing[op->pages.done].node->depth * kv->config.page_size;
    page_batch_free(&op->batch);
    end_plan(&op->pages);
    if (--op->plans_left == 0 ||
        !kv_restore_begin(&op->pages, kv, store_prefix_scope(op->client, op->cache), op->salt,
                          op->ids, tokens))
        return op->next(&op->task);
    retain_copies(&op->pages);
    return read_next(&op->task);
}

// ---- Taking pages and filling them ----

static bool fill_pages(background_task *task)
{
    restore_task *op = (restore_task *)task;
    bool filled[KV_MAX_LAYERS] = {0};
    for (int64_t i = 0; i < op->pages.taken; i++) {
        int64_t group = op->pages.missing[op->pages.done + i].group;
        if (!filled[group] &&
            !kv_restore_fill(&op->pages, group, op->batch.records + op->batch.entries[i].at,
                             &task->why))
            return false;
        filled[group] = true;
    }
    return true;
}

static task_state after_filling(background_task *task)
{
    restore_task *op = (restore_task *)task;
    if (!task->work_ok) {
        log_event(LOG_WARNING, "cannot restore a prefix: %s", task->why.message);
        return op->next(task);
    }
    // Their files can now be closed, while later batches are restored.
    for (int64_t i = 0; i < op->pages.taken; i++) {
        op->batch.entries[i].file->log->tier->pages_restored++;
        spilled_page_release(op->batch.entries[i].page);
        op->pages.missing[op->pages.done + i].copy = NULL;
    }
    kv_restore_insert(&op->pages);
    page_batch_free(&op->batch);
    return read_next(task);
}

static task_state after_taking(background_task *task)
{
    restore_task *op = (restore_task *)task;
    if (task->work_ok)
        return task_run_on_pool(task, fill_pages, after_filling);
    op->max_pages = op->batch.intact / 2;
    if (op->max_pages == 0) {
        op->max_pages = MAX_BATCH_PAGES;
        return plan_shorter(op);
    }
    page_batch_free(&op->batch);
    return read_next(task);
}

static void on_pages_taken(void *context, const fault *why)
{
    background_task *task = context;
    task->work_ok = !why;
    task_resume(task, after_taking);
}

static task_state take_pages(restore_task *op)
{
    task_state state =
        store_take_restored_pages(op->client, &op->runner, op->cache, &op->pages, op->batch.intact,
                                  op->until_ns, (task_callback){on_pages_taken, op});
    op->task.work_ok = state == TASK_DONE;
    return state == TASK_PENDING ? state : after_taking(&op->task);
}

// ---- Reading ----

// A task of its own, so that the restore can stop waiting for it.
typedef struct read_task {
    background_task task;
    prefix_spiller *spiller;
    restore_task *waiter; // or NULL
    page_batch batch;
    int64_t began_ns;
    bool reads_disk;
} read_task;

static bool read_batch(background_task *task)
{
    return page_batch_read(&((read_task *)task)->batch, &task->why);
}

static task_state end_read(background_task *task)
{
    read_task *read = (read_task *)task;
    page_batch *batch = &read->batch;
    if (!task->work_ok && batch->records) {
        log_event(LOG_WARNING, "cannot restore a prefix: %s", task->why.message);
        batch->entries[batch->intact].file->log->tier->pages_failed++;
        spilled_page_drop(batch->entries[batch->intact].page);
    }
    if (read->waiter) {
        read->waiter->batch = *batch;
        read->waiter->read = NULL;
    } else {
        page_batch_free(batch);
    }
    if (read->reads_disk)
        read->spiller->disk_read_ns = 0;
    return TASK_DONE;
}

static void on_read(void *context, const fault *why)
{
    (void)why;
    prefix_spiller *spiller = context;
    spiller->reads--;
    task_wake_all(&spiller->waiting);
}

static task_state await_read(restore_task *op, task_stage *next)
{
    if (spiller_wait(spiller_of(op), &op->task, next, op->read->began_ns, op->until_ns))
        return TASK_PENDING;
    op->read->waiter = NULL;
    return op->next(&op->task);
}

static task_state after_waking(background_task *task)
{
    restore_task *op = (restore_task *)task;
    if (op->read)
        return await_read(op, after_waking);
    return op->batch.intact > 0 ? take_pages(op) : plan_shorter(op);
}

// Lists the next pages, with each group's records together. Returns whether any is on the disk.
static bool list_batch(const restore_task *op, page_batch *batch)
{
    const kv_missing_page *missing = op->pages.missing + op->pages.done;
    int64_t count = min64(op->pages.count - op->pages.done, op->max_pages);
    int64_t ends[KV_MAX_LAYERS] = {0};
    bool reads_disk = false;
    for (int64_t i = 0; i < count; i++) {
        spilled_page *page = spilled_page_of(missing[i].copy);
        if (!page_batch_add(batch, page, INT64_MAX))
            break;
        ends[missing[i].group] += page->bytes;
        reads_disk |= page->file->log == &spiller_of(op)->disk;
    }
    for (int64_t group = 1; group < op->cache->kv->group_count; group++)
        ends[group] += ends[group - 1];
    for (int64_t i = batch->count - 1; i >= 0; i--)
        batch->entries[i].at = ends[missing[i].group] -= batch->entries[i].page->bytes;
    return reads_disk;
}

// A tenant has one read of the disk at a time, so a stalled disk cannot take the whole thread pool.
static task_state read_next(background_task *task)
{
    restore_task *op = (restore_task *)task;
    prefix_spiller *spiller = spiller_of(op);
    if (!kv_restore_advance(&op->pages) || clock_now_ns() >= op->until_ns)
        return op->next(task);
    page_batch batch = {0};
    bool reads_disk = list_batch(op, &batch);
    bool must_wait = reads_disk && spiller->disk_read_ns;
    read_task *read = must_wait || batch.count == 0
                          ? NULL
                          : task_create(&spiller->readers, sizeof *read,
                                        (task_callback){on_read, spiller}, &task->why);
    if (!read) {
        page_batch_free(&batch);
        return must_wait &&
                       spiller_wait(spiller, task, read_next, spiller->disk_read_ns, op->until_ns)
                   ? TASK_PENDING
                   : op->next(task);
    }
    read->spiller = spiller;
    read->waiter = op;
    read->batch = batch;
    read->began_ns = clock_now_ns();
    read->reads_disk = reads_disk;
    if (reads_disk)
        spiller->disk_read_ns = read->began_ns;
    spiller->reads++;
    op->read = read;
    task_start(&read->task, task_run_on_pool(&read->task, read_batch, end_read), &task->why);
    return await_read(op, after_waking);
}

// ---- The task ----

// Each byte that comes in may push another out. A step that lacks the pages waits for the end.
task_state restore_task_run(restore_task *op, int64_t deadline_ns, task_stage *next)
{
    op->next = next;
    op->until_ns = spill_wait_limit(2 * retain_copies(&op->pages), deadline_ns);
    op->plans_left = MAX_PLANS;
    op->max_pages = MAX_BATCH_PAGES;
    op->runner = op->client->tasks;
    spill_space_write_begins(&op->client->store->offloads, NULL);
    return read_next(&op->task);
}

void restore_task_end(restore_task *op)
{
    page_batch_free(&op->batch);
    end_plan(&op->pages);
    spill_space_write_ends(&op->client->store->offloads, NULL);
}
