"""One layer's attention without attnd's cache, as a call of `attnd.attention`.

A traced layer cannot branch on the values of a mask. It picks its call from what is known of the
mask's form, and works out the samples of a packed batch in tensors of fixed sizes.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import attnd
from attnd import _attention
from attnd._attention import seed_for
from attnd._call import HEADS_FIRST, Call, Options

from ._mask import (
    FULL,
    OUTPUT_AT_PADDING,
    ColumnMask,
    MaskPattern,
    ScoreOptions,
    evaluate,
    with_mask,
)
from ._mask_function import MaskSpec
from ._model import PACKING_ARGUMENTS, first_given
from ._packed import number_samples

# Up to here, to mask the padding costs less than to copy the keys and values without it.
_FEW_QUERIES = 16


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: MaskPattern,
    scores: ScoreOptions,
    dropout: float,
) -> Tensor:
    """Leaves the padding out if that pays. A mask or a bias is indexed by column, so keeps it."""
    packs = pattern.samples is not None or (query.shape[2] > _FEW_QUERIES and pattern.keys.padded)
    if not packs or pattern.window is None or _has_terms(scores):
        return attend_by_column(query, key, value, pattern.by_column, scores, dropout)

    queries, keys = pattern.queries, pattern.keys
    out = attnd.attention(
        queries.unpad(query),
        keys.unpad(key),
        keys.unpad(value),
        cu_seqlens_q=queries.offsets,
        cu_seqlens_k=keys.offsets,
        window_size=pattern.window,
        dropout_p=dropout,
        **scores,
    )
    return queries.pad(out)


def attend_traced(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spec: MaskSpec,
    scores: ScoreOptions,
    dropout: float,
    options: Mapping[str, Any],
) -> Tensor:
    rows, _, queries, _ = query.shape
    keys = key.shape[2]
    real = None if spec.padding is None else spec.padding[:, spec.first_key : spec.first_key + keys]
    window = spec.window if spec.window == FULL or spec.aligned else None
    samples = _samples(spec, options, real, (rows, queries, keys), query.device)

    if samples is not None and window is not None and real is None and not _has_terms(scores):
        offsets = _offsets(samples, options)
        q, k, v = (states.transpose(1, 2).flatten(0, 1) for states in (query, key, value))
        out = attnd.attention(
            q,
            k,
            v,
            cu_seqlens_q=offsets,
            cu_seqlens_k=offsets,
            window_size=window,
            dropout_p=dropout,
            **scores,
        )
        return out.reshape(rows, queries, *out.shape[1:])

    parts = [] if real is None else [real[:, None, None]]
    if samples is not None:
        parts.append(samples[:, None, :, None] == samples[:, None, None])
    if window is None:
        shape, first = (rows, queries, keys), (spec.first_query, spec.first_key)
        parts.append(evaluate(spec.function, spec.needs_vmap, shape, *first, spec.device))
    visible = None
    for part in parts:
        visible = part.to(query.device) if visible is None else visible & part.to(query.device)
    mask = ColumnMask(window or FULL, keys, visible, real is not None and window != FULL)
    return attend_by_column(query, key, value, mask, scores, dropout)


def attend_by_column(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: ColumnMask,
    scores: ScoreOptions,
    dropout: float,
) -> Tensor:
    if mask.keys < key.shape[2] and mask.window != FULL:
        key, value = key[:, :, : mask.keys], value[:, :, : mask.keys]
        for name in ("mask", "bias"):
            if (grid := scores[name]) is not None:
                scores = {**scores, name: grid[..., : mask.keys]}  # type: ignore[misc]
    scores = with_mask(scores, mask.visible)
    # As attnd.attention, but without the views that would put the tokens first.
    options = Options.of(
        scores["softmax_scale"], False, mask.window, scores["softcap"], dropout, axes=HEADS_FIRST
    )
    call = Call(query, key, value, seed=seed_for(query, options, None), options=options)
    call = call.with_modifiers(scores["mask"], scores["bias"], None, scores["sinks"])
    out, lse = _attention.attend(call, mask.has_padding_queries)
    if mask.has_padding_queries:
        out = out.masked_fill(lse.detach().isneginf()[..., None], OUTPUT_AT_PADDING)
    return out.transpose(1, 2).contiguous()


def _has_terms(scores: ScoreOptions) -> bool:
    return scores["mask"] is not None or scores["bias"] is not None


def _samples(
    spec: MaskSpec,
    options: Mapping[str, Any],
    real: Tensor | None,
    shape: tuple[int, int, int],
    device: torch.device,
) -> Tensor | None:
    """`number_samples`, or None if the batch is known not to be packed."""
    rows, queries, keys = shape
    marker, positions = first_given(options, PACKING_ARGUMENTS), None
    if spec.may_be_packed:
        positions = options.get("position_ids") if spec.positions is None else spec.positions
    if not marker and (positions is None or positions.ndim != 2):
        return None
    if queries != keys and spec.traced and not marker:  # cross-attention
        return None
    if queries != keys:
        raise attnd.Unsupported(
            f"{marker or 'position_ids'} marks packed samples in {queries} columns and there are "
            f"{keys} of keys: packed samples can neither follow cached tokens nor go into a "
            "static cache"
        )
    real = torch.ones(rows, keys, dtype=torch.bool, device=device) if real is None else real
    return number_samples(real, positions, spec.splits, options)


def _offsets(samples: Tensor, options: Mapping[str, Any]) -> Tensor:
    """Without the caller's offsets, there is room for every token to be a sample."""
    if (given := options.get("cu_seq_lens_q")) is not None:
        return torch.as_tensor(given)
    numbers = samples.flatten()
    return torch.searchsorted(numbers, torch.arange(numbers.shape[0] + 1, device=numbers.device))
