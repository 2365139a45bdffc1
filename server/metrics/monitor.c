#include "server/metrics/monitor.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/text.h"
#include "server/metrics/health.h"
#include "server/metrics/http.h"
#include "server/metrics/metrics.h"
#include "server/net/listener.h"
#include "server/net/peer.h"
#include "server/store/snapshots.h"

// Scrapers share one rendering of the metrics for this long, which bounds what any number of them
// cost the loop.
#define METRICS_TTL_NS (100 * NS_PER_MS)
// How long the HTTP thread waits for the loop. Health probes queue behind a scrape, and commonly
// give up after a second.
#define LOOP_TIMEOUT_NS (500 * NS_PER_MS)

static struct {
    listener socket; // the HTTP server owns its descriptor
    int64_t started_unix_ns, health_timeout_ns;
    bool shows_names;   // of tenants and caches, to the daemon's user and root
    bool names_for_all; // and to anyone else
    uv_prepare_t heartbeat;
    uv_timer_t wake_timer;
    uv_async_t render_async, folder_check_async;
    uv_work_t folder_check; // tests the snapshot folder; `data` is set while it runs
    fault folder_result;

    pthread_mutex_t lock; // guards the rest
    pthread_cond_t answered;
    rpc_context *attached; // or NULL
    bool render_pending;
    bool with_names; // of the rendering that was last requested
    int64_t requested_ns;
    char *rendered;              // NULL if there was no memory for it
    int64_t folder_requested_ns; // or 0 if no check is pending
    fault folder_error;          // from the last check that finished, if any
} monitor = {.lock = PTHREAD_MUTEX_INITIALIZER};

// ---- The loop thread ----

static bool has_stalled_kernel(const rpc_context *rpc)
{
    for (int i = 0; i < rpc->device_count; i++) {
        const attn_backend *backend = rpc->devices[i].backend;
        if (backend->gpu_count > 0 && backend->gpus->stalled_ns >= monitor.health_timeout_ns)
            return true;
    }
    return false;
}

static void on_iteration(uv_prepare_t *heartbeat)
{
    const rpc_context *rpc = heartbeat->data;
    health_advance(rpc_device_failure(rpc) ? PHASE_FAILED
                   : rpc->stopping         ? PHASE_DRAINING
                                           : PHASE_SERVING);
    health_set_stalled(has_stalled_kernel(rpc));
    health_heartbeat(clock_now_ns() + monitor.health_timeout_ns);
}

// The timer only makes an idle loop iterate, so that the heartbeat goes on.
static void on_wake_timer(uv_timer_t *wake_timer)
{
    (void)wake_timer;
}

static char *render_metrics(const rpc_context *rpc)
{
    pthread_mutex_lock(&monitor.lock);
    bool with_names = monitor.with_names;
    pthread_mutex_unlock(&monitor.lock);
    text_builder rendered;
    if (text_begin(&rendered))
        metrics_write_daemon(rendered.stream, rpc, with_names);
    return text_end(&rendered);
}

// Hands `rendered`, which it takes over, to the HTTP thread.
static void publish(rpc_context *rpc, char *rendered)
{
    pthread_mutex_lock(&monitor.lock);
    free(monitor.rendered);
    monitor.rendered = rendered;
    monitor.attached = rpc;
    monitor.render_pending = false;
    pthread_cond_signal(&monitor.answered);
    pthread_mutex_unlock(&monitor.lock);
}

static void on_render_request(uv_async_t *handle)
{
    if (monitor.attached)
        publish(handle->data, render_metrics(handle->data));
}

static void run_folder_check(uv_work_t *request)
{
    if (snapshot_dir_probe(request->data, &monitor.folder_result))
        monitor.folder_result = (fault){0};
}

static void after_folder_check(uv_work_t *request, int status)
{
    (void)status; // none is ever cancelled
    request->data = NULL;
    pthread_mutex_lock(&monitor.lock);
    monitor.folder_error = monitor.folder_result;
    monitor.folder_requested_ns = 0;
    pthread_cond_signal(&monitor.answered);
    pthread_mutex_unlock(&monitor.lock);
}

// The check runs on libuv's thread pool, so that a hung mount blocks neither the loop nor the HTTP
// thread.
static void on_folder_check_request(uv_async_t *handle)
{
    if (!monitor.attached)
        return;
    monitor.folder_check.data = &monitor.attached->store->snapshots.dir;
    uv_queue_work(handle->loop, &monitor.folder_check, run_folder_check, after_folder_check);
}

bool monitor_attach(rpc_context *rpc, fault *why)
{
    if (!monitor.health_timeout_ns)
        return true;
    int status = uv_async_init(rpc->loop, &monitor.render_async, on_render_request);
    if (status == 0)
        status = uv_async_init(rpc->loop, &monitor.folder_check_async, on_folder_check_request);
    if (status != 0)
        return FAIL(why, FAULT_RESOURCE_EXHAUSTED, "cannot start the monitor: %s",
                    uv_strerror(status));
    monitor.render_async.data = monitor.heartbeat.data = rpc;
    uv_prepare_init(rpc->loop, &monitor.heartbeat);
    uv_prepare_start(&monitor.heartbeat, on_iteration);
    uint64_t period_ms = (uint64_t)max64(monitor.health_timeout_ns / NS_PER_MS / 4, 1);
    uv_timer_init(rpc->loop, &monitor.wake_timer);
    uv_timer_start(&monitor.wake_timer, on_wake_timer, period_ms, period_ms);
    publish(rpc, NULL);
    return true;
}

