"""Tests of sizes and values that also work while torch.compile or torch.export traces them."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

_HAS_GUARD_OR_FALSE = torch.__version__ >= "2.8"


def surely(condition: Any) -> bool:
    """A comparison of sizes, or False if it depends on data that a trace does not have."""
    if not (is_dynamo_compiling() or isinstance(condition, torch.SymBool)):
        return bool(condition)
    from torch.fx.experimental import symbolic_shapes  # slow to import, but a trace has done that

    if _HAS_GUARD_OR_FALSE:
        return symbolic_shapes.guard_or_false(condition)
    return symbolic_shapes.guard_size_oblivious(condition)  # which takes such a size for over 1


def always(condition: Any) -> bool:
    """A comparison of sizes, or False unless it holds for all the sizes that a trace allows."""
    if not _HAS_GUARD_OR_FALSE and is_dynamo_compiling():  # which cannot trace the function
        return surely(condition)
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def has_values(tensor: torch.Tensor) -> bool:
    """False for a tensor of a trace or a dry run, which has only a shape."""
    return not (
        torch.compiler.is_compiling()
        or tensor.is_meta
        or torch._subclasses.fake_tensor.is_fake(tensor)
    )


def is_fx_proxy(*values: object) -> bool:
    """Whether torch.fx.symbolic_trace has passed any. A proxy has not even a shape."""
    return any(isinstance(x, torch.fx.Proxy) for x in values)


def fx_node(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """Records a call as one node of the graph."""
    return torch.fx.Proxy.__torch_function__(function, (), arguments, keywords)
