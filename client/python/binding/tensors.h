// Reads PyTorch's tensors through their Python attributes, so that no version of it is linked.
// All of it needs the GIL. A function that returns false has raised an exception.
#pragma once

#include <Python.h>

#include "attnd.h"

// What the package gives to `configure`. The references are never released.
typedef struct {
    PyTypeObject *tensor_type, *parameter_type;
    PyObject *int32, *int64;
    PyObject *empty_like, *empty;
    PyObject *dtypes;        // a dict from torch's to attnd_dtype
    PyObject *refuse_tensor; // (name, tensor, gpu): raises the error that says what is wrong
} torch_objects;

bool tensors_configure(const torch_objects *given);

// `gpu` is what Tensor.get_device must give. None is an absent tensor, and leaves `to` as it is.
bool tensor_describe(PyObject *tensor, const char *name, long gpu, attnd_tensor *to);

// Whether it is of no subclass but Parameter, and so has no dispatch of its own.
bool tensor_is_plain(PyObject *tensor);
bool tensor_requires_grad(PyObject *plain);

// Uninitialised tensors, or NULL after an exception.
PyObject *tensor_new_like(PyObject *like);
PyObject *tensor_new(const int64_t *shape, int rank, PyObject *keywords);

// Copies a CPU tensor of int32 or int64 with one axis. Release *array with free(), also on failure.
bool tensor_to_int64(PyObject *tensor, int64_t **array, size_t *count);

// The address of a contiguous such tensor on that GPU. NULL for any other, or after an exception.
const void *tensor_integers_on(PyObject *tensor, long gpu, size_t *count, bool *is_int64);

// The address of an int64 scalar on that GPU. NULL for any other tensor, or after an exception.
const uint64_t *tensor_int64_on(PyObject *tensor, long gpu);

// Takes over the reference to a result, which is NULL after an exception.
static inline bool take_int64(PyObject *result, int64_t *value)
{
    if (!result)
        return false;
    *value = PyLong_AsLongLong(result);
    Py_DECREF(result);
    return *value != -1 || !PyErr_Occurred();
}

// Likewise, for a result that is compared by identity. False after an exception too.
static inline bool take_is(PyObject *result, const PyObject *expected)
{
    Py_XDECREF(result);
    return result == expected;
}

// Returns false, and leaves it, if the exception is one such as KeyboardInterrupt.
static inline bool clear_ordinary_exception(void)
{
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    PyErr_Clear();
    return true;
}
