"""The checks of a model's arguments in a traced pass: one operator, which sees each run's values.

An operator cannot take a model, so it takes a random handle. That is a tensor, so that one graph
serves all models of a class. In another process it leads to no model, and then a pack is refused.
"""

import secrets
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

import attnd
from attnd._operators import define

from ._mask import check_no_segment_ids
from ._mask_function import spec_of
from ._model import PACKING_ARGUMENTS, cache_of, first_given, tokens_of
from ._pack_checks import check_call, positions_in_samples
from ._packed import detect_packing

_HANDLE = "_attnd_handle"
_TENSORS = ("attention_mask", "position_ids", *PACKING_ARGUMENTS, "labels")
_POOLED = "pooler_output"

_models: weakref.WeakValueDictionary[int, PreTrainedModel] = weakref.WeakValueDictionary()


def register(model: PreTrainedModel) -> None:
    number = secrets.randbits(63)
    _models[number] = model
    vars(model)[_HANDLE] = torch.tensor(number, device="cpu")


def run_traced(
    model: PreTrainedModel,
    names: tuple[str, ...],
    inputs: Mapping[str, Any],
    run: Callable[[dict[str, Tensor], bool], Any],
) -> Any:
    """`run` calls the model, given the arguments to replace and whether they may be packed."""
    given = {name: inputs.get(name) for name in _TENSORS}
    tensors = {n: t for n, t in given.items() if isinstance(t, Tensor) and spec_of(t) is None}
    marked = first_given(inputs, PACKING_ARGUMENTS) is not None
    may_be_packed = marked or "position_ids" in tensors
    if not may_be_packed:
        mask = tensors.get("attention_mask")
        if mask is None or mask.ndim != 2 or mask.dtype == torch.bool:
            return run({}, False)
        tensors = {"attention_mask": mask}  # which may hold segment ids

    tokens = tokens_of(inputs)
    zero, pools, positions, labels = _check_batch(
        getattr(model, _HANDLE, None) if may_be_packed else None,
        tokens.detach(),
        " ".join([name for name, value in inputs.items() if value is not None]),
        inputs.get("use_cache"),
        inputs.get("is_causal"),
        *[tensors[name].detach() if name in tensors else None for name in _TENSORS],
    )
    # So that no compiler drops the checks as unused, or puts them after the layers.
    replaced = {"inputs_embeds" if inputs.get("input_ids") is None else "input_ids": tokens + zero}
    if marked and "position_ids" in names and "position_ids" not in tensors:
        replaced["position_ids"] = positions
    if "labels" in tensors and not tensors["labels"].requires_grad:
        replaced["labels"] = labels
    may_be_packed = may_be_packed and cache_of(inputs) is None
    result = run(replaced, may_be_packed)
    if may_be_packed and isinstance(result, dict) and result.get(_POOLED) is not None:
        result[_POOLED] = result[_POOLED].masked_fill(pools, torch.nan)
    return result


def _check(
    handle: Tensor | None,
    tokens: Tensor,
    names: str,
    use_cache: bool | None,
    is_causal: bool | None,
    *tensors: Tensor | None,
) -> tuple[Tensor, ...]:
    """Of the arguments that are not passed, the checks need only the `names`."""
    inputs: dict[str, Any] = dict.fromkeys(names.split(), True)
    inputs |= {name: each for name, each in zip(_TENSORS, tensors, strict=True) if each is not None}
    inputs |= {"use_cache": use_cache, "is_causal": is_causal}
    zero, pools, positions, labels = _outputs(tokens, tensors[-1])
    if tokens.is_cuda and torch.cuda.is_current_stream_capturing():
        _assert_unpacked(inputs)
        return zero, pools, positions, labels

    check_no_segment_ids(inputs.get("attention_mask"))
    if (packing := detect_packing(inputs, tokens)) is None:
        return zero, pools, positions, labels
    model = None if handle is None else _models.get(int(handle))
    if model is None:
        raise attnd.Unsupported(
            "a packed batch is checked against the model itself, which is not in this process; "
            "pad the batch"
        )
    _, verdict, replaced = check_call(model, model.forward, inputs, tokens)
    if cache_of(inputs) is not None:
        raise attnd.Unsupported("a traced pass cannot put packed samples into the caller's cache")
    if verdict and verdict.pooled:
        if len(verdict.pooled) > 1 or not hasattr(model, "pooler") or "return_dict" in inputs:
            raise attnd.Unsupported(
                f"{type(model).__name__} also pools whole rows, which a traced pass cannot keep "
                "from being used; pad the batch"
            )
        pools = ~pools
    if "position_ids" not in inputs:
        positions = positions_in_samples(model, inputs, packing).long()
    return zero, pools, positions, replaced.get("labels", labels).contiguous()


def _assert_unpacked(inputs: Mapping[str, Any]) -> None:
    """A CUDA graph's replay runs no Python, so all that it can do is to fail on a pack."""
    if name := first_given(inputs, PACKING_ARGUMENTS):
        raise attnd.Unsupported(f"a model's pass with {name} cannot be captured in a CUDA graph")
    mask: Any = inputs.get("attention_mask")
    positions: Any = inputs.get("position_ids")
    if has_mask := getattr(mask, "ndim", 0) == 2:
        torch._assert_async((mask <= 1).all(), "attnd: attention_mask holds segment ids")
    if getattr(positions, "ndim", 0) == 2:
        falls = positions.diff() <= 0
        if has_mask:
            real = mask[:, -positions.shape[1] :] != 0
            falls = falls & real[:, 1:] & real[:, :-1]
        torch._assert_async(~falls.any(), "attnd: a CUDA graph cannot take a packed batch")


def _outputs(tokens: Tensor, labels: Tensor | None) -> tuple[Tensor, ...]:
    """A zero, whether the model pools a pack, the positions and the labels."""
    return (
        tokens.new_zeros(()),
        tokens.new_zeros((), dtype=torch.bool),
        tokens.new_zeros(tokens.shape[:2], dtype=torch.int64),
        tokens.new_empty(0)
        if labels is None
        else labels.clone(memory_format=torch.contiguous_format),
    )


_check_batch = define(
    "check_batch(Tensor? model, Tensor tokens, str names, bool? use_cache, bool? is_causal, "
    + ", ".join(f"Tensor? {name}" for name in _TENSORS)
    + ") -> (Tensor zero, Tensor pools, Tensor positions, Tensor labels)",
    _check,
    lambda _, tokens, *rest: _outputs(tokens, rest[-1]),
)
