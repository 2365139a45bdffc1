"""One call of a model as one step, and the placeholders that stand for its cached keys."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

import attnd
from attnd._arguments import needs_gradient
from attnd._call import DECODE, Options

from ._mask import FULL, MaskPattern, ScoreOptions, Unpadder, check_no_right_padding, with_mask
from ._placeholder import Placeholder
from ._store import Batch


class CachedStates(Placeholder):
    """A placeholder for a layer's keys or values, old and new, between `update` and attention."""

    refusal = (
        "the model computes with cached keys or values ({operator}), which live only in the "
        'daemon: either its attn_implementation is not "attnd", or it transforms them after '
        "cache.update() and cannot use attnd.hf.Cache"
    )
    forward_pass: ForwardPass
    layer: int


class Keys(CachedStates):
    pass


class Values(CachedStates):
    pass


# The attention function's mask, scale and other options.
LayerArguments = tuple[object, object, dict[str, Any]]


class ForwardPass:
    """One forward pass of a model as one step. Nothing shows in the batch before `commit`."""

    _step: attnd.Step | None = None  # opened by the first layer, whose mask has the padding
    _real: torch.Tensor  # what the batch's `real` becomes
    _new: Unpadder

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._store = batch.store
        self._past = batch.columns
        self._ended = False
        self.added: dict[int, int] = {}  # columns, for each layer that has been updated
        # Keys and values wait for their queries, so that a layer takes one call.
        self._waiting: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        # For `decode_as_before`. The arguments are kept so that their ids are not reused.
        self._checked: dict[tuple[object, ...], tuple[Options, LayerArguments]] = {}

    def update(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> tuple[Keys, Values]:
        if layer in self.added or layer not in self._store.layers:
            raise attnd.Unsupported(
                f"the model stores keys for layer {layer} more often in one pass than its "
                "config says, and cannot use attnd.hf.Cache"
            )
        rows, heads, new, dim = key.shape
        self.added[layer] = new
        self._waiting[layer] = key, value

        columns = self._past + new
        keys = Keys.shaped((rows, heads, columns, dim), key.dtype, key.device)
        values = Values.shaped((rows, heads, columns, value.shape[3]), value.dtype, value.device)
        keys.forward_pass = values.forward_pass = self
        keys.layer = values.layer = layer
        return keys, values

    def attend(
        self,
        query: torch.Tensor,
        keys: CachedStates,
        values: CachedStates,
        pattern: MaskPattern,
        scores: ScoreOptions,
        arguments: LayerArguments | None,
    ) -> torch.Tensor:
        """`arguments` are given if they alone decide `pattern` and `scores`."""
        if self._ended:
            raise attnd.Unsupported("the model attends to keys that it kept from an earlier pass")
        paired = isinstance(keys, Keys) and isinstance(values, Values)
        if not paired or keys.layer != values.layer:
            raise attnd.Unsupported("the model attends to cached keys with values not their own")
        step = self._step or self._open(pattern)
        layer, new, dtype = keys.layer, self._new, self._store.dtype
        rows, _, queries, _ = query.shape
        self._check(layer, rows, queries, pattern)

        slot = self._store.layers[layer].slot
        # A layer that shares another's keys finds nothing waiting, and only attends.
        waiting = self._waiting.pop(layer, ())
        plain = new.is_decode and queries == 1 and values.dtype is dtype
        if plain and pattern.window and _fits_decode_path(scores, dtype, query, *waiting):
            options = Options.of(
                scores["softmax_scale"], False, pattern.window, scores["softcap"], axes=DECODE
            )
            if arguments:
                self._checked[self._kind_of(layer, *arguments)] = options, arguments
            return step._attend_decode(slot, options, query, *waiting)

        # A step takes a query for every new token, even where the model wants only the last few.
        if skipped := new.shape[1] - queries:
            query = torch.nn.functional.pad(query, (0, 0, skipped, 0))
        if pattern.window is None:
            scores = with_mask(scores, pattern.visible)
        out = step.attend(
            slot,
            *[_cast(new.unpad(each), dtype) for each in (query, *waiting)],
            causal=False,  # the window expresses causality
            window_size=pattern.window or FULL,
            softmax_scale=scores["softmax_scale"],
            softcap=scores["softcap"],
            sinks=scores["sinks"],
            mask=self._by_token(scores["mask"], skipped),
            bias=self._by_token(scores["bias"], skipped),
        )
        out = _cast(new.pad(out), values.dtype)
        return out[:, skipped:].contiguous() if skipped else out

    def decode_as_before(
        self, query: torch.Tensor, keys: Keys, values: Values, arguments: LayerArguments
    ) -> torch.Tensor | None:
        """Skips the checks of `attend` if an earlier layer passed them with the same arguments.

        A model's weights evict Python's code from the CPU's caches, and those checks then take
        longer than a short sequence's attention. libattnd still checks the tensors.
        """
        layer = keys.layer
        checked = self._checked and self._checked.get(self._kind_of(layer, *arguments))
        waiting = self._waiting.get(layer)
        if not (checked and waiting and self._step) or values.layer != layer or self._ended:
            return None
        if torch.is_grad_enabled():
            return None
        slot = self._store.layers[layer].slot
        try:
            out = self._step._attend_decode(slot, checked[0], query, *waiting)
        except attnd.InvalidArgument:  # which changed nothing; `attend` casts, pads or explains
            return None
        del self._waiting[layer]
        return out

    def _kind_of(
        self, layer: int, mask: object, scale: object, options: dict[str, Any]
    ) -> tuple[object, ...]:
        window = self._store.layers[layer].window
        return window, id(mask), scale, *options, *map(id, options.values())

    def commit(self) -> None:
        unused = [n for n in self._store.layers if n in self._waiting or n not in self.added]
        if unused or self._step is None:
            raise attnd.Unsupported(
                f"layers {unused} did not attend to keys from the cache, so the model cannot use "
                "attnd.hf.Cache"
            )
        self._ended = True
        self._step.commit()
        self._batch.real = self._real

    def abort(self) -> None:
        self._ended = True
        # If the daemon is gone, so is the step; the error that ended the pass is the one to show.
        with contextlib.suppress(attnd.Error):
            if self._step is not None:
                self._step.abort()
            self._batch.trim()

    def _open(self, pattern: MaskPattern) -> attnd.Step:
        past = self._past
        if past and not torch.equal(pattern.real[:, :past], self._batch.real):
            raise attnd.InvalidArgument(
                f"attention_mask must mark the same padding in its first {past} columns as when "
                "they were cached: padding is never stored, and stored tokens cannot be hidden"
            )
        check_no_right_padding(pattern.real)
        self._real = pattern.real.clone()  # it may be the caller's own tensor
        self._step, self._new = self._batch.step(self._real)
        return self._step

    def _by_token(self, grid: torch.Tensor | None, skipped: int) -> torch.Tensor | None:
        """Reindexes a mask or bias from columns to tokens, since the daemon has no padding."""
        if grid is None:
            return None
        queries, keys = self._new.shape[1] - skipped, self._real.shape[1]
        if grid.shape[-2] not in (1, queries) or grid.shape[-1] not in (1, keys):
            raise attnd.InvalidArgument(
                f"a mask or bias is {list(grid.shape)}, for {queries} queries and {keys} keys"
            )
        if skipped and grid.shape[-2] > 1:
            grid = torch.nn.functional.pad(grid, (0, 0, skipped, 0))
        grid = grid[(None,) * (4 - grid.ndim)]
        return Unpadder(self._real).reindex(self._new.reindex(grid, 2), 3)

    def _check(self, layer: int, rows: int, queries: int, pattern: MaskPattern) -> None:
        if not pattern.checked:
            if not torch.equal(pattern.real, self._real):
                raise attnd.Unsupported("the model's layers disagree on which tokens are padding")
            self._batch.check_pattern(pattern)
            pattern.checked = True
        fits = queries == len(pattern.query_columns)
        if not fits or (rows, self.added[layer]) != self._new.shape:
            raise attnd.Unsupported(f"layer {layer} has other tokens than its attention mask")
        window = self._store.layers[layer].window
        unlimited = pattern.window is not None and pattern.window[0] < 0
        if window and unlimited and self._past >= window:
            raise attnd.Unsupported(
                f"the model's sliding window of {window} is not in its mask: it relies on the "
                "cache forgetting old keys, which attnd.hf.Cache does not do"
            )
        self._store.check_window(layer, pattern)


def _fits_decode_path(scores: ScoreOptions, dtype: torch.dtype, *states: torch.Tensor) -> bool:
    """Whether a layer can take the fast path of `Step._attend_decode`."""
    has_terms = scores["mask"] is not None or scores["bias"] is not None
    if has_terms or scores["sinks"] is not None or not states[0].is_cpu:
        return False
    return {each.dtype for each in states} == {dtype} and not needs_gradient(*states)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Tensor.to takes microseconds to find that it has nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)
