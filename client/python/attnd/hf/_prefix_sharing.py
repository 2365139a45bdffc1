"""Prefix caching for `generate`: when equal token ids mean equal keys, and a cache that uses that.

The daemon shares pages between sequences whose ids and salt agree. ModelIdentity makes the salt
from a hash of the model. SharingCache sends the ids, and skips the tokens that are cached.

transformers is told that the cache is empty, and prepares the whole prompt as usual. That avoids
its several ways of continuing a cache, of which assisted decoding's and M-RoPE's go wrong. Each
pass then loses the columns that every row has found in the daemon:

    row 0   . . f f f f f f n n       f: found   n: new   .: padding
    row 1   f f f f f f n n n n
            '-- cut --' '-fed-'

A found token that is fed all the same is treated like padding: it is neither stored nor a query.
"""

import contextlib
import secrets
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel

import attnd

from ._cache import OneCallCache
from ._generate_arguments import GenerateArguments, Prompt
from ._hooks import find_hooks
from ._mask import MaskPattern, Unpadder
from ._model import layer_configs
from ._model_hash import ModelHash, WeightVersions, hash_model
from ._store import Batch, Store, digest
from ._versions import rope_parameters

# ---- Whether equal ids mean equal keys ----

# Settings under which transformers rewrites the prompt, or wants more of it than its keys.
_NEEDS_FULL_PREFILL = (
    "custom_generate",
    "output_hidden_states",
    "speculation_type",
    "token_healing",
    "use_mtp",
)

# For each model, and each daemon cache that it has used: the model's hash then, and its salts.
_salts_in_use: WeakKeyDictionary[torch.nn.Module, dict[tuple[str, str], tuple[bytes, set[str]]]]
_salts_in_use = WeakKeyDictionary()


def reasons_not_to_share(model: PreTrainedModel, request: GenerateArguments) -> Iterator[str]:
    """The reasons why this call must neither use cached prefixes nor publish its own."""
    for name in request.other_inputs():
        yield f"{name} is given, and keys may depend on it"
    for name in _NEEDS_FULL_PREFILL:
        if request.get(name):
            yield f"{name} needs the whole prompt computed"
    if model.training:
        yield "the model is in training mode"
    if any(hasattr(module, "peft_config") for module in model.modules()):
        yield "the model has adapters, which can be switched at any time"

    config = model.config.get_text_config(decoder=True)
    for layer in layer_configs(config):
        for kind in _rope_types(rope_parameters(layer)):
            if "dynamic" in kind or kind == "longrope":
                yield f"{kind} RoPE makes keys depend on the length of the text"

    if (prompt := request.prompt()) is None:
        yield "there are no input_ids of [rows, columns] with an attention_mask to match"
    elif (prompt.real[:, :-1] & ~prompt.real[:, 1:]).any() or not prompt.real[:, -1].all():
        yield "attention_mask hides more than left padding"
    elif getattr(config, "attn_temperature_tuning", False) and not prompt.real.all():
        yield "attn_temperature_tuning makes keys depend on the padding"


class ModelIdentity:
    """Identifies what computes the keys of one call, as it is when the call begins.

    If the model cannot be hashed, `unreadable` says why, and no other call has the same salt.
    """

    def __init__(self, model: PreTrainedModel, model_id: str) -> None:
        self.model, self.model_id = model, model_id
        self._versions: WeightVersions | None = WeightVersions(model)
        self._model_hash = _hash_unless_hooked(model)
        self.weights, self.unreadable = self._model_hash.weights, self._model_hash.unreadable
        self.salt = digest(
            model_id, self._model_hash.whole or secrets.token_bytes(), _precision(model)
        )

    def forget_stale_prefixes(self, store: Store) -> None:
        """Frees the prefixes that the model left in `store` before it changed."""
        if (model_hash := self._model_hash.whole) is None:
            return
        used, place = _salts_in_use.setdefault(self.model, {}), (store.address, store.cache.name)
        earlier, salts = used.get(place, (model_hash, set()))
        if earlier != model_hash:
            for salt in list(salts):
                store.cache.forget(salt)
            salts = set()
        salts.add(self.salt)
        used[place] = model_hash, salts

    def weights_just_changed(self) -> bool:
        """True once, at the first pass after the weights are updated within the call."""
        if written := self._versions is not None and self._versions.changed():
            self._versions = None
        return written

    def unpublish_if_changed(self, store: Store, named: attnd.Sequence | None = None) -> None:
        """Ends a call. If the model changed during it, drops its keys, which match no model."""
        if (
            self.unreadable
            or self._versions is None
            or _hash_unless_hooked(self.model) != self._model_hash
        ):
            # If the daemon or the sequence has gone, the call's own error says so.
            with contextlib.suppress(attnd.Unavailable):
                store.cache.forget(self.salt)
                if named is not None:
                    with contextlib.suppress(attnd.SequenceLost):
                        named.truncate(0, keep_ids=True)


