"""Sequence packing: several samples in one row, which must not attend to each other.

`pack` turns a batch whose mask holds segment ids into one whose boundaries reach every layer.
`detect_packing` recognises a packed batch in the arguments of a model's forward(), and
`find_samples` in those of the attention function.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

import attnd
from attnd import cu_seqlens_from_mask, cu_seqlens_from_positions, cu_seqlens_from_segments, unpad

from ._mask import MaskPattern
from ._model import (
    GRID_ARGUMENTS,
    IGNORED_LABEL,
    PACKING_ARGUMENTS,
    cache_of,
    first_given,
    tokens_of,
)
from ._placeholder import Placeholder


def pack(
    batch: Mapping[str, Any], *, position_ids_start: int = 0, causal: bool = True
) -> dict[str, Any]:
    """The arguments of a model's forward() that keep the samples of `batch` apart.

    The result is one row without padding, as from transformers' DataCollatorWithFlattening;
    `attnd.pad(logits[0], batch["attention_mask"])` restores the rows. It needs no daemon, and
    `batch` is not changed.

    Args:
        batch: `input_ids` or `inputs_embeds`, and an `attention_mask` that numbers the samples of
            each row from 1 and is 0 at padding. Every tensor that begins [batch, columns] is
            flattened alike, and other entries are passed on. With images, an M-RoPE model such as
            Qwen2-VL needs `position_ids` of [axes, batch, columns].
        position_ids_start: the position of each sample's first token, unless `batch` has
            `position_ids`. RoBERTa counts from 2.
        causal: whether the model predicts each label from the token before it. If so, each
            sample's first label is dropped, as it would be predicted from another sample.
    """
    segments = _segments(batch)
    packed = {
        name: unpad(value, segments)[None] if _is_per_token(value, segments) else value
        for name, value in batch.items()
        if name != "attention_mask"  # with a mask or a cache, transformers looks for no packing
    }
    offsets = cu_seqlens_from_segments(segments)
    if offsets[-1] == 0:
        raise attnd.InvalidArgument("the batch is all padding")

    positions = batch.get("position_ids")
    if positions is not None and positions.ndim == 3:
        packed["position_ids"] = _given_axes(positions, segments, offsets)
    elif positions is not None:
        packed["position_ids"] = _given_positions(positions, segments, offsets)
        offsets = cu_seqlens_from_positions(packed["position_ids"])
    elif grid := first_given(batch, GRID_ARGUMENTS):
        raise attnd.Unsupported(
            f"attnd.hf.pack cannot make position_ids for a batch that has {grid}; give those of "
            "the model's get_rope_index for each sample"
        )
    else:
        packed["position_ids"] = count_positions(offsets, position_ids_start)[None]

    # Boolean indexing has copied these, so the caller's labels stay as they are.
    if causal and batch.get("labels") is not None:
        packed["labels"][0, offsets[:-1]] = IGNORED_LABEL
    if batch.get("shift_labels") is not None:
        packed["shift_labels"][0, offsets[1:] - 1] = IGNORED_LABEL

    longest = int(offsets.diff().max())
    return packed | {
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "max_length_q": longest,
        "max_length_k": longest,
        "use_cache": False,
    }


def _segments(batch: Mapping[str, Any]) -> torch.Tensor:
    """Checks the batch and returns its segment ids, [batch, columns]."""
    if name := first_given(
        batch, (*PACKING_ARGUMENTS, "cache", "past_key_values", "decoder_input_ids")
    ):
        raise attnd.Unsupported(f"attnd.hf.pack cannot pack a batch that has {name}")
    tokens = tokens_of(batch)
    if not isinstance(tokens, torch.Tensor) or tokens.ndim < 2:
        raise attnd.InvalidArgument(
            "the batch needs input_ids or inputs_embeds, as a tensor that begins [batch, columns]"
        )
    segments = batch.get("attention_mask")
    if segments is None:
        segments = tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
    for name in ("attention_mask", "labels", "shift_labels"):
        value = batch.get(name)
        if value is not None and getattr(value, "shape", None) != tokens.shape[:2]:
            raise attnd.InvalidArgument(
                f"{name} must be a tensor with an entry for each token, {list(tokens.shape[:2])}"
            )
    return segments


def _is_per_token(value: object, segments: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:2] == segments.shape


def _given_positions(
    positions: torch.Tensor, segments: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    if positions.shape not in (segments.shape, (1, segments.shape[1])):
        raise attnd.InvalidArgument(
            f"position_ids is {list(positions.shape)}; it must be {list(segments.shape)}"
        )
    positions = unpad(positions.expand_as(segments), segments)[None]
    restarted = cu_seqlens_from_positions(positions)
    if not torch.isin(offsets, restarted).all():
        raise attnd.InvalidArgument(
            "position_ids do not restart with each sample; leave them out to have them made"
        )
    if (jump := first_jump(positions[0], restarted)) is not None:
        before, after = positions[0, jump - 1 : jump + 1].tolist()
        raise attnd.Unsupported(
            f"position_ids jump from {before} to {after} within a sample, where transformers "
            "would split it; they must rise by 1"
        )
    return positions


def _given_axes(
    positions: torch.Tensor, segments: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    """M-RoPE's positions, [axes, batch, columns] -> [axes, 1, tokens]."""
    shape = list(positions.shape)
    if positions.shape[1:] != segments.shape:
        raise attnd.InvalidArgument(
            f"position_ids is {shape}; it must be {[len(positions), *segments.shape]}"
        )
    positions = unpad(positions.movedim(0, -1), segments).T
    # Each axis falls within an image, so only a return to 0 on all of them is a restart.
    if (positions == 0).all(0).nonzero()[:, 0].tolist() != offsets[:-1].tolist():
        raise attnd.InvalidArgument(
            f"position_ids is {shape}, so it must be 0 on every axis at each sample's first "
            "token and at no other"
        )
    return positions[:, None]


