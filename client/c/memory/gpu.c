#include "client/c/memory/gpu.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "base/arith.h"
#include "base/cuda_driver.h"
#include "base/device_memory.h"

typedef struct {
    CUdevice handle;
    uuid_text uuid;             // empty until it has been identified
    uint64_t peers;             // bit i is set if cuda:i can reach its memory
    _Atomic(CUcontext) context; // never released, since blocks outlive their clients
} gpu;

static gpu gpus[MAX_GPUS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // guards the initialisation of `gpus`
static atomic_bool load_attempted, loaded;
static bool inherited;

// A peer whose query fails is left out, since that is no reason to refuse this device.
static uint64_t find_peers(CUdevice owner, int count)
{
    uint64_t peers = 0;
    for (int i = 0; i < min64(count, MAX_GPUS); i++) {
        fault ignored;
        CUdevice peer;
        int can;
        if (CUDA(&ignored, cuDeviceGet, &peer, i) && peer != owner &&
            CUDA(&ignored, cuDeviceCanAccessPeer, &can, peer, owner) && can)
            peers |= (uint64_t)1 << i;
    }
    return peers;
}

static bool query_gpu(gpu *g, int device, int count, fault *why)
{
    CUuuid uuid;
    if (!CUDA(why, cuDeviceGet, &g->handle, device) ||
        !CUDA(why, cuDeviceGetUuid, &uuid, g->handle))
        return false;
    g->uuid = uuid_format((const uint8_t *)uuid.bytes);
    g->peers = find_peers(g->handle, count);
    return true;
}

bool gpu_identify(int device, uuid_text *uuid, fault *why)
{
    if (inherited)
        return FAIL(why, FAULT_UNSUPPORTED,
                    "CUDA cannot be used after a fork from a process that has used it");
    load_attempted = true;
    if (!cuda_driver_load(why)) {
        why->code = FAULT_UNSUPPORTED; // to a caller, "unavailable" means the connection
        return false;
    }
    loaded = true;
    int count;
    if (!CUDA(why, cuDeviceGetCount, &count))
        return false;
    if (device < 0 || device >= min64(count, MAX_GPUS))
        return INVALID(why, "there is no cuda:%d; this process sees %d GPUs", device, count);

    pthread_mutex_lock(&lock);
    bool ok = gpus[device].uuid.text[0] || query_gpu(&gpus[device], device, count, why);
    *uuid = gpus[device].uuid;
    pthread_mutex_unlock(&lock);
    return ok;
}

static bool has_context(int device)
{
    fault ignored;
    CUdevice handle;
    unsigned flags;
    int active;
    return CUDA(&ignored, cuDeviceGet, &handle, device) &&
           CUDA(&ignored, cuDevicePrimaryCtxGetState, handle, &flags, &active) && active;
}

int gpu_find_in_use(const char *uuid)
{
    uuid_text found;
    for (int i = 0; gpu_identify(i, &found, &(fault){0}); i++)
        if (strcmp(found.text, uuid) == 0)
            return has_context(i) ? i : -1;
    return -1;
}

bool gpu_locate(const void *pointer, location *where, fault *why)
{
    where->on_gpu = false;
    if (!loaded)
        return true;
    CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    unsigned type = 0;
    void *values[] = {&type, &where->device};
    if (!CUDA(why, cuPointerGetAttributes, COUNT_OF(attributes), attributes, values,
              cuda_address(pointer)))
        return false;
    where->on_gpu = type == CU_MEMORYTYPE_DEVICE;
    return true;
}

bool gpu_check_stream(void *stream, fault *why)
{
    return stream != CU_STREAM_PER_THREAD || // NOLINT(performance-no-int-to-ptr)
           FAIL(why, FAULT_UNSUPPORTED,
                "cudaStreamPerThread will not do, since any thread may complete a call; "
                "create a stream");
}

uuid_text gpu_uuid(int device)
{
    return gpus[device].uuid;
}

static bool retain_context(gpu *g, fault *why)
{
    pthread_mutex_lock(&lock);
    CUcontext context = g->context;
    bool ok = context || CUDA(why, cuDevicePrimaryCtxRetain, &context, g->handle);
    if (ok)
        g->context = context;
    pthread_mutex_unlock(&lock);
    return ok;
}

static bool push_context(int device, fault *why)
{
    gpu *g = &gpus[device];
    return (g->context || retain_context(g, why)) && CUDA(why, cuCtxPushCurrent, g->context);
}

// `ok` is the outcome of the work since push_context. Its failure takes precedence in `why`.
static bool pop_context(bool ok, fault *why)
{
    fault later;
    CUcontext context;
    return CUDA(ok ? why : &later, cuCtxPopCurrent, &context) && ok;
}

void *gpu_map(int device, int64_t *bytes, int *descriptor, fault *why)
{
    if (!push_context(device, why))
        return NULL;
    void *memory = NULL;
    int64_t unit = device_memory_granularity(device, why);
    if (unit > 0) {
        *bytes = round_up(*bytes, unit);
        memory = device_memory_create(device, *bytes, descriptor, why);
    }
    return pop_context(memory != NULL, why) ? memory : NULL;
}

// The peers that have a context. A worker that sees every GPU and uses one must cost the others no
// page tables.
static uint64_t active_peers(int device)
{
    uint64_t found = 0;
    for (uint64_t left = gpus[device].peers; left; left &= left - 1) {
        int i = __builtin_ctzll(left);
        if (has_context(i))
            found |= (uint64_t)1 << i;
    }
    return found;
}

void gpu_enable_peer_access(int device, void *memory, int64_t bytes, uint64_t *granted)
{
    uint64_t peers = active_peers(device) & ~*granted;
    *granted |= peers;
    // Errors are ignored: the driver limits the number of peers, and attention needs none.
    fault ignored;
    if (!peers || !push_context(device, &ignored))
        return;
    for (; peers; peers &= peers - 1)
        device_memory_allow(__builtin_ctzll(peers), memory, bytes, &ignored);
    pop_context(true, &ignored);
}

void gpu_unmap(int device, void *memory, int64_t bytes)
{
    // A context that fails here is dead, or the process is exiting. The memory goes with it.
    fault ignored;
    if (inherited || !push_context(device, &ignored))
        return;
    bool idle = cuda_check(cuda_driver.cuCtxSynchronize(), "cuCtxSynchronize", &ignored);
    if (idle)
        device_memory_unmap(memory, bytes);
    pop_context(idle, &ignored);
}

// 0 unless it is device memory.
static CUdeviceptr allocation_of(const void *pointer)
{
    CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR};
    unsigned type = 0;
    CUdeviceptr start = 0;
    cuda_driver.cuPointerGetAttributes(COUNT_OF(attributes), attributes, (void *[]){&type, &start},
                                       cuda_address(pointer));
    return type == CU_MEMORYTYPE_DEVICE ? start : 0;
}

