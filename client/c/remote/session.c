#include "client/c/remote/session.h"

#include <unistd.h>

#include "attn/cpu/pages.h"
#include "base/clock.h"
#include "client/c/remote/step_runner.h"

#define BLOCK_CACHE_BYTES (2 * MIB)
// The daemon enforces deadlines, since it knows what has been done. The client's own deadline is
// this much later, for a daemon that does not answer.
#define DEADLINE_GRACE_NS (250 * NS_PER_MS)

struct attnd_call {
    remote_session *session;
    call_spec spec;
    staging tensors;

    Attnd__Request__BodyCase kind;
    uint64_t epoch; // the connection epoch in which it was created, and to which its regions belong
    int64_t deadline_ns;
    uint8_t *frame; // `small_frame`, if it fits there
    uint8_t small_frame[512];
    int64_t frame_bytes;

    // A call is freed once it is in neither queue and the caller has released it.
    channel_request request; // queued until its reply comes or the socket fails
    bool released;
    bool done; // for the caller: `outcome` is final and the results are not touched again
    fault outcome;
};

const fault remote_session_inherited = {
    .code = FAULT_UNAVAILABLE,
    .message = "this client belongs to the parent process; connect again after a fork"};

// ---- Completing calls. Static functions from here on need the lock, unless they take it. ----

static bool read_welcome(remote_session *s, Attnd__Reply **reply, fault *why)
{
    if ((*reply)->body_case != REPLY(WELCOME) || (*reply)->welcome->version != PROTOCOL_VERSION)
        return FAIL(why, FAULT_PROTOCOL, "the daemon did not agree to protocol version %d",
                    PROTOCOL_VERSION);
    const Attnd__Welcome *welcome = (*reply)->welcome;
    if (s->welcome && s->welcome->welcome->instance != welcome->instance) { // it has restarted
        s->handles.last_lost_to_restart = s->handles.last_lost;
        s->shared_gpus = 0;
    }
    channel_free_reply(&s->channel, s->welcome);
    s->limits = (frame_header){welcome->max_message_bytes, welcome->max_payload_bytes};
    s->touch_outputs = welcome->touch_outputs;
    s->hello = HELLO_ANSWERED;
    s->welcome = *reply;
    *reply = NULL;
    return true;
}

static bool read_cache_id(attnd_call *call, const Attnd__CacheStats *opened, fault *why)
{
    handle_table *handles = &call->session->handles;
    if (call->spec.target) { // sent by reopen_cache
        handles_rebind_cache(handles, call->spec.target, opened);
        return true;
    }
    attnd_id handle = handles_add_cache(handles, opened, call->frame + FRAME_HEADER_BYTES,
                                        call->frame_bytes - FRAME_HEADER_BYTES, why);
    *(attnd_id *)call->spec.result = handle;
    return handle != 0;
}

// For a reply that is not an error.
static bool read_reply(attnd_call *call, Attnd__Reply **reply, fault *why)
{
    const call_spec *spec = &call->spec;
    if (spec->reply_body && (*reply)->body_case != spec->reply_body)
        return FAIL(why, FAULT_PROTOCOL, "the daemon's reply has body %d, not %d",
                    (*reply)->body_case, spec->reply_body);
    switch (call->kind) {
    case BODY(HELLO):
        return read_welcome(call->session, reply, why);
    case BODY(OPEN_CACHE):
        return read_cache_id(call, (*reply)->cache, why);
    case BODY(DROP_CACHE):
        handles_remove_cache(&call->session->handles, spec->target);
        return true;
    default:
        return staging_copy_out(&call->tensors, why) &&
               (!spec->read || spec->read(spec, reply, why));
    }
}

// Frees what a call needs only until its reply. It needs the lock only if the call has a frame.
static void release_buffers(attnd_call *call)
{
    staging_release(&call->tensors);
    if (call->frame != call->small_frame)
        block_cache_release(call->frame);
    call->frame = NULL;
    if (call->request.descriptor >= 0)
        close(call->request.descriptor);
    call->request.descriptor = -1;
}

