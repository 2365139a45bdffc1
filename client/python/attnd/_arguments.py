"""Checks of the user's arguments: numbers, strings, lists and tensors, and autograd's state."""

import contextlib
import ctypes
import math
import numbers
import operator
import sys
from array import array
from collections import abc
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from attnd._errors import InvalidArgument, Unsupported
from attnd._symbolic import surely

# ---- Autograd: a derivative that attnd cannot compute must not be taken for zero ----

Result = TypeVar("Result")
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality
_has_traced_duals = False


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, compute: Callable[[], Any], *_inputs: Tensor | None) -> Any:
        return compute()

    @staticmethod
    def backward(_context: Any, *_gradients: Any) -> NoReturn:
        raise Unsupported("attention over a KV cache has no backward pass")


def forward_only(compute: Callable[[], Result], *inputs: Tensor | None) -> Result:
    """Runs `compute`. Backpropagating through its result raises, rather than losing gradients."""
    if torch._C._are_functorch_transforms_active():
        raise Unsupported("attention over a KV cache does not run under torch.func")
    if needs_gradient(*inputs):
        result: Result = _ForwardOnly.apply(compute, *inputs)
        return result
    return compute()


def has_tangent(*inputs: object) -> bool:
    """Whether any of `inputs` has a forward-mode derivative.

    A compiled or exported graph enters the dual level without telling `forward_ad`. Asking the
    tensors is slow, so it is done only under torch.func, or once such a graph has been traced.
    """
    global _has_traced_duals
    may_have = forward_ad._current_level >= 0
    if not is_dynamo_compiling():
        if may_have and torch._guards.TracingContext.try_get():
            _has_traced_duals = True
        may_have = may_have or _has_traced_duals or torch._C._are_functorch_transforms_active()
        # Below autograd tangents play no part, and unpack_dual fails.
        may_have = may_have and not torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD)
    return may_have and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x, level=0).tangent is not None
        for x in inputs
    )


def needs_gradient(*inputs: object) -> bool:
    """Whether autograd records any of `inputs`. Refuses forward mode."""
    if forward_ad._current_level >= 0 and has_tangent(*inputs):
        raise Unsupported("attnd has no forward-mode derivative for this call or argument")
    if torch.is_grad_enabled():
        for x in inputs:
            if isinstance(x, Tensor) and x.requires_grad:
                return True
    return False


# ---- Numbers, strings and lists ----

Integers = abc.Iterable[int] | Tensor


def is_bool(value: object) -> bool:
    """Whether it is a bool of Python, NumPy or PyTorch. Each would pass for the number 0 or 1."""
    if isinstance(value, Tensor):
        return value.dtype == torch.bool
    if isinstance(value, (int, float)):
        return isinstance(value, bool)
    return hasattr(value, "dtype") and value.dtype == "bool"


def flag(name: str, value: Any) -> bool:
    """A strict bool. Any other truthy value is most likely a misplaced positional argument."""
    if type(value) is bool:
        return value
    if value is None or isinstance(value, torch.SymBool):
        return bool(value)
    if is_bool(value) and math.prod(value.shape) == 1:
        return bool(value)
    if isinstance(value, numbers.Integral) and value in (0, 1):
        return bool(value)
    raise InvalidArgument(f"{name} is {value!r}; it must be True or False")


def check_constant(name: str, value: object) -> None:
    """Refuses a tensor that requires grad, which would silently get a gradient of 0."""
    if isinstance(value, Tensor) and needs_gradient(value):
        raise Unsupported(f"{name} requires grad, and attnd gives it no gradient; detach it")


