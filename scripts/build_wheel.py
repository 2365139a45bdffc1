"""Builds the manylinux wheel in dist/. It needs micromamba, and neither root, Docker nor CUDA.

The compiler, glibc's headers and the libraries come from conda-forge, and nvcc from PyPI. All are
kept in build/wheel. $CMAKE_ARGS adds options to the build.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build/wheel"
TOOLS, LIBRARIES, CUDA = WORK / "tools", WORK / "libraries", WORK / "cuda"

GLIBC = "2.28"  # as PyTorch's wheels
PLATFORM = f"manylinux_{GLIBC.replace('.', '_')}_x86_64"
TRIPLET = "x86_64-conda-linux-gnu"
PROTOBUF_C = "protobuf-c=1.5"
CONDA_TOOLS = (
    *("gcc_impl_linux-64=12", "gxx_impl_linux-64=12", f"sysroot_linux-64={GLIBC}", PROTOBUF_C),
    *("python=3.10", "pip", "pkgconf", "patchelf"),
)
PIP_TOOLS = ("auditwheel", "cmake", "ninja", "scikit-build-core", "wheel")
CONDA_LIBRARIES = ("libopenssl-static=3", "libuv=1", "libmicrohttpd=1", "xxhash", PROTOBUF_C)
# The packages whose code is in attnd's own files. auditwheel copies the others' into attnd.libs.
COMPILED_IN = {"openssl", "xxhash"}
# Where the libraries believe that they are installed, and so where OpenSSL looks for settings and
# modules. By default it would be this checkout, a path that anyone may own on a user's machine.
LIBRARIES_PREFIX = "/etc/attnd"


def run(*command: str | Path, **variables: str) -> None:
    path = f"{TOOLS}/bin{os.pathsep}{os.environ['PATH']}"
    if status := subprocess.call(command, env=os.environ | {"PATH": path} | variables):
        sys.exit(f"{Path(command[0]).name} failed with status {status}")


def fetch_toolchain() -> None:
    # The Dockerfile has the versions, so the wheel and the images have one compiler.
    cuda = re.findall(r"nvidia-[\w-]+==[\d.]+", (ROOT / "Dockerfile").read_text())
    stamp = WORK / "fetched"
    wanted = repr((WORK, CONDA_TOOLS, PIP_TOOLS, CONDA_LIBRARIES, LIBRARIES_PREFIX, cuda))
    if stamp.exists() and stamp.read_text() == wanted:
        return
    if not shutil.which("micromamba"):
        sys.exit("building the wheel needs micromamba: https://mamba.readthedocs.io")
    shutil.rmtree(WORK, ignore_errors=True)
    channel = "--override-channels", "--channel=conda-forge"
    create = "micromamba", "create", "-qy", *channel, f"--root-prefix={WORK}/mamba", "--prefix"
    run(*create, TOOLS, *CONDA_TOOLS)
    run(*create, LIBRARIES, "--relocate-prefix", LIBRARIES_PREFIX, *CONDA_LIBRARIES)
    # That leaves the static OpenSSL, whose symbols are hidden. With a shared one, the loader could
    # bind some of our calls to another version that is already in the process.
    for name in ("libssl.so", "libcrypto.so"):
        (LIBRARIES / "lib" / name).unlink()
    install = TOOLS / "bin/pip", "install", "--quiet", "--root-user-action=ignore"
    run(*install, *PIP_TOOLS)
    run(*install, "--no-deps", "--target", CUDA, *cuda)
    stamp.write_text(wanted)


def compile_wheel(folder: Path) -> Path:
    (WORK / "cmake/CMakeCache.txt").unlink(missing_ok=True)  # with an earlier $CMAKE_ARGS
    defines = {
        "ATTND_CUDA": "ON",
        "ATTND_CUDA_ARCHITECTURES": "all",
        "ATTND_NVCC": CUDA / "nvidia/cu13/bin/nvcc",
        "ATTND_NCCL_INCLUDE": CUDA / "nvidia/nccl/include",
        "PROTOC_C": TOOLS / "bin/protoc",
        "PKG_CONFIG_EXECUTABLE": TOOLS / "bin/pkgconf",
        "PKG_CONFIG_ARGN": "--define-prefix",
        "ATTND_CUDA_INCLUDE": CUDA / "nvidia/cu13/include",
        "XXHASH_HEADER": LIBRARIES / "include/xxhash.h",
        "CMAKE_C_COMPILER": TOOLS / f"bin/{TRIPLET}-gcc",
        "CMAKE_SHARED_LINKER_FLAGS": "-Wl,--no-undefined",  # such as a newer glibc's functions
        "CMAKE_C_FLAGS": f'-DATTND_OWN_OPENSSL -isystem "{LIBRARIES}/include"',
    }
    run(
        *(TOOLS / "bin/pip", "wheel", "--verbose", "--no-deps", "--no-build-isolation", ROOT),
        *("--wheel-dir", folder, f"-Cbuild-dir={WORK}/cmake"),
        *(f"-Ccmake.define.{name}={value}" for name, value in defines.items()),
        NVCC_CCBIN=f"{TOOLS}/bin/{TRIPLET}-g++",
        PKG_CONFIG_LIBDIR=f"{LIBRARIES}/lib/pkgconfig",
        PKG_CONFIG_PATH="",
    )
    (wheel,) = folder.iterdir()
    return wheel


def bundle_libraries(wheel: Path, folder: Path) -> Path:
    """auditwheel also refuses a wheel that needs more of the system than PLATFORM promises."""
    repair = "auditwheel", "repair", "--only-plat", "--plat", PLATFORM, "--wheel-dir", folder, wheel
    run(*repair, LD_LIBRARY_PATH=f"{LIBRARIES}/lib")
    (repaired,) = folder.iterdir()
    return repaired


def add_licences(unpacked: Path) -> None:
    packages: dict[str, Any] = {}
    owners: dict[str, str] = {}
    for record in LIBRARIES.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        packages[package["name"]] = package
        owners |= dict.fromkeys(package["files"], package["name"])
    bundled = set(COMPILED_IN)
    for library in unpacked.glob("attnd.libs/*"):
        file = "lib/" + re.sub(r"-[0-9a-f]{8}(?=\.so)", "", library.name)  # auditwheel's hash
        if file not in owners:
            sys.exit(f"{library.name} came from this machine, and not from {LIBRARIES}")
        bundled.add(owners[file])

    (licences,) = unpacked.glob("*.dist-info/licenses")
    lines = [
        "This wheel holds code of these conda-forge packages, unchanged. Each one's folder has its",
        "licence, and the recipe that names its source code and says how it was built.",
        "The libraries in attnd.libs may be replaced by other builds.",
        "",
    ]
    for name in sorted(bundled):
        package = packages[name]
        for part in ("licenses", "recipe"):
            source = Path(package["extracted_package_dir"], "info", part)
            shutil.copytree(source, licences / "bundled" / name / part)
        lines.append(f"{name} {package['version']} {package['build']}: {package['license']}")
    (licences / "bundled/README").write_text("\n".join([*lines, ""]))


def main() -> None:
    if os.uname().machine != "x86_64":
        sys.exit("the wheel is built only on x86-64; on other machines, use `pip install .`")
    fetch_toolchain()
    (ROOT / "dist").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        scratch = Path(name)
        wheel = bundle_libraries(compile_wheel(scratch / "compiled"), scratch / "repaired")
        run("wheel", "unpack", "--dest", scratch / "unpacked", wheel)
        (unpacked,) = (scratch / "unpacked").iterdir()
        # The compiler adds its own folder to each search path, and auditwheel has mended the rest.
        run("patchelf", "--set-rpath", "$ORIGIN", unpacked / "attnd/_native/libattnd-kernels.so")
        add_licences(unpacked)
        run("wheel", "pack", "--dest-dir", ROOT / "dist", unpacked)


if __name__ == "__main__":
    main()
