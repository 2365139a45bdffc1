"""A failing call is saved safely, and its replay says who is at fault."""

import errno
import json
import math
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import attnd
from attnd import _capture, _fp64, replay
from attnd.replay import Status
from daemons import DATA, PATIENCE

# Never regenerate this file: it stands for the captures that users already have.
VERSION_1 = DATA / "capture-v1.safetensors"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTND_CAPTURE_DIR", str(tmp_path / "captures"))
    return tmp_path / "captures"


@pytest.fixture
def judge(client, folder, monkeypatch, capsys):
    """Saves a call as if it had failed at the given place, and replays it."""

    def run(arguments, tensor="out", sequence=1, head=2):
        monkeypatch.setenv("ATTND_CAPTURE_DIR", str(folder))
        path = _capture.save(arguments, a_report(tensor, sequence, head))
        return replay.main([str(path)]), capsys.readouterr().out

    return run


def a_report(tensor="out", sequence=1, head=2):
    return attnd.Report(tensor, sequence, head, 0, "overflow", tensor, "something overflowed")


def a_call(dtype=torch.float32, *, backward=False):
    shapes = {"q": (2, 6, 4, 8), "k": (2, 9, 2, 8), "v": (2, 9, 2, 8)}
    shapes |= {"dout": shapes["q"]} if backward else {}
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


def every_option(dtype, align):
    """A packed backward call, with empty sequences, and rows and keys outside every sequence."""
    return {
        "q": torch.randn(42, 4, 8).to(dtype),
        "k": torch.randn(160, 2, 8).to(dtype),
        "v": torch.randn(160, 2, 6).to(dtype),
        "cu_seqlens_q": torch.tensor([0, 0, 25, 37, 40]),
        "cu_seqlens_k": torch.tensor([0, 3, 153, 158, 158]),
        "softmax_scale": -0.4,
        "window_size": (140, 130),
        "align": align,
        "softcap": 3.0,
        "alibi_slopes": torch.rand(4, 4) / 50,
        "sinks": torch.randn(4),
        "mask": torch.rand(4, 1, 25, 150) < 0.8,
        "bias": torch.randn(4, 1, 150),
        "dropout_p": 0.3,
        "dropout_seed": 2**62 + 12345,
        "dout": torch.randn(42, 4, 6).to(dtype),
        "dlse": torch.randn(4, 42),
    }


def fail():
    """Makes a call that reports a NaN, and returns the warnings."""
    call = a_call()
    call["q"][1, 3, 2] = math.nan
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        attnd.attention(**call, causal=True)
    return [warning.message for warning in caught]


def spoil(monkeypatch, change, gradient_of=None):
    """Gives attnd a faulty kernel: `change` alters its output, or one gradient."""
    attention = attnd.attention

    def faulty(**arguments):
        if gradient_of:
            arguments[gradient_of].register_hook(lambda gradient: change(gradient.clone()))
        out, lse = attention(**arguments)
        return out if gradient_of else change(out.clone()), lse

    monkeypatch.setattr(attnd, "attention", faulty)


def add(amount, index):
    def change(x):
        x[index] += amount
        return x

    return change


# Saving


def test_a_failing_call_is_saved_for_its_owner_only_and_named_in_the_warning(client, folder):
    (warning,) = fail()
    (path,) = folder.iterdir()
    assert str(path) in str(warning)
    assert path.stat().st_mode & 0o777 == 0o600
    capture = _capture.load(path)
    assert capture.arguments["causal"] is True
    assert capture.arguments["q"][1, 3, 2].isnan().all()
    assert [capture.report[key] for key in ("sequence", "head", "row")] == [1, 2, 3]


def test_nothing_is_saved_for_a_clean_call_or_without_the_variable(client, folder, monkeypatch):
    attnd.attention(**a_call())
    monkeypatch.delenv("ATTND_CAPTURE_DIR")
    assert _capture.save(a_call(), a_report()) is None
    assert not folder.exists()


def test_every_argument_survives_a_round_trip(folder):
    call = every_option(torch.bfloat16, "top-left")
    loaded = _capture.load(_capture.save(call, a_report())).arguments
    assert loaded.pop("align") == call.pop("align")
    assert_close(loaded, call, atol=0, rtol=0)


