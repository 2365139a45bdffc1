"""The outputs of `Sequence.read`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attnd._arguments import check_constant, check_device, check_layer, check_tensor
from attnd._binding import pack_tensor
from attnd._connection import Connection
from attnd._cuda import HOST
from attnd._errors import InvalidArgument
from attnd._transport import allocate_on_host


class LayerShape(NamedTuple):
    """What one layer of a cache holds for each token."""

    kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: torch.dtype


def new_outputs(
    connection: Connection, layers: list[LayerShape], layer: int, tokens: int
) -> tuple[Tensor, Tensor]:
    heads, k_dim, v_dim, dtype = layers[check_layer(layer, len(layers))]
    k = allocate_on_host(connection, (tokens, heads, k_dim), dtype)
    return k, allocate_on_host(connection, (tokens, heads, v_dim), dtype)


def read_into(
    connection: Connection, request: Callable[..., None], out: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """Calls `request` with two attnd_tensors and a stream.

    Outputs on a GPU are filled here, since libattnd takes only a GPU that the daemon shares.
    """
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise InvalidArgument("out must be a pair of tensors, (k, v)")
    on_host = []
    for name, tensor in zip("kv", out, strict=True):
        check_tensor(name, tensor)
        check_constant(name, tensor)
        check_device(name, tensor, tensor.get_device())
        is_cpu = tensor.is_cpu
        on_host.append(
            tensor if is_cpu else allocate_on_host(connection, tensor.shape, tensor.dtype)
        )
    request(pack_tensor("k", on_host[0], HOST), pack_tensor("v", on_host[1], HOST), None)
    for tensor, filled in zip(out, on_host, strict=True):
        if tensor is not filled:
            with torch.inference_mode():  # where any tensor may be written, as the daemon would
                tensor.copy_(filled)
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
    return out[0], out[1]
