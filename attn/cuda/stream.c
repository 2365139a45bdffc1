#include "attn/cuda/stream.h"

#include <stddef.h>

// A wait first spins, for the latency of short work. Then it sleeps between polls, which adds at
// most a tenth.
#define SPIN_NS NS_PER_MS
#define SLEEP_NS 50000
// The interval between pings. Shorter work is never pinged.
#define PING_NS (250 * NS_PER_MS)
#define NOT_READ_YET UINT32_MAX

// The pinned source and destination of signal copies. A memset would not do: it may run as a
// kernel, and wait for a free multiprocessor.
typedef struct pinned_words {
    cuda_signals cleared;
    uint32_t cancel, ping;
    uint32_t any_non_finite, first_non_finite;
    volatile uint32_t command; // read back just before the latest ping
} pinned_words;

static bool clear_signals(cuda_stream_group *group, fault *why)
{
    group->pinned->any_non_finite = 0;
    group->cancelled = false;
    return CUDA(why, cuMemcpyHtoDAsync, cuda_address(group->signals), &group->pinned->cleared,
                sizeof *group->signals, group->signal_stream) &&
           CUDA(why, cuStreamSynchronize, group->signal_stream);
}

static bool create_signals(cuda_stream_group *group, fault *why)
{
    CUdeviceptr address;
    group->signals =
        cuda_gpu_allocate(group->pool, group->signal_stream, sizeof *group->signals, why);
    if (!group->signals ||
        !CUDA(why, cuMemHostAlloc, (void **)&group->pinned, sizeof *group->pinned,
              CU_MEMHOSTALLOC_DEVICEMAP) ||
        !CUDA(why, cuMemHostGetDevicePointer, &address, group->pinned, 0))
        return false;
    *group->pinned = (pinned_words){{CUDA_RUN, CUDA_ALL_FINITE}, CUDA_CANCEL, CUDA_PING};
    group->any_non_finite_on_device =
        cuda_pointer(address + offsetof(pinned_words, any_non_finite));
    return clear_signals(group, why);
}

bool cuda_stream_group_open(cuda_stream_group *group, const cuda_gpu *gpu, bool urgent, fault *why)
{
    int least;
    int greatest;
    if (!CUDA(why, cuCtxGetStreamPriorityRange, &least, &greatest))
        return false;
    *group = (cuda_stream_group){gpu, urgent ? greatest : least, .cancel = &attn_never_cancel};
    return cuda_gpu_create_pool(gpu, &group->pool, 0, why) &&
           CUDA(why, cuStreamCreateWithPriority, &group->signal_stream, CU_STREAM_NON_BLOCKING,
                greatest) &&
           create_signals(group, why);
}

bool cuda_stream_group_close(cuda_stream_group *group, fault *why)
{
    return (!group->signals ||
            CUDA(why, cuMemFreeAsync, cuda_address(group->signals), group->signal_stream)) &&
           cuda_gpu_destroy_stream(group->signal_stream, why) &&
           (!group->pinned || CUDA(why, cuMemFreeHost, group->pinned)) &&
           (!group->pool || CUDA(why, cuMemPoolDestroy, group->pool));
}

static bool send_command(const cuda_stream_group *group, const uint32_t *pinned, fault *why)
{
    return CUDA(why, cuMemcpyHtoDAsync, cuda_address(&group->signals->command), pinned,
                sizeof *pinned, group->signal_stream);
}

bool cuda_stream_group_cancel(cuda_stream_group *group, fault *why)
{
    group->cancelled = group->cancelled || send_command(group, &group->pinned->cancel, why);
    return group->cancelled;
}

// ---- Waiting ----

typedef struct {
    int pings;
    int64_t answered; // gpu->status->pings_answered, as last read
    // Counted in ping intervals and not by the clock, so that a pause of this thread or process is
    // not taken for a hang.
    int64_t stalled_ns;
} watchdog;

// Reads the command word back, and then pings. Neither copy is waited for.
static bool ping(const cuda_stream_group *group, fault *why)
{
    pinned_words *pinned = group->pinned;
    pinned->command = NOT_READ_YET;
    return CUDA(why, cuMemcpyDtoHAsync, (void *)&pinned->command,
                cuda_address(&group->signals->command), sizeof pinned->command,
                group->signal_stream) &&
           send_command(group, &pinned->ping, why);
}

