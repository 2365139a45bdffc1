"""flash-attn 2's calls on a KV cache that the caller manages, as in vLLM's PagedAttention.

They run as torch.ops.attnd.with_kvcache and .with_blocks. The cache is the caller's memory, so new
keys are rotated and written here, and the kernels only read it. The exception is a call that the
GPU plans, which checks the slots of its new keys there, and so stores them too.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnd import _binding
from attnd import _library as lib
from attnd._arguments import (
    check_device,
    check_integers,
    check_rows,
    check_tensor,
    flag,
    forward_only,
    int64,
)
from attnd._attention import check_offsets, is_autocast, prepare, seed_for
from attnd._call import SCHEMA, Call, Options, refuse_context_parallel
from attnd._cuda import refuse_capture, to_host
from attnd._default import default_transport
from attnd._errors import InvalidArgument, Unsupported
from attnd._operators import as_array, can_plan_on_gpu, define, fake_allocator, new_outputs
from attnd._report import warn_or_raise
from attnd._rotary import check_tables, rotate
from attnd._transport import Tensors, Transport, as_int64

_INT32 = torch.iinfo(torch.int32)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int | None = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v, if given, into the cache at `cache_seqlens`, and attends to it.

    q, k and v are [batch, tokens, heads, dim]. The caches are [entries, slots, heads, dim]: one
    entry a sequence, or with `block_table` pages of any size. `cache_batch_idx` picks each
    sequence's entry, or its row of the table. Keys start at `cache_leftpad`. With `rotary_cos` and
    `rotary_sin`, [positions, rotated dims / 2], q and k are rotated first. For a named daemon,
    allocate the caches with `attnd.empty`, or else the part in use is copied on each call. Returns
    out, or (out, lse).
    """
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        _check_4d(name, tensor)
    for name, new in (("k", k), ("v", v)):
        if new is not None:
            _check_4d(name, new)
    if is_autocast(q):  # the cache cannot be cast, so its dtype wins
        q, k, v = q.to(k_cache.dtype), _cast(k, k_cache), _cast(v, v_cache)
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise InvalidArgument("k and v come together, and so do rotary_cos and rotary_sin")
    if k is None and rotary_cos is not None:
        raise InvalidArgument("rotary_cos and rotary_sin need new keys: k is None")
    if k is not None and cache_seqlens is None:
        raise InvalidArgument("new keys need cache_seqlens, to say where they go")
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        cache_seqlens = torch.full(q.shape[:1], int64("cache_seqlens", cache_seqlens))
    for name, numbers in (
        ("cache_seqlens", cache_seqlens),
        ("cache_batch_idx", cache_batch_idx),
        ("cache_leftpad", cache_leftpad),
    ):
        if numbers is not None:
            check_integers(name, numbers, 1, "[batch]")
            check_rows(name, numbers, q.shape[0])
    if block_table is not None:
        check_integers("block_table", block_table, 2, "[batch, pages]")
    for name, table in (("rotary_cos", rotary_cos), ("rotary_sin", rotary_sin)):
        if table is not None:
            check_tensor(name, table)
            if not table.is_floating_point():
                raise InvalidArgument(f"{name} has dtype {table.dtype}; it must be floating")
    if num_splits is not None:  # the planner decides, and the result is the same
        int64("num_splits", num_splits)
    return_softmax_lse = flag("return_softmax_lse", return_softmax_lse)

    options = Options.of(softmax_scale, causal, window_size, softcap)
    call = Call(q, k, v, options=options).with_modifiers(None, None, alibi_slopes, None)
    layout = cache_seqlens, cache_batch_idx, cache_leftpad, block_table
    rotary = rotary_cos, rotary_sin, flag("rotary_interleaved", rotary_interleaved)
    out, lse = forward_only(
        lambda: with_kvcache(k_cache, v_cache, *layout, *rotary, *call.flatten()),
        *(q, k, v, k_cache, v_cache, rotary_cos, rotary_sin),
    )
    return (out, lse) if return_softmax_lse else out


