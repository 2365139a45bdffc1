"""Caches that are mapped on a GPU, and what a step costs there and in the daemon.

Like test_device_torch.py, it needs a GPU and TEST_REAL_GPU=1, or test_device_emulated.py.
"""

import os
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import attnd
import emulated_torch
import emulator
from daemons import cuda_environment, eventually
from decoder import Decoder, states_of, text
from simulation import TWO_GROUPS, Simulation
from test_device_local import assert_same_bits, needs_emulator
from test_device_torch import BF16, GPU, keep_busy, on_gpu

MIXED = {"layers": 3, "kv_heads": [1, 2, 1], "window": [None, 7, None], "dtype": torch.float16}
LATENT = {"layers": 2, "head_dim": 24, "v_head_dim": 16, "latent": [True, False]}
FP8 = LATENT | {"kv_dtype": torch.float8_e4m3fn, "page_size": 8}


class GpuDecoder(Decoder):
    device = GPU

    def inputs(self, states):
        return [[x.to(self.device) for x in layer.inputs(states)] for layer in self.layers]

    def attend(self, step, states):
        return [step.attend(i, *qkv).cpu() for i, qkv in enumerate(self.inputs(states))]


MODEL = GpuDecoder(layers=2, head_dim=32, dtype=BF16)


@pytest.fixture(autouse=True)
def uses_the_gpu(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp()))
    torch.zeros(1, device=GPU)


@pytest.fixture
def daemon(shared_daemon):
    return shared_daemon("--device", "cuda:0", "--private", on_gpu=True)


@pytest.fixture
def client(daemon, use):
    return use(daemon.unix)


def launches(client):
    return client.status()["devices"][0]["launches"]


@pytest.mark.parametrize("shape", [FP8, TWO_GROUPS], ids=["fp8", "spilling"])
@pytest.mark.filterwarnings("ignore:CUDA tensors are going through the host")
def test_the_model_test_passes_with_the_daemons_bits(start_daemon, monkeypatch, shape):
    monkeypatch.setattr(attnd.Step, "attend", on_gpu(attnd.Step.attend))

    def simulate(*flags):
        spills = shape is TWO_GROUPS
        memory = "--kv-memory", "320KiB" if spills else "64MiB", "--spill-memory", "64MiB"
        daemon = start_daemon("--device", "cuda:0", *memory, *flags, env=cuda_environment())
        simulation = Simulation(daemon, Decoder(**shape), 1, spills)
        assert simulation.caches[0].mapped == bool(flags)
        simulation.run(120)
        simulation.leave()
        return +simulation.seen, simulation.outputs.digest(), daemon.device()["launches"]

    *mapped, by_daemon = simulate("--private")
    *unmapped, in_all = simulate()
    assert mapped == unmapped
    assert by_daemon < in_all  # its client over TCP still has layers run for it


@pytest.mark.parametrize("device", [GPU, "cpu", "cuda:1"], ids=str)
def test_a_step_runs_here_wherever_its_tensors_are(client, monkeypatch, device):
    if device == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")

    def run(cache):
        sequence = MODEL.prefill(cache, text(6))
        return [MODEL.feed(cache, each, text(11)) for each in (sequence.fork(), sequence)]

    expected = run(MODEL.cache(client, "unmapped", mapped=False))
    monkeypatch.setattr(MODEL, "device", device)
    before = launches(client)
    assert_same_bits(run(MODEL.cache(client)), expected)
    assert launches(client) == before


@needs_emulator
def test_a_layer_neither_waits_nor_allocates_and_a_step_is_two_requests(client):
    cache, inputs = MODEL.cache(client), MODEL.inputs([0])
    sequence = MODEL.prefill(cache, text(6))
    before = client.status()["requests"]
    for warm in (False, *[True] * 5):
        with cache.step([sequence], [1]) as step, emulator.counting() as counts:
            for layer, qkv in enumerate(inputs):
                step.attend(layer, *qkv)
        assert not warm or (counts.host_waits, counts.allocations) == (0, 0)
    assert client.status()["requests"] - before == 2 * 6 + 1


