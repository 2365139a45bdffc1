"""The C extension that does each attention call's work, and what it must know of PyTorch.

client/python/binding/module.c describes its functions.
"""

import ctypes
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnd import _library as lib
from attnd._arguments import check_device, check_tensor
from attnd._call import in_context_parallel
from attnd._errors import InvalidArgument, Unsupported

DTYPES = {
    torch.float32: lib.FLOAT32,
    torch.float16: lib.FLOAT16,
    torch.bfloat16: lib.BFLOAT16,
    torch.bool: lib.BOOL,
}
OPENMP = ctypes.CDLL(torch._C.__file__)  # a lookup searches its dependencies too
_PF_FORKNOEXEC = 0x40  # of Linux's flags for a process

# If any of these is true, a call must go through PyTorch's dispatcher, to be seen or changed there.
_OBSERVERS = (
    torch._C._len_torch_dispatch_stack,
    torch._C._is_torch_function_mode_enabled,
    torch._C._are_functorch_transforms_active,
    torch._C._is_any_autocast_enabled,
    torch._C._is_tracing,
    torch._C._autograd._profiler_enabled,
    lambda: forward_ad._current_level >= 0 or in_context_parallel(),
)


def dtype_code(name: str, dtype: torch.dtype) -> int:
    code = DTYPES.get(dtype)
    if code is None:
        raise InvalidArgument(f"{name} has dtype {dtype}; it must be float32, float16 or bfloat16")
    return code


def _refuse_tensor(name: str, tensor: Tensor, gpu: int) -> None:
    check_tensor(name, tensor)
    check_device(name, tensor, gpu)
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        raise Unsupported(f"{name} is sparse, nested or lazily negated; it must be a plain tensor")
    if not 1 <= tensor.dim() <= 4:
        raise InvalidArgument(f"{name} has shape {list(tensor.shape)}; it must have 1 to 4 axes")
    dtype_code(name, tensor.dtype)


def _autograd_is_on() -> bool:
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def _was_forked() -> bool:
    """Whether this process has run no exec since a fork."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _PF_FORKNOEXEC)


def _openmp_entry() -> int:
    """0 after a fork, since GNU OpenMP would wait for ever for the parent's threads.

    The extension sees to the forks that come after this import.
    """
    entry = 0 if _was_forked() else getattr(OPENMP, "GOMP_parallel", 0)
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


_native = importlib.import_module("attnd._native.binding")
_native.configure(
    Tensor,
    torch.nn.Parameter,
    torch.int32,
    torch.int64,
    torch.empty_like,
    torch.empty,
    DTYPES | {torch.float8_e4m3fn: lib.FLOAT8_E4M3},  # libattnd says where it takes that
    _refuse_tensor,
    _OBSERVERS,
    _autograd_is_on,
    torch.get_num_threads,
    lib.last_error,
    getattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc", None),
    getattr(torch._C, "_cuda_cudaCachingAllocator_raw_delete", None),
    _openmp_entry(),
)

Request = Callable[..., bytes | None]
forward: Request = _native.forward
forward_paged: Request = _native.forward_paged
forward_device_pages: Request = _native.forward_device_pages
backward: Request = _native.backward
step_layer: Request = _native.step_layer
plan_layer: Request = _native.plan_layer
eager_forward: Callable[..., Any] = _native.eager_forward
eager_backward: Callable[..., Any] = _native.eager_backward
pack_tensor: Callable[[str, Tensor | None, int], bytes] = _native.pack_tensor
hash_spans: Callable[[bytes], bytes] = _native.hash_spans
