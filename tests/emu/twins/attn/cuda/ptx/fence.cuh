// The twin of attn/cuda/ptx/fence.cuh.
#pragma once

#include "attn/cuda/ptx/thread.cuh"

namespace ptx
{

// Instrumented, it would call the sanitizer, which kernels are not linked with.
[[gnu::no_sanitize_thread]] inline DEVICE_OUTLINED void fence_system()
{
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

} // namespace ptx
