"""Whether a pass is being traced, and what its parts tell each other."""

import threading

import torch
from torch.compiler import is_compiling

_MODES = torch._C._TorchDispatchModeKey


def is_traced(device: torch.device) -> bool:
    """Whether Python cannot read the values of this pass's tensors, or must not depend on them.

    That is so under torch.compile, export, jit.trace and torch.func, for meta and fake tensors,
    and while a CUDA graph is captured.
    """
    if is_compiling():
        return True
    return (
        (kind := device.type) == "meta"
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(_MODES.FAKE) is not None
        or torch._C._get_dispatch_mode(_MODES.PROXY) is not None
        or (kind == "cuda" and torch.cuda.is_current_stream_capturing())
    )


class _Pass(threading.local):
    """torch.compile traces a thread's own attributes, and not a ContextVar."""

    def __init__(self) -> None:
        # As far as the arguments of the model's forward() show. None outside of it.
        self.may_be_packed: bool | None = None
        # The position_ids of the mask that is being made, and `MaskSpec.splits`.
        self.mask_positions: tuple[torch.Tensor | None, bool] = None, False


current_pass = _Pass()
