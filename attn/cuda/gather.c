#include "attn/cuda/gather.h"

#include <pthread.h>
#include <stdatomic.h>

#include "attn/cuda/images.h"
#include "base/cuda_driver.h"

#define MAX_DEVICES 64

// Nothing here is ever released.
typedef struct {
    atomic_bool is_tried; // the rest is then final
    CUcontext context;
    CUfunction function; // NULL if it could not be loaded
} loaded_kernel;

static loaded_kernel kernels[MAX_DEVICES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void load(loaded_kernel *kernel, int ordinal)
{
    fault ignored;
    CUdevice device;
    if (!CUDA(&ignored, cuDeviceGet, &device, ordinal) ||
        !CUDA(&ignored, cuDevicePrimaryCtxRetain, &kernel->context, device) ||
        !CUDA(&ignored, cuCtxPushCurrent, kernel->context))
        return;
    CUmodule module;
    CUfunction function;
    if (CUDA(&ignored, cuModuleLoadData, &module, attnd_kernels_cuda_image("common")) &&
        CUDA(&ignored, cuModuleGetFunction, &function, module, "common_gather"))
        kernel->function = function;
    cuda_driver.cuCtxPopCurrent(&(CUcontext){0});
}

static const loaded_kernel *kernel_for(int device)
{
    loaded_kernel *kernel = &kernels[device];
    if (!kernel->is_tried) {
        pthread_mutex_lock(&lock);
        if (!kernel->is_tried)
            load(kernel, device);
        kernel->is_tried = true;
        pthread_mutex_unlock(&lock);
    }
    return kernel->function ? kernel : NULL;
}

bool cuda_gather_launch(int device, void *stream, cuda_gather *gather)
{
    fault ignored;
    const loaded_kernel *kernel = device < MAX_DEVICES ? kernel_for(device) : NULL;
    if (!kernel || !CUDA(&ignored, cuCtxPushCurrent, kernel->context))
        return false;
    int64_t words = 0;
    for (int i = 0; i < gather->count; i++)
        words += gather->ranges[i].words;
    bool ok = CUDA(&ignored, cuLaunchKernel, kernel->function,
                   (unsigned)ceil_div(words, CUDA_GATHER_THREADS), 1, 1, CUDA_GATHER_THREADS, 1, 1,
                   0, stream, (void *[]){gather}, NULL);
    cuda_driver.cuCtxPopCurrent(&(CUcontext){0});
    return ok;
}
