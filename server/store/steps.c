#include "server/store/steps.h"

#include "attn/cache/compact.h"
#include "attn/cache/offload.h"
#include "base/log.h"

// A step gives up after this many offloads, compactions and waits that did not help it, because
// the victims were used meanwhile or the pages went to another step.
#define MAX_FUTILE_TRIES 16

// A step waits for pinned slabs (see attn/cache/compact.h) only while the steps that pin them are
// younger than this, and for no longer than this. It polls with exponential backoff.
#define PIN_WAIT_NS (2 * NS_PER_S)
#define MAX_BACKOFF_MS 32

// ---- Open steps ----

// Its worker may still be running it, so it keeps its pages. Its sequences go on as forks, or
// without the memory for that stay in the step.
static void fence_timed_out(kv_step *step)
{
    step->timed_out = true;
    for (const kv_step_entry *entry = step->entries; entry < step->entries + step->count; entry++)
        if (!entry->sequence->closed)
            handle_fence_step(entry->sequence->owner, &(fault){0});
}

// A worker that runs a step reports its activity up to a quarter of the timeout late.
static int64_t expiry_ns(const kv_step *step)
{
    return step->idle_since_ns + step->idle_limit_ns +
           (step->in_worker ? step->idle_limit_ns / 4 : 0);
}

static void expire_steps(deadline_timer *timer, int64_t now_ns)
{
    cache_store *store = CONTAINER_OF(timer, cache_store, step_timer);
    quota *step_time = &store->limits[LIMIT_STEP_TIME];
    LIST_EACH (link, &store->clients) {
        store_client *client = CONTAINER_OF(link, store_client, link);
        ID_MAP_EACH (entry, &client->steps) {
            kv_step *step = entry->object;
            if (step->timed_out)
                continue;
            if (client->tasks.busy || step->jobs > 0) // the client is waiting for the daemon
                step->idle_since_ns = now_ns;
            if (expiry_ns(step) > now_ns) {
                deadline_timer_arm(timer, expiry_ns(step), expire_steps);
                continue;
            }
            step_time->refusals += step->idle_limit_ns == step_time->limit;
            if (step->in_worker) {
                fence_timed_out(step);
            } else {
                kv_step_abort(step);
                entry->object = &timed_out_step;
            }
        }
    }
}

static void restart_idle_time(store_client *client, kv_step *step)
{
    step->idle_since_ns = clock_now_ns();
    deadline_timer_arm(&client->store->step_timer, expiry_ns(step), expire_steps);
}

kv_step *store_use_step(store_client *client, uint64_t id, fault *why)
{
    kv_step *step = id_map_find(&client->steps, id, why);
    if (step && step->timed_out) {
        fault_set(
            why, FAULT_DEADLINE_EXCEEDED,
            "the step was idle past its timeout or the daemon's --step-timeout, and is aborted");
        return NULL;
    }
    if (step)
        restart_idle_time(client, step);
    return step && kv_step_check_not_taken_over(step, why) ? step : NULL;
}

bool store_abort_step(store_client *client, uint64_t id, fault *why)
{
    void *step = id_map_find(&client->steps, id, why);
    if (!step)
        return false;
    if (step != &timed_out_step)
        kv_step_abort(step);
    id_map_remove(&client->steps, id);
    return true;
}

bool store_has_open_step(const store_client *client)
{
    ID_MAP_EACH (entry, &client->steps)
        if (!((const kv_step *)entry->object)->timed_out)
            return true;
    return false;
}

void store_step_job_began(kv_step *step)
{
    step->jobs++;
}

void store_step_job_ended(store_client *client, kv_step *step)
{
    step->jobs--;
    restart_idle_time(client, step);
}

bool store_step_has_jobs(const store_client *client, uint64_t id)
{
    const kv_step *step = id_map_get(&client->steps, id);
    return step && step->jobs > 0;
}

// ---- Beginning ----

