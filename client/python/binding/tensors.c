#include "client/python/binding/tensors.h"

#define MAX_RANK 4
// clang-format off
#define NAMES(X) X(data_ptr) X(dtype) X(get_device) X(is_cpu) X(is_cuda) X(is_neg) X(ndim) \
                 X(requires_grad) X(shape) X(stride)
// clang-format on

static torch_objects torch;
static struct {
#define X(name) PyObject *name;
    NAMES(X)
#undef X
} names;

#define GET(tensor, name) PyObject_GetAttr(tensor, names.name)
#define CALL(tensor, name) PyObject_CallMethodObjArgs(tensor, names.name, NULL)

bool tensors_configure(const torch_objects *given)
{
    torch = *given;
    bool ok = true;
#define X(name) ok = ok && (names.name = PyUnicode_InternFromString(#name));
    NAMES(X)
#undef X
    return ok;
}

// ---- Describing a tensor. A false from these may come without an exception. ----

static bool is_on(PyObject *tensor, long gpu)
{
    int64_t found;
    return gpu < 0 ? take_is(GET(tensor, is_cpu), Py_True)
                   : take_is(GET(tensor, is_cuda), Py_True) &&
                         take_int64(CALL(tensor, get_device), &found) && found == gpu;
}

// Takes over the reference to a tuple of sizes or strides.
static bool take_axes(PyObject *tuple, int64_t *axes, int32_t *rank)
{
    Py_ssize_t count = tuple ? PyTuple_Size(tuple) : 0;
    bool ok = count >= 1 && count <= MAX_RANK;
    for (Py_ssize_t i = 0; i < count && ok; i++)
        ok = (axes[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple, i))) != -1;
    *rank = (int32_t)count;
    Py_XDECREF(tuple);
    return ok;
}

static bool read_dtype(PyObject *tensor, attnd_dtype *to)
{
    PyObject *dtype = GET(tensor, dtype);
    PyObject *code = dtype ? PyDict_GetItem(torch.dtypes, dtype) : NULL;
    Py_XDECREF(dtype);
    *to = code ? (attnd_dtype)PyLong_AsLong(code) : 0;
    return code != NULL;
}

// A sparse or nested tensor raises on one of these.
static bool read_view(PyObject *tensor, attnd_tensor *to)
{
    int64_t address;
    if (!take_is(CALL(tensor, is_neg), Py_False) ||
        !take_axes(GET(tensor, shape), to->shape, &to->rank) ||
        !take_axes(CALL(tensor, stride), to->strides, &to->rank) ||
        !take_int64(CALL(tensor, data_ptr), &address))
        return false;
    to->data = (void *)address; // NOLINT(performance-no-int-to-ptr)
    return true;
}

static bool raise_unless_raised(const char *name)
{
    if (!PyErr_Occurred())
        PyErr_Format(PyExc_TypeError, "attnd cannot read the tensor %s", name);
    return false;
}

bool tensor_describe(PyObject *tensor, const char *name, long gpu, attnd_tensor *to)
{
    if (tensor == Py_None || (PyObject_TypeCheck(tensor, torch.tensor_type) && is_on(tensor, gpu) &&
                              read_dtype(tensor, &to->dtype) && read_view(tensor, to)))
        return true;
    if (clear_ordinary_exception())
        Py_XDECREF(PyObject_CallFunction(torch.refuse_tensor, "sOl", name, tensor, gpu));
    return raise_unless_raised(name);
}

bool tensor_is_plain(PyObject *tensor)
{
    return Py_TYPE(tensor) == torch.tensor_type || Py_TYPE(tensor) == torch.parameter_type;
}

bool tensor_requires_grad(PyObject *plain)
{
    return take_is(GET(plain, requires_grad), Py_True);
}

static bool read_integers(PyObject *tensor, long gpu, attnd_tensor *view, bool *narrow)
{
    *narrow = take_is(GET(tensor, dtype), torch.int32);
    return (*narrow || take_is(GET(tensor, dtype), torch.int64)) && is_on(tensor, gpu) &&
           read_view(tensor, view) && view->rank == 1 && view->data;
}

const void *tensor_integers_on(PyObject *tensor, long gpu, size_t *count, bool *is_int64)
{
    attnd_tensor view;
    bool narrow;
    if (!read_integers(tensor, gpu, &view, &narrow) || (view.shape[0] > 1 && view.strides[0] != 1))
        return NULL;
    *count = (size_t)view.shape[0];
    *is_int64 = !narrow;
    return view.data;
}

bool tensor_to_int64(PyObject *tensor, int64_t **array, size_t *count)
{
    attnd_tensor view;
    bool narrow;
    if (!read_integers(tensor, -1, &view, &narrow))
        return raise_unless_raised("of offsets");
    *count = (size_t)view.shape[0];
    *array = calloc(*count, sizeof **array);
    if (!*array)
        return PyErr_NoMemory() != NULL;
    for (int64_t i = 0; i < view.shape[0]; i++)
        (*array)[i] = narrow ? ((const int32_t *)view.data)[i * view.strides[0]]
                             : ((const int64_t *)view.data)[i * view.strides[0]];
    return true;
}

const uint64_t *tensor_int64_on(PyObject *tensor, long gpu)
{
    int64_t axes;
    int64_t address;
    bool found = is_on(tensor, gpu) && take_is(GET(tensor, dtype), torch.int64) &&
                 take_is(CALL(tensor, is_neg), Py_False) && take_int64(GET(tensor, ndim), &axes) &&
                 axes == 0 && take_int64(CALL(tensor, data_ptr), &address);
    return found ? (const uint64_t *)address : NULL; // NOLINT(performance-no-int-to-ptr)
}

// ---- Making tensors ----

PyObject *tensor_new_like(PyObject *like)
{
    return PyObject_CallFunctionObjArgs(torch.empty_like, like, NULL);
}

PyObject *tensor_new(const int64_t *shape, int rank, PyObject *keywords)
{
    PyObject *sizes = PyTuple_New(rank);
    for (int axis = 0; axis < rank && sizes; axis++) {
        PyObject *size = PyLong_FromLongLong(shape[axis]);
        if (!size || PyTuple_SetItem(sizes, axis, size) != 0)
            Py_CLEAR(sizes);
    }
    PyObject *tensor = sizes ? PyObject_Call(torch.empty, sizes, keywords) : NULL;
    Py_XDECREF(sizes);
    return tensor;
}
