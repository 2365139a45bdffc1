"""Inputs and small pieces of work that many tests need."""

import math

import pytest
import torch

import attnd
import oracle

HEAD_DIMS = (1, 3, 6, 16, 17, 32, 50, 64, 72, 96, 128, 257, 576)


def scattered(rng, shape, dtype):
    """Normal values in a random layout: axes in any order, at any offset, with NaN in the gaps."""
    if rng.random() < 0.4:
        return torch.randn(shape).to(dtype)
    strides, extent = [0] * len(shape), rng.choice((1, 1, 2))
    for axis in rng.sample(range(len(shape)), len(shape)):
        strides[axis] = extent
        extent = extent * max(shape[axis], 1) + rng.randrange(3)
    storage = torch.full((extent + 7,), math.nan, dtype=dtype)
    return storage.as_strided(shape, strides, rng.randrange(8)).copy_(torch.randn(shape))


def counting(keys, dim=64, dtype=torch.float32):
    """[keys, 1, dim], with j throughout row j."""
    return torch.arange(keys, dtype=dtype)[:, None, None].repeat(1, 1, dim)


def varlen(q, k, v, cu_q, cu_k, **options):
    return attnd.flash_attn_varlen_func(
        q, k, v, torch.tensor(cu_q), torch.tensor(cu_k), len(q), len(k), **options
    )


def attend_and_check():
    """One small call on the default client. Returns its output."""
    q, k, v = torch.randn(3, 2, 9, 2, 16)
    out = attnd.flash_attn_func(q, k, v, causal=True)
    oracle.check_dense(q, k, v, out, causal=True)
    return out


def filled(value, size=1 << 20):
    """An output of `size` bytes, of a call that leaves it in shared memory."""
    v = torch.full((1, 1, 1, 256), float(value))
    q = torch.zeros(1).expand(1, size // 1024, 1, 1)
    return attnd.flash_attn_with_kvcache(q, v[..., :1], v)


def attend_forever():
    """Hours of work in a few kilobytes: 2^38 keys, all in one place."""
    keys = torch.ones(64).expand(1, 1 << 38, 1, 64)
    attnd.flash_attn_func(torch.ones(1, 64, 1, 64), keys, keys)


def small_cache(client, name=None, **changes):
    """One fp32 head of 8, in pages of 4 tokens."""
    if name is None:  # a daemon may outlive a test, and one name is one configuration
        name = " ".join(["small", *(f"{key}={value}" for key, value in changes.items())])
    shape = {"layers": 1, "kv_heads": 1, "head_dim": 8, "dtype": torch.float32, "page_size": 4}
    return client.cache(name, **shape | changes)


def grow(cache, sequence, count):
    """Adds tokens to a sequence of a `small_cache`, and checks that it has kept all earlier ones.

    The keys are alike and value j is j, so token j's output is the mean of 0 to j.
    """
    values = counting(sequence.length + count, 8)[sequence.length :]
    zeros = torch.zeros_like(values)
    with cache.step([sequence], [count]) as step:
        torch.testing.assert_close(step.attend(0, zeros, zeros, values), values / 2)


def refusal(request, *arguments):
    """(needed, free, retryable) of the OutOfPages that the request must raise."""
    with pytest.raises(attnd.OutOfPages) as caught:
        request(*arguments)
    error = caught.value
    assert f"{error.needed} more page" in str(error)
    return error.needed, error.free, error.retryable
