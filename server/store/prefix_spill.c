#include "server/store/prefix_spill.h"

#include <stdlib.h>
#include <sys/statvfs.h>

#include "attn/cache/spill.h"
#include "base/log.h"

// A batch that takes longer has stalled. A request waits this long, and longer for its bytes.
#define PATIENCE_NS (2 * NS_PER_S)
#define NS_PER_BYTE 4
#define PAUSE_AFTER_FAILURE_NS NS_PER_S

// A full log has about this many files, so dropping one loses little.
#define FILES_PER_LOG ((int64_t)32)
// A batch is at most this part of a free list, so few pages are copied that are then used again.
#define BATCHES_PER_FREE_LIST 16

// ---- The set ----

void spiller_set_init(spiller_set *set)
{
    list_init(&set->spillers);
    deadline_timer_init(&set->timer, set->space->memory.loop);
}

void spiller_set_drain(spiller_set *set)
{
    LIST_EACH (link, &set->spillers) {
        const prefix_spiller *spiller = CONTAINER_OF(link, prefix_spiller, link);
        while (spiller->mover.busy || spiller->reads > 0)
            uv_run(spiller->mover.loop, UV_RUN_ONCE);
    }
}

void spiller_set_destroy(spiller_set *set)
{
    LIST_EACH (link, &set->spillers)
        free(CONTAINER_OF(link, prefix_spiller, link));
}

bool spiller_set_add(spiller_set *set, tenant *owner, fault *why)
{
    spill_space *space = set->space;
    if (owner->spiller || spill_space_share(space, owner) == 0)
        return true;
    prefix_spiller *spiller = owner->spiller = allocate(1, sizeof *spiller, "a cache", why);
    if (!spiller)
        return false;
    task_runner runner = {space->memory.loop, set->block_cache};
    *spiller = (prefix_spiller){set, .owner = owner, .mover = runner, .readers = runner};
    list_append(&set->spillers, &spiller->link);
    spill_log_init(&spiller->memory, space, &space->memory);
    spill_log_init(&spiller->disk, space, &space->disk);
    list_init(&spiller->waiting);
    return true;
}

// ---- Waiting ----

// Half of a request's time is left for the rest of its work.
int64_t spill_wait_limit(int64_t bytes, int64_t deadline_ns)
{
    int64_t now_ns = clock_now_ns();
    return now_ns + min64(PATIENCE_NS + bytes * NS_PER_BYTE, (deadline_ns - now_ns) / 2);
}

static void wake_all(deadline_timer *timer, int64_t now_ns)
{
    (void)now_ns;
    LIST_EACH (link, &CONTAINER_OF(timer, spiller_set, timer)->spillers)
        task_wake_all(&CONTAINER_OF(link, prefix_spiller, link)->waiting);
}

bool spiller_wait(prefix_spiller *spiller, background_task *task, task_stage *next,
                  int64_t began_ns, int64_t until_ns)
{
    until_ns = min64(until_ns, began_ns + PATIENCE_NS);
    if (clock_now_ns() >= until_ns)
        return false;
    deadline_timer_arm(&spiller->set->timer, until_ns, wake_all);
    task_wait(task, &spiller->waiting, next);
    return true;
}

// ---- Room ----

// The disk may be smaller than --spill-disk. Prefixes then leave half of what sequences do not use.
// Only a write measures the disk, so an empty log may always try one.
static int64_t room_in(const prefix_spiller *spiller, const spill_log *log)
{
    const spill_space *space = log->space;
    const tenant *owner = spiller->owner;
    if (log == &spiller->memory)
        return spill_tier_share(log->tier, owner) - owner->in_memory.bytes;
    int64_t room = space->folder ? spill_tier_share(log->tier, owner) - owner->on_disk.bytes : 0;
    double spare = (double)(space->disk_capacity - space->disk.taken) / 2 * owner->share;
    return space->disk_capacity && log->file_count ? min64(room, max64((int64_t)spare, 0)) : room;
}

// Both logs together get half as many descriptors as offloaded sequences do, beside those.
static int64_t max_files(const prefix_spiller *spiller)
{
    return clamp64(spill_space_file_share(spiller->set->space) / 4, 2, 2 * FILES_PER_LOG);
}

static int64_t file_bytes(const prefix_spiller *spiller, const spill_log *log)
{
    return room_in(spiller, log) / (max_files(spiller) / 2);
}

