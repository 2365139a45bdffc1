#include "client/python/binding/request.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

// Python sees Ctrl-C only when it is asked, so a wait for the daemon is cut into slices this long.
#define WAIT_MS 50

static request_hooks package;
static void (*openmp)(void (*work)(void *), void *context, unsigned threads, unsigned flags);

// ---- What PyTorch lends to the kernels ----

// The whole team joins, since GNU OpenMP would end the threads that a smaller one left out.
void run_on_torch_threads(void (*work)(void *context), void *context)
{
    if (openmp)
        openmp(work, context, 0, 0);
    else
        work(context);
}

// GNU OpenMP would wait for ever for the parent's threads.
static void forget_openmp(void)
{
    openmp = NULL;
}

// libattnd reports a failure.
static void *allocate_on_gpu(size_t bytes, int device, void *stream)
{
    (void)device;
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *address = PyObject_CallFunction(package.allocate, "nN", (Py_ssize_t)bytes,
                                              PyLong_FromVoidPtr(stream));
    void *memory = address ? PyLong_AsVoidPtr(address) : NULL;
    Py_XDECREF(address);
    PyErr_Clear();
    PyGILState_Release(state);
    return memory;
}

// A signal handler's exception may be set, and stays so.
static void release_on_gpu(void *memory, int device, void *stream)
{
    (void)device, (void)stream;
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *raised[3];
    PyErr_Fetch(&raised[0], &raised[1], &raised[2]);
    Py_XDECREF(PyObject_CallFunction(package.release, "N", PyLong_FromVoidPtr(memory)));
    PyErr_Restore(raised[0], raised[1], raised[2]);
    PyGILState_Release(state);
}

// Runs the signal handlers, which only the main thread may do. Their exception stays set.
static bool run_signal_handlers(void)
{
    if (syscall(SYS_gettid) != getpid())
        return false;
    PyGILState_STATE state = PyGILState_Ensure();
    bool raised = PyErr_CheckSignals() != 0;
    PyGILState_Release(state);
    return raised;
}

void requests_configure(const request_hooks *hooks)
{
    package = *hooks;
    memcpy(&openmp, &hooks->openmp, sizeof openmp);
    pthread_atfork(NULL, NULL, forget_openmp);
}

// ---- From Python's arguments to libattnd's ----

static void swap_axes(attnd_tensor *t, int first)
{
    attnd_tensor before = *t;
    for (int i = 0; i < 2; i++) {
        t->shape[first + i] = before.shape[first + 1 - i];
        t->strides[first + i] = before.strides[first + 1 - i];
    }
}

static void drop_axis(attnd_tensor *t, int axis)
{
    for (t->rank--; axis < t->rank; axis++) {
        t->shape[axis] = t->shape[axis + 1];
        t->strides[axis] = t->strides[axis + 1];
    }
}

static bool read_tensor(const request *r, PyObject *tuple, int index, const char *name,
                        attnd_tensor *to)
{
    PyObject *tensor = PyTuple_GetItem(tuple, index);
    return tensor && tensor_describe(tensor, name, r->gpu, to);
}

// A tensor with a row for each token and head. Making a view in PyTorch would take microseconds.
static bool read_rows(const request *r, PyObject *tuple, int index, const char *name,
                      attnd_tensor *to)
{
    if (!read_tensor(r, tuple, index, name, to))
        return false;
    int token_axis = to == &r->attention.out ? 1 : 2; // in DECODE
    if (r->axes == HEADS_FIRST && to->rank == 4)
        swap_axes(to, 1);
    else if (r->axes == DECODE && to->rank == 4 && to->shape[token_axis] == 1)
        drop_axis(to, token_axis);
    return true;
}

// Python has the LSE in flash-attn's layout, with its heads before its tokens.
static bool read_lse(const request *r, PyObject *tuple, int index, const char *name,
                     attnd_tensor *to)
{
    if (!read_tensor(r, tuple, index, name, to))
        return false;
    if (to->rank >= 2)
        swap_axes(to, to->rank - 2);
    return true;
}

static bool read_options(request *r, PyObject *options)
{
    attnd_attention *to = &r->attention;
    PyObject *scale;
    int causal;
    int top_left;
    if (!PyArg_ParseTuple(options, "Opllpffl", &scale, &causal, &to->window_left, &to->window_right,
                          &top_left, &to->softcap, &to->dropout, &r->axes))
        return false;
    to->causal = causal;
    to->top_left = top_left;
    to->has_scale = scale != Py_None;
    to->scale = to->has_scale ? (float)PyFloat_AsDouble(scale) : 0;
    return !PyErr_Occurred();
}

