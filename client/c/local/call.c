#include "client/c/local/call.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "client/c/local/cpu.h"

#define INTERRUPT_POLL_NS (50 * NS_PER_MS)

_Static_assert(ATTN_F16 - ATTN_F32 == ATTND_FLOAT16 - ATTND_FLOAT32 &&
                   ATTN_BF16 - ATTN_F32 == ATTND_BFLOAT16 - ATTND_FLOAT32 &&
                   ATTN_BOOL - ATTN_F32 == ATTND_BOOL - ATTND_FLOAT32 &&
                   ATTN_FP8 - ATTN_F32 == ATTND_FLOAT8_E4M3 - ATTND_FLOAT32,
               "the dtypes are in the same order");

// ---- From the public structs to an attn_call ----

static bool find(const local_call *local, const void *memory, location *found, fault *why)
{
    const attnd_runtime *runtime = local->attention->runtime;
    if (!runtime || !runtime->has_device)
        return gpu_locate(memory, found, why);
    *found = (location){true, runtime->device};
    return true;
}

static bool locate(local_call *local, const call_tensor *t, attn_tensor *tensor, fault *why)
{
    location found;
    if (!find(local, t->view.data, &found, why))
        return false;
    tensor->on_device = found.on_gpu;
    return location_add(&local->where, found, t->name, why);
}

static bool overlaps_an_input(const local_call *local, const call_tensor *output)
{
    for (const call_tensor *t = local->originals.at; t < output; t++)
        if (!t->is_output && tensor_spans_overlap(t->span, output->span))
            return true;
    return false;
}

// Gives the tensor that the kernels use, and the memory that it may reach.
static bool place(local_call *local, const call_tensor *t, const attn_tensor *tensor,
                  attnd_tensor *used, tensor_span *span, fault *why)
{
    if (!t->span.begin)
        return INVALID(why, "%s has sizes and strides that reach past any memory", t->name);
    if (t->is_output && !tensor->on_device)
        local->output_bytes += tensor_bytes(&t->view);
    if (!t->is_output || !overlaps_an_input(local, t))
        return true;

    int64_t bytes;
    if (!tensor_plan_copy(t, used, &bytes, why))
        return false;
    used->data = tensor->on_device
                     ? local_gpu_allocate(local->where.device, local->attention, bytes, why)
                     : allocate(bytes, 1, "a copy of an output", why);
    if (!used->data)
        return false;
    local->copies[t - local->originals.at] = *used;
    local->output_bytes += tensor->on_device ? 0 : (double)bytes;
    *span = (tensor_span){used->data, (char *)used->data + bytes};
    return true;
}

static bool add(local_call *local, tensor_role role, const attnd_tensor *given, const char *name,
                const attn_tensor **result, fault *why)
{
    if (tensor_is_absent(given))
        return true;
    attn_tensor *tensor = &local->tensors[local->originals.count];
    local->copies[local->originals.count].data = NULL;
    const call_tensor *t = tensor_list_add(&local->originals, role, given, name, why);
    if (!t)
        return false;

    *tensor = (attn_tensor){.name = name,
                            .dtype = (attn_dtype)(ATTN_F32 + given->dtype - ATTND_FLOAT32),
                            .rank = given->rank};
    attnd_tensor used = *given;
    tensor_span span = t->span;
    if (!tensor_is_empty(given) &&
        !(locate(local, t, tensor, why) && place(local, t, tensor, &used, &span, why)))
        return false;
    memcpy(tensor->shape, used.shape, sizeof used.shape);
    memcpy(tensor->strides, used.strides, sizeof used.strides);
    *result = tensor;
    return attn_tensor_bind(tensor, (char *)span.begin, span.end - span.begin,
                            (uintptr_t)used.data - (uintptr_t)span.begin, why);
}

