"""What `cmake --install` and pip deliver works away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

import attnd
from daemons import ROOT, readme_example, succeed

EXAMPLE = ROOT / "examples/decode.c"
EXAMPLE_OUTPUT = """\
position 19: 9.5
position 20: 10.0
position 21: 10.5
position 22: 11.0
23 tokens in 2 pages
"""
KERNELS = "libattnd-kernels.so"
PRINT_MAPS = "\nprint(open('/proc/self/maps').read())"
STRICT = ("-Wall", "-Wextra", "-Wpedantic", "-Werror")
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
# Past the minutes of compiling that build/release has been through.
QUICKLY = ("-Ccmake.define.ATTND_GENERIC_TILES=ON", "-Ccmake.define.CMAKE_C_FLAGS_RELEASE=-O0")


def run(*command, cwd=None, **variables):
    return succeed(*command, cwd=cwd, env=os.environ | variables).stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It has been moved since it was installed, so no path in it can be absolute."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", ROOT / "build/release", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def library_folder(prefix):
    return next(prefix.rglob("libattnd.so")).parent


@pytest.fixture(scope="module")
def flags(library_folder):
    search = str(library_folder / "pkgconfig")
    found = run("pkg-config", "--cflags", "--libs", "attnd", PKG_CONFIG_PATH=search)
    return [*found.split(), f"-Wl,-rpath,{library_folder}"]


def test_the_command_and_the_schema_are_installed(prefix):
    assert run(prefix / "bin/attnd", "--version") == f"attnd {attnd.__version__}\n"
    assert (prefix / "share/attnd/attnd.proto").is_file()


def test_the_library_exports_only_its_interface(library_folder):
    symbols = run("nm", "-D", "--defined-only", "-j", library_folder / "libattnd.so").split()
    header = (ROOT / "client/c/include/attnd.h").read_text()
    assert "attnd_connect" in symbols
    assert [name for name in symbols if f"{name}(" not in header] == []


def test_the_kernels_are_installed_once_and_privately(prefix, library_folder):
    kernels = library_folder / "attnd" / KERNELS
    symbols = run("nm", "-D", "--defined-only", "-j", kernels).split()
    assert any(name.startswith("attnd_kernels_portable") for name in symbols)
    assert all(name.startswith(("attnd_kernels_", "ATTND_BUILD_")) for name in symbols)
    for user in (prefix / "bin/attnd", library_folder / "libattnd.so"):
        assert os.path.samefile(re.search(rf"{KERNELS} => (\S+)", run("ldd", user))[1], kernels)
        assert " attnd_kernels_" not in run("nm", "--defined-only", user)
    assert not re.search("libuv|microhttpd", run("ldd", library_folder / "libattnd.so"))


def test_the_kernels_of_another_build_are_not_loaded(prefix, tmp_path):
    """They are linked as the build links them, from objects of which one has changed."""
    changed = shutil.copytree(prefix, tmp_path / "prefix", symlinks=True)
    kernels = next(changed.rglob(KERNELS))
    inputs = run("ninja", "-t", "query", f"lib/{KERNELS}", cwd=ROOT / "build/release").split()
    objects = [ROOT / "build/release" / name for name in inputs if name.endswith(".o")]
    other = tmp_path / "other.o"
    run("objcopy", f"--add-section=.other={EXAMPLE}", objects[0], other)
    objects[0], script = other, tmp_path / "kernels.map"
    variables = f"-DOBJECTS={';'.join(map(str, objects))}", f"-DOUTPUT={script}"
    run("cmake", *variables, "-P", ROOT / "cmake/kernels_version.cmake")
    run("cc", "-shared", f"-Wl,--version-script={script}", *objects, "-lm", "-o", kernels)

    load = f"import ctypes; ctypes.CDLL('{next(changed.rglob('libattnd.so'))}')"
    for command in ([changed / "bin/attnd", "--version"], [sys.executable, "-c", load]):
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode != 0
        assert re.search(rf"{KERNELS}: version `ATTND_BUILD_\w+' not found", result.stderr)


def test_the_package_works_through_links_to_an_installation(prefix, library_folder, tmp_path):
    """As in the Dockerfile's worker image."""
    package = tmp_path / "attnd"
    shutil.copytree(ROOT / "client/python/attnd", package, ignore=shutil.ignore_patterns("_native"))
    native = package / "_native"
    run("cmake", "--install", ROOT / "build/release", "--component=binding", "--prefix", native)
    for target in (prefix / "bin/attnd", library_folder / "libattnd.so"):
        (native / target.name).symlink_to(target)
    # With -S no .pth file is read, so the editable install cannot redirect the import.
    borrowed = os.pathsep.join(path for path in sys.path if path.endswith("-packages"))
    script = readme_example() + PRINT_MAPS
    maps = run(sys.executable, "-S", "-c", script, cwd=tmp_path, PYTHONPATH=borrowed)
    assert str(library_folder / "attnd" / KERNELS) in maps
    assert str(ROOT / "build") not in maps


def test_the_example_builds_through_pkg_config(flags, daemon, tmp_path):
    run("cc", "-std=c99", *STRICT, EXAMPLE, *flags, "-o", tmp_path / "decode")
    assert run(tmp_path / "decode", daemon.unix) == EXAMPLE_OUTPUT