@pytest.mark.parametrize("end", ["commit", "abort", "close"])
def test_the_end_of_a_step_follows_its_kernels_on_every_stream(daemon, use, end):
    client = use(daemon.unix)
    cache, streams = MODEL.cache(client), [torch.cuda.Stream() for _ in range(2)]
    inputs, step = MODEL.inputs(states_of(text(5))), cache.step([cache.sequence()], [5])
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[0]):
        keep_busy()
        for layer, (_, k, v) in enumerate(inputs):
            step.append(layer, k, v)
    with torch.cuda.stream(streams[1]):
        out = step.attend(0, inputs[0][0])
    getattr(client if end == "close" else step, end)()
    assert all(stream.query() for stream in streams)
    MODEL.layers[0].check(out.cpu(), states_of(text(5)))


def test_a_graph_cannot_capture_an_ordinary_steps_layer(client):
    cache, inputs = MODEL.cache(client), MODEL.inputs([0])
    step = cache.step([cache.sequence()], [1])
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        inputs[0][0].mul_(1)
        with pytest.raises(attnd.Unsupported, match="cannot capture a step's layer"):
            step.attend(0, *inputs[0])
    step.abort()


@needs_emulator
def test_both_processes_unmap_a_segment_with_its_last_page(start_daemon, use):
    """The worker must not keep it until its next step, which may need that memory."""

    def mapped(pid):
        return Path(f"/proc/{pid}/maps").read_text().count("memfd:emulated device")

    flags = "--device", "cuda:0", "--private", "--spill-memory", "64MiB"
    daemon = start_daemon(*flags, env=cuda_environment())
    client, model = use(daemon.unix), GpuDecoder(kv_heads=4, head_dim=128, page_size=16)
    cache, before = model.cache(client), (mapped("self"), mapped(daemon.process.pid))
    empty = cache.sequence()
    for request in (client.trim, cache.sequence, lambda: empty.reserve(0), empty.offload):
        with cache.sequence() as sequence:
            sequence.reserve(12_000)
            model.feed(cache, sequence, text(3))
            assert mapped("self") - before[0] == mapped(daemon.process.pid) - before[1] >= 3
        request()
        assert mapped("self") == before[0]
        eventually(lambda: mapped(daemon.process.pid) == before[1])
    assert launches(client) == 0


WORKER = """
import os, signal, sys, torch, attnd
from test_device_mapped import GPU, MODEL, text
torch.zeros(1, device=GPU)
cache = MODEL.cache(attnd.connect(sys.argv[1]))
step = cache.step([MODEL.prefill(cache, text(6), name="chat")], [6])
step.append(0, *MODEL.inputs(text(6))[0][1:])
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_worker_that_is_killed_mid_step_spoils_nothing_and_its_pages_come_back(daemon, client):
    cache, before = MODEL.cache(client), launches(client)
    environment = emulated_torch.environment() if emulated_torch.ACTIVE else cuda_environment()
    script = f"import sys; sys.path += {sys.path!r}\n{WORKER}"
    worker = subprocess.run(
        [sys.executable, "-c", script, daemon.unix], env=environment, check=False
    )
    assert (worker.returncode, launches(client)) == (-signal.SIGKILL, before)
    with cache.resume("chat", takeover=True) as chat:
        MODEL.feed(cache, chat, text(11))
        eventually(lambda: cache.stats().pages_used == 3)


# ---- What a layer costs ----

# Two layer groups, which alternate. The window hides nothing, so both tables are long.
ALTERNATING = GpuDecoder(layers=4, window=[None, 1 << 20] * 2, head_dim=32, dtype=BF16, page_size=8)
SHORT, LONG = 1041, 4113  # both have split-KV, and start a page with their last token
ID_BYTES = LONG // 8 * 8  # of the pages before that one


def decode_steps(cache, length):
    """Yields steps that add a token to a sequence of `length` - 2, each with its layers' inputs."""
    model, states, sequence = ALTERNATING, states_of(text(length)), cache.sequence()
    sequence.reserve(length)  # a job waits for a new slab
    for part in (states[:-100], states[-100:-2]):  # a table that outgrows its array is sent again
        with cache.step([sequence], [len(part)]) as step:
            for layer, (_, k, v) in enumerate(model.inputs(part)):
                step.append(layer, k, v)
    for state in states[-2:]:
        with cache.step([sequence], [1]) as step:
            yield step, model.inputs([state])
    sequence.close()


