"""Hashes all that a model computes with: its tensors, its attributes, its config and its code."""

import contextlib
import copyreg
import enum
import functools
import hashlib
import operator
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from huggingface_hub.constants import HF_HUB_CACHE
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from attnd._checksum import checksum

from ._hooks import unwrap
from ._model import IMPLEMENTATION, modules_in, parameters_in

_PLAIN = {type(None), bool, int, float, complex, str, bytes, torch.dtype}
_PLAIN_TENSORS = torch.Tensor, torch.nn.Parameter
_LIBRARIES = {"attnd", "kernels", "torch", "transformers", *sys.stdlib_module_names}
_LAYER_CODE = ("torch.nn.modules.", "transformers.models.", "transformers.activations")

# Attributes that no key depends on, and that differ between equal models or change with their use.
# One that is missing here only keeps such models from sharing.
_IGNORED_ATTRIBUTES = {
    *vars(torch.nn.Module()).keys() - {"_parameters", "_buffers"},
    "_attnd_handle",
    "_attnd_verdicts",
    "_cache",
    "_compiled_call",
    "_compiled_call_impl",
    "_gradient_checkpointing_func",
    "_is_hf_initialized",
    "_is_torch_compile",
    "_kernels_device",
    "_kernels_mode",
    "_last_compile_config",
    "_name_or_path",
    "_output_capturing_hooks_installed",
    "_previous_max_cache_length",
    "_require_grads_hook",
    "_require_grads_hooks",
    "_use_kernels",
    "_weight_conversions",
    "forward",
    "generation_config",
    "gradient_checkpointing",
    "hf_quantizer",
    "name_or_path",
    "rope_deltas",
    "transformers_version",
}


class ModelHash(NamedTuple):
    """A hash is None if its inputs cannot be read, and then `unreadable` says why."""

    weights: bytes | None  # of the parameters
    whole: bytes | None  # of the parameters and all the rest
    unreadable: str | None


class _UnreadableError(Exception):
    pass


def hash_model(model: torch.nn.Module) -> ModelHash:
    hasher, weights = _Hasher(), None
    try:
        weights = hasher.weights(model)
        attention = unwrap(ALL_ATTENTION_FUNCTIONS[IMPLEMENTATION])
        return ModelHash(weights, hasher.digest([model, attention]), None)
    except _UnreadableError as error:
        return ModelHash(weights, None, str(error))


def hash_weights(model: torch.nn.Module) -> bytes | None:
    with contextlib.suppress(_UnreadableError):
        return _Hasher().weights(model)
    return None


# Optimizer steps, by the id of each parameter. A fused optimizer bumps no version counter.
_steps: dict[int, int] = {}


@functools.cache
def _count_optimizer_steps() -> None:
    """The hook is global, so it is added only when some keys depend on weights."""
    register_optimizer_step_post_hook(_count_step)


def _count_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        for key in (id(each) for group in optimizer.param_groups for each in group["params"]):
            _steps[key] = _steps.get(key, 0) + 1


class WeightVersions:
    """The parameters' version counters: cheap enough for every pass, but miss some writes."""

    def __init__(self, model: torch.nn.Module) -> None:
        _count_optimizer_steps()
        self._parameters = [each for each in parameters_in(model) if not each.is_inference()]
        self._versions = self._read()

    def changed(self) -> bool:
        return self._read() != self._versions

    def _read(self) -> list[int | None]:
        versions = map(operator.attrgetter("_version"), self._parameters)
        return [*versions, *map(_steps.get, map(id, self._parameters))]


