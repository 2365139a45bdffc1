"""Promises 1 to 6 of docs/contract.md, on seeded random problems."""

import math
from dataclasses import replace
from itertools import product

import pytest
import torch

import attnd
import oracle
from daemons import hurried, memory_bytes, needs_plain_allocator
from drawing import changed, draw_problem, seeded
from guarded import assert_same_bits, attend, run, run_and_check
from oracle import DTYPES, Problem

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture
def draws(request):
    """Each back end, transport and dtype draws problems of its own."""
    return lambda count: seeded(request.node.name, math.ceil(count / 4) if hurried() else count)


def magnified(rng, problem, *names):
    """Gives each named tensor a size of its own, from 1e-3 to 1e4."""
    for name in names:
        size = 10 ** rng.choice((-3, 4, rng.uniform(-3, 4), rng.uniform(-3, 4)))
        print(f"{name} is near {size:.3g}")
        problem = changed(problem, lambda x, size=size: x * size, name)
    return problem


def fitted(problem):
    """Shrinks v and the incoming gradients, as a loss scaler would, until the true results fit."""

    def excess(names):
        exact, (_, sizes) = oracle.solve(problem), oracle.magnitudes(problem)
        ratios = (
            (oracle.largest(exact[result]) + 2**-21 * sizes[result])
            / torch.finfo(getattr(problem, name).dtype).max
            for result, name in names.items()
        )
        return max(1, 2 * max(ratios))

    problem = replace(problem, v=problem.v / excess({"out": "v"}))
    factor = excess({f"d{name}": name for name in problem.leaves()})
    return changed(problem, lambda x: (x.double() / factor).to(x.dtype), "dout", "dlse")


@every_dtype
def test_inputs_near_one_are_as_accurate_as_plain_attention(every_path, dtype, draws):
    for rng in draws(16):
        run_and_check(draw_problem(rng, dtype))


@every_dtype
def test_inputs_with_a_mean_are_as_accurate_as_plain_attention(every_path, dtype, draws):
    for rng in draws(4):
        problem = draw_problem(rng, dtype)
        run_and_check(changed(problem, lambda x: x / 2 + 1, "q", "k", "v", "dout", "bias"))


@every_dtype
def test_inputs_of_any_magnitude_give_finite_accurate_results(every_path, dtype, draws):
    for rng in draws(8):
        names = rng.choice((("q", "k"), ("q", "k", "bias", "sinks"), ("bias", "sinks")))
        problem = magnified(rng, draw_problem(rng, dtype), *names, "v", "dout", "dlse")
        run_and_check(fitted(problem), near_one=False)


@every_dtype
def test_large_values_and_gradients_with_scores_near_one(every_path, dtype, draws):
    for rng in draws(4):
        problem, size = draw_problem(rng, dtype), 10 ** rng.uniform(2, 3.8)
        mean = rng.choice((0, 3))
        problem = changed(problem, lambda x, m=mean, s=size: (x + m) * s, "v", "dout")
        run_and_check(fitted(problem), near_one=False)


@pytest.mark.parametrize(
    ("dtype", "qk_size", "v_size"),
    [
        (torch.float32, 1e15, 1),
        (torch.float32, 1, 1e30),
        (torch.float32, 1e-20, 1e-30),
        (torch.bfloat16, 1e15, 1),
        (torch.bfloat16, 1, 1e30),
    ],
    ids=str,
)
def test_inputs_near_the_ends_of_fp32(every_path, dtype, qk_size, v_size):
    sizes = (qk_size, qk_size, v_size, 1)
    q, k, v, dout = ((torch.randn(1, 70, 2, 40) * size).to(dtype) for size in sizes)
    for scale in (None, -0.2):
        run_and_check(Problem(q, k, v, softmax_scale=scale, causal=True, dout=dout), near_one=False)


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_the_bias_gradient_under_every_broadcast(every_path, packed):
    q, dout, k, v = *torch.randn(2, 3, 37, 4, 16), *torch.randn(2, 3, 70, 2, 16)
    problem = Problem(q, k, v, causal=True, dout=dout)
    if packed:
        problem = changed(problem, oracle.packed, "q", "k", "v", "dout")
        offsets = torch.tensor([[0, 37, 38, 60], [0, 9, 79, 140]])
        problem = replace(problem, cu_seqlens_q=offsets[0], cu_seqlens_k=offsets[1])
    shapes = product(*((1, size) for size in (3, 4, 37, 70)))
    for shape in [*shapes, (4, 37, 70), (37, 70), (70,), ()]:
        print(shape)
        run_and_check(replace(problem, bias=torch.randn(shape)))


