"""The shim's parts of flash-attn 2 and 3, against plain PyTorch in float64."""

import importlib
import inspect
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

import attnd.shim


def imported(name):
    @pytest.fixture
    def module():
        attnd.shim.install()
        return importlib.import_module(name)

    return module


fa2 = imported("flash_attn.flash_attn_interface")
fa3 = imported("flash_attn_interface")
padding = imported("flash_attn.bert_padding")
rotary = imported("flash_attn.layers.rotary")


def close(ours, expected):
    assert_close(ours, expected, atol=2e-5, rtol=2e-5, check_dtype=False)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def same_with_gradients(ours, expected, inputs):
    close(ours, expected)
    dout = torch.randn(ours.shape)
    close(*(torch.autograd.grad(out, inputs, dout.to(out)) for out in (ours, expected)))


def reference(q, k, v, scale=None, causal=False, qv=None):
    """out and lse for [..., tokens, heads, dim]."""
    k, v = (x.double().repeat_interleave(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q.double(), k)
    if qv is not None:
        scores = scores + torch.einsum("...qhd,...khd->...hqk", qv.double(), v)
    scores = scores * (scale or (q.shape[-1] + (0 if qv is None else qv.shape[-1])) ** -0.5)
    if causal:
        queries, keys = scores.shape[-2:]
        scores = scores + torch.full((queries, keys), -torch.inf).triu(keys - queries + 1)
    return torch.einsum("...hqk,...khd->...qhd", scores.softmax(-1), v), scores.logsumexp(-1)


# ---- bert_padding ----


def test_unpad_and_pad_are_inverses(padding):
    (x,) = leaves((3, 4, 2, 5))
    mask = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]])
    packed, indices, offsets, longest, used = padding.unpad_input(x, mask)
    assert_close((offsets, used), (ints(0, 2, 2, 5), ints(2, 0, 3)))
    assert (indices.tolist(), longest) == ([0, 1, 9, 10, 11], 3)
    same_with_gradients(padding.pad_input(packed, indices, 3, 4), x * mask[..., None, None], x)


def test_unused_tokens_are_kept_but_not_counted(padding):
    mask, unused = torch.tensor([[[1, 0, 0], [1, 1, 0]], [[0, 1, 0], [0, 0, 0]]]).bool()
    _, indices, offsets, _, used = padding.unpad_input(torch.randn(2, 3, 1), mask, unused)
    assert [x.tolist() for x in (indices, offsets, used)] == [[0, 1, 3, 4], [0, 2, 4], [1, 2]]


def test_concatenated_sequences(padding):
    x, lengths = torch.arange(8).view(2, 4, 1), torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    packed, indices, offsets, longest = padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert packed.flatten().tolist() == indices.tolist() == [0, 1, 2, 4, 5, 6, 7]
    assert (offsets.tolist(), longest) == ([0, 1, 3, 7], 4)


def test_a_mask_of_another_shape_is_refused(padding):
    with pytest.raises(attnd.InvalidArgument, match=r"mask has shape \[2, 3\]"):
        padding.unpad_input(torch.randn(2, 4, 1), torch.ones(2, 3))


def test_the_residual_adds_to_the_gradient(padding):
    (x,) = leaves((3, 1))
    picked, residual = padding.index_first_axis_residual(x, torch.tensor([2]))
    (picked.sum() + residual.sum()).backward()
    assert x.grad.flatten().tolist() == [1, 1, 2]


# ---- Rotary ----

ANGLES = torch.arange(12.0)[:, None] * 100 ** -(torch.arange(3) / 3)
COS, SIN = ANGLES.cos(), ANGLES.sin()


def turned(x, positions, interleaved=False, size=1.0):
    """The first 6 dims as complex numbers, multiplied by e^(i angle)."""
    order = torch.arange(6) if interleaved else torch.arange(6).view(2, 3).T.flatten()
    pairs = torch.view_as_complex(x.double()[..., order].unflatten(-1, (3, 2)).contiguous())
    pairs = pairs * (size * torch.exp(1j * ANGLES[positions].double()))[..., None, :]
    return torch.cat([torch.view_as_real(pairs).flatten(-2)[..., order.argsort()], x[..., 6:]], -1)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("start", [0, 3, ints(7, 2)])
