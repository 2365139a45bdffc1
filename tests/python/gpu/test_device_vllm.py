"""The vLLM back end's attention on a GPU, with vLLM's layouts and metadata but without vLLM.

Like test_device_torch.py, it needs a GPU and TEST_REAL_GPU=1, or test_device_emulated.py.
"""

from functools import partial

import pytest
import torch

import attnd
import emulator
from attnd.vllm._attention import in_this_process
from attnd.vllm._pool import DaemonKernels
from drawing import seeded
from test_device_local import local, needs_emulator  # noqa: F401 (the fixture)
from test_device_torch import BF16, FP16, GPU
from test_torch_graphs import captured
from vllm_pages import LAYOUTS, Runner, draw_options, draw_requests

MIXED = [(70, 100), (1, 128), (3, 17)]  # on Hopper, the first runs on wgmma and the others on mma


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_graph_serves_any_batch_in_each_of_vllms_layouts(layout):
    [rng] = seeded(layout, 1)
    options = draw_options(rng) if LAYOUTS.index(layout) > 1 else {}
    runner = Runner(layout, rng.choice([FP16, BF16]), 80, GPU, **options)
    attend = partial(runner.attend, in_this_process(0))
    graph, _ = captured(partial(attend, runner.schedule([(1, 1)])))
    for requests in (MIXED, draw_requests(rng, 80)):
        batch = runner.schedule(requests)
        graph.replay()
        runner.check()
        replayed = runner.out.clone()
        attend(batch)
        assert torch.equal(runner.out, replayed)


@needs_emulator
def test_an_eager_layer_does_not_wait():
    runner = Runner("LBNHC", BF16, 80, GPU)
    batch = runner.schedule(MIXED)
    runner.attend(in_this_process(0), batch)
    with emulator.counting() as counts:
        runner.attend(in_this_process(0), batch)
    assert counts.host_waits == 0
    runner.check()


def test_a_bad_block_gives_nan_and_a_late_error():
    runner = Runner("LBNHC", BF16, 8, GPU)
    batch = runner.schedule([(2, 20)])
    runner.table[0, 1] = len(runner.cache)
    runner.attend(in_this_process(0), batch)
    with pytest.raises(attnd.InvalidArgument, match=f"has {len(runner.cache)} for sequence 0"):
        attnd.synchronize()
    assert runner.out[:2].isnan().all()


def test_the_daemon_runs_the_kernels_on_pages_that_it_shares(shared_daemon):
    kernels = DaemonKernels(shared_daemon("--device", "cuda:0", on_gpu=True).unix)
    with kernels:
        runner = Runner("LBNHC", BF16, 80, GPU)
    assert kernels.attend(runner.layer, runner.q, runner.cache, runner.schedule(MIXED), runner.out)
    runner.check()
