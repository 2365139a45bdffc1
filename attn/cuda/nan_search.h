// Finds the cause of a result that is not finite, in a batch that is waited for. The kernels note
// the first sequence that has one; this downloads that sequence alone, and searches it on the host.
// Unlike the search in late_report.h, it has no limit, and can be cancelled.
#pragma once

#include "attn/cuda/launch.h"

// `first_non_finite` comes from cuda_signals. It overwrites `staging` and stream->tensors. If there
// is too little memory for the search, the report says so.
bool cuda_nan_search(cuda_launcher *launcher, cuda_stream *stream, cuda_staging *staging,
                     const attn_batch *batch, cuda_operation operation, uint32_t first_non_finite,
                     attn_nan_report *report, fault *why);

// The steps of cuda_nan_search, for the sharded back end, which downloads tensors in another way.

// Like allocate, but it never takes over half of the host's free memory: a GPU may have more memory
// than its host.
char *cuda_nan_search_allocate(int64_t bytes, fault *why);
// The part of the batch to search.
attn_batch cuda_nan_search_suspects(const attn_batch *batch, uint32_t first_non_finite);
// `staging` comes from cuda_stage_for_host. If `in_records`, k points to records: see
// attn_record_bytes.
bool cuda_nan_search_on_host(const cuda_staging *staging, cuda_operation operation, bool in_records,
                             const attn_cancel_token *cancel, attn_nan_report *report, fault *why);
// Handles a failed download or search. A lack of memory only goes into the report; any other cause
// fails.
bool cuda_nan_search_failed(const attn_batch *suspects, cuda_operation operation,
                            attn_nan_report *report, const fault *cause, fault *why);
