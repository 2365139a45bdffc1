"""A stand-in for vLLM's side of a step: its cache's layouts, and its fixed buffers of metadata."""

import itertools
import math

import torch

import oracle
from attnd.vllm._attention import Batch, Layer, split_cache, store_on_cpu

# The orders in memory of the layers, blocks, heads, a block's slots, and a slot's content.
LAYOUTS = "LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"
HEADS, KV_HEADS, DIM, BLOCK = 4, 2, 16, 16
MAX_REQUESTS, MAX_BLOCKS = 4, 8
SCALE = 0.3


def draw_options(rng):
    """The arguments of a Layer, but for its scale."""
    options = {
        "window": rng.choice([1, 5, 40]),
        "softcap": 2.0,
        "slopes": [rng.random() for _ in range(HEADS)],
        "sinks": torch.randn(HEADS),
    }
    return {name: value for name, value in options.items() if rng.random() < 0.4}


class Runner:
    """Every slot that holds no key is NaN, and block 0 is the null block, as in vLLM."""

    def __init__(self, layout, dtype, tokens, device="cpu", **options):
        sizes = {
            "L": 2,
            "B": 1 + MAX_REQUESTS * MAX_BLOCKS,
            "H": KV_HEADS,
            "N": BLOCK,
            "C": 2 * DIM,
        }
        size = math.prod(sizes.values()) * dtype.itemsize
        memory = torch.zeros(size, dtype=torch.int8, device=device).view(dtype)
        layers = memory.view([sizes[axis] for axis in layout])
        self.cache = layers.permute([layout.index(axis) for axis in "LBHNC"])[1]
        self.offsets = torch.zeros(MAX_REQUESTS + 1, dtype=torch.int32, device=device)
        self.lengths = torch.zeros(MAX_REQUESTS, dtype=torch.int32, device=device)
        self.table = torch.zeros(MAX_REQUESTS, MAX_BLOCKS, dtype=torch.int32, device=device)
        # Slices of a fused projection.
        self.q = torch.zeros(tokens, HEADS + 2 * KV_HEADS, DIM, dtype=dtype, device=device)[
            :, :HEADS
        ]
        self.out = torch.zeros(tokens, HEADS, DIM, dtype=dtype, device=device)
        self.options = options
        with torch.device(device):
            moved = {"sinks": options["sinks"].to(device)} if "sinks" in options else {}
            self.layer = Layer(SCALE, **options | moved)

    def schedule(self, requests, causal=True):
        """Fills the buffers for requests of (new tokens, all tokens), and pads them."""
        dtype, window = self.q.dtype, self.options.get("window")
        reach = -1 if window is None else window - 1
        free = iter((1 + torch.randperm(MAX_REQUESTS * MAX_BLOCKS)).tolist())
        cache = torch.full(self.cache.shape, math.nan, dtype=dtype)
        table, q = torch.zeros(self.table.shape, dtype=torch.int32), torch.randn(self.q.shape)
        offsets = [0, *itertools.accumulate(new for new, _ in requests)]
        slopes = self.options.get("slopes")
        self.problems = []
        for row, (new, length) in enumerate(requests):
            k, v = torch.randn(2, length, KV_HEADS, DIM).to(dtype)
            # Blocks behind a window have been freed.
            first = 0 if window is None else max(length - new - reach, 0) // BLOCK
            for column in range(first, math.ceil(length / BLOCK)):
                table[row, column] = next(free)
            places = torch.arange(length)
            slots = table[row, places // BLOCK].long() * BLOCK + places % BLOCK
            store_on_cpu(cache, k, v, slots.where(slots >= BLOCK, -1))
            own = q[offsets[row] : offsets[row + 1]].to(dtype)
            self.problems.append(
                oracle.Problem(
                    *(own, k, v),
                    softmax_scale=SCALE,
                    causal=causal,
                    window_size=(reach, reach),
                    softcap=self.options.get("softcap", 0.0),
                    alibi_slopes=slopes and torch.tensor(slopes),
                    sinks=self.options.get("sinks"),
                )
            )
        assert split_cache(cache)[0][0].isnan().all()
        q[offsets[-1] :] = math.nan
        padding = MAX_REQUESTS - len(requests)
        lengths = [length for _, length in requests]
        self.offsets.copy_(torch.tensor(offsets + offsets[-1:] * padding))
        self.lengths.copy_(torch.tensor(lengths + [0] * padding))
        for buffer, values in ((self.cache, cache), (self.table, table), (self.q, q)):
            buffer.copy_(values)
        self.out.fill_(math.nan)
        width = math.ceil(max(lengths) / BLOCK)
        return Batch(self.offsets, self.lengths, self.table, width, causal)

    def attend(self, transport, batch):
        self.layer.attend(transport, self.q, self.cache, batch, self.out)

    def check(self):
        out, tokens = self.out.cpu(), sum(len(each.q) for each in self.problems)
        oracle.check(self.problems, out[:tokens])
        assert not out[tokens:].any()


def draw_requests(rng, tokens):
    """Prefills, chunks, speculative drafts and decodes."""
    most = tokens // MAX_REQUESTS
    counts = [
        rng.choice([1, 1, 3, rng.randint(1, most)]) for _ in range(rng.randint(1, MAX_REQUESTS))
    ]
    return [(new, rng.choice([new, rng.randint(new, MAX_BLOCKS * BLOCK)])) for new in counts]