// Kernels in this process read a seed on their GPU themselves. Any other is read here.
static bool read_seed(request *r, PyObject *seed)
{
    attnd_attention *to = &r->attention;
    if (!r->client && r->gpu >= 0 && (to->device_seed = tensor_int64_on(seed, r->gpu)))
        return true;
    return !PyErr_Occurred() && take_int64(PyNumber_Long(seed), (int64_t *)&to->dropout_seed);
}

static bool read_call(request *r, PyObject *call)
{
    attnd_attention *to = &r->attention;
    PyObject *options = PyTuple_GetItem(call, OPTIONS);
    PyObject *seed = options ? PyTuple_GetItem(call, SEED) : NULL;
    return seed && read_options(r, options) && (seed == Py_None || read_seed(r, seed)) &&
           read_rows(r, call, Q, "q", &to->q) && read_rows(r, call, K, "k", &to->k) &&
           read_rows(r, call, V, "v", &to->v) && read_tensor(r, call, MASK, "mask", &to->mask) &&
           read_tensor(r, call, BIAS, "bias", &to->bias) &&
           read_tensor(r, call, SLOPES, "alibi_slopes", &to->alibi_slopes) &&
           read_tensor(r, call, SINKS, "sinks", &to->sinks);
}

bool request_read_outputs(request *r, PyObject *outputs)
{
    attnd_attention *to = &r->attention;
    return read_rows(r, outputs, 0, "out", &to->out) && read_lse(r, outputs, 1, "lse", &to->lse) &&
           read_rows(r, outputs, 2, "saved", &to->saved);
}

bool request_read_new_keys(request *r, PyObject *inputs)
{
    r->new_k = r->new_v = (attnd_tensor){0};
    return read_tensor(r, inputs, 0, "k", &r->new_k) && read_tensor(r, inputs, 1, "v", &r->new_v);
}

bool request_read_gradients(request *r, PyObject *inputs, PyObject *outputs)
{
    attnd_gradients *to = &r->gradients;
    *to = ATTND_GRADIENTS_INIT;
    return read_rows(r, inputs, 0, "saved", &r->attention.saved) &&
           read_rows(r, inputs, 1, "dout", &to->dout) &&
           read_lse(r, inputs, 2, "dlse", &to->dlse) && read_rows(r, outputs, 0, "dq", &to->dq) &&
           read_rows(r, outputs, 1, "dk", &to->dk) && read_rows(r, outputs, 2, "dv", &to->dv) &&
           read_tensor(r, outputs, 3, "dbias", &to->dbias) &&
           read_tensor(r, outputs, 4, "dsinks", &to->dsinks);
}

// Kernels in this process read offsets on their GPU themselves. The second entry may be a number.
static bool read_device_offsets(request *r, PyObject *cu_q, PyObject *second)
{
    attnd_device_offsets *to = &r->on_gpu;
    if (PyLong_Check(second))
        return take_int64(Py_NewRef(second), &r->numbers[1]);
    size_t count = to->count;
    bool is_int64 = to->is_int64;
    to->cu_seqlens_k =
        second == cu_q ? to->cu_seqlens_q : tensor_integers_on(second, r->gpu, &count, &is_int64);
    if (!PyErr_Occurred() && (!to->cu_seqlens_k || count != to->count || is_int64 != to->is_int64))
        PyErr_Format(PyExc_ValueError, "the offsets differ in length, dtype or device");
    return !PyErr_Occurred();
}

static bool read_layout(request *r, PyObject *layout, int first)
{
    attnd_device_offsets *on_gpu = &r->on_gpu;
    PyObject *cu_q = PyTuple_GetItem(layout, first);
    PyObject *second = cu_q ? PyTuple_GetItem(layout, first + 1) : NULL;
    if (second && !r->client && r->gpu >= 0 && cu_q != Py_None && !PyLong_Check(cu_q) &&
        (on_gpu->cu_seqlens_q =
             tensor_integers_on(cu_q, r->gpu, &on_gpu->count, &on_gpu->is_int64)))
        return read_device_offsets(r, cu_q, second);
    if (PyErr_Occurred())
        return false;

    int64_t **offsets[] = {&r->cu_q, &r->cu_k};
    size_t counts[2] = {0};
    bool ok = true;
    for (int i = 0; i < 2 && ok; i++) {
        PyObject *entry = PyTuple_GetItem(layout, first + i);
        ok = entry && (entry == Py_None ||
                       (PyLong_Check(entry) ? take_int64(Py_NewRef(entry), &r->numbers[i])
                                            : tensor_to_int64(entry, offsets[i], &counts[i])));
    }
    r->offsets = counts[0];
    if (ok && r->cu_k && counts[0] != counts[1])
        return PyErr_Format(PyExc_ValueError, "the offsets differ in length") != NULL;
    return ok;
}

