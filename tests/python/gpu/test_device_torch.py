"""PyTorch's CUDA tensors through the daemon.

It needs a GPU and TEST_REAL_GPU=1, or else to be run by test_device_emulated.py. Inputs are made,
and results judged, on the CPU.
"""

import json
import math
import os
import shutil
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

import attnd
import cases
import emulated_torch
import oracle
from attnd import _capture, replay
from daemons import PATIENCE, REAL_GPU, cuda_environment, succeed
from guarded import attend
from oracle import Problem

if not (emulated_torch.ACTIVE or (REAL_GPU and torch.cuda.is_available())):
    pytest.skip(
        "it needs a GPU and TEST_REAL_GPU=1; test_device_emulated.py runs it without one",
        allow_module_level=True,
    )

needs_kernels = pytest.mark.skipif(
    emulated_torch.ACTIVE, reason="the emulator cannot run PyTorch's own kernels"
)

BF16, FP16 = torch.bfloat16, torch.float16
GPU = torch.device("cuda:0")
MIB = 1 << 20


@pytest.fixture
def shared(cuda_daemon, use):
    return use(cuda_daemon.unix)


@pytest.fixture(params=["device-memory", "shared-memory", "inline"])
def any_route(request, use):
    """Runs a test with the GPU shared, against a daemon on the CPU, and over TCP."""
    daemon = request.getfixturevalue("cuda_daemon" if "device" in request.param else "daemon")
    client = use(daemon.tcp if request.param == "inline" else daemon.unix)
    yield client
    assert client.transport == request.param


class Moved(torch.autograd.Function):
    """To the GPU with the very same strides, gaps and broadcast axes, which `to` would lose."""

    @staticmethod
    def forward(_context, x):
        storage = x.new_empty(0).set_(x.untyped_storage())
        return storage.to(GPU).as_strided(x.shape, x.stride(), x.storage_offset())

    @staticmethod
    def backward(_context, gradient):
        assert gradient.device == GPU
        return gradient.cpu()


def on_gpu(function):
    """`function` with CPU tensors for arguments and results, and CUDA tensors in between."""

    def there(x):
        return Moved.apply(x) if isinstance(x, Tensor) else x

    def back(x):
        assert x.device == GPU
        return x.cpu()

    def wrapped(*arguments, **keywords):
        results = function(*map(there, arguments), **{k: there(x) for k, x in keywords.items()})
        return back(results) if isinstance(results, Tensor) else tuple(map(back, results))

    return wrapped


def small(dtype=BF16):
    """q, k and v on the GPU, as slices of one tensor."""
    return torch.randn(2, 9, 3, 2, 32).to(dtype).to(GPU).unbind(2)


def check(q, k, v, out, **options):
    assert out.device == q.device
    oracle.check_dense(*(x.detach().cpu() for x in (q, k, v, out)), **options)


def keep_busy():
    """Delays what is queued next on the stream. The emulator is always that late."""
    if not emulated_torch.ACTIVE:
        torch.cuda._sleep(50_000_000)


# The entry points


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_every_option_forward_and_backward(any_route, monkeypatch, dtype):
    monkeypatch.setattr(attnd, "attention", on_gpu(attnd.attention))
    q, dout = torch.randn(2, 21, 4, 32).to(dtype)
    k, v = torch.randn(30, 2, 2, 32).to(dtype).unbind(1)
    offsets = torch.tensor([[0, 5, 21], [0, 11, 30]], dtype=torch.int32)
    terms = {
        "mask": (torch.rand(1, 19) < 0.8).expand(16, 19),
        "bias": torch.randn(4, 16, 19).to(dtype),
        "alibi_slopes": torch.rand(4),
        "sinks": torch.randn(4),
    }
    options = {"causal": True, "softcap": 20.0, "dropout_p": 0.1, "dropout_seed": 3}
    problem = Problem(q, k, v, *offsets, **terms, **options, dout=dout, dlse=torch.randn(4, 21))
    oracle.check_results(problem, attend(problem))


