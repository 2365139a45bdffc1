"""attnd's mask function. It builds no tensor, and returns what transformers told it instead."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from transformers import masking_utils

import attnd
from attnd._symbolic import always

from ._mask import (
    CAUSAL,
    FULL,
    ColumnMask,
    MaskPattern,
    Window,
    check_no_right_padding,
    check_no_segment_ids,
    evaluate,
)
from ._model import IMPLEMENTATION, by_name
from ._packed import restarts
from ._placeholder import Placeholder
from ._tracing import current_pass, is_traced

_BIDIRECTIONAL = getattr(masking_utils, "bidirectional_mask_function", None)  # from 5.0


@dataclass(eq=False)
class MaskSpec:
    """A mask that has not been built. Making one reads no tensor's values.

    In a traced pass this itself stands for the mask, so it has what models ask of one.
    """

    shape: tuple[int, int, int, int]  # [batch, 1, queries, keys]
    device: torch.device
    function: Callable[..., Any]  # (row, head, query column, key column) -> bool
    window: Window | None  # if the function is known to be just that
    padding: torch.Tensor | None = None  # `real`, if the caller gave a mask
    first_query: int | torch.Tensor = 0  # its column, which a static cache keeps in a tensor
    first_key: int = 0
    needs_vmap: bool = False
    size_hint: int | None = None
    positions: torch.Tensor | None = None
    splits: bool = False  # a sample begins wherever the positions do not rise by 1
    aligned: bool = True  # the last query is at the last key
    may_be_packed: bool = False
    traced: bool = False

    ndim = 4
    dtype = torch.bool

    @cached_property
    def pattern(self) -> MaskPattern:
        rows, _, queries, keys = self.shape
        first_query, columns = int(self.first_query), self.first_key + keys
        real = self.padding
        if real is None:
            real = torch.ones(rows, columns, dtype=torch.bool, device=self.device)
        return MaskPattern(
            real=real,
            query_columns=range(first_query, first_query + queries),
            key_columns=range(self.first_key, columns),
            mask_function=self.function,
            needs_vmap=self.needs_vmap,
            stated_window=self.window,
            size_hint=self.size_hint,
            positions=self.positions,
            splits=self.splits,
        )

    @cached_property
    def for_decode(self) -> ColumnMask:
        """With one query a row there are no samples to find, and no padding queries."""
        rows, _, _, keys = self.shape
        if self.window != FULL and self.window is not None:
            keys = min(keys, int(self.first_query) + 1 - self.first_key)
        visible = None
        if self.padding is not None:
            visible = self.padding[:, None, None, self.first_key : self.first_key + keys]
        if self.window is None:
            first = self.first_query, self.first_key
            seen = evaluate(self.function, self.needs_vmap, (rows, 1, keys), *first, self.device)
            visible = seen if visible is None else seen & visible
        return ColumnMask(self.window or FULL, keys, visible, False)

    def __getitem__(self, index: Any) -> MaskSpec:
        """Allows `mask[:, :, -n:, :]`: Gemma 4 runs its last layers on the last tokens only."""
        rows, _, queries, keys = self.shape
        whole = slice(None)
        tail = index[2] if isinstance(index, tuple) and len(index) == 4 else None
        if not isinstance(tail, slice) or index != (whole, whole, slice(tail.start, None), whole):
            raise attnd.Unsupported(Mask.refusal.format(operator="indexing"))
        start = tail.start or 0
        kept = min(-start, queries) if start < 0 else max(queries - start, 0)
        first = self.first_query + queries - kept
        return replace(self, shape=(rows, 1, kept, keys), first_query=first)

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> MaskSpec:
        return self

    def to(self, *_: object, **__: object) -> MaskSpec:
        return self


class Mask(Placeholder):
    """Carries a MaskSpec to the attention function. Models pass a 4-D mask on unchanged."""

    refusal = (
        "this model computes with its attention mask ({operator}), so it has a bias or an "
        'attention of its own and cannot use attn_implementation="attnd"'
    )
    spec: MaskSpec

    @classmethod
    def of(cls, spec: MaskSpec) -> Mask:
        mask = cls.shaped(spec.shape, torch.bool, spec.device)
        mask.spec = spec
        return mask

    def detach(self) -> Mask:
        """Reentrant gradient checkpointing detaches every argument of a layer."""
        return self

    def __getitem__(self, index: Any) -> torch.Tensor:
        return Mask.of(self.spec[index])


def spec_of(mask: object) -> MaskSpec | None:
    """None for a custom mask, and for no mask."""
    if isinstance(mask, Mask):
        return mask.spec
    return mask if isinstance(mask, MaskSpec) else None


def describe_mask(
    batch_size: int,
    kv_length: int,
    q_length: int = 0,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    cache_position: torch.Tensor | None = None,  # up to 5.3, for q_length, q_offset and device
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    config: object = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask | MaskSpec:
    """The mask function, with the arguments that transformers gives every one of them."""
    if _helper_has_changed:
        raise attnd.Unsupported(
            f"this release of transformers has changed masking_utils.{_HELPER}, without which "
            "attnd cannot tell that a batch is packed; upgrade attnd, or downgrade transformers"
        )
    if cache_position is not None:
        q_length, q_offset = cache_position.shape[0], cache_position[0]
        device = cache_position.device
        _check_consecutive(cache_position, kv_offset + kv_length)
    if isinstance(q_offset, torch.Tensor):
        q_offset = q_offset.clone()  # the first layer's update of a static cache adds to it

    device = device if isinstance(device, torch.device) else torch.device(device)

    real = attention_mask
    if real is not None:
        if real.ndim != 2:
            raise attnd.Unsupported(f"attnd takes a 2-D attention_mask, and this is {real.ndim}-D")
        if (empty_slots := kv_offset + kv_length - real.shape[1]) > 0:
            real = torch.nn.functional.pad(real, (0, empty_slots))
        real = real if real.shape[0] == batch_size else real.expand(batch_size, -1)

    # attnd's windows align the last query with the last key, and a static cache has more keys.
    if isinstance(q_offset, torch.Tensor):
        aligned = cache_position is not None and always(q_length == kv_length)
    else:
        aligned = q_offset + q_length == kv_offset + kv_length
    causal_skip = allow_is_causal_skip and not _has_chunks(config)
    window = _stated_window(
        mask_function, local_size, causal_skip, allow_is_bidirectional_skip and aligned
    )

    traced, (positions, splits) = is_traced(device), _take_positions()
    may_be_packed = bool(current_pass.may_be_packed)
    if positions is not None and not may_be_packed:  # perhaps the caller is making this mask
        may_be_packed = traced or _mark_samples(positions, splits, real)
    if may_be_packed and splits and use_vmap and not _reads_columns(mask_function):
        mask_function = _by_position(mask_function, positions, batch_size)
    spec = MaskSpec(
        shape=(batch_size, 1, q_length, kv_length),
        device=device,
        function=mask_function,
        window=window,
        padding=real,
        first_query=q_offset,
        first_key=kv_offset,
        needs_vmap=use_vmap,
        size_hint=None if window else local_size or getattr(config, "sliding_window", None),
        positions=positions,
        splits=splits,
        aligned=aligned,
        may_be_packed=may_be_packed,
        traced=traced,
    )
    if spec.traced:
        return spec
    if real is not None and (past := int(q_offset)):
        check_no_right_padding(real[:, :past])
    return Mask.of(spec)


def _check_consecutive(columns: torch.Tensor, stop: int) -> None:
    if columns.shape[0] == 1:
        return
    expected = columns[0] + torch.arange(columns.shape[0], device=columns.device)
    fine = ((columns == expected) & (columns < stop)).all()
    refusal = "attnd needs a cache_position that rises by 1 and stays within the keys"
    if is_traced(columns.device):
        torch._assert_async(fine, refusal)
    elif not fine:
        raise attnd.Unsupported(refusal)


def _stated_window(
    function: object, size: int | None, causal_skip: bool, bidirectional_skip: bool
) -> Window | None:
    """transformers lets sdpa skip a mask only if nothing has been laid over its window."""
    if function is masking_utils.causal_mask_function:
        return CAUSAL
    if function is _BIDIRECTIONAL:
        return FULL
    if size and bidirectional_skip:
        return size, size
    return (size - 1, 0) if size and causal_skip else None


def _mark_samples(positions: torch.Tensor, splits: bool, real: torch.Tensor | None) -> bool:
    if splits:
        return bool((positions.diff() != 1).any())
    real = torch.ones_like(positions, dtype=torch.bool) if real is None else real
    return real.shape[1] == positions.shape[1] and restarts(positions, real)


def _reads_columns(function: object) -> bool:
    """Whether a mask function holds a tensor with an entry for each column, as for images."""
    if isinstance(function, torch.Tensor):
        return function.ndim > 1
    if isinstance(function, tuple):
        return any(map(_reads_columns, function))
    cells = getattr(function, "__closure__", None) or ()
    return any(_reads_columns(cell.cell_contents) for cell in cells)


def _by_position(function: Callable[..., Any], positions: Any, rows: int) -> Callable[..., Any]:
    """Any other overlay begins anew in each sample of a pack."""
    at = positions.expand(rows, -1)
    return lambda row, head, query, key: function(row, head, at[row, query], at[row, key])


def _has_chunks(config: object) -> bool:
    return getattr(config, "attention_chunk_size", None) is not None


# ---- What transformers does not tell a mask function ----

_HELPER = "_preprocess_mask_arguments"
_helper_has_changed = False


def patch_mask_helper() -> None:
    """Exposes the two signs of a packed batch that a registered mask function never gets.

    transformers casts the mask to bool first, so segment ids `1,1,2,2` would train as one sample.
    It also drops `position_ids` if there is a mask or a cache, and some models do not pass them to
    the attention function. The last place that has both is a private helper, which all of its mask
    builders call. Nothing changes for a model on another attention.
    """
    global _helper_has_changed
    helper = getattr(masking_utils, _HELPER, None)
    names = tuple(inspect.signature(helper).parameters) if helper else ()
    _helper_has_changed = (
        not {"config", "attention_mask", "position_ids"}.issubset(names)
        or {"cache", "past_key_values"}.isdisjoint(names)
        or _HELPER not in inspect.unwrap(masking_utils.create_causal_mask).__code__.co_names
    )
    if helper is None or _helper_has_changed:
        return

    @functools.wraps(helper)
    def watched(*args: Any, **kwargs: Any) -> Any:
        given = by_name(names, args, kwargs)
        if given["config"]._attn_implementation != IMPLEMENTATION:
            return helper(*args, **kwargs)
        mask = given["attention_mask"]
        if spec_of(mask) is None:
            return helper(**_watch(given))
        # Any 4-D tensor is passed through, and torch.compile does not take ours for one.
        done, _, *rest = helper(**{**given, "attention_mask": torch.empty(0, 0, 0, 0)})
        return done, mask, *rest

    setattr(masking_utils, _HELPER, watched)


def _watch(given: dict[str, Any]) -> dict[str, Any]:
    """Notes the positions for `describe_mask`, and returns the helper's arguments."""
    _take_positions()  # which a builder that raised may have left
    mask, positions = given["attention_mask"], given.get("position_ids")
    if isinstance(mask, torch.Tensor) and not is_traced(mask.device):
        check_no_segment_ids(mask)
    if positions is None or positions.ndim != 2 or positions.shape[1] == 1:
        return given
    if getattr(mask, "ndim", 2) != 2:
        return given

    # Here transformers would wrap the mask function in one that parts the samples, and so hide
    # that it is only causal or a window. attnd parts them itself, but chunks must restart too.
    uncached = given.get("cache") is None and given.get("past_key_values") is None
    splits = mask is None and uncached and not _has_chunks(given["config"])
    if current_pass.may_be_packed is not False or not is_traced(positions.device):
        current_pass.mask_positions = positions, splits
    elif splits:
        columns = torch.arange(positions.shape[1], device=positions.device)
        torch._assert_async(
            (positions - positions[:, :1] == columns).all(),
            "attnd: this model packs samples by position_ids of its own, and cannot be traced",
        )
    return {**given, "position_ids": None} if splits else given


def _take_positions() -> tuple[torch.Tensor | None, bool]:
    taken = current_pass.mask_positions
    if taken[0] is not None:
        current_pass.mask_positions = None, False
    return taken
