"""Hugging Face transformers on attnd. Importing this registers `attn_implementation="attnd"`.

    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="attnd")
    with attnd.hf.Cache(model) as cache:
        model.generate(**inputs, cache=cache)
    attnd.hf.generate(model, **inputs, model_id="llama-3-8b@rev")
    model(**attnd.hf.pack(batch)).loss.backward()

Whatever cannot be computed as transformers would compute it raises `attnd.Unsupported`.

A model calls attnd at four points of a forward pass, and each sees only part of it:

    model.forward     _intercept       opens a ForwardPass, to commit if the model returns
      mask function   _mask_function   describes the padding and the window, once a pass
      cache.update    _cache           takes a layer's new keys and values, and returns placeholders
      attention       _attention       finds the pass through the placeholders, and calls the daemon

Without attnd's cache, as in training, only the mask function and attention run (_stateless). The
first layer to use a mask finds the samples of a packed batch (_packed), and the MaskPattern (_mask)
says whether offsets and a window can express the mask or a tensor has to. Before that, a wrapper of
the model's forward() (_model_inputs) detects a packed batch and checks that the rest of the model
keeps its samples apart (_pack_checks, _probe). _intercept installs that wrapper when the model
selects attnd. In a traced pass (_tracing) those checks are an operator (_traced_inputs).

`generate` (_generate) adds prefix caching. _prefix_sharing decides whether equal token ids mean
equal keys, from a hash of the model (_model_hash, _hooks). If so, its cache sends the ids to the
daemon and skips the tokens found there. _resume continues a generation by name.

Throughout, a column is a position in the padded batch, and `real` is a bool [batch, columns] that
is true at tokens and false at padding.
"""

from . import _versions  # noqa: F401

# isort: split

from transformers import AttentionInterface, AttentionMaskInterface

from ._attention import attention
from ._cache import Cache
from ._generate import generate
from ._intercept import patch_pretrained_model
from ._mask_function import describe_mask, patch_mask_helper
from ._model import IMPLEMENTATION
from ._packed import pack

__all__ = ["Cache", "generate", "pack"]

AttentionInterface.register(IMPLEMENTATION, attention)
# Without a mask function of the same name, transformers drops the padding mask silently.
AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
patch_mask_helper()
patch_pretrained_model()
