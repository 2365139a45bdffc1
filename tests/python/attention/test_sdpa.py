"""attnd.scaled_dot_product_attention agrees with PyTorch's."""

import inspect
import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import attnd
import oracle
from guarded import guarded_heap


def results(function, tensors, dtype, options):
    leaves = [x.to(dtype).requires_grad_() if x.is_floating_point() else x for x in tensors]
    out = function(*leaves, **options)
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
    inputs = [x for x in leaves if x.requires_grad]
    return out, *torch.autograd.grad(out, inputs, dout, materialize_grads=True)


def assert_agrees(*tensors, **options):
    """In the output and in every gradient, the mask's too."""
    with sdpa_kernel(SDPBackend.MATH):
        expected = results(
            torch.nn.functional.scaled_dot_product_attention, tensors, torch.float64, options
        )
    with guarded_heap():
        ours = results(attnd.scaled_dot_product_attention, tensors, torch.float32, options)
    torch.testing.assert_close(ours, [x.float() for x in expected], atol=1e-5, rtol=1e-5)


def inputs(q_batch, k_batch, v_batch=None, *, queries=5, keys=9):
    v_batch = k_batch if v_batch is None else v_batch
    shapes = (*q_batch, queries, 8), (*k_batch, keys, 8), (*v_batch, keys, 6)
    return [torch.randn(shape) for shape in shapes]


def test_the_signature_is_pytorchs():
    theirs = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    ours = inspect.signature(attnd.scaled_dot_product_attention).parameters.values()
    assert [(x.name, x.default, x.kind is x.KEYWORD_ONLY) for x in ours] == [
        (
            x.name,
            x.default_value if x.has_default_value() else inspect.Parameter.empty,
            x.kwarg_only,
        )
        for x in theirs
    ]


@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (2, 3, 4), (2, 1, 3, 2)], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(5, 9), (9, 5), (1, 9), (7, 7)])
def test_any_rank_with_causality_from_the_top_left(any_client, batch, queries, keys):
    tensors = inputs(batch, batch, queries=queries, keys=keys)
    assert_agrees(*tensors)
    assert_agrees(*tensors, is_causal=True, scale=0.7)


@pytest.mark.parametrize(
    "batches",
    [
        ((2, 3), (1, 3)),
        ((2, 3), (2, 1)),
        ((1, 3), (2, 3)),
        ((2, 1), (2, 3)),
        ((2, 3), (3,)),
        ((2, 3), ()),
        ((), (2, 3)),
        ((2, 1), (1, 3), (1, 1)),
        ((1, 1), (1, 1), (2, 3)),
        ((2, 3), (2, 1), (2, 3)),
        ((2, 1, 4), (1, 3, 4), (3, 1)),
    ],
    ids=str,
)
def test_batch_axes_broadcast(client, batches):
    assert_agrees(*inputs(*batches))


@pytest.mark.parametrize(
    ("batch", "shape"),
    [
        ((), (5, 9)),
        ((3,), (3, 5, 9)),
        ((3,), (3, 1, 9)),
        ((2, 3), (5, 9)),
        ((2, 3), (1, 9)),
        ((2, 3), (5, 1)),
        ((2, 3), (3, 5, 9)),
        ((2, 3), (2, 1, 1, 9)),
        ((2, 3), (2, 3, 5, 9)),
        ((2, 3, 4), (5, 9)),
        ((2, 3, 4), (3, 1, 5, 9)),
        ((2, 3, 4), (2, 1, 4, 1, 9)),
        ((2, 3, 4), (2, 3, 4, 5, 9)),
    ],
    ids=str,
)
def test_boolean_and_additive_masks_broadcast(client, batch, shape):
    visible = torch.rand(shape) < 0.6
    assert_agrees(*inputs(batch, batch), visible)
    assert_agrees(*inputs(batch, batch), torch.randn(shape).masked_fill(~visible, -math.inf))


@pytest.mark.parametrize(
    "batches",
    [
        ((6,), (2,)),
        ((2, 6), (2, 3)),
        ((2, 6), (1, 2)),
        ((2, 6), (2, 2), (2, 3)),
        ((2, 2, 6), (2, 1, 2)),
    ],
    ids=str,
)
def test_grouped_queries(client, batches):
    assert_agrees(*inputs(*batches), enable_gqa=True, is_causal=True)
    assert_agrees(*inputs(*batches), torch.randn(6, 5, 9), enable_gqa=True)


@pytest.mark.parametrize(
    ("batch", "queries", "keys"),
    [((0, 3), 5, 9), ((2, 0), 5, 9), ((0,), 5, 9), ((2, 3), 0, 9), ((2, 3), 5, 0), ((), 0, 0)],
    ids=str,
)
def test_empty_tensors(any_client, batch, queries, keys):
    tensors = inputs(batch, batch, queries=queries, keys=keys)
    assert_agrees(*tensors)
    assert_agrees(*tensors, torch.randn(queries, keys))


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_a_mask_combines_with_causality_and_may_be_fp32(client, dtype):
    q, k, v = (x.to(dtype) for x in inputs((2, 3), (2, 3)))
    bias = torch.randn(5, 9)
    out = attnd.scaled_dot_product_attention(q, k, v, bias, is_causal=True)
    tensors = (x.transpose(1, 2) for x in (q, k, v, out))
    oracle.check_dense(*tensors, bias=bias, causal=True, align="top-left")


