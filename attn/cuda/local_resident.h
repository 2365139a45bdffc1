// A worker's resident lists (see resident.h), for cuda_caller.resident. The batches that use one
// must run in order, as a cuda_fence makes them.
#pragma once

#include "attn/cuda/local.h"

// It takes no device memory until a batch uses it. NULL if memory is short.
struct cuda_resident *cuda_local_resident_create(void);
// Its batches must have finished. It waits for nothing, and accepts NULL.
void cuda_local_resident_destroy(cuda_local *local, struct cuda_resident *resident);
