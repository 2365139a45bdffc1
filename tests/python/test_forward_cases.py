"""Inputs that other attention libraries have been reported to get wrong."""

import math
from itertools import accumulate

import pytest
import torch

import attnd
import oracle
from workloads import counting, varlen

BF16, FP16 = torch.bfloat16, torch.float16


def attend(q, k, v, **options):
    return attnd.flash_attn_func(q[None], k[None], v[None], **options)[0]


def test_rows_past_the_last_offset_are_zero(every_path):
    q, k, v = torch.randn(3, 10, 1, 64)
    attend(q, k, v).fill_(math.nan)  # the next output is born in the same memory
    out, lse, _ = varlen(q, k, v, [0, 5, 8], [0, 5, 8], return_attn_probs=True)
    assert out[8:].eq(0).all()
    assert lse[:, 8:].isneginf().all()
    oracle.check_packed(q, k, v, [0, 5, 8], [0, 5, 8], out, lse)


def test_huge_equal_scores_give_uniform_weights(every_path):
    q, k = (1e4 + 100 * torch.randn(2, 1, 8, 32)).to(BF16).repeat(1, 512, 1, 1)
    v = (1e4 + 1e3 * torch.randn(512, 8, 32)).to(BF16)
    mean = v.double().mean(0).expand_as(v)
    torch.testing.assert_close(attend(q, k, v).double(), mean, atol=0, rtol=2**-7)


def test_one_huge_token_gives_its_value(every_path):
    x = torch.full((1, 1, 64), 133120, dtype=BF16)
    assert attend(x, x, x).eq(133120).all()


def test_scores_far_below_zero_still_have_weight(every_path):
    q = torch.full((4, 1, 64), 64, dtype=BF16)
    assert attend(q, -q, counting(4, dtype=BF16)).eq(1.5).all()


def test_sums_do_not_overflow_fp16(every_path):
    q, v = torch.zeros(1, 1, 64, dtype=FP16), torch.full((4096, 1, 64), 100, dtype=FP16)
    assert attend(q, v, v).eq(100).all()


def test_many_more_queries_than_keys(every_path):
    q, k, v = ((3 * torch.randn(rows, 1, 32)).to(FP16) for rows in (256, 3, 3))
    offsets = [0, 76, 110, 256], [0, 1, 2, 3]
    out = varlen(q, k, v, *offsets, causal=True)
    assert torch.equal(out[[75, 109, 255]], v)
    oracle.check_packed(q, k, v, *offsets, out, causal=True)


def test_sequences_with_keys_but_no_queries(every_path):
    q, (k, v) = torch.randn(3, 4, 256).to(BF16), torch.randn(2, 12, 1, 256).to(BF16)
    offsets = [0, 0, 3, 3], [0, 4, 9, 12]
    oracle.check_packed(q, k, v, *offsets, varlen(q, k, v, *offsets))


def test_a_key_that_no_query_sees_may_be_nan(every_path):
    q, k, v = torch.randn(3, 40, 2, 24)
    arguments = (q[:3], k, v, [0, 3], [5, 35])
    clean = varlen(*arguments, window_size=(4, 0))
    for x in (k, v):
        x[:28] = x[35:] = math.nan
    assert torch.equal(varlen(*arguments, window_size=(4, 0)), clean)


def test_a_nan_spoils_only_its_own_sequence(every_path):
    q, k, v = torch.randn(3, 9, 1, 64)
    offsets = [0, 3, 6, 9]
    clean = varlen(q, k, v, offsets, offsets)
    k[4] = v[4] = math.nan
    out = varlen(q, k, v, offsets, offsets)
    assert out[3:6].isnan().all()
    assert torch.equal(out[:3], clean[:3])
    assert torch.equal(out[6:], clean[6:])


def test_more_than_65536_sequences_or_heads(any_client):
    q, k, v = torch.randn(3, 65537, 1, 8)
    offsets = list(range(65538))
    assert torch.equal(varlen(q, k, v, offsets, offsets), v)
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    assert torch.equal(attend(q, k, v), v)


def test_thousands_of_short_sequences_beside_a_long_one(client):
    offsets = list(accumulate([*torch.randint(1, 16, (12288,)).tolist(), 4096], initial=0))
    q, k, v = torch.randn(3, offsets[-1], 1, 16).to(FP16)
    out = varlen(q, k, v, offsets, offsets)
    rows = [slice(*offsets[i : i + 2]) for i in range(0, 12288, 97)]
    problems = [oracle.Problem(q[i], k[i], v[i]) for i in rows]
    problems.append(oracle.Problem(q[-9:], k[-4096:], v[-4096:]))
    oracle.check(problems, torch.cat([*(out[i] for i in rows), out[-9:]]))


def test_a_dense_batch_of_many_tiny_sequences(client):
    q, k, v = torch.randn(3, 28800, 15, 1, 6).to(BF16)
    out = attnd.flash_attn_func(q, k, v)
    oracle.check_dense(*(x[::929] for x in (q, k, v, out)))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "v_dim"),
    [
        (1, 1, 128, 96),
        (1, 1, 1, 1),
        (1, 1, 6, 6),
        (1, 1, 72, 72),
        (14, 2, 64, 64),
        (2, 1, 576, 512),
    ],
)
def test_unusual_head_shapes(every_path, heads, kv_heads, dim, v_dim):
    q = torch.randn(1, 37, heads, dim)
    k, v = torch.randn(1, 37, kv_heads, dim), torch.randn(1, 37, kv_heads, v_dim)
    oracle.check_dense(q, k, v, attnd.flash_attn_func(q, k, v))


def test_a_head_stride_of_zero_is_as_the_contiguous_copy(every_path):
    q, (k, v) = torch.randn(33, 4, 64), torch.randn(2, 33, 1, 64).expand(2, 33, 4, 64)
    copied = attend(q, k.contiguous(), v.contiguous(), causal=True)
    assert torch.equal(attend(q, k, v, causal=True), copied)


def test_offsets_may_be_int32_or_strided_and_max_seqlen_is_not_trusted(client):
    q, k, v = torch.randn(3, 50, 1, 64)
    expected = varlen(q, k, v, [0, 7, 50], [0, 7, 50])
    narrow = torch.tensor([0, 7, 50], dtype=torch.int32)
    strided = torch.tensor([0, -1, 7, -1, 50])[::2]
    assert torch.equal(attnd.flash_attn_varlen_func(q, k, v, narrow, strided, 1, 0), expected)


def test_a_window_of_four_tokens(every_path):
    zeros = torch.zeros(8, 1, 64)
    assert attend(zeros, zeros, counting(8), causal=True, window_size=(3, 0))[-1].eq(5.5).all()


def test_the_widest_window_is_no_window(client):
    q, k, v = torch.randn(3, 9, 1, 8)
    assert torch.equal(attend(q, k, v, window_size=(2**63 - 1, 2**63 - 1)), attend(q, k, v))


def test_an_empty_batch(any_client):
    x = torch.empty(0, 5, 2, 8)
    assert attnd.flash_attn_func(x, x, x).shape == x.shape


def test_a_request_of_128_mib(any_client):
    x = torch.arange(1 << 17, dtype=torch.float32)[:, None, None, None].repeat(1, 1, 1, 256)
    zeros = torch.zeros(1).expand(1 << 17, 1, 1, 8)
    assert torch.equal(attnd.flash_attn_func(zeros, zeros, x), x)
