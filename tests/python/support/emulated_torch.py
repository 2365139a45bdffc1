"""Lets PyTorch use the emulator as its GPU, in a process that has preloaded tests/cudart.

Its CUDA tensors, allocator, streams, DLPack and autograd are then the real ones. Only its kernels
cannot run, so each is replaced by the CPU's, between a download and an upload. The upload is just
queued, as the kernel would be, and the emulator runs it as late as it may.

During a capture the three become nodes of the graph, so each replay computes anew. Random operators
draw from the CPU's generator when they run, which for a replay is when something waits for it.
The nodes are Python functions, so a call that waits for a replay while it holds the GIL hangs.
"""

import atexit
import contextlib
import ctypes
import gc
import os
import traceback
import warnings
from functools import partial
from numbers import Number

import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

import emulator
from daemons import EMULATOR, REAL_GPU, cuda_environment

_process = ctypes.CDLL(None)
ACTIVE = hasattr(_process, "cudart_twin")

_UPLOAD, _DOWNLOAD = 1, 2  # cudaMemcpyKind
_RELAXED = 2  # cudaStreamCaptureMode
# These launch nothing.
_NATIVE = {"empty", "empty_strided", "resize_", "set_", "record_stream", "is_pinned"}
# The others refuse a CPU tensor beside a CUDA one, unless it is a scalar.
_MIXING = {"copy_", "index", "_index_put_impl_"}
_library = torch.library.Library("aten", "IMPL")
_host_nodes = []  # a graph may call them for as long as the process lives


def environment(**emulator_settings):
    """The environment of a process whose PyTorch is to find a GPU, once it imports this module."""
    variables = cuda_environment(**emulator_settings)
    if REAL_GPU:
        return variables
    if not (torch.version.cuda or "").startswith(("12.", "13.")):
        pytest.skip("the runtime's twin needs a PyTorch that is built for CUDA 12 or 13")
    return variables | {"LD_PRELOAD": str(EMULATOR / "libcudart_twin.so")}


def _enqueue(function, device, *arguments):
    """Calls a function of the runtime whose last argument is a stream, with the current one."""
    with torch.cuda.device(device):
        stream = torch._C._cuda_getCurrentRawStream(torch.cuda.current_device())
        torch.cuda.check_error(function(*arguments, ctypes.c_void_p(stream)))


def _copy(tensor, twin, direction):
    to, source = (tensor, twin) if direction == _UPLOAD else (twin, tensor)
    if tensor.numel() == 0:
        return
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    addresses = (ctypes.c_void_p(x.data_ptr()) for x in (to, source))
    size = ctypes.c_size_t(span * tensor.itemsize)
    _enqueue(_process.cudaMemcpyAsync, tensor.device, *addresses, size, direction)


def _waits_on_a_gpu(operator, given):
    """Whether the real operator makes the host wait, for a result or for a copy."""
    name = operator.overloadpacket.__name__
    tensors = [x for x in tree_leaves(given) if isinstance(x, Tensor)]
    if name == "copy_":
        return not all(x.is_cuda or (given.get("non_blocking") and x.is_pinned()) for x in tensors)
    if name in _MIXING:
        indices = (x for x in given["indices"] if x is not None)
        return any(x.dtype in (torch.bool, torch.uint8) or not x.is_cuda for x in indices)
    return bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
    )


@contextlib.contextmanager
def _unnoticed():
    """The waits of a stand-in are not the program's: they are not counted, and spoil no capture."""
    mode = ctypes.c_int(_RELAXED)
    _process.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        with emulator.uncounted_waits():
            yield
    finally:
        _process.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def _run_now(compute, downloads, waits):
    with contextlib.nullcontext() if waits else _unnoticed():
        for tensor, twin in downloads:
            _copy(tensor, twin, _DOWNLOAD)
        for device in {tensor.device for tensor, _ in downloads}:
            _enqueue(_process.cudaStreamSynchronize, device)
    return compute()


