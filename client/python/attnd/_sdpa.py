"""PyTorch's scaled_dot_product_attention, with its signature, broadcasting and alignment."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from attnd._arguments import check_tensor, flag, real
from attnd._attention import attend, seed_for
from attnd._call import HEADS_FIRST, Call, Options, broadcasts, in_context_parallel, is_causal_bias
from attnd._errors import InvalidArgument, Unsupported
from attnd._jagged import attend_jagged, is_jagged
from attnd._symbolic import fx_node, is_fx_proxy, surely

_DTYPES = torch.float32, torch.float16, torch.bfloat16
_MAX_HEAD_DIM = 576


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """query, key and value are [..., heads, tokens, dim], and broadcast before their last two axes.

    `attn_mask` is boolean, true where a key takes part, or else is added to the scores.
    `is_causal` aligns the first query with the first key, and combines with a mask.
    """
    if not type(query) is type(value) is Tensor and is_fx_proxy(query, key, value):
        return fx_node(scaled_dot_product_attention, **locals())  # type: ignore[no-any-return]
    if not type(is_causal) is type(enable_gqa) is bool:
        is_causal, enable_gqa = flag("is_causal", is_causal), flag("enable_gqa", enable_gqa)
    shape = None
    if batch := _plain_batch(query, key, value, enable_gqa):
        q, k, v = query, key, value
    else:
        _check_supported(query, key, value)
        if query.is_nested:
            _head_counts(query.size(1), key.size(1), value.size(1), enable_gqa)
            return attend_jagged(query, key, value, attn_mask, dropout_p, is_causal, scale)
        q, k, v, batch, shape = _as_one_batch(query, key, value, enable_gqa)

    mask = bias = None
    top_left = True
    if attn_mask is not None and is_causal_bias(attn_mask):
        top_left, is_causal = _is_top_left(attn_mask, q.shape[2], k.shape[2], is_causal), True
    elif attn_mask is not None:
        _, heads, queries, _ = q.shape
        term = _flatten_mask(attn_mask, (*batch, heads, queries, k.shape[2]))
        mask, bias = (term, None) if term.dtype == torch.bool else (None, term)
    if shape is not None and surely(q.shape[1] == 0):  # libattnd takes no empty heads
        q, k, v = (x.flatten()[:0].view(0, 1, *x.shape[2:]) for x in (q, k, v))
        mask = bias = None

    scale = None if scale is None else real("scale", scale)
    dropout_p = real("dropout_p", dropout_p)
    options = Options(scale, is_causal, -1, -1, top_left, 0.0, dropout_p, HEADS_FIRST)
    seed = seed_for(q, options, None) if dropout_p else None
    out, _ = attend(Call(q, k, v, mask, bias, None, None, None, None, seed, options), False)
    # Where PyTorch has no fused kernel, its output is contiguous.
    if shape is None:
        is_right = out.is_contiguous() or _has_fused_options(k, v, attn_mask, dropout_p)
        return out if is_right else out.contiguous()
    if not (
        _has_fused_shapes(query, key, value) and _has_fused_options(k, v, attn_mask, dropout_p)
    ):
        out = out.contiguous()
    if surely(shape[-1] == 0):
        out = out[..., :0]
    if len(shape) == 4 and not surely(shape[1] == 0):
        return out
    reshaped: Tensor = torch.ops.aten._unsafe_view(out, shape)  # autograd sees no view
    return reshaped


def why_unsupported(query: Tensor, key: Tensor, value: Tensor) -> str | None:
    """Why attnd cannot take a call that PyTorch may take, or None. torch.compile can trace it.

    A call that passes may still be a bad one, which both refuse.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not (x.is_cpu or x.is_cuda or x.is_meta):
            return f"{name} is on {x.device}; attnd takes CPU and CUDA tensors"
        if x.is_nested and not (is_jagged(query) and is_jagged(key) and is_jagged(value)):
            return (
                f"{name} is nested, so query, key and value must all have the jagged layout, as "
                "[batch, heads, ragged tokens, dim] without lengths"
            )
        if x.layout is not torch.strided and not x.is_nested:
            return f"{name} is sparse; it must be a plain tensor"
        if x.dtype not in _DTYPES:
            return f"{name} has dtype {x.dtype}; it must be float32, float16 or bfloat16"
        if x.dim() and surely(x.shape[-1] > _MAX_HEAD_DIM):
            return f"{name}'s head size is over {_MAX_HEAD_DIM}"
    if in_context_parallel():
        return "torch's context_parallel is in effect, and attnd would see only this rank's keys"
    return None


def _check_supported(query: Tensor, key: Tensor, value: Tensor) -> None:
    check_tensor("query", query)
    check_tensor("key", key)
    check_tensor("value", value)
    if reason := why_unsupported(query, key, value):
        raise Unsupported(reason)


