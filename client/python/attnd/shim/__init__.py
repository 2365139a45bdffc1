"""Runs code that was written for flash-attn or for PyTorch's attention on attnd, unchanged."""

from attnd._arguments import flag
from attnd.shim import _imports, _pytorch

__all__ = ["install", "uninstall"]


def install(*, sdpa: bool = False, flash_attn: bool = True, replace: bool = False) -> None:
    """Makes `import flash_attn` and `import flash_attn_interface` give attnd's.

    Call it before importing a library that looks for them. If a real one is installed it stays,
    with a warning, unless `replace` is set. With `sdpa`, PyTorch's attention also runs on attnd,
    wherever attnd can take the call. A later call adds to an earlier one.
    """
    sdpa, replace = flag("sdpa", sdpa), flag("replace", replace)
    if flag("flash_attn", flash_attn):
        _imports.install(replace)
    if sdpa:
        _pytorch.install()


def uninstall() -> None:
    """Undoes `install`. What was imported or compiled in between stays on attnd."""
    _imports.uninstall()
    _pytorch.uninstall()
