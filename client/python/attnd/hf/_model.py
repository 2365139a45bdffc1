"""Reads a transformers model: its layers from its config, and the arguments of its forward()."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

import attnd

from ._versions import has_recurrent_state

IMPLEMENTATION = "attnd"

# The layer types that store keys and values, and the field of the config that holds the window.
_WINDOW_FIELDS = {
    "sliding_attention": "sliding_window",
    "chunked_attention": "attention_chunk_size",
    "full_attention": None,
}
_TYPES_WITHOUT_STATE = {"mlp", "moe"}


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
    layers: dict[int, Layer] = {}
    for index, layer_config in enumerate(layer_configs(config)):
        kind = _layer_type(config, index, layer_config)
        if kind in _TYPES_WITHOUT_STATE or _shares_keys(config, index):
            continue
        if kind not in _WINDOW_FIELDS:
            raise attnd.Unsupported(
                f"attnd.hf.Cache holds only keys and values, and layer {index} is {kind}"
            )
        head_dim = _key_size(layer_config)
        layers[index] = Layer(
            slot=len(layers),
            kv_heads=getattr(layer_config, "num_key_value_heads", None)
            or layer_config.num_attention_heads,
            head_dim=head_dim,
            v_head_dim=getattr(layer_config, "v_head_dim", None) or head_dim,
            window=getattr(layer_config, field) if (field := _WINDOW_FIELDS[kind]) else None,
        )
    return layers


def layer_configs(config: Any) -> Sequence[Any]:
    """One config for each layer. In older releases of transformers they are all the same."""
    return getattr(config, "per_layer_config", None) or [config] * int(config.num_hidden_layers)


def _layer_type(config: Any, index: int, layer_config: Any) -> str:
    if types := getattr(config, "layer_types", None):
        return str(types[index])
    for kind, field in _WINDOW_FIELDS.items():
        if field and getattr(layer_config, field, None):
            return kind
    return "full_attention"


def _key_size(config: Any) -> int:
    if unrotated := getattr(config, "qk_nope_head_dim", None):  # older releases expand MLA's keys
        return int(unrotated + config.qk_rope_head_dim)
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def _shares_keys(config: Any, index: int) -> bool:
    """Whether a layer reads the keys and values of an earlier one, as in Gemma 3n."""
    if modes := getattr(config, "kv_sharing_modes", None):
        return bool(modes[index] == "reuse")
    sharing = getattr(config, "num_kv_shared_layers", None) or 0
    return bool(index >= config.num_hidden_layers - sharing)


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
    if has_recurrent_state(inner):
        raise attnd.Unsupported(
            f"attnd.hf.Cache holds only keys and values, and {type(inner).__name__} has recurrent "
            "state"
        )
    if "position_ids" not in inspect.signature(inner.forward).parameters:
        raise attnd.Unsupported(
            f"{type(inner).__name__} takes no position_ids, which attnd.hf.Cache needs to tell "
            "new tokens from cached ones fed again"
        )


# ---- The keyword arguments of a model or a layer, where None counts as absent ----

PACKING_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")  # given only for packed batches
IGNORED_LABEL = -100
GRID_ARGUMENTS = ("image_grid_thw", "video_grid_thw")  # from which M-RoPE makes 3-D positions


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments. PyTorch 2.6 cannot trace zip's `strict`."""
    return {**dict(zip(names, args)), **kwargs}  # noqa: B905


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