// A freed segment stays on the GPU until the worker unmaps it, so that should come before the
// daemon needs new ones. But it can wait for kernels, so a layer's or a finaliser's request must
// not do it.
static bool trims_mappings(Attnd__Request__BodyCase kind)
{
    return kind == BODY(BEGIN_STEP) || kind == BODY(OPEN_SEQUENCE) ||
           kind == BODY(RESERVE_SEQUENCE) || kind == BODY(OFFLOAD_SEQUENCE) ||
           kind == BODY(GET_STATUS);
}

// Unlike its caller, the mapped steps must learn of a call's end even if it has been abandoned.
static void tell_mapped_steps(const attnd_call *call, const Attnd__Reply *reply)
{
    mapped_set *mapped = &call->session->mapped;
    if (call->kind == BODY(BEGIN_STEP) || call->kind == BODY(COMMIT_STEP))
        mapped_on_reply(mapped, call->spec.target, call->kind, reply);
    else if (call->kind == BODY(OPEN_CACHE) || call->kind == BODY(DROP_CACHE))
        mapped_set_sweep(mapped);
    if (reply && trims_mappings(call->kind))
        mapped_set_trim(mapped);
}

// Ends a call with its reply, which it frees. Without a reply, the outcome is `why`.
static void complete_call(attnd_call *call, Attnd__Reply *reply, const fault *why)
{
    remote_session *s = call->session;
    fault outcome = {FAULT_NONE};
    tell_mapped_steps(call, reply);
    if (!reply) {
        outcome = *why;
    } else if (reply->body_case == REPLY(ERROR)) {
        decode_error_reply(reply->error, &outcome);
        if (call->kind == BODY(ADD_REGION))
            heap_mark_refused(s->heap, call->spec.target, &outcome);
        staging_blame_refused_region(&call->tensors, &outcome);
    } else if (!call->done) {
        read_reply(call, &reply, &outcome);
    }
    channel_free_reply(&s->channel, reply);

    if (!call->done)
        call->outcome = outcome;
    call->done = true;
    list_remove(&call->request.link);
    release_buffers(call);
    pthread_cond_broadcast(&s->channel.progress);
    if (call->released)
        block_cache_release(call);
}

static void on_reply(channel_request *request, Attnd__Reply *reply)
{
    complete_call(CONTAINER_OF(request, attnd_call, request), reply, NULL);
}

// ---- Losing the socket ----

static bool is_idempotent(const attnd_call *call)
{
    switch (call->kind) {
    case BODY(HELLO):
    case BODY(GET_STATUS):
    case BODY(FORWARD):
    case BODY(BACKWARD):
    case BODY(OPEN_CACHE):
    case BODY(GET_CACHE_STATS):
    case BODY(GET_SEQUENCE):
    case BODY(LIST_SEQUENCES):
        return true;
    default:
        return false;
    }
}

// A request that was sent only in part has had no effect, so it can be retried.
static void fail_calls(remote_session *s, list *calls, bool were_sent, const fault *why)
{
    for (list *link; (link = list_take(calls));) {
        attnd_call *call = CONTAINER_OF(link, attnd_call, request.link);
        fault outcome = *why;
        if (were_sent && !is_idempotent(call))
            fault_set(&outcome, why->code, "%.350s; the request may have taken effect",
                      why->message);
        else
            outcome.retryable = why->code == FAULT_UNAVAILABLE && !s->closed;
        complete_call(call, NULL, &outcome);
    }
}

// This comes first, so that the daemon finds the lifelines closed.
static void before_shutdown(channel *ch)
{
    mapped_set_clear(&CONTAINER_OF(ch, remote_session, channel)->mapped);
}

// Fails every call, and starts a new epoch.
static void after_shutdown(channel *ch, const fault *why)
{
    remote_session *s = CONTAINER_OF(ch, remote_session, channel);
    fail_calls(s, &s->channel.unanswered, true, why);
    fail_calls(s, &s->channel.unsent, false, why);

    handles_end_epoch(&s->handles, s->hello == HELLO_ANSWERED ? why : NULL);
    s->hello = HELLO_UNSENT;
    heap_detach_regions(s->heap);
}

// ---- Sending ----

