"""Which keys each query sees: as padding and a window where those suffice, else as a tensor.

All of this reads the values of masks, so a pass that is being traced has its own way (_stateless).
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, TypedDict

import torch
from transformers import masking_utils

import attnd

# ---- Padding ----

# Attention's output at padding. A padding token's embedding is often 0, and if this were too, a
# model that takes a root or a norm of its hidden state (Gemma 3n) would get NaN gradients.
OUTPUT_AT_PADDING = 1.0


class Unpadder:
    """Converts between transformers' padded layout and attnd's packed [tokens, heads, dim]."""

    def __init__(self, real: torch.Tensor, counts: list[int] | None = None) -> None:
        """`real` is bool [batch, columns]. Without `counts`, each row is one sequence."""
        self.shape = real.shape
        self.counts: list[int] = real.sum(1).tolist() if counts is None else counts
        self.padded = sum(self.counts) < real.numel()
        self.is_decode = real.shape[1] == 1 and not self.padded  # one token a row
        self._real = real
        self._index = real.nonzero(as_tuple=True) if self.padded else ()

    @cached_property
    def offsets(self) -> torch.Tensor:
        return torch.tensor([0, *accumulate(self.counts)], dtype=torch.int32)

    def unpad(self, states: torch.Tensor) -> torch.Tensor:
        """[batch, heads, columns, dim] -> [tokens, heads, dim]"""
        if self.is_decode:
            return states.squeeze(2)
        states = states.transpose(1, 2)
        return states[self._index] if self.padded else states.flatten(0, 1)

    def pad(self, tokens: torch.Tensor) -> torch.Tensor:
        """[tokens, heads, dim] -> [batch, columns, heads, dim]"""
        _, heads, dim = tokens.shape
        if not self.padded:
            return tokens.view(*self.shape, heads, dim)
        return tokens.new_full((*self.shape, heads, dim), OUTPUT_AT_PADDING).index_put_(
            self._index, tokens
        )

    def reindex(self, grid: torch.Tensor, dim: int) -> torch.Tensor:
        """Reindexes axis `dim` of a [batch, heads, queries, keys] from columns to tokens."""
        if not self.padded or grid.shape[dim] == 1:
            return grid
        real_first = (~self._real).argsort(dim=1, stable=True)
        return grid.take_along_dim(real_first[:, :, None, None].movedim(1, dim), dim)


def check_no_segment_ids(mask: object) -> None:
    if isinstance(mask, torch.Tensor) and mask.ndim == 2 and (mask > 1).any():
        raise attnd.Unsupported(
            "attention_mask holds segment ids, which transformers would take for ones, so that "
            "packed samples would see each other; call model(**attnd.hf.pack(batch))"
        )


def check_no_right_padding(real: torch.Tensor) -> None:
    """Checks that the last column, from which the next token is drawn, has been computed."""
    if real.shape[1] and not (last := real[:, -1]).all() and (real.any(1) & ~last).any():
        raise attnd.Unsupported(
            "attnd computes nothing at padding, so it cannot continue from right padding; "
            'use padding_side="left"'
        )


# ---- Which keys each query sees ----

# How far a query sees to its left and to its right, -1 for no limit: attnd's `window_size`.
Window = tuple[int, int]
CAUSAL: Window = (-1, 0)
FULL: Window = (-1, -1)

_BLOCK_ELEMENTS = 1 << 22  # of a mask compared at a time, so that memory stays linear
_BY_CACHE_POSITION = "q_length" not in inspect.signature(masking_utils.sdpa_mask).parameters


class ColumnMask(NamedTuple):
    """A mask over a batch that keeps its padding."""

    window: Window
    keys: int  # how many to read, which leaves out a static cache's empty slots
    visible: torch.Tensor | None  # bool, and broadcasts to [batch, 1, queries, keys]
    has_padding_queries: bool  # which may see no key


def evaluate(
    function: Callable[..., Any],
    needs_vmap: bool,
    shape: tuple[int, int, int],
    first_query: int | torch.Tensor,
    first_key: int,
    device: torch.device,
) -> torch.Tensor:
    """A mask function as a bool [rows, 1, queries, keys]."""
    rows, queries, keys = shape
    seen = masking_utils.sdpa_mask(
        batch_size=rows,
        **(
            {"cache_position": torch.arange(queries, device=device) + first_query}
            if _BY_CACHE_POSITION
            else {"q_length": queries, "q_offset": first_query, "device": device}
        ),
        kv_length=keys,
        kv_offset=first_key,
        mask_function=function,
        allow_is_causal_skip=False,
        use_vmap=needs_vmap,
    )
    assert seen is not None
    return seen


@dataclass(eq=False)
class MaskPattern:
    """Which keys each query sees under one mask. A pass's layers share it.

    Its properties are computed once, and lazily, since models make masks that no layer uses.
    """

    real: torch.Tensor  # bool [batch, columns], from the first cached column on; false at padding
    query_columns: range
    key_columns: range
    mask_function: Callable[..., Any]  # (row, head, query column, key column) -> bool
    needs_vmap: bool = False
    stated_window: Window | None = None  # if transformers says that the function is just that
    size_hint: int | None = None  # of the sliding window, if the function has one
    positions: torch.Tensor | None = None  # the position_ids that the mask was made for
    splits: bool = False  # a sample begins wherever they do not rise by 1
    # In a packed batch, the sample that each column belongs to, counted across rows; -1 at padding.
    samples: torch.Tensor | None = None
    checked: bool = False  # it has been checked against the rest of the pass

    @cached_property
    def real_keys(self) -> torch.Tensor:
        return _select(self.real, self.key_columns)

    @cached_property
    def queries(self) -> Unpadder:
        if self._pads_only_keys(self.window):
            return Unpadder(self.real.new_ones(len(self.real), len(self.query_columns)))
        return self._unpadder(_select(self.real, self.query_columns), self.query_columns)

    @cached_property
    def keys(self) -> Unpadder:
        real = self.real_keys if self.window == FULL else self._real_keys_so_far
        return self._unpadder(real, self.key_columns)

    @cached_property
    def window(self) -> Window | None:
        """The window over each sequence's real tokens that equals the mask, if there is one."""
        window = self.column_window
        return None if window is None or self._padding_shifts_window(window) else window

    @cached_property
    def column_window(self) -> Window | None:
        """The same over columns, where padding counts towards a window's size."""
        if self.stated_window:
            return self.stated_window
        # The mask function is nested closures that any model may add to. Neither its arguments nor
        # the layer's `sliding_window` describe it fully, so candidate windows are tested on it.
        size = self.size_hint
        guesses = [(size - 1, 0), CAUSAL, (size, size), FULL] if size else [CAUSAL, FULL]
        return next(filter(self._equals_window, guesses), None)

    @cached_property
    def by_column(self) -> ColumnMask:
        """The pattern for a call that keeps the padding."""
        window, keys = self.column_window, len(self.key_columns)
        if window is None or self.samples is not None:
            window, visible = FULL, self.visible
        else:
            if window != FULL:  # attnd aligns the last query and the last key
                keys = min(keys, self.query_columns.stop - self.key_columns.start)
            real = self.real_keys[:, :keys]
            visible = None if real.all() else real[:, None, None]
        fills = visible is not None and not self._pads_only_keys(self.column_window)
        fills = fills and not _select(self.real, self.query_columns).all()
        return ColumnMask(window, keys, visible, fills)

    @cached_property
    def visible(self) -> torch.Tensor | None:
        """The whole pattern as a bool [batch, 1, queries or 1, keys]; None if it hides nothing."""
        keys = self.real_keys[:, None, None]
        if self._pads_only_keys(self.window):
            return None if keys.all() else keys
        visible = self.evaluate(self.query_columns, self.key_columns) & keys
        if self.samples is None:
            return visible
        same_sample = self._same_sample(self.query_columns, self.key_columns)
        real_queries = _select(self.real, self.query_columns)[:, None, :, None]
        unaware = self.column_window is None and not self.splits
        if unaware and (visible & real_queries & ~same_sample).any():
            raise attnd.Unsupported(
                "the model laid out its chunks or mask overlay for whole rows, unaware that they "
                "are packed; pass the batch through attnd.hf.pack"
            )
        return visible & same_sample

    def stays_within(self, window: int) -> bool:
        """Whether each query sees no further back than `window` tokens, itself included."""
        if self.window is not None and 0 <= self.window[0] < window:
            return True
        if self.real.sum(1).max() <= window:
            return True
        return self.window is None and not (self._distances >= window).any()

    @property
    def is_causal(self) -> bool:
        if self.window is not None:
            return self.window[1] == 0
        return not (self._distances < 0).any()

    @cached_property
    def _distances(self) -> torch.Tensor:
        """The least and the greatest distance in tokens from a real query back to a visible key."""
        assert self.visible is not None
        count = self.real.cumsum(1, dtype=torch.int32)
        queries, keys = _select(count, self.query_columns), _select(count, self.key_columns)
        seen = self.visible & _select(self.real, self.query_columns)[:, None, :, None]
        return torch.stack(((queries[:, None, :, None] - keys[:, None, None]) * seen).aminmax())

    def _pads_only_keys(self, window: Window | None) -> bool:
        """Such a mask may be for cross-attention, where key padding says nothing of the queries."""
        return window == FULL and self.samples is None

    @cached_property
    def _real_keys_so_far(self) -> torch.Tensor:
        """Leaves out a static cache's empty slots: attnd aligns the last query and the last key."""
        real = self.real_keys.clone()
        real[:, self.query_columns.stop - self.key_columns.start :] = False
        return real

    def _unpadder(self, real: torch.Tensor, columns: range) -> Unpadder:
        if self.samples is None:
            return Unpadder(real)
        counts = _select(self.samples, columns)[real].bincount(
            minlength=int(self.samples.max()) + 1
        )
        return Unpadder(real, counts.tolist())

    def _equals_window(self, window: Window) -> bool:
        """Whether real queries see the same real keys under `window` as under `mask_function`."""
        left, right = window
        height = max(1, _BLOCK_ELEMENTS // self.real_keys.numel())
        for start in range(0, len(self.query_columns), height):
            queries = self.query_columns[start : start + height]
            keys = self._key_span(queries)
            i, j = self._arange(queries)[:, None], self._arange(keys)
            hidden = self.real.new_zeros(len(queries), len(keys))
            if left >= 0:
                hidden |= j < i - left
            if right >= 0:
                hidden |= j > (i + right).clamp(max=self.query_columns.stop - 1)

            wrong = self.evaluate(queries, keys) == hidden
            wrong &= _select(self.real, keys)[:, None, None]
            if not self._pads_only_keys(window):
                wrong &= _select(self.real, queries)[:, None, :, None]
            if self.samples is not None:
                wrong &= self._same_sample(queries, keys)
            if wrong.any():
                return False
        return True

    def _padding_shifts_window(self, window: Window) -> bool:
        """Whether padding inside a sequence makes a window in tokens differ from one in columns."""
        if window[0] < 0 or self.real_keys.all():
            return False
        real = self._real_keys_so_far
        columns = real.nonzero()[:, 1]
        offsets = self._unpadder(real, self.key_columns).offsets.to(real.device)
        filled = offsets.diff() > 0
        starts, stops = offsets[:-1][filled], offsets[1:][filled]
        spans = columns[stops - 1] - columns[starts] + 1
        return bool(((spans > stops - starts) & (spans > window[0] + 1)).any())

    def _key_span(self, queries: range) -> range:
        """The key columns that the samples of `queries` span, so a long pack is not quadratic."""
        if self.samples is None:
            return self.key_columns
        query_samples = _select(self.samples, queries)
        columns = torch.isin(self.samples, query_samples[query_samples >= 0]).any(0).nonzero()
        return range(int(columns[0]), int(columns[-1]) + 1) if len(columns) else queries

    def _same_sample(self, queries: range, keys: range) -> torch.Tensor:  # shaped as `evaluate`
        assert self.samples is not None
        query_samples, key_samples = _select(self.samples, queries), _select(self.samples, keys)
        return query_samples[:, None, :, None] == key_samples[:, None, None]

    def evaluate(self, queries: range, keys: range) -> torch.Tensor:  # [batch, 1, queries, keys]
        shape = len(self.real), len(queries), len(keys)
        return evaluate(
            self.mask_function, self.needs_vmap, shape, queries.start, keys.start, self.real.device
        )

    def _arange(self, columns: range) -> torch.Tensor:
        return torch.arange(columns.start, columns.stop, device=self.real.device)


def _select(rows: torch.Tensor, columns: range) -> torch.Tensor:
    return rows[:, columns.start : columns.stop]


# ---- Custom masks, and the other score options ----


class ScoreOptions(TypedDict):
    """A layer's score options, as the arguments that `attnd.attention` and `Step.attend` share."""

    softmax_scale: float | None
    softcap: float
    sinks: torch.Tensor | None  # [heads]
    mask: torch.Tensor | None  # these two broadcast to [batch, heads, query columns, key columns]
    bias: torch.Tensor | None


def read_score_options(
    scaling: float | None, custom_mask: torch.Tensor | None, options: Mapping[str, Any]
) -> ScoreOptions:
    mask, bias = None, options.get("position_bias")
    if custom_mask is not None:
        if custom_mask.ndim != 4:
            raise attnd.Unsupported(
                f"a layer was given a {custom_mask.ndim}-D attention mask; a custom one must be "
                "[batch, heads, queries, keys]"
            )
        if custom_mask.dtype == torch.bool:
            mask = custom_mask
        elif custom_mask.is_floating_point():
            bias = custom_mask if bias is None else bias + custom_mask
        else:
            raise attnd.InvalidArgument(
                f"a 4-D attention mask is {custom_mask.dtype}; it must be bool (true where a key "
                "is seen) or floating-point (added to the scores)"
            )
    return {
        "softmax_scale": scaling,
        "softcap": options.get("softcap") or 0.0,
        "sinks": options.get("s_aux"),
        "mask": mask,
        "bias": bias,
    }


def with_mask(scores: ScoreOptions, visible: torch.Tensor | None) -> ScoreOptions:
    """`scores` with every key hidden that is not `visible`."""
    if visible is None:
        return scores
    return {**scores, "mask": visible if scores["mask"] is None else visible & scores["mask"]}


def check_no_attention_weights(options: Mapping[str, Any]) -> None:
    if options.get("output_attentions"):
        raise attnd.Unsupported(
            "output_attentions needs the attention weights, which attnd never forms; "
            'use attn_implementation="eager"'
        )
