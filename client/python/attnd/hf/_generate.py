"""`attnd.hf.generate`: `model.generate` with prefix caching, and resumable by name."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

import attnd

from ._cache import Cache, OneCallCache
from ._generate_arguments import GenerateArguments
from ._hooks import guard_ids
from ._prefix_sharing import ModelIdentity, SharingBatch, SharingCache, reasons_not_to_share
from ._resume import check_resumable, continue_from, take_over
from ._store import Batch, Store
from ._versions import CACHE_ARGUMENT


def generate(
    model: Any,
    /,
    input_ids: torch.Tensor | None = None,
    *,
    model_id: str | None = None,
    name: str | None = None,
    lease: float | None = None,
    client: attnd.Client | None = None,
    page_size: int = 16,
    kv_dtype: torch.dtype | None = None,
    rollback: int | None = 64,
    mapped: bool | None = None,
    **arguments: Any,
) -> Any:
    """Calls `model.generate(input_ids, **arguments)` with a cache in the daemon, and closes that.

    Args:
        model_id: names the model, as in "llama-3-8b@rev". Calls with the same one and an equal
            model, in any process, compute a common prefix once. A call whose keys depend on more
            than its token ids, or whose model cannot be read, warns and shares nothing.
        name: makes the generation outlive this process, until it ends. The same call made again
            continues it, and the earlier call, if it still runs, raises `attnd.SequenceLost`.
        lease: the seconds for which a named generation waits for a successor; an hour if None.
        client, page_size, kv_dtype, rollback, mapped: as for `Cache`.
    """
    request = _parse_arguments(model, input_ids, arguments)
    if name is None and lease is not None:
        raise attnd.InvalidArgument("lease is given without a name")
    if name is not None and model_id is None:
        raise attnd.InvalidArgument("name needs a model_id, to know a successor's weights")
    if model_id is not None and not (isinstance(model_id, str) and model_id):
        raise attnd.InvalidArgument(f"model_id is {model_id!r}; it must be a string, and not empty")

    identity = reason = None
    if model_id is not None:
        if (reason := next(reasons_not_to_share(model, request), None)) is None:
            identity = ModelIdentity(model, model_id)
            reason = identity.unreadable
        elif name is not None:
            raise attnd.Unsupported(f"the generation cannot be resumed by name: {reason}")
    if reason:
        warnings.warn(f"attnd.hf.generate shares no prefix: {reason}", stacklevel=2)

    store = Store(model, client, page_size, kv_dtype, rollback, mapped)
    cache: contextlib.AbstractContextManager[Cache]
    if identity is not None and name is not None:
        cache = _named_cache(identity, store, request, name, lease)
    elif identity is not None and not reason:
        cache = _prefix_sharing_cache(identity, store, request)
    else:
        cache = OneCallCache(model, Batch(store))
    with cache as opened:
        return model.generate(**request.arguments, **{CACHE_ARGUMENT: opened})


def _parse_arguments(
    model: Any, input_ids: torch.Tensor | None, arguments: dict[str, Any]
) -> GenerateArguments:
    if input_ids is None:
        input_ids = arguments.pop("inputs", None)  # transformers' other name for them
    if input_ids is not None:
        arguments["input_ids"] = input_ids
    for name in ("cache", "past_key_values", "cache_implementation"):
        if arguments.pop(name, None) is not None:
            raise attnd.InvalidArgument(
                f"{name} is given, and attnd.hf.generate makes its own cache"
            )
    if arguments.get("use_cache") is False:
        raise attnd.InvalidArgument("use_cache is False, and attnd.hf.generate needs its cache")
    request = GenerateArguments(model, arguments)
    # A checkpoint's own choice of cache is only a default.
    if request.get("use_cache") is False:
        request.set("use_cache", True)
    if request.get("cache_implementation") is not None:
        arguments["cache_implementation"] = None
    return request


@contextlib.contextmanager
def _prefix_sharing_cache(
    identity: ModelIdentity, store: Store, request: GenerateArguments
) -> Iterator[Cache]:
    prompt = request.prompt()
    assert prompt is not None
    identity.forget_stale_prefixes(store)
    sequences = [store.cache.sequence(row, salt=identity.salt) for row in prompt.rows()]
    batch = SharingBatch(store, prompt, sequences)
    try:
        with guard_ids(identity.model), SharingCache(identity, batch) as cache:
            yield cache
    finally:
        if batch.filled_a_page:
            identity.unpublish_if_changed(store)


@contextlib.contextmanager
def _named_cache(
    identity: ModelIdentity,
    store: Store,
    request: GenerateArguments,
    name: str,
    lease: float | None,
) -> Iterator[Cache]:
    """Frees the sequence if the generation ends. Whatever else happens leaves it to a successor."""
    prompt = request.prompt()
    assert prompt is not None
    check_resumable(name, request, len(prompt.ids))
    [tokens] = prompt.rows()
    identity.forget_stale_prefixes(store)
    sequence = take_over(store, name, tokens, identity, lease)
    try:
        continue_from(identity.model, request, sequence, tokens)
        prompt = request.prompt()
        assert prompt is not None
        cache = SharingCache(identity, SharingBatch(store, prompt, [sequence]))
        with guard_ids(identity.model):
            yield cache
    except BaseException:
        # A lost daemon or a takeover has detached it already, and is the error to show.
        with contextlib.suppress(attnd.Error):
            try:
                identity.unpublish_if_changed(store, sequence)
            finally:
                sequence.detach()
        raise
    cache.close()
    sequence.close()  # the cache may have continued in a fork of it
    identity.unpublish_if_changed(store)
