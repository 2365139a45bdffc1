// The CUDA back end in a worker: kernels on the caller's stream and tensors, in the GPU's primary
// context. Any number of threads may use one at once. It lasts until the process ends, since a CUDA
// graph that has captured its kernels may be replayed at any time.
#pragma once

#include "attn/cuda/cuda.h"

typedef struct cuda_local cuda_local;

// Every function leaves the thread's context as it was. All but cuda_local_synchronize may be
// called while any stream is being captured.
cuda_local *cuda_local_open(int ordinal, unsigned families, bool invariant, fault *why);

// Enqueues the passes, which are a backward pass or else an append, a forward pass or both. It
// waits for nothing, and a CUDA graph can capture it. `report` gets cuda_local_take_report's.
//
// With caller->wait, or with any tensor on the host, it instead waits for the stream, runs the
// batch as the daemon would, and reports on this batch. That cannot be captured.
//
// With caller->pages the GPU checks and plans the batch. If it refuses it, a later cuda_local_run
// or cuda_local_synchronize fails with the reason, once.
bool cuda_local_run(cuda_local *local, const attn_batch *batch, attn_passes passes,
                    const cuda_caller *caller, attn_nan_report *report, fault *why);

// Takes the report of an earlier batch or replay that wanted one: see late_report.h.
bool cuda_local_take_report(cuda_local *local, attn_nan_report *report);

// Fails, once, if the plan kernel has refused a call.
bool cuda_local_check_no_refusal(cuda_local *local, fault *why);

// Waits for all of the process's work on the GPU.
bool cuda_local_synchronize(cuda_local *local, fault *why);

// ---- For an output that is written to a copy first. All are in the order of caller->stream. ----

void *cuda_local_allocate(cuda_local *local, const cuda_caller *caller, int64_t bytes, fault *why);
void cuda_local_release(cuda_local *local, const cuda_caller *caller, void *memory);
// Copies a tensor of any four axes, whose elements have `size` bytes. It heeds caller->wait.
bool cuda_local_copy(cuda_local *local, const cuda_caller *caller, const attn_grid *to,
                     const attn_grid *from, int64_t size, fault *why);

// ---- For mapped caches ----

// Maps a segment of the daemon's. It does not take the descriptor.
void *cuda_local_map(cuda_local *local, int descriptor, int64_t bytes, fault *why);
// No kernel may be using the memory.
void cuda_local_unmap(cuda_local *local, void *memory, int64_t bytes);

// The end of a step's work so far, on any number of streams. Zero it to start.
typedef struct {
    void *event; // a CUevent
} cuda_fence;

// Work that is enqueued between these two runs after the fence's earlier work, and becomes part of
// it. The first refuses a stream that is being captured.
bool cuda_fence_begin(cuda_local *local, cuda_fence *fence, void *stream, fault *why);
bool cuda_fence_end(cuda_local *local, cuda_fence *fence, void *stream, fault *why);
// Waits for the work, and zeroes the fence. It fails only if the GPU has failed, and runs no more.
bool cuda_fence_wait(cuda_local *local, cuda_fence *fence, fault *why);
