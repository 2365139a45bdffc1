"""Packed calls in the worker whose offsets are on the GPU, and so are checked and planned there.

Like test_device_torch.py, it needs a GPU and TEST_REAL_GPU=1, or test_device_emulated.py.
"""

import itertools
import math
import os
from functools import partial
from pathlib import Path

import pytest
import torch

import attnd
import emulator
import oracle
from drawing import seeded
from test_device_local import (  # noqa: F401 (the fixture)
    assert_same_bits,
    local,
    moved,
    needs_emulator,
    planned_on_the_host,
)
from test_device_torch import BF16, FP16, GPU, reports_of, small
from test_torch_graphs import captured

INPUTS = "q", "k", "v", "bias", "sinks"


def offsets_of(lengths, first=0, dtype=torch.int32):
    return torch.tensor([*itertools.accumulate(lengths, initial=first)], dtype=dtype)


def packed(cu_q, cu_k, spare=0, dtype=BF16, heads=2, kv_heads=1, dim=16):
    """The arguments of a call on the GPU. Its rows outside the offsets hold NaN."""

    def rows(offsets, count):
        x = torch.full((int(offsets[-1]) + spare, count, dim), math.nan)
        x[offsets[0] : offsets[-1]].normal_()
        return x.to(dtype).to(GPU)

    return {"q": rows(cu_q, heads), "k": rows(cu_k, kv_heads), "v": rows(cu_k, kv_heads)}


def train(arguments, cu_q, cu_k):
    """out, lse and the gradients."""
    inputs = {
        name: arguments[name].detach().requires_grad_() for name in INPUTS if name in arguments
    }
    out, lse = attnd.attention(
        **arguments | inputs, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, return_lse=True
    )
    return out.detach(), lse.detach(), *torch.autograd.grad(out, [*inputs.values()], out.detach())


