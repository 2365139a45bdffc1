"""A fast hash of tensors' contents, on the CPU or on their GPU."""

import functools
import hashlib
import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterable

import torch

from attnd import _binding

_ROW_BYTES = 8192  # a row's sums stay below 2^27, so they are exact in int32
_SUMS = 8  # for each row
_MIN_ROWS = 17  # that torch._int_mm takes on a GPU
_ALIGNMENT = 16  # in bytes, that cuBLAS needs


def checksum(tensors: Iterable[torch.Tensor]) -> bytes:
    """Hashes every byte of the tensors, at about memory speed. The CPU and a GPU give other hashes.

    Nothing cheaper sees every write: one through `.data`, NumPy, a CUDA graph or another process
    leaves a tensor's version counter as it was.
    """
    by_device = defaultdict(list)
    for tensor in tensors:
        by_device[tensor.device].append(tensor)
    on_host = []
    for device, group in by_device.items():
        on_host += group if device.type == "cpu" else [_shrink([_shrink(group, 0)], 1).cpu()]

    hashes = hashlib.sha256()
    for in_place, run in itertools.groupby(on_host, torch.Tensor.is_contiguous):
        for dense in [list(run)] if in_place else ([each.contiguous()] for each in run):
            hashes.update(_hash(dense))
    return hashes.digest()


def _hash(dense: list[torch.Tensor]) -> bytes:
    spans = array("Q", [number for each in dense for number in (each.data_ptr(), each.nbytes)])
    return _binding.hash_spans(spans.tobytes())


def _shrink(tensors: list[torch.Tensor], level: int) -> torch.Tensor:
    """Freivalds' check, on the tensors' own GPU: their bytes, as rows, times a random matrix.

    A row that changes keeps one of its sums with a chance of at most 2^-8, and all with 2^-64.
    """
    return torch.cat([_shrink_one(tensor, level) for tensor in tensors])


def _shrink_one(tensor: torch.Tensor, level: int) -> torch.Tensor:
    """It keeps no view of a large tensor's dense copy, or those would add up to a second model."""
    data = tensor.contiguous().view(-1).as_strided([tensor.numel()], [1]).view(torch.int8)
    if (rows := len(data) // _ROW_BYTES) < _MIN_ROWS:
        return data
    if data.data_ptr() % _ALIGNMENT:
        data = data.clone()
    matrix, rest = data[: rows * _ROW_BYTES].view(rows, -1), data[rows * _ROW_BYTES :]
    return torch.cat([_row_sums(matrix, level).view(-1).view(torch.int8), rest])


def _row_sums(matrix: torch.Tensor, level: int) -> torch.Tensor:  # int32 [rows, _SUMS]
    factors = _factors(level, matrix.device)
    try:
        return torch._int_mm(matrix, factors)
    except RuntimeError:  # no int8 product of that shape here; the CPU's is the same
        return torch._int_mm(matrix.cpu(), factors.cpu()).to(matrix.device)


@functools.cache
def _factors(level: int, device: torch.device) -> torch.Tensor:  # int8 [_ROW_BYTES, _SUMS]
    """The random matrix. It is the same in every process, and leaves PyTorch's RNG alone."""
    noise = bytearray(hashlib.shake_128(bytes([level])).digest(_SUMS * _ROW_BYTES))
    return torch.frombuffer(noise, dtype=torch.int8).view(_SUMS, -1).to(device).T
