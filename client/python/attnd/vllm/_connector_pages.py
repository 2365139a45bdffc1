"""Copies between vLLM's pages, on the CPU or a GPU, and rows of bytes on the host."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import attnd

from ._connector_store import padded_row_bytes

NULL_BLOCK = 0  # stands in a block table for what a sliding window has left behind

Tables = tuple[list[int], ...]  # a request's block ids, for each KV cache group


class _Layer(NamedTuple):
    pages: Tensor  # int32 [kernel blocks, kernel block size, kv_heads, words]
    group: int
    columns: slice  # its part of a row, in words


class Pages:
    """One rank's KV cache. A range of tokens begins and ends on a block's edge in every group."""

    def __init__(self, groups: Sequence[Sequence[Tensor]], block_sizes: Sequence[int]) -> None:
        """groups[g] has a [blocks, kv_heads, block_size, 2 x head] tensor for each layer."""
        self.block_sizes = block_sizes
        self._layers: list[_Layer] = []
        self._words = 0
        for group, tensors in enumerate(groups):
            for tensor in tensors:
                pages = _as_words(tensor, block_sizes[group]).transpose(1, 2)
                start, self._words = self._words, self._words + pages.shape[2] * pages.shape[3]
                self._layers.append(_Layer(pages, group, slice(start, self._words)))
        if not self._layers:
            raise attnd.Unsupported("AttndConnector needs an attention layer on every rank")
        self.row_bytes = padded_row_bytes(self._words * torch.int32.itemsize)
        # A back end may order a page's bytes as it likes, so only equal layouts can share.
        self.layout = [
            (*each.pages.shape[1:], each.pages.stride(1) < each.pages.stride(2))
            for each in self._layers
        ]
        self._device = self._layers[0].pages.device
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None

    def fence(self) -> Callable[[], None]:
        """Returns a function that waits for the work that the current stream has now."""
        if self._stream is None:
            return lambda: None
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self._device))
        return event.synchronize

    def blocks(self, tables: Tables, start: int, stop: int) -> Tables:
        sizes = zip(tables, self.block_sizes, strict=True)
        return tuple(table[start // size : stop // size] for table, size in sizes)

    def read(self, blocks: Tables, rows: Tensor) -> None:
        with self._own_stream():
            words = rows.view(torch.int32)
            staged = words if self._stream is None else torch.empty_like(words, device=self._device)
            staged[:, self._words :] = 0
            for pages, indices, part in self._parts(blocks, staged):
                part.copy_(pages[indices])
            words.copy_(staged)

    def write(self, blocks: Tables, rows: Tensor) -> None:
        with self._own_stream():
            staged = rows.view(torch.int32).to(self._device)
            for pages, indices, part in self._parts(blocks, staged):
                pages[indices] = part

    def _parts(self, blocks: Tables, words: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each layer's pages, its kernel blocks but for null ones, and their place in the rows."""
        indices: dict[tuple[int, int], Tensor] = {}
        for pages, group, columns in self._layers:
            split = self.block_sizes[group] // pages.shape[1]  # kernel blocks in a block
            if (key := (group, split)) not in indices:
                real = [block for block in blocks[group] if block != NULL_BLOCK]  # nulls lead
                ids = [block * split + i for block in real for i in range(split)]
                indices[key] = torch.tensor(ids, dtype=torch.int64, device=self._device)
            if count := len(indices[key]):
                part = words[-count * pages.shape[1] :, columns]
                yield pages, indices[key], part.view(count, *pages.shape[1:])

    @contextlib.contextmanager
    def _own_stream(self) -> Iterator[None]:
        """The copies overlap the model's kernels, and are complete at the block's end."""
        with torch.inference_mode():
            if self._stream is None:
                yield
                return
            torch.cuda.set_device(self._device)  # or a new thread would open a context on GPU 0
            try:
                with torch.cuda.stream(self._stream):
                    yield
            finally:
                self._stream.synchronize()


def _as_words(tensor: Tensor, block_size: int) -> Tensor:
    if tensor.device.type not in ("cpu", "cuda"):
        raise attnd.Unsupported(f"AttndConnector cannot copy a KV cache on {tensor.device.type}")
    if tensor.ndim == 4 and block_size % tensor.shape[2] == 0:
        with contextlib.suppress(RuntimeError):
            return tensor.view(torch.uint8).view(torch.int32)
    raise attnd.Unsupported(
        f"AttndConnector needs pages of [blocks, kv_heads, {block_size}, 2 x head] in whole 32-bit "
        f"words; these are {list(tensor.shape)} of {tensor.dtype}, with strides {tensor.stride()}"
    )
