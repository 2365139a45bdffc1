#include "attn/cuda/local.h"

#include <stdlib.h>

#include "attn/cuda/backend.h"
#include "attn/cuda/device_plan.h"
#include "attn/cuda/late_report.h"
#include "attn/cuda/local_context.h"
#include "base/device_memory.h"

// The watchdog is as good as off: the worker's other kernels may hold the GPU for any time.
#define HANG_SECONDS 1e8

// In device memory.
typedef struct {
    cuda_signals signals;    // of the batches that want no report; nothing cancels them
    uint32_t any_non_finite; // kernels write it, and nothing reads it
    uint32_t locks[2];       // of the mailboxes
} device_words;

typedef struct {
    device_words initial;
    cuda_nan_mailbox mailboxes[2];                      // [is backward]
    _Alignas(cuda_refusal) _Atomic uint64_t refusal[2]; // a cuda_refusal
} mapped_words;

struct cuda_local {
    attn_backend *backend;
    const cuda_pipeline *pipeline; // the back end's
    pthread_mutex_t lock;          // for running a batch on the back end
    device_words *device;
    mapped_words *words, *words_on_device;
};

const cuda_gpu *cuda_local_gpu(const cuda_local *local)
{
    return local->pipeline->stream_group.gpu;
}

const cuda_kernel_table *cuda_local_kernels(const cuda_local *local)
{
    return local->pipeline->launcher.table;
}

// While a stream is being captured, CUDA by default refuses to allocate or wait in any thread, in
// case the graph depends on that. What a graph needs of ours is either captured or never freed.
static bool relax_capture_mode(CUstreamCaptureMode *previous, fault *why)
{
    *previous = CU_STREAM_CAPTURE_MODE_RELAXED;
    return CUDA(why, cuThreadExchangeStreamCaptureMode, previous);
}

static void restore_capture_mode(CUstreamCaptureMode mode)
{
    cuda_driver.cuThreadExchangeStreamCaptureMode(&mode);
}

// Pops the context. `ok` is the outcome so far, whose failure takes precedence in `why`.
static bool leave(bool ok, fault *why)
{
    fault later;
    return cuda_gpu_leave(ok ? why : &later) && ok;
}

bool cuda_local_enter(const cuda_local *local, CUstreamCaptureMode *mode, fault *why)
{
    if (!relax_capture_mode(mode, why))
        return false;
    bool ok = cuda_gpu_enter(cuda_local_gpu(local), why);
    if (!ok)
        restore_capture_mode(*mode);
    return ok;
}

bool cuda_local_leave(CUstreamCaptureMode mode, bool ok, fault *why)
{
    ok = leave(ok, why);
    restore_capture_mode(mode);
    return ok;
}

// ---- Opening ----

static bool create_signals(cuda_local *local, fault *why)
{
    const cuda_gpu *gpu = cuda_local_gpu(local);
    CUdeviceptr address;
    if (!(local->device = cuda_gpu_allocate_pages(gpu, sizeof *local->device, why)) ||
        !CUDA(why, cuMemHostAlloc, (void **)&local->words, sizeof *local->words,
              CU_MEMHOSTALLOC_DEVICEMAP) ||
        !CUDA(why, cuMemHostGetDevicePointer, &address, local->words, 0))
        return false;
    local->words_on_device = cuda_pointer(address);
    *local->words = (mapped_words){.initial.signals = {CUDA_RUN, CUDA_ALL_FINITE}};
    return CUDA(why, cuMemcpyHtoDAsync, cuda_address(local->device), &local->words->initial,
                sizeof *local->device, gpu->page_stream) &&
           CUDA(why, cuStreamSynchronize, gpu->page_stream);
}

static bool open_backend(cuda_local *local, const cuda_options *options, fault *why)
{
    if (!(local->backend = cuda_backend_create(options, why)))
        return false;
    local->pipeline = cuda_backend_pipeline(local->backend);
    if (cuda_gpu_enter(cuda_local_gpu(local), why) && leave(create_signals(local, why), why))
        return true;
    local->backend->destroy(local->backend);
    return false;
}

cuda_local *cuda_local_open(int ordinal, unsigned families, bool invariant, fault *why)
{
    cuda_local *local = allocate(1, sizeof *local, "a back end", why);
    CUstreamCaptureMode mode;
    bool ok = local && cuda_driver_load(why) && relax_capture_mode(&mode, why);
    if (ok) {
        local->lock = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
        ok = open_backend(local, &(cuda_options){ordinal, families, invariant, HANG_SECONDS}, why);
        restore_capture_mode(mode);
    }
    if (!ok)
        free(local);
    return ok ? local : NULL;
}

// ---- Without waiting ----

static bool has_mail(const cuda_local *local, bool backward)
{
    return __atomic_load_n(&local->words->mailboxes[backward].state, __ATOMIC_RELAXED) ==
           CUDA_MAILBOX_FULL;
}

