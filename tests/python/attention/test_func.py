"""torch.vmap and torch.func: a mapped call equals a loop over its samples."""

import itertools

import pytest
import torch
from torch.func import grad, jacrev, vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as theirs
from torch.testing import assert_close

import attnd
from attnd import scaled_dot_product_attention as ours
from modules import random, with_gradients

pytestmark = pytest.mark.usefixtures("local")
SAMPLES = 3


def loop(function, in_dims, *inputs):
    results = [
        function(
            *(x if d is None else x.select(d, i) for x, d in zip(inputs, in_dims, strict=True))
        )
        for i in range(SAMPLES)
    ]
    return tuple(map(torch.stack, zip(*results, strict=True)))


def samples_of(shapes, in_dims):
    pairs = zip(shapes, in_dims, strict=True)
    return random(*(s if d is None else (*s[:d], SAMPLES, *s[d:]) for s, d in pairs))


def general(q, k, v, mask, bias, slopes, sinks, **options):
    out, lse = attnd.attention(
        q,
        k,
        v,
        mask=mask > -1,
        bias=bias,
        alibi_slopes=slopes.detach(),
        sinks=sinks,
        return_lse=True,
        **options,
    )
    return out * lse.mT[..., None]


@pytest.mark.parametrize(("batch", "rows"), [(1, 1), (2, 1), (2, 2)])
@pytest.mark.parametrize("wanted", [(0, 1, 2), (0, 4), (6,)], ids=["qkv", "bias", "sinks"])
def test_any_input_may_be_mapped_along_any_axis(batch, rows, wanted):
    shapes = [(batch, 5, 4, 8), (batch, 7, 2, 8), (batch, 7, 2, 6)]
    shapes += [(rows, 1, 1, 7), (rows, 4, 5, 7), (rows, 4), (4,)]
    alone = [tuple(1 if i == j else None for j in range(7)) for i in range(7)]
    for in_dims in (*alone, (0, 2, 4, None, None, None, None), (3, 0, 0, 4, 2, 0, None)):
        inputs = samples_of(shapes, in_dims)

        def by_autograd(*sample):
            results = with_gradients(general, *sample)
            return results[0], *(results[1 + i] for i in wanted)

        out, *gradients = loop(by_autograd, in_dims, *inputs)
        assert_close(vmap(general, in_dims)(*inputs), out)
        per_sample = grad(lambda *sample: general(*sample).sin().sum(), wanted)
        assert_close(vmap(per_sample, in_dims)(*inputs), gradients)


def test_transforms_nest_in_any_order(client):
    q, k, v, bias = random((2, 3, 2, 4, 8), (3, 2, 5, 8), (2, 5, 8), (2, 4, 5))

    def results(f):
        nested = vmap(vmap(f, (0, 0, None, None)), (0, None, None, 0))
        _, pull_back = vjp(f, q, k, v, bias)
        return (
            with_gradients(nested, q, k, v, bias),
            grad(lambda *x: nested(*x).sin().sum(), (0, 1, 2, 3))(q, k, v, bias),
            pull_back(q),
            jacrev(f, (0, 1, 2, 3))(q[0], k, v, bias),
            torch.autograd.functional.jacobian(f, (q[0], k, v), vectorize=True),
            torch.func.functionalize(f)(q, k, v),
        )

    with sdpa_kernel(SDPBackend.MATH):
        expected = results(theirs)
    assert_close(results(ours), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("offsets_dim", [None, 0])
def test_packed_calls_are_mapped(offsets_dim):
    def function(qkv, offsets):
        return attnd.flash_attn_varlen_qkvpacked_func(qkv, offsets, 9, causal=True).sin().sum()

    offsets = torch.tensor([[0, 2, 9], [0, 5, 7], [1, 1, 8]])
    inputs = torch.randn(SAMPLES, 9, 3, 2, 8), offsets[0] if offsets_dim is None else offsets
    expected = loop(lambda *x: (grad(function)(*x),), (0, offsets_dim), *inputs)
    assert_close((vmap(grad(function), (0, offsets_dim))(*inputs),), expected)


def test_dropout_follows_the_randomness_and_backward_follows_dropout():
    zeros, identity = torch.zeros(2, 1, 16, 1), torch.eye(16).expand(SAMPLES, 2, 1, 16, 16)

    def weights(v):
        out, pull_back = vjp(lambda v: ours(zeros, zeros, v, dropout_p=0.5), v)
        return out, pull_back(v)[0].mT

    with pytest.raises(RuntimeError, match="randomness"):
        vmap(weights)(identity)
    for randomness in ("same", "different"):
        out, from_backward = vmap(weights, randomness=randomness)(identity)
        assert torch.equal(out, from_backward)
        assert out.unique().tolist() == [0, 2 / 16]
        for a, b in itertools.combinations(out, 2):
            assert torch.equal(a, b) == (randomness == "same")


@pytest.mark.parametrize("dynamic", [False, True])
def test_per_sample_gradients_compile(dynamic):
    def per_sample(f):
        return vmap(grad(lambda *x: f(*x, is_causal=True).sin().sum(), (0, 1)), (0, None, 0))

    inputs = random((3, 2, 4, 5, 8), (2, 4, 7, 8), (3, 2, 4, 7, 8))
    torch.compiler.reset()
    compiled = torch.compile(per_sample(ours), backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert_close(compiled(*inputs), per_sample(theirs)(*inputs))


def test_a_nan_report_counts_the_sequences_of_all_samples():
    q = torch.randn(SAMPLES, 2, 4, 5, 8)
    spoilt = q.clone()
    spoilt[2, 1, 3, 4] = torch.nan
    with pytest.warns(attnd.NonFiniteWarning) as caught:
        vmap(ours)(spoilt, q, q)
    report = caught.pop(attnd.NonFiniteWarning).message.report
    assert (report.sequence, report.head, report.row, report.culprit) == (2 * 2 + 1, 3, 4, "q")


def test_what_has_no_derivative_is_refused_rather_than_taken_for_zero():
    x = torch.randn(1, 5, 2, 8)
    with_slopes = vmap(lambda slopes: attnd.attention(x, x, x, alibi_slopes=slopes))
    with pytest.raises(attnd.Unsupported, match="alibi_slopes requires grad"):
        grad(lambda slopes: with_slopes(slopes).sum())(torch.ones(3, 2))
    with pytest.raises(attnd.Unsupported, match=r"KV cache .* torch\.func"):
        vmap(lambda q: attnd.flash_attn_with_kvcache(q, x, x))(x[None])