void monitor_detach(void)
{
    if (!monitor.attached)
        return;
    health_advance(rpc_device_failure(monitor.attached) ? PHASE_FAILED : PHASE_DRAINING);
    health_heartbeat(NO_DEADLINE);
    uv_prepare_stop(&monitor.heartbeat);
    publish(NULL, NULL);
    while (monitor.folder_check.data)
        uv_run(monitor.render_async.loop, UV_RUN_ONCE);
}

// ---- The HTTP thread ----

// Under the lock. The timeout counts from the first request, so a stuck loop or disk delays only
// one response.
static bool wait_for_loop(int64_t requested_ns)
{
    return clock_cond_wait(&monitor.answered, &monitor.lock, requested_ns + LOOP_TIMEOUT_NS);
}

// Under the lock.
static bool wait_for_metrics(bool with_names)
{
    int64_t now_ns = clock_now_ns();
    if (!monitor.render_pending && (!monitor.rendered || monitor.with_names != with_names ||
                                    now_ns - monitor.requested_ns > METRICS_TTL_NS)) {
        monitor.render_pending = true;
        monitor.with_names = with_names;
        monitor.requested_ns = now_ns;
        uv_async_send(&monitor.render_async);
    }
    while (monitor.render_pending && wait_for_loop(monitor.requested_ns))
        continue;
    return !monitor.render_pending && monitor.rendered && monitor.with_names == with_names;
}

// If the loop does not answer, the process's metrics are still written, and tell why.
static bool write_metrics(FILE *body, fault *why)
{
    bool with_names =
        monitor.names_for_all ||
        (monitor.shows_names && peer_check(http_request_socket(), monitor.socket.rights, why));
    pthread_mutex_lock(&monitor.lock);
    if (monitor.attached && wait_for_metrics(with_names))
        fputs(monitor.rendered, body);
    pthread_mutex_unlock(&monitor.lock);
    metrics_write_process(body, monitor.started_unix_ns);
    return true;
}

static bool write_health(FILE *body, fault *why)
{
    fputs("ok\n", body);
    return health_is_alive(why);
}

// Under the lock. While a check is slow but has not timed out, the previous result stands.
static bool check_folder(FILE *body, fault *why)
{
    if (!monitor.attached || !monitor.attached->store->writer)
        return true;
    bool is_required = snapshots_are_required(&monitor.attached->store->snapshots);
    if (!monitor.folder_requested_ns) {
        monitor.folder_requested_ns = clock_now_ns();
        uv_async_send(&monitor.folder_check_async);
    }
    while (monitor.folder_requested_ns && wait_for_loop(monitor.folder_requested_ns))
        continue;
    *why = monitor.folder_error;
    if (monitor.folder_requested_ns &&
        clock_now_ns() - monitor.folder_requested_ns > monitor.health_timeout_ns)
        fault_set(why, FAULT_UNAVAILABLE, "the folder of snapshots does not answer");
    if (why->code)
        fprintf(body, "named sequences cannot be saved: %s\n", why->message);
    return !why->code || !is_required;
}

static bool write_readiness(FILE *body, fault *why)
{
    fputs("ok\n", body);
    pthread_mutex_lock(&monitor.lock);
    bool ready = health_is_ready(why) && check_folder(body, why);
    pthread_mutex_unlock(&monitor.lock);
    return ready;
}

// ---- Opening and closing ----

bool monitor_open(const settings *config, fault *why)
{
    static const http_page pages[] = {{"/metrics", METRICS_CONTENT_TYPE, write_metrics},
                                      {"/healthz", NULL, write_health},
                                      {"/readyz", NULL, write_readiness},
                                      {NULL}};
    listener *socket = &monitor.socket;
    clock_cond_init(&monitor.answered);
    if (!*config->http_listen)
        return true;
    if (!listener_open(socket, config->http_listen, why))
        return false;
    monitor.started_unix_ns = clock_read_ns(CLOCK_REALTIME);
    monitor.health_timeout_ns = max64((int64_t)(config->health_timeout * NS_PER_S), 1);
    monitor.names_for_all = config->metrics_names;
    // A tenant on this host can reach a loopback port, and must not learn the others' names there.
    monitor.shows_names =
        config->metrics_names || (address_is_local(&socket->where) && !*config->tenant_file);
    if (!http_start(socket->descriptor, pages, why))
        return false;
    log_event(LOG_INFO, "metrics and probes are on %s%s", address_format(&socket->where).text,
              monitor.shows_names ? "" : ", without names, since others can read them");
    return true;
}

void monitor_close(void)
{
    listener_unlink(&monitor.socket);
    http_stop();
}
