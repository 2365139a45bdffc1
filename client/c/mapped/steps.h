// The steps that a connection runs in this process, and the mappings that they need. The connection
// guards them with its lock, and shows them its requests and replies.
//
// The daemon takes a step's pages back when it is told that the step has ended, or that the
// lifeline has closed. So neither may happen while a layer runs, and no layer may run afterwards.
// On a GPU a layer's kernels outlast its call, so both first wait for the step's fence.
//
// Nothing here fails. A step that cannot be set up, as for a lack of address space or descriptors,
// is left out, and its layers then go to the daemon like those of an unmapped cache.
#pragma once

#include <pthread.h>

#include "attn/cache/step_view.h"
#include "base/id_map.h"
#include "base/list.h"
#include "client/c/mapped/decode_plan.h"
#include "client/c/mapped/tables.h"

typedef struct {
    uint64_t id, cache;
    struct mapping *mapping;
    bool is_listed;  // in the set's `steps`. If not, it is freed when its layer ends
    bool is_running; // a layer, on `runner`
    pthread_t runner;
    bool aborts_after_layer; // the runner has asked for that from within the layer
    // How many replies to its BeginStep and CommitSteps are to come, and the last one's deadline.
    int64_t awaited, deadline_ns;

    // Only the runner touches these while a layer runs.
    kv_step_view view;
    local_gpu gpu; // its cache's
    cuda_fence fence;
    struct cuda_resident *resident; // its page tables on the GPU, or NULL
    attnd_decode_plan *plan;        // that is bound to it, or NULL
    int64_t touch_interval_ns;      // the longest that it may be in use without telling the daemon
    int64_t touched_ns;             // when it last did

    int64_t *versions;      // [view.count], for its BeginStep
    mapped_tables **tables; // [view.count]
} mapped_step;

typedef struct {
    block_cache *block_cache;
    list mappings; // also those that only a running layer still uses
    id_map steps;  // of mapped_step
    quota unlimited;
} mapped_set;

void mapped_set_init(mapped_set *set, block_cache *blocks);
// The socket has ended, and with it all steps. Running layers keep what they need.
void mapped_set_clear(mapped_set *set);
// In a forked child, which has none of the memory: closes the lifelines.
void mapped_set_disown(mapped_set *set);

// Caches go by the daemon's ids here.
bool mapped_set_has(mapped_set *set, uint64_t cache);
// Returns the descriptor for a MapCache, or -1.
int mapped_set_add(mapped_set *set, uint64_t cache, const Attnd__OpenCache *open, local_gpu gpu);
// Unmaps the caches that have been dropped.
void mapped_set_sweep(mapped_set *set);
// Unmaps the GPU memory that the daemon has freed, and frees the page tables on the GPU of caches
// that have no sequence here.
void mapped_set_trim(mapped_set *set);

// Before a request is framed, which this may add to. If it is a CommitStep or an AbortStep, no
// layer of that step may be running, and mapped_step_finish must have waited for its kernels.
void mapped_on_request(mapped_set *set, Attnd__Request *request, int64_t deadline_ns);
// For a step's BeginStep or CommitStep. `reply` is NULL if there will be none.
void mapped_on_reply(mapped_set *set, uint64_t id, Attnd__Request__BodyCase kind,
                     const Attnd__Reply *reply);

// NULL if the step does not run here.
mapped_step *mapped_find_step(const mapped_set *set, uint64_t id);
// These two are for the step's runner, and need no lock. The second waits for the step's work on
// the GPU, and unbinds its plan.
bool mapped_step_bind(mapped_step *step, attnd_decode_plan *plan, void *stream, fault *why);
bool mapped_step_finish(mapped_step *step, fault *why);
// Call it when a layer ends. It may free the step.
void mapped_step_end_layer(mapped_step *step);
