"""pip and `make demo` build for the machine's own GPUs, which a stand-in for nvidia-smi names."""

import os
import re
import subprocess

import pytest

from daemons import ROOT, cuda_environment, succeed

IMAGES = ROOT / "build/release/images"
ALL = {"sm_75", "sm_80", "sm_90", "sm_90a", "sm_100", "sm_120"}
REMEDY = "ATTND_CUDA_ARCHITECTURES=all"

pytestmark = pytest.mark.skipif(not IMAGES.exists(), reason="there is no nvcc")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """One folder for all the tests, as `make demo` keeps one while GPUs come and go."""
    return tmp_path_factory.mktemp("native")


def configure(build, report, *options):
    stand_in = build / "tools/nvidia-smi"
    stand_in.parent.mkdir(exist_ok=True)
    stand_in.write_text(f"#!/bin/sh\nprintf '{report}'\n")
    stand_in.chmod(0o755)
    command = ["cmake", "-S", ROOT, "-B", build, "-GNinja", "-UATTND_*"]
    command += ["-DATTND_CUDA_ARCHITECTURES=native", *options]
    path = {"PATH": f"{stand_in.parent}:{os.environ['PATH']}"}
    return subprocess.run(command, env=os.environ | path, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("report", "options", "chips", "families"),
    [
        ("", [], set(), set()),
        ("No devices were found\n", [], set(), set()),
        ("7.0\n[N/A]\n", [], set(), set()),
        ("7.5\n", [], {"sm_75"}, {"general"}),
        ("8.9\n8.9\n", [], {"sm_89"}, {"general", "mma"}),
        ("6.1\n9.0\n12.0\n", [], {"sm_90", "sm_90a", "sm_120"}, {"general", "mma", "wgmma"}),
        ("99.9\n", [], set(), {"general", "mma"}),  # unknown to nvcc, so it gets PTX alone
        ("", ["-DATTND_CUDA=ON"], ALL, {"general", "mma", "wgmma"}),
        ("8.6\n", ["-DATTND_CUDA_ARCHITECTURES=all"], ALL, {"general", "mma", "wgmma"}),
        ("8.6\n", ["-UATTND_CUDA_ARCHITECTURES"], ALL, {"general", "mma", "wgmma"}),
    ],
)
def test_only_the_kernels_that_can_run_are_compiled(build, report, options, chips, families):
    result = configure(build, report, *options)
    assert result.returncode == 0, result.stderr
    commands = succeed("ninja", "-C", build, "-t", "commands").stdout
    assert set(re.findall(r"sm_\d+a?", commands)) == chips
    assert set(re.findall(r"/(general|mma|wgmma)\.cu\b", commands)) == families


def test_a_gpu_without_nvcc_is_warned_of(build):
    result = configure(build, "9.0\n", "-DATTND_NVCC=")
    assert result.returncode == 0
    assert "cuda-toolkit" in result.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-DATTND_CUDA_ARCHITECTURES=9.0"], "ATTND_CUDA_ARCHITECTURES is '9.0'"),
        (["-DATTND_CUDA_ARCHITECTURES=all", "-DATTND_NVCC="], "cuda-toolkit"),
    ],
)
def test_kernels_that_cannot_be_built_are_refused(build, options, cause):
    result = configure(build, "", *options)
    assert result.returncode != 0
    assert cause in result.stderr


@pytest.mark.large
@pytest.mark.emu
@pytest.mark.parametrize("report", ["", "8.6\n"], ids=["none", "sm_86"])
def test_a_build_that_meets_another_gpu_names_the_remedy(build, tmp_path, report):
    quickly = "-DATTND_GENERIC_TILES=ON", "-DCMAKE_C_FLAGS_RELEASE=-O0"
    options = f"-DATTND_CUDA_IMAGES={IMAGES}", "-DATTND_PYTHON=ON", *quickly
    assert configure(build, report, *options).returncode == 0
    succeed("cmake", "--build", build)
    command = [build / "bin/attnd", "serve", "--lifeline", "--device=cuda:0"]
    command += [f"--listen=unix:{tmp_path}/socket", "--snapshot-dir=none"]
    hopper = cuda_environment(EMU_CHIP="sm_90")
    result = subprocess.run(command, env=hopper, input="", capture_output=True, text=True)
    assert REMEDY in result.stderr
    assert (result.returncode == 0) == bool(report)  # the other families still serve
