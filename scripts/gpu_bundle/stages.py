"""The stages, by priority: what the first minute must tell, then correctness, then speed."""

import contextlib
import ctypes
import fnmatch
import functools
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent.parent
ATTND = BUNDLE / "python/attnd/_native/attnd"
PARTS = (
    *("primitives", "check", "model", "headline", "machine", "cases", "torch", "benchmark", "c"),
    *("cpu", "sanitizer", "shards", "scaling", "rest", "sweep"),
)
FAMILIES = ("wgmma", "mma", "general")  # best first
NCCL = "libnccl.so.2"
CASES = "-m", "emu", "tests/python/attention/test_cases.py"
# A daemon starts CUDA to find the GPU, once for each family's check, and then for itself.
DAEMON_STARTS = 2 + len(FAMILIES)
C_TESTS_PASSED = r"PASSED +\] [1-9]|cases PASSED"
DESCRIBE_MACHINE = """
import platform, sys, torch, attnd
print(platform.platform(), "with Python", platform.python_version(), "at", sys.executable)
print("attnd", attnd.__version__, "at", attnd.__file__)
print("PyTorch", torch.__version__, "with CUDA", torch.version.cuda)
if sys.argv[1] == "gpu":
    print(torch.cuda.device_count(), "GPUs; the first is", torch.cuda.get_device_properties(0))
"""


def families_of(capability: int) -> list[str]:
    runs = {"wgmma": capability == 90, "mma": capability >= 80, "general": capability >= 75}
    return [family for family in FAMILIES if runs[family]]


@dataclass(frozen=True)
class Stage:
    part: str
    name: str
    seconds: float  # an estimate for an H100, without the time to start CUDA
    cuda_starts: int  # the processes that start CUDA, one after another
    command: Sequence[str | Path]
    must_print: str = (
        ""  # a pattern that its output must hold, so that doing nothing is not passing
    )
    skip: str = ""  # the reason to skip it, if any
    may_skip: bool = False  # output without `must_print` means skipped, not failed
    essential: bool = False  # a run that has no time for it has failed
    live_output: bool = False  # its output is printed as it comes
    on_daemon: bool = False  # it uses the daemon that the run keeps
    is_pytest: bool = False
    needs: Sequence[str] = ()  # families that must be in use
    exclusive: bool = False  # it uses only the families in `needs`
    emulator: dict[str, str] = field(default_factory=dict)  # its settings in a rehearsal


# This stage starts the run's daemon, which checks each kernel family as it starts.
QUICK_CHECK = Stage(
    "check",
    "Each family's quick check",
    5,
    DAEMON_STARTS,
    [ATTND, "serve", "--lifeline", "--snapshot-dir=none", "--device", "cuda:0"],
    essential=True,
)


@functools.cache
def nccl_folders() -> list[str] | None:
    """The folders to add to the loader's path for NCCL, or None if there is no NCCL."""
    with contextlib.suppress(OSError):
        ctypes.CDLL(NCCL)
        return []
    wheels = (Path(folder, "nvidia/nccl/lib") for folder in sys.path)  # PyTorch's has one
    return next(([str(folder)] for folder in wheels if (folder / NCCL).exists()), None)


def _pytest(part: str, name: str, seconds: float, daemons: int, *arguments: str) -> Stage:
    """The daemons' logs are not captured, so that a hang shows at once."""
    options = ["-v", "--tb=short", "--capture=sys", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, *arguments]
    cuda_starts = 1 + daemons * DAEMON_STARTS
    must_print = r"\b\d+ passed"
    return Stage(
        part, name, seconds, cuda_starts, command, must_print, is_pytest=True, needs=["general"]
    )


