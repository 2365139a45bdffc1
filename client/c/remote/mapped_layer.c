#include "client/c/remote/mapped_layer.h"

#include "base/clock.h"
#include "client/c/local/call.h"

#define WAIT_SLICE_MS 50

typedef struct {
    connection *connection;
    mapped_step *step;
    bool (*interrupted)(void); // the caller's, or NULL
    bool touch_has_failed;
} running_layer;

// For poll_kernels, which takes no argument.
static _Thread_local running_layer *current;

static bool is_interrupted(const running_layer *layer)
{
    return layer->interrupted && layer->interrupted();
}

// Fails with FAULT_CANCELLED if the caller is interrupted while it waits.
static bool touch(const running_layer *layer, fault *why)
{
    attnd_call *call;
    // It must not reconnect, nor wait for a thread that does.
    if (!connection_request(layer->connection,
                            REQUEST(touch_step, TOUCH_STEP, .step = layer->step->id),
                            (call_spec){.must_arrive = true}, &call, why))
        return false;
    const fault *outcome;
    while (!(outcome = call_wait(call, WAIT_SLICE_MS)) && !is_interrupted(layer))
        continue;
    bool ok = outcome ? outcome->code == FAULT_NONE
                      : FAIL(why, FAULT_CANCELLED, "the call was interrupted");
    if (outcome && !ok)
        *why = *outcome;
    call_free(call);
    return ok;
}

// A step can time out only after a touch is due, so this also finds out whether it has.
static bool touch_if_due(running_layer *layer, fault *why)
{
    mapped_step *step = layer->step;
    int64_t now_ns = clock_now_ns();
    if (layer->touch_has_failed || now_ns - step->touched_ns < step->touch_interval_ns)
        return true;
    layer->touch_has_failed = !touch(layer, why);
    if (!layer->touch_has_failed)
        step->touched_ns = now_ns;
    return !layer->touch_has_failed;
}

// A step is not idle while its kernels run. They may finish even if it has been lost, so only an
// interruption fails this.
static bool keep_alive(running_layer *layer, fault *why)
{
    return touch_if_due(layer, why) || why->code != FAULT_CANCELLED;
}

static bool poll_kernels(void)
{
    return !keep_alive(current, &(fault){0}) || is_interrupted(current);
}

static bool run_batch(local_call *local, kv_step_view *view, int64_t layer, const attn_batch *batch,
                      fault *why)
{
    attn_passes passes = {.append = local->call.k, .forward = local->call.q};
    if (!passes.append)
        return kv_view_check_appended(view, layer, why) &&
               local_call_run(local, batch, passes, why);
    return view->appended[layer] = local_call_run(local, batch, passes, why);
}

static bool run(mapped_step *step, int64_t layer, const attnd_attention *attention, fault *why)
{
    kv_step_view *view = &step->view;
    local_call local;
    attn_batch batch = {0};
    bool ok = local_call_init(&local, attention, NULL, why);
    local.resident = step->resident;
    ok = ok && local_call_move_to(&local, step->gpu, why) &&
         kv_view_batch(view, layer, &local.call, &batch, why) &&
         run_batch(&local, view, layer, &batch, why);
    attn_batch_free(&batch);
    local_call_end(&local);
    return ok;
}

// A layer that fails may have enqueued some of its kernels.
static bool run_in_fence(mapped_step *step, int64_t layer, const attnd_attention *attention,
                         fault *why)
{
    cuda_local *gpu = step->gpu.local;
    if (!gpu)
        return run(step, layer, attention, why);
    if (!cuda_fence_begin(gpu, &step->fence, attention->stream, why))
        return false;
    bool ok = run(step, layer, attention, why);
    fault later;
    return cuda_fence_end(gpu, &step->fence, attention->stream, ok ? why : &later) && ok;
}

bool mapped_layer_run(connection *c, mapped_step *step, int64_t layer,
                      const attnd_attention *attention, fault *why)
{
    attnd_runtime runtime = ATTND_RUNTIME_INIT;
    if (attention->runtime)
        runtime = *attention->runtime;
    running_layer running = {c, step, runtime.interrupted};
    runtime.interrupted = poll_kernels;
    // Empty tensors do not show which device the caller's allocator serves.
    runtime.wait |= step->view.tokens == 0;
    attnd_attention polled = *attention;
    polled.runtime = &runtime;

    running_layer *outer = current;
    current = &running;
    bool ok = touch_if_due(&running, why) && run_in_fence(step, layer, &polled, why) &&
              keep_alive(&running, why);
    current = outer;
    connection_end_layer(c, step);
    return ok;
}
