// libattnd's use of CUDA, apart from running kernels. In a build without nvcc, gpu_absent.c has
// these functions.
//
// Only gpu_identify loads the driver, so a program that names no device never loads it. Each
// function works in the device's primary context, which is the CUDA runtime's and so PyTorch's, and
// leaves the thread's current context as it was. All are safe from any thread.
#pragma once

#include "base/fault.h"
#include "proto/uuid.h"

#define MAX_GPUS 64

// Where memory lies. Zeroed, it is the host.
typedef struct {
    bool on_gpu;
    int device;
    void *stream; // the CUstream that orders this process's work on the memory
} location;

#define ON_HOST ((location){0})

// Records in a call's location where one of its tensors was `found`. Refuses a second GPU.
static inline bool location_add(location *call, location found, const char *name, fault *why)
{
    if (found.on_gpu && call->on_gpu && call->device != found.device)
        return INVALID(why, "%s is on cuda:%d, and another tensor of the call on cuda:%d", name,
                       found.device, call->device);
    if (found.on_gpu)
        *call = (location){true, found.device, call->stream};
    return true;
}

// Gets a GPU's UUID. It makes no context, which would cost memory on a GPU that may never be used.
bool gpu_identify(int device, uuid_text *uuid, fault *why);

// Identifies the GPU with this UUID. -1 unless the process has a context there already.
int gpu_find_in_use(const char *uuid);

// Sets where->on_gpu and where->device. Until the driver is loaded every pointer is the host's.
bool gpu_locate(const void *pointer, location *where, fault *why);

// Refuses a stream that is not the same one on every thread.
bool gpu_check_stream(void *stream, fault *why);

// The rest take a device that has been identified.

uuid_text gpu_uuid(int device);

// Maps memory to share, rounding *bytes up as the driver demands. The caller closes *descriptor.
void *gpu_map(int device, int64_t *bytes, int *descriptor, fault *why);
// Grants peer access to a whole mapping, to the GPUs that the process now uses and that have no bit
// in *granted yet. Sets their bits.
void gpu_enable_peer_access(int device, void *memory, int64_t bytes, uint64_t *granted);
// Like cudaFree, it first waits for all of the process's work on the device.
void gpu_unmap(int device, void *memory, int64_t bytes);

// Whether both bytes are device memory of one allocation, so that one copy may span them.
bool gpu_is_one_allocation(const void *a, const void *b);

// Queues a copy within the device.
bool gpu_copy(location where, void *to, const void *from, int64_t bytes, fault *why);
// Queues a copy from host memory that is not pinned. On return that memory has been read.
bool gpu_upload(location where, void *to, const void *from, int64_t bytes, fault *why);
// Waits for all the work that has been queued on the stream.
bool gpu_synchronize(location where, fault *why);