def check_last_step(outputs, length):
    for layer, out in zip(ALTERNATING.layers, outputs, strict=True):
        layer.check(out.cpu(), states_of(text(length)))


PLACES = {
    "host": lambda qkv: [x.cpu() for x in qkv],
    "fused": lambda qkv: torch.cat(qkv, 1).split([2, 1, 1], 1),
    "apart": lambda qkv: qkv,
}


@needs_emulator
@pytest.mark.parametrize("where", PLACES)
def test_a_layer_in_the_daemon_waits_once_and_uploads_no_table(daemon, client, where):
    cache, uploads = ALTERNATING.cache(client, mapped=False), {}
    for length in (SHORT, LONG):
        for step, inputs in decode_steps(cache, length):
            outputs, traces = [], []
            for layer, qkv in enumerate(inputs):
                given, before = PLACES[where](qkv), emulator.kernel_counts("common_gather").launches
                with (
                    emulator.tracing(daemon.process.pid) as there,
                    emulator.tracing(os.getpid()) as here,
                ):
                    outputs.append(step.attend(layer, *given))
                gathers = emulator.kernel_counts("common_gather").launches - before
                assert (len(here["copy"]), gathers) == (where == "fused", where == "apart")
                traces.append((there, here))
            uploads.setdefault(length, []).append([there["upload"] for there, _ in traces])
        check_last_step(outputs, length)
        for there, here in traces:
            assert len(there["wait"]) == 1
            assert len(there["download"]) == (where == "host")
            assert len(here["wait"]) == (where != "host")

    (short_first, short_next), (long_first, long_next) = uploads.values()
    # A group's later layers send the sequences with any q, k and v, and where to append.
    assert long_first[2:] == long_next[2:] == short_first[2:] == short_next[2:]
    assert [len(layer) for layer in long_next[2:]] == [2, 2]
    # Its first layer adds the page ids to the first of these: all of them, and later the new one.
    for group in range(2):
        assert long_first[group][0] - long_first[2][0] in (ID_BYTES, ID_BYTES + 8)  # padding
        assert long_next[group][0] == short_next[group][0] <= long_next[2][0] + 16


@needs_emulator
def test_a_layer_in_the_worker_uploads_no_table(client):
    def written():
        torch.cuda.synchronize()
        kernels = (f"{image}_{size}_write" for image in ("common", "hopper") for size in sizes)
        return sum(emulator.kernel_counts(name).global_bytes_written for name in kernels)

    cache, uploads, sizes = ALTERNATING.cache(client), {}, ("short", "long")
    for length in (SHORT, LONG):
        for step, inputs in decode_steps(cache, length):
            outputs, totals = [], [written()]
            for layer, qkv in enumerate(inputs):
                outputs.append(step.attend(layer, *qkv))
                totals.append(written())
            uploads.setdefault(length, []).append([b - a for a, b in pairwise(totals)])
        check_last_step(outputs, length)

    (short_first, short_next), (long_first, long_next) = uploads.values()
    assert long_first[2:] == long_next[2:] == short_first[2:] == short_next[2:]
    assert 0 < long_next[2] < long_next[0] < ID_BYTES < long_first[0]


@needs_emulator
def test_a_worker_frees_its_tables_on_the_gpu_with_its_last_sequence(client):
    def live_objects():
        client.trim()
        torch.cuda.synchronize()
        return emulator.driver_counts().live_objects

    cache, counts = MODEL.cache(client), []
    for _ in range(2):
        with cache.sequence() as sequence:
            MODEL.feed(cache, sequence, text(3))
        counts.append(live_objects())
    cache.drop()
    assert counts[0] == counts[1] == live_objects()


# ---- Decode plans ----