def test_shared_strided_empty_and_broadcast_tensors_are_saved_at_their_own_size(folder):
    qkv = torch.randn(1, 5, 3, 2, 8, requires_grad=True)
    same = torch.randn(1, 5, 2, 8)
    call = {
        "q": qkv[:, :, 0],
        "k": same,
        "v": same,
        "dout": torch.ones(()).expand(1, 5, 2, 8),
        "mask": (torch.rand(7) < 0.5).expand(100, 100, 100, 7),
        "bias": torch.empty(1, 0).expand(3, 0),
    }
    path = _capture.save(call, a_report())
    assert path.stat().st_size < 4096
    loaded = _capture.load(path).arguments
    assert loaded["mask"].stride()[:3] == (0, 0, 0)
    assert_close(loaded, call, atol=0, rtol=0)


@pytest.mark.parametrize(("limit", "expected"), [("", 8), ("3", 3), ("0", 0)])
def test_writers_that_fail_together_stay_within_the_limit(folder, monkeypatch, limit, expected):
    monkeypatch.setenv("ATTND_CAPTURE_LIMIT", limit)
    start = Barrier(16)

    def save(rank):
        start.wait(PATIENCE)
        return _capture.save({"q": torch.full((1000,), rank)}, a_report())

    with ThreadPoolExecutor(16) as pool:
        saved = {rank: path for rank, path in enumerate(pool.map(save, range(16))) if path}
    assert len(saved) == expected
    assert sorted(folder.iterdir()) == sorted(saved.values())
    assert all((_capture.load(path).arguments["q"] == rank).all() for rank, path in saved.items())


def test_files_and_claims_that_are_already_there_count_and_are_left_alone(folder, monkeypatch):
    monkeypatch.setenv("ATTND_CAPTURE_LIMIT", "3")
    (folder / "capture-1.partial").mkdir(parents=True)
    earlier = [folder / name for name in ("capture-0.safetensors", "capture-1.partial/draft")]
    for path in earlier:
        path.write_text("mine")
    assert _capture.save(a_call(), a_report()) == folder / "capture-2.safetensors"
    assert _capture.save(a_call(), a_report()) is None
    assert [path.read_text() for path in earlier] == ["mine", "mine"]


def test_a_full_disk_warns_and_leaves_no_torn_file(client, folder, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_text("half")
        assert not list(folder.glob("*.safetensors"))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("safetensors.torch.save_file", fill_the_disk)
    complaint, warning = fail()
    assert os.strerror(errno.ENOSPC) in str(complaint)
    assert warning.report.culprit == "q"
    assert not list(folder.iterdir())


@pytest.mark.parametrize("limit", ["-1", "many", "1.5"])
def test_a_bad_limit_warns_and_does_not_hide_the_report(client, folder, monkeypatch, limit):
    monkeypatch.setenv("ATTND_CAPTURE_LIMIT", limit)
    complaint, warning = fail()
    assert f"ATTND_CAPTURE_LIMIT is '{limit}'" in str(complaint)
    assert warning.report.culprit == "q"


def test_a_bad_folder_does_not_hide_the_report_even_if_warnings_are_errors(client, folder):
    folder.write_text("a file")
    call = a_call()
    call["v"][0] = math.inf
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("error")
        with pytest.raises(attnd.NonFiniteWarning):
            attnd.attention(**call)
    assert f"could not save a capture in {folder}" in str(shown[0].message)


# Opening


def test_a_version_1_capture_still_replays_from_the_command_line(daemon, folder):
    child = subprocess.run(
        [sys.executable, "-m", "attnd.replay", VERSION_1],
        env=os.environ | {"ATTND_ADDRESS": daemon.unix, "ATTND_STRICT": "1"},
        capture_output=True,
        text=True,
        timeout=3 * PATIENCE,
    )
    assert (child.returncode, child.stderr) == (3, "")
    assert "dout at sequence 1, head 1, row 2 is already inf" in child.stdout
    assert not folder.exists(), "the replay was captured again"


def with_metadata(path, **changes):
    with safe_open(VERSION_1, framework="pt") as file:
        save_file(load_file(VERSION_1), path, file.metadata() | changes)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: None, "cannot be read: No such file"),
        (lambda path: path.mkdir(), "cannot be read: Is a directory"),
        (lambda path: path.touch(), "is torn"),
        (lambda path: path.write_text("some other kind of file"), "not a safetensors file"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes()[:-1]), "is torn"),
        (lambda path: save_file({"weight": torch.ones(1)}, path), "not an attnd capture"),
        (lambda path: with_metadata(path, version="2"), "a capture of version 2"),
        (lambda path: with_metadata(path, options="{"), "damaged metadata"),
        (lambda path: with_metadata(path, shapes=json.dumps({"x": [1]})), "is torn"),
        (lambda path: with_metadata(path, shapes="{}"), "does not hold a whole call"),
        (lambda path: with_metadata(path, report="{}"), "does not hold a whole call"),
    ],
)
def test_a_file_that_is_not_a_whole_capture_is_refused_by_name(tmp_path, capsys, make, reason):
    path = tmp_path / "suspect.safetensors"
    make(path)
    assert replay.main([str(path)]) == Status.NOT_REPLAYED
    message = capsys.readouterr().err
    assert str(path) in message
    assert reason in message