def test_apply_rotary_emb(rotary, interleaved, inplace, start):
    (x,) = leaves((2, 5, 3, 8))
    before = x.detach().clone()
    expected = turned(x.clone(), torch.as_tensor(start)[..., None] + torch.arange(5), interleaved)
    out = rotary.apply_rotary_emb(x, COS, SIN, interleaved, inplace, start)
    close(x, expected if inplace else before)
    same_with_gradients(out, expected, x)


@pytest.mark.parametrize(
    ("start", "positions"), [(1, [1, 2, 1, 2, 3, 0]), (ints(4, 9, 0), [4, 5, 0, 1, 2, 0])]
)
def test_packed_sequences_each_start_anew(rotary, start, positions):
    (x,) = leaves((6, 3, 8))
    out = rotary.apply_rotary_emb(x, COS, SIN, False, False, start, ints(0, 2, 2, 5), 3)
    same_with_gradients(out, turned(x, positions), x)


@pytest.mark.parametrize("start", [8, -1, ints(0, 8), ints(-1, 0)])
def test_a_position_outside_the_tables_is_refused(rotary, start):
    with pytest.raises(attnd.InvalidArgument, match="cos has 12 positions"):
        rotary.apply_rotary_emb(torch.randn(2, 5, 3, 8), COS, SIN, seqlen_offsets=start)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_plain_forms(rotary, interleaved):
    x = torch.randn(2, 12, 3, 6)
    close(rotary.apply_rotary_emb_torch(x, COS, SIN, interleaved), turned(x, ..., interleaved))
    quarter_turn = rotary.apply_rotary_emb_torch(x, COS * 0, SIN * 0 + 1, interleaved)
    close(rotary.rotate_half(x, interleaved), quarter_turn)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("scale_base", [None, 4])
@pytest.mark.parametrize("form", ["qkv", "grouped", "q and kv"])
def test_the_module(rotary, form, scale_base, training):
    (x,) = leaves((2, 5, 3, 2, 8))
    module = rotary.RotaryEmbedding(6, 100, scale_base=scale_base).half()
    positions, size = torch.arange(2, 7), 1.0
    if scale_base:
        size = ((torch.arange(3) / 3 + 0.4) / 1.4).half() ** ((positions[:, None] - 3) / scale_base)
    q, k, v = x.unbind(2)
    q, k = turned(q, positions, size=size), turned(k, positions, size=1 / size)
    expected = torch.stack([q, k, v], 2)
    with torch.set_grad_enabled(training):
        out = given = x.clone()
        if form == "qkv":
            out = module(given, seqlen_offset=2)
        elif form == "grouped":
            out = module(given.flatten(2, 3), seqlen_offset=2, num_heads_q=2).view(x.shape)
        else:
            q, kv = module(given[:, :, 0], given[:, :, 1:], ints(2, 2), max_seqlen=7)
            out = torch.cat([q[:, :, None], kv], 2)
    close((given, out), (expected, expected))
    if training:
        same_with_gradients(out, expected, x)


def test_a_block_compiles_whole(rotary, fa2):
    module, (x,) = rotary.RotaryEmbedding(6), leaves((2, 5, 3, 2, 8))

    def block(x):
        return fa2.flash_attn_qkvpacked_func(module(x * 2), causal=True)

    same_with_gradients(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x), x)


# ---- The private functions ----


def test_ring_attention(fa2):
    """Each block's backward gets the output and the LSE over all the keys."""
    inputs = q, k, v = leaves((2, 4, 4, 8), (2, 8, 2, 8), (2, 8, 2, 8))
    blocks = [(slice(0, 4), False), (slice(4, 8), True)]
    rest, dout = (-1, -1, 0.0, None, False), torch.randn(q.shape)
    dq, dk, dv = torch.empty(2, *q.shape), torch.empty(k.shape), torch.empty(v.shape)
    with torch.no_grad():
        a, b = (fa2._flash_attn_forward(q, k[:, s], v[:, s], 0.0, 0.3, c, *rest) for s, c in blocks)
        out, lse = attnd.merge_states(*a[:2], *b[:2])
        for part, (s, causal) in zip(dq, blocks, strict=True):
            buffers = part, dk[:, s], dv[:, s]
            fa2._flash_attn_backward(
                dout, q, k[:, s], v[:, s], out, lse, *buffers, 0.0, 0.3, causal, *rest
            )
    expected, _ = reference(q, k, v, 0.3, True)
    close(
        (out, dq.sum(0), dk, dv), (expected, *torch.autograd.grad(expected, inputs, dout.double()))
    )


