"""Digests of all that keys depend on: the weights, an adapter, and a request's own inputs."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

import attnd
from attnd._checksum import checksum

from ._connector_store import PAGE

_PLAIN = type(None), bool, int, float, str, bytes, torch.dtype
_PROBE_ROWS = 16


def digest(*parts: object) -> str:
    """The parts' repr must be the same in every process."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def hash_contents(value: object) -> str:
    """Hashes nested lists and mappings of tensors and plain values, or raises Unsupported."""
    leaves = list(_leaves(value))
    tensors = [each for each in leaves if isinstance(each, Tensor)]
    return digest([each for each in leaves if not isinstance(each, Tensor)], checksum(tensors))


def _leaves(value: Any) -> Iterator[object]:
    if isinstance(value, _PLAIN):
        yield value
    elif isinstance(value, Mapping):
        yield from _leaves(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple):
        yield (len(value),)
        for each in value:
            yield from _leaves(each)
    elif not isinstance(value, Tensor):
        raise attnd.Unsupported(f"the contents of a {type(value).__name__} cannot be read")
    elif hasattr(value, "partitions"):  # vLLM's SharedWeightParameter
        yield from _leaves(value.partitions)
    elif is_traceable_wrapper_subclass(value):  # as torchao's quantised weights are
        yield from _leaves({name: getattr(value, name) for name in value.__tensor_flatten__()[0]})
    elif value.is_meta or (value.numel() and not value.untyped_storage().nbytes()):
        raise attnd.Unsupported("some weights are not in memory")
    else:
        yield value.dtype, *value.shape
        yield value.detach()


def hash_model(model: torch.nn.Module) -> str:
    """Its parameters, and its buffers, which hold RoPE's tables and the KV cache's scales."""
    for module in model.modules():
        kind = str(getattr(module, "rope_type", ""))  # as in transformers' rotary embeddings
        if "dynamic" in kind or "longrope" in kind:
            raise attnd.Unsupported(f"transformers' {kind} RoPE makes keys depend on the batch")
    state: dict[str, Tensor] = dict(model.named_buffers())
    for name, parameter in model.named_parameters():
        is_packed = name.endswith("weight") and parameter.shape == (0,)
        state[name] = _probe(model, name, parameter.dtype) if is_packed else parameter
    return hash_contents([type(model).__module__, type(model).__qualname__, state])


def _probe(model: torch.nn.Module, name: str, dtype: torch.dtype) -> Tensor:
    """Fixed rows times a weight that vLLM's CPU kernels keep where Python cannot read it."""
    layer: Any = model.get_submodule(name.rpartition(".")[0])
    if not hasattr(layer, "cpu_linear"):
        raise attnd.Unsupported(f"the weight {name!r} cannot be read")
    width = getattr(layer, "input_size_per_partition", layer.input_size)
    noise = bytearray(hashlib.shake_128().digest(_PROBE_ROWS * width))
    rows = torch.frombuffer(noise, dtype=torch.int8).view(-1, width).to(dtype) / 128
    product: Tensor = layer.cpu_linear(rows, layer.weight, None)
    return product


def hash_adapter(adapter: Any) -> str:
    """The contents of a vLLM LoRAModel."""
    layers = [adapter.loras, adapter.modules_to_save]
    return hash_contents([{name: vars(each) for name, each in kind.items()} for kind in layers])


class PrefixIds:
    """A vLLM request's tokens as the daemon's ids, which are equal only where the keys are.

    A token takes an id's low 32 bits. The high bits of a page's first eight ids hold a digest of
    all else that first affects that page. So one salt serves a model, and one `forget` clears it.
    """

    def __init__(self, request: Any, adapter: object, lookahead: int) -> None:
        self._request = request
        self._adapter = adapter
        self._lookahead = lookahead  # later tokens that a draft model's keys depend on
        self._ids = array("q")
        self._readable = 0  # how many of the first images are known to be readable

    def limit(self, tokens: int) -> int:
        """How many of the first `tokens` can be named by those tokens alone."""
        for item in self._request.mm_features[self._readable :]:
            if not _is_readable(item):
                tokens = min(tokens, item.mm_position.offset)
                break
            self._readable += 1
        return max(tokens - self._lookahead, 0)

    def first(self, tokens: int) -> "array[int]":
        """`tokens` is a whole number of pages, and within `limit`."""
        if (start := len(self._ids)) < tokens:
            extras = self._extras(start, tokens)
            self._ids.extend(self._request.all_token_ids[start:tokens])
            for page, parts in extras.items():
                for i, word in enumerate(array("I", bytes.fromhex(digest(parts)))):
                    self._ids[page + i] |= word >> 1 << 32
        return self._ids[:tokens]

    def _extras(self, start: int, stop: int) -> dict[int, list[object]]:
        """By the position of each page that has any."""
        request, reach = self._request, PAGE + self._lookahead
        extras: dict[int, list[object]] = defaultdict(list)
        if start == 0:
            extras[0] += self._adapter, request.cache_salt
        for item in request.mm_features:
            place = item.mm_position
            if start <= (page := max(place.offset - self._lookahead, 0) // PAGE * PAGE) < stop:
                # A client may choose the identifier, and so reuse it for another image.
                contents = hash_contents([item.data.get_data(), place.is_embed])
                extras[page] += item.modality, item.identifier, contents, place.offset, place.length
        if request.prompt_embeds is not None:
            for page in range(start, min(stop, len(request.prompt_embeds)), PAGE):
                rows = request.prompt_embeds[page : page + reach].detach().cpu().contiguous()
                contents = hashlib.sha256(bytes(rows.view(torch.uint8).numpy().data)).hexdigest()
                is_token = list((request.prompt_is_token_ids or [])[page : page + reach])
                extras[page] += rows.dtype, contents, is_token
        for page in range(start, stop, PAGE) if self._lookahead else ():
            extras[page].append(list(request.all_token_ids[page + PAGE : page + reach]))
        return extras


def _is_readable(item: Any) -> bool:
    """With `--mm-processor-cache-type shm` the scheduler has only an image's address."""
    if not item.data or item.is_metadata_only or "address" in item.data:
        return False
    try:
        fields = item.data.get_data().values()
        return all(field is not None and list(_leaves(field)) for field in fields)
    except attnd.Unsupported:
        return False
