// Hashes a model's weights on PyTorch's threads, at about the speed of memory.
#pragma once

#include <Python.h>

// hash_spans(spans): `spans` holds a uint64 address and a uint64 size for each span of host memory.
// Returns the XXH3 hashes of the spans' pieces, end to end. They do not depend on the threads.
PyObject *hash_spans(PyObject *module, PyObject *spans);
