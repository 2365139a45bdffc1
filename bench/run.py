"""Times attnd on the CPU, in the worker and through its socket, alternately with PyTorch."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import matplotlib.pyplot as plt
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.utils import logging

import attnd
import attnd.hf
import method
import ordinary
from method import DTYPE, check, exit_if_wrong, medians, one_turn, print_header, print_row, verdict
from workloads import WORKLOADS, Workload

BUILD = Path(__file__).parent.parent / "build"
# A shorter turn can fall wholly inside a transient disturbance, so it is repeated more often.
BRIEF_TURN_SECONDS = 0.1
# Variables that limit attnd, and PyTorch's own kernels, oneDNN and MKL, to an instruction set.
ISA_VARIABLES = {
    "avx2": {
        "ATTND_ISA": "avx2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    }
}
HEAD_DIM = 128  # in `call` and `memory`
CALLS_PER_TURN = 2000
C_TARGET, PYTHON_TARGET = 2.5, 6  # the limit on a call's time, in bare round trips
# On both sides. Without bf16 instructions, matrix products are slow in anything else.
MODEL_DTYPE = torch.float32
MEMORY_LENGTHS = (2048, 4096, 8192, 16384, 32768)
MEMORY_HEADS, MEMORY_KV_HEADS = 2, 1


class Comparison(NamedTuple):
    name: str
    ours: str  # these two are the sides' times or throughputs, as table cells
    peer: str
    speedup: float
    target: float
    rate: str


def limit_isa(isa: str) -> None:
    """Restarts this program if necessary: PyTorch may read its variables as it is imported."""
    environment = {**os.environ, **ISA_VARIABLES[isa]}
    if environment != dict(os.environ):
        os.execve(sys.executable, sys.orig_argv, environment)


def read_rate(bytes_per_second: float, ceilings: dict[str, float]) -> str:
    share = bytes_per_second / ceilings["bytes_per_second"]
    return f"{bytes_per_second / 1e9:.1f} GB/s, {share:.0%} of the read rate"


def describe_machine(client: attnd.Client) -> dict[str, float]:
    """Prints what is being measured, and returns the machine's ceilings."""
    device = client.status()["devices"][0]
    torch.set_num_threads(device["threads"])
    command = [str(BUILD / "release/bin/ceilings"), str(device["threads"])]
    ceilings: dict[str, float] = json.loads(subprocess.check_output(command))
    print(
        f"{method.cpu_name()}, {device['threads']} threads; attnd {attnd.__version__} "
        f"({device['kernels']}); PyTorch {torch.__version__} "
        f"({torch.backends.cpu.get_cpu_capability()})\n"
        f"Ceilings: {ceilings['flops_per_second'] / 1e9:.0f} GFLOP/s of fp32 FMA, "
        f"{ceilings['bytes_per_second'] / 1e9:.1f} GB/s read from memory"
    )
    return ceilings


@contextlib.contextmanager
def through_the_socket() -> Iterator[attnd.Client]:
    """A client of a fresh daemon that runs all the kernels, also those of stateless calls."""
    with method.serving("--device", "cpu") as address, attnd.connect(address) as client:
        attnd.set_default_client(client)
        try:
            yield client
        finally:
            attnd.set_default_client(None)


def print_comparisons(rows: list[Comparison], against: str, ours: str = "attnd") -> None:
    if rows:
        print_header("Workload", ours, against, "Speed-up", "Target", "Rate")
    for name, ours, peer, speedup, target, rate in rows:
        print_row(name, ours, peer, f"{speedup:.2f}x", verdict(target, met=speedup >= target), rate)


def compare(name: str, work: Workload, ceilings: dict[str, float], rounds: int) -> Comparison:
    work.check()
    if work.baseline:
        peer, run_peer = work.baseline
    else:
        dtype = work.fastest_dtype(trials=3)
        peer, run_peer = str(dtype).removeprefix("torch."), work.peers[dtype]
    turn = partial(one_turn, work.ours, run_peer)
    brief = sum(turn()) < BRIEF_TURN_SECONDS
    seconds, peer_seconds = medians(turn, 7 * rounds if brief else rounds)

    if work.flops:
        share = work.flops / seconds / ceilings["flops_per_second"]
        rate = f"{work.flops / seconds / 1e9:.0f} GFLOP/s, {share:.0%} of the FMA rate"
    else:
        rate = read_rate(work.bytes_read / seconds, ceilings)
    cells = f"{seconds * 1e3:.1f} ms", f"{peer_seconds * 1e3:.1f} ms ({peer})"
    return Comparison(name, *cells, peer_seconds / seconds, work.target, rate)


