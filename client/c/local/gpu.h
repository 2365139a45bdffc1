// The GPUs on which a worker runs kernels itself. All of this is safe from any thread.
#pragma once

#include "attn/cuda/local.h"
#include "client/c/include/attnd.h"

// The first time, it checks the GPU's kernels (gpu_check.h) and loads those that pass.
bool local_gpu_open(int device, fault *why);

typedef struct {
    cuda_local *local; // or NULL for no GPU
    int device;
} local_gpu;

// The GPU with this UUID, if it is open.
local_gpu local_gpu_find(const char *uuid);

// Opens the GPU if need be, and runs the batch as cuda_local_run does.
bool local_gpu_run(int device, const attn_batch *batch, attn_passes passes,
                   const attnd_attention *attention, const cuda_device_pages *pages,
                   struct cuda_resident *resident, const attn_cancel_token *cancel,
                   attn_nan_report *report, fault *why);

// For an output that is written to a copy first. These use the call's stream and its allocator. The
// first opens the GPU if need be, and must come before the others.
void *local_gpu_allocate(int device, const attnd_attention *attention, int64_t bytes, fault *why);
void local_gpu_release(int device, const attnd_attention *attention, void *memory);
// It waits if `wait`, or if the call's runtime says so.
bool local_gpu_copy(int device, const attnd_attention *attention, const attnd_tensor *to,
                    const attnd_tensor *from, bool wait, fault *why);

// Waits for every open GPU. Then, unless `report` is NULL, it takes one late NaN report.
bool local_gpu_synchronize(attn_nan_report *report, fault *why);
