import contextlib
import functools
import os
import platform
import signal

import pytest
import torch

pytest.register_assert_rewrite(
    *("cases", "daemons", "decoder", "groups", "guarded", "nodes", "oracle", "rank_wire"),
    "scraper",
    *("simulation", "snapshots", "tiny_models", "vllm_pages", "wire", "workloads"),
)

import attnd  # noqa: E402
from daemons import (  # noqa: E402
    KERNELS,
    ON_CUDA,
    REAL_GPU,
    Daemon,
    cuda_environment,
    expected_kernels,
    run_attnd,
    run_locally,
)
from groups import Group, group_daemon  # noqa: E402
from nodes import Cluster  # noqa: E402
from snapshots import Service  # noqa: E402

# The tests talk only to daemons that they start, with settings that they choose.
for name in [name for name in os.environ if name.startswith("ATTND_")]:
    del os.environ[name]
os.environ["ATTND_DEVICE"] = "cpu"  # also on a machine with a GPU; a flag overrides it
# A shell's background job ignores SIGINT, and the tests of Ctrl-C would then wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)

VECTOR_KERNELS = {"x86_64": ["avx512bf16", "avx512", "avx2"], "aarch64": ["neon"]}[
    platform.machine()
]
ISAS = [*VECTOR_KERNELS, "portable"]


def pytest_collection_modifyitems(items):
    """Only the cache's tests take the mapped route, and only those of attention the local one."""

    def is_wanted(item):
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        route = chosen.get("any_client") or chosen.get("every_path")
        folder = item.path.parent.name
        return {"mapped": "cache", "local": "attention"}.get(route, folder) == folder

    items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True, scope="session")
def own_directories(tmp_path_factory):
    """Keeps snapshots and GPUs' verdicts out of the user's home. Downloads stay where they are."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", f"{cache}/huggingface")
    os.environ.setdefault("PIP_CACHE_DIR", f"{cache}/pip")
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("STATE_DIRECTORY", None)
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def session_daemon(tmp_path_factory):
    """Starts a daemon once for each set of arguments. Tests ask `shared_daemon` instead."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(*flags, on_gpu=False, group=None, **emulator_settings):
            folder = tmp_path_factory.mktemp("attnd")
            if group:
                return stack.enter_context(group_daemon(folder, group, *flags))
            environment = cuda_environment(**emulator_settings) if on_gpu else None
            return stack.enter_context(Daemon(folder, *flags, env=environment))

        yield start


@pytest.fixture
def shared_daemon(session_daemon):
    """Gives the one daemon that `session_daemon` has for these arguments, and drops its caches."""
    used = set()

    def borrow(*flags, **where):
        running = session_daemon(*flags, **where)
        used.add(running)
        return running

    yield borrow
    for running in used:
        running.drop_caches()


@pytest.fixture
def daemon(shared_daemon):
    return shared_daemon("--threads", "2")


@pytest.fixture
def private_daemon(shared_daemon):
    """Its caches are mapped, unless a test asks otherwise."""
    return shared_daemon("--threads", "2", "--private")


@pytest.fixture
def start_daemon(tmp_path_factory):
    """Starts a daemon of the test's own, with the given flags and arguments for Popen."""
    with contextlib.ExitStack() as stack:

        def start(*flags, folder=None, **popen):
            folder = folder or tmp_path_factory.mktemp("attnd")
            return stack.enter_context(Daemon(folder, *flags, **popen))

        yield start


@pytest.fixture
def service(start_daemon, tmp_path_factory):
    return Service(start_daemon, tmp_path_factory.mktemp("snapshots"))


@pytest.fixture(scope="session")
def isa_choices():
    refusal = run_attnd("serve", "--listen", "tcp:127.0.0.1:0", "--isa", "?").stderr
    assert "portable" in refusal  # it lists the choices
    return refusal


@pytest.fixture
def daemon_for_isa(shared_daemon, isa_choices):
    """Gives the one daemon of an instruction set, or skips if this CPU does not have that."""

    def borrow(isa):
        if isa not in isa_choices:
            pytest.skip(f"this CPU does not run the {isa} kernels")
        running = shared_daemon("--isa", isa, "--threads", "3")
        assert running.device()["kernels"] == isa
        return running

    return borrow


@pytest.fixture(params=ISAS)
def isa_daemon(request, daemon_for_isa):
    """Runs a test on each instruction set that this CPU has."""
    return daemon_for_isa(request.param)


@pytest.fixture
def cuda_daemon(shared_daemon):
    """One GPU, or with TEST_GROUP=context:3 and the like a group that should pass for one."""
    if KERNELS:
        if REAL_GPU and "wgmma" in KERNELS and torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("this GPU is no Hopper")
        hopper = {} if REAL_GPU else {"EMU_CHIP": "sm_90", "EMU_SEED": 5}
        flags = "--device", "cuda:0", "--cuda-kernels", KERNELS
        running = shared_daemon(*flags, on_gpu=True, **hopper)
    elif name := os.environ.get("TEST_GROUP"):
        layout, ranks = name.split(":")
        running = shared_daemon(group=Group(layout, int(ranks), "auto", wave="256KiB"))
    else:
        running = shared_daemon("--device", "cuda:0", on_gpu=True)
    assert running.device()["kernels"] == expected_kernels()
    return running


@pytest.fixture
def shards(shared_daemon, group):
    """The daemon of the group that `groups.on` gives the test."""
    return shared_daemon(group=group)


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as nodes:
        yield nodes


@pytest.fixture
def use(shared_daemon):  # whose caches can go only once these clients have
    """Connects to an address and makes that the default client."""
    with contextlib.ExitStack() as stack:

        def connect(address, **options):
            client = stack.enter_context(attnd.connect(address, **options))
            attnd.set_default_client(client)
            return client

        yield connect
    attnd.set_default_client(None)


@pytest.fixture
def client(daemon, use):
    return use(daemon.unix)


@pytest.fixture(params=["unix", "tcp"])
def cpu_client(request, daemon, use):
    """Runs a test on `daemon`, over both transports."""
    return use(getattr(daemon, request.param))


IN_WORKER = "local", "mapped"


def in_worker(request, use):
    """A client whose caches are mapped. On the local route, stateless calls do not go to it."""
    client = use(request.getfixturevalue("private_daemon").unix)
    if request.param == "local":
        run_locally()
    return client


@pytest.fixture(params=["unix", "tcp", "local", "mapped", ON_CUDA])
def any_client(request, use):
    """Runs a test over both transports, on the CUDA back end, and in the worker."""
    if request.param in IN_WORKER:
        return in_worker(request, use)
    if request.param == "cuda":
        return use(request.getfixturevalue("cuda_daemon").unix)
    return use(getattr(request.getfixturevalue("daemon"), request.param))


@pytest.fixture(params=[*ISAS, "tcp", "local", "mapped", ON_CUDA])
def every_path(request, daemon_for_isa, use):
    """Runs a test on each instruction set, over TCP, which no kernel can tell, and on CUDA."""
    if request.param == "cuda":
        address = request.getfixturevalue("cuda_daemon").unix
    elif request.param in IN_WORKER:
        address = None
    elif request.param == "tcp":
        address = request.getfixturevalue("daemon").tcp
    else:
        address = daemon_for_isa(request.param).unix
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the oracle's are small tensors, and idle threads of torch's spin
    yield use(address) if address else in_worker(request, use)
    torch.set_num_threads(threads)
