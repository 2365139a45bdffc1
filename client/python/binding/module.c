// attnd._native.binding: the work of each attention call, from Python's objects to libattnd and
// back. The package reaches the rest of libattnd through ctypes (_library.py).
//
// A request takes (client, gpu, stream, call, inputs, outputs, layout). `client` is the address of
// an attnd_client, or 0 for this process, and `call` is a _call.Call. It returns the bytes of an
// attnd_report if a result is not finite, and otherwise None. An eighth argument is optional, and
// sets attnd_runtime.wait.
//
//   request         inputs               outputs                     layout
//   forward         ()                   out, lse, saved             cu_q, cu_k
//   forward_paged   ()                   out, lse, saved             cu_q, an attnd_pages's address
//   forward_device_pages
//                   new k, new v         out, lse, saved             cu_q, an attnd_device_pages's
//   backward        saved, dout, dlse    dq, dk, dv, dbias, dsinks   cu_q, cu_k
//   step_layer      ()                   out, lse, saved             step, layer
//   plan_layer      ()                   out, lse, saved             a decode plan's address, layer
//
// Offsets are on the CPU. For kernels in this process they may instead be on the call's GPU, both
// contiguous and of one dtype. With forward_device_pages they must be, or None. For fp8 pages, a
// layout may go on with k_scale and v_scale.
#include "client/python/binding/checksum.h"
#include "client/python/binding/eager.h"
#include "client/python/binding/request.h"

static PyObject *run(request_kind kind, PyObject *const *arguments, Py_ssize_t count)
{
    if (count != 7 && count != 8)
        return PyErr_Format(PyExc_TypeError, "a request takes 7 or 8 arguments");
    request r;
    r.client = PyLong_AsVoidPtr(arguments[0]);
    r.gpu = PyLong_AsLong(arguments[1]);
    r.stream = PyLong_AsVoidPtr(arguments[2]);
    r.wait = count == 8 && arguments[7] == Py_True;
    if (PyErr_Occurred())
        return NULL;
    bool ready = request_begin(&r, arguments[3], arguments[6]) &&
                 (kind != FORWARD_DEVICE_PAGES || request_read_new_keys(&r, arguments[4])) &&
                 (kind == BACKWARD ? request_read_gradients(&r, arguments[4], arguments[5])
                                   : request_read_outputs(&r, arguments[5]));
    PyObject *report = ready ? request_run(&r, kind) : NULL;
    request_end(&r);
    return report;
}

#define REQUEST(name, kind)                                                               \
    static PyObject *name(PyObject *module, PyObject *const *arguments, Py_ssize_t count) \
    {                                                                                     \
        (void)module;                                                                     \
        return run(kind, arguments, count);                                               \
    }
REQUEST(forward, FORWARD)
REQUEST(forward_paged, FORWARD_PAGED)
REQUEST(forward_device_pages, FORWARD_DEVICE_PAGES)
REQUEST(backward, BACKWARD)
REQUEST(step_layer, STEP_LAYER)
REQUEST(plan_layer, PLAN_LAYER)

// pack_tensor(name, tensor, gpu): the bytes of an attnd_tensor, which keep nothing alive.
static PyObject *pack_tensor(PyObject *module, PyObject *arguments)
{
    (void)module;
    const char *name;
    PyObject *tensor;
    long gpu;
    attnd_tensor view = {0};
    return PyArg_ParseTuple(arguments, "sOl", &name, &tensor, &gpu) &&
                   tensor_describe(tensor, name, gpu, &view)
               ? PyBytes_FromStringAndSize((const char *)&view, sizeof view)
               : NULL;
}

// The package calls this once, before anything else.
static PyObject *configure(PyObject *module, PyObject *arguments)
{
    (void)module;
    torch_objects torch;
    PyObject *observers;
    PyObject *is_grad_enabled;
    request_hooks hooks;
    if (!PyArg_ParseTuple(arguments, "OOOOOOOOOOOOOOk", &torch.tensor_type, &torch.parameter_type,
                          &torch.int32, &torch.int64, &torch.empty_like, &torch.empty,
                          &torch.dtypes, &torch.refuse_tensor, &observers, &is_grad_enabled,
                          &hooks.get_num_threads, &hooks.last_error, &hooks.allocate,
                          &hooks.release, &hooks.openmp) ||
        !tensors_configure(&torch))
        return NULL;
    Py_INCREF(arguments);
    eager_configure(observers, is_grad_enabled);
    requests_configure(&hooks);
    return Py_NewRef(Py_None);
}

#define FAST(name)                                                \
    {                                                             \
#name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL \
    }

PyMODINIT_FUNC PyInit_binding(void);

PyMODINIT_FUNC PyInit_binding(void)
{
    static PyMethodDef functions[] = {FAST(forward),
                                      FAST(forward_paged),
                                      FAST(forward_device_pages),
                                      FAST(backward),
                                      FAST(step_layer),
                                      FAST(plan_layer),
                                      FAST(eager_forward),
                                      FAST(eager_backward),
                                      {"hash_spans", hash_spans, METH_O},
                                      {"pack_tensor", pack_tensor, METH_VARARGS},
                                      {"configure", configure, METH_VARARGS},
                                      {NULL}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "attnd._native.binding", NULL, -1,
                                     functions};
    return PyModule_Create(&definition);
}
