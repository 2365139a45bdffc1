"""attnd.hf.Cache: a KV cache for transformers whose keys and values live in the daemon."""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
import transformers

import attnd

from ._adapters import ActiveAdapters, active_adapters, adapter_layers
from ._forward_pass import ForwardPass
from ._intercept import Transactional, intercept_forward
from ._mask import check_no_segment_ids
from ._model import PACKING_ARGUMENTS, first_given, tokens_of
from ._model_hash import WeightVersions, hash_weights
from ._packed import restarts
from ._store import Batch, Store
from ._versions import CACHE_ARGUMENT, CROP_TAKES_LENGTH


class Cache(transformers.Cache, Transactional):
    """A KV cache for `model` whose keys and values live only in the daemon.

    Give it to `model.generate` or to `model` itself. Each forward pass is a transaction: one that
    raises leaves the cache as it was. The pages go back on `close()`, at the end of a `with` block,
    or when the cache is collected. One thread at a time may use it.

    Args:
        model: a decoder loaded with `attn_implementation="attnd"`. Its forward() is wrapped to
            mark where passes begin and end; calls without such a cache go straight through.
        client: the connection to use; the default one for the model's device if None.
        page_size: tokens a page.
        kv_dtype: `torch.float8_e4m3fn` or `torch.int8`, to store keys and values in 8 bits.
        rollback: lets sliding-window layers free the pages that have slid out, and limits
            `crop` to that many columns. With None they keep everything.
        mapped: whether attention runs in this process, on the daemon's pages, as for
            `attnd.Client.cache`. With None it does on a private daemon.
    """

    def __init__(
        self,
        model: transformers.PreTrainedModel,
        *,
        client: attnd.Client | None = None,
        page_size: int = 16,
        kv_dtype: torch.dtype | None = None,
        rollback: int | None = None,
        mapped: bool | None = None,
    ) -> None:
        self._begin(model, Batch(Store(model, client, page_size, kv_dtype, rollback, mapped)))

    def _begin(self, model: transformers.PreTrainedModel, batch: Batch) -> None:
        self._batch = batch
        self._models = intercept_forward(model)
        self._pass: ForwardPass | None = None
        self._closed = False
        self._weights: bytes | None = None  # a hash of the weights that made the keys
        self._adapters: ActiveAdapters = ()  # that were active then
        self._adapter_layers: list[torch.nn.Module] = []
        self._versions: WeightVersions | None = None  # at the last check
        self._generation: object = None  # the call of generate() that ran then
        # The base class is a list of layers, and models take an empty one for no cache at all.
        count = max(batch.store.layers) + 1
        super().__init__(layers=[transformers.DynamicLayer()] * count)  # type: ignore[no-untyped-call]

    def stats(self) -> attnd.CacheStats:
        """The use of the daemon's cache, which all models of the same shapes and dtype share."""
        return self._batch.store.cache.stats()

    def crop(self, tokens_to_remove: int) -> None:
        """Forgets the last tokens: `crop(-3)` drops three columns, padding included."""
        change = operator.index(tokens_to_remove)
        if CROP_TAKES_LENGTH and change > 0:
            change = min(change - self._batch.columns, 0)
        elif CROP_TAKES_LENGTH and change == 0 and self._batch.columns:
            raise attnd.InvalidArgument(
                "crop(0) empties a cache before transformers 5.15, and since then does nothing; "
                "call reset(), or leave out the call"
            )
        elif change > 0:
            raise attnd.InvalidArgument(
                f"crop takes minus the number of tokens to remove, and {change} is positive"
            )
        self._batch.crop(max(self._batch.columns + change, 0))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        """Keeps `rows[indices]`. A row that is named twice shares its pages with its copy."""
        if not self._batch.columns:
            return
        rows, index = len(self._batch.real), torch.as_tensor(indices).cpu()
        try:
            selected = torch.arange(rows)[index]
        except IndexError as error:
            raise attnd.InvalidArgument(f"the cache has {rows} rows: {error}") from None
        if selected.ndim != 1 or not len(selected):
            raise attnd.InvalidArgument(
                f"indices are {index.tolist()}; they must be a list that selects at least one row"
            )
        self._batch.select(selected.tolist())

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """Row i becomes what row `beam_idx[i]` was, as beam search needs after every token."""
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Makes `repeats` rows of each, which share their pages."""
        if operator.index(repeats) < 1:
            raise attnd.InvalidArgument(f"repeats is {repeats}; it must be at least 1")
        self.batch_select_indices(torch.arange(len(self._batch.real)).repeat_interleave(repeats))

    def reset(self) -> None:
        """Forgets everything, ready for a batch of any size."""
        self._batch.crop(0)

    def close(self) -> None:
        """Frees the pages, for good. Closing twice is harmless."""
        self._closed = True
        self.reset()

    def __enter__(self) -> Cache:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"length={self._batch.columns}"
        return f"<attnd.hf.Cache {state}>"

    # The interface that models call.

    @contextlib.contextmanager
    def _transaction(
        self, model: torch.nn.Module, inputs: Mapping[str, Any]
    ) -> Iterator[Mapping[str, Any]]:
        if self._pass is not None:  # a model within the model
            yield {}
            return
        if self._closed:
            raise attnd.InvalidArgument("the cache is closed")
        if model not in self._models:
            raise attnd.InvalidArgument("the cache was made for another model")
        if CACHE_ARGUMENT != "cache" and inputs.get("cache") is self:
            raise attnd.InvalidArgument(
                "cache= needs transformers 5.24 or later; give the cache as past_key_values"
            )
        check_inputs(inputs, self._batch.real)
        replaced = self._prepare_pass(inputs)
        forward_pass = ForwardPass(self._batch)
        try:
            self._pass = forward_pass
            yield replaced
            forward_pass.commit()
        except BaseException:
            forward_pass.abort()
            raise
        finally:
            self._pass = None

    def _prepare_pass(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:  # noqa: ARG002
        """Checks a pass. Returns the inputs of the model to replace."""
        # Hashing reads all the weights, so within a call only their version counters are compared.
        filled, model = self._batch.columns > 0, self._models[0]
        generation = _running_generation()
        begins = generation is not None and generation is not self._generation
        if not filled or begins or self._versions is None or self._versions.changed():
            weights = hash_weights(model)
            if filled and weights and self._weights and weights != self._weights:
                raise attnd.InvalidArgument(
                    "the model's weights have changed since the cache's keys were computed; "
                    "reset() the cache"
                )
            self._weights, self._versions = weights, WeightVersions(model)
            self._generation, self._adapter_layers = generation, adapter_layers(model)
        adapters = active_adapters(self._adapter_layers)
        if filled and adapters != self._adapters:
            raise attnd.InvalidArgument(
                "the model's adapters have been switched or scaled since the cache's keys were "
                "computed; reset() the cache"
            )
        self._adapters = adapters
        return {}

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *_: Any,
        **__: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self._pass is None:
            raise attnd.InvalidArgument(
                "the cache was made for another model, or is updated outside of its forward()"
            )
        return self._pass.update(layer_idx, key_states, value_states)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Counts padding too, though none is stored: transformers slices its inputs by this."""
        return self._batch.columns + (self._pass.added.get(layer_idx, 0) if self._pass else 0)

    def get_mask_sizes(self, query_length: int | torch.Tensor, layer_idx: int) -> tuple[int, int]:
        """Before 5.4, transformers gives the queries' columns and not their number."""
        new = len(query_length) if isinstance(query_length, torch.Tensor) else query_length
        return self.get_seq_length(layer_idx) + new, 0

    @property
    def batch_size(self) -> int:
        return len(self._batch.real) if self._batch.columns else -1

    @property
    def is_initialized(self) -> bool:
        return self.get_seq_length() > 0

    @property
    def is_compileable(self) -> bool:
        return False

    def __reduce__(self) -> NoReturn:
        raise attnd.Unsupported(
            "attnd.hf.Cache cannot be copied or pickled; to reuse a prompt, crop() back to it"
        )


