// gpu.h for a build without nvcc. No device is ever identified, so little else can be reached.
#include "client/c/memory/gpu.h"

#include "base/cuda_absent.h"

// NOLINTBEGIN(readability-non-const-parameter,misc-unused-parameters)
#pragma GCC diagnostic ignored "-Wunused-parameter"

static bool refuse(fault *why)
{
    return FAIL(why, FAULT_UNSUPPORTED, CUDA_ABSENT);
}

bool gpu_identify(int device, uuid_text *uuid, fault *why)
{
    return refuse(why);
}

int gpu_find_in_use(const char *uuid)
{
    return -1;
}

bool gpu_locate(const void *pointer, location *where, fault *why)
{
    where->on_gpu = false;
    return true;
}

bool gpu_check_stream(void *stream, fault *why)
{
    return refuse(why);
}

uuid_text gpu_uuid(int device)
{
    return (uuid_text){""};
}

void *gpu_map(int device, int64_t *bytes, int *descriptor, fault *why)
{
    refuse(why);
    return NULL;
}

void gpu_enable_peer_access(int device, void *memory, int64_t bytes, uint64_t *granted)
{
}

void gpu_unmap(int device, void *memory, int64_t bytes)
{
}

bool gpu_is_one_allocation(const void *a, const void *b)
{
    return false;
}

bool gpu_upload(location where, void *to, const void *from, int64_t bytes, fault *why)
{
    return refuse(why);
}

bool gpu_copy(location where, void *to, const void *from, int64_t bytes, fault *why)
{
    return refuse(why);
}

bool gpu_synchronize(location where, fault *why)
{
    return refuse(why);
}
// NOLINTEND(readability-non-const-parameter,misc-unused-parameters)
