import pytest

from daemons import run_locally


@pytest.fixture(params=["local", "unix"])
def client(request, daemon, use):
    """Runs a test with its stateless calls in this process, and in `daemon`."""
    connected = use(daemon.unix)
    if request.param == "local":
        run_locally()
    return connected


@pytest.fixture
def local():
    """Runs a test's stateless calls in this process."""
    run_locally()
