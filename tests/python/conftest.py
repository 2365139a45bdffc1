import contextlib
import os

import pytest
import torch

import attnd
from daemons import Daemon

# The tests talk only to daemons that they start, with settings that they choose.
for name in [name for name in os.environ if name.startswith("ATTND_")]:
    del os.environ[name]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("attnd"), "--threads", "2") as running:
        yield running


@pytest.fixture
def start_daemon(tmp_path_factory):
    """Starts a daemon of the test's own, with the given flags."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags: stack.enter_context(Daemon(tmp_path_factory.mktemp("attnd"), *flags))


@pytest.fixture
def use():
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
def any_client(request, daemon, use):
    """Runs a test over both transports."""
    return use(getattr(daemon, request.param))