@every_dtype
def test_long_contexts_and_long_runs_of_queries(every_path, dtype):
    q, dout = torch.randn(2, 2504, 2, 16).to(dtype)
    k, v = torch.randn(2, 14020, 1, 16).to(dtype)
    offsets = torch.tensor([[0, 1, 4, 2504], [0, 9001, 14000, 14020]])
    problem = Problem(q, k, v, *offsets, dout=dout, dlse=torch.randn(2, 2504))
    run_and_check(problem)
    options = {"window_size": (4500, -1), "dropout_p": 0.2, "dropout_seed": 1}
    run_and_check(replace(problem, **options, sinks=torch.tensor([9.0, 0.0])))


@pytest.mark.parametrize(("queries", "keys"), [(2, 50000), (50000, 2), (700, 700)])
@pytest.mark.parametrize("spread", [0, 0.1], ids=["equal terms", "similar terms"])
def test_long_sums_of_terms_with_one_sign(every_path, queries, keys, spread):
    """Scores near 0 make the bound its tightest, and rounding errors add up."""
    q, k = (0.05 + spread / 10 * torch.randn(1, length, 1, 8) for length in (queries, keys))
    dout, v = (0.7 + spread * torch.randn(1, length, 1, 8) for length in (queries, keys))
    options = {"sinks": torch.zeros(1), "bias": torch.zeros(1)}
    run_and_check(Problem(q, k, v, **options, dout=dout, dlse=dout[..., 0].mT))


@pytest.mark.parametrize("dim", [64, 128, 576])
@pytest.mark.parametrize("spread", [0, 0.5], ids=["equal terms", "similar terms"])
def test_wide_heads_whose_terms_have_one_sign(every_path, dim, spread):
    rows = 1 + torch.rand(3, 1, 2, 64, 1) / 100
    q, k, dout = rows + spread * torch.randn(3, 1, 2, 64, dim)
    v = torch.tensor([1, -1])[:, None, None] + spread * torch.randn(1, 2, 64, dim)
    run_and_check(Problem(q, k, v, dout=dout))


@every_dtype
def test_a_saturated_softmax_with_everything_large(every_path, dtype):
    """Each row has one weight of 1, so dq and dk are 0: the difference of two huge terms."""
    q, k, v, dout = (size * torch.randn(1, 50, 2, 64) for size in (1e4, 1e4, 1e4, 1e3))
    problem = changed(Problem(q, k, v, dout=dout), lambda x: x.to(dtype), "q", "k", "v", "dout")
    run_and_check(problem, near_one=False)


@needs_plain_allocator
def test_workspace_follows_the_real_token_count(start_daemon, use):
    daemon = start_daemon("--threads", "2")
    use(daemon.unix)
    offsets = torch.cat([torch.arange(20000), torch.tensor([19999 + 8192])])
    q, k, v, dout = torch.randn(4, int(offsets[-1]), 1, 16)
    terms = {"mask": torch.rand(8192) < 0.9, "bias": torch.randn(8192)}
    before = memory_bytes(daemon.process.pid, "VmHWM")
    run(Problem(q, k, v, offsets, offsets, causal=True, **terms, dout=dout))
    # The tensors take 20 MB. One float for each score of the long sequence would take 268 MB, and
    # one for each row of a padded batch 655 MB.
    assert memory_bytes(daemon.process.pid, "VmHWM") - before < 100e6


@every_dtype
def test_keys_that_no_query_sees_may_hold_anything(every_path, dtype, draws):
    spoiled = 0
    for rng in draws(12):
        problem = draw_problem(rng, dtype)
        unseen = problem.unseen_keys()[..., None]
        junk = rng.choice((math.nan, math.nan, math.inf, -torch.finfo(dtype).max))
        k, v = (x.masked_fill(unseen, junk) for x in (problem.k, problem.v))
        clean, results = run(problem), run(replace(problem, k=k, v=v))
        torch.testing.assert_close(results, clean, atol=0, rtol=0)
        spoiled += unseen.sum()
    assert spoiled > 0


