// Writing TMA's tensor maps in a kernel, on sm_90.
#pragma once

#include "attn/cuda/ptx/thread.cuh"

namespace ptx
{

// These two change a tensor map in global memory, at a multiple of 128 bytes. They need sm_90a.

// `address` is a multiple of 16.
DEVICE void replace_address(void *map, const void *address)
{
    asm volatile("tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1;" ::"l"(map),
                 "l"(address)
                 : "memory");
}

// `extent` is at least 1. Axis 0 is the fastest.
template <int axis> DEVICE void replace_extent(void *map, uint32_t extent)
{
    asm volatile("tensormap.replace.tile.global_dim.global.b1024.b32 [%0], %1, %2;" ::"l"(map),
                 "n"(axis), "r"(extent)
                 : "memory");
}

// A thread must call this after it has stored any part of a tensor map in global memory. It pairs
// with the reader's acquire_tensor_map.
DEVICE void release_tensor_maps()
{
    asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory");
}

} // namespace ptx
