"""One attention call's arguments: checked, and in the shapes that libattnd takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from attnd._arguments import check_constant, check_tensor, flag, int64, real
from attnd._errors import InvalidArgument, Unsupported
from attnd._symbolic import surely

# The order of the axes of q, k, v, the output and their gradients. The binding permutes them.
TOKENS_FIRST = 0  # [batch, tokens, heads, dim], or packed as [tokens, heads, dim]
HEADS_FIRST = 1  # [batch, heads, tokens, dim]
DECODE = 2  # in a step: [sequences, heads, 1, dim], but the output is [sequences, 1, heads, dim]

_UNPATCHED_SDPA = torch._C._nn.scaled_dot_product_attention
_ROUNDS_TO_ZERO = 2.0**-150  # in float32


class Options(NamedTuple):
    """A call's scalar options. Python checks their types, and libattnd their values."""

    scale: float | None = None
    causal: bool = False
    left: int = -1
    right: int = -1
    top_left: bool = False
    softcap: float = 0.0
    dropout_p: float = 0.0
    axes: int = TOKENS_FIRST

    @staticmethod
    def of(
        softmax_scale: float | None,
        causal: bool,
        window_size: Sequence[int],
        softcap: float,
        dropout_p: float = 0.0,
        align: str = "bottom-right",
        axes: int = TOKENS_FIRST,
    ) -> "Options":
        try:
            left, right = window_size
        except (TypeError, ValueError):
            raise InvalidArgument(
                f"window_size is {window_size!r}; it must be (left, right)"
            ) from None
        if align not in ("bottom-right", "top-left"):
            raise InvalidArgument(f'align is {align!r}; it must be "bottom-right" or "top-left"')
        softcap = real("softcap", softcap)
        if softcap and abs(softcap) <= _ROUNDS_TO_ZERO:  # which would turn it off
            raise InvalidArgument(f"softcap is {softcap}; it must be within the range of float32")
        return Options(
            None if softmax_scale is None else real("softmax_scale", softmax_scale),
            flag("causal", causal),
            int64("window_size[0]", left),
            int64("window_size[1]", right),
            align == "top-left",
            softcap,
            real("dropout_p", dropout_p),
            axes,
        )


