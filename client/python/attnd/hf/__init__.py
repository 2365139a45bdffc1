"""Hugging Face transformers on attnd. Importing this registers `attn_implementation="attnd"`.

    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="attnd")
    with attnd.hf.Cache(model) as cache:
        model.generate(**inputs, cache=cache)

A model calls us at four points of a forward pass, and none of them sees the whole picture:

    model.forward     _intercept   opens a ForwardPass; commits if the model returns, else aborts
      mask function   _mask        describes the padding and the window, once a pass
      cache.update    _cache       takes a layer's new keys and values, and returns stand-ins
      attention       _attention   follows the stand-ins to the pass, and calls the daemon

Whatever cannot be computed as transformers would compute it raises `attnd.Unsupported`.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from ._attention import attention
from ._cache import Cache
from ._mask import describe_mask
from ._model import IMPLEMENTATION

__all__ = ["Cache"]

AttentionInterface.register(IMPLEMENTATION, attention)
# Without a mask function of the same name, transformers drops the padding mask silently.
AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
