// A call that runs in this process: the public structs as the engine's attn_call, on the caller's
// own tensors. It lives on the calling thread's stack.
//
//   local_call_init, build a batch from `call` (attn/batch.h), local_call_run, local_call_end
#pragma once

#include <fenv.h>

#include "attn/validate.h"
#include "client/c/local/gpu.h"
#include "client/c/memory/gpu.h"
#include "client/c/memory/tensor.h"

typedef struct {
    attn_call call;
    const attnd_attention *attention;
    location where;                        // of its device tensors, if it has any
    const cuda_device_pages *device_pages; // NULL, unless the GPU is to plan the batch
    struct cuda_resident *resident;        // NULL, or a mapped step's: see cuda_caller

    tensor_list originals;
    attn_tensor tensors[MAX_TENSORS]; // one for each of the originals
    // The kernels would overwrite what they have yet to read. So they write an output that overlaps
    // an input to a copy. The other entries have no `data`.
    attnd_tensor copies[MAX_TENSORS];
    double output_bytes; // on the host
    femode_t callers_mode;
} local_call;

// Only a backward call has `gradients`. Call local_call_end after a failure too.
bool local_call_init(local_call *local, const attnd_attention *attention,
                     const attnd_gradients *gradients, fault *why);
// One more input, which the kernels must have read before they write any output.
bool local_call_add_input(local_call *local, const attnd_tensor *given, const char *name,
                          const attn_tensor **result, fault *why);
// Checks that an array, unless it is NULL, is aligned and on the call's GPU.
bool local_call_add_device_array(local_call *local, const void *array, size_t alignment,
                                 const char *name, fault *why);
// Makes the call run where a cache's pages are, which is the CPU if `gpu` is none.
bool local_call_move_to(local_call *local, local_gpu gpu, fault *why);
// Runs the call's batch, and fills in its outputs and its NaN report.
bool local_call_run(local_call *local, const attn_batch *batch, attn_passes passes, fault *why);
void local_call_end(local_call *local);

void local_publish_nan_report(const attn_nan_report *from, attnd_report *to);
