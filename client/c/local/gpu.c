#include "client/c/local/gpu.h"

#include <pthread.h>

#include "client/c/local/gpu_check.h"
#include "client/c/memory/gpu.h"
#include "client/c/memory/tensor.h"

// Each has its own lock, so that the threads of a data-parallel model check their GPUs in parallel.
static struct {
    pthread_mutex_t opening;
    _Atomic(cuda_local *) local;
} gpus[MAX_GPUS];

static void forget_gpus(void)
{
    for (int i = 0; i < MAX_GPUS; i++) {
        pthread_mutex_init(&gpus[i].opening, NULL);
        gpus[i].local = NULL;
    }
}

// The driver does not survive a fork, and in the child gpu_identify says so.
__attribute__((constructor)) static void initialise(void)
{
    forget_gpus();
    pthread_atfork(NULL, NULL, forget_gpus);
}

bool local_gpu_open(int device, fault *why)
{
    if (!gpu_identify(device, &(uuid_text){0}, why))
        return false;
    pthread_mutex_lock(&gpus[device].opening);
    gpu_verdict verdict;
    if (!gpus[device].local && gpu_check(device, &verdict, why))
        gpus[device].local = cuda_local_open(device, verdict.families, verdict.invariant, why);
    bool ok = gpus[device].local != NULL;
    pthread_mutex_unlock(&gpus[device].opening);
    return ok;
}

local_gpu local_gpu_find(const char *uuid)
{
    for (int i = 0; i < MAX_GPUS; i++)
        if (gpus[i].local && strcmp(gpu_uuid(i).text, uuid) == 0)
            return (local_gpu){gpus[i].local, i};
    return (local_gpu){0};
}

static bool open_if_needed(int device, fault *why)
{
    return (device >= 0 && device < MAX_GPUS && gpus[device].local) || local_gpu_open(device, why);
}

static cuda_caller caller_of(const attnd_attention *attention)
{
    attnd_runtime runtime =
        attention->runtime ? *attention->runtime : (attnd_runtime)ATTND_RUNTIME_INIT;
    return (cuda_caller){.stream = attention->stream,
                         .allocate = runtime.allocate,
                         .release = runtime.release,
                         .seed = attention->device_seed,
                         .wait = runtime.wait,
                         .wants_report = attention->report != NULL};
}

bool local_gpu_run(int device, const attn_batch *batch, attn_passes passes,
                   const attnd_attention *attention, const cuda_device_pages *pages,
                   struct cuda_resident *resident, const attn_cancel_token *cancel,
                   attn_nan_report *report, fault *why)
{
    if (!open_if_needed(device, why))
        return false;
    cuda_caller caller = caller_of(attention);
    caller.pages = pages;
    caller.resident = resident;
    caller.cancel = cancel;
    return cuda_local_run(gpus[device].local, batch, passes, &caller, report, why);
}

void *local_gpu_allocate(int device, const attnd_attention *attention, int64_t bytes, fault *why)
{
    cuda_caller caller = caller_of(attention);
    return open_if_needed(device, why)
               ? cuda_local_allocate(gpus[device].local, &caller, bytes, why)
               : NULL;
}

void local_gpu_release(int device, const attnd_attention *attention, void *memory)
{
    cuda_caller caller = caller_of(attention);
    cuda_local_release(gpus[device].local, &caller, memory);
}

// The copy kernel divides the grid's second axis among its CTAs, so that is where the tokens go.
static attn_grid grid_of(const attnd_tensor *tensor)
{
    attn_grid grid = {tensor->data, {1, 1, 1, 1}};
    for (int axis = 0, first = tensor->rank < MAX_RANK; axis < tensor->rank; axis++) {
        grid.shape[first + axis] = tensor->shape[axis];
        grid.strides[first + axis] =
            tensor->shape[axis] > 1 ? tensor->strides[axis] * element_size(tensor->dtype) : 0;
    }
    return grid;
}

bool local_gpu_copy(int device, const attnd_attention *attention, const attnd_tensor *to,
                    const attnd_tensor *from, bool wait, fault *why)
{
    cuda_caller caller = caller_of(attention);
    caller.wait |= wait;
    attn_grid grids[] = {grid_of(to), grid_of(from)};
    return cuda_local_copy(gpus[device].local, &caller, &grids[0], &grids[1],
                           element_size(to->dtype), why);
}

bool local_gpu_synchronize(attn_nan_report *report, fault *why)
{
    for (int i = 0; i < MAX_GPUS; i++)
        if (gpus[i].local && !cuda_local_synchronize(gpus[i].local, why))
            return false;
    for (int i = 0; report && i < MAX_GPUS; i++)
        if (gpus[i].local && cuda_local_take_report(gpus[i].local, report))
            break;
    return true;
}
