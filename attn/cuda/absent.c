// Stubs of the headers that libattnd and the daemon use, for a build without nvcc.
#include "attn/cuda/decode_tables.h"
#include "attn/cuda/gather.h"
#include "attn/cuda/local_resident.h"
#include "base/cuda_absent.h"

int cuda_device_count(fault *why)
{
    fault_set(why, FAULT_UNAVAILABLE, CUDA_ABSENT);
    return 0;
}

bool cuda_describe(int ordinal, cuda_device *device, fault *why)
{
    (void)ordinal, (void)device;
    return cuda_device_count(why) > 0;
}

attn_backend *cuda_backend_create(const cuda_options *options, fault *why)
{
    (void)options;
    cuda_device_count(why);
    return NULL;
}

bool cuda_check_device_plan(const cuda_options *options, fault *why)
{
    return cuda_backend_create(options, why) != NULL;
}

cuda_local *cuda_local_open(int ordinal, unsigned families, bool invariant, fault *why)
{
    (void)ordinal, (void)families, (void)invariant;
    cuda_device_count(why);
    return NULL;
}

bool cuda_local_run(cuda_local *local, const attn_batch *batch, attn_passes passes,
                    const cuda_caller *caller, attn_nan_report *report, fault *why)
{
    (void)batch, (void)passes, (void)caller, (void)report;
    return cuda_local_synchronize(local, why);
}

bool cuda_local_take_report(cuda_local *local, attn_nan_report *report)
{
    (void)local, (void)report;
    return false;
}

bool cuda_local_synchronize(cuda_local *local, fault *why)
{
    (void)local;
    return cuda_device_count(why) > 0;
}

// Nothing reaches the rest, since no cuda_local is ever opened.
// NOLINTBEGIN(readability-non-const-parameter,misc-unused-parameters)
#pragma GCC diagnostic ignored "-Wunused-parameter"

int64_t cuda_backend_layer_bytes(const attn_backend *backend, const attn_kv_shape *kv,
                                 int64_t page_size)
{
    return 0;
}

void *cuda_local_allocate(cuda_local *local, const cuda_caller *caller, int64_t bytes, fault *why)
{
    return NULL;
}

void cuda_local_release(cuda_local *local, const cuda_caller *caller, void *memory)
{
}

bool cuda_local_copy(cuda_local *local, const cuda_caller *caller, const attn_grid *to,
                     const attn_grid *from, int64_t size, fault *why)
{
    return false;
}

void *cuda_local_map(cuda_local *local, int descriptor, int64_t bytes, fault *why)
{
    return NULL;
}

void cuda_local_unmap(cuda_local *local, void *memory, int64_t bytes)
{
}

bool cuda_fence_begin(cuda_local *local, cuda_fence *fence, void *stream, fault *why)
{
    return false;
}

bool cuda_fence_end(cuda_local *local, cuda_fence *fence, void *stream, fault *why)
{
    return false;
}

bool cuda_fence_wait(cuda_local *local, cuda_fence *fence, fault *why)
{
    return true;
}

bool cuda_local_check_no_refusal(cuda_local *local, fault *why)
{
    return true;
}

bool cuda_gather_launch(int device, void *stream, cuda_gather *gather)
{
    return false;
}

struct cuda_resident *cuda_local_resident_create(void)
{
    return NULL;
}

void cuda_local_resident_destroy(cuda_local *local, struct cuda_resident *resident)
{
}

cuda_decode_tables *cuda_decode_tables_create(cuda_local *local, cuda_decode_shape shape,
                                              fault *why)
{
    return NULL;
}

void cuda_decode_tables_destroy(cuda_decode_tables *tables)
{
}

cuda_device_pages cuda_decode_tables_pages(const cuda_decode_tables *tables, int64_t layer,
                                           int64_t group)
{
    return (cuda_device_pages){0};
}

bool cuda_decode_tables_open(cuda_decode_tables *tables, const cuda_decode_row *rows, int64_t count,
                             void *stream, fault *why)
{
    return false;
}

bool cuda_decode_tables_close(cuda_decode_tables *tables, bool *has_run, fault *why)
{
    return false;
}
// NOLINTEND(readability-non-const-parameter,misc-unused-parameters)
