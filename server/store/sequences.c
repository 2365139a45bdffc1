#include "server/store/sequences.h"

#include <stdio.h>
#include <stdlib.h>

#include "server/store/prefix_restore.h"

// Sharing a page is quick, but a reordering does it on the loop thread.
#define MAX_REORDERED_PAGES ((int64_t)1 << 24)

// ---- Opening ----

static bool open_sequence(store_client *client, const open_request *request, fault *why)
{
    named_cache *cache = request->cache;
    kv_sequence *kv =
        kv_sequence_create_with_prefix(cache->kv, store_prefix_scope(client, cache), request->salt,
                                       request->token_ids, request->count, why);
    if (!handle_create(&client->store->handles, cache, kv, request->naming, &client->sequences,
                       request->id, why))
        return false;
    prefix_counts *sums[] = {&cache->prefixes, &client->store->all_prefixes,
                             cache->labelled ? NULL : &client->store->unlabelled_prefixes};
    for (int i = 0; i < COUNT_OF(sums) && sums[i]; i++) {
        sums[i]->lookup_tokens += request->count;
        sums[i]->hit_tokens += kv->length;
    }
    return true;
}

typedef struct {
    restore_task restore;
    open_request request;
    char name[MAX_NAME_BYTES + 1], salt[MAX_NAME_BYTES + 1];
    int64_t token_ids[];
} open_task;

static task_state open_restored(background_task *task)
{
    open_task *op = (open_task *)task;
    bool opened = open_sequence(op->restore.client, &op->request, &task->why);
    restore_task_end(&op->restore);
    return task_result(opened);
}

task_state store_open_sequence(store_client *client, const open_request *request,
                               task_callback done, fault *why)
{
    named_cache *cache = request->cache;
    // A restore evicts and offloads, which a request that will be refused must not.
    if (!text_check_name(request->salt, "the salt", 0, why) ||
        !handle_check_new(cache, request->naming, &client->sequences, request->id, why))
        return TASK_FAILED;
    spiller_trim_index(client->tenant->spiller);
    int64_t id_bytes = request->count * (int64_t)sizeof *request->token_ids;
    kv_restore pages;
    open_task *op = kv_restore_begin(&pages, cache->kv, store_prefix_scope(client, cache),
                                     request->salt, request->token_ids, request->count)
                        ? task_create(&client->tasks, (int64_t)sizeof *op + id_bytes, done, why)
                        : NULL;
    if (!op) {
        kv_restore_end(&pages);
        return task_result(open_sequence(client, request, why));
    }
    snprintf(op->name, sizeof op->name, "%s", request->naming.name);
    snprintf(op->salt, sizeof op->salt, "%s", request->salt);
    op->request = *request;
    op->request.naming.name = op->name;
    op->restore.salt = op->request.salt = op->salt;
    op->restore.ids = op->request.token_ids =
        memcpy(op->token_ids, request->token_ids, (size_t)id_bytes);
    op->restore.client = client;
    op->restore.cache = cache;
    op->restore.pages = pages;
    return task_start(&op->restore.task,
                      restore_task_run(&op->restore, request->deadline_ns, open_restored), why);
}

bool store_forget_prefixes(store_client *client, named_cache *cache, const char *salt, fault *why)
{
    if (!text_check_name(salt, "the salt", 0, why))
        return false;
    prefix_forget(
        prefix_root(&cache->kv->prefixes, store_prefix_scope(client, cache), salt, false));
    return true;
}

sequence_handle *store_fork_sequence(store_client *client, uint64_t id, uint64_t source_id,
                                     sequence_naming naming, fault *why)
{
    sequence_handle *source = store_find_sequence(client, source_id, why);
    return source ? handle_create(&client->store->handles, source->cache,
                                  kv_sequence_fork(source->kv, why), naming, &client->sequences, id,
                                  why)
                  : NULL;
}

// ---- Token ids ----

bool store_extend_sequence(sequence_handle *handle, uint64_t serial, const int64_t *start,
                           const int64_t *token_ids, int64_t count, fault *why)
{
    kv_sequence *kv = handle->kv;
    int64_t known = kv->ids.count;
    if (!start && handle->last_extend.needs_start)
        return INVALID(why,
                       "an extend timed out, but took effect with those after it; give start, "
                       "which is %ld after the ids that the sequence has",
                       known);
    if (!kv_sequence_extend(kv, start ? *start : known, token_ids, count, why))
        return false;
    handle->last_extend = (extend_record){serial, known};
    return true;
}

