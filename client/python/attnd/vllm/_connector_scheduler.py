"""The scheduler's half of the connector: looks prefixes up, and decides what to load and save.

vLLM's own prefix cache outlives a change of weights, so a block may hold keys that today's weights
did not compute. Each block therefore has an origin, and a request is saved only while all its
blocks come from the model that it runs on.
"""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, Protocol

from ._connector_identity import PrefixIds, digest
from ._connector_pages import NULL_BLOCK, Tables
from ._connector_store import PAGE, Shard, Store
from ._connector_worker import Adapter, Rank, StepPlan, Transfer

_LOOKUP_WAIT = 0.01  # seconds a step, for all lookups. A request whose lookup is later waits a step
_LOOKUP_LIFE = 1.0  # seconds after which a queued request is looked up again
_SAVE_EVERY = 256  # generated tokens


class Workers(Protocol):
    """Calls that wait for all ranks. A rank's hash is None if it cannot read the contents."""

    ranks: Sequence[Rank]

    def hash_weights(self) -> Sequence[str | None]: ...
    def hash_adapter(self, request: Any) -> Sequence[str | None]: ...
    def save(self, transfers: list[Transfer]) -> None: ...
    def cancel_saves(self) -> None: ...


@dataclass(frozen=True)
class Settings:
    block_sizes: Sequence[int]  # of each KV cache group
    window: int | None = None  # the narrowest, of the groups that free the blocks behind it
    lookahead: int = 0  # later tokens that a draft model's keys depend on
    loads: bool = True
    saves: bool = True
    # Whether the program steps the engine itself. It can then write to the weights between two
    # requests, and no step follows the last request.
    is_in_process: bool = False


@dataclass(frozen=True, eq=False)
class _Model:
    """The weights and an adapter, for as long as neither changes. Compared by identity."""

    weights: str
    adapter: Adapter | None = None


@dataclass
class _State:
    """A request, from its lookup until it finishes or is looked up again."""

    request: Any  # vLLM's Request
    model: _Model | None  # None if it shares nothing
    ids: PrefixIds
    local: int = 0  # tokens in vLLM's own prefix cache
    lookup: Future[int] | None = None
    looked_up_at: float = 0
    found: int | None = None
    is_admitted: bool = False
    is_loading: bool = False
    saved: int = 0  # tokens that it did not compute, or that a save has covered
    has_saved: bool = False


