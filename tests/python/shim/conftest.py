import pytest

import attnd.shim
from attnd import _binding
from daemons import run_locally


@pytest.fixture(autouse=True)
def local_and_uninstalled():
    run_locally()
    yield
    attnd.shim.uninstall()
    attnd.set_default_client(None)


@pytest.fixture
def launches(monkeypatch):
    """A list that gains an entry whenever attnd's forward kernels have run."""
    ran = []
    eager, through_operator = _binding.eager_forward, _binding.forward

    def eager_forward(*arguments):
        if result := eager(*arguments):
            ran.append("eager")
        return result

    def forward(*arguments):
        result = through_operator(*arguments)
        ran.append("operator")
        return result

    monkeypatch.setattr(_binding, "eager_forward", eager_forward)
    monkeypatch.setattr(_binding, "forward", forward)
    return ran
