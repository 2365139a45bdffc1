"""Forks four ranks, which check attention on DTensors against the same call on whole tensors."""

import functools
import sys

import pytest
import torch
import torch._dynamo  # once, before the fork
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import attnd
from attnd import scaled_dot_product_attention as sdpa
from modules import random, with_gradients

RANKS = 4
WHOLE = Replicate()


def check(function, mesh, inputs, placements, out=None):
    """A placement of None leaves a plain tensor. Given `out`, forward must exchange nothing."""
    pairs = zip(inputs, placements, strict=True)
    sharded = [x if each is None else distribute_tensor(x, mesh, each) for x, each in pairs]
    results = with_gradients(function, *sharded)
    whole = [x.full_tensor() if isinstance(x, DTensor) else x for x in results]
    assert_close(whole, with_gradients(function, *inputs), atol=1e-5, rtol=1e-5)
    if out:
        with CommDebugMode() as exchanges:
            assert list(function(*sharded).placements) == out
        assert exchanges.get_total_counts() == 0


def qkv(batch, heads, kv_heads):
    return random((batch, heads, 8, 4), (batch, kv_heads, 12, 4), (batch, kv_heads, 12, 6))


def check_sdpa(line, square):
    grouped = functools.partial(sdpa, enable_gqa=True, is_causal=True)
    by_batch, by_head = [Shard(0)], [Shard(1)]
    for sizes in ((4, 8, 4), (4, 7, 7)):
        check(grouped, line, qkv(*sizes), [by_head] * 3, by_head)
    for batch in (4, 5, 1):  # some ranks get fewer sequences, or none
        check(grouped, line, qkv(batch, 2, 1), [by_batch] * 3, by_batch)
    check(grouped, line, qkv(2, 8, 1), [by_head, [WHOLE], [WHOLE]], by_head)
    check(grouped, line, qkv(2, 8, 4), [[WHOLE], by_head, [WHOLE]], by_head)
    for sizes in ((2, 8, 2), (2, 12, 6), (2, 3, 3)):  # these heads do not split
        check(grouped, line, qkv(*sizes), [by_head] * 3)
    check(grouped, line, qkv(4, 4, 4), [[Shard(2)]] * 3)
    check(grouped, line, qkv(4, 4, 4), [by_batch, by_head, [Shard(3)]])
    for placements in ([Shard(0), Shard(1)], [Shard(1), Shard(1)], [WHOLE, Shard(0)]):
        check(grouped, square, qkv(4, 8, 4), [placements] * 3, placements)
        for shape in ((8, 12), (4, 1, 1, 12), (1, 8, 8, 12)):
            inputs = *qkv(4, 8, 8), torch.randn(shape)
            check(sdpa, square, inputs, [*[placements] * 3, [WHOLE] * 2], placements)
    check(sdpa, line, random(*[(4, 5, 8)] * 3), [by_batch] * 3, by_batch)
    check(sdpa, line, random(*[(4, 2, 3, 5, 8)] * 3), [by_batch] * 3, by_batch)

    x = torch.randn(2, 4, 5, 8)
    partial = DTensor.from_local(x / RANKS, line, [Partial()])
    assert_close(sdpa(partial, partial, partial).full_tensor(), sdpa(x, x, x))


def check_attention(line, square):
    def general(q, k, v, bias, sinks, slopes, **offsets):
        options = {"bias": bias, "sinks": sinks, "alibi_slopes": slopes.detach()}
        out, lse = attnd.attention(q, k, v, return_lse=True, **options, **offsets)
        return out * lse.mT[..., None]

    inputs = random((2, 5, 4, 8), (2, 7, 2, 8), (2, 7, 2, 6), (2, 1, 5, 7), (4,), (2, 4))
    both = [Shard(0), Shard(2)]
    rest = [Shard(0), WHOLE], [WHOLE, Shard(0)], [WHOLE] * 2
    check(general, square, inputs, [both, both, both, *rest], both)
    check(general, square, inputs, [both, both, both, None, None, None], both)

    offsets = torch.tensor([0, 2, 8])
    packed = functools.partial(general, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    inputs = random(*[(8, 4, 8)] * 3, (2, 4, 1, 6), (4,), (4,))
    check(packed, line, inputs, [*[[Shard(1)]] * 3, None, None, None], [Shard(1)])
    check(packed, line, inputs, [*[[Shard(0)]] * 3, None, None, None])


def check_dropout(square):
    for seed in (0, dist.get_rank()):  # whether or not the ranks' generators agree
        torch.manual_seed(seed)
        zeros, identity = (
            DTensor.from_local(x, square, [WHOLE, Shard(1)])
            for x in (torch.zeros(1, 1, 16, 1), torch.eye(16)[None, None])
        )
        out = sdpa(zeros, zeros, identity.requires_grad_(), dropout_p=0.5)
        (dv,) = torch.autograd.grad(out, identity, identity)
        assert torch.equal(dv.to_local().mT, out.to_local())
        weights = [torch.empty(1, 1, 16, 16) for _ in range(RANKS)]
        dist.all_gather(weights, out.to_local().detach())
        assert [torch.equal(weights[0], x) for x in weights] == [True, False, True, False]


def check_refusals(line, square):
    x = torch.ones(8, 4, 5, 8)
    sharded = distribute_tensor(x, line, [Shard(0)])
    with pytest.raises(attnd.InvalidArgument, match="must all be DTensors"):
        sdpa(sharded, x, x)
    with pytest.raises(attnd.InvalidArgument, match="several meshes"):
        sdpa(sharded, sharded, distribute_tensor(x, square, [WHOLE] * 2))
    with pytest.raises(attnd.InvalidArgument, match="bias has shape"):  # that of a rank's part
        attnd.attention(sharded, sharded, sharded, bias=torch.ones(2, 1, 4, 4))


def check_compiled(line):
    compiled = torch.compile(sdpa, backend="aot_eager", fullgraph=True)
    sharded = [distribute_tensor(x, line, [Shard(1)]) for x in qkv(2, 4, 4)]
    results, expected = (
        [x.to_local() for x in with_gradients(f, *sharded)] for f in (compiled, sdpa)
    )
    assert_close(results, expected)


def run(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    line, square = init_device_mesh("cpu", (RANKS,)), init_device_mesh("cpu", (2, 2))
    torch.manual_seed(0)
    check_sdpa(line, square)
    check_attention(line, square)
    check_refusals(line, square)
    check_compiled(line)
    check_dropout(square)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (sys.argv[1],), RANKS, start_method="fork")
