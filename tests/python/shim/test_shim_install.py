"""How libraries find the shim's flash_attn, and how it treats a real one."""

import importlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import types

import pytest

import attnd.shim

NAMES = ["flash_attn", "flash_attn_3", "flash_attn_interface"]


@pytest.fixture
def real_flash_attn(tmp_path, monkeypatch):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("__version__ = 'real'")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    attnd.shim.uninstall()
    sys.modules.pop("flash_attn", None)


def test_each_way_of_detecting_it_agrees():
    assert not any(map(importlib.util.find_spec, NAMES))
    attnd.shim.install()
    assert all(map(importlib.util.find_spec, NAMES))
    import flash_attn
    import flash_attn_3.flash_attn_interface
    import flash_attn_interface

    assert flash_attn.flash_attn_interface.flash_attn_func is attnd.flash_attn_func
    assert flash_attn_3.flash_attn_interface is flash_attn_interface
    assert importlib.metadata.version("flash-attn") == flash_attn.__version__
    assert importlib.metadata.version("flash-attn-3") == flash_attn_3.__version__
    assert importlib.metadata.packages_distributions()["flash_attn_interface"] == ["flash_attn_3"]


def test_a_second_install_changes_nothing_and_uninstall_undoes_both():
    before = sys.path[:], sys.meta_path[:]
    attnd.shim.install()
    first = importlib.import_module("flash_attn"), sys.path[:], sys.meta_path[:]
    attnd.shim.install(replace=True)
    assert (importlib.import_module("flash_attn"), sys.path, sys.meta_path) == first
    attnd.shim.uninstall()
    assert (sys.path, sys.meta_path) == before
    assert not any(map(importlib.util.find_spec, NAMES))


@pytest.mark.parametrize(
    "statement",
    [
        "import flash_attn.cute",
        "from flash_attn.modules.mha import MHA",
        "from flash_attn.ops.triton.layer_norm import RMSNorm",
        "from flash_attn import flash_attn_triton",
        "from flash_attn.flash_attn_interface import flash_attn_unpadded_func",
        "import flash_attn_3._C",
    ],
)
def test_a_missing_part_is_an_import_error_that_names_attnd(statement):
    attnd.shim.install()
    with pytest.raises(ImportError, match=r"attnd.shim"):
        exec(statement)


def test_a_library_can_ask_for_a_missing_part():
    attnd.shim.install()
    assert importlib.util.find_spec("flash_attn.cute") is None
    assert not hasattr(importlib.import_module("flash_attn"), "cute")


@pytest.mark.parametrize("imported", [False, True])
def test_a_real_one_is_shadowed_only_on_request(real_flash_attn, imported):
    if imported:
        importlib.import_module("flash_attn")
    with pytest.warns(UserWarning, match="flash_attn is installed.*replace=True"):
        attnd.shim.install()
    assert importlib.util.find_spec("flash_attn_interface") is None
    assert importlib.import_module("flash_attn").__version__ == "real"
    attnd.shim.install(replace=True)
    assert importlib.import_module("flash_attn").flash_attn_func is attnd.flash_attn_func


def test_a_transformers_that_was_imported_earlier_learns_of_it(monkeypatch):
    utils = types.SimpleNamespace(PACKAGE_DISTRIBUTION_MAPPING={})
    monkeypatch.setitem(sys.modules, "transformers.utils.import_utils", utils)
    attnd.shim.install()
    assert set(utils.PACKAGE_DISTRIBUTION_MAPPING) == {"flash_attn", "flash_attn_interface"}


def test_sdpa_alone():
    attnd.shim.install(sdpa=True, flash_attn=False)
    assert not any(map(importlib.util.find_spec, NAMES))


PROGRAM = """
import sys, torch, flash_attn
with torch.profiler.profile() as profile:
    torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 4, 8))
print(sys.argv[1:], sys.customized, any("attnd::" in event.name for event in profile.events()))
sys.exit(7)
"""


def shim_command(*arguments, **options):
    command = [sys.executable, "-m", "attnd.shim", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def test_the_command_reaches_child_processes(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = 'kept'")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    child = '"$0" "$1" --replace; exit $?', sys.executable, tmp_path / "program.py"
    result = shim_command("--sdpa", "sh", "-c", *child, env={**os.environ, "PYTHONPATH": path})
    assert (result.returncode, result.stdout) == (7, "['--replace'] kept True\n"), result.stderr


def test_the_command_names_a_missing_program():
    result = shim_command("no-such-program")
    assert result.returncode == 127
    assert "cannot run no-such-program" in result.stderr