static attnd_call *allocate_call(remote_session *s, call_spec spec, fault *why)
{
    attnd_call *call = block_cache_alloc(&s->block_cache, sizeof *call, "a call", why);
    if (call) {
        call->session = s;
        call->spec = spec;
        call->tensors.heap = s->heap;
        call->epoch = s->handles.epoch;
        call->request.descriptor = -1;
        list_init(&call->request.link);
    }
    return call;
}

// Fails if the socket for which the call was prepared is gone.
static bool check_epoch(const attnd_call *call, bool is_hello, fault *why)
{
    const remote_session *s = call->session;
    if (s->channel.failure.code != FAULT_NONE) {
        *why = s->channel.failure;
        why->retryable = why->code == FAULT_UNAVAILABLE && !s->closed && !call->spec.must_arrive;
        return false;
    }
    return (call->epoch == s->handles.epoch && (is_hello || s->hello != HELLO_UNSENT)) ||
           fail_stale_epoch(why);
}

static struct iovec payload_of(const staging_area *area, int64_t bytes)
{
    return (struct iovec){bytes > 0 ? heap_locate(area->block).memory : NULL, (size_t)bytes};
}

// Frames the request and appends the call to `unsent`.
static bool enqueue(attnd_call *call, Attnd__Request *request, fault *why)
{
    remote_session *s = call->session;
    call->kind = request->body_case;
    bool is_hello = call->kind == BODY(HELLO);
    if (!check_epoch(call, is_hello, why) || !handles_translate(&s->handles, request, why))
        return false;
    uint64_t timeout_us = wire_duration(is_hello ? s->channel.connect_seconds : s->timeout, 1e6);
    call->deadline_ns = timeout_us
                            ? clock_after(timeout_us + DEADLINE_GRACE_NS / NS_PER_US, NS_PER_US)
                            : NO_DEADLINE;
    request->timeout_us = call->spec.must_arrive ? 0 : timeout_us;
    request->id = call->request.id = ++s->last_id;
    mapped_on_request(&s->mapped, request, call->deadline_ns);

    // The daemon hangs up on a frame past its limits, so that is caught here.
    int64_t payload = staging_request_payload(&call->tensors);
    call->frame_bytes = frame_size(&request->base);
    if (call->frame_bytes - FRAME_HEADER_BYTES > s->limits.message_bytes)
        return FAIL(why, FAULT_RESOURCE_EXHAUSTED, "the request has %ld bytes; the limit is %ld",
                    call->frame_bytes - FRAME_HEADER_BYTES, s->limits.message_bytes);
    if (payload > s->limits.payload_bytes)
        return FAIL(why, FAULT_RESOURCE_EXHAUSTED,
                    "the inputs have %ld bytes; the daemon's --max-payload is %ld", payload,
                    s->limits.payload_bytes);
    call->frame =
        call->frame_bytes <= (int64_t)sizeof call->small_frame
            ? call->small_frame
            : block_cache_alloc_dirty(&s->block_cache, call->frame_bytes, "a request", why);
    if (!call->frame)
        return false;
    frame_pack(call->frame, &request->base, payload);
    call->request.frame = (struct iovec){call->frame, (size_t)call->frame_bytes};
    call->request.payload = payload_of(&call->tensors.inputs, payload);
    call->request.reply_payload =
        payload_of(&call->tensors.outputs, staging_reply_payload(&call->tensors));
    list_append(&s->channel.unsent, &call->request.link);
    if (is_hello)
        s->hello = HELLO_SENT;
    return true;
}

// Queues a request that the library makes itself, and that no one waits for. The daemon's state
// depends on it, so if it cannot be queued the socket is failed. It takes ownership of
// `descriptor`, which is that of an AddRegion or a MapCache, or -1.
static void enqueue_internal(remote_session *s, Attnd__Request *request, int descriptor)
{
    fault why;
    call_spec spec = {.target =
                          request->body_case == BODY(ADD_REGION) ? request->add_region->region : 0,
                      .must_arrive = true};
    attnd_call *call = allocate_call(s, spec, &why);
    if (call) {
        call->released = call->done = true;
        call->request.descriptor = descriptor;
        if (enqueue(call, request, &why))
            return;
        block_cache_release(call);
    }
    if (descriptor >= 0)
        close(descriptor);
    channel_fail(&s->channel, &why);
}