# ---- A packed batch in the arguments of a model's forward() ----

_HIDDEN = -1e3  # an additive mask hides a key with anything from -1e4 to -inf


class PackingInfo(NamedTuple):
    """How the arguments of a model's forward() mark a batch as packed."""

    real: torch.Tensor  # bool [rows, columns]; false at padding
    explicit: bool  # by offsets, seq_idx or a block-diagonal 4-D mask, not only by positions
    several: bool  # some row holds more than one sample


def detect_packing(inputs: Mapping[str, Any], tokens: torch.Tensor) -> PackingInfo | None:
    """None if nothing marks the batch as packed."""
    positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    marked = first_given(inputs, PACKING_ARGUMENTS) is not None
    if not marked and not isinstance(positions, torch.Tensor):
        return None
    shape = tokens.shape[:2]
    if tokens.ndim == 3 and positions is not None and positions.shape == tokens.shape:
        # Multiple choice has a row for each choice.
        positions, shape = positions.flatten(0, 1), tokens.flatten(0, 1).shape
        mask = mask if mask is None else mask.flatten(0, 1)

    real = tokens.new_ones(shape, dtype=torch.bool)
    custom = mask is not None and getattr(mask, "ndim", None) != 2
    if mask is not None and not custom and mask.shape[1] >= shape[1]:
        real = mask[:, mask.shape[1] - shape[1] :] != 0
    if custom:
        restarted = cache_of(inputs) is None and _restart_in_blocks(positions, mask)
    else:
        restarted = _positions_restart(positions, real)
    if not marked and not restarted:
        return None
    return PackingInfo(real, marked or custom, restarted or _marks_several(inputs, real))


def first_tokens(packing: PackingInfo, inputs: Mapping[str, Any]) -> torch.Tensor:
    """Where each sample of a pack begins, as a bool [rows, columns]."""
    real = packing.real
    if first_given(inputs, PACKING_ARGUMENTS):
        counted = count_positions(explicit_offsets(real, inputs), 0)
        return torch.zeros_like(real).masked_scatter_(real, counted == 0)
    positions: torch.Tensor = inputs["position_ids"].to(real.device)
    positions = (positions.amax(0) if positions.ndim == 3 else positions).expand_as(real)
    return real & (positions == positions[real].min())


def _positions_restart(given: object, real: torch.Tensor) -> bool:
    if not isinstance(given, torch.Tensor) or given.ndim not in (1, 2, 3):
        return False
    positions = given[None] if given.ndim == 1 else given
    if not positions.shape[-1] == real.shape[1] > 1:
        return False
    if positions.ndim == 2:
        return restarts(positions, real)
    if (positions == positions[0]).all():
        return restarts(positions[0], real)
    # Each axis falls within an image, and only a sample's first token is at 0 on all of them.
    return bool((real & (real.cumsum(1) > 1) & (positions == 0).all(0)).any())