// If the last extend is an earlier one, then this one was refused and there is nothing to undo.
void store_undo_extend(sequence_handle *handle, uint64_t serial)
{
    if (handle->last_extend.serial == serial)
        kv_sequence_forget_ids(handle->kv, handle->last_extend.known_ids);
    else if (handle->last_extend.serial > serial)
        handle->last_extend.needs_start = true;
}

// ---- Reordering ----

typedef struct {
    sequence_handle *handle;
    kv_sequence *fork; // that replaces its sequence; NULL if that stays
} reorder_entry;

static bool find_entries(const store_client *client, const uint64_t *ids, const int64_t *sources,
                         int64_t count, reorder_entry *entries, fault *why)
{
    for (int64_t i = 0; i < count; i++) {
        sequence_handle *handle = store_find_sequence(client, ids[i], why);
        if (!handle || !kv_sequence_check_idle(handle->kv, why))
            return false;
        if (handle->mark == entries)
            return INVALID(why, "sequences[%ld] is in the list twice", i);
        entries[i].handle = handle;
        handle->mark = entries;
        if (handle->cache != entries[0].handle->cache)
            return INVALID(why, "sequences[%ld] belongs to another cache", i);
        if (sources[i] < 0 || sources[i] >= count)
            return INVALID(why, "sources[%ld] is %ld; it must be from 0 to %ld", i, sources[i],
                           count - 1);
    }
    int64_t pages = 0;
    for (int64_t i = 0; i < count; i++)
        if (sources[i] != i)
            pages += kv_sequence_pages(entries[sources[i]].handle->kv);
    return pages <= MAX_REORDERED_PAGES ||
           FAIL(why, FAULT_RESOURCE_EXHAUSTED,
                "the sequences that change would have %ld pages between them; the most is %ld",
                pages, MAX_REORDERED_PAGES);
}

bool store_reorder_sequences(store_client *client, const uint64_t *ids, const int64_t *sources,
                             int64_t count, fault *why)
{
    reorder_entry *entries = allocate(count, sizeof *entries, "a reordering", why);
    if (!entries)
        return false;
    bool ok = find_entries(client, ids, sources, count, entries, why);
    for (int64_t i = 0; i < count && ok; i++)
        if (sources[i] != i)
            ok = (entries[i].fork = kv_sequence_fork(entries[sources[i]].handle->kv, why));

    for (reorder_entry *entry = entries; entry < entries + count && entry->handle; entry++) {
        entry->handle->mark = NULL;
        if (ok && entry->fork)
            handle_replace(entry->handle, entry->fork);
        else
            kv_sequence_close(entry->fork);
    }
    free(entries);
    return ok;
}

// ---- Offloading on request ----

typedef struct {
    background_task task;
    offload offload;
    int64_t until_ns; // for spilled prefixes to give way
} offload_task;

static bool write_offload(background_task *task)
{
    return offload_write(&((offload_task *)task)->offload, &task->why);
}

static task_state end_offload(background_task *task)
{
    offload_end(&((offload_task *)task)->offload, task->work_ok, true);
    return task_result(task->work_ok);
}

static task_state run_offload(background_task *task)
{
    offload_task *op = (offload_task *)task;
    return spiller_give_way(op->offload.handle->cache->tenant->spiller, task, run_offload,
                            op->until_ns)
               ? TASK_PENDING
               : task_run_on_pool(task, write_offload, end_offload);
}

task_state store_offload_sequence(store_client *client, uint64_t id, task_callback done, fault *why)
{
    sequence_handle *handle = store_find_sequence(client, id, why);
    if (!handle || !kv_sequence_check_idle(handle->kv, why))
        return TASK_FAILED;
    if (handle->kv->offloaded || handle->kv->length == 0) {
        kv_sequence_end_reservation(handle->kv);
        return TASK_DONE;
    }
    offload_task *op = task_create(&client->tasks, sizeof *op, done, why);
    if (!op)
        return TASK_FAILED;
    background_task *task = &op->task;
    bool begun = offload_begin(&op->offload, &client->store->offloads, handle, &task->why);
    op->until_ns = begun ? spill_wait_limit(op->offload.backing->bytes, NO_DEADLINE) : 0;
    return task_start(task, begun ? run_offload(task) : TASK_FAILED, why);
}

// ---- Detaching and resuming ----

bool store_detach_sequence(store_client *client, uint64_t id, fault *why)
{
    if (handle_forget_lost(&client->sequences, id))
        return true;
    sequence_handle *handle = store_find_sequence(client, id, why);
    if (!handle)
        return false;
    if (!*handle->name)
        return INVALID(why, "the sequence has no name, so no one could resume it; close it");
    if (!handle_fence_step(handle, why))
        return false;
    handle_detach(&client->store->handles, handle);
    return true;
}

