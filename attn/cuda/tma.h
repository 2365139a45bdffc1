// Builds the TMA descriptors (tensor maps) of one sequence, for one wgmma kernel.
//
// A descriptor covers only the sequence's visible tokens, and TMA fills anything beyond with zeros.
// So a whole tile can be loaded at the sequence's edge, and a neighbour's rows never arrive.
//
// Tensors that TMA cannot address get no descriptor, and one warp loads them row by row, more
// slowly but with the same bits. That is so for unaligned rows, strides of 0 or less, pages whose
// size or first slot is no multiple of 16, and q where the query heads of a KV head do not divide
// the tile.
#pragma once

#include "attn/cuda/staging.h"

typedef enum { CUDA_TMA_FORWARD, CUDA_TMA_DQ, CUDA_TMA_DKV } cuda_tma_use;

// For sequence `index` of a batch staged for the device. Returns the slow paths that the kernel
// will take, with bit i for attn_slow_path i.
//
// If the GPU plans the batch, they cover all the tokens and pages, and kernel/plan_tma.cu narrows
// them for each sequence.
unsigned cuda_tma_describe(cuda_tma_descriptors *tma, const cuda_staging *staging, int64_t index,
                           cuda_tma_use use, const cuda_launch_config *launch);
