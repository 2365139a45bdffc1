#include "server/connection.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "proto/frame.h"
#include "server/decode.h"
#include "server/log.h"

#define MAX_HELLO_BYTES (4 * KIB)
// Descriptors that have come ahead of their AddRegion.
#define MAX_DESCRIPTORS 16
// A client that leaves this much unread is not read from either.
#define MAX_UNSENT_REPLIES 4096
#define MAX_UNSENT_BYTES (64 * MIB)
// Once a turn of the loop has lasted this long, pipelined requests leave room for other clients.
#define TURN_MS 5

typedef struct {
    union {
        uv_handle_t handle;
        uv_stream_t stream;
        uv_pipe_t pipe;
        uv_tcp_t tcp;
    };
    uv_shutdown_t shutdown;
    enum {
        OPEN,
        FLUSHING,  // sending the last replies
        LINGERING, // until TCP has delivered them
        CLOSING,   // waiting for libuv
        CLOSED,    // waiting for jobs
    } state;
    bool reading;
    int64_t unsent_replies;
    session session;
    void (*ended)(service *shared);

    frame_buffer input;
    int64_t input_wanted; // to complete the next header or message
    arena arena;
    request incoming; // decoded, if `message` is set, and waiting for its payload or its turn
    int64_t payload_received;
    int descriptors[MAX_DESCRIPTORS];
    int descriptor_count;
} connection;

typedef struct {
    uv_write_t write;
    region *payload;
    uint8_t frame[];
} outgoing;

static connection *connection_of(session *client)
{
    return CONTAINER_OF(client, connection, session);
}

static void advance(connection *c);

// ---- Closing ----

static void free_if_done(connection *c)
{
    if (c->state != CLOSED || c->session.job_count > 0)
        return;
    service *shared = c->session.service;
    void (*ended)(service *) = c->ended;
    session_end(&c->session);
    for (int i = 0; i < c->descriptor_count; i++)
        close(c->descriptors[i]);
    region_release(c->incoming.payload);
    arena_destroy(&c->arena);
    free(c->input.data);
    free(c);
    ended(shared);
}

static void on_closed(uv_handle_t *handle)
{
    connection *c = handle->data;
    c->state = CLOSED;
    free_if_done(c);
}

static void close_now(connection *c)
{
    if (c->state >= CLOSING)
        return;
    c->state = CLOSING;
    session_cancel_jobs(&c->session);
    uv_close(&c->handle, on_closed);
}

// Closing a TCP socket that then receives something resets it, and loses what it had yet to send.
static void close_if_delivered(connection *c)
{
    int descriptor;
    int undelivered = 0; // the end of the stream counts as a byte
    if (c->handle.type != UV_TCP || uv_fileno(&c->handle, &descriptor) != 0 ||
        ioctl(descriptor, SIOCOUTQ, &undelivered) != 0 || undelivered <= 1)
        close_now(c);
}

static void on_flushed(uv_shutdown_t *shutdown, int status)
{
    connection *c = shutdown->handle->data;
    if (status != 0) {
        close_now(c);
    } else if (c->state == FLUSHING) {
        c->state = LINGERING;
        close_if_delivered(c);
    }
}

static void close_after_replies(connection *c)
{
    if (c->state != OPEN)
        return;
    c->state = FLUSHING;
    uv_read_stop(&c->stream);
    if (uv_shutdown(&c->shutdown, &c->stream, on_flushed) != 0)
        close_now(c);
}

// For a fault after which the stream cannot be trusted to be at a frame's start.
static void hang_up(connection *c, const fault *why)
{
    session_refuse(&c->session, 0, why);
    session_cancel_jobs(&c->session);
    close_after_replies(c);
}

void connection_drain(session *client)
{
    advance(connection_of(client));
}

void connection_abandon(session *client)
{
    close_now(connection_of(client));
}

void connection_check_alive(session *client)
{
    connection *c = connection_of(client);
    struct pollfd end = {.events = POLLRDHUP};
    bool deaf = c->state == LINGERING || (c->state == OPEN && !c->reading);
    if (deaf && uv_fileno(&c->handle, &end.fd) == 0 && poll(&end, 1, 0) > 0)
        close_now(c);
    else if (c->state == LINGERING)
        close_if_delivered(c);
}

// ---- Writing ----

static void on_written(uv_write_t *write, int status)
{
    connection *c = write->handle->data;
    outgoing *sent = CONTAINER_OF(write, outgoing, write);
    region_release(sent->payload);
    free(sent);
    c->unsent_replies--;
    if (status != 0)
        close_now(c);
    else if (!c->reading)
        advance(c);
}

