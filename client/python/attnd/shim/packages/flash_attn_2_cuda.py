"""flash-attn 2's extension module, which xFormers calls directly. Its arguments are positional.

Those that begin with an underscore cannot change a result: attnd writes every row, is always
deterministic, plans its own splits, and never returns the probabilities.
"""

from torch import Tensor

from attnd._arguments import check_integers
from attnd._call import Options
from attnd._kvcache import attend_to_blocks
from attnd.shim import _kernels

Outputs = tuple[Tensor, Tensor, Tensor, Tensor]


def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    slopes: Tensor | None,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    _return_softmax: bool,
    generator: object,
    /,
) -> Outputs:
    """out, the LSE, an empty tensor in place of the probabilities, and the rng_state."""
    _kernels.refuse(generator=generator)
    options = Options.of(scale, causal, (left, right), softcap, dropout_p)
    out, lse, rng_state = _kernels.forward(_kernels.make_call(q, k, v, options, slopes), out)
    return out, lse, out.new_empty(0), rng_state


def varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    cu_q: Tensor,
    cu_k: Tensor,
    seqused_k: Tensor | None,
    leftpad_k: Tensor | None,
    block_table: Tensor | None,
    slopes: Tensor | None,
    _max_q: int,
    _max_k: int,
    dropout_p: float,
    scale: float | None,
    _zero_tensors: bool,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    _return_softmax: bool,
    generator: object,
    _num_splits: int = 0,
    /,
) -> Outputs:
    _kernels.refuse(leftpad_k=leftpad_k, generator=generator)
    options = Options.of(scale, causal, (left, right), softcap, dropout_p)
    call = _kernels.make_call(q, k, v, options, slopes, cu_q, cu_k)
    if block_table is None:
        out, lse, rng_state = _kernels.forward(_kernels.only_used_rows(call, None, seqused_k), out)
        return out, lse, out.new_empty(0), rng_state
    if seqused_k is not None:
        check_integers("seqused_k", seqused_k, 1, "[sequences]")
        cu_k = _kernels.offsets_of(seqused_k)
    result, lse = attend_to_blocks(q, k, v, block_table, cu_q, cu_k, options, slopes)
    return _kernels.store("out", out, result), lse, q.new_empty(0), cu_q.new_zeros(2).long()


def bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    slopes: Tensor | None,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    _deterministic: bool,
    generator: object,
    rng_state: Tensor | None,
    /,
) -> Outputs:
    """dq, dk, dv and each row's dO.O."""
    _kernels.refuse(generator=generator)
    options = Options.of(scale, causal, (left, right), softcap, dropout_p)
    call = _kernels.make_call(q, k, v, options, slopes)
    return _kernels.backward(call, dout, out, lse, (dq, dk, dv), rng_state)


def varlen_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_q: Tensor,
    cu_k: Tensor,
    slopes: Tensor | None,
    _max_q: int,
    _max_k: int,
    dropout_p: float,
    scale: float | None,
    _zero_tensors: bool,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    _deterministic: bool,
    generator: object,
    rng_state: Tensor | None,
    /,
) -> Outputs:
    _kernels.refuse(generator=generator)
    options = Options.of(scale, causal, (left, right), softcap, dropout_p)
    call = _kernels.make_call(q, k, v, options, slopes, cu_q, cu_k)
    return _kernels.backward(call, dout, out, lse, (dq, dk, dv), rng_state)
