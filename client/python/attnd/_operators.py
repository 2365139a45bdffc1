"""Forward and backward, as the operators torch.ops.attnd.forward and .backward and as eager calls.

Each operator makes its outputs through a function that its fake kernel shares, so that
torch.compile is told the exact shapes and strides that it will get.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnd import _binding
from attnd import _library as lib
from attnd._binding import Request
from attnd._call import HEADS_FIRST, SCHEMA, Call, refuse_context_parallel
from attnd._cuda import HOST, refuse_capture, to_host
from attnd._default import default_transport, local_transports
from attnd._errors import InvalidArgument, Unsupported
from attnd._local_gpu import LocalGpuTransport
from attnd._report import warn_or_raise
from attnd._transport import Place, Tensors, Transport

Allocator = Callable[[Sequence[int], torch.dtype], Tensor]
Operator = Callable[..., tuple[Tensor, ...]]


_LIBRARY = torch.library.Library("attnd", "DEF")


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
    name = _LIBRARY.define(schema, tags=tags)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnd::{name}", fake, lib=_LIBRARY)
    operator: Operator = getattr(torch.ops.attnd, name).default
    return operator


def fake_allocator(like: Tensor) -> Allocator:
    return lambda shape, dtype: like.new_empty(shape, dtype=dtype)


# ---- Outputs ----


def _new_like(new: Allocator, like: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Shaped like `like` but for the last axis, and with tokens and heads in its memory order."""
    shape, strides = like.shape, like.stride()
    if len(shape) == 3:
        return new((shape[0], shape[1], dim), dtype)
    if strides[2] > strides[1] > 0:
        return new((shape[0], shape[2], shape[1], dim), dtype).transpose_(1, 2)
    return new((shape[0], shape[1], shape[2], dim), dtype)


def _new_lse(new: Allocator, q: Tensor, heads_first: bool = False) -> Tensor:
    """With its heads before its tokens, as flash-attn has it."""
    *batch, outer, inner, _ = q.shape
    return new((*batch, outer, inner) if heads_first else (*batch, inner, outer), torch.float32)


