// One request to libattnd, read from Python's objects. It lives on the stack.
//
//   request_begin, request_read_outputs or request_read_gradients, request_run, request_end
//
// All of it needs the GIL. A function that returns false or NULL has raised an exception.
#pragma once

#include "client/python/binding/tensors.h"

// The fields of _call.Call, and the values of its Options.axes.
enum { Q, K, V, MASK, BIAS, SLOPES, SINKS, CU_Q, CU_K, SEED, OPTIONS };
enum { TOKENS_FIRST, HEADS_FIRST, DECODE };

typedef enum {
    FORWARD,
    FORWARD_PAGED,
    FORWARD_DEVICE_PAGES,
    BACKWARD,
    STEP_LAYER,
    PLAN_LAYER
} request_kind;

// The caller sets the first four, and leaves the rest to request_begin.
typedef struct {
    attnd_client *client; // or NULL for this process
    long gpu;             // of the tensors, or -1
    void *stream;
    bool wait; // see attnd_runtime

    long axes;
    attnd_attention attention;
    attnd_gradients gradients;
    attnd_tensor new_k, new_v;
    attnd_runtime runtime;
    attnd_report report;
    int64_t *cu_q, *cu_k; // [offsets]
    size_t offsets;
    attnd_device_offsets on_gpu; // in their place, if it has cu_seqlens_q
    int64_t numbers[2];          // the layout's entries that are not tensors
    attnd_code code;             // set by request_run
} request;

typedef struct {
    PyObject *get_num_threads;
    PyObject *last_error;         // makes the exception for attnd_last_error
    PyObject *allocate, *release; // of PyTorch's caching allocator, on the current GPU
    unsigned long openmp;         // the address of GOMP_parallel in PyTorch's OpenMP library, or 0
} request_hooks;

void requests_configure(const request_hooks *hooks);

// Calls `work` once on each of PyTorch's OpenMP threads, or without those just once. Needs no GIL.
void run_on_torch_threads(void (*work)(void *context), void *context);

// `layout` is a tuple, as module.c says, or NULL for the call's own offsets.
// Call request_end after a failure too.
bool request_begin(request *r, PyObject *call, PyObject *layout);
// These take tuples, as module.c says.
bool request_read_outputs(request *r, PyObject *outputs);
bool request_read_new_keys(request *r, PyObject *inputs);
bool request_read_gradients(request *r, PyObject *inputs, PyObject *outputs);
// Releases the GIL meanwhile. Returns the bytes of the NaN report if there is one, or else None.
PyObject *request_run(request *r, request_kind kind);
void request_end(request *r);
