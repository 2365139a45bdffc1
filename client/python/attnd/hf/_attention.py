"""The attention function: one layer of a step with attnd's cache, and a stateless call without."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from transformers.masking_utils import causal_mask_function

import attnd
from attnd._autograd import attend_eagerly
from attnd._call import HEADS_FIRST, Call, Options

from ._forward_pass import CachedStates, Keys, Values
from ._mask import (
    CAUSAL,
    FULL,
    OUTPUT_AT_PADDING,
    ScoreOptions,
    check_no_attention_weights,
    read_score_options,
)
from ._mask_function import MaskSpec, spec_of
from ._model import PACKING_ARGUMENTS, first_given
from ._packed import find_samples
from ._stateless import attend, attend_by_column, attend_traced
from ._tracing import is_traced
from ._versions import MASKS_HAVE_SPARE_KEYS, unstated_scale


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [batch, heads, new columns, dim]
    key: torch.Tensor,  # [batch, kv heads, columns, dim]
    value: torch.Tensor,  # [batch, kv heads, columns, value dim]
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:  # [batch, new columns, heads, value dim], and no weights
    if isinstance(key, CachedStates) or isinstance(value, CachedStates):
        cached = _attend_cached_untraced if is_dynamo_compiling() else _attend_cached
        return cached(module, query, key, value, attention_mask, dropout, scaling, options), None

    given = spec_of(attention_mask)
    plain = given and not dropout and not is_dynamo_compiling() and _SCORING.isdisjoint(options)
    if given and plain and (out := _decode_plainly(query, key, value, given, scaling)) is not None:
        return out, None
    spec, scores = _read_arguments(module, query, key, attention_mask, scaling, options)
    dropout = dropout if module.training else 0.0
    # Under autocast, rotary embeddings leave queries and keys wider than the values.
    if query.dtype != value.dtype or key.dtype != value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)
    if spec.window != FULL or spec.padding is not None:  # a mask that hides nothing fits any shape
        _check_fits(spec, query, key)

    if spec.traced or is_dynamo_compiling():
        out = attend_traced(query, key, value, spec, scores, dropout, options)
    elif query.shape[2] == 1 and not first_given(options, PACKING_ARGUMENTS):
        out = attend_by_column(query, key, value, spec.for_decode, scores, dropout)
    else:
        if not (pattern := spec.pattern).checked:
            if (samples := find_samples(pattern, options)) is not None:
                spec.pattern = pattern = replace(pattern, samples=samples)
            pattern.checked = True
        out = attend(query, key, value, pattern, scores, dropout)
    if given is None and attention_mask is not None and getattr(module, "is_causal", False):
        out = _fill_padding(out, attention_mask)
    return out, None


def _decode_plainly(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spec: MaskSpec, scale: object
) -> torch.Tensor | None:
    """The usual decode step, in as little Python as can be. None if it is anything else.

    A model's weights evict Python's code from the CPU's caches, and the general way then takes
    longer than a short sequence's attention.
    """
    rows, _, queries, keys = spec.shape
    if spec.traced or queries != 1 or type(scale) is not float:
        return None
    (left, right), filled, visible, _ = spec.for_decode
    if key.shape[2] != keys or query.shape[:3:2] != (rows, 1):
        return None
    if not query.dtype is key.dtype is value.dtype:
        return None
    if filled < keys:
        key, value = key.narrow(2, 0, filled), value.narrow(2, 0, filled)
    options = Options(scale, False, left, right, False, 0.0, 0.0, HEADS_FIRST)
    call = Call(query, key, value, visible, None, None, None, None, None, None, options)
    outputs = attend_eagerly(call, False)
    return outputs and outputs[0].transpose(1, 2)


def _attend_cached(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float,
    scaling: float | None,
    options: dict[str, Any],
) -> torch.Tensor:
    arguments = attention_mask, scaling, options
    if type(key) is Keys and type(value) is Values and not dropout:
        out = key.forward_pass.decode_as_before(query, key, value, arguments)
        if out is not None:
            return out
    if not isinstance(key, CachedStates) or not isinstance(value, CachedStates):
        raise attnd.Unsupported("the model pairs cached keys or values with others")
    spec, scores = _read_arguments(module, query, key, attention_mask, scaling, options)
    check_cacheable(dropout if module.training else 0.0, options)
    decided = spec_of(attention_mask) and scores["softmax_scale"] == scaling  # not by the module
    decisive = arguments if decided else None
    return key.forward_pass.attend(query, key, value, spec.pattern, scores, decisive)


_attend_cached_untraced = torch.compiler.disable(_attend_cached)


def _read_arguments(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    attention_mask: Any,
    scaling: float | None,
    options: dict[str, Any],
) -> tuple[MaskSpec, ScoreOptions]:
    check_options(options)
    if scaling is None:
        scaling = unstated_scale(module, query.shape[3])
    if (spec := spec_of(attention_mask)) is not None:
        return spec, read_score_options(scaling, None, options)

    # The layer has no mask, as in a vision encoder, or a custom one.
    causal = attention_mask is None and _is_causal(module, options)
    if not causal:
        # Positions repeat in a draft tree and in an image's grid, where they mark no sample.
        options.pop("position_ids", None)
    new, columns = query.shape[2], key.shape[2]
    spec = MaskSpec(
        shape=(query.shape[0], 1, new, columns),
        device=query.device,
        function=causal_mask_function if causal else _sees_all,
        window=CAUSAL if causal else FULL,
        first_query=max(columns - new, 0) if causal else 0,
        aligned=not causal or new <= columns,
        may_be_packed=causal and new == columns,
        traced=is_traced(query.device),
    )
    if MASKS_HAVE_SPARE_KEYS and attention_mask is not None and attention_mask.ndim == 4:
        attention_mask = attention_mask[..., :columns]
    return spec, read_score_options(scaling, attention_mask, options)


def _sees_all(_row: Any, _head: Any, query: Any, _key: Any) -> Any:
    return query >= 0


def _fill_padding(out: torch.Tensor, custom_mask: torch.Tensor) -> torch.Tensor:
    """In a decoder's custom mask, padding is a token that sees no key and that no query sees."""
    if custom_mask.shape[2:] != (out.shape[1],) * 2:
        return out
    seen = custom_mask if custom_mask.dtype == torch.bool else ~custom_mask.isneginf()
    padding = ~(seen.any(3) | seen.any(2))  # [batch, heads, columns]
    return out.masked_fill(padding.transpose(1, 2)[..., None], OUTPUT_AT_PADDING)


