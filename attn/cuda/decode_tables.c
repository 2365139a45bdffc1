#include "attn/cuda/decode_tables.h"

#include <stdlib.h>

#include "attn/cuda/inline_upload.h"
#include "attn/cuda/local_context.h"
#include "attn/cuda/page_ids.h"

#define WORD_BYTES ((int64_t)sizeof(cuda_word))
// The header's int32s: is_open in a word of its own, has_run [layers] and ends [rows].
#define HAS_RUN (WORD_BYTES / (int64_t)sizeof(int32_t))

// Device memory, and the host's copy of it. Both have a whole number of words.
typedef struct {
    void *device, *host;
    int64_t bytes;
} mirror;

struct cuda_decode_tables {
    cuda_local *local;
    cuda_decode_shape shape;
    mirror header; // its device memory is never freed, since a graph may be replayed at any time
    mirror ids;    // [groups, rows, width]
    CUstream stream;
};

static bool send(cuda_inline_upload *upload, const mirror *m, attn_span bytes, fault *why)
{
    int64_t begin = round_down(bytes.begin, WORD_BYTES);
    cuda_copy copy = cuda_flat_copy((char *)m->host + begin, cuda_offset(m->device, begin),
                                    round_up(bytes.end, WORD_BYTES) - begin);
    cuda_transfer transfer = cuda_transfer_of(&copy, 1, true);
    return cuda_inline_upload_add(upload, &transfer, why);
}

static bool send_closed(const cuda_decode_tables *tables, CUstream stream, fault *why)
{
    cuda_inline_upload upload;
    cuda_inline_upload_init(&upload, cuda_local_kernels(tables->local), stream);
    *(int32_t *)tables->header.host = false;
    return send(&upload, &tables->header, (attn_span){0, WORD_BYTES}, why) &&
           cuda_inline_upload_flush(&upload, why);
}

// ---- Creation ----

static bool create_mirror(mirror *m, const cuda_gpu *gpu, int64_t bytes, fault *why)
{
    m->bytes = round_up(bytes, WORD_BYTES);
    return (m->host = allocate(m->bytes, 1, "a decode plan", why)) &&
           (m->device = cuda_gpu_allocate_pages(gpu, m->bytes, why));
}

static bool create_mirrors(cuda_decode_tables *tables, fault *why)
{
    const cuda_gpu *gpu = cuda_local_gpu(tables->local);
    cuda_decode_shape shape = tables->shape;
    return create_mirror(&tables->ids, gpu,
                         shape.groups * shape.rows * shape.width * (int64_t)sizeof(int64_t), why) &&
           create_mirror(&tables->header, gpu,
                         (HAS_RUN + shape.layers + shape.rows) * (int64_t)sizeof(int32_t), why) &&
           send_closed(tables, gpu->page_stream, why) &&
           CUDA(why, cuStreamSynchronize, gpu->page_stream);
}

cuda_decode_tables *cuda_decode_tables_create(cuda_local *local, cuda_decode_shape shape,
                                              fault *why)
{
    cuda_decode_tables *tables = allocate(1, sizeof *tables, "a decode plan", why);
    if (!tables)
        return NULL;
    // Two rows must share no word, since one launch may write both, in any order.
    shape.width = round_up(shape.width, WORD_BYTES / (int64_t)sizeof(int64_t));
    *tables = (cuda_decode_tables){local, shape};
    CUstreamCaptureMode mode;
    if (cuda_local_enter(local, &mode, why) &&
        cuda_local_leave(mode, create_mirrors(tables, why), why))
        return tables;
    cuda_decode_tables_destroy(tables);
    return NULL;
}

void cuda_decode_tables_destroy(cuda_decode_tables *tables)
{
    if (!tables)
        return;
    fault ignored;
    CUstreamCaptureMode mode;
    if (tables->ids.device && cuda_local_enter(tables->local, &mode, &ignored)) {
        cuda_gpu_release_pages(cuda_local_gpu(tables->local), tables->ids.device, &ignored);
        cuda_local_leave(mode, true, &ignored);
    }
    free(tables->ids.host);
    free(tables->header.host);
    free(tables);
}