def compare_all(
    names: list[str], client: attnd.Client, route: str, ceilings: dict[str, float], rounds: int
) -> list[Comparison]:
    """Prints the workloads' tables for one route, and returns the rows whose peer is PyTorch."""
    against_pytorch: list[Comparison] = []
    against_baseline: list[Comparison] = []
    for name in names:
        with exit_if_wrong(name), WORKLOADS[name](client) as work:
            rows = against_baseline if work.baseline else against_pytorch
            rows.append(compare(name, work, ceilings, rounds))
    print_comparisons(against_pytorch, "PyTorch at its best", route)
    print_comparisons(against_baseline, "attnd without it", route)
    return against_pytorch


# ---- call: the overhead of a call that has next to nothing to compute ----


def print_call_latency(client: attnd.Client, rounds: int) -> None:
    """Times one layer of an open step: append a token, and attend to it and 16 cached keys.

    There is one head of 128. The inputs are ordinary tensors, and each call makes its output.
    bench/call.c times the same call from C, without the append, and a bare socket's round trip.
    """
    keys = 16
    q, k, v = (torch.randn(tokens, 1, HEAD_DIM).to(DTYPE) for tokens in (1, keys + 1, keys + 1))
    new_k, new_v = k[keys:], v[keys:]
    expected = sdpa(q.float(), k.float().transpose(0, 1), v.float().transpose(0, 1))
    cache = client.cache("bench-latency", layers=1, kv_heads=1, head_dim=HEAD_DIM, dtype=DTYPE)
    with cache.sequence() as sequence:
        with cache.step([sequence], [keys]) as step:
            step.append(0, k[:keys], v[:keys])

        def turn() -> list[float]:
            in_c = json.loads(subprocess.check_output([BUILD / "release/bin/call", client.address]))
            step = cache.step([sequence], [1])
            check([step.attend(0, q, new_k, new_v)], [expected])

            def call() -> list[float]:
                start = time.perf_counter()
                step.attend(0, q, new_k, new_v)
                return [time.perf_counter() - start]

            in_python = medians(call, CALLS_PER_TURN)
            step.abort()
            return [in_c["call_seconds"], *in_python, in_c["round_trip_seconds"]]

        c, python, round_trip = medians(turn, rounds)
    cache.drop()
    print_header("Workload", "attnd", "Bare round trip", "Ratio", "Target, at most")
    for caller, seconds, target in (("C", c, C_TARGET), ("Python", python, PYTHON_TARGET)):
        times = (f"{each * 1e6:.1f} us" for each in (seconds, round_trip))
        met = verdict(target, met=seconds <= target * round_trip)
        print_row(f"call, from {caller}", *times, f"{seconds / round_trip:.2f}x", met)


# ---- model: a pretrained model generates, on attnd and on PyTorch's attention ----


def load(attention: str) -> Any:
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    return AutoModelForCausalLM.from_pretrained(
        method.MODEL, attn_implementation=attention, dtype=MODEL_DTYPE
    )


def decoder(model: Any, cache: Any, prompt: Tensor, new_tokens: int) -> Callable[[], list[Tensor]]:
    """Each run generates from the prompt's last token, crops the cache back, and returns logits."""
    # The prefill skips the MLPs, which would take most of its time: any keys will do.
    with torch.no_grad(), mock.patch.object(LlamaMLP, "forward", torch.zeros_like):
        for chunk in prompt[:, :-1].split(128, dim=1):
            model(chunk, cache=cache, logits_to_keep=1)

    def run() -> list[Tensor]:
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            cache=cache,
            do_sample=False,
            max_new_tokens=new_tokens,
            eos_token_id=None,
            return_dict_in_generate=True,
            output_logits=True,
        )
        cache.crop(-new_tokens)
        return list(output.logits)

    return run


def compare_models(
    client: attnd.Client, ceilings: dict[str, float], rounds: int
) -> list[Comparison]:
    """Times whole calls of greedy `generate` that only decode: the prefill is done once, untimed.

    The peer is `sdpa` with transformers' default cache. Each row has its own random prompt, so no
    keys are shared, and none has padding.
    """
    ours, peer = load("attnd"), load("sdpa")
    config = ours.config
    kv_per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim

    def time_case(
        batch: int, context: int, new_tokens: int, target: float, paged: bool = True
    ) -> Comparison:
        prompt = torch.randint(config.vocab_size, (batch, context))
        with attnd.hf.Cache(ours, client=client) as cache:
            sides = (
                decoder(ours, cache if paged else DynamicCache(config=config), prompt, new_tokens),
                decoder(peer, DynamicCache(config=peer.config), prompt, new_tokens),
            )
            check(*(side() for side in sides))
            seconds, peer_seconds = medians(lambda: one_turn(*sides), rounds)
        # Each step reads the weights and the KV cache once.
        step_bytes = (ours.num_parameters() + batch * context * kv_per_token) * MODEL_DTYPE.itemsize
        rate = read_rate(step_bytes * new_tokens / seconds, ceilings)
        speed, peer_speed = (
            f"{batch * new_tokens / s:.1f} tokens/s" for s in (seconds, peer_seconds)
        )
        name = f"model, batch {batch} at {context}, {new_tokens} tokens"
        name += "" if paged else ", no attnd cache"
        return Comparison(name, speed, peer_speed, peer_seconds / seconds, target, rate)

    return [
        time_case(8, 900, new_tokens=4, target=1.1),
        time_case(1, 32, new_tokens=8, target=0.98),
        time_case(1, 32, new_tokens=64, target=0.98),  # where a call's fixed costs count for less
        time_case(8, 900, new_tokens=4, target=1.0, paged=False),
        time_case(1, 32, new_tokens=16, target=1.0, paged=False),
    ]