def _restart_in_blocks(positions: object, mask: object) -> bool:
    """Under a 4-D mask positions may repeat, as in a tree. Only a return to the lowest counts."""
    if not isinstance(positions, torch.Tensor) or not isinstance(mask, torch.Tensor):
        return False
    if (
        isinstance(mask, Placeholder)
        or positions.ndim != 2
        or mask.shape[2:] != positions.shape[1:] * 2
    ):
        return False

    def is_visible(back: int) -> torch.Tensor:
        entries = mask.diagonal(-back, 2, 3)
        return (entries > _HIDDEN if mask.is_floating_point() else entries.bool()).any(1)

    real = is_visible(0)
    starts = (positions[:, 1:] == positions.min()) & (positions.diff() < 0)
    starts = starts & real[:, 1:] & real[:, :-1]
    if (starts & is_visible(1)).any():
        raise attnd.Unsupported(
            "position_ids restart within a row, and the 4-D attention_mask lets these packed "
            "samples see each other; put their boundaries in it, or leave it out"
        )
    return bool(starts.any())


def _marks_several(inputs: Mapping[str, Any], real: torch.Tensor) -> bool:
    for name in ("cu_seq_lens_q", "cu_seq_lens_k"):
        if (offsets := inputs.get(name)) is not None:
            return int((torch.as_tensor(offsets).diff() > 0).sum()) > int(real.any(1).sum())
    ids = torch.as_tensor(inputs["seq_idx"])
    if ids.shape != real.shape:
        return True  # the attention function reports the bad shape
    return any(len(row[kept].unique()) > 1 for row, kept in zip(ids, real, strict=True))


# ---- A packed batch in the arguments of the attention function ----


def find_samples(pattern: MaskPattern, options: Mapping[str, Any]) -> torch.Tensor | None:
    """The value of `MaskPattern.samples`: None unless some row holds more than one sample."""
    real = pattern.real
    positions = options.get("position_ids") if pattern.positions is None else pattern.positions
    if marked := first_given(options, PACKING_ARGUMENTS):
        offsets = explicit_offsets(real, options)
    elif isinstance(positions, torch.Tensor) and _query_positions_restart(positions, pattern):
        offsets = _restart_offsets(real, positions)
    elif pattern.splits and jumps(positions):
        offsets = cu_seqlens_from_mask(real)
    else:
        return None
    if pattern.splits and not marked:
        return number_samples(real, positions, True, {})

    rows = cu_seqlens_from_mask(real)
    if not torch.isin(rows, offsets).all():
        raise attnd.InvalidArgument(
            f"cu_seq_lens_q is {offsets.tolist()}; it must count the tokens that are not padding, "
            f"and include the ends of the rows, {rows.tolist()}"
        )
    if marked:
        _check_not_split(pattern, offsets)
    if torch.isin(offsets, rows).all():
        return None
    samples = torch.repeat_interleave(offsets.long().diff())
    return torch.full_like(real, -1, dtype=torch.int64).masked_scatter_(real, samples)


def number_samples(
    real: torch.Tensor, positions: Any, splits: bool, options: Mapping[str, Any]
) -> torch.Tensor:
    """Each column's sample, counted across rows, without a check or a read of any value.

    Padding takes the number of a token beside it.
    """
    if (offsets := options.get("cu_seq_lens_q")) is not None:
        before = real.flatten().cumsum(0).view(real.shape) - real.long()
        return torch.searchsorted(offsets[1:].to(before), before, right=True)
    ids = options.get("seq_idx")
    marks = (positions if ids is None else ids).expand_as(real)
    columns = torch.arange(real.shape[1], device=real.device)
    # The mark of the last token before each column.
    last = marks.gather(1, torch.where(real, columns, 0).cummax(1).values.roll(1, 1))
    by_positions = marks != last + 1 if splits else marks <= last
    starts = by_positions if ids is None else marks != last
    starts = (starts & real) | (columns == 0)
    return torch.cumsum(starts.flatten(), 0).view(real.shape) - 1


def jumps(positions: Any) -> bool:
    return positions.shape[-1] > 1 and bool((positions.diff() > 1).any())


