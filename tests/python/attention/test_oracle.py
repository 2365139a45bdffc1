"""The checks that the other tests rely on are right, and can fail."""

import ctypes
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

import attnd
import oracle
import philox
from attnd import _library
from daemons import is_local
from guarded import attend, guarded_heap, poisoned_by_pytorch
from oracle import Problem

# From Random123's tests/kat_vectors: the counter, the key and the result.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


@pytest.mark.parametrize("line", KNOWN_ANSWERS, ids=["zeros", "ones", "pi"])
def test_philox_gives_the_known_answers(line):
    words = torch.tensor([int(word, 16) for word in line.split()])
    assert torch.equal(torch.stack(philox.philox(words[:4], words[4:6])), words[6:])


def test_dropout_keeps_its_share_of_the_weights():
    kept = philox.kept(0.3, 1, 0, 4, torch.arange(-100, 400), torch.arange(500))
    assert kept.float().mean().item() == pytest.approx(0.7, abs=0.002)


def test_the_oracle_agrees_with_pytorch():
    q, dout, k, v = *torch.randn(2, 2, 9, 4, 8).double(), *torch.randn(2, 2, 13, 2, 8).double()
    problem = Problem(q, k, v, bias=torch.randn(4, 1, 13).double(), dout=dout)
    leaves = problem.leaves()
    out = torch.nn.functional.scaled_dot_product_attention(
        *(leaves[name].transpose(1, 2) for name in "qkv"), leaves["bias"], enable_gqa=True
    )
    exact = oracle.solve(problem)
    theirs = oracle.differentiate(problem, leaves, out.transpose(1, 2), exact["lse"])
    torch.testing.assert_close(exact, theirs)


def with_every_option(dtype):
    q, dout, k, v = *torch.randn(2, 2, 9, 2, 16).to(dtype), *torch.randn(2, 2, 13, 1, 16).to(dtype)
    return Problem(
        *(q, k, v),
        causal=True,
        window_size=(6, -1),
        softcap=2.0,
        alibi_slopes=torch.tensor([0.25, 0.5]),
        sinks=torch.randn(2).to(dtype),
        mask=torch.arange(13) != 5,
        bias=torch.randn(9, 13).to(dtype),
        dropout_p=0.25,
        dropout_seed=3,
        dout=dout,
        dlse=torch.randn(2, 2, 9),
    )


def rounded_solution(problem):
    exact = oracle.solve(problem)
    return {
        name: x.float() if name == "lse" else x.to(problem.q.dtype) for name, x in exact.items()
    }


@pytest.mark.parametrize("near_one", [True, False])
@pytest.mark.parametrize("flaw", [math.nan, math.inf, 1e-3])
@pytest.mark.parametrize("name", ["out", "lse", "dq", "dk", "dv", "dbias", "dsinks"])
def test_one_wrong_element_is_noticed(name, flaw, near_one):
    problem = with_every_option(torch.float32)
    results = rounded_solution(problem)
    oracle.check_results(problem, results, near_one=near_one)
    results[name][(-1,) * results[name].dim()] += flaw
    with pytest.raises(AssertionError):
        oracle.check_results(problem, results, near_one=near_one)


@pytest.mark.parametrize(
    "mistake",
    [
        {"softmax_scale": 0.2},
        {"causal": False},
        {"window_size": (7, -1)},
        {"align": "top-left"},
        {"softcap": 0.0},
        {"alibi_slopes": None},
        {"mask": None},
        {"dropout_seed": 3 + 2**32},
        {"dlse": None},
    ],
    ids=str,
)
def test_one_wrong_option_is_noticed_even_in_bf16(mistake):
    problem = with_every_option(torch.bfloat16)
    right, wrong = rounded_solution(problem), rounded_solution(replace(problem, **mistake))
    oracle.check_results(problem, right)
    with pytest.raises(AssertionError):
        oracle.check_results(problem, wrong | {"lse": right["lse"]})


def test_a_trace_of_gradient_on_an_unseen_key_is_noticed():
    problem = with_every_option(torch.float32)
    results = rounded_solution(problem)
    results["dk"][0, 5] = 1e-30
    with pytest.raises(AssertionError, match="dk"):
        oracle.check_results(problem, results)


def test_every_result_is_born_in_poisoned_memory(any_client):
    if is_local():  # the results come from PyTorch's allocator
        with poisoned_by_pytorch():
            for dtype in oracle.DTYPES:
                assert attnd.empty(5, dtype=dtype).isnan().all()
                assert torch.empty_like(torch.zeros(5, dtype=dtype)).isnan().all()
        return
    with guarded_heap() as live:
        assert all(attnd.empty(5, dtype=dtype).isnan().all() for dtype in oracle.DTYPES)
        # A result is a copy of what the daemon wrote, which is freed by then.
        written, free = set(), _library.free

        def note_and_free(memory):
            address = ctypes.addressof(memory)
            written.add(ctypes.string_at(address, live[address]))
            free(memory)

        with mock.patch.object(_library, "free", note_and_free):
            results = attend(with_every_option(torch.float32))
        for name, x in results.items():
            assert ctypes.string_at(x.data_ptr(), x.nbytes) in written, name


@pytest.mark.parametrize("offset", [-1, 20])
def test_a_write_beside_a_tensor_is_noticed(daemon, use, offset):
    use(daemon.unix)

    def overrun():
        x = attnd.empty(5)
        ctypes.memset(x.data_ptr() + offset, 0, 1)

    with pytest.raises(AssertionError, match="wrote beside"), guarded_heap():
        overrun()
