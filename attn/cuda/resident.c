#include "attn/cuda/resident.h"

#include <stdlib.h>

#define MIN_BUFFER_BYTES (256 * KIB)
// A list's capacity is a multiple of this.
#define LIST_UNIT 256

// A power of two. The hash table is never more than half full.
static int64_t slot_count(const cuda_resident_buffer *buffer)
{
    return 2 * buffer->capacity / LIST_UNIT;
}

// The key's list, or the empty slot where it belongs.
static cuda_resident_list *find(const cuda_resident_buffer *buffer, const void *key)
{
    uint64_t mask = (uint64_t)slot_count(buffer) - 1;
    uint64_t at = (uintptr_t)key * 0x9e3779b97f4a7c15 >> 32 & mask; // Fibonacci hashing
    while (buffer->lists[at].capacity && buffer->lists[at].key != key)
        at = (at + 1) & mask;
    return &buffer->lists[at];
}

// The spare quarter lets a list grow for a while where it is.
int64_t cuda_resident_room_for(int64_t bytes)
{
    return round_up(bytes + bytes / 4, LIST_UNIT);
}

int64_t cuda_resident_growth(const cuda_resident_buffer *buffer, const void *key, int64_t bytes)
{
    return buffer->lists && find(buffer, key)->capacity >= bytes ? 0
                                                                 : cuda_resident_room_for(bytes);
}

static void drop_lists(cuda_resident_buffer *buffer)
{
    if (buffer->lists)
        memset(buffer->lists, 0, (size_t)slot_count(buffer) * sizeof *buffer->lists);
    buffer->used = 0;
}

static void free_buffer(cuda_resident_buffer *buffer)
{
    free(buffer->host);
    free(buffer->lists);
    memset(buffer, 0, sizeof *buffer);
}

static bool release_buffer(cuda_resident_buffer *buffer, CUstream stream, fault *why)
{
    char *device = buffer->device;
    free_buffer(buffer);
    return !device || CUDA(why, cuMemFreeAsync, cuda_address(device), stream);
}

bool cuda_resident_reserve(cuda_resident_buffer *buffer, cuda_stream *stream, int64_t growth,
                           int64_t all, fault *why)
{
    if (buffer->used + growth <= buffer->capacity)
        return true;
    if (buffer->capacity == CUDA_MAX_RESIDENT_BYTES) {
        drop_lists(buffer);
        return true;
    }
    int64_t capacity = max64(2 * buffer->capacity, MIN_BUFFER_BYTES);
    while (capacity < all)
        capacity *= 2;
    if (!release_buffer(buffer, stream->handle, why))
        return false;

    // The memory outlasts the batch, so it must not come from a worker's allocator.
    cuda_stream own = *stream;
    own.caller = NULL;
    const char *what = "the page tables and work items";
    buffer->capacity = capacity;
    bool ok = (buffer->host = allocate(capacity, 1, what, why)) &&
              (buffer->lists = allocate(slot_count(buffer), sizeof *buffer->lists, what, why)) &&
              (buffer->device = cuda_stream_allocate_for(&own, capacity, what, why));
    if (!ok)
        free_buffer(buffer);
    return ok;
}

cuda_resident_list *cuda_resident_place(cuda_resident_buffer *buffer, const void *key,
                                        int64_t bytes)
{
    cuda_resident_list *list = find(buffer, key);
    if (list->capacity < bytes) {
        *list = (cuda_resident_list){key, buffer->used, cuda_resident_room_for(bytes)};
        buffer->used += list->capacity;
    }
    return list;
}

bool cuda_resident_upload(cuda_resident_buffer *buffer, cuda_stream *stream, const void *key,
                          cuda_copy *copies, int64_t count, char **addresses, fault *why)
{
    int64_t bytes = 0;
    for (int64_t i = 0; i < count; i++)
        bytes += cuda_copy_bytes(&copies[i]);
    if (!cuda_resident_reserve(buffer, stream, cuda_resident_growth(buffer, key, bytes),
                               cuda_resident_room_for(bytes), why))
        return false;
    cuda_resident_list *list = cuda_resident_place(buffer, key, bytes);
    bool differs = list->bytes != bytes;
    list->bytes = bytes;
    for (int64_t i = 0, offset = list->offset; i < count; offset += cuda_copy_bytes(&copies[i++])) {
        size_t size = (size_t)cuda_copy_bytes(&copies[i]);
        addresses[i] = copies[i].to.data = buffer->device + offset;
        if (size > 0 && memcmp(buffer->host + offset, copies[i].from.data, size) != 0) {
            memcpy(buffer->host + offset, copies[i].from.data, size);
            differs = true;
        }
    }
    return !differs || cuda_stream_upload(stream, copies, count, why);
}

void cuda_resident_forget(cuda_resident *resident)
{
    drop_lists(&resident->page_ids);
    drop_lists(&resident->items);
}

bool cuda_resident_release(cuda_resident *resident, CUstream stream, fault *why)
{
    return release_buffer(&resident->page_ids, stream, why) &&
           release_buffer(&resident->items, stream, why);
}

void cuda_resident_free(cuda_resident *resident)
{
    free_buffer(&resident->page_ids);
    free_buffer(&resident->items);
}
