"""From padded batches, [batch, columns, ...], to packed tokens and their offsets, and back.

A mask here is [batch, columns], or [columns] for a single row, and is zero at padding. Offsets
are int32 and count the tokens that `unpad` keeps. None of this needs a daemon.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from attnd._errors import InvalidArgument
from attnd._symbolic import has_values


def cu_seqlens_from_mask(mask: Tensor) -> Tensor:
    """One sequence a row, even an empty one: [[1, 1, 0], [0, 1, 0]] gives [0, 2, 3]."""
    rows = _rows("mask", mask)
    if _any(other := (rows != 0) & (rows != 1), "mask may hold only 0 and 1"):
        raise InvalidArgument(
            f"mask holds {rows[other][0].item()}, and may hold only 0 and 1; "
            "segment ids go to cu_seqlens_from_segments"
        )
    ends = rows.count_nonzero(1).cumsum(0)
    return functional.pad(ends, (1, 0)).int()


def cu_seqlens_from_segments(segment_ids: Tensor) -> Tensor:
    """One sequence for each id in each row: [[1, 1, 1, 2, 2, 3, 0, 0]] gives [0, 3, 5, 6].

    Ids may come in any order, and padding anywhere, but no id may interrupt another.
    """
    rows = _rows("segment_ids", segment_ids)
    real = _real("segment_ids", rows)
    ids = rows.long()
    starts = _starts(ids, real, torch.ne)
    runs = (ids * starts).sort(1).values
    repeated = (runs[:, 1:] == runs[:, :-1]) & (runs[:, 1:] > 0)
    if _any(repeated, "a segment of segment_ids is not contiguous"):
        row, column = repeated.nonzero()[0].tolist()
        raise InvalidArgument(
            f"segment {runs[row, column]} in row {row} of segment_ids is not contiguous: "
            "another segment lies between its tokens"
        )
    return _offsets(starts, real)


def cu_seqlens_from_positions(position_ids: Tensor, mask: Tensor | None = None) -> Tensor:
    """A new sequence wherever the position fails to rise: [[0, 1, 2, 0, 1]] gives [0, 3, 5].

    Every row begins one too. Positions at the padding of `mask` are not looked at.
    """
    rows = _rows("position_ids", position_ids)
    if rows.dtype == torch.bool:
        raise InvalidArgument("position_ids is bool; a mask goes to cu_seqlens_from_mask")
    real = torch.ones_like(rows, dtype=torch.bool)
    if mask is not None:
        real = _real("mask", _rows("mask", mask))
        if real.shape != rows.shape:
            raise InvalidArgument(
                f"position_ids is {list(position_ids.shape)} and mask is {list(mask.shape)}; "
                "they must have the same shape"
            )
    return _offsets(_starts(rows, real, torch.le), real)


def unpad(padded: Tensor, mask: Tensor) -> Tensor:
    """[batch, columns, ...] -> [tokens, ...], row by row. `mask` may hold segment ids."""
    real = _real("mask", _rows("mask", mask)).view(mask.shape)
    if _tensor("padded", padded).shape[: mask.ndim] != mask.shape:
        raise InvalidArgument(
            f"padded is {list(padded.shape)}; it must begin with mask's shape, {list(mask.shape)}"
        )
    return padded[real]


def pad(packed: Tensor, mask: Tensor) -> Tensor:
    """[tokens, ...] -> [batch, columns, ...], with zeros at the padding: `unpad` undone."""
    real = _real("mask", _rows("mask", mask)).view(mask.shape)
    tokens = real.sum()
    if _tensor("packed", packed).ndim == 0 or _any(
        tokens != packed.shape[0], "packed must begin with mask's count of tokens"
    ):
        raise InvalidArgument(
            f"packed is {list(packed.shape)}; it must begin with mask's count of tokens, {tokens}"
        )
    return packed.new_zeros(*mask.shape, *packed.shape[1:]).index_put_((real,), packed)


def _any(wrong: Tensor, rule: str) -> bool:
    """Whether any is true. A trace cannot tell, so its program checks the rule when it runs."""
    if has_values(wrong):
        return bool(wrong.any())
    torch._assert_async(~wrong.any(), rule)
    return False


def _tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise InvalidArgument(f"{name} is a {type(value).__name__}; it must be a torch.Tensor")
    return value


def _rows(name: str, tensor: Tensor) -> Tensor:
    if _tensor(name, tensor).ndim not in (1, 2):
        raise InvalidArgument(
            f"{name} is {tensor.ndim}-D; it must be [batch, columns], or [columns] for one row"
        )
    return tensor if tensor.ndim == 2 else tensor[None]


def _real(name: str, rows: Tensor) -> Tensor:
    # An additive mask has its zeros at the tokens, so taking it would keep just the padding.
    if _any(other := (rows < 0) | (rows != rows.long()), f"{name} must hold whole numbers from 0"):
        raise InvalidArgument(
            f"{name} holds {rows[other][0].item()}; it must hold 0 at padding and positive "
            "whole numbers at tokens"
        )
    return rows != 0


def _starts(values: Tensor, real: Tensor, breaks: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Which tokens begin a sequence: a row's first, and any that `breaks` with the one before."""
    columns = torch.arange(real.shape[1], device=real.device)
    latest = torch.where(real, columns, -1).cummax(1).values
    previous = functional.pad(latest, (1, 0), value=-1)[:, :-1]
    return real & ((previous < 0) | breaks(values, values.gather(1, previous.clamp(min=0))))


def _offsets(starts: Tensor, real: Tensor) -> Tensor:
    tokens_before = functional.pad(real.flatten().cumsum(0), (1, 0))
    return tokens_before[functional.pad(starts.flatten(), (0, 1), value=True)].int()
