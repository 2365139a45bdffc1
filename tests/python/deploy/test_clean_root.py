"""The wheel in dist/, and an install from a git URL, in a Debian that has only Python and torch."""

import dataclasses
import importlib.metadata
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import attnd
from certificates import issue
from check_machine_code import tool
from daemons import ROOT, needs_root, readme_example, succeed
from replay_dockerfile import CACHE, Builder, copy_tree

WHEEL = ROOT / f"dist/attnd-{attnd.__version__}-cp310-abi3-manylinux_2_28_x86_64.whl"
OLDEST_GLIBC = ROOT / "build/wheel/tools/x86_64-conda-linux-gnu/sysroot/lib64"
SITE = "/opt/venv/lib/python3.11/site-packages"
LINKED = re.compile(r"lib(ssl|crypto|uv|protobuf-c|microhttpd|gnutls|xxhash|gomp)\.so")
GLIBC = re.compile(r"(ld-linux-x86-64|lib(c|m|dl|rt|pthread))\.so")

pytestmark = [
    pytest.mark.large,
    needs_root,
    pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="Debian's Python cannot use .venv"),
]


def lend(name, site, extras=(), lent=None):
    """Hard-links an installed package, and those that it needs, to spare their download."""
    lent = set() if lent is None else lent
    package = importlib.metadata.distribution(name)
    if package.name not in lent and package.name != "setuptools":  # which a new venv has
        lent.add(package.name)
        for file in package.files:
            if ".." not in file.parts and file.locate().exists() and not (site / file).exists():
                (site / file).parent.mkdir(parents=True, exist_ok=True)
                (site / file).hardlink_to(file.locate())
    for needed in map(Requirement, package.requires or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ("", *extras)):
            lend(needed.name, site, needed.extras, lent)


def new_root(name):
    """A copy of the Dockerfile's stage that adds Python to Debian, with torch."""
    python = Builder(ROOT, CACHE, {}).image("python")
    image = dataclasses.replace(python, root=CACHE / name)
    shutil.rmtree(image.root, ignore_errors=True)
    copy_tree(python.root, image.root)
    lend("torch", image.root / SITE[1:])
    return image


def run(image, *command, **variables):
    return succeed(*image.enter(command, **variables)).stdout


def libraries(maps):
    return set(re.findall(r"/\S+\.so[.\d]*$", maps, re.MULTILINE))


@pytest.fixture(scope="module")
def installed():
    """Debian's own OpenSSL and the like are deleted, though apt and pip then stop working."""
    if not WHEEL.exists():
        pytest.skip("`make test-wheel` builds the wheel first")
    image = new_root("wheel-user")
    shutil.copy(WHEEL, image.root / "tmp")
    run(image, "pip", "install", "--no-index", "--no-deps", f"/tmp/{WHEEL.name}")
    for library in (image.root / "usr/lib").rglob("*.so*"):
        if LINKED.match(library.name):
            library.unlink()
    run(image, "ldconfig")
    assert not LINKED.search(run(image, "ldconfig", "--print-cache"))
    assert not any((image.root / "usr/bin" / name).exists() for name in ("cc", "gcc", "git"))
    yield image
    shutil.rmtree(image.root)


@pytest.fixture
def native(installed):
    return installed.root / SITE[1:] / "attnd/_native"


def test_the_wheel_runs_the_readme_s_example(installed):
    report = """
print(open(f"/proc/{attnd.default_client().status()['pid']}/maps").read(), end="@@")
print(open("/proc/self/maps").read())
"""
    printed = run(installed, "python", "-c", readme_example() + report)
    daemon, worker = map(libraries, printed.split("@@"))
    assert f"{SITE}/attnd/_native/libattnd-kernels.so" in daemon & worker
    foreign = {path for path in daemon if not path.startswith(f"{SITE}/attnd")}
    assert all(GLIBC.search(path) for path in foreign), foreign
    (openmp,) = (path for path in worker if "gomp" in path)
    assert openmp.startswith(f"{SITE}/torch")
    assert run(installed, "attnd", "--version") == f"attnd {attnd.__version__}\n"