def _run_at_each_replay(compute, results, downloads, device):
    """Captures the downloads, and a host function that computes into `results`."""

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def node(_):
        collecting = gc.isenabled()
        gc.disable()  # a finaliser might call CUDA, which a host function may not
        try:
            with torch.inference_mode():
                for result, new in zip(tree_leaves(results), tree_leaves(compute()), strict=True):
                    if isinstance(result, Tensor) and result is not new:
                        result.copy_(new)
        except BaseException:
            traceback.print_exc()
            os.abort()  # ctypes would go on, with stale results
        if collecting:
            gc.enable()

    if not _host_nodes:
        atexit.register(torch.cuda.synchronize, device)  # later, Python cannot run a node
    _host_nodes.append(node)
    for tensor, twin in downloads:
        _copy(tensor, twin, _DOWNLOAD)
    _enqueue(lambda stream: _process.cudaLaunchHostFunc(stream, node, None), device)


def _trial(compute, downloads):
    """Results of the right shapes, from made-up inputs."""

    def on(value):
        for _, twin in downloads:
            twin.new_empty(0).set_(twin.untyped_storage()).fill_(value)
        return compute()

    with torch.random.fork_rng(devices=[]):
        try:
            return on(0)
        except RuntimeError:  # such as a division of integers by zero
            return on(1)


def _alike(x, device):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


def _on_host(operator, *arguments, **keywords):
    name = operator.overloadpacket.__name__
    leaves = tree_leaves((arguments, keywords))
    devices = {x.device for x in leaves if isinstance(x, Tensor) and (x.is_cuda or x.dim())}
    if len(devices) > 1 and name not in _MIXING:
        raise RuntimeError(f"{operator} expected all tensors to be on one device: {devices}")
    device = next((x for x in devices if x.type == "cuda"), keywords.get("device"))
    on_gpu = {id(x): x for x in leaves if isinstance(x, Tensor) and x.is_cuda}
    twins = {key: _alike(x, "cpu") for key, x in on_gpu.items()}

    def to_host(x):
        if isinstance(x, torch.device):
            return torch.device("cpu")
        if isinstance(x, Tensor) and not x.is_cuda and x.dim() == 0 and name != "copy_":
            return x.clone()  # a kernel takes a scalar by value
        return twins.get(id(x), x)

    def upload(x):
        if not isinstance(x, Tensor):
            return x
        for original in leaves:
            if twins.get(id(original), original) is x:
                return original
        _copy(result := _alike(x, device), x, _UPLOAD)
        return result

    parameters = operator._schema.arguments
    given = dict(zip((x.name for x in parameters), arguments, strict=False)) | keywords
    # A number that PyTorch had wrapped in a tensor arrives bare, and so needs another overload.
    bare = any(str(x.type) == "Tensor" and isinstance(given[x.name], Number) for x in parameters)
    kernel = operator.overloadpacket if bare else operator
    compute = partial(kernel, *tree_map(to_host, arguments), **tree_map(to_host, keywords))
    downloads = [(on_gpu[key], twin) for key, twin in twins.items()]
    waits = _waits_on_a_gpu(operator, given)
    with torch.cuda.device(device):
        capturing = torch.cuda.is_current_stream_capturing()
    if capturing and not waits:
        # A trial of a copy would overwrite a pinned tensor.
        results = compute.args[0] if name == "copy_" else _trial(compute, downloads)
        _run_at_each_replay(compute, results, downloads, device)
    else:
        results = _run_now(compute, downloads, waits)
    for parameter in parameters:
        if parameter.alias_info and parameter.alias_info.is_write:
            for x in tree_leaves(given.get(parameter.name)):
                if id(x) in twins:
                    shape = twins[id(x)].shape
                    _copy(x if x.shape == shape else x.resize_(shape), twins[id(x)], _UPLOAD)
    return tree_map(upload, results)


def _replace_kernels():
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA")
        if space != "aten" or name in _NATIVE or not (has_kernel or full_name == "copy_"):
            continue
        operator = getattr(getattr(torch.ops.aten, name), overload or "default")
        if not operator.is_view:
            _library.impl(full_name, partial(_on_host, operator), "CUDA")


if ACTIVE:
    # Filling is a kernel, whose stand-in would allocate and so fill again, without end.
    torch.utils.deterministic.fill_uninitialized_memory = False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are overridden
        _replace_kernels()
