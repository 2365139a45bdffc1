"""Late NaN reports: the GPU's own search gives the report of a call that waits, and of the CPU.

Like test_device_torch.py, it needs a GPU and TEST_REAL_GPU=1, or test_device_emulated.py.
"""

import dataclasses
import math
import warnings
from contextlib import contextmanager

import pytest
import torch

import attnd
import emulated_torch
import emulator
from test_device_local import local  # noqa: F401
from test_device_mapped import client, daemon, uses_the_gpu  # noqa: F401
from test_device_torch import BF16, FP16, GPU, Moved, keep_busy
from test_torch_graphs import captured

BATCH, QUERIES, KEYS, HEADS, KV_HEADS, DIM = 2, 5, 12, 6, 3, 8
# Where faults are planted. The numbers differ, so that a report that mixes them up is caught.
SEQUENCE, HEAD, KV_HEAD, ROW, KEY = 1, 5, 2, 3, 9
AT_QUERY, AT_KEY = (SEQUENCE, ROW, HEAD), (SEQUENCE, KEY, KV_HEAD)
TENSORS = {  # the shape of each, and a place in it
    "q": ((BATCH, QUERIES, HEADS, DIM), (*AT_QUERY, 7)),
    "k": ((BATCH, KEYS, KV_HEADS, DIM), (*AT_KEY, 6)),
    "v": ((BATCH, KEYS, KV_HEADS, DIM), (*AT_KEY, 7)),
    "bias": ((BATCH, HEADS, QUERIES, KEYS), (SEQUENCE, HEAD, ROW, KEY)),
    "alibi_slopes": ((BATCH, HEADS), (SEQUENCE, HEAD)),
    "sinks": ((HEADS,), (HEAD,)),
    "dout": ((BATCH, QUERIES, HEADS, DIM), (*AT_QUERY, 0)),
    "dlse": ((BATCH, HEADS, QUERIES), (SEQUENCE, HEAD, ROW)),
}


def inputs(*extras, dtype=torch.float32, fill=torch.randn):
    return {
        name: fill(TENSORS[name][0]).to(
            torch.float32 if name in ("alibi_slopes", "dlse") else dtype
        )
        for name in ("q", "k", "v", *extras)
    }


def spoiled(name, value=math.nan, *extras, dtype=torch.float32):
    arguments = inputs(name, *extras, dtype=dtype)
    arguments[name][TENSORS[name][1]] = value
    return arguments


def large(value, of_query, of_key, arguments):
    arguments[of_query][AT_QUERY] = arguments[of_key][AT_KEY] = value
    return arguments


def changed(arguments, name, place, value):
    arguments[name][place] = value
    return arguments


def two_equal_keys(*extras):
    """fp16 zeros, where every row shares its weight between KEY and the key after it."""
    mask = (torch.arange(KEYS) == KEY) | (torch.arange(KEYS) == KEY + 1)
    return inputs("dout", *extras, dtype=FP16, fill=torch.zeros) | {"mask": mask}


def behind_a_hidden_nan(**hider):
    return changed(large(1e20, "q", "k", inputs()), "k", (SEQUENCE, 0), math.nan) | hider


def huge_values(*extras):
    return changed(inputs(*extras, fill=torch.zeros), "v", (SEQUENCE, ..., KV_HEAD, 1), 3e38)


def one_long_sequence():
    """More rows and keys than the search has threads, with faults that two threads find at once."""
    q, k, v = torch.randn(3, 1, 700, 1, DIM).to(BF16)
    v[0, 650, 0, 1], v[0, 651, 0, 0] = -math.inf, math.nan
    return {"q": q, "k": k, "v": v, "window_size": (3, 0)}


def packed(arguments):
    """With an empty sequence between the two."""
    offsets = torch.tensor([0, 1, 1, 2])
    lengths = {"cu_seqlens_q": offsets * QUERIES, "cu_seqlens_k": offsets * KEYS}
    return {name: x.flatten(0, 1) for name, x in arguments.items()} | lengths