def attend_to_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    options: Options,
    alibi_slopes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """flash_attn_varlen_func with a block_table."""
    _check_4d("k", k)
    _check_4d("v", v)
    q = prepare("q", q, 3)
    if is_autocast(k):
        q = q.to(k.dtype)
    check_offsets("cu_seqlens_q", cu_seqlens_q)
    check_integers("block_table", block_table, 2, "[sequences, pages]")
    check_rows("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape[0])
    check_rows("block_table", block_table, cu_seqlens_q.shape[0] - 1)
    call = Call(
        q,
        k,
        v,
        cu_q=cu_seqlens_q,
        cu_k=cu_seqlens_k,
        seed=seed_for(q, options, None),
        options=options,
    )
    call = call.with_modifiers(None, None, alibi_slopes, None)
    out, lse = forward_only(lambda: with_blocks(block_table, *call.flatten()), q, k, v)
    return out, lse


def _cast(new: Tensor | None, cache: Tensor) -> Tensor | None:
    return None if new is None else new.to(cache.dtype)


def _check_4d(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor)
    if tensor.dim() != 4:
        raise InvalidArgument(f"{name} has shape {list(tensor.shape)}; it must have 4 axes")


# ---- Attention over pages ----


class Pages(NamedTuple):
    """The pages in row i of the table, laid end to end, hold keys from begins[i] up to ends[i]."""

    table: Tensor  # [sequences, width]; all three are contiguous int64 on the CPU
    begins: Tensor
    ends: Tensor
    size: int

    def in_use(self) -> Tensor:
        """Which entries of the table hold keys. The others may be anything."""
        starts = torch.arange(self.table.shape[1], device="cpu") * self.size
        begins, ends = self.begins[:, None], self.ends[:, None]
        return torch.maximum(starts, begins) < torch.minimum(starts + self.size, ends)

    def check(self, page_count: int, table_name: str) -> None:
        """libattnd checks these too, but Python indexes the cache before that."""
        capacity = self.table.shape[1] * self.size
        wrong = (self.begins < 0) | (self.ends < self.begins) | (self.ends > capacity)
        for i in wrong.nonzero().flatten().tolist():
            raise InvalidArgument(
                f"sequence {i} has its keys in slots {self.begins[i]} to {self.ends[i]} (by "
                f"cache_leftpad and cache_seqlens, or cu_seqlens_k); "
                f"the cache has slots 0 to {capacity}"
            )
        wrong = self.in_use() & ((self.table < 0) | (self.table >= page_count))
        for i, j in wrong.nonzero().tolist():
            raise InvalidArgument(
                f"{table_name} has {self.table[i, j]} for sequence {i}; the cache has entries 0 to "
                f"{page_count - 1}"
            )

    def locate(self, sequences: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The page and the offset in it of each slot, as an index into the cache."""
        return self.table[sequences, slots // self.size], slots % self.size


def _attend_paged(
    transport: Transport, q: Tensor, k: Tensor, v: Tensor, call: Call, pages: Pages
) -> tuple[Tensor, Tensor]:
    """Attends to k and v of [pages, page size, heads, dim]. `pages` must have been checked.

    `call` has the options, and the offsets of a packed q.
    """
    refuse_context_parallel()
    if not (transport.uses_in_place(k) and transport.uses_in_place(v)):
        k, v, pages = _copy_pages_in_use(transport, k, v, pages)
    call = call._replace(q=q, k=k, v=v)
    out, lse = new_outputs(transport.new, q, v)
    keys = lib.Pages(*(x.data_ptr() for x in pages[:3]), *pages.table.shape)
    layout = None if call.cu_q is None else to_host(call.cu_q), ctypes.addressof(keys)
    if report := transport.run(_binding.forward_paged, call, (), (out, lse, None), layout):
        warn_or_raise(report, lambda: _as_packed_call(q, k, v, call, pages))
    return out, lse


def _copy_pages_in_use(
    transport: Transport, k: Tensor, v: Tensor, pages: Pages
) -> tuple[Tensor, Tensor, Pages]:
    """Copies the pages in use to shared memory, for a cache that the daemon cannot map."""
    used = pages.in_use()
    ids, renumbered = pages.table[used].unique(return_inverse=True)
    slots = min(pages.size, int(pages.ends.max())) if len(ids) else pages.size
    copies = [transport.new((len(ids), slots, *x.shape[2:]), x.dtype) for x in (k, v)]
    ids = ids.to(k.device)
    for cache, copy in zip((k, v), copies, strict=True):
        torch.index_select(cache[:, :slots], 0, ids, out=copy)
    table = torch.zeros_like(pages.table).masked_scatter_(used, renumbered)
    return copies[0], copies[1], pages._replace(table=table, size=slots)


def _as_packed_call(q: Tensor, k: Tensor, v: Tensor, call: Call, pages: Pages) -> dict[str, Any]:
    lengths = pages.ends - pages.begins
    cu_k = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    sequences = torch.repeat_interleave(lengths)
    index = pages.locate(
        sequences, torch.arange(len(sequences)) + (pages.begins - cu_k[:-1])[sequences]
    )
    cu_q = torch.arange(len(q) + 1) * q.shape[1] if call.cu_q is None else call.cu_q
    packed = call._replace(q=q.flatten(0, -3), k=k[index], v=v[index], cu_q=cu_q, cu_k=cu_k)
    return packed.as_keywords()


# ---- The operators ----


def _check_caches(k_cache: Tensor, v_cache: Tensor, gpu: int) -> None:
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        _binding.pack_tensor(name, cache, gpu)
        _binding.dtype_code(name, cache.dtype)  # not fp8: these calls have no scales
    if k_cache.shape[:3] != v_cache.shape[:3]:
        raise InvalidArgument(
            f"the cache's keys have shape {list(k_cache.shape)} and its values "
            f"{list(v_cache.shape)}; only the last axis may differ"
        )


def _page_table(batch: int, batch_idx: Tensor | None, block_table: Tensor | None) -> Tensor:
    """A cache without a block_table is one whose pages each hold a whole sequence."""
    if block_table is None:
        return (torch.arange(batch) if batch_idx is None else as_int64(batch_idx))[:, None]
    if batch_idx is None:
        check_rows("block_table", block_table, batch)
        return as_int64(block_table)
    batch_idx = as_int64(batch_idx)
    for index in batch_idx[(batch_idx < 0) | (batch_idx >= len(block_table))].tolist():
        raise InvalidArgument(
            f"cache_batch_idx has {index}; block_table has {len(block_table)} rows"
        )
    return as_int64(block_table)[batch_idx]


def _query_positions(q: Tensor, ends: Tensor, options: Options) -> Tensor:
    """As in flash-attn, queries without a causal mask or a window all sit at the first new key."""
    return ends[:, None] + torch.arange(q.shape[1], device=ends.device) * _is_ordered(options)


def _is_ordered(options: Options) -> bool:
    return options.causal or (options.left, options.right) != (-1, -1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    check_tables("rotary_cos and rotary_sin", cos, sin, x)
    if positions.is_cuda:  # the GPU refuses the call if this changes any
        positions = positions.clamp(0, len(cos) - 1)
    elif positions.numel() and positions.max() >= len(cos):
        raise InvalidArgument(
            f"rotary_cos has {len(cos)} positions, but position {positions.max()} is needed"
        )
    return rotate(x, cos[positions], sin[positions], interleaved)


def _check_new(name: str, new: Tensor, cache: Tensor, rows: Sequence[int]) -> None:
    shape = [*rows, *cache.shape[2:]]
    if new.dtype != cache.dtype or list(new.shape) != shape:
        raise InvalidArgument(
            f"{name} is {new.dtype} {list(new.shape)}; to match q and the cache it must be "
            f"{cache.dtype} {shape}"
        )


def _check_distinct(entries: Tensor, slots: Tensor, size: int, table_name: str) -> None:
    """Refuses two new keys for one slot: one token would attend to the other's key."""
    places = (entries * size + slots).flatten()
    distinct, counts = places.unique(return_counts=True)
    if len(distinct) < len(places):
        entry, slot = divmod(int(distinct[counts > 1][0]), size)
        raise InvalidArgument(
            f"{table_name} sends two new keys to slot {slot} of the cache's entry {entry}"
        )


def _suit_the_gpu(transport: Transport, numbers: Tensors, cos: Tensor | None) -> bool:
    _, batch_idx, _, block_table = numbers
    return (
        can_plan_on_gpu(transport, *numbers)
        and (batch_idx is None or block_table is None)
        and (cos is None or (cos.dim() == 2 and len(cos) > 0))
    )


def _as_int32(numbers: Tensor) -> Tensor:
    """What does not fit stays a value that the GPU refuses."""
    if numbers.dtype == torch.int64:
        numbers = numbers.clamp(_INT32.min, _INT32.max)
    return as_array(numbers, torch.int32)


def _plan_on_gpu(
    transport: Transport,
    k_cache: Tensor,
    v_cache: Tensor,
    call: Any,
    numbers: Tensors,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """Never reads the numbers on the host. It has changed nothing if it raises Unsupported."""
    refuse_context_parallel()
    q, k, v = call[:3]
    ends, batch_idx, begins, block_table = (None if x is None else _as_int32(x) for x in numbers)
    width, max_end = 1, _INT32.max
    if block_table is not None:
        check_rows("block_table", block_table, len(q) if call.cu_q is None else len(call.cu_q) - 1)
        width = block_table.shape[1]
    if cos is not None and sin is not None and ends is not None:
        max_end = len(cos) - max(k.shape[1], q.shape[1] if _is_ordered(call.options) else 1)
        slots = ends[:, None] + torch.arange(k.shape[1], device=ends.device)
        q = _rotate(q, cos, sin, _query_positions(q, ends, call.options), interleaved)
        k = _rotate(k, cos, sin, slots, interleaved)

    arrays = batch_idx if block_table is None else block_table, begins, ends
    if any(x is not None and x.numel() == 0 for x in arrays):  # whose address would be NULL
        raise Unsupported("a plan on the GPU does not work with empty tensors")
    pages = lib.DevicePages(*(x if x is None else x.data_ptr() for x in arrays), width, max_end)
    out, lse = new_outputs(transport.new, q, v_cache)
    cu_q = None if call.cu_q is None else as_array(call.cu_q, call.cu_q.dtype)
    call, layout = call._replace(q=q, k=k_cache, v=v_cache), (cu_q, ctypes.addressof(pages))
    report = transport.run(_binding.forward_device_pages, call, (k, v), (out, lse, None), layout)
    for cache in (k_cache, v_cache):
        if k is not None and not cache.is_inference():
            torch.autograd.graph.increment_version(cache)
    if report:
        warn_or_raise(report)
    return out, lse


def _kvcache_kernel(
    k_cache: Tensor,
    v_cache: Tensor,
    seqlens: Tensor | None,
    batch_idx: Tensor | None,
    leftpad: Tensor | None,
    block_table: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    *rest: Any,
) -> tuple[Tensor, Tensor]:
    call = Call.unflatten((q, k, v, *rest))
    transport = default_transport(q.get_device())
    _check_caches(k_cache, v_cache, transport.gpu)
    for name, tensor in (("k", k), ("v", v), ("rotary_cos", cos), ("rotary_sin", sin)):
        check_device(name, tensor, transport.gpu)
    batch, size = len(q), k_cache.shape[1]
    if k is not None and v is not None:
        _check_new("k", k, k_cache, (batch, k.shape[1]))
        _check_new("v", v, v_cache, (batch, k.shape[1]))
    numbers = seqlens, batch_idx, leftpad, block_table
    if _suit_the_gpu(transport, numbers, cos):
        try:
            return _plan_on_gpu(transport, k_cache, v_cache, call, numbers, cos, sin, interleaved)
        except Unsupported as error:
            refuse_capture("this call", str(error))

    table = _page_table(batch, batch_idx, block_table)
    begins = table.new_zeros(batch) if leftpad is None else as_int64(leftpad)
    ends = table.new_full([batch], table.shape[1] * size) if seqlens is None else as_int64(seqlens)
    table_name = "block_table" if block_table is not None else "cache_batch_idx"
    pages = Pages(table.contiguous(), begins, ends, size)
    # In a left-padded prefill the first new keys are padding: written, but not attended to.
    added = 0 if k is None else k.shape[1]
    padded = (ends >= 0) & (ends < begins) & (begins <= ends + added)
    pages._replace(begins=begins.where(~padded, ends)).check(len(k_cache), table_name)
    if k is None or v is None:
        return _attend_paged(transport, q, k_cache, v_cache, call, pages)

    if q.is_cuda:
        refuse_capture("new keys whose slots are on the CPU", "pass all the numbers on the GPU")
    pages = pages._replace(ends=ends + added)
    pages._replace(begins=ends).check(len(k_cache), table_name)
    slots = ends[:, None] + torch.arange(k.shape[1])
    if cos is not None and sin is not None:
        q = _rotate(q, cos, sin, _query_positions(q, ends, call.options), interleaved)
        k = _rotate(k, cos, sin, slots, interleaved)

    index = pages.locate(torch.arange(batch)[:, None], slots)
    _check_distinct(*index, size, table_name)
    overwritten = k_cache[index], v_cache[index]
    try:
        k_cache[index], v_cache[index] = k, v
        return _attend_paged(transport, q, k_cache, v_cache, call, pages)
    except BaseException:  # a call that fails changes nothing
        k_cache[index], v_cache[index] = overwritten
        raise


def _fake_kvcache(_k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    q = rest[7]  # after the layout and the rotary arguments, as in _kvcache_kernel
    return new_outputs(fake_allocator(q), q, v_cache)


def _blocks_kernel(
    table: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    call = Call.unflatten((q, k, v, *rest))
    assert call.cu_k is not None
    transport = default_transport(q.get_device())
    _check_caches(k, v, transport.gpu)
    if can_plan_on_gpu(transport, call.cu_q, call.cu_k, table):
        numbers = call.cu_k.long().diff(), None, None, table
        try:
            return _plan_on_gpu(transport, k, v, call._replace(k=None, v=None), numbers)
        except Unsupported as error:
            refuse_capture("this call", str(error))
    lengths = as_int64(call.cu_k).diff()
    pages = Pages(as_int64(table), torch.zeros_like(lengths), lengths, k.shape[1])
    pages.check(len(k), "block_table")
    return _attend_paged(transport, q, k, v, call, pages)


def _fake_blocks(
    _table: Tensor, q: Tensor, _k: Tensor, v: Tensor, *_: Any
) -> tuple[Tensor, Tensor]:
    return new_outputs(fake_allocator(q), q, v)


with_kvcache = define(
    "with_kvcache(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? seqlens, Tensor? batch_idx, "
    "Tensor? leftpad, Tensor? block_table, Tensor? cos, Tensor? sin, bool interleaved, "
    f"{SCHEMA.replace('Tensor k, Tensor v', 'Tensor? k, Tensor? v')}) -> (Tensor, Tensor)",
    _kvcache_kernel,
    _fake_kvcache,
)
with_blocks = define(
    f"with_blocks(Tensor block_table, {SCHEMA}) -> (Tensor, Tensor)", _blocks_kernel, _fake_blocks
)