@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
def test_a_causal_bias_object_sets_the_alignment(client, make):
    arguments = *inputs((3, 2), (3, 2)), make(5, 9)
    expected = torch.nn.functional.scaled_dot_product_attention(*arguments)
    torch.testing.assert_close(attnd.scaled_dot_product_attention(*arguments), expected)


def test_dropout_scales_the_kept_weights_and_differs_across_every_batch_axis(client):
    zeros = torch.zeros(2, 2, 2, 64, 1)
    weights = attnd.scaled_dot_product_attention(zeros, zeros, torch.eye(64), dropout_p=0.75)
    assert weights.unique().tolist() == [0, 4 / 64]
    assert weights.ne(0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert len(weights.flatten(0, 2).unique(dim=0)) == 8


@pytest.mark.parametrize(
    ("tensors", "options", "words"),
    [
        (inputs((2, 6), (2, 2)), {}, "enable_gqa|broadcast"),
        (inputs((2, 6), (2, 4)), {"enable_gqa": True}, "heads"),
        (inputs((2, 3), (4, 3)), {}, "broadcast"),
        (inputs((2, 3), (2, 3)), {"attn_mask": torch.ones(5, 8)}, "mask|bias"),
        (inputs((2, 3), (2, 3)), {"attn_mask": torch.ones(5, 9).long()}, "int64"),
        (inputs((2, 3), (2, 3)), {"dropout_p": 1.5}, "dropout_p is 1.5"),
        ([torch.ones(8)] * 3, {}, r"query has shape \[8\]"),
    ],
)
def test_what_pytorch_refuses_is_refused(client, tensors, options, words):
    with pytest.raises((RuntimeError, IndexError)):
        torch.nn.functional.scaled_dot_product_attention(*tensors, **options)
    with pytest.raises(attnd.InvalidArgument, match=words):
        attnd.scaled_dot_product_attention(*tensors, **options)


def test_a_head_size_of_zero(client):
    q, k, v = inputs((2, 3), (2, 3))
    assert_agrees(q[..., :0], k[..., :0], v, is_causal=True, scale=1.0)
    assert_agrees(q, k, v[..., :0])
    assert_agrees(q[0, ..., :0], k[0, ..., :0], v[0, ..., :0])


def jagged(values, offsets):
    return torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, 2)


def test_jagged_tensors_attend_within_each_sequence(client):
    q_offsets, k_offsets = torch.tensor([0, 3, 4, 9]), torch.tensor([0, 5, 7, 11])
    options = {"is_causal": True, "enable_gqa": True, "scale": 0.5}

    def nested(q, k, v):
        query = jagged(q, q_offsets)
        out = attnd.scaled_dot_product_attention(
            query, jagged(k, k_offsets), jagged(v, k_offsets), **options
        )
        return (out + query).transpose(1, 2).values()

    def one_by_one(q, k, v):
        parts = zip(q.split([3, 1, 5]), k.split([5, 2, 4]), v.split([5, 2, 4]), strict=True)
        attend = torch.nn.functional.scaled_dot_product_attention
        outs = [attend(*(x.transpose(0, 1) for x in part), **options) for part in parts]
        return torch.cat(outs, 1).transpose(0, 1) + q

    tensors = torch.randn(9, 4, 8), torch.randn(11, 2, 8), torch.randn(11, 2, 8)
    ours, expected = (results(f, tensors, torch.float32, {}) for f in (nested, one_by_one))
    torch.testing.assert_close(ours, expected)


def test_jagged_keys_and_values_must_have_the_same_offsets():
    x = torch.randn(8, 2, 4)
    q, same, other = (jagged(x, torch.tensor([0, end, 8])) for end in (3, 3, 5))
    assert attnd.scaled_dot_product_attention(q, q, same).shape == q.shape
    with pytest.raises(attnd.InvalidArgument, match="different offsets"):
        attnd.scaled_dot_product_attention(q, q, other)


def test_a_mask_from_inference_mode_serves_in_training():
    with torch.inference_mode():
        mask = torch.ones(5, 5, dtype=torch.bool).tril()
    assert_agrees(*torch.randn(3, 2, 4, 5, 8), attn_mask=mask)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda x: x.double(), "query has dtype torch.float64"),
        (lambda x: x.repeat(1, 1, 73), "head size is over 576"),
        (lambda x: x.to_sparse(), "query is sparse"),
        (lambda x: torch.nested.nested_tensor([x]), "jagged layout"),
        (lambda x: jagged(x, torch.tensor([0, 2])).transpose(1, 2), "ragged tokens"),
    ],
)
def test_what_only_pytorch_takes_is_refused_by_name(make, words):
    x = make(torch.ones(2, 3, 8))
    with pytest.raises(attnd.Unsupported, match=words):
        attnd.scaled_dot_product_attention(x, x, x)
