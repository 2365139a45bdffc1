#include "client/c/remote/channel.h"

#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>

#include "base/clock.h"

#define FLUSH_MS 1000 // how long a flush may wait for room in the socket
// The largest encoding of a reply without a body: a tag, and the longest id.
#define BARE_REPLY_BYTES 11

void channel_init(channel *ch)
{
    list_init(&ch->unsent);
    list_init(&ch->unanswered);
    pthread_mutex_init(&ch->lock, NULL);
    clock_cond_init(&ch->progress);
}

void channel_destroy(channel *ch)
{
    pthread_cond_destroy(&ch->progress);
    pthread_mutex_destroy(&ch->lock);
    block_cache_release(ch->input.data);
}

void decode_error_reply(const Attnd__Error *error, fault *why)
{
    // A newer daemon's code passes through, but an error must never read as success.
    fault_set(why, (int)error->code > 0 ? (fault_code)error->code : FAULT_PROTOCOL, "%s",
              error->message);
    why->pages_needed = error->pages_needed;
    why->pages_free = error->pages_free;
    why->retryable = error->retryable;
}

void channel_free_reply(channel *ch, Attnd__Reply *reply)
{
    if (reply && reply != &ch->bare_reply)
        attnd__reply__free_unpacked(reply, NULL);
}

bool channel_fail_unanswered(const channel *ch, fault *why)
{
    return FAIL(why, FAULT_DEADLINE_EXCEEDED, "the daemon did not answer within %g s",
                ch->connect_seconds);
}

// ---- Losing the socket ----

void channel_fail(channel *ch, const fault *why)
{
    if (ch->failure.code != FAULT_NONE)
        return;
    ch->failure = *why;
    ch->handlers->before_shutdown(ch);
    // This also wakes the polling thread, which must be the one to close the socket.
    shutdown(ch->socket.fd, SHUT_RDWR);
    if (!ch->polling)
        socket_close(&ch->socket);

    channel_free_reply(ch, ch->incoming.reply);
    ch->incoming.reply = NULL;
    ch->incoming.request = NULL;
    ch->input.begin = ch->input.end = 0;
    ch->handlers->after_shutdown(ch, why);
}

void channel_await_closed(channel *ch)
{
    while (ch->polling)
        pthread_cond_wait(&ch->progress, &ch->lock);
}

// After a send or a receive that returned `result` and set errno.
static void fail_on_socket_error(channel *ch, ssize_t result)
{
    fault why;
    if (result == 0 || errno == EPIPE || errno == ECONNRESET)
        fault_set(&why, FAULT_UNAVAILABLE, "the daemon has closed the connection or has stopped");
    else
        fault_set_errno(&why, FAULT_UNAVAILABLE, "the connection to the daemon has failed");
    channel_fail(ch, &why);
}

// ---- Receiving ----

// Finds the request that `reply` answers, and checks that the payload has the size that it expects.
static bool match_reply(channel *ch, const Attnd__Reply *reply, int64_t payload, fault *why)
{
    bool is_error = reply->body_case == REPLY(ERROR);
    if (reply->id == 0 && is_error) {
        decode_error_reply(reply->error, why);
        return false;
    }
    LIST_EACH (link, &ch->unanswered) {
        channel_request *request = CONTAINER_OF(link, channel_request, link);
        if (request->id != reply->id)
            continue;
        int64_t expected = is_error ? 0 : (int64_t)request->reply_payload.iov_len;
        if (payload != expected)
            return FAIL(why, FAULT_PROTOCOL, "a reply has a payload of %ld bytes instead of %ld",
                        payload, expected);
        ch->incoming.request = request;
        ch->incoming.payload_bytes = payload;
        ch->incoming.payload_received = 0;
        return true;
    }
    return FAIL(why, FAULT_PROTOCOL, "the daemon answered request %lu, which is not waiting",
                reply->id);
}

// A protobuf-c allocator that serves one Attnd__Reply, from the memory that `slot` points to.
static void *allocate_once(void *slot, size_t size)
{
    void *memory = size == sizeof(Attnd__Reply) ? *(void **)slot : NULL;
    *(void **)slot = NULL;
    return memory;
}

static void free_nothing(void *slot, void *memory)
{
    (void)slot, (void)memory;
}

