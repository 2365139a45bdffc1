"""Each kind of cache gives right outputs and exact page counts through a random simulation."""

import pytest
import torch

from daemons import cuda_environment
from decoder import Decoder
from simulation import OPERATIONS, TWO_GROUPS, Simulation

MIXED = {"layers": 3, "kv_heads": [1, 2, 1], "head_dim": [8, 6, 8], "window": [None, 7, None]}
LATENT = {"layers": 2, "head_dim": 24, "v_head_dim": 16, "latent": [True, False]}
CACHES = {
    "plain": {},
    "pages of one token": {"page_size": 1, "layers": 2, "window": [1, 4], "rollback": 2},
    "mixed layers": MIXED | {"rollback": 3, "dtype": torch.float16},
    "only a window": {"window": 5, "page_size": 2},
    "latent fp8": LATENT | {"kv_dtype": torch.float8_e4m3fn, "page_size": 8},
    "fixed int8": MIXED | {"kv_dtype": torch.int8, "k_scale": 1 / 64, "v_scale": 1 / 32},
    "capped": MIXED | {"max_tokens": 96, "rollback": 1},
    "spilling to memory": TWO_GROUPS,
    "spilling to disk": TWO_GROUPS,
}


def simulate(start_daemon, folder, name, seed, count, *flags, **popen):
    spills = name.startswith("spilling")
    place = ("--spill-dir", folder) if "disk" in name else ("--spill-memory", "64MiB")
    budget = ("--kv-memory", "320KiB" if spills else "64MiB")
    daemon = start_daemon("--threads", "1", *budget, *place, *flags, **popen)
    simulation = Simulation(daemon, Decoder(**CACHES[name]), seed, spills)
    assert simulation.caches[0].mapped == ("--private" in flags)
    simulation.run(count)
    simulation.leave()
    print(dict(simulation.seen))
    return +simulation.seen, simulation.outputs.digest()


@pytest.mark.parametrize("name", CACHES)
def test_outputs_are_right_and_page_counts_exact(start_daemon, tmp_path, name):
    """A private daemon maps the cache. Its client over TCP then still has layers run for it."""
    seen, bits = simulate(start_daemon, tmp_path, name, 0, 800)
    assert simulate(start_daemon, tmp_path, name, 0, 800, "--private") == (seen, bits)
    expected = {operation.__name__ for operation in OPERATIONS}
    expected |= {"hit", "restored", "aborted", "committed", "kept a path"}
    expected |= {"copied"} if name != "pages of one token" else set()
    expected |= {"evicted", "refused", "restored a prefix"} if name == "capped" else set()
    expected |= (
        {"evicted", "spilled", "restored a prefix"} if name.startswith("spilling") else set()
    )
    assert expected <= seen.keys()


@pytest.mark.emu
@pytest.mark.parametrize("name", ["mixed layers", "latent fp8", "spilling to memory"])
def test_on_cuda_too(start_daemon, tmp_path, name):
    seen, _ = simulate(
        start_daemon, tmp_path, name, 1, 400, "--device", "cuda:0", env=cuda_environment()
    )
    assert {"copied", "restored", "kept a path"} <= seen.keys()


@pytest.mark.large
@pytest.mark.parametrize("seed", range(1, 4))
@pytest.mark.parametrize("name", CACHES)
@pytest.mark.parametrize("flags", [(), ("--private",)], ids=["unmapped", "mapped"])
def test_for_much_longer(start_daemon, tmp_path, name, seed, flags):
    seen, _ = simulate(start_daemon, tmp_path, name, seed, 5000, *flags)
    assert seen["committed"] > 500
