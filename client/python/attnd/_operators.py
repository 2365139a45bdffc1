"""Forward and backward, as the operators torch.ops.attnd.forward and .backward.

Each operator makes its outputs through a function that its fake kernel shares, so that
torch.compile is told the exact shapes and strides that it will get. _autograd.py, _vmap.py and
_flops.py register the rest of their behaviour.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnd import _binding
from attnd import _library as lib
from attnd._arguments import autocast
from attnd._binding import Request
from attnd._call import HEADS_FIRST, SCHEMA, Call, refuse_context_parallel
from attnd._cuda import HOST, refuse_capture, to_host
from attnd._default import default_transport
from attnd._errors import InvalidArgument, Unsupported
from attnd._local_gpu import LocalGpuTransport
from attnd._report import warn_or_raise
from attnd._symbolic import surely
from attnd._transport import Tensors, Transport

Allocator = Callable[[Sequence[int], torch.dtype], Tensor]
Operator = Any  # a torch._ops.OpOverload

LIBRARY = torch.library.Library("attnd", "DEF")


def define(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], capturable: bool = False
) -> Operator:
    """Defines an operator. One kernel serves all devices, so a bad tensor gets attnd's error.

    Unless it is `capturable`, torch.compile leaves it out of its CUDA graphs.
    """
    names = "pt2_compliant_tag", *["cudagraph_unsafe"] * (not capturable)
    tags = [
        getattr(torch.Tag, name) for name in names if hasattr(torch.Tag, name)
    ]  # in old PyTorch
    name = LIBRARY.define(schema, tags=tags)
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnd::{name}", partial(_run_fake, name, fake), lib=LIBRARY)
    return getattr(torch.ops.attnd, name).default


def _run_fake(name: str, fake: Callable[..., Any], *arguments: Any) -> Any:
    """One meta tensor sends a call here, and real outputs would then never be written."""
    parameters = getattr(torch.ops.attnd, name).default._schema.arguments
    given = zip(parameters, arguments, strict=True)
    tensors = {parameter.name: x for parameter, x in given if isinstance(x, Tensor)}
    on_meta = [each for each, x in tensors.items() if x.is_meta]
    for other, x in tensors.items():
        if on_meta and not x.is_meta and x.dtype not in (torch.int32, torch.int64):
            raise InvalidArgument(
                f"{on_meta[0]} is on meta, and {other} on {x.device}; they must be on one device"
            )
    return fake(*arguments)


def fake_allocator(like: Tensor) -> Allocator:
    return lambda shape, dtype: like.new_empty(shape, dtype=dtype)


# ---- Outputs ----


def _new_like(new: Allocator, like: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Shaped like `like` but for the last axis, and with the axes in torch.empty_like's order.

    It is contiguous if the last axis of `like` is not, as the output of PyTorch's attention is.
    """
    shape, strides = [*like.shape[:-1], dim], list(like.stride())
    swaps = []
    if surely(strides[-1] == 1):  # an insertion sort, from the innermost axis outwards
        for axis in reversed(range(len(shape) - 2)):
            for inner in range(axis + 1, len(shape) - 1):
                a, b = strides[axis], strides[inner]
                if surely(a == 0) or surely(b == 0):  # a broadcast axis has no place of its own
                    continue
                if not surely(shape[axis] < shape[inner] if surely(a == b) else a <= b):
                    break
                shape[axis], shape[inner] = shape[inner], shape[axis]
                strides[axis], strides[inner] = b, a
                swaps.append((axis, inner))
                axis = inner
    output = new(shape, dtype)
    for swap in reversed(swaps):
        output.transpose_(*swap)  # in place, since the output must not be a view
    return output


def _new_lse(new: Allocator, q: Tensor, heads_first: bool = False) -> Tensor:
    """With its heads before its tokens, as flash-attn has it."""
    *batch, outer, inner, _ = q.shape
    return new((*batch, outer, inner) if heads_first else (*batch, inner, outer), torch.float32)