def real(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    check_constant(name, value)
    if not (isinstance(value, (str, bytes, complex)) or is_bool(value)):
        try:
            return float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            pass
    raise InvalidArgument(f"{name} is {value!r}; it must be a finite number")


def int64(name: str, value: Any) -> int:
    """Checks an integer on its way to C, since ctypes would silently wrap a large one."""
    try:
        if type(value) is not int and is_bool(value):
            raise TypeError
        number = value if type(value) is int else operator.index(value)
    except TypeError:
        raise InvalidArgument(f"{name} is {value!r}; it must be an integer") from None
    if not -(1 << 63) <= number < 1 << 63:
        raise InvalidArgument(f"{name} is {number}; it must fit in 64 bits")
    return number


def text(name: str, value: object) -> bytes:
    """Checks a string on its way to C, which would silently cut it at a NUL."""
    if not isinstance(value, str) or "\0" in value:
        raise InvalidArgument(f"{name} is {value!r}; it must be a string without NUL")
    try:
        return value.encode(errors="surrogateescape")  # as a path may need
    except UnicodeEncodeError:
        raise InvalidArgument(f"{name} is {value!r}; it must be valid Unicode") from None


def as_list(name: str, values: Any, of: str) -> list[Any]:
    try:
        return list(values)
    except TypeError:
        raise InvalidArgument(f"{name} is {values!r}; it must be a list of {of}") from None


def integers(name: str, values: Integers) -> "array[int]":
    """Any iterable of integers, or a tensor of them on any device, as int64."""
    if isinstance(values, Tensor):
        if values.dim() != 1:
            raise InvalidArgument(f"{name} has shape {list(values.shape)}; it must have one axis")
        entries = values.tolist()
        if entries and type(entries[0]) is not int:
            raise InvalidArgument(f"{name} has dtype {values.dtype}; it must be an integer type")
    else:
        entries = as_list(name, values, "integers")
    if all(
        kind is not bool and issubclass(kind, numbers.Integral) for kind in {*map(type, entries)}
    ):
        with contextlib.suppress(OverflowError):
            return array("q", entries)
    # The slow path, whose error names the entry.
    return array("q", (int64(f"{name}[{i}]", entry) for i, entry in enumerate(entries)))


def limit(name: str, value: int | None) -> int:
    """A positive integer, or 0 for None. A 0 is refused, since C would read it as no limit."""
    if value is not None and int64(name, value) < 1:
        raise InvalidArgument(f"{name} is {value}; it must be positive, or None for no limit")
    return value or 0


def positive(name: str, value: float | None) -> float:
    """A positive number, or 0 for None. A 0 is refused, since C would read it as the default."""
    if value is None:
        return 0.0
    if is_bool(value) or not (isinstance(value, numbers.Real) and value > 0):
        raise InvalidArgument(f"{name} is {value!r}; it must be a positive number, or None")
    return float(min(value, sys.float_info.max))


def scale(name: str, value: float | Tensor | None) -> float:
    """An 8-bit format's scale. It may be a one-element tensor, as checkpoints store it."""
    check_constant(name, value)
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    rounded = ctypes.c_float(positive(name, number)).value  # type: ignore[arg-type]
    if number is not None and not 0 < rounded < float("inf"):
        raise InvalidArgument(f"{name} is {number!r}; it must be within the range of float32")
    return rounded


# ---- Tensors ----


def check_layer(layer: int, layers: int) -> int:
    layer = int64("layer", layer)
    if not 0 <= layer < layers:
        raise InvalidArgument(f"layer is {layer}; the cache has layers 0 to {layers - 1}")
    return layer


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        kind = "None" if value is None else f"a {type(value).__name__}"
        raise InvalidArgument(f"{name} is {kind}; it must be a torch.Tensor")
    if not (value.is_cpu or value.is_cuda or value.is_meta):
        raise Unsupported(f"{name} is on {value.device}; attnd takes CPU and CUDA tensors")


def is_autocast(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled("cuda" if tensor.is_cuda else "cpu")


def autocast(tensor: Tensor) -> Tensor:
    """q, k or v, in the dtype in which PyTorch's attention would run."""
    if is_autocast(tensor) and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16):
        return tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor


def check_device(name: str, tensor: Tensor | None, gpu: int) -> None:
    """`gpu` is what Tensor.get_device gives for the call's first tensor."""
    if tensor is not None and tensor.is_meta:
        raise Unsupported(f"{name} is on meta; this call takes CPU and CUDA tensors")
    if tensor is not None and tensor.get_device() != gpu:
        expected = "cpu" if gpu < 0 else f"cuda:{gpu}"
        raise InvalidArgument(
            f"{name} is on {tensor.device}, and the call's first tensor on {expected}; "
            "they must be on one device"
        )


def check_integers(name: str, tensor: Tensor, rank: int, shape: str) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64):
        kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise InvalidArgument(f"{name} is {kind}; it must be an int32 or int64 tensor")
    check_tensor(name, tensor)
    if tensor.dim() != rank:
        raise InvalidArgument(f"{name} has shape {list(tensor.shape)}; it must be {shape}")


def check_rows(name: str, tensor: Tensor, rows: int) -> None:
    if surely(tensor.shape[0] != rows):
        raise InvalidArgument(
            f"{name} has shape {list(tensor.shape)}; to match q it must have {rows} rows"
        )