NOT_FIRST = torch.arange(KEYS) > 0
# Each name is the tensor and the culprit that the last report must have, and perhaps a remark.
FAULTS = {
    "out q": lambda: spoiled("q", dtype=FP16),
    "out k": lambda: spoiled("k", math.inf, dtype=BF16),
    "out v": lambda: spoiled("v", -math.inf),
    "out v far in": one_long_sequence,
    "out bias": lambda: spoiled("bias", math.inf),
    "out bias for all queries": lambda: (
        (inputs() | {"bias": torch.zeros(KEYS).index_fill(0, torch.tensor(KEY), math.nan)})
        | {"causal": True}
    ),
    "out alibi_slopes": lambda: spoiled("alibi_slopes"),
    "out sinks": lambda: spoiled("sinks"),
    "out q.k": lambda: large(1e20, "q", "k", inputs(dtype=BF16)),
    "out q.k past a mask": lambda: behind_a_hidden_nan(mask=NOT_FIRST),
    "out q.k past a bias": lambda: behind_a_hidden_nan(bias=NOT_FIRST.float().log()),
    "out q.k past a window": lambda: behind_a_hidden_nan(window_size=(4, -1)),
    "out score": lambda: large(1e17, "q", "k", inputs()) | {"softmax_scale": 1e4},
    "out score with its bias": lambda: large(6e18, "q", "k", spoiled("bias", 3e38)),
    "out P.V": huge_values,
    "out out": lambda: (
        changed(inputs(dtype=FP16), "v", SEQUENCE, 65000) | {"dropout_p": 0.5, "dropout_seed": 1}
    ),
    "dq dout": lambda: spoiled("dout", math.inf, dtype=FP16),
    "dq v packed": lambda: packed(spoiled("v", math.nan, "dout", dtype=BF16)),
    "dq dlse": lambda: spoiled("dlse", math.nan, "dout"),
    "dq k after forward": lambda: spoiled("k", math.nan, "dout"),
    "dq P.V after forward": lambda: huge_values("dout"),
    "dq dout.v": lambda: large(1e20, "dout", "v", inputs("dout")),
    "dq dq": lambda: changed(large(10, "dout", "v", two_equal_keys()), "k", AT_KEY, 60000),
    "dk dk": lambda: changed(large(10, "dout", "v", two_equal_keys()), "q", AT_QUERY, 60000),
    "dv dv": lambda: changed(two_equal_keys(), "dout", (SEQUENCE, ..., HEAD, 2), 60000),
    "dbias dbias": lambda: large(1000, "dout", "v", two_equal_keys("bias")),
    "dsinks dsinks": lambda: (
        changed(inputs("dout", "dlse"), "dlse", (SEQUENCE, HEAD), 1e38)
        | {"sinks": torch.full((HEADS,), 40.0)}
    ),
}


def moved(arguments):
    return {n: Moved.apply(x) if torch.is_tensor(x) else x for n, x in arguments.items()}


def run(dout=None, dlse=None, **arguments):
    names = [name for name in ("q", "k", "v", "bias", "sinks") if name in arguments]
    leaves = [arguments[name].requires_grad_(dout is not None) for name in names]
    results = attnd.attention(**arguments, return_lse=True)
    if incoming := [x for x in (dout, dlse) if x is not None]:
        torch.autograd.grad(results[: len(incoming)], leaves, incoming)


