"""`attnd serve` and `attnd status`: listening, settings, stopping and running short."""

import contextlib
import json
import os
import re
import resource
import signal
import socket
import stat
import subprocess

import pytest

import attnd
from daemons import ATTND, PATIENCE, eventually, needs_plain_allocator, run_attnd
from wire import MEAN, MEAN_INPUTS, Wire, assert_error, endless, mean_of_two, pb
from workloads import grow, small_cache


@pytest.fixture
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("attnd") / "attnd.sock"  # tmp_path may be too long for a socket


def assert_serves(address):
    with Wire(address) as wire:
        wire.assert_usable()


def assert_failed(result, status, words):
    assert (result.returncode, result.stdout) == (status, "")
    assert words in result.stderr


@contextlib.contextmanager
def serving(*command, **popen):
    """For a daemon that `start_daemon` cannot start."""
    with subprocess.Popen(command, **popen) as process:
        try:
            yield process
        finally:
            process.terminate()
    assert process.returncode == 0


# ---- Listening ----


@pytest.mark.parametrize("umask", [0o000, 0o022, 0o277, 0o777], ids=oct)
def test_the_socket_is_its_owners_alone_under_any_umask(start_daemon, umask):
    assert stat.filemode(start_daemon(umask=umask).path.stat().st_mode) == "srw-------"


def test_the_socket_of_a_killed_daemon_is_replaced(start_daemon):
    killed = start_daemon()
    killed.kill()
    assert killed.path.is_socket()
    assert_serves(start_daemon(folder=killed.path.parent).unix)


def test_a_live_daemon_keeps_its_addresses(daemon, path):
    assert_failed(run_attnd("serve", "--listen", daemon.unix), 1, "another process is serving")
    result = run_attnd("serve", "--listen", f"unix:{path}", "--listen", daemon.tcp)
    assert_failed(result, 1, f"cannot listen on {daemon.tcp}")
    assert not path.exists()
    assert_serves(daemon.unix)


def test_a_plain_file_and_a_link_are_left_alone(path):
    path.write_text("precious")
    link = path.with_name("link")
    link.symlink_to("nowhere")
    for taken in (path, link):
        assert_failed(run_attnd("serve", "--listen", f"unix:{taken}"), 1, "is not a socket")
    assert path.read_text() == "precious"
    assert link.is_symlink()


def test_a_stop_removes_every_socket_file(start_daemon, path):
    daemon = start_daemon("--http-listen", f"unix:{path}")
    assert daemon.path.is_socket()
    assert path.is_socket()
    daemon.process.terminate()
    daemon.process.wait(PATIENCE)
    assert not daemon.path.exists()
    assert not path.exists()


def test_a_stopping_daemon_leaves_its_successors_socket(start_daemon):
    first = start_daemon()
    first.path.unlink()
    second = start_daemon(folder=first.path.parent)
    first.stop()
    assert_serves(second.unix)


def test_tcp_beyond_loopback_is_refused_before_binding():
    with socket.create_server(("127.0.0.1", 0)) as taken:  # binding would fail in other words
        result = run_attnd("serve", "--listen", f"tcp:0.0.0.0:{taken.getsockname()[1]}")
    assert_failed(result, 2, "is not a loopback address")