# Verdicts


def test_a_real_backward_failure_is_captured_and_traced_to_its_input(client, folder, capsys):
    call = every_option(torch.float16, "bottom-right") | {"dropout_seed": None}
    dout, dlse = call.pop("dout"), call.pop("dlse")
    dlse[3, 5] = math.nan
    call["q"].requires_grad_()
    results = attnd.attention(**call, return_lse=True)
    with pytest.warns(attnd.NonFiniteWarning):
        torch.autograd.backward(results, [dout, dlse])

    (path,) = folder.iterdir()
    saved = _capture.load(path).arguments
    del saved["dout"], saved["dlse"]
    assert torch.equal(attnd.attention(**saved), results[0]), "the dropout seed was lost"
    assert replay.main([str(path)]) == Status.INPUTS
    assert "dlse at sequence 1, head 3, row 5 is already nan" in capsys.readouterr().out


def test_a_failure_on_a_paged_cache_is_captured_and_traced_to_its_key(client, folder, capsys):
    k_cache, v_cache = torch.randn(2, 6, 4, 2, 8)
    v_cache[0] = v_cache[2, 1, 1] = math.nan  # an unused page, and key 5 of sequence 1
    with pytest.warns(attnd.NonFiniteWarning):
        attnd.flash_attn_with_kvcache(
            torch.randn(2, 1, 4, 8),
            k_cache,
            v_cache,
            cache_seqlens=torch.tensor([3, 7], dtype=torch.int32),
            block_table=torch.tensor([[4, 0], [5, 2]], dtype=torch.int32),
            alibi_slopes=torch.rand(4),
        )
    (path,) = folder.iterdir()
    assert replay.main([str(path)]) == Status.INPUTS
    assert "v at sequence 1, head 1, key 5 is already nan" in capsys.readouterr().out