class Stages:
    def __init__(self, c_tests: dict[str, list[str]], programs: Path, *, rehearse: bool) -> None:
        self.programs, self.rehearse = programs, rehearse
        self.c_tests = {
            name: [str(programs / first), *rest] for name, (first, *rest) in c_tests.items()
        }
        self.no_gpu = "it needs a GPU" if rehearse else ""

    def all(self, capability: int) -> Iterator[Stage]:
        for stage in self._first_minute(capability):
            yield stage if stage is QUICK_CHECK else replace(stage, essential=True)
        yield from self._machine()
        yield from self._correctness()
        yield from self._speed()
        yield from self._each_family()
        yield from self._c_tests()
        cpu_rows = self._script("cpu", "The CPU at 1 to 16 threads", 55, r"\| 1 \|", "cpu_threads")
        yield replace(cpu_rows, cuda_starts=0, on_daemon=False)
        yield from self._sanitizer()
        yield from self._shards()
        done = "test_cases.py or test_device_ or test_shards_"
        others = "-m", "emu and not large", "-k", f"not ({done})"
        yield _pytest("rest", "The other Python tests", 70, 10, *others)

    def sweep(self, candidates: Sequence[str], patterns: Sequence[str]) -> Stage:
        """A pattern that fits no candidate is taken for the name of a built-in kernel."""
        arguments: dict[str, None] = {}
        for pattern in patterns or ["*"] * bool(candidates):
            names = fnmatch.filter(candidates, pattern)
            images = [str(self.programs / "candidates" / name) for name in names]
            arguments |= dict.fromkeys(images or [pattern])
        command = [str(self.programs / "sweep"), *["--rehearse"] * self.rehearse, *arguments]
        skip = "" if arguments else "the bundle has no candidates"
        return Stage(
            "sweep",
            "Sweep",
            60,
            1,
            command,
            r"(?m)^[1-9]\d* right",
            skip,
            essential=bool(patterns),
            live_output=True,
        )

    def _script(
        self, part: str, name: str, seconds: float, must_print: str, script: str, *only: str
    ) -> Stage:
        flags = [*(["--only", *only] if only else []), *["--rehearse"] * self.rehearse]
        command = [sys.executable, f"bench/{script}.py", *flags]
        return Stage(part, name, seconds, 1, command, must_print, live_output=True, on_daemon=True)

    def _c_test(self, part: str, name: str, test: str, seconds: float) -> Stage:
        stage = Stage(part, name, seconds, 1, self.c_tests[test], C_TESTS_PASSED)
        if test.endswith(("paged", "stored")):
            # They expect a prefill's bits from decode, which holds only within a family.
            return replace(stage, needs=["mma", "general"], exclusive=True)
        if test.endswith("primitives"):
            return stage
        return replace(stage, needs=["wgmma", "general"] if "wgmma" in test else ["general"])

    def _first_minute(self, capability: int) -> Iterator[Stage]:
        yield self._c_test("primitives", "Primitives", "primitives", 1)
        hopper = self._c_test("primitives", "Hopper's primitives", "hopper_primitives", 2)
        yield replace(hopper, skip="" if capability == 90 else "the GPU is no Hopper")
        yield QUICK_CHECK
        yield self._script(
            "model", "A model's tokens", 6, "tokens are right", "gpu_model", "tokens"
        )
        rows = r"(?s)\A(?=.*\| forward)(?=.*\| backward)(?=.*\| decode)"
        yield self._script("headline", "Forward, backward and decode", 10, rows, "gpu", "headline")

    def _machine(self) -> Iterator[Stage]:
        describe = [sys.executable, "-c", DESCRIBE_MACHINE, "none" if self.rehearse else "gpu"]
        yield Stage("machine", "Python and PyTorch", 3, 1, describe, live_output=True)
        no_smi = "" if shutil.which("nvidia-smi") else "it is not installed"
        yield Stage("machine", "nvidia-smi", 1, 0, ["nvidia-smi"], skip=self.no_gpu or no_smi)

    def _correctness(self) -> Iterator[Stage]:
        name = "A model's gradients"
        yield self._script("model", name, 6, "gradients are right", "gpu_model", "training")
        check = [str(ATTND), "check", "--device", "cuda:0"]
        yield Stage(
            "check", "Each family's full check", 20, 1 + len(FAMILIES), check, live_output=True
        )
        yield _pytest("cases", "The case list", 30, 1, *CASES)
        names = (
            ["device_emulated"]
            if self.rehearse
            else [
                "device_torch",
                "device_local",
                "device_offsets",
                "device_fp8",
                "device_mapped",
                "device_nan",
                "device_drop_in",
                "device_vllm",
                "torch_graphs",
            ]
        )
        tests = (f"tests/python/gpu/test_{name}.py" for name in names)
        stage = _pytest("torch", "PyTorch's GPU tensors", 60, 3, *tests)
        yield replace(stage, may_skip=self.rehearse)  # not every PyTorch runs on the emulator

    def _speed(self) -> Iterator[Stage]:
        yield self._script(
            "benchmark", "Calls and decode", 22, r"\| decode", "gpu", "call", "decode"
        )
        yield self._script("model", "A model's speed", 28, r"\| decode", "gpu_model", "speed")
        rows = r"\| decode|No graph was run"
        yield self._script("benchmark", "In a CUDA graph", 25, rows, "gpu", "graphs")
        yield self._script("benchmark", "Forward", 20, r"\| forward", "gpu", "forward")
        yield self._script("benchmark", "Backward", 33, r"\| backward", "gpu", "backward")

    def _each_family(self) -> Iterator[Stage]:
        """With both families in use, wgmma never gets a short sequence, nor mma a long one."""
        for family in ("wgmma", "mma"):
            name, must_print = (
                f"A model on {family} alone",
                "(?s)tokens are right.*gradients are right",
            )
            stage = self._script("model", name, 10, must_print, "gpu_model", "tokens", "training")
            yield replace(stage, cuda_starts=4, on_daemon=False, needs=[family], exclusive=True)
        stage = _pytest("cases", "The case list on wgmma", 20, 1, *CASES)
        yield replace(stage, needs=["wgmma", "general"], exclusive=True)

    def _c_tests(self) -> Iterator[Stage]:
        for name in self.c_tests:
            if name.endswith(("primitives", "quick_check")) or name.startswith("shards"):
                continue
            stage = self._c_test("c", f"C: {name}", name, 4)
            yield replace(
                stage,
                cuda_starts=20
                if name == "nccl"
                else 1 + DAEMON_STARTS * name.startswith("device_"),
                may_skip=name == "nccl" and not self.rehearse,
                emulator={"EMU_DEVICES": "2"},
            )

    def _sanitizer(self) -> Iterator[Stage]:
        search = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
        program = shutil.which("compute-sanitizer", path=search)
        skip = self.no_gpu or ("" if program else "it is not installed")
        for tool, must_print in (("memcheck", "SUMMARY: 0 errors"), ("racecheck", r"\(0 errors")):
            watch = [program or "", "--tool", tool, "--error-exitcode", "1"]
            command = [*watch, *self.c_tests["quick_check"]]
            yield Stage("sanitizer", f"compute-sanitizer {tool}", 20, 1, command, must_print, skip)

    def _shards(self) -> Iterator[Stage]:
        """The tests find out for themselves whether there are GPUs enough."""
        skip = "" if self.rehearse or nccl_folders() is not None else f"there is no {NCCL}"
        for name in self.c_tests:
            if name.startswith("shards"):
                stage = self._c_test("shards", f"C: {name}", name, 4)
                emulator = {"EMU_DEVICES": "8"}
                yield replace(stage, skip=skip, may_skip=not self.rehearse, emulator=emulator)
        files = sorted(map(str, BUNDLE.glob("tests/python/shards/test_shards_*.py")))
        stage = _pytest("shards", "Shards through the daemon", 60, 8, *files)
        yield replace(stage, skip=skip, needs=["mma", "general"])
        stage = self._script("scaling", "Scaling", 25, r"\| context \| 1 \| ", "gpu", "scaling")
        yield replace(stage, cuda_starts=1 + 3 * DAEMON_STARTS, skip=skip, on_daemon=False)
