"""A worker's half of the connector: loads and saves, each on a thread of its own.

A save holds no block of vLLM's, so neither a step nor a block's reuse waits for the daemon. It
reads the blocks in place. Before a step reuses one that a save still needs, `protect` copies it.
"""

import bisect
import itertools
import math
import threading
from array import array
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._connector_identity import digest
from ._connector_pages import NULL_BLOCK, Pages, Tables
from ._connector_store import PAGE, Shard, Store

_PIECE_BYTES = 32 << 20  # of one request to the daemon, unless a block is larger
_MAX_PROTECTED_BYTES = 1 << 30  # past which a save is cut short
_IDLE_WAIT = 0.01  # seconds that a step without tokens waits for a load


class Adapter(NamedTuple):
    request: Any  # vLLM's LoRARequest
    digests: tuple[str, ...]  # of its contents, on each rank


class Transfer(NamedTuple):
    """A load or a save of the tokens from `start` on. A save adds earlier ones if it must."""

    request_id: str
    weights: str  # the digest of all ranks' weights and settings
    adapter: Adapter | None
    ids: "array[int]"
    start: int
    tables: Tables


@dataclass
class StepPlan:
    """What the scheduler tells the workers with each step."""

    is_empty: bool = True  # it computes no token
    new_blocks: set[int] = field(default_factory=set)  # whose old contents it may overwrite
    adapters: dict[int, Adapter] = field(default_factory=dict)  # that it is believed to run
    loads: list[Transfer] = field(default_factory=list)
    saves_before: list[Transfer] = field(default_factory=list)  # of requests that have finished
    saves_after: list[Transfer] = field(default_factory=list)


class Rank(NamedTuple):
    name: str
    row_bytes: int

    def shard(self, weights: str) -> Shard:
        return Shard(digest(weights, self.name), self.row_bytes)


class _Save:
    """A save in pieces. A piece is in vLLM's blocks, or copied to the host, or lost."""

    def __init__(self, transfer: Transfer, pages: Pages, piece: int) -> None:
        self._pages = pages
        self._transfer = transfer
        self._await_keys = pages.fence()
        start, stop = transfer.start, len(transfer.ids)
        self._edges = [*range(0, start, piece), *range(start, stop, piece), stop]
        self._blocks = [pages.blocks(transfer.tables, *e) for e in itertools.pairwise(self._edges)]
        sets = [set(itertools.chain(*each)) for each in self._blocks]
        self._in_place = {i: each for i, each in enumerate(sets) if NULL_BLOCK not in each}
        self._copies: dict[int, Tensor] = {}
        self._next = start  # the first token that is worth a copy
        self._lock = threading.Lock()  # held for a copy, and never for a request to the daemon

    @property
    def copied_bytes(self) -> int:
        return sum(each.nbytes for each in list(self._copies.values()))

    def protect(self, blocks: set[int] | None, room: int) -> int:
        """Stops using these blocks, or with None all. Returns the room left for copies."""
        reused = [i for i, its in self._in_place.items() if blocks is None or its & blocks]
        for i in reused:
            with self._lock:
                start, stop = self._edges[i : i + 2]
                if stop > self._next and (stop - start) * self._pages.row_bytes <= room:
                    rows = torch.empty(stop - start, self._pages.row_bytes, dtype=torch.uint8)
                    self._await_keys()
                    self._pages.read(self._blocks[i], rows)
                    self._copies[i] = rows
                    room -= rows.nbytes
                del self._in_place[i]
        return room

    def cancel(self) -> None:
        self.protect(None, 0)
        with self._lock:
            self._copies.clear()

    def rows(self, position: int, buffer: Tensor) -> Tensor | None:
        i = bisect.bisect_right(self._edges, position) - 1
        start, stop = self._edges[i : i + 2]
        self._await_keys()
        with self._lock:
            self._next = max(self._next, stop)
            if i in self._in_place:
                rows = buffer[: stop - start]
                self._pages.read(self._blocks[i], rows)
            elif i in self._copies:
                rows = self._copies.pop(i)
            else:
                return None
        return rows[position - start :]