// Checks whether a kernel answered the last ping, and sends the next. A ping that is still queued
// behind other work on the GPU says nothing about the kernels.
static bool check_ping(const cuda_stream_group *group, watchdog *watch, fault *why)
{
    uint32_t command = group->pinned->command;
    if (watch->pings > 0 && command == NOT_READ_YET)
        return true;
    if (watch->pings > 1 && command == CUDA_RUN) // the first read came before any ping
        atomic_fetch_add(&group->gpu->status->pings_answered, 1);
    else if (watch->pings > 1)
        watch->stalled_ns += PING_NS;
    watch->pings++;
    return ping(group, why);
}

static bool check_progress(const cuda_stream_group *group, watchdog *watch, fault *why)
{
    attn_gpu *status = group->gpu->status;
    if (group->cancelled)
        watch->stalled_ns += PING_NS;
    else if (status && !check_ping(group, watch, why))
        return false;
    if (status) {
        int64_t answered = atomic_load(&status->pings_answered);
        if (answered != watch->answered)
            watch->stalled_ns = 0;
        if (answered != watch->answered || watch->stalled_ns > atomic_load(&status->stalled_ns))
            atomic_store(&status->stalled_ns, watch->stalled_ns);
        watch->answered = answered;
    }
    return watch->stalled_ns < group->gpu->hang_ns ||
           FAIL(why, FAULT_UNAVAILABLE, "a kernel has hung: %s made no progress for %g s",
                group->families ? cuda_families_format(group->families).text : "it",
                (double)watch->stalled_ns / NS_PER_S);
}

static bool poll_event(cuda_stream_group *group, CUevent event, watchdog *watch, fault *why)
{
    int64_t began = clock_now_ns();
    for (int64_t next_ping = began + PING_NS;;) {
        CUresult result = cuda_driver.cuEventQuery(event);
        if (result != CUDA_ERROR_NOT_READY)
            return cuda_check(result, "the work on the GPU", why);
        if (!group->cancelled && attn_cancel_reason(group->cancel) &&
            !cuda_stream_group_cancel(group, why))
            return false;
        int64_t now = clock_now_ns();
        if (now >= next_ping) {
            next_ping = now + PING_NS;
            if (!check_progress(group, watch, why))
                return false;
        }
        if (now - began > SPIN_NS)
            nanosleep(&(struct timespec){.tv_nsec = SLEEP_NS}, NULL);
    }
}

bool cuda_stream_group_wait(cuda_stream_group *group, CUevent event, fault *why)
{
    attn_gpu *status = group->gpu->status;
    watchdog watch = {.answered = status ? atomic_load(&status->pings_answered) : 0};
    bool ok = poll_event(group, event, &watch, why);
    if (status && watch.stalled_ns) // another stalled group will set it again
        atomic_store(&status->stalled_ns, 0);
    return ok;
}

bool cuda_stream_group_end_batch(cuda_stream_group *group, uint32_t *first_non_finite, fault *why)
{
    *first_non_finite = CUDA_ALL_FINITE;
    if (!group->pinned->any_non_finite)
        return !group->cancelled || clear_signals(group, why);
    if (!CUDA(why, cuMemcpyDtoHAsync, &group->pinned->first_non_finite,
              cuda_address(&group->signals->first_non_finite), sizeof *first_non_finite,
              group->signal_stream) ||
        !CUDA(why, cuStreamSynchronize, group->signal_stream))
        return false;
    *first_non_finite = group->pinned->first_non_finite;
    return clear_signals(group, why);
}

// ---- Streams and their buffers ----

#define SEGMENT_BYTES (2 * MIB)
#define BUFFER_ALIGNMENT 256
#define MAX_GRID_CTAS INT32_MAX

