// Several small copies within a GPU as one kernel launch, which costs the host less than a driver
// call for each. A worker stages q, k and v for a daemon with it. The host and the kernel share
// this.
#pragma once

#include "attn/cuda/params.h"

#define CUDA_GATHER_RANGES 8
#define CUDA_GATHER_THREADS 256

typedef struct {
    const cuda_word *from;
    cuda_word *to;
    int32_t words;
} cuda_gather_range;

// The kernel's argument. It has a thread for each word.
typedef struct {
    cuda_gather_range ranges[CUDA_GATHER_RANGES];
    int32_t count;
} cuda_gather;

// Enqueues it on a CUstream of the device's primary context, where its first use loads the kernel.
// The ranges must be valid memory. Returns false, having copied nothing, if that cannot be done, as
// on a chip that the build has no code for. It is safe from any thread.
bool cuda_gather_launch(int device, void *stream, cuda_gather *gather);