def in_a_graph(function, *arguments):
    """A capture would refuse a plan on the host."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function(*arguments)
    graph.replay()
    return results


def assert_plans_agree(arguments, cu_q, cu_k):
    there = cu_q.to(GPU)
    results = in_a_graph(train, arguments, there, there if cu_k is cu_q else cu_k.to(GPU))
    assert_same_bits(results, train(arguments, cu_q, cu_k))


def draw_call(rng):
    count, kv_heads, group = rng.randint(1, 4), rng.randint(1, 2), rng.choice([1, 2, 3])
    heads, dtype = kv_heads * group, rng.choice(oracle.DTYPES)

    def draw_offsets(lengths):
        integers = rng.choice([torch.int32, torch.int64])
        return offsets_of(rng.choices(lengths, k=count), rng.choice([0, 0, 3]), integers)

    cu_q = draw_offsets([0, 1, 5, 17, 128 // group, 128 // group + 1])
    cu_k = cu_q if rng.random() < 0.4 else draw_offsets([0, 1, 9, 70, 130])
    arguments = packed(cu_q, cu_k, rng.choice([1, 20]), dtype, heads, kv_heads, rng.choice([8, 20]))
    arguments |= {
        "causal": rng.random() < 0.5,
        "align": rng.choice(["bottom-right", "top-left"]),
        "window_size": rng.choice([(-1, -1), (-1, -1), (5, 0), (40, 2)]),
        "softcap": rng.choice([0, 0, 5]),
    }
    scores = (
        rng.choice([1, count]),
        1,
        max(int(cu_q.diff().max()), 1),
        max(int(cu_k.diff().max()), 1),
    )
    for option in (
        {"dropout_p": 0.3, "dropout_seed": 7},
        {"alibi_slopes": torch.rand(count, heads).to(GPU)},
        {"sinks": torch.randn(heads).to(GPU)},
        {"mask": (torch.rand(scores) < 0.7).to(GPU)},
        {"bias": torch.randn(scores).to(GPU)},
    ):
        arguments |= option if rng.random() < 0.2 else {}
    return arguments, cu_q, cu_k


def test_any_options_give_the_bits_of_the_hosts_plan():
    for rng in seeded("offsets on the GPU", 20):
        assert_plans_agree(*draw_call(rng))


@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        pytest.param([1, 70, 0, 9, 1], [2100, 30, 5, 1030, 0], id="split-KV beside a prefill"),
        pytest.param([150, 3, 0, 65], None, id="several tiles"),
        pytest.param([], None, id="no sequences"),
    ],
)
def test_ragged_batches_give_the_bits_of_the_hosts_plan(queries, keys):
    cu_q = offsets_of(queries)
    cu_k = cu_q if keys is None else offsets_of(keys)
    assert_plans_agree(packed(cu_q, cu_k, spare=2) | {"causal": True}, cu_q, cu_k)


def test_more_sequences_than_the_planner_takes_at_once():
    cu = offsets_of([i % 3 * (i % 40 < 3) for i in range(1100)])
    arguments = packed(cu, cu, dtype=torch.float32, heads=1, dim=4)
    on_host, on_gpu = (
        attnd.attention(**arguments, cu_seqlens_q=x, cu_seqlens_k=x) for x in (cu, cu.to(GPU))
    )
    assert_same_bits(on_gpu, on_host)


def train_and_wait(arguments, offsets):
    results = train(arguments, offsets, offsets)
    attnd.synchronize()
    return results


def test_a_nan_in_one_sequence_reaches_no_other_and_is_reported_as_its_own():
    cu = offsets_of([70, 70, 70])
    arguments = packed(cu, cu)
    for x in arguments.values():
        x[70:140] = math.nan
    reports = []
    for offsets in (cu, cu.to(GPU)):
        with pytest.warns(attnd.NonFiniteWarning) as caught:
            out, _, *gradients = train_and_wait(arguments, offsets)
        reports.append([each.message.report for each in caught])
        for x in (out, *gradients):
            assert torch.cat([x.cpu()[:70], x.cpu()[140:]]).isfinite().all()
    assert [(x.tensor, x.sequence) for x in reports[0]] == [("out", 1), ("dq", 1)]
    assert reports[1] == reports[0]


def flash_step(qkv, cu):
    out = attnd.flash_attn_varlen_qkvpacked_func(qkv, cu, 1, causal=True)  # a false max_seqlen
    return out.detach(), *torch.autograd.grad(out, qkv, out)


def new_qkv():
    return torch.randn(150, 3, 1, 16).to(FP16).to(GPU).requires_grad_()


def test_a_captured_training_step_reads_the_offsets_at_each_replay():
    qkv, static = new_qkv(), offsets_of([50, 50, 50]).to(GPU)
    graph, results = captured(lambda: flash_step(qkv, static))
    for lengths in ([150, 0, 0], [1, 131, 4], [0, 0, 0], [20, 30, 7]):
        static.copy_(cu := offsets_of(lengths))
        graph.replay()
        assert_same_bits(results, flash_step(qkv, cu))
        assert not any(x.cpu()[sum(lengths) :].any() for x in results)


@needs_emulator
@pytest.mark.parametrize("layout", ["int32", "int64", "strided"])
def test_an_eager_training_step_does_not_wait(layout):
    qkv, cu = new_qkv(), offsets_of([135, 9], dtype=torch.int64)
    there = {"int32": cu.int(), "int64": cu, "strided": cu.repeat_interleave(2)}[layout].to(GPU)
    there = there[::2] if layout == "strided" else there
    expected = flash_step(qkv, cu)
    with emulator.counting() as counts:
        results = flash_step(qkv, there)
    assert counts.host_waits == 0
    assert_same_bits(results, expected)


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("q", [-1, 4, 9], r"\[0\] is -1; offsets must not be negative"),
        ("k", [0, 4, 3], r"\[2\] is 3; offsets must not decrease"),
        ("q", [0, 5, 10], r"\[2\] is 10, but q has only 9 rows"),
        ("k", [4, 4, 10], r"\[2\] is 10, but k has only 9 rows"),
        ("k", [0, 4, 9 + (1 << 32)], r"\[2\] is 4294967305, but k"),
        ("q", [0, 7, 9], r"\[1\] is 7; .* longer than the mask or the bias"),
    ],
)
def test_a_bad_offset_gives_nan_and_is_raised_once_later(monkeypatch, name, values, words):
    good = offsets_of([4, 5], dtype=torch.int64)
    arguments = packed(good, good)
    arguments |= {"bias": torch.randn(6, 6).to(GPU), "sinks": torch.randn(2).to(GPU)}
    offsets = {"q": good, "k": good} | {name: torch.tensor(values)}
    cu_q, cu_k = (x.to(GPU) for x in offsets.values())
    for later_call in (attnd.synchronize, lambda: attnd.attention(*small())):
        results = in_a_graph(train, arguments, cu_q, cu_k)
        assert [x.cpu().isnan().all() for x in results] == [True] * 7
        with pytest.raises(
            attnd.InvalidArgument, match=f"earlier call .* cu_seqlens_{name}{words}"
        ):
            later_call()
        later_call()
    monkeypatch.setenv("ATTND_STRICT", "1")
    with pytest.raises(attnd.InvalidArgument, match=r"^(?!an earlier call)"):
        train(arguments, cu_q, cu_k)


def test_what_the_gpu_cannot_plan_goes_to_the_host_or_says_why_not():
    q = torch.ones(1, 1, 8).to(GPU)
    k, cu = q.expand(1 << 25, 1, 8), torch.tensor([0, 1]).to(GPU)
    call = partial(attnd.flash_attn_varlen_func, q, k, k, cu, cu, 1, 1)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        cu.add_(0)
        with pytest.raises(attnd.Unsupported, match=r"cannot capture this call; .* 2\^24 keys"):
            call()
    assert call().cpu().eq(1).all()


def test_every_family_has_passed_this_workers_check():
    """Else the tests here would have run on the others alone. Only a full pass is remembered."""
    attnd.attention(*small())
    assert list(Path(os.environ["XDG_CACHE_HOME"]).glob("attnd/checked-*"))


@needs_emulator
def test_a_worker_drops_a_family_whose_plan_on_the_gpu_fails(tmp_path):
    worker = """
        x, cu = torch.ones(130, 1, 16).half().cuda(), torch.tensor([0, 130]).cuda()
        out = attnd.flash_attn_varlen_func(x, x, x, cu, cu, 130, 130)
        print(json.dumps(out.cpu().unique().tolist()))
    """
    settings = {"EMU_CHIP": "sm_90", "ATTND_CUDA_KERNELS": "wgmma+general", "EMU_WRONG": "plan_tma"}
    reports, errors = reports_of(worker, XDG_CACHE_HOME=str(tmp_path), **settings)
    assert "the wgmma kernels failed their check on cuda:0" in errors
    assert "a plan on the GPU" in errors
    assert reports == [(1,)]


# With pages


def paged(size, lengths):
    """k, v and a table. The slots that hold no key are NaN, and unused entries are -1."""
    width = math.ceil(max(lengths) / size) + 1
    table = torch.randperm(len(lengths) * width).view(-1, width)
    used = torch.arange(width * size) < torch.tensor(lengths)[:, None]
    pools = torch.empty(2, table.numel(), size, 1, 16, dtype=BF16)
    slots = torch.randn(2, *used.shape, 1, 16).where(used[..., None, None], math.nan)
    pools[:, table.flatten()] = slots.view(pools.shape).to(BF16)
    return *pools, table.where(used[:, ::size], -1).int()


def attend_to_pages(q, k, v, cu_q, cu_k, table):
    return attnd.flash_attn_varlen_func(
        q, k, v, cu_q, cu_k, 1, 1, causal=True, return_attn_probs=True, block_table=table
    )[:2]


@pytest.mark.parametrize("size", [16, 7])
def test_a_paged_batch_of_prefills_and_decodes_gives_the_bits_of_the_hosts_plan(size):
    lengths = [1100, 420, 0, 20]
    numbers = offsets_of([1, 70, 2, 20]), offsets_of(lengths)
    k, v, table = paged(size, lengths)
    tensors = torch.randn(95, 2, 16).to(BF16).to(GPU), k.to(GPU), v.to(GPU)
    results = in_a_graph(attend_to_pages, *tensors, *(x.to(GPU) for x in (*numbers, table)))
    assert_same_bits(results, attend_to_pages(*tensors, *numbers, table))


@pytest.mark.parametrize(
    ("cu_q", "cu_k", "words"),
    [
        ([0, 70, 73], [0, 20, 23], r"cu_seqlens_q\[2\] is 73"),
        ([0, 70, 72], [0, 20, 19], "cu_seqlens_k has -1 for sequence 1"),
        ([0, 70, 72], [0, 49, 52], "cu_seqlens_k has 49 for sequence 0"),
        ([0, 70, 72], [0, 20, 37], "block_table has -1 for sequence 1"),
    ],
)
def test_a_bad_number_of_a_paged_batch_gives_nan_and_is_raised_later(cu_q, cu_k, words):
    k, v, table = paged(16, [20, 3])
    arguments = torch.randn(72, 2, 16).to(BF16), k, v, torch.tensor(cu_q), torch.tensor(cu_k), table
    for result in attend_to_pages(*(x.to(GPU) for x in arguments)):
        assert result.cpu().isnan().all()
    with pytest.raises(attnd.InvalidArgument, match=f"an earlier call .* {words}"):
        attnd.synchronize()


def test_a_prefill_into_a_kv_cache_is_planned_on_the_gpu():
    q, k, v = torch.randn(3, 2, 130, 1, 16).to(BF16)
    k_cache, v_cache, table = paged(16, [430, 151])
    arguments = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "causal": True}
    arguments |= {"block_table": table, "cache_seqlens": torch.tensor([300, 21])}
    arguments["cache_leftpad"] = torch.tensor([32, 5])
    there = moved(arguments)
    results = in_a_graph(partial(attnd.flash_attn_with_kvcache, **there, return_softmax_lse=True))
    assert_same_bits(results, planned_on_the_host(arguments)[:2])


def test_a_prefill_whose_second_sequence_is_unaligned_gives_the_bits_of_the_hosts_plan():
    """The first sequence suits TMA, and the others' tensor maps are made from its own."""
    q = torch.randn(2, 130 * 16 + 1).to(BF16).to(GPU)[:, :-1].view(2, 130, 1, 16)
    k, v, table = paged(16, [130, 140])
    call = partial(attnd.flash_attn_with_kvcache, q, k.to(GPU), v.to(GPU))
    numbers = {"block_table": table, "cache_seqlens": torch.tensor([130, 140])}
    assert_same_bits(in_a_graph(partial(call, **moved(numbers))), call(**numbers))


# With over 1 GiB of workspace


def test_only_a_captured_call_takes_a_huge_workspace():
    """128 rows with 2^23 slots have 2^20 partial results, each of over 1 KiB."""
    q = torch.randn(1, 1, 128, 256).to(BF16).to(GPU)
    cache = torch.randn(1, 1, 1, 256).to(BF16).to(GPU).expand(1, 1 << 23, 1, 256)
    call, lengths = partial(attnd.flash_attn_with_kvcache, q, cache, cache), torch.tensor([5])
    captured_call = partial(call, cache_seqlens=lengths.to(GPU))
    assert_same_bits(in_a_graph(captured_call), call(cache_seqlens=lengths))
    with pytest.raises(attnd.InvalidArgument, match=r"^(?!an earlier call)"):  # the host's check
        call(cache_seqlens=(-lengths).to(GPU))
