// A decode plan: the layers of a mapped cache's decode steps, in a form that a CUDA graph can
// replay. See attnd_decode_plan in attnd.h. It needs no connection, and may outlive its cache's.
#pragma once

#include <pthread.h>
#include <sys/types.h>

#include "attn/cache/step_view.h"
#include "attn/cuda/decode_tables.h"
#include "client/c/mapped/cache.h"

struct attnd_decode_plan {
    atomic_int references; // by the caller, and by the step that it is bound to
    atomic_bool is_bound;
    // Held while a layer is enqueued, and while the tables are closed. Else a layer whose plan
    // kernel found them open could enqueue its append after the step's end had waited for the
    // stream.
    pthread_mutex_t enqueueing;
    pid_t process;
    const attnd_client *client; // only to compare
    attnd_id cache;

    mapped_cache layout;
    int64_t batch_size, max_length;
    kv_view_entry *full;   // [batch_size]: the longest step, for which the host launches
    cuda_decode_row *rows; // [batch_size]: of the bound step
    cuda_decode_tables *tables;
};

// The caller sets `client` and `cache`.
attnd_decode_plan *decode_plan_create(const Attnd__OpenCache *open, local_gpu gpu,
                                      int64_t batch_size, int64_t max_length, fault *why);
// Accepts NULL.
void decode_plan_release(attnd_decode_plan *plan);

bool decode_plan_run_layer(attnd_decode_plan *plan, int64_t layer, const attnd_attention *attention,
                           fault *why);

// Once it has set *bound to the plan, which it may after a failure too, decode_plan_unbind must
// follow. That waits for any layer on another thread and for the stream, and marks the layers that
// have run in the view.
bool decode_plan_bind(attnd_decode_plan *plan, const kv_step_view *step, void *stream,
                      attnd_decode_plan **bound, fault *why);
bool decode_plan_unbind(attnd_decode_plan *plan, kv_step_view *step, fault *why);
