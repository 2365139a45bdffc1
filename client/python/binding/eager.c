#include "client/python/binding/eager.h"

#include "client/python/binding/request.h"

static struct {
    PyObject *observers, *is_grad_enabled;
} package;

void eager_configure(PyObject *observers, PyObject *is_grad_enabled)
{
    package.observers = observers;
    package.is_grad_enabled = is_grad_enabled;
}

// ---- Whether a call can take this path. A false may come with an exception. ----

static bool is_unobserved(void)
{
    bool active = false;
    for (Py_ssize_t i = 0; i < PyTuple_Size(package.observers) && !active; i++) {
        PyObject *answer = PyObject_CallNoArgs(PyTuple_GetItem(package.observers, i));
        active = !answer || PyObject_IsTrue(answer);
        Py_XDECREF(answer);
    }
    return !active;
}

static bool are_plain(PyObject *tuple, Py_ssize_t count)
{
    bool plain = PyTuple_Size(tuple) >= count;
    for (Py_ssize_t i = 0; i < count && plain; i++) {
        PyObject *tensor = PyTuple_GetItem(tuple, i);
        plain = tensor == Py_None || tensor_is_plain(tensor);
    }
    return plain;
}

// A tensor that PyTorch knows to be all zeros has no memory, until the dispatcher gives it some.
static bool has_memory(const attnd_tensor *tensor)
{
    return tensor->rank == 0 || tensor->data;
}

// Whether empty_like(q) is the output that the operator would make: see _new_like there.
static bool out_is_like_q(const request *r)
{
    const attnd_tensor *q = &r->attention.q;
    const attnd_tensor *v = &r->attention.v;
    int last = r->cu_q || r->on_gpu.cu_seqlens_q ? 2 : 3;
    return q->rank == last + 1 && r->attention.k.rank == q->rank && v->rank == q->rank &&
           q->shape[last] == v->shape[last] && q->strides[last] == 1;
}

// Call request_end after a failure too.
static bool begin(request *r, PyObject *place, PyObject *call, PyObject **as_float32)
{
    const attnd_attention *a = &r->attention;
    unsigned long stream;
    int wait;
    r->cu_q = r->cu_k = NULL;
    if (!PyArg_ParseTuple(place, "lkpO", &r->gpu, &stream, &wait, as_float32))
        return false;
    r->client = NULL;
    r->stream = (void *)stream; // NOLINT(performance-no-int-to-ptr)
    r->wait = wait;
    return is_unobserved() && are_plain(call, OPTIONS) && request_begin(r, call, NULL) &&
           has_memory(&a->q) && has_memory(&a->k) && has_memory(&a->v) && has_memory(&a->mask) &&
           has_memory(&a->bias) && has_memory(&a->alibi_slopes) && has_memory(&a->sinks);
}

static bool is_grad_enabled(void)
{
    return take_is(PyObject_CallNoArgs(package.is_grad_enabled), Py_True);
}

static bool autograd_records(PyObject *call)
{
    for (int i = Q; i <= SINKS; i++) {
        PyObject *tensor = PyTuple_GetItem(call, i);
        if (tensor != Py_None && tensor_requires_grad(tensor))
            return is_grad_enabled();
    }
    return false;
}

// ---- Outputs ----

// Takes over the reference to `output`, which is NULL after an exception.
static bool put(PyObject *outputs, int index, PyObject *output)
{
    return output && PyTuple_SetItem(outputs, index, output) == 0;
}

// q's sizes are in libattnd's order, with the tokens first.
static PyObject *new_lse(const attnd_tensor *q, PyObject *as_float32)
{
    const int64_t *rows = q->shape + q->rank - 3;
    int64_t shape[] = {q->shape[0], rows[1], rows[0]};
    return tensor_new(shape + 4 - q->rank, q->rank - 1, as_float32);
}

static PyObject *new_saved(const request *r, PyObject *as_float32)
{
    const attnd_tensor *q = &r->attention.q;
    bool swapped = r->axes == HEADS_FIRST;
    int64_t shape[] = {q->shape[0], q->shape[1 + swapped], q->shape[2 - swapped], q->shape[3]};
    shape[q->rank == 4 ? 3 : 2] += ATTND_SAVED_EXTRA;
    return tensor_new(shape, q->rank, as_float32);
}

// Runs the request if it is `ready`, and else declines it.
static PyObject *finish(request *r, request_kind kind, bool ready, PyObject *outputs)
{
    PyObject *result = NULL;
    if (ready && !PyErr_Occurred()) {
        PyObject *report = request_run(r, kind);
        result = report ? PyTuple_Pack(2, outputs, report) : NULL;
        // The operator has the host plan what the GPU cannot.
        if (!report && r->on_gpu.cu_seqlens_q && r->code == ATTND_UNSUPPORTED &&
            clear_ordinary_exception())
            result = Py_NewRef(Py_None);
        Py_XDECREF(report);
    } else if (clear_ordinary_exception()) {
        result = Py_NewRef(Py_None);
    }
    Py_XDECREF(outputs);
    request_end(r);
    return result;
}

PyObject *eager_forward(PyObject *module, PyObject *const *arguments, Py_ssize_t count)
{
    (void)module;
    if (count != 3)
        return PyErr_Format(PyExc_TypeError, "eager_forward takes 3 arguments");
    PyObject *call = arguments[1];
    PyObject *as_float32;
    request r;
    PyObject *outputs =
        begin(&r, arguments[0], call, &as_float32) && out_is_like_q(&r) ? PyTuple_New(3) : NULL;
    bool ready =
        outputs && put(outputs, 0, tensor_new_like(PyTuple_GetItem(call, Q))) &&
        put(outputs, 1,
            arguments[2] == Py_True ? new_lse(&r.attention.q, as_float32) : Py_NewRef(Py_None)) &&
        put(outputs, 2, autograd_records(call) ? new_saved(&r, as_float32) : Py_NewRef(Py_None)) &&
        request_read_outputs(&r, outputs);
    return finish(&r, FORWARD, ready, outputs);
}

PyObject *eager_backward(PyObject *module, PyObject *const *arguments, Py_ssize_t count)
{
    (void)module;
    if (count != 5)
        return PyErr_Format(PyExc_TypeError, "eager_backward takes 5 arguments");
    static const int inputs[] = {Q, K, V, BIAS, SINKS};
    PyObject *call = arguments[1];
    PyObject *as_float32;
    request r;
    // With grad enabled, the operator records itself, to refuse a second derivative.
    bool ready = begin(&r, arguments[0], call, &as_float32) && are_plain(arguments[2], 3) &&
                 !is_grad_enabled();
    PyObject *outputs = ready ? PyTuple_New(5) : NULL;
    for (int i = 0; i < 5 && ready; i++) {
        bool wanted = i < 3 || arguments[i] == Py_True;
        ready = outputs && put(outputs, i,
                               wanted ? tensor_new_like(PyTuple_GetItem(call, inputs[i]))
                                      : Py_NewRef(Py_None));
    }
    ready = ready && request_read_gradients(&r, arguments[2], outputs) &&
            has_memory(&r.gradients.dout) && has_memory(&r.gradients.dlse);
    return finish(&r, BACKWARD, ready, outputs);
}