typedef struct {
    background_task task;
    store_client *client;
    bool reserves_only;
    uint64_t step_id, cache_id;
    int64_t deadline_ns, idle_limit_ns;
    kv_step *step;
    kv_restore *restore; // if it takes this one's next pages instead, and has no entry
    int64_t restored_pages;

    // For making room.
    int64_t futile_tries;
    int64_t spills_until_ns; // its limit for waiting on spilled prefixes, once it has met any
    bool drops_prefixes;     // it has given up spilling them
    prefix_spiller *spiller; // the tenant's, or NULL
    offload_batch victims;
    kv_compaction *compaction;
    page_budget *claimed; // the budget whose claimant it is, or NULL: see wait_for_pins
    bool keeps_claim;     // it stays the claimant after this try, to back off or compact
    uv_timer_t backoff;
    int64_t claimed_ns, backoff_ms;

    int64_t count;
    uint64_t *sequence_ids;   // [count]; these, and the ids or parents, lie after the entries
    const int64_t *token_ids; // one for each new token, or NULL
    kv_step_entry entries[];  // [count]; each try looks their sequences up again
} begin_task;

static task_stage try_to_begin;

// Gives the sequences the ids of their new tokens: all of them, or none.
static bool give_token_ids(begin_task *op)
{
    const int64_t *ids = op->token_ids;
    kv_step_entry *entries = op->entries; // the step has its own, so `kept` is free for the undo
    for (int64_t i = 0; i < op->count; ids += entries[i++].tokens) {
        kv_sequence *sequence = entries[i].sequence;
        entries[i].kept = sequence->ids.count;
        fault cause;
        if (entries[i].tokens > 0 &&
            !kv_sequence_extend(sequence, sequence->length, ids, entries[i].tokens, &cause)) {
            fault_set(&op->task.why, cause.code, "sequences[%ld] cannot take the ids: %.340s", i,
                      cause.message);
            while (--i >= 0)
                kv_sequence_forget_ids(entries[i].sequence, entries[i].kept);
            return false;
        }
    }
    return true;
}

static task_state finish_begin(begin_task *op)
{
    if (op->token_ids && !give_token_ids(op)) {
        kv_step_abort(op->step);
        return TASK_FAILED;
    }
    if (op->reserves_only) {
        kv_step_reserve(op->step);
        return TASK_DONE;
    }
    op->step->idle_limit_ns = op->idle_limit_ns;
    id_map_add(&op->client->steps, op->step_id, op->step);
    restart_idle_time(op->client, op->step);
    return TASK_DONE;
}

static bool fill_pages(background_task *task)
{
    return kv_step_prepare(((begin_task *)task)->step, &task->why);
}

static task_state after_filling(background_task *task)
{
    begin_task *op = (begin_task *)task;
    if (!task->work_ok) {
        kv_step_abort(op->step);
        return TASK_FAILED;
    }
    kv_step_end_prepare(op->step);
    return finish_begin(op);
}

static task_state retry_after(begin_task *op, const char *work, bool helped)
{
    op->futile_tries += !helped;
    if (!op->task.work_ok) {
        log_event(LOG_WARNING, "cannot %s: %s", work, op->task.why.message);
        op->futile_tries = MAX_FUTILE_TRIES;
    }
    return try_to_begin(&op->task);
}

// Tries again when the next offload, save, compaction or claim ends.
static task_state wait_for_room(begin_task *op, bool is_futile)
{
    op->futile_tries += is_futile;
    return task_wait(&op->task, &op->client->store->offloads.waiting_for_pages, try_to_begin);
}

static bool write_victims(background_task *task)
{
    return offload_batch_write(&((begin_task *)task)->victims, &task->why);
}

static task_state after_offloading(background_task *task)
{
    begin_task *op = (begin_task *)task;
    return retry_after(op, "spill a sequence", offload_batch_end(&op->victims));
}

static task_state offload_victims(background_task *task)
{
    begin_task *op = (begin_task *)task;
    return spiller_give_way(op->spiller, task, offload_victims, op->spills_until_ns)
               ? TASK_PENDING
               : task_run_on_pool(task, write_victims, after_offloading);
}

