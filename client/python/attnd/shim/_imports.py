"""Puts `packages/` on sys.path.

It holds ordinary modules and their distributions' metadata, so importlib.util.find_spec,
importlib.metadata, inspect, pickle and torch.compile need nothing more. The metadata is in
.egg-info folders, since the build would leave .dist-info ones out of a wheel.
"""

import importlib.util
import sys
import warnings
from pathlib import Path

_PACKAGES = str(Path(__file__).with_name("packages"))
_NAMES = ("flash_attn", "flash_attn_2_cuda", "flash_attn_3", "flash_attn_interface")


class _MissingParts:
    """The last finder on sys.meta_path. It explains an import of a part that attnd lacks."""

    @staticmethod
    def find_spec(name: str, _path: object = None, _target: object = None) -> None:
        package = name.partition(".")[0]
        # importlib.util.find_spec only asks whether the part exists, and must get None.
        is_import = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"
        if package in _NAMES and is_import and _is_ours(_location(package)):
            raise ModuleNotFoundError(
                f"No module named {name!r}: {package} comes from attnd.shim, which lacks this "
                "part. If a library needs it only because it found flash-attn, import that library "
                "before attnd.shim.install(), or pass flash_attn=False",
                name=name,
            )


def install(replace: bool) -> None:
    real = {name: at for name in _NAMES if (at := _location(name)) and not _is_ours(at)}
    if real and not replace:
        # All or nothing: given attnd's FlashAttention-3, libraries would drop a real flash-attn 2.
        name, at = next(iter(real.items()))
        warnings.warn(
            f"attnd.shim leaves flash-attn's modules alone, because {name} is installed ({at}). "
            "Pass replace=True to use attnd's, or flash_attn=False to keep it without this warning",
            stacklevel=3,
        )
        return
    _forget([name for name in _NAMES if not _is_ours(_location(name))])
    if real:
        sys.path.insert(0, _PACKAGES)
    elif _PACKAGES not in sys.path:
        sys.path.append(_PACKAGES)
    if _MissingParts not in sys.meta_path:
        sys.meta_path.append(_MissingParts)
    _tell_transformers()


def _tell_transformers() -> None:
    """It lists the distributions as it is imported. In 5.4, a later flash_attn is a KeyError."""
    if utils := sys.modules.get("transformers.utils.import_utils"):
        listed = vars(utils).get("PACKAGE_DISTRIBUTION_MAPPING", {})
        listed.setdefault("flash_attn", ["flash_attn"])
        listed.setdefault("flash_attn_interface", ["flash_attn_3"])


def uninstall() -> None:
    _forget([name for name in _NAMES if _is_ours(_location(name))])
    sys.path[:] = [entry for entry in sys.path if entry != _PACKAGES]
    if _MissingParts in sys.meta_path:
        sys.meta_path.remove(_MissingParts)


def _location(name: str) -> str | None:
    """Where `import name` would find it."""
    if (module := sys.modules.get(name)) is not None:
        return str(getattr(module, "__file__", None) or "in sys.modules")
    spec = importlib.util.find_spec(name)
    return None if spec is None else spec.origin or "a namespace package"


def _is_ours(location: str | None) -> bool:
    return location is not None and Path(location).is_relative_to(_PACKAGES)


def _forget(packages: list[str]) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]
