"""Outputs have PyTorch's strides, and are ordinary tensors."""

import io
import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.functional import scaled_dot_product_attention as theirs

import attnd
from attnd import scaled_dot_product_attention as ours


def layouts(*shape):
    """Every order of the axes, also with gaps between the rows and with one axis broadcast."""
    axes = tuple(range(len(shape)))
    for order in itertools.permutations(axes):
        sizes = [shape[axis] for axis in order]
        yield torch.randn(sizes).movedim(axes, order)
        yield torch.randn(*sizes[:-1], 3, sizes[-1])[..., 1, :].movedim(axes, order)
        for axis in axes[:-1]:
            yield torch.randn(sizes).movedim(axes, order).narrow(axis, 0, 1).expand(shape)


def strides(x):
    """Those of an axis of size 1 mean nothing."""
    return [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1]


CALLS = {
    "plain": lambda f, q: f(q, q, q),
    "grouped": lambda f, q: f(q, q[:, :2], q[:, :2], enable_gqa=True, is_causal=True),
    "one KV head": lambda f, q: f(q, q[:, :1], q[:, :1]),
    "one query": lambda f, q: f(q[:, :, :1], q, q),
    "a mask": lambda f, q: f(q, q, q, torch.ones(5, 5, dtype=torch.bool)),
    "a mask for each head": lambda f, q: f(q, q, q, torch.ones(4, 5, 5)),
    "a learned bias": lambda f, q: f(q, q, q, torch.ones(5, 5, requires_grad=True)),
    "dropout": lambda f, q: f(q, q, q, dropout_p=0.5),
    "narrow values": lambda f, q: f(q, q, q[..., :4]),
    "shared keys": lambda f, q: f(q, q[:1], q[:1]),
    "no keys": lambda f, q: f(q, q[:, :, :0], q[:, :, :0]),
    "transposed keys": lambda f, q: f(q, q.mT.contiguous().mT, q),
    "two axes": lambda f, q: f(*[q[0, 0]] * 3),
    "three axes": lambda f, q: f(*[q[0]] * 3),
    "five axes": lambda f, q: f(*[q.unflatten(1, (2, 2))] * 3),
}


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older releases fuse fewer of these calls")
@pytest.mark.parametrize("name", CALLS)
def test_the_output_has_pytorchs_strides(client, name):
    for q in layouts(2, 4, 5, 8):
        assert strides(CALLS[name](ours, q)) == strides(CALLS[name](theirs, q)), q.stride()


@pytest.mark.parametrize("shape", [(2, 5, 3, 8), (5, 3, 8)], ids=["dense", "packed"])
def test_every_route_and_the_fake_kernels_give_the_inputs_order_of_axes(client, shape):
    def results(x):
        offsets = torch.tensor([0, 5]) if x.dim() == 3 else None
        out = attnd.attention(x, x.detach(), x.detach(), cu_seqlens_q=offsets, cu_seqlens_k=offsets)
        return [strides(each) for each in (out, *torch.autograd.grad(out, x, out))]

    for x in layouts(*shape):
        if x.stride(-1) == 1:
            assert results(x.requires_grad_()) == [strides(torch.empty_like(x))] * 2, x.stride()
            with FakeTensorMode() as mode:
                fake = results(mode.from_tensor(x).detach().requires_grad_())
            assert fake == results(x)


@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (2, 1, 3)], ids=str)
def test_outputs_and_gradients_own_an_ordinary_storage(any_client, batch):
    x = torch.randn(*batch, 5, 8, requires_grad=True)
    out = ours(x, x.detach(), x.detach())
    assert not out._is_view()
    out.mul_(2).sum().backward()
    for result in (out.detach_(), x.grad):
        values, storage = result.clone(), result.untyped_storage()
        assert (storage.nbytes(), result.storage_offset()) == (result.nbytes, 0)
        torch.save(result, file := io.BytesIO())
        assert torch.equal(torch.load(io.BytesIO(file.getvalue())), values)
        assert torch.equal(result.resize_(2, *result.shape)[0], values)
        assert torch.equal(result.share_memory_()[0], values)


def test_an_output_in_any_order_of_axes_has_the_same_values(any_client):
    offsets, table = torch.tensor([0, 2, 5]), torch.tensor([[1], [0]])
    k = torch.randn(2, 5, 3, 8)
    calls = (
        lambda q: attnd.attention(q, k, k),
        lambda q: attnd.flash_attn_with_kvcache(q, k, k),
        lambda q: attnd.flash_attn_varlen_func(q[0], k[0], k[0], offsets, offsets, 3, 3),
        lambda q: attnd.flash_attn_varlen_func(
            q[0], k, k, offsets, offsets, 3, 3, block_table=table
        ),
    )
    for order, call in itertools.product(itertools.permutations(range(3)), calls):
        q = k.permute(*order, 3).contiguous().movedim((0, 1, 2), order)
        torch.testing.assert_close(call(q), call(k))