// The step's own sequences must not be victims, nor must the pages that its offloaded sequences
// will share again count as freed.
static void mark_sequences(const begin_task *op, const void *mark)
{
    for (int64_t i = 0; i < op->count; i++) {
        sequence_handle *handle = op->entries[i].sequence->owner;
        handle->mark = mark;
        if (handle->kv->offloaded)
            kv_reload_retain(handle->kv, mark != NULL);
    }
}

static bool choose_victims(begin_task *op, const named_cache *cache)
{
    mark_sequences(op, op);
    bool found = offload_batch_begin(&op->victims, &op->client->store->offloads, cache, op);
    mark_sequences(op, NULL);
    return found;
}

static bool is_any_being_written(const begin_task *op)
{
    bool any = false;
    for (int64_t i = 0; i < op->count; i++)
        any |= ((const sequence_handle *)op->entries[i].sequence->owner)->writes > 0;
    return any;
}

static bool copy_pages(background_task *task)
{
    return kv_compaction_copy(((begin_task *)task)->compaction, &task->why);
}

static task_state after_compaction(background_task *task)
{
    begin_task *op = (begin_task *)task;
    bool helped = kv_compaction_end(op->compaction, task->work_ok);
    task_wake_all(&op->client->store->offloads.waiting_for_pages);
    return retry_after(op, "move pages", helped);
}

// Whether the slabs in the way are pinned only by steps that began recently, and so may end soon.
static bool pins_may_end_soon(const page_budget *budget)
{
    int64_t now_ns = clock_now_ns();
    EACH_BUDGET_LIST (free_list, budget) {
        const kv_cache *cache = kv_group_of(free_list)->cache;
        LIST_EACH (reader, &cache->readers) {
            const kv_step *step = CONTAINER_OF(reader, kv_sequence, queue)->step;
            if (cache->pins_block_step && (!step || now_ns - step->began_ns > PIN_WAIT_NS))
                return false;
        }
    }
    return true;
}

static void after_backoff(uv_handle_t *backoff)
{
    task_resume(backoff->data, try_to_begin);
}

// The timer is part of the task, which libuv lets us free only from the close callback on.
static void end_backoff(uv_timer_t *backoff)
{
    uv_close((uv_handle_t *)backoff, after_backoff);
}

// Claims the budget. Until the claim ends, the caches whose pins are in the way begin no step, so
// their pins drain.
static task_state wait_for_pins(begin_task *op, page_budget *budget)
{
    if (budget->claimant && budget->claimant != op)
        return wait_for_room(op, false);
    if (!op->claimed)
        op->claimed_ns = clock_now_ns();
    budget->claimant = op;
    op->claimed = budget;
    op->keeps_claim = true;
    op->backoff_ms = clamp64(2 * op->backoff_ms, 1, MAX_BACKOFF_MS);
    uv_timer_init(op->client->store->loop, &op->backoff);
    op->backoff.data = op;
    uv_timer_start(&op->backoff, end_backoff, (uint64_t)op->backoff_ms, 0);
    return TASK_PENDING;
}

static void limit_spilling(begin_task *op, const kv_cache *cache)
{
    int64_t pages = op->task.why.pages_needed / cache->group_count;
    int64_t bytes = min64(pages, cache->budget->limit / kv_cache_page_bytes(cache)) *
                    kv_cache_page_bytes(cache) * cache->budget->backend->placements;
    if (!op->spills_until_ns)
        op->spills_until_ns = spill_wait_limit(bytes, op->deadline_ns);
}

static task_state spill_prefixes(begin_task *op, const kv_cache *cache)
{
    limit_spilling(op, cache);
    op->keeps_claim = spiller_spill(op->spiller, cache->budget->unspilled, &op->task, try_to_begin,
                                    op->spills_until_ns);
    op->drops_prefixes = !op->keeps_claim;
    return op->drops_prefixes ? task_run_on_pool(&op->task, NULL, try_to_begin) : TASK_PENDING;
}

