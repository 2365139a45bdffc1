"""The attention function: one layer of a step with attnd's cache, and a stateless call without."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

import attnd

from ._forward_pass import CachedStates, Keys, Values
from ._mask import (
    FULL,
    OUTPUT_AT_PADDING,
    Mask,
    MaskPattern,
    ScoreOptions,
    check_no_right_padding,
    read_score_options,
    with_mask,
)
from ._model import PACKING_ARGUMENTS
from ._packed import find_samples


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
    arguments = attention_mask, scaling, options
    if type(key) is Keys and type(value) is Values and not dropout:
        out = key.forward_pass.decode_as_before(query, key, value, arguments)
        if out is not None:
            return out, None

    check_options(options)
    dropout = dropout if module.training else 0.0
    if isinstance(attention_mask, Mask):
        mask, scores = attention_mask, read_score_options(scaling, None, options)
    else:
        causal = attention_mask is None and _is_causal(module, options)
        mask = _plain_mask(query, key, causal)
        scores = read_score_options(scaling, attention_mask, options)
        if not causal:
            # Positions repeat in a draft tree and in an image's grid, where they mark no sample.
            options.pop("position_ids", None)

    if isinstance(key, CachedStates) and isinstance(value, CachedStates):
        check_cacheable(dropout, options)
        decisive = arguments if attention_mask is mask else None  # else the module has a say
        return key.forward_pass.attend(query, key, value, mask.pattern, scores, decisive), None
    if isinstance(key, CachedStates) or isinstance(value, CachedStates):
        raise attnd.Unsupported("the model pairs cached keys or values with others")
    if not (pattern := mask.pattern).checked:
        check_no_right_padding(pattern.real[:, : pattern.query_columns.start])
        samples = find_samples(pattern, options)
        mask.pattern = replace(pattern, samples=samples, checked=True)
    out = _attend_stateless(query, key, value, mask.pattern, scores, dropout)
    custom_mask = None if attention_mask is mask else attention_mask
    if custom_mask is not None and getattr(module, "is_causal", False):
        out = _fill_padding(out, custom_mask)
    return out, None


def _fill_padding(out: torch.Tensor, custom_mask: torch.Tensor) -> torch.Tensor:
    """In a decoder's custom mask, padding is a token that sees no key and that no query sees."""
    if custom_mask.shape[2:] != (out.shape[1],) * 2:
        return out
    seen = custom_mask if custom_mask.dtype == torch.bool else ~custom_mask.isneginf()
    padding = ~(seen.any(3) | seen.any(2))  # [batch, heads, columns]
    return out.masked_fill(padding.transpose(1, 2)[..., None], OUTPUT_AT_PADDING)


def _attend_stateless(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pattern: MaskPattern,
    scores: ScoreOptions,
    dropout: float,
) -> torch.Tensor:
    # Under autocast, rotary embeddings leave queries and keys wider than the values.
    query, key = query.to(value.dtype), key.to(value.dtype)
    window = pattern.window
    dense = window is not None and not pattern.keys.padded and pattern.samples is None
    if window != FULL or not dense:  # a mask that hides nothing fits any shape
        _check_fits(pattern, query, key)

    # A mask or a bias is indexed by column, so with either the batch keeps its padding.
    needs_tensor_mask = window is None or scores["mask"] is not None or scores["bias"] is not None
    if needs_tensor_mask and not dense:
        window, scores = FULL, with_mask(scores, pattern.visible)
    assert window is not None
    if dense or needs_tensor_mask:
        q, k, v = (states.transpose(1, 2) for states in (query, key, value))
        out = attnd.attention(q, k, v, window_size=window, dropout_p=dropout, **scores)
        return (
            out
            if dense or pattern.fully_masked is None
            else out.masked_fill(pattern.fully_masked, OUTPUT_AT_PADDING)
        )

    queries, keys = pattern.queries, pattern.keys
    out = attnd.attention(
        queries.unpad(query),
        keys.unpad(key),
        keys.unpad(value),
        cu_seqlens_q=queries.offsets,
        cu_seqlens_k=keys.offsets,
        window_size=window,
        dropout_p=dropout,
        **scores,
    )
    return queries.pad(out)


def _check_fits(pattern: MaskPattern, query: torch.Tensor, key: torch.Tensor) -> None:
    described = len(pattern.real), len(pattern.query_columns), len(pattern.key_columns)
    given = len(query), query.shape[2], key.shape[2]
    if described != given:
        raise attnd.InvalidArgument(
            f"the attention mask is for (rows, queries, keys) of {described}, and the layer has "
            f"{given}"
        )


def _is_causal(module: torch.nn.Module, options: dict[str, Any]) -> bool:
    """Whether a layer that gives no mask means causal attention."""
    if options.get("sliding_window") is not None:
        raise attnd.Unsupported("attnd needs the model's mask to apply a sliding_window")
    causal = options.get("is_causal")
    return bool(getattr(module, "is_causal", False) if causal is None else causal)


def _plain_mask(query: torch.Tensor, key: torch.Tensor, causal: bool) -> Mask:
    """For a layer that has no mask, as in a vision encoder, or a custom one."""
    new, columns = query.shape[2], key.shape[2]
    past = max(columns - new, 0) if causal else 0
    pattern = MaskPattern(
        real=query.new_ones(len(query), columns, dtype=torch.bool),
        query_columns=range(past, past + new),
        key_columns=range(columns),
        mask_function=causal_mask_function if causal else bidirectional_mask_function,
    )
    return Mask.of(pattern)


# ---- Unsupported options ----

# Arguments of an attention function that would change its result. Models also pass along whatever
# else their caller gave them, so an unknown name cannot be an error.
UNSUPPORTED_OPTIONS = {
    "sinks": "a sink logit for each token",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}


def check_options(options: Mapping[str, Any]) -> None:
    """Refuses the options of the attention function that attnd does not support."""
    for name, value in options.items():
        if name in UNSUPPORTED_OPTIONS and value is not None:
            raise attnd.Unsupported(f"attnd does not support {UNSUPPORTED_OPTIONS[name]} ({name})")
    if options.get("output_attentions") or _records_attentions():
        raise attnd.Unsupported(
            "output_attentions needs the attention weights, which attnd never forms; "
            'use attn_implementation="eager"'
        )


def check_cacheable(dropout: float, options: Mapping[str, Any]) -> None:
    """Refuses the training options, which attnd.hf.Cache does not support."""
    if dropout:
        raise attnd.Unsupported(
            f"attnd.hf.Cache does not support attention dropout ({dropout}); call model.eval()"
        )
    for name in PACKING_ARGUMENTS:
        if options.get(name) is not None:
            raise attnd.Unsupported(f"attnd.hf.Cache does not support packed samples ({name})")


def _records_attentions() -> bool:
    """Some models, such as GPT-2, do not pass output_attentions on, and record weights by a hook.

    Only a private name of transformers shows that. If it is removed, such a model returns no
    weights instead of raising.
    """
    capturing = sys.modules.get("transformers.utils.output_capturing")
    collector = getattr(capturing, "_active_collector", None)
    return collector is not None and "attentions" in (collector.get() or ())
