"""The operators' batching rules, for torch.vmap.

The samples become more sequences of one call, with sample i's at i * batch. Where that would change
the result or copy a mask, each sample is a call of its own.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnd._call import Call
from attnd._errors import Unsupported
from attnd._operators import LIBRARY, OPERATOR_PAIRS, Operator

_CALL = len(Call(None, None, None).flatten())  # an operator's last arguments


def _rule(operator: Operator, info: Any, in_dims: Any, *given: Any) -> Any:
    samples = info.batch_size
    mapped = [isinstance(axis, int) for axis in in_dims]
    arguments = [
        x.movedim(axis, 0) if is_mapped else x
        for x, axis, is_mapped in zip(given, in_dims, mapped, strict=True)
    ]
    # Every tensor with a first axis for the samples.
    stacked = [
        x.expand(samples, *x.shape) if isinstance(x, Tensor) and not is_mapped else x
        for x, is_mapped in zip(arguments, mapped, strict=True)
    ]
    if folded := _fold(arguments, stacked, mapped):
        sizes = stacked[-_CALL].shape[:2]
        # An output that is not wanted has one axis, and no element.
        outputs = [x if x.dim() == 1 else x.unflatten(0, sizes) for x in operator(*folded)]
        return tuple(outputs), tuple(None if x.dim() == 1 else 0 for x in outputs)
    if samples == 0:
        raise Unsupported("vmap has no samples, and attnd would run this call once for each")
    results = [
        operator(*(x[i] if each else x for x, each in zip(arguments, mapped, strict=True)))
        for i in range(samples)
    ]
    outputs = [torch.stack(each) for each in zip(*results, strict=True)]
    return tuple(outputs), (0,) * len(outputs)


def _fold(arguments: list[Any], stacked: list[Any], mapped: list[bool]) -> list[Any] | None:
    """The arguments of one call for all samples, if there is such a call."""
    call, is_mapped = Call.unflatten(arguments[-_CALL:]), Call.unflatten(mapped[-_CALL:])
    first = len(arguments) - _CALL
    wants_dbias, wants_dsinks = arguments[first - 1] if first > 1 else (False, False)
    # Dropout depends on a sequence's index, and all sequences of a call have the same sinks.
    if call.cu_q is not None or call.seed is not None or is_mapped.sinks or wants_dsinks:
        return None
    batch = stacked[first].shape[1]
    shared = [first + Call._fields.index("sinks")]
    for name in ("mask", "bias", "slopes"):
        i = first + Call._fields.index(name)
        if arguments[i] is None:
            continue
        rows = stacked[i].shape[1]
        if rows == 1 and not mapped[i] and not (name == "bias" and wants_dbias):
            shared.append(i)
        elif rows != batch or not (mapped[i] or batch == 1):
            return None
    return [
        x.flatten(0, 1) if isinstance(x, Tensor) and i not in shared else arguments[i]
        for i, x in enumerate(stacked)
    ]


for _pair in OPERATOR_PAIRS:
    for _operator in _pair:
        torch.library.register_vmap(_operator, partial(_rule, _operator), lib=LIBRARY)