class _Hasher:
    """Hashes a graph of objects. Equal graphs give equal hashes, in any process."""

    def __init__(self) -> None:
        self._items: list[object] = []
        self._tensors: list[torch.Tensor] = []
        # By id: when each object was first visited, and the object, so that its id is not reused.
        self._seen: dict[int, tuple[int, object]] = {}

    def weights(self, model: torch.nn.Module) -> bytes:
        for kind in set(map(type, modules_in(model))):
            _check_local(kind)
        return self.digest(parameters_in(model))

    def digest(self, value: object) -> bytes:
        """The hash of `value` and of the earlier calls' values, which are not read again."""
        try:
            self._add(value)
        except RecursionError:
            raise _UnreadableError("the model holds objects that are nested too deeply") from None
        items = repr((self._items, checksum(self._tensors)))
        result = hashlib.sha256(items.encode()).digest()
        self._items, self._tensors = [result], []
        return result

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _PLAIN:
            self._items.append(value)
        elif kind in (list, tuple):
            self._add_all("list", *value)
        elif kind in (set, frozenset):  # whose order differs between processes
            self._add_all("set", *sorted(value, key=repr))
        elif kind is dict:
            self._items.append(("dict", len(value)))
            for key in sorted(value, key=str):
                self._add(key)
                self._add(value[key])
        elif isinstance(value, torch.nn.Module) and "_orig_mod" in value._modules:
            self._add(value._orig_mod)  # without torch.compile's wrapper
        elif id(value) in self._seen:
            self._items.append(("again", self._seen[id(value)][0]))
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add_all("object", *self._parts(value))

    def _add_all(self, label: str, *values: object) -> None:
        self._items.append((label, len(values)))
        for value in values:
            self._add(value)

    def _parts(self, value: Any) -> list[object]:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return self._tensor_parts(value)
        if isinstance(value, torch.nn.Module):
            forward = unwrap(vars(value).get("forward"))
            if forward == MethodType(kind.forward, value):
                forward = None
            return [kind, forward, _attributes(value), *value._modules, *value._modules.values()]
        if isinstance(value, PretrainedConfig):
            return [kind.__name__, _attributes(value)]
        if isinstance(value, type):
            return list(_class_parts(value))
        if kind is FunctionType:
            return _function_parts(value)
        if kind is CodeType:
            return [value.co_code, value.co_consts, value.co_names]
        if kind in (MethodType, staticmethod, classmethod):
            return [value.__func__, getattr(value, "__self__", None)]
        if kind is property:
            return [value.fget]
        if isinstance(value, ModuleType):
            return [value.__name__]
        if value is ... or isinstance(value, enum.Enum) or kind.__module__ == "torch._ops":
            return [str(value)]
        if kind is torch.device:  # workers on different GPUs compute the same
            return [value.type]
        return _pickled_parts(value)

    def _tensor_parts(self, tensor: Any) -> list[object]:
        kind = type(tensor)
        parts: list[object] = [tensor.dtype, str(list(tensor.shape))]
        if kind not in _PLAIN_TENSORS:  # as quantised weights are
            parts += [kind, _attributes(tensor)]
            if is_traceable_wrapper_subclass(tensor):
                names, context = tensor.__tensor_flatten__()
                return [*parts, context, *(getattr(tensor, name) for name in names)]
            if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                raise _UnreadableError(f"the values of a {kind.__name__} cannot be read")
        elif hasattr(tensor, "_fsdp_flattened"):
            raise _UnreadableError("the model is sharded by FSDP")
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise _UnreadableError("the values of a sparse or torch.ao tensor cannot be read")
        if tensor.is_meta or (tensor.numel() and not tensor.untyped_storage().nbytes()):
            raise _UnreadableError("some of the model's weights are offloaded")
        if kind not in _PLAIN_TENSORS or not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
            with torch._C.DisableTorchFunctionSubclass():
                tensor = tensor.detach().resolve_conj().resolve_neg()
        self._tensors.append(tensor)
        return parts


def _attributes(value: object) -> dict[str, object]:
    kept = {name: each for name, each in vars(value).items() if name not in _IGNORED_ATTRIBUTES}
    # Some releases wrap a function in one module that all layers share, and a copy's do not.
    if isinstance(wrapped := kept.get("_kernel_funcs"), dict):
        forwards = {name: getattr(each, "forward", each) for name, each in wrapped.items()}
        kept["_kernel_funcs"] = {n: getattr(f, "__func__", f) for n, f in forwards.items()}
    return kept


def _check_local(kind: type) -> None:
    """Another rank's shard may change while this one does not."""
    for base in kind.__mro__:
        if base.__module__.startswith("torch.distributed."):
            raise _UnreadableError(f"the model is sharded ({base.__name__})")


def _is_library(namespace: Mapping[str, Any]) -> bool:
    """Whether a Python module is installed code. Its variables are not state of the model."""
    file = namespace.get("__file__") or ""
    package = namespace.get("__name__", "").partition(".")[0]
    return package in _LIBRARIES or "-packages/" in file or file.startswith(HF_HUB_CACHE)


def _class_parts(kind: type) -> Iterator[object]:
    _check_local(kind)
    yield kind.__qualname__
    for base in kind.__mro__:
        library = _is_library(getattr(sys.modules.get(base.__module__), "__dict__", {}))
        if library and (base in PreTrainedModel.__mro__ or not issubclass(base, torch.nn.Module)):
            continue
        yield {
            name: member
            for name, member in vars(base).items()
            if name == "__call__" or not name.startswith(("__", "_abc_", "_init_weights"))
            if not library or isinstance(member, FunctionType)
        }


def _function_parts(function: FunctionType) -> list[object]:
    """A function's code and the globals that it names, so that a patch or a setting shows."""
    namespace, code = function.__globals__, function.__code__
    parts: list[object] = [code, function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty one
            parts.append(cell.cell_contents)
    library = _is_library(namespace)
    if library and not namespace.get("__name__", "").startswith(_LAYER_CODE):
        return parts

    names, scopes = list(_names(code)), [namespace]
    for scope in scopes:  # it grows by the modules that are named, as in `settings.strength`
        for value in (scope[name] for name in names if name in scope):
            if isinstance(value, ModuleType):
                if not any(vars(value) is each for each in scopes):
                    scopes.append(vars(value))
            elif isinstance(value, FunctionType | torch.nn.Module) or not _is_library(scope):
                parts.append(value)
    return parts


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _pickled_parts(value: object) -> list[object]:
    """What pickle would store of it."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception as error:
        raise _UnreadableError(
            f"the model holds a {type(value).__name__}, whose state cannot be read"
        ) from error
    if isinstance(reduced, str):  # a global's name
        return [reduced, getattr(value, "__wrapped__", None)]
    return [type(value), *(list(each) if isinstance(each, Iterator) else each for each in reduced)]
