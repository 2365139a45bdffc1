"""The three classes of a vLLM attention back end. `_attention` does their work."""

import math
import os
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import _custom_ops, envs
from vllm.config import get_current_vllm_config
from vllm.distributed.kv_transfer import has_kv_transfer_group
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

import attnd

from . import NAME
from ._attention import Batch, Layer, in_this_process, split_cache, store_on_cpu
from ._daemon_kernels import daemon_kernels

_MAX_HEAD_SIZE = 576
_MIN_COMPUTE_CAPABILITY = 75


class Backend(AttentionBackend):
    """Whatever this does not claim, vLLM's own defaults decline."""

    supported_dtypes: ClassVar = [torch.float32, torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type["Impl"]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type["Builder"]:
        return Builder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...] | None:
        """Any will do. The first keeps a head's keys together, which a CPU reads faster."""
        first = KVCacheLayout.LBHNC
        others = (each for each in KVCacheLayout if each is not first)
        return (first, *others) if current_platform.is_cpu() else None

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _MAX_HEAD_SIZE

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY)

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.to_int() >= _MIN_COMPUTE_CAPABILITY)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class Builder(AttentionMetadataBuilder):
    """Runs once a step for each group of layers."""

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = (vllm_config.compilation_config.static_forward_context[n] for n in layer_names)
        self._fp8_layers = [each for each in layers if each.kv_cache_dtype.startswith("fp8")]

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        in_daemon = daemon_kernels(vllm_config) is not None
        return AttentionCGSupport.NEVER if in_daemon else AttentionCGSupport.ALWAYS

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Batch:
        step = common_attn_metadata
        if isinstance(step.causal, Tensor):
            raise attnd.Unsupported(f"{NAME} cannot mix causal and other requests in one batch")
        for layer in self._fp8_layers:  # a replay runs no Python of the layer's
            if layer.impl.scales_in_graphs not in (None, _scales_of(layer)):
                raise attnd.Unsupported(
                    f"the fp8 cache's scales in {layer.layer_name} have changed since the CUDA "
                    "graphs were captured; to update them, use -cc.cudagraph_mode=PIECEWISE"
                )
        return Batch(
            step.query_start_loc[: step.num_reqs + 1],
            step.seq_lens[: step.num_reqs],
            step.block_table_tensor[: step.num_reqs],
            max(math.ceil(step.max_seq_len / self.kv_cache_spec.block_size), 1),
            step.causal,
        )


class Impl(AttentionImpl):
    """One layer."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if not Backend.supports_attn_type(attn_type):  # the CPU platform does not ask
            raise attnd.Unsupported(f"{NAME} does not support attention of type {attn_type}")
        if envs.VLLM_BATCH_INVARIANT:  # read at a GPU's first use; the CPU's kernels always are
            os.environ["ATTND_INVARIANT"] = "1"
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self._has_cache = attn_type == AttentionType.DECODER
        self._layer = Layer(self.scale, sliding_window, logits_soft_cap, alibi_slopes, sinks)
        self.scales_in_graphs: tuple[float, float] | None = None
        self._daemon = daemon_kernels(get_current_vllm_config())

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self._has_cache:
            return
        if key.is_cpu:
            store_on_cpu(kv_cache, key, value, slot_mapping, _scales_of(layer))
        else:
            _custom_ops.reshape_and_cache_flash(
                *(key, value, *split_cache(kv_cache), slot_mapping),
                *(self.kv_cache_dtype, layer._k_scale, layer._v_scale),
            )

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise attnd.Unsupported(f"{NAME} does not quantise its output")
        # The first call loads a GPU's kernels, which vLLM should count as it sizes its cache.
        local = in_this_process(query.get_device())
        self._layer.scales = _scales_of(layer)
        if attn_metadata and query.is_cuda and torch.cuda.is_current_stream_capturing():
            self.scales_in_graphs = self._layer.scales
        if attn_metadata is None:  # in that profiling run
            output.zero_()
        elif not self._has_cache:
            self._layer.encode(query, key, value, attn_metadata, output)
        elif not (
            self._daemon
            and has_kv_transfer_group()  # before that, vLLM profiles graphs on a cache of its own
            and self._daemon.attend(self._layer, query, kv_cache, attn_metadata, output)
        ):
            self._layer.attend(local, query, kv_cache, attn_metadata, output)
        return output


def _scales_of(layer: Any) -> tuple[float, float]:
    """They are loaded with the weights, after the layer has been made."""
    return layer._k_scale_float, layer._v_scale_float
