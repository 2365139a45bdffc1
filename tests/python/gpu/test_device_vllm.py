"""The vLLM plug-in's attention and copies on a GPU, in vLLM's layouts but without vLLM.

Like test_device_torch.py, it needs a GPU and TEST_REAL_GPU=1, or test_device_emulated.py.
"""

import threading
from array import array
from functools import partial

import pytest
import torch

import attnd
import emulator
from attnd.vllm._attention import in_this_process
from attnd.vllm._connector_identity import hash_contents
from attnd.vllm._connector_pages import Pages
from attnd.vllm._connector_store import Store
from attnd.vllm._connector_worker import StepPlan, Transfer, Transfers
from attnd.vllm._daemon_kernels import DaemonKernels
from daemons import PATIENCE, eventually
from drawing import seeded
from test_device_local import local, needs_emulator  # noqa: F401 (the fixture)
from test_device_torch import BF16, FP16, GPU
from test_torch_graphs import captured
from vllm_pages import BLOCK, LAYOUTS, Runner, draw_options, draw_requests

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


def test_an_eager_layer_without_room_for_its_workspace_is_planned_on_the_host():
    """vLLM caps PyTorch's allocator near what its profiling run took, which has no long request."""
    runner = Runner("LBNHC", BF16, 80, GPU)
    batch = runner.schedule(MIXED)
    batch.width = 1 << 19  # for which a plan on the GPU takes hundreds of MiB
    batch.table = torch.nn.functional.pad(batch.table, (0, batch.width))
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + (64 << 20)
    refusals = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        runner.attend(in_this_process(0), batch)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > refusals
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


# The connector


@pytest.mark.parametrize("layout", ["LBHNC", "BLNHC"])
@pytest.mark.parametrize("is_reused", [False, True], ids=["in place", "reused"])
def test_saves_and_loads_keep_their_order_with_the_models_stream(layout, is_reused, shared_daemon):
    """The model's writes are only enqueued, and the emulator runs them as late as it may."""
    source, target = (Runner(layout, BF16, 1, GPU).cache for _ in range(2))
    keys = torch.randn(source.shape).to(BF16)
    new, stale = keys.to(GPU), torch.ones(source.shape, dtype=BF16).to(GPU)
    daemon = shared_daemon("--device", "cpu")
    store, ids = Store(daemon.unix, PATIENCE), array("q", range(3 * BLOCK))
    saver, loader = (Transfers(store, Pages([[x]], [BLOCK]), "", str) for x in (source, target))
    save, load = (Transfer("r", "w", None, ids, 0, (each,)) for each in ([5, 1, 7], [2, 9, 4]))
    release = threading.Event()
    torch.cuda.synchronize()

    with torch.cuda.stream(torch.cuda.Stream()):  # vLLM too has its own
        if is_reused:
            saver._saver.submit(release.wait, PATIENCE)
        source.copy_(new)
        saver.after_step(StepPlan(saves_after=[save]))
        if is_reused:
            saver.before_step(StepPlan(new_blocks={1}))
            source.copy_(stale)
            torch.cuda.current_stream().synchronize()
            release.set()
        saver.flush()

        target.copy_(stale)
        loader.load([load])
        eventually(lambda: loader.finished_loads() == {"r": True})
        expected = torch.ones_like(keys)
        expected[load.tables[0]] = keys[save.tables[0]]
        assert torch.equal(target.cpu(), expected)
    for each in (saver, loader):
        each.close()


def test_hashing_transposed_weights_copies_one_at_a_time():
    """vLLM's fp8 weights are so, and its cache has taken the GPU's free memory by then."""
    weights = [torch.ones(512, 1024).to(GPU).T for _ in range(8)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert hash_contents(weights) == hash_contents([each.contiguous() for each in weights[:1]] * 8)
    assert torch.cuda.max_memory_allocated() - before < 3 * weights[0].nbytes
