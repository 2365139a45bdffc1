"""The operators' formulas for FlopCounterMode. Like PyTorch's own, they ignore masks."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from attnd._call import Call
from attnd._operators import OPERATOR_PAIRS
from attnd._symbolic import has_values

_COUNTER = "torch.utils.flop_counter"


def _flops(arguments: tuple[Any, ...], key_products: int, value_products: int) -> Any:
    """For that many matrix products over the size of a key, and over the size of a value."""
    call: Any = Call.unflatten(arguments)
    if call.cu_q is None:
        scores = call.q.shape[0] * call.q.shape[1] * call.q.shape[2]
        scores *= call.k.shape[call.token_axis()]
    elif has_values(call.cu_q) and has_values(call.cu_k):
        lengths = zip(call.cu_q.diff().tolist(), call.cu_k.diff().tolist(), strict=True)
        scores = call.q.shape[1] * sum(queries * keys for queries, keys in lengths)
    else:  # the most that there can be
        scores = call.q.shape[1] * call.q.shape[0] * call.k.shape[0]
    return 2 * scores * (key_products * call.k.shape[-1] + value_products * call.v.shape[-1])


def _register(counter: ModuleType) -> None:
    for forward, backward in OPERATOR_PAIRS:
        register = counter.register_flop_formula
        register(forward.overloadpacket, get_raw=True)(lambda *x, **_: _flops(x[1:], 1, 1))
        # The scores again, dq and dk; then dv and the weights' gradient.
        register(backward.overloadpacket, get_raw=True)(lambda *x, **_: _flops(x[4:], 3, 2))


class _RegisterAtImport:
    """Waits for the counter's module to be imported, since that imports Triton, which is slow."""

    _is_searching = False

    def find_spec(self, name: str, _path: Any, _target: Any = None) -> ModuleSpec | None:
        if name != _COUNTER or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _COUNTER:  # a loader may serve many modules
                _register(module)

        spec.loader.exec_module = execute_and_register
        found: ModuleSpec = spec
        return found


if _COUNTER in sys.modules:
    _register(sys.modules[_COUNTER])
else:
    sys.meta_path.insert(0, _RegisterAtImport())