def test_the_wheel_holds_the_daemon_and_the_kernels_once(installed):
    with zipfile.ZipFile(WHEEL) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist()}

    def holding(text):
        binaries = (name for name, content in files.items() if content.startswith(b"\x7fELF"))
        return [Path(name).name for name in binaries if text in files[name]]

    assert holding(b"Usage: attnd COMMAND") == ["attnd"]
    assert holding(b"\x50\xed\x55\xba\x01\x00\x10\x00") == ["libattnd-kernels.so"]  # a fatbin
    assert holding(bytes(ROOT / "build/wheel")) == []
    assert WHEEL.stat().st_size < 100e6  # PyPI's limit
    licensed = {name.split("/")[3] for name in files if re.search("/bundled/.*/licenses/", name)}
    assert {"openssl", "libuv", "protobuf-c", "libmicrohttpd", "xxhash"} <= licensed


def test_the_wheel_has_machine_code_for_every_architecture(native, tmp_path):

    library = (native / "libattnd-kernels.so").read_bytes()
    chips = set()
    for header in re.finditer(rb"\x50\xed\x55\xba\x01\x00\x10\x00(.{8})", library, re.DOTALL):
        end = header.end() + int.from_bytes(header[1], "little")
        (tmp_path / "image.fatbin").write_bytes(library[header.start() : end])
        listing = succeed(tool("cuobjdump"), "--list-elf", tmp_path / "image.fatbin").stdout
        chips |= set(re.findall(r"sm_(\d+a?)", listing))
    assert chips == {"75", "80", "90", "90a", "100", "120"}


def test_the_library_s_openssl_cannot_meet_another(native):
    symbols = succeed("nm", "--dynamic", "-j", native / "libattnd.so").stdout.split()
    assert "attnd_connect" in symbols
    assert [name for name in symbols if re.match("SSL_|OPENSSL_|EVP_|BIO_|uv_", name)] == []


def test_the_wheel_runs_on_the_glibc_of_its_tag(native):
    loader = OLDEST_GLIBC / "ld-linux-x86-64.so.2", "--library-path", OLDEST_GLIBC
    assert (OLDEST_GLIBC / "libc.so.6").resolve().name == "libc-2.28.so"
    succeed(*loader, "--list", native / "binding.abi3.so")
    succeed(*loader, native / "attnd", "check", "--device=cpu", env={"LD_BIND_NOW": "1"})


@pytest.mark.parametrize(
    "bundle",
    ["etc/ssl/certs/ca-certificates.crt", "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"],
)
def test_tls_trusts_the_system_s_certificates(installed, start_daemon, tmp_path, bundle):
    issue(tmp_path, "authority")
    issue(tmp_path, "server", "authority", "IP:127.0.0.1")
    keys = f"--tls-cert={tmp_path}/server.pem", f"--tls-key={tmp_path}/server.key"
    daemon = start_daemon("--listen=tls:127.0.0.1:0", *keys)
    address = daemon.process.stdout.readline().split()[-1]
    status = installed.enter(["env", "-uSSL_CERT_FILE", "attnd", "status", "--address", address])

    for each in installed.root.glob("etc/**/*ca-[bc]*.[cp][re][tm]"):
        each.unlink()
    assert "not trusted by the system" in subprocess.getoutput(subprocess.list2cmdline(status))
    (installed.root / bundle).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(tmp_path / "authority.pem", installed.root / bundle)
    assert f"pid {daemon.process.pid}" in succeed(*status).stdout


def test_a_git_url_installs_once_the_packages_that_it_names_are_there():
    image = new_root("git-user")
    succeed("git", "clone", "--bare", "--no-hardlinks", ROOT, image.root / "tmp/attnd.git")
    apt = "apt-get", "install", "--yes", "--no-install-recommends"
    run(image, "apt-get", "update")
    run(image, *apt, "git")
    install = "pip", "install", "--no-deps", "git+file:///tmp/attnd.git"
    refused = subprocess.run(image.enter(install), capture_output=True, text=True)
    advice = re.search("apt-get install (.*)", refused.stderr)
    assert advice, refused.stderr
    manual = (ROOT / "docs/installing.md").read_text()
    assert set(advice[1].split()) <= set(manual.split())
    run(image, *apt, *advice[1].split())
    run(image, *install)
    run(image, "python", "-c", readme_example())
    shutil.rmtree(image.root)
