"""A reference for attention and its gradients in plain fp64 torch, which replay compares with.

It shares no code with the engine. It holds one KV head of one sequence at a time, and one chunk of
rows of its scores, so its memory is linear in the lengths. The tests have a separate reference on
purpose: theirs must not depend on the package under test, and its gradients come from autograd.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor

from attnd._dropout import dropout_factors

_SCORES_AT_ONCE = 1 << 20

Index = tuple[int | slice, ...]


@dataclass(frozen=True)
class Call:
    """The arguments of attnd.attention, and for a backward call the incoming gradients."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | Sequence[int] | None = None
    cu_seqlens_k: Tensor | Sequence[int] | None = None
    softmax_scale: float | None = None
    causal: bool = False
    window_size: Sequence[int] = (-1, -1)
    align: str = "bottom-right"
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    dropout_p: float = 0.0
    dropout_seed: int | None = None
    dout: Tensor | None = None
    dlse: Tensor | None = None


@dataclass(frozen=True)
class Part:
    """One KV head of one sequence. Parts share nothing but the gradients of bias and sinks."""

    sequence: int | None  # None for packed rows that lie outside every sequence
    kv_head: int
    rows: Index  # q[rows] is [queries, heads, dim]
    keys: Index  # k[keys] is [keys, kv_heads, dim]


@dataclass(frozen=True)
class Expected:
    """What a piece of one of attnd's results should hold."""

    tensor: str
    index: Index  # of the piece in that tensor
    exact: Tensor
    tolerance: float  # the largest error that the accuracy bound allows
    faults: dict[str, str]  # by culprit: why the accuracy bound does not cover this piece


def parts(call: Call) -> Iterator[Part]:
    kv_heads = range(call.k.shape[-2])
    if call.cu_seqlens_q is None or call.cu_seqlens_k is None:
        for b in range(len(call.q)):
            yield from (Part(b, head, (b, slice(None)), (b, slice(None))) for head in kv_heads)
        return

    cu_q, cu_k = (torch.as_tensor(x).tolist() for x in (call.cu_seqlens_q, call.cu_seqlens_k))
    spans: list[tuple[int | None, tuple[int, int], tuple[int, int]]]
    spans = list(zip(range(len(cu_q) - 1), pairwise(cu_q), pairwise(cu_k), strict=True))
    spans += [(None, rows, (0, 0)) for rows in ((0, cu_q[0]), (cu_q[-1], len(call.q)))]
    spans += [(None, (0, 0), keys) for keys in ((0, cu_k[0]), (cu_k[-1], len(call.k)))]
    for sequence, rows, keys in spans:
        yield from (Part(sequence, head, (slice(*rows),), (slice(*keys),)) for head in kv_heads)


def solve(call: Call, selected: Iterable[Part], sums: Iterable[str] = ()) -> Iterator[Expected]:
    """out, and after a backward call dq, dk and dv, for the selected parts.

    `sums` adds "dbias" or "dsinks", which are whole only if every part is selected.
    """
    inputs = {name: getattr(call, name.removeprefix("d")) for name in sums}
    totals = {name: _Sum(x.shape) for name, x in inputs.items()}
    overall = _Violations(call.q.dtype)
    for part in selected:
        solver = _Solver(call, part, totals)
        yield from solver.expected_results()
        overall.forward = solver.violations.forward | overall.forward
        overall.backward = solver.violations.backward | overall.backward
        overall.score_size = max(overall.score_size, solver.violations.score_size)
    for name, total in totals.items():
        yield overall.expected(name, (), total, inputs[name].dtype, name)


