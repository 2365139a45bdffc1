#include "client/c/remote/attention.h"

#include <stdio.h>

static bool stage_inputs(staging *s, const attnd_attention *from, Attnd__Attention *to, fault *why)
{
    return staging_add(s, TENSOR_INPUT, &from->q, "q", &to->q, why) &&
           staging_add(s, TENSOR_INPUT, &from->k, "k", &to->k, why) &&
           staging_add(s, TENSOR_INPUT, &from->v, "v", &to->v, why) &&
           staging_add(s, TENSOR_INPUT, &from->mask, "mask", &to->mask, why) &&
           staging_add(s, TENSOR_INPUT, &from->bias, "bias", &to->bias, why) &&
           staging_add(s, TENSOR_INPUT, &from->alibi_slopes, "alibi_slopes", &to->alibi_slopes,
                       why) &&
           staging_add(s, TENSOR_INPUT, &from->sinks, "sinks", &to->sinks, why);
}

static bool stage_outputs(staging *s, const attnd_attention *from, Attnd__Attention *to, fault *why)
{
    return staging_add(s, TENSOR_OUTPUT, &from->out, "out", &to->out, why) &&
           staging_add(s, TENSOR_OUTPUT, &from->lse, "lse", &to->lse, why) &&
           staging_add(s, TENSOR_OUTPUT, &from->saved, "saved", &to->saved, why);
}

static bool stage_gradients(staging *s, const attnd_attention *attention,
                            const attnd_gradients *from, Attnd__Backward *to, fault *why)
{
    return staging_add(s, TENSOR_INPUT, &attention->saved, "saved", &to->attention->saved, why) &&
           staging_add(s, TENSOR_INPUT, &from->dout, "dout", &to->dout, why) &&
           staging_add(s, TENSOR_INPUT, &from->dlse, "dlse", &to->dlse, why) &&
           staging_add(s, TENSOR_OUTPUT, &from->dq, "dq", &to->dq, why) &&
           staging_add(s, TENSOR_OUTPUT, &from->dk, "dk", &to->dk, why) &&
           staging_add(s, TENSOR_OUTPUT, &from->dv, "dv", &to->dv, why) &&
           staging_add(s, TENSOR_OUTPUT, &from->dbias, "dbias", &to->dbias, why) &&
           staging_add(s, TENSOR_OUTPUT, &from->dsinks, "dsinks", &to->dsinks, why);
}

static void copy_options(const attnd_attention *from, Attnd__Attention *to)
{
    to->optional_scale_case = from->has_scale ? ATTND__ATTENTION__OPTIONAL_SCALE_SCALE
                                              : ATTND__ATTENTION__OPTIONAL_SCALE__NOT_SET;
    to->scale = from->scale;
    to->causal = from->causal;
    to->top_left = from->top_left;
    to->optional_window_left_case = ATTND__ATTENTION__OPTIONAL_WINDOW_LEFT_WINDOW_LEFT;
    to->window_left = from->window_left;
    to->optional_window_right_case = ATTND__ATTENTION__OPTIONAL_WINDOW_RIGHT_WINDOW_RIGHT;
    to->window_right = from->window_right;
    to->softcap = from->softcap;
    to->dropout = from->dropout;
    to->dropout_seed = from->dropout_seed;
    to->k_scale = from->k_scale;
    to->v_scale = from->v_scale;
}

static bool read_nan_report(const call_spec *spec, Attnd__Reply **reply, fault *why)
{
    (void)why;
    attnd_report *to = spec->result;
    *to = (attnd_report){.size = sizeof *to,
                         .found = (*reply)->body_case == ATTND__REPLY__BODY_NON_FINITE};
    if (!to->found)
        return true;
    const Attnd__NonFinite *from = (*reply)->non_finite;
    to->overflow = from->overflow;
    to->sequence = from->sequence;
    to->head = from->head;
    to->row = from->row;
    snprintf(to->tensor, sizeof to->tensor, "%s", from->tensor);
    snprintf(to->culprit, sizeof to->culprit, "%s", from->culprit);
    snprintf(to->message, sizeof to->message, "%s", from->message);
    return true;
}

static bool copy_in(connection *c, staging *s, fault *why)
{
    return connection_check_location(c, s->where, why) &&
           (staging_allocate(s, why) ||
            (connection_trim_after_oom(c, s->where, why) && staging_allocate(s, why))) &&
           staging_copy_in(s, why);
}

