// The errors of a build that lacks a GPU's kernels.
#pragma once

#define CUDA_REBUILD \
    "install its wheel, or build it again with nvcc on the PATH and ATTND_CUDA_ARCHITECTURES=all"
#define CUDA_ABSENT                                                              \
    "this attnd was built without CUDA, as happens where there is no GPU or no " \
    "nvcc; " CUDA_REBUILD