static bool lacks_room(const prefix_spiller *spiller, const spill_log *log, int64_t bytes)
{
    return log->file_count > 0 &&
           (log->bytes + bytes > room_in(spiller, log) || log->file_count > max_files(spiller));
}

static void drop_for(prefix_spiller *spiller, spill_log *log, int64_t bytes)
{
    while (lacks_room(spiller, log, bytes))
        spill_log_drop(spill_log_oldest_file(log));
}

void spiller_trim_index(prefix_spiller *spiller)
{
    const quota *memory = spiller ? &spiller->owner->limits[LIMIT_TABLE_MEMORY] : NULL;
    while (memory && memory->used > memory->limit / 8 * 3) {
        spilled_page *oldest = spill_log_oldest_page(&spiller->disk);
        if (!oldest && !(oldest = spill_log_oldest_page(&spiller->memory)))
            return;
        spilled_page_drop(oldest);
    }
}

// ---- Moving a batch ----

typedef struct {
    background_task task;
    prefix_spiller *spiller;
    page_batch batch;
    kv_sequence *holder; // of the pages, if they come from the device
    int64_t group;
    bool from_device;
    int64_t disk_free; // after a write to the disk, if its file system says; else -1
} move_task;

static bool read_batch(background_task *task)
{
    move_task *op = (move_task *)task;
    if (!op->from_device)
        return page_batch_read(&op->batch, &task->why);
    return page_batch_allocate(&op->batch, &task->why) &&
           kv_spill_read(op->holder, op->group, op->batch.records, &task->why);
}

static bool write_batch(background_task *task)
{
    move_task *op = (move_task *)task;
    bool ok = page_batch_append(&op->batch, &task->why);
    struct statvfs disk;
    if (op->batch.target->log == &op->spiller->disk &&
        statvfs(op->spiller->set->space->folder, &disk) == 0 && disk.f_blocks > 0)
        op->disk_free = (int64_t)(disk.f_bavail * disk.f_frsize);
    return ok;
}

static task_state end_move(background_task *task)
{
    move_task *op = (move_task *)task;
    spill_space *space = op->spiller->set->space;
    spill_tier *tier = op->batch.target->log->tier;
    tier->pages_spilled += task->work_ok ? op->batch.count : 0;
    tier->pages_failed += task->work_ok ? 0 : op->batch.count;
    if (op->disk_free >= 0)
        space->disk_capacity = op->disk_free + tier->taken + tier->prefix_bytes;
    // After a failed move to the disk its pages are dropped, which makes room just as well.
    if (!task->work_ok && op->from_device)
        op->spiller->resumes_ns = clock_now_ns() + PAUSE_AFTER_FAILURE_NS;
    page_batch_end_append(&op->batch, task->work_ok);
    page_batch_free(&op->batch);
    return task_result(task->work_ok);
}

static task_state after_reading(background_task *task)
{
    move_task *op = (move_task *)task;
    if (op->from_device) {
        kv_spill_end(op->holder, op->group);
        op->spiller->holds_pages = false;
        task_wake_all(&op->spiller->waiting);
    }
    return task->work_ok ? task_run_on_pool(task, write_batch, end_move) : end_move(task);
}

static void on_moved(void *context, const fault *why)
{
    prefix_spiller *spiller = context;
    if (why)
        log_event(spiller->is_failing ? LOG_DEBUG : LOG_WARNING, "cannot spill a prefix: %s",
                  why->message);
    spiller->is_failing = why != NULL;
    task_wake_all(&spiller->waiting);
}

// Takes the batch over, unless it fails.
static bool start_move(prefix_spiller *spiller, const page_batch *batch, spill_log *to,
                       kv_sequence *holder, int64_t group)
{
    fault ignored;
    move_task *op =
        task_create(&spiller->mover, sizeof *op, (task_callback){on_moved, spiller}, &ignored);
    if (!op)
        return false;
    op->spiller = spiller;
    op->batch = *batch;
    op->holder = holder;
    op->group = group;
    op->from_device = holder != NULL;
    op->disk_free = -1;
    bool begun = page_batch_begin_append(&op->batch, to, file_bytes(spiller, to));
    spiller->holds_pages = begun && holder;
    spiller->began_ns = clock_now_ns();
    task_start(&op->task,
               begun ? task_run_on_pool(&op->task, read_batch, after_reading) : TASK_FAILED,
               &ignored);
    return begun;
}

