"""Checks a packed batch against the model that is given it.

Attention can keep samples apart, but other layers may mix them. The outermost model is probed once
(_probe). The rules here give better errors for the common causes, and cover those that a tiny probe
does not show.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel, masking_utils

import attnd

from ._adapters import active_adapters, adapter_layers
from ._hooks import hook_locations
from ._mask import MaskPattern, check_no_segment_ids
from ._model import (
    GRID_ARGUMENTS,
    IGNORED_LABEL,
    PACKING_ARGUMENTS,
    cache_of,
    first_given,
    models_in,
)
from ._packed import (
    PackingInfo,
    count_positions,
    detect_packing,
    explicit_offsets,
    find_samples,
    first_tokens,
    jumps,
)
from ._probe import Form, Verdict, first_position, is_sharded, probe

VERDICTS = "_attnd_verdicts"
_KINDS_WITH_STATE = {"conv", "linear_attention", "hybrid", "hybrid_sliding"}

in_probed_model: ContextVar[bool] = ContextVar("attnd_in_probed_model", default=False)


class Checked(NamedTuple):
    may_be_packed: bool
    verdict: Verdict | None  # only for the outermost model of a pack
    replaced: dict[str, torch.Tensor]  # arguments


def check_call(
    model: PreTrainedModel,
    forward: Callable[..., Any],
    inputs: Mapping[str, Any],
    tokens: torch.Tensor,
) -> Checked:
    """Refuses the call, or says how to run it."""
    check_no_segment_ids(inputs.get("attention_mask"))
    if packing := detect_packing(inputs, tokens):
        _check_rules(model, inputs, packing)
        _check_markers(inputs, packing.real)
    positions = inputs.get("position_ids")
    may_split = isinstance(positions, torch.Tensor) and cache_of(inputs) is None
    packed = packing is not None or (may_split and jumps(positions))
    together = ranks_probe_together(model, inputs)
    if in_probed_model.get() or not (packing or together):
        return Checked(packed, None, {})

    form, replaced = Form.of(inputs), {}
    if together:
        for padding_mask in (False, True):
            _verdict(model, forward, form._replace(padding_mask=padding_mask), tokens)
    if not packing or not packing.several:
        return Checked(packed, Verdict(), {})
    if (verdict := _verdict(model, forward, form, tokens)).refusal:
        raise attnd.Unsupported(verdict.refusal)
    if positions is None:  # the model would count columns
        replaced["position_ids"] = positions_in_samples(model, inputs, packing)
    return Checked(True, verdict, replaced | _labels_within_samples(model, inputs, packing))


def _check_markers(inputs: Mapping[str, Any], real: torch.Tensor) -> None:
    """The first layer checks the same, but only if it is not traced."""
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if getattr(mask, "ndim", 2) == 2:
        columns = range(real.shape[1])
        pattern = MaskPattern(real, columns, columns, masking_utils.causal_mask_function)
        pattern.positions = positions if getattr(positions, "ndim", 0) == 2 else None
        pattern.splits = mask is None and pattern.positions is not None
        find_samples(pattern, {**inputs, "position_ids": None})


def positions_in_samples(
    model: PreTrainedModel, inputs: Mapping[str, Any], packing: PackingInfo
) -> torch.Tensor:
    counted = count_positions(explicit_offsets(packing.real, inputs), first_position(model))
    return attnd.pad(counted, packing.real)


def without_probing(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` so that the models within it are not probed again."""
    token = in_probed_model.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        in_probed_model.reset(token)


@functools.cache
def parameters(forward: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]


def _labels_within_samples(
    model: PreTrainedModel, inputs: Mapping[str, Any], packing: PackingInfo
) -> dict[str, torch.Tensor]:
    """A causal model would predict a sample's first label from the sample before it."""
    labels: Any = inputs.get("labels")
    shifts = model.can_generate() and inputs.get("shift_labels") is None
    if not shifts or getattr(labels, "shape", None) != packing.real.shape:
        return {}
    crossing = first_tokens(packing, inputs).to(labels.device) & (labels != IGNORED_LABEL)
    if not crossing[:, 1:].any():
        return {}
    if inputs.get("num_items_in_batch") is not None:
        raise attnd.Unsupported(
            "a packed sample's first label would be predicted from another sample, and "
            f"num_items_in_batch may count it; set it to {IGNORED_LABEL} in the collator"
        )
    return {"labels": labels.masked_fill(crossing, IGNORED_LABEL)}


def ranks_probe_together(model: PreTrainedModel, inputs: Mapping[str, Any]) -> bool:
    """A sharded model's pass is collective, so a rank with an unpacked batch must probe too."""
    return (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and first_given(inputs, (*PACKING_ARGUMENTS, "position_ids")) is not None
        and cache_of(inputs) is None
        and any(map(is_sharded, model.modules()))
    )


def _verdict(
    model: PreTrainedModel, forward: Callable[..., Any], form: Form, tokens: torch.Tensor
) -> Verdict:
    verdicts: dict[object, Verdict] = vars(model).setdefault(VERDICTS, {})
    key = form, _structure_key(model)
    if key not in verdicts:
        verdicts[key] = without_probing(probe, model, forward, form, tokens)
    return verdicts[key]


