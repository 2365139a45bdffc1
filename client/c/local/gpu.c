#include "client/c/local/gpu.h"

#include <pthread.h>

#include "client/c/local/gpu_check.h"
#include "client/c/memory/gpu.h"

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

bool local_gpu_run(int device, const attn_batch *batch, attn_passes passes,
                   const attnd_attention *attention, const cuda_device_pages *pages,
                   struct cuda_resident *resident, const attn_cancel_token *cancel,
                   attn_nan_report *report, fault *why)
{
    if ((device < 0 || device >= MAX_GPUS || !gpus[device].local) && !local_gpu_open(device, why))
        return false;
    attnd_runtime runtime =
        attention->runtime ? *attention->runtime : (attnd_runtime)ATTND_RUNTIME_INIT;
    cuda_caller caller = {.stream = attention->stream,
                          .allocate = runtime.allocate,
                          .release = runtime.release,
                          .seed = attention->device_seed,
                          .pages = pages,
                          .resident = resident,
                          .cancel = cancel,
                          .wait = runtime.wait,
                          .wants_report = attention->report != NULL};
    return cuda_local_run(gpus[device].local, batch, passes, &caller, report, why);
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
