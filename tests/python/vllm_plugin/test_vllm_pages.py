"""The vLLM back end's attention on the CPU, without vLLM. `make test-vllm` runs it in vLLM."""

import importlib.metadata
from types import SimpleNamespace

import pytest
import torch

import attnd
import attnd.vllm
from attnd.vllm._attention import Batch, in_this_process
from attnd.vllm._daemon_kernels import daemon_kernels
from drawing import seeded
from vllm_pages import LAYOUTS, Runner, draw_options, draw_requests

DTYPES = torch.float32, torch.float16, torch.bfloat16


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mixed_batch_in_each_of_vllms_layouts(layout):
    for rng in seeded(layout, 8):
        runner = Runner(layout, rng.choice(DTYPES), 160, **draw_options(rng))
        batch = runner.schedule(draw_requests(rng, 160), causal=rng.random() < 0.8)
        runner.attend(in_this_process(-1), batch)
        runner.check()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_token_has_the_same_bits_in_a_prefill_among_others_and_decoded_alone(dtype):
    runner = Runner("LBNHC", dtype, 160)
    runner.attend(in_this_process(-1), runner.schedule([(70, 120), (1, 90), (30, 30)]))
    offsets, out = torch.tensor([0, 1], dtype=torch.int32), torch.empty_like(runner.out[:1])
    alone = Batch(offsets, runner.lengths[:1], runner.table[:1], 8, causal=True)
    runner.layer.attend(in_this_process(-1), runner.q[69:70], runner.cache, alone, out)
    assert torch.equal(out, runner.out[69:70])


@pytest.mark.parametrize("name", ["offsets", "lengths", "table"])
@pytest.mark.parametrize("spoil", [lambda x: x[:-1], torch.Tensor.long], ids=["short", "int64"])
def test_metadata_that_does_not_fit_together_is_refused(name, spoil):
    runner = Runner("LBNHC", torch.float32, 8)
    batch = runner.schedule([(2, 20)])
    setattr(batch, name, spoil(getattr(batch, name)))
    with pytest.raises(attnd.InvalidArgument, match="describe the same requests"):
        runner.attend(in_this_process(-1), batch)


def config(**options):
    transfer = SimpleNamespace(kv_connector="AttndConnector", kv_connector_extra_config=options)
    return SimpleNamespace(kv_transfer_config=transfer)


def attend_in_daemon(kernels, runner):
    batch = runner.schedule([(20, 50), (1, 100)])
    return kernels.attend(runner.layer, runner.q, runner.cache, batch, runner.out), batch


def test_the_daemon_gives_the_same_bits_until_it_dies(start_daemon):
    daemon = start_daemon()
    kernels = daemon_kernels(config(kernels="daemon", address=daemon.unix))
    with kernels:
        runner = Runner("LBNHC", torch.bfloat16, 24)
    done, batch = attend_in_daemon(kernels, runner)
    assert done
    assert int(daemon.device()["launches"]) == 1
    theirs = runner.out.clone()
    runner.attend(in_this_process(-1), batch)
    assert torch.equal(runner.out, theirs)

    daemon.kill()
    done, batch = attend_in_daemon(kernels, runner)
    assert not done
    runner.attend(in_this_process(-1), batch)
    runner.check()


@pytest.mark.parametrize("why", ["tcp", "allocated elsewhere"])
def test_the_daemons_kernels_never_copy_the_cache(daemon, why):
    address = daemon.tcp if why == "tcp" else daemon.unix
    kernels = daemon_kernels(config(kernels="daemon", address=address))
    runner = Runner("LBNHC", torch.float32, 24)
    if why == "tcp":
        with kernels:
            runner = Runner("LBNHC", torch.float32, 24)
    with pytest.raises(attnd.Unsupported, match="needs a daemon on a Unix socket"):
        attend_in_daemon(kernels, runner)


def test_where_the_kernels_run_is_checked():
    assert daemon_kernels(SimpleNamespace(kv_transfer_config=None)) is None
    assert daemon_kernels(config(address="unix:/nowhere")) is None
    with pytest.raises(attnd.InvalidArgument, match="kernels is 'demon'"):
        daemon_kernels(config(kernels="demon"))
    with pytest.raises(attnd.InvalidArgument, match="ATTND_ADDRESS"):
        daemon_kernels(config(kernels="daemon"))


@pytest.mark.parametrize("version", ["0.35.2", "0.360.0", "1.36.0"])
def test_another_vllm_is_told_which_to_install(version, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
    with pytest.raises(attnd.Unsupported, match=rf"this is {version}.*vllm==0\.36"):
        attnd.vllm.check_version()
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.36.1+cu130")
    attnd.vllm.check_version()
