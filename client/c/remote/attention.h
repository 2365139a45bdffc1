// The requests that carry tensors. Each function stages a call's tensors and sends one request, as
// call_submit does. The arguments have been checked.
#pragma once

#include "client/c/remote/connection.h"

bool remote_forward(connection *c, const attnd_attention *attention, batch_layout batch,
                    attnd_call **async, fault *why);
bool remote_backward(connection *c, const attnd_attention *attention,
                     const attnd_gradients *gradients, batch_layout batch, attnd_call **async,
                     fault *why);
bool remote_step_layer(connection *c, attnd_id step, int64_t layer,
                       const attnd_attention *attention, attnd_call **async, fault *why);
// Fills in the tensors of `request`, a ReadSequence. k and v may be NULL.
bool remote_read(connection *c, Attnd__Request *request, const attnd_tensor *k,
                 const attnd_tensor *v, void *stream, attnd_call **async, fault *why);