// After kv_step_begin has refused the step. It has already evicted what prefixes it could.
static task_state make_room(begin_task *op, const named_cache *cache)
{
    fault *why = &op->task.why;
    page_budget *budget = cache->kv->budget;
    if (budget->unspilled)
        return spill_prefixes(op, cache->kv);
    kv_compaction *compaction = budget->compaction;
    // Prefixes may have been evicted for the compaction, so it runs even past the deadline.
    if (compaction && !compaction->started && op->futile_tries < MAX_FUTILE_TRIES) {
        compaction->started = true;
        op->compaction = compaction;
        op->keeps_claim = true;
        return task_run_on_pool(&op->task, copy_pages, after_compaction);
    }
    if (compaction && !compaction->started)
        kv_compaction_end(compaction, false);
    if (!(why->retryable || why->code == FAULT_OUT_OF_PAGES) ||
        op->futile_tries >= MAX_FUTILE_TRIES)
        return TASK_FAILED;
    if (clock_now_ns() >= op->deadline_ns)
        return task_result(
            FAIL(why, FAULT_DEADLINE_EXCEEDED, "the deadline passed while the step lacked pages"));
    if (compaction)
        return wait_for_room(op, false);
    // Those pages are evictable again as soon as the device has copied them.
    if (why->retryable && op->spiller && op->spiller->holds_pages)
        return task_wait(&op->task, &op->spiller->waiting, try_to_begin);
    // A client's own open step cannot end while the client waits.
    bool may_wait = !store_has_open_step(op->client) &&
                    !(op->claimed && clock_now_ns() - op->claimed_ns > PIN_WAIT_NS);
    if (budget->blocked_by_pins && why->placements_out_of_pages && may_wait &&
        pins_may_end_soon(budget))
        return wait_for_pins(op, budget);
    // The read-only fork that is being written shares the last page, and may be the only reason why
    // the step needs a copy of that page.
    if (is_any_being_written(op))
        return wait_for_room(op, true);
    if (!why->retryable)
        return TASK_FAILED;
    // A cache's own limit is not a lack of memory in the daemon, so nothing is offloaded for it.
    if (why->placements_out_of_pages && choose_victims(op, cache)) {
        limit_spilling(op, cache->kv);
        return offload_victims(&op->task);
    }
    // A restore waits for no write: a save can take any time, and a restore counts as one itself.
    int64_t writes = why->placements_out_of_pages ? op->client->store->offloads.writes
                                                  : cache->kv->background_uses;
    return writes > 0 && !op->restore ? wait_for_room(op, true) : TASK_FAILED;
}

static task_state try_once(begin_task *op)
{
    store_client *client = op->client;
    fault *why = &op->task.why;
    named_cache *cache = store_find_cache(client, op->cache_id, why);
    if (!cache)
        return TASK_FAILED;
    for (int64_t i = 0; i < op->count; i++) {
        sequence_handle *handle = store_find_sequence(client, op->sequence_ids[i], why);
        if (!handle)
            return TASK_FAILED;
        op->entries[i].sequence = handle->kv;
    }

    page_budget *budget = cache->kv->budget;
    const void *claimant = budget->claimant;
    if (claimant && claimant != op && cache->kv->pins_block_step && !store_has_open_step(client))
        return wait_for_room(op, false);

    op->spiller = client->tenant->spiller;
    budget->spills_first = op->spiller && !op->drops_prefixes;
    budget->unspilled = NULL;
    if (op->restore)
        return kv_restore_take(op->restore, op->restored_pages, why) ? TASK_DONE
                                                                     : make_room(op, cache);
    op->step = kv_step_begin(cache->kv, op->entries, op->count, why);
    if (!op->step)
        return make_room(op, cache);
    op->step->began_ns = clock_now_ns();
    return kv_step_must_prepare(op->step) ? task_run_on_pool(&op->task, fill_pages, after_filling)
                                          : finish_begin(op);
}

