"""The arguments of a call of `model.generate`, read as transformers will read them."""

import copy
import inspect
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig, GenerationMixin

from ._versions import CONFIG_HOLDS_DEFAULTS, generation_configs

_SETTINGS = set(vars(GenerationConfig()))  # type: ignore[no-untyped-call]
# Arguments that are neither settings nor given to the model.
_FOR_THE_DECODING_LOOP = {
    *inspect.signature(GenerationMixin.generate).parameters,
    "assistant_tokenizer",
    "tokenizer",
}


class Prompt(NamedTuple):
    ids: torch.Tensor  # [rows, columns]
    real: torch.Tensor  # bool, likewise; false at padding

    def rows(self) -> list[list[int]]:
        return [ids[real].tolist() for ids, real in zip(self.ids, self.real, strict=True)]


class GenerateArguments:
    def __init__(self, model: Any, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self._model = model
        self._configs = generation_configs(model, arguments)

    def get(self, name: str) -> Any:
        """An argument overrides the call's generation_config, and that the model's."""
        if name in self.arguments:
            return self.arguments[name]
        values = (getattr(config, name, None) for config in self._configs)
        return next((value for value in values if value is not None), None)

    def set(self, name: str, value: object) -> None:
        """Changes a setting. transformers objects to one beside a generation_config."""
        config = self.arguments.get("generation_config")
        if config is None or name in self.arguments or CONFIG_HOLDS_DEFAULTS:
            self.arguments[name] = value
        else:
            self.arguments["generation_config"] = config = copy.copy(config)
            setattr(config, name, value)
            self._configs = generation_configs(self._model, self.arguments)

    def other_inputs(self) -> list[str]:
        """What the model gets besides token ids and padding."""
        known = {"input_ids", "attention_mask", *_FOR_THE_DECODING_LOOP, *_SETTINGS}
        return [
            name
            for name, value in self.arguments.items()
            if name not in known and value is not None
        ]

    def prompt(self) -> Prompt | None:
        ids, mask = self.arguments.get("input_ids"), self.arguments.get("attention_mask")
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or not ids.numel():
            return None
        if mask is None:
            mask = self._infer_mask(ids)
        if not isinstance(mask, torch.Tensor) or mask.shape != ids.shape:
            return None
        return Prompt(ids.cpu(), mask.cpu().bool())

    def _infer_mask(self, ids: torch.Tensor) -> torch.Tensor:
        pad, ends = self.get("pad_token_id"), self.get("eos_token_id")
        if pad is None or (ends is not None and pad in torch.as_tensor(ends).flatten()):
            return torch.ones_like(ids)
        return ids.ne(pad)
