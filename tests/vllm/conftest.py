"""Sets the environment before vLLM is imported, for this process and for those that it starts."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import pytest

for name in [name for name in os.environ if name.startswith(("ATTND_", "VLLM_"))]:
    del os.environ[name]
_home = tempfile.TemporaryDirectory(prefix="attnd-vllm-")
_package = Path(_home.name, "stand_ins-0.dist-info")
_package.mkdir()
(_package / "METADATA").write_text("Metadata-Version: 2.1\nName: stand_ins\nVersion: 0\n")
(_package / "entry_points.txt").write_text("[vllm.general_plugins]\nstand_ins = stand_ins:register")
sys.path.append(_home.name)
os.environ.update(
    PYTHONPATH=os.pathsep.join(
        filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent), _home.name])
    ),
    ATTND_DEVICE="cpu",
    CUDA_VISIBLE_DEVICES="",
    TRITON_INTERPRET="1",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CPU_OMP_THREADS_BIND="nobind",  # else each rank wants a NUMA node
    VLLM_CACHE_ROOT=_home.name,
    VLLM_ENABLE_V1_MULTIPROCESSING="0",  # so that vLLM is imported only once
    # vLLM is to talk to nobody.
    DO_NOT_TRACK="1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)
pytest.register_assert_rewrite("daemons", "harness")

from daemons import Daemon  # noqa: E402


@pytest.fixture
def start_daemon(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def start(*flags, folder=None):
            return stack.enter_context(Daemon(folder or tmp_path_factory.mktemp("attnd"), *flags))

        yield start
