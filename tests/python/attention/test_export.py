"""torch.export takes the stateless calls, as it takes PyTorch's attention."""

import io

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as theirs
from torch.testing import assert_close

import attnd
from attnd import scaled_dot_product_attention as ours
from modules import Calling, random, with_gradients

pytestmark = pytest.mark.usefixtures("local")
strictly = pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])


def export(function, *inputs, strict=False, sizes=None):
    dynamic_shapes = sizes and (sizes,)
    return torch.export.export(
        Calling(function), inputs, strict=strict, dynamic_shapes=dynamic_shapes
    )


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


@pytest.mark.parametrize(
    "treat",
    [lambda program: program, reloaded, lambda program: program.run_decompositions()],
    ids=["as it is", "reloaded", "decomposed"],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_program_exported_with_plain_inputs_has_a_backward_pass(treat, mode):
    def function(q, k, v, bias, sinks):
        return attnd.attention(q, k, v, bias=bias, sinks=sinks, dropout_p=0.3, causal=True)

    inputs = random((2, 5, 4, 8), (2, 7, 2, 8), (2, 7, 2, 6), (5, 7), (4,))
    with mode():
        program = treat(export(function, *inputs)).module()
    for seed in (1, 2):
        torch.manual_seed(seed)
        results = with_gradients(program, *inputs)
        torch.manual_seed(seed)
        assert_close(results, with_gradients(function, *inputs), atol=0, rtol=0)


@strictly
@pytest.mark.parametrize("leading", [(), (4,), (3, 4)], ids=str)
def test_one_program_serves_every_size(strict, leading):
    def inputs(batch, queries, keys):
        q, k, v = random(*((batch, *leading, n, 8) for n in (queries, keys, keys)))
        return q, k, v, torch.randn(batch, *[1] * len(leading), queries, keys)

    batch, queries, keys = Dim("batch"), Dim("queries"), Dim("keys")
    tokens = len(leading) + 1
    kv = {0: batch, tokens: keys}
    sizes = {0: batch, tokens: queries}, kv, kv, {0: batch, tokens: queries, tokens + 1: keys}
    program = export(ours, *inputs(2, 5, 7), strict=strict, sizes=sizes).module()
    for shape in ((6, 9, 3), (1, 1, 11), (2, 4, 4)):
        given = inputs(*shape)
        assert_close(with_gradients(program, *given), with_gradients(theirs, *given))


SELECTIONS = {
    "keys": lambda f, x, keep: f(x, x[:, :, keep], x[:, :, keep]),
    "queries": lambda f, x, keep: f(x[:, :, keep], x, x),
    "batch": lambda f, x, keep: f(*[x[keep]] * 3, is_causal=True),
    "batch of three axes": lambda f, x, keep: f(*[x[keep, 0]] * 3),
    "tokens first": lambda f, x, keep: f(*[x[:, keep].transpose(1, 2)] * 3),
    "a mask": lambda f, x, keep: f(*[y := x[:, :, keep]] * 3, y @ y.mT),
}


@strictly
@pytest.mark.parametrize("name", SELECTIONS)
def test_sizes_may_depend_on_data(strict, name):
    x, select = torch.randn(4, 4, 4, 8), SELECTIONS[name]
    keeps = torch.tensor([[1, 0, 1, 0], [1, 1, 0, 1], [0, 0, 1, 0]]).bool()
    program = export(lambda *given: select(ours, *given), x, keeps[0], strict=strict)
    for keep in keeps:
        expected = with_gradients(lambda *given: select(theirs, *given), x, keep)
        assert_close(with_gradients(program.module(), x, keep), expected, atol=1e-4, rtol=1e-4)


@strictly
def test_unpadding_and_packed_attention_export(strict):
    def function(x, segments):
        offsets, packed = attnd.cu_seqlens_from_segments(segments), attnd.unpad(x, segments)
        out = attnd.flash_attn_varlen_func(packed, packed, packed, offsets, offsets, 6, 6)
        return attnd.pad(out, segments)

    x = torch.randn(2, 6, 2, 8)
    program = export(function, x, torch.ones(2, 6, dtype=torch.int64), strict=strict).module()
    segments = torch.tensor([[1, 1, 2, 2, 2, 0], [0, 0, 4, 3, 3, 3]])
    assert_close(with_gradients(program, x, segments), with_gradients(function, x, segments))
    with pytest.raises(RuntimeError, match="not contiguous"):
        program(x, torch.tensor([[1, 2, 1, 0, 0, 0]] * 2))


def test_a_program_follows_autocast_and_the_transforms_of_torch_func():
    q, k, v = random(*[(2, 3, 5, 8)] * 3)
    program = export(ours, q, k, v).module()
    with torch.autocast("cpu"):
        assert_close(program(q, k.bfloat16(), v), ours(q, k, v), atol=0, rtol=0)
        assert program(q, k, v).dtype == torch.bfloat16
    gradients = (
        torch.func.grad(lambda q, f=f: f(q, k, v).sin().sum())(q) for f in (program, theirs)
    )
    assert_close(*gradients)
