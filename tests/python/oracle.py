"""Attention in plain torch, and how far attnd may be from its fp64 result."""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass
class Problem:
    """One sequence. The options are named as in attnd's calls."""

    q: Tensor  # [queries, heads, dim]
    k: Tensor  # [keys, kv_heads, dim]
    v: Tensor  # [keys, kv_heads, v_dim]
    softmax_scale: float | None = None
    causal: bool = False
    window_size: tuple[int, int] = (-1, -1)

    def hidden(self):  # [queries, keys]
        positions = torch.arange(len(self.q)) + len(self.k) - len(self.q)
        ahead = torch.arange(len(self.k)) - positions[:, None]
        left, right = (math.inf if side == -1 else side for side in self.window_size)
        return (ahead < -left) | (ahead > (0 if self.causal else right))

    def solve(self, dtype):
        """Matmul, softmax, matmul, each rounded to `dtype`."""
        q, k, v = (x.detach().to(dtype).transpose(0, 1) for x in (self.q, self.k, self.v))
        k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
        scale = q.shape[-1] ** -0.5 if self.softmax_scale is None else self.softmax_scale
        hidden = self.hidden()
        scores = (scale * q @ k.mT).masked_fill(hidden, -math.inf)
        weights = scores.softmax(-1).masked_fill(hidden, 0)
        return Solution(
            out=(weights @ v).transpose(0, 1),
            lse=scores.logsumexp(-1).T,
            score_bound=largest(abs(scale) * q.abs() @ k.abs().mT),
            out_bound=largest(weights @ v.abs()),
        )


@dataclass
class Solution:
    out: Tensor  # [queries, heads, v_dim]
    lse: Tensor  # [queries, heads]
    # The largest score and output, had no terms cancelled.
    score_bound: float
    out_bound: float


def largest(x):
    """NaN if any element is, which fails every `<=`."""
    return x.abs().max().item() if x.numel() else 0.0


def check(problems, out, lse=None, *, near_one=True):
    """Asserts that the packed `out` and `lse` answer `problems` within attnd's error bounds."""
    exact = [problem.solve(torch.float64) for problem in problems]
    expected = torch.cat([solution.out for solution in exact])
    assert (out.shape, out.dtype) == (expected.shape, problems[0].q.dtype)
    error = largest(out.double() - expected)
    limits = torch.finfo(out.dtype)

    score_error = 2**-21 * (1 + max(solution.score_bound for solution in exact))
    out_bound = max(solution.out_bound for solution in exact)
    assert error <= (2 * limits.eps + score_error) * out_bound + limits.smallest_normal
    if near_one:
        plain = torch.cat([problem.solve(out.dtype).out for problem in problems])
        assert error <= 2 * largest(plain - expected) + (limits.eps + 1e-5) * largest(expected)

    expected_lse = torch.cat([solution.lse for solution in exact])
    assert not out[expected_lse.isneginf()].any(), "a row that sees no key must be exactly 0"
    if lse is not None:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.double(), expected_lse, atol=score_error, rtol=2**-22)


def check_dense(q, k, v, out, lse=None, *, near_one=True, **options):
    """For the arguments and results of flash_attn_func."""
    problems = [Problem(*tensors, **options) for tensors in zip(q, k, v, strict=True)]
    check(
        problems,
        out.flatten(0, 1),
        None if lse is None else lse.mT.flatten(0, 1),
        near_one=near_one,
    )


def check_packed(q, k, v, cu_q, cu_k, out, lse=None, *, near_one=True, **options):
    """For those of flash_attn_varlen_func. Rows outside the offsets see no key."""
    rows = pairwise([0, *cu_q, len(q)])
    keys = [(0, 0), *pairwise(cu_k), (0, 0)]
    problems = [
        Problem(q[slice(*i)], k[slice(*j)], v[slice(*j)], **options)
        for i, j in zip(rows, keys, strict=True)
    ]
    check(problems, out, None if lse is None else lse.T, near_one=near_one)
