"""Tensors that the daemon reads and writes where they lie."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnd import _library as lib
from attnd._client import Client
from attnd._default import default_client
from attnd._errors import InvalidArgument, Unsupported
from attnd._tensors import allocate


def empty(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    client: Client | None = None,
) -> Tensor:
    """Like torch.empty, in memory that the daemon shares: the client's calls never copy it."""
    if device is not None and torch.device(device).type != "cpu":
        raise Unsupported(f"device is {device}; attnd takes CPU tensors")
    sizes = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    shape = [lib.int64("a size", each) for each in sizes]
    if any(each < 0 for each in shape):
        raise InvalidArgument(f"the size is {shape}; none may be negative")
    connection = (client or default_client())._connection
    return allocate(connection, shape, dtype or torch.get_default_dtype())