// A reply without a body takes nothing from malloc.
static Attnd__Reply *unpack_reply(channel *ch, size_t size, const uint8_t *bytes, fault *why)
{
    void *slot = &ch->bare_reply;
    ProtobufCAllocator in_place = {allocate_once, free_nothing, &slot};
    Attnd__Reply *reply =
        size <= BARE_REPLY_BYTES ? attnd__reply__unpack(&in_place, size, bytes) : NULL;
    errno = 0; // protobuf-c does not say why it fails, but malloc does
    if (reply || (reply = attnd__reply__unpack(NULL, size, bytes)))
        return reply;
    (void)(errno == ENOMEM ? NO_MEMORY(why, "the daemon's reply")
                           : FAIL(why, FAULT_PROTOCOL, "the daemon's reply cannot be decoded"));
    return NULL;
}

// Decodes the next reply into ch->incoming if its whole message is in the input buffer. If it is
// not, *wanted is the number of bytes that the buffer must hold first.
static bool decode_reply(channel *ch, int64_t *wanted, fault *why)
{
    frame_buffer *input = &ch->input;
    *wanted = FRAME_HEADER_BYTES;
    if (frame_buffer_length(input) < *wanted)
        return true;
    const uint8_t *bytes = input->data + input->begin;
    frame_header header;
    if (!frame_header_parse(bytes, (frame_header){FRAME_MAX_MESSAGE_BYTES, INT64_MAX}, &header,
                            why))
        return false;
    *wanted += header.message_bytes;
    if (frame_buffer_length(input) < *wanted)
        return true;

    input->begin += *wanted;
    ch->incoming.reply =
        unpack_reply(ch, (size_t)header.message_bytes, bytes + FRAME_HEADER_BYTES, why);
    return ch->incoming.reply && match_reply(ch, ch->incoming.reply, header.payload_bytes, why);
}

// Passes on the replies that are in the input buffer. Sets *next to where the next bytes
// from the socket belong: in that buffer, or in a request's reply_payload.
static bool process_input(channel *ch, struct iovec *next, fault *why)
{
    frame_buffer *input = &ch->input;
    for (;;) {
        int64_t wanted = 0;
        if (!ch->incoming.request && !decode_reply(ch, &wanted, why))
            return false;
        channel_request *request = ch->incoming.request;
        if (!request) {
            if (!frame_buffer_reserve(input, wanted, why))
                return false;
            *next =
                (struct iovec){input->data + input->end, (size_t)(input->capacity - input->end)};
            return true;
        }

        int64_t missing = ch->incoming.payload_bytes - ch->incoming.payload_received;
        if (missing > 0) {
            char *to = (char *)request->reply_payload.iov_base + ch->incoming.payload_received;
            int64_t drained = frame_buffer_drain(input, to, missing);
            ch->incoming.payload_received += drained;
            *next = (struct iovec){to + drained, (size_t)(missing - drained)};
            if (drained < missing)
                return true;
        }
        Attnd__Reply *reply = ch->incoming.reply;
        ch->incoming.request = NULL;
        ch->incoming.reply = NULL;
        ch->handlers->on_reply(request, reply);
    }
}

// Reads what the socket has, without blocking.
static void receive_replies(channel *ch)
{
    for (bool more = true; ch->failure.code == FAULT_NONE;) {
        fault why;
        struct iovec next;
        if (!process_input(ch, &next, &why)) {
            channel_fail(ch, &why);
            return;
        }
        if (!more)
            return;
        ssize_t received = socket_receive(&ch->socket, next);
        if (received <= 0) {
            if (received == 0 || errno != EAGAIN)
                fail_on_socket_error(ch, received);
            return;
        }
        *(ch->incoming.request ? &ch->incoming.payload_received : &ch->input.end) += received;
        more = (size_t)received == next.iov_len;
    }
}

// ---- Sending ----

// Sends more of the request's frame and payload.
static ssize_t send_some(channel *ch, const channel_request *request)
{
    struct iovec parts[2] = {request->frame, request->payload};
    size_t frame_sent =
        request->bytes_sent < parts[0].iov_len ? request->bytes_sent : parts[0].iov_len;
    size_t sent[2] = {frame_sent, request->bytes_sent - frame_sent};
    int count = request->payload.iov_len > 0 ? 2 : 1;
    for (int i = 0; i < count; i++)
        parts[i] = (struct iovec){(char *)parts[i].iov_base + sent[i], parts[i].iov_len - sent[i]};
    return socket_send(&ch->socket, parts, count,
                       request->bytes_sent == 0 ? request->descriptor : -1);
}

