#include "attn/cuda/chunk_pipeline.h"

#include "attn/cuda/nan_search.h"

// A chunk ends with the sequence that brings its host tensors to this size.
#define CHUNK_BYTES (16 * MIB)
// A stream keeps at most this much between batches, since clients need the device's memory too.
#define IDLE_STREAM_BYTES (512 * MIB)
// The same limit for a plan's items, in host memory.
#define IDLE_ITEMS 65536

bool cuda_pipeline_open(cuda_pipeline *pipeline, const cuda_gpu *gpu,
                        const cuda_kernel_table *table, bool invariant, bool urgent, fault *why)
{
    pipeline->launcher = (cuda_launcher){table, invariant};
    bool ok = cuda_stream_group_open(&pipeline->stream_group, gpu, urgent, why);
    for (int i = 0; i < CUDA_CHUNK_STREAMS && ok; i++)
        ok = cuda_stream_open(&pipeline->chunks[i].stream, &pipeline->stream_group, why);
    return ok;
}

// Unlike the stream's own buffers, the resident lists are small, and go only with everything else.
static bool trim_chunk(cuda_chunk *chunk, fault *why)
{
    CUstream stream = chunk->stream.handle;
    bool is_resident = chunk->resident.page_ids.device || chunk->resident.items.device;
    return cuda_stream_trim(&chunk->stream, 0, why) &&
           (!is_resident || (cuda_resident_release(&chunk->resident, stream, why) &&
                             CUDA(why, cuStreamSynchronize, stream)));
}

bool cuda_pipeline_close(cuda_pipeline *pipeline, fault *why)
{
    bool ok = true;
    for (int i = 0; i < CUDA_CHUNK_STREAMS && ok; i++)
        ok = trim_chunk(&pipeline->chunks[i], why) &&
             cuda_stream_close(&pipeline->chunks[i].stream, why);
    return ok && cuda_stream_group_close(&pipeline->stream_group, why);
}

void cuda_pipeline_free(cuda_pipeline *pipeline)
{
    for (int i = 0; i < CUDA_CHUNK_STREAMS; i++) {
        cuda_staging_free(&pipeline->chunks[i].staging);
        cuda_resident_free(&pipeline->chunks[i].resident);
    }
    cuda_launcher_free(&pipeline->launcher);
}

bool cuda_pipeline_trim(cuda_pipeline *pipeline, fault *why)
{
    bool ok = true;
    for (int i = 0; i < CUDA_CHUNK_STREAMS && ok; i++)
        ok = trim_chunk(&pipeline->chunks[i], why);
    cuda_pipeline_free(pipeline);
    return ok;
}

// The gradients of the bias and the sinks sum over all sequences, so such a batch is one chunk.
static int64_t end_of_chunk(const attn_batch *batch, cuda_operation operation, int64_t first)
{
    if (batch->d_bias.data || batch->d_sinks.data)
        return batch->count;
    int64_t end = first;
    for (int64_t room = CHUNK_BYTES; end < batch->count && room > 0; end++)
        room -= cuda_staged_bytes(batch, operation, end);
    return end;
}

static bool enqueue_chunk(cuda_pipeline *pipeline, cuda_chunk *chunk, const attn_batch *batch,
                          cuda_operation operation, attn_span sequences, fault *why)
{
    attn_batch part = *batch;
    part.sequences += sequences.begin;
    part.count = attn_span_length(sequences);
    cuda_stream *stream = &chunk->stream;
    cuda_stream_start_timing(stream);
    chunk->staging.resident = &chunk->resident;
    return attn_cancel_check(pipeline->stream_group.cancel, why) &&
           cuda_enqueue(&pipeline->launcher, stream, &chunk->staging, &part, operation,
                        sequences.begin, why) &&
           CUDA(why, cuEventRecord, stream->done, stream->handle);
}

static bool finish_chunk(cuda_pipeline *pipeline, cuda_chunk *chunk, fault *why)
{
    cuda_stream *stream = &chunk->stream;
    return cuda_stream_download(stream, chunk->staging.outputs.at, chunk->staging.outputs.count,
                                why) &&
           cuda_stream_group_wait(&pipeline->stream_group, stream->done, why) &&
           cuda_stream_stop_timing(stream, &pipeline->kernel_ns, why) &&
           (!pipeline->stream_group.cancelled ||
            attn_cancel_check(pipeline->stream_group.cancel, why));
}

// Each chunk is enqueued before the previous one is finished.
static bool run_chunks(cuda_pipeline *pipeline, const attn_batch *batch, cuda_operation operation,
                       fault *why)
{
    attn_span next = {0};
    int turn = 0;
    do {
        next = (attn_span){next.end, end_of_chunk(batch, operation, next.end)};
        if (!enqueue_chunk(pipeline, &pipeline->chunks[turn], batch, operation, next, why) ||
            (next.begin > 0 && !finish_chunk(pipeline, &pipeline->chunks[!turn], why)))
            return false;
        turn = !turn;
    } while (next.end < batch->count);
    return finish_chunk(pipeline, &pipeline->chunks[!turn], why);
}

// After a failure. The caller may free the batch's memory at once, so no kernel may be left
// running. The resident lists go, since the device may lack their last changes.
static bool abandon_chunks(cuda_pipeline *pipeline, fault *why)
{
    uint32_t first_non_finite;
    bool ok = cuda_stream_group_cancel(&pipeline->stream_group, why);
    for (int i = 0; i < CUDA_CHUNK_STREAMS && ok; i++)
        ok = cuda_stream_synchronize(&pipeline->chunks[i].stream, why) &&
             trim_chunk(&pipeline->chunks[i], why);
    return ok && cuda_stream_group_end_batch(&pipeline->stream_group, &first_non_finite, why);
}

bool cuda_pipeline_run(cuda_pipeline *pipeline, const attn_batch *batch, cuda_operation operation,
                       const attn_cancel_token *cancel, attn_nan_report *report, fault *why)
{
    pipeline->kernel_ns = 0;
    pipeline->stream_group.cancel = cancel;
    pipeline->stream_group.families = pipeline->stream_group.slow_paths = 0;
    if (report)
        report->tensor = NULL;

    cuda_chunk *first = pipeline->chunks;
    bool ok =
        run_chunks(pipeline, batch, operation, why) &&
        cuda_stream_group_end_batch(&pipeline->stream_group, &pipeline->first_non_finite, why);
    if (ok && report && pipeline->first_non_finite != CUDA_ALL_FINITE)
        ok = cuda_nan_search(&pipeline->launcher, &first->stream, &first->staging, batch,
                             cuda_last_operation(operation), pipeline->first_non_finite, report,
                             why) &&
             cuda_stream_synchronize(&first->stream, why);
    // A cancellation during the search has set the cancel signal again.
    ok = ok && (!pipeline->stream_group.cancelled || attn_cancel_check(cancel, why));
    for (int i = 0; i < CUDA_CHUNK_STREAMS && ok; i++)
        ok = cuda_stream_trim(&pipeline->chunks[i].stream, IDLE_STREAM_BYTES, why);

    if (pipeline->launcher.plan.capacity > IDLE_ITEMS)
        cuda_launcher_free(&pipeline->launcher);

    fault cause;
    if (!ok && !fault_is_fatal(why) && !abandon_chunks(pipeline, &cause)) {
        *why = cause;
        fault_make_fatal(why);
    }
    return ok;
}
