"""Real daemons, and other processes, for the tests."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import attnd
from attnd._library import NATIVE

ROOT = Path(__file__).parents[3]
DATA = ROOT / "tests/python/data"
# Point this at a sanitizer build to run the Python tests against that.
ATTND = os.environ.get("ATTND_TEST_DAEMON", str(NATIVE / "attnd"))
# How long to wait for what should happen at once. It only keeps a failure from being a hang.
PATIENCE = 60

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
needs_plain_allocator = pytest.mark.skipif(
    "ATTND_TEST_DAEMON" in os.environ, reason="a sanitizer build has an allocator of its own"
)


# The tests marked `emu` run on the emulator, unless this asks for the machine's own driver.
REAL_GPU = os.environ.get("TEST_REAL_GPU") == "1"
EMULATOR = Path(os.environ.get("TEST_EMULATOR", ROOT / "build/release/emu"))
# Limits them to some kernel families, such as wgmma+general. The emulator is then a Hopper GPU.
KERNELS = os.environ.get("TEST_KERNELS")
ON_CUDA = pytest.param("cuda", marks=pytest.mark.emu)


def run_locally():
    """Has stateless calls run in this process. The first, which finds that out, is never eager."""
    attnd.set_default_client(None)
    attnd.empty(0)
    assert is_local()


def is_local():
    return bool(attnd._default.local_transports)


def emulated():
    """Whether the default client's daemon runs on the emulator."""
    if REAL_GPU or is_local():
        return False
    return attnd.default_client().status()["devices"][0]["name"] != "cpu"


def hurried():
    """The emulator is slow, so it gets fewer random problems but under `make test-emu-long`."""
    return emulated() and os.environ.get("TEST_THOROUGH") != "1"


def hurried_variant():
    """An emulated group or Hopper leaves the slowest work to the usual emulated GPU."""
    if not hurried():
        return False
    device = attnd.default_client().status()["devices"][0]
    return bool(device["ranks"] or "wgmma" in device["kernels"])


def expected_kernels():
    """A family that failed its check would be left out, and with it all its tests."""
    if KERNELS or not REAL_GPU:
        return KERNELS or "mma+general"
    chip = torch.cuda.get_device_capability()
    return "wgmma+mma+general" if chip == (9, 0) else "mma+general" if chip >= (8, 0) else "general"


def cuda_environment(**emulator_settings):
    """The environment of a process that is to find a GPU."""
    if REAL_GPU:
        if emulator_settings:
            pytest.skip(f"only the emulator has {', '.join(emulator_settings)}")
        return os.environ | ({"ATTND_CUDA_KERNELS": KERNELS} if KERNELS else {})
    if not (EMULATOR / "libcuda.so.1").exists():
        pytest.skip("the emulator is not built, since there is no nvcc")
    settings = {name: str(value) for name, value in emulator_settings.items()}
    return os.environ | settings | {"LD_LIBRARY_PATH": str(EMULATOR)}


class Daemon:
    """`attnd serve` on a Unix socket in `folder` and on a loopback port. It keeps no snapshots
    unless the flags say so."""

    def __init__(self, folder, *flags, **popen):
        self.path = folder / "attnd.sock"
        listen = ["--listen", f"unix:{self.path}", "--listen", "tcp:127.0.0.1:0"]
        self.process = subprocess.Popen(
            [ATTND, "serve", "--lifeline", "--snapshot-dir=none", *listen, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            **popen,
        )
        lines = (line for line in self.process.stdout if line.startswith("listening on "))
        self.unix, self.tcp = (line.split()[-1] for line in itertools.islice(lines, 2))
        self.killed = False
        self.last_dropped = 0

    def status(self):
        """It counts the client that asks."""
        with attnd.connect(self.unix, timeout=PATIENCE) as client:
            return client.status()

    def device(self):
        return self.status()["devices"][0]

    def has_loaded(self, library):
        return library in Path(f"/proc/{self.process.pid}/maps").read_text()

    def drop_caches(self):
        """With their named sequences. The others must be going, as their clients have left."""

        def is_dropped(cache):
            with contextlib.suppress(attnd.InvalidArgument, attnd.SequenceLost):
                for named in cache.sequences():
                    cache.resume(named.name, takeover=True).close()
                cache.drop()
                return True
            return False

        with attnd.connect(self.unix, timeout=PATIENCE) as client:
            ids = sorted(int(each["id"]) for each in client.status()["caches"])
            # One that would not go has failed its own test, and should not fail all the rest.
            for number in [each for each in ids if each > self.last_dropped]:
                self.last_dropped = number
                cache = attnd.Cache(client._connection, number, "left over", 0, [])
                eventually(functools.partial(is_dropped, cache))

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def stop(self, status=0):
        self.process.terminate()
        self.killed |= status != 0
        assert self.process.wait(PATIENCE) == status

    def kill(self):
        self.killed = True
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.process.communicate(timeout=PATIENCE)
        finally:
            self.process.kill()
        assert self.killed or self.process.returncode == 0


def run_attnd(*arguments, **variables):
    """Runs the command to its end."""
    return subprocess.run(
        [ATTND, *arguments],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


def succeed(*command, **options):
    """Runs any command to its end, and shows its output if it fails."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def readme_example():
    return re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]


def eventually(condition):
    """Waits for something that another process is about to do."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def joined_results(daemon, calls):
    """Makes the calls at once, again and again, until all but at most one have shared a launch."""
    deadline = time.monotonic() + PATIENCE
    with ThreadPoolExecutor(len(calls)) as pool:
        while True:
            before = daemon.device()["joined_jobs"]
            with daemon.frozen():
                futures = [pool.submit(call) for call in calls]
                time.sleep(0.05)
            results = [future.result() for future in futures]
            if daemon.device()["joined_jobs"] - before >= len(calls) - 1:
                return results
            assert time.monotonic() < deadline, "they never joined"


def memory_bytes(pid, kind):
    """A figure from /proc/PID/status, such as RssAnon or RssShmem."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"\n{kind}:")[2].split()[0]) * 1024


FORK = multiprocessing.get_context("fork")


@contextlib.contextmanager
def forked(work, exit_code=0):
    """Runs `work` in a forked child while the block runs, and checks how the child ends."""

    def main():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        work()

    child = FORK.Process(target=main)
    child.start()
    try:
        yield child
        child.join(PATIENCE)
        assert child.exitcode == exit_code
    finally:
        child.kill()
        child.join()