static bool add_inputs(local_call *local, const attnd_attention *from, fault *why)
{
    attn_call *to = &local->call;
    return add(local, TENSOR_INPUT, &from->q, "q", &to->q, why) &&
           add(local, TENSOR_INPUT, &from->k, "k", &to->k, why) &&
           add(local, TENSOR_INPUT, &from->v, "v", &to->v, why) &&
           add(local, TENSOR_INPUT, &from->mask, "mask", &to->mask, why) &&
           add(local, TENSOR_INPUT, &from->bias, "bias", &to->bias, why) &&
           add(local, TENSOR_INPUT, &from->alibi_slopes, "alibi_slopes", &to->slopes, why) &&
           add(local, TENSOR_INPUT, &from->sinks, "sinks", &to->sinks, why);
}

static bool add_outputs(local_call *local, const attnd_attention *from, fault *why)
{
    attn_call *to = &local->call;
    return add(local, TENSOR_OUTPUT, &from->out, "out", &to->out, why) &&
           add(local, TENSOR_OUTPUT, &from->lse, "lse", &to->lse, why) &&
           add(local, TENSOR_OUTPUT, &from->saved, "saved", &to->saved, why);
}

static bool add_gradients(local_call *local, const attnd_gradients *from, fault *why)
{
    attn_call *to = &local->call;
    return add(local, TENSOR_INPUT, &local->attention->saved, "saved", &to->saved, why) &&
           add(local, TENSOR_INPUT, &from->dout, "dout", &to->d_out, why) &&
           add(local, TENSOR_INPUT, &from->dlse, "dlse", &to->d_lse, why) &&
           add(local, TENSOR_OUTPUT, &from->dq, "dq", &to->dq, why) &&
           add(local, TENSOR_OUTPUT, &from->dk, "dk", &to->dk, why) &&
           add(local, TENSOR_OUTPUT, &from->dv, "dv", &to->dv, why) &&
           add(local, TENSOR_OUTPUT, &from->dbias, "dbias", &to->d_bias, why) &&
           add(local, TENSOR_OUTPUT, &from->dsinks, "dsinks", &to->d_sinks, why);
}

bool local_call_add_input(local_call *local, const attnd_tensor *given, const char *name,
                          const attn_tensor **result, fault *why)
{
    return add(local, TENSOR_INPUT, given, name, result, why);
}

bool local_call_add_device_array(local_call *local, const void *array, size_t alignment,
                                 const char *name, fault *why)
{
    location found;
    return !array || (find(local, array, &found, why) &&
                      ((found.on_gpu && (uintptr_t)array % alignment == 0) ||
                       INVALID(why, "%s is %p; it must be on a GPU, and aligned to %zu bytes", name,
                               array, alignment)) &&
                      location_add(&local->where, found, name, why));
}

bool local_call_init(local_call *local, const attnd_attention *attention,
                     const attnd_gradients *gradients, fault *why)
{
    // The caller may flush subnormals or round another way, which would change the bits.
    fegetmode(&local->callers_mode);
    fesetmode(FE_DFL_MODE);
    local->attention = attention;
    local->where = (location){.stream = attention->stream};
    local->originals.count = 0;
    local->output_bytes = 0;
    local->device_pages = NULL;
    local->resident = NULL;
    local->call = (attn_call){.backward = gradients != NULL,
                              .has_scale = attention->has_scale,
                              .scale = attention->scale,
                              .causal = attention->causal,
                              .top_left = attention->top_left,
                              .window_left = attention->window_left,
                              .window_right = attention->window_right,
                              .softcap = attention->softcap,
                              .dropout = attention->dropout,
                              .seed = attention->dropout_seed,
                              .k_scale = attention->k_scale,
                              .v_scale = attention->v_scale};
    return add_inputs(local, attention, why) &&
           local_call_add_device_array(local, attention->device_seed, sizeof(uint64_t),
                                       "device_seed", why) &&
           (gradients ? add_gradients(local, gradients, why) : add_outputs(local, attention, why));
}

