#include "client/c/remote/connection.h"

#include <stdlib.h>
#include <unistd.h>

#include "client/c/remote/step_runner.h"

#define DEFAULT_CONNECT_SECONDS 10

struct connection {
    list link; // in all_connections
    daemon_address address;
    credentials credentials;
    remote_session session;
    bool reconnecting; // a thread is reconnecting, without the lock
};

static void lock(connection *c)
{
    pthread_mutex_lock(&c->session.channel.lock);
}

static void unlock(connection *c)
{
    pthread_mutex_unlock(&c->session.channel.lock);
}

// ---- Calls ----

attnd_call *call_create(connection *c, call_spec spec, fault *why)
{
    return connection_check_open(c, why) ? remote_session_new_call(&c->session, spec, why) : NULL;
}

static bool create_and_submit(connection *c, Attnd__Request *request, call_spec spec,
                              attnd_call **async, fault *why)
{
    attnd_call *call = call_create(c, spec, why);
    return call && call_submit(call, request, async, why);
}

// Opens the cache that the request names, if it was last opened on an earlier socket.
static bool reopen_cache(connection *c, Attnd__Request *request, fault *why)
{
    attnd_id handle;
    Attnd__Request *open;
    lock(c);
    bool ok = handles_reopen_request(&c->session.handles, request, &handle, &open, why);
    unlock(c);
    if (!open)
        return ok;

    fault cause;
    ok = create_and_submit(c, open, (call_spec){REPLY(CACHE), .target = handle}, NULL, &cause);
    if (!ok) {
        fault_set(why, cause.code, "cannot open the cache '%s' again: %s", open->open_cache->name,
                  cause.message);
        why->retryable = cause.retryable;
    }
    attnd__request__free_unpacked(open, NULL);
    return ok;
}

bool connection_request(connection *c, Attnd__Request *request, call_spec spec, attnd_call **async,
                        fault *why)
{
    // A request that frees something does not reconnect: a new socket would hold nothing to free.
    return (spec.must_arrive || (connection_ensure_up(c, why) && reopen_cache(c, request, why))) &&
           create_and_submit(c, request, spec, async, why);
}

// ---- Fork ----

static pthread_mutex_t all_connections_lock = PTHREAD_MUTEX_INITIALIZER;
static list all_connections = {&all_connections, &all_connections};

static void before_fork(void)
{
    pthread_mutex_lock(&all_connections_lock);
    LIST_EACH (link, &all_connections)
        lock(CONTAINER_OF(link, connection, link));
    heap_before_fork();
}

static void unlock_all_connections(void)
{
    LIST_EACH (link, &all_connections)
        unlock(CONTAINER_OF(link, connection, link));
    pthread_mutex_unlock(&all_connections_lock);
}

static void after_fork_in_parent(void)
{
    heap_after_fork(false);
    unlock_all_connections();
}

// The child must not write to its parent's sockets, nor keep them open past the parent's death.
static void after_fork_in_child(void)
{
    heap_after_fork(true);
    unlock_all_connections();
    for (list *link; (link = list_take(&all_connections));) {
        connection *c = CONTAINER_OF(link, connection, link);
        c->session.inherited = true;
        mapped_set_disown(&c->session.mapped);
        heap_close(c->session.heap);
        if (c->session.channel.socket.fd >= 0) {
            close(c->session.channel.socket.fd);
            close(c->session.channel.socket.wakeup);
        }
    }
}

static void install_fork_handlers(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

// ---- Connecting, reconnecting and closing ----

static void free_connection(connection *c)
{
    explicit_bzero(&c->credentials, sizeof c->credentials);
    free(c->address.text);
    free(c);
}

connection *connection_create(const char *address, const attnd_options *options, heap *h,
                              fault *why)
{
    connection *c = allocate(1, sizeof *c, "a client", why);
    if (!c)
        return NULL;
    // Connecting and the handshake have a time limit even where other requests have none.
    channel opened = {.connect_seconds =
                          options->timeout > 0 ? options->timeout : DEFAULT_CONNECT_SECONDS};
    if (!credentials_load(&c->credentials, options, why) ||
        !socket_choose_address(&c->address, address, why) ||
        !socket_open(&opened.socket, &c->address, &c->credentials, opened.connect_seconds, why)) {
        why->retryable = why->code == FAULT_UNAVAILABLE;
        free_connection(c);
        return NULL;
    }
    heap_init(h, c->address.is_unix);
    opened.is_local = c->address.is_unix;
    remote_session_init(&c->session, opened, options->timeout, h);

    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_fork_handlers);
    pthread_mutex_lock(&all_connections_lock);
    list_append(&all_connections, &c->link);
    pthread_mutex_unlock(&all_connections_lock);
    return c;
}