static void send_reply(session *client, const Attnd__Reply *reply, region *payload)
{
    connection *c = connection_of(client);
    if (c->state != OPEN)
        return;
    size_t size = (size_t)frame_size(&reply->base);
    outgoing *out = malloc(sizeof *out + size);
    if (!out) {
        log_event(LOG_WARNING, "dropped a client: out of memory for its reply");
        close_now(c);
        return;
    }
    frame_pack(out->frame, &reply->base, region_bytes(payload));
    // Not uv_buf_init, whose length has 32 bits.
    uv_buf_t parts[] = {
        {.base = (char *)out->frame, .len = size},
        {.base = payload ? payload->memory : NULL, .len = (size_t)region_bytes(payload)}};
    if (uv_write(&out->write, &c->stream, parts, payload ? 2 : 1, on_written) != 0) {
        free(out);
        close_now(c);
        return;
    }
    out->payload = region_retain(payload);
    c->unsent_replies++;
}

// ---- Reading ----

static void free_handle(uv_handle_t *handle)
{
    free(handle);
}

// libuv hands a received descriptor over only as a stream, and closes it with that stream. It does
// not mind that a memfd is no socket. Its own queue is unbounded and makes a paused connection
// spin, so this empties it after every read.
static bool collect_descriptors(connection *c, fault *why)
{
    while (c->handle.type == UV_NAMED_PIPE && uv_pipe_pending_count(&c->pipe) > 0) {
        if (c->descriptor_count == MAX_DESCRIPTORS)
            return FAIL(why, FAULT_PROTOCOL, "over %d descriptors came without their AddRegion",
                        MAX_DESCRIPTORS);
        uv_pipe_t *carrier = allocate(1, sizeof *carrier, "a descriptor", why);
        if (!carrier)
            return false;
        uv_pipe_init(c->handle.loop, carrier, 0);
        int descriptor = -1;
        if (uv_accept(&c->stream, (uv_stream_t *)carrier) == 0 &&
            uv_fileno((uv_handle_t *)carrier, &descriptor) == 0)
            descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
        uv_close((uv_handle_t *)carrier, free_handle);
        if (descriptor < 0)
            return FAIL(why, FAULT_RESOURCE_EXHAUSTED, "the daemon cannot take a descriptor");
        c->descriptors[c->descriptor_count++] = descriptor;
    }
    return true;
}

static int take_descriptor(connection *c)
{
    if (c->descriptor_count == 0)
        return -1;
    int descriptor = c->descriptors[0];
    memmove(c->descriptors, c->descriptors + 1, (size_t)--c->descriptor_count * sizeof(int));
    return descriptor;
}

// Decodes the next message into c->incoming, if it has all arrived.
static bool decode_next(connection *c, fault *why)
{
    c->input_wanted = FRAME_HEADER_BYTES;
    if (frame_buffer_length(&c->input) < c->input_wanted)
        return true;
    const uint8_t *bytes = c->input.data + c->input.begin;
    frame_header limits = {FRAME_MAX_MESSAGE_BYTES, c->session.service->max_payload};
    frame_header header;
    if (!frame_header_parse(bytes, c->session.greeted ? limits : (frame_header){MAX_HELLO_BYTES, 0},
                            &header, why))
        return false;
    c->input_wanted += header.message_bytes;
    if (frame_buffer_length(&c->input) < c->input_wanted)
        return true;

    const Attnd__Request *message =
        decode_request(&c->arena, bytes + FRAME_HEADER_BYTES, header.message_bytes, why);
    if (!message)
        return false;
    if (message->id == 0)
        return FAIL(why, FAULT_PROTOCOL, "a request has the id 0, which is reserved");
    region *payload = header.payload_bytes ? region_allocate(header.payload_bytes, why) : NULL;
    if (header.payload_bytes && !payload)
        return false;

    c->input.begin += c->input_wanted;
    c->incoming = (request){
        .message = message,
        .payload = payload,
        .descriptor = -1,
        .deadline_ns =
            message->timeout_us ? clock_after(message->timeout_us, NS_PER_US) : NO_DEADLINE,
    };
    c->payload_received =
        payload ? frame_buffer_drain(&c->input, payload->memory, payload->bytes) : 0;
    return true;
}

static int64_t payload_missing(const connection *c)
{
    return region_bytes(c->incoming.payload) - c->payload_received;
}