// Begins to move pages of memory's oldest file to the disk.
static bool start_demotion(prefix_spiller *spiller)
{
    spill_log *disk = &spiller->disk;
    drop_for(spiller, disk, 0);
    page_batch batch = {0};
    int64_t max_bytes = file_bytes(spiller, disk);
    LIST_EACH (link, &spill_log_oldest_file(&spiller->memory)->pages)
        if (!page_batch_add(&batch, CONTAINER_OF(link, spilled_page, link), max_bytes))
            break;
    if (batch.count > 0 && batch.bytes <= room_in(spiller, disk)) {
        drop_for(spiller, disk, batch.bytes);
        if (start_move(spiller, &batch, disk, NULL, 0))
            return true;
    }
    page_batch_free(&batch);
    return false;
}

// Frees room in memory by dropping what the disk cannot take. True if a move has to end first.
static bool demote_for(prefix_spiller *spiller, int64_t bytes)
{
    while (lacks_room(spiller, &spiller->memory, bytes)) {
        if (spiller->mover.busy || start_demotion(spiller))
            return true;
        spill_log_drop(spill_log_oldest_file(&spiller->memory));
    }
    return false;
}

static bool add_held_pages(page_batch *batch, const kv_sequence *holder, int64_t group)
{
    const kv_table *table = &holder->tables[group];
    for (int64_t i = 0; i < table->count; i++) {
        spilled_page *page = spilled_page_create(page_record_of(table->view.pages[i])->cached,
                                                 kv_spilled_page_bytes(holder->cache, group),
                                                 holder->cache->budget->table_memory);
        if (!page)
            return false;
        if (!page_batch_add(batch, page, INT64_MAX)) {
            spilled_page_drop(page);
            return false;
        }
    }
    return true;
}

// Begins the next move towards spilling the free list's oldest pages.
static bool start_spill(prefix_spiller *spiller, page_free_list *free_list)
{
    const kv_cache *cache = kv_group_of(free_list)->cache;
    int64_t group = kv_group_of(free_list) - cache->groups;
    int64_t page_bytes = kv_spilled_page_bytes(cache, group);
    spiller_trim_index(spiller);
    drop_for(spiller, &spiller->disk, 0);
    spill_log *log =
        page_bytes <= room_in(spiller, &spiller->memory) ? &spiller->memory : &spiller->disk;
    if (page_bytes > room_in(spiller, log))
        return false;

    // Each free list is copied ahead of its eviction, and all together by no more than a file.
    int64_t free_lists = cache->group_count * free_list->pool->free_list_count;
    int64_t count = min64(file_bytes(spiller, log) / free_lists, MAX_BATCH_BYTES) / page_bytes;
    count = clamp64(min64(count, page_free_list_size(free_list) / BATCHES_PER_FREE_LIST), 1,
                    MAX_BATCH_PAGES);
    if (log == &spiller->memory && demote_for(spiller, count * page_bytes))
        return true;
    drop_for(spiller, log, count * page_bytes);

    kv_sequence *holder = kv_spill_begin(free_list, count, &(fault){0});
    if (!holder)
        return false;
    page_batch batch = {0};
    if (add_held_pages(&batch, holder, group) && start_move(spiller, &batch, log, holder, group))
        return true;
    kv_spill_end(holder, group);
    for (int64_t i = 0; i < batch.count; i++)
        spilled_page_drop(batch.entries[i].page);
    page_batch_free(&batch);
    return false;
}

bool spiller_spill(prefix_spiller *spiller, page_free_list *free_list, background_task *task,
                   task_stage *next, int64_t until_ns)
{
    bool is_moving = spiller->mover.busy ||
                     (clock_now_ns() >= spiller->resumes_ns && start_spill(spiller, free_list));
    return is_moving && spiller_wait(spiller, task, next, spiller->began_ns, until_ns);
}

bool spiller_give_way(prefix_spiller *spiller, background_task *task, task_stage *next,
                      int64_t until_ns)
{
    if (!spiller)
        return false;
    drop_for(spiller, &spiller->disk, 0);
    if (demote_for(spiller, 0) && spiller_wait(spiller, task, next, spiller->began_ns, until_ns))
        return true;
    drop_for(spiller, &spiller->memory, 0);
    return false;
}
