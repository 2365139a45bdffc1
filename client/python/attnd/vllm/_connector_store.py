"""The connector's prefixes in the daemon. A daemon that fails gives a miss, and no exception."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

import attnd
from attnd._arguments import positive, text

PAGE = 16  # tokens

# All that a rank has of a token is one row of bytes. The daemon sees it as one layer's fp16 keys
# and values, so that a single request moves all layers, whatever their shapes and types.
_HEAD_DIM = 128
_HEAD_BYTES = 2 * _HEAD_DIM * torch.float16.itemsize

_TIMEOUT = 5.0  # seconds for one request, by default
_SLOW = 0.1  # seconds. After a failure that took longer, only a background thread tries again
_QUIET = 600.0  # seconds between two warnings of one kind

log = logging.getLogger("vllm.attnd")  # so that it has vLLM's handlers

Result = TypeVar("Result")


class Shard(NamedTuple):
    """Names one rank's part of a model's keys and values."""

    salt: str
    row_bytes: int


def padded_row_bytes(size: int) -> int:
    return math.ceil(size / _HEAD_BYTES) * _HEAD_BYTES


class _Session:
    """One connection, and the caches that it has opened."""

    def __init__(self, address: str, timeout: float) -> None:
        self._client = attnd.connect(address, timeout=timeout, reconnect_timeout=0)
        self._caches: dict[int, attnd.Cache] = {}

    def cache(self, shard: Shard) -> attnd.Cache:
        if shard.row_bytes not in self._caches:
            self._caches[shard.row_bytes] = self._client.cache(
                f"vllm-{shard.row_bytes}",
                fingerprint="salted",  # clients share prefixes only under a fingerprint
                layers=1,
                kv_heads=shard.row_bytes // _HEAD_BYTES,
                head_dim=_HEAD_DIM,
                dtype=torch.float16,
                page_size=PAGE,
                device="cpu",
                mapped=False,
            )
        return self._caches[shard.row_bytes]

    def sequence(self, shard: Shard, ids: Sequence[int]) -> attnd.Sequence:
        # A match leaves out the last token, so add one that is never stored.
        return self.cache(shard).sequence([*ids, 0], salt=shard.salt)

    def new_rows(self, shard: Shard, tokens: int) -> Tensor:
        shape = tokens, shard.row_bytes // torch.float16.itemsize
        return attnd.empty(shape, dtype=torch.float16, client=self._client).view(torch.uint8)


def _halves(rows: Tensor) -> tuple[Tensor, Tensor]:
    k, v = rows.view(torch.float16).view(len(rows), 2, -1, _HEAD_DIM).unbind(1)
    return k, v


class Store:
    """Any thread may use it. `ids` are whole pages, and rows are uint8 [tokens, row_bytes].

    A copy that is sent to another process has a connection of its own.
    """

    def __init__(self, address: str, timeout: float) -> None:
        self.address = address
        self.timeout = timeout
        self.is_stalled = False  # the daemon does not answer, so every call fails at once
        self._session: _Session | None = None
        self._is_closed = False
        self._is_missed = False  # the log says that the daemon has failed
        self._warned_at: dict[str, float] = {}
        self._to_forget: set[Shard] = set()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["Store"], tuple[str, float]]:
        return Store, (self.address, self.timeout)

    def open(self) -> None:
        """Raises for an address or credentials that are malformed, but not for an absent daemon."""
        began = time.monotonic()
        try:
            self._connected()
        except attnd.InvalidArgument:
            raise
        except attnd.Error as error:
            self._fail(error, began)

    def close(self) -> None:
        self._is_closed, self._session = True, None

    def length(self, shards: Iterable[Shard], ids: Sequence[int]) -> int:
        """How many of these tokens every shard has."""

        def look_up(session: _Session) -> int:
            self._forget(session)
            found = len(ids)
            for shard in shards:
                if found:
                    with session.sequence(shard, ids[:found]) as sequence:
                        found = sequence.length
            return found

        return self._attempt(look_up) or 0

    def forget(self, shards: Iterable[Shard]) -> None:
        """If the daemon is away, `length` does it first. One thread must make both calls."""
        self._to_forget.update(shards)
        self._attempt(self._forget)

    def save(
        self,
        shard: Shard,
        ids: Sequence[int],
        piece: int,
        source: Callable[[int, Tensor], Tensor | None],
    ) -> None:
        """Stores the tokens that the daemon lacks, until `source` returns None.

        `source(start, buffer)` returns rows from token `start` on. The buffer has `piece` rows.
        """

        def append(session: _Session) -> None:
            with session.sequence(shard, ids) as sequence:
                buffer = session.new_rows(shard, min(piece, len(ids)))
                while sequence.length < len(ids):
                    if (rows := source(sequence.length, buffer)) is None:
                        return
                    with session.cache(shard).step([sequence], [len(rows)]) as step:
                        step.append(0, *_halves(rows))

        self._attempt(append)

    def load(
        self,
        shard: Shard,
        ids: Sequence[int],
        start: int,
        piece: int,
        sink: Callable[[int, Tensor], None],
    ) -> bool:
        """Calls `sink(position, rows)` for the tokens from `start` on. False unless it had all."""

        def read(session: _Session) -> bool:
            with session.sequence(shard, ids) as sequence:
                if sequence.length < len(ids):
                    return False
                buffer = session.new_rows(shard, min(piece, len(ids) - start))
                for position in range(start, len(ids), piece):
                    rows = buffer[: len(ids) - position]
                    sequence.read(0, position, position + len(rows), out=_halves(rows))
                    sink(position, rows)
            return True

        return bool(self._attempt(read))

    def warn(self, kind: str, message: str, *arguments: object) -> bool:
        """Logs unless it has lately logged the same kind, and returns whether it did."""
        with self._lock:
            now = time.monotonic()
            if now - self._warned_at.get(kind, -math.inf) < _QUIET:
                return False
            self._warned_at[kind] = now
        log.warning(message, *arguments)
        return True

    def _forget(self, session: _Session) -> None:
        for shard in list(self._to_forget):
            session.cache(shard).forget(shard.salt)
            self._to_forget.remove(shard)

    def _connected(self) -> _Session:
        self._session = session = self._session or _Session(self.address, self.timeout)
        return session

    def _attempt(self, work: Callable[[_Session], Result]) -> Result | None:
        may_retry = self._session is not None  # its daemon may have restarted since
        while not self.is_stalled and not self._is_closed:
            began = time.monotonic()
            try:
                result = work(self._connected())
            except (attnd.OutOfPages, attnd.ResourceExhausted) as error:
                self.warn("full", "attnd is full, so vLLM recomputes some prefixes: %s", error)
                break
            except attnd.Error as error:
                self._session = None
                if may_retry and not isinstance(error, attnd.DeadlineExceeded):
                    may_retry = False
                    continue
                self._fail(error, began)
                break
            if self._is_missed:
                self._is_missed = False
                log.info("attnd at %r is back", self.address)
            return result
        return None

    def _fail(self, error: attnd.Error, began: float) -> None:
        message = "attnd at %r has failed, so vLLM recomputes prefixes until it is back: %s"
        if not self._is_missed and self.warn("away", message, self.address, error):
            self._is_missed = True
        with self._lock:
            if time.monotonic() - began > min(_SLOW, self.timeout / 2) and not self.is_stalled:
                self.is_stalled = True
                threading.Thread(target=self._probe, name="attnd-probe", daemon=True).start()

    def _probe(self) -> None:
        """Ends the stall once a connection succeeds, or is refused at once."""
        while not self._is_closed:
            began = time.monotonic()
            try:
                self._connected()
                break
            except attnd.Error:
                if time.monotonic() - began <= min(_SLOW, self.timeout / 2):
                    break
        self.is_stalled = False


def configured_store(options: Mapping[str, Any]) -> Store:
    """For vLLM's `kv_connector_extra_config`. It does not connect yet."""
    if unknown := options.keys() - {"address", "timeout", "kernels"}:
        raise attnd.InvalidArgument(
            f"AttndConnector has no option {min(unknown)!r}; it has address, timeout and kernels"
        )
    if not (address := options.get("address") or os.environ.get("ATTND_ADDRESS")):
        raise attnd.InvalidArgument(
            "AttndConnector needs a daemon; set $ATTND_ADDRESS, or an address in "
            "kv_connector_extra_config"
        )
    text("address", address)
    return Store(address, positive("timeout", options.get("timeout")) or _TIMEOUT)