# ---- memory: how the daemon's peak grows with the tokens of one causal sequence ----


def _packed(_client: attnd.Client, q: Tensor, kv: Tensor) -> None:
    attnd.flash_attn_func(q[None], kv[None], kv[None], causal=True)


def _paged(client: attnd.Client, q: Tensor, kv: Tensor) -> None:
    cache = client.cache(
        "bench", layers=1, kv_heads=MEMORY_KV_HEADS, head_dim=HEAD_DIM, dtype=q.dtype
    )
    with cache.step([cache.sequence()], [len(q)]) as step:
        step.attend(0, q, kv, kv)


def _training(_client: attnd.Client, q: Tensor, kv: Tensor) -> None:
    out = attnd.flash_attn_func(q[None].requires_grad_(), kv[None], kv[None], causal=True)
    out.backward(q[None])


MEMORY_CALLS = {"packed": _packed, "paged": _paged, "forward and backward": _training}


def peak_bytes(call: Callable[[attnd.Client, Tensor, Tensor], None], tokens: int) -> int:
    """What one call adds to a fresh daemon's peak resident memory, shared tensors included."""
    with through_the_socket() as client:
        pid = client.status()["pid"]
        before = method.process_bytes(pid, "VmHWM")
        q, kv = (
            torch.randn(tokens, count, HEAD_DIM).bfloat16()
            for count in (MEMORY_HEADS, MEMORY_KV_HEADS)
        )
        call(client, q, kv)
        return method.process_bytes(pid, "VmHWM") - before


# ---- The chart and the command ----


def draw(speedups: dict[str, float], peaks: dict[str, list[int]], path: Path) -> None:
    figure, (speed, growth) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    bars = speed.barh(list(speedups), list(speedups.values()))
    speed.bar_label(bars, fmt="%.1fx", padding=3)
    speed.axvline(1, color="black", linewidth=1)
    speed.invert_yaxis()
    speed.margins(x=0.12)
    speed.set_xlabel("times as fast as PyTorch, in the worker")
    for name, sizes in peaks.items():
        growth.plot(MEMORY_LENGTHS, [size / 2**20 for size in sizes], marker="o", label=name)
    growth.set(xlabel="tokens in one causal sequence", ylabel="daemon's peak memory, MiB")
    growth.set_ylim(bottom=0)
    if peaks:
        growth.legend()
    figure.savefig(path, dpi=110)
    print(f"\nThe chart is in {path}")


def main() -> None:
    names = ["ordinary", *WORKLOADS, "call", "model", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--isa", choices=ISA_VARIABLES, help="hold attnd and PyTorch to this one")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--chart", type=Path, default=BUILD / "bench.png")
    options = parser.parse_args()
    if options.isa:
        limit_isa(options.isa)

    torch.manual_seed(0)
    os.environ["ATTND_DEVICE"] = "cpu"  # for the daemons that this starts
    client = attnd.default_client()
    ceilings = describe_machine(client)
    if "ordinary" in options.only:
        ordinary.print_table(options.rounds)
    chosen = [name for name in WORKLOADS if name in options.only]
    against_pytorch = compare_all(chosen, client, "In the worker", ceilings, options.rounds)
    with through_the_socket() as remote:
        compare_all(chosen, remote, "Through the socket", ceilings, options.rounds)
        if "call" in options.only:
            with exit_if_wrong("call"):
                print_call_latency(remote, options.rounds)
    if "model" in options.only:
        with exit_if_wrong("model"):
            rows = compare_models(client, ceilings, options.rounds)
        print_comparisons(rows, "sdpa", "In the worker")
        against_pytorch += rows

    peaks = {}
    if "memory" in options.only:
        print_header("Daemon's peak, by tokens", *map(str, MEMORY_LENGTHS))
        for name, call in MEMORY_CALLS.items():
            peaks[name] = [peak_bytes(call, tokens) for tokens in MEMORY_LENGTHS]
            print_row(name, *(f"{size / 2**20:.1f} MiB" for size in peaks[name]))
    draw({row.name: row.speedup for row in against_pytorch}, peaks, options.chart)


if __name__ == "__main__":
    main()