// Without a fingerprint each client has a private prefix scope. A sequence that moves to another
// client has keys from both, so it leaves prefix caching.
static void rejoin_prefix_tree(const store_client *client, sequence_handle *handle)
{
    kv_sequence *kv = handle->kv;
    uint64_t scope = store_prefix_scope(client, handle->cache);
    if (*handle->cache->fingerprint)
        kv_sequence_join_prefix_tree(kv, scope); // it may come from a snapshot
    else if (prefix_ancestor(kv->last_node, -1) != prefix_scope(&kv->cache->prefixes, scope, false))
        prefix_assign(&kv->last_node, NULL);
}

sequence_handle *store_resume_sequence(store_client *client, uint64_t id, named_cache *cache,
                                       const char *name, bool takeover, fault *why)
{
    sequence_handle *handle = text_check_name(name, "the sequence's name", 1, why)
                                  ? handle_find_named(cache, name, why)
                                  : NULL;
    if (handle && handle->holder && !takeover) {
        fault_set(why, FAULT_PERMISSION_DENIED,
                  "%s client holds the sequence '%s'; resume it with takeover to fence that",
                  handle->holder == &client->sequences ? "this" : "another", name);
        return NULL;
    }
    if (!handle || !handle_take_over(&client->store->handles, handle, &client->sequences, id, why))
        return NULL;
    handle->last_extend = (extend_record){0};
    rejoin_prefix_tree(client, handle);
    return handle;
}

// ---- Saving and closing ----

// A task that waits for an operation on the snapshot folder.
typedef struct {
    background_task task;
    snapshot_op op;
    sequence_handle *handles[]; // for `op`
} snapshot_task;

static task_state report_snapshot_op(background_task *task)
{
    const snapshot_op *op = &((snapshot_task *)task)->op;
    task->why = op->why;
    if (op->failures > 1)
        fault_set(&task->why, op->why.code, "%ld of %ld sequences were not saved: %.340s",
                  op->failures, op->count, op->why.message);
    return task_result(op->failures == 0);
}

static void on_snapshot_op_done(snapshot_op *op)
{
    task_resume(&CONTAINER_OF(op, snapshot_task, op)->task, report_snapshot_op);
}

static task_state start_snapshot_task(store_client *client,
                                      void (*start)(snapshot_writer *, snapshot_op *),
                                      sequence_handle **handles, int64_t count, task_callback done,
                                      fault *why)
{
    int64_t bytes = (int64_t)sizeof(snapshot_task) + count * (int64_t)sizeof(void *);
    snapshot_task *waiter = task_create(&client->tasks, bytes, done, why);
    if (!waiter)
        return TASK_FAILED;
    waiter->op = (snapshot_op){waiter->handles, count, on_snapshot_op_done};
    for (int64_t i = 0; i < count; i++)
        waiter->handles[i] = handles[i];
    start(client->store->writer, &waiter->op);
    return task_start(&waiter->task, TASK_PENDING, why);
}

static bool check_can_save(const cache_store *store, fault *why)
{
    return store->writer ||
           FAIL(why, FAULT_UNSUPPORTED,
                "the daemon has nowhere to save, since its --snapshot-dir is none");
}

task_state store_save_sequence(store_client *client, uint64_t id, task_callback done, fault *why)
{
    sequence_handle *handle =
        check_can_save(client->store, why) ? store_find_sequence(client, id, why) : NULL;
    if (!handle || !(*handle->name || INVALID(why, "only a named sequence can be saved")))
        return TASK_FAILED;
    return start_snapshot_task(client, snapshot_writer_save, &handle, 1, done, why);
}

task_state store_save_cache(store_client *client, uint64_t cache_id, task_callback done, fault *why)
{
    named_cache *cache =
        check_can_save(client->store, why) ? store_find_cache(client, cache_id, why) : NULL;
    if (!cache)
        return TASK_FAILED;
    return start_snapshot_task(client, snapshot_writer_save, cache->named, cache->named_count, done,
                               why);
}

task_state store_close_sequence(store_client *client, uint64_t id, task_callback done, fault *why)
{
    if (handle_forget_lost(&client->sequences, id))
        return TASK_DONE;
    sequence_handle *handle = store_find_sequence(client, id, why);
    if (!handle)
        return TASK_FAILED;
    if (snapshot_writer_must_delete(client->store->writer, handle))
        return start_snapshot_task(client, snapshot_writer_delete, &handle, 1, done, why);
    handle_close(&client->store->handles, handle);
    return TASK_DONE;
}