def test_the_example_builds_through_find_package(prefix, start_daemon, tmp_path):
    shutil.copy(EXAMPLE, tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.21)
        project(decode C)
        find_package(attnd {attnd.__version__} REQUIRED)
        add_executable(decode decode.c)
        target_link_libraries(decode PRIVATE attnd::attnd)
    """)
    run("cmake", "-S", ".", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    assert run(tmp_path / "build/decode", ATTND_ADDRESS=start_daemon().tcp) == EXAMPLE_OUTPUT


def test_the_header_serves_cpp(flags, tmp_path):
    (tmp_path / "main.cpp").write_text("""
        #include <attnd.h>
        #include <cstdio>

        attnd_options options = ATTND_OPTIONS_INIT;
        attnd_attention attention = ATTND_ATTENTION_INIT;
        attnd_cache_config config = ATTND_CACHE_CONFIG_INIT;
        attnd_cache_stats stats = ATTND_CACHE_STATS_INIT;
        attnd_pages pages = ATTND_PAGES_INIT;
        attnd_report report = ATTND_REPORT_INIT;
        attnd_sequence_options opening = ATTND_SEQUENCE_OPTIONS_INIT;
        attnd_step_options beginning = ATTND_STEP_OPTIONS_INIT;

        int main() { std::puts(attnd_version()); }
    """)
    run("c++", "-std=c++11", *STRICT, "main.cpp", *flags, "-o", "main", cwd=tmp_path)
    assert run(tmp_path / "main") == f"{attnd.__version__}\n"


@pytest.mark.parametrize("compiler", ["env cc", "no-such-compiler"])
def test_every_missing_library_is_named_with_its_package(tmp_path, compiler):
    nothing = os.environ | {
        "PKG_CONFIG_LIBDIR": str(tmp_path),
        "PKG_CONFIG_PATH": "",
        "CC": compiler,
    }
    command = ["cmake", "-S", ROOT, "-B", tmp_path, "-DATTND_CUDA=OFF"]
    result = subprocess.run(command, env=nothing, capture_output=True, text=True)
    assert result.returncode != 0
    advice = re.search(r"apt-get install (.*)", result.stderr)[1].split()
    assert {"libuv1-dev", "libprotobuf-c-dev", "libssl-dev"} <= set(advice)
    assert ("build-essential" in advice) == (compiler == "no-such-compiler")
    assert set(advice) <= set((ROOT / "scripts/install-packages").read_text().split())


def install_and_run_the_readme(folder, *source):
    """In a new environment that borrows torch, and with the daemon that the package carries."""
    venv.create(folder / "venv")
    python = folder / "venv/bin/python"
    run(*PIP, "--python", python, "install", "--no-deps", *source, cwd=folder)
    (site,) = folder.glob("venv/lib/*/site-packages")
    # A borrowed folder's own .pth files are not read, so the checkout stays out of reach.
    borrowed = [path for path in sys.path if path.endswith("-packages")]
    (site / "borrowed.pth").write_text("\n".join(borrowed))
    version = succeed(
        folder / "venv/bin/attnd", "--version", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert version.stdout == f"attnd {attnd.__version__}\n"
    assert "signal" in version.stderr  # which lists what the launcher has imported
    assert "torch" not in version.stderr
    assert (site / "attnd/py.typed").is_file()

    where = """
import os
print(attnd.__file__, os.readlink(f"/proc/{attnd.default_client().status()['pid']}/exe"))
"""
    used = run(python, "-I", "-c", readme_example() + where, cwd=folder).split()
    assert used == [str(site / "attnd/__init__.py"), str(site / "attnd/_native/attnd")]


def test_a_wheel_runs_the_readme_s_example(tmp_path):
    kernels = f"-Ccmake.define.ATTND_CUDA_IMAGES={ROOT}/build/release/images"
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    cuda = f"-Ccmake.define.ATTND_CUDA={(ROOT / 'build/release/images').exists()}"
    run(*PIP, "wheel", *offline, *QUICKLY, cuda, kernels, "-w", tmp_path, ROOT)
    (wheel,) = tmp_path.glob(f"attnd-{attnd.__version__}-cp310-abi3-linux_*.whl")
    with zipfile.ZipFile(wheel) as files:
        binaries = [name for name in files.namelist() if files.read(name).startswith(b"\x7fELF")]
        package = run("git", "ls-files", "attnd", cwd=ROOT / "client/python").split()
        assert set(package) - set(files.namelist()) == set()
    names = "attnd", "binding.abi3.so", KERNELS, "libattnd.so"
    assert sorted(binaries) == [f"attnd/_native/{name}" for name in names]
    install_and_run_the_readme(tmp_path, "--no-index", wheel)


@pytest.mark.large
def test_an_sdist_runs_the_readme_s_example(tmp_path):
    script = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", script, tmp_path, cwd=ROOT)
    sdist = tmp_path / f"attnd-{attnd.__version__}.tar.gz"
    install_and_run_the_readme(tmp_path, *QUICKLY, "-Ccmake.define.ATTND_CUDA=OFF", sdist)


@pytest.mark.large
def test_the_last_commit_runs_the_readme_s_example(tmp_path):
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    url = f"git+file://{ROOT}@{commit}"
    install_and_run_the_readme(tmp_path, *QUICKLY, "-Ccmake.define.ATTND_CUDA=OFF", url)


@pytest.mark.large
def test_the_installed_daemon_serves_the_readme_s_example(prefix, start_daemon, monkeypatch):
    monkeypatch.setattr("daemons.ATTND", prefix / "bin/attnd")
    daemon = start_daemon()
    run(sys.executable, "-c", readme_example(), cwd=prefix, ATTND_ADDRESS=daemon.unix)
    assert os.readlink(f"/proc/{daemon.process.pid}/exe") == str(prefix / "bin/attnd")
    assert [cache["name"] for cache in daemon.status()["caches"]] == ["demo"]