def new_outputs(new: Allocator, q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """out and lse, for a q whose tokens come first."""
    return _new_like(new, q, v.shape[-1], q.dtype), _new_lse(new, q)


def _forward_outputs(new: Allocator, call: Any, save: bool) -> tuple[Any, ...]:
    q, dim = call.q, call.v.shape[-1]
    return (
        _new_like(new, q, dim, q.dtype),
        _new_lse(new, q, call.options.axes == HEADS_FIRST),
        new((*q.shape[:-1], dim + lib.SAVED_EXTRA), torch.float32) if save else None,
    )


def _backward_outputs(new: Allocator, wanted: Sequence[bool], call: Any) -> tuple[Any, ...]:
    return (
        *[_new_like(new, x, x.shape[-1], x.dtype) for x in call[:3]],
        new(call.bias.shape, call.bias.dtype) if wanted[0] else None,
        new(call.sinks.shape, call.sinks.dtype) if wanted[1] else None,
    )


def _ordinary(output: Tensor | None) -> Tensor | None:
    """In PyTorch's own memory. It cannot resize a storage in memory that a daemon shares."""
    return output if output is None or output.untyped_storage().resizable() else output.clone()


def _as_tensors(outputs: Sequence[Any]) -> tuple[Tensor, ...]:
    """An operator always returns tensors, so an output that is not wanted is an empty one."""
    return tuple(
        [outputs[0].new_empty(0, dtype=torch.float32) if x is None else x for x in outputs]
    )


# ---- Running the kernels ----


def _run(
    transport: Transport, request: Request, call: Call, inputs: Tensors, outputs: Tensors
) -> bytes | None:
    """Offsets on the GPU stay there, unless only the host can plan the call."""
    if call.cu_q is None or call.cu_k is None:
        return transport.run(request, call, inputs, outputs, (None, None))
    if call.cu_q.shape != call.cu_k.shape:
        raise InvalidArgument(
            f"cu_seqlens_q has {len(call.cu_q)} entries and cu_seqlens_k {len(call.cu_k)}; "
            "they must be equal"
        )

    def run_with(prepare: Callable[[Tensor], Tensor], cu_q: Tensor, cu_k: Tensor) -> bytes | None:
        offsets = (first := prepare(cu_q)), first if cu_k is cu_q else prepare(cu_k)
        return transport.run(request, call, inputs, outputs, offsets)

    if can_plan_on_gpu(transport, call.cu_q, call.cu_k):
        dtype = torch.promote_types(call.cu_q.dtype, call.cu_k.dtype)
        try:
            return run_with(partial(as_array, dtype=dtype), call.cu_q, call.cu_k)
        except Unsupported as error:
            refuse_capture("this call", str(error))
    return run_with(to_host, call.cu_q, call.cu_k)


def can_plan_on_gpu(transport: Transport, *numbers: Tensor | None) -> bool:
    """Whether the kernels run in this process, on the GPU that holds all these numbers."""
    places = {x.get_device() if x.is_cuda else HOST for x in numbers if x is not None}
    return isinstance(transport, LocalGpuTransport) and places == {transport.gpu}


def as_array(numbers: Tensor, dtype: torch.dtype) -> Tensor:
    """As a kernel reads them. It is the same tensor if that will do."""
    return numbers.to(dtype).resolve_neg().contiguous()


def report_backward(report: bytes, call: Call, dout: Tensor, dlse: Tensor | None) -> None:
    gradients = {"dout": call.tokens_first(dout), "dlse": dlse}
    warn_or_raise(report, lambda: call.as_keywords() | gradients)


# ---- The operators ----


def _forward_kernel(save: bool, *arguments: Any) -> tuple[Tensor, ...]:
    """out, lse and what backward needs. Autograd sets `save` if it records the call."""
    refuse_context_parallel()
    call = Call.unflatten(arguments)
    transport = default_transport(arguments[0].get_device())
    outputs = _forward_outputs(transport.new, call, save)
    if report := _run(transport, _binding.forward, call, (), outputs):
        warn_or_raise(report, call.as_keywords)
    return _as_tensors((*map(_ordinary, outputs[:2]), outputs[2]))


def _fake_forward(save: bool, *arguments: Any) -> tuple[Tensor, ...]:
    call = Call.unflatten(arguments)
    if not torch.compiler.is_compiling():  # a compiled call gets libattnd's error when it runs
        call.check_shapes()
    return _as_tensors(_forward_outputs(fake_allocator(arguments[0]), call, save))


def _backward_kernel(
    dout: Tensor, dlse: Tensor | None, saved: Tensor, wanted: list[bool], *arguments: Any
) -> tuple[Tensor, ...]:
    """dq, dk, dv, and if they are `wanted`, dbias and dsinks."""
    call = Call.unflatten(arguments)
    transport = default_transport(saved.get_device())
    outputs = _backward_outputs(transport.new, wanted, call)
    if report := _run(transport, _binding.backward, call, (saved, dout, dlse), outputs):
        report_backward(report, call, dout, dlse)
    return _as_tensors([*map(_ordinary, outputs)])


def _fake_backward(
    dout: Tensor, _dlse: Tensor | None, _saved: Tensor, wanted: list[bool], *arguments: Any
) -> tuple[Tensor, ...]:
    return _as_tensors(_backward_outputs(fake_allocator(dout), wanted, Call.unflatten(arguments)))


def _autocast_kernel(forward: Operator, save: bool, *arguments: Any) -> Any:
    q, k, v = map(autocast, arguments[:3])
    with torch._C._DisableAutocast():
        return forward(save, q, k, v, *arguments[3:])


def _define_pair(prefix: str, capturable: bool) -> tuple[Operator, Operator]:
    forward = define(
        f"{prefix}forward(bool save, {SCHEMA}) -> (Tensor out, Tensor lse, Tensor saved)",
        _forward_kernel,
        _fake_forward,
        capturable,
    )
    backward = define(
        f"{prefix}backward(Tensor dout, Tensor? dlse, Tensor saved, bool[2] wanted, {SCHEMA})"
        " -> (Tensor dq, Tensor dk, Tensor dv, Tensor dbias, Tensor dsinks)",
        _backward_kernel,
        _fake_backward,
        capturable,
    )
    for key in ("AutocastCPU", "AutocastCUDA"):
        LIBRARY.impl(forward, partial(_autocast_kernel, forward), key)
    return forward, backward


# There are two pairs, since a tag belongs to an operator and only some calls can be captured.
OPERATOR_PAIRS = _define_pair("", capturable=False), _define_pair("capturable_", capturable=True)
(forward_op, backward_op), (capturable_forward_op, _) = OPERATOR_PAIRS