class OneCallCache(Cache):
    """The cache of one call of attnd.hf.generate. It ends with the call, so checks no weights."""

    def __init__(self, model: transformers.PreTrainedModel, batch: Batch) -> None:
        self._begin(model, batch)

    def _prepare_pass(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:  # noqa: ARG002
        return {}


def _running_generation() -> object:
    """An object that stands for the call of transformers' generate() on this stack, or None.

    transformers has no public way to tell a cache that a generation begins. A frame's id is reused,
    and holding the frame would keep the cache alive, so the object is stored in the frame.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_named = frame.f_code.co_name == "generate"
        if is_named and frame.f_globals.get("__name__", "").startswith("transformers."):
            return frame.f_locals.setdefault("_attnd_generation", object())
    return None


# ---- Inputs that do not continue the cache, and would silently give wrong tokens ----

_FED_AGAIN = (
    "are cached tokens being fed again? generate() does that when the whole prompt is cached, and "
    "when assisted decoding, or before transformers 5.23 a chunked prefill, starts from a cache "
    "that is not empty; crop() or reset() it first"
)


def check_inputs(inputs: Mapping[str, Any], cached: torch.Tensor) -> None:
    """Checks that the arguments of a model's forward() continue the `cached` real tokens.

    It needs them as the caller gave them: further in, the mask has been cast to bool and padded.
    """
    tokens = tokens_of(inputs)
    if tokens is None:
        return
    (rows, new), past = tokens.shape[:2], cached.shape[1]
    if past and rows != len(cached):
        raise attnd.Unsupported(
            f"the cache holds a batch of {len(cached)} and is given one of {rows}: generate() "
            "repeats its inputs for num_beams and num_return_sequences, and not its cache, so call "
            "batch_repeat_interleave() first"
        )

    if name := first_given(inputs, PACKING_ARGUMENTS):  # not every model passes them on
        raise attnd.Unsupported(f"attnd.hf.Cache does not support packed samples ({name})")

    mask = inputs.get("attention_mask")
    if isinstance(mask, torch.Tensor) and mask.ndim == 2:
        check_no_segment_ids(mask)
        if mask.shape[1] != past + new:
            raise attnd.InvalidArgument(
                f"attention_mask has {mask.shape[1]} columns for {past} cached and {new} new "
                f"tokens: {_FED_AGAIN}"
            )
        # A model that builds a 4-D mask of its own has had its padding cached too.
        cached, real = mask.bool().split([past, new], 1)
    else:
        real = tokens.new_ones(rows, new, dtype=torch.bool)

    # Before 5.4, a model makes its mask from these and not from the cache's length.
    columns = inputs.get("cache_position")
    if columns is not None and columns.tolist() != list(range(past, past + new)):
        raise attnd.InvalidArgument(
            f"cache_position does not follow the {past} tokens in the cache. In transformers 5.0 "
            "to 5.2, prefill_chunk_size causes that: leave it out, or upgrade to 5.3"
        )

    if (positions := inputs.get("position_ids")) is not None:
        if past and _repeats_cached_positions(positions, real, cached.sum(1, keepdim=True)):
            raise attnd.InvalidArgument(
                f"position_ids do not follow the {past} tokens in the cache: {_FED_AGAIN}"
            )
        if positions.ndim == 2 and positions.shape[1] == new > 1 and restarts(positions, real):
            raise attnd.Unsupported(
                "position_ids restart within a row, as they do for packed samples and when "
                "generating after right padding; attnd.hf.Cache supports neither"
            )


def _repeats_cached_positions(
    positions: torch.Tensor, real: torch.Tensor, lengths: torch.Tensor
) -> bool:
    """Whether some new token has a position among the `lengths` cached ones of its row."""
    if positions.shape[-1] not in (1, real.shape[1]):  # sliced past the end of the prompt
        return True
    if positions.ndim == 3:  # [axes, batch, columns]: an image takes fewer positions than tokens
        positions, lengths = positions.amax(0), lengths.clamp(max=1)
    return bool((real & (positions < lengths)).any())
