"""A dense call in PyTorch's operators, from which autograd takes the derivatives that the kernels
lack: forward mode, and any after the first. Like PyTorch's math back end, it holds all the scores.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnd._call import HEADS_FIRST, Call
from attnd._dropout import dropout_factors
from attnd._errors import Unsupported


class _State(NamedTuple):
    """In float32, as [batch, heads, ...], with a KV head for each query head."""

    q: Tensor
    k: Tensor
    v: Tensor
    score_slope: Tensor | float  # a score's derivative by q.k
    weights: Tensor  # the softmax, with the sink's as one more key
    keep: Tensor | float  # dropout's factors
    out: Tensor
    lse: Tensor  # finite even in a row that sees no key, which has no derivative


def check_dense(call: Call, derivative: str) -> None:
    if call.cu_q is not None:
        raise Unsupported(f"a packed call has no {derivative} derivative; pad it, and use a mask")


def forward(call: Any) -> tuple[Tensor, Tensor]:
    """out and lse."""
    with torch._C._DisableAutocast():
        state = _forward(call)
    return _swap(call, state.out).to(call.q.dtype), state.lse


def backward(call: Any, dout: Tensor, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    """dq, dk, dv, dbias and dsinks."""
    with torch._C._DisableAutocast():
        q, k, v, score_slope, weights, keep, out, _ = _forward(call)
        dout, p = _swap(call, dout).float(), weights[..., :-1]
        delta = (dout * out).sum(-1, keepdim=True) - (0 if dlse is None else dlse[..., None])
        ds = p * (keep * (dout @ v.mT) - delta)
        dq, dk, dv = (ds * score_slope) @ k, (ds * score_slope).mT @ q, (p * keep).mT @ dout
    dk, dv = (x.unflatten(1, (call.k.shape[call.head_axis()], -1)).sum(2) for x in (dk, dv))
    dsinks = -(weights[..., -1:] * delta).sum((0, 2, 3))
    return (
        *(_swap(call, x).to(call.q.dtype) for x in (dq, dk, dv)),
        None if call.bias is None else ds.sum_to_size(call.bias.shape).to(call.bias.dtype),
        None if call.sinks is None else dsinks.to(call.sinks.dtype),
    )


def _swap(call: Call, x: Tensor) -> Tensor:
    """Between the call's axes and [batch, heads, tokens, dim]."""
    return x if call.options.axes == HEADS_FIRST else x.transpose(1, 2)


def _forward(call: Any) -> _State:
    options = call.options
    q, k, v = (_swap(call, x).float() for x in (call.q, call.k, call.v))
    (batch, heads, queries, dim), keys = q.shape, k.shape[2]
    sequence, head, row, key = (torch.arange(n, device=q.device) for n in (*q.shape[:3], keys))
    positions = row[:, None] + (0 if options.top_left else keys - queries)
    ahead = key - positions
    hidden = _hidden(call, ahead)
    # A key that no query sees may hold NaN.
    unseen = hidden.all(-2)[..., None]
    k, v = (torch.where(unseen, 0, x.repeat_interleave(heads // x.shape[1], 1)) for x in (k, v))

    score_slope = dim**-0.5 if options.scale is None else options.scale
    scores = score_slope * (q @ k.mT)
    if options.softcap:
        capped = (scores / options.softcap).tanh()
        scores, score_slope = options.softcap * capped, score_slope * (1 - capped * capped)
    if call.slopes is not None:
        scores = scores - call.slopes[..., None, None] * ahead.abs()
    if call.bias is not None:
        scores = scores + call.bias
    sinks = q.new_full((1,), -math.inf) if call.sinks is None else call.sinks.float()
    sinks = sinks[:, None, None].expand(batch, heads, queries, 1)
    logits = torch.cat([torch.where(hidden, -math.inf, scores), sinks], -1)
    empty = logits.isneginf().all(-1, keepdim=True)
    logits = torch.where(empty, 0, logits)
    weights = torch.where(empty, 0, logits.softmax(-1))

    indices = sequence[:, None, None, None], head[:, None, None], positions
    keep = dropout_factors(options.dropout_p, call.seed, *indices, keys)
    keep = keep.float() if isinstance(keep, Tensor) else keep
    out = (weights[..., :-1] * keep) @ v
    return _State(q, k, v, score_slope, weights, keep, out, logits.logsumexp(-1))


def _hidden(call: Call, ahead: Tensor) -> Tensor:
    """`ahead` is each key's distance past each query's position."""
    left = math.inf if call.options.left == -1 else call.options.left
    right = math.inf if call.options.right == -1 else call.options.right
    hidden = (ahead < -left) | (ahead > (0 if call.options.causal else right))
    if call.mask is not None:
        hidden = hidden | ~call.mask
    return hidden if call.bias is None else hidden | call.bias.isneginf()
