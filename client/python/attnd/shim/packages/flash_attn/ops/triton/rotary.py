"""flash_attn.ops.triton.rotary, in PyTorch's operators."""

import torch
from torch import Tensor

from attnd._arguments import check_integers, check_rows, check_tensor, flag
from attnd._attention import check_offsets
from attnd._errors import InvalidArgument
from attnd._rotary import check_tables, rotate
from attnd.shim._kernels import can_read


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates [batch, tokens, heads, dim], or with `cu_seqlens` [tokens, heads, dim].

    cos and sin are [positions, rotated dims / 2]. Each sequence starts at `seqlen_offsets`.
    """
    for name, tensor in (("x", x), ("cos", cos), ("sin", sin)):
        check_tensor(name, tensor)
    if x.dim() != (4 if cu_seqlens is None else 3):
        raise InvalidArgument(
            f"x has shape {list(x.shape)}; it must be [batch, tokens, heads, dim], or with "
            "cu_seqlens [tokens, heads, dim]"
        )
    check_tables("cos and sin", cos, sin, x)
    check_offsets("cu_seqlens", cu_seqlens)
    if cu_seqlens is None and not isinstance(seqlen_offsets, Tensor):
        end = seqlen_offsets + x.shape[1]
        _check_positions(seqlen_offsets, end, cos)
        cos, sin = cos[seqlen_offsets:end], sin[seqlen_offsets:end]
    else:
        positions = _positions(x, seqlen_offsets, cu_seqlens)
        if can_read(positions) and positions.numel():
            _check_positions(int(positions.min()), int(positions.max()) + 1, cos)
        cos, sin = (torch.nn.functional.embedding(positions, table) for table in (cos, sin))
    sin = -sin if flag("conjugate", conjugate) else sin
    interleaved = flag("interleaved", interleaved)
    if not flag("inplace", inplace):
        return rotate(x, cos, sin, interleaved)
    kept = cos.requires_grad or sin.requires_grad  # autograd then keeps what is rotated
    return _overwrite(x, rotate(x.clone() if kept else x, cos, sin, interleaved))


def _overwrite(x: Tensor, result: Tensor) -> Tensor:
    """Stores the result in x. Gradients flow through what this returns, as in flash-attn."""
    if not result.requires_grad:
        return x.copy_(result)
    x.data.copy_(result.detach())  # autograd would refuse a leaf, or a view from `unbind`
    return result


def _check_positions(first: int, end: int, cos: Tensor) -> None:
    if first < 0 or end > len(cos):
        raise InvalidArgument(
            f"cos has {len(cos)} positions, but positions {first} to {end - 1} are needed"
        )


def _positions(x: Tensor, starts: int | Tensor, offsets: Tensor | None) -> Tensor:
    if isinstance(starts, Tensor):
        check_integers("seqlen_offsets", starts, 1, "[sequences]")
        check_rows("seqlen_offsets", starts, len(x) if offsets is None else len(offsets) - 1)
    rows = torch.arange(x.shape[-3], device=x.device)
    if offsets is None:
        return rows + torch.as_tensor(starts, device=x.device)[:, None]
    # A row outside the offsets belongs to no sequence, and takes position 0.
    inside = (rows >= offsets[0]) & (rows < offsets[-1])
    sequences = torch.bucketize(rows, offsets[1:-1].contiguous(), right=True)
    return (rows + (starts - offsets[:-1])[sequences]) * inside
