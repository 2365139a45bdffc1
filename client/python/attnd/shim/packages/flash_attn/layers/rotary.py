"""flash_attn.layers.rotary: rotary position embedding of q, and of packed qkv and kv."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from attnd._errors import InvalidArgument
from attnd._flash import unstack
from attnd._rotary import rotate
from attnd.shim._kernels import split_qkv
from flash_attn.ops.triton.rotary import apply_rotary


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of dims (a, b) into (-b, a)."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-b, a], axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """cos and sin have a row for each token, and may have a batch axis."""
    return rotate(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place. See `split_qkv` for the shapes."""
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q, k, v = split_qkv(qkv, num_heads_q)
    q = apply_rotary_emb(q, cos, sin, interleaved, True, seqlen_offsets)
    k = apply_rotary_emb(k, cos_k, sin_k, interleaved, True, seqlen_offsets)
    return _rejoin(qkv, q, k, v)


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates k in place, in [batch, tokens, 2, heads, dim]."""
    k, v = unstack("kv", kv, 2, "[batch, tokens, 2, heads, dim]")
    return _rejoin(kv, apply_rotary_emb(k, cos, sin, interleaved, True, seqlen_offsets), v)


def _rejoin(packed: Tensor, *parts: Tensor) -> Tensor:
    """`packed` already holds the rotated parts, but autograd does not know that."""
    if any(part.requires_grad for part in parts) and torch.is_grad_enabled():
        return torch.cat(parts, 2).view(packed.shape)
    return packed


apply_rotary_emb_func = apply_rotary_emb
# In flash-attn these are autograd functions, which some callers apply themselves.
ApplyRotaryEmb = SimpleNamespace(apply=apply_rotary_emb)
ApplyRotaryEmbQKV_ = SimpleNamespace(apply=apply_rotary_emb_qkv_)
ApplyRotaryEmbKV_ = SimpleNamespace(apply=apply_rotary_emb_kv_)


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables of cos and sin, and applies them. With `scale_base` it is xPos.

    Models subclass it and read its tables, so the private names are flash-attn's too.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        scale = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("scale", scale, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None  # only for xPos
        self._sin_k_cached: Any = None

    def _fractions(self, device: Device) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: Device = None) -> Tensor:
        return torch.pow(self.base, self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Device = None, dtype: Any = None) -> None:
        cos = self._cos_cached
        if (
            cos is not None
            and seqlen <= self._seq_len_cached
            and (cos.device, cos.dtype) == (device, dtype)
            and (
                torch.compiler.is_compiling()
                or not (torch.is_grad_enabled() and cos.is_inference())
            )
        ):
            return
        self._seq_len_cached = seqlen
        # A model that is cast to 16 bits rounds the buffer, which is too coarse for far positions.
        exact = self.inv_freq.dtype == torch.float32
        frequencies = self.inv_freq if exact else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        angles = positions * frequencies.to(positions.device)
        cos, sin = angles.cos(), angles.sin()
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (
                (cos / decay).to(dtype),
                (sin / decay).to(dtype),
            )
            cos, sin = cos * decay, sin * decay
        self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates qkv in place. With `kv`, `qkv` is q alone and both are returned."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        if self._cos_cached is None:
            raise InvalidArgument("max_seqlen is None; a seqlen_offset that is a tensor needs it")
        for_q = self._cos_cached, self._sin_cached
        for_k = for_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *for_q, *for_k, self.interleaved, seqlen_offset, num_heads_q
            )
        return (
            apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset),
            apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset),
        )
