"""Attention on DTensors: each rank attends to its own sequences or heads.

torch.distributed.tensor is slow to import, so it is imported only once a DTensor has come.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnd._call import Call
from attnd._errors import InvalidArgument

_BATCH, _HEADS = 0, 1  # what an axis of the mesh splits, as an index into a tensor's two axes
_SEED_STEP = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio, which spreads small numbers

Splits = list[int | None]  # for each axis of the mesh
Axis = int | None  # a tensor's, if it is split along that
Axes = tuple[Axis, Axis]  # for the batch and the heads


def is_dtensor(value: object) -> bool:
    return value is not None and hasattr(value, "device_mesh")


def attend_sharded(
    call: Any, with_lse: bool, attend: Callable[[Call, bool], tuple[Tensor, Any]]
) -> tuple[Tensor, Any]:
    """Any placement but by batch or by head is replicated first, as PyTorch's attention does."""
    mesh = _mesh(call)
    call.check_shapes()  # a shard of a wrong size might broadcast
    packed = call.cu_q is not None
    batch_axis, head_axis = None if packed else 0, call.head_axis()
    splits = _splits(call, mesh, (batch_axis, head_axis))
    sizes = call.q.shape[0], call.q.shape[head_axis]

    def local(x: Any, batch: Axis, heads: Axis) -> Any:
        """An axis that broadcasts stays whole."""
        if x is None:
            return None
        if batch is not None and x.shape[batch] != sizes[_BATCH]:
            batch = None
        if heads is not None and x.shape[heads] == 1:
            heads = None
        return _local(x, mesh, splits, (batch, heads))

    out, lse = attend(
        Call(
            local(call.q, batch_axis, head_axis),
            local(call.k, batch_axis, head_axis),
            local(call.v, batch_axis, head_axis),
            local(call.mask, batch_axis, 1),
            local(call.bias, batch_axis, 1),
            local(call.slopes, batch_axis, 1),
            local(call.sinks, None, 0),
            call.cu_q.full_tensor() if is_dtensor(call.cu_q) else call.cu_q,
            call.cu_k.full_tensor() if is_dtensor(call.cu_k) else call.cu_k,
            None if call.seed is None else _local_seed(call.seed, mesh, splits),
            call.options,
        ),
        with_lse,
    )
    out = _from_local(out, mesh, splits, (batch_axis, head_axis), sizes)
    if not with_lse:
        return out, None
    return out, _from_local(lse, mesh, splits, (batch_axis, lse.dim() - 2), sizes)


def _mesh(call: Any) -> Any:
    if not (is_dtensor(call.q) and is_dtensor(call.k) and is_dtensor(call.v)):
        raise InvalidArgument("the call has a DTensor, so q, k and v must all be DTensors")
    mesh = call.q.device_mesh
    if any(is_dtensor(x) and x.device_mesh != mesh for x in call.tensors()):
        raise InvalidArgument("the call's DTensors are on several meshes; they must be on one")
    return mesh


def _splits(call: Any, mesh: Any, axes: tuple[Axis, int]) -> Splits:
    """Follows the first of q, k and v that is sharded by batch or by head."""
    from torch.distributed.tensor import Shard

    heads, kv_heads = call.q.shape[axes[_HEADS]], call.k.shape[axes[_HEADS]]
    splits: Splits = []
    head_shards = 1
    for i in range(mesh.ndim):
        found = [
            split
            for x in (call.q, call.k, call.v)
            for split, axis in enumerate(axes)
            if axis is not None and x.placements[i] == Shard(axis)
        ]
        split = found[0] if found else None
        if split == _HEADS and _can_split_heads(heads, kv_heads, head_shards, mesh.size(i)):
            head_shards *= mesh.size(i)
        elif split == _HEADS:
            split = None
        splits.append(split)
    return splits


def _can_split_heads(heads: int, kv_heads: int, shards: int, ranks: int) -> bool:
    """Whether each of so many shards splits again, so that every rank has heads, and their keys."""
    if kv_heads not in (1, heads):
        return kv_heads % (shards * ranks) == 0
    is_last_empty = (heads + ranks - 1) // ranks * (ranks - 1) >= heads
    return heads % (shards * ranks) == 0 or (shards == 1 and not is_last_empty)


def _placements(splits: Splits, axes: Axes, if_whole: Any) -> list[Any]:
    """`if_whole` is for where the call is split, and this tensor is not."""
    from torch.distributed.tensor import Replicate, Shard

    placements: list[Any] = []
    for split in splits:
        axis = None if split is None else axes[split]
        placements.append(
            Replicate() if split is None else if_whole if axis is None else Shard(axis)
        )
    return placements


def _local(x: Any, mesh: Any, splits: Splits, axes: Axes) -> Any:
    """This rank's part. A plain tensor counts as replicated."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    if not is_dtensor(x):
        x = DTensor.from_local(x, mesh, [Replicate() for _ in splits], run_check=False)
    placements = _placements(splits, axes, Replicate())
    if tuple(placements) != x.placements:
        x = x.redistribute(mesh, placements)
    return x.to_local(grad_placements=_placements(splits, axes, Partial()))


def _from_local(x: Tensor, mesh: Any, splits: Splits, axes: Axes, sizes: tuple[int, int]) -> Tensor:
    from torch.distributed.tensor import DTensor

    placements = _placements(splits, axes, None)
    shape, shards = list(x.shape), [1, 1]
    for i, split in enumerate(splits):
        if split is not None and (axis := axes[split]) is not None:
            shape[axis], shards[split] = sizes[split], shards[split] * mesh.size(i)
    if sizes[_BATCH] % shards[_BATCH] == 0 and sizes[_HEADS] % shards[_HEADS] == 0:
        return DTensor.from_local(x, mesh, placements, run_check=False)
    strides = [1]
    for size in shape[:0:-1]:
        strides = [size * strides[0], *strides]
    return DTensor.from_local(
        x.contiguous(), mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
    )


def _local_seed(seed: Tensor, mesh: Any, splits: Splits) -> Tensor:
    """Ranks with the same shard must drop the same weights, and ranks with others must not."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    shard = 0
    for i, split in enumerate(splits):
        if split is not None:
            shard = shard * mesh.size(i) + mesh.get_local_rank(i)
    if None in splits:  # the ranks' generators may differ
        placements = [Partial("max") if split is None else Replicate() for split in splits]
        seed = DTensor.from_local(seed, mesh, placements, run_check=False).full_tensor()
    return seed ^ (shard * _SEED_STEP % (1 << 63))
