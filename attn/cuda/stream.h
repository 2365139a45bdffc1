// Stream contexts: CUDA streams, with the buffers and the signals that their work needs.
//
// One thread at a time uses a cuda_stream_group and its cuda_streams. Groups share no stream and no
// memory pool, so one never waits for another's work. (Streams that share a hardware queue do wait
// for each other, which is why the daemon raises CUDA_DEVICE_MAX_CONNECTIONS.)
#pragma once

#include "attn/cuda/gpu.h"
#include "attn/cuda/inline_upload.h"

// What one thread's streams share: a memory pool, a priority, and the signals to and from their
// kernels. Zero it to start.
typedef struct {
    const cuda_gpu *gpu;
    int priority; // of its streams
    CUmemoryPool pool;
    CUstream signal_stream;

    cuda_signals *signals;
    struct pinned_words *pinned;
    uint32_t *any_non_finite_on_device; // see cuda_params
    cuda_refusal *refusal_on_device;    // only in a worker: see cuda_plan_params
    const attn_cancel_token *cancel;    // of the current batch
    unsigned families;                  // launched for the current batch, to name in a hang
    unsigned slow_paths;                // bit i is set if the batch took attn_slow_path i
    bool cancelled;                     // the cancel signal has been sent
} cuda_stream_group;

// An `urgent` group has the highest stream priority: whenever a CTA ends, the GPU starts one of
// this group's first. A running CTA is never preempted.
bool cuda_stream_group_open(cuda_stream_group *group, const cuda_gpu *gpu, bool urgent, fault *why);
bool cuda_stream_group_close(cuda_stream_group *group, fault *why);

// Waits for the event. If group->cancel fires meanwhile, it signals the kernels and keeps waiting.
//
// It is also the hang watchdog, and fails after gpu->hang_ns without progress. With a gpu->status
// it pings the kernels (see CUDA_PING). Any answer is progress, even one to another group, whose
// kernels may be keeping ours from starting. Without a status, only time after a cancellation
// counts.
bool cuda_stream_group_wait(cuda_stream_group *group, CUevent event, fault *why);
bool cuda_stream_group_cancel(cuda_stream_group *group, fault *why);

// Once no kernel is running: reads first_non_finite, and resets the signals for the next batch.
bool cuda_stream_group_end_batch(cuda_stream_group *group, uint32_t *first_non_finite, fault *why);

#define CUDA_RING_SEGMENTS 4
#define CUDA_TIMED_INTERVALS 8

typedef struct {
    char *memory;
    int64_t bytes;
} cuda_buffer;

// The size that a buffer grows to. The spare eighth lets a sequence grow for a while without
// another allocation.
static inline int64_t cuda_buffer_size_for(int64_t bytes)
{
    return round_up(bytes + bytes / 8, MIB);
}

// Measures GPU time between events around groups of launches, which leaves out the host's planning.
// Work that overlaps on two streams is counted twice.
typedef struct {
    CUevent began[CUDA_TIMED_INTERVALS], ended[CUDA_TIMED_INTERVALS];
    int intervals; // once all are used, the last is extended
    bool on, running;
} cuda_kernel_timer;

// A stream context. All its work is stream-ordered, so its buffers can be reused, and even
// replaced, without waiting. They only grow, so a steady run of batches allocates nothing. Host
// memory travels through a ring of pinned segments: the CPU fills one while the previous one is in
// flight.
//
// Zero it to start.
typedef struct {
    cuda_stream_group *group;
    CUstream handle;
    cuda_buffer tensors;  // a staged batch: see staging.h
    cuda_buffer items;    // the work lists of the latest launch
    cuda_buffer partials; // split-KV partial results
    cuda_kernel_timer timer;
    CUevent done;
    char *ring; // pinned
    CUevent copied[CUDA_RING_SEGMENTS];
    int64_t next_segment;

    // A worker's stream is borrowed for one batch, and not opened. It has these two instead of the
    // timer, the events and the ring, so it cannot download or wait.
    const cuda_caller *caller;
    cuda_inline_upload *inline_upload;
} cuda_stream;

bool cuda_stream_open(cuda_stream *stream, cuda_stream_group *group, fault *why);
bool cuda_stream_close(cuda_stream *stream, fault *why);

// A stream-ordered allocation from the group's pool. It never takes memory that
// cuda_gpu_reserve_pages has reserved.
void *cuda_stream_allocate(cuda_stream *stream, int64_t bytes, fault *why);
// Likewise. If memory is short, the error says that `what` need it.
void *cuda_stream_allocate_for(cuda_stream *stream, int64_t bytes, const char *what, fault *why);

// A buffer that grows loses its contents. `what` is for the error.
bool cuda_stream_reserve(cuda_stream *stream, cuda_buffer *buffer, int64_t bytes, const char *what,
                         fault *why);
// Frees the three buffers in stream order, without waiting.
bool cuda_stream_release_buffers(cuda_stream *stream, fault *why);
// If they hold more than `limit` bytes, frees them and waits, so that the device gets the memory.
bool cuda_stream_trim(cuda_stream *stream, int64_t limit, fault *why);

// The copies' device sides are dense, and ascend within one buffer. Some may be empty. On return,
// an upload has read the host's memory and a download has written it.
bool cuda_stream_upload(cuda_stream *stream, const cuda_copy *copies, int64_t count, fault *why);
bool cuda_stream_download(cuda_stream *stream, const cuda_copy *copies, int64_t count, fault *why);

// Launches one CTA for each task. Both kinds of launch put the group's signals in `params`.
bool cuda_stream_launch(cuda_stream *stream, const cuda_kernel *kernel, cuda_params *params,
                        int64_t tasks, fault *why);

// For a kernel whose argument is no cuda_params.
bool cuda_stream_launch_with(cuda_stream *stream, const cuda_kernel *kernel, void *argument,
                             int64_t ctas, fault *why);

// Launches persistent CTAs, which each run up to params->tasks_per_cta tasks. `counters` has one
// zeroed word in device memory for every CUDA_TASKS_PER_COUNTER tasks.
#define CUDA_TASKS_PER_COUNTER (1 << 30)
bool cuda_stream_launch_persistent(cuda_stream *stream, const cuda_kernel *kernel,
                                   cuda_params *params, int64_t tasks, uint32_t *counters,
                                   fault *why);

// While timing is on, a launch opens an interval if none is open, and cuda_stream_pause_timing
// closes it.
void cuda_stream_start_timing(cuda_stream *stream);
bool cuda_stream_pause_timing(cuda_stream *stream, fault *why);
// Adds the intervals' time to *kernel_ns. Their work must be done.
bool cuda_stream_stop_timing(cuda_stream *stream, int64_t *kernel_ns, fault *why);

// Waits for all the stream's work. A failure is fatal, since kernels may then still be running.
bool cuda_stream_synchronize(cuda_stream *stream, fault *why);