// The step keeps its claim on the budget during a backoff or a compaction, and otherwise ends it.
static task_state try_to_begin(background_task *task)
{
    begin_task *op = (begin_task *)task;
    op->keeps_claim = false;
    task_state state = try_once(op);
    if (op->claimed && !op->keeps_claim) {
        op->claimed->claimant = NULL;
        op->claimed = NULL;
        task_wake_all(&op->client->store->offloads.waiting_for_pages);
    }
    return state;
}

static task_state start_begin_task(store_client *client, const step_request *request,
                                   bool reserves_only, task_callback done, fault *why)
{
    int64_t count = request->count;
    attn_offsets per_token = request->parents.count ? request->parents : request->token_ids;
    int64_t token_bytes = per_token.count * (int64_t)sizeof(int64_t);
    int64_t bytes = (int64_t)sizeof(begin_task) + token_bytes +
                    count * (int64_t)(sizeof(kv_step_entry) + sizeof(uint64_t));
    begin_task *op = task_create(&client->tasks, bytes, done, why);
    if (!op)
        return TASK_FAILED;
    op->client = client;
    op->reserves_only = reserves_only;
    op->step_id = request->id;
    op->cache_id = request->cache_id;
    op->deadline_ns = request->deadline_ns;
    int64_t max_ns = client->store->limits[LIMIT_STEP_TIME].limit;
    uint64_t timeout_us = request->idle_timeout_us;
    op->idle_limit_ns = timeout_us && timeout_us < (uint64_t)(max_ns / NS_PER_US)
                            ? (int64_t)timeout_us * NS_PER_US
                            : max_ns;

    op->count = count;
    op->sequence_ids = (uint64_t *)(op->entries + count);
    const int64_t *copy =
        token_bytes ? memcpy(op->sequence_ids + count, per_token.at, (size_t)token_bytes) : NULL;
    const int64_t *parents = request->parents.count ? copy : NULL;
    op->token_ids = parents ? NULL : copy;
    for (int64_t i = 0; i < count; i++) {
        op->sequence_ids[i] = request->sequence_ids[i];
        op->entries[i] = (kv_step_entry){.tokens = request->new_tokens[i], .parents = parents};
        parents = parents ? parents + request->new_tokens[i] : NULL;
    }
    return task_start(&op->task, try_to_begin(&op->task), why);
}

static bool check_one_for_each_token(const step_request *request, int64_t count, const char *what,
                                     fault *why)
{
    int64_t left = count;
    bool ok = true;
    for (int64_t i = 0; i < request->count && ok; i++) {
        ok = request->new_tokens[i] >= 0 && request->new_tokens[i] <= left;
        left -= ok ? request->new_tokens[i] : 0;
    }
    return count == 0 || (ok && left == 0) ||
           INVALID(why, "there are %ld %s; there must be one for each new token", count, what);
}

task_state store_begin_step(store_client *client, const step_request *request, task_callback done,
                            fault *why)
{
    if (request->parents.count && request->token_ids.count)
        return task_result(
            INVALID(why, "a step with parents takes no token ids; extend after its commit"));
    if (!check_one_for_each_token(request, request->parents.count, "parents", why) ||
        !check_one_for_each_token(request, request->token_ids.count, "token ids", why) ||
        !id_map_reserve(&client->steps, request->id, why))
        return TASK_FAILED;
    return start_begin_task(client, request, false, done, why);
}

task_state store_reserve_sequence(store_client *client, uint64_t id, int64_t tokens,
                                  int64_t deadline_ns, task_callback done, fault *why)
{
    sequence_handle *handle = store_find_sequence(client, id, why);
    if (!handle || !kv_sequence_check_idle(handle->kv, why))
        return TASK_FAILED;
    if (tokens < 0 || tokens > ATTN_MAX_TOKENS - handle->kv->length)
        return task_result(INVALID(
            why, "tokens is %ld; it must be 0 or more, and leave the sequence within 2^40 tokens",
            tokens));
    step_request request = {.cache_id = handle->cache->id,
                            .count = 1,
                            .sequence_ids = &id,
                            .new_tokens = &tokens,
                            .deadline_ns = deadline_ns};
    return start_begin_task(client, &request, true, done, why);
}