def test_a_path_that_is_too_long_is_refused_not_cut(path):
    longest = str(path).ljust(107, "x")
    assert_failed(run_attnd("serve", "--listen", f"unix:{longest}x"), 2, "has 108")
    assert not any(path.parent.iterdir())
    with serving(ATTND, "serve", "--listen", f"unix:{longest}", stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().decode() == f"listening on unix:{longest}\n"
        assert_serves(f"unix:{longest}")


@pytest.mark.parametrize(
    ("variable", "value"),
    [("XDG_RUNTIME_DIR", "{0.parent}"), ("ATTND_ADDRESS", "unix:{0}")],
)
def test_serve_and_status_agree_on_the_default_address(path, variable, value):
    variables = {variable: value.format(path)}
    with serving(ATTND, "serve", env=os.environ | variables, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().decode() == f"listening on unix:{path}\n"
        assert json.loads(run_attnd("status", "--json", **variables).stdout)["pid"] == process.pid


def test_it_runs_without_standard_streams(path):
    script = 'exec "$0" serve --listen "$1" <&- >&- 2>&-'
    with serving("sh", "-c", script, ATTND, f"unix:{path}"):
        eventually(lambda: run_attnd("status", "--address", f"unix:{path}").returncode == 0)
        assert_serves(f"unix:{path}")


# ---- Settings ----


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--thread", "2"], 2, "unknown option '--thread'"),
        (["--threads"], 2, "--threads needs a value"),
        (["--threads", "0"], 2, "--threads is '0'; expected auto"),
        (["--threads=1025"], 2, "--threads is '1025'"),
        (["--threads", "1.5"], 2, "--threads is '1.5'"),
        (["--threads", "nan"], 2, "--threads is 'nan'"),
        (["--kv-memory", "-1GiB"], 2, "--kv-memory is '-1GiB'; expected a size"),
        (["--kv-memory", "8 gallons"], 2, "--kv-memory is '8 gallons'"),
        (["--max-payload", "1e30"], 2, "--max-payload is '1e30'"),
        (["--log-level", "loud"], 2, "expected error, warning, info or debug"),
        (["--listen", "attnd.sock"], 2, "must be unix:PATH, tcp:HOST:PORT or tls:"),
        (["--listen", ""], 2, "--listen needs a value"),
        (["--listen", ",".join(["tcp:127.0.0.1:0"] * 16)], 2, "at most 16 addresses"),
        (["--lifeline"], 2, "needs standard input to be a pipe"),
        (["--kv-memory", "0%"], 2, "--kv-memory is '0%'"),
        (["--device", "abacus"], 2, "--device is 'abacus'; expected auto, cpu, or GPUs"),
        (["--device", "cuda:"], 2, "--device is 'cuda:'"),
        (["--device", "cuda:-1"], 2, "--device is 'cuda:-1'"),
        (["--device", "cuda:0x"], 2, "--device is 'cuda:0x'"),
        (["--device", "cuda:4294967296"], 2, "--device is 'cuda:4294967296'"),
        (["--device", "cuda:0,1,0"], 2, "expected each GPU only once"),
        (["--cuda-kernels", "mma+"], 2, "expected auto, or some of wgmma, mma and general"),
        (["--cuda-kernels", "fast"], 2, "expected auto, or some of wgmma, mma and general"),
        (["--check-timeout", "0"], 2, "--check-timeout is '0'; expected a number of seconds"),
        (["--check-timeout", "nan"], 2, "--check-timeout is 'nan'"),
        (["--quick"], 2, "unknown option '--quick'"),
        (["--device", "cpu", "--isa", "mmx"], 1, "no 'mmx' kernels; the choices here are auto"),
    ],
)
def test_a_bad_flag_is_named(path, flags, status, words):
    assert_failed(run_attnd("serve", "--listen", f"unix:{path}", *flags), status, words)
    assert not path.exists()


def test_a_bad_variable_is_named(path):
    result = run_attnd("serve", "--listen", f"unix:{path}", ATTND_KV_MEMORY="lots")
    assert_failed(result, 2, "ATTND_KV_MEMORY is 'lots'")


def test_a_flag_overrides_its_variable(start_daemon):
    variables = {"ATTND_THREADS": "nonsense", "ATTND_KV_MEMORY": "1.5 MiB"}
    device = start_daemon("--threads=3", env=os.environ | variables).device()
    assert (device["threads"], device["kv_bytes_limit"]) == (3, 3 << 19)


def test_the_default_thread_count_follows_the_affinity_mask(start_daemon):
    allowed = os.sched_getaffinity(0)
    assert 1 <= start_daemon().device()["threads"] <= len(allowed)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        confined = start_daemon()
    finally:
        os.sched_setaffinity(0, allowed)
    assert confined.device()["threads"] == 1


