"""Autograd for the operators, and the eager path, which skips them: see binding/eager.h.

Both run a call first, and then put its outputs into the graph. torch.library.register_autograd
would not do: it cannot ask the kernel to save its state, and fails under torch.func.grad.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.compiler import is_dynamo_compiling

from attnd import _binding, _unfused
from attnd._arguments import check_constant, has_tangent, needs_gradient
from attnd._call import Call
from attnd._default import local_transports
from attnd._operators import LIBRARY, OPERATOR_PAIRS, Operator, backward_op, report_backward
from attnd._report import warn_or_raise
from attnd._transport import Place


class _Function(torch.autograd.function._SingleLevelFunction):
    """A Function without its handling of torch.func, which the dispatcher does for an operator."""

    apply: Any
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


class AttndAttention(_Function):
    """Puts the outputs of a call that has already run into autograd's graph."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        """Takes q, k, v, the bias, the sinks, the call, its outputs and the backward operator."""
        _, _, _, _, _, call, (out, lse, saved), ctx.operator = arguments
        ctx.save_for_backward(saved, *call[:-1])
        ctx.options = call.options
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return *_gradients(ctx, *gradients), None, None, None


class AttndGradients(_Function):
    """Likewise for the gradients, whose own derivatives come from the unfused formulas."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        """Takes dout, dlse, q, k, v, the bias, the sinks, the call and its gradients."""
        dout, dlse, _, _, _, _, _, call, gradients = arguments
        ctx.save_for_backward(dout, dlse, *call.tensors())
        ctx.options = call.options
        ctx.set_materialize_grads(False)
        return gradients

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        dout, dlse, *fields = ctx.saved_tensors
        call = Call._make((*fields, ctx.options))
        _unfused.check_dense(call, "second")
        given = dict(enumerate((dout, dlse, *_differentiable(call))))
        used = {i: x for i, x in enumerate(incoming) if x is not None}

        def gradients(varied: dict[int, Tensor]) -> dict[int, Any]:
            dout, dlse, q, k, v, bias, sinks = (given | varied).values()
            varied_call = call._replace(q=q, k=k, v=v, bias=bias, sinks=sinks)
            results = _unfused.backward(varied_call, dout, dlse)
            return {i: results[i] for i in used}

        varied = {i: x for i, x in given.items() if ctx.needs_input_grad[i]}
        found: dict[int, Tensor] = torch.func.vjp(gradients, varied)[1](used)[0] if used else {}
        return *(found.get(i) for i in given), None, None


_record = AttndAttention.apply
_record_gradients = AttndGradients.apply


def _differentiable(call: Call) -> tuple[Any, ...]:
    return call.q, call.k, call.v, call.bias, call.sinks


def _gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    """dq, dk, dv, dbias and dsinks."""
    saved, *fields = ctx.saved_tensors
    _, _, _, wants_dbias, wants_dsinks, _, _, _ = ctx.needs_input_grad
    if dout is None:  # only the lse was used
        dout = fields[0].new_zeros(()).expand(*saved.shape[:-1], fields[2].shape[-1])
    call = Call._make((*fields, ctx.options))
    place = None if is_dynamo_compiling() else _eager_place(saved)
    if result := place and _binding.eager_backward(
        place, call, (saved, dout, dlse), wants_dbias, wants_dsinks
    ):
        gradients: tuple[Tensor | None, ...] = result[0]
        if result[1]:
            report_backward(result[1], call, dout, dlse)
        return gradients
    wanted = [wants_dbias, wants_dsinks]
    dq, dk, dv, dbias, dsinks = ctx.operator(dout, dlse, saved, wanted, *call.flatten())
    return dq, dk, dv, dbias if wants_dbias else None, dsinks if wants_dsinks else None


# ---- The eager path ----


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
        q, k, v, _, bias, _, sinks, _, _, _, _ = call
        out, lse = _record(q, k, v, bias, sinks, call, outputs, backward_op)
    return out, lse


# ---- The operators' kernels. Under torch.func they run once for each transform. ----


def _below_autograd(operator: Any, keys: Any, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def _detached(arguments: tuple[Any, ...]) -> list[Any]:
    return [x.detach() if isinstance(x, Tensor) else x for x in arguments]


def _with_derivatives_of(unfused: Tensor | None, fused: Tensor) -> Tensor:
    """The kernels' values. An output that is not wanted is empty, and stays so."""
    if unfused is None or unfused.shape != fused.shape:
        return fused
    return fused + (unfused - unfused.detach())


def _forward(forward: Operator, backward: Operator, keys: Any, save: bool, *arguments: Any) -> Any:
    """Only here is it known whether to save: not under vmap, nor when a program is exported."""
    call = Call.unflatten(arguments)
    check_constant("alibi_slopes", call.slopes)
    inputs = _differentiable(call)
    if has_tangent(*inputs):
        _unfused.check_dense(call, "forward-mode")
        *results, saved = _below_autograd(forward, keys, save, *_detached(arguments))
        return *map(_with_derivatives_of, _unfused.forward(call), results), saved
    if not needs_gradient(*inputs):
        return _below_autograd(forward, keys, save, *arguments)
    outputs = _below_autograd(forward, keys, True, *arguments)
    with enable_single_level_autograd_function():
        return *_record(*inputs, call, outputs, backward), outputs[2]


def _backward(backward: Operator, keys: Any, *arguments: Any) -> Any:
    dout, dlse, _, _, *rest = arguments
    call = Call.unflatten(rest)
    inputs = dout, dlse, *_differentiable(call)
    if has_tangent(*inputs):
        _unfused.check_dense(call, "forward-mode")
        results = _below_autograd(backward, keys, *_detached(arguments))
        return tuple(map(_with_derivatives_of, _unfused.backward(call, dout, dlse), results))
    gradients = _below_autograd(backward, keys, *arguments)
    if not needs_gradient(*inputs):
        return gradients
    with enable_single_level_autograd_function():
        return _record_gradients(*inputs, call, gradients)


for _pair in OPERATOR_PAIRS:
    LIBRARY.impl(_pair[0], partial(_forward, *_pair), "Autograd", with_keyset=True)
    LIBRARY.impl(_pair[1], partial(_backward, _pair[1]), "Autograd", with_keyset=True)