LAYOUT_CASES = [
    cases.rows_past_the_last_offset_are_zero,
    cases.many_more_queries_than_keys_in_both_alignments,
    cases.keys_with_no_queries_have_no_gradient,
    cases.pytorchs_call_with_dropout_hidden_rows_and_huge_padding,
    cases.pytorchs_call_with_three_axes_and_causal,
    cases.a_masked_key_may_be_nan,
    cases.no_sequences_queries_or_keys,
    cases.the_lowest_finite_bias_hides_nothing,
    cases.dropout_at_positions_past_2_to_the_32,
    cases.a_head_stride_of_zero_is_as_the_contiguous_copy,
    cases.offsets_may_be_int32_int64_or_strided,
    cases.offsets_that_leave_the_rows_are_refused,
    cases.pages_outside_the_pool_are_refused,
]


def run_case_on_gpu(monkeypatch, case):
    names = "scaled_dot_product_attention", "flash_attn_varlen_func", "flash_attn_with_kvcache"
    for name in ("attention", *names):
        monkeypatch.setattr(attnd, name, on_gpu(getattr(attnd, name)))
    case()


@pytest.mark.parametrize("case", LAYOUT_CASES, ids=lambda case: case.__name__)
def test_the_cases_that_turn_on_layout(shared, monkeypatch, case):
    run_case_on_gpu(monkeypatch, case)
    assert shared.transport == "device-memory"


@pytest.mark.parametrize("make", ["torch", "attnd"])
def test_a_kv_cache_with_all_its_numbers_on_the_gpu(any_route, make):
    caches = torch.randn(2, 6, 4, 2, 32).to(FP16)
    q, k, v = torch.randn(3, 2, 1, 2, 32).to(FP16)
    angles = torch.rand(12, 8)
    arguments = {
        "rotary_cos": angles.cos(),
        "rotary_sin": angles.sin(),
        "cache_seqlens": torch.tensor([9, 3], dtype=torch.int32),
        "cache_batch_idx": torch.tensor([1, 0], dtype=torch.int32),
        "cache_leftpad": torch.tensor([1, 0], dtype=torch.int32),
        "block_table": torch.tensor([[4, -1, -1], [0, 5, 2]], dtype=torch.int32),
    }
    new = torch.empty if make == "torch" else attnd.empty
    there = [new(x.shape, dtype=FP16, device=GPU).copy_(x) for x in caches]
    decode = on_gpu(lambda q, k, v, **rest: attnd.flash_attn_with_kvcache(q, *there, k, v, **rest))
    out = decode(q, k, v, **arguments)
    expected = attnd.flash_attn_with_kvcache(q, *caches, k, v, **arguments)
    assert_close(out, expected, atol=4e-3, rtol=0)
    assert_close(torch.stack([x.cpu() for x in there]), caches)


def test_a_packed_call_with_a_block_table(any_route):
    q, (k, v) = torch.randn(5, 2, 16), torch.randn(2, 3, 4, 1, 16)
    cu_q, cu_k, table = torch.tensor([0, 5]), torch.tensor([0, 7]), torch.tensor([[2, 0]])
    out = on_gpu(attnd.flash_attn_varlen_func)(q, k, v, cu_q, cu_k, 5, 7, block_table=table)
    oracle.check([Problem(q, *(x[table[0]].flatten(0, 1)[:7] for x in (k, v)))], out)


def test_steps(any_route):
    q, k, v = torch.randn(3, 21, 2, 64).to(BF16)
    cache = any_route.cache("gpu", layers=1, kv_heads=2, head_dim=64, dtype=BF16)
    with cache.sequence() as sequence, torch.inference_mode():
        with cache.step([sequence], [20]) as step:
            prefill = on_gpu(partial(step.attend, 0))(q[:20], k[:20], v[:20])
        with cache.step([sequence], [1]) as step:
            step.append(0, k[20:].to(GPU), v[20:].to(GPU))
            wider = torch.zeros(1, 2, 128, dtype=BF16, device=GPU)
            step.attend(0, q[20:].to(GPU), out=wider[..., :64])
    decoded, beside = wider.cpu().split(64, -1)
    oracle.check([Problem(q, k, v, causal=True)], torch.cat([prefill, decoded]))
    assert not beside.any()


def test_states_merge(shared):
    q, k, v = small(torch.float32)
    halves = [attnd.attention(q, k[:, i::2], v[:, i::2], return_lse=True) for i in (0, 1)]
    check(q, k, v, attnd.merge_states(*halves[0], *halves[1])[0])


