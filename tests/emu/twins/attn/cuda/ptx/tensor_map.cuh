// The twin of attn/cuda/ptx/tensor_map.cuh.
#pragma once

#include "attn/cuda/ptx/memory.cuh"
#include "tests/emu/machine/tensor_map.h"

namespace ptx
{

DEVICE void replace_address(void *map, const void *address, EMU_SITE)
{
    store((char *)map + offsetof(emu::TensorMap, base), address, site);
}

template <int axis> DEVICE void replace_extent(void *map, uint32_t extent, EMU_SITE)
{
    store((char *)map + offsetof(emu::TensorMap, sizes[0]) + axis * sizeof(uint64_t),
          uint64_t{extent}, site);
}

// The emulator does not check that a kernel has called it.
DEVICE void release_tensor_maps()
{
}

} // namespace ptx
