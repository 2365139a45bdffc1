"""AttndConnector: binds the connector's two halves to vLLM's interface.

That interface shows a connector neither the weights nor their updates. Every update that vLLM makes
is a call from its engine to its workers, so the scheduler's half finds the engine and watches those
calls. It asks the workers for their digests in the same way.
"""

import contextlib
import inspect
import json
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import vllm
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec

import attnd

from . import check_version
from ._connector_identity import digest, hash_adapter, hash_model
from ._connector_pages import Pages
from ._connector_scheduler import Prefixes, Settings
from ._connector_store import Store, configured_store
from ._connector_worker import Rank, StepPlan, Transfer, Transfers
from ._daemon_kernels import daemon_kernels

# The calls to the workers that leave the weights and adapters alone. Any other may change them.
_READ_ONLY_CALLS = (
    *("execute_model", "sample_tokens", "take_draft_token_ids", "execute_dummy_batch"),
    *("check_health", "probe_forward", "profile", "get_supported_tasks", "list_loras", "pin_lora"),
    *("flush_aux_output", "release_late_interaction_query_cache"),
)
_ADAPTER_CALLS = "add_lora", "remove_lora"

# Of the settings that vLLM compiles a model for, those that no key depends on.
_IRRELEVANT_SETTINGS = {
    *("model", "model_weights", "revision", "generation_config", "override_generation_config"),
    *("max_logprobs", "enable_prompt_embeds", "enable_sleep_mode", "enable_cumem_allocator"),
}
_MULTIMODAL_SETTINGS = (
    *("video_pruning_rate", "video_pruning_method"),
    *("mm_encoder_attn_dtype", "mm_device_do_normalize"),
)


@dataclass
class _Metadata(KVConnectorMetadata):
    plan: StepPlan


