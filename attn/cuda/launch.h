// Plans a batch and launches its kernels: chooses them, lists their work items, uploads the
// lists, and enqueues the grids. Nothing here waits for a kernel. One thread owns a launcher.
#pragma once

#include "attn/cuda/stream.h"
#include "attn/cuda/tma.h"
#include "attn/plan.h"

// Zero it once and set the first two fields, then reuse it: it keeps its memory.
typedef struct {
    const cuda_kernel_table *table;
    bool invariant;       // prefill must match decode bit for bit
    const uint64_t *seed; // optional: see cuda_params
    cuda_params launched; // of the latest forward or backward pass, for the NaN search
    attn_plan plan;
    bool *skipped; // [sequences]: whether another family computes it
    int64_t skipped_capacity;

    cuda_work *items;
    int64_t count, capacity;
    cuda_cascade_row *cascade_rows;
    int64_t cascade_count, cascade_capacity;
    cuda_tma_descriptors *tma;
    int64_t tma_count, tma_capacity;
    int32_t *tma_indices; // [sequences]
    int64_t tma_index_capacity;

    cuda_copy_list pieces, new_key_copies;
    cuda_new_keys *new_keys;
    int64_t new_key_count, new_key_capacity;
    cuda_sum *sums;
    int64_t sum_capacity;
} cuda_launcher;

// Frees its memory. The launcher can still be used.
void cuda_launcher_free(cuda_launcher *launcher);

// Stages a batch in stream->tensors, plans it, and enqueues its upload and its kernels. The caller
// downloads any staging->outputs. In reports, the first sequence has the number `first_sequence`.
bool cuda_enqueue(cuda_launcher *launcher, cuda_stream *stream, cuda_staging *staging,
                  const attn_batch *batch, cuda_operation operation, int64_t first_sequence,
                  fault *why);

bool cuda_launch_copies(cuda_launcher *launcher, cuda_stream *stream, const cuda_copy_list *copies,
                        fault *why);
bool cuda_launch_sums(cuda_launcher *launcher, cuda_stream *stream, const cuda_sum *sums,
                      int64_t count, fault *why);
