"""Forward calls on a caller's fp8 pages, made as the vLLM back end makes them."""

import math
from itertools import accumulate, permutations

import torch

import oracle
from attnd._default import default_transport
from attnd.vllm._attention import Batch, Layer, store_on_cpu
from decoder import as_stored

FP8, NAN_BYTE = torch.float8_e4m3fn, 0x7F
SCALES = 0.013, 0.3  # the first saturates a few keys


class Fp8Call:
    """Causal attention of `queries[i]` new tokens to `keys[i]` keys. Unused slots hold NaN."""

    def __init__(self, queries, keys, dtype, dim=32, page_size=16, window=None, order=(0, 1, 2, 3)):
        self.cu_q, self.cu_k = (torch.tensor([*accumulate(x, initial=0)]) for x in (queries, keys))
        self.page_size, self.window, self.order, self.scales = page_size, window, order, SCALES
        self.q = torch.randn(sum(queries), 4, dim).to(dtype)
        self.k, self.v = (2 * torch.randn(2, sum(keys), 2, dim)).to(dtype)
        self.table = torch.randperm(len(keys) * math.ceil(max(keys) / page_size)).view(
            len(keys), -1
        )

    @staticmethod
    def draw(rng, dtype):
        keys = rng.choices([1, 15, 48, 150], k=rng.randint(1, 3))
        queries = [min(count, rng.choice([1, 1, 3, 20])) for count in keys]
        order = rng.choice([(*each, 3) for each in permutations(range(3))] + [(0, 1, 3, 2)])
        sizes = rng.choice([16, 32, 32, 40, 80]), rng.choice([5, 16, 16, 32])
        return Fp8Call(queries, keys, dtype, *sizes, rng.choice([None, None, 20]), order)

    def cache(self, new=torch.empty):
        """[pages, kv_heads, page_size, 2 x dim], whose axes lie in memory in `order`."""
        size = self.page_size
        shape = self.table.numel(), self.k.shape[1], size, 2 * self.k.shape[2]
        cache = torch.full(shape, NAN_BYTE, dtype=torch.uint8)
        slots = (self.table[:, :, None] * size + torch.arange(size)).flatten(1)
        used = slots[torch.arange(slots.shape[1]) < self.cu_k.diff()[:, None]]
        store_on_cpu(cache, self.k, self.v, used, self.scales)
        memory = new([shape[axis] for axis in self.order], dtype=torch.uint8)
        memory.copy_(cache.permute(self.order))
        return memory.permute([self.order.index(axis) for axis in range(4)])

    def prepare(self, cache):
        """A function that makes the call on the cache's device."""
        q = self.q.to(cache.device)
        numbers = (x.int().to(q.device) for x in (self.cu_q, self.cu_k.diff(), self.table))
        batch = Batch(*numbers, self.table.shape[1], causal=True)
        layer, out = Layer(q.shape[2] ** -0.5, self.window), torch.full_like(q, math.nan)
        layer.scales = self.scales
        transport = default_transport(q.get_device())
        return lambda: layer.attend(transport, q, cache, batch, out) or out

    def attend(self, new=torch.empty):
        return self.prepare(self.cache(new))().cpu()

    def check(self, out):
        """The contract's bound, against fp64 on the values as they are stored."""
        k, v = map(as_stored, (self.k, self.v), (FP8, FP8), self.scales)
        window = (self.window or 0) - 1, -1
        problem = oracle.Problem(self.q, k, v, self.cu_q, self.cu_k, None, True, window)
        oracle.check_results(problem, {"out": out}, near_one=False)

    def attend_in_a_cache(self, client, name):
        """The same step on the daemon's own fp8 pages."""
        shape = {"layers": 1, "kv_heads": 2, "head_dim": self.q.shape[2], "dtype": self.q.dtype}
        scales = dict(zip(("k_scale", "v_scale"), self.scales, strict=True))
        cache = client.cache(name, **shape | scales, kv_dtype=FP8)
        queries, keys = self.cu_q.diff(), self.cu_k.diff()
        is_old = torch.arange(len(self.k)) < (self.cu_k[1:] - queries).repeat_interleave(keys)
        sequences = [cache.sequence() for _ in keys]
        with cache.step(sequences, (keys - queries).tolist()) as step:
            step.append(0, self.k[is_old], self.v[is_old])
        with cache.step(sequences, queries.tolist()) as step:
            return step.attend(0, self.q, self.k[~is_old], self.v[~is_old])