class _Sum:
    """A sum, with the sum of its terms' magnitudes, which bounds the rounding error."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.value = torch.zeros(shape, dtype=torch.float64)
        self.size = torch.zeros(shape, dtype=torch.float64)

    def add(self, index: Index | Tensor, value: Tensor, size: Tensor) -> None:
        self.value[index] += value
        self.size[index] += size


@dataclass
class _Violations:
    """The first violation of the conditions of "finite in, finite out", for each input."""

    dtype: torch.dtype  # of q
    forward: dict[str, str] = field(default_factory=dict)
    backward: dict[str, str] = field(default_factory=dict)  # these affect only gradients
    score_size: float = 0.0  # S of the accuracy bound

    def expected(
        self, tensor: str, index: Index, result: _Sum, dtype: torch.dtype, label: str
    ) -> Expected:
        faults = self.forward | ({} if tensor == "out" else self.backward)
        dtype = torch.float32 if dtype is torch.float64 else dtype  # of sinks
        if not faults and (at := _first_non_finite(result.value, dtype)):
            value = torch.atleast_1d(result.value)[tuple(at)]
            where = f"row {at[0]}" if index else f"at {at}"
            faults[tensor] = _explain(f"the true {label} {where}", value, dtype)
        # Terms that cancel leave their rounding behind, and are first summed in float32.
        terms = torch.atleast_1d(result.size)
        margin = torch.atleast_1d(result.value).abs() + 2**-21 * terms
        if not faults and (
            at := _first_non_finite(terms, torch.float32) or _first_non_finite(margin, dtype)
        ):
            faults[tensor] = (
                f"the terms of {label} add up to {terms[tuple(at)]:.3g} before they cancel"
            )
        limits = torch.finfo(dtype)
        relative = 2 * max(limits.eps, torch.finfo(self.dtype).eps) + 2**-21 * (1 + self.score_size)
        tolerance = relative * largest(result.size) + limits.smallest_normal
        return Expected(tensor, index, result.value, tolerance, faults)


@dataclass(frozen=True)
class _Chunk:
    """Some rows of one query head, and the keys that at least one of them sees."""

    head: int
    rows: Tensor  # [rows]
    positions: Tensor  # [rows]
    keys: Tensor  # [keys]
    visible: Tensor  # [rows, keys]


class _Solver:
    """Solves one part. Keys and rows that take no part are left out, so they may hold anything."""

    def __init__(self, call: Call, part: Part, totals: dict[str, _Sum]) -> None:
        self.call, self.part, self.totals = call, part, totals
        self.violations = _Violations(call.q.dtype)
        self.place = "no sequence" if part.sequence is None else f"sequence {part.sequence}"
        self.queries = len(call.q[part.rows])
        self.k, self.v = (x[(*part.keys, part.kv_head)].double() for x in (call.k, call.v))
        self.dk, self.dv = _Sum(self.k.shape), _Sum(self.v.shape)
        self.scale = self.k.shape[1] ** -0.5 if call.softmax_scale is None else call.softmax_scale

    def expected_results(self) -> Iterator[Expected]:
        call, part = self.call, self.part
        group = call.q.shape[-2] // call.k.shape[-2]
        results = []
        for head in range(part.kv_head * group, (part.kv_head + 1) * group):
            out, dq = (_Sum((self.queries, x.shape[1])) for x in (self.v, self.k))
            for chunk in self._chunks(head):
                self._solve(chunk, out, dq)
            results += [("out", part.rows, head, out), ("dq", part.rows, head, dq)]
        results += [("dk", part.keys, part.kv_head, self.dk)]
        results += [("dv", part.keys, part.kv_head, self.dv)]
        for name, rows, head, result in results:
            if name == "out" or call.dout is not None:
                label = f"{name} at {self.place}, head {head},"
                yield self.violations.expected(name, (*rows, head), result, call.q.dtype, label)

    def _chunks(self, head: int) -> Iterator[_Chunk]:
        call = self.call
        keys = torch.arange(len(self.k))
        left, right = (math.inf if side == -1 else side for side in call.window_size)
        step = max(1, _SCORES_AT_ONCE // max(1, len(keys)))
        for start in range(0, self.queries, step):
            rows = torch.arange(start, min(start + step, self.queries))
            positions = rows + (0 if call.align == "top-left" else len(keys) - self.queries)
            ahead = keys - positions[:, None]
            visible = (ahead >= -left) & (ahead <= (0 if call.causal else right))
            if call.mask is not None:
                visible &= self._tile(call.mask, head, rows, keys)
            if call.bias is not None:
                visible &= ~self._tile(call.bias, head, rows, keys).isneginf()
            seen = visible.any(0)
            yield _Chunk(head, rows, positions, keys[seen], visible[:, seen])

    def _solve(self, chunk: _Chunk, out: _Sum, dq: _Sum) -> None:
        call, forward, backward = self.call, self.violations.forward, self.violations.backward
        head_rows = (*self.part.rows, chunk.head)
        hidden = ~chunk.visible  # [rows, keys]
        fully_masked = hidden.all(1, keepdim=True)
        q = call.q[head_rows][chunk.rows].double().masked_fill(fully_masked, 0)
        k, v = self.k[chunk.keys], self.v[chunk.keys]
        self._check(forward, "q", q, chunk.head, row=chunk.rows)
        self._check(forward, "k", k, self.part.kv_head, key=chunk.keys)
        self._check(forward, "v", v, self.part.kv_head, key=chunk.keys)

        sink = torch.tensor(-math.inf) if call.sinks is None else call.sinks[chunk.head]
        sink = sink.double().expand(len(q), 1)
        self._check(forward, "sinks", sink.masked_fill(sink.isneginf(), 0), chunk.head)
        scores, cap_slope, score_size = self._scores(chunk, q, k)
        self._check(forward, "Sk * max|v|", len(self.v) * v, self.part.kv_head, key=chunk.keys)

        # The sink is one more column, with no value.
        logits = torch.cat([scores, sink], 1)
        softmax = logits.softmax(1).masked_fill(logits.isneginf(), 0)
        p, p_sink = softmax[:, :-1], softmax[:, -1:]
        # A huge bias that merely masks a key must not void the accuracy bound.
        sizes = torch.cat([score_size, sink.abs()], 1)[softmax > 0]
        self.violations.score_size = max(self.violations.score_size, largest(sizes))
        keep = self._dropout(chunk)
        o, o_size = (p * keep) @ v, (p * keep) @ v.abs()
        out.add(chunk.rows, o, o_size)
        if call.dout is None:
            return

        do = call.dout[head_rows][chunk.rows].double().masked_fill(fully_masked, 0)
        dlse = torch.zeros_like(sink)
        if call.dlse is not None:
            dlse = call.dlse.mT[head_rows][chunk.rows, None].double()
            dlse = dlse.masked_fill(fully_masked & sink.isneginf(), 0)
        dp, dp_size = do @ v.T, (do.abs() @ v.abs().T).masked_fill(hidden, 0)
        self._check(backward, "dout", do, chunk.head, row=chunk.rows)
        self._check(backward, "dlse", dlse, chunk.head, row=chunk.rows)
        self._check(backward, "|dout|.|v|", dp_size, chunk.head, row=chunk.rows, key=chunk.keys)
        if not backward:  # dP - delta subtracts two such terms
            self._check(
                backward, "2 |dout|.|v|", 2 * dp_size, chunk.head, row=chunk.rows, key=chunk.keys
            )

        delta = (do * o).sum(1, keepdim=True) - dlse
        delta_size = (do.abs() * o_size).sum(1, keepdim=True) + dlse.abs()
        ds = (p * (keep * dp - delta)).masked_fill(hidden, 0)
        ds_size = p * (keep * dp_size + delta_size)
        if dsinks := self.totals.get("dsinks"):
            dsinks.add((chunk.head,), -(p_sink * delta).sum(), (p_sink * delta_size).sum())
        if dbias := self.totals.get("dbias"):
            self._add_to_tile(dbias.value, chunk, ds)
            self._add_to_tile(dbias.size, chunk, ds_size)

        ds = (ds * cap_slope * self.scale).masked_fill(hidden, 0)
        ds_size = ds_size * abs(self.scale)
        dq.add(chunk.rows, ds @ k, ds_size @ k.abs())
        self.dk.add(chunk.keys, ds.T @ q, ds_size.T @ q.abs())
        self.dv.add(chunk.keys, (p * keep).T @ do, (p * keep).T @ do.abs())

    def _scores(self, chunk: _Chunk, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor | float, Tensor]:
        """The scores, the softcap's derivative, and the sum of the sizes of a score's terms."""
        call, forward = self.call, self.violations.forward
        hidden = ~chunk.visible
        extras = []
        if call.alibi_slopes is not None and len(chunk.keys):
            slopes = call.alibi_slopes.reshape(-1, call.q.shape[-2])  # [1 or sequences, heads]
            slope = slopes[self.part.sequence if len(slopes) > 1 else 0, chunk.head].double()
            self._check(forward, "alibi_slopes", slope, chunk.head)
            extras.append(-slope * (chunk.positions[:, None] - chunk.keys).abs())
        if call.bias is not None:
            bias = self._tile(call.bias, chunk.head, chunk.rows, chunk.keys).double()
            extras.append(bias.masked_fill(hidden, 0))
            self._check(forward, "bias", extras[-1], chunk.head, row=chunk.rows, key=chunk.keys)

        # Terms that would cancel in fp64 can still overflow an fp32 sum on the way.
        size = (q.abs() @ k.abs().T).masked_fill(hidden, 0)
        self._check(forward, "|q|.|k|", size, chunk.head, row=chunk.rows, key=chunk.keys)
        scores, size = self.scale * (q @ k.T), abs(self.scale) * size
        cap_slope: Tensor | float = 1.0
        if call.softcap:
            capped = (scores / call.softcap).tanh()
            scores, cap_slope = call.softcap * capped, 1 - capped**2
        for extra in extras:
            scores, size = scores + extra, size + extra.abs()
        scores = scores.masked_fill(hidden, 0)
        self._check(forward, "the score", scores, chunk.head, row=chunk.rows, key=chunk.keys)
        return scores.masked_fill(hidden, -math.inf), cap_slope, size

    def _dropout(self, chunk: _Chunk) -> Tensor | float:
        rate, seed = self.call.dropout_p, self.call.dropout_seed or 0
        indices = self.part.sequence or 0, chunk.head, chunk.positions[:, None]
        factors = dropout_factors(rate, seed, *indices, len(self.k))
        return factors[:, chunk.keys] if isinstance(factors, Tensor) else factors

    def _tile_index(self, x: Tensor, head: int, rows: Tensor, keys: Tensor) -> tuple[Tensor, ...]:
        """Where a mask or bias, or its gradient, broadcasts from. Each index is [rows, keys]."""
        sequence = self.part.sequence or 0
        axes = (torch.tensor(sequence), torch.tensor(head), rows[:, None], keys)[4 - x.ndim :]
        return tuple(
            (axis * (length != 1)).expand(len(rows), len(keys))
            for axis, length in zip(axes, x.shape, strict=True)
        )

    def _tile(self, x: Tensor, head: int, rows: Tensor, keys: Tensor) -> Tensor:
        x = torch.atleast_1d(x)
        return x[self._tile_index(x, head, rows, keys)]

    def _add_to_tile(self, x: Tensor, chunk: _Chunk, values: Tensor) -> None:
        x = torch.atleast_1d(x)
        x.index_put_(
            self._tile_index(x, chunk.head, chunk.rows, chunk.keys), values, accumulate=True
        )

    def _check(
        self, faults: dict[str, str], name: str, values: Tensor, head: int, **axes: Tensor
    ) -> None:
        """Notes the first of `values` that fp32 cannot hold. `axes` number the leading axes."""
        values = torch.atleast_1d(values)
        if name in faults or not (at := _first_non_finite(values, torch.float32)):
            return
        value = values[tuple(at)]
        if name in Call.__annotations__ or value.isfinite():  # else a bad input caused it
            where = "".join(f", {axis} {axes[axis][i]}" for axis, i in zip(axes, at, strict=False))
            subject = f"{name} at {self.place}, head {head}{where}"
            faults[name] = _explain(subject, value, torch.float32)


def largest(x: Tensor) -> float:
    """The largest magnitude; NaN if any element is, which fails every `<=`."""
    return x.abs().max().item() if x.numel() else 0.0


def _first_non_finite(x: Tensor, dtype: torch.dtype) -> list[int]:
    """The index of the first element that is not finite as a `dtype`; empty if there is none."""
    non_finite = ~torch.atleast_1d(x).to(dtype).isfinite()
    if not non_finite.any():
        return []
    return [int(i) for i in torch.unravel_index(non_finite.byte().argmax(), non_finite.shape)]


def _explain(subject: str, value: Tensor, dtype: torch.dtype) -> str:
    if not value.isfinite():
        return f"{subject} is already {value.item()}"
    name = str(dtype).removeprefix("torch.")
    return f"{subject} is {value.item():.3g}; {name} ends at {torch.finfo(dtype).max:.3g}"
