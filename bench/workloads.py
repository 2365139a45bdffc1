"""The benchmark's workloads: the same work for attnd, through its socket, and for PyTorch."""

import contextlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnd

DTYPE = torch.bfloat16
PEER_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

Run = Callable[[], Tensor]


@dataclass
class Workload:
    """Every run returns the same values in the same order. The peer has one for each dtype."""

    ours: Run
    peers: dict[torch.dtype, Run]
    target: float  # times the peer's speed
    flops: float = 0  # if it is bound by arithmetic
    bytes_read: float = 0  # or by memory


def _random(*shape: int) -> Tensor:
    return torch.randn(shape).to(DTYPE)


def _heads_first(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """[tokens, heads, dim] as PyTorch likes it best: a contiguous [1, heads, tokens, dim]."""
    return packed.transpose(0, 1)[None].to(dtype).contiguous()


@contextlib.contextmanager
def prefill(_client: attnd.Client) -> Iterator[Workload]:
    """causal, 4096 tokens, heads 8 over 2, size 128"""
    tokens, heads, kv_heads, dim = 4096, 8, 2, 128
    q, k, v = (_random(tokens, count, dim) for count in (heads, kv_heads, kv_heads))

    def peer(dtype: torch.dtype) -> Run:
        a, b, c = (_heads_first(x, dtype) for x in (q, k, v))
        return lambda: sdpa(a, b, c, is_causal=True, enable_gqa=True).transpose(1, 2)

    yield Workload(
        ours=lambda: attnd.flash_attn_func(q[None], k[None], v[None], causal=True),
        peers={dtype: peer(dtype) for dtype in PEER_DTYPES},
        target=1.2,
        flops=4 * tokens * (tokens + 1) / 2 * heads * dim,
    )


@contextlib.contextmanager
def decode(client: attnd.Client) -> Iterator[Workload]:
    """32 sequences of 512 + 96 i keys, heads 32 over 8, size 128, scattered 16-token pages"""
    heads, kv_heads, dim, page = 32, 8, 128, 16
    lengths = [512 + 96 * i for i in range(32)]
    keys = [_random(length, kv_heads, dim) for length in lengths]
    values = [_random(length, kv_heads, dim) for length in lengths]
    q = _random(len(lengths), heads, dim)

    # Pages are taken in a random order, so that no sequence's lie together. Each last token is
    # left for the timed step to append.
    cache = client.cache("bench", layers=1, kv_heads=kv_heads, head_dim=dim, dtype=DTYPE)
    sequences = [cache.sequence() for _ in lengths]
    turns = [i for i, length in enumerate(lengths) for _ in range(length // page)]
    random.Random(0).shuffle(turns)
    for i in turns:
        rows = slice(sequences[i].length, min(sequences[i].length + page, lengths[i] - 1))
        with cache.step([sequences[i]], [rows.stop - rows.start]) as step:
            step.append(0, keys[i][rows], values[i][rows])
    k, v = (torch.stack([x[-1] for x in tensors]) for tensors in (keys, values))

    def ours() -> Tensor:
        step = cache.step(sequences, [1] * len(sequences))
        out = step.attend(0, q, k, v)
        step.abort()
        return out

    def peer(dtype: torch.dtype) -> Run:
        # A group's query heads become query rows, so PyTorch too reads each key once.
        folded = q.to(dtype).view(len(lengths), 1, kv_heads, heads // kv_heads, dim)
        calls = [
            (rows, _heads_first(a, dtype), _heads_first(b, dtype))
            for rows, a, b in zip(folded, keys, values, strict=True)
        ]
        return lambda: torch.cat([sdpa(*call) for call in calls])

    yield Workload(
        ours=ours,
        peers={dtype: peer(dtype) for dtype in PEER_DTYPES},
        target=1.6,
        bytes_read=sum(x.nbytes for x in keys + values),
    )
    for sequence in sequences:
        sequence.close()
    cache.drop()


WORKLOADS = (prefill, decode)
