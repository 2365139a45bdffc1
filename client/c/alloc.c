// The public allocators, whose memory the daemon reads and writes in place.
#include <stdlib.h>

#include "client/c/client.h"
#include "client/c/local/cpu.h"
#include "client/c/local/gpu.h"
#include "client/c/memory/tensor.h"

static void *allocate_at(attnd_client *client, location where, size_t bytes)
{
    fault why;
    heap_block *block = NULL;
    if (connection_check_open(client->daemon, &why) &&
        connection_check_location(client->daemon, where, &why)) {
        block = heap_allocate(&client->heap, FOR_USER, where, (int64_t)bytes, &why);
        if (!block && connection_trim_after_oom(client->daemon, where, &why))
            block = heap_allocate(&client->heap, FOR_USER, where, (int64_t)bytes, &why);
        if (where.on_gpu)
            connection_send_region_drops(client->daemon);
    }
    if (!block) {
        client_fail(&why, NULL);
        return NULL;
    }
    return heap_locate(block).memory;
}

void *attnd_alloc(attnd_client *client, size_t bytes)
{
    return allocate_at(client, ON_HOST, bytes);
}

void *attnd_alloc_device(attnd_client *client, int device, void *stream, size_t bytes)
{
    return allocate_at(client, (location){true, device, stream}, bytes);
}

void attnd_free(void *memory)
{
    if (memory)
        heap_free(memory);
}

attnd_code attnd_trim(attnd_client *client, attnd_call **async)
{
    fault why;
    if (!client) {
        local_cpu_trim();
        return client_done(true, &why, async);
    }
    return connection_trim(client->daemon, async, &why) ? ATTND_OK : client_fail(&why, async);
}

bool attnd_is_shared(attnd_client *client, const void *memory)
{
    bool sharing = client->heap.shared && memory;
    heap_block *block = sharing ? heap_find(&client->heap, memory, memory) : NULL;
    heap_release(block);
    return block != NULL;
}

attnd_code attnd_use_device(attnd_client *client, int device)
{
    fault why;
    if (!client)
        return client_done(local_gpu_open(device, &why), &why, NULL);
    return connection_check_open(client->daemon, &why) &&
                   connection_use_gpu(client->daemon, device, &why)
               ? ATTND_OK
               : client_fail(&why, NULL);
}

// ---- DLPack: a framework takes over device memory, and neither library links the other ----

enum { DL_CUDA = 2, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6, DL_FLOAT8_E4M3FN = 10 };

// DLManagedTensor, whose layout is DLPack's stable ABI, and then the arrays that it points to.
typedef struct managed_tensor {
    void *data;
    int32_t device_type, device;
    int32_t rank;
    uint8_t type_code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
    void *manager;
    void (*deleter)(struct managed_tensor *self);

    int64_t axes[];
} managed_tensor;

static void delete_tensor(managed_tensor *self)
{
    attnd_free(self->data);
    free(self);
}

// Fills in the shape and contiguous strides.
static bool set_shape(managed_tensor *t, const int64_t *shape, int64_t *bytes, fault *why)
{
    int64_t elements = 1;
    for (int axis = t->rank - 1; axis >= 0; axis--) {
        if (shape[axis] < 0)
            return INVALID(why, "a tensor has the negative size %ld", shape[axis]);
        t->shape[axis] = shape[axis];
        t->strides[axis] = elements;
        if (__builtin_mul_overflow(elements, shape[axis], &elements) || elements > MAX_TENSOR_BYTES)
            return FAIL(why, FAULT_RESOURCE_EXHAUSTED, "the tensor is too large for device memory");
    }
    *bytes = elements * t->bits / 8;
    return true;
}

void *attnd_alloc_dlpack(attnd_client *client, int device, void *stream, attnd_dtype dtype,
                         int rank, const int64_t *shape)
{
    fault why;
    int64_t bytes;
    bool valid = (dtype >= ATTND_FLOAT32 && dtype <= ATTND_FLOAT8_E4M3 && rank >= 0) ||
                 INVALID(&why, "no tensor has dtype %d and %d axes", dtype, rank);
    managed_tensor *t =
        valid ? allocate(1, sizeof *t + 2 * sizeof *t->axes * rank, "a tensor", &why) : NULL;
    if (t)
        *t = (managed_tensor){.device_type = DL_CUDA,
                              .device = device,
                              .rank = rank,
                              .type_code = dtype == ATTND_BOOL          ? DL_BOOL
                                           : dtype == ATTND_FLOAT8_E4M3 ? DL_FLOAT8_E4M3FN
                                           : dtype == ATTND_BFLOAT16    ? DL_BFLOAT
                                                                        : DL_FLOAT,
                              .bits = (uint8_t)(8 * element_size(dtype)),
                              .lanes = 1,
                              .shape = t->axes,
                              .strides = t->axes + rank,
                              .deleter = delete_tensor};
    if (t && set_shape(t, shape, &bytes, &why))
        t->data = attnd_alloc_device(client, device, stream, (size_t)bytes);
    else
        client_fail(&why, NULL);
    if (t && t->data)
        return t;
    free(t);
    return NULL;
}
