"""CUDA tensors with no daemon named: kernels in this process, CUDA graphs and late NaN reports.

Like test_device_torch.py, it needs a GPU and TEST_REAL_GPU=1, or test_device_emulated.py.
"""

import gc
import math
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import attnd
import emulated_torch
import emulator
import oracle
from attnd import _capture, _default
from drawing import draw_problem, seeded
from guarded import attend
from oracle import Problem
from test_device_torch import (
    BF16,
    FP16,
    GPU,
    LAYOUT_CASES,
    check,
    keep_busy,
    needs_kernels,
    on_gpu,
    reports_of,
    run_case_on_gpu,
    small,
)
from test_torch_graphs import captured

needs_emulator = pytest.mark.skipif(not emulated_torch.ACTIVE, reason="only the emulator does that")


@pytest.fixture(autouse=True)
def local(monkeypatch):
    monkeypatch.delenv("ATTND_DEVICE")
    attnd.set_default_client(None)
    private = dict(_default._private)
    yield
    attnd.set_default_client(None)
    assert _default._private == private
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", attnd.NonFiniteWarning)
        attnd.synchronize()


def assert_same_bits(actual, expected):
    assert_close(actual, expected, atol=0, rtol=0, check_device=False)


def train(qkv, **options):
    out = attnd.attention(*qkv.unbind(2), causal=True, **options)
    return out.detach(), *torch.autograd.grad(out, qkv, out)


def new_qkv(tokens=9):
    return torch.randn(2, tokens, 3, 2, 32).to(BF16).to(GPU).requires_grad_()


# Results


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_any_options_give_the_daemons_bits(cuda_daemon, use, monkeypatch, dtype):
    monkeypatch.setattr(attnd, "attention", on_gpu(attnd.attention))
    problems = [draw_problem(rng, dtype) for rng in seeded(f"in the worker {dtype}", 3)]
    q, k, v, dout = torch.randn(4, 1, 140, 1, 64).to(dtype)  # long enough for wgmma
    problems.append(Problem(q, k, v, causal=True, dout=dout))
    here = [attend(problem) for problem in problems]
    use(cuda_daemon.unix)
    for problem, results in zip(problems, here, strict=True):
        oracle.check_results(problem, results)
        assert_same_bits(results, attend(problem))


@pytest.mark.parametrize("case", LAYOUT_CASES, ids=lambda case: case.__name__)
def test_the_cases_that_turn_on_layout(monkeypatch, case):
    def call_and_wait(function, *arguments, **keywords):
        results = function(*arguments, **keywords)
        attnd.synchronize()
        return results

    for name in ("flash_attn_with_kvcache", "flash_attn_varlen_func", "attention"):
        monkeypatch.setattr(attnd, name, partial(call_and_wait, getattr(attnd, name)))
    run_case_on_gpu(monkeypatch, case)


# Streams and memory


@needs_emulator
def test_a_training_step_neither_waits_nor_allocates_and_keeps_only_its_results():
    qkv = new_qkv()
    train(qkv, dropout_p=0.1)
    gc.collect()  # the stand-ins for PyTorch's kernels leave cycles
    before = torch.cuda.memory_allocated()
    with emulator.counting() as counts:
        results = train(qkv, dropout_p=0.1)
    assert (counts.host_waits, counts.allocations) == (0, 0)
    assert torch.cuda.memory_allocated() > before
    del results
    gc.collect()
    assert torch.cuda.memory_allocated() == before


