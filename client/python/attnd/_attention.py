"""What the stateless calls and a step's layers share: one attnd_attention."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from attnd import _library as lib
from attnd._connection import Connection
from attnd._errors import InvalidArgument, Unsupported
from attnd._tensors import describe, empty

# attnd_attention in attnd.h
_ATTENTION = struct.Struct("N240s80s80sqqf??0q")

Result = TypeVar("Result")


def describe_inputs(q: Tensor | None, k: Tensor | None, v: Tensor | None) -> bytes:
    return describe("q", q) + describe("k", k) + describe("v", v)


def new_output(connection: Connection, q: Tensor, v_head_dim: int) -> Tensor:
    return empty(connection, (*q.shape[:-1], v_head_dim), q.dtype)


def pack(
    inputs: bytes,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
) -> bytes:
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise InvalidArgument(f"window_size is {window_size!r}; it must be (left, right)") from None
    try:
        return _ATTENTION.pack(
            _ATTENTION.size,
            inputs,
            describe("out", out),
            describe("lse", lse),
            lib.int64("window_size[0]", left),
            lib.int64("window_size[1]", right),
            0.0 if softmax_scale is None else softmax_scale,
            softmax_scale is not None,
            bool(causal),
        )
    except (struct.error, OverflowError):
        raise InvalidArgument(
            f"softmax_scale is {softmax_scale!r}; it must be a finite float32"
        ) from None


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, compute: Callable[[], Any], *_inputs: Tensor | None) -> Any:
        return compute()

    @staticmethod
    def backward(_context: Any, *_gradients: Tensor) -> NoReturn:
        raise Unsupported("this attnd call has no backward pass, so no gradient flows through it")


def forward_only(compute: Callable[[], Result], *inputs: Tensor | None) -> Result:
    """Runs `compute`. Backpropagating through its result raises, rather than losing gradients."""
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        result: Result = _ForwardOnly.apply(compute, *inputs)
        return result
    return compute()