def test_the_packed_pair_repeats_the_dropout_and_passes_rows_without_keys(fa2):
    inputs = leaves((9, 2, 8), (6, 2, 8), (6, 2, 8))
    lengths, slopes = (ints(0, 5, 9), ints(0, 2, 6), 5, 4), torch.rand(2)
    options, dout = (0.3, 0.4, True, 2, -1, 5.0, slopes), torch.randn(9, 2, 8)
    torch.manual_seed(1)
    expected = fa2.flash_attn_varlen_func(*inputs, *lengths, 0.3, 0.4, True, (2, -1), 5.0, slopes)
    torch.manual_seed(1)
    out, lse, _, state = fa2._flash_attn_varlen_forward(*inputs, *lengths, *options)
    gradients = [torch.empty(x.shape) for x in inputs]
    arguments = dout, *inputs, out, lse, *gradients, *lengths, *options, False
    close(fa2._flash_attn_varlen_backward(*arguments, state), (out * dout).sum(-1).T)
    close((out, *gradients), (expected, *torch.autograd.grad(expected, inputs, dout)))
    with pytest.raises(attnd.InvalidArgument, match="rng_state"):
        fa2._flash_attn_varlen_backward(*arguments)


@pytest.mark.parametrize("paged", [False, True])
def test_seqused_k_in_flash_attn_2(fa2, paged):
    q, (k, v), slopes = torch.randn(2, 2, 8), torch.randn(2, 2, 4, 2, 8), torch.rand(2, 2)
    out, *_ = fa2._flash_attn_varlen_forward(
        *(q, *(x if paged else x.flatten(0, 1) for x in (k, v)), ints(0, 1, 2), ints(0, 4, 8)),
        *(1, 4, 0.0, None, True),
        alibi_slopes=slopes,
        block_table=ints([0], [1]) if paged else None,
        seqused_k=ints(3, 2),
    )
    expected = fa2.flash_attn_with_kvcache(
        q[:, None], k, v, cache_seqlens=ints(3, 2), alibi_slopes=slopes
    )
    close(out, expected[:, 0])


def test_flash_attention_3s_private_pair(fa3):
    inputs, dout = leaves(*[(2, 5, 2, 8)] * 3), torch.randn(2, 5, 2, 8)
    out, lse, _, _ = fa3._flash_attn_forward(*inputs, causal=True)
    dq, dk, dv = torch.empty(3, *dout.shape)
    fa3._flash_attn_backward(dout, *inputs, out, lse, dq=dq, dk=dk, dv=dv, is_causal=True)
    expected, _ = reference(*inputs, causal=True)
    close((out, dq, dk, dv), (expected, *torch.autograd.grad(expected, inputs, dout.double())))


# ---- FlashAttention-3 ----


def test_the_scale_comes_fourth_and_the_lse_second(fa3):
    inputs = leaves((2, 3, 4, 8), (2, 6, 2, 8), (2, 6, 2, 5))
    close(
        fa3.flash_attn_func(*inputs, 0.2, True, return_attn_probs=True),
        reference(*inputs, 0.2, True),
    )
    same_with_gradients(fa3.flash_attn_func(*inputs), reference(*inputs)[0], inputs)


def test_flash_attention_3s_output_is_contiguous(fa3):
    x = torch.randn(2, 4, 5, 8).transpose(1, 2)
    for out in (fa3.flash_attn_func(x, x, x), fa3.flash_attn_with_kvcache(x, x, x)):
        close(out.view(2, 5, 32), attnd.attention(x, x, x).flatten(2))


def test_qv(fa3):
    *inputs, qv = leaves((2, 3, 4, 8), (2, 6, 1, 8), (2, 6, 1, 16), (2, 3, 4, 16))
    out = fa3.flash_attn_func(*inputs, qv=qv)
    same_with_gradients(out, reference(*inputs, qv=qv)[0], [*inputs, qv])


