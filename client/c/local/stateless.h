// Stateless attention in this process: what the daemon does for Forward and Backward.
#pragma once

#include "client/c/memory/tensor.h"

// Only a backward call has `gradients`. The public API has checked the arguments.
bool local_attend(const attnd_attention *attention, const attnd_gradients *gradients,
                  batch_layout layout, fault *why);

// The arguments of attnd_forward_device_pages or attnd_forward_device_offsets.
typedef struct {
    const attnd_device_offsets *offsets;
    const attnd_device_pages *pages;
    const attnd_tensor *new_k, *new_v;
} device_layout;

// Likewise for a call that the GPU plans.
bool local_attend_on_device(const attnd_attention *attention, const attnd_gradients *gradients,
                            device_layout layout, fault *why);
