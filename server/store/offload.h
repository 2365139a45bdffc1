// Offloading: moves an idle sequence's KV data out of its pages and into a spill file. Spill files
// are in the host's memory or, failing that, on the disk. They have no name, so a crash leaves
// nothing behind. All of this belongs to the loop thread, except where it says otherwise.
//
// What is written is a frozen fork. The sequence stays usable meanwhile, and releases its pages
// only if it has not changed. So an offload waits for no client, and others can safely wait for it.
#pragma once

#include "server/store/handle.h"
#include "server/store/task.h"

typedef struct spill_tier {
    uv_loop_t *loop;
    int64_t limit, taken; // in bytes; `taken` and the next three count offloaded sequences
    int64_t files;
    int64_t written, failed; // files, so far

    // Of spilled prefixes, which get the room that sequences leave: see prefix_spill.h.
    int64_t prefix_bytes;
    int64_t pages_spilled, pages_restored, pages_failed; // so far
} spill_tier;

typedef struct {
    spill_tier memory, disk;
    const char *folder;    // for the disk tier, or NULL
    int64_t disk_capacity; // the tier's bytes plus the folder's free space, as last seen; or 0
    const tenant_set *tenants;
    int64_t writes;         // offloads, saves, reads and restores under way
    list waiting_for_pages; // of background_task: steps that lack pages; the end of a write wakes
                            // them
} spill_space;

void spill_space_init(spill_space *space, uv_loop_t *loop, const tenant_set *tenants,
                      const settings *config);
// Checks that the folder can be used, creating it if need be.
bool spill_space_check(const spill_space *space, fault *why);

// The bytes that a tenant may have in one tier, and in both together.
int64_t spill_tier_share(const spill_tier *tier, const tenant *owner);
int64_t spill_space_share(const spill_space *space, const tenant *owner);
// The files that each tenant's offloaded sequences may have.
int64_t spill_space_file_share(const spill_space *space);

// Returns the descriptor of an empty file, or -1. For any thread.
int spill_space_create_file(const spill_space *space, bool on_disk, fault *why);

// A frozen fork keeps its pages in use, so a step that lacks pages waits for the write to end.
// Offloads count themselves. Saves of snapshots call these, and reads and restores do with a
// NULL `handle`.
void spill_space_write_begins(spill_space *space, sequence_handle *handle);
void spill_space_write_ends(spill_space *space, sequence_handle *handle);

// One sequence being offloaded.
typedef struct {
    sequence_handle *handle;
    kv_sequence *frozen;
    kv_backing *backing;
    spill_space *space;
    bool to_disk;
} offload;

// Before the write, the caller makes spilled prefixes give way: see spiller_give_way.
bool offload_begin(offload *op, spill_space *space, sequence_handle *handle, fault *why);
// For any thread.
bool offload_write(offload *op, fault *why);
// Returns whether the sequence has released its pages. One with a reservation (see
// store_reserve_sequence) keeps them, unless `even_if_reserved`.
bool offload_end(offload *op, bool written, bool even_if_reserved);

typedef struct {
    offload *at;
    int64_t count, written;
} offload_batch;

// After a step of `cache` was refused: chooses, in LRU order, idle sequences that together end its
// budget's shortage, and begins to offload them. It skips those that are being written, have this
// `mark`, or would free no page. False, with nothing begun, if the rest are too few.
bool offload_batch_begin(offload_batch *batch, spill_space *space, const named_cache *cache,
                         const void *mark);
// For any thread. It stops at the first failure.
bool offload_batch_write(offload_batch *batch, fault *why);
// Returns whether any of the victims has released its pages.
bool offload_batch_end(offload_batch *batch);
