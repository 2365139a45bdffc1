"""What the modules in `packages/` share, chiefly a forward and a backward outside autograd."""

from typing import Any

import torch
from torch import Tensor

from attnd._arguments import check_integers, check_rows, check_tensor, int64
from attnd._attention import attend, check_offsets, seed_for
from attnd._call import Call, Options
from attnd._errors import InvalidArgument, Unsupported
from attnd._flash import unstack
from attnd._operators import backward_op
from attnd._symbolic import has_values


def refuse(**arguments: object) -> None:
    """Refuses each of these arguments that is not None."""
    for name, value in arguments.items():
        if value is not None:
            raise Unsupported(f"attnd does not support {name} in this call")


def split_qkv(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """[batch, tokens, 3, heads, dim], or with q's, k's and v's heads in a row on one axis."""
    check_tensor("qkv", qkv)
    if qkv.dim() != 4:
        return unstack("qkv", qkv, 3, "[batch, tokens, 3, heads, dim]")
    heads = int64("num_heads_q", num_heads_q)
    others = qkv.shape[2] - heads
    if heads < 1 or others < 2 or others % 2:
        raise InvalidArgument(
            f"num_heads_q is {heads}; of qkv's {qkv.shape[2]} heads it must leave as many for k as "
            "for v"
        )
    return qkv.split_with_sizes([heads, others // 2, others // 2], 2)


def make_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    slopes: Tensor | None = None,
    cu_q: Tensor | None = None,
    cu_k: Tensor | None = None,
) -> Call:
    if (cu_q is None) != (cu_k is None):
        raise InvalidArgument("cu_seqlens_q and cu_seqlens_k come together")
    check_offsets("cu_seqlens_q", cu_q)
    check_offsets("cu_seqlens_k", cu_k)
    call = Call(q, k, v, cu_q=cu_q, cu_k=cu_k, options=options)
    return call.with_modifiers(None, None, slopes, None)


def only_used_rows(call: Call, seqused_q: Tensor | None, seqused_k: Tensor | None) -> Call:
    """Shortens each packed sequence to its first `seqused` rows, without a copy or a host sync.

    A sequence becomes three: the used rows, the other queries with no key, and the other keys with
    no query.
    """
    if seqused_q is None and seqused_k is None:
        return call
    if call.cu_q is None or call.cu_k is None:
        raise Unsupported("attnd supports seqused_q and seqused_k only with cu_seqlens")
    cu_q, cu_k = call.cu_q, call.cu_k
    q_ends, k_ends = _ends("seqused_q", seqused_q, cu_q), _ends("seqused_k", seqused_k, cu_k)
    cu_q = torch.cat([cu_q[:1], torch.stack([q_ends, cu_q[1:], cu_q[1:]], 1).flatten()])
    cu_k = torch.cat([cu_k[:1], torch.stack([k_ends, k_ends, cu_k[1:]], 1).flatten()])
    slopes = call.slopes
    if slopes is not None and len(slopes) > 1:
        slopes = slopes.repeat_interleave(3, 0)
    return call._replace(cu_q=cu_q, cu_k=cu_k, slopes=slopes)


def _ends(name: str, used: Tensor | None, offsets: Tensor) -> Tensor:
    if used is None:
        return offsets[1:]
    check_integers(name, used, 1, "[sequences]")
    check_rows(name, used, len(offsets) - 1)
    ends = offsets[:-1] + used.to(offsets.device)
    if can_read(ends):  # otherwise the kernels refuse the offsets, which then decrease
        for i in ((ends < offsets[:-1]) | (ends > offsets[1:])).nonzero().flatten().tolist():
            raise InvalidArgument(
                f"{name} is {used[i]} for sequence {i}, which has {offsets.diff()[i]} rows"
            )
    return ends


def can_read(numbers: Tensor) -> bool:
    """Whether a look at the values neither waits for a GPU nor breaks a graph."""
    return numbers.is_cpu and has_values(numbers)


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def forward(call: Call, out: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """out, the LSE and the rng_state, which holds the seed of the dropout."""
    seed = seed_for(call.q, call.options, None)
    result, lse = attend(call._replace(seed=seed), True)
    rng_state = lse.new_zeros(2, dtype=torch.int64) if seed is None else seed.repeat(2)
    return store("out", out, result), lse, rng_state


@torch.no_grad()
def backward(
    call: Any,
    dout: Tensor,
    out: Tensor,
    lse: Tensor,
    gradients: tuple[Tensor | None, Tensor | None, Tensor | None],
    rng_state: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """dq, dk and dv, in `gradients` where those are given, and each row's dO.O.

    As in ring attention, `out` and `lse` may be those over more keys than the call has.
    """
    for name, tensor in zip(
        ("q", "k", "v", "dout", "out", "softmax_lse"), (*call[:3], dout, out, lse), strict=True
    ):
        check_tensor(name, tensor)
    shape = (*call.q.shape[:-1], call.v.shape[-1])
    if not (out.shape == dout.shape == shape and lse.dim() > 1 and lse.mT.shape == shape[:-1]):
        raise InvalidArgument(
            f"out, dout and softmax_lse have shapes {list(out.shape)}, {list(dout.shape)} and "
            f"{list(lse.shape)}; they must be as forward gives them for q of {list(call.q.shape)}"
        )
    if dropout_p := call.options.dropout_p:
        if rng_state is None:
            raise InvalidArgument("rng_state is None; with dropout_p it must be forward's")
        call = call._replace(seed=rng_state[0])
    # The layout of attn/attn.h. With the LSE as a row's maximum its sum is 1, or 0 without a key.
    row_max, wide_out = lse.mT[..., None].float(), out.float()
    empty = row_max.isinf()
    saved = torch.cat([row_max.masked_fill(empty, 0), ~empty, wide_out * (1 - dropout_p)], -1)
    results = backward_op(dout, None, saved, [False, False], *call.flatten())
    dq, dk, dv = map(store, ("dq", "dk", "dv"), gradients, results[:3])
    return dq, dk, dv, (dout * wide_out).sum(-1).mT


def store(name: str, buffer: Tensor | None, result: Tensor) -> Tensor:
    """The result, in the caller's buffer if there is one."""
    if buffer is None:
        return result
    check_tensor(name, buffer)
    if buffer.shape != result.shape:
        raise InvalidArgument(
            f"{name} has shape {list(buffer.shape)}; it must be {list(result.shape)}"
        )
    return buffer.copy_(result)