@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
def test_a_nan_spoils_only_its_own_sequence(every_path, name):
    q, k, v, dout = torch.randn(4, 9, 2, 64)
    offsets = torch.tensor([0, 3, 6, 9])
    problem = Problem(q, k, v, offsets, offsets, dout=dout)
    clean = run(problem)
    getattr(problem, name)[4] = math.nan
    with pytest.warns(attnd.NonFiniteWarning):
        results = attend(problem)
    assert results["dq"][4].isnan().all()
    others = torch.tensor([0, 1, 2, 6, 7, 8])
    assert_same_bits(*(part(x, others, others) for x in (results, clean)))


def part(results, rows, keys):
    """The share of some rows and keys in packed results."""
    return {
        "lse": results["lse"][:, rows],
        **{name: results[name][rows] for name in ("out", "dq")},
        **{name: results[name][keys] for name in ("dk", "dv")},
    }


def alone(problem, index):
    """The other sequences become empty, so that this one keeps its number."""

    def narrow(offsets):
        return offsets.clamp(offsets[index], offsets[index + 1])

    return changed(problem, narrow, "cu_seqlens_q", "cu_seqlens_k")


def long_beside_short(dtype):
    """One KV head and a long sequence, which threads must share, with every sum that they split."""
    q, dout = torch.randn(2, 1400, 2, 16).to(dtype)
    k, v = torch.randn(2, 10400, 1, 16).to(dtype)
    offsets = torch.tensor([[0, 1300, 1303, 1400], [0, 1300, 10300, 10400]])
    options = {"sinks": torch.randn(2), "bias": torch.randn(9000), "causal": True}
    return Problem(q, k, v, *offsets, **options, dout=dout)


@every_dtype
def test_the_same_bits_on_any_run_thread_count_and_transport(isa_daemon, start_daemon, use, dtype):
    isa = isa_daemon.device()["kernels"]
    others = [start_daemon("--isa", isa, "--threads", count) for count in ("1", "8")]
    clients = [use(x) for x in (others[0].tcp, others[1].unix, isa_daemon.unix)]
    problems = [draw_problem(rng, dtype) for rng in seeded(f"{isa} {dtype}", 10)]
    long = long_beside_short(dtype)
    for problem in [*problems, long, replace(long, bias=None)]:
        print(problem)
        attnd.set_default_client(clients[-1])
        first = run(problem)
        for client in clients:
            attnd.set_default_client(client)
            assert_same_bits(run(problem), first)


@every_dtype
def test_the_same_bits_whatever_else_is_in_the_batch(every_path, dtype, draws):
    problems = [draw_problem(rng, dtype, packed=True) for rng in draws(5)]
    if not hurried() or dtype == torch.bfloat16:
        problems.append(replace(long_beside_short(dtype), bias=None))
    for problem in problems:
        print(problem)
        together = run(problem)
        for index, rows, keys in list(problem.sequences())[1:-1]:
            single = run(alone(problem, index))
            assert_same_bits(part(single, rows, keys), part(together, rows, keys))


def test_a_few_queries_on_the_callers_fp32_rows_get_a_prefills_bits(isa_daemon, use):
    use(isa_daemon.unix)
    torch.manual_seed(0)
    for dim, keys, padding in ((16, 40, 0), (48, 131, 7), (80, 300, 133)):
        q, k, v = torch.randn(3, 2, keys, 2, dim)
        k[:, :padding] = v[:, :padding] = math.nan
        options = {"causal": True, "mask": torch.arange(keys) >= padding}
        whole = attnd.attention(q, k, v, **options)
        for queries in range(1, 6):
            last = attnd.attention(q[:, -queries:], k, v, **options)
            assert torch.equal(last, whole[:, -queries:])


@every_dtype
def test_the_same_bits_dense_or_packed_and_in_any_layout(every_path, dtype, draws):
    for rng in draws(6):
        dense = draw_problem(rng, dtype, packed=False)
        problem = changed(dense, lambda x: oracle.packed(x).contiguous(), "q", "k", "v", "dout")
        problem = changed(problem, lambda x: x.transpose(0, 1).flatten(1), "dlse")
        cu_q, cu_k = (torch.arange(len(x) + 1) * x.shape[1] for x in (dense.q, dense.k))
        results = run(replace(problem, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k))
        expected = run(dense)
        expected["lse"] = expected["lse"].transpose(0, 1)
        assert_same_bits(
            results, {name: expected[name].reshape_as(x) for name, x in results.items()}
        )
