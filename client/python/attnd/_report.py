"""NaN reports: a warning that says where a result is not finite and why, or a strict error."""

import dataclasses
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from attnd import _capture
from attnd import _library as lib
from attnd._arguments import flag
from attnd._errors import Error

_strict: bool | None = None
_LIBRARIES = tuple(f"{Path(path).parent}{os.sep}" for path in (__file__, torch.__file__))


@dataclasses.dataclass(frozen=True)
class Report:
    """The first result of a call that is not finite, and its cause.

    The cause is "unknown" if a GPU's search for it could not finish.
    """

    tensor: str  # "out", "dq", "dk", "dv", "dbias" or "dsinks"
    sequence: int
    head: int  # a KV head, for dk and dv
    row: int  # within the sequence
    cause: Literal["input", "overflow", "unknown"]
    culprit: str  # the input that was not finite already, or what overflowed
    message: str


class NonFinite(Error):
    """In strict mode: an output or a gradient is not finite. See `report`."""

    __module__ = "attnd"
    report: Report


class NonFiniteWarning(RuntimeWarning):
    """An output or a gradient is not finite, and has been passed on as it is. See `report`."""

    __module__ = "attnd"
    report: Report


def set_strict(strict: bool | None) -> None:
    """Makes a result that is not finite an error, or not. None leaves it to $ATTND_STRICT."""
    global _strict
    _strict = None if strict is None else flag("strict", strict)


def warn_or_raise(packed: bytes, arguments: Callable[[], Mapping[str, Any]] | None = None) -> None:
    """`packed` is an attnd_report. `arguments` gives the call for a capture, as `attention`'s."""
    nan_report = lib.NanReport.from_buffer_copy(packed)
    culprit = nan_report.culprit.decode()
    report = Report(
        nan_report.tensor.decode(),
        nan_report.sequence,
        nan_report.head,
        nan_report.row,
        "unknown" if culprit == "unknown" else "overflow" if nan_report.overflow else "input",
        culprit,
        nan_report.message.decode(),
    )
    path = _capture.save(arguments(), report) if arguments and not nan_report.late else None
    message = f"{report.message}; replay it with `python -m attnd.replay {path}`" if path else None
    notice = (NonFinite if _is_strict() else NonFiniteWarning)(message or report.message)
    notice.report = report
    if isinstance(notice, NonFinite):
        raise notice
    warnings.warn(notice, stacklevel=_depth_of_caller())


def is_wanted_at_once() -> bool:
    """Whether a call on a GPU must wait for its report: to raise it, or to save a capture."""
    return _is_strict() or _capture.chosen_folder() is not None


def _is_strict() -> bool:
    if _strict is not None:
        return _strict
    return os.environ.get("ATTND_STRICT", "").lower() not in ("", "0", "false", "no", "off")


def _depth_of_caller() -> int:
    """The stacklevel of the first frame that is neither ours nor PyTorch's."""
    depth, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        depth, frame = depth + 1, frame.f_back
    return depth