// While there is no socket, the updates stay in the heap.
static void enqueue_region_updates(remote_session *s, bool only_dropped)
{
    region_update update;
    while (s->hello != HELLO_UNSENT && heap_take_update(s->heap, only_dropped, &update)) {
        bool on_gpu = update.where.on_gpu;
        uuid_text gpu = on_gpu ? gpu_uuid(update.where.device) : (uuid_text){""};
        enqueue_internal(s,
                         update.descriptor < 0
                             ? REQUEST(drop_region, DROP_REGION, .region = update.region)
                             : REQUEST(add_region, ADD_REGION, .region = update.region,
                                       .gpu = gpu.text, .bytes = on_gpu ? update.bytes : 0),
                         update.descriptor);
    }
}

// A connection maps a cache before its first step there, but on a GPU only once this process runs
// kernels on that GPU.
static void enqueue_mapping(remote_session *s, attnd_id cache)
{
    uint64_t id = s->channel.is_local ? handles_mapped_id(&s->handles, cache) : 0;
    if (!id || mapped_set_has(&s->mapped, id))
        return;
    uuid_text uuid = handles_mapped_gpu(&s->handles, cache);
    local_gpu gpu = local_gpu_find(uuid.text);
    Attnd__Request *open =
        gpu.local || !uuid.text[0] ? handles_open_request(&s->handles, cache) : NULL;
    if (!open)
        return;
    int lifeline = mapped_set_add(&s->mapped, id, open->open_cache, gpu);
    attnd__request__free_unpacked(open, NULL);
    if (lifeline >= 0)
        enqueue_internal(s,
                         REQUEST(map_cache, MAP_CACHE, .cache = cache,
                                 .page_layout = gpu.local ? CUDA_PAGE_LAYOUT : CPU_PAGE_LAYOUT),
                         lifeline);
}

// Ends a call for the caller before its reply has come, and sends the request that undoes it.
// A call that has been released may be freed by the time this returns.
static void abandon(attnd_call *call)
{
    remote_session *s = call->session;
    call->done = true;
    uint64_t target = call->spec.target;
    switch (call->spec.undo) {
    case UNDO_NOTHING:
        return;
    case UNDO_CANCEL:
        enqueue_internal(s, REQUEST(cancel, CANCEL, .request = call->request.id), -1);
        break;
    case UNDO_CLOSE_SEQUENCE:
        enqueue_internal(s, REQUEST(close_sequence, CLOSE_SEQUENCE, .sequence = target), -1);
        break;
    case UNDO_DETACH_SEQUENCE:
        enqueue_internal(s, REQUEST(detach_sequence, DETACH_SEQUENCE, .sequence = target), -1);
        break;
    case UNDO_ABORT_STEP:
        enqueue_internal(s, REQUEST(abort_step, ABORT_STEP, .step = target), -1);
        break;
    case UNDO_EXTEND:
        if (call->released)
            return;
        enqueue_internal(s,
                         REQUEST(extend_sequence, EXTEND_SEQUENCE, .sequence = target,
                                 .position_case = ATTND__EXTEND_SEQUENCE__POSITION_UNDO,
                                 .undo = call->request.id),
                         -1);
        break;
    }
    channel_send(&s->channel);
}

// Does what must precede a request about a step.
static bool prepare_step(remote_session *s, const Attnd__Request *request, fault *why)
{
    if (request->body_case == BODY(BEGIN_STEP))
        enqueue_mapping(s, request->begin_step->cache);
    if (request->body_case == BODY(COMMIT_STEP))
        return step_runner_await_kernels(&s->channel, &s->mapped, request->commit_step->step,
                                         /*commits=*/true, why);
    return request->body_case != BODY(ABORT_STEP) ||
           step_runner_await_kernels(&s->channel, &s->mapped, request->abort_step->step,
                                     /*commits=*/false, why);
}

// ---- The interface for calls ----

attnd_call *remote_session_new_call(remote_session *s, call_spec spec, fault *why)
{
    pthread_mutex_lock(&s->channel.lock);
    attnd_call *call = allocate_call(s, spec, why);
    pthread_mutex_unlock(&s->channel.lock);
    return call;
}