// A reply that has been written calls us back on the loop's next turn.
static bool should_give_way(const connection *c)
{
    return c->unsent_replies > 0 && uv_stream_get_write_queue_size(&c->stream) == 0 &&
           uv_hrtime() / NS_PER_MS > uv_now(c->handle.loop) + TURN_MS;
}

static bool must_wait(const connection *c)
{
    return c->unsent_replies >= MAX_UNSENT_REPLIES ||
           uv_stream_get_write_queue_size(&c->stream) >= MAX_UNSENT_BYTES ||
           session_must_wait(&c->session, c->incoming.message) || should_give_way(c);
}

static void handle_incoming(connection *c)
{
    request *asked = &c->incoming;
    if (asked->message->body_case == ATTND__REQUEST__BODY_ADD_REGION)
        asked->descriptor = take_descriptor(c);
    session_handle(&c->session, asked);

    if (asked->descriptor >= 0)
        close(asked->descriptor);
    region_release(asked->payload);
    arena_reset(&c->arena);
    *asked = (request){0};
    c->payload_received = 0;
    if (!c->session.greeted)
        close_after_replies(c);
}

// A payload is read straight into its region. An empty buffer makes libuv report UV_ENOBUFS.
static void on_allocate(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer)
{
    (void)suggested;
    connection *c = handle->data;
    fault ignored;
    *buffer = (uv_buf_t){0};
    if (payload_missing(c) > 0)
        *buffer = (uv_buf_t){.base = c->incoming.payload->memory + c->payload_received,
                             .len = (size_t)min64(payload_missing(c), 4 * MIB)};
    else if (frame_buffer_reserve(&c->input, c->input_wanted, &ignored))
        *buffer = (uv_buf_t){.base = (char *)c->input.data + c->input.end,
                             .len = (size_t)(c->input.capacity - c->input.end)};
}

static void on_read(uv_stream_t *stream, ssize_t count, const uv_buf_t *buffer)
{
    (void)buffer;
    connection *c = stream->data;
    if (count < 0) {
        close_now(c);
        return;
    }
    if (payload_missing(c) > 0)
        c->payload_received += count;
    else
        c->input.end += count;

    fault why;
    if (collect_descriptors(c, &why))
        advance(c);
    else
        hang_up(c, &why);
}

static void set_reading(connection *c, bool reading)
{
    if (c->reading == reading)
        return;
    c->reading = reading;
    if ((reading ? uv_read_start(&c->stream, on_allocate, on_read) : uv_read_stop(&c->stream)) != 0)
        close_now(c);
}

// Handles every request that has arrived and whose turn it is. Reads on unless one has to wait.
static void advance(connection *c)
{
    while (c->state == OPEN) {
        fault why;
        if (!c->incoming.message && !decode_next(c, &why)) {
            hang_up(c, &why);
            return;
        }
        bool arrived = c->incoming.message && payload_missing(c) == 0;
        if (!arrived || must_wait(c)) {
            set_reading(c, !arrived);
            break;
        }
        handle_incoming(c);
    }
    if (c->session.service->stopping && c->session.job_count == 0)
        close_after_replies(c);
}

static void on_job_finished(session *client)
{
    advance(connection_of(client));
    free_if_done(connection_of(client));
}

// ---- Accepting ----

// A socket file's mode keeps others out too, but an abstract socket has none.
static bool check_peer(const connection *c, fault *why)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    int descriptor;
    if (uv_fileno(&c->handle, &descriptor) != 0 ||
        getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0)
        return FAIL(why, FAULT_PERMISSION_DENIED, "the client's user cannot be told");
    return peer.uid == geteuid() || peer.uid == 0 ||
           FAIL(why, FAULT_PERMISSION_DENIED, "this daemon serves user %u, not user %u", geteuid(),
                peer.uid);
}

bool connection_accept(uv_stream_t *listener, service *shared, void (*ended)(service *shared))
{
    static const session_transport transport = {send_reply, on_job_finished};
    fault why;
    connection *c = allocate(1, sizeof *c, "a connection", &why);
    if (!c)
        return false;
    bool is_unix = listener->type == UV_NAMED_PIPE;
    if (is_unix)
        uv_pipe_init(listener->loop, &c->pipe, /* receives descriptors */ 1);
    else
        uv_tcp_init(listener->loop, &c->tcp);
    c->handle.data = c;
    c->ended = ended;
    session_begin(&c->session, shared, &transport);

    if (uv_accept(listener, &c->stream) != 0 || (!is_unix && uv_tcp_nodelay(&c->tcp, 1) != 0))
        close_now(c);
    else if (is_unix && !check_peer(c, &why))
        hang_up(c, &why);
    else
        advance(c);
    return true;
}
