"""vLLM's fp8 cache gives what transformers gives with its keys and values rounded alike."""

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

import attnd
from harness import engine, generate, random_prompts, tiny_model

SCALES = {"k": 0.01, "v": 0.3}  # the first saturates some keys


def rounded(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


class Fp8Cache(DynamicCache):
    def update(self, k, v, *arguments, **keywords):
        return super().update(*map(rounded, (k, v), SCALES.values()), *arguments, **keywords)


def set_scales(model):
    """As loading a checkpoint that has them does."""
    for layer in model.model.layers:
        for name, scale in SCALES.items():
            setattr(layer.self_attn.attn, f"_{name}_scale_float", scale)


@torch.no_grad()
def test_an_fp8_cache_with_scales(tmp_path):
    model = tiny_model(tmp_path, "llama", num_key_value_heads=2, head_dim=16)
    prompts = random_prompts(150, 5, 33)
    with engine(model, kv_cache_dtype="fp8") as llm:
        llm.apply_model(set_scales)
        outputs = generate(llm, prompts, 8, logprobs=0)

    reference = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    for prompt, output in zip(prompts, outputs, strict=True):
        [sample] = output.outputs
        new = list(sample.token_ids)
        logits = reference(torch.tensor([prompt + new]), cache=Fp8Cache()).logits
        wanted = logits[0, len(prompt) - 1 : -1].log_softmax(1)
        assert new == wanted.argmax(1).tolist()
        got = [each[id].logprob for each, id in zip(sample.logprobs, new, strict=True)]
        # An element next to a tie may round either way, so the bound is a share of what fp8 costs.
        plain = reference(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1]
        cost = (plain.log_softmax(1)[range(8), new] - wanted.amax(1)).abs().max()
        assert (torch.tensor(got) - wanted.amax(1)).abs().max() < cost / 10


def test_scales_that_a_graph_would_not_follow_are_refused(tmp_path):
    def pretend_to_capture(model):
        for layer in model.model.layers:
            layer.self_attn.attn.impl.scales_in_graphs = 1.0, 1.0

    model = tiny_model(tmp_path, "llama", num_key_value_heads=2, head_dim=16)
    with engine(model, kv_cache_dtype="fp8") as llm:
        llm.apply_model(pretend_to_capture)
        generate(llm, random_prompts(5), 1)
        llm.apply_model(set_scales)
        with pytest.raises(attnd.Unsupported, match=r"scales in .* have changed"):
            generate(llm, random_prompts(5), 1)