task_state store_take_restored_pages(store_client *client, task_runner *runner,
                                     const named_cache *cache, kv_restore *restore, int64_t count,
                                     int64_t deadline_ns, task_callback done)
{
    fault ignored;
    begin_task *op = task_create(runner, sizeof *op, done, &ignored);
    if (!op)
        return TASK_FAILED;
    op->client = client;
    op->cache_id = cache->id;
    op->deadline_ns = op->spills_until_ns = deadline_ns;
    op->restore = restore;
    op->restored_pages = count;
    return task_start(&op->task, try_to_begin(&op->task), &ignored);
}

// ---- Steps that run in the worker ----

void store_check_known_tables(store_client *client, const uint64_t *sequence_ids,
                              const int64_t *versions, int64_t count)
{
    for (int64_t i = 0; i < count; i++) {
        const sequence_handle *handle = store_find_sequence(client, sequence_ids[i], &(fault){0});
        if (!handle || handle->kv->tables_version == versions[i])
            continue;
        handle->kv->tables_version = 0;
        for (int64_t group = 0; group < handle->cache->kv->group_count; group++)
            handle->kv->tables[group].unchanged = 0;
    }
}

int64_t store_hand_over_step(store_client *client, kv_step *step, fault *why)
{
    cache_mapping *mapping = mapping_find(&client->mappings, step->cache);
    if (!(mapping ? mapping_send_segments(mapping, why)
                  : INVALID(why, "its client has not mapped the cache")))
        return 0;
    step->in_worker = true;
    int64_t version = ++step->cache->last_version;
    for (const kv_step_entry *entry = step->entries; entry < step->entries + step->count; entry++) {
        entry->sequence->tables_version = version;
        for (int64_t group = 0; group < step->cache->group_count; group++) {
            kv_table *table = &entry->sequence->tables[group];
            table->unchanged = kv_step_pages_end(entry) - table->view.first;
        }
    }
    return version;
}

// ---- Committing ----

// Commits a choice among the new tokens, such as the accepted path of a draft tree.
typedef struct {
    background_task task;
    store_client *client;
    uint64_t id;
    kv_step *step;
} commit_task;

static bool gather(background_task *task)
{
    return kv_step_gather(((commit_task *)task)->step, &task->why);
}

// Gathering has overwritten the other draft tokens, so a step that cannot commit is aborted.
static task_state after_gathering(background_task *task)
{
    commit_task *op = (commit_task *)task;
    bool committed = task->work_ok && kv_step_commit(op->step, &task->why);
    if (!committed) {
        kv_step_abort(op->step);
        fault cause = task->why;
        fault_set(&task->why, cause.code, "the step is aborted: %.370s", cause.message);
    }
    id_map_remove(&op->client->steps, op->id);
    return task_result(committed);
}

task_state store_commit_step(store_client *client, uint64_t id, const int64_t *appended,
                             attn_offsets keep_counts, attn_offsets keep, task_callback done,
                             fault *why)
{
    kv_step *step = store_use_step(client, id, why);
    if (!step)
        return TASK_FAILED;
    // Only a client that has been given the pages can have filled them.
    for (int64_t layer = 0; appended && step->in_worker && layer < step->view.layer_count; layer++)
        step->view.appended[layer] = layer < *appended;
    if (keep_counts.count == 0 && keep.count == 0) {
        if (!kv_step_commit(step, why))
            return TASK_FAILED;
        id_map_remove(&client->steps, id);
        return TASK_DONE;
    }
    commit_task *op = task_create(&client->tasks, sizeof *op, done, why);
    if (!op)
        return TASK_FAILED;
    op->client = client;
    op->id = id;
    op->step = step;
    background_task *task = &op->task;
    task_state state = TASK_FAILED;
    task->work_ok = kv_step_choose_paths(step, keep_counts, keep, &task->why);
    if (task->work_ok)
        state = kv_step_must_gather(step) ? task_run_on_pool(task, gather, after_gathering)
                                          : after_gathering(task);
    return task_start(task, state, why);
}