@pytest.mark.parametrize("tensor", ["dq", "dbias", "dsinks"])
@pytest.mark.parametrize("align", ["bottom-right", "top-left"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_sound_call_with_every_option_does_not_reproduce(
    judge, monkeypatch, dtype, align, tensor
):
    monkeypatch.setattr(_fp64, "_SCORES_AT_ONCE", 1000)  # several runs of rows
    status, text = judge(every_option(dtype, align), tensor)
    assert status == Status.NOT_REPRODUCED, text


@pytest.mark.parametrize("size", [1e-3, 1e2, 1e4])
def test_a_sound_call_of_any_magnitude_does_not_reproduce(judge, size):
    call = {name: x * size for name, x in a_call(torch.bfloat16, backward=True).items()}
    status, text = judge(call | {"causal": True})
    assert status == Status.NOT_REPRODUCED, text


@pytest.mark.parametrize(
    ("name", "index", "place"),
    [
        ("q", (1, 3, 2), "sequence 1, head 2, row 3"),
        ("k", (1, 4, 1), "sequence 1, head 1, key 4"),
        ("v", (1, 4, 1), "sequence 1, head 1, key 4"),
        ("bias", (3, 4), "sequence 1, head 2, row 3, key 4"),
        ("alibi_slopes", 2, "sequence 1, head 2"),
        ("sinks", 2, "sequence 1, head 2"),
        ("dout", (1, 3, 2), "sequence 1, head 2, row 3"),
        ("dlse", (1, 2, 3), "sequence 1, head 2, row 3"),
    ],
)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_input_that_is_not_finite_is_blamed_alone(judge, name, index, place, value):
    shapes = {"bias": (6, 9), "alibi_slopes": (4,), "sinks": (4,), "dlse": (2, 4, 6)}
    call = a_call(backward=True) | {extra: torch.rand(shape) for extra, shape in shapes.items()}
    call[name][index] = value
    status, text = judge(call)
    assert status == Status.INPUTS
    assert text.endswith(f"the inputs are at fault\n  {name} at {place} is already {value}\n")


@pytest.mark.parametrize(
    ("dtype", "fills", "options", "reason"),
    [
        (torch.float32, {"q": 1e20, "k": 1e20}, {}, "|q|.|k| at sequence 1, head 2, row 0, key 0"),
        (torch.float32, {"q": 1e17, "k": 1e17}, {"softmax_scale": 1e4}, "the score at sequence 1"),
        (torch.float32, {"q": 0, "v": 3e38}, {}, "Sk * max|v| at sequence 1, head 1, key 0"),
        (torch.float32, {"dout": 1e20, "v": 1e20}, {}, "|dout|.|v| at sequence 1, head 2, row 0"),
        (
            torch.float16,
            {"q": 0, "v": 0, "dout": 6e4},
            {},
            "the true dv at sequence 1, head 1, row 0 is 8e+04; float16 ends at 6.55e+04",
        ),
    ],
)
def test_inputs_too_large_for_the_contract_are_blamed(judge, dtype, fills, options, reason):
    call = a_call(dtype, backward=True)
    for name, value in fills.items():
        call[name][1] = value
    status, text = judge(call | options)
    assert status == Status.INPUTS
    assert reason in text


@pytest.mark.parametrize("gradient_of", [None, "q", "k", "v", "bias", "sinks"])
@pytest.mark.parametrize(("amount", "reason"), [(math.nan, "is not finite"), (0.1, "is off by")])
def test_a_faulty_kernel_is_blamed(judge, monkeypatch, gradient_of, amount, reason):
    tensor = f"d{gradient_of}" if gradient_of else "out"
    call = a_call(backward=True) | {"bias": torch.randn(6, 9), "sinks": torch.randn(4)}
    spoil(monkeypatch, add(amount, 1), gradient_of)
    status, text = judge(call, tensor, head=1)
    assert status == Status.KERNEL
    assert f"the kernel is at fault\n  {tensor} {reason}" in text


def test_a_nan_that_nothing_sees_does_not_excuse_a_faulty_kernel(judge, monkeypatch):
    call = a_call(backward=True) | {"mask": torch.ones(6, 9).bool(), "bias": torch.zeros(6, 9)}
    call["mask"][:, 4] = call["mask"][3] = False
    call["k"][:, 4] = call["v"][:, 4] = call["bias"][:, 4] = call["q"][:, 3] = math.nan
    spoil(monkeypatch, add(math.nan, (1, 0, 2)))
    assert judge(call)[0] == Status.KERNEL


def test_a_nan_in_dout_does_not_excuse_a_faulty_forward(judge, monkeypatch):
    call = a_call(backward=True)
    call["dout"][1] = math.nan
    spoil(monkeypatch, add(math.nan, (1, 0, 2)))
    assert judge(call)[0] == Status.KERNEL


def test_a_fault_that_moves_to_rows_outside_every_sequence_is_still_found(judge, monkeypatch):
    spoil(monkeypatch, add(math.nan, -1))
    status, text = judge(every_option(torch.float32, "top-left"))
    assert status == Status.KERNEL
    assert "compared: the whole call" in text


def test_a_missing_daemon_is_not_a_verdict(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ATTND_ADDRESS", f"unix:{tmp_path}/absent.sock")
    attnd.set_default_client(None)
    assert replay.main([str(VERSION_1)]) == Status.NOT_REPLAYED
    assert "absent.sock" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("dtype", "k", "v", "words"),
    [
        (torch.float16, 1e4, 6e4, "before they cancel"),
        (torch.float32, 1e20, 1e10, "before they cancel"),
        (torch.float32, 1e-3, 1.6e19, "2 |dout|.|v|"),
    ],
)
def test_terms_too_large_to_cancel_are_the_inputs_fault(judge, dtype, k, v, words):
    signs = torch.tensor([1.0, -1, -1, -1, -0.7, -0.3, -0.9])
    call = {
        "q": torch.zeros(1),
        "k": torch.full((7,), k),
        "v": signs * v,
        "dout": torch.tensor([v]),
    }
    status, text = judge(
        {name: x.view(1, -1, 1, 1).to(dtype) for name, x in call.items()}, "dq", 0, 0
    )
    assert status is Status.INPUTS
    assert words in text
