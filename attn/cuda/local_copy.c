// A worker's temporary copies of its tensors, on its stream: see local.h.
#include <stdlib.h>

#include "attn/cuda/launch.h"
#include "attn/cuda/local.h"
#include "attn/cuda/local_context.h"

// The caller's stream, between enter and leave. The copy kernel needs no signals.
typedef struct {
    cuda_stream_group group;
    cuda_stream stream;
    CUstreamCaptureMode mode;
} borrowed_stream;

static bool enter(borrowed_stream *b, const cuda_local *local, const cuda_caller *caller,
                  fault *why)
{
    const cuda_gpu *gpu = cuda_local_gpu(local);
    b->group = (cuda_stream_group){.gpu = gpu, .pool = gpu->page_pool};
    b->stream = (cuda_stream){&b->group, caller->stream, .caller = caller};
    return cuda_local_enter(local, &b->mode, why);
}

// Frees the stream's buffers too.
static bool leave(borrowed_stream *b, bool ok, fault *why)
{
    fault later;
    ok = cuda_stream_release_buffers(&b->stream, ok ? why : &later) && ok;
    return cuda_local_leave(b->mode, ok, why);
}

void *cuda_local_allocate(cuda_local *local, const cuda_caller *caller, int64_t bytes, fault *why)
{
    borrowed_stream b;
    cuda_buffer buffer = {0};
    return enter(&b, local, caller, why) &&
                   leave(&b,
                         cuda_stream_reserve(&b.stream, &buffer, bytes, "copies of outputs", why),
                         why)
               ? buffer.memory
               : NULL;
}

void cuda_local_release(cuda_local *local, const cuda_caller *caller, void *memory)
{
    borrowed_stream b;
    fault ignored;
    if (!enter(&b, local, caller, &ignored))
        return;
    b.stream.tensors.memory = memory;
    leave(&b, true, &ignored);
}

static attn_rows rows_of(const attn_grid *grid, int64_t index)
{
    return (attn_rows){cuda_offset(grid->data, index * grid->strides[0]), grid->strides[1],
                       grid->strides[2], grid->strides[3]};
}

bool cuda_local_copy(cuda_local *local, const cuda_caller *caller, const attn_grid *to,
                     const attn_grid *from, int64_t size, fault *why)
{
    borrowed_stream b;
    if (!enter(&b, local, caller, why))
        return false;
    cuda_launcher launcher = {cuda_local_kernels(local)};
    cuda_inline_upload upload;
    cuda_inline_upload_init(&upload, launcher.table, caller->stream);
    b.stream.inline_upload = &upload;

    cuda_copy_list copies = {0};
    const int64_t *shape = to->shape;
    bool ok = true;
    for (int64_t i = 0; i < shape[0] && ok; i++)
        ok = cuda_copy_list_add(
            &copies,
            (cuda_copy){rows_of(from, i), rows_of(to, i), shape[1], shape[2], shape[3], size}, why);
    ok = ok && cuda_launch_copies(&launcher, &b.stream, &copies, why) &&
         (!caller->wait || CUDA(why, cuStreamSynchronize, caller->stream));
    free(copies.at);
    cuda_launcher_free(&launcher);
    return leave(&b, ok, why);
}