def explicit_offsets(real: torch.Tensor, options: Mapping[str, Any]) -> torch.Tensor:
    """The samples' cu_seqlens, from cu_seq_lens_q and cu_seq_lens_k or from seq_idx."""
    cu_q, cu_k = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    if (ids := options.get("seq_idx")) is not None:
        _check_covers("seq_idx", ids, real)
        cu_from_ids = cu_seqlens_from_segments((ids + 1) * real)  # it counts from 0
        if cu_q is None and cu_k is None:
            return cu_from_ids
        if cu_q is not None and set(cu_q.tolist()) != set(cu_from_ids.tolist()):
            raise attnd.InvalidArgument(
                f"cu_seq_lens_q is {cu_q.tolist()}, and seq_idx parts the samples at "
                f"{cu_from_ids.tolist()}; they must agree"
            )
    if cu_q is None or cu_k is None or not torch.equal(cu_q, cu_k):
        raise attnd.Unsupported("cu_seq_lens_q and cu_seq_lens_k must both be given, and be equal")
    tokens = int(real.sum())
    ends = cu_q[:1].tolist() + cu_q[-1:].tolist()
    if ends != [0, tokens] or (cu_q.diff() < 0).any():
        raise attnd.InvalidArgument(
            f"cu_seq_lens_q is {cu_q.tolist()}; it must rise from 0 to {tokens}, the number "
            "of tokens that are not padding"
        )
    return torch.as_tensor(cu_q, device=real.device)


def count_positions(offsets: torch.Tensor, start: int) -> torch.Tensor:
    """The position of each packed token, from `start` in each sample."""
    firsts = offsets[:-1].repeat_interleave(offsets.diff())
    return torch.arange(len(firsts), device=firsts.device) - firsts + start


def _query_positions_restart(positions: torch.Tensor, pattern: MaskPattern) -> bool:
    """Whether the positions, which are those of the last columns, fail to rise in some row."""
    if positions.ndim != 2 or positions.shape[1] < 2:
        return False
    real = pattern.real[:, : pattern.query_columns.stop][:, -positions.shape[1] :]
    return real.shape[1] == positions.shape[1] and restarts(positions, real)


def restarts(positions: torch.Tensor, real: torch.Tensor) -> bool:
    highest = torch.where(real, positions, -1).cummax(1).values
    return bool((real[:, 1:] & (positions[:, 1:] <= highest[:, :-1])).any())


def _restart_offsets(real: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    _check_covers("position_ids", positions, real)
    positions = positions.expand_as(real)
    offsets = cu_seqlens_from_positions(positions, real)

    # Positions also fail to rise where several tokens share one, which does not start a sample.
    positions = unpad(positions, real)
    within_rows = offsets[~torch.isin(offsets, cu_seqlens_from_mask(real))]
    first, restarted = int(positions.min()), int(positions[within_rows].max())
    if restarted != first:
        raise attnd.Unsupported(
            f"position_ids fall back to {restarted} within a row, where a packed sample would "
            f"begin at {first}. Give cu_seq_lens_q and cu_seq_lens_k to say where samples begin; "
            'if this is generate() after right padding, use padding_side="left"'
        )
    return offsets


def first_jump(positions: torch.Tensor, offsets: torch.Tensor) -> int | None:
    """The first of the packed tokens that is not one position after the last in its sample."""
    found = (positions.diff() != 1).nonzero()[:, 0] + 1
    found = found[~torch.isin(found, offsets)]
    return int(found[0]) if len(found) else None


def _check_not_split(pattern: MaskPattern, offsets: torch.Tensor) -> None:
    """Without a padding mask or a cache, transformers begins a sample at every jump."""
    real, positions = pattern.real, pattern.positions
    if positions is None or positions.shape not in (real.shape, (1, real.shape[1])):
        return
    if not real.all() or (jump := first_jump(positions.expand_as(real).flatten(), offsets)) is None:
        return
    row, column = divmod(jump, real.shape[1])
    pair = range(column, column + 1), range(column - 1, column)
    if pattern.splits or not pattern.evaluate(*pair)[row]:
        raise attnd.Unsupported(
            f"position_ids do not rise by 1 at column {column} of row {row}, so transformers' "
            "mask splits a sample there that the offsets keep whole"
        )


def _check_covers(name: str, marks: torch.Tensor, real: torch.Tensor) -> None:
    if marks.shape[-1] != real.shape[1]:
        raise attnd.Unsupported(
            f"{name} marks packed samples in {marks.shape[-1]} columns and there are "
            f"{real.shape[1]} of keys: packed samples can neither follow cached tokens nor go "
            "into a static cache"
        )