class Transfers:
    """Its methods are for the thread that runs the model."""

    def __init__(
        self, store: Store, pages: Pages, name: str, hash_adapter: Callable[[Any], str | None]
    ) -> None:
        self.rank = Rank(name, pages.row_bytes)
        self._store = store
        self._pages = pages
        self._hash_adapter = hash_adapter
        self._replaced: set[tuple[str, ...]] = set()  # adapters that vLLM has reloaded otherwise
        unit = math.lcm(PAGE, *pages.block_sizes)
        self._piece = unit * max(_PIECE_BYTES // (unit * pages.row_bytes), 1)
        self._loader = ThreadPoolExecutor(1, "attnd-load")
        self._saver = ThreadPoolExecutor(1, "attnd-save")
        self._loads: dict[str, Future[bool]] = {}
        self._saves: dict[Future[bool], _Save] = {}
        self._is_idle = False

    def before_step(self, plan: StepPlan) -> None:
        self._is_idle = plan.is_empty
        self._check(load.adapter for load in plan.loads if load.adapter)
        self.save(plan.saves_before)
        if plan.new_blocks:
            self.protect(plan.new_blocks)

    def after_step(self, plan: StepPlan) -> None:
        self._check(plan.adapters.values())
        self.save(plan.saves_after)

    def load(self, transfers: Iterable[Transfer]) -> None:
        for transfer in transfers:
            job = self._guarded, self._load, transfer, self._pages.fence()
            self._loads[transfer.request_id] = self._loader.submit(*job)

    def save(self, transfers: Iterable[Transfer]) -> None:
        self._saves = {future: save for future, save in self._saves.items() if not future.done()}
        for transfer in transfers:
            if self._is_trusted(transfer) and not self._store.is_stalled:
                save = _Save(transfer, self._pages, self._piece)
                arguments = self.rank.shard(transfer.weights), transfer.ids, self._piece, save.rows
                self._saves[self._saver.submit(self._guarded, self._store.save, *arguments)] = save

    def protect(self, blocks: set[int] | None) -> None:
        """After this no save reads these blocks, or with None any."""
        saves = [save for future, save in self._saves.items() if not future.done()]
        room = _MAX_PROTECTED_BYTES - sum(save.copied_bytes for save in saves)
        for save in saves:
            try:
                room = save.protect(blocks, room)
            except Exception as error:
                self._warn(error)
                save.cancel()

    def finished_loads(self) -> dict[str, bool]:
        """Whether each load succeeded that has ended since the last call."""
        if self._is_idle and self._loads:  # or the engine would spin, and starve the thread
            wait([next(iter(self._loads.values()))], _IDLE_WAIT)
        done = [request for request, future in self._loads.items() if future.done()]
        return {request: self._loads.pop(request).result() for request in done}

    def flush(self) -> None:
        """Waits for the saves, but no longer than for one request."""
        wait(self._saves, self._store.timeout)

    def cancel_saves(self) -> None:
        for save in self._saves.values():
            save.cancel()
        self.flush()

    def close(self) -> None:
        self.flush()
        self._store.close()
        for save in self._saves.values():
            save.cancel()
        self._loader.shutdown(cancel_futures=True)
        self._saver.shutdown(cancel_futures=True)

    def _check(self, adapters: Iterable[Adapter]) -> None:
        """vLLM reads an adapter's files again after evicting it, and tells no one."""
        for request, digests in adapters:
            if self._hash_adapter(request) not in digests:
                self._replaced.add(digests)

    def _is_trusted(self, transfer: Transfer) -> bool:
        return transfer.adapter is None or transfer.adapter.digests not in self._replaced

    def _load(self, transfer: Transfer, await_earlier_writes: Callable[[], None]) -> bool:
        def write(position: int, rows: Tensor) -> None:
            await_earlier_writes()
            blocks = self._pages.blocks(transfer.tables, position, position + len(rows))
            self._pages.write(blocks, rows)

        shard = self.rank.shard(transfer.weights)
        return self._is_trusted(transfer) and self._store.load(
            shard, transfer.ids, transfer.start, self._piece, write
        )

    def _guarded(self, work: Callable[..., bool | None], *arguments: object) -> bool:
        try:
            return bool(work(*arguments))
        except Exception as error:
            self._warn(error)
            return False

    def _warn(self, error: Exception) -> None:
        """Of a failure such as a GPU without room for a piece."""
        self._store.warn("copy", "attnd's connector could not copy a prefix: %r", error)