cuda_device_pages cuda_decode_tables_pages(const cuda_decode_tables *tables, int64_t layer,
                                           int64_t group)
{
    cuda_decode_shape shape = tables->shape;
    int32_t *header = tables->header.device;
    return (cuda_device_pages){
        .ends = header + HAS_RUN + shape.layers,
        .width = shape.width,
        .added = 1,
        .step = {header, header + HAS_RUN + layer,
                 (int64_t *)tables->ids.device + group * shape.rows * shape.width}};
}

// ---- A step ----

// The row starts at entry `first` of the ids. No page has the id 0, with which they start.
static bool send_row(const cuda_decode_tables *tables, cuda_inline_upload *upload, int64_t first,
                     attn_page_table table, int64_t length, fault *why)
{
    first += table.first;
    int64_t count = length / tables->shape.page_size + 1 - table.first;
    attn_span changed =
        cuda_page_ids_update((int64_t *)tables->ids.host + first, count, table.pages, count);
    int64_t size = sizeof(int64_t);
    return changed.begin == changed.end ||
           send(upload, &tables->ids,
                (attn_span){(first + changed.begin) * size, (first + changed.end) * size}, why);
}

static bool send_step(const cuda_decode_tables *tables, const cuda_decode_row *rows, int64_t count,
                      fault *why)
{
    cuda_decode_shape shape = tables->shape;
    cuda_inline_upload upload;
    cuda_inline_upload_init(&upload, cuda_local_kernels(tables->local), tables->stream);
    for (int64_t group = 0; group < shape.groups; group++)
        for (int64_t i = 0; i < count; i++)
            if (!send_row(tables, &upload, (group * shape.rows + i) * shape.width,
                          rows[i].tables[group], rows[i].length, why))
                return false;

    int32_t *header = memset(tables->header.host, 0, (size_t)tables->header.bytes);
    *header = true;
    for (int64_t i = 0; i < shape.rows; i++)
        header[HAS_RUN + shape.layers + i] = i < count ? (int32_t)rows[i].length : -1;
    return send(&upload, &tables->header, (attn_span){0, tables->header.bytes}, why) &&
           cuda_inline_upload_flush(&upload, why);
}

bool cuda_decode_tables_open(cuda_decode_tables *tables, const cuda_decode_row *rows, int64_t count,
                             void *stream, fault *why)
{
    tables->stream = stream;
    CUstreamCaptureMode mode;
    if (!cuda_local_enter(tables->local, &mode, why))
        return false;
    bool ok = send_step(tables, rows, count, why);
    if (!ok) // the device may lack any of the changes
        memset(tables->ids.host, 0, (size_t)tables->ids.bytes);
    return cuda_local_leave(mode, ok, why);
}

// A stream that is being captured would record the closing, and not run it.
static bool close_tables(const cuda_decode_tables *tables, bool *has_run, fault *why)
{
    CUstreamCaptureStatus capture;
    bool is_usable = CUDA(why, cuStreamIsCapturing, tables->stream, &capture) &&
                     capture == CU_STREAM_CAPTURE_STATUS_NONE;
    CUstream stream = is_usable ? tables->stream : cuda_local_gpu(tables->local)->page_stream;
    int32_t *marks = (int32_t *)tables->header.host + HAS_RUN;
    if (!send_closed(tables, stream, why) ||
        !CUDA(why, cuMemcpyDtoHAsync, marks,
              cuda_address((int32_t *)tables->header.device + HAS_RUN),
              (size_t)tables->shape.layers * sizeof *marks, stream) ||
        !CUDA(why, cuStreamSynchronize, stream))
        return false;
    for (int64_t layer = 0; layer < tables->shape.layers; layer++)
        has_run[layer] |= marks[layer] != 0;
    return is_usable || FAIL(why, FAULT_UNSUPPORTED,
                             "a decode plan's step cannot end while its stream is being captured");
}

bool cuda_decode_tables_close(cuda_decode_tables *tables, bool *has_run, fault *why)
{
    CUstreamCaptureMode mode;
    return cuda_local_enter(tables->local, &mode, why) &&
           cuda_local_leave(mode, close_tables(tables, has_run, why), why);
}
