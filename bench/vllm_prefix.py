"""The tokens that AttndConnector skips, and `vllm serve`'s time to first token, on the CPU.

Run it with the Python that `make test-vllm` installs: .venv/vllm/bin/python bench/vllm_prefix.py
"""

import argparse
import importlib
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import attnd
from method import MODEL, cpu_name, print_header, print_row, serving

PAGE = 16
SAVE_SECONDS = 60


class Reply(NamedTuple):
    token: int
    skipped: int
    seconds: float


def ask(server: Any, prompt: list[int]) -> Reply:
    start = time.perf_counter()
    (token,), skipped = server.complete(prompt, 1)
    return Reply(token, skipped, time.perf_counter() - start)


def wait_for_saves(address: str, pages: int) -> None:
    deadline = time.monotonic() + SAVE_SECONDS
    with attnd.connect(address) as client:
        while sum(int(each["pages_evictable"]) for each in client.status()["caches"]) < pages:
            if time.monotonic() > deadline:
                raise SystemExit("FAILED: the daemon did not get the prompts")
            time.sleep(0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[260, 1030, 2050])
    parser.add_argument("--rounds", type=int, default=3, help="prompts of each length")
    arguments = parser.parse_args()

    # vLLM's wheel runs without a GPU only with the tests' settings and stand-ins.
    tests = Path(__file__).parents[1] / "tests"
    sys.path += [str(tests / "vllm"), str(tests / "python/support")]
    importlib.import_module("conftest")
    harness = importlib.import_module("harness")

    lengths = [length for length in arguments.lengths for _ in range(arguments.rounds)]
    warm_up, *prompts = harness.random_prompts(PAGE - 1, *lengths)
    replies: dict[str, list[Reply]] = {}
    with serving("--device=cpu") as address:
        transfer = {"kv_connector": "AttndConnector", "kv_role": "kv_both"}
        options = {
            "kv_transfer_config": transfer | {"kv_connector_extra_config": {"address": address}},
            "max_model_len": max(lengths) + 1,
            "max_num_batched_tokens": 512,
            "kv_cache_memory_bytes": 1 << 30,
        }

        def measure(name: str, server: Any) -> None:
            ask(server, warm_up)
            replies[name] = []
            for count, prompt in enumerate(prompts, 1):
                replies[name].append(ask(server, prompt))
                wait_for_saves(address, sum(length // PAGE for length in lengths[:count]))

        with harness.Server(MODEL, **options) as first:
            measure("The first, on a miss", first)
            with harness.Server(MODEL, **options) as second:
                measure("A second", second)
        with harness.Server(MODEL, **options) as restarted:
            measure("The first, after kill -9", restarted)

    if len({tuple(each.token for each in row) for row in replies.values()}) > 1:
        raise SystemExit("FAILED: the instances gave different tokens")
    print(f"\n{MODEL} in float32 on {cpu_name()}, medians of {arguments.rounds} prompts")
    print_header("Prompt tokens", "Instance", "Tokens skipped", "Time to first token")
    for length in arguments.lengths:
        for name, row in replies.items():
            its = [reply for reply, each in zip(row, lengths, strict=True) if each == length]
            seconds = statistics.median(reply.seconds for reply in its)
            print_row(length, name, min(reply.skipped for reply in its), f"{seconds * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