bool connection_handshake(connection *c, attnd_call **async, fault *why)
{
    return create_and_submit(c,
                             REQUEST(hello, HELLO, .min_version = PROTOCOL_VERSION,
                                     .max_version = PROTOCOL_VERSION,
                                     .token = c->credentials.token),
                             (call_spec){0}, async, why);
}

// A connection whose first handshake failed never reconnects.
static bool has_ended(const connection *c)
{
    return c->session.closed ||
           (c->session.channel.failure.code != FAULT_NONE && !c->session.welcome);
}

// Opens a new socket and does the handshake. It needs the lock, and releases it while it blocks.
static bool reconnect(connection *c, fault *why)
{
    daemon_socket opened;
    unlock(c);
    bool ok =
        socket_open(&opened, &c->address, &c->credentials, c->session.channel.connect_seconds, why);
    lock(c);
    if (!ok)
        return false;
    channel_await_closed(&c->session.channel);
    if (c->session.closed) {
        socket_close(&opened);
        *why = c->session.channel.failure;
        return false;
    }
    c->session.channel.socket = opened;
    c->session.channel.failure = (fault){FAULT_NONE};

    unlock(c);
    ok = connection_handshake(c, NULL, why);
    lock(c);
    if (!ok)
        channel_fail(&c->session.channel, why);
    return ok;
}

bool connection_ensure_up(connection *c, fault *why)
{
    if (c->session.inherited)
        return connection_check_open(c, why);
    lock(c);
    while (c->reconnecting && !c->session.closed)
        pthread_cond_wait(&c->session.channel.progress, &c->session.channel.lock);
    // Look for a hang-up before sending. Afterwards, no one could tell if the request took effect.
    channel_look_for_hang_up(&c->session.channel);
    bool ok = c->session.channel.failure.code == FAULT_NONE;
    if (!ok && has_ended(c)) {
        *why = c->session.channel.failure;
    } else if (!ok) {
        fault cause;
        c->reconnecting = true;
        ok = reconnect(c, &cause) ||
             FAIL(why, cause.code, "%.150s, and connecting again has failed: %s",
                  c->session.handles.disconnect_cause.message, cause.message);
        why->retryable = !ok && cause.code == FAULT_UNAVAILABLE && !c->session.closed;
        c->reconnecting = false;
        pthread_cond_broadcast(&c->session.channel.progress);
    }
    unlock(c);
    return ok;
}

bool connection_check_open(connection *c, fault *why)
{
    if (c->session.inherited) {
        *why = remote_session_inherited;
        return false;
    }
    lock(c);
    bool ended = has_ended(c);
    if (ended)
        *why = c->session.channel.failure;
    unlock(c);
    return !ended;
}

bool connection_is_up(connection *c)
{
    if (c->session.inherited)
        return false;
    lock(c);
    bool up = c->session.channel.failure.code == FAULT_NONE;
    unlock(c);
    return up;
}

void connection_close(connection *c)
{
    if (c->session.inherited)
        return;
    fault why;
    fault_set(&why, FAULT_UNAVAILABLE, "the client is closed");
    lock(c);
    c->session.closed = true;
    channel_fail(&c->session.channel, &why);
    c->session.channel.failure = why; // also if the socket had failed before
    heap_close(c->session.heap);
    pthread_cond_broadcast(&c->session.channel.progress);
    unlock(c);
}

bool connection_destroy(connection *c)
{
    if (c->session.inherited)
        return false;
    connection_close(c);
    pthread_mutex_lock(&all_connections_lock);
    list_remove(&c->link);
    pthread_mutex_unlock(&all_connections_lock);
    remote_session_destroy(&c->session);
    free_connection(c);
    return true;
}

// ---- Mapped caches ----

bool connection_may_be_private(connection *c)
{
    if (c->session.inherited)
        return false;
    lock(c);
    bool may_be = !c->session.welcome || c->session.welcome->welcome->is_private;
    unlock(c);
    return may_be;
}

bool connection_cache_is_mapped(connection *c, attnd_id cache)
{
    if (c->session.inherited)
        return false;
    lock(c);
    bool is_mapped = handles_is_mapped(&c->session.handles, cache);
    unlock(c);
    return is_mapped;
}

uuid_text connection_cache_gpu(connection *c, attnd_id cache)
{
    if (c->session.inherited || !c->address.is_unix)
        return (uuid_text){""};
    lock(c);
    uuid_text gpu = handles_mapped_gpu(&c->session.handles, cache);
    unlock(c);
    return gpu;
}

