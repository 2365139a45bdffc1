"""Attention on vLLM's own pages, in place. Nothing here imports vLLM."""

import ctypes
import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from attnd import _binding
from attnd import _library as lib
from attnd._call import Call, Options
from attnd._cuda import HOST, refuse_capture, to_host
from attnd._errors import InvalidArgument, ResourceExhausted, Unsupported
from attnd._local_gpu import LocalGpuTransport
from attnd._report import warn_or_raise
from attnd._transport import Transport, as_int64

_FP8 = torch.float8_e4m3fn  # which vLLM's fp8 cache holds as uint8
_FP8_MAX = torch.finfo(_FP8).max


@functools.cache
def in_this_process(gpu: int) -> Transport:
    """Whatever daemon is named: that is for the connector."""
    return Transport(None, gpu) if gpu == HOST else LocalGpuTransport(gpu)


def split_cache(cache: Tensor) -> tuple[Tensor, ...]:
    """[blocks, kv_heads, block_size, 2 x dim] -> two of [blocks, block_size, kv_heads, dim]"""
    return cache.transpose(1, 2).chunk(2, dim=3)


def quantise(x: Tensor, scale: float) -> Tensor:
    """The bytes of an fp8 cache. It saturates, as vLLM's kernel does."""
    return (x.float() / scale).clamp(-_FP8_MAX, _FP8_MAX).to(_FP8).view(torch.uint8)


def store_on_cpu(
    cache: Tensor, k: Tensor, v: Tensor, slots: Tensor, scales: tuple[float, float] = (1.0, 1.0)
) -> None:
    """Writes token i's key and value to `slots[i]`. Padding has a slot of -1, or none."""
    if cache.dtype is torch.uint8:
        k, v = map(quantise, (k, v), scales)
    rows = (slots >= 0).nonzero()[:, 0]
    slots, size = slots[rows], cache.shape[2]
    cache[slots // size, :, slots % size] = torch.cat((k, v), dim=2)[rows]


@dataclasses.dataclass(eq=False)  # vLLM derives dataclasses from a back end's metadata
class Batch:
    """The requests of one step, for the layers that share a block table.

    The tensors are vLLM's int32 buffers, which it refills before it replays a CUDA graph.
    """

    offsets: Tensor  # [requests + 1], into the queries
    lengths: Tensor  # [requests], of the keys, new ones too
    table: Tensor  # [requests, the most blocks that a request may ever have]
    width: int  # the most blocks that a request has in this step
    causal: bool

    @functools.cached_property
    def on_host(self) -> tuple[Tensor, lib.Pages]:
        self._check()
        table, ends = as_int64(self.table[:, : self.width]), as_int64(self.lengths)
        self._arrays = table, torch.zeros_like(ends), ends  # the pages point into these
        pages = lib.Pages(*(each.data_ptr() for each in self._arrays), *table.shape)
        return to_host(self.offsets), pages

    @functools.cached_property
    def narrow_table(self) -> Tensor:
        """The GPU sizes its grid and its workspace for requests that fill the table."""
        self._check()
        return self.table[:, : self.width].contiguous()

    def whole_table(self) -> Tensor:
        """For a graph, whose replays may have longer requests."""
        self._check()
        return self.table.contiguous()

    def _check(self) -> None:
        """libattnd gets only their addresses."""
        arrays = self.offsets, self.lengths, self.table
        if not (
            {(each.dtype, each.device) for each in arrays} == {(torch.int32, self.offsets.device)}
            and self.lengths.is_contiguous()
            and len(self.offsets) - 1 == len(self.lengths) == len(self.table)
        ):
            found = ", ".join(f"{each.dtype} {list(each.shape)}" for each in arrays)
            raise InvalidArgument(
                f"query_start_loc, seq_lens and the block table are {found}; they must be int32 on "
                "one device, and describe the same requests"
            )


class Layer:
    """One layer's options. `sinks` may be a parameter that has yet to be loaded."""

    def __init__(
        self,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
        slopes: Sequence[float] | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        reach = -1 if window is None else window - 1
        self._options = {
            causal: Options.of(scale, causal, (reach, reach), softcap or 0.0)
            for causal in (False, True)
        }
        self._slopes = None if slopes is None else torch.tensor([slopes], dtype=torch.float32)
        self._sinks = sinks
        self.scales = 1.0, 1.0  # of the keys and the values in an fp8 cache

    def attend(
        self, transport: Transport, q: Tensor, cache: Tensor, batch: Batch, out: Tensor
    ) -> None:
        """q and out are [tokens, heads, dim]. Rows past the last offset are padding, and get 0."""
        cache, scales = (
            (cache.view(_FP8), self.scales) if cache.dtype is torch.uint8 else (cache, ())
        )
        call, outputs = self._call(q, *split_cache(cache), causal=batch.causal), (out, None, None)
        if isinstance(transport, LocalGpuTransport):
            try:
                return _report(_plan_on_gpu(transport, call, batch, outputs, scales))
            # vLLM leaves little memory free, and the host's plan needs far less workspace.
            except (Unsupported, ResourceExhausted) as error:
                refuse_capture("this batch", str(error))
        offsets, pages = batch.on_host
        layout = offsets, ctypes.addressof(pages), *scales
        return _report(transport.run(_binding.forward_paged, call, (), outputs, layout))

    def encode(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, out: Tensor) -> None:
        """An encoder's attention, which has no cache."""
        call, transport = self._call(q, k, v, causal=False), in_this_process(q.get_device())
        _report(transport.run(_binding.forward, call, (), (out, None, None), (batch.offsets,) * 2))

    def _call(self, q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Call:
        return Call(q, k, v, None, None, self._slopes, self._sinks, options=self._options[causal])


def _plan_on_gpu(
    transport: Transport,
    call: Call,
    batch: Batch,
    outputs: tuple[Tensor, None, None],
    scales: Sequence[float],
) -> bytes | None:
    is_captured = torch.cuda.is_current_stream_capturing()
    table = batch.whole_table() if is_captured else batch.narrow_table
    pages = lib.DevicePages(
        table.data_ptr(), None, batch.lengths.data_ptr(), table.shape[1], (1 << 63) - 1
    )
    layout = batch.offsets, ctypes.addressof(pages), *scales
    return transport.run(_binding.forward_device_pages, call, (None, None), outputs, layout)


def _report(report: bytes | None) -> None:
    if report:
        warn_or_raise(report)