def test_threads_run_on_their_own_streams_behind_their_own_work():
    def work(source):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.empty_like(source).fill_(math.nan)
            keep_busy()
            x.copy_(source)
            return [attnd.flash_attn_func(x, x, x) for _ in range(3)][-1].cpu()

    sources = [torch.randn(2, 9, 2, 32).to(GPU) for _ in range(3)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(3) as pool:
        for x, out in zip(sources, pool.map(work, sources), strict=True):
            check(x, x, x, out.to(GPU))


def test_a_call_runs_on_the_gpu_of_its_tensors_and_leaves_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    q, k, v = (x.cpu().to("cuda:1") for x in small())
    check(q, k, v, attnd.flash_attn_func(q, k, v))
    assert torch.cuda.current_device() == 0


def test_a_lack_of_memory_for_an_output_or_for_workspace_is_a_typed_error():
    one = torch.ones(1, 1, 1, 8).to(GPU)
    vast = one.expand(1, 1 << 40, 1, 8)
    with pytest.raises(attnd.ResourceExhausted, match="device memory on cuda:0"):
        attnd.attention(vast, one, one)
    mask = torch.ones(1, dtype=torch.bool).to(GPU)  # which takes a byte for each key
    with pytest.raises(attnd.ResourceExhausted, match="cuda:0 is out of memory"):
        attnd.attention(one, vast, vast, mask=mask)
    check(one, one, one, attnd.attention(one, one, one))


# CUDA graphs


def test_a_captured_training_step_replays_with_the_same_bits():
    qkv = new_qkv()
    graph, results = captured(lambda: train(qkv, dropout_p=0.2, dropout_seed=5))
    for _ in range(2):
        qkv.detach().copy_(new_qkv())
        graph.replay()
        assert_same_bits(results, train(qkv, dropout_p=0.2, dropout_seed=5))


def test_each_replay_drops_other_weights_and_backward_drops_the_same():
    q = torch.zeros(1, 32, 1, 32).to(FP16).to(GPU)
    v = torch.eye(32).to(FP16).view(q.shape).to(GPU).requires_grad_()  # so out is the weights

    def step():
        out = attnd.flash_attn_func(q, q, v, dropout_p=0.5)
        return out.detach(), *torch.autograd.grad(out, v, v.detach())

    graph, (out, dv) = captured(step)
    seen = set()
    for _ in range(3):
        graph.replay()
        weights = out.cpu().view(32, 32)
        assert weights.unique().tolist() == [0, 1 / 16]
        assert_same_bits(dv.cpu().view(32, 32), weights.T)
        seen.add(weights.numpy().tobytes())
    assert len(seen) == 3


def test_offsets_on_the_cpu_are_captured_and_a_wait_is_refused():
    q, k, v = (x.flatten(0, 1) for x in small())
    offsets = torch.tensor([0, 5, 18])
    there = offsets.to(GPU)
    expected = attnd.attention(q, k, v, cu_seqlens_q=there, cu_seqlens_k=there)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(attnd.Unsupported, match="cannot capture a call whose offsets"):
            attnd.attention(q, k, v, cu_seqlens_q=there, cu_seqlens_k=offsets)
        with pytest.raises(attnd.Unsupported, match="cannot capture new keys whose slots"):
            attnd.flash_attn_with_kvcache(
                q[None, :1], k[None], v[None], k[None, :1], v[None, :1], cache_seqlens=3
            )
        out = attnd.attention(q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    graph.replay()
    assert_same_bits(out, expected)


def compiled_operators(function, *arguments):
    """Whether each attnd operator of its forward and backward graphs may be captured."""
    from torch._dynamo.backends.common import aot_autograd

    found = []

    def compiler(module, _inputs):
        targets = (node.target for node in module.graph.nodes)
        found.extend(x for x in targets if getattr(x, "namespace", None) == "attnd")
        return torch._functorch.aot_autograd.make_boxed_func(module.forward)

    torch.compiler.reset()
    out = torch.compile(function, backend=aot_autograd(fw_compiler=compiler), fullgraph=True)(
        *arguments
    )
    out.backward(out)
    return [torch.Tag.cudagraph_unsafe not in operator.tags for operator in found]


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="this PyTorch lacks the tag")
def test_torch_compile_is_told_which_calls_it_may_capture(cuda_daemon, use, monkeypatch):
    def dense(qkv):
        return attnd.flash_attn_qkvpacked_func(qkv, dropout_p=0.1)

    def packed(qkv, offsets):
        return attnd.flash_attn_varlen_qkvpacked_func(qkv[0], offsets, 9)

    assert compiled_operators(dense, new_qkv()) == [True, True]
    assert compiled_operators(packed, new_qkv(), torch.tensor([0, 9])) == [False, False]
    assert compiled_operators(packed, new_qkv(), torch.tensor([0, 9]).to(GPU)) == [True, True]
    with monkeypatch.context() as patch:
        patch.setenv("ATTND_STRICT", "1")
        assert compiled_operators(dense, new_qkv()) == [False, False]
    use(cuda_daemon.unix)
    assert compiled_operators(dense, new_qkv()) == [False, False]


@needs_kernels
@pytest.mark.skipif(not shutil.which("gcc"), reason="Triton needs a C compiler")
def test_inductors_cuda_graphs_replay_with_the_same_bits():
    def layer(qkv):
        return attnd.flash_attn_qkvpacked_func(2 * qkv, causal=True)

    torch.compiler.reset()
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        qkv, results = new_qkv(), []
        for function in (layer, compiled):
            out = function(qkv)
            results.append([x.cpu() for x in (out, *torch.autograd.grad(out, qkv, out))])
        assert_same_bits(*results)


# Lengths and page tables on the GPU

NUMBERS = "cache_seqlens", "cache_batch_idx", "cache_leftpad", "block_table"


def moved(arguments, numbers_too=True):
    return {
        name: x.to(GPU) if torch.is_tensor(x) and (numbers_too or name not in NUMBERS) else x
        for name, x in arguments.items()
    }


def planned_on_the_host(arguments):
    """out, lse and the two caches."""
    there = moved(arguments, numbers_too=False)
    results = attnd.flash_attn_with_kvcache(**there, return_softmax_lse=True)
    return *results, there["k_cache"], there["v_cache"]


def draw_decode(rng):
    dtype, dim = rng.choice(oracle.DTYPES), rng.choice([8, 20, 64])
    batch, kv_heads, group = rng.randint(1, 3), rng.randint(1, 2), rng.choice([1, 2, 5])
    queries, added = rng.choice([1, 1, 3, 25]), rng.choice([0, 1, 3])
    size, width = rng.choice([(16, 5), (7, 3), (256, 9), (40, 1), (2100, 1)])
    entries = batch * width + 1

    def new(*shape):
        return torch.randn(*shape, dim).to(dtype)

    integers = partial(torch.tensor, dtype=rng.choice([torch.int32, torch.int64]))
    ends = [
        rng.choice([0, size * width - added, rng.randint(0, size * width - added)])
        for _ in range(batch)
    ]
    arguments = {
        "q": new(batch, kv_heads * group, queries).transpose(1, 2),
        "k_cache": new(entries, size, kv_heads),
        "v_cache": new(entries, kv_heads, size).transpose(1, 2),
        "cache_seqlens": integers(ends),
        "causal": rng.random() < 0.5,
        "window_size": rng.choice([(-1, -1), (-1, -1), (5, 0), (1100, 2)]),
        "softcap": rng.choice([0, 0, 5]),
        "alibi_slopes": rng.choice([None, None, torch.rand(batch, kv_heads * group)]),
    }
    pages = integers(rng.sample(range(entries), batch * width)).view(batch, width)
    if width > 1:
        unused = torch.arange(width) * size >= torch.tensor(ends)[:, None] + added
        arguments["block_table"] = pages.masked_fill(unused, -7)
    elif rng.random() < 0.5:
        arguments["cache_batch_idx"] = pages[:, 0]
    if rng.random() < 0.4:
        arguments["cache_leftpad"] = integers([rng.randint(0, end + added) for end in ends])
    if added:
        arguments |= {"k": new(batch, added, kv_heads), "v": new(batch, added, kv_heads)}
    if added and rng.random() < 0.5:
        angles = torch.rand(max(ends) + max(added, queries), 4)
        arguments |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    return arguments


def test_a_plan_on_the_gpu_gives_the_bits_of_the_hosts_plan():
    for rng in seeded("plans on the GPU", 30):
        arguments = draw_decode(rng)
        there, graph = moved(arguments), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # which would refuse a plan on the host
            results = attnd.flash_attn_with_kvcache(**there, return_softmax_lse=True)
        graph.replay()
        assert_same_bits(
            (*results, there["k_cache"], there["v_cache"]), planned_on_the_host(arguments)
        )


def small_decode():
    q, k, v = torch.randn(3, 2, 1, 2, 16).to(FP16)
    k_cache, v_cache = torch.randn(2, 6, 4, 2, 16).to(FP16)
    angles = torch.rand(11, 4)
    return {
        "q": q,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "k": k,
        "v": v,
        "rotary_cos": angles.cos(),
        "rotary_sin": angles.sin(),
        "cache_seqlens": torch.tensor([9, 3]),
        "cache_leftpad": torch.tensor([1, 0]),
        "block_table": torch.tensor([[4, 0, 5], [2, -1, -1]]),
    }


def test_a_captured_decode_step_serves_later_steps_across_pages_and_splits():
    k_cache, v_cache = torch.randn(2, 140, 16, 1, 16).to(BF16)
    table = torch.randperm(140).int().view(2, 70)
    arguments = {"k_cache": k_cache, "v_cache": v_cache, "block_table": table.clone()}
    lengths = torch.tensor([1000, 0], dtype=torch.int32)
    static, graph = None, torch.cuda.CUDAGraph()
    for _ in range(50):
        q, k, v = torch.randn(3, 2, 1, 1, 16).to(BF16)
        arguments |= {"q": q, "k": k, "v": v, "cache_seqlens": lengths}
        arguments["block_table"] = table.where(torch.arange(70) * 16 <= lengths[:, None], -1)
        if static is None:
            static = moved(arguments)
            with torch.cuda.graph(graph):
                out = attnd.flash_attn_with_kvcache(**static)
        for name in ("q", "k", "v", "cache_seqlens", "block_table"):
            static[name].copy_(arguments[name])
        graph.replay()
        expected, _, arguments["k_cache"], arguments["v_cache"] = planned_on_the_host(arguments)
        assert_same_bits(out, expected)
        lengths = lengths + 1
    assert_same_bits(static["k_cache"], arguments["k_cache"])


@needs_emulator
def test_an_eager_decode_step_does_not_wait_for_its_numbers():
    arguments = moved(small_decode())
    with emulator.counting() as counts:
        attnd.flash_attn_with_kvcache(**arguments)
    assert counts.host_waits == 0


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("cache_seqlens", [9, -1], "cache_seqlens has -1 for sequence 1"),
        ("cache_seqlens", [12, 3], "cache_seqlens has 12 for sequence 0; .* must fit"),
        ("cache_seqlens", [9, 3 + (1 << 32)], "cache_seqlens has 2147483647 for sequence 1"),
        ("cache_seqlens", [11, 3], "cache_seqlens has 11 for sequence 0; .* rotary_cos"),
        ("cache_seqlens", [9, 4], "block_table has -1 for sequence 1"),
        ("cache_leftpad", [-1, 0], "cache_leftpad has -1 for sequence 0"),
        ("cache_leftpad", [0, 5], "cache_leftpad has 5 for sequence 1"),
        ("block_table", [[4, 6, 5], [2, 0, 0]], "block_table has 6 for sequence 0"),
        ("cache_seqlens", [3, 3], "block_table has 2 for sequence 1; .* two new keys"),
    ],
)
def test_a_bad_number_changes_nothing_gives_nan_and_is_raised_once_later(
    monkeypatch, name, values, words
):
    arguments = small_decode() | {name: torch.tensor(values)}
    if "two new keys" in words:
        arguments["block_table"][0, 0] = 2
    there = moved(arguments)
    for later_call in (attnd.synchronize, lambda: attnd.attention(*small())):
        out, lse = attnd.flash_attn_with_kvcache(**there, return_softmax_lse=True)
        assert out.cpu().isnan().all()
        assert lse.cpu().isnan().all()
        with pytest.raises(attnd.InvalidArgument, match=f"an earlier call on cuda:0 .* {words}"):
            later_call()
        later_call()
    monkeypatch.setenv("ATTND_STRICT", "1")
    with pytest.raises(attnd.InvalidArgument, match=r"^(?!an earlier call)"):
        attnd.flash_attn_with_kvcache(**there)
    for cache in ("k_cache", "v_cache"):
        assert_same_bits(there[cache], arguments[cache])