def test_help_version_and_unknown_commands():
    assert run_attnd("--version").stdout == f"attnd {attnd.__version__}\n"
    assert "status" in run_attnd("--help").stdout
    assert "--kv-memory SIZE  ($ATTND_KV_MEMORY; default auto)" in run_attnd("serve", "-h").stdout
    assert_failed(run_attnd("swerve"), 2, "unknown command 'swerve'")
    assert_failed(run_attnd(), 2, "Usage")


def test_help_describes_every_command():
    usage = run_attnd("--help").stdout
    commands = re.findall(r"(?m)^  (\w+) ", usage)
    assert {"serve", "status", "check", "bench"} <= set(commands)
    for command in commands:
        result = run_attnd("help", command)
        assert (result.returncode, result.stdout) == (0, run_attnd(command, "--help").stdout)
        assert result.stdout.startswith(f"Usage: attnd {command} ")
    assert run_attnd("help").stdout == run_attnd("help", "help").stdout == usage
    assert_failed(run_attnd("help", "swerve"), 2, "unknown command 'swerve'")
    assert_failed(run_attnd("help", "serve", "now"), 2, "one command, and not also 'now'")
    assert "\033" not in run_attnd("help", "\033[2J").stderr


# ---- Status ----


def test_status_shows_clients_and_caches(start_daemon, use):
    daemon = start_daemon("--threads", "3", "--kv-memory", "1MiB")
    name = 'a "café" \\'
    cache = small_cache(use(daemon.unix), name, max_tokens=40)
    grow(cache, sequence := cache.sequence(), 9)

    status = json.loads(run_attnd("status", "--json", "--address", daemon.tcp).stdout)
    assert (status["version"], status["pid"]) == (attnd.__version__, daemon.process.pid)
    assert (status["clients"], status["regions"], status["errors"]) == (2, 1, 0)
    identity = {"id": 1, "device": "cpu", "tenant": "", "mapped": 0, "gpu": "", "model": ""}
    assert status["caches"] == [identity | vars(cache.stats())]

    lines = run_attnd("status", f"--address={daemon.unix}").stdout.splitlines()
    assert "3 threads, 0 jobs" in lines[3]
    assert lines[-1].removeprefix(name).split()[:4] == ["1", str(sequence.length), "3", "7"]


def test_status_shows_the_last_model_that_a_cache_was_given(client):
    for given, shown in [("first", "first"), ("%s é", "%s é"), ("", "%s é")]:
        small_cache(client, "shared", model=given)
        assert f"\nshared ({shown})  " in run_attnd("status", "--address", client.address).stdout
    for bad in ("\033[2J", "x" * 129, 7):
        with pytest.raises(attnd.InvalidArgument, match="model"):
            small_cache(client, "shared", model=bad)


def test_status_is_answered_while_a_job_runs(start_daemon):
    daemon = start_daemon()
    with Wire(daemon.unix) as wire:
        wire.send(MEAN_INPUTS, forward=endless())
        assert "1 jobs" in run_attnd("status", "--address", daemon.unix).stdout


def test_status_without_a_daemon_or_with_a_bad_flag(path):
    address = f"unix:{path}"
    assert_failed(run_attnd("status", "--address", address), 1, f"reach a daemon at {address}")
    assert_failed(run_attnd("status", "--address", address, "--yaml"), 2, "unknown option")


@pytest.mark.parametrize(
    "command",
    [
        "status",
        "status --json",
        "status --watch --count 1",
        "status --watch --count 1 --json",
        "bench --seconds 0.01 --context 4 --layers 1",
        "serve --check-config",
        "serve --help",
        "--help",
        "help status",
        "--version",
    ],
)
def test_a_command_whose_output_is_lost_fails(daemon, command):
    with open("/dev/full", "w") as full:
        result = subprocess.run(
            [ATTND, *command.split()],
            env=os.environ | {"ATTND_ADDRESS": daemon.unix},
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
            timeout=PATIENCE,
        )
    assert result.returncode == 1
    assert "cannot write to standard output" in result.stderr