class Call(NamedTuple):
    """A call's inputs. The binding reads these fields, and those of Options, by position."""

    q: Tensor | None  # with the axes that options.axes says
    k: Tensor | None  # likewise, with KV heads
    v: Tensor | None
    mask: Tensor | None = None  # [batch, heads, queries, keys], where any size may be 1
    bias: Tensor | None = None  # likewise
    slopes: Tensor | None = None  # float32 [batch or 1, heads]
    sinks: Tensor | None = None  # [heads]
    cu_q: Tensor | None = None  # [sequences + 1]
    cu_k: Tensor | None = None
    seed: Tensor | None = None  # an int64 scalar, so that a compiled graph can draw it
    options: Options = Options()

    def tensors(self) -> tuple[Any, ...]:
        return (*self,)[:-1]  # PyTorch 2.6 cannot trace a slice of a named tuple

    def flatten(self) -> tuple[Any, ...]:
        """The arguments of the torch operators."""
        return (*self.tensors(), *self.options)

    @staticmethod
    def unflatten(arguments: Sequence[Any]) -> "Call":
        count = len(Call._fields) - 1
        return Call._make((*arguments[:count], Options(*arguments[count:])))

    def with_modifiers(
        self, mask: Tensor | None, bias: Tensor | None, slopes: Tensor | None, sinks: Tensor | None
    ) -> "Call":
        """Adds the score modifiers, broadcast to full rank. Autograd sees the views and casts."""
        if mask is None and bias is None and slopes is None and sinks is None:
            return self
        if mask is not None:
            mask = _with_rank("mask", mask, 4)
        if bias is not None:
            bias = _with_rank("bias", bias, 4)
        if slopes is not None:
            check_constant("alibi_slopes", slopes)
            slopes = _floating("alibi_slopes", slopes, 2).float()
        if sinks is not None:
            sinks = _floating("sinks", sinks, 1)
        q, k, v, _, _, _, _, cu_q, cu_k, seed, options = self
        return Call(q, k, v, mask, bias, slopes, sinks, cu_q, cu_k, seed, options)

    def head_axis(self) -> int:
        return 1 if self.cu_q is not None or self.options.axes == HEADS_FIRST else 2

    def token_axis(self) -> int:
        return 0 if self.cu_q is not None else 3 - self.head_axis()

    def check_shapes(self: Any) -> None:
        """libattnd's main checks, for tensors that it will not see: a dry run's, or DTensors."""
        q, k, v = self.q, self.k, self.v
        if not q.dtype == k.dtype == v.dtype:
            raise InvalidArgument(
                f"q, k and v have dtypes {q.dtype}, {k.dtype} and {v.dtype}; they must be equal"
            )
        dense, tokens = self.cu_q is None, self.token_axis()
        heads, kv_heads = q.shape[self.head_axis()], k.shape[self.head_axis()]
        pairs = [*zip(k.shape[:-1], v.shape[:-1], strict=True), (q.shape[-1], k.shape[-1])]
        pairs += [(q.shape[0], k.shape[0])] * dense
        if (
            any(surely(a != b) for a, b in pairs)
            or surely(kv_heads == 0)
            or surely(heads % kv_heads != 0)
        ):
            raise InvalidArgument(
                f"q, k and v have shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}, "
                "which do not match"
            )
        scores = [q.shape[0], heads, q.shape[tokens], k.shape[tokens]]
        terms = {"mask": self.mask, "bias": self.bias, "alibi_slopes": self.slopes}
        for name, term in terms.items():
            axes = () if term is None else range(term.dim()) if dense else [1]
            if not all(broadcasts(term.shape[axis], scores[axis]) for axis in axes):
                raise InvalidArgument(
                    f"{name} has shape {list(term.shape)}, which does not broadcast to the scores "
                    f"of q {list(q.shape)} and k {list(k.shape)}"
                )
        if self.sinks is not None and surely(self.sinks.shape[0] != heads):
            raise InvalidArgument(f"sinks has shape {list(self.sinks.shape)}; it must be [{heads}]")

    def tokens_first(self, rows: Tensor | None) -> Tensor | None:
        """One of the call's tensors, with its axes as `attnd.attention` takes them."""
        return rows if rows is None or self.options.axes == TOKENS_FIRST else rows.transpose(1, 2)

    def as_keywords(self) -> dict[str, Any]:
        """The same call, as arguments of `attnd.attention`."""
        options = self.options
        return {
            "q": self.tokens_first(self.q),
            "k": self.tokens_first(self.k),
            "v": self.tokens_first(self.v),
            "cu_seqlens_q": self.cu_q,
            "cu_seqlens_k": self.cu_k,
            "softmax_scale": options.scale,
            "causal": options.causal,
            "window_size": (options.left, options.right),
            "align": "top-left" if options.top_left else "bottom-right",
            "softcap": options.softcap,
            "alibi_slopes": self.slopes,
            "sinks": self.sinks,
            "mask": self.mask,
            "bias": self.bias,
            "dropout_p": options.dropout_p,
            "dropout_seed": None if self.seed is None else int(self.seed),
        }


# Call.flatten, as an operator's schema
SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? bias, Tensor? slopes, Tensor? sinks, "
    "Tensor? cu_q, Tensor? cu_k, Tensor? seed, float? scale, bool causal, int left, int right, "
    "bool top_left, float softcap, float dropout_p, int axes"
)


def broadcasts(size: int, to: int) -> bool:
    """True too if that depends on data that a trace does not have: libattnd will check it."""
    if not is_dynamo_compiling() and type(size) is type(to) is int:
        return size in (1, to)
    return not (surely(size != 1) and surely(size != to))


def in_context_parallel() -> bool:
    """PyTorch's context parallel shards the sequences, and patches SDPA to exchange the keys."""
    sdpa = functional.scaled_dot_product_attention
    return sdpa is not _UNPATCHED_SDPA and (getattr(sdpa, "__module__", None) or "").startswith(
        "torch.distributed."
    )


def refuse_context_parallel() -> None:
    if in_context_parallel():
        raise Unsupported(
            "torch's context_parallel is in effect, and attnd would see only this rank's keys; "
            "use PyTorch's attention there, or a daemon with --shard context"
        )


def is_causal_bias(tensor: object) -> bool:
    """torch.nn.attention.bias.CausalBias is a tensor only in name. It is slow to import."""
    return type(tensor).__name__ == "CausalBias"


def _with_rank(name: str, tensor: Tensor, rank: int) -> Tensor:
    if is_causal_bias(tensor):
        raise Unsupported(f"{name} is a CausalBias, which holds no values; pass causal and align")
    check_tensor(name, tensor)
    if tensor.dim() > rank:
        raise InvalidArgument(
            f"{name} has shape {list(tensor.shape)}; it must have at most {rank} axes"
        )
    return tensor[(None,) * (rank - tensor.dim())] if tensor.dim() < rank else tensor


def _floating(name: str, tensor: Tensor, rank: int) -> Tensor:
    ranked = _with_rank(name, tensor, rank)
    if not ranked.is_floating_point():
        raise InvalidArgument(f"{name} has dtype {tensor.dtype}; it must be floating")
    return ranked.float() if ranked.dtype == torch.float64 else ranked