def _plain_batch(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The batch axis, if the three need no broadcasting. Else no axis."""
    if is_dynamo_compiling() or not type(query) is type(key) is type(value) is Tensor:
        return ()
    if query.is_nested or key.is_nested or value.is_nested:
        return ()
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) == 4 and q[0] == k[0] and 0 not in k):
        return ()
    if k != v and not (k[:-1] == v[:-1] and v[-1]):
        return ()
    return (q[0],) if q[1] == k[1] or (enable_gqa and q[1] > 0 and q[1] % k[1] == 0) else ()


def _has_fused_shapes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) == len(v) and len(q) in (3, 4)) or surely(k[-2] == 0):
        return False
    return len(q) == 3 or not (surely(q[0] != k[0]) or surely(q[0] != v[0]))


def _has_fused_options(k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float) -> bool:
    if k.stride(3) != 1 or v.stride(3) != 1:
        return False
    if dropout_p or k.shape[3] != v.shape[3]:
        return k.is_cuda
    return (
        mask is None
        or is_causal_bias(mask)
        or k.is_cuda
        or not (mask.requires_grad or mask.dim() == 3)
    )


def _as_one_batch(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...], tuple[int, ...]]:
    """The three as [batch, heads, tokens, dim], then the batch's axes and the output's shape."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dim() < 2:
            raise InvalidArgument(
                f"{name} has shape {list(tensor.shape)}; it must be [..., tokens, dim]"
            )
    rank = max(query.dim(), key.dim(), value.dim())
    padded = max(rank, 4)
    q, k, v = (
        x if x.dim() == padded else x[(None,) * (padded - x.dim())] for x in (query, key, value)
    )
    batch = _broadcast("their batch axes", q.shape[:-3], k.shape[:-3], v.shape[:-3])
    heads, kv_heads = _head_counts(q.shape[-3], k.shape[-3], v.shape[-3], enable_gqa)
    shape = (*batch, heads, q.shape[-2], v.shape[-1])[padded - rank :]
    # libattnd takes no head size of 0. A zero adds nothing to a score, and the caller cuts v's.
    if surely(q.shape[-1] == 0) and surely(k.shape[-1] == 0):
        q, k = functional.pad(q, (0, 1)), functional.pad(k, (0, 1))
    if surely(v.shape[-1] == 0):
        v = functional.pad(v, (0, 1))
    return (
        _expand(q, batch, heads),
        _expand(k, batch, kv_heads),
        _expand(v, batch, kv_heads),
        batch,
        shape,
    )


def _is_top_left(bias: Any, queries: int, keys: int, is_causal: bool) -> bool:
    if is_causal:
        raise InvalidArgument("is_causal must be false when attn_mask is a CausalBias")
    if surely(bias.seq_len_q != queries) or surely(bias.seq_len_kv != keys):
        raise InvalidArgument(
            f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, and there are "
            f"{queries} and {keys}"
        )
    return bool(bias.variant.name != "LOWER_RIGHT")


def _broadcast(what: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The broadcast of shapes that have the same rank."""
    result = []
    for sizes in zip(*shapes, strict=True):
        size = [*(each for each in sizes if not surely(each == 1)), 1][0]
        if not all(broadcasts(each, size) for each in sizes):
            listed = ", ".join(str(list(shape)) for shape in shapes)
            raise InvalidArgument(f"query, key and value do not broadcast: {what} are {listed}")
        result.append(size)
    return tuple(result)


def _head_counts(q_heads: int, k_heads: int, v_heads: int, enable_gqa: bool) -> tuple[int, int]:
    """The output's heads, and the fewest KV heads that serve them."""
    heads = q_heads
    if not enable_gqa:
        (heads,) = _broadcast("without enable_gqa, their heads", (q_heads,), (k_heads,), (v_heads,))
    elif q_heads and not (
        k_heads and v_heads and q_heads % k_heads == 0 and q_heads % v_heads == 0
    ):
        raise InvalidArgument(
            f"query has {q_heads} heads; that must be a multiple of key's {k_heads} and "
            f"value's {v_heads}"
        )
    if broadcasts(v_heads, k_heads) and not surely(k_heads == 1):
        return heads, k_heads
    return heads, v_heads if surely(k_heads == 1) else heads


def _expand(x: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """[..., heads, tokens, dim] as [batch, heads, tokens, dim], by views wherever they will do."""
    if x.dim() == 4 and surely(x.shape[0] == batch[0]) and surely(x.shape[1] == heads):
        return x
    if not broadcasts(x.shape[-3], heads):
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    rest = (heads, *x.shape[-2:])
    return x.expand(*batch, *rest).reshape(math.prod(batch), *rest)


def _flatten_mask(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    """Gives a mask one batch axis. It is expanded only if it varies along some of several."""
    check_tensor("attn_mask", mask)
    if not is_dynamo_compiling() and mask.is_inference() and torch.is_grad_enabled():
        mask = mask.clone()  # one that was cached during validation, which autograd cannot save
    given = mask.shape
    sizes = (1,) * (len(scores) - len(given)) + tuple(given)
    if len(sizes) > len(scores) or not all(map(broadcasts, sizes, scores)):
        raise InvalidArgument(
            f"attn_mask has shape {list(mask.shape)}; it must broadcast to {list(scores)}"
        )
    if len(scores) == 4:
        return mask if len(given) == 4 else mask[(None,) * (4 - len(given))]
    batch = sizes[:-3] if surely(math.prod(sizes[:-3]) == 1) else scores[:-3]
    return mask.expand(*batch, *sizes[-3:]).reshape(math.prod(batch), *sizes[-3:])
