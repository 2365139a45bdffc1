// Enough of the CUDA runtime, on top of the driver, for PyTorch to have devices, streams, memory
// and graphs on the emulator. It is preloaded. emulated_torch.py stands in for the kernels.
//
// PyTorch's wheels find their own NCCL first, by their RPATH. A build that searches LD_LIBRARY_PATH
// finds the emulator's, which lacks most of what PyTorch links to.
#include <stdio.h>
#include <stdlib.h>

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include "base/cuda_driver.h"
#include "tests/emu/emu.h"

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,readability-non-const-parameter)

#define MAX_DEVICES 16

// The errors that PyTorch tells apart have the same numbers in both interfaces.
#define DRIVER(function, ...) ((cudaError_t)DRIVER_FUNCTION(function)(__VA_ARGS__))
// Calls the driver in the current device's context.
#define RUN(...) (enter(), leave(DRIVER(__VA_ARGS__)))
#define MUST(...) must(CUDA(&why, __VA_ARGS__))

static _Thread_local fault why;
static _Thread_local int current;
static int device_count;
static CUcontext contexts[MAX_DEVICES];

// Tells emulated_torch.py that this library is there.
__attribute__((visibility("default"))) const int cudart_twin = 1;

static void must(bool ok)
{
    if (!ok) {
        fprintf(stderr, "the runtime's twin: %s\n", why.message);
        abort();
    }
}

// PyTorch initialises CUDA under a lock, and that is the first call to come here.
static void start(void)
{
    if (device_count > 0)
        return;
    must(cuda_driver_load(&why));
    MUST(cuDeviceGetCount, &device_count);
    for (int i = 0; i < device_count; i++)
        MUST(cuDevicePrimaryCtxRetain, &contexts[i], i);
}

static void enter(void)
{
    start();
    MUST(cuCtxPushCurrent, contexts[current]);
}

static cudaError_t leave(cudaError_t result)
{
    MUST(cuCtxPopCurrent, &(CUcontext){0});
    return result;
}

// ---- Devices ----

cudaError_t cudaGetDeviceCount(int *count)
{
    start();
    *count = device_count;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device)
{
    *device = current;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device)
{
    current = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device)
{
    *properties = (struct cudaDeviceProp){.name = "emulator"};
    start();
    MUST(cuDeviceGetAttribute, &properties->major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
         device);
    MUST(cuDeviceGetAttribute, &properties->minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
         device);
    return RUN(cuDeviceTotalMem, &properties->totalGlobalMem, device);
}

cudaError_t cudaDeviceSynchronize(void)
{
    return enter(), leave((cudaError_t)cuda_driver.cuCtxSynchronize());
}

cudaError_t cudaDriverGetVersion(int *version)
{
    return RUN(cuDriverGetVersion, version);
}

cudaError_t cudaGetLastError(void)
{
    return cudaSuccess;
}

// ---- Memory ----

cudaError_t cudaMalloc(void **memory, size_t bytes)
{
    return RUN(cuMemAlloc, (CUdeviceptr *)memory, bytes);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    return RUN(cuMemGetInfo, free, total);
}

cudaError_t cudaFree(void *memory)
{
    return memory ? RUN(cuMemFree, cuda_address(memory)) : cudaSuccess;
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned flags)
{
    return RUN(cuMemHostAlloc, memory, bytes, flags);
}

cudaError_t cudaFreeHost(void *memory)
{
    return RUN(cuMemFreeHost, memory);
}

// Only the type, which is how PyTorch knows pinned memory.
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer)
{
    *attributes = (struct cudaPointerAttributes){0};
    return RUN(cuPointerGetAttributes, 1, &(CUpointer_attribute){CU_POINTER_ATTRIBUTE_MEMORY_TYPE},
               &(void *){&attributes->type}, cuda_address(pointer));
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    if (kind == cudaMemcpyHostToDevice)
        return RUN(cuMemcpyHtoDAsync, cuda_address(to), from, bytes, stream);
    if (kind == cudaMemcpyDeviceToHost)
        return RUN(cuMemcpyDtoHAsync, to, cuda_address(from), bytes, stream);
    return RUN(cuMemcpyDtoDAsync, cuda_address(to), cuda_address(from), bytes, stream);
}

// ---- Streams and events ----

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest)
{
    *least = 0;
    *greatest = -1;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority)
{
    (void)priority;
    return RUN(cuStreamCreate, stream, flags);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    return RUN(cuStreamSynchronize, stream);
}

cudaError_t cudaStreamQuery(cudaStream_t stream)
{
    return RUN(cuStreamQuery, stream);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data)
{
    return RUN(cuLaunchHostFunc, stream, function, data);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags)
{
    return RUN(cuStreamWaitEvent, stream, event, flags);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    return RUN(cuEventCreate, event, flags);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    return RUN(cuEventRecord, event, stream);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags)
{
    return RUN(cuEventRecordWithFlags, event, stream, flags);
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
    return RUN(cuEventQuery, event);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    return RUN(cuEventSynchronize, event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    return RUN(cuEventDestroy, event);
}

// ---- Graphs ----

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode)
{
    return RUN(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode *)mode);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode)
{
    return RUN(cuStreamBeginCapture, stream, (CUstreamCaptureMode)mode);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph)
{
    return RUN(cuStreamEndCapture, stream, graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
{
    return RUN(cuStreamIsCapturing, stream, (CUstreamCaptureStatus *)status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count)
{
    return RUN(cuStreamGetCaptureInfo, stream, (CUstreamCaptureStatus *)status, (cuuint64_t *)id,
               graph, nodes, (const CUgraphEdgeData **)edges, count);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count)
{
    return RUN(cuGraphGetNodes, graph, nodes, count);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags)
{
    return RUN(cuGraphInstantiate, executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream)
{
    return RUN(cuGraphLaunch, executable, stream);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    return RUN(cuGraphDestroy, graph);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable)
{
    return RUN(cuGraphExecDestroy, executable);
}

// ---- CUDA 12's names, for an older PyTorch ----

#pragma GCC visibility push(default)
__typeof__(cudaGetDeviceProperties) cudaGetDeviceProperties_v2;
cudaError_t cudaStreamGetCaptureInfo_v2(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                        unsigned long long *id, cudaGraph_t *graph,
                                        const cudaGraphNode_t **nodes, size_t *count);
#pragma GCC visibility pop

// CUDA 12's structure is longer, and the same as far as `minor`.
cudaError_t cudaGetDeviceProperties_v2(struct cudaDeviceProp *properties, int device)
{
    return cudaGetDeviceProperties(properties, device);
}

cudaError_t cudaStreamGetCaptureInfo_v2(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                        unsigned long long *id, cudaGraph_t *graph,
                                        const cudaGraphNode_t **nodes, size_t *count)
{
    return cudaStreamGetCaptureInfo(stream, status, id, graph, nodes, NULL, count);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name,readability-non-const-parameter)
