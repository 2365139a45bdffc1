"""flash-attn 2's training functions, with its names, argument order and defaults.

With `return_attn_probs` each returns (out, lse, None), and otherwise out; hence the type Any.
`deterministic` is accepted because attnd always is, and `max_seqlen` is never trusted.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attnd._arguments import check_integers, check_tensor, flag, is_bool
from attnd._attention import attend, attention, seed_for
from attnd._call import Call, Options
from attnd._errors import InvalidArgument
from attnd._kvcache import attend_to_blocks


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
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """A dense batch: q, k and v are [batch, tokens, heads, dim]. See `attnd.attention`."""
    flag("deterministic", deterministic)
    with_lse = flag("return_attn_probs", return_attn_probs)
    options = Options.of(softmax_scale, causal, window_size, softcap, dropout_p)
    call = Call(q, k, v, seed=seed_for(q, options, None), options=options)
    return _result(attend(call.with_modifiers(None, None, alibi_slopes, None), with_lse), with_lse)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [batch, tokens, 3, heads, dim]."""
    q, k, v = unstack("qkv", qkv, 3, "[batch, tokens, 3, heads, dim]")
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *options, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [batch, tokens, 2, heads, dim]."""
    k, v = unstack("kv", kv, 2, "[batch, tokens, 2, heads, dim]")
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *options, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """A packed batch: q, k and v are [tokens, heads, dim]. See `attnd.attention`.

    With `block_table` k and v are [pages, page size, heads, dim], and there is no backward pass.
    """
    check_integers("cu_seqlens_q", cu_seqlens_q, 1, "[sequences + 1]")
    check_integers("cu_seqlens_k", cu_seqlens_k, 1, "[sequences + 1]")
    for name, length in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        # A bool or a fraction here is a later argument in the wrong position.
        if is_bool(length) or (isinstance(length, float) and length % 1):
            raise InvalidArgument(f"{name} is {length!r}; it must be an integer")
    flag("deterministic", deterministic)
    if block_table is not None:
        scalars = Options.of(softmax_scale, causal, window_size, softcap, dropout_p)
        paged = q, k, v, block_table, cu_seqlens_q, cu_seqlens_k
        return _result(attend_to_blocks(*paged, scalars, alibi_slopes), return_attn_probs)
    options = _keywords(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    return _result(attention(q, k, v, return_lse=True, **options), return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [tokens, 3, heads, dim]."""
    q, k, v = unstack("qkv", qkv, 3, "[tokens, 3, heads, dim]")
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    options = _keywords(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(deterministic=deterministic, return_attn_probs=return_attn_probs)
    return flash_attn_varlen_func(q, k, v, *lengths, **options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [tokens, 2, heads, dim]."""
    k, v = unstack("kv", kv, 2, "[tokens, 2, heads, dim]")
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = _keywords(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(deterministic=deterministic, return_attn_probs=return_attn_probs)
    return flash_attn_varlen_func(q, k, v, *lengths, **options)


def _keywords(*values: object) -> dict[str, Any]:
    names = ("dropout_p", "softmax_scale", "causal", "window_size", "softcap", "alibi_slopes")
    return dict(zip(names, values, strict=True))


def _result(out_and_lse: tuple[Tensor, Tensor], return_attn_probs: bool) -> Any:
    wanted = flag("return_attn_probs", return_attn_probs)
    return (*out_and_lse, None) if wanted else out_and_lse[0]


def unstack(name: str, stacked: Tensor, count: int, axes: str) -> tuple[Tensor, ...]:
    check_tensor(name, stacked)
    if stacked.dim() != axes.count(",") + 1 or stacked.shape[-3] != count:
        raise InvalidArgument(f"{name} has shape {list(stacked.shape)}; it must be {axes}")
    return stacked.unbind(-3)
