// A call's tensors in the caller's memory, on either route: the checks that must come before any of
// them is touched, and strided copies on the host. The engine (attn/) checks the rest.
#pragma once

#include "base/fault.h"
#include "client/c/include/attnd.h"

#define MAX_RANK 4
#define MAX_TENSORS 15 // in one call
#define MAX_TENSOR_BYTES ((int64_t)1 << 46)

// Where each sequence of a stateless call lies in q and k. A dense batch has no offsets.
typedef struct {
    const int64_t *cu_seqlens_q, *cu_seqlens_k; // [offsets]
    size_t offsets;                             // sequences + 1, or 0
    const attnd_pages *pages;                   // in place of cu_seqlens_k, or NULL
} batch_layout;

static inline int64_t element_size(attnd_dtype dtype)
{
    return dtype == ATTND_FLOAT32 ? 4 : dtype >= ATTND_BOOL ? 1 : 2;
}

static inline bool tensor_is_absent(const attnd_tensor *tensor)
{
    return tensor->rank == 0 && !tensor->data;
}

bool tensor_is_empty(const attnd_tensor *tensor);
// The bytes of its elements, without any gaps.
double tensor_bytes(const attnd_tensor *tensor);

// From a tensor's lowest byte to just past its highest.
typedef struct {
    const char *begin, *end;
} tensor_span;

static inline bool tensor_spans_overlap(tensor_span a, tensor_span b)
{
    return (uintptr_t)a.begin < (uintptr_t)b.end && (uintptr_t)b.begin < (uintptr_t)a.end;
}

typedef struct {
    const char *name;
    attnd_tensor view;
    tensor_span span; // empty if it has no elements, or reaches past any memory
    bool is_output;
} call_tensor;

// Set `count` to 0 to start.
typedef struct {
    int count;
    call_tensor at[MAX_TENSORS];
} tensor_list;

typedef enum { TENSOR_INPUT, TENSOR_OUTPUT } tensor_role;

// Checks a tensor that is not absent, and adds it. The inputs must come first. It refuses an output
// that overlaps itself or another output, which the engine could not see in their copies.
const call_tensor *tensor_list_add(tensor_list *tensors, tensor_role role,
                                   const attnd_tensor *tensor, const char *name, fault *why);

// Lays out a copy without gaps, and leaves its `data` to the caller. A broadcast axis stays one.
bool tensor_plan_copy(const call_tensor *original, attnd_tensor *copy, int64_t *bytes, fault *why);
// Copies between a host tensor and such a copy of it, in either direction.
void tensor_copy(const attnd_tensor *to, const attnd_tensor *from);