static bool take_mail(cuda_local *local, bool backward, attn_nan_report *report)
{
    cuda_nan_mailbox *box = &local->words->mailboxes[backward];
    if (!__atomic_compare_exchange_n(&box->state, &(uint32_t){CUDA_MAILBOX_FULL},
                                     CUDA_MAILBOX_BEING_READ, false, __ATOMIC_ACQUIRE,
                                     __ATOMIC_RELAXED))
        return false;
    char prefix[100];
    snprintf(prefix, sizeof prefix, "in an earlier call on %.60s, ", local->backend->device);
    attn_describe_nan(&box->findings, prefix, report);
    report->late = true;
    __atomic_store_n(&box->state, CUDA_MAILBOX_EMPTY, __ATOMIC_RELEASE);
    return true;
}

// Forward comes first, since its NaN is the usual cause of backward's.
bool cuda_local_take_report(cuda_local *local, attn_nan_report *report)
{
    return take_mail(local, false, report) || take_mail(local, true, report);
}

bool cuda_local_check_no_refusal(cuda_local *local, fault *why)
{
    _Atomic uint64_t *words = local->words->refusal;
    uint64_t found[2] = {0, words[1]};
    do // another refusal may replace this one meanwhile
        found[0] = words[0];
    while (found[1] && !atomic_compare_exchange_weak(&words[1], &found[1], 0));
    cuda_refusal refusal;
    memcpy(&refusal, found, sizeof refusal);
    return !found[1] || cuda_explain_refusal(refusal, local->backend->device, why);
}

static bool enqueue_search(const cuda_local *local, cuda_stream *stream,
                           const cuda_params *launched, bool backward, fault *why)
{
    cuda_nan_search_params params = {launched->batch,
                                     launched->sequences,
                                     (int64_t)launched->page_size.value,
                                     backward,
                                     stream->group->signals,
                                     &local->device->locks[backward],
                                     &local->words_on_device->mailboxes[backward]};
    return cuda_stream_launch_with(stream, &cuda_local_kernels(local)->nan_search, &params, 1, why);
}

// Threads share nothing here that changes, so a call takes no lock.
static bool enqueue(const cuda_local *local, const attn_batch *batch, cuda_operation operation,
                    const cuda_caller *caller, fault *why)
{
    const cuda_gpu *gpu = cuda_local_gpu(local);
    const cuda_launcher *original = &local->pipeline->launcher;
    cuda_launcher launcher = {original->table, original->invariant, .seed = caller->seed};
    cuda_stream_group group = {
        .gpu = gpu,
        .pool = gpu->page_pool, // which is free in a worker, and keeps some memory for reuse
        .signals = &local->device->signals,
        .any_non_finite_on_device = &local->device->any_non_finite,
        .refusal_on_device = (cuda_refusal *)local->words_on_device->refusal,
        .cancel = caller->cancel};
    cuda_inline_upload upload;
    cuda_inline_upload_init(&upload, launcher.table, caller->stream);
    cuda_stream stream = {&group, caller->stream, .caller = caller, .inline_upload = &upload};
    bool searches = caller->wants_report && operation != CUDA_APPEND;
    cuda_staging staging = {.device_pages = caller->pages,
                            .resident = caller->resident,
                            .signals = searches ? &group.signals : NULL};

    bool ok = cuda_enqueue(&launcher, &stream, &staging, batch, operation, 0, why) &&
              (!searches ||
               enqueue_search(local, &stream, &launcher.launched, operation == CUDA_BACKWARD, why));
    if (!ok && caller->resident)
        cuda_resident_forget(caller->resident);
    fault later;
    ok = cuda_stream_release_buffers(&stream, ok ? why : &later) && ok;
    cuda_staging_free(&staging);
    cuda_launcher_free(&launcher);
    return ok;
}

// ---- With waiting ----

static bool has_host_tensors(const attn_batch *batch, cuda_operation operation)
{
    for (int64_t i = 0; i < batch->count; i++)
        if (cuda_staged_bytes(batch, operation, i) > 0)
            return true;
    return (batch->d_sinks.data && !(batch->on_device & CUDA_ROLE(D_SINKS))) ||
           (batch->d_bias.data && !(batch->on_device & CUDA_ROLE(D_BIAS)) &&
            batch->d_bias.shape[0] && batch->d_bias.shape[2] && batch->d_bias.shape[3]);
}

static bool check_not_capturing(CUstream stream, const char *what, fault *why)
{
    CUstreamCaptureStatus capture;
    return CUDA(why, cuStreamIsCapturing, stream, &capture) &&
           (capture == CU_STREAM_CAPTURE_STATUS_NONE ||
            FAIL(why, FAULT_UNSUPPORTED, "a CUDA graph cannot capture %s", what));
}

static bool wait_for_stream(const cuda_caller *caller, uint64_t *seed, fault *why)
{
    return check_not_capturing(caller->stream,
                               caller->wait ? "a call that waits for its NaN report"
                                            : "a call that has tensors on the host",
                               why) &&
           (!caller->seed || CUDA(why, cuMemcpyDtoHAsync, seed, cuda_address(caller->seed),
                                  sizeof *seed, caller->stream)) &&
           CUDA(why, cuStreamSynchronize, caller->stream);
}

