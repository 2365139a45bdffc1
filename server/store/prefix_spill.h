// Spilling prefixes: before a cached page is evicted it is copied to host memory, from where the
// oldest go on to the disk. prefix_restore.h brings them back. It all belongs to the loop thread.
//
//   evictable pages ── memory's log ── the disk's log ── dropped
//
// A tenant's prefixes get what its offloaded sequences leave of its share of each tier, and give
// way to new ones. Its spiller moves one batch of pages at a time, in the background. Whoever needs
// that done waits only for a limited time, and then drops the prefixes instead. No page is held
// while a file is read or written, so a stalled disk keeps none from a step.
#pragma once

#include "server/store/spill_log.h"

// Set `space` and `block_cache`, and call spiller_set_init.
typedef struct {
    spill_space *space;
    block_cache *block_cache;
    list spillers;
    deadline_timer timer; // wakes all who wait
} spiller_set;

typedef struct prefix_spiller {
    spiller_set *set;
    list link;
    const tenant *owner;
    spill_log memory, disk;
    list waiting; // of background_task

    task_runner mover;  // busy while a batch is being moved
    int64_t began_ns;   // that move
    bool holds_pages;   // it is still copying them from the device
    int64_t resumes_ns; // no page is spilled before this time, after a failure
    bool is_failing;    // the last move failed, which has been logged

    // For prefix_restore.c.
    task_runner readers;
    int64_t reads;        // under way
    int64_t disk_read_ns; // when the one of them that reads the disk began, or 0
} prefix_spiller;

void spiller_set_init(spiller_set *set);
// Runs the loop until no spiller is at work.
void spiller_set_drain(spiller_set *set);
// After that, and once the caches are gone.
void spiller_set_destroy(spiller_set *set);

// Gives the tenant a spiller, if it has none and the daemon has a tier.
bool spiller_set_add(spiller_set *set, tenant *owner, fault *why);

// The time until which a request that is to move this many bytes waits for the tiers.
int64_t spill_wait_limit(int64_t bytes, int64_t deadline_ns);

// Makes the task go on with `next` when the spiller has made progress, or at `until_ns`. False,
// doing nothing, if that time has passed or the work that began at `began_ns` has stalled.
bool spiller_wait(prefix_spiller *spiller, background_task *task, task_stage *next,
                  int64_t began_ns, int64_t until_ns);

// Begins to spill the free list's oldest pages, and waits as above. After false, drop them.
bool spiller_spill(prefix_spiller *spiller, page_free_list *free_list, background_task *task,
                   task_stage *next, int64_t until_ns);

// After offload_begin: frees the room that the sequence was promised. True if the task waits for
// prefixes to move to the disk, and `next` must then call this again. Accepts NULL.
bool spiller_give_way(prefix_spiller *spiller, background_task *task, task_stage *next,
                      int64_t until_ns);

// Drops the oldest pages while table memory is short, since the prefix tree cannot grow once half
// of it is used. Accepts NULL.
void spiller_trim_index(prefix_spiller *spiller);

// Accepts NULL.
static inline int64_t spiller_bytes(const prefix_spiller *spiller)
{
    return spiller ? spiller->memory.bytes + spiller->disk.bytes : 0;
}