class Replayer:
    """A model's decode step in a graph."""

    def __init__(self, model, cache, batch_size, max_length):
        self.model, self.batch_size = model, batch_size
        self.plan = cache.decode_plan(batch_size, max_length)
        self.inputs, self.graph = model.inputs([0] * batch_size), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.outputs = [self.plan.attend(i, *qkv) for i, qkv in enumerate(self.inputs)]

    def load(self, states):
        padded = states + [0] * (self.batch_size - len(states))
        for static, new in zip(self.inputs, self.model.inputs(padded), strict=True):
            for to, tensor in zip(static, new, strict=True):
                to.copy_(tensor)

    def results(self):
        return [out.cpu() for out in self.outputs]


def no_waits_or_allocations(action):
    if not emulated_torch.ACTIVE:
        return action()
    with emulator.counting() as counts:
        result = action()
    assert (counts.host_waits, counts.allocations) == (0, 0)
    return result


@pytest.mark.parametrize(
    ("shape", "prompt", "steps"),
    [(MIXED, 9, 50), (FP8, 14, 6), (LATENT | {"dtype": BF16, "page_size": 256}, 1022, 4)],
    ids=["mixed", "fp8", "split-KV"],
)
def test_a_captured_step_equals_the_uncaptured_one_as_its_pages_change(
    client, shape, prompt, steps
):
    """A fork joins, then a prefix hit, and then the first sequence leaves."""
    model = GpuDecoder(**shape)
    captured, plain = model.cache(client), model.cache(client, "plain", mapped=False)
    replayer = Replayer(model, captured, 3, prompt + steps + 1)
    texts = [text(prompt)]
    ours, theirs = ([model.prefill(cache, texts[0])] for cache in (captured, plain))
    for turn in range(steps):
        for cache, sequences in ((captured, ours), (plain, theirs)):
            if turn == steps // 4:
                sequences.append(sequences[0].fork())
            if turn == steps // 2:
                sequences.append(cache.sequence(texts[0]))
                assert sequences[-1].length > 0
                model.feed(cache, sequences[-1], texts[0])
            if turn == 3 * steps // 4:
                sequences.pop(0).close()
        texts += [list(texts[0])] * (len(ours) - len(texts))
        texts = [[*ids, 1000 * i + turn] for i, ids in enumerate(texts[-len(ours) :])]
        states, tokens = [states_of(ids)[-1] for ids in texts], [ids[-1:] for ids in texts]

        replayer.load(states)
        with replayer.plan.step(ours, tokens=tokens):
            no_waits_or_allocations(replayer.graph.replay)
        with plain.step(theirs, [1] * len(theirs), tokens=tokens) as step:
            expected = model.attend(step, states)
        results = replayer.results()
        assert_same_bits([out[: len(ours)] for out in results], expected)
        assert not any(out[len(ours) :].any() for out in results)
    for layer, out in zip(model.layers, results, strict=True):
        layer.check(out[:1], states_of(texts[0]))
    attnd.synchronize()


def test_every_row_can_change_at_once_and_fill_the_table(client):
    cache, texts = MODEL.cache(client), [text(12, 100 * i) for i in range(3)]
    replayer = Replayer(MODEL, cache, 3, 12)
    for _ in range(2):
        texts.reverse()
        replayer.load([states_of(ids)[-1] for ids in texts])
        sequences = [MODEL.prefill(cache, ids[:-1]) for ids in texts]
        with replayer.plan.step(sequences):
            replayer.graph.replay()
        assert [sequence.length for sequence in sequences] == [12] * 3
        for layer, outputs in zip(MODEL.layers, replayer.results(), strict=True):
            for out, ids in zip(outputs, texts, strict=True):
                layer.check(out[None], states_of(ids))


