#include "server/store/mappings.h"

#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/closer.h"
#include "base/log.h"
#include "proto/lifeline.h"
#include "server/store/limits.h"

#ifndef SO_PEERPIDFD // of Linux 6.5
#define SO_PEERPIDFD 77
#endif
#ifndef SYS_pidfd_open // of Linux 5.3
#define SYS_pidfd_open 434
#endif

static bool has_hung_up(const cache_mapping *mapping)
{
    return poll(&(struct pollfd){mapping->lifeline, POLLRDHUP}, 1, 0) > 0;
}

// Whether none of the client's kernels can use the cache any more.
static bool has_let_go(const cache_mapping *mapping)
{
    return has_hung_up(mapping) &&
           (mapping->process < 0 || lifeline_has_release(mapping->lifeline) ||
            poll(&(struct pollfd){mapping->process, POLLIN}, 1, 0) > 0);
}

static int socket_option(int socket, int name)
{
    int value = -1;
    getsockopt(socket, SOL_SOCKET, name, &value, &(socklen_t){sizeof value});
    return value;
}

// The daemon writes to it, so its other end must not be some service that trusts the daemon's user.
static bool check_lifeline(int socket, fault *why)
{
    struct sockaddr peer;
    socklen_t size = sizeof peer;
    return (socket_option(socket, SO_DOMAIN) == AF_UNIX &&
            socket_option(socket, SO_TYPE) == SOCK_SEQPACKET &&
            getpeername(socket, &peer, &size) == 0 && size == sizeof(sa_family_t)) ||
           INVALID(why, "MapCache needs one end of a Unix SOCK_SEQPACKET socket pair; send it as "
                        "SCM_RIGHTS with its frame, over a Unix socket");
}

// Before Linux 6.5 this works only for a process that the daemon's PID namespace shows.
static bool open_process(cache_mapping *mapping, quota *limits, fault *why)
{
    struct ucred peer = {0};
    mapping->process = socket_option(mapping->lifeline, SO_PEERPIDFD);
    if (mapping->process < 0 && getsockopt(mapping->lifeline, SOL_SOCKET, SO_PEERCRED, &peer,
                                           &(socklen_t){sizeof peer}) == 0)
        mapping->process = (int)syscall(SYS_pidfd_open, peer.pid, 0);
    return mapping->process >= 0
               ? limits_check_descriptor(limits, mapping->process, why)
               : FAIL_ERRNO(why, FAULT_UNSUPPORTED, "cannot get a pidfd of the client's process");
}

cache_mapping *mapping_find(list *mappings, const kv_cache *cache)
{
    LIST_EACH (link, mappings)
        if (CONTAINER_OF(link, cache_mapping, link)->cache == cache)
            return CONTAINER_OF(link, cache_mapping, link);
    return NULL;
}

bool mapping_add(list *mappings, kv_cache *cache, int lifeline, quota *limits, fault *why)
{
    cache_mapping *earlier = mapping_find(mappings, cache);
    if (earlier && !has_let_go(earlier))
        return INVALID(why, "this connection has mapped the cache already");
    cache_mapping *mapping =
        check_lifeline(lifeline, why) ? allocate(1, sizeof *mapping, "a mapping", why) : NULL;
    if (!mapping)
        return false;
    *mapping = (cache_mapping){
        .cache = cache, .lifeline = fcntl(lifeline, F_DUPFD_CLOEXEC, 0), .process = -1};
    list_init(&mapping->steps);
    list_append(mappings, &mapping->link);
    bool ok = mapping->lifeline >= 0
                  ? limits_check_descriptor(limits, mapping->lifeline, why)
                  : FAIL_ERRNO(why, FAULT_RESOURCE_EXHAUSTED, "cannot keep a lifeline");
    ok = ok && (cache->budget->backend->gpu_count == 0 || open_process(mapping, limits, why));
    mapping_close(ok ? earlier : mapping);
    return ok;
}

