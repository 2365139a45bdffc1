"""Rotary position embedding (RoPE)."""

import torch
from torch import Tensor

from attnd._errors import InvalidArgument


def check_tables(names: str, cos: Tensor, sin: Tensor, x: Tensor) -> None:
    if cos.dim() != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise InvalidArgument(
            f"{names} have shapes {list(cos.shape)} and {list(sin.shape)}; both "
            f"must be [positions, at most {x.shape[-1] // 2}]"
        )


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotates the first dims of [..., tokens, heads, dim] in pairs, in fp32 or wider.

    cos and sin are [..., tokens, pairs]. A pair is two neighbouring dims if `interleaved` (GPT-J),
    and otherwise one dim from each half of those rotated (GPT-NeoX).
    """
    half = cos.shape[-1]
    even, odd = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    first, second = (even, odd) if interleaved else (slice(0, half), slice(half, 2 * half))
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = cos[..., None, :].to(wide), sin[..., None, :].to(wide)
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., first] * sin + x[..., second] * cos
    return rotated