def test_what_the_gpu_cannot_plan_goes_to_the_host_or_says_why_not():
    cache = torch.ones(1, 1, 1, 8).to(GPU).expand(1, 1 << 25, 1, 8)
    call = partial(attnd.flash_attn_with_kvcache, cache[:, :1], cache, cache)
    lengths = torch.tensor([5]).to(GPU)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        lengths.add_(0)
        with pytest.raises(attnd.Unsupported, match=r"cannot capture this call; .* 2\^24 slots"):
            call(cache_seqlens=lengths)
    assert call(cache_seqlens=lengths).cpu().eq(1).all()


# NaN reports


def spoiled():
    q, k, v = torch.randn(3, 2, 9, 2, 32)
    q[1, 4, 0, 7] = math.nan
    return q.to(GPU), k.to(GPU), v.to(GPU)


def test_a_nan_is_reported_once_by_synchronize():
    attnd.flash_attn_func(*spoiled())
    with pytest.warns(attnd.NonFiniteWarning, match="earlier call on cuda:0") as caught:
        attnd.synchronize()
    report = caught[0].message.report
    assert (report.tensor, report.sequence, report.row, report.culprit) == ("out", 1, 4, "q")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        attnd.synchronize()


def test_strict_mode_and_capture_files_get_the_cause_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTND_CAPTURE_DIR", str(tmp_path))
    q, k, v = spoiled()
    with pytest.warns(attnd.NonFiniteWarning, match="q was already NaN at sequence 1"):
        attnd.flash_attn_func(q, k, v)
    (path,) = tmp_path.iterdir()
    assert torch.equal(_capture.load(path).arguments["k"], k.cpu())
    monkeypatch.delenv("ATTND_CAPTURE_DIR")
    monkeypatch.setenv("ATTND_STRICT", "1")
    with pytest.raises(attnd.NonFinite, match="q was already NaN at sequence 1"):
        attnd.flash_attn_func(q, k, v)


