"""The interface of FlashAttention-3, on attnd.

`num_splits`, `pack_gqa`, `sm_margin`, `scheduler_metadata` and `max_seqlen` only tune its launches,
and attnd plans its own. Unlike flash-attn 2's, its output is contiguous whatever q's strides.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import attnd
from attnd._arguments import check_integers, check_tensor, flag, int64
from attnd._attention import attend
from attnd._call import Call, Options
from attnd._errors import InvalidArgument
from attnd._kvcache import attend_to_blocks
from attnd.shim import _kernels


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are [batch, tokens, heads, dim]. Returns out, or (out, lse)."""
    _refuse_unsupported(q_descale, k_descale, v_descale, attention_chunk)
    call = Call(q, k, v, options=Options.of(softmax_scale, causal, window_size, softcap))
    return _attend(call, qv, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [batch, tokens, 3, heads, dim], or with `num_heads_q` [batch, tokens, heads, dim]."""
    _refuse_unsupported(q_descale, k_descale, v_descale, attention_chunk)
    q, k, v = _kernels.split_qkv(qkv, num_heads_q)
    call = Call(q, k, v, options=Options.of(softmax_scale, causal, window_size, softcap))
    return _attend(call, None, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are [tokens, heads, dim]. Only a sequence's first `seqused` rows take part."""
    _refuse_unsupported(q_descale, k_descale, v_descale, attention_chunk)
    options = Options.of(softmax_scale, causal, window_size, softcap)
    call = _kernels.make_call(q, k, v, options, None, cu_seqlens_q, cu_seqlens_k)
    return _attend(_kernels.only_used_rows(call, seqused_q, seqused_k), qv, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """See `attnd.flash_attn_with_kvcache`. With `cu_seqlens_q`, q is [tokens, heads, dim].

    Returns out, or out, the LSE and two empty tensors in place of the splits' partial results.
    """
    _refuse_unsupported(q_descale, k_descale, v_descale, attention_chunk)
    _kernels.refuse(qv=qv, cu_seqlens_k_new=cu_seqlens_k_new, rotary_seqlens=rotary_seqlens)
    return_softmax_lse = flag("return_softmax_lse", return_softmax_lse)
    if cu_seqlens_q is None:
        out, lse = attnd.flash_attn_with_kvcache(
            *(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin),
            *(cache_seqlens, cache_batch_idx, cache_leftpad, page_table),
            softmax_scale=softmax_scale,
            causal=causal,
            window_size=window_size,
            softcap=softcap,
            rotary_interleaved=rotary_interleaved,
            return_softmax_lse=True,
        )
    else:
        _kernels.refuse(k=k, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin)
        _kernels.refuse(cache_leftpad=cache_leftpad)
        table, cu_k = _pages(k_cache, cu_seqlens_q, cache_seqlens, cache_batch_idx, page_table)
        options = Options.of(softmax_scale, causal, window_size, softcap)
        out, lse = attend_to_blocks(q, k_cache, v_cache, table, cu_seqlens_q, cu_k, options)
    out = out.contiguous()
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out


def _pages(
    cache: Tensor,
    cu_q: Tensor,
    lengths: int | Tensor | None,
    entries: Tensor | None,
    table: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The block_table and cu_seqlens_k of a cache, for a packed q."""
    check_tensor("k_cache", cache)
    check_integers("cu_seqlens_q", cu_q, 1, "[sequences + 1]")
    if entries is not None:
        check_integers("cache_batch_idx", entries, 1, "[sequences]")
    if table is None:
        table = (torch.arange(len(cu_q) - 1).to(cu_q) if entries is None else entries)[:, None]
    else:
        check_integers("page_table", table, 2, "[sequences, pages]")
        table = table if entries is None else table.index_select(0, entries)
    if not isinstance(lengths, Tensor):
        length = table.shape[1] * cache.shape[1] if lengths is None else lengths
        lengths = torch.full_like(cu_q[1:], int64("cache_seqlens", length))
    check_integers("cache_seqlens", lengths, 1, "[sequences]")
    return table, _kernels.offsets_of(lengths)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges [splits, batch, tokens, heads, dim] by their LSEs, [splits, batch, tokens, heads]."""
    check_tensor("out_partial", out_partial)
    check_tensor("lse_partial", lse_partial)
    if out_partial.dim() != 5 or lse_partial.shape != out_partial.shape[:-1]:
        raise InvalidArgument(
            f"out_partial and lse_partial have shapes {list(out_partial.shape)} and "
            f"{list(lse_partial.shape)}; they must be [splits, batch, tokens, heads, dim] and the "
            "same without dim"
        )
    total = out_partial.new_zeros(out_partial.shape[1:], dtype=torch.float32)
    lse = total.new_full(lse_partial.shape[1:], -torch.inf).mT
    for part, part_lse in zip(out_partial, lse_partial, strict=True):
        total, lse = attnd.merge_states(total, lse, part, part_lse.mT)
    return _kernels.store("out", out, total.to(out_dtype or out_partial.dtype)), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *tuning: Any,
    **named_tuning: Any,
) -> Tensor:
    """An empty plan, since attnd plans each call itself."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The private forward that ring attention calls. It takes no cache."""
    _refuse_unsupported(q_descale, k_descale, v_descale, attention_chunk)
    _kernels.refuse(k_new=k_new, v_new=v_new, cu_seqlens_k_new=cu_seqlens_k_new)
    _kernels.refuse(page_table=page_table, kv_batch_idx=kv_batch_idx, leftpad_k=leftpad_k)
    _kernels.refuse(rotary_cos=rotary_cos, rotary_sin=rotary_sin, seqlens_rotary=seqlens_rotary)
    options = Options.of(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    call = _kernels.make_call(q, k, v, options, None, cu_seqlens_q, cu_seqlens_k)
    out, lse = _attend(_kernels.only_used_rows(call, seqused_q, seqused_k), qv, True)
    return _kernels.store("out_", out_, out), lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # spelt as in FlashAttention-3
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Fills dq, dk and dv, and returns each row's dO.O."""
    options = Options.of(softmax_scale, is_causal, (window_size_left, window_size_right), softcap)
    call = _kernels.make_call(q, k, v, options, None, cu_seqlens_q, cu_seqlens_k)
    call = _kernels.only_used_rows(call, sequed_q, sequed_k)
    return _kernels.backward(call, dout, out, softmax_lse, (dq, dk, dv))[3]


def _refuse_unsupported(
    q_descale: Tensor | None, k_descale: Tensor | None, v_descale: Tensor | None, chunk: int
) -> None:
    _kernels.refuse(
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, attention_chunk=chunk or None
    )


def _attend(call: Any, qv: Tensor | None, return_attn_probs: bool) -> Any:
    """With `qv` a score is q.k + qv.v, as in multi-head latent attention."""
    if qv is not None:
        for name, tensor in (("q", call.q), ("k", call.k), ("v", call.v), ("qv", qv)):
            check_tensor(name, tensor)
        if qv.shape != (shape := (*call.q.shape[:-1], call.v.shape[-1])):
            raise InvalidArgument(f"qv has shape {list(qv.shape)}; it must be {list(shape)}")
        call = call._replace(q=torch.cat([call.q, qv], -1), k=torch.cat([call.k, call.v], -1))
    with_lse = flag("return_attn_probs", return_attn_probs)
    out, lse = attend(call, with_lse)
    out = out.contiguous()
    return (out, lse) if with_lse else out
