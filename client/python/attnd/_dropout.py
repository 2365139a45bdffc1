"""The kernels' dropout mask, in PyTorch's operators. docs/contract.md defines it."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

_LOW_32 = 0xFFFFFFFF


def dropout_factors(
    rate: float, seed: Any, sequence: Any, head: Any, positions: Tensor, keys: int
) -> Tensor | float:
    """Each weight's factor, as [..., keys]. `sequence`, `head` and `positions` are [..., 1].

    One Philox block holds the draws of 8 keys that lie 16 apart.
    """
    rate = ctypes.c_float(rate).value
    if rate in (0, 1):
        return 1 - rate
    groups = torch.arange(math.ceil(keys / 128) * 16, device=positions.device)
    positions = positions % (1 << 44)
    words = _philox(
        seed,
        groups & _LOW_32,
        positions & _LOW_32,
        head | (groups >> 32) << 20,
        sequence | (positions >> 32) << 20,
    )
    key = torch.arange(keys, device=positions.device)
    group, number = key // 128 * 16 + key % 16, key % 128 // 16
    draws = (words[..., group, number // 2] >> 16 * (number % 2)) & 0xFFFF
    return (draws >= round(rate * 65536)).double() / (1 - rate)


def _philox(seed: Any, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    """Philox4x32-10 of the counter (a, b, c, d), as [..., 4]. Products wrap, keeping 64 bits."""
    key_0, key_1 = seed & _LOW_32, seed >> 32
    for _ in range(10):
        x, y = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (word & _LOW_32 for word in (y >> 32 ^ b ^ key_0, y, x >> 32 ^ d ^ key_1, x))
        key_0, key_1 = key_0 + 0x9E3779B9, key_1 + 0xBB67AE85
    return torch.stack([a, b, c, d], -1)