// Stages the tensors, fills in `wire`, which is the request's attention field, and submits the
// request. Only a Backward has `gradients`.
static bool attend(connection *c, Attnd__Request *request, Attnd__Attention *wire,
                   const attnd_attention *attention, const attnd_gradients *gradients,
                   attnd_call **async, fault *why)
{
    if (attention->device_seed)
        return FAIL(why, FAULT_UNSUPPORTED, "a daemon cannot read device_seed; pass dropout_seed");
    call_spec spec = {.read = attention->report ? read_nan_report : NULL,
                      .result = attention->report,
                      .undo = UNDO_CANCEL};
    attnd_call *call = connection_ensure_up(c, why) ? call_create(c, spec, why) : NULL;
    if (!call)
        return false;
    staging *s = call_staging(call);
    s->where.stream = attention->stream;
    if (!stage_inputs(s, attention, wire, why) ||
        !(gradients ? stage_gradients(s, attention, gradients, request->backward, why)
                    : stage_outputs(s, attention, wire, why)) ||
        !copy_in(c, s, why)) {
        call_discard(call);
        return false;
    }
    copy_options(attention, wire);
    wire->reply_payload_bytes = staging_reply_payload(s);
    return call_submit(call, request, async, why);
}

bool remote_forward(connection *c, const attnd_attention *attention, batch_layout batch,
                    attnd_call **async, fault *why)
{
    Attnd__Attention wire = ATTND__ATTENTION__INIT;
    Attnd__KeyPages pages = ATTND__KEY_PAGES__INIT;
    if (batch.pages) {
        pages.n_table = batch.pages->sequences * batch.pages->width;
        pages.table = (int64_t *)batch.pages->table;
        pages.n_begins = pages.n_ends = batch.pages->sequences;
        pages.begins = (int64_t *)batch.pages->begins;
        pages.ends = (int64_t *)batch.pages->ends;
    }
    Attnd__Request *request = REQUEST(
        forward, FORWARD, .attention = &wire, .n_cu_seqlens_q = batch.offsets,
        .cu_seqlens_q = (int64_t *)batch.cu_seqlens_q,
        .n_cu_seqlens_k = batch.pages ? 0 : batch.offsets,
        .cu_seqlens_k = (int64_t *)batch.cu_seqlens_k, .pages = batch.pages ? &pages : NULL);
    return attend(c, request, &wire, attention, NULL, async, why);
}

bool remote_backward(connection *c, const attnd_attention *attention,
                     const attnd_gradients *gradients, batch_layout batch, attnd_call **async,
                     fault *why)
{
    Attnd__Attention wire = ATTND__ATTENTION__INIT;
    Attnd__Request *request =
        REQUEST(backward, BACKWARD, .attention = &wire, .n_cu_seqlens_q = batch.offsets,
                .cu_seqlens_q = (int64_t *)batch.cu_seqlens_q, .n_cu_seqlens_k = batch.offsets,
                .cu_seqlens_k = (int64_t *)batch.cu_seqlens_k);
    return attend(c, request, &wire, attention, gradients, async, why);
}

bool remote_step_layer(connection *c, attnd_id step, int64_t layer,
                       const attnd_attention *attention, attnd_call **async, fault *why)
{
    Attnd__Attention wire = ATTND__ATTENTION__INIT;
    Attnd__Request *request =
        REQUEST(run_layer, RUN_LAYER, .step = step, .layer = layer, .attention = &wire);
    return attend(c, request, &wire, attention, NULL, async, why);
}

bool remote_read(connection *c, Attnd__Request *request, const attnd_tensor *k,
                 const attnd_tensor *v, void *stream, attnd_call **async, fault *why)
{
    call_spec spec = {.undo = UNDO_CANCEL};
    attnd_call *call = connection_ensure_up(c, why) ? call_create(c, spec, why) : NULL;
    if (!call)
        return false;
    staging *s = call_staging(call);
    s->where.stream = stream;
    s->via_host = true;
    Attnd__ReadSequence *wire = request->read_sequence;
    if ((k && !staging_add(s, TENSOR_OUTPUT, k, "k", &wire->k, why)) ||
        (v && !staging_add(s, TENSOR_OUTPUT, v, "v", &wire->v, why)) || !copy_in(c, s, why)) {
        call_discard(call);
        return false;
    }
    wire->reply_payload_bytes = staging_reply_payload(s);
    return call_submit(call, request, async, why);
}