bool cuda_stream_open(cuda_stream *stream, cuda_stream_group *group, fault *why)
{
    stream->group = group;
    bool ok =
        CUDA(why, cuStreamCreateWithPriority, &stream->handle, CU_STREAM_NON_BLOCKING,
             group->priority) &&
        CUDA(why, cuEventCreate, &stream->done, CU_EVENT_DISABLE_TIMING) &&
        CUDA(why, cuMemHostAlloc, (void **)&stream->ring, CUDA_RING_SEGMENTS * SEGMENT_BYTES, 0);
    for (int i = 0; i < CUDA_RING_SEGMENTS && ok; i++)
        ok = CUDA(why, cuEventCreate, &stream->copied[i], CU_EVENT_DISABLE_TIMING);
    for (int i = 0; i < CUDA_TIMED_INTERVALS && ok; i++)
        ok = CUDA(why, cuEventCreate, &stream->timer.began[i], CU_EVENT_DEFAULT) &&
             CUDA(why, cuEventCreate, &stream->timer.ended[i], CU_EVENT_DEFAULT);
    return ok;
}

static bool destroy_events(const CUevent *events, int count, fault *why)
{
    for (int i = 0; i < count; i++)
        if (events[i] && !CUDA(why, cuEventDestroy, events[i]))
            return false;
    return true;
}

bool cuda_stream_close(cuda_stream *stream, fault *why)
{
    if (!stream->handle)
        return true;
    return cuda_stream_trim(stream, 0, why) && CUDA(why, cuStreamDestroy, stream->handle) &&
           (!stream->ring || CUDA(why, cuMemFreeHost, stream->ring)) &&
           destroy_events(&stream->done, 1, why) &&
           destroy_events(stream->copied, CUDA_RING_SEGMENTS, why) &&
           destroy_events(stream->timer.began, CUDA_TIMED_INTERVALS, why) &&
           destroy_events(stream->timer.ended, CUDA_TIMED_INTERVALS, why);
}

static bool release(cuda_stream *stream, cuda_buffer *buffer, fault *why)
{
    char *memory = buffer->memory;
    *buffer = (cuda_buffer){0};
    if (memory && stream->caller && stream->caller->release) {
        stream->caller->release(memory, stream->group->gpu->ordinal, stream->handle);
        return true;
    }
    return !memory || CUDA(why, cuMemFreeAsync, cuda_address(memory), stream->handle);
}

// Without this check, a driver short of memory would take it from the pool reserved for KV pages.
static bool check_free(cuda_stream *stream, int64_t bytes, fault *why)
{
    size_t free;
    if (!CUDA(why, cuMemGetInfo, &free, &(size_t){0}))
        return false;
    // Freed buffers return to the device only at a cuStreamSynchronize. That would not notice a
    // failed NCCL exchange, so the watchdog's wait comes first.
    return (size_t)bytes <= free ||
           (cuda_stream_synchronize(stream, why) &&
            CUDA(why, cuStreamSynchronize, stream->handle) &&
            CUDA(why, cuMemGetInfo, &free, &(size_t){0}) &&
            ((size_t)bytes <= free || FAIL(why, FAULT_RESOURCE_EXHAUSTED, "too little is free")));
}

static void *allocate_from_caller(const cuda_stream *stream, int64_t bytes, fault *why)
{
    int device = stream->group->gpu->ordinal;
    void *memory = stream->caller->allocate((size_t)bytes, device, stream->handle);
    if (!memory) {
        fault_set(why, FAULT_RESOURCE_EXHAUSTED, "the caller's allocator has failed");
    } else if (cuda_address(memory) % BUFFER_ALIGNMENT) {
        fault_set(why, FAULT_INVALID_ARGUMENT,
                  "allocate returned %p; it must be aligned to %d bytes", memory, BUFFER_ALIGNMENT);
        stream->caller->release(memory, device, stream->handle);
        return NULL;
    }
    return memory;
}

void *cuda_stream_allocate(cuda_stream *stream, int64_t bytes, fault *why)
{
    const cuda_stream_group *group = stream->group;
    if (stream->caller && stream->caller->allocate)
        return allocate_from_caller(stream, bytes, why);
    if (group->gpu->has_reserved_pages && !check_free(stream, bytes, why))
        return NULL;
    return cuda_gpu_allocate(group->pool, stream->handle, bytes, why);
}