def test_qkv_with_grouped_heads(fa3):
    (qkv,) = leaves((2, 5, 8, 8))
    out = fa3.flash_attn_qkvpacked_func(qkv, 0.2, True, num_heads_q=4)
    same_with_gradients(out, reference(*qkv.split([4, 2, 2], 2), 0.2, True)[0], qkv)
    with pytest.raises(attnd.InvalidArgument, match="num_heads_q is 5"):
        fa3.flash_attn_qkvpacked_func(qkv, num_heads_q=5)


def test_only_used_rows_take_part(fa3):
    inputs = q, k, v = leaves((7, 2, 8), (10, 2, 8), (10, 2, 8))
    k.data[4:6] = q.data[2] = torch.nan
    lengths = ints(0, 3, 7), ints(0, 6, 10), 4, 6
    out = fa3.flash_attn_varlen_func(*inputs, *lengths, ints(2, 3), ints(4, 3), None, True)
    expected = torch.zeros(out.shape, dtype=torch.float64)
    for rows, keys in ((slice(0, 2), slice(0, 4)), (slice(3, 6), slice(6, 9))):
        expected[rows] = reference(q[rows], k[keys], v[keys], causal=True)[0]
    same_with_gradients(out, expected, inputs)
    with pytest.raises(attnd.InvalidArgument, match="seqused_k is 5 for sequence 1, which has 4"):
        fa3.flash_attn_varlen_func(*inputs, *lengths, seqused_k=ints(4, 5))


def test_a_paged_cache_is_appended_to(fa3):
    (q, k, v), caches = torch.randn(3, 1, 2, 2, 8), torch.randn(2, 3, 4, 2, 8)
    old = caches[:, 2, :3].clone()
    plan = fa3.get_scheduler_metadata(1, 2, 8, 2, 2, 8, ints(3), causal=True)
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        *(q, *caches, k, v),
        cache_seqlens=3,
        page_table=ints([2, 0]),
        causal=True,
        scheduler_metadata=plan,
        return_softmax_lse=True,
    )
    close((out, lse), reference(q, *torch.cat([old[:, None], torch.stack([k, v])], 2), causal=True))


@pytest.mark.parametrize("where", [{"cache_batch_idx": ints(2, 0)}, {"page_table": ints([2], [0])}])
def test_a_packed_q_on_a_cache(fa3, where):
    q, caches, offsets = torch.randn(4, 2, 8), torch.randn(2, 3, 6, 2, 8), ints(0, 1, 4)
    out = fa3.flash_attn_with_kvcache(
        q, *caches, cache_seqlens=ints(5, 4), cu_seqlens_q=offsets, causal=True, **where
    )
    for (a, b), keys in zip(pairwise(offsets), [caches[:, 2, :5], caches[:, 0, :4]], strict=True):
        close(out[a:b], reference(q[a:b], *keys, causal=True)[0])


def test_combine(fa3):
    q, k, v = torch.randn(3, 2, 6, 2, 8)
    parts = [
        fa3.flash_attn_func(q, k[:, a:b], v[:, a:b], return_attn_probs=True)
        for a, b in pairwise([0, 2, 2, 6])
    ]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    out, lse = fa3.flash_attn_combine(outs, lses.mT)
    close((out, lse.mT), reference(q, k, v))


UNSUPPORTED = ["q_descale", "k_descale", "v_descale", "attention_chunk"]


@pytest.mark.parametrize(
    ("function", "others"),
    [
        ("flash_attn_func", []),
        ("flash_attn_qkvpacked_func", []),
        ("flash_attn_varlen_func", []),
        ("flash_attn_with_kvcache", ["qv", "cu_seqlens_k_new", "rotary_seqlens"]),
        ("_flash_attn_forward", ["k_new", "page_table", "leftpad_k", "rotary_cos", "seqused_k"]),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fa3, function, others):
    function = getattr(fa3, function)
    required = sum(p.default is p.empty for p in inspect.signature(function).parameters.values())
    for name in UNSUPPORTED + others:
        with pytest.raises(attnd.Unsupported, match=name):
            function(*torch.randn(required, 1, 4, 2, 8), **{name: torch.ones(1)})
