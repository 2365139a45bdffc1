"""flash_attn.bert_padding: from padded batches to packed tokens, and back."""

from types import SimpleNamespace

import torch
from torch import Tensor

from attnd._errors import InvalidArgument
from attnd.shim._kernels import offsets_of


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows, with `values` at `indices` and zeros elsewhere."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return input[indices], input


# In flash-attn these are autograd functions, which some callers apply themselves.
IndexFirstAxis = SimpleNamespace(apply=index_first_axis)
IndexPutFirstAxis = SimpleNamespace(apply=index_put_first_axis)
IndexFirstAxisResidual = SimpleNamespace(apply=index_first_axis_residual)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """[batch, columns, ...] as [tokens, ...], their indices, cu_seqlens, max_seqlen and seqused.

    Tokens of `unused_mask` are kept, but do not count in seqused.
    """
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    return *_unpad(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """As `unpad_input`, for rows that list their sequences' lengths, such as [2, 3, 0, 0, 0, 0]."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _unpad(hidden_states, kept, lengths[lengths != 0])


def _unpad(padded: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if kept.shape != padded.shape[:2]:
        raise InvalidArgument(
            f"the mask has shape {list(kept.shape)}; beside hidden_states it must be "
            f"{list(padded.shape[:2])}"
        )
    indices, offsets = kept.flatten().nonzero().flatten(), offsets_of(lengths)
    longest = int(lengths.max()) if len(lengths) else 0
    return index_first_axis(padded.flatten(0, 1), indices), indices, offsets, longest


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """[tokens, ...] as [batch, seqlen, ...], with zeros at the padding."""
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return padded.view(batch, seqlen, *padded.shape[1:])