class AttndConnector(KVConnectorBase_V1, SupportsHMA):
    """Shares prefixes between vLLM instances, and across their restarts, through the daemon."""

    _prefixes: Prefixes  # in the scheduler
    _rank: "_Rank"  # in a worker

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        check_version()
        super().__init__(vllm_config, role, kv_cache_config)
        if reason := next(_obstacles(vllm_config, kv_cache_config), None):
            raise attnd.Unsupported(f"AttndConnector does not support {reason}")
        self._store = configured_store(self._kv_transfer_config.kv_connector_extra_config)
        # vLLM's default fails a request whose load has failed. It reads this after making us.
        self._kv_transfer_config.kv_load_failure_policy = "recompute"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """LEGACY_IPC turns the extensible KV cache off, whose memory the daemon cannot share."""
        is_shared = kv_transfer_config.get_from_extra_config("kernels", None) == "daemon"
        return KVCacheAccess.LEGACY_IPC if is_shared else KVCacheAccess.IN_PROCESS

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def has_unordered_loads(self) -> bool:
        return True

    def shutdown(self) -> None:
        for half in ("_prefixes", "_rank"):
            if hasattr(self, half):
                getattr(self, half).close()

    # ---- In the scheduler ----

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        from vllm.v1.engine.core import EngineCore, EngineCoreProc  # which import this interface

        super().bind_kv_cache_manager(kv_cache_manager)
        engine = _caller(EngineCore)
        groups = self._kv_cache_config.kv_cache_groups
        windows = [getattr(each.manager_config.params, "sliding_window", None) for each in groups]
        settings = Settings(
            block_sizes=[group.block_size for group in groups],
            window=min(filter(None, windows), default=None),
            lookahead=self._vllm_config.num_hash_lookahead_tokens,
            loads=self._kv_transfer_config.is_kv_consumer,
            saves=self._kv_transfer_config.is_kv_producer,
            is_in_process=not isinstance(engine, EngineCoreProc),
        )
        call_workers = engine.model_executor.collective_rpc
        reset_prefix_cache = kv_cache_manager.reset_prefix_cache
        self._store.open()
        workers = _Workers(call_workers, self._store)
        self._prefixes = Prefixes(self._store, workers, kv_cache_manager.get_block_ids, settings)

        def watch_call(method: object, *arguments: object, **options: object) -> Any:
            if method in _ADAPTER_CALLS:
                self._prefixes.adapters_may_have_changed()
            elif method not in _READ_ONLY_CALLS:
                self._prefixes.weights_may_have_changed()
            return call_workers(method, *arguments, **options)

        def watch_reset() -> bool:  # vLLM calls `reset_cache` only with reset_connector=True
            return bool(reset_prefix_cache()) and self.reset_cache()

        engine.model_executor.collective_rpc = watch_call
        kv_cache_manager.reset_prefix_cache = watch_reset

    def on_new_request(self, request: Any) -> None:
        self._prefixes.arrive()

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._prefixes.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._prefixes.allocate(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _Metadata:
        running = scheduler_output.scheduled_cached_reqs
        grown = zip(running.req_ids, running.new_block_ids, strict=True)
        zeroed = scheduler_output.new_block_ids_to_zero or ()
        return _Metadata(self._prefixes.plan(scheduler_output.num_scheduled_tokens, grown, zeroed))

    def request_finished(self, request: Any, block_ids: object) -> tuple[bool, None]:
        self._prefixes.finish(request)
        return False, None

    request_finished_all_groups = request_finished

    def reset_cache(self) -> bool:
        self._prefixes.reset()
        return True

    # ---- In a worker. No hook is in a layer, so full CUDA graphs stay possible ----

    def get_mem_pool_context(self) -> contextlib.AbstractContextManager[Any] | None:
        return daemon_kernels(self._vllm_config)

    def register_kv_caches(self, kv_caches: Mapping[str, torch.Tensor]) -> None:
        self._rank = _Rank(self._kv_cache_config.kv_cache_groups, kv_caches)

    def unregister_kv_caches(self) -> None:
        if self._rank.transfers:
            self._rank.transfers.protect(None)

    def handle_preemptions(self, kv_connector_metadata: _Metadata) -> None:
        self._transfers.before_step(kv_connector_metadata.plan)

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        self._transfers.load(self._get_connector_metadata().plan.loads)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all its layers are loaded."""

    def save_kv_layer(self, *args: object, **kwargs: object) -> None:
        """A step's layers are saved together, during the next steps."""

    def wait_for_save(self) -> None:
        self._transfers.after_step(self._get_connector_metadata().plan)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loads = self._transfers.finished_loads()
        failed = {request for request, succeeded in loads.items() if not succeeded}
        return KVConnectorTransferResults(finished_recving=set(loads), failed_recving=failed)

    @property
    def _transfers(self) -> Transfers:
        assert self._rank.transfers is not None
        return self._rank.transfers


def _obstacles(config: Any, kv_cache_config: Any) -> Iterator[str]:
    groups, parallel = kv_cache_config.kv_cache_groups, config.parallel_config
    for group in groups:
        for layer, spec in group.kv_cache_specs.items():
            if type(spec) is not AttentionSpec:
                yield f"{type(spec).__name__}, which the layer {layer!r} has"
            elif spec.num_head_slots or spec.state_content_bytes or spec.tokens_per_state != 1:
                yield f"the packed pages of --kv-cache-dtype {config.cache_config.cache_dtype}"
            elif spec.cache_role is not None:
                yield f"sparse attention, which the layer {layer!r} has"
        is_known = group.manager_cls in (FullAttentionManager, SlidingWindowManager)
        if not (is_known and group.prefix_cacheable and group.enable_kv_transfer):
            yield f"the KV cache groups of this model's {group.manager_cls.__name__}"
    model = config.model_config
    if not groups or not model.is_prefix_caching_supported or model.is_diffusion:
        yield "a model without prefix caching"
    block_size = math.lcm(*(group.block_size for group in groups))
    if (kv_cache_config.cache_hit_alignment_tokens or block_size) % block_size:
        yield "a --prefix-match-unit under the block size"
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        yield "context parallelism"
    if model.is_moe and parallel.data_parallel_size > 1:
        yield "data parallelism for a mixture of experts, where no engine sees all the weights"
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        yield "external_launcher with several ranks, whose schedulers must all decide alike"
    if config.offload_config.prefetch.offload_group_size:
        yield "--offload-group-size, which hides some of the weights"


def _caller(kind: type) -> Any:
    """The object of this class whose method is running on this thread."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    if frame is None:
        raise attnd.Unsupported(f"AttndConnector works only within vLLM's own {kind.__name__}")
    return frame.f_locals["self"]


class _Workers:
    """The scheduler's calls to the `_Rank` of every worker."""

    def __init__(self, call_workers: Callable[..., list[Any]], store: Store) -> None:
        self._call_workers = call_workers
        self.ranks: Sequence[Rank] = self._call("attach", store)

    def hash_weights(self) -> Sequence[str | None]:
        return self._call("hash_weights")

    def hash_adapter(self, request: Any) -> Sequence[str | None]:
        return self._call("hash_adapter", request)

    def save(self, transfers: list[Transfer]) -> None:
        self._call("save", transfers)

    def cancel_saves(self) -> None:
        self._call("cancel_saves")

    def _call(self, method: str, *arguments: object) -> list[Any]:
        return self._call_workers(_call_rank, args=(method, *arguments))


def _call_rank(worker: Any, method: str, *arguments: object) -> Any:
    rank = _Rank.current
    assert rank is not None
    rank.worker = worker
    return getattr(rank, method)(*arguments)


class _Rank:
    """This process's part of the model."""

    current: "_Rank | None" = None
    worker: Any

    def __init__(self, groups: Sequence[Any], kv_caches: Mapping[str, torch.Tensor]) -> None:
        self._specs = {
            name: spec for group in groups for name, spec in group.kv_cache_specs.items()
        }
        # A layer that reuses another's keys has that one's tensor.
        tensors = [{id(kv_caches[n]): kv_caches[n] for n in each.layer_names} for each in groups]
        self._pages = Pages([[*each.values()] for each in tensors], [g.block_size for g in groups])
        self._adapters = weakref.WeakKeyDictionary[Any, str]()
        self.transfers: Transfers | None = None
        _Rank.current = self

    def attach(self, store: Store) -> Rank:
        name = f"pp{get_pp_group().rank_in_group}-tp{get_tp_group().rank_in_group}"
        self._store = store
        self.transfers = Transfers(store, self._pages, name, self.hash_adapter)
        return self.transfers.rank

    def hash_weights(self) -> str | None:
        config, draft = self.worker.vllm_config, self.worker.get_draft_model()
        layers = config.compilation_config.static_forward_context
        try:
            with torch.inference_mode():
                return digest(
                    vllm.__version__,
                    vllm.envs.VLLM_BATCH_INVARIANT,
                    _settings(config.model_config),
                    hash_model(self.worker.get_model()),
                    draft and _settings(config.speculative_config.draft_model_config),
                    draft and hash_model(draft),
                    config.cache_config.cache_dtype,
                    config.attention_config.use_non_causal,
                    [(name, s.dtype, s.block_size, s.head_size) for name, s in self._specs.items()],
                    [type(layers[name].impl) for name in self._specs],
                    self._pages.layout,
                )
        except Exception as error:  # the engine can run a model that cannot be hashed
            self._store.warn("weights", "attnd shares no prefix of this model: %s", error)
            return None

    def hash_adapter(self, request: Any) -> str | None:
        """Of what vLLM computes with, which may not be what the files hold now."""
        try:
            loaded = self.worker.model_runner.lora_manager._adapter_manager.list_adapters
            if request.lora_int_id not in loaded():
                self.worker.add_lora(request)
            adapter = loaded()[request.lora_int_id]
            if adapter not in self._adapters:
                self._adapters[adapter] = hash_adapter(adapter)
        except Exception as error:  # vLLM reports an adapter that will not load, in its own way
            message = "attnd shares no prefix of the adapter %r: %r"
            self._store.warn("adapter", message, request.lora_name, error)
            return None
        return self._adapters[adapter]

    def save(self, transfers: list[Transfer]) -> None:
        assert self.transfers is not None
        self.transfers.save(transfers)

    def cancel_saves(self) -> None:
        assert self.transfers is not None
        self.transfers.cancel_saves()

    def close(self) -> None:
        if self.transfers:
            self.transfers.close()
        _Rank.current = None


def _settings(model_config: Any) -> str:
    """All of a ModelConfig that may shape keys: its RoPE, dtype, quantisation and so on."""
    factors = model_config.compile_factors()
    settings = {name: value for name, value in factors.items() if name not in _IRRELEVANT_SETTINGS}
    for name in _MULTIMODAL_SETTINGS:
        settings[name] = str(getattr(model_config.multimodal_config, name, None))
    return json.dumps(settings, sort_keys=True)