Attnd__Request *connection_cache_request(connection *c, attnd_id cache)
{
    lock(c);
    Attnd__Request *open = handles_is_mapped(&c->session.handles, cache)
                               ? handles_open_request(&c->session.handles, cache)
                               : NULL;
    unlock(c);
    return open;
}

uint64_t connection_cache_id(connection *c, attnd_id cache)
{
    lock(c);
    uint64_t id = handles_mapped_id(&c->session.handles, cache);
    unlock(c);
    return id;
}

bool connection_begin_layer(connection *c, attnd_id id, mapped_step **step, fault *why)
{
    *step = NULL;
    if (c->session.inherited)
        return true;
    lock(c);
    bool ok = step_runner_begin(&c->session.channel, &c->session.mapped, id, step, why);
    unlock(c);
    return ok;
}

bool connection_defer_abort(connection *c, attnd_id id)
{
    if (c->session.inherited)
        return false;
    lock(c);
    bool defers = step_runner_defer_abort(&c->session.mapped, id);
    unlock(c);
    return defers;
}

void connection_end_layer(connection *c, mapped_step *step)
{
    remote_session_end_layer(&c->session, step);
}

// ---- Memory that the daemon maps ----

// What the Welcome says of the daemon's GPUs. It is a copy, since a reconnect replaces the Welcome.
typedef struct {
    size_t count;
    uuid_text first;
    bool has_wanted;
} served_gpus;

static bool get_served_gpus(connection *c, const char *wanted, served_gpus *gpus, fault *why)
{
    lock(c);
    const Attnd__Welcome *welcome = c->session.welcome ? c->session.welcome->welcome : NULL;
    *gpus = (served_gpus){welcome ? welcome->n_gpus : 0};
    for (size_t i = 0; i < gpus->count; i++)
        gpus->has_wanted |= strcmp(welcome->gpus[i], wanted) == 0;
    if (gpus->count > 0)
        snprintf(gpus->first.text, sizeof gpus->first.text, "%s", welcome->gpus[0]);
    unlock(c);
    return welcome || INVALID(why, "wait for attnd_connect's call before using a device");
}

bool connection_use_gpu(connection *c, int device, fault *why)
{
    uint64_t bit = device >= 0 && device < MAX_GPUS ? (uint64_t)1 << device : 0;
    if (c->session.shared_gpus & bit)
        return true;
    // The checks that need no CUDA driver come first.
    served_gpus gpus;
    if (!get_served_gpus(c, "", &gpus, why))
        return false;
    if (!c->session.heap->shared)
        return FAIL(why, FAULT_UNSUPPORTED, "device memory is shared only over a Unix socket");
    if (gpus.count == 0)
        return FAIL(why, FAULT_UNSUPPORTED, "the daemon serves no GPU");
    uuid_text uuid;
    if (!gpu_identify(device, &uuid, why) || !get_served_gpus(c, uuid.text, &gpus, why))
        return false;
    if (!gpus.has_wanted)
        return FAIL(why, FAULT_UNSUPPORTED, "cuda:%d is %s, and the daemon serves %s%s", device,
                    uuid.text, gpus.first.text, gpus.count > 1 ? " and others" : "");
    c->session.shared_gpus |= bit;
    return true;
}

bool connection_shares_gpu_memory(const connection *c)
{
    return c->session.shared_gpus != 0;
}

bool connection_check_location(connection *c, location where, fault *why)
{
    return !where.on_gpu ||
           (connection_use_gpu(c, where.device, why) && gpu_check_stream(where.stream, why));
}

bool connection_gpu_uuid(connection *c, int device, uuid_text *uuid, fault *why)
{
    *uuid = (uuid_text){""};
    served_gpus gpus;
    return device == -1 || (connection_ensure_up(c, why) && get_served_gpus(c, "", &gpus, why) &&
                            (gpus.count <= 1 || gpu_identify(device, uuid, why)));
}

bool connection_trim(connection *c, attnd_call **async, fault *why)
{
    heap_trim(c->session.heap);
    // The region updates precede any request, so its reply shows that the daemon has applied them.
    return connection_request(c, REQUEST(get_status, GET_STATUS, .with_activity = false),
                              (call_spec){0}, async, why);
}

bool connection_trim_after_oom(connection *c, location where, const fault *failure)
{
    fault ignored;
    return where.on_gpu && failure->code == FAULT_RESOURCE_EXHAUSTED &&
           connection_trim(c, NULL, &ignored);
}

void connection_send_region_drops(connection *c)
{
    remote_session_send_region_drops(&c->session);
}