void *cuda_stream_allocate_for(cuda_stream *stream, int64_t bytes, const char *what, fault *why)
{
    void *memory = cuda_stream_allocate(stream, bytes, why);
    if (!memory && why->code == FAULT_RESOURCE_EXHAUSTED)
        fault_set(why, FAULT_RESOURCE_EXHAUSTED, "cuda:%d is out of memory: %s need %ld MiB",
                  stream->group->gpu->ordinal, what, ceil_div(bytes, MIB));
    return memory;
}

bool cuda_stream_reserve(cuda_stream *stream, cuda_buffer *buffer, int64_t bytes, const char *what,
                         fault *why)
{
    if (bytes <= buffer->bytes)
        return true;
    int64_t size = stream->caller ? round_up(bytes, BUFFER_ALIGNMENT) : cuda_buffer_size_for(bytes);
    if (!release(stream, buffer, why))
        return false;
    char *memory = cuda_stream_allocate_for(stream, size, what, why);
    if (memory)
        *buffer = (cuda_buffer){memory, size};
    return memory != NULL;
}

bool cuda_stream_release_buffers(cuda_stream *stream, fault *why)
{
    return release(stream, &stream->tensors, why) && release(stream, &stream->items, why) &&
           release(stream, &stream->partials, why);
}

bool cuda_stream_trim(cuda_stream *stream, int64_t limit, fault *why)
{
    return stream->tensors.bytes + stream->items.bytes + stream->partials.bytes <= limit ||
           (cuda_stream_release_buffers(stream, why) &&
            CUDA(why, cuStreamSynchronize, stream->handle));
}

// ---- Transfers ----

// A transfer, cut into ring segments.
typedef struct {
    cuda_transfer all;
    int64_t segments;
    int64_t first_segment; // of the ring
} transfer;

static transfer begin_transfer(cuda_stream *stream, cuda_transfer all)
{
    transfer t = {all, ceil_div(all.bytes, SEGMENT_BYTES), stream->next_segment};
    stream->next_segment += t.segments;
    return t;
}

typedef struct {
    attn_span bytes; // of the transfer
    char *pinned;
    CUevent copied;
} segment;

static segment segment_at(const cuda_stream *stream, const transfer *t, int64_t number)
{
    int64_t in_ring = (t->first_segment + number) % CUDA_RING_SEGMENTS;
    return (segment){{number * SEGMENT_BYTES, min64((number + 1) * SEGMENT_BYTES, t->all.bytes)},
                     stream->ring + in_ring * SEGMENT_BYTES,
                     stream->copied[in_ring]};
}

// Waits until the device is done with the segment. Then fills it from the host's tensors, or
// empties it into them.
static bool pack_or_unpack(cuda_stream *stream, transfer *t, segment seg, fault *why)
{
    // Checking for cancellation may block. A short upload skips the check, so that no pause comes
    // between the kernels of one batch.
    if (!cuda_stream_group_wait(stream->group, seg.copied, why) ||
        ((t->segments > 1 || !t->all.upload) && !attn_cancel_check(stream->group->cancel, why)))
        return false;
    cuda_transfer_pack_or_unpack(&t->all, seg.bytes, seg.pinned);
    return true;
}

static bool enqueue_memcpy(cuda_stream *stream, const transfer *t, segment seg, fault *why)
{
    CUdeviceptr device = cuda_address(t->all.device + seg.bytes.begin);
    size_t bytes = (size_t)attn_span_length(seg.bytes);
    return (t->all.upload
                ? CUDA(why, cuMemcpyHtoDAsync, device, seg.pinned, bytes, stream->handle)
                : CUDA(why, cuMemcpyDtoHAsync, seg.pinned, device, bytes, stream->handle)) &&
           CUDA(why, cuEventRecord, seg.copied, stream->handle);
}

bool cuda_stream_upload(cuda_stream *stream, const cuda_copy *copies, int64_t count, fault *why)
{
    cuda_transfer all = cuda_transfer_of(copies, count, true);
    if (stream->inline_upload)
        return cuda_inline_upload_add(stream->inline_upload, &all, why);
    transfer t = begin_transfer(stream, all);
    for (int64_t number = 0; number < t.segments; number++) {
        segment seg = segment_at(stream, &t, number);
        if (!pack_or_unpack(stream, &t, seg, why) || !enqueue_memcpy(stream, &t, seg, why))
            return false;
    }
    return true;
}