def test_padding_is_removed_and_restored(shared):
    mask = torch.tensor([[0, 1, 1], [1, 1, 1]]).to(GPU)
    x = torch.randn(2, 3, 1, 8).to(GPU)
    packed, offsets = attnd.unpad(x, mask), attnd.cu_seqlens_from_mask(mask)
    out = attnd.pad(
        attnd.flash_attn_varlen_func(packed, packed, packed, offsets, offsets, 3, 3), mask
    )
    check(*[x[:1, 1:]] * 3, out[:1, 1:])


def test_autocast_is_the_gpus_own(shared):
    q, k, v = small(torch.float32)
    with torch.autocast("cpu", BF16):
        assert attnd.flash_attn_func(q, k, v).dtype == torch.float32
    with torch.autocast("cuda", FP16):
        out = attnd.flash_attn_func(q, k, v)
    check(q.half(), k.half(), v.half(), out)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=needs_kernels)])
def test_compiled_graphs_give_the_same_bits(shared, backend):
    if backend == "inductor" and not shutil.which("gcc"):
        pytest.skip("Triton needs a C compiler")

    def layer(qkv):
        return attnd.flash_attn_qkvpacked_func(qkv, causal=True)

    qkv = torch.randn(2, 9, 3, 2, 32).to(BF16).to(GPU).requires_grad_()
    results = []
    for function in (layer, torch.compile(layer, backend=backend, fullgraph=True)):
        out = function(qkv)
        results.append([x.cpu() for x in (out, *torch.autograd.grad(out, qkv, out))])
    assert_close(*results, atol=0, rtol=0)


def test_a_nan_is_reported_captured_and_replayed(shared, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTND_CAPTURE_DIR", str(tmp_path))
    q, k, v = torch.randn(3, 2, 9, 2, 32)
    q[1, 4, 0, 7] = math.nan
    with pytest.warns(attnd.NonFiniteWarning) as caught:
        on_gpu(attnd.flash_attn_func)(q, k, v)
    report = caught[0].message.report
    assert (report.culprit, report.sequence, report.row) == ("q", 1, 4)
    (path,) = tmp_path.iterdir()
    assert torch.equal(_capture.load(path).arguments["k"], k)
    assert replay.main([str(path)]) == replay.Status.INPUTS


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_transformers_generates_and_trains(shared, family):
    pytest.importorskip("transformers", "4.57", reason="attnd.hf needs a recent transformers")
    import attnd.hf
    import tiny_models

    ours, eager = tiny_models.twins(family)
    ours.to(GPU)
    inputs = tiny_models.batch("..xxxxx", "xxx.xxx")
    there = {name: x.to(GPU) for name, x in inputs.items()}
    with attnd.hf.Cache(ours) as cache:
        actual = tiny_models.generate(ours, there, past_key_values=cache, max_new_tokens=2)
    expected = tiny_models.generate(eager, inputs, max_new_tokens=2)
    assert_close(actual.logits, expected.logits, atol=1e-3, rtol=0, check_device=False)

    inputs = tiny_models.labelled("xxxxx..", "xxxxxxx")
    packed = attnd.hf.pack({name: x.to(GPU) for name, x in inputs.items()})
    actual = {name: x.cpu() for name, x in tiny_models.gradients(ours, packed).items()}
    tiny_models.assert_same_gradients(actual, tiny_models.gradients(eager, inputs), 1e-3)


# Memory and streams


def test_nothing_touches_the_host(shared):
    assert shared.status()["region_bytes"] < 64 * MIB  # the least that a host region has
    q, k, v = small()
    check(q, k, v, attnd.flash_attn_func(q, k, v))
    assert 0 < shared.status()["region_bytes"] < 64 * MIB


@pytest.mark.parametrize("dtype", [*oracle.DTYPES, torch.bool, torch.int32], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 1, 3, 1, 5)], ids=str)
def test_empty_is_like_torchs(shared, dtype, shape):
    x = attnd.empty(shape, dtype=dtype, device="cuda")
    values = torch.randint(2, shape).to(dtype)
    assert (x.device, x.shape, x.is_contiguous()) == (GPU, shape, True)
    assert_close(x.copy_(values).cpu(), values)
    assert attnd._library.is_shared(shared._connection.handle, x.data_ptr()) == (x.numel() > 0)


