"""Real libraries on attnd.shim. `make test-shim` installs them and runs this.

Each scenario runs in two processes, with and without `python -m attnd.shim`. A daemon counts the
launches, which shows that attnd computed the attention.
"""

import contextlib
import json
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import scenarios
import torch

from daemons import Daemon

SHIM = sys.executable, "-m", "attnd.shim"
TRANSFORMERS = sys.executable, "-m", "transformers.cli.transformers"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def daemon(tmp_path, monkeypatch):
    with Daemon(tmp_path, "--device", "cpu", "--threads", "1") as running:
        monkeypatch.setenv("ATTND_ADDRESS", running.unix)
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
        yield running


@pytest.mark.parametrize("name", scenarios.FLAGS)
def test_a_library_runs_on_attnd_with_the_same_results(daemon, tmp_path, name):
    results, launches = [], []
    for prefix in ([sys.executable], [*SHIM, *scenarios.FLAGS[name]]):
        subprocess.run([*prefix, scenarios.__file__, name, tmp_path / "result"], check=True)
        results.append(torch.load(tmp_path / "result"))
        launches.append(daemon.device()["launches"])
    assert launches[0] == 0
    assert launches[1] == results[1].pop("launches")
    del results[0]["launches"]
    torch.testing.assert_close(results[1], results[0], atol=2e-4, rtol=2e-4)


@contextlib.contextmanager
def served(prefix, *flags):
    """Runs `transformers serve` on loopback, and gives a function that asks it a question."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    where = "--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"
    server = subprocess.Popen([*prefix, *TRANSFORMERS, "serve", MODEL, *where, *flags])

    def ask(question):
        body = {"model": MODEL, "max_tokens": 8, "temperature": 0}
        body["messages"] = [{"role": "user", "content": question}]
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/chat/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=300) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    def is_listening():
        assert server.poll() is None
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    try:
        deadline = time.monotonic() + 600  # it may have to download the model
        while not is_listening():
            assert time.monotonic() < deadline, "the server never listened"
            time.sleep(0.2)
        yield ask
    finally:
        server.terminate()
        server.wait(120)


@pytest.mark.parametrize(
    "flags",
    [[], ["--continuous-batching", "--cb-num-blocks", "16", "--cb-max-batch-tokens", "64"]],
    ids=["one at a time", "continuous batching"],
)
def test_transformers_serve(daemon, flags):
    questions = ["What is the capital of France?", "Count from one to ten, in words."]
    answers, launches = [], []
    for prefix in ([], [*SHIM, "--sdpa"]):
        with served(prefix, *flags) as ask, ThreadPoolExecutor() as pool:
            answers.append(list(pool.map(ask, questions)))
        launches.append(daemon.device()["launches"])
    assert "Paris" in answers[0][0]
    assert answers[1] == answers[0]
    assert launches[0] == 0
    assert launches[1] >= 30 * 8  # its layers, for each token
