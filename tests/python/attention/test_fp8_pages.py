"""A caller's own pages of float8_e4m3fn, with one scale for the keys and one for the values."""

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


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_the_contracts_case(every_path, dtype):
    call = Fp8Call([1], [2], dtype, dim=1)
    call.scales = 0.25, 0.5
    call.q[:], call.k[0], call.k[1], call.v[0], call.v[1] = 1, 0, 1, 0, 1
    assert call.cache().view(FP8)[0, 0, :2].tolist() == [[0, 0], [4, 2]]
    assert ((call.attend().double() - 0.7311).abs() < 1e-4 + torch.finfo(dtype).eps / 2).all()


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_any_layout_is_accurate(every_path, dtype):
    for rng in seeded(f"fp8 pages {dtype}", 6):
        call = Fp8Call.draw(rng, dtype)
        call.check(call.attend(rng.choice([torch.empty, partial(attnd.empty, client=every_path)])))


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_it_has_the_bits_of_an_fp8_cache(every_path, request, dtype):
    call = Fp8Call([1, 20], [1100, 40], dtype)
    assert torch.equal(call.attend(), call.attend_in_a_cache(every_path, request.node.name))


@pytest.mark.parametrize(("name", "key", "dim"), [("k", 3, 32), ("v", 17, 32), ("k", 17, 20)])
def test_a_stored_nan_is_reported(every_path, name, key, dim):
    call = Fp8Call([1, 1], [5, 20], torch.bfloat16, dim)
    clean = call.attend()
    getattr(call, name)[5 + key, 1, -1] = -math.nan
    culprit = f"the input {name} was already NaN at sequence 1, head 1, row {key}"
    with pytest.warns(attnd.NonFiniteWarning, match=culprit):
        out = call.attend()
    assert out[1, 2:, -1].isnan().all()
    assert torch.equal(out[0], clean[0])


def forward_paged(scales=(), begin=0, **changes):
    rows = torch.zeros(1, 1, 1, 16)
    call = Call(rows, rows.to(FP8), rows.to(FP8))._replace(**changes)
    arrays = torch.tensor([[0], [begin], [call.k.shape[1]]])
    pages = lib.Pages(*(each.data_ptr() for each in arrays), 1, 1)
    layout, out = (None, ctypes.addressof(pages), *scales), torch.empty_like(call.q)
    default_transport(-1).run(_binding.forward_paged, call, (), (out, None, None), layout)
    return out


def test_without_scales_a_byte_is_its_value(any_client):
    assert (forward_paged(v=torch.full((1, 1, 1, 16), 3.0).to(FP8)) == 3).all()


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_nan_before_the_first_slot_or_under_a_mask_has_no_effect(every_path, dtype):
    kv = torch.tensor([math.nan, 2, math.nan, 4]).view(1, 4, 1, 1).repeat(1, 1, 1, 16).to(FP8)
    q, mask = torch.zeros(1, 1, 1, 16, dtype=dtype), torch.tensor([[[[True, False, True]]]])
    assert (forward_paged((1, 0.5), begin=1, q=q, k=kv, v=kv, mask=mask) == 1.5).all()


def test_fp8_is_refused_anywhere_else(any_client):
    plain = torch.zeros(1, 1, 1, 16)
    fp8 = plain.to(FP8)
    for cause, call in {
        "q has dtype float8_e4m3fn": lambda: forward_paged(q=fp8),
        "v has dtype float32; to match k": lambda: forward_paged(v=plain),
        "bias has dtype float8_e4m3fn": lambda: forward_paged(bias=fp8[..., :1]),
        "mask has dtype float8_e4m3fn": lambda: forward_paged(mask=fp8[..., :1]),
        "sinks has dtype float8_e4m3fn": lambda: forward_paged(sinks=fp8[0, 0, 0, :1]),
        "v_scale is set, but only": lambda: forward_paged((0, 2), k=plain, v=plain),
        "k_scale is -1": lambda: forward_paged((-1, 1)),
        "v_scale is nan": lambda: forward_paged((1, math.nan)),
        "except in a forward call on the caller's": lambda: attnd.attention(plain, fp8, fp8),
        "k_cache has dtype torch.float8": lambda: attnd.flash_attn_with_kvcache(plain, fp8, fp8),
    }.items():
        with pytest.raises(attnd.InvalidArgument, match=cause):
            call()
