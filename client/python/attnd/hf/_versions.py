"""What differs between releases of transformers, from 4.57 on.

Importing this refuses an older release, so it comes before any other import from transformers.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import transformers
from packaging.version import Version

_OLDEST = "4.57"
_RELEASE = Version(transformers.__version__).release

if Version(_OLDEST).release > _RELEASE:
    raise ImportError(
        f"attnd.hf needs transformers {_OLDEST} or later, and {transformers.__version__} is "
        f"installed: pip install 'transformers>={_OLDEST}'"
    )
# No public name says which attention a model has chosen, and all of attnd's checks depend on that.
if not hasattr(transformers.PretrainedConfig, "_attn_implementation"):
    raise ImportError(
        f"attnd.hf does not support transformers {transformers.__version__}, whose configs have "
        "no _attn_implementation: upgrade attnd, or install an earlier transformers"
    )


def _takes(function: Any, parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


# The keyword under which generate() and forward() take a cache. 5.24 renamed it.
CACHE_ARGUMENT = (
    "cache"
    if _takes(transformers.GenerationMixin.prepare_inputs_for_generation, "cache")
    else "past_key_values"
)

# Before 5.15, a positive argument of crop() is the length to keep, and so is 0.
CROP_TAKES_LENGTH = not _takes(transformers.Cache.crop, "tokens_to_remove")

# In 4.57 a GenerationConfig holds defaults where later ones hold None, so it cannot say which
# settings its author chose.
CONFIG_HOLDS_DEFAULTS = _RELEASE < (5,)


def generation_configs(model: Any, arguments: Mapping[str, Any]) -> list[Any]:
    """Where generate() finds a setting that is no argument: the first of these that has it."""
    given = arguments.get("generation_config")
    if not CONFIG_HOLDS_DEFAULTS:
        return [given, model.generation_config]
    merged, _ = model._prepare_generation_config(given, arguments.get("use_model_defaults"))
    if merged.max_length == transformers.GenerationConfig().max_length:  # type: ignore[no-untyped-call]
        merged.max_length = None  # generate() takes the default for a number of new tokens
    return [merged]


def has_recurrent_state(model: Any) -> bool:
    """For the releases whose `layer_types` do not show it."""
    return bool(getattr(model, "_is_stateful", False))


def rope_parameters(config: Any) -> object:
    return getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)


# Up to 4.57, a model that builds its own mask may give it a column more than there are keys.
MASKS_HAVE_SPARE_KEYS = _RELEASE < (5,)


def unstated_scale(layer: Any, dim: int) -> float | None:
    """Older releases of GPT-2 keep these two settings from every attention but eager."""
    if not hasattr(layer, "scale_attn_by_inverse_layer_idx"):
        return None
    depth = layer.layer_idx + 1 if layer.scale_attn_by_inverse_layer_idx else 1
    return float((dim**-0.5 if layer.scale_attn_weights else 1.0) / depth)
