// The handlers for attention: Forward, Backward, RunLayer and Cancel. Each of the first three
//
//   1. decodes its message into an attn_call, whose tensors point into the client's regions,
//   2. has the engine validate the call into a batch,
//   3. submits the batch as a job (jobs.h), and
//   4. replies when the job has finished.
#include "server/rpc/commands.h"
#include "server/rpc/tensors.h"

#define OFFSETS(message, field) ((attn_offsets){(message)->field, (int64_t)(message)->n_##field})

// ---- From a message to a call ----

static bool decode_gradients(request_job *req_job, const Attnd__Backward *wire, region *payload,
                             fault *why)
{
    attn_call *call = &req_job->call;
    region *reply = req_job->reply_payload;
    return decode_tensor(req_job, wire->dout, "dout", payload, &call->d_out, why) &&
           decode_tensor(req_job, wire->dlse, "dlse", payload, &call->d_lse, why) &&
           decode_tensor(req_job, wire->dq, "dq", reply, &call->dq, why) &&
           decode_tensor(req_job, wire->dk, "dk", reply, &call->dk, why) &&
           decode_tensor(req_job, wire->dv, "dv", reply, &call->dv, why) &&
           decode_tensor(req_job, wire->dbias, "dbias", reply, &call->d_bias, why) &&
           decode_tensor(req_job, wire->dsinks, "dsinks", reply, &call->d_sinks, why);
}

static bool decode_call(request_job *req_job, const Attnd__Attention *wire, const request *req,
                        fault *why)
{
    if (!wire)
        return INVALID(why, "the request has no attention field");
    if (!allocate_reply(req_job, wire->reply_payload_bytes, why))
        return false;
    attn_call *call = &req_job->call;
    *call = (attn_call){
        .backward = req->message->body_case == ATTND__REQUEST__BODY_BACKWARD,
        .has_scale = wire->optional_scale_case != 0,
        .scale = wire->scale,
        .causal = wire->causal,
        .top_left = wire->top_left,
        .window_left = wire->optional_window_left_case ? wire->window_left : -1,
        .window_right = wire->optional_window_right_case ? wire->window_right : -1,
        .softcap = wire->softcap,
        .dropout = wire->dropout,
        .seed = wire->dropout_seed,
        .k_scale = wire->k_scale,
        .v_scale = wire->v_scale,
        .block_cache = req_job->client->rpc->block_cache,
    };
    region *payload = req->payload;
    region *reply = req_job->reply_payload;
    return decode_tensor(req_job, wire->q, "q", payload, &call->q, why) &&
           decode_tensor(req_job, wire->k, "k", payload, &call->k, why) &&
           decode_tensor(req_job, wire->v, "v", payload, &call->v, why) &&
           decode_tensor(req_job, wire->mask, "mask", payload, &call->mask, why) &&
           decode_tensor(req_job, wire->bias, "bias", payload, &call->bias, why) &&
           decode_tensor(req_job, wire->alibi_slopes, "alibi_slopes", payload, &call->slopes,
                         why) &&
           decode_tensor(req_job, wire->sinks, "sinks", payload, &call->sinks, why) &&
           decode_tensor(req_job, wire->out, "out", reply, &call->out, why) &&
           decode_tensor(req_job, wire->lse, "lse", reply, &call->lse, why) &&
           decode_tensor(req_job, wire->saved, "saved", call->backward ? payload : reply,
                         &call->saved, why) &&
           (!call->backward || decode_gradients(req_job, req->message->backward, payload, why));
}

// ---- From a call to a batch ----

static bool forward_batch(request_job *req_job, const Attnd__Forward *forward, fault *why)
{
    req_job->work.passes.forward = true;
    attn_batch *batch = &req_job->work.batch;
    attn_offsets cu_q = OFFSETS(forward, cu_seqlens_q);
    if (!forward->pages)
        return attn_batch_from_call(batch, &req_job->call, cu_q, OFFSETS(forward, cu_seqlens_k),
                                    why);
    if (forward->n_cu_seqlens_k > 0)
        return INVALID(why, "the request has both pages and cu_seqlens_k; it must have one");
    attn_key_pages pages = {OFFSETS(forward->pages, table), OFFSETS(forward->pages, begins),
                            OFFSETS(forward->pages, ends)};
    // The batch copies the table.
    req_job->metadata_bytes = pages.table.count * (int64_t)sizeof *pages.table.at;
    return attn_batch_from_pages(batch, &req_job->call, cu_q, &pages, why);
}

// ---- From a finished job to a reply ----

// The outputs are already in the client's regions or in the reply's payload. So the message is
// empty, unless it reports a NaN or an infinity.
static void send_reply(const request_job *req_job)
{
    if (req_job->work.result.code != FAULT_NONE) {
        session_refuse(req_job->client, req_job->request_id, &req_job->work.result);
        return;
    }
    const attn_nan_report *report = &req_job->work.report;
    Attnd__NonFinite found = ATTND__NON_FINITE__INIT;
    found.tensor = (char *)report->tensor;
    found.sequence = report->sequence;
    found.head = report->head;
    found.row = report->row;
    found.overflow = report->overflow;
    found.culprit = (char *)report->culprit;
    found.message = (char *)report->message;
    session_send(req_job->client, req_job->request_id,
                 report->tensor ? REPLY_OF(NON_FINITE, .non_finite = &found) : NULL,
                 req_job->reply_payload);
}

// ---- The handlers ----

// Submits the job if it is `valid`. Frees it if it is not, or if the submission is refused.
static bool submit(request_job *req_job, bool valid, fault *why)
{
    if (valid && jobs_submit(req_job, send_reply, why))
        return true;
    jobs_free(req_job);
    return false;
}

bool command_forward(session *client, const request *req, fault *why)
{
    const Attnd__Forward *forward = req->message->forward;
    request_job *req_job = jobs_create(client, req, why);
    if (!req_job)
        return false;
    bool valid =
        decode_call(req_job, forward->attention, req, why) && forward_batch(req_job, forward, why);
    return submit(req_job, valid, why);
}

bool command_backward(session *client, const request *req, fault *why)
{
    const Attnd__Backward *backward = req->message->backward;
    request_job *req_job = jobs_create(client, req, why);
    if (!req_job)
        return false;
    req_job->work.passes.backward = true;
    bool valid =
        decode_call(req_job, backward->attention, req, why) &&
        attn_batch_from_call(&req_job->work.batch, &req_job->call, OFFSETS(backward, cu_seqlens_q),
                             OFFSETS(backward, cu_seqlens_k), why);
    return submit(req_job, valid, why);
}

// A layer appends its k and v to the cache, attends with its q, or both.
bool command_run_layer(session *client, const request *req, fault *why)
{
    const Attnd__RunLayer *run = req->message->run_layer;
    kv_step *step = store_use_step(&client->store_client, run->step, why);
    request_job *req_job = step ? jobs_create(client, req, why) : NULL;
    if (!req_job)
        return false;
    bool valid = decode_call(req_job, run->attention, req, why) &&
                 kv_view_batch(&step->view, run->layer, &req_job->call, &req_job->work.batch, why);
    req_job->work.step = step;
    req_job->work.layer = run->layer;
    req_job->work.passes = (attn_passes){.append = req_job->call.k, .forward = req_job->call.q};
    return submit(req_job, valid, why);
}

bool command_cancel(session *client, const request *req, fault *why)
{
    (void)why; // the request may have been answered meanwhile, which is no error
    jobs_cancel(client, req->message->cancel->request);
    return session_reply(client, req, NULL);
}
