"""vLLM's CPU platform ignores --attention-backend, and always loads CPU_ATTN.

So this module is registered as that, and its `Backend` is whichever was chosen. That platform also
asks none of the `supports_*` queries, so what attnd would decline is refused here.
"""

from typing import Any

from vllm.config import get_current_vllm_config_or_none
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import attnd

from . import NAME


def __getattr__(name: str) -> Any:
    if name != "Backend":
        raise AttributeError(name)
    config = get_current_vllm_config_or_none()
    if config is None or config.attention_config.backend is not AttentionBackendEnum[NAME]:
        return resolve_obj_by_qualname(AttentionBackendEnum.CPU_ATTN.value)
    if config.model_config.is_mm_prefix_lm or config.model_config.rswa_window is not None:
        raise attnd.Unsupported(
            f"--attention-backend {NAME} does not support models that see a prompt or its images "
            "outside the causal window"
        )
    return AttentionBackendEnum[NAME].get_class()
