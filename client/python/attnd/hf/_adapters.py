"""PEFT support: which adapters are active, and refusing prompt learning on a packed batch."""

import functools
import gc
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

import attnd

from ._model import modules_in, tokens_of, uses_attnd
from ._packed import detect_packing

ActiveAdapters = tuple[frozenset[tuple[str, Any]], ...]


def adapter_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """PEFT's tuner layers. In those `disable_adapters` is a property, and in a model a method."""
    return [
        each
        for each in modules_in(model)
        if isinstance(getattr(type(each), "disable_adapters", None), property)
    ]


def active_adapters(layers: list[torch.nn.Module]) -> ActiveAdapters:
    """For each of the `adapter_layers`, the names and scales of the adapters that it applies."""
    return tuple(map(_active_in, layers))


def _active_in(layer: Any) -> frozenset[tuple[str, Any]]:
    names = [] if layer.disable_adapters else layer.active_adapters
    for hook in layer._forward_pre_hooks.values():  # a call that names an adapter for each row
        names = getattr(hook, "keywords", {}).get("adapter_names", names)
    scales = vars(layer).get("scaling", {})
    return frozenset((name, scales.get(name)) for name in names)


@functools.cache
def guard_later_wrappers() -> None:
    """For when a model first chooses attnd. The hook is global, so it is not added earlier."""
    torch.nn.modules.module.register_module_module_registration_hook(guard_wrapper)


def guard_earlier_wrappers(model: PreTrainedModel) -> None:
    """For a model that switches to attnd. It holds no reference to what has wrapped it."""
    objects = gc.get_objects()
    kinds = set(filter(_is_peft_wrapper, set(map(type, objects))))
    for each in objects if kinds else ():
        if type(each) in kinds and model in each.children():
            guard_wrapper(each, "", model)


def guard_wrapper(parent: torch.nn.Module, _: str, child: torch.nn.Module | None) -> None:
    """Called as any module gets a child, which is the only sign that PEFT has wrapped a model."""
    if not (isinstance(child, PreTrainedModel) and _is_peft_wrapper(type(parent))):
        return
    if uses_attnd(child) and _refuse_pack_after_prompt not in parent._forward_pre_hooks.values():
        parent.register_forward_pre_hook(_refuse_pack_after_prompt, with_kwargs=True)


def _is_peft_wrapper(kind: type) -> bool:
    return issubclass(kind, torch.nn.Module) and hasattr(kind, "active_peft_config")


def _refuse_pack_after_prompt(
    wrapper: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> None:
    """Prompt tuning drops position_ids, so the inner model could not tell that it is packed."""
    if not wrapper.active_peft_config.is_prompt_learning or not uses_attnd(wrapper.base_model):
        return
    inputs = dict(zip(("input_ids", "attention_mask"), arguments, strict=False), **keywords)
    tokens = tokens_of(inputs)
    if tokens is not None and (packing := detect_packing(inputs, tokens)) and packing.several:
        raise attnd.Unsupported(
            "PEFT's prompt learning puts virtual tokens before a row, and not before each packed "
            "sample; pad the batch"
        )
