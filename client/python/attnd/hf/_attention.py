"""The attention function: a layer of a daemon step with our cache, a stateless call without."""

from __future__ import annotations

from typing import Any

import torch
from transformers import masking_utils

import attnd

from ._checks import check_no_right_padding, check_not_packed, check_options
from ._forward_pass import Cached
from ._mask import FULL, Mask, Pattern, describe_mask


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [batch, heads, new columns, dim]
    key: torch.Tensor,  # [batch, kv heads, columns, dim]
    value: torch.Tensor,  # [batch, kv heads, columns, value dim]
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:  # [batch, new columns, heads, value dim], and no weights
    check_options(module, dropout, options)
    if attention_mask is None:
        attention_mask = _implied_mask(module, query, key, options)
    if not isinstance(attention_mask, Mask):
        raise attnd.Unsupported(
            f"attnd does not support custom {len(attention_mask.shape)}-D attention masks or "
            "biases, only a 2-D padding mask given to the model"
        )
    pattern = attention_mask.pattern

    if isinstance(key, Cached) and isinstance(value, Cached):
        return key.forward_pass.attend(query, key, value, pattern, scaling), None
    if isinstance(key, Cached) or isinstance(value, Cached):
        raise attnd.Unsupported("the model pairs cached keys or values with others")
    if not pattern.checked:
        if (positions := options.get("position_ids")) is not None:
            check_not_packed(positions, pattern.real_queries)
        check_no_right_padding(pattern.real[:, : pattern.query_columns.start])
        pattern.checked = True
    return _attend_stateless(query, key, value, pattern, scaling), None


def _attend_stateless(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pattern: Pattern,
    scale: float | None,
) -> torch.Tensor:
    # Under autocast, rotary embeddings leave queries and keys wider than the values.
    query, key = query.to(value.dtype), key.to(value.dtype)
    queries, keys, window = pattern.queries, pattern.keys, pattern.window

    if window != FULL or keys.padded:  # a mask that hides nothing fits any shape
        rows, new, columns = query.shape[0], query.shape[2], key.shape[2]
        if queries.shape != (rows, new) or keys.shape != (rows, columns):
            raise attnd.InvalidArgument(
                f"the attention mask is for {keys.shape[0]} rows of {queries.shape[1]} queries and "
                f"{keys.shape[1]} keys, and the layer has {rows} rows of {new} and {columns}"
            )
    if not keys.padded:
        q, k, v = (states.transpose(1, 2) for states in (query, key, value))
        out = attnd.flash_attn_func(q, k, v, softmax_scale=scale, window_size=window)
        assert isinstance(out, torch.Tensor)
        return out
    out = attnd.flash_attn_varlen_func(
        queries.pack(query),
        keys.pack(key),
        keys.pack(value),
        queries.offsets,
        keys.offsets,
        queries.shape[1],
        keys.shape[1],
        softmax_scale=scale,
        window_size=window,
    )
    assert isinstance(out, torch.Tensor)
    return queries.unpack(out)


def _implied_mask(
    module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, options: dict[str, Any]
) -> Mask:
    """The mask of a layer that is given none, as in a vision encoder."""
    if options.get("sliding_window") is not None:
        raise attnd.Unsupported("attnd needs the model's mask to apply a sliding_window")
    causal = options.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", False)
    new, columns = query.shape[2], key.shape[2]
    return describe_mask(
        batch_size=len(query),
        q_length=new,
        kv_length=columns,
        q_offset=max(columns - new, 0) if causal else 0,
        mask_function=(
            masking_utils.causal_mask_function
            if causal
            else masking_utils.bidirectional_mask_function
        ),
        device=query.device,
    )
