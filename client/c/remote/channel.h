// A channel: framed requests and their replies on one socket. Requests are pipelined, and replies
// may come in any order. It knows nothing of what they mean.
//
// There is no background thread. A waiting thread polls the socket if no other does, and passes on
// whichever replies arrive. The other waiters sleep until it reports progress or leaves.
//
// The functions that take a channel need its lock, except channel_init and channel_destroy.
#pragma once

#include <pthread.h>

#include "base/list.h"
#include "client/c/remote/socket.h"
#include "client/c/remote/spin.h"
#include "proto/attnd.pb-c.h"
#include "proto/frame.h"

#define REPLY(CASE) ATTND__REPLY__BODY_##CASE

// Its owner keeps it, and the memory that it points to, for as long as it is in a queue.
typedef struct {
    list link; // in `unsent` or `unanswered`
    uint64_t id;
    struct iovec frame, payload;
    int descriptor;             // to send with the frame, or -1
    struct iovec reply_payload; // where that of a successful reply goes
    size_t bytes_sent;
} channel_request;

typedef struct channel channel;

// They run under the lock.
typedef struct {
    // Must take the request out of its queue, and free the reply with channel_free_reply.
    void (*on_reply)(channel_request *request, Attnd__Reply *reply);
    // A failure calls these before and after it shuts the socket down. The second must empty both
    // queues.
    void (*before_shutdown)(channel *ch);
    void (*after_shutdown)(channel *ch, const fault *why);
} channel_handlers;

// Its owner sets the members down to `socket`, zeroes the rest, and calls channel_init.
struct channel {
    const channel_handlers *handlers;
    bool is_local;          // the daemon is on this host
    double connect_seconds; // the limit on connecting and the handshake
    daemon_socket socket;

    pthread_mutex_t lock;
    pthread_cond_t progress; // its owner may wait for it, and signal it, too
    fault failure;           // why the socket has failed, if it has
    list unsent, unanswered;

    // Private.
    bool polling;       // a thread is in poll(), without the lock
    spin_backoff spins; // of the polling thread
    frame_buffer input;
    Attnd__Reply bare_reply; // storage for a reply without a body, which is the usual kind
    struct {
        channel_request *request;
        Attnd__Reply *reply;
        int64_t payload_bytes, payload_received;
    } incoming; // a reply whose payload is still arriving
};

void channel_init(channel *ch);
// It must have failed.
void channel_destroy(channel *ch);

// Sends as much of `unsent` as the socket takes without blocking.
void channel_send(channel *ch);
// Returns when something may have happened, and false if the time is up. It unlocks meanwhile.
bool channel_await_progress(channel *ch, int64_t until_ns);
// For a request that no one may wait for: sends it now, and reads the replies that would stall the
// daemon. If the socket is full, only the first request in the queue waits for room, so a frozen
// daemon costs that wait only once.
void channel_flush(channel *ch, const channel_request *request);
// Fails the channel if the daemon has hung up.
void channel_look_for_hang_up(channel *ch);

// Shuts the socket down. Only the first cause counts.
void channel_fail(channel *ch, const fault *why);
// After a failure: waits until the socket has been closed, so that another can take its place.
void channel_await_closed(channel *ch);

// Accepts NULL.
void channel_free_reply(channel *ch, Attnd__Reply *reply);
void decode_error_reply(const Attnd__Error *error, fault *why);
// Sets the error of a request that is past its deadline, and returns false.
bool channel_fail_unanswered(const channel *ch, fault *why);
