// Runs one batch at a time on a GPU, from upload to NaN report. One thread owns a pipeline.
//
// A batch runs in chunks of whole sequences, double-buffered on two streams:
//
//   stream 0   upload 0 | kernels 0 | download 0 | upload 2 | kernels 2 ...
//   stream 1            | upload 1  | kernels 1  | download 1 ...
//
// So the copies of host tensors overlap the kernels, and take bounded device memory. A batch whose
// tensors are all on the device is a single chunk, and so is one long sequence.
#pragma once

#include "attn/cuda/launch.h"

#define CUDA_CHUNK_STREAMS 2

typedef struct {
    cuda_stream stream;
    cuda_staging staging;
    cuda_resident resident;
} cuda_chunk;

// Zero it to start.
typedef struct {
    cuda_launcher launcher;
    cuda_stream_group stream_group;
    cuda_chunk chunks[CUDA_CHUNK_STREAMS];
    // Of the last batch.
    int64_t kernel_ns;
    uint32_t first_non_finite; // see cuda_signals
} cuda_pipeline;

bool cuda_pipeline_open(cuda_pipeline *pipeline, const cuda_gpu *gpu,
                        const cuda_kernel_table *table, bool invariant, bool urgent, fault *why);
bool cuda_pipeline_close(cuda_pipeline *pipeline, fault *why);
// Frees its host memory, whether or not it could be closed.
void cuda_pipeline_free(cuda_pipeline *pipeline);
// Frees the buffers that it keeps between batches, on the device and on the host.
bool cuda_pipeline_trim(cuda_pipeline *pipeline, fault *why);

// When this returns, none of the batch's kernels is running, unless the device has failed. Without
// a `report`, there is no NaN search.
bool cuda_pipeline_run(cuda_pipeline *pipeline, const attn_batch *batch, cuda_operation operation,
                       const attn_cancel_token *cancel, attn_nan_report *report, fault *why);
