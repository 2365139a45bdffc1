"""`attnd.attention`. The drop-ins for flash-attn and PyTorch are thin wrappers of `attend`."""

import os
from collections.abc import Sequence
from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import Unpack

from attnd import _flops, _vmap  # noqa: F401 (they register the operators' rules)
from attnd._arguments import autocast, check_integers, check_tensor, flag, int64
from attnd._arguments import is_autocast as is_autocast
from attnd._autograd import attend_eagerly
from attnd._call import Call, Options
from attnd._default import is_capturable
from attnd._dtensor import attend_sharded, is_dtensor
from attnd._errors import InvalidArgument, Unsupported
from attnd._operators import capturable_forward_op, forward_op
from attnd._symbolic import fx_node, is_fx_proxy, surely

_SEED_LIMIT = (1 << 63) - 1
_MOST_PLANNED_ON_GPU = 1 << 24  # keys, and rows for a KV head


class Keywords(TypedDict, total=False):
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    softmax_scale: float | None
    causal: bool
    window_size: Sequence[int]
    align: Literal["bottom-right", "top-left"]
    softcap: float
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    mask: Tensor | None
    bias: Tensor | None
    dropout_p: float
    dropout_seed: int | None


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = ..., **_: Unpack[Keywords]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **_: Unpack[Keywords]
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    align: Literal["bottom-right", "top-left"] = "bottom-right",
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_seed: int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention with every option. Gradients go to q, k, v, the bias and the sinks.

    q, k and v are [batch, tokens, heads, dim], or with `cu_seqlens` packed as [tokens, heads, dim].
    k and v may have fewer heads than q, and v another dim.

    Query i of Sq sits at position p = i + Sk - Sq, or with align="top-left" at p = i. Its score for
    key j is softmax_scale * q.k; then softcap * tanh(score / softcap); less slope * |p - j|; plus
    the bias. A key is hidden if `causal` and j > p, if it is outside p - left .. p + right, where
    the mask is false, and where the bias is -inf. A row that sees no key gives zeros.

    `mask` and `bias` broadcast to [batch, heads, Sq, Sk], `alibi_slopes` to [batch, heads], and
    `sinks` is [heads]. Without `dropout_seed` one is drawn from torch's generator. The log-sum-exp
    is float32, [batch, heads, tokens] or [heads, tokens].
    """
    if not type(q) is type(v) is Tensor and is_fx_proxy(q, k, v):
        return fx_node(attention, **locals())  # type: ignore[no-any-return]
    if cu_seqlens_q is not None or cu_seqlens_k is not None:
        if cu_seqlens_q is None or cu_seqlens_k is None:
            raise InvalidArgument("cu_seqlens_q and cu_seqlens_k come together")
        check_offsets("cu_seqlens_q", cu_seqlens_q)
        check_offsets("cu_seqlens_k", cu_seqlens_k)
    options = Options.of(softmax_scale, causal, window_size, softcap, dropout_p, align)
    return_lse = flag("return_lse", return_lse)
    seed = seed_for(q, options, dropout_seed)
    call = Call(q, k, v, None, None, None, None, cu_seqlens_q, cu_seqlens_k, seed, options)
    out, lse = attend(call.with_modifiers(mask, bias, alibi_slopes, sinks), return_lse)
    return (out, lse) if return_lse else out


def attend(call: Call, with_lse: bool) -> tuple[Tensor, Any]:
    """The output, and the LSE if that is wanted. q, k and v need not have been checked."""
    if not is_dynamo_compiling() and (outputs := attend_eagerly(call, with_lse)):
        return outputs
    rank = 4 if call.cu_q is None else 3
    q, k, v = _check("q", call.q, rank), _check("k", call.k, rank), _check("v", call.v, rank)
    if any(is_dtensor(x) for x in call.tensors()):
        return attend_sharded(call, with_lse, attend)
    if is_autocast(q) and not torch.compiler.is_compiling():  # cast here, to take the eager path
        call = Call._make((autocast(q), autocast(k), autocast(v), *call[3:]))
        with torch._C._DisableAutocast():
            return attend(call, with_lse)
    capturable = _is_compiled_for_capture(q) and (call.cu_q is None or _needs_no_host(call, q, k))
    out, lse, _ = (capturable_forward_op if capturable else forward_op)(False, *call.flatten())
    return out, lse


def check_offsets(name: str, offsets: Tensor | None) -> None:
    if offsets is not None:
        check_integers(name, offsets, 1, "[sequences + 1]")
        if surely(offsets.shape[0] == 0):
            raise InvalidArgument(f"{name} has shape [0]; it must be [sequences + 1]")


def prepare(name: str, tensor: Any, rank: int) -> Tensor:
    """Checks enough to shape the outputs, and autocasts as PyTorch's attention does."""
    return autocast(_check(name, tensor, rank))


def _check(name: str, tensor: Any, rank: int) -> Tensor:
    check_tensor(name, tensor)
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise Unsupported(f"{name} is sparse or nested; it must be a plain tensor")
    if tensor.dim() != rank:
        axes = "[batch, tokens, heads, dim]" if rank == 4 else "[tokens, heads, dim]"
        raise InvalidArgument(f"{name} has shape {list(tensor.shape)}; it must be {axes}")
    plain: Tensor = tensor
    return plain


def _is_compiled_for_capture(q: Tensor) -> bool:
    """Whether torch.compile is tracing a call that it may put in a CUDA graph."""
    return is_dynamo_compiling() and q.is_cuda and is_capturable(q.get_device())


def _needs_no_host(call: Call, q: Tensor, k: Tensor) -> bool:
    """Whether the GPU is sure to plan a packed call: see attn/cuda/device_plan.c."""
    rows = q.shape[0] * q.shape[1]
    return (
        all(x is not None and x.device == q.device for x in (call.cu_q, call.cu_k))
        and surely((k.shape[0] > 0) & (k.shape[0] <= _MOST_PLANNED_ON_GPU))
        and surely((rows > 0) & (rows <= _MOST_PLANNED_ON_GPU * k.shape[1]))
        and not _may_be_invariant()
    )


def _may_be_invariant() -> bool:
    """Invariant mode splits every tile, and so may need more workspace than the GPU's plan has."""
    return "ATTND_INVARIANT" in os.environ


def seed_for(q: object, options: Options, seed: int | None) -> Tensor | None:
    """For a CUDA graph it is on the GPU, so that each replay draws anew."""
    if not options.dropout_p:
        return None
    if not is_dynamo_compiling() and isinstance(q, FakeTensor):
        with q.fake_mode:  # which need not be active
            return _new_seed(torch.device("cpu"), seed)
    device = torch.device("cpu")
    if isinstance(q, Tensor) and (
        q.is_meta or _is_compiled_for_capture(q) or _is_being_captured(q)
    ):
        device = q.device
    return _new_seed(device, seed)


def _new_seed(device: torch.device, seed: int | None) -> Tensor:
    if seed is None:
        return torch.randint(_SEED_LIMIT, (), device=device)
    if int64("dropout_seed", seed) < 0:
        raise InvalidArgument(f"dropout_seed is {seed}; it must be from 0 to 2^63 - 1")
    return torch.full((), seed, dtype=torch.int64, device=device)


def _is_being_captured(q: Tensor) -> bool:
    return q.is_cuda and not is_dynamo_compiling() and torch.cuda.is_current_stream_capturing()