def _check_fits(spec: MaskSpec, query: torch.Tensor, key: torch.Tensor) -> None:
    rows, _, queries, _ = query.shape
    if spec.shape != (rows, 1, queries, key.shape[2]):
        described = spec.shape[0], *spec.shape[2:]
        raise attnd.InvalidArgument(
            f"the attention mask is for (rows, queries, keys) of {described}, and the layer has "
            f"{(rows, queries, key.shape[2])}"
        )


def _is_causal(module: torch.nn.Module, options: dict[str, Any]) -> bool:
    """Whether a layer that gives no mask means causal attention."""
    if options.get("sliding_window") is not None:
        raise attnd.Unsupported("attnd needs the model's mask to apply a sliding_window")
    causal = options.get("is_causal")
    return bool(getattr(module, "is_causal", False) if causal is None else causal)


# ---- Unsupported options ----

# Arguments of an attention function that would change its result. Models also pass along whatever
# else their caller gave them, so an unknown name cannot be an error.
UNSUPPORTED_OPTIONS = {
    "sinks": "a sink logit for each token",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "head_mask": "masking whole heads",
}

# These and all others that attnd reads beside its own mask.
_SCORING = frozenset(
    [
        *UNSUPPORTED_OPTIONS,
        *PACKING_ARGUMENTS,
        "softcap",
        "s_aux",
        "position_bias",
        "output_attentions",
    ]
)


def check_options(options: Mapping[str, Any]) -> None:
    """Refuses the options of the attention function that attnd does not support."""
    for name, feature in UNSUPPORTED_OPTIONS.items():
        if options.get(name) is not None:
            raise attnd.Unsupported(f"attnd does not support {feature} ({name})")
    check_no_attention_weights(options)


def check_cacheable(dropout: float, options: Mapping[str, Any]) -> None:
    """Refuses the training options, which attnd.hf.Cache does not support."""
    if dropout:
        raise attnd.Unsupported(
            f"attnd.hf.Cache does not support attention dropout ({dropout}); call model.eval()"
        )
    for name in PACKING_ARGUMENTS:
        if options.get(name) is not None:
            raise attnd.Unsupported(f"attnd.hf.Cache does not support packed samples ({name})")