bool local_call_move_to(local_call *local, local_gpu gpu, fault *why)
{
    location *where = &local->where;
    if (where->on_gpu && !gpu.local)
        return FAIL(why, FAULT_UNSUPPORTED, "the daemon serves no GPU");
    if (where->on_gpu && where->device != gpu.device)
        return FAIL(why, FAULT_UNSUPPORTED, "the tensors are on cuda:%d, and the cache on cuda:%d",
                    where->device, gpu.device);
    *where = (location){gpu.local != NULL, gpu.device, where->stream};
    return true;
}

void local_call_end(local_call *local)
{
    for (int i = 0; i < local->originals.count; i++) {
        if (local->copies[i].data && local->tensors[i].on_device)
            local_gpu_release(local->where.device, local->attention, local->copies[i].data);
        else
            free(local->copies[i].data);
    }
    fesetmode(&local->callers_mode);
}

// ---- Running it ----

typedef struct {
    attn_cancel_token token;
    bool (*interrupted)(void);
    pthread_t caller;
    int64_t due_ns;
} interruption;

// Every kernel thread calls this, but only the caller's may ask the runtime.
static fault_code poll_interruption(void *context)
{
    interruption *watch = context;
    if (!pthread_equal(pthread_self(), watch->caller) ||
        clock_read_ns(CLOCK_MONOTONIC_COARSE) < watch->due_ns)
        return FAULT_NONE;
    watch->token.cancelled = watch->interrupted();
    watch->due_ns = clock_read_ns(CLOCK_MONOTONIC_COARSE) + INTERRUPT_POLL_NS;
    return watch->token.cancelled ? FAULT_CANCELLED : FAULT_NONE;
}

void local_publish_nan_report(const attn_nan_report *from, attnd_report *to)
{
    *to = (attnd_report){.size = sizeof *to, .found = from->tensor != NULL};
    if (!to->found)
        return;
    to->overflow = from->overflow;
    to->late = from->late;
    to->sequence = from->sequence;
    to->head = from->head;
    to->row = from->row;
    snprintf(to->tensor, sizeof to->tensor, "%s", from->tensor);
    snprintf(to->culprit, sizeof to->culprit, "%s", from->culprit);
    snprintf(to->message, sizeof to->message, "%s", from->message);
}

// A call with a tensor on the host has waited for its kernels, and so waits for these copies too.
static bool copy_to_outputs(const local_call *local, fault *why)
{
    bool has_host_tensors = false;
    for (int i = 0; i < local->originals.count; i++)
        has_host_tensors |= !local->tensors[i].on_device && local->originals.at[i].span.begin;
    for (int i = 0; i < local->originals.count; i++) {
        const attnd_tensor *output = &local->originals.at[i].view;
        if (!local->copies[i].data)
            continue;
        if (!local->tensors[i].on_device)
            tensor_copy(output, &local->copies[i]);
        else if (!local_gpu_copy(local->where.device, local->attention, output, &local->copies[i],
                                 has_host_tensors, why))
            return false;
    }
    return true;
}

bool local_call_run(local_call *local, const attn_batch *batch, attn_passes passes, fault *why)
{
    const attnd_runtime *runtime = local->attention->runtime;
    interruption watch = {{.deadline_ns = NO_DEADLINE, .context = &watch},
                          runtime ? runtime->interrupted : NULL,
                          pthread_self(),
                          clock_read_ns(CLOCK_MONOTONIC_COARSE) + INTERRUPT_POLL_NS};
    watch.token.poll = watch.interrupted ? poll_interruption : NULL;
    attn_nan_report report;
    report.tensor = NULL;
    bool ok = local->where.on_gpu
                  ? local_gpu_run(local->where.device, batch, passes, local->attention,
                                  local->device_pages, local->resident, &watch.token, &report, why)
                  : local_cpu_run(batch, passes, runtime, local->output_bytes, &watch.token,
                                  &report, why);
    if (!ok || (watch.token.cancelled && !attn_cancel_check(&watch.token, why)) ||
        !copy_to_outputs(local, why))
        return false;
    if (local->attention->report)
        local_publish_nan_report(&report, local->attention->report);
    return true;
}
