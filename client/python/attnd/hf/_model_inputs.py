"""Checks the arguments of each call of a model that has selected attnd.

An attention function sees neither the model nor its arguments. So forward() is wrapped in the class
of each such model. A module hook would miss a direct call of forward(), which is how PEFT calls a
model.

A pickled model refers to `_forward` by this module's name.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

import attnd

from ._adapters import guard_later_wrappers
from ._mask import check_no_attention_weights
from ._model import IMPLEMENTATION, PACKING_ARGUMENTS, by_name, first_given, tokens_of, uses_attnd
from ._pack_checks import (
    VERDICTS,
    check_call,
    parameters,
    ranks_probe_together,
    without_probing,
)
from ._placeholder import Placeholder
from ._probe import Verdict, outputs_of
from ._traced_inputs import register, run_traced
from ._tracing import current_pass, is_traced

_IS_GUARDED = "_attnd_is_guarded"

_check_untraced = torch.compiler.disable(check_call)


def guard(model: PreTrainedModel) -> None:
    """Checks each later call of the model. Those of its class on another attention skip that."""
    vars(model).setdefault(VERDICTS, {})  # now, so that DataParallel's replicas share it
    register(model)
    guard_later_wrappers()
    kind = type(model)
    forward = kind.forward
    names = parameters(forward)
    if not hasattr(forward, _IS_GUARDED):

        @functools.wraps(forward)
        def guarded(self: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
            return _forward(self, functools.partial(forward, self), names, *args, **kwargs)

        setattr(guarded, _IS_GUARDED, True)
        kind.forward = guarded
    if not hasattr(bound := model.forward, _IS_GUARDED):  # accelerate has bound the unguarded one
        wrapper = functools.partial(_forward, model, bound, names)
        setattr(wrapper, _IS_GUARDED, True)
        model.forward = functools.update_wrapper(wrapper, bound)


def _forward(
    model: PreTrainedModel,
    forward: Callable[..., Any],
    names: tuple[str, ...],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if current_pass.may_be_packed and "input_ids" not in names and "inputs_embeds" not in names:
        # A multimodal model hands the text's offsets to its image and audio encoders too.
        kwargs = {name: value for name, value in kwargs.items() if name not in PACKING_ARGUMENTS}
        return forward(*args, **kwargs)
    inputs = by_name(names, args, kwargs)
    tokens, marker = tokens_of(inputs), first_given(inputs, PACKING_ARGUMENTS)
    # GPT-2 records attention weights by a hook, and tells no layer.
    if inputs.get("output_attentions") and model.config._attn_implementation == IMPLEMENTATION:
        check_no_attention_weights(inputs)
    if not isinstance(tokens, torch.Tensor) or tokens.ndim < 2:
        if marker and model.main_input_name != "input_ids" and uses_attnd(model):
            raise attnd.Unsupported(
                f"{type(model).__name__} is given {marker} without input_ids or inputs_embeds, and "
                "only tokens can be packed; pad the batch"
            )
        return forward(*args, **kwargs)
    # In a decode step no position can restart.
    if (not marker and tokens.shape[1] == 1) or not uses_attnd(model):
        return forward(*args, **kwargs)

    def run(replaced: dict[str, torch.Tensor], may_be_packed: bool) -> Any:
        given = [replaced.pop(name, each) for name, each in by_name(names, args, {}).items()]
        before, current_pass.may_be_packed = current_pass.may_be_packed, may_be_packed
        try:
            return forward(*given, *args[len(names) :], **{**kwargs, **replaced})
        finally:
            current_pass.may_be_packed = before

    # A sharded model's probe is collective, and its hooks break the graph in any case.
    if is_traced(tokens.device) and not ranks_probe_together(model, inputs):
        return run_traced(model, names, inputs, run)
    packed, verdict, replaced = _check_untraced(model, forward, inputs, tokens)
    if verdict is None:
        return run(replaced, packed)
    return _hide_pooled_outputs(model, without_probing(run, replaced, packed), verdict)


def _before_forward(*_: object) -> None:
    """A model pickled under version 0.1.0 has this as a hook. `guard` now does its work."""


def _hide_pooled_outputs(model: PreTrainedModel, result: Any, verdict: Verdict) -> Any:
    """Replaces whole-row outputs, such as BERT's pooler_output, by placeholders that raise."""
    if not verdict.pooled:
        return result
    entries = result if isinstance(result, dict) else list(result)
    for key, each in outputs_of(result).items():
        if each.shape[1:] in verdict.pooled:
            # As fp32, which accelerate does not try to convert.
            entries[key] = _pooled(type(model).__name__).shaped(
                each.shape, torch.float32, each.device
            )
    return result if entries is result else tuple(entries)


@functools.cache
def _pooled(name: str) -> type[Placeholder]:
    class Pooled(Placeholder):
        refusal = (
            f"this output of {name} pools a whole row, so packed samples do not each have their "
            "own ({operator}); pool the results of the tokens, or pad the batch"
        )

    return Pooled
