// Staging: how one call's tensors get to the daemon, and its outputs back. The call owns it.
//
// A tensor in the client's shared heap is used in place. The others are copied, without gaps, into
// one block for the inputs and one for the outputs. Those two blocks are either shared as well or,
// on a connection without shared memory, the payloads of the request and of its reply. Tensors in
// device memory stay on the device, where any copies of them share a third block.
#pragma once

#include "client/c/memory/heap.h"
#include "client/c/memory/tensor.h"
#include "proto/attnd.pb-c.h"

// The copy of a tensor within a GPU, or of several that overlap or adjoin.
typedef struct {
    char *begin;   // of the first piece, in the caller's memory
    int64_t bytes; // of each piece; the copies lie end to end
    int64_t pieces;
    // The axes that step from piece to piece, innermost first. Strides are in bytes.
    int outer_axes;
    int64_t counts[MAX_RANK], strides[MAX_RANK];
    bool is_output;
    int64_t offset; // of the copy, in the block
} device_copy;

typedef struct {
    const call_tensor *original;
    attnd_tensor sent;     // what the daemon sees: the original, or its copy
    heap_block *in_place;  // the block that holds it, if it is not copied
    device_copy *gpu_copy; // if it is copied within a device
    int64_t offset;        // of the copy in its staging_area, if it is copied on the host
    Attnd__Tensor wire;
} staged_tensor;

typedef struct {
    heap_block *block;
    int64_t bytes;
} staging_area;

// Zero it to start, and set `heap` and where.stream.
typedef struct {
    heap *heap;
    // For a call that has only outputs, which the daemon can write only on the host: those in
    // device memory get their copies in the outputs' block, and are uploaded from there.
    bool via_host;
    tensor_list originals;
    staged_tensor tensors[MAX_TENSORS];
    int count;
    staging_area inputs, outputs, on_gpu; // the three blocks
    location where;                       // of all the call's device tensors, copied or not
    device_copy gpu_copies[MAX_TENSORS];
    int gpu_copy_count;
} staging;

// Sets *wire to the tensor's description, which is complete after staging_copy_in, or to NULL if
// the tensor is absent. The inputs must come first.
bool staging_add(staging *s, tensor_role role, const attnd_tensor *tensor, const char *name,
                 Attnd__Tensor **wire, fault *why);
// Allocates the blocks for the copies. It may be retried after a failure.
bool staging_allocate(staging *s, fault *why);
// Copies the inputs and synchronizes the stream, so they are ready and no output is still in use.
bool staging_copy_in(staging *s, fault *why);
// Faults in the outputs' pages on the host, so that they are charged to this process's cgroup.
void staging_touch_outputs(const staging *s);
// Copies the outputs back. On a GPU that is only queued, yet staging_release may follow at once.
bool staging_copy_out(const staging *s, fault *why);

// Replaces `why` if the daemon had refused a region that the call uses: that is the real cause.
void staging_blame_refused_region(const staging *s, fault *why);

void staging_release(staging *s);

// The bytes of the frames' payloads, which are empty where there is shared memory.
static inline int64_t staging_request_payload(const staging *s)
{
    return s->heap->shared ? 0 : s->inputs.bytes;
}

static inline int64_t staging_reply_payload(const staging *s)
{
    return s->heap->shared ? 0 : s->outputs.bytes;
}
