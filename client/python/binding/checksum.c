#include "client/python/binding/checksum.h"

#include <stdatomic.h>

#ifndef __clang_analyzer__ // which would take minutes over the library's code
#define XXH_INLINE_ALL
#endif
#include <xxhash.h>

#include "client/python/binding/request.h"

#define PIECE_BYTES ((size_t)1 << 20)

typedef struct {
    const char *data;
    size_t bytes;
} span;

typedef struct {
    const span *spans;
    size_t count;
    XXH128_canonical_t *hashes; // [pieces]
    atomic_size_t next;
} hash_job;

static size_t pieces_of(const span *s)
{
    return (s->bytes + PIECE_BYTES - 1) / PIECE_BYTES;
}

static void hash_pieces(void *context)
{
    hash_job *job = context;
    size_t piece = atomic_fetch_add(&job->next, 1);
    size_t first = 0;
    for (const span *s = job->spans; s < job->spans + job->count; first += pieces_of(s++))
        for (; piece < first + pieces_of(s); piece = atomic_fetch_add(&job->next, 1)) {
            size_t start = (piece - first) * PIECE_BYTES;
            size_t bytes = s->bytes - start < PIECE_BYTES ? s->bytes - start : PIECE_BYTES;
            XXH128_canonicalFromHash(&job->hashes[piece], XXH3_128bits(s->data + start, bytes));
        }
}

PyObject *hash_spans(PyObject *module, PyObject *spans)
{
    (void)module;
    hash_job job = {(const span *)PyBytes_AsString(spans)};
    if (!job.spans)
        return NULL;
    job.count = (size_t)PyBytes_Size(spans) / sizeof *job.spans;
    size_t pieces = 0;
    for (size_t i = 0; i < job.count; i++)
        pieces += pieces_of(&job.spans[i]);
    PyObject *hashes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(pieces * sizeof *job.hashes));
    if (!hashes)
        return NULL;
    job.hashes = (XXH128_canonical_t *)PyBytes_AsString(hashes);
    PyThreadState *thread = PyEval_SaveThread();
    run_on_torch_threads(hash_pieces, &job);
    PyEval_RestoreThread(thread);
    return hashes;
}