static bool read_scales(request *r, PyObject *layout)
{
    PyObject *skipped;
    return !layout || PyTuple_Size(layout) == 2 ||
           PyArg_ParseTuple(layout, "OOff", &skipped, &skipped, &r->attention.k_scale,
                            &r->attention.v_scale);
}

static bool read_runtime(request *r)
{
    int64_t threads;
    if (!take_int64(PyObject_CallNoArgs(package.get_num_threads), &threads))
        return false;
    r->runtime = (attnd_runtime)ATTND_RUNTIME_INIT;
    r->runtime.threads = (int)threads;
    r->runtime.parallel = openmp ? run_on_torch_threads : NULL;
    r->runtime.interrupted = run_signal_handlers;
    r->runtime.has_device = r->gpu >= 0;
    r->runtime.device = r->runtime.has_device ? (int)r->gpu : 0;
    r->runtime.allocate = allocate_on_gpu;
    r->runtime.release = release_on_gpu;
    r->runtime.wait = r->wait;
    r->attention.runtime = &r->runtime;
    return true;
}

bool request_begin(request *r, PyObject *call, PyObject *layout)
{
    r->attention = ATTND_ATTENTION_INIT;
    r->attention.stream = r->stream;
    r->attention.report = &r->report;
    r->report.size = sizeof r->report;
    r->report.found = false;
    r->cu_q = r->cu_k = NULL;
    r->on_gpu = (attnd_device_offsets)ATTND_DEVICE_OFFSETS_INIT;
    r->numbers[0] = r->numbers[1] = 0;
    return read_call(r, call) && read_layout(r, layout ? layout : call, layout ? 0 : CU_Q) &&
           read_scales(r, layout) && read_runtime(r);
}

void request_end(request *r)
{
    free(r->cu_q);
    free(r->cu_k);
}

// ---- Running it ----

static attnd_code submit(const request *r, request_kind kind, attnd_call **call)
{
    const attnd_attention *attention = &r->attention;
    if (r->on_gpu.cu_seqlens_q) {
        *call = NULL;
        return kind == BACKWARD
                   ? attnd_backward_device_offsets(attention, &r->gradients, &r->on_gpu)
                   // NOLINTNEXTLINE(performance-no-int-to-ptr)
                   : attnd_forward_device_offsets(attention, &r->on_gpu, (void *)r->numbers[1]);
    }
    switch (kind) {
    case FORWARD:
        return attnd_forward(r->client, attention, r->cu_q, r->cu_k, r->offsets, call);
    case FORWARD_PAGED: // NOLINTNEXTLINE(performance-no-int-to-ptr)
        return attnd_forward_paged(r->client, attention, r->cu_q, (void *)r->numbers[1], call);
    case FORWARD_DEVICE_PAGES:
        *call = NULL; // NOLINTNEXTLINE(performance-no-int-to-ptr)
        return attnd_forward_device_pages(attention, (void *)r->numbers[1],
                                          r->new_k.rank ? &r->new_k : NULL,
                                          r->new_v.rank ? &r->new_v : NULL);
    case PLAN_LAYER:
        *call = NULL; // NOLINTNEXTLINE(performance-no-int-to-ptr)
        return attnd_decode_plan_layer((void *)r->numbers[0], r->numbers[1], attention);
    case BACKWARD:
        return attnd_backward(r->client, attention, &r->gradients, r->cu_q, r->cu_k, r->offsets,
                              call);
    default:
        return attnd_step_layer(r->client, (attnd_id)r->numbers[0], r->numbers[1], attention, call);
    }
}

// Without the GIL. A signal handler's exception abandons the call.
static attnd_code submit_and_wait(const request *r, request_kind kind)
{
    attnd_call *call;
    attnd_code code = submit(r, kind, &call);
    if (code == ATTND_OK)
        while ((code = attnd_wait(call, WAIT_MS)) == ATTND_PENDING && !run_signal_handlers())
            continue;
    attnd_call_free(call);
    return code;
}

PyObject *request_run(request *r, request_kind kind)
{
    PyThreadState *thread = PyEval_SaveThread();
    r->code = submit_and_wait(r, kind);
    PyEval_RestoreThread(thread);
    if (PyErr_Occurred()) // a signal handler's
        return NULL;
    if (r->code == ATTND_OK)
        return r->report.found
                   ? PyBytes_FromStringAndSize((const char *)&r->report, sizeof r->report)
                   : Py_NewRef(Py_None);
    PyObject *error = PyObject_CallNoArgs(package.last_error);
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}
