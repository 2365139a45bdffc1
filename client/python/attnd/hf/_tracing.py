"""Whether a pass is being traced, and what its parts tell each other."""

import threading

import torch
from torch.compiler import is_compiling


def is_traced(device: torch.device | str) -> bool:
    """Whether Python cannot read the values of this pass's tensors, or must not depend on them.

    That is so under torch.compile, export, jit.trace and torch.func, for meta and fake tensors,
    and while a CUDA graph is captured.
    """
    if is_compiling():
        return True
    kind = torch.device(device).type
    return (
        kind == "meta"
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch._C._are_functorch_transforms_active()
        or any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)
        or (kind == "cuda" and torch.cuda.is_current_stream_capturing())
    )


_TRACING_MODES = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY


class _Pass(threading.local):
    """torch.compile traces a thread's own attributes, and not a ContextVar."""

    def __init__(self) -> None:
        self.may_be_packed = False  # as far as the arguments of the model's forward() show
        # The position_ids of the mask that is being made, and `MaskSpec.splits`.
        self.mask_positions: tuple[torch.Tensor | None, bool] = None, False


current_pass = _Pass()
