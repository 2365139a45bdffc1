"""Programs that know nothing of attnd: `python scenarios.py NAME FILE` saves one's results.

Each also says how many attention kernels it should launch.
"""

import importlib.util
import sys
from unittest import mock

import torch

# The shim's flags for each.
FLAGS = {
    "timm": ["--sdpa"],
    "diffusers_unet": ["--sdpa"],
    "inductor": ["--sdpa"],
    "diffusers_flash": [],
    "transformers_flash": [],
}
HAS_FLASH = importlib.util.find_spec("flash_attn") is not None


def with_gradients(model, out):
    out.square().mean().backward()
    return [out.detach(), *(p.grad for p in model.parameters() if p.grad is not None)]


def timm():
    import timm

    images = torch.randn(2, 3, 56, 56)
    vit = timm.create_model("vit_tiny_patch16_224", img_size=56, depth=2)
    beit = timm.create_model("beit_base_patch16_224", img_size=56, depth=2, embed_dim=96)  # a bias
    results = {"vit": with_gradients(vit, vit(images)), "beit": with_gradients(beit, beit(images))}
    with torch.inference_mode():
        return results | {"eval": vit.eval()(images), "launches": 10}


def diffusers_unet():
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel(
        block_out_channels=(32, 32),
        layers_per_block=1,
        cross_attention_dim=16,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )
    inputs = torch.randn(2, 4, 8, 8), 3, torch.randn(2, 5, 16)
    out = unet(*inputs, encoder_attention_mask=torch.arange(5) < torch.tensor([[5], [2]])).sample
    return {"unet": with_gradients(unet, out), "launches": 16}


def inductor():
    """The second process finds the first one's graphs in the compiler's cache."""
    layer = torch.nn.TransformerEncoderLayer(32, 4, 48, dropout=0.0, batch_first=True)
    x, compiled = torch.randn(2, 7, 32), torch.compile(layer, fullgraph=True)
    results = {"train": with_gradients(layer, compiled(x))}
    layer.eval()
    with torch.inference_mode():
        attend = torch.compile(torch.nn.functional.scaled_dot_product_attention, fullgraph=True)
        return results | {"eval": compiled(x), "alone": attend(x, x, x), "launches": 4}


def diffusers_flash():
    from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn

    results = {}
    for backend in ("flash", "flash_varlen", "_flash_varlen_3"):  # "_flash_3" needs a GPU
        with attention_backend(backend if HAS_FLASH else "native"):
            results[backend] = dispatch_attention_fn(*torch.randn(3, 2, 9, 4, 16), scale=0.2)
    return results | {"launches": 3}


def transformers_flash():
    """transformers allows flash attention only beside a GPU, so it is told that there is one."""
    from transformers import LlamaConfig, LlamaForCausalLM, utils

    with mock.patch.object(utils.import_utils, "is_torch_cuda_available", return_value=True):
        for is_available in (utils.is_flash_attn_2_available, utils.is_flash_attn_3_available):
            is_available.cache_clear()
            assert is_available() == HAS_FLASH
        assert not utils.is_flash_attn_4_available()
    ids, mask = torch.randint(50, (2, 6)), (torch.arange(6) >= torch.tensor([[0], [2]])).long()
    results = {}
    for name in ("flash_attention_2", "flash_attention_3"):
        config = LlamaConfig(
            vocab_size=50,
            hidden_size=32,
            intermediate_size=48,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            attn_implementation=name if HAS_FLASH else "eager",
        )
        model = LlamaForCausalLM(config)
        trained = with_gradients(model, model(ids, attention_mask=mask).logits[mask.bool()])
        tokens = model.generate(ids, attention_mask=mask, max_new_tokens=3, min_new_tokens=3)
        results[name] = trained, tokens
    return results | {"launches": 20}


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.save(globals()[sys.argv[1]](), sys.argv[2])
