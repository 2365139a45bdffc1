// The store's operations on steps. `id` is always the client's own number for a step. Beginning and
// committing may go on in the background, and then call `done`: see task.h.
//
// A step that does not fit makes room, and tries again:
//
//   try to begin ──(too few pages)── spill, compact, offload, or wait ── try again ...
//        └── fill the new pages, for copy-on-write and for offloaded sequences ── done
#pragma once

#include "attn/cache/spill.h"
#include "server/store/store.h"

// Its arrays need not outlive the call.
typedef struct {
    uint64_t id, cache_id;
    int64_t count;
    const uint64_t *sequence_ids; // [count]
    const int64_t *new_tokens;    // [count]
    // For draft trees, the parent of each new token, sequence after sequence; else none.
    attn_offsets parents;
    attn_offsets token_ids; // likewise the id of each, or none
    // The step is aborted once it has gone unused for this long, unless it has a job or its client
    // has a pending task. 0 for --step-timeout, which is also the upper bound.
    uint64_t idle_timeout_us;
    int64_t deadline_ns; // for making room
} step_request;

task_state store_begin_step(store_client *client, const step_request *request, task_callback done,
                            fault *why);

// Preallocates the pages for `tokens` more tokens, making room as a step would.
task_state store_reserve_sequence(store_client *client, uint64_t id, int64_t tokens,
                                  int64_t deadline_ns, task_callback done, fault *why);

// Calls kv_restore_take, making room as a step would. It is a part of the client's pending task, so
// it needs another runner.
task_state store_take_restored_pages(store_client *client, task_runner *runner,
                                     const named_cache *cache, kv_restore *restore, int64_t count,
                                     int64_t deadline_ns, task_callback done);

// Restarts the step's idle time. Fails if it has timed out, or a sequence of it was taken over.
kv_step *store_use_step(store_client *client, uint64_t id, fault *why);
bool store_has_open_step(const store_client *client);

// For a step whose layers are to run in the worker. Before it begins, the first takes the version
// of each sequence's tables that the worker has, after which their `unchanged` counts hold. The
// second records that the worker is being sent the rest, and returns the new version, or 0. See
// mappings.h.
void store_check_known_tables(store_client *client, const uint64_t *sequence_ids,
                              const int64_t *versions, int64_t count);
int64_t store_hand_over_step(store_client *client, kv_step *step, fault *why);

// Call these around each job that runs a layer of the step.
void store_step_job_began(kv_step *step);
void store_step_job_ended(store_client *client, kv_step *step);
bool store_step_has_jobs(const store_client *client, uint64_t id);

// The step must have no job.
bool store_abort_step(store_client *client, uint64_t id, fault *why);
// Commits the tokens that `keep_counts` and `keep` choose (see kv_step_choose_paths), or all if
// both are empty. The step must have no job. If the worker has run the layers, `appended` says how
// many of the first it has appended, and else is NULL.
task_state store_commit_step(store_client *client, uint64_t id, const int64_t *appended,
                             attn_offsets keep_counts, attn_offsets keep, task_callback done,
                             fault *why);