def test_memory_goes_back_with_the_last_view(shared):
    view = attnd.empty(32 * MIB, dtype=BF16, device=GPU)[5:]
    address = view.untyped_storage().data_ptr()
    shared.trim()
    assert shared.status()["region_bytes"] >= 64 * MIB
    del view
    assert attnd.empty(1, device=GPU).data_ptr() == address
    shared.trim()
    assert shared.status()["region_bytes"] < 64 * MIB


def test_an_output_outlives_its_client(shared):
    q, k, v = small()
    out = attnd.flash_attn_func(q, k, v)
    shared.close()
    check(q, k, v, out)


def test_running_out_of_memory_is_a_typed_error(shared):
    with pytest.raises(attnd.ResourceExhausted, match="device memory on cuda:0"):
        attnd.empty(1 << 40, dtype=BF16, device=GPU)
    q, k, v = small()
    check(q, k, v, attnd.flash_attn_func(q, k, v))


def test_pytorchs_idle_memory_is_claimed_before_giving_up(shared):
    most = shared.status()["devices"][0]["memory_bytes"] * 6 // 10
    torch.empty(most, dtype=torch.bool, device=GPU)
    assert torch.cuda.memory_reserved() >= most
    attnd.empty(most, dtype=torch.bool, device=GPU)
    assert torch.cuda.memory_reserved() < most
    shared.trim()


@pytest.mark.parametrize("new", [torch.empty, attnd.empty], ids=["torch", "attnd"])
def test_a_call_waits_for_the_current_stream(shared, new):
    source = torch.randn(2, 9, 2, 32).to(GPU)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        x = new(source.shape, device=GPU).fill_(math.nan)
        keep_busy()
        x.copy_(source)
        check(source, source, source, attnd.flash_attn_func(x, x, x))


