"""Paged KV caches in the daemon."""

import ctypes
from collections import abc
from dataclasses import dataclass
from itertools import count, takewhile

import torch

from attnd import _library as lib
from attnd._arguments import Integers, flag, integers, text
from attnd._connection import Connection
from attnd._decode_plan import DecodePlan
from attnd._errors import InvalidArgument
from attnd._local_gpu import LocalGpuTransport, open_gpu
from attnd._read import LayerShape
from attnd._sequence import Sequence, SequenceInfo, read_info, sequence_ids, sequence_options
from attnd._step import Step


@dataclass(frozen=True)
class CacheStats:
    """A cache's use by all clients. Pages of all its layer groups are added up."""

    name: str
    page_size: int
    sequences: int
    tokens: int
    pages_used: int
    pages_evictable: int
    pages_free: int
    pages_limit: int
    bytes_used: int
    sequences_offloaded: int = 0  # of `sequences`; they hold no page
    prefix_tokens: int = 0  # that new sequences have found cached, in all
    pages_spilled: int = 0  # of prefixes, in host memory or on the disk


class Cache:
    """Made by `Client.cache`. It lasts in the daemon until dropped, and is shared by name."""

    def __init__(
        self,
        connection: Connection,
        cache: int,
        name: str,
        page_size: int,
        layers: list[LayerShape],
    ) -> None:
        self._connection = connection
        self._id = cache
        self._layers = layers
        self._v_head_dims = [layer.v_head_dim for layer in layers]
        self._gpus: dict[int, LocalGpuTransport | None] = {}
        self.name = name
        self.page_size = page_size

    @property
    def mapped(self) -> bool:
        """Whether workers map its pages, and run its steps themselves."""
        return bool(lib.cache_is_mapped(self._connection.handle, self._id))

    def sequence(
        self,
        tokens: Integers | None = None,
        *,
        salt: str = "",
        name: str | None = None,
        lease: float | None = None,
    ) -> Sequence:
        """A new sequence. Its `length` says how many of `tokens` were cached already.

        This is prefix caching: whole pages are shared between sequences of one `salt` whose ids
        agree, so give ids only where equal ids mean equal keys. At least the last token is left to
        compute. With a `name` it outlives this client, until none has held it for `lease` seconds,
        by default an hour.
        """
        options = sequence_options(name, lease)
        options.salt = text("salt", salt)
        if tokens is not None:
            ids = integers("tokens", tokens)
            options.tokens, options.token_count = ids.tobytes(), len(ids)
        return Sequence(
            self._connection, self._layers, name, lib.sequence_open, self._id, ctypes.byref(options)
        )

    def resume(self, name: str, *, takeover: bool = False) -> Sequence:
        """Attaches to a named sequence, or raises SequenceLost.

        If a client holds it this raises PermissionDenied, or with `takeover` that client loses it.
        """
        arguments = self._id, text("name", name), flag("takeover", takeover)
        return Sequence(self._connection, self._layers, name, lib.sequence_resume, *arguments)

    def sequences(self) -> list[SequenceInfo]:
        """The named sequences of all clients, in order of name."""
        block = ctypes.POINTER(ctypes.POINTER(lib.SequenceInfo))()
        try:
            lib.run(
                lib.cache_list_sequences, self._connection.handle, self._id, ctypes.byref(block)
            )
            entries = takewhile(bool, map(block.__getitem__, count()))
            return [read_info(entry.contents) for entry in entries]
        finally:
            lib.libc_free(block)

    def step(
        self,
        sequences: abc.Iterable[Sequence],
        counts: abc.Iterable[int],
        *,
        timeout: float | None = None,
        parents: abc.Iterable[Integers] | None = None,
        tokens: abc.Iterable[Integers] | None = None,
    ) -> Step:
        """Begins adding counts[i] tokens to sequences[i]. Raises OutOfPages unless all fit.

        The daemon aborts a step that is left idle for `timeout` seconds. With `parents` the new
        tokens are trees: parents[i][j] is an earlier new token of sequence i, or -1 for its last
        committed one, and of the new tokens each sees only itself and its ancestors. Otherwise
        tokens[i] may give the ids of sequence i's new tokens, which saves an `extend`.
        """
        return Step(
            self._connection,
            self._id,
            self._v_head_dims,
            self.mapped,
            self._local_gpu(),
            sequences,
            counts,
            timeout,
            parents,
            tokens,
        )

    def decode_plan(self, batch_size: int, max_length: int) -> DecodePlan:
        """For decode steps in a CUDA graph. The cache must be mapped on a GPU that is in use.

        A step may have up to `batch_size` sequences, of up to `max_length` tokens with its own.
        """
        return DecodePlan(
            self._connection, self._id, self._v_head_dims, self.step, batch_size, max_length
        )

    def reorder(self, sequences: abc.Iterable[Sequence], sources: Integers) -> None:
        """sequences[i] becomes a fork of what sequences[sources[i]] was: all of them, or none."""
        members, ids = sequence_ids(sequences)
        order = integers("sources", sources)
        if len(order) != len(members):
            raise InvalidArgument(
                f"there are {len(members)} sequences and {len(order)} sources; they must be equal"
            )
        lengths = [sequence._length for sequence in members]
        for sequence in members:
            sequence._length = None
        lib.run(lib.sequence_reorder, self._connection.handle, ids, order.tobytes(), len(order))
        for sequence, source in zip(members, order, strict=True):
            sequence._length = lengths[source]

    def forget(self, salt: str = "") -> None:
        """Frees the prefixes of this salt. Sequences keep their pages."""
        lib.run(lib.cache_forget, self._connection.handle, self._id, text("salt", salt))

    def save(self) -> None:
        """Writes a snapshot of every named sequence, and returns once they are on the disk."""
        lib.run(lib.cache_save, self._connection.handle, self._id)

    def stats(self) -> CacheStats:
        counts = lib.CacheStats()
        lib.run(lib.cache_get_stats, self._connection.handle, self._id, ctypes.byref(counts))
        numbers = {field[0]: getattr(counts, field[0]) for field in counts._fields_}
        return CacheStats(self.name, self.page_size, **numbers)

    def drop(self) -> None:
        """Removes the cache for every client, freeing its name. It must have no sequences."""
        lib.run(lib.cache_drop, self._connection.handle, self._id)

    def _local_gpu(self) -> LocalGpuTransport | None:
        """Opens the GPU on which the cache is mapped, but only if this process uses it already."""
        if not torch.cuda.is_initialized():
            return None
        gpu = lib.cache_device(self._connection.handle, self._id)
        if gpu >= 0 and gpu not in self._gpus:
            self._gpus[gpu] = open_gpu(gpu, self._connection)
        return self._gpus.get(gpu)

    def __repr__(self) -> str:
        return f"<attnd.Cache {self.name!r}>"
