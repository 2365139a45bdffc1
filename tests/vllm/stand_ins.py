"""A vLLM plug-in, for the tests alone, with what vLLM's wheel for GPUs lacks on a CPU."""

import torch


def register():
    torch.ops._C.init_cpu_memory_env = lambda _nodes: None  # it would bind memory to NUMA nodes