def new_outputs(new: Allocator, q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """out and lse, for a q whose tokens come first."""
    return _new_like(new, q, v.shape[-1], q.dtype), _new_lse(new, q)


def _forward_outputs(new: Allocator, call: Any, with_lse: bool, save: bool) -> tuple[Any, ...]:
    q, dim = call.q, call.v.shape[-1]
    return (
        _new_like(new, q, dim, q.dtype),
        _new_lse(new, q, call.options.axes == HEADS_FIRST) if with_lse else None,
        _new_like(new, q, dim + lib.SAVED_EXTRA, torch.float32) if save else None,
    )


def _backward_outputs(new: Allocator, wanted: Sequence[bool], call: Any) -> tuple[Any, ...]:
    return (
        *[_new_like(new, x, x.shape[-1], x.dtype) for x in call[:3]],
        new(call.bias.shape, call.bias.dtype) if wanted[0] else None,
        new(call.sinks.shape, call.sinks.dtype) if wanted[1] else None,
    )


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


def run_forward(call: Any, with_lse: bool, save: bool) -> tuple[Any, ...]:
    """out, lse and saved. The last two are None unless they are asked for."""
    refuse_context_parallel()
    transport = default_transport(call.q.get_device())
    outputs = _forward_outputs(transport.new, call, with_lse, save)
    if report := _run(transport, _binding.forward, call, (), outputs):
        warn_or_raise(report, call.as_keywords)
    return outputs


def _run_backward(
    dout: Tensor, dlse: Tensor | None, saved: Tensor, wanted: Sequence[bool], call: Call
) -> tuple[Any, ...]:
    """dq, dk, dv, dbias and dsinks. The last two are None unless they are `wanted`."""
    transport = default_transport(saved.get_device())
    outputs = _backward_outputs(transport.new, wanted, call)
    inputs = saved, dout, dlse
    if report := _run(transport, _binding.backward, call, inputs, outputs):
        _report_backward(report, call, dout, dlse)
    return outputs


def _report_backward(report: bytes, call: Call, dout: Tensor, dlse: Tensor | None) -> None:
    gradients = {"dout": call.tokens_first(dout), "dlse": dlse}
    warn_or_raise(report, lambda: call.as_keywords() | gradients)


# ---- The operators ----


def _forward_kernel(save: bool, *arguments: Any) -> tuple[Tensor, ...]:
    return _as_tensors(run_forward(Call.unflatten(arguments), True, save))


def _fake_forward(save: bool, *arguments: Any) -> tuple[Tensor, ...]:
    new = fake_allocator(arguments[0])
    return _as_tensors(_forward_outputs(new, Call.unflatten(arguments), True, save))


def _backward_kernel(
    dout: Tensor, dlse: Tensor | None, saved: Tensor, wanted: list[bool], *arguments: Any
) -> tuple[Tensor, ...]:
    return _as_tensors(_run_backward(dout, dlse, saved, wanted, Call.unflatten(arguments)))


def _fake_backward(
    dout: Tensor, _dlse: Tensor | None, _saved: Tensor, wanted: list[bool], *arguments: Any
) -> tuple[Tensor, ...]:
    return _as_tensors(_backward_outputs(fake_allocator(dout), wanted, Call.unflatten(arguments)))


# ---- Autograd ----

_BIAS, _SINKS = (1 + Call._fields.index(name) for name in ("bias", "sinks"))  # among its arguments


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _save(ctx, Call.unflatten(inputs[1:]), output[2])
    ctx.mark_non_differentiable(output[2])


def _save(ctx: Any, call: Call, saved: Tensor) -> None:
    ctx.save_for_backward(saved, *call[:-1])
    ctx.options = call.options
    ctx.set_materialize_grads(False)


def _gradients(
    backward_op: Operator,
    ctx: Any,
    dout: Tensor | None,
    dlse: Tensor | None,
    wants_dbias: bool,
    wants_dsinks: bool,
) -> tuple[Tensor | None, ...]:
    """dq, dk, dv, dbias and dsinks."""
    saved, *fields = ctx.saved_tensors
    if dout is None:  # only the lse was used
        dout = fields[0].new_zeros(()).expand(*saved.shape[:-1], fields[2].shape[-1])
    call = Call._make((*fields, ctx.options))
    place = None if is_dynamo_compiling() else _eager_place(saved)
    if result := place and _binding.eager_backward(
        place, call, (saved, dout, dlse), wants_dbias, wants_dsinks
    ):
        gradients: tuple[Tensor | None, ...] = result[0]
        if result[1]:
            _report_backward(result[1], call, dout, dlse)
        return gradients
    wanted = [wants_dbias, wants_dsinks]
    dq, dk, dv, dbias, dsinks = backward_op(dout, dlse, saved, wanted, *call.flatten())
    return dq, dk, dv, dbias if wants_dbias else None, dsinks if wants_dsinks else None


def _autograd_backward(
    backward_op: Operator, ctx: Any, dout: Tensor | None, dlse: Tensor | None, _dsaved: None
) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    dq, dk, dv, dbias, dsinks = _gradients(
        backward_op, ctx, dout, dlse, needs[_BIAS], needs[_SINKS]
    )
    tensors = Call(dq, dk, dv, bias=dbias, sinks=dsinks)
    return None, *tensors[:-1], *(None for _ in ctx.options)


def _refuse_second_derivative(_context: Any, *_gradients: Tensor) -> NoReturn:
    raise Unsupported("attnd has no double backward: its gradients cannot be differentiated again")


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
    register = partial(torch.library.register_autograd, lib=_LIBRARY)
    formula = partial(_autograd_backward, backward)
    register(f"attnd::{prefix}forward", formula, setup_context=_setup_context)
    register(f"attnd::{prefix}backward", _refuse_second_derivative)
    return forward, backward


forward_op, _backward_op = _define_pair("", capturable=False)
# The same again, since a tag belongs to an operator and only some calls can be captured.
capturable_forward_op, _ = _define_pair("capturable_", capturable=True)

# ---- The eager path: see binding/eager.h ----


class AttndAttention(torch.autograd.Function):
    """Puts the outputs of a call that has already run into autograd's graph."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        """Takes q, k, v, the bias, the sinks, the call and its outputs."""
        out, lse, saved = arguments[6]
        _save(ctx, arguments[5], saved)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        dout, dlse = gradients
        _, _, _, wants_dbias, wants_dsinks, _, _ = ctx.needs_input_grad
        return *_gradients(_backward_op, ctx, dout, dlse, wants_dbias, wants_dsinks), None, None


# Function.apply only adds the handling of torch.func, under which no call is eager.
_record = super(torch.autograd.Function, AttndAttention).apply


def _eager_place(tensor: object) -> Place | None:
    transport = local_transports.get(tensor.get_device()) if isinstance(tensor, Tensor) else None
    return transport.place() if transport else None


def attend_eagerly(call: Call, with_lse: bool) -> tuple[Tensor, Any] | None:
    """out and lse, or None if the call must go through the operator."""
    place = _eager_place(call.q)
    result = place and _binding.eager_forward(place, call, with_lse)
    if not result:
        return None
    outputs, report = result
    if report:
        warn_or_raise(report, call.as_keywords)
    out, lse, saved = outputs
    if saved is not None:
        out, lse = _record(call.q, call.k, call.v, call.bias, call.sinks, call, outputs)
    return out, lse