def test_in_strict_mode_a_replays_nan_is_raised_by_a_later_call_which_is_not_saved(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("ATTND_STRICT", "1")
    monkeypatch.setenv("ATTND_CAPTURE_DIR", str(tmp_path))
    inputs, graph = spoiled(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        attnd.flash_attn_func(*inputs)
    for _ in range(2):
        graph.replay()
        with pytest.raises(attnd.NonFinite, match="earlier call"):
            attnd.flash_attn_func(*small())
    assert not list(tmp_path.iterdir())


# The start-up check and its settings

WORKER = """
    import hashlib, warnings
    warnings.simplefilter("error")
    torch.manual_seed(0)
    x = torch.randn(1, 1100, 1, 16).half().cuda()
    out = attnd.flash_attn_func(x[:, -130:], x, x, causal=True).cpu()
    last = attnd.flash_attn_func(x[:, -1:], x, x).cpu()
    print(json.dumps([hashlib.md5(out.numpy()).hexdigest(), out[:, -1:].equal(last)]))
"""


def test_a_shared_daemons_settings_file_is_ignored(tmp_path):
    file = tmp_path / "attnd.conf"
    file.write_text("not a setting\n")
    reports, errors = reports_of(WORKER, ATTND_CONFIG=str(file), ATTND_CUDA_KERNELS="general")
    assert (len(reports), errors) == (1, "")


@needs_emulator
def test_a_wrong_family_is_dropped_and_only_a_full_pass_is_remembered(tmp_path):
    def work(**variables):
        reports, errors = reports_of(WORKER, XDG_CACHE_HOME=str(tmp_path), **variables)
        return reports[0], errors

    without_mma, errors = work(EMU_WRONG="mma_")
    assert "the mma kernels failed their check on cuda:0" in errors
    assert not list(tmp_path.glob("attnd/*"))
    assert work(ATTND_CUDA_KERNELS="general") == (without_mma, "")
    (digest, prefill_equals_decode), _ = work(ATTND_CUDA_KERNELS="mma", ATTND_INVARIANT="1")
    assert digest != without_mma[0]
    assert prefill_equals_decode
    assert sorted(x.read_text() for x in tmp_path.glob("attnd/*")) == ["general\n", "mma\n"]
    # Only another check would run this kernel.
    assert work(ATTND_CUDA_KERNELS="general", EMU_CRASH="general_dq") == (without_mma, "")