def _structure_key(model: PreTrainedModel) -> tuple[object, ...]:
    """The key of a verdict. It changes with whatever may mix tokens, but not with training."""
    parts: list[object] = [type(each).__name__ for each in model.modules()]
    for active in active_adapters(adapter_layers(model)):
        parts.append(frozenset(name for name, _ in active))
    if getattr(model, "_device_mesh", None) is not None or any(map(is_sharded, model.modules())):
        return tuple(parts)  # a hook on one rank must not make it probe alone
    for module in model.modules():
        switches = (name for name, each in vars(module).items() if each is True and name[0] != "_")
        parts.append((*hook_locations(module), *sorted(set(switches) - {"training"})))
    return tuple(parts)


def _check_rules(model: PreTrainedModel, inputs: Mapping[str, Any], packing: PackingInfo) -> None:
    if packing.several:
        _check_layers(model, inputs)
        _check_targets(model, inputs)
        _check_grids(model, inputs)
    if len(models_in(model)) > 1:  # only the innermost model embeds positions
        return
    if not packing.explicit:
        _check_positions_reach_attention(model, inputs["position_ids"])
    if packing.several:
        _check_takes_positions(model)
        _check_columns(model, packing.real.shape[1])
    _check_first_position(model, inputs.get("position_ids"), packing.real)


def _check_layers(model: PreTrainedModel, inputs: Mapping[str, Any]) -> None:
    name, config = type(model).__name__, model.config
    decodes = "decoder_input_ids" in parameters(type(model).forward)
    has_cross_attention = decodes or getattr(config, "add_cross_attention", False)
    if has_cross_attention or first_given(
        inputs, ("encoder_hidden_states", "cross_attention_states")
    ):
        raise attnd.Unsupported(
            f"packed samples would meet in the cross-attention of {name}; pad the batch"
        )
    if kinds := _KINDS_WITH_STATE.intersection(getattr(config, "layer_types", None) or ()):
        raise attnd.Unsupported(
            f"the {min(kinds)} layers of {name} would carry state from one packed sample into the "
            "next; pad the batch"
        )


def _check_targets(model: PreTrainedModel, inputs: Mapping[str, Any]) -> None:
    for name, value in inputs.items():
        if name.endswith(("label", "start_positions")) and value is not None:
            raise attnd.Unsupported(
                f"{type(model).__name__} scores {name} against a whole row, and not against each "
                "packed sample; pad the batch"
            )


def _check_columns(model: PreTrainedModel, columns: int) -> None:
    """Refuses the features that depend on the column, but only in rows longer than the probe's."""
    config = model.config
    limits = {"expert_capacity": getattr(config, "expert_capacity", None)}
    if getattr(config, "attn_temperature_tuning", False):
        limits["attn_temperature_tuning"] = config.floor_scale - 1
    if not hasattr(masking_utils, "remap_positions_for_packed_sequence"):  # older releases
        limits["attention_chunk_size"] = getattr(config, "attention_chunk_size", None)
    for name, limit in limits.items():
        if limit is not None and columns > limit:
            raise attnd.Unsupported(
                f"the {name} of {type(model).__name__} counts the columns of a row, so packed "
                f"samples may take {limit} of them, and these take {columns}; pad the batch"
            )


def _check_grids(model: PreTrainedModel, inputs: Mapping[str, Any]) -> None:
    flat = getattr(inputs.get("position_ids"), "ndim", 0) != 3
    if flat and hasattr(model, "get_rope_index") and (grid := first_given(inputs, GRID_ARGUMENTS)):
        raise attnd.Unsupported(
            f"packed samples with {grid} need position_ids of [axes, batch, columns], "
            f"from {type(model).__name__}.get_rope_index for each sample"
        )


def _check_positions_reach_attention(model: PreTrainedModel, positions: torch.Tensor) -> None:
    """An M-RoPE model passes on only an extra first axis, which holds the text's positions."""
    rotary = getattr(model, "rotary_emb", None)
    if rotary is None or not hasattr(rotary, "mrope_section"):
        return
    axes = len(rotary.mrope_section) if isinstance(rotary.mrope_section, list | tuple) else 3
    if positions.ndim == 2 or len(positions) <= axes:
        raise attnd.Unsupported(
            f"position_ids restart within a row, but {type(model).__name__} has M-RoPE and may "
            "keep them from attention, so that packed samples would see each other; use "
            "attnd.hf.pack, or give cu_seq_lens_q and cu_seq_lens_k"
        )


def _check_takes_positions(model: PreTrainedModel) -> None:
    relative = hasattr(model.config, "relative_attention_num_buckets")  # T5's encoder needs none
    if not relative and "position_ids" not in parameters(type(model).forward):
        raise attnd.Unsupported(
            f"{type(model).__name__} takes no position_ids, so packed samples would not each "
            "begin at its first position; pad the batch"
        )


def _check_first_position(
    model: PreTrainedModel, positions: torch.Tensor | None, real: torch.Tensor
) -> None:
    first = first_position(model)
    if first and positions is not None and (real & (positions < first)).any():
        raise attnd.InvalidArgument(
            f"{type(model).__name__} counts positions from {first}, and the position_ids of "
            f"these packed samples begin lower; give position_ids_start={first} to "
            "attnd.hf.pack or to the collator"
        )
