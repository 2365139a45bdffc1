"""Runs the tests of CUDA tensors without a GPU, in a process whose PyTorch is on the emulator."""

import sys
from pathlib import Path

import pytest

import emulated_torch
from daemons import KERNELS, REAL_GPU, succeed

pytestmark = [
    pytest.mark.emu,
    pytest.mark.skipif(REAL_GPU, reason="they run by themselves on a real GPU"),
]


def run_on_emulator(*names, **settings):
    tests = (Path(__file__).with_name(f"test_{name}.py") for name in names)
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests
    result = succeed(*command, env=emulated_torch.environment(**settings))
    assert " passed" in result.stdout.splitlines()[-1], result.stdout


def test_pytorchs_cuda_tensors_on_the_emulator(tmp_path):
    chip = {"EMU_CHIP": "sm_90"} if KERNELS else {}  # the daemon's, since bits are compared
    names = "device_torch", "device_local", "device_mapped", "device_nan", "device_fp8"
    # The graphs come last, since PyTorch 2.6 cannot capture again after a capture has failed.
    run_on_emulator(*names, "torch_graphs", EMU_DEVICES=2, EMU_TRACE=tmp_path, **chip)


def test_offsets_on_an_emulated_hopper():
    """It has every family, and one batch can need both wgmma and mma."""
    run_on_emulator("device_drop_in", "device_offsets", "device_vllm", EMU_CHIP="sm_90")
