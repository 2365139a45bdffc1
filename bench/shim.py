"""Times unchanged PyTorch models on one CPU thread, with and without attnd.shim."""

import timeit
from functools import partial

import torch
from torch import Tensor, nn

import attnd.shim
from method import Run, check, exit_if_wrong, medians, print_header, print_row

ROUNDS = 7
# width, heads, batch, tokens, and the calls in a turn
SIZES = [(64, 4, 2, 16, 50), (256, 8, 8, 128, 2), (512, 8, 1, 1024, 1)]


def infer(model: nn.Module, x: Tensor) -> list[Tensor]:
    with torch.inference_mode():
        return [model(x)]


def train(model: nn.Module, x: Tensor) -> list[Tensor]:
    return list(torch.autograd.grad(model(x)[..., 0].sum(), list(model.parameters()))[:1])


def turn(run: Run, calls: int) -> list[float]:
    """The quickest call's seconds in PyTorch, and with the shim."""
    seconds, results = [], []
    for switch in (attnd.shim.uninstall, partial(attnd.shim.install, sdpa=True, flash_attn=False)):
        switch()
        results.append(run())
        seconds.append(min(timeit.repeat(run, number=1, repeat=calls)))
    check(results[1], results[0])
    return seconds


def main() -> None:
    torch.set_num_threads(1)
    print_header("Two encoder layers, fp32", "PyTorch, ms", "With the shim, ms", "Speed-up")
    for width, heads, batch, tokens, calls in SIZES:
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0.0, batch_first=True)
        model, x = nn.TransformerEncoder(layer, 2), torch.randn(batch, tokens, width)
        for task, step in (("inference", infer), ("training", train)):
            name = f"Width {width}, {batch} x {tokens} tokens, {task}"
            run = partial(step, model.train(step is train), x)
            with exit_if_wrong(name):
                theirs, ours = medians(partial(turn, run, calls), ROUNDS)
            print_row(name, f"{theirs * 1e3:.3g}", f"{ours * 1e3:.3g}", f"{theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
