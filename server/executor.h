// The executor: the thread that runs one back end's jobs, in order, away from the loop. A job that
// is cancelled or late leaves the queue without waiting for its turn.
#pragma once

#include <uv.h>

#include "attn/cache/step.h"
#include "base/list.h"

// From submission until `finished` is called, the loop may only set stop.cancelled.
typedef struct job {
    attn_batch batch;
    bool append, forward, backward;
    kv_step *step; // that the batch is a layer of, or NULL
    int64_t layer;
    attn_stop stop;
    fault result; // FAULT_NONE on success
    attn_report report;
    void (*finished)(struct job *job); // on the loop thread
    list link;
} job;

typedef struct executor executor;

executor *executor_start(uv_loop_t *loop, attn_backend *backend, fault *why);
void executor_submit(executor *e, job *work);

// Jobs that are queued or running.
int64_t executor_load(const executor *e);

// Every job must have finished. The memory is freed on the loop's next turn.
void executor_stop(executor *e);
