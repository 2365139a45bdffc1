"""Named generations, which another worker can resume.

A generation's whole state is the token ids of a named sequence. Each id is sent when its token is
fed back to the model, so the last token of a generation is never among them, and a worker that
resumes always has something to compute.
"""

import base64
import contextlib
import json
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.generation.streamers import BaseStreamer

import attnd

from ._generate_arguments import GenerateArguments
from ._prefix_sharing import ModelIdentity
from ._store import Store, digest

# Settings that keep state outside the ids, or treat the prompt apart from the tokens after it,
# each with the value that turns it off.
_NOT_RESUMABLE = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "assistant_model": None,
    "assistant_early_exit": None,
    "prompt_lookup_num_tokens": None,
    "begin_suppress_tokens": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "watermarking_config": None,
}


def check_resumable(name: str, request: GenerateArguments, rows: int) -> None:
    if not isinstance(name, str) or not 1 <= len(name.encode(errors="replace")) <= MAX_NAME_BYTES:
        raise attnd.InvalidArgument(f"name is {name!r}; it must be 1 to {MAX_NAME_BYTES} bytes")
    if rows != 1:
        raise attnd.Unsupported(f"a name is for one prompt, and there are {rows}")
    for setting, off in _NOT_RESUMABLE.items():
        if request.get(setting) not in (None, off):
            raise attnd.Unsupported(f"a generation with {setting} cannot be resumed by name")
    if request.get("max_new_tokens") is None and request.get("max_length") is None:
        raise attnd.InvalidArgument("a named generation needs max_new_tokens or max_length")


def continue_from(
    model: PreTrainedModel, request: GenerateArguments, sequence: attnd.Sequence, prompt: list[int]
) -> None:
    """Moves the tokens generated so far into the prompt, in a way that changes no later token."""
    tokens = list(sequence.tokens)
    if sequence.length >= len(tokens):  # only computing a token gives the logits for the next
        sequence.truncate(len(tokens) - 1, keep_ids=True)
    if not (done := tokens[len(prompt) :]):
        return

    arguments = request.arguments
    ids, given = arguments["input_ids"], request.prompt()
    assert given is not None
    if (limit := request.get("max_new_tokens")) is not None:
        request.set("max_new_tokens", limit - len(done))
    else:
        limit = request.get("max_length") - ids.shape[1]
    if len(done) >= limit:
        raise attnd.InvalidArgument(
            f"the generation is already past {len(done)} new tokens, and this call allows {limit}"
        )
    if minimum := request.get("min_new_tokens"):
        request.set("min_new_tokens", max(minimum - len(done), 0))

    arguments["input_ids"] = torch.cat([ids, ids.new_tensor([done])], 1)
    mask = given.real.to(ids.device, torch.long)
    arguments["attention_mask"] = torch.nn.functional.pad(mask, (0, len(done)), value=1)
    if (streamer := arguments.get("streamer")) is not None:
        arguments["streamer"] = _ReplayStreamer(streamer, ids.shape[1])
    if request.get("do_sample"):
        # A draw takes the same random numbers whatever the probabilities, so after these a
        # successor with the same seed draws what its predecessor would have.
        vocabulary = model.config.get_text_config(decoder=True).vocab_size
        uniform = torch.ones(1, vocabulary, dtype=torch.float32, device=ids.device)
        for _ in done:
            torch.multinomial(uniform, 1)


class _ReplayStreamer(BaseStreamer):
    """Gives a streamer what an uninterrupted call would: the prompt, then token after token."""

    def __init__(self, streamer: Any, prompt_columns: int) -> None:
        self._streamer = streamer
        self._prompt_columns: int | None = prompt_columns

    def put(self, value: torch.Tensor) -> None:
        columns, self._prompt_columns = self._prompt_columns, None
        pieces = [value] if columns is None else [value[:, :columns], *value[:, columns:].T]
        for piece in pieces:
            self._streamer.put(piece)

    def end(self) -> None:
        self._streamer.end()


# ---- Finding a generation's sequence, and whether its keys can be trusted ----

