// The host's side of a batch that is planned on the GPU: see device_pages.h.
//
//   cuda_device_plan_init; for each family cuda_device_plan_select, and cuda_device_plan_add for
//   each of its kernels; cuda_device_plan_launch; launch those kernels; cuda_device_plan_finish
#pragma once

#include "attn/cuda/stream.h"
#include "attn/cuda/tma.h"
#include "attn/plan.h"

// The launch of one kernel over one list of items.
typedef struct {
    const cuda_kernel *kernel;
    int64_t subtasks;
    cuda_tma_use use; // of a wgmma kernel
    int64_t band_blocks;

    // Set by cuda_device_plan_add, for sequences of the mean length.
    int64_t band_heads;
    double tile_cost;
    // Set by cuda_device_plan_launch, for a wgmma kernel.
    cuda_tma_descriptors *tma;
    uint32_t *task_counter;
} cuda_list_launch;

typedef struct {
    cuda_stream *stream; // a worker's
    const cuda_kernel_table *table;
    const cuda_staging *staging;
    attn_span rows; // of the selected family's sequences: see cuda_item_list
    double partials;
    bool is_proportional; // whether the bounds are in proportion to the tokens

    cuda_plan_params params;
    cuda_list_launch launches[CUDA_MAX_ITEM_LISTS]; // one for each of params.lists
    int count;
} cuda_device_plan;

// Fails with FAULT_UNSUPPORTED, and the reason, unless the GPU can plan the batch.
bool cuda_device_plan_supports(const attn_batch *batch, const cuda_device_pages *pages, bool waits,
                               fault *why);

void cuda_device_plan_init(cuda_device_plan *plan, cuda_stream *stream,
                           const cuda_kernel_table *table, const cuda_staging *staging);

// Limits the lists that follow to this family's sequences. False if it can have none.
bool cuda_device_plan_select(cuda_device_plan *plan, cuda_family family);

// Takes the list's first five fields. A list that can have no item is left out.
void cuda_device_plan_add(cuda_device_plan *plan, cuda_item_list list, cuda_list_launch launch);

// Enqueues the plan kernels and the append of any new keys, and completes the attention kernels'
// `params`. FAULT_UNSUPPORTED comes before any kernel that writes the caller's tensors.
bool cuda_device_plan_launch(cuda_device_plan *plan, cuda_params *params, fault *why);

// After the kernels that write d_bias and d_sinks: fills those with NaN if the call is refused.
bool cuda_device_plan_finish(cuda_device_plan *plan, fault *why);

// Fails with the reason why the plan kernel refused a call on `device`.
bool cuda_explain_refusal(cuda_refusal refusal, const char *device, fault *why);