@pytest.mark.parametrize("end", ["commit", "abort", "misfit", "freed", "closed"])
def test_a_replay_outside_a_step_writes_no_page(daemon, client, use, end):
    observed, worker = MODEL.cache(client), use(daemon.unix)
    cache = MODEL.cache(worker)
    replayer = Replayer(MODEL, cache, 1, 7)
    sequence = MODEL.prefill(cache, text(6), name="chat")
    replayer.load(states_of(text(7))[6:])
    step = replayer.plan.step([sequence])
    replayer.graph.replay()
    if end in ("abort", "closed"):
        (step.abort if end == "abort" else worker.close)()
    else:
        step.commit()
    if end == "misfit":
        with pytest.raises(attnd.InvalidArgument, match="8 tokens, and the plan's max_length is 7"):
            replayer.plan.step([sequence])
    if end == "freed":
        del replayer.plan

    with observed.resume("chat", takeover=True) as chat:
        MODEL.feed(observed, chat, text(8))
        before = [chat.read(layer) for layer in range(2)]
        replayer.load([1])
        replayer.graph.replay()
        assert all(out.isnan().all() for out in replayer.results())
        with pytest.raises(attnd.InvalidArgument, match="outside a step of that plan"):
            attnd.synchronize()
        assert_same_bits([chat.read(layer) for layer in range(2)], before)


def test_a_commit_knows_which_layers_have_run(client):
    cache, inputs = MODEL.cache(client), MODEL.inputs(states_of(text(7))[6:])
    plan, sequence = cache.decode_plan(1, 16), MODEL.prefill(cache, text(6))
    with plan.step([sequence]):
        for layer, qkv in enumerate(inputs):
            plan.attend(layer, *qkv)
    for layers in range(2):
        step = plan.step([sequence])
        for layer in range(layers):
            plan.attend(layer, *inputs[layer])
        with pytest.raises(attnd.InvalidArgument, match=f"layer {layers} of 2 has no keys"):
            step.commit()
        step.abort()
    MODEL.feed(cache, sequence, text(9))


def test_an_eager_layer_of_a_plan_may_take_over_1_gib_of_workspace(client):
    """It has no plan on the host to fall back to, and a capture needs it as a warm-up."""
    cache = client.cache("long", layers=1, kv_heads=1, head_dim=256, dtype=BF16, page_size=256)
    q, k, v = (torch.randn(1, heads, 256).to(BF16).to(GPU) for heads in (128, 1, 1))
    plan = cache.decode_plan(1, 1 << 23)
    with cache.sequence() as sequence, plan.step([sequence]):
        assert_same_bits(plan.attend(0, q, k, v), v.expand_as(q))
    cache.drop()


def test_bad_uses_of_a_plan_are_named(client):
    cache, (q, k, v) = MODEL.cache(client), MODEL.inputs([0])[0]
    plan, sequences = cache.decode_plan(1, 16), [cache.sequence() for _ in range(2)]
    unmapped, mask = MODEL.cache(client, "plain", mapped=False), torch.ones(16).bool().to(GPU)
    for words, misuse in {
        "mapped on a GPU": lambda: unmapped.decode_plan(1, 16),
        "batch_size is 0": lambda: cache.decode_plan(0, 16),
        "max_length is 0": lambda: cache.decode_plan(1, 0),
        "the most is 2\\^27": lambda: cache.decode_plan(4096, 1 << 24),
        "2 sequences, and the plan's batch_size is 1": lambda: plan.step(sequences),
        "has no sequences": lambda: plan.step([]),
        "k is missing": lambda: plan.attend(0, q),
        "q is on cpu": lambda: plan.attend(0, q.cpu(), k, v),
        "a mask or a bias": lambda: plan.attend(0, q, k, v, mask=mask),
    }.items():
        with pytest.raises(attnd.Error, match=words):
            misuse()
    step = plan.step(sequences[:1])
    with pytest.raises(attnd.InvalidArgument, match="neither committed nor aborted"):
        plan.step(sequences[1:])
    step.abort()
    assert cache.stats().pages_used == 0


def test_a_layers_output_may_lie_between_its_inputs_or_on_one(client):
    cache = client.cache("overlap", layers=1, kv_heads=2, head_dim=8, dtype=BF16)
    q, k, v, spare = torch.randn(5, 4, 2, 8).to(BF16).to(GPU).unbind(1)
    with cache.sequence() as sequence, cache.step([sequence], [5]) as step:
        expected, before = step.attend(0, q, k, v).cpu(), v.cpu()
        for out in spare, q:
            step.attend(0, q, out=out)
            assert_same_bits((out, v), (expected, before))
    cache.drop()
