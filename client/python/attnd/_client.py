"""The public client: opens caches, and reports the daemon's status."""

import ctypes
import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from attnd import _cuda
from attnd import _library as lib
from attnd._arguments import flag, int64, limit, scale, text
from attnd._binding import dtype_code
from attnd._cache import Cache
from attnd._connection import Connection, Credentials
from attnd._errors import InvalidArgument
from attnd._read import LayerShape

_MAX_LAYERS = 1024
_FORMATS = {torch.float8_e4m3fn: lib.KV_FP8_E4M3, torch.int8: lib.KV_INT8}


class Client:
    """Made by `attnd.connect`. Any number of threads may share one.

    A forked child cannot use its parent's clients; it connects again.
    """

    def __init__(
        self,
        address: str,
        *,
        timeout: float | None = None,
        credentials: Credentials | None = None,
        reconnect_timeout: float = 0,
    ) -> None:
        self._credentials = credentials or Credentials()
        self._connection = Connection(address, timeout, self._credentials, reconnect_timeout)
        self.address = address
        self.timeout = timeout
        self.reconnect_timeout = reconnect_timeout

    @property
    def transport(self) -> str:
        """How tensors travel: "device-memory", or through the host's "shared-memory" or "inline".

        It is "device-memory" if no CUDA tensor of this client's has had to leave its GPU. Before
        the first such tensor, it says what would happen to one on the worker's own GPU.
        """
        connection = self._connection
        shared = list(connection.gpus.values())
        if not shared and connection.alive and (gpu := _cuda.worker_gpu()) != _cuda.HOST:
            shared = [connection.serves(gpu)]
        if shared and all(shared):
            return "device-memory"
        return "inline" if lib.transport(connection.handle) == b"inline" else "shared-memory"

    @property
    def calls_through_host(self) -> int:
        """How many calls had to copy their CUDA tensors to the host and back."""
        return self._connection.calls_through_host

    def cache(
        self,
        name: str,
        *,
        layers: int,
        kv_heads: int | Iterable[int],
        head_dim: int | Iterable[int],
        dtype: torch.dtype,
        page_size: int = 16,
        max_tokens: int | None = None,
        v_head_dim: int | Iterable[int] | None = None,
        window: int | Iterable[int | None] | None = None,
        rollback: int = 0,
        fingerprint: str = "",
        kv_dtype: torch.dtype | None = None,
        k_scale: float | torch.Tensor | None = None,
        v_scale: float | torch.Tensor | None = None,
        latent: bool | Iterable[bool] = False,
        device: torch.device | str | None = None,
        mapped: bool | None = None,
        model: str = "",
    ) -> Cache:
        """Creates the named cache, or opens it if it exists with the same arguments.

        `kv_heads`, `head_dim`, `v_head_dim`, `window` and `latent` may be lists, one entry a layer.
        A layer with a window attends to that many tokens, the newest included, and frees older
        pages but for `rollback` tokens. In a latent layer the value is the key's first `v_head_dim`
        elements. `max_tokens` caps all sequences together. `fingerprint` names the model's weights,
        so that another model is refused the cache. Without one, a prefix is found only by the
        connection that computed it.

        With a `kv_dtype` of torch.float8_e4m3fn or torch.int8, the cache is quantized. An element
        is a byte times a scale: `k_scale` or `v_scale`, or else one for each token and head.

        `device` is where its steps' tensors will be, by default the GPU that this worker uses. It
        counts only if the daemon has `--shard none`, where each GPU has caches of its own.

        A `mapped` cache's steps run in this process, on the daemon's pages. Whoever maps it can
        read and spoil all of it, so all who open it must ask alike. With None it is mapped on a
        private daemon that can map it, and unmapped on any other.

        `model` is only a label for `attnd status`, which shows the last that was given.
        """
        layers = int64("layers", layers)
        if not 1 <= layers <= _MAX_LAYERS:
            raise InvalidArgument(f"layers is {layers}; it must be from 1 to {_MAX_LAYERS}")
        head_dims = _per_layer("head_dim", head_dim, layers)
        v_head_dims = (
            head_dims if v_head_dim is None else _per_layer("v_head_dim", v_head_dim, layers)
        )
        shapes = zip(
            (int64("kv_heads", heads) for heads in _per_layer("kv_heads", kv_heads, layers)),
            (int64("head_dim", dim) for dim in head_dims),
            (int64("v_head_dim", dim) for dim in v_head_dims),
            (limit("window", tokens) for tokens in _per_layer("window", window, layers)),
            (flag("latent", each) for each in _per_layer("latent", latent, layers)),
            strict=True,
        )
        config = lib.CacheConfig(
            name=text("name", name),
            fingerprint=text("fingerprint", fingerprint),
            layers=(lib.Layer * layers)(*(lib.Layer(*shape) for shape in shapes)),
            layer_count=layers,
            layer_size=ctypes.sizeof(lib.Layer),
            dtype=dtype_code("the cache", dtype),
            page_size=int64("page_size", page_size),
            max_tokens=limit("max_tokens", max_tokens),
            rollback=int64("rollback", rollback),
            format=_format(kv_dtype, dtype),
            k_scale=scale("k_scale", k_scale),
            v_scale=scale("v_scale", v_scale),
            device=_cuda.worker_gpu() if device is None else _cuda.index_of(device),
            mapping=_mapping(mapped),
            model=text("model", model),
        )
        cache = ctypes.c_uint64()
        lib.run(lib.cache_open, self._connection.handle, ctypes.byref(config), ctypes.byref(cache))
        stored = [
            LayerShape(layer.kv_heads, layer.head_dim, layer.v_head_dim, dtype)
            for layer in config.layers[:layers]
        ]
        return Cache(self._connection, cache.value, name, page_size, stored)

    def status(self) -> dict[str, Any]:
        """What `attnd status --json` prints."""
        document = ctypes.c_char_p()
        try:
            lib.run(lib.status_json, self._connection.handle, ctypes.byref(document))
            return dict(json.loads(document.value or b""))
        finally:
            lib.libc_free(document)

    def trim(self) -> None:
        """Releases the memory kept for later outputs, as torch.cuda.empty_cache does."""
        lib.run(lib.trim, self._connection.handle)

    def close(self) -> None:
        """Detaches the client's named sequences and frees its others. Its outputs stay valid."""
        lib.disconnect(self._connection.handle)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<attnd.Client {self.address}{'' if self._connection.alive else ', closed'}>"


def _per_layer(name: str, value: object, layers: int) -> list[Any]:
    if isinstance(value, Mapping | set | frozenset):
        raise InvalidArgument(f"{name} is {value!r}; it must be one value, or a list of them")
    values = list(value) if isinstance(value, Iterable) else [value] * layers
    if len(values) != layers:
        raise InvalidArgument(f"{name} has {len(values)} entries, but there are {layers} layers")
    return values


def _mapping(mapped: bool | None) -> int:
    if mapped is None:
        return lib.MAPPED_IF_PRIVATE
    return lib.MAPPED if flag("mapped", mapped) else lib.UNMAPPED


def _format(kv_dtype: torch.dtype | None, dtype: torch.dtype) -> int:
    if kv_dtype is None or kv_dtype is dtype:
        return lib.KV_AS_GIVEN
    if not isinstance(kv_dtype, torch.dtype) or kv_dtype not in _FORMATS:
        raise InvalidArgument(
            f"kv_dtype is {kv_dtype!r}; it must be torch.float8_e4m3fn, torch.int8 or None"
        )
    return _FORMATS[kv_dtype]
