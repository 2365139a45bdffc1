"""The connector's option `"kernels": "daemon"`: vLLM's pages lie in memory that the daemon shares,
and the daemon runs the attention on them. Nothing here imports vLLM."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import attnd
from attnd._transport import choose_transport

from . import CONNECTOR
from ._attention import Batch, Layer
from ._connector_store import configured_store, log

_TIMEOUT = 60.0  # seconds for one layer


class DaemonKernels(TorchFunctionMode):
    """As a context, it puts the zeroed bytes that vLLM allocates in shared memory."""

    def __init__(self, address: str) -> None:
        super().__init__()
        self._address = address
        self._has_failed = False

    @functools.cached_property
    def _client(self) -> attnd.Client:
        return attnd.connect(self._address, timeout=_TIMEOUT, reconnect_timeout=0)

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.zeros and kwargs.get("dtype") is torch.int8:
            return attnd.empty(*args, **kwargs, client=self._client).zero_()
        return function(*args, **kwargs)

    def attend(self, layer: Layer, q: Tensor, cache: Tensor, batch: Batch, out: Tensor) -> bool:
        """False once the daemon has failed: its successor would not share the pages."""
        if self._has_failed:
            return False
        try:
            transport = choose_transport(self._client._connection, q.get_device())
            if not transport.uses_in_place(cache):
                raise attnd.Unsupported(
                    '"kernels": "daemon" needs a daemon on a Unix socket and on vLLM\'s device, '
                    "and on a GPU --no-enable-extensible-kv-cache"
                )
            layer.attend(transport, q, cache, batch, out)
        except (attnd.Unavailable, attnd.DeadlineExceeded, attnd.ResourceExhausted) as error:
            log.warning("attnd's kernels run in vLLM's process from now on: %s", error)
            self._has_failed = True
        return not self._has_failed


_for_address = functools.cache(DaemonKernels)


def daemon_kernels(vllm_config: Any) -> DaemonKernels | None:
    """None if the kernels run in vLLM's process."""
    transfer = vllm_config.kv_transfer_config
    if transfer is None or transfer.kv_connector != CONNECTOR:
        return None
    options = transfer.kv_connector_extra_config
    if (where := options.get("kernels", "worker")) not in ("worker", "daemon"):
        raise attnd.InvalidArgument(f'kernels is {where!r}; it must be "worker" or "daemon"')
    return None if where == "worker" else _for_address(configured_store(options).address)
