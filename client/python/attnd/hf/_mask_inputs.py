"""Sees the two signs of a packed batch that transformers keeps from a registered mask function.

It casts the mask to bool first, so segment ids `1,1,2,2` would train as one sample; and it drops
`position_ids` if there is a mask or a cache, while some models pass them to no attention function.
The last place that has both is a private helper, which all of its mask makers call. It is wrapped
here, and nothing changes for a model on another attention.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from contextvars import ContextVar
from typing import Any

import torch
from transformers import masking_utils

from ._checks import check_no_segment_ids
from ._model import IMPLEMENTATION

_HELPER = "_preprocess_mask_arguments"

_positions: ContextVar[torch.Tensor | None] = ContextVar("attnd_positions", default=None)


def watch() -> None:
    helper = getattr(masking_utils, _HELPER, None)
    names = tuple(inspect.signature(helper).parameters) if helper else ()
    if helper is None or not {"config", "attention_mask", "position_ids"}.issubset(names):
        warnings.warn(
            "with this version of transformers, attnd may not notice that a batch is packed; "
            "pass packed batches through attnd.hf.pack",
            stacklevel=2,
        )
        return

    @functools.wraps(helper)
    def watched(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)
        if given["config"]._attn_implementation == IMPLEMENTATION:
            check_no_segment_ids(given.get("attention_mask"))
            _positions.set(given.get("position_ids"))
        return helper(*args, **kwargs)

    setattr(masking_utils, _HELPER, watched)


def take_positions() -> torch.Tensor | None:
    """The `position_ids` of the mask that is being made."""
    positions = _positions.get()
    _positions.set(None)
    return positions
