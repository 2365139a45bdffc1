// A worker's start-up check of the plan kernels: a packed training step must give the same bits
// whether the host or the GPU plans it. attn/check/ compares the host's plans with the reference.
#include <stdlib.h>

#include "attn/batch.h"
#include "attn/cuda/copy.h"
#include "attn/cuda/local.h"
#include "attn/cuda/local_context.h"

enum { TOKENS = 80, HEADS = 2, DIM = 64, OFFSETS = 4 };

// Sequences that end within a tile, an empty one, and padding at both ends.
static const int64_t offsets[OFFSETS] = {2, 7, 7, 77};

// The memory of the step, on the host and on the GPU.
typedef struct {
    int64_t offsets[OFFSETS];
    uint16_t q[TOKENS * HEADS * DIM], k[TOKENS * DIM], v[TOKENS * DIM];
    uint16_t out[TOKENS * HEADS * DIM], dq[TOKENS * HEADS * DIM], dk[TOKENS * DIM],
        dv[TOKENS * DIM];
    float saved[TOKENS * HEADS * (ATTN_SAVED_OUT + DIM)];
} step_memory;

static void fill(uint16_t *halves, int64_t count, uint32_t seed)
{
    for (int64_t i = 0; i < count; i++) {
        seed = seed * 1664525 + 1013904223;
        halves[i] = float_to_bf16((float)(seed >> 24) / 128 - 1);
    }
}

static attn_tensor tensor_at(void *data, attn_dtype dtype, int64_t heads, int64_t dim)
{
    return (attn_tensor){
        "a tensor", data, dtype, ATTN_PACKED, {TOKENS, heads, dim}, {heads * dim, dim, 1}, true};
}

static bool run_pass(cuda_local *local, const attn_call *call, const cuda_caller *caller,
                     fault *why)
{
    attn_offsets on_host = {offsets, OFFSETS};
    attn_batch batch;
    bool ok = (caller->pages ? attn_batch_from_whole(&batch, call, OFFSETS - 1, why)
                             : attn_batch_from_call(&batch, call, on_host, on_host, why)) &&
              cuda_local_run(local, &batch,
                             (attn_passes){.forward = !call->backward, .backward = call->backward},
                             caller, &(attn_nan_report){0}, why);
    attn_batch_free(&batch);
    return ok;
}

// Uploads `host`, runs forward and backward on it, and downloads it again.
static bool run_step(cuda_local *local, step_memory *host, step_memory *device, bool planned_on_gpu,
                     fault *why)
{
    memcpy(host->offsets, offsets, sizeof offsets);
    fill(host->q, COUNT_OF(host->q), 1);
    fill(host->k, COUNT_OF(host->k), 2);
    fill(host->v, COUNT_OF(host->v), 3);
    attn_tensor q = tensor_at(device->q, ATTN_BF16, HEADS, DIM);
    attn_tensor k = tensor_at(device->k, ATTN_BF16, 1, DIM);
    attn_tensor v = tensor_at(device->v, ATTN_BF16, 1, DIM);
    attn_tensor out = tensor_at(device->out, ATTN_BF16, HEADS, DIM);
    attn_tensor dq = tensor_at(device->dq, ATTN_BF16, HEADS, DIM);
    attn_tensor dk = tensor_at(device->dk, ATTN_BF16, 1, DIM);
    attn_tensor dv = tensor_at(device->dv, ATTN_BF16, 1, DIM);
    attn_tensor saved = tensor_at(device->saved, ATTN_F32, HEADS, ATTN_SAVED_OUT + DIM);
    attn_call forward = {&q, &k, &v, &out, .saved = &saved, .window_left = -1, .window_right = -1};
    attn_call backward = {
        &q,        &k,        &v,        .saved = &saved,   .backward = true,  .d_out = &out,
        .dq = &dq, .dk = &dk, .dv = &dv, .window_left = -1, .window_right = -1};

    const char *there = (const char *)device->offsets;
    cuda_device_pages layout = {
        .offsets = {there, there, OFFSETS, true, .max_queries = INT64_MAX, .max_keys = INT64_MAX}};
    CUstream stream = cuda_local_gpu(local)->page_stream;
    cuda_caller caller = {stream, .pages = planned_on_gpu ? &layout : NULL,
                          .cancel = &attn_never_cancel};
    return CUDA(why, cuMemcpyHtoDAsync, cuda_address(device), host, sizeof *host, stream) &&
           run_pass(local, &forward, &caller, why) && run_pass(local, &backward, &caller, why) &&
           CUDA(why, cuMemcpyDtoHAsync, host, cuda_address(device), sizeof *host, stream) &&
           cuda_local_synchronize(local, why);
}

static bool compare_plans(cuda_local *local, step_memory results[2], fault *why)
{
    step_memory *device = cuda_gpu_allocate_pages(cuda_local_gpu(local), sizeof *device, why);
    return device && run_step(local, &results[false], device, false, why) &&
           run_step(local, &results[true], device, true, why) &&
           (memcmp((char *)&results[false], (char *)&results[true], sizeof *results) == 0 ||
            FAIL(why, FAULT_UNAVAILABLE, "the results differ from those of the host's plan"));
}

bool cuda_check_device_plan(const cuda_options *options, fault *why)
{
    cuda_local *local =
        cuda_local_open(options->ordinal, options->families, options->invariant, why);
    step_memory *results = local ? allocate(2, sizeof *results, "the self-test", why) : NULL;
    CUstreamCaptureMode mode;
    bool ok = results && cuda_local_enter(local, &mode, why) &&
              cuda_local_leave(mode, compare_plans(local, results, why), why);
    free(results);
    return ok;
}
