// The kernels, loaded from the images embedded in the program, and the choice among them.
//
// A table is read-only once loaded, so any number of threads may share it.
#pragma once

#include "attn/cuda/cuda.h"
#include "attn/cuda/params.h"
#include "base/cuda_driver.h"

typedef struct {
    char name[40];
    CUfunction function;
    cuda_launch_config launch;
} cuda_kernel;

static inline bool cuda_kernel_launch(const cuda_kernel *kernel, int64_t ctas, CUstream stream,
                                      void *argument, fault *why)
{
    return CUDA(why, cuLaunchKernel, kernel->function, (unsigned)ctas, 1, 1,
                (unsigned)kernel->launch.threads, 1, 1, (unsigned)kernel->launch.shared_bytes,
                stream, (void *[]){argument}, NULL);
}

// The kernels of one family, dtype and head class.
typedef struct {
    cuda_kernel forward;
    cuda_kernel decode; // forward for tiles of few rows; if it is absent, its tile size is 0
    cuda_kernel preprocess, dq, dkv, bias; // backward
} cuda_kernel_set;

#define CUDA_HEAD_CLASSES 3
#define CUDA_MAX_MMA_DIMS 256
#define CUDA_MAX_MODULES (7 + 2 * 2 * CUDA_HEAD_CLASSES)

// The largest head size in a class: 64, 128 or 256. Smaller heads are padded to it.
static inline int cuda_head_class_dims(int head_class)
{
    return CUDA_MAX_MMA_DIMS >> (CUDA_HEAD_CLASSES - 1 - head_class);
}

// Zero it to start.
typedef struct {
    unsigned families;
    cuda_kernel copy, quantise, visible_keys, merge_splits, merge_shards, sum, sinks, nan_search;
    cuda_kernel short_write, long_write, plan_call, plan_tma;
    cuda_kernel_set general;
    cuda_kernel_set mma[2][CUDA_HEAD_CLASSES][2][2]; // [is bf16][head class][is 8-bit][is masked]
    cuda_kernel_set wgmma[2][CUDA_HEAD_CLASSES];
    CUmodule modules[CUDA_MAX_MODULES];
    int module_count;
} cuda_kernel_table;

bool cuda_kernel_table_load(cuda_kernel_table *table, unsigned families, CUstream stream,
                            fault *why);
bool cuda_kernel_table_unload(cuda_kernel_table *table, fault *why);

// For tuning: replaces the tensor-core kernel `name` with the one in `module`.
bool cuda_kernel_table_replace(cuda_kernel_table *table, CUmodule module, const char *name,
                               CUstream stream, fault *why);

// The family must be enabled and support `kv`. `masked` asks for the kernels that apply masks and
// score modifiers: see kernel/mma.cu.
const cuda_kernel_set *cuda_kernels_for(const cuda_kernel_table *table, cuda_family family,
                                        const attn_kv_shape *kv, bool masked);

// A sequence with at most this many rows cannot fill a GPU with row tiles, so it runs with split-KV
// (flash-decoding).
#define CUDA_SPLIT_ROWS 128

// The value of attn_backend.tensor_core_dims.
int64_t cuda_tensor_core_dims(unsigned families);

// The family that computes a sequence, or CUDA_FAMILIES if none of `families` supports it.
//
// The choice depends only on the sequence's lengths and the call's options, never on the rest of
// the batch, the strides or whether the pass is backward. So results are batch-invariant, and
// backward recomputes exactly the scores of forward. A shard's piece of a sequence gets the family
// of the whole sequence.
cuda_family cuda_select_family(unsigned families, const attn_batch *batch,
                               const attn_sequence *sequence);

// Fails unless `families` support every sequence of the batch.
bool cuda_check_supported(const attn_backend *backend, unsigned families, const attn_batch *batch,
                          fault *why);
