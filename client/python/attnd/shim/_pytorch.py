"""Takes over PyTorch's attention, by registering kernels for its operators with the dispatcher.

No Python name is patched. So it does not matter how or when a caller imported the function, and
TorchScript, torch.fx, export and tensor subclasses see PyTorch's own operator.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.compiler.config  # which PyTorch 2.6 does not import by itself
from torch import Tensor
from torch._C import DispatchKey
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.functional import linear, pad

from attnd._arguments import has_tangent, needs_gradient
from attnd._attention import attention
from attnd._default import lacks_kernels
from attnd._errors import InvalidArgument
from attnd._library import VERSION
from attnd._sdpa import scaled_dot_product_attention, why_unsupported
from attnd._symbolic import surely

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_FUSED_MHA = torch.ops.aten._native_multi_head_attention.default
_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_AFTER_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
_PLAIN = frozenset({type(None), Tensor})
# torch.compile's caches on disk must not hand a graph to a process that differs in the shim.
_CACHE_TAG = f"+attnd.shim-{VERSION}"

_library: torch.library.Library | None = None


def install() -> None:
    global _library
    if _library is not None:
        return
    _library = torch.library.Library("aten", "IMPL")
    for key in ("AutogradCPU", "AutogradCUDA"):
        _library.impl(_SDPA, _decompose_sdpa, key)
    _SDPA.py_impl(_COMPOSITE)(_decompose_sdpa)  # what a trace calls in inference mode
    # Every call passes this key just before PyTorch's kernel, which so stays within reach.
    for operator, kernel in ((_SDPA, _sdpa), (_FUSED_MHA, _fused_mha)):
        ahead = partial(_ahead_of_pytorch, operator, kernel)
        _library.impl(operator, ahead, "BackendSelect", with_keyset=True)
    torch.compiler.config.cache_key_tag += _CACHE_TAG


def uninstall() -> None:
    global _library
    if _library is None:
        return
    _library._destroy()
    _library = None
    del _SDPA.py_kernels[_COMPOSITE]
    _SDPA._dispatch_cache.clear()
    config = torch.compiler.config
    config.cache_key_tag = config.cache_key_tag.replace(_CACHE_TAG, "")


def _takes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """attnd stands in for the flash back end, so `sdpa_kernel` without that one gets PyTorch."""
    kinds = {type(query), type(key), type(value), type(mask)}
    return (
        (kinds <= _PLAIN or all(map(_takes_subclass, kinds - _PLAIN)))
        and torch._C._get_flash_sdp_enabled()
        and not query.is_meta
        and why_unsupported(query, key, value) is None
        and not has_tangent(query, key, value, mask)
        and not (query.is_cuda and lacks_kernels(query.get_device()))
    )


def _takes_subclass(kind: Any) -> bool:
    if kind in (FakeTensor, FunctionalTensor):
        return not _is_exporting()  # an exported graph must not come to need attnd
    # One that implements operators, as DTensor does, has its own plans for PyTorch's.
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def _is_exporting() -> bool:
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)
    # Older releases mark the mode, and newer ones have the function.
    return getattr(mode, "export", False) or getattr(torch.compiler, "is_exporting", bool)()


def _decompose_sdpa(*arguments: Any, **keywords: Any) -> Any:
    try:
        if (out := _sdpa(*arguments, **keywords)) is not None:
            return out
    except InvalidArgument as error:
        _raise_if_late(error)  # else PyTorch takes the call, or raises its own error
    return _SDPA._op_dk(_COMPOSITE, *arguments, **keywords)


def _ahead_of_pytorch(
    operator: Any, kernel: Callable[..., Any], keys: Any, *arguments: Any, **keywords: Any
) -> Any:
    try:
        if (result := kernel(*arguments, **keywords)) is not None:
            return result
    except InvalidArgument as error:
        _raise_if_late(error)
    return operator.redispatch(keys & _AFTER_BACKEND_SELECT, *arguments, **keywords)


def _raise_if_late(error: InvalidArgument) -> None:
    """A GPU's refusal of an earlier call is raised once, by whichever call comes next."""
    if str(error).startswith("an earlier call"):
        raise error


def _unexpanded(mask: Tensor) -> Tensor:
    """With size 1 on each axis that has been expanded."""
    for axis, stride in enumerate(mask.stride()):
        mask = mask.narrow(axis, 0, 1) if surely(stride == 0) and mask.shape[axis] else mask
    return mask


# ---- The kernels. Each returns None for a call that it leaves to PyTorch. ----


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **keywords: Any,
) -> Tensor | None:
    if not _takes(query, key, value, attn_mask):
        return None
    # PyTorch's backward reads a converted copy of a boolean mask, so callers may change theirs.
    if (
        attn_mask is not None
        and attn_mask.dtype == torch.bool
        and needs_gradient(query, key, value)
    ):
        attn_mask = _unexpanded(attn_mask).clone().expand(attn_mask.shape)
    return scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, **keywords
    )


def _fused_mha(
    x: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    _average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, None] | None:
    """The fast path that MultiheadAttention and TransformerEncoder take in inference.

    x, key and value are [batch, tokens, width], or nested. They are one tensor, unless autocast
    has made three copies of it.
    """
    is_one = x is key is value
    if need_weights or x.dim() != 3 or x.size(2) != width or not x.numel():
        return None
    if x.is_nested and not (is_one and mask is None and x.is_contiguous()):
        return None
    rows = x.values().view(-1, width) if x.is_nested else x
    head = rows.narrow(-1, 0, width // heads)  # of q's device, dtype and head size
    if not _takes(head, head, head, mask):
        return None
    if is_one:
        qkv = linear(rows, qkv_weight, qkv_bias)
    else:
        parts = map(linear, (x, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
        qkv = torch.cat(list(parts), -1)
    q, k, v = qkv.view(*rows.shape[:-1], 3, heads, -1).unbind(-3)
    if x.is_nested:
        offsets = pad(x._nested_tensor_size()[:, 0].cumsum(0), (1, 0))
        out = attention(q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
        layout = x._nested_tensor_size(), x._nested_tensor_strides(), offsets[:-1] * width
        buffer = linear(out.flatten(-2), out_weight, out_bias).flatten()
        return torch._nested_view_from_buffer(buffer, *layout), None
    if mask is not None:
        mask = mask[:, None, None] if mask_type == 1 else mask  # 1 is a key padding mask
        mask = _unexpanded(mask) == 0  # any other value hides a key here, even in a float mask
    return linear(attention(q, k, v, mask=mask).flatten(-2), out_weight, out_bias), None