bool gpu_is_one_allocation(const void *a, const void *b)
{
    CUdeviceptr start = allocation_of(a);
    return start && start == allocation_of(b);
}

// Pops the context.
static bool end_copy(CUresult result, const char *function, fault *why)
{
    return pop_context(
        result == CUDA_ERROR_INVALID_VALUE
            ? INVALID(why, "a tensor reaches outside its allocation of device memory")
            : cuda_check(result, function, why),
        why);
}

bool gpu_copy(location where, void *to, const void *from, int64_t bytes, fault *why)
{
    return push_context(where.device, why) &&
           end_copy(cuda_driver.cuMemcpyDtoDAsync(cuda_address(to), cuda_address(from),
                                                  (size_t)bytes, where.stream),
                    "cuMemcpyDtoDAsync", why);
}

bool gpu_upload(location where, void *to, const void *from, int64_t bytes, fault *why)
{
    return push_context(where.device, why) &&
           end_copy(
               cuda_driver.cuMemcpyHtoDAsync(cuda_address(to), from, (size_t)bytes, where.stream),
               "cuMemcpyHtoDAsync", why);
}

bool gpu_synchronize(location where, fault *why)
{
    return push_context(where.device, why) &&
           pop_context(CUDA(why, cuStreamSynchronize, where.stream), why);
}

// The driver does not survive a fork, so if it had been loaded the child never calls it.
static void after_fork_in_child(void)
{
    inherited = load_attempted;
    loaded = false;
}

// Being the first, this handler runs before those that free the child's inherited memory.
__attribute__((constructor)) static void install_fork_handler(void)
{
    pthread_atfork(NULL, NULL, after_fork_in_child);
}