class Prefixes:
    def __init__(
        self, store: Store, workers: Workers, tables: Callable[[str], Tables], settings: Settings
    ) -> None:
        self._store = store
        self._workers = workers
        self._tables = tables
        self._settings = settings
        self._unit = math.lcm(PAGE, *settings.block_sizes)
        self._save_every = min(_SAVE_EVERY, (settings.window or math.inf) / 2)
        self._thread = ThreadPoolExecutor(1, "attnd-lookup")
        self._wait_left = _LOOKUP_WAIT
        self._states: dict[str, _State] = {}
        self._plan = StepPlan()
        self._allocated: list[tuple[_State, int, bool]] = []  # from which token, and if admitted
        self._origins: dict[int, _Model | None] = {}  # by block
        self._models: dict[int, _Model | None] = {}  # by the adapter's id, or 0 for none
        self._checked: set[int] = set()  # the keys of those that are known to be current
        self._model(None)

    # ---- What computes the keys ----

    def weights_may_have_changed(self) -> None:
        self._checked.clear()

    def adapters_may_have_changed(self) -> None:
        self._checked &= {0}

    def reset(self) -> None:
        """Makes the daemon forget the model's prefixes, whichever instance saved them."""
        self._plan.saves_before.clear()
        self._states = {key: state for key, state in self._states.items() if state.is_admitted}
        self._workers.cancel_saves()
        if model := self._models[0]:
            forgetting = self._thread.submit(self._store.forget, self._shards(model))
            wait([forgetting], self._store.timeout)
        self.weights_may_have_changed()

    def _model(self, lora: Any) -> _Model | None:
        if 0 not in self._checked:
            digests = self._workers.hash_weights()
            old, weights = self._models.get(0), None if None in digests else digest(*digests)
            if old is None or old.weights != weights:
                self._models = {0: _Model(weights) if weights else None}
            self._checked.add(0)
        base = self._models[0]
        if lora is None or base is None:
            return base
        key = lora.lora_int_id
        if lora.load_inplace:  # vLLM reads its files again at every step
            self._checked.discard(key)
            return None
        if key not in self._checked:
            answers = self._workers.hash_adapter(lora)
            old, adapter = self._models.get(key), Adapter(lora, tuple(filter(None, answers)))
            if None in answers:
                self._models[key] = None
            elif old is None or old.adapter != adapter:
                self._models[key] = _Model(base.weights, adapter)
            self._checked.add(key)
        return self._models[key]

    def _shards(self, model: _Model) -> list[Shard]:
        return [rank.shard(model.weights) for rank in self._workers.ranks]

    # ---- A request's life ----

    def arrive(self) -> None:
        if self._settings.is_in_process and not self._states:
            self.weights_may_have_changed()

    def match(self, request: Any, local: int) -> int | None:
        """The tokens after the first `local` that can be loaded, or None to be asked again."""
        model, state = self._model(request.lora_request), self._states.get(request.request_id)
        if state is None or state.is_admitted or state.model is not model:
            adapter = model and model.adapter and model.adapter.digests
            state = _State(request, model, PrefixIds(request, adapter, self._settings.lookahead))
            self._states[request.request_id] = state
        state.local = local
        if model is None or not self._settings.loads or request.skip_reading_external_kv:
            return 0
        stop = self._whole(state, request.num_tokens - 1)  # the last is computed, for its logits
        if stop <= local or local % self._unit or self._store.is_stalled:
            return 0

        now = time.monotonic()
        is_due = state.found is None or now - state.looked_up_at > _LOOKUP_LIFE
        if is_due and state.lookup is None:
            arguments = self._shards(model), state.ids.first(stop)
            state.lookup = self._thread.submit(self._store.length, *arguments)
        if state.lookup is not None:
            wait([state.lookup], self._wait_left)
            self._wait_left = max(self._wait_left - (time.monotonic() - now), 0)
            if state.lookup.done():
                state.found, state.lookup, state.looked_up_at = state.lookup.result(), None, now
        return None if state.found is None else max(self._whole_blocks(state.found) - local, 0)

    def allocate(self, request: Any, loaded: int) -> None:
        """The request has blocks now. If it has some to load, it gets more once they are loaded."""
        state = self._states[request.request_id]
        is_new = not state.is_admitted
        self._allocated.append((state, state.local if is_new else state.saved, is_new))
        state.is_admitted, state.is_loading = True, loaded > 0
        if is_new:
            state.saved = self._whole_blocks(state.local + loaded)
        if loaded:
            self._plan.loads.append(self._transfer(state, state.local, state.saved))

    def plan(
        self,
        scheduled: Mapping[str, int],
        grown: Iterable[tuple[str, Tables | None]],
        zeroed: Iterable[int],
    ) -> StepPlan:
        """For a step with these counts of tokens, and these new blocks of running requests."""
        plan, self._plan, self._wait_left = self._plan, StepPlan(), _LOOKUP_WAIT
        plan.is_empty = not scheduled
        plan.new_blocks.update(zeroed)
        for key in scheduled:
            state = self._states[key]
            if state.model is not self._model(state.request.lora_request):
                state.model = None

        # In vLLM's order, since a request can hit blocks that an earlier one fills in this step.
        for key, tables in grown:
            self._assign(plan, self._states[key], tables or ())
        for state, start, is_new in self._allocated:
            tables = self._tables(state.request.request_id)
            edges = [start // size for size in self._settings.block_sizes]
            parts = list(zip(tables, edges, strict=True))
            hits = {block for table, edge in parts if is_new for block in table[:edge]}
            if any(self._origins.get(block) is not state.model for block in hits - {NULL_BLOCK}):
                state.model = None
            self._assign(plan, state, [table[edge:] for table, edge in parts])
        self._allocated.clear()

        for key, count in scheduled.items():
            state = self._states[key]
            request = state.request
            if state.model and (adapter := state.model.adapter):
                plan.adapters[adapter.request.lora_int_id] = adapter
            # Drafts and placeholders count as computed, but they are not among `num_tokens`.
            computed = min(request.num_computed_tokens + count, request.num_tokens)
            is_prefill = request.num_computed_tokens < request.num_prompt_tokens
            if is_prefill or computed - state.saved >= self._save_every:
                plan.saves_after += self._save(state, computed)
        return plan

    def finish(self, request: Any) -> None:
        """Before vLLM frees its blocks, which keep their contents until the next step."""
        state = self._states.pop(request.request_id, None)
        if state and state.is_admitted and not state.is_loading:
            computed = request.num_computed_tokens - request.num_in_flight_tokens
            self._plan.saves_before += self._save(state, min(computed, request.num_tokens - 1))
        if self._settings.is_in_process and not self._states and self._plan.saves_before:
            self._workers.save(self._plan.saves_before)
            self._plan.saves_before = []

    def close(self) -> None:
        self._store.close()
        self._thread.shutdown(cancel_futures=True)

    def _assign(self, plan: StepPlan, state: _State, tables: Iterable[list[int]]) -> None:
        for table in tables:
            plan.new_blocks.update(table)
            self._origins.update(dict.fromkeys(table, state.model))

    def _save(self, state: _State, computed: int) -> list[Transfer]:
        if state.model is None or not self._settings.saves:
            return []
        stop = self._whole(state, computed)
        # The first save goes even with no new block: the daemon may lack what vLLM had cached.
        if stop <= (state.saved if state.has_saved else 0):
            return []
        transfer = self._transfer(state, min(state.saved, stop), stop)
        state.saved, state.has_saved = max(state.saved, stop), True
        return [transfer]

    def _transfer(self, state: _State, start: int, stop: int) -> Transfer:
        key, model = state.request.request_id, state.model
        assert model is not None
        ids = state.ids.first(stop)
        return Transfer(key, model.weights, model.adapter, ids, start, self._tables(key))

    def _whole(self, state: _State, tokens: int) -> int:
        """How many of the first `tokens` can be shared."""
        return self._whole_blocks(state.ids.limit(tokens))

    def _whole_blocks(self, tokens: int) -> int:
        return tokens // self._unit * self._unit