bool cuda_stream_download(cuda_stream *stream, const cuda_copy *copies, int64_t count, fault *why)
{
    transfer t = begin_transfer(stream, cuda_transfer_of(copies, count, false));
    for (int64_t number = 0, sent = 0; number < t.segments; number++) {
        for (; sent < min64(number + CUDA_RING_SEGMENTS, t.segments); sent++)
            if (!enqueue_memcpy(stream, &t, segment_at(stream, &t, sent), why))
                return false;
        if (!pack_or_unpack(stream, &t, segment_at(stream, &t, number), why))
            return false;
    }
    return true;
}

// ---- Timing ----

void cuda_stream_start_timing(cuda_stream *stream)
{
    stream->timer.on = true;
    stream->timer.running = false;
    stream->timer.intervals = 0;
}

static bool resume_timing(cuda_stream *stream, fault *why)
{
    cuda_kernel_timer *timer = &stream->timer;
    if (!timer->on || timer->running)
        return true;
    timer->running = true;
    return timer->intervals == CUDA_TIMED_INTERVALS ||
           CUDA(why, cuEventRecord, timer->began[timer->intervals++], stream->handle);
}

bool cuda_stream_pause_timing(cuda_stream *stream, fault *why)
{
    cuda_kernel_timer *timer = &stream->timer;
    if (!timer->running)
        return true;
    timer->running = false;
    return CUDA(why, cuEventRecord, timer->ended[timer->intervals - 1], stream->handle);
}

bool cuda_stream_stop_timing(cuda_stream *stream, int64_t *kernel_ns, fault *why)
{
    cuda_kernel_timer *timer = &stream->timer;
    timer->on = false;
    for (int i = 0; i < timer->intervals; i++) {
        float milliseconds;
        if (!CUDA(why, cuEventElapsedTime, &milliseconds, timer->began[i], timer->ended[i]))
            return false;
        *kernel_ns += (int64_t)((double)milliseconds * NS_PER_MS);
    }
    return true;
}

// ---- Kernels ----

bool cuda_stream_launch_with(cuda_stream *stream, const cuda_kernel *kernel, void *argument,
                             int64_t ctas, fault *why)
{
    return (!stream->inline_upload || cuda_inline_upload_flush(stream->inline_upload, why)) &&
           resume_timing(stream, why) &&
           cuda_kernel_launch(kernel, ctas, stream->handle, argument, why);
}

static bool launch(cuda_stream *stream, const cuda_kernel *kernel, cuda_params *params,
                   int64_t ctas, fault *why)
{
    params->signals = stream->group->signals;
    params->any_non_finite = stream->group->any_non_finite_on_device;
    return cuda_stream_launch_with(stream, kernel, params, ctas, why);
}

bool cuda_stream_launch(cuda_stream *stream, const cuda_kernel *kernel, cuda_params *params,
                        int64_t tasks, fault *why)
{
    for (params->first_task = 0; params->first_task < tasks; params->first_task += MAX_GRID_CTAS)
        if (!launch(stream, kernel, params, min64(tasks - params->first_task, MAX_GRID_CTAS), why))
            return false;
    return true;
}

// A CTA exits after its share of tasks, so the grid has enough spare CTAs that no multiprocessor
// idles early.
bool cuda_stream_launch_persistent(cuda_stream *stream, const cuda_kernel *kernel,
                                   cuda_params *params, int64_t tasks, uint32_t *counters,
                                   fault *why)
{
    for (params->first_task = 0; params->first_task < tasks;
         params->first_task += CUDA_TASKS_PER_COUNTER) {
        params->task_count = (uint32_t)min64(tasks - params->first_task, CUDA_TASKS_PER_COUNTER);
        params->task_counter = counters++;
        int64_t ctas =
            stream->group->gpu->multiprocessors + params->task_count / params->tasks_per_cta;
        if (!launch(stream, kernel, params, min64(ctas, params->task_count), why))
            return false;
    }
    return true;
}

bool cuda_stream_synchronize(cuda_stream *stream, fault *why)
{
    return (CUDA(why, cuEventRecord, stream->done, stream->handle) &&
            cuda_stream_group_wait(stream->group, stream->done, why)) ||
           fault_make_fatal(why);
}
