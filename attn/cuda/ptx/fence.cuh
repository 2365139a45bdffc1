// The order of a thread's accesses to global memory, as others see it.
#pragma once

#include "attn/cuda/ptx/thread.cuh"

namespace ptx
{

// The host and all CTAs see this thread's earlier loads and stores before its later ones.
DEVICE void fence_system()
{
    __threadfence_system();
}

} // namespace ptx
