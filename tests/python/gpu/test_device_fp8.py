"""A caller's fp8 pages on the GPU, in place: planned there, and on the host.

Like test_device_torch.py, it needs a GPU and TEST_REAL_GPU=1, or test_device_emulated.py.
"""

import ctypes
import math
from functools import partial

import pytest
import torch

import attnd
import oracle
from attnd import _binding
from attnd import _library as lib
from attnd._call import Call
from attnd._default import default_transport
from drawing import seeded
from fp8_pages import FP8, Fp8Call
from test_device_local import assert_same_bits, local  # noqa: F401 (the fixture)
from test_device_offsets import in_a_graph
from test_device_torch import BF16, FP16, GPU

on_gpu = partial(torch.empty, device=GPU)


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_both_plans_are_accurate_in_any_layout(cuda_daemon, use, dtype):
    calls = [Fp8Call.draw(rng, dtype) for rng in seeded(f"fp8 pages on a GPU {dtype}", 5)]
    outs = [in_a_graph(call.prepare(call.cache(on_gpu))).cpu() for call in calls]
    use(cuda_daemon.unix)
    for call, out in zip(calls, outs, strict=True):
        call.check(out)
        call.check(call.attend(partial(attnd.empty, device=GPU)))


@pytest.mark.parametrize(("dtype", "dim"), [(BF16, 128), (FP16, 32), (FP16, 256)], ids=str)
def test_tensor_cores_give_the_bits_of_an_fp8_cache(cuda_daemon, use, request, dtype, dim):
    call = Fp8Call([1, 20], [70, 40], dtype, dim, order=(0, 2, 1, 3))
    out = call.attend(on_gpu)
    assert_same_bits(out, call.attend_in_a_cache(use(cuda_daemon.unix), request.node.name))


def test_pages_may_start_at_any_byte():
    def shifted(shape, dtype):
        return on_gpu(math.prod(shape) + 1, dtype=dtype)[1:].view(shape)

    call = Fp8Call([1, 3], [20, 5], BF16)
    call.check(call.attend(shifted))


@pytest.mark.parametrize("name", ["k", "v"])
def test_the_gpu_finds_a_stored_nan(name):
    call = Fp8Call([1, 1], [5, 20], FP16)
    getattr(call, name)[5 + 17, 1, -1] = math.nan
    assert call.attend(on_gpu)[1, 2:, -1].isnan().all()
    culprit = f"the input {name} was already NaN at sequence 1, head 1, row 17"
    with pytest.warns(attnd.NonFiniteWarning, match=culprit):
        attnd.synchronize()


def test_a_dense_call_reads_the_pages_but_takes_no_new_keys():
    q = torch.zeros(1, 1, 1, 16, dtype=BF16).to(GPU)
    stored = torch.full((1, 1, 1, 16), 3.0).to(FP8).view(torch.uint8).to(GPU).view(FP8)
    out, pages = torch.empty_like(q), lib.DevicePages(None, None, None, 1, 1)
    run = partial(default_transport(q.get_device()).run, _binding.forward_device_pages)
    rest = (out, None, None), (None, ctypes.addressof(pages), 1, 0.5)
    run(Call(q, stored, stored), (None, None), *rest)
    assert (out.cpu() == 1.5).all()
    with pytest.raises(attnd.InvalidArgument, match="float8_e4m3fn pages take no new keys"):
        run(Call(q, stored, stored), (stored, stored), *rest)