# ---- Stopping ----


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_once_accepted_jobs_are_answered(start_daemon, number):
    daemon = start_daemon()
    with Wire(daemon.unix) as busy, Wire(daemon.tcp) as idle:
        blocker = busy.send(MEAN_INPUTS, forward=endless())
        queued = busy.send(MEAN_INPUTS, forward=mean_of_two())
        busy.do(get_status={})

        daemon.process.send_signal(number)
        assert idle.has_ended()
        assert not daemon.path.exists()
        assert_error(busy.ask(get_status={}), "UNAVAILABLE", "the daemon is stopping")
        busy.do(cancel={"request": blocker})
        assert busy.receive().id == blocker
        assert (busy.receive(), busy.payload) == (pb.Reply(id=queued), MEAN)
        assert busy.has_ended()
    assert daemon.process.wait(PATIENCE) == 0


@pytest.mark.parametrize("signals", [1, 2], ids=["after-the-grace", "at-a-second-signal"])
def test_a_job_that_does_not_end_is_cancelled(start_daemon, signals):
    daemon = start_daemon("--drain-timeout", "0.2" if signals == 1 else "600")
    with Wire(daemon.unix) as wire:
        wire.send(MEAN_INPUTS, forward=endless())
        wire.do(get_status={})
        for _ in range(signals):
            daemon.process.terminate()
            eventually(lambda: not daemon.path.exists())
        assert wire.has_ended()
    assert daemon.process.wait(PATIENCE) == 0


# ---- Many clients ----


def limit_descriptors(soft, hard):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_hundreds_of_clients_at_once_whatever_the_soft_limit(start_daemon):
    daemon = start_daemon(preexec_fn=limit_descriptors(64, 1024))
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Wire(address)) for address in [daemon.unix, daemon.tcp] * 200]
        for wire in wires:
            wire.send(MEAN_INPUTS, forward=mean_of_two())
        assert all((wire.receive(), wire.payload) == (pb.Reply(id=2), MEAN) for wire in wires)
        assert daemon.status()["clients"] == 401


def test_out_of_descriptors_it_turns_clients_away_and_recovers(start_daemon):
    daemon = start_daemon(preexec_fn=limit_descriptors(32, 32))
    with Wire(daemon.unix) as early:
        before = daemon.descriptors()
        with contextlib.ExitStack() as stack:
            crowd = [stack.enter_context(Wire(daemon.unix, greet=False)) for _ in range(40)]
            crowd[-1].assert_dropped("RESOURCE_EXHAUSTED", "limit on open files, which is 32")
            early.assert_usable()
        eventually(lambda: daemon.descriptors() == before)
    assert_serves(daemon.unix)


FAILING_CALLOC = """
#include <stdlib.h>
#include <unistd.h>
void *__libc_calloc(size_t, size_t);
void *calloc(size_t n, size_t size) { return access("full", F_OK) ? __libc_calloc(n, size) : NULL; }
"""


@needs_plain_allocator
def test_out_of_memory_it_turns_clients_away_and_recovers(start_daemon, tmp_path):
    shim = tmp_path / "calloc.so"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim]
    subprocess.run(compiler, input=FAILING_CALLOC, text=True, check=True)
    daemon = start_daemon(cwd=tmp_path, env=os.environ | {"LD_PRELOAD": str(shim)})
    with Wire(daemon.unix) as early:
        (tmp_path / "full").touch()
        with daemon.frozen():  # so that it meets them all in one turn of its loop
            crowd = [Wire(address, greet=False) for address in [daemon.unix, daemon.tcp] * 3]
        for wire in crowd:
            with wire:
                assert wire.has_ended()
        assert_error(early.ask(forward=mean_of_two()), "RESOURCE_EXHAUSTED", "out of memory")
        (tmp_path / "full").unlink()
        early.assert_usable()
    assert_serves(daemon.unix)
    assert_serves(daemon.tcp)


def test_one_signal_after_the_lifeline_has_closed_cancels_nothing(start_daemon):
    daemon = start_daemon()
    with Wire(daemon.unix) as wire:
        job = wire.send(MEAN_INPUTS, forward=endless(), timeout_us=1_000_000)
        wire.do(get_status={})
        daemon.process.stdin.close()
        daemon.process.stdin = None
        eventually(lambda: not daemon.path.exists())
        daemon.process.terminate()
        assert wire.receive().id == job
    assert daemon.process.wait(PATIENCE) == 0
