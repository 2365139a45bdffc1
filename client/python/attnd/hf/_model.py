"""Reads a transformers model: its layers from its config, and the arguments of its forward()."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import get_layer_types_and_kwargs

import attnd

IMPLEMENTATION = "attnd"

_KINDS_WITH_KV = {"full_attention", "sliding_attention", "chunked_attention"}
_KIND_WITHOUT_STATE = "dummy"  # it has no attention, or reads another layer's keys


class Layer(NamedTuple):
    slot: int  # its index in the daemon's cache
    kv_heads: int
    head_dim: int
    v_head_dim: int
    window: int | None  # beyond which transformers' own cache would forget


def modules_in(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Module.modules(), but breadth first, and ten times as fast for building no names."""
    found, seen = [module], {module}
    for parent in found:
        for child in parent._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                found.append(child)
    return found


def parameters_in(module: torch.nn.Module) -> list[torch.nn.Parameter]:
    """Likewise for Module.parameters(). One that two modules share comes twice."""
    owned = (each for owner in modules_in(module) for each in owner._parameters.values())
    return [each for each in owned if each is not None]


def models_in(module: torch.nn.Module) -> list[PreTrainedModel]:
    """The transformers models in `module`, which may be an adapter's wrapper, outermost first."""
    return [each for each in module.modules() if isinstance(each, PreTrainedModel)]


def uses_attnd(model: PreTrainedModel) -> bool:
    configs = [model.config, *(getattr(model.config, n, None) for n in model.config.sub_configs)]
    return any(getattr(each, "_attn_implementation", None) == IMPLEMENTATION for each in configs)


def cached_layers(model: PreTrainedModel) -> dict[int, Layer]:
    """The layers that store keys, by their index in the model. Refuses an unsupported model."""
    _check_decoder(model)
    config = model.config.get_text_config(decoder=True)
    kinds, settings = get_layer_types_and_kwargs(config)
    layers: dict[int, Layer] = {}
    for index, (kind, layer_config) in enumerate(zip(kinds, config.per_layer_config, strict=False)):
        if kind == _KIND_WITHOUT_STATE:
            continue
        if kind not in _KINDS_WITH_KV:
            raise attnd.Unsupported(
                f"attnd.hf.Cache holds only keys and values, and layer {index} is {kind}"
            )
        head_dim = (
            getattr(layer_config, "head_dim", None)
            or layer_config.hidden_size // layer_config.num_attention_heads
        )
        layers[index] = Layer(
            slot=len(layers),
            kv_heads=getattr(layer_config, "num_key_value_heads", None)
            or layer_config.num_attention_heads,
            head_dim=head_dim,
            v_head_dim=getattr(layer_config, "v_head_dim", None) or head_dim,
            window=settings[index].get("sliding_window"),
        )
    return layers


def _check_decoder(model: PreTrainedModel) -> None:
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise attnd.Unsupported("attnd.hf.Cache does not support encoder-decoder models")
    if any(
        layer < config.num_hidden_layers for layer in getattr(config, "cross_attention_layers", ())
    ):
        raise attnd.Unsupported("attnd.hf.Cache does not support cross-attention layers")
    if config._attn_implementation != IMPLEMENTATION:
        raise attnd.InvalidArgument(
            f'attnd.hf.Cache needs a model loaded with attn_implementation="{IMPLEMENTATION}", '
            f'and this one has "{config._attn_implementation}"'
        )
    inner = models_in(model)[0]
    if "position_ids" not in inspect.signature(inner.forward).parameters:
        raise attnd.Unsupported(
            f"{type(inner).__name__} takes no position_ids, which attnd.hf.Cache needs to tell "
            "new tokens from cached ones fed again"
        )


# ---- The keyword arguments of a model or a layer, where None counts as absent ----

PACKING_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")  # given only for packed batches
IGNORED_LABEL = -100
GRID_ARGUMENTS = ("image_grid_thw", "video_grid_thw")  # from which M-RoPE makes 3-D positions


def first_given(inputs: Mapping[str, Any], names: Iterable[str]) -> str | None:
    """The first of these arguments that is present and not None."""
    for name in names:
        if inputs.get(name) is not None:
            return name
    return None


def tokens_of(inputs: Mapping[str, Any]) -> Any:
    """The ids or else the embeddings, which both begin [batch, columns]."""
    ids = inputs.get("input_ids")
    return inputs.get("inputs_embeds") if ids is None else ids


def cache_of(inputs: Mapping[str, Any]) -> Any:
    cache = inputs.get("cache")
    return inputs.get("past_key_values") if cache is None else cache
