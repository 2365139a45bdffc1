"""Runs the tests of CUDA tensors without a GPU, in a process whose PyTorch is on the emulator."""

import sys
from pathlib import Path

import pytest

import emulated_torch
from daemons import KERNELS, REAL_GPU, succeed

pytestmark = pytest.mark.emu


@pytest.mark.skipif(REAL_GPU, reason="they run by themselves on a real GPU")
def test_pytorchs_cuda_tensors_on_the_emulator(tmp_path):
    tests = (
        Path(__file__).with_name(f"test_{name}.py")
        for name in ("device_torch", "device_local", "device_mapped", "device_nan", "torch_graphs")
    )
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests
    chip = {"EMU_CHIP": "sm_90"} if KERNELS else {}  # the daemon's, since bits are compared
    environment = emulated_torch.environment(EMU_DEVICES=2, EMU_TRACE=tmp_path, **chip)
    result = succeed(*command, env=environment)
    assert " passed" in result.stdout.splitlines()[-1], result.stdout