@contextmanager
def reports():
    """Yields a list, which afterwards has the reports of the calls within, late ones too."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", attnd.NonFiniteWarning)
        yield found
        attnd.synchronize()
    found += [each.message.report for each in caught if each.category is attnd.NonFiniteWarning]


def reports_of(function, **arguments):
    with reports() as found:
        function(**arguments)
    return found


def as_late(found):
    return [
        dataclasses.replace(report, message=f"in an earlier call on cuda:0, {report.message}")
        for report in found
    ]


@pytest.fixture
def waiting(monkeypatch):
    """Like reports_of, for calls that wait, and so are searched on the host."""

    def reports_at_once(function, **arguments):
        with monkeypatch.context() as patch:
            patch.setattr(attnd._local_gpu, "is_wanted_at_once", lambda: True)
            return reports_of(function, **arguments)

    return reports_at_once


@pytest.mark.parametrize("fault", FAULTS)
def test_a_late_report_is_that_of_a_call_that_waits(waiting, fault):
    arguments = FAULTS[fault]()
    on_device, at_once = moved(arguments), waiting(run, **moved(arguments))
    assert [at_once[-1].tensor, at_once[-1].culprit] == fault.split()[:2]
    assert reports_of(run, **on_device) == as_late(at_once)
    on_cpu = reports_of(run, **arguments)[-1]
    assert (on_cpu.tensor, on_cpu.culprit) == (at_once[-1].tensor, at_once[-1].culprit)


@pytest.mark.skipif(not emulated_torch.ACTIVE, reason="only the emulator counts waits")
def test_the_search_needs_no_wait_and_runs_before_the_tensors_change():
    arguments = moved(spoiled("dout", math.inf))
    with reports() as found:
        with emulator.counting() as counts:
            run(**arguments)
        arguments["dout"].fill_(0)
    assert counts.host_waits == 0
    assert [(r.tensor, r.sequence, r.head, r.row, r.culprit) for r in found] == [
        ("dq", SEQUENCE, HEAD, ROW, "dout")
    ]


def test_each_replay_reports_its_own_fault_and_a_clean_one_nothing(waiting):
    static = moved(inputs("dout"))
    graph, _ = captured(lambda: run(**static))
    for name in ("v", None, "dout", None, "q"):
        arguments = spoiled(name, math.nan, "dout") if name else inputs("dout")
        for key, x in arguments.items():
            static[key].detach().copy_(x)
        late = reports_of(graph.replay)
        assert late == as_late(waiting(run, **static))
        assert {report.culprit for report in late} == ({name} if name else set())


def test_of_several_faults_the_first_is_reported():
    calls = [moved(inputs()), moved(spoiled("k")), moved(spoiled("q"))]
    with reports():
        graph, _ = captured(lambda: [run(**arguments) for arguments in calls])
    assert [report.culprit for report in reports_of(graph.replay)] == ["k"]


def test_a_call_on_another_stream_does_not_take_the_blame():
    calls = [moved(inputs()), moved(spoiled("v")), moved({n: x[:1] for n, x in inputs().items()})]
    torch.cuda.synchronize()
    with reports() as found:
        for arguments in calls:
            with torch.cuda.stream(torch.cuda.Stream()):
                keep_busy()
                run(**arguments)
    assert [(report.sequence, report.culprit) for report in found] == [(SEQUENCE, "v")]


def test_lengths_and_pages_that_only_the_gpu_knows_are_searched(waiting):
    q, k, v = spoiled("v").values()
    table, begins = torch.randperm(BATCH * 3 + 2)[2:].view(BATCH, 3), torch.tensor([0, 2])
    k[SEQUENCE, :2] = k[SEQUENCE, 11:] = math.nan  # outside the sequence
    pools = torch.full((2, BATCH * 3 + 2, 4, KV_HEADS, DIM), math.nan)
    pools[:, table] = torch.stack([k, v]).unflatten(2, (3, 4))
    lengths = {"cache_seqlens": torch.tensor([12, 11]), "cache_leftpad": begins}
    arguments = moved(
        {"q": q, "k_cache": pools[0], "v_cache": pools[1], "block_table": table.int()}
        | {name: x.int() for name, x in lengths.items()}
    )
    (late,) = reports_of(attnd.flash_attn_with_kvcache, **arguments)
    assert [late] == as_late(waiting(attnd.flash_attn_with_kvcache, **arguments))
    assert late.message.endswith(f"v was already NaN at sequence 1, head 2, row {KEY - 2}")


@pytest.mark.parametrize("planned", [False, True], ids=["step", "decode plan"])
@pytest.mark.parametrize(
    ("layout", "culprit"),
    [
        ({}, "v"),
        ({"kv_dtype": torch.int8}, "v"),
        ({"kv_dtype": torch.float8_e4m3fn}, "q.k"),
        ({"latent": True, "v_head_dim": DIM // 2}, "k"),
    ],
    ids=["plain", "int8", "fp8", "latent"],
)
def test_a_mapped_caches_pages_are_searched(client, waiting, planned, layout, culprit):  # noqa: F811
    sizes = {"layers": 2, "kv_heads": KV_HEADS, "head_dim": DIM, "page_size": 4, "dtype": BF16}
    cache = client.cache("searched", **sizes, **layout)
    arguments = inputs(dtype=BF16) if culprit == "q.k" else spoiled(culprit, dtype=BF16)
    q, k, v = (large(1e20, "q", "k", arguments) if culprit == "q.k" else arguments).values()
    keys = [k] if "latent" in layout else [k, v]
    new = [x.to(GPU) for x in (q[:, ROW], *(x[:, -1] for x in keys))]
    clean = [torch.zeros_like(x) for x in new]
    sequences = [cache.sequence() for _ in range(BATCH)]
    with cache.step(sequences, [KEYS - 1] * BATCH) as prefill:
        old = [x[:, :-1].flatten(0, 1).to(GPU) for x in keys]
        prefill.append(0, *map(torch.zeros_like, old))
        prefill.append(1, *old)

    def decode(plan=None):
        step = plan.step(sequences) if plan else cache.step(sequences, [1] * BATCH)
        (plan or step).attend(0, *clean)
        (plan or step).attend(1, *new)
        step.abort()

    (late,) = reports_of(decode, plan=cache.decode_plan(BATCH, 16) if planned else None)
    assert [late] == as_late(waiting(decode))
    assert (late.sequence, late.culprit) == (SEQUENCE, culprit)
    assert late.message.endswith(f" {KEY}")
    for sequence in sequences:
        sequence.close()
    cache.drop()


def test_the_nans_of_a_refused_call_are_not_reported():
    q, k, v = moved(inputs()).values()
    attnd.flash_attn_with_kvcache(q, k, v, cache_seqlens=torch.tensor([1, KEYS + 1]).to(GPU))
    with reports() as found, pytest.raises(attnd.InvalidArgument, match="its outputs are NaN"):
        attnd.synchronize()
    assert not found