staging *call_staging(attnd_call *call)
{
    return &call->tensors;
}

void call_discard(attnd_call *call)
{
    remote_session *s = call->session;
    release_buffers(call);
    remote_session_send_region_drops(s);
    pthread_mutex_lock(&s->channel.lock);
    block_cache_release(call);
    pthread_mutex_unlock(&s->channel.lock);
}

bool call_submit(attnd_call *call, Attnd__Request *request, attnd_call **async, fault *why)
{
    remote_session *s = call->session;
    if (s->touch_outputs)
        staging_touch_outputs(&call->tensors);
    pthread_mutex_lock(&s->channel.lock);
    enqueue_region_updates(s, /*only_dropped=*/false);
    bool ok = prepare_step(s, request, why) && enqueue(call, request, why);
    if (!ok && call->request.id)
        tell_mapped_steps(call, NULL);
    channel_send(&s->channel);
    pthread_mutex_unlock(&s->channel.lock);
    if (!ok) {
        call_discard(call);
        return false;
    }
    if (async) {
        *async = call;
        return true;
    }
    call_wait(call, -1);
    ok = call->outcome.code == FAULT_NONE;
    if (!ok)
        *why = call->outcome;
    call_free(call);
    return ok;
}

const fault *call_wait(attnd_call *call, int timeout_ms)
{
    remote_session *s = call->session;
    if (s->inherited)
        return &remote_session_inherited;
    int64_t until = timeout_ms < 0 ? NO_DEADLINE : clock_after((uint64_t)timeout_ms, NS_PER_MS);
    until = min64(until, call->deadline_ns);

    pthread_mutex_lock(&s->channel.lock);
    while (!call->done && channel_await_progress(&s->channel, until))
        ;
    if (!call->done && until == call->deadline_ns) {
        channel_fail_unanswered(&s->channel, &call->outcome);
        abandon(call);
    }
    bool done = call->done;
    pthread_mutex_unlock(&s->channel.lock);
    return done ? &call->outcome : NULL;
}

void call_free(attnd_call *call)
{
    remote_session *s = call->session;
    if (s->inherited)
        return;
    pthread_mutex_lock(&s->channel.lock);
    // Other clients may need the pages that the call frees, and its caller may never wait again.
    if (call->spec.must_arrive)
        channel_flush(&s->channel, &call->request);
    if (list_empty(&call->request.link)) {
        block_cache_release(call);
    } else {
        call->released = true;
        if (!call->done)
            abandon(call);
    }
    pthread_mutex_unlock(&s->channel.lock);
}

// ---- The session ----

void remote_session_init(remote_session *s, channel opened, double timeout, heap *h)
{
    static const channel_handlers handlers = {on_reply, before_shutdown, after_shutdown};
    opened.handlers = &handlers;
    *s = (remote_session){.timeout = timeout,
                          .heap = h,
                          .channel = opened,
                          .limits = {FRAME_MAX_MESSAGE_BYTES, INT64_MAX},
                          .block_cache = {BLOCK_CACHE_BYTES}};
    channel_init(&s->channel);
    handles_init(&s->handles);
    mapped_set_init(&s->mapped, &s->block_cache);
}

void remote_session_destroy(remote_session *s)
{
    channel_free_reply(&s->channel, s->welcome);
    channel_destroy(&s->channel);
    handles_destroy(&s->handles);
    block_cache_clear(&s->block_cache);
}

void remote_session_send_region_drops(remote_session *s)
{
    pthread_mutex_lock(&s->channel.lock);
    enqueue_region_updates(s, /*only_dropped=*/true);
    channel_send(&s->channel);
    pthread_mutex_unlock(&s->channel.lock);
}

void remote_session_end_layer(remote_session *s, mapped_step *step)
{
    pthread_mutex_lock(&s->channel.lock);
    attnd_id aborted = step_runner_end(&s->channel, step);
    if (aborted) {
        enqueue_internal(s, REQUEST(abort_step, ABORT_STEP, .step = aborted), -1);
        channel_send(&s->channel);
    }
    pthread_mutex_unlock(&s->channel.lock);
}
