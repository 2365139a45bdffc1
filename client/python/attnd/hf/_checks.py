"""Refusals of inputs that would otherwise give wrong tokens without a word.

Throughout, `real` is a bool [batch, columns] that is false at padding.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from transformers.utils.output_capturing import _active_collector

import attnd

# Arguments of an attention function that change its result. Models also pass along whatever else
# their caller gave them, so an unknown name cannot be an error.
UNSUPPORTED_OPTIONS = {
    "softcap": "a softcap on attention scores",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "position_bias": "a position bias",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "cu_seq_lens_q": "packed sequences",
    "cu_seq_lens_k": "packed sequences",
    "seq_idx": "packed sequences",
}

_FED_AGAIN = (
    "are cached tokens being fed again? generate() does that when the whole prompt is cached, and "
    "when assisted decoding starts from a cache that is not empty; crop() or reset() it first"
)


def check_options(module: torch.nn.Module, dropout: float, options: Mapping[str, Any]) -> None:
    """Checks what a layer asks of the attention function."""
    for name, value in options.items():
        if name in UNSUPPORTED_OPTIONS and value is not None:
            raise attnd.Unsupported(f"attnd does not support {UNSUPPORTED_OPTIONS[name]} ({name})")
    if dropout and module.training:
        raise attnd.Unsupported(
            f"attnd does not support attention dropout ({dropout}); call model.eval()"
        )
    # Some models, GPT-2 among them, keep the flag to themselves and record the weights by a hook.
    recording = _active_collector.get() or ()  # type: ignore[no-untyped-call]
    if options.get("output_attentions") or "attentions" in recording:
        raise attnd.Unsupported(
            "output_attentions needs the attention weights, which attnd never forms; "
            'use attn_implementation="eager"'
        )


def check_inputs(inputs: Mapping[str, Any], cached: torch.Tensor) -> None:
    """Checks that the arguments of a model's forward() continue the `cached` real tokens.

    It needs them as the caller gave them: further in, the mask has been cast to bool and padded.
    """
    tokens = inputs.get("input_ids")
    if tokens is None:
        tokens = inputs.get("inputs_embeds")
    if tokens is None:
        return
    (rows, new), past = tokens.shape[:2], cached.shape[1]
    if past and rows != len(cached):
        raise attnd.Unsupported(
            f"the cache holds a batch of {len(cached)} and is given one of {rows}; it cannot copy "
            "rows, so num_return_sequences needs an empty cache"
        )

    mask = inputs.get("attention_mask")
    real = tokens.new_ones(rows, new, dtype=torch.bool)
    if isinstance(mask, torch.Tensor) and mask.ndim == 2:
        if (mask > 1).any():
            raise attnd.Unsupported(
                "attention_mask holds segment ids; attnd does not support packed sequences"
            )
        if mask.shape[1] != past + new:
            raise attnd.InvalidArgument(
                f"attention_mask has {mask.shape[1]} columns for {past} cached and {new} new "
                f"tokens: {_FED_AGAIN}"
            )
        real = mask[:, past:].bool()

    if (positions := inputs.get("position_ids")) is not None:
        if past and _overlap(positions, real, cached.sum(1, keepdim=True)):
            raise attnd.InvalidArgument(
                f"position_ids do not follow the {past} tokens in the cache: {_FED_AGAIN}"
            )
        check_not_packed(positions, real)


def check_not_packed(positions: torch.Tensor, real: torch.Tensor) -> None:
    """Checks that positions rise along each row. A restart marks the next sequence of a pack."""
    if positions.ndim != 2 or positions.shape[1] != real.shape[1] or real.shape[1] < 2:
        return
    highest = torch.where(real, positions, -1).cummax(1).values
    if (real[:, 1:] & (positions[:, 1:] <= highest[:, :-1])).any():
        raise attnd.Unsupported(
            "position_ids restart within a row, as they do for packed sequences and when "
            "generating after right padding; attnd supports neither"
        )


def check_no_right_padding(real: torch.Tensor) -> None:
    """Checks that the last column, from which the next token is drawn, has been computed."""
    if (real.any(1, keepdim=True) & ~real[:, -1:]).any():
        raise attnd.Unsupported(
            "attnd computes nothing at padding, so it cannot continue from right padding; "
            'use padding_side="left"'
        )


def _overlap(positions: torch.Tensor, real: torch.Tensor, lengths: torch.Tensor) -> bool:
    if positions.shape[-1] not in (1, real.shape[1]):  # sliced past the end of the prompt
        return True
    if positions.ndim == 3:  # [axes, batch, columns]: an image takes fewer positions than tokens
        positions, lengths = positions.amax(0), lengths.clamp(max=1)
    return bool((real & (positions < lengths)).any())
