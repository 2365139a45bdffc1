"""Captures: calls that gave a non-finite result, saved for `python -m attnd.replay`.

docs/nan.md describes the format. Every release must open the captures of all earlier ones, so a
change that an older reader would misread takes a new VERSION, and `load` keeps the old ones.
"""

import dataclasses
import json
import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnd import _library as lib
from attnd._errors import InvalidArgument, Unsupported
from attnd._transport import without_broadcast

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

FORMAT = "attnd-capture"
VERSION = 1
_DEFAULT_LIMIT = 8


@dataclasses.dataclass(frozen=True)
class Capture:
    arguments: dict[str, Any]  # attnd.attention's, and dout and dlse for a backward call
    report: dict[str, Any]  # the fields of the Report
    release: str  # of the attnd that saved it


def chosen_folder() -> str | None:
    return os.environ.get("ATTND_CAPTURE_DIR") or None


def save(arguments: Mapping[str, Any], report: "DataclassInstance") -> Path | None:
    """Saves a call in $ATTND_CAPTURE_DIR, if that is set and has room. It never raises."""
    if not (folder := chosen_folder()):
        return None
    try:
        return _save_in_free_slot(Path(folder).absolute(), _limit(), arguments, report)
    except Exception as error:  # whatever it is, the report matters more
        _warn(f"attnd could not save a capture in {folder}: {error}")
        return None


def load(path: Path) -> Capture:
    """Raises InvalidArgument, naming the file, unless it is a complete, readable capture."""
    from safetensors import SafetensorError, safe_open

    try:
        with path.open("rb"):  # safetensors calls every failure to open "No such file"
            pass
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            arguments = dict(json.loads(metadata["options"]))
            for name, shape in json.loads(metadata["shapes"]).items():
                arguments[name] = file.get_tensor(name).expand(shape)
            return Capture(arguments, dict(json.loads(metadata["report"])), metadata["release"])
    except InvalidArgument:
        raise
    except OSError as error:
        raise InvalidArgument(f"{path} cannot be read: {error.strerror or error}") from None
    except SafetensorError as error:
        raise InvalidArgument(f"{path} is torn, or is not a safetensors file: {error}") from None
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgument(f"{path} has damaged metadata: {error!r}") from None


def _check_format(path: Path, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise InvalidArgument(f"{path} is a safetensors file, but not an attnd capture")
    version = int(metadata["version"])
    if not 1 <= version <= VERSION:
        raise Unsupported(
            f"{path} is a capture of version {version}; "
            f"attnd {lib.VERSION} reads none newer than version {VERSION}"
        )


def _limit() -> int:
    text = os.environ.get("ATTND_CAPTURE_LIMIT") or str(_DEFAULT_LIMIT)
    if not text.isdecimal():
        raise InvalidArgument(f"ATTND_CAPTURE_LIMIT is {text!r}; it must be a count of files")
    return int(text)


def _save_in_free_slot(
    folder: Path, limit: int, arguments: Mapping[str, Any], report: "DataclassInstance"
) -> Path | None:
    """Saves under one of `limit` names, claimed by a mkdir of NAME.partial, atomic even on NFS.

    The claim comes before the first byte, so a thousand ranks that fail together write no more than
    one rank would. A killed writer's claim stays, so its bytes count against the limit.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for slot in range(limit):
        path = folder / f"capture-{slot}.safetensors"
        claim = path.with_suffix(".partial")
        if os.path.lexists(path):
            continue
        try:
            claim.mkdir(mode=0o700)
        except FileExistsError:
            continue
        try:
            if not os.path.lexists(path):  # an earlier claimant may have finished just now
                _write(claim / "draft", arguments, report)
                return (claim / "draft").rename(path)
        finally:
            shutil.rmtree(claim, ignore_errors=True)
    return None


def _write(path: Path, arguments: Mapping[str, Any], report: "DataclassInstance") -> None:
    from safetensors.torch import save_file  # only now, so that the rest needs torch alone

    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    options = {name: x for name, x in arguments.items() if name not in tensors and x is not None}
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "release": lib.VERSION,
        "options": json.dumps(options, default=lambda number: number.tolist()),  # NumPy's
        "shapes": json.dumps({name: list(x.shape) for name, x in tensors.items()}),
        "report": json.dumps(dataclasses.asdict(report)),
    }
    save_file(_storable(tensors), path, metadata)
    path.chmod(0o600)  # activations can reveal the training data
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Broadcast axes cut to one entry; contiguous and unshared, as safetensors demands."""
    stored = {}
    storages = set()
    for name, tensor in tensors.items():
        tensor = without_broadcast(tensor).cpu()
        storage = tensor.untyped_storage().data_ptr()
        if storage in storages or not tensor.is_contiguous():
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        storages.add(storage)
        stored[name] = tensor
    return stored


def _warn(message: str) -> None:
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    except RuntimeWarning as warning:  # under -W error it would replace the NaN report
        warnings.showwarning(warning, RuntimeWarning, __file__, 0)
