"""The mask function, which describes a mask where transformers' own would build it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers import masking_utils

import attnd

from ._mask_inputs import take_positions
from ._pattern import Pattern
from ._stand_in import StandIn


class Mask(StandIn):
    """Takes a Pattern to the attention function. It is 4-D so that models count it as finished."""

    refusal = (
        "this model computes with its attention mask ({operator}), so it has a bias or an "
        'attention of its own and cannot use attn_implementation="attnd"'
    )
    pattern: Pattern

    @classmethod
    def of(cls, pattern: Pattern) -> Mask:
        shape = len(pattern.real), 1, len(pattern.query_columns), len(pattern.key_columns)
        mask = cls.shaped(shape, torch.bool, pattern.real.device)
        mask.pattern = pattern
        return mask

    def detach(self) -> Mask:
        """Reentrant gradient checkpointing detaches every argument of a layer."""
        return self

    def __getitem__(self, index: Any) -> torch.Tensor:
        """Allows `mask[:, :, -n:, :]`: Gemma 4 runs its last layers on the last tokens only."""
        match index:
            case (rows, heads, slice(stop=None, step=None) as tail, keys) if (
                rows == heads == keys == slice(None)
            ):
                columns = self.pattern.query_columns[tail]
                return Mask.of(replace(self.pattern, query_columns=columns))
        return super().__getitem__(index)


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    local_size: int | None = None,
    config: object = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask:
    """The mask function, with the arguments that transformers gives every one of them."""
    real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if real is None:
        real = torch.ones(batch_size, kv_offset + kv_length, dtype=torch.bool, device=device)
    elif real.ndim != 2:
        raise attnd.Unsupported(f"attnd takes a 2-D attention_mask, and this is {real.ndim}-D")

    pattern = Pattern(
        real=real.expand(batch_size, -1),
        query_columns=range(q_offset, q_offset + q_length),
        key_columns=range(kv_offset, kv_offset + kv_length),
        sees=mask_function,
        needs_vmap=use_vmap,
        size_hint=local_size or getattr(config, "sliding_window", None),
        positions=take_positions(),
    )
    return Mask.of(pattern)
