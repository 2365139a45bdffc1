// A client's connection to the daemon: it opens, reopens and closes the socket of a session
// (session.h), and tells what the daemon offers. Every function is safe from any thread.
//
// Reconnecting: when the daemon hangs up, every call in flight fails, and the next request opens a
// new socket. handles.h says what survives that. No request is ever sent twice.
//
// Fork: a child closes the sockets that it inherits, and its requests on those connections fail.
#pragma once

#include "client/c/remote/session.h"

typedef struct connection connection;

// ---- Calls ----

// Sends a request that has no tensors, as call_submit does, reconnecting first if need be.
bool connection_request(connection *c, Attnd__Request *request, call_spec spec, attnd_call **async,
                        fault *why);

// For a request with tensors: call_create, fill in call_staging, then call_submit or call_discard.
attnd_call *call_create(connection *c, call_spec spec, fault *why);

// ---- The connection ----

// Opens the socket and initialises `h`, which must outlive the connection. `address` may be NULL.
connection *connection_create(const char *address, const attnd_options *options, heap *h,
                              fault *why);
// Sends Hello, which must be the first request. Welcome is its reply.
bool connection_handshake(connection *c, attnd_call **async, fault *why);

// Fails with the reason if the connection has ended and will not reconnect.
bool connection_check_open(connection *c, fault *why);
// If the daemon has hung up, makes one attempt to reconnect.
bool connection_ensure_up(connection *c, fault *why);
// Whether no failure has been seen since the socket was opened.
bool connection_is_up(connection *c);

// Ends it permanently, fails its calls and closes the heap.
void connection_close(connection *c);
// Closes and frees it. Returns false, and frees nothing, if it was inherited through a fork: the
// parent's other threads may have been in the middle of calls.
bool connection_destroy(connection *c);

// ---- Mapped caches ----

// False if the Welcome has come and says that the daemon is not a private one.
bool connection_may_be_private(connection *c);
bool connection_cache_is_mapped(connection *c, attnd_id cache);
// Empty unless the cache is mapped on a GPU, and the socket is one that can map it.
uuid_text connection_cache_gpu(connection *c, attnd_id cache);
// The request that opened a mapped cache, which the caller frees; or NULL.
Attnd__Request *connection_cache_request(connection *c, attnd_id cache);
// The daemon's id for a mapped cache, or 0.
uint64_t connection_cache_id(connection *c, attnd_id cache);

// Sets *step if the step runs in this process, and else to NULL. That waits for the reply to its
// BeginStep or CommitStep, and for its layer on another thread. Until connection_end_layer the step
// is then this thread's, and a commit or abort of it waits.
bool connection_begin_layer(connection *c, attnd_id id, mapped_step **step, fault *why);
void connection_end_layer(connection *c, mapped_step *step);
// If this thread is within a layer of the step, as in a signal handler that its runtime's
// `interrupted` runs, makes the layer's end abort the step. Returns whether it is.
bool connection_defer_abort(connection *c, attnd_id id);

// ---- Memory that the daemon maps ----

// Fails unless the daemon serves this GPU, and so can map its memory.
bool connection_use_gpu(connection *c, int device, fault *why);
// Whether connection_use_gpu has succeeded since the daemon started.
bool connection_shares_gpu_memory(const connection *c);
// Fails unless a call can have tensors at this location.
bool connection_check_location(connection *c, location where, fault *why);
// The UUID of one of this process's GPUs. It is empty for -1, or if the daemon has at most one GPU.
bool connection_gpu_uuid(connection *c, int device, uuid_text *uuid, fault *why);

// Frees the heap's empty regions. The call is done once the daemon has unmapped them too.
bool connection_trim(connection *c, attnd_call **async, fault *why);
// Trims if `failure` says that a GPU is out of memory. Returns whether to retry the allocation.
bool connection_trim_after_oom(connection *c, location where, const fault *failure);
// Tells the daemon now of the regions that the heap has freed, since the daemon's mapping keeps
// device memory alive. It is for an allocation that no request follows.
void connection_send_region_drops(connection *c);
