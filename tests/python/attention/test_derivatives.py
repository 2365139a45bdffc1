"""Second and forward-mode derivatives."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as theirs
from torch.testing import assert_close

import attnd
from attnd import scaled_dot_product_attention as ours
from modules import random

pytestmark = pytest.mark.usefixtures("local")


def gradient_penalty(loss, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    gradients = torch.autograd.grad(loss(*leaves), leaves, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in gradients), leaves)


def with_duals(loss, q, *rest):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(loss(forward_ad.make_dual(q, q.cos()), *rest)))


DERIVATIVES = {
    "create_graph": gradient_penalty,
    "duals": with_duals,
    "forward over reverse": lambda loss, *x: hessian(loss, (0, 1, 2, 3))(*x),
    "reverse over forward": lambda loss, *x: jacrev(jacfwd(loss, 1), (0, 3))(*x),
    "forward over forward": lambda loss, *x: jacfwd(jacfwd(loss), 1)(*x),
    "third": lambda loss, *x: jacrev(jacrev(grad(loss, 3), 2), 0)(*x),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives_are_those_of_pytorchs_math_back_end(name):
    def loss(function, *inputs):
        return function(*inputs, enable_gqa=True).sin().sum()

    inputs = random((2, 4, 3, 2), (2, 2, 5, 2), (2, 2, 5, 3), (3, 5))
    with sdpa_kernel(SDPBackend.MATH):
        expected = DERIVATIVES[name](functools.partial(loss, theirs), *inputs)
    assert_close(
        DERIVATIVES[name](functools.partial(loss, ours), *inputs), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("with_sinks", [False, True])
@pytest.mark.parametrize("align", ["top-left", "bottom-right"])
def test_with_every_option_they_agree_with_the_kernels(align, with_sinks):
    mask = (torch.rand(2, 1, 6, 150) < 0.8) & (torch.arange(150) != 3)
    mask[0, 0, 2] = False  # a row that sees no key
    slopes = torch.rand(2, 4) / 50

    def function(q, k, v, bias, sinks=None):
        options = {"dropout_p": 0.3, "dropout_seed": 2**40 + 1, "softcap": 2, "align": align}
        options |= {"window_size": (140, 2), "alibi_slopes": slopes, "mask": mask}
        out, lse = attnd.attention(q, k, v, bias=bias, sinks=sinks, return_lse=True, **options)
        return out + lse.clamp(min=-9).mT[..., None]

    shapes = [(2, 6, 4, 8), (2, 150, 2, 8), (2, 150, 2, 5), (4, 1, 150), (4,)][: 4 + with_sinks]
    inputs, tangents, dout = tuple(random(*shapes)), tuple(random(*shapes)), torch.randn(2, 6, 4, 5)
    for x in inputs[1:3]:
        x[:, 3] = torch.nan  # a key that no query sees
    out, pull_back = vjp(function, *inputs)
    value, tangent = jvp(function, inputs, tangents)
    assert torch.equal(value, out)

    # Forward mode is the transpose of the kernels' backward, and equals that one's own backward.
    gradients = pull_back(dout)
    products = sum((a * b).sum() for a, b in zip(gradients, tangents, strict=True))
    assert_close((tangent * dout).sum(), products, atol=1e-3, rtol=1e-4)
    assert_close(vjp(pull_back, dout)[1](tangents)[0], tangent, atol=1e-4, rtol=1e-4)

    # The second derivative is the slope of the kernels' gradients.
    def gradients_at(*point):
        return vjp(function, *point)[1](dout)

    ahead, behind = (
        gradients_at(*(x + step * t for x, t in zip(inputs, tangents, strict=True)))
        for step in (1e-3, -1e-3)
    )
    expected = [(a - b) / 2e-3 for a, b in zip(ahead, behind, strict=True)]
    assert_close(vjp(gradients_at, *inputs)[1](tangents), expected, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_graph_keeps_the_tangent(backend, monkeypatch):
    def by_jvp(f, x):
        return jvp(lambda x: f(x, x, x) + x, (x,), (x.cos(),))

    def by_duals(f, x):
        return with_duals(lambda x: f(x, x, x) + x, x)

    x = torch.randn(5, 8)
    for derivative in (by_jvp, by_duals):
        monkeypatch.setattr(attnd._arguments, "_has_traced_duals", False)
        torch.compiler.reset()
        compiled = torch.compile(derivative, backend=backend, fullgraph=True)
        assert_close(compiled(ours, x), derivative(theirs, x))


def test_a_packed_call_refuses_them_rather_than_giving_zero(client):
    def loss(qkv):
        return attnd.flash_attn_varlen_qkvpacked_func(qkv, torch.tensor([0, 5]), 5).sum()

    for derivative, words in ((gradient_penalty, "second"), (with_duals, "forward-mode")):
        with pytest.raises(attnd.Unsupported, match=f"packed call has no {words} derivative"):
            derivative(loss, torch.randn(5, 3, 1, 8))
