// The store's operations on sequences. `id` is always the client's own number for a sequence.
//
// An operation that fails has changed nothing. One that returns a task_state may go on in the
// background, and then calls `done`: see task.h.
#pragma once

#include "server/store/store.h"

// What it points to need not outlive the call, except for the cache.
typedef struct {
    uint64_t id;
    named_cache *cache;
    sequence_naming naming;
    const char *salt;
    const int64_t *token_ids; // [count]
    int64_t count;
    int64_t deadline_ns; // for restoring a spilled prefix
} open_request;

// Prefix caching: the new sequence starts with the longest cached prefix of `token_ids`, among the
// prefixes that have the same salt. A spilled one is restored first.
task_state store_open_sequence(store_client *client, const open_request *request,
                               task_callback done, fault *why);
bool store_forget_prefixes(store_client *client, named_cache *cache, const char *salt, fault *why);

sequence_handle *store_fork_sequence(store_client *client, uint64_t id, uint64_t source_id,
                                     sequence_naming naming, fault *why);
// For beam search: sequence ids[i] becomes a fork of what ids[sources[i]] was.
bool store_reorder_sequences(store_client *client, const uint64_t *ids, const int64_t *sources,
                             int64_t count, fault *why);

// Gives the ids of the tokens from `*start` on, or with NULL of those after the last known id.
// `serial` must grow with each of a client's calls. It names this call to store_undo_extend, which
// is for a client that has stopped waiting and so does not know whether the call took effect.
bool store_extend_sequence(sequence_handle *handle, uint64_t serial, const int64_t *start,
                           const int64_t *token_ids, int64_t count, fault *why);
void store_undo_extend(sequence_handle *handle, uint64_t serial);

// If another client takes the sequence over meanwhile and uses it, it keeps its pages.
task_state store_offload_sequence(store_client *client, uint64_t id, task_callback done,
                                  fault *why);
// Deletes its snapshot too.
task_state store_close_sequence(store_client *client, uint64_t id, task_callback done, fault *why);

// ---- Named sequences ----

bool store_detach_sequence(store_client *client, uint64_t id, fault *why);
// Without `takeover` it fails if a client holds the sequence.
sequence_handle *store_resume_sequence(store_client *client, uint64_t id, named_cache *cache,
                                       const char *name, bool takeover, fault *why);

// Write the snapshot of one named sequence, or those of all in a cache.
task_state store_save_sequence(store_client *client, uint64_t id, task_callback done, fault *why);
task_state store_save_cache(store_client *client, uint64_t cache_id, task_callback done,
                            fault *why);