# Token ids do not say where the prompt ends, or what made the keys. The sequence's name does, and
# can be read without taking the sequence over. After the user's name and "#" come 16 characters:
#
#   4   the call: its prompt, model_id and model type     if it differs, the name is refused
#   1   how the weights were hashed, if they could be
#   3   the weights                                       likewise, if hashed in the same way
#   8   the salt                                          if it differs, the keys are recomputed
MAX_NAME_BYTES = 128 - len("#") - 16
_UNHASHED = "?"


def take_over(
    store: Store, name: str, prompt: list[int], identity: ModelIdentity, lease: float | None
) -> attnd.Sequence:
    """Takes the generation's sequence from an earlier worker, or else opens a new one."""
    suffix = _suffix(identity, prompt)
    full_name, cache = f"{name}#{suffix}", store.cache
    found = _suffixes(cache, name)
    if not all(_same_generation(suffix, each) for each in found):
        raise _name_in_use(name)
    earlier = [(cache, each) for each in found if each != suffix]
    first_release = store.first_release_cache()
    for each in _suffixes(first_release, name):
        if each != _first_release_suffix(identity, prompt):
            raise _name_in_use(name)
        earlier.append((first_release, each))

    with contextlib.ExitStack() as stack:
        untrusted = []
        for owner, each in earlier:
            with contextlib.suppress(attnd.SequenceLost):
                untrusted.append(stack.enter_context(owner.resume(f"{name}#{each}", takeover=True)))
        # There are several only if a worker died in the lines below.
        tokens = max((each.tokens for each in untrusted), key=len, default=prompt)
        if tokens[: len(prompt)] != prompt:
            raise _name_in_use(name)
        sequence = _resume_or_open(cache, full_name, tokens, identity.salt, lease)
        if untrusted:
            # Closing them deletes their snapshots, so the ids go first to the disk, if any.
            with contextlib.suppress(attnd.Unsupported):
                sequence.save()
            for replaced in untrusted:
                replaced.close()
    return sequence


def _resume_or_open(
    cache: attnd.Cache, name: str, tokens: list[int], salt: str, lease: float | None
) -> attnd.Sequence:
    with contextlib.suppress(attnd.SequenceLost):
        return cache.resume(name, takeover=True)
    try:
        return cache.sequence(tokens, salt=salt, name=name, lease=lease)
    except attnd.InvalidArgument:
        with contextlib.suppress(attnd.SequenceLost):  # another worker may have just opened it
            return cache.resume(name, takeover=True)
        raise


def _suffixes(cache: attnd.Cache, name: str) -> list[str]:
    parts = ((each.name or "").rpartition("#") for each in cache.sequences())
    return [suffix for given, _, suffix in parts if given == name]


def _suffix(identity: ModelIdentity, prompt: list[int]) -> str:
    def short_hash(count: int, *parts: object) -> str:
        return base64.urlsafe_b64encode(bytes.fromhex(digest(*parts))).decode()[:count]

    model = identity.model
    kind = _UNHASHED if identity.weights is None else "c" if model.device.type == "cpu" else "g"
    call = short_hash(4, prompt, identity.model_id, model.config.model_type)
    return call + kind + short_hash(3, identity.weights) + short_hash(8, identity.salt, prompt)


def _same_generation(suffix: str, other: str) -> bool:
    return suffix[:4] == other[:4] and (suffix[4:5] != other[4:5] or suffix[5:8] == other[5:8])


def _first_release_suffix(identity: ModelIdentity, prompt: list[int]) -> str:
    """The suffix in version 0.1.0's snapshots. It hashes about 16 values of each parameter."""
    model, device = identity.model, identity.model.device.type
    config = model.config.to_dict()
    for incidental in ("_name_or_path", "transformers_version"):
        config.pop(incidental, None)
    described = json.dumps(config, sort_keys=True, default=str)
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    samples = [
        value
        for weight in model.parameters()
        if type(weight) is torch.nn.Parameter and not weight.is_meta
        for value in weight.detach().flatten()[:: weight.numel() // 16 | 1].float().tolist()
    ]
    salt = digest(identity.model_id, type(model).__name__, described, autocast, samples)
    return digest(salt, prompt)[:16]


def _name_in_use(name: str) -> attnd.InvalidArgument:
    return attnd.InvalidArgument(
        f"the name {name!r} belongs to an unfinished generation with another prompt, model_id or "
        "model"
    )