def test_threads_on_streams_of_their_own(shared):
    def work(inputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [attnd.flash_attn_func(*inputs).cpu() for _ in range(3)]

    problems = [small() for _ in range(3)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(3) as pool:
        for inputs, outs in zip(problems, pool.map(work, problems), strict=True):
            for out in outs:
                check(*inputs, out.to(GPU))


# Refusals


def test_tensors_on_two_devices_are_refused(shared):
    q, k, v = small()
    with pytest.raises(attnd.InvalidArgument, match=r"k is on cpu, .* on cuda:0"):
        attnd.flash_attn_func(q, k.cpu(), v)
    with pytest.raises(attnd.InvalidArgument, match=r"v_cache is on cuda:0, .* on cpu"):
        attnd.flash_attn_with_kvcache(q.cpu(), k.cpu(), v)
    with pytest.raises(attnd.Unsupported, match="device is cuda:99"):
        attnd.empty(1, device="cuda:99")


def test_a_call_during_a_capture_sends_nothing(shared, monkeypatch):
    q, k, v = small()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    requests = shared.status()["requests"]
    for function in (attnd.flash_attn_func, attnd.flash_attn_with_kvcache):
        with pytest.raises(attnd.Unsupported, match="CUDA graph"):
            function(q, k, v)
    assert shared.status()["requests"] == requests + 1


@needs_kernels
def test_a_cuda_graph_is_refused_and_its_capture_survives(shared):
    q, k, v = small()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = 2 * q
        with pytest.raises(attnd.Unsupported, match="CUDA graph"):
            attnd.flash_attn_func(q, k, v)
    graph.replay()
    check(doubled, k, v, attnd.flash_attn_func(2 * q, k, v))


@pytest.mark.parametrize("transport", ["unix", "tcp"])
def test_tensors_that_go_through_the_host_warn_once_and_are_counted(daemon, use, transport):
    client = use(getattr(daemon, transport))
    q, k, v = small()
    with pytest.warns(RuntimeWarning, match="going through the host, which is slow: .") as caught:
        check(q, k, v, [attnd.flash_attn_func(q, k, v) for _ in range(3)][-1])
    attnd.flash_attn_func(q.cpu(), k.cpu(), v.cpu())
    assert (len(caught), client.calls_through_host) == (1, 3)


def slow_paths(client):
    device = client.status()["devices"][0]
    return [count for name, count in device.items() if name.startswith("slow_")]


@pytest.mark.parametrize(
    "strides",
    [(0, 0, 0, 0), (0, 0, 64, 1), (0, 128, 0, 1), (0, 1, 130 * 64, 130), (0, 130, 65, 1)],
    ids=["out.sum()", "tokens broadcast", "heads broadcast", "transposed", "odd gaps"],
)
def test_dout_of_any_strides_takes_no_slow_path_and_gives_the_same_bits(shared, strides):
    inputs = [x.to(GPU).requires_grad_() for x in torch.randn(3, 1, 130, 2, 64).to(BF16)]
    dout = torch.randn(130 * 130).to(BF16).to(GPU).as_strided((1, 130, 2, 64), strides)
    before = slow_paths(shared)
    out = attnd.flash_attn_func(*inputs, causal=True)
    strided, contiguous = (
        torch.autograd.grad(out, inputs, each, retain_graph=True)
        for each in (dout, dout.contiguous())
    )
    assert_close(strided, contiguous, rtol=0, atol=0)
    assert (slow_paths(shared), shared.calls_through_host) == (before, 0)


def test_another_gpus_tensors_go_through_the_host(shared):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    q, k, v = small()
    check(q, k, v, attnd.flash_attn_func(q, k, v))
    assert shared.transport == "device-memory"
    q, k, v = (x.cpu().to("cuda:1") for x in (q, k, v))
    check(q, k, v, attnd.flash_attn_func(q, k, v))
    assert shared.transport == "shared-memory"


@pytest.fixture
def on_two_gpus(start_daemon, use):
    """Connects to a new daemon that has this layout, and only that family of kernels."""
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")

    def connect(layout, kernels):
        flags = "--device", "cuda:0,1", "--shard", layout, "--cuda-kernels", kernels
        return use(start_daemon(*flags, "--kv-memory", "16MiB", env=cuda_environment()).unix)

    return connect


def test_without_shards_work_runs_on_the_gpu_of_its_tensors(on_two_gpus):
    pytest.importorskip("transformers", "4.57", reason="attnd.hf needs a recent transformers")
    import attnd.hf
    import tiny_models

    client = on_two_gpus("none", "general")
    q, k, v = (x.cpu().to("cuda:1") for x in small())
    check(q, k, v, attnd.flash_attn_func(q, k, v))
    assert client.transport == "device-memory"
    assert [device["launches"] for device in client.status()["devices"]] == [0, 1]

    shape = {"layers": 1, "kv_heads": 2, "head_dim": 32, "dtype": BF16}
    wrong = client.cache("llama", **shape, device="cuda:0")
    refusal = "q is on the daemon's cuda:1, and the cache on its cuda:0"
    with pytest.raises(ValueError, match=refusal), wrong.step([wrong.sequence()], [9]) as step:
        step.attend(0, q[0], k[0], v[0])
    with torch.cuda.device(1):
        right = client.cache("llama", **shape)
    with right.step([right.sequence()], [9]) as step:
        check(q[:1], k[:1], v[:1], step.attend(0, q[0], k[0], v[0])[None], causal=True)

    inputs = tiny_models.batch("xxxxx")
    expected = tiny_models.generate(tiny_models.build("llama", "eager"), inputs, max_new_tokens=2)
    for gpu in ("cuda:1", "cuda:0"):
        model = tiny_models.build("llama").to(gpu)
        there = {name: x.to(gpu) for name, x in inputs.items()}
        with attnd.hf.Cache(model) as cache, torch.cuda.device(gpu):
            actual = tiny_models.generate(model, there, cache=cache, max_new_tokens=2)
        assert_close(actual.logits, expected.logits, atol=1e-3, rtol=0, check_device=False)


@pytest.mark.parametrize("layout", ["heads", "context"])
def test_tensors_enter_a_group_at_their_own_gpu(on_two_gpus, layout):
    client = on_two_gpus(layout, "mma")
    cache = client.cache("llama", layers=1, kv_heads=2, head_dim=32, dtype=BF16, page_size=4)
    for gpu in ("cuda:1", "cuda:0"):
        q, k, v = (x.cpu().to(gpu) for x in small())
        check(q, k, v, attnd.flash_attn_func(q, k, v))
        assert client.transport == "device-memory"
        with cache.step([cache.sequence()], [9]) as step:
            check(q[:1], k[:1], v[:1], step.attend(0, q[0], k[0], v[0])[None], causal=True)


@pytest.mark.skipif(emulated_torch.ACTIVE, reason="emulated tensors change GPU through the host")
def test_an_output_is_within_reach_of_a_peer(shared):
    if torch.cuda.device_count() < 2 or not torch.cuda.can_device_access_peer(1, 0):
        pytest.skip("it needs two GPUs with peer access")
    q, k, v = small()
    attnd.flash_attn_func(q, k, v)  # so that the region may be older than the use of the peer
    ones = torch.ones(q.shape, dtype=BF16, device="cuda:1")
    out = attnd.flash_attn_func(q, k, v)
    assert out.to("cuda:1").cpu().equal(out.cpu())
    assert out.transpose(1, 2).to("cuda:1", FP16).cpu().equal(out.cpu().transpose(1, 2).half())
    assert out.copy_(ones).cpu().equal(ones.cpu())
    assert out[..., ::2].copy_(2 * ones[..., ::2]).cpu().eq(2).all()


# Private daemons

PRELUDE = """
import json, os, torch, attnd, emulated_torch

def attend(device):
    x = torch.ones(1, 3, 1, 8).to(device)
    assert attnd.flash_attn_func(x, x, x).equal(x)

def report(client):
    print(json.dumps([client.status()["devices"][0]["name"], client.transport]))
"""


def reports_of(script, **variables):
    """Runs a new worker, which has not been told of a daemon or a device. Also gives its stderr."""
    environment = {name: x for name, x in os.environ.items() if name != "ATTND_DEVICE"}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    command = sys.executable, "-c", PRELUDE + textwrap.dedent(script)
    result = succeed(*command, env=environment | variables, timeout=5 * PATIENCE)
    return [tuple(json.loads(line)) for line in result.stdout.splitlines()], result.stderr


def test_a_private_daemon_takes_a_gpu_only_for_cuda_tensors(tmp_path):
    last = torch.cuda.device_count() - 1
    script = f"""
        attend("cpu")
        early = attnd.connect()
        report(early)
        assert not torch.cuda.is_initialized()
        attend("cuda:{last}")
        assert list(attnd._default._private) == [-1]
        report(attnd.default_client())
        attnd.empty(1, device="cuda:{last}", client=early)
    """
    reports, errors = reports_of(script, LOCAL_RANK=str(last), XDG_CACHE_HOME=str(tmp_path))
    assert reports == [("cpu", "shared-memory"), (f"cuda:{last}", "device-memory")]
    assert 'connect with attnd.connect(device="cuda")' in errors


def test_the_cpu_serves_if_no_daemon_starts_on_the_gpu(tmp_path):
    script = """
        torch.ones(1).cuda()
        os.environ.update(CUDA_VISIBLE_DEVICES="", EMU_DEVICES="0")
        attend("cuda")
        report(attnd.default_client())
    """
    reports, errors = reports_of(script, XDG_CACHE_HOME=str(tmp_path))
    assert "to a private daemon, which is slower: cannot run kernels on cuda:0" in errors
    assert reports == [("cpu", "shared-memory")]
    assert "attnd serves cuda:0 from the CPU" in errors


def test_the_users_choice_of_device_wins():
    script = """
        attend("cuda")
        report(attnd.default_client("cuda"))
    """
    reports, errors = reports_of(script, ATTND_DEVICE="cpu")
    assert reports == [("cpu", "shared-memory")]
    assert errors.count("RuntimeWarning: ") == 1
    assert "going through the host, which is slow: the daemon serves no GPU" in errors
    assert "connect with" not in errors


def test_a_sequence_is_read_to_the_cpu_or_into_cuda_tensors(any_route, request):
    cache = any_route.cache(request.node.name, layers=1, kv_heads=2, head_dim=32, dtype=BF16)
    k, v = torch.randn(2, 20, 2, 32).to(BF16)
    with cache.step([sequence := cache.sequence()], [20]) as step:
        step.append(0, k.to(GPU), v.to(GPU))
    assert_close(sequence.read(0), (k, v), rtol=0, atol=0)
    out = torch.zeros_like(k).to(GPU), torch.zeros_like(v).to(GPU)
    sequence.read(0, out=out)
    assert_close((out[0].cpu(), out[1].cpu()), (k, v), rtol=0, atol=0)
