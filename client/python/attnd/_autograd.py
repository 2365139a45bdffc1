"""Autograd for the operators, and the eager path, which skips them: see binding/eager.h.

Both run a call first, and then put its outputs into the graph. torch.library.register_autograd
would not do: it cannot ask the kernel to save its state, and fails under torch.func.grad.
"""

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.compiler import is_dynamo_compiling

from attnd import _binding
from attnd._arguments import check_constant, needs_gradient
from attnd._call import Call
from attnd._default import local_transports
from attnd._errors import Unsupported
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
    """Likewise for the gradients, so that a second derivative is not taken for zero."""

    @staticmethod
    def forward(_ctx: Any, *arguments: Any) -> Any:
        """Takes the gradients, and then their inputs."""
        return arguments[0]

    @staticmethod
    def backward(_ctx: Any, *_gradients: Any) -> NoReturn:
        raise Unsupported(
            "attnd has no double backward: its gradients cannot be differentiated again"
        )


_record = AttndAttention.apply
_record_gradients = AttndGradients.apply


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


def _forward(forward: Operator, backward: Operator, keys: Any, save: bool, *arguments: Any) -> Any:
    """Only here is it known whether to save: not under vmap, nor when a program is exported."""
    call = Call.unflatten(arguments)
    check_constant("alibi_slopes", call.slopes)
    inputs = call.q, call.k, call.v, call.bias, call.sinks
    if not needs_gradient(*inputs):
        return _below_autograd(forward, keys, save, *arguments)
    outputs = _below_autograd(forward, keys, True, *arguments)
    with enable_single_level_autograd_function():
        return *_record(*inputs, call, outputs, backward), outputs[2]


def _backward(backward: Operator, keys: Any, *arguments: Any) -> Any:
    gradients = _below_autograd(backward, keys, *arguments)
    if not needs_gradient(*arguments):
        return gradients
    with enable_single_level_autograd_function():
        return _record_gradients(gradients, *arguments)


for _pair in OPERATOR_PAIRS:
    LIBRARY.impl(_pair[0], partial(_forward, *_pair), "Autograd", with_keyset=True)
    LIBRARY.impl(_pair[1], partial(_backward, _pair[1]), "Autograd", with_keyset=True)
