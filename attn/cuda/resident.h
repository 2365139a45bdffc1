// Lists that stay on the GPU from one batch to the next. All the layers of a step's layer group
// have the same page tables and work items, and the next step's tables differ in a few entries.
//
// The host keeps a copy of what the device holds, and compares each batch's list with it. A key
// only says where to look, so a key that is stale or reused costs an upload, and never a wrong
// result. A page table's key is its array, so a table that outgrows that is sent again.
//
// The lists lie end to end in one buffer. When that is full they are all dropped, and the buffer
// doubles, up to CUDA_MAX_RESIDENT_BYTES. Batches that use it must run in order, as on one stream.
#pragma once

#include "attn/cuda/stream.h"

#define CUDA_MAX_RESIDENT_BYTES (16 * MIB)

typedef struct {
    const void *key;
    int64_t offset, capacity; // in the buffer
    int64_t bytes;            // at its front, that the host's copy and the device agree on
} cuda_resident_list;

// Zero it to start.
typedef struct {
    char *host, *device; // [capacity]
    int64_t used, capacity;
    cuda_resident_list *lists; // a hash table, by open addressing
} cuda_resident_buffer;

// What a stream, or a mapped cache in a worker, keeps. Zero it to start.
typedef struct cuda_resident {
    cuda_resident_buffer page_ids, items;
} cuda_resident;

// The room that cuda_resident_place would take now, and in an empty buffer.
int64_t cuda_resident_growth(const cuda_resident_buffer *buffer, const void *key, int64_t bytes);
int64_t cuda_resident_room_for(int64_t bytes);

// Makes room for `growth` more bytes. If it has to drop the lists for that, it makes room for
// `all`, which is at most CUDA_MAX_RESIDENT_BYTES.
bool cuda_resident_reserve(cuda_resident_buffer *buffer, cuda_stream *stream, int64_t growth,
                           int64_t all, fault *why);
// The key's list, with a capacity of at least `bytes`. The room must have been reserved.
cuda_resident_list *cuda_resident_place(cuda_resident_buffer *buffer, const void *key,
                                        int64_t bytes);

static inline bool cuda_resident_fits(int64_t bytes)
{
    return bytes > 0 && cuda_resident_room_for(bytes) <= CUDA_MAX_RESIDENT_BYTES;
}

// Lays flat copies, whose bytes must fit, end to end in the key's list. Uploads them unless they
// are there already, and returns their device addresses.
bool cuda_resident_upload(cuda_resident_buffer *buffer, cuda_stream *stream, const void *key,
                          cuda_copy *copies, int64_t count, char **addresses, fault *why);

// Call it after a batch has failed, since the device may lack what the host's copy has.
void cuda_resident_forget(cuda_resident *resident);
// Frees its memory, on the device in the order of `stream`. It can then be used again.
bool cuda_resident_release(cuda_resident *resident, CUstream stream, fault *why);
// Frees only its host memory, for a device that has failed.
void cuda_resident_free(cuda_resident *resident);
