"""The mask function: reduces a transformers mask to padding and a window, or refuses it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from transformers import masking_utils

import attnd

from ._packing import Packing
from ._stand_in import StandIn

# How far a query sees to its left and to its right, -1 for no limit: attnd's `window_size`.
Window = tuple[int, int]
CAUSAL: Window = (-1, 0)
FULL: Window = (-1, -1)

_BLOCK_ELEMENTS = 1 << 22  # of a mask evaluated at a time, so that memory stays linear


@dataclass(eq=False)
class Pattern:
    """What one mask says about a pass. The layers share it, and each answer is worked out once.

    Answers are lazy also because models make masks that none of their layers use.
    """

    real: torch.Tensor  # bool [batch, columns], from the first cached column on; false at padding
    query_columns: range
    key_columns: range
    sees: Callable[..., Any]  # (row, head, query column, key column) -> bool
    needs_vmap: bool
    size_hint: int | None  # of the sliding window, if `sees` has one
    checked: bool = field(default=False, init=False)  # against the rest of the pass

    @cached_property
    def real_queries(self) -> torch.Tensor:
        return self.real[:, self.query_columns.start : self.query_columns.stop]

    @cached_property
    def real_keys(self) -> torch.Tensor:
        return self.real[:, self.key_columns.start : self.key_columns.stop]

    @cached_property
    def queries(self) -> Packing:
        if self.window == FULL:
            # The padding is that of the keys, which in cross-attention says nothing of the queries.
            return Packing(self.real.new_ones(len(self.real), len(self.query_columns)))
        return Packing(self.real_queries)

    @cached_property
    def keys(self) -> Packing:
        return Packing(self.real_keys if self.window == FULL else self._real_keys_so_far)

    @cached_property
    def window(self) -> Window:
        if self.sees is masking_utils.causal_mask_function:
            return CAUSAL
        if self.sees is masking_utils.bidirectional_mask_function:
            return FULL
        # The function is a nest of closures that any model may add to. Its values can be trusted,
        # where its arguments and the layer's `sliding_window` tell only part of the story.
        size = self.size_hint
        guesses = [(size - 1, 0), CAUSAL, (size, size), FULL] if size else [CAUSAL, FULL]
        window = next(filter(self._equals, guesses), None)
        if window is None:
            raise attnd.Unsupported(
                "attnd supports causal, full and sliding-window masks, and this is none of them: "
                "it has chunked attention, bidirectional blocks or another overlay"
            )
        if window[0] >= 0:
            self._check_no_holes(window)
        return window

    @cached_property
    def _real_keys_so_far(self) -> torch.Tensor:
        """Leaves out a static cache's empty slots: attnd aligns the last query and the last key."""
        real = self.real_keys.clone()
        real[:, self.query_columns.stop - self.key_columns.start :] = False
        return real

    def _equals(self, window: Window) -> bool:
        """Whether real queries see the same real keys under `window` as under `sees`."""
        left, right = window
        device = self.real.device
        keys = torch.arange(self.key_columns.start, self.key_columns.stop, device=device)
        height = max(1, _BLOCK_ELEMENTS // self.real_keys.numel())
        for start in self.query_columns[::height]:
            stop = min(start + height, self.query_columns.stop)
            queries = torch.arange(start, stop, device=device)[:, None]
            wanted = masking_utils.sdpa_mask(
                batch_size=len(self.real),
                q_length=stop - start,
                kv_length=len(keys),
                q_offset=start,
                kv_offset=self.key_columns.start,
                mask_function=self.sees,
                allow_is_causal_skip=False,
                use_vmap=self.needs_vmap,
                device=device,
            )
            assert wanted is not None
            hidden = torch.zeros(stop - start, len(keys), dtype=torch.bool, device=device)
            if left >= 0:
                hidden |= keys < queries - left
            if right >= 0:
                hidden |= keys > (queries + right).clamp(max=self.query_columns.stop - 1)
            wrong = (wanted[:, 0] == hidden) & self.real_keys[:, None]  # [batch, queries, keys]
            if window != FULL:
                wrong &= self.real[:, start:stop, None]
            if wrong.any():
                return False
        return True

    def _check_no_holes(self, window: Window) -> None:
        """transformers measures a window in columns and attnd in tokens; a hole sets them apart."""
        real = self._real_keys_so_far
        spanned = real.cummax(1).values & real.flip(1).cummax(1).values.flip(1)
        spans = spanned.sum(1)
        if ((spans > real.sum(1)) & (spans > window[0] + 1)).any():
            raise attnd.Unsupported(
                "attnd does not support holes in attention_mask (padding between real tokens) "
                "in a row longer than the sliding window"
            )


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
    )
    return Mask.of(pattern)