bool mapping_send_segments(cache_mapping *mapping, fault *why)
{
    const kv_segments *segments = &mapping->cache->segments;
    for (int64_t i = 0; i < segments->count && kv_segments_are_ready(segments, i); i++) {
        const kv_segment *next = &segments->at[i];
        if (next->address < mapping->sent_end)
            continue;
        if (!lifeline_send(mapping->lifeline, (segment_notice){next->address, next->shared.bytes},
                           next->shared.descriptor))
            return FAIL_ERRNO(why, FAULT_RESOURCE_EXHAUSTED, "cannot send the cache's memory");
        mapping->sent_end = next->address + next->shared.bytes;
    }
    return true;
}

// If the socket is full, the client keeps that memory until it lets go of the cache.
void mapping_send_freed(const cache_mapping *mapping, int64_t address)
{
    if (mapping && address < mapping->sent_end)
        lifeline_send(mapping->lifeline, (segment_notice){address, 0}, -1);
}

void mapping_close(cache_mapping *mapping)
{
    if (!mapping)
        return;
    list_remove(&mapping->link);
    shutdown(mapping->lifeline, SHUT_RDWR); // at once, though the close may come later
    closer_close(mapping->lifeline);
    if (mapping->process >= 0)
        close(mapping->process);
    free(mapping);
}

// ---- After the client's end ----

void mappings_leave_step(list *mappings, kv_step *step)
{
    cache_mapping *mapping = step->in_worker ? mapping_find(mappings, step->cache) : NULL;
    if (mapping && !has_let_go(mapping))
        list_append(&mapping->steps, &step->link);
    else
        kv_step_abort(step);
}

static void on_watch_closed(uv_handle_t *watch)
{
    cache_mapping *mapping = watch->data;
    if (--mapping->watch_count == 0)
        mapping_close(mapping);
}

static void end_orphan(cache_mapping *mapping)
{
    for (list *link; (link = list_take(&mapping->steps));)
        kv_step_abort(CONTAINER_OF(link, kv_step, link));
    quota_release(mapping->connections, 1);
    list_remove(&mapping->link);
    for (int i = 0; i < mapping->watch_count; i++)
        uv_close((uv_handle_t *)&mapping->watches[i], on_watch_closed);
    if (mapping->watch_count == 0)
        mapping_close(mapping);
}

// A worker that leaves segments unread causes an error here, and not just a hang-up.
static void on_closed_or_exited(uv_poll_t *watch, int status, int events)
{
    (void)status, (void)events;
    cache_mapping *mapping = watch->data;
    uv_poll_stop(watch);
    if (watch != mapping->watches || has_let_go(mapping))
        end_orphan(mapping);
}

static int start_watch(cache_mapping *mapping, uv_loop_t *loop, int descriptor, int events)
{
    uv_poll_t *watch = &mapping->watches[mapping->watch_count];
    int status = uv_poll_init(loop, watch, descriptor);
    if (status != 0)
        return status;
    watch->data = mapping;
    mapping->watch_count++;
    return uv_poll_start(watch, events, on_closed_or_exited);
}

void mappings_leave(list *mappings, list *orphans, uv_loop_t *loop, quota *connections)
{
    for (list *link; (link = list_take(mappings));) {
        cache_mapping *mapping = CONTAINER_OF(link, cache_mapping, link);
        if (list_empty(&mapping->steps)) {
            mapping_close(mapping);
            continue;
        }
        list_append(orphans, link);
        mapping->connections = connections;
        quota_add(connections, 1);
        int status = start_watch(mapping, loop, mapping->lifeline, UV_DISCONNECT);
        if (status == 0 && mapping->process >= 0)
            status = start_watch(mapping, loop, mapping->process, UV_READABLE);
        if (status != 0)
            log_event(LOG_WARNING, "a lost step keeps its pages until the daemon stops: %s",
                      uv_strerror(status));
    }
}

void mappings_abandon(list *orphans)
{
    for (list *link; (link = list_take(orphans));) {
        cache_mapping *mapping = CONTAINER_OF(link, cache_mapping, link);
        mapping->cache->segments.keeps_contents = true;
        end_orphan(mapping);
    }
}
