"""Takes over PyTorch's attention, by registering kernels for its operators with the dispatcher.

No Python name is patched. So it does not matter how or when a caller imported the function, and
TorchScript, torch.fx, export and tensor subclasses see PyTorch's own operator.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.functional import linear, pad

from attnd._attention import attention
from attnd._errors import InvalidArgument
from attnd._sdpa import scaled_dot_product_attention, why_unsupported

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_FUSED_MHA = torch.ops.aten._native_multi_head_attention.default
_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_AFTER_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
# Another subclass may implement PyTorch's operators and not attnd's.
_PLAIN = frozenset({type(None), Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor})
# torch.compile's caches on disk must not hand a graph to a process that differs in the shim.
_CACHE_TAG = "+attnd.shim"

_library: torch.library.Library | None = None


def install() -> None:
    global _library
    if _library is not None:
        return
    _library = torch.library.Library("aten", "IMPL")
    # Inference mode skips the autograd keys.
    for key in ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA"):
        _library.impl(_SDPA, _sdpa, key)
    _SDPA.py_impl(_COMPOSITE)(_sdpa)  # what torch.compile calls in inference mode
    # Every call passes this key just before PyTorch's kernel, which so stays within reach.
    _library.impl(_FUSED_MHA, _fused_mha, "BackendSelect", with_keyset=True)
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
    return (
        _PLAIN.issuperset((type(query), type(key), type(value), type(mask)))
        and torch._C._get_flash_sdp_enabled()
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
        and why_unsupported(query, key, value) is None
    )


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **keywords: Any,
) -> Any:
    if dropout_p < 1 and _takes(query, key, value, attn_mask):
        try:
            return scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, **keywords
            )
        except InvalidArgument:
            pass  # PyTorch takes the call, or raises its own error
    return _SDPA._op_dk(_COMPOSITE, query, key, value, attn_mask, dropout_p, is_causal, **keywords)


def _fused_mha(keys: torch.DispatchKeySet, *arguments: Any) -> Any:
    """The fast path of MultiheadAttention and TransformerEncoder, which they take in inference."""
    try:
        if (out := _self_attention(*arguments)) is not None:
            return out, None
    except InvalidArgument:
        pass
    return _FUSED_MHA.redispatch(keys & _AFTER_BACKEND_SELECT, *arguments)


def _self_attention(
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
) -> Tensor | None:
    """None if the call is left to PyTorch. `x` is [batch, tokens, width], or nested."""
    if need_weights or not (x is key is value and x.dim() == 3 and x.size(2) == width):
        return None
    if x.is_nested and (mask is not None or not x.is_contiguous()):
        return None
    rows = x.values().view(-1, width) if x.is_nested else x
    head = rows.narrow(-1, 0, width // heads)  # of q's device, dtype and head size
    if rows.is_meta or not (rows.numel() and _takes(head, head, head, mask)):
        return None
    q, k, v = linear(rows, qkv_weight, qkv_bias).view(*rows.shape[:-1], 3, heads, -1).unbind(-3)
    if x.is_nested:
        offsets = pad(x._nested_tensor_size()[:, 0].cumsum(0), (1, 0))
        out = attention(q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
        layout = x._nested_tensor_size(), x._nested_tensor_strides(), offsets[:-1] * width
        buffer = linear(out.flatten(-2), out_weight, out_bias).flatten()
        return torch._nested_view_from_buffer(buffer, *layout)
    if mask is not None:
        mask = mask[:, None, None] if mask_type == 1 else mask  # 1 is a key padding mask
        for axis in range(mask.dim()):  # the caller has expanded it
            mask = mask if mask.stride(axis) else mask.narrow(axis, 0, 1)
        mask = mask == 0  # the fast path hides a key at any other value, even of a float mask
    return linear(attention(q, k, v, mask=mask).flatten(-2), out_weight, out_bias)
