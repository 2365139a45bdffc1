// Late NaN reports, for batches that a worker only enqueues. This is what the host and the search
// kernel (kernel/nan_search.cu) agree on.
//
// The kernel follows a batch's last kernel on its stream, while the tensors are still there. It
// exits at once unless that batch has raised its flag. Otherwise it searches, and leaves its
// findings in a mailbox in mapped host memory. While the mailbox is full no batch searches, so the
// first NaN is the one reported, and those that follow from it cost nothing.
#pragma once

#include "attn/cuda/params.h"
#include "attn/nan_findings.h"

// The GPU fills an empty mailbox, and the host takes the other two steps.
enum { CUDA_MAILBOX_EMPTY, CUDA_MAILBOX_FULL, CUDA_MAILBOX_BEING_READ };

typedef struct {
    uint32_t state;
    attn_nan_findings findings;
} cuda_nan_mailbox;

typedef struct {
    attn_batch batch;
    const cuda_sequence *sequences; // as the attention kernels read them
    int64_t page_size;              // 0 if the keys are not paged
    bool backward;
    const cuda_signals *signals; // of this batch alone
    uint32_t *lock; // in device memory: how many searches, on any stream, want the mailbox
    cuda_nan_mailbox *mailbox;
} cuda_nan_search_params;
