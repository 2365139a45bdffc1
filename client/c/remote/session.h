// The client's side of a session: the calls in flight on a channel, and the state that their
// replies change. A call is one request with its reply.
#pragma once

#include <math.h>

#include "client/c/mapped/steps.h"
#include "client/c/remote/channel.h"
#include "client/c/remote/handles.h"
#include "client/c/remote/staging.h"

// ---- Calls. These take the channel's lock themselves. ----

// A request on the stack, as in REQUEST(drop_cache, DROP_CACHE, .cache = id). The last arguments
// initialise its body, whose other fields have their defaults.
#define REQUEST(member, CASE, ...)                                           \
    (&(Attnd__Request){PROTOBUF_C_MESSAGE_INIT(&attnd__request__descriptor), \
                       .body_case = ATTND__REQUEST__BODY_##CASE,             \
                       .member = &(__typeof__(*(Attnd__Request){0}.member)){ \
                           PROTOBUF_C_MESSAGE_INIT(&attnd__##member##__descriptor), __VA_ARGS__}})

// Seconds in a wire field's unit, rounded up so that a short time never becomes 0, the default.
static inline uint64_t wire_duration(double seconds, double units_per_second)
{
    return (uint64_t)ceil(fmin(seconds * units_per_second, 0x1p52));
}

// What to send when a call is abandoned: freed before its reply, or past its deadline.
typedef enum {
    UNDO_NOTHING,
    UNDO_CANCEL,
    UNDO_CLOSE_SEQUENCE,
    UNDO_DETACH_SEQUENCE,
    UNDO_ABORT_STEP,
    UNDO_EXTEND // only past its deadline: a caller may free the call without waiting for it
} call_undo;

// How to handle a request's reply, or the lack of one.
typedef struct call_spec {
    Attnd__Reply__BodyCase reply_body; // that a successful reply must have; 0 for any
    // Turns a successful reply into the caller's results, under the connection's lock. It may keep
    // the reply by setting *reply to NULL. Optional.
    bool (*read)(const struct call_spec *spec, Attnd__Reply **reply, fault *why);
    void *result;         // for `read`. For OpenCache, the attnd_id that gets the cache's handle
    size_t *result_count; // for `read`, if the result is an array
    call_undo undo;
    uint64_t
        target; // the sequence or step to undo or commit, the region to add, or the cache to drop
    bool must_arrive; // as a close or an abort must: no deadline in the daemon, and no reconnect
} call_spec;

staging *call_staging(attnd_call *call);
void call_discard(attnd_call *call);
// Sends the request. With `async` it hands the call over in *async. Without, it waits for the
// outcome and frees the call. A failure frees the call too.
bool call_submit(attnd_call *call, Attnd__Request *request, attnd_call **async, fault *why);

// The outcome, which lasts as long as the call, or NULL if `timeout_ms` passes first.
const fault *call_wait(attnd_call *call, int timeout_ms);
// Abandons the call if it is not done.
void call_free(attnd_call *call);

// ---- The session, for its connection ----

typedef struct {
    bool inherited; // through a fork: nothing below but `heap` may be touched
    double timeout; // seconds for each request, or 0
    heap *heap;
    _Atomic uint64_t shared_gpus; // bit i is set once the daemon is known to serve cuda:i
    _Atomic bool touch_outputs;   // fault outputs in, so that this process's cgroup pays for them

    channel channel;
    // The channel's lock guards the rest.
    bool closed;                                             // by the user, so it never reconnects
    enum { HELLO_UNSENT, HELLO_SENT, HELLO_ANSWERED } hello; // on this socket
    Attnd__Reply *welcome;                                   // the latest reply to a Hello, or NULL
    frame_header limits;                                     // of a request, from the Welcome
    handle_table handles;
    mapped_set mapped;
    uint64_t last_id;
    block_cache block_cache; // for calls and their frames
} remote_session;

extern const fault remote_session_inherited;

// `opened` has the members that a channel's owner sets, but for its handlers.
void remote_session_init(remote_session *s, channel opened, double timeout, heap *h);
// Its channel must have failed.
void remote_session_destroy(remote_session *s);

// These take the channel's lock.
attnd_call *remote_session_new_call(remote_session *s, call_spec spec, fault *why);
void remote_session_send_region_drops(remote_session *s);
void remote_session_end_layer(remote_session *s, mapped_step *step);