static bool run_and_wait(cuda_local *local, attn_batch batch, attn_passes passes,
                         const cuda_caller *caller, attn_nan_report *report, fault *why)
{
    if (!wait_for_stream(caller, &batch.options.seed, why))
        return false;
    if (pthread_mutex_lock(&local->lock) != 0) // the cancel token's poll has run a signal handler
        return FAIL(why, FAULT_UNSUPPORTED, "this thread is already waiting in a call on %s",
                    local->backend->device);
    bool ok = attn_run(local->backend, &batch, passes, caller->cancel, &(bool){0}, report, why);
    local->backend->trim(local->backend, false); // the caller's allocator cannot see that memory
    pthread_mutex_unlock(&local->lock);
    return ok;
}

// ---- Either ----

static bool run(cuda_local *local, const attn_batch *batch, attn_passes passes,
                const cuda_caller *caller, attn_nan_report *report, fault *why)
{
    cuda_operation operation = passes.backward   ? CUDA_BACKWARD
                               : !passes.forward ? CUDA_APPEND
                               : passes.append   ? CUDA_APPEND_AND_FORWARD
                                                 : CUDA_FORWARD;
    report->tensor = NULL;
    bool waits = caller->wait || has_host_tensors(batch, operation);
    if (caller->pages && !cuda_device_plan_supports(batch, caller->pages, waits, why))
        return false;
    // A late report says "an earlier call", so it must not be about this one.
    bool may_be_late = waits || has_mail(local, false) || has_mail(local, true);
    bool ok = waits ? run_and_wait(local, *batch, passes, caller, report, why)
                    : enqueue(local, batch, operation, caller, why);
    if (ok && !report->tensor && caller->wants_report && may_be_late)
        cuda_local_take_report(local, report);
    return ok;
}

bool cuda_local_run(cuda_local *local, const attn_batch *batch, attn_passes passes,
                    const cuda_caller *caller, attn_nan_report *report, fault *why)
{
    CUstreamCaptureMode mode;
    return cuda_local_check_no_refusal(local, why) &&
           local->backend->supports(local->backend, batch, why) &&
           cuda_local_enter(local, &mode, why) &&
           cuda_local_leave(mode, run(local, batch, passes, caller, report, why), why);
}

bool cuda_local_synchronize(cuda_local *local, fault *why)
{
    return cuda_gpu_enter(cuda_local_gpu(local), why) &&
           leave(cuda_check(cuda_driver.cuCtxSynchronize(), "the work on the GPU", why), why) &&
           cuda_local_check_no_refusal(local, why);
}

// ---- For mapped caches ----

void *cuda_local_map(cuda_local *local, int descriptor, int64_t bytes, fault *why)
{
    CUstreamCaptureMode mode;
    if (!cuda_local_enter(local, &mode, why))
        return NULL;
    void *memory = device_memory_import(cuda_local_gpu(local)->ordinal, descriptor, bytes, why);
    return cuda_local_leave(mode, memory != NULL, why) ? memory : NULL;
}

void cuda_local_unmap(cuda_local *local, void *memory, int64_t bytes)
{
    fault ignored;
    CUstreamCaptureMode mode;
    if (!cuda_local_enter(local, &mode, &ignored))
        return;
    device_memory_unmap(memory, bytes);
    cuda_local_leave(mode, true, &ignored);
}

// Each stream waits for the event before it is recorded there, so one event covers them all.
static bool begin_fence(cuda_fence *fence, CUstream stream, fault *why)
{
    if (!check_not_capturing(stream, "a step's layer or its binding, only a decode plan's layer",
                             why))
        return false;
    if (fence->event)
        return CUDA(why, cuStreamWaitEvent, stream, fence->event, 0);
    CUevent event;
    bool ok = CUDA(why, cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
    fence->event = ok ? event : NULL;
    return ok;
}

bool cuda_fence_begin(cuda_local *local, cuda_fence *fence, void *stream, fault *why)
{
    CUstreamCaptureMode mode;
    return cuda_local_enter(local, &mode, why) &&
           cuda_local_leave(mode, begin_fence(fence, stream, why), why);
}

bool cuda_fence_end(cuda_local *local, cuda_fence *fence, void *stream, fault *why)
{
    CUstreamCaptureMode mode;
    return cuda_local_enter(local, &mode, why) &&
           cuda_local_leave(mode, CUDA(why, cuEventRecord, fence->event, stream), why);
}

bool cuda_fence_wait(cuda_local *local, cuda_fence *fence, fault *why)
{
    CUevent event = fence->event;
    fence->event = NULL;
    CUstreamCaptureMode mode;
    if (!event || !cuda_local_enter(local, &mode, why))
        return !event;
    bool ok = cuda_check(cuda_driver.cuEventSynchronize(event), "the work on the GPU", why);
    cuda_driver.cuEventDestroy(event);
    return cuda_local_leave(mode, ok, why);
}
