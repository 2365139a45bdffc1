// Staging: a batch rewritten for the other side of the PCIe bus. Each tensor that is on the wrong
// side gets a dense copy in one buffer, and the staged sequences point to those copies:
//
//   | sequences | new keys | page ids | inputs |  outputs   | visible keys, row statistics, d_out |
//   '---------------- uploaded ----------------' downloaded '------------- workspace -------------'
//
// Only what the kernels touch is copied: the visible keys, and a broadcast axis or a shared mask
// once. So a copy is never larger than the work, however far apart a tensor's elements lie. This
// module only lists the copies, and never calls the driver.
#pragma once

#include "attn/cuda/device_pages.h"
#include "attn/cuda/page_ids.h"

typedef enum {
    CUDA_APPEND,
    CUDA_FORWARD,
    CUDA_BACKWARD,
    // Finishes a context-parallel forward by merging the shards' partial results, which are all on
    // the device. A sequence's q points to its rows' partial results (see cuda_partial_bytes):
    // `keys` of them for each row, dim_stride apart.
    CUDA_MERGE_SHARDS,
    // One layer of a step, staged as one. Only for staging for the device, and for enqueueing.
    CUDA_APPEND_AND_FORWARD
} cuda_operation;

// The operation that follows any append; CUDA_APPEND if there is none.
static inline cuda_operation cuda_last_operation(cuda_operation operation)
{
    return operation == CUDA_APPEND_AND_FORWARD ? CUDA_FORWARD : operation;
}

static inline bool cuda_appends(cuda_operation operation)
{
    return operation == CUDA_APPEND || operation == CUDA_APPEND_AND_FORWARD;
}

// Sets of a call's tensors (q, k, v, out...), in which bit i stands for attn_role i.
#define CUDA_ROLE(name) (1U << ATTN_##name)
#define CUDA_KEY_ROLES (CUDA_ROLE(K) | CUDA_ROLE(V))
#define CUDA_MODIFIER_ROLES \
    (CUDA_ROLE(MASK) | CUDA_ROLE(BIAS) | CUDA_ROLE(SLOPES) | CUDA_ROLE(SINKS))

// The roles that the operation reads, and the roles that it writes.
uint32_t cuda_inputs_of(const attn_batch *batch, cuda_operation operation);
uint32_t cuda_outputs_of(cuda_operation operation);

// The shape of a sequence's part of a tensor, as a copy without addresses.
cuda_copy cuda_shape_of(const attn_batch *batch, attn_role role, int64_t queries, int64_t keys);

// Zero it once, then reuse it: it keeps its memory.
typedef struct {
    attn_batch batch; // batch.sequences still points to the original's
    cuda_sequence *sequences;
    attn_key *new_keys;             // [sequences]: what an append stores
    cuda_copy_list inputs, outputs; // in the buffer's order
    cuda_copy_list device_copies;   // to run after the upload and before the kernels
    int64_t bytes;
    bool aligned; // see cuda_params
    // Its owner sets this if the GPU plans the batch. Then the page table is not staged.
    const cuda_device_pages *device_pages;
    // Optional, and set by its owner. The batch then has signals of its own, which every upload
    // clears, and this receives their address.
    cuda_signals **signals;

    cuda_resident *resident; // optional, and set by its owner
    cuda_page_ids ids;
    const int64_t *page_ids; // as the kernels see them, but in host memory
    const int64_t *page_ids_on_device;
    int64_t sequence_capacity, new_key_capacity;
} cuda_staging;

// A sequence's visible keys. If the GPU plans the batch, the host cannot rule out any.
static inline attn_span cuda_keys_in_use(const cuda_staging *staging, const attn_sequence *sequence)
{
    return staging->device_pages ? (attn_span){0, sequence->keys}
                                 : attn_all_visible_keys(&staging->batch, sequence);
}

// Stages for the kernels, in device memory at `base`. If staging->bytes turns out larger than that
// buffer, grow it and call again.
bool cuda_stage_for_device(cuda_staging *staging, const attn_batch *batch, cuda_operation operation,
                           char *base, fault *why);
// Stages for the NaN search: every device tensor, results too, becomes an input. A cache's keys and
// values become records (see attn_record_bytes), which k then points to.
bool cuda_stage_for_host(cuda_staging *staging, const attn_batch *batch, cuda_operation operation,
                         char *base, fault *why);

// The range of staging->page_ids that a staged sequence reads.
attn_span cuda_page_ids_read(const cuda_staging *staging, const attn_sequence *sequence);

// The bytes of host tensors that sequence `index` adds to cuda_stage_for_device's buffer.
int64_t cuda_staged_bytes(const attn_batch *batch, cuda_operation operation, int64_t index);

void cuda_staging_free(cuda_staging *staging);