def _hash_unless_hooked(model: PreTrainedModel) -> ModelHash:
    model_hash = hash_model(model)
    if model_hash.weights is None:  # the better reason, since sharding and offloading use hooks
        return model_hash
    training = (f"{name} is in training mode" for name, m in model.named_modules() if m.training)
    unreadable = next(find_hooks(model), None) or next(training, None)
    return ModelHash(model_hash.weights, None, unreadable) if unreadable else model_hash


def _precision(model: PreTrainedModel) -> tuple[object, object]:
    """The settings by which PyTorch computes in fewer bits than the tensors have."""
    device = model.device.type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    matmul = getattr(
        torch.backends.cuda if device == "cuda" else torch.backends.mkldnn, "matmul", None
    )
    return autocast, getattr(matmul, "fp32_precision", None) or torch.get_float32_matmul_precision()


def _rope_types(parameters: object) -> Iterator[str]:
    """RoPE parameters are given either once, or for each kind of layer."""
    if isinstance(parameters, Mapping):
        yield str(parameters.get("rope_type") or parameters.get("type"))
        for nested in parameters.values():
            yield from _rope_types(nested)


# ---- The cache ----

_INPUTS = ("input_ids", "attention_mask", "position_ids")


class SharingBatch(Batch):
    """A batch whose sequences have the ids of `prompt`, and start with their cached prefixes."""

    def __init__(self, store: Store, prompt: Prompt, sequences: list[attnd.Sequence]) -> None:
        super().__init__(store)
        self._prompt = prompt
        self._sequences = sequences
        self._ids_only: attnd.Sequence | None = None  # the named sequence, after `unpublish`
        self._unsent_ids: torch.Tensor | None = None  # [rows, columns], for the next step to give
        self.filled_a_page = False  # the daemon shares whole pages with other calls

    def send_ids(self, ids: torch.Tensor, real: torch.Tensor) -> int:
        """Sends a pass's `ids`, the last columns of `real`. Returns how many columns to cut."""
        if not self.columns:
            self._repeat(len(ids) // len(self._prompt.ids))
        past, width = self.columns, self._prompt.ids.shape[1]
        of_prompt, later = ids[:, : max(width - past, 0)], ids[:, max(width - past, 0) :]
        expected = self._prompt.ids[:, past : real.shape[1]]
        if not (
            torch.equal(of_prompt.long(), expected.long())
            and torch.equal(real[:, :width].cpu(), self._prompt.real[:, : real.shape[1]])
            and real[:, width:].all()
        ):
            raise attnd.Unsupported(
                "the model is fed other tokens than the prompt's; leave out model_id"
            )
        # Send the ids before the step. A sliding window frees pages at the commit, and a page can
        # only be shared if its ids are known by then. A mapped step has only two requests, and a
        # daemon that maps takes the ids with the first.
        with_step = bool(later.numel()) and self.store.cache.mapped
        if later.numel():
            starts = real[:, : -later.shape[1]].sum(1).tolist()
            for sequence, row, start in zip(self._sequences, later.tolist(), starts, strict=True):
                if not with_step:
                    sequence.extend(row, start=start)
            if self._ids_only is not None:
                self._ids_only.extend(later[0].tolist(), start=starts[0])

        wanted = self._missing(real).any(0)
        wanted[-1] = True  # a model cannot run on nothing
        cut = int(wanted.nonzero()[0])
        self.real = real[:, : past + cut]
        self._unsent_ids = ids[:, cut:] if with_step else None
        return cut

    def unpublish(self, salt: str) -> None:
        """Keeps the call's keys from other calls and from a successor, even if it is killed."""
        if self._sequences[0].name is not None:
            self._ids_only, self._sequences = self._sequences[0], [self._sequences[0].fork()]
            self._ids_only.truncate(0, keep_ids=True)
        self.store.cache.forget(salt)

    def step(self, real: torch.Tensor) -> tuple[attnd.Step, Unpadder]:
        missing = self._missing(real)
        ends_page = (real.cumsum(1) % self.store.cache.page_size == 0)[:, self.columns :]
        self.filled_a_page = self.filled_a_page or bool((missing & ends_page).any())
        new = Unpadder(missing)
        tokens, ids, self._unsent_ids = None, self._unsent_ids, None
        if ids is not None:
            tokens = [row[wanted] for row, wanted in zip(ids, missing.cpu(), strict=True)]
        return self.store.cache.step(self._sequences, new.counts, tokens=tokens), new

    def check_pattern(self, pattern: MaskPattern) -> None:
        if not pattern.is_causal:
            raise attnd.Unsupported(
                "the model's attention is not causal, or has a mask of the model's own making, so "
                "a prefix's keys may depend on what follows; leave out model_id"
            )

    def select(self, rows: list[int]) -> None:
        super().select(rows)
        self._prompt = Prompt(*(each[rows] for each in self._prompt))

    def crop(self, columns: int) -> None:
        super().crop(columns)
        self._prompt = Prompt(*(each[:, :columns] for each in self._prompt))

    def trim(self) -> None:
        """Does nothing: no pass follows a failed one, and a resumed call wants all the keys."""

    def _missing(self, real: torch.Tensor) -> torch.Tensor:  # bool [rows, new columns]
        # A named sequence's `length` asks the daemon, to notice a takeover. The step does that too.
        known = [
            [each.length if each._length is None else each._length] for each in self._sequences
        ]
        lengths = torch.tensor(known, device=real.device)
        return (real & (real.cumsum(1) > lengths))[:, self.columns :]

    def _repeat(self, copies: int) -> None:
        """generate() repeats each row for its beams or samples, and does not tell the cache."""
        if copies > 1:
            self._prompt = Prompt(*(each.repeat_interleave(copies, 0) for each in self._prompt))
            self._sequences = [
                each.fork() if copy else each for each in self._sequences for copy in range(copies)
            ]


class SharingCache(OneCallCache):
    _batch: SharingBatch

    def __init__(self, identity: ModelIdentity, batch: SharingBatch) -> None:
        super().__init__(identity.model, batch)
        self._identity = identity

    def _prepare_pass(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Checks what the model really gets: a wrong key would be served to other workers too."""
        ids, mask, positions = map(inputs.get, _INPUTS)
        if ids is None or positions is None or (mask is not None and mask.ndim != 2):
            raise attnd.Unsupported(
                "the model is not fed token ids, their positions and a padding mask; leave out "
                "model_id"
            )
        for name, value in inputs.items():
            if name not in _INPUTS and isinstance(value, torch.Tensor) and value.ndim > 1:
                raise attnd.Unsupported(
                    f"the model is fed {name}, and keys may depend on it; leave out model_id"
                )
        if inputs.get("output_hidden_states"):
            raise attnd.Unsupported(
                "the drafter needs the hidden states of the whole prompt; leave out model_id"
            )
        past = self._batch.columns
        if mask is None:
            mask = ids.new_ones(len(ids), past + ids.shape[1])
        real = mask.bool()
        if ((positions != real.cumsum(1)[:, past:] - 1) & real[:, past:]).any():
            raise attnd.Unsupported(
                "the model's position_ids do not count its tokens from 0; leave out model_id"
            )
        if self._identity.weights_just_changed():
            self._batch.unpublish(self._identity.salt)
        cut = self._batch.send_ids(ids.cpu(), real)
        by_column = ("input_ids", "position_ids", "cache_position") if cut else ()
        return {name: inputs[name][..., cut:] for name in by_column if inputs.get(name) is not None}
