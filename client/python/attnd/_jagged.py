"""Nested tensors with the jagged layout, which are a packed call's tensors and their offsets."""

from typing import Any

import torch
from torch import Tensor

from attnd._attention import attention
from attnd._errors import InvalidArgument, Unsupported
from attnd._symbolic import has_values


def is_jagged(x: Any) -> bool:
    """Whether it is [batch, heads, tokens, dim] with ragged tokens, and no gaps between them."""
    return bool(
        x.layout is torch.jagged and x.dim() == 4 and x._ragged_idx == 2 and x.lengths() is None
    )


def attend_jagged(
    query: Any,
    key: Any,
    value: Any,
    mask: object,
    dropout_p: float,
    causal: bool,
    scale: float | None,
) -> Tensor:
    if mask is not None:
        raise Unsupported("nested tensors take no attn_mask")
    ends = key.offsets(), value.offsets()
    if ends[0] is not ends[1] and has_values(ends[0]) and not torch.equal(*ends):
        raise InvalidArgument("key and value have different offsets; they must be equal")
    q, k, v = (x.values().transpose(0, 1) for x in (query, key, value))
    offsets = query.offsets()
    out = attention(
        q,
        k,
        v,
        cu_seqlens_q=offsets,
        cu_seqlens_k=key.offsets(),
        softmax_scale=scale,
        causal=causal,
        align="top-left",
        dropout_p=dropout_p,
    )
    # With the query's own offsets, the output has its ragged size, and so the two can be added.
    lengths = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": query._maybe_max_seqlen}
    return torch.nested.nested_tensor_from_jagged(out, offsets, **lengths).transpose(1, 2)
