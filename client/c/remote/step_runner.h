// Which thread runs a mapped step. A step has one runner at a time: a thread that is in one of its
// layers, or that waits for its kernels. These need the channel's lock, and unlock while they wait.
#pragma once

#include "client/c/mapped/steps.h"
#include "client/c/remote/channel.h"

// See connection_begin_layer.
bool step_runner_begin(channel *ch, mapped_set *set, attnd_id id, mapped_step **step, fault *why);
// It may free the step. Returns the step's id if the caller must now abort it, or else 0.
attnd_id step_runner_end(channel *ch, mapped_step *step);
// See connection_defer_abort.
bool step_runner_defer_abort(mapped_set *set, attnd_id id);

// Waits until no layer of the step runs in this process, and then for its kernels on a GPU. If the
// GPU has failed, it fails only a caller that `commits`.
bool step_runner_await_kernels(channel *ch, mapped_set *set, attnd_id id, bool commits, fault *why);
