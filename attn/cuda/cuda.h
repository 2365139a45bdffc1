// The CUDA back end's public interface. A build without nvcc has these functions too, and finds no
// device.
#pragma once

#include <stdio.h>

#include "attn/backend.h"
#include "attn/cuda/device_pages.h"

// Kernel families, fastest first. A sequence runs on the first enabled family that supports it: see
// cuda_select_family.
typedef enum {
    CUDA_WGMMA,   // FlashAttention-3 on sm_90a: no mask, bias, ALiBi, dropout or 8-bit cache
    CUDA_MMA,     // FlashAttention-2 on sm_80 and later: fp16 and bf16, head sizes up to 256
    CUDA_GENERAL, // any dtype and head size, without tensor cores, on sm_75 and later
    CUDA_FAMILIES
} cuda_family;

#define CUDA_TENSOR_CORE_FAMILIES (1U << CUDA_WGMMA | 1U << CUDA_MMA)

static inline const char *cuda_family_name(cuda_family family)
{
    return family == CUDA_WGMMA ? "wgmma" : family == CUDA_MMA ? "mma" : "general";
}

// The families of a set that a mode allows. Invariant mode runs every call with split-KV, as decode
// does, and the wgmma kernels have no split-KV.
static inline unsigned cuda_families_for(unsigned families, bool invariant)
{
    return invariant ? families & ~(1U << CUDA_WGMMA) : families;
}

typedef struct {
    char text[sizeof "wgmma+mma+general"];
} cuda_families_text;

// Formats a set of families, in which bit i stands for family i.
static inline cuda_families_text cuda_families_format(unsigned families)
{
    cuda_families_text names = {""};
    int used = 0;
    for (cuda_family family = 0; family < CUDA_FAMILIES; family++)
        if (families >> family & 1)
            used += snprintf(names.text + used, sizeof names.text - (size_t)used, "%s%s",
                             used ? "+" : "", cuda_family_name(family));
    return names;
}

typedef struct {
    char text[sizeof "use wgmma+mma+general, invariant"];
} cuda_verdict_text;

// The line in which `attnd check --verdict` tells a worker which kernels to use.
static inline cuda_verdict_text cuda_verdict_format(unsigned families, bool invariant)
{
    cuda_verdict_text line;
    snprintf(line.text, sizeof line.text, "use %s%s", cuda_families_format(families).text,
             invariant ? ", invariant" : "");
    return line;
}

typedef struct {
    char name[96];  // "NVIDIA H100 80GB HBM3"
    int capability; // 90 for sm_90
    uint8_t uuid[16];
    int64_t memory_bytes;
    unsigned families;       // bit i is set if family i runs on it
    const char *driver_file; // libcuda's path, valid in this process
} cuda_device;

// Loads the driver, after which the process must not fork to use CUDA. If there is no device,
// `why` says why.
int cuda_device_count(fault *why);
bool cuda_describe(int ordinal, cuda_device *device, fault *why);

typedef struct {
    int ordinal;
    unsigned families; // to enable: at least one, and only families that run on the device
    // Results are always batch-invariant. With this, a token's output also has the same bits in
    // every kind of call, prefill or decode, which slows long prefills.
    bool invariant;
    // A kernel that makes no progress for this long fails the device. 0 means the default.
    double hang_seconds;
} cuda_options;

attn_backend *cuda_backend_create(const cuda_options *options, fault *why);

// Tests the kernels that plan a worker's calls on the GPU. It is for a child process, since it
// keeps the GPU open.
bool cuda_check_device_plan(const cuda_options *options, fault *why);

// See attn_segment_ops, and pages.h for the layout.
#define CUDA_PAGE_LAYOUT "cuda/1"
// Its layer_bytes, which needs no back end.
int64_t cuda_backend_layer_bytes(const attn_backend *backend, const attn_kv_shape *kv,
                                 int64_t page_size);

// What a worker lends to one batch that runs in its process: see local.h.
typedef struct {
    void *stream; // a CUstream
    // A stream-ordered allocator of workspace, aligned to 256 bytes; or both are NULL.
    void *(*allocate)(size_t bytes, int device, void *stream);
    void (*release)(void *memory, int device, void *stream);
    const uint64_t *seed;           // NULL, or dropout's seed in device memory
    const cuda_device_pages *pages; // NULL, or the batch's real offsets, lengths and pages
    struct cuda_resident *resident; // NULL, or where a step's page tables stay on the GPU
    const attn_cancel_token *cancel;
    bool wait;
    bool wants_report; // else it makes no late NaN report, and takes none
} cuda_caller;

// Its estimate_ns and estimate_memory, which a group of shards uses too.
double cuda_estimate_ns(const attn_backend *backend, const attn_batch *batch, attn_passes passes);
attn_memory_estimate cuda_estimate_memory(const attn_backend *backend, const attn_batch *batch,
                                          attn_passes passes);
