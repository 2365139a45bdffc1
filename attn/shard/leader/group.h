// A group of ranks, shared by all of the leader's threads, with its heartbeat thread.
//
// A thread holds the group's FIFO lock while the ranks execute one command list each. Between lists
// nothing is in flight on any GPU. So one communicator serves all threads, and a long job can pause
// or be cancelled there without any agreement among the ranks.
#pragma once

#include "attn/shard/leader/control.h"
#include "attn/shard/leader/slabs.h"

typedef struct {
    shard_options options;
    int ranks;
    shard_control control;
    shard_slabs slabs;
    attn_backend *backend; // is marked broken when the group fails

    pthread_mutex_t mutex; // guards the fields down to `is_closing`
    pthread_cond_t turn_changed, closing;
    uint64_t next_ticket, turn; // the ticket lock behind shard_group_lock
    bool is_closing;            // ends the heartbeat

    shard_message scratch_lists[SHARD_MAX_RANKS]; // for the holder of the ticket lock
    pthread_t heartbeat;
    bool has_heartbeat;
    atomic_ulong builder_ids; // bit i is set while a builder has the id i
} shard_group;

// Takes ownership of the links. Zero the group first, and close it even after a failure.
bool shard_group_open(shard_group *group, const shard_options *options, const shard_member *members,
                      int count, attn_backend *backend, fault *why);
void shard_group_close(shard_group *group);

// Locks the group, and has rank r execute lists[r], which may take `extra_time_ns` beyond the
// timeout. Empties the lists, and lowers *first_non_finite to the smallest that a rank reports.
bool shard_group_run(shard_group *group, shard_message *lists, int64_t extra_time_ns,
                     uint32_t *first_non_finite, fault *why);

// The same for lists that only resize workspace. It skips the pending slab updates, so that a slab
// that does not fit cannot keep workspace from being freed.
bool shard_group_resize(shard_group *group, shard_message *lists, fault *why);

// Has the ranks free the scratch memory that belongs to no builder. The next request
// reports any failure.
void shard_group_trim(shard_group *group);

// For work that must not overlap an exchange.
void shard_group_lock(shard_group *group);
void shard_group_unlock(shard_group *group);
