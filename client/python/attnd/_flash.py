"""Stateless attention under flash-attn 2's names, with its arguments, order and defaults."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnd import _library as lib
from attnd._attention import describe_inputs, forward_only, new_output, pack
from attnd._default import default_client
from attnd._errors import InvalidArgument, Unsupported
from attnd._tensors import empty

Output = Tensor | tuple[Tensor, Tensor, None]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,  # noqa: ARG001 - attnd always is
    return_attn_probs: bool = False,
) -> Output:
    """Attention over a dense batch: q, k and v are [batch, tokens, heads, dim].

    k and v may have fewer heads than q, and v another dim. Query i of Sq sits at key position
    p = i + Sk - Sq. `causal` hides the keys after p, and `window_size=(left, right)` those outside
    p - left .. p + right. With `return_attn_probs` the result is (out, lse, None), where lse is
    [batch, heads, tokens].
    """
    _refuse(dropout_p=dropout_p, softcap=softcap, alibi_slopes=alibi_slopes is not None)
    return _attend(q, k, v, None, softmax_scale, causal, window_size, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,  # noqa: ARG001 - the offsets say it all, so these are never trusted
    max_seqlen_k: int,  # noqa: ARG001
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,  # noqa: ARG001
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Output:
    """Attention over a packed batch: q, k and v are [tokens, heads, dim].

    Sequence i has the rows from cu_seqlens[i] to cu_seqlens[i + 1]. Rows outside the offsets come
    out as zeros, and lse is [heads, tokens]. The rest is as in `flash_attn_func`.
    """
    _refuse(
        dropout_p=dropout_p,
        softcap=softcap,
        alibi_slopes=alibi_slopes is not None,
        block_table=block_table is not None,
    )
    cu_q, cu_k = _offsets("cu_seqlens_q", cu_seqlens_q), _offsets("cu_seqlens_k", cu_seqlens_k)
    if len(cu_q) != len(cu_k):
        raise InvalidArgument(
            f"cu_seqlens_q has {len(cu_q)} entries and cu_seqlens_k {len(cu_k)}; they must be equal"
        )
    return _attend(q, k, v, (cu_q, cu_k), softmax_scale, causal, window_size, return_attn_probs)


def _refuse(**options: float) -> None:
    for name, value in options.items():
        if value:
            raise Unsupported(f"attnd does not support {name}")


def _offsets(name: str, offsets: Tensor) -> Tensor:
    if not isinstance(offsets, Tensor) or offsets.dtype not in (torch.int32, torch.int64):
        kind = offsets.dtype if isinstance(offsets, Tensor) else type(offsets).__name__
        raise InvalidArgument(f"{name} is {kind}; it must be an int32 or int64 tensor")
    if offsets.dim() != 1 or len(offsets) == 0:
        raise InvalidArgument(f"{name} has shape {list(offsets.shape)}; it must be [sequences + 1]")
    return offsets.to("cpu", torch.int64).contiguous()


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: tuple[Tensor, Tensor] | None,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    with_lse: bool,
) -> Output:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor is None:
            raise InvalidArgument(f"{name} is None; it must be a torch.Tensor")
    inputs = describe_inputs(q, k, v)
    connection = default_client()._connection
    bounds = (*(x.data_ptr() for x in offsets), len(offsets[0])) if offsets else (None, None, 0)

    def compute() -> Output:
        out = new_output(connection, q, v.shape[-1])
        # flash-attn's lse has its heads before its tokens. A bad q is for the daemon to refuse.
        lse = None
        if with_lse and q.dim() >= 3:
            lse = empty(connection, (*q.shape[:-3], q.shape[-2], q.shape[-3]), torch.float32)
        attention = pack(
            inputs, out, None if lse is None else lse.mT, softmax_scale, causal, window_size
        )
        lib.run(lib.forward, connection.handle, attention, *bounds)
        return out if lse is None else (out, lse, None)

    return forward_only(compute, q, k, v)
