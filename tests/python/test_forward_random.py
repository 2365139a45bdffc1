"""Stateless calls of random shapes, layouts and options agree with fp64."""

import random
from itertools import accumulate

import pytest
import torch

import attnd
import oracle
from workloads import HEAD_DIMS, scattered, varlen

SEEDS = range(20)


def draw_length(rng):
    return rng.choice((0, 1, 2, rng.randrange(20), rng.randrange(70), rng.randrange(200)))


def draw_tensors(rng, q_rows, kv_rows, dtype):
    kv_heads, group = rng.choice((1, 2, 3)), rng.choice((1, 1, 2, 7))
    dim = rng.choice(HEAD_DIMS)
    v_dim = rng.choice((dim, rng.choice(HEAD_DIMS)))
    stored_heads = rng.choice((kv_heads, kv_heads, 1))  # 1 gives a head stride of 0
    k, v = (
        scattered(rng, (*kv_rows, stored_heads, size), dtype).expand(*kv_rows, kv_heads, size)
        for size in (dim, v_dim)
    )
    return scattered(rng, (*q_rows, kv_heads * group, dim), dtype), k, v


def draw_options(rng):
    return {
        "causal": rng.random() < 0.5,
        "window_size": [rng.choice((-1, -1, 0, rng.randrange(80))) for _ in range(2)],
        "softmax_scale": rng.choice((None, None, 0.125, -0.05, 0.0)),
    }


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_dense_batches(every_path, dtype):
    for seed in SEEDS:
        rng = random.Random(f"dense {dtype} {seed}")
        batch = rng.randint(1, 3)
        q, k, v = draw_tensors(rng, (batch, draw_length(rng)), (batch, draw_length(rng)), dtype)
        options = draw_options(rng)
        print(seed, q.shape, k.shape, v.shape, options)
        out, lse, _ = attnd.flash_attn_func(q, k, v, **options, return_attn_probs=True)
        oracle.check_dense(q, k, v, out, lse, **options)


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_packed_batches(every_path, dtype):
    for seed in SEEDS:
        rng = random.Random(f"packed {dtype} {seed}")
        count = rng.randrange(6)
        cu_q, cu_k = (
            list(accumulate((draw_length(rng) for _ in range(count)), initial=rng.choice((0, 2))))
            for _ in range(2)
        )
        spare = rng.choice((0, 3))
        q, k, v = draw_tensors(rng, (cu_q[-1] + spare,), (cu_k[-1] + spare,), dtype)
        options = draw_options(rng)
        print(seed, cu_q, cu_k, q.shape, k.shape, v.shape, options)
        out, lse, _ = varlen(q, k, v, cu_q, cu_k, **options, return_attn_probs=True)
        oracle.check_packed(q, k, v, cu_q, cu_k, out, lse, **options)


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_contexts_long_enough_to_be_split(every_path, dtype):
    q = torch.randn(4, 4, 32).to(dtype)
    k, v = torch.randn(2, 14000, 2, 32).to(dtype)
    offsets = [0, 1, 4], [0, 9001, 14000]
    for window in (-1, 4500):
        options = {"causal": True, "window_size": (window, -1)}
        out, lse, _ = varlen(q, k, v, *offsets, **options, return_attn_probs=True)
        oracle.check_packed(q, k, v, *offsets, out, lse, **options)


@pytest.mark.parametrize(
    ("dtype", "qk_size", "v_size"),
    [
        (torch.float32, 1e4, 1),
        (torch.float32, 1, 1e30),
        (torch.float32, 1e-20, 1e-30),
        (torch.float16, 100, 1),
        (torch.float16, 1, 1e4),
        (torch.bfloat16, 1e15, 1),
        (torch.bfloat16, 1, 1e30),
    ],
    ids=str,
)
def test_inputs_of_any_magnitude(every_path, dtype, qk_size, v_size):
    q, k, v = ((torch.randn(1, 70, 2, 40) * size).to(dtype) for size in (qk_size, qk_size, v_size))
    for scale in (None, -0.2):
        out = attnd.flash_attn_func(q, k, v, softmax_scale=scale, causal=True)
        oracle.check_dense(q, k, v, out, softmax_scale=scale, causal=True, near_one=False)


def test_the_same_bits_whatever_the_threads_transport_and_neighbours(start_daemon, use):
    q, k, v = torch.randn(3, 9000, 2, 32)
    use(start_daemon("--threads", "1").unix)
    alone = varlen(q[:40], k[:8000], v[:8000], [0, 40], [0, 8000], causal=True)
    use(start_daemon("--threads", "5").tcp)
    together = varlen(q[:300], k, v, [0, 40, 41, 300], [0, 8000, 8500, 9000], causal=True)
    assert torch.equal(together[:40], alone)


@pytest.mark.parametrize("flaw", [float("nan"), float("inf"), 1e-3])
def test_the_oracle_notices_one_wrong_element(client, flaw):
    q, k, v = torch.randn(3, 1, 9, 2, 16)
    out = attnd.flash_attn_func(q, k, v)
    out[0, 4, 1, 7] += flaw
    with pytest.raises(AssertionError):
        oracle.check_dense(q, k, v, out)
