"""The patches of transformers' models, for the two events that it has no callback for.

A cache must know where a forward pass begins and ends, so the model's forward() is wrapped.

transformers accepts any registered attention for any model. So the methods that build, switch and
unpickle a model are wrapped: one that selects attnd is refused if it would never call it, and
otherwise has its inputs checked (_model_inputs).

A pickled model refers to `_forward` by this module's name.
"""

import functools
import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from transformers import AttentionInterface, PreTrainedModel

import attnd

from ._adapters import guard_earlier_wrappers
from ._model import IMPLEMENTATION, by_name, models_in, uses_attnd
from ._model_inputs import guard

# ---- Forward passes ----


class Transactional(ABC):
    """An argument of forward() that wants the call to run inside its own `with` block.

    The block's value holds keyword arguments that replace the caller's.
    """

    @abstractmethod
    def _transaction(
        self, model: torch.nn.Module, inputs: Mapping[str, Any]
    ) -> AbstractContextManager[Mapping[str, Any]]: ...


class _Untraced:
    """Keeps torch.compile out of a transaction's requests, which it would take long to split."""

    def __init__(self, manager: AbstractContextManager[Mapping[str, Any]]) -> None:
        self._manager = manager

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __enter__(self) -> Mapping[str, Any]:
        return self._manager.__enter__()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __exit__(self, *error: Any) -> bool | None:
        return self._manager.__exit__(*error)


class _Partial(functools.partial[Any]):
    @property
    def __code__(self) -> Any:
        """PyTorch 2.6's export reads this, for the source's location."""
        return _forward.__code__


def intercept_forward(model: torch.nn.Module) -> list[PreTrainedModel]:
    """Wraps forward() of each transformers model within `model`, once, and returns those models.

    Module hooks would not do: none runs after a KeyboardInterrupt or for a direct call of
    forward(). The wrapper is a partial, so that a copy of the model gets its own.
    """
    models = models_in(model)
    for each in models:
        forward = each.forward
        if not hasattr(forward, "_attnd_intercepted"):
            names = tuple(inspect.signature(forward).parameters)
            wrapper = _Partial(_forward, each, forward, names)
            vars(wrapper)["_attnd_intercepted"] = True
            each.forward = functools.update_wrapper(wrapper, forward)
    return models


def _forward(
    model: torch.nn.Module,
    forward: Callable[..., Any],
    names: tuple[str, ...],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    inputs = by_name(names, args, kwargs)
    for argument in inputs.values():
        if isinstance(argument, Transactional):
            with _Untraced(argument._transaction(model, inputs)) as replaced:
                return forward(*args, **{**kwargs, **replaced})
    return forward(*args, **kwargs)


# ---- Selecting attnd ----


def patch_pretrained_model() -> None:
    _wrap("get_correct_attn_implementation", _select)
    _wrap("post_init", _post_init)
    _wrap("set_attn_implementation", _switch)
    _wrap("__setstate__", _unpickle)


def _wrap(name: str, wrapper: Callable[..., Any]) -> None:
    if (method := getattr(PreTrainedModel, name, None)) is None:
        raise ImportError(
            f"attnd.hf does not support this release of transformers, whose models have no {name}: "
            "upgrade attnd, or install an earlier transformers"
        )

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs)

    setattr(PreTrainedModel, name, wrapped)


def _select(select: Callable[..., str], model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
    """Runs before the model has any layers."""
    selected = select(model, *args, **kwargs)
    if selected == IMPLEMENTATION and _looks_up_attention_class(model):
        _refuse(model, "picks its attention from a table of its own")
    if selected == IMPLEMENTATION or uses_attnd(model):
        guard(model)
    return selected


def _post_init(post_init: Callable[..., None], model: PreTrainedModel) -> None:
    # A part, such as a convolutional image encoder, need not have attention of its own.
    if uses_attnd(model) and not _is_being_built_into_another(model) and not _calls_attnd(model):
        _refuse(model)
    post_init(model)


def _switch(
    switch: Callable[..., None],
    model: PreTrainedModel,
    attn_implementation: object,
    *args: Any,
    **kwargs: Any,
) -> None:
    configs = [each.config for each in models_in(model)]
    for config in configs:  # grows by the sub-configs, at any depth
        configs += filter(None, (getattr(config, name, None) for name in config.sub_configs))
    before = [config._attn_implementation for config in configs]
    try:
        switch(model, attn_implementation, *args, **kwargs)
        if _names_attnd(attn_implementation) and not _calls_attnd(model):
            _refuse(model)
    except attnd.Unsupported:
        for config, implementation in zip(configs, before, strict=True):
            config._attn_implementation_internal = implementation
        raise
    if _names_attnd(attn_implementation):
        for each in models_in(model):  # a switch skips those that share the model's config
            guard(each)
        guard_earlier_wrappers(model)


def _unpickle(restore: Callable[..., None], model: PreTrainedModel, state: object) -> None:
    restore(model, state)
    if uses_attnd(model):
        guard(model)


def _names_attnd(choice: object) -> bool:
    if isinstance(choice, dict):
        return any(map(_names_attnd, choice.values()))
    return choice == IMPLEMENTATION


def _refuse(model: PreTrainedModel, cause: str = "has no layer that would call attnd") -> NoReturn:
    raise attnd.Unsupported(
        f'{type(model).__name__} {cause}, so it cannot use attn_implementation="{IMPLEMENTATION}", '
        "which is reached only through transformers' AttentionInterface"
    )


def _looks_up_attention_class(model: PreTrainedModel) -> bool:
    """Whether building the layers would raise a bare KeyError, as in GIT and SAM."""
    parts = (getattr(model.config, name, None) for name in model.config.sub_configs)
    if any(part and part._attn_implementation != IMPLEMENTATION for part in parts):
        return False  # the table may be that part's
    names = getattr(sys.modules.get(type(model).__module__), "__dict__", {})
    tables = [each for name, each in names.items() if name.endswith("ATTENTION_CLASSES")]
    return any(IMPLEMENTATION not in table for table in tables)


def _is_being_built_into_another(model: PreTrainedModel) -> bool:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        builder = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(builder, PreTrainedModel) and builder is not model:
            return True
    return False


def _calls_attnd(model: PreTrainedModel) -> bool:
    def selects(module: torch.nn.Module) -> bool:
        config = getattr(module, "config", None)
        return getattr(config, "_attn_implementation", IMPLEMENTATION) == IMPLEMENTATION

    kinds = {base for each in model.modules() if selects(each) for base in type(each).__mro__}
    kinds -= set(PreTrainedModel.__mro__)
    seen: set[object] = set()
    return any(_reaches_interface(each, seen) for kind in kinds for each in vars(kind).values())


def _reaches_interface(function: Any, seen: set[object]) -> bool:
    """Whether a function, or a function that it calls by name, uses an AttentionInterface."""
    function = inspect.unwrap(function) if inspect.isroutine(function) else None
    if not inspect.isfunction(function) or function in seen:
        return False
    seen.add(function)
    names = function.__code__.co_names
    return "ALL_ATTENTION_FUNCTIONS" in names or any(
        isinstance(each, AttentionInterface) or _reaches_interface(each, seen)
        for each in map(function.__globals__.get, names)
    )