void channel_send(channel *ch)
{
    while (!list_empty(&ch->unsent)) {
        channel_request *request = CONTAINER_OF(ch->unsent.next, channel_request, link);
        ssize_t sent = send_some(ch, request);
        if (sent < 0 && errno == EAGAIN) {
            if (ch->polling) // wake the polling thread, so that it waits for POLLOUT too
                eventfd_write(ch->socket.wakeup, 1);
            return;
        }
        if (sent < 0) {
            int cause = errno;
            receive_replies(ch); // the daemon may have said why it hung up
            errno = cause;
            fail_on_socket_error(ch, sent);
            return;
        }
        request->bytes_sent += (size_t)sent;
        if (request->bytes_sent == request->frame.iov_len + request->payload.iov_len) {
            list_remove(&request->link);
            list_append(&ch->unanswered, &request->link);
        }
    }
}

// ---- Waiting ----

enum { POLL_SOCKET, POLL_WAKEUP, POLL_COUNT };

// Returns whether a descriptor became ready. Only a daemon on this host can answer within a spin.
static bool spin(channel *ch, struct pollfd fds[POLL_COUNT], int64_t until_ns)
{
    int64_t end_ns = clock_now_ns() + SPIN_NS;
    if (!ch->is_local || until_ns < end_ns || !spin_is_due(&ch->spins))
        return false;
    int ready;
    do
        ready = poll(fds, POLL_COUNT, 0);
    while (ready == 0 && clock_now_ns() < end_ns);
    spin_record_result(&ch->spins, ready > 0);
    return ready != 0;
}

static void sleep_until(struct pollfd fds[POLL_COUNT], int64_t until_ns)
{
    int64_t left = until_ns == NO_DEADLINE ? 0 : max64(until_ns - clock_now_ns(), 0);
    struct timespec timeout = {left / NS_PER_S, left % NS_PER_S};
    ppoll(fds, POLL_COUNT, until_ns == NO_DEADLINE ? NULL : &timeout, NULL);
}

// Unlocks until the socket is ready or the time is up, then receives and sends.
static void poll_socket(channel *ch, int64_t until_ns)
{
    short events = list_empty(&ch->unsent) ? POLLIN : POLLIN | POLLOUT;
    struct pollfd fds[POLL_COUNT] = {
        [POLL_SOCKET] = {ch->socket.fd, events}, [POLL_WAKEUP] = {ch->socket.wakeup, POLLIN}};

    ch->polling = true;
    pthread_mutex_unlock(&ch->lock);
    if (!spin(ch, fds, until_ns))
        sleep_until(fds, until_ns);
    pthread_mutex_lock(&ch->lock);
    ch->polling = false;
    pthread_cond_broadcast(&ch->progress);

    if (ch->failure.code != FAULT_NONE) {
        socket_close(&ch->socket);
        return;
    }
    eventfd_t ignored;
    if (fds[POLL_WAKEUP].revents)
        eventfd_read(ch->socket.wakeup, &ignored);
    if (fds[POLL_SOCKET].revents & ~POLLOUT)
        receive_replies(ch);
    channel_send(ch);
}

bool channel_await_progress(channel *ch, int64_t until_ns)
{
    if (ch->polling)
        clock_cond_wait(&ch->progress, &ch->lock, until_ns);
    else
        poll_socket(ch, until_ns);
    return until_ns == NO_DEADLINE || clock_now_ns() < until_ns;
}

void channel_flush(channel *ch, const channel_request *request)
{
    int64_t until = clock_after(FLUSH_MS, NS_PER_MS);
    while (ch->unsent.next == &request->link && channel_await_progress(ch, until))
        ;
    if (!ch->polling)
        receive_replies(ch);
}

void channel_look_for_hang_up(channel *ch)
{
    while (ch->failure.code == FAULT_NONE &&
           poll(&(struct pollfd){ch->socket.fd, POLLRDHUP}, 1, 0) > 0)
        receive_replies(ch);
}
